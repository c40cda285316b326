"""A network that predicts from raw columns."""

import math
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from deap_nn.networks.activations import Activation
from deap_nn.networks.architecture import Architecture, Hidden, expand_hidden_layers
from deap_nn.networks.features import Features
from deap_nn.networks.kernels.callbacks import raise_callback_error
from deap_nn.networks.kernels.forward import compute_mean_activations
from deap_nn.networks.kernels.products import LANES, allocate_aligned_full
from deap_nn.networks.links import Link, ignore_underflow
from deap_nn.networks.losses import Loss
from deap_nn.networks.predictor import Predictor, as_read_only
from deap_nn.networks.scaling import Scaling
from deap_nn.networks.targets import Targets, Task
from deap_nn.support.checks import Seed, as_floats, as_generator, as_matrix, check_finite, check_int

# Large blocks cost less per row, but only fit in the CPU cache up to _MAX_LARGE_BLOCK_UNITS units.
_SMALL_BLOCK_ROWS, _LARGE_BLOCK_ROWS, _MAX_LARGE_BLOCK_UNITS = 64, 256, 128
# From this `X.size` on, the kernel also checks finiteness, so that `X` is read from memory once.
_MIN_STREAMED_ELEMENTS = 2**16
# Rows per chunk of a large `X`, which keeps temporary arrays in the CPU cache.
_CHUNK_ROWS = 2**15
# Multiply-adds per kernel call. Python can handle KeyboardInterrupt only between calls.
_FLOPS_PER_CALL = 2**31


@dataclass(frozen=True, eq=False, repr=False)
class Network(Predictor):
    """A feed-forward network, with the scaling of its inputs and outputs.

    Parameters
    ----------
    architecture : Architecture
    weights : array-like of shape (n_weights,) or (copies, n_weights)
        Laid out as `Architecture` describes. Several rows are copies of the network that were
        trained separately, such as on different folds. Their output units are averaged.
    inputs : Scaling, optional
        From raw columns to input units. By default the columns are used as they are.
    outputs : Scaling, optional
        From raw targets to output units; predictions go through its inverse.
    link : {"identity", "log", "sigmoid", "softmax"}
        Converts scores to predictions.
    flat : bool
        Whether a single output is returned as a vector.

    Examples
    --------
    >>> shape = Architecture(1, [["relu", "relu"]], 1)
    >>> absolute = Network(shape, [1, 0, -1, 0, 1, 1, 0], flat=True)
    >>> absolute.predict([[-2.0], [3.0]])
    array([2., 3.])
    """

    architecture: Architecture
    weights: np.ndarray
    inputs: Scaling = None  # type: ignore[assignment]
    outputs: Scaling | None = None
    link: Link = "identity"
    flat: bool = False

    def __post_init__(self) -> None:
        shape = self.architecture
        weights = np.ascontiguousarray(as_floats("weights", self.weights))
        if weights.ndim > 2 or weights.shape[-1] != shape.n_weights or not weights.size:
            raise ValueError(
                f"weights must have {shape.n_weights} values for a {shape} network; "
                f"got shape {weights.shape}."
            )
        object.__setattr__(self, "weights", weights)
        if self.inputs is None:
            object.__setattr__(self, "inputs", Scaling.identity(shape.n_inputs))
        if len(self.inputs) != shape.n_inputs:
            raise ValueError(f"inputs must have {shape.n_inputs} features; got {len(self.inputs)}.")
        self._check_outputs()

    @classmethod
    @ignore_underflow
    def untrained(
        cls,
        X: ArrayLike,
        y: ArrayLike | Targets,
        hidden: Hidden,
        *,
        activation: str | Activation = "tanh",
        task: Task = "regression",
        loss: str | Loss | None = None,
        skip: bool = False,
        random_state: Seed = None,
    ) -> Self:
        """Return a network with random weights, shaped and scaled for this data.

        `hidden` is a width or a list of layers, each a width or a list of activations. The
        limits are 1,048,576 hidden neurons and 50,000,000 weights. `loss` determines the link, so
        pass the same one to `train`.
        """
        X = as_matrix("X", X)
        targets = Targets.of(y, len(X), task, loss=loss)
        shape = Architecture(
            X.shape[1], expand_hidden_layers(hidden, activation), targets.n_outputs, skip
        )
        weights = shape.random_weights(as_generator(random_state))
        if shape.hidden:
            shape.matrices(weights)[0] *= 2  # Starting in the nonlinear range trains faster.
        return cls(
            shape,
            weights,
            Scaling.standard(X),
            Scaling.of_targets(targets),
            targets.link,
            targets.flat,
        )

    def __repr__(self) -> str:
        shape = self.architecture
        names = ", ".join(map(str, shape.activations))
        copies = f", mean of {self.n_copies} copies" if self.n_copies > 1 else ""
        return f"Network({shape}, {names or 'linear'}, {shape.n_weights} weights{copies})"

    @property
    def shape(self) -> str:
        return str(self.architecture)

    @property
    def n_outputs(self) -> int:
        return self.architecture.n_outputs

    @property
    def row_work(self) -> float:
        return float(self.weights.size)

    @property
    def n_neurons(self) -> int:
        return self.architecture.n_neurons

    @property
    def n_copies(self) -> int:
        return self.weights.size // self.architecture.n_weights

    def rescaled(self, factors: ArrayLike, offsets: ArrayLike = 0.0) -> Self:
        weights = self.weights.copy()
        for copy in np.atleast_2d(weights):
            output, *skip = self.architecture.matrices(copy)[len(self.architecture.hidden) :]
            for matrix in (output, *skip):
                matrix *= np.reshape(factors, (-1, 1))
            output[:, -1] += offsets
        return self.with_weights(weights)

    def reading(self, features: Features) -> Self:
        """Convert a network trained on `features.matrix()` to one that reads `features.X`."""
        return replace(
            self, inputs=self.inputs.reading(features.usable, features.X.shape[1], features.inputs)
        )

    def _project_outputs(self, projection: np.ndarray, outputs: Scaling) -> Self:
        shape, n_hidden, copies = self.architecture, len(self.architecture.hidden), []
        for matrices in map(shape.matrices, np.atleast_2d(self.weights)):
            layers = [
                *matrices[:n_hidden],
                *(projection @ matrix for matrix in matrices[n_hidden:]),
            ]
            copies.append(np.concatenate(layers, axis=None))
        shape = replace(shape, n_outputs=len(projection))
        return replace(
            self, architecture=shape, weights=np.array(copies), outputs=outputs, flat=False
        )

    def copies(self) -> list[Self]:
        return [self.with_weights(row) for row in np.atleast_2d(self.weights)]

    def feature_strengths(self) -> np.ndarray:
        first_layers = (
            self.architecture.matrices(weights)[0] for weights in np.atleast_2d(self.weights)
        )
        return np.sum([(matrix[:, :-1] ** 2).sum(axis=0) for matrix in first_layers], axis=0)

    def hidden_outputs(self, X: ArrayLike, layer: int = 0) -> np.ndarray:
        """Return the (rows, neurons) outputs of a hidden layer, counted from 0."""
        check_int("layer", layer, 0, len(self.architecture.hidden) - 1)
        return self._compute_layer(layer + 1, *self._prepare_inputs(as_matrix("X", X), None, None))

    def _compute_checked_scores(self, X: np.ndarray) -> np.ndarray:
        if X.size < _MIN_STREAMED_ELEMENTS or X.ndim != 2 or self.inputs.derived:
            return super()._compute_checked_scores(X)
        self._check_width(X)
        X = np.ascontiguousarray(X)
        scores = np.empty((len(X), self.n_outputs))
        for start in range(0, len(X), _CHUNK_ROWS):
            rows = np.arange(start, min(start + _CHUNK_ROWS, len(X)))
            activations = self._compute_layer(-1, X, X[:, :0], rows, check_values=True)
            scores[start : start + _CHUNK_ROWS] = self.scores_of(activations)
        return scores

    def _compute_output_activations(
        self, X: np.ndarray, derived: np.ndarray, rows: np.ndarray
    ) -> np.ndarray:
        return self._compute_layer(-1, X, derived, rows)

    def _compute_layer(
        self,
        layer: int,
        X: np.ndarray,
        derived: np.ndarray,
        rows: np.ndarray,
        check_values: bool = False,
    ) -> np.ndarray:
        """Return a layer's activations. `check_values` requires consecutive `rows`."""
        shape, X = self.architecture, as_read_only(X)
        max_block = (
            _LARGE_BLOCK_ROWS if shape.n_units <= _MAX_LARGE_BLOCK_UNITS else _SMALL_BLOCK_ROWS
        )
        block = min(LANES * max(math.ceil(len(rows) / LANES), 1), max_block)
        memory = allocate_aligned_full((2 * shape.n_units + 1, block), 1, np.float64)
        activations, derivatives = memory[: shape.n_units], memory[shape.n_units : -1]
        scratch = activations, activations.reshape(-1), derivatives.reshape(-1), memory[-1]
        copies = as_read_only(self.weights.reshape(-1, shape.n_weights))
        arguments = shape.links, shape.runs, self.inputs.table, copies, X, as_read_only(derived)
        out, first = np.zeros((len(rows), shape.widths[layer])), shape.first_units[layer]
        stride, total = block * (1 + _FLOPS_PER_CALL // (block * copies.size)), 0.0
        for start in range(0, len(rows), stride):
            part = slice(start, start + stride)
            flat_X = (X[rows[0] : rows[-1] + 1][part] if check_values else X[:0]).reshape(-1)
            total += compute_mean_activations(
                *arguments, rows[part], first, *scratch, out[part], flat_X
            )
            raise_callback_error()
        # A sum is finite only if all its terms are.
        if not math.isfinite(total):
            check_finite("X", X)
        return out
