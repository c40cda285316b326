"""The immutable result of a fit, which converts a table to predictions."""

from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from deap_nn.ensemble import Formula
from deap_nn.inputs import Expression, Lookup
from deap_nn.migrations.legacy_corrections import LegacyCorrections, LegacyIntervals
from deap_nn.model.intervals import IntervalModel, Rows, compute_disagreement
from deap_nn.model.metrics import Assessment
from deap_nn.networks import Loss, Predictor
from deap_nn.networks.links import apply_link
from deap_nn.networks.predictor import stack_scores
from deap_nn.support.array_functions import look_up
from deap_nn.support.rich_output import render_rich_output
from deap_nn.tables import TableEncoder


class Combiner(Protocol):
    """Combines the networks' scores into the model's scores, as a `Formula` does."""

    @property
    def members(self) -> tuple[int, ...]:
        """The indices of the networks that it reads."""

    def scores(self, used: np.ndarray) -> np.ndarray:
        """Return (rows, outputs) from the (rows, members, outputs) scores of those networks."""


@dataclass(frozen=True)
class OneNetwork:
    """The combiner that returns the scores of a single network."""

    index: int

    @property
    def members(self) -> tuple[int, ...]:
        return (self.index,)

    def scores(self, used: np.ndarray) -> np.ndarray:
        return used[:, 0]


@dataclass(frozen=True, eq=False, repr=False)
class Model:
    """The result of `fit`, which an estimator stores as `model_`.

    `encoder` converts a table to *features*, `networks` and `combiner` convert those to *scores*,
    and the loss's link converts those to predictions.

    Attributes
    ----------
    encoder : TableEncoder
    networks : tuple of Network or RadialNetwork
    combiner : Formula, OneNetwork, or the wrapper of another library's estimator
    loss : Loss
    flat : bool
        Whether the predictions of a single numeric output are a vector.
    target_names : tuple of str
        The names of numeric outputs.
    classes : ndarray, optional
    front : tuple of Formula
        Formulas that can replace `combiner`, in ascending order of size.
    target_bounds : (float, float), optional
        The lowest and highest possible target; either may be infinite. Predictions and interval
        ends are clipped to them.
    legacy : optional
        The corrections of a model that was loaded from a file of format 1 or 2.
    assessment : Assessment, optional
    """

    encoder: TableEncoder
    networks: tuple[Predictor, ...]
    combiner: Combiner
    loss: Loss
    flat: bool
    target_names: tuple[str, ...] = ()
    classes: np.ndarray | None = None
    front: tuple[Formula, ...] = ()
    target_bounds: tuple[float, float] | None = None
    legacy: LegacyCorrections | None = None
    assessment: Assessment | None = None

    def __repr__(self) -> str:
        used = f"{len(self.combiner.members)} of {len(self.networks)} networks"
        return f"Model({len(self.encoder.columns)} columns, {used}, {self.loss.name})"

    def _repr_html_(self) -> str | None:
        return render_rich_output(self)

    @property
    def n_outputs(self) -> int:
        return self.networks[0].n_outputs

    @property
    def formula(self) -> Formula | None:
        return self.combiner if isinstance(self.combiner, Formula) else None

    @property
    def network(self) -> Predictor | None:
        """The network that predicts, if the combiner is a `OneNetwork`."""
        return self.networks[self.combiner.index] if isinstance(self.combiner, OneNetwork) else None

    @property
    def used(self) -> list[Predictor]:
        """The networks that predictions need."""
        return [self.networks[member] for member in self.combiner.members]

    @property
    def column_names(self) -> list[str]:
        return [column.name for column in self.encoder.columns]

    @property
    def output_names(self) -> list[str]:
        """The names of the targets, or P(label) for each class."""
        if self.classes is None:
            return list(self.target_names)
        return [f"P({label})" for label in self.classes]

    @property
    def inputs(self) -> list[str]:
        """The expressions and lookups that the networks read, as text."""
        derived = dict.fromkeys(item for member in self.networks for item in member.inputs.derived)
        names = self.encoder.feature_names
        texts = [item.describe(names) for item in derived if isinstance(item, Expression | Lookup)]
        return list(dict.fromkeys(texts))

    def combined_scores(self, features: np.ndarray) -> np.ndarray:
        """Return the combiner's (rows, outputs) scores for an encoded table."""
        if not self.combiner.members:
            return self.combiner.scores(np.empty((len(features), 0, self.n_outputs)))
        return self.combiner.scores(stack_scores(self.used, features))

    def predict_features(self, features: np.ndarray) -> np.ndarray:
        """Return (rows, outputs) predictions or probabilities for an encoded table."""
        scores = self.scores_with(self.combined_scores, features)
        return self.clip_to_bounds(apply_link(scores, self.loss.link))

    def scores_with(self, combined_scores: Any, features: Any) -> Any:
        """Return `combined_scores(features)` with any `legacy` corrections. Exports trace this."""
        if self.legacy is None:
            return combined_scores(features)
        return self.legacy.correct_scores(combined_scores, features, look_up)

    def clip_to_bounds(self, values: Any) -> Any:
        """Return (rows, outputs) predictions or interval ends, clipped to `target_bounds`."""
        values = values if self.legacy is None else self.legacy.apply_floor(values)
        return values if self.target_bounds is None else np.clip(values, *self.target_bounds)

    def predict(self, X: Any) -> np.ndarray:
        """Return (rows, outputs) predictions or probabilities for a table."""
        return self.predict_features(self.encoder.transform(X))

    def predict_with_deviations(self, X: Any) -> tuple[np.ndarray, np.ndarray]:
        """Return `predict`, and the standard deviation of each prediction's error."""
        intervals, rows, is_unknown = self._prepare_intervals(X)
        return rows.predictions, intervals.compute_std(rows, is_unknown)

    def predict_interval(self, X: Any, coverage: float) -> np.ndarray:
        """Return the (rows, outputs, 2) ends between which `coverage` of the targets should lie."""
        intervals, rows, is_unknown = self._prepare_intervals(X)
        ends = intervals.compute_interval(rows, is_unknown, coverage)
        if self.loss.multiplicative:
            # A loss with the log link is defined only for nonnegative targets.
            ends = np.maximum(ends, 0)
        return np.moveaxis(self.clip_to_bounds(ends), 0, -1)

    def _prepare_intervals(
        self, X: Any
    ) -> tuple[IntervalModel | LegacyIntervals, Rows, np.ndarray]:
        if self.assessment is None or (intervals := self.assessment.uncertainty) is None:
            raise ValueError("Only the model of an Evolved...Regressor has prediction intervals.")
        entries, pool = self.encoder.read(X), self.assessment.pool
        features = self.encoder.compute_features(entries)
        # The out-of-fold outputs, which calibrated the disagreement, came from single copies too.
        copies = [network.copies()[i % network.n_copies] for i, network in enumerate(pool)]
        scores = stack_scores(copies, features)
        disagreement = compute_disagreement(pool, scores, intervals.disagreement_unit)
        rows = Rows(features, self.predict_features(features), disagreement)
        return intervals, rows, self.encoder.find_unseen(entries)
