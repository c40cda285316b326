"""The transforms of a table's columns into a network's inputs: the values of the `inputs` gene."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from deap_nn.data.dependence import group_duplicates
from deap_nn.networks import Features, Scaling, Targets
from deap_nn.networks.features import Derivation, DerivedInput
from deap_nn.networks.kernels.blas import single_threaded_blas
from deap_nn.networks.scaling import subsample_rows
from deap_nn.networks.transforms import Ranks, Whitening

# A piecewise-linear encoding has up to _MAX_RAMPS_PER_COLUMN ramps, and about _MAX_RAMPS in total.
_MAX_RAMPS_PER_COLUMN = 32
_MAX_RAMPS = 400
_RAMP_HEIGHTS = {"ramps": 1.0, "steep ramps": 2.0}
# Inputs are clipped at _INPUT_MARGIN times their range beyond the training rows. Farther out, a
# perceptron would apply the slope of one subgroup to the others.
_INPUT_MARGIN = 0.25
# Fitting an asinh transform takes 0.3 ms per column, which is too slow on wider tables.
_MAX_ASINH_COLUMNS = 1000
# At least _MIN_COLLINEAR_COLUMNS columns are collinear if a quarter of their principal components
# explain _COLLINEAR_VARIANCE_FRACTION of their variance.
_MIN_COLLINEAR_COLUMNS = 8
_COLLINEAR_VARIANCE_FRACTION = 0.9


@dataclass(frozen=True, eq=False)
class InputTransformCache:
    """Fits each transform's `Scaling` on first use, and caches the derived columns it reads."""

    features: Features
    _scalings: dict[object, tuple[Scaling, np.ndarray]] = field(default_factory=dict)
    _columns: dict[DerivedInput, np.ndarray] = field(default_factory=dict)
    _duplicate_groups: list[np.ndarray | None] = field(default_factory=list)

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self.features,)

    def get_scaling(self, transform: str, scales: np.ndarray | None = None) -> Scaling:
        """Return the scaling of `transform`, with each usable column multiplied by its scale."""
        scaling, usable_indices = self._get_or_fit(transform, scales)
        if scales is None or transform == "whitened":
            return scaling
        return scaling.weighted(scales[usable_indices])

    def get_duplicate_groups(self, targets: Targets) -> np.ndarray | None:
        """Return `group_duplicates` of the features and their `targets`, which is computed once."""
        if not self._duplicate_groups:
            self._duplicate_groups.append(group_duplicates(self.features, targets))
        return self._duplicate_groups[0]

    def get_usable_indices(self, transform: str) -> np.ndarray:
        """Return, for each input of `transform`, the index of its column in `features.usable`."""
        return self._get_or_fit(transform, None)[1]

    def get_column_groups(self, scaling: Scaling) -> np.ndarray:
        """Return the column group of each input of `scaling`. A rank or component is a group."""
        features = self.features
        groups = len(features.usable) + np.arange(scaling.columns.max() + features.usable.max() + 1)
        groups[features.usable] = features.groups
        return groups[scaling.columns]

    def compute_derived(
        self, scaling: Scaling, train_indices: np.ndarray | None = None
    ) -> np.ndarray:
        """Return the derived columns of `scaling`, cross-fitted on `train_indices` or all rows."""
        derivations = self.features.derivations
        blocks = [self._compute_block(derivation, train_indices) for derivation in derivations]
        blocks += [
            self._compute_block(Derivation(derived), None)
            for derived in scaling.derived[len(derivations) :]
        ]
        return blocks[0] if len(blocks) == 1 else np.hstack([self.features.X[:, :0], *blocks])

    @cached_property
    def is_collinear(self) -> bool:
        sample = subsample_rows(self._matrix, 300)[:, self._is_continuous]
        if min(sample.shape) < _MIN_COLLINEAR_COLUMNS:
            return False
        with single_threaded_blas:
            standardized = Scaling.standard(sample).transform(sample)
            variances = np.linalg.svd(standardized, compute_uv=False) ** 2
        leading_variance = variances[: len(variances) // 4].sum()
        return bool(leading_variance > _COLLINEAR_VARIANCE_FRACTION * variances.sum())

    @cached_property
    def _matrix(self) -> np.ndarray:
        return self.features.matrix()

    @cached_property
    def _is_continuous(self) -> np.ndarray:
        """For each usable column, whether it has more than two values and is not derived."""
        sample = subsample_rows(self._matrix)
        has_interior = ((sample > sample.min(axis=0)) & (sample < sample.max(axis=0))).any(axis=0)
        return has_interior & (self.features.usable < self.features.X.shape[1])

    def _compute_block(
        self, derivation: Derivation, train_indices: np.ndarray | None
    ) -> np.ndarray:
        if derivation.cross_fitted is not None:
            return derivation.values(self.features.X, train_indices)
        if derivation.input not in self._columns:
            self._columns[derivation.input] = derivation.values(self.features.X)
        return self._columns[derivation.input]

    def _get_or_fit(self, transform: str, scales: np.ndarray | None) -> tuple[Scaling, np.ndarray]:
        is_selected = np.ones(len(self.features.usable), bool) if scales is None else scales > 0
        key = transform, is_selected.tobytes()
        if key not in self._scalings:
            self._scalings.setdefault(key, self._fit(transform, np.flatnonzero(is_selected)))
        return self._scalings[key]

    def _fit(self, transform: str, indices: np.ndarray) -> tuple[Scaling, np.ndarray]:
        """Return the scaling of the usable columns at `indices`, and the index of each input."""
        X = self.features.X
        matrix = self._matrix if len(indices) == self._matrix.shape[1] else self._matrix[:, indices]
        columns, is_continuous = self.features.usable[indices], self._is_continuous[indices]
        derived: tuple[DerivedInput, ...] = self.features.inputs
        if transform in ("ranks", "whitened") and is_continuous.any():
            block = (Ranks if transform == "ranks" else Whitening).fit(X, columns[is_continuous])
            first_column = X.shape[1] + sum(existing.width for existing in derived)
            values = self._compute_block(Derivation(block), None)
            matrix = np.hstack([matrix[:, ~is_continuous], values])
            columns = np.append(columns[~is_continuous], first_column + np.arange(block.width))
            derived = (*derived, block)
            indices = np.append(indices[~is_continuous], indices[is_continuous])
        continuous_count = int(is_continuous.sum() + (columns >= X.shape[1]).sum())
        scaling = _fit_scaling(transform, matrix, continuous_count)
        return scaling.reading(columns, X.shape[1], derived), indices[scaling.columns]


def _fit_scaling(transform: str, matrix: np.ndarray, continuous_count: int) -> Scaling:
    # "logs" does not clip outliers, so that the search can keep those that are informative.
    scaling = Scaling.standard(matrix, reach=_INPUT_MARGIN, tame=transform != "logs")
    if transform in ("plain", "ranks", "whitened") or matrix.shape[1] > _MAX_ASINH_COLUMNS:
        return scaling
    scaling = scaling.curved(matrix, logarithms=transform == "logs")
    if transform not in _RAMP_HEIGHTS:
        return scaling
    ramp_count = min(_MAX_RAMPS_PER_COLUMN, _MAX_RAMPS // max(continuous_count, 1))
    return scaling.with_ramps(matrix, ramp_count, _RAMP_HEIGHTS[transform])
