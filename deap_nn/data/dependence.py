"""Rows that are not independent, and so must not be split across folds: duplicates and periods."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from deap_nn.data.folds import Fold, is_splitter, make_folds
from deap_nn.networks import Features, Scaling, Targets
from deap_nn.networks.kernels.blas import single_threaded_blas
from deap_nn.support.checks import check_groups, check_int
from deap_nn.support.rows import encode_groups, group_equal_rows

# A row's nearest neighbors are its duplicates if the next one is _SEPARATION times as far away.
_SEPARATION = 4.0
# A cluster of more than _MAX_CLUSTER_SIZE rows, or a tenth of the table, is a population.
_MAX_CLUSTER_SIZE = 64
# Rows are grouped if that gives less than _MAX_GROUP_RATIO times the groups of shuffled columns.
_MAX_GROUP_RATIO = 0.97
# Distances are computed within blocks of _BLOCK_ROWS rows, in at most _MAX_DIMENSIONS dimensions.
_BLOCK_ROWS = 1024
_MAX_DIMENSIONS = 64
_MAX_SAMPLE_SIZE = 1_000_000
_MIN_DATES_PER_PERIOD = 4
# A time series has this fraction of its rows in date order. Stacked series restart a few times.
_MIN_ORDERED_FRACTION = 0.8
_MAX_CONFLICT_FRACTION = 0.05
# The F statistic of the folds' mean errors is about 1 for independent rows.
_MAX_FOLD_VARIANCE_RATIO = 10
# Two rows have the same target if its squared difference is below this fraction of its variance.
_MAX_TARGET_DIFFERENCE = 0.2


def split_rows(
    features: Features,
    targets: Targets,
    cv: Any,
    groups: ArrayLike | None,
    rng: np.random.Generator,
) -> tuple[list[Fold], np.ndarray | None]:
    """Return the folds of `cv`, and a group index for each row if the rows are not independent.

    With a fold count, no fold trains on a duplicate of one of its validation rows, and without
    `groups` the folds of a numeric time series are consecutive periods. The splits of a splitter
    are used as they are.
    """
    check_groups(groups, len(targets))
    duplicates = group_duplicates(features, targets)
    fold_groups = groups
    if groups is None and not is_splitter(cv):
        periods = (
            _assign_periods(features, check_int("cv", cv, 2)) if targets.loss.numeric else None
        )
        fold_groups = duplicates if periods is None else periods
    folds = make_folds(cv, targets, fold_groups, rng, features.X)
    if duplicates is not None and not is_splitter(cv):
        # Drop training rows that duplicate a validation row. Merging their groups instead could
        # produce a single group, which cannot be split.
        is_copy = [
            np.isin(duplicates[train], duplicates[validation]) for train, validation in folds
        ]
        folds = [
            (train if mask.all() else train[~mask], validation)
            for (train, validation), mask in zip(folds, is_copy, strict=True)
        ]
    if groups is None or duplicates is None:
        return folds, duplicates if groups is None else encode_groups(groups)
    first_rows = np.unique(duplicates, return_index=True)[1][duplicates]
    return folds, encode_groups(encode_groups(groups)[first_rows])


def _assign_periods(features: Features, period_count: int) -> np.ndarray | None:
    """Return each row's period if the rows are ordered by a date column, or else None.

    In a time series, neighboring dates have correlated errors, and new rows lie after all training
    rows. So random folds would overstate the accuracy, and select models that cannot extrapolate.
    Unordered dates, such as birth dates or those of a shuffled table, are ordinary columns.
    """
    for source, column in enumerate(features.encoder.columns if features.encoder else ()):
        if column.kind == "date":
            dates = features.X[:, np.argmax(features.sources == source)]
            steps = np.diff(dates)
            ascending_count, descending_count = np.sum(steps > 0), np.sum(steps < 0)
            min_count = _MIN_ORDERED_FRACTION * (ascending_count + descending_count)
            is_ordered = max(ascending_count, descending_count) >= min_count
            if is_ordered and len(np.unique(dates)) >= _MIN_DATES_PER_PERIOD * period_count:
                periods = np.searchsorted(np.sort(dates), dates) * period_count // len(dates)
                return periods if np.ptp(periods) else None
    return None


def group_by_dependent_folds(
    outputs: np.ndarray, targets: Targets, folds: list[Fold]
) -> np.ndarray | None:
    """Return each row's fold index if the errors of the out-of-fold `outputs` depend on the fold.

    They do if each fold is a period that the networks must extrapolate to. A fold is then one
    observation, and a combiner that treated its rows as independent would fit the folds' offsets.
    """
    if not targets.loss.numeric or len(folds) < 2:
        return None
    scores = outputs.reshape(len(targets), -1, targets.n_outputs).mean(axis=1)
    fold_indices, gradients = np.zeros(len(targets), np.intp), []
    for index, (_, validation) in enumerate(folds):
        fold_indices[validation] = index
        gradients.append(targets.take(validation).derivatives(scores[validation])[0])
    between = np.var([fold.sum(axis=0) / len(fold) ** 0.5 for fold in gradients], axis=0, ddof=1)
    within = np.mean([fold.var(axis=0) for fold in gradients], axis=0)
    return fold_indices if between.sum() > _MAX_FOLD_VARIANCE_RATIO * within.sum() else None


def group_duplicates(features: Features, targets: Targets) -> np.ndarray | None:
    """Return a group index for each row, or None if rows repeat no more often than by chance.

    A duplicate in another fold rewards memorization. Equal rows are independent draws, however, if
    the columns allow only a few patterns, if a label identifies them, or if their classes differ.
    New rows then repeat them too.
    """
    X, rng = features.X, np.random.default_rng(0)
    max_neighbors = min(_MAX_CLUSTER_SIZE, len(X) // 10) - 1
    if max_neighbors < 1 or _has_conflicting_classes(X, targets):
        return None
    embed = _Embedding(features, targets, rng)
    direction = rng.normal(size=embed.dimension)
    chunks = np.array_split(np.arange(len(X)), 1 + X.size // _MAX_SAMPLE_SIZE)

    def split_blocks(row_indices: list[np.ndarray]) -> list[np.ndarray]:
        """Sort rows along `direction`, on which duplicates are adjacent, and cut them in blocks."""
        positions = np.concatenate([embed(indices) @ direction for indices in row_indices])
        return np.array_split(np.argsort(positions), -(-len(X) // _BLOCK_ROWS))

    with single_threaded_blas:
        blocks = split_blocks(chunks)
        # Up to 3 blocks from the interior of the order decide whether the table has duplicates.
        sample = [blocks[index] for index in np.unique(np.arange(1, 4) * len(blocks) // 4)]
        actual, expected = (
            np.mean(
                [_estimate_group_fraction(embed(rows, shuffle), max_neighbors) for rows in sample]
            )
            for shuffle in (False, True)
        )
        if expected < 0.5 or actual > _MAX_GROUP_RATIO * expected:
            return None
        edges = np.hstack(
            [rows[np.argwhere(_link_neighbors(embed(rows), max_neighbors)).T] for rows in blocks]
        )
    edges = edges[:, _count_rarest_label(features)[edges[0]] > np.bincount(edges[0])[edges[0]]]
    graph = coo_array((np.ones(edges.shape[1], bool), edges), shape=(len(X), len(X)))
    group_count, groups = connected_components(graph, directed=False)
    return groups.astype(np.intp) if group_count < len(X) else None


class _Embedding:
    """Maps rows to standardized points of at most `_MAX_DIMENSIONS` dimensions."""

    def __init__(self, features: Features, targets: Targets, rng: np.random.Generator) -> None:
        self.X, self.rng = features.X, rng
        sample = self.X[:: 1 + self.X.size // _MAX_SAMPLE_SIZE]
        is_integer = (features.roles == "number") & (sample % 1 == 0).all(axis=0)
        identifiers = [
            column
            for column in np.flatnonzero(is_integer)
            if len(np.unique(sample[:, column])) == len(sample)
        ]
        # Copies of a record differ in a row number or a timestamp, but have equal targets. So the
        # targets replace such columns.
        rows = np.arange(0, len(self.X), 1 + self.X.size // _MAX_SAMPLE_SIZE)
        varying = _find_varying_sources(sample, targets.values[rows], features.sources)
        ignored = np.append(features.sources[identifiers], varying)
        self.columns = np.flatnonzero(~np.isin(features.sources, ignored))
        self.values = targets.values if len(ignored) else self.X[:, :0]
        self.sources = np.append(features.sources[self.columns], [-1] * self.values.shape[1])
        self.scaling = Scaling.standard(np.hstack([sample[:, self.columns], self.values[rows]]))
        self.dimension = min(len(self.sources), _MAX_DIMENSIONS)
        self.projection = rng.normal(size=(len(self.sources), self.dimension))

    def __call__(self, rows: np.ndarray, shuffle: bool = False) -> np.ndarray:
        """Return the points of `rows`. With `shuffle`, permute each source column separately."""
        points = np.hstack([self.X[rows][:, self.columns], self.values[rows]])
        if shuffle:
            sources = np.unique(self.sources, return_inverse=True)[1]
            orders = self.rng.random((len(rows), sources.max() + 1)).argsort(axis=0)
            points = np.take_along_axis(points, orders[:, sources], axis=0)
        points = self.scaling.transform(points)
        return points if points.shape[1] == self.dimension else points @ self.projection


def _find_varying_sources(X: np.ndarray, y: np.ndarray, sources: np.ndarray) -> np.ndarray:
    """Return the source columns in which copies of a record differ, such as a replicate number.

    Rows are copies if they share a rare value in one column, and with it their targets and the
    values of most other columns.
    """
    max_difference = _MAX_TARGET_DIFFERENCE * y.var(axis=0).sum()
    for column in X.T[:_MAX_DIMENSIONS]:
        order = np.argsort(column)
        is_tie = column[order[1:]] == column[order[:-1]]
        first, second = order[1:][is_tie], order[:-1][is_tie]
        has_rare_ties = len(X) / 10 <= len(first) <= len(X) - max(len(X) / _MAX_CLUSTER_SIZE, 20)
        if has_rare_ties and ((y[first] - y[second]) ** 2).sum(axis=1).mean() < max_difference:
            varying = np.unique(sources[(X[first] != X[second]).mean(axis=0) > 0.25])
            if 2 * len(varying) < len(np.unique(sources)):
                return varying
    return sources[:0]


def _link_neighbors(points: np.ndarray, max_neighbors: int, stride: int = 1) -> np.ndarray:
    """Return a Boolean matrix that marks every `stride`-th point and its duplicates."""
    norms = (points**2).sum(axis=1)
    squares = norms[::stride, None] + norms - 2 * points[::stride] @ points.T
    # The floor removes the rounding error of the expansion, so that equal points tie.
    squares = np.maximum(squares, 1e-12 * (norms.max() + 1)).astype(np.float32)
    nearest = np.sort(squares, axis=1)[:, : max_neighbors + 2]
    is_separated = nearest[:, 1:] > _SEPARATION**2 * nearest[:, :-1]
    is_linked = squares <= (nearest[:, :-1] * is_separated).max(axis=1, keepdims=True)
    is_linked[np.arange(len(squares)), np.arange(0, len(points), stride)] = True
    return is_linked


def _estimate_group_fraction(points: np.ndarray, max_neighbors: int) -> float:
    """Return the number of groups among `points`, divided by the number of points."""
    stride = 1 + 4 * len(points) // _BLOCK_ROWS
    return float((1 / _link_neighbors(points, max_neighbors, stride).sum(axis=1)).mean())


def _has_conflicting_classes(X: np.ndarray, targets: Targets) -> bool:
    """Return whether equal rows of `X` differ in class too often to be copies of one record."""
    if targets.loss.numeric:
        return False
    patterns = group_equal_rows(X)
    repeated_count = np.count_nonzero(np.bincount(patterns) > 1)
    conflict_count = (
        group_equal_rows(np.column_stack([patterns, targets.values])).max() - patterns.max()
    )
    return bool(conflict_count > _MAX_CONFLICT_FRACTION * repeated_count)


def _count_rarest_label(features: Features) -> np.ndarray:
    """Return for each row how many rows have its rarest label; infinity without label columns."""
    counts = np.full(len(features), np.inf)
    for column in np.flatnonzero(np.isin(features.roles, ["label", "code"])):
        codes = np.unique(features.X[:, column], return_inverse=True)[1]
        counts = np.minimum(counts, np.bincount(codes)[codes])
    return counts
