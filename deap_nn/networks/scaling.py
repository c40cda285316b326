"""The fixed transformation between a table's raw columns and a network's units."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from deap_nn.networks.features import DerivedInput, compute_derived_columns, list_column_names
from deap_nn.networks.kernels.forward import (
    CENTER,
    COLUMN,
    GAIN,
    HIGH,
    LOW,
    OFFSET,
    SCALE,
    USE_ASINH,
)
from deap_nn.networks.targets import Targets, compute_weighted_moments

# The maximum row count for fitting asinh transforms and ramps.
_SAMPLE_ROWS = 4096
# Wide tables use fewer rows to fit asinh transforms, because a deadline cannot interrupt that.
_ASINH_SAMPLE_ELEMENTS, _MIN_ASINH_SAMPLE_ROWS = 400_000, 256
# For arguments of at least _LOG_SCALE, asinh(x) equals log(2 x) to within 3e-7.
_LOG_SCALE = 1e3
# Predictions are clipped at this multiple of the training targets' range beyond that range.
TARGET_MARGIN = 2.0
# With the log link: the margins below and above the training targets, in log units.
_LOG_MARGINS = 7.0, 1.1
_OUTLIER_GAP_RATIO, _MIN_DISTINCT_VALUES = 4, 8
# Extreme values are inliers if they occur in more than two rows and in more than this fraction.
_MAX_OUTLIER_FRACTION = 0.01
_TRIM_COUNTS = ((2, 2), (2, 1), (1, 2), (2, 0), (0, 2), (1, 1), (1, 0), (0, 1))
EXPONENTIAL_SHIFT = 40.0
"""An asinh row whose offset is minus this is a logarithm, since sinh(z + 40) = c * exp(z)."""


@dataclass(frozen=True, eq=False)
class Scaling:
    """Features made from raw columns: `gain * f((clip(x, low, high) - center) * scale) + offset`.

    `f` is asinh, which is logarithmic far from `center`, if the feature's `curved` flag is set, and
    the identity otherwise. A column may produce any number of features.

    Attributes
    ----------
    table : ndarray of shape (features, 8)
        Per feature: column, low, high, center, scale, curved, gain, offset.
    n_columns : int
        The number of raw columns.
    derived : tuple of DerivedInput
        Additional columns, whose indices in `table` start at `n_columns`.
    is_ramp : ndarray of bool, shape (features,)
        Marks the piecewise-linear features, whose `low` and `high` lie within the data's range.
    """

    table: np.ndarray
    n_columns: int
    derived: tuple[DerivedInput, ...] = ()
    is_ramp: np.ndarray = None  # type: ignore[assignment]

    def __post_init__(self) -> None:
        table = np.array(self.table, dtype=np.float64, order="C")
        if table.ndim != 2 or table.shape[1] != 8 or np.isnan(table).any():
            raise ValueError("table must have shape (features, 8), and contain no NaN.")
        width = self.n_columns + sum(derived_input.width for derived_input in self.derived)
        if not ((table[:, COLUMN] >= 0) & (table[:, COLUMN] < width)).all():
            raise ValueError(f"table must have column indices from 0 to {width - 1}.")
        is_ramp = (
            np.zeros(len(table), bool) if self.is_ramp is None else np.array(self.is_ramp, bool)
        )
        if is_ramp.shape != (len(table),):
            raise ValueError(f"is_ramp must have shape ({len(table)},); got {is_ramp.shape}.")
        object.__setattr__(self, "table", table)
        object.__setattr__(self, "is_ramp", is_ramp)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.table, self.n_columns, self.derived, self.is_ramp)

    def __len__(self) -> int:
        return len(self.table)

    @property
    def columns(self) -> np.ndarray:
        """The index of each feature's raw or derived column."""
        return self.table[:, COLUMN].astype(np.intp)

    @classmethod
    def identity(cls, n_columns: int) -> Self:
        table = np.tile([0, -np.inf, np.inf, 0, 1, 0, 1, 0], (n_columns, 1))
        table[:, COLUMN] = np.arange(n_columns)
        return cls(table, n_columns)

    @classmethod
    def standard(
        cls, X: np.ndarray, weights: np.ndarray | None = None, reach: float = 0.5, tame: bool = True
    ) -> Self:
        """Standardize each column, and clip it at `reach` times its range beyond that range.

        With `tame`, the range and moments exclude outliers, such as a sentinel value of -9999,
        which would otherwise compress the rest of the column.
        """
        table = cls.identity(X.shape[1]).table
        # Process the columns in chunks, to keep temporary arrays small.
        for chunk in np.array_split(np.arange(X.shape[1]), min(1 + X.size // 2**20, X.shape[1])):
            values = np.asfortranarray(X[:, chunk])
            low, high = (
                compute_inlier_ranges(values) if tame else (values.min(axis=0), values.max(axis=0))
            )
            values = np.clip(values, low, high)
            column_weights = (
                np.ones_like(values) if weights is None else np.asfortranarray(weights[:, chunk])
            )
            center, std = compute_weighted_moments(values, column_weights)
            # Scale binary columns by their range, or a rare value would dominate other inputs.
            is_binary = (low < high) & ((values == low) | (values == high)).all(axis=0)
            scale = np.where(is_binary, 2, 1) / np.where(is_binary, high - low, std)
            margin = reach * (high - low)
            table[chunk, LOW], table[chunk, HIGH] = low - margin, high + margin
            table[chunk, CENTER], table[chunk, SCALE] = center, scale
        return cls(table, X.shape[1])

    @classmethod
    def of_targets(cls, targets: Targets) -> Self | None:
        """Return the standard scaling of regression scores, or None for classification."""
        if not targets.loss.numeric:
            return None
        if targets.loss.additive:
            scaling = cls.standard(targets.values, targets.weights, TARGET_MARGIN, tame=False)
            if not targets.loss.quadratic:
                # The loss may have a scale parameter, so use the same units as `Targets` does.
                scaling.table[:, [CENTER, SCALE]] = np.c_[targets.center, 1 / targets.spread]
            if targets.loss.quantile is not None:
                # Outliers do not affect a quantile, but a network that overfits one would also
                # predict extreme values for nearby rows.
                scaling.table[:, [LOW, HIGH]] = _exclude_outliers(targets.values, scaling)
            return scaling
        scaling, values = cls.identity(targets.n_outputs), targets.values
        min_positive = values.min(axis=0, where=values > 0, initial=np.inf)
        scaling.table[:, LOW] = np.minimum(np.log(min_positive), targets.center) - _LOG_MARGINS[0]
        scaling.table[:, HIGH] = np.log(values.max(axis=0)) + _LOG_MARGINS[1]
        scaling.table[:, CENTER] = targets.center
        return scaling

    def curved(self, X: np.ndarray, logarithms: bool = False) -> Self:
        """Return this standard scaling with asinh applied to skewed or heavy-tailed columns.

        With `logarithms`, positive columns are log-transformed, which makes power laws linear.
        """
        table = self.table.copy()
        n_rows = max(_ASINH_SAMPLE_ELEMENTS // len(self), _MIN_ASINH_SAMPLE_ROWS)
        for feature, column in zip(table, self.columns, strict=True):
            values = subsample_rows(_subsample_sorted(X[:, column]), n_rows)
            values = np.clip(values, feature[LOW], feature[HIGH])
            takes_log = logarithms and _is_log_suitable(values)
            parameters = (0.0, _LOG_SCALE / values[0]) if takes_log else _fit_asinh(values)
            if parameters is None:
                continue
            center, scale = parameters
            transformed = np.arcsinh((values - center) * scale)
            feature[[CENTER, SCALE, USE_ASINH]] = center, scale, 1
            feature[[GAIN, OFFSET]] = 1 / transformed.std(), -transformed.mean() / transformed.std()
            # Tighten the clipping limits to a margin of half the transformed range.
            ends = np.arcsinh((values[[0, -1]] - center) * scale)
            low, high = center + np.sinh(ends + np.array([-0.5, 0.5]) * np.ptp(ends)) / scale
            feature[[LOW, HIGH]] = max(feature[LOW], low), min(feature[HIGH], high)
        return replace(self, table=table)

    def with_ramps(self, X: np.ndarray, n_ramps: int, height: float) -> Self:
        """Add `n_ramps` ramps between each column's quantiles, which can represent steps.

        This is the piecewise-linear encoding of Gorishniy, Rubachev and Babenko (2022).
        """
        if n_ramps < 2:
            return self
        rows: list[Any] = []
        is_ramp: list[bool] = []
        for feature, column in zip(self.table, self.columns, strict=True):
            rows.append(feature)
            values = np.clip(_subsample_sorted(X[:, column]), feature[LOW], feature[HIGH])
            knots = np.unique(values)
            if len(knots) > n_ramps + 1:
                knots = np.unique(
                    np.quantile(values, np.linspace(0, 1, n_ramps + 1), method="nearest")
                )
            if len(knots) > 2:
                for low, high in zip(knots[:-1], knots[1:], strict=True):  # noqa: RUF007
                    center = low + (np.clip(values, low, high) - low).mean()
                    rows.append([column, low, high, center, 1 / (high - low), 0, height, 0])
            is_ramp += [False] + [True] * (len(rows) - len(is_ramp) - 1)
        return replace(self, table=np.array(rows), is_ramp=np.array(is_ramp))

    def only(self, columns: np.ndarray) -> Self:
        """Return the scaling of the features that read `columns`."""
        mask = np.isin(self.columns, columns)
        return replace(self, table=self.table[mask], is_ramp=self.is_ramp[mask])

    def reading(
        self, columns: np.ndarray, n_columns: int, derived: tuple[DerivedInput, ...]
    ) -> Self:
        """Return this scaling for a wider table, in which column i has the index `columns[i]`."""
        table = self.table.copy()
        table[:, COLUMN] = columns[self.columns]
        return replace(self, table=table, n_columns=n_columns, derived=derived)

    def weighted(self, factors: np.ndarray) -> Self:
        """Return the features times their factors, without those whose factor is zero."""
        table = self.table.copy()
        table[:, [GAIN, OFFSET]] *= factors[:, None]
        return replace(self, table=table[factors != 0], is_ramp=self.is_ramp[factors != 0])

    def raw_totals(self, values: np.ndarray) -> np.ndarray:
        """Sum per-feature `values` by raw column, splitting a derived column's evenly."""
        widths = [derived.width for derived in self.derived]
        totals = np.bincount(self.columns, values, self.n_columns + sum(widths))
        raw, *parts = np.split(totals, np.cumsum([self.n_columns, *widths])[:-1])
        for derived, part in zip(self.derived, parts, strict=True):
            raw[list(derived.columns)] += (
                part if derived.elementwise else part.sum() / len(derived.columns)
            )
        return raw

    def column_names(self, names: Sequence[str]) -> list[str]:
        """Return the raw columns' names, followed by those of the derived ones."""
        return list_column_names(self.derived, names)

    def derive(self, X: np.ndarray) -> np.ndarray:
        """Return the derived columns of raw `X`."""
        return compute_derived_columns(self.derived, X)

    def transform(self, X: Any, derived: Any = None) -> Any:
        """Return the (rows, features) scaled inputs of raw `X`, as the kernels compute them."""
        if self.derived:
            X = np.hstack([X, self.derive(X) if derived is None else derived])
        _, low, high, center, scale, curved, gain, offset = self.table.T
        scaled = (np.clip(X[:, self.columns], low, high) - center) * scale
        if np.count_nonzero(curved):
            scaled = np.where(curved != 0, np.arcsinh(scaled), scaled)
        return gain * scaled + offset

    def invert(self, features: Any) -> Any:
        """Map (rows, features) back to raw values, clipped to `low` and `high`."""
        _, low, high, center, scale, curved, gain, offset = self.table.T
        if curved.all() and (offset == -EXPONENTIAL_SHIFT).all():
            exponents = (features - offset) / gain - np.log(2 * scale)
            values = np.exp(np.clip(exponents, -700, 700))
        elif np.count_nonzero(curved):
            scaled = (features - offset) / gain
            values = np.where(curved != 0, np.sinh(np.clip(scaled, -100, 100)), scaled) / scale
        else:
            values = (features - offset if np.count_nonzero(offset) else features) / (gain * scale)
        return np.clip(values + center, low, high)


def _exclude_outliers(values: np.ndarray, scaling: Scaling) -> np.ndarray:
    """Return the (columns, 2) clipping limits, set to the inlier range on sides with outliers."""
    inlier_limits = np.column_stack(compute_inlier_ranges(values))
    is_outlier = inlier_limits != np.column_stack([values.min(axis=0), values.max(axis=0)])
    return np.where(is_outlier, inlier_limits, scaling.table[:, [LOW, HIGH]])


def subsample_rows(X: np.ndarray, max_rows: int = _SAMPLE_ROWS) -> np.ndarray:
    """Return up to `max_rows` evenly spaced rows of `X`."""
    return X if len(X) <= max_rows else X[np.linspace(0, len(X) - 1, max_rows).astype(np.intp)]


def _subsample_sorted(values: np.ndarray) -> np.ndarray:
    """Return an evenly spaced subsample of the sorted `values`."""
    return subsample_rows(np.sort(values))


def compute_inlier_ranges(
    X: np.ndarray, max_fraction: float = _MAX_OUTLIER_FRACTION
) -> tuple[np.ndarray, np.ndarray]:
    """Return the minimum and maximum of each column, excluding outliers."""
    sorted_values = np.sort(X, axis=0)
    low, high = sorted_values[0].copy(), sorted_values[-1].copy()
    # Only columns with a large gap between consecutive values can have outliers.
    max_gap = np.diff(sorted_values, axis=0).max(axis=0, initial=0)
    max_outliers = min(int(max(4, max_fraction * len(X))), (len(X) - 1) // 2)
    min_span = sorted_values[-1 - max_outliers] - sorted_values[max_outliers]
    has_gap = (max_gap > (high - low) / 5) & (max_gap > _OUTLIER_GAP_RATIO * min_span)
    for j in np.flatnonzero(has_gap & (max_gap < high - low)):
        low[j], high[j] = compute_inlier_range(sorted_values[:, j], max_fraction)
    return low, high


def compute_inlier_range(
    values: np.ndarray, max_fraction: float = _MAX_OUTLIER_FRACTION
) -> tuple[float, float]:
    """Return the minimum and maximum, excluding up to two distinct outliers at each end.

    Outliers occur in at most `max_fraction` of the rows, and are separated from the inliers by more
    than _OUTLIER_GAP_RATIO times the inliers' range. Heavy-tailed inliers require a larger gap.
    """
    distinct, counts = np.unique(values, return_counts=True)
    for below, above in _TRIM_COUNTS if len(distinct) >= _MIN_DISTINCT_VALUES else ():
        inliers = distinct[below : len(distinct) - above]
        span = inliers[-1] - inliers[0]
        tail_factor = max(
            span / (4 * (inliers[3 * len(inliers) // 4] - inliers[len(inliers) // 4])), 1
        )
        gaps = [inliers[0] - distinct[below - 1]] if below else []
        gaps += [distinct[-above] - inliers[-1]] if above else []
        outlier_count = len(values) - counts[below : len(distinct) - above].sum()
        is_rare = outlier_count <= max(2, below + above, max_fraction * len(values))
        if is_rare and min(gaps) > _OUTLIER_GAP_RATIO * tail_factor * span:
            return inliers[0], inliers[-1]
    return distinct[0], distinct[-1]


def _is_log_suitable(sorted_values: np.ndarray) -> bool:
    return bool(
        sorted_values[0] > 1e-12 * sorted_values[-1] > 0
        and sorted_values[-1] > 1.5 * sorted_values[0]
    )


def _fit_asinh(values: np.ndarray) -> tuple[float, float] | None:
    """Return the asinh (center, scale) that best normalizes the sorted `values`, or None."""
    distinct = np.unique(values)
    if len(distinct) < 4:
        return None
    low, high, median = values[0], values[-1], values[len(values) // 2]
    # The range of the central 80 % of the distinct values is robust to outliers and ties.
    trim_count = len(distinct) // 10
    central_range = float(distinct[-1 - trim_count] - distinct[trim_count])
    candidates = [(end, k / central_range) for end in (low, high) for k in (1, 3, 10, 30)]
    candidates += [(median, 1 / central_range), (median, 4 / central_range)]
    candidates += [(0.0, _LOG_SCALE / low)] if _is_log_suitable(values) else []
    centers, scales = np.array(candidates).T[:, :, None]
    transformed = np.vstack(
        [(values - low) / (high - low), np.arcsinh((values - centers) * scales)]
    )
    mean, std = transformed.mean(axis=1, keepdims=True), transformed.std(axis=1, keepdims=True)
    transformed = (transformed - mean) / std
    squares = transformed * transformed
    skew, excess = (squares * transformed).mean(axis=1), (squares * squares).mean(axis=1) - 3
    non_normality = np.abs(skew) + 0.1 * np.maximum(excess, 0)
    best = int(non_normality[1:].argmin())
    return candidates[best] if non_normality[best + 1] < non_normality[0] - 0.3 else None
