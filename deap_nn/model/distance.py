"""The distance of a row from the training data, as the prediction error that it implies.

Outside the training data, the slopes of the target and of the model along a feature are taken to be
independent, each with the model's root mean square slope inside the data. A distance times their
difference is then an error, in units of the target's standard deviation.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np
from scipy.spatial.distance import cdist

from deap_nn.data.folds import assign_folds
from deap_nn.networks import Features
from deap_nn.networks.scaling import compute_inlier_ranges

MIN_AVERAGED_ROWS = 3
"""Every stored statistic averages at least this many rows, so that none reveals a single row."""
CONSTANT_COLUMN_VARIANCE = 4.0
"""The variance, relative to the target's, that a change in a constant column adds."""

_MAX_JOINT_FEATURES = 16
_MAX_CLUSTERS = 16
_MAX_SAMPLE_ROWS = 3000
_SLOPE_SAMPLE_ROWS = 24
_SLOPE_STEP = 0.1
_FOLD_COUNT = 4
# A feature without effect inside its range may have one outside. The unit is target standard
# deviations per range.
_MIN_SLOPE = 0.5
# The out-of-fold errors already include distances that are typical of new rows, so only the excess
# over this quantile of the held-out distances counts.
_TYPICAL_QUANTILE = 0.95
_FLOAT32_TOLERANCE = 1e-6
_MAX_DISTANCE = 1e6


class Box(NamedTuple):
    """The rows for which `low <= row @ axes <= high`. The columns of `axes` are orthonormal."""

    axes: np.ndarray
    low: np.ndarray
    high: np.ndarray


@dataclass(frozen=True, eq=False)
class TrainingRegion:
    """The range of each feature, and boxes around clusters of the most important features.

    Attributes
    ----------
    low, high : ndarray of shape (features,)
        The range, without outliers. They are equal for a constant feature.
    sentinels : ndarray of shape (2, features)
        A frequent value below and above the range, such as -9999; otherwise `low` and `high`.
    slopes : ndarray of shape (features,)
        In target standard deviations per range. A feature of slope 0 is ignored.
    joint_features : ndarray of int
        The features that `boxes` enclose, after `scale_joint_features`.
    boxes : tuple of Box
    typical_distances : ndarray of shape (3,)
        Subtracted from the three distances of `measure_distances`.
    """

    low: np.ndarray
    high: np.ndarray
    sentinels: np.ndarray
    slopes: np.ndarray
    joint_features: np.ndarray
    boxes: tuple[Box, ...]
    typical_distances: np.ndarray

    @classmethod
    def fit(
        cls,
        predict: Callable[[np.ndarray], np.ndarray],
        features: Features,
        strengths: np.ndarray,
        groups: np.ndarray,
        rng: np.random.Generator,
    ) -> Self:
        """Fit to `features`. The results of `predict` are in target standard deviations."""
        inlier_range = compute_inlier_ranges(features.X, max_fraction=1)
        inliers = np.clip(features.X, *inlier_range)
        low, high = _estimate_range(inliers)
        rows = rng.permutation(len(inliers))[:_MAX_SAMPLE_ROWS]
        sample = inliers[rows]

        slopes = _MIN_SLOPE * np.isin(features.roles, ["number", "cycle"])
        eligible = np.flatnonzero((features.roles == "number") & (low < high) & (strengths > 0))
        joint = eligible[np.argsort(-strengths[eligible], kind="stable")[:_MAX_JOINT_FEATURES]]
        measured = _measure_slopes(predict, sample[:_SLOPE_SAMPLE_ROWS], joint, low, high)
        slopes[joint] = np.maximum(np.sqrt(2) * measured, _MIN_SLOPE)
        sentinels = _find_sentinels(features.X, inlier_range, (low, high))
        region = cls(low, high, sentinels, slopes, joint, (), np.zeros(3))

        points = region.scale_joint_features(sample)
        clusters = _assign_clusters(points)
        folds = assign_folds(_FOLD_COUNT, np.unique(groups[rows], return_inverse=True)[1], rng)
        distances = np.zeros((len(sample), 3))
        for fold in np.unique(folds) if folds.any() else ():
            train = folds != fold
            fold_low, fold_high = _estimate_range(sample[train])
            boxes = _fit_boxes(points[train], clusters[train])
            fold_region = replace(region, low=fold_low, high=fold_high, joint_features=joint[:0])
            distances[~train] = fold_region.measure_distances(sample[~train])
            distances[~train, 2] = _measure_box_distances(points[~train], boxes)
        typical = np.quantile(distances, _TYPICAL_QUANTILE, axis=0).astype(np.float16)
        boxes = _fit_boxes(points, clusters)
        return replace(region, boxes=boxes, typical_distances=typical.astype(np.float64))

    def scale_joint_features(self, X: np.ndarray) -> np.ndarray:
        """Return `joint_features`, clipped to their ranges, in target standard deviations."""
        low, high, slopes = (v[self.joint_features] for v in (self.low, self.high, self.slopes))
        return (np.clip(X[:, self.joint_features], low, high) - low) / (high - low) * slopes

    def measure_distances(self, X: np.ndarray) -> np.ndarray:
        """Return each row's distance from the ranges, from the constants, and from the boxes."""
        excess = np.abs(X - np.clip(X, self.low, self.high))
        for values in self.sentinels:
            np.minimum(excess, np.abs(X - values), out=excess)
        span = self.high - self.low
        constant = np.flatnonzero((span == 0) & (self.slopes > 0))
        changed = excess[:, constant] > _FLOAT32_TOLERANCE * np.abs(self.low[constant])
        with np.errstate(over="ignore"):
            excess = np.minimum(excess / np.where(span > 0, span, np.inf), _MAX_DISTANCE)
        return np.column_stack(
            [
                np.linalg.norm(excess * self.slopes, axis=1),
                np.sqrt(CONSTANT_COLUMN_VARIANCE * changed.sum(axis=1)),
                _measure_box_distances(self.scale_joint_features(X), self.boxes),
            ]
        )

    def compute_variance(self, X: np.ndarray) -> np.ndarray:
        """Return the variance that each row's distance adds, relative to the target's."""
        return (np.maximum(self.measure_distances(X) - self.typical_distances, 0) ** 2).sum(axis=1)


def _estimate_range(X: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return each column's limits, extrapolated from averages of its most extreme values."""
    ordered, count = np.sort(X, axis=0), MIN_AVERAGED_ROWS
    if len(X) < 2 * count:
        offsets = ordered - ordered[0]
        center, radius = ordered[0] + offsets.mean(axis=0), np.abs(offsets).mean(axis=0)
        return center - 2 * radius, center + 2 * radius
    limits = []
    for tail in (ordered, ordered[::-1]):
        # Averaging offsets from tail[0] keeps the limit exact if the extreme values are equal.
        outer, inner = (tail[: 2 * count] - tail[0]).reshape(2, count, -1).mean(axis=1)
        limits.append(tail[0] + outer + (outer - inner) * 2 / count)
    # A column that differs from its mode in a single row counts as constant.
    is_constant = ordered[1] == ordered[-2]
    low, high = np.where(is_constant, ordered[1], limits)
    return low, high


def _find_sentinels(
    X: np.ndarray, inlier_range: tuple[np.ndarray, ...], defaults: tuple[np.ndarray, ...]
) -> np.ndarray:
    sentinels = np.array(defaults)
    for side, is_outlier in enumerate((inlier_range[0] > X, inlier_range[1] < X)):
        for column in np.flatnonzero(is_outlier.any(axis=0)):
            values, counts = np.unique(X[is_outlier[:, column], column], return_counts=True)
            if counts.max() >= MIN_AVERAGED_ROWS:
                sentinels[side, column] = values[counts.argmax()]
    return sentinels


def _measure_slopes(
    predict: Callable[[np.ndarray], np.ndarray],
    X: np.ndarray,
    columns: np.ndarray,
    low: np.ndarray,
    high: np.ndarray,
) -> np.ndarray:
    """Return the largest output's root mean square slope per range, along each of `columns`."""
    if not len(columns):
        return np.empty(0)
    # The differences are spread evenly over the range. In a skewed column, the slope among the
    # majority of rows is a poor estimate of the slope near the edge.
    starts = np.linspace(0, 1 - _SLOPE_STEP, len(X))
    fractions = np.array([starts, starts + _SLOPE_STEP])
    pairs = np.tile(X, (len(columns), 2, 1, 1))
    for pair, column in zip(pairs, columns, strict=True):
        pair[:, :, column] = low[column] + fractions * (high[column] - low[column])
    predictions = predict(pairs.reshape(-1, X.shape[1])).reshape(*pairs.shape[:3], -1)
    slopes = (predictions[:, 1] - predictions[:, 0]) / _SLOPE_STEP
    return np.sqrt((slopes**2).mean(axis=1)).max(axis=1)


def _assign_clusters(points: np.ndarray) -> np.ndarray:
    """Return k-means cluster indices, with enough rows per cluster to estimate a box."""
    count = min(len(points) // (15 + 5 * points.shape[1]), _MAX_CLUSTERS)
    clusters = np.zeros(len(points), dtype=np.intp)
    if count < 2 or not points.size:
        return clusters
    centers = points[:count]
    for _ in range(10):
        nearest = cdist(points, centers, "sqeuclidean").argmin(axis=1)
        clusters = np.unique(nearest, return_inverse=True)[1]
        sums = np.column_stack([np.bincount(clusters, column) for column in points.T])
        centers = sums / np.bincount(clusters)[:, None]
    return clusters


def _fit_boxes(points: np.ndarray, clusters: np.ndarray) -> tuple[Box, ...]:
    """Return a box along the principal axes of each cluster that is large enough to average."""
    boxes = []
    for cluster in np.flatnonzero(np.bincount(clusters) >= 2 * MIN_AVERAGED_ROWS):
        if (members := points[clusters == cluster]).size:
            centered = members - members.mean(axis=0)
            axes = np.linalg.eigh(centered.T @ centered).eigenvectors
            boxes.append(Box(axes, *_estimate_range(members @ axes)))
    return tuple(boxes)


def _measure_box_distances(points: np.ndarray, boxes: tuple[Box, ...]) -> np.ndarray:
    distances = np.full(len(points), np.inf if boxes else 0.0)
    for axes, low, high in boxes:
        rotated = points @ axes
        excess = rotated - np.clip(rotated, low, high)
        distances = np.minimum(distances, np.linalg.norm(excess, axis=1))
    return distances
