"""The base class of networks: input validation, scaling and the link function."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from deap_nn.networks.kernels.forward import CENTER, HIGH, LOW
from deap_nn.networks.links import LINKS, Link, apply_link, ignore_underflow
from deap_nn.networks.scaling import Scaling
from deap_nn.support.checks import as_floats, as_matrix, check_choice
from deap_nn.support.rich_output import render_rich_output


class Predictor:
    """Base of `Network` and `RadialNetwork`, which are frozen dataclasses with these fields."""

    weights: np.ndarray
    inputs: Scaling
    outputs: Scaling | None
    link: Link
    flat: bool

    @property
    def shape(self) -> str:
        """The widths of the layers, such as "8:16:1"."""
        raise NotImplementedError

    @property
    def n_outputs(self) -> int:
        raise NotImplementedError

    @property
    def n_neurons(self) -> int:
        """The number of hidden neurons of one copy."""
        raise NotImplementedError

    @property
    def n_copies(self) -> int:
        return 1

    @property
    def row_work(self) -> float:
        """The approximate number of multiply-adds to predict one row."""
        raise NotImplementedError

    @property
    def covered_outputs(self) -> np.ndarray:
        """A mask of the outputs that the network predicts. The others are constant."""
        if self.outputs is None:
            return np.ones(self.n_outputs, dtype=bool)
        return self.outputs.table[:, LOW] < self.outputs.table[:, HIGH]

    def as_output(self, index: int, constants: np.ndarray) -> Self:
        """Return this single-output network as output `index`, with `constants` for the others."""
        assert self.outputs is not None
        table = Scaling.identity(len(constants)).table
        table[:, LOW] = table[:, HIGH] = table[:, CENTER] = constants
        table[index, LOW:] = self.outputs.table[0, LOW:]
        return self._project_outputs(
            np.eye(len(constants))[:, [index]], Scaling(table, len(constants))
        )

    def _project_outputs(self, projection: np.ndarray, outputs: Scaling) -> Self:
        """Return a network whose output units are `projection` times this network's."""
        raise NotImplementedError

    def rescaled(self, factors: ArrayLike, offsets: ArrayLike = 0.0) -> Self:
        """Return the network with its output units multiplied by `factors`, plus `offsets`."""
        raise NotImplementedError

    def feature_strengths(self) -> np.ndarray:
        """Return an inexpensive estimate of the importance of each feature of `inputs`."""
        raise NotImplementedError

    def _compute_output_activations(
        self, X: np.ndarray, derived: np.ndarray, rows: np.ndarray
    ) -> np.ndarray:
        raise NotImplementedError

    def _repr_svg_(self) -> str | None:
        return render_rich_output(self)

    def with_weights(self, weights: np.ndarray) -> Self:
        return replace(self, weights=weights)  # type: ignore[type-var]

    def copies(self) -> list[Self]:
        """Return each averaged copy as a separate network."""
        return [self]

    @ignore_underflow
    def predict(self, X: ArrayLike) -> np.ndarray:
        """Return predictions or probabilities for raw `X`: (rows, outputs), or (rows,) if flat."""
        predictions = apply_link(self._compute_checked_scores(as_floats("X", X)), self.link)
        return predictions[:, 0] if self.flat else predictions

    def _compute_checked_scores(self, X: np.ndarray) -> np.ndarray:
        """Return the scores, after checking that `X` is a finite matrix."""
        return self.scores(as_matrix("X", X))

    def scores(
        self, X: np.ndarray, rows: np.ndarray | None = None, derived: np.ndarray | None = None
    ) -> np.ndarray:
        """Return (rows, outputs) before the link, for a finite float64 matrix or some of its rows.

        Class scores sum to zero in each row, which makes them comparable between networks.
        `derived` replaces the derived columns, and covers all rows of `X`.
        """
        return self.scores_of(self.output_units(X, rows, derived))

    def output_units(
        self, X: np.ndarray, rows: np.ndarray | None = None, derived: np.ndarray | None = None
    ) -> np.ndarray:
        """Return the output activations: the scores before `outputs.invert` is applied."""
        activations = self._compute_output_activations(*self._prepare_inputs(X, rows, derived))
        if self.link != "softmax":
            return activations
        # For a few rows, `sum` has much less overhead than `mean`.
        return activations - activations.sum(axis=1, keepdims=True) / activations.shape[1]

    def scores_of(self, activations: np.ndarray) -> np.ndarray:
        return activations if self.outputs is None else self.outputs.invert(activations)

    def _prepare_inputs(
        self, X: np.ndarray, rows: np.ndarray | None, derived: np.ndarray | None
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        self._check_width(X)
        if derived is None:
            derived = self.inputs.derive(X) if self.inputs.derived else X[:, :0]
        return X, derived, np.arange(len(X)) if rows is None else np.arange(len(X))[rows]

    def _check_width(self, X: np.ndarray) -> None:
        if X.shape[1] != self.inputs.n_columns:
            raise ValueError(f"X must have {self.inputs.n_columns} columns; got {X.shape[1]}.")

    def _check_outputs(self) -> None:
        if self.outputs is not None and len(self.outputs) != self.n_outputs:
            raise ValueError(
                f"outputs must have {self.n_outputs} features; got {len(self.outputs)}."
            )
        check_choice("link", self.link, LINKS)


def as_read_only(array: np.ndarray) -> np.ndarray:
    """Return a contiguous read-only view, so that Numba compiles one specialization only."""
    view = np.ascontiguousarray(array).view()
    view.flags.writeable = False
    return view


def stack_scores(networks: Sequence[Predictor], X: np.ndarray) -> np.ndarray:
    """Return the (rows, networks, outputs) scores, computing each derived input only once."""
    inputs = dict.fromkeys(
        derived_input for network in networks for derived_input in network.inputs.derived
    )
    values = {derived_input: derived_input.compute(X) for derived_input in inputs}
    scores = np.empty((len(X), len(networks), networks[0].n_outputs))
    for index, network in enumerate(networks):
        derived = [values[derived_input] for derived_input in network.inputs.derived]
        scores[:, index] = network.scores(X, None, np.hstack(derived) if derived else None)
    return scores
