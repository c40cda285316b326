"""The regularized blend: the tuned toolbox's starting point and default result.

A wide pool is first screened for its few useful networks. Their weights are non-negative and
shrunk towards a prior, unless signed weights win a cross-validation.
"""

from functools import cached_property

import numpy as np

from deap_nn.data.folds import assign_folds
from deap_nn.data.selection import is_significantly_better
from deap_nn.ensemble import blends
from deap_nn.ensemble.formula import build_blend_tokens
from deap_nn.ensemble.table import PoolTable
from deap_nn.networks.kernels.blas import single_threaded_blas
from deap_nn.networks.links import apply_link
from deap_nn.networks.targets import Targets
from deap_nn.support.deadline import Deadline, read_clock
from deap_nn.trees.programs import Token

# A gain is significant if it exceeds both _MIN_STANDARD_ERRORS and _MIN_GAIN_FRACTION of the loss,
# on at least _MIN_GROUP_COUNT groups of rows.
_MIN_STANDARD_ERRORS = 3.0
_MIN_GAIN_FRACTION = 0.02
_MIN_GROUP_COUNT = 10
_RIDGE_PENALTIES = (1e-2, 1e-4, 1e-6, 1e-8)
_FOLD_COUNT = 5
# The maximum number of target values on which weights are fitted, penalties are cross-validated,
# and networks are screened or ranked.
_MAX_FIT_VALUES = 200_000
_MAX_CV_VALUES = 10_000
_MAX_SCREENING_VALUES = 4000
_MAX_FOLD_OPERATIONS = 2 * 10**8
# Under a time limit, the first fit uses _INITIAL_NETWORK_COUNT networks and _INITIAL_VALUE_COUNT
# target values. They are doubled while a fit takes less than _TIME_FRACTION of the remaining time.
_INITIAL_NETWORK_COUNT = 64
_INITIAL_VALUE_COUNT = _MAX_FIT_VALUES // 16
_TIME_FRACTION = 0.15
# Screening applies to pools with more networks than this, and selects at most this many.
_MAX_SCREENED_COUNT = 30
# A residual below this fraction of a column's sum of squares is rounding error.
_ROUNDING_TOLERANCE = 1e-9


def has_significant_gain(
    scores: np.ndarray, baseline_scores: np.ndarray, table: PoolTable, strictness: float = 1.0
) -> bool:
    """Return whether the (rows, outputs) `scores` are significantly better than `baseline_scores`.

    `strictness` multiplies `_MIN_STANDARD_ERRORS` and `_MIN_GAIN_FRACTION`.
    """
    targets = table.targets
    losses, baseline_losses = targets.row_losses(scores), targets.row_losses(baseline_scores)
    max_loss = (1 - strictness * _MIN_GAIN_FRACTION) * baseline_losses.sum()
    if table.group_count < _MIN_GROUP_COUNT or losses.sum() > max_loss:
        return False
    if targets.loss.numeric:
        # Compare square roots, or a few large losses would dominate the standard error.
        losses, baseline_losses = np.sqrt(np.abs([losses, baseline_losses]))
    else:
        # Compare Brier scores. Log loss would reward confidence where both are correct.
        residuals = apply_link(np.array([scores, baseline_scores]), "softmax") - targets.values
        losses, baseline_losses = (targets.weights * residuals**2).sum(axis=2)
    threshold = strictness * _MIN_STANDARD_ERRORS
    return is_significantly_better(losses, baseline_losses, threshold, table.groups)


class RegularizedBlender:
    """Fits regularized blends to rows of `table`. Networks and penalty are selected on all rows."""

    def __init__(self, table: PoolTable, seed: int, deadline: Deadline) -> None:
        self.table, self.seed, self.deadline = table, seed, deadline
        self._penalties_by_network_count: dict[int, float | None] = {}

    @cached_property
    def members(self) -> np.ndarray:
        """The sorted indices of the networks that blends may use."""
        with single_threaded_blas, np.errstate(under="ignore"):
            return _screen_networks(self.table)

    @cached_property
    def _members_by_error(self) -> np.ndarray:
        table = self.table.take_networks(self.members).subsample_rows(_MAX_SCREENING_VALUES)
        return self.members[np.argsort(list(map(table.targets.error, table.scores)), kind="stable")]

    @np.errstate(under="ignore")
    def fit(self, table: PoolTable, max_size: int | None = None) -> list[tuple[Token, ...]]:
        """Return the blend for `table`, then sparser ones. Those above `max_size` are omitted."""
        max_networks = network_count = len(self.members)
        max_values = value_count = min(table.targets.values.size, _MAX_FIT_VALUES)
        if self.deadline.remaining_seconds < np.inf:
            network_count, value_count = _INITIAL_NETWORK_COUNT, _INITIAL_VALUE_COUNT
        while True:
            start_time = read_clock()
            is_subset = network_count < max_networks
            members = np.sort(self._members_by_error[:network_count]) if is_subset else self.members
            trees = self._fit_members(table, members, min(value_count, max_values))
            is_complete = not is_subset and value_count >= max_values
            if (
                is_complete
                or read_clock() - start_time > _TIME_FRACTION * self.deadline.remaining_seconds
            ):
                return [tree for tree in trees if len(tree) <= (max_size or len(tree))] or [(0.0,)]
            if is_subset:
                network_count *= 2
            else:
                value_count *= 2

    def _fit_members(
        self, table: PoolTable, members: np.ndarray, value_count: int
    ) -> list[tuple[Token, ...]]:
        table = table.take_networks(members).subsample_rows(value_count)
        terms, targets = _append_ones(table.scores), table.targets
        penalties = self._penalties_by_network_count
        with single_threaded_blas:
            if len(members) not in penalties and not self.deadline.passed:
                penalties[len(members)] = _select_penalty(
                    self.table.take_networks(members), self.seed
                )
            weights = np.append(blends.fit_shrunk_weights(terms[:-1], targets), 0)
            # So few groups cannot determine a common factor; it would only fit their offsets.
            if targets.loss.numeric and table.group_count < _MIN_GROUP_COUNT and weights.any():
                weights /= weights.sum()
            if (penalty := penalties.get(len(members))) is not None:
                [weights] = blends.fit_ridge_weights(terms, targets, weights, [penalty])
                weights[np.abs(weights) < 1e-10 * np.abs(weights).max()] = 0  # Rounding error.
            weights = _refit_intercept(weights, terms, targets)
            pruned = list(blends.iter_pruned_weights(weights, terms, targets))
        # Consecutive blends of more than 24 terms hardly differ, so only every 8th is returned.
        path = [blend for i, (size, blend) in enumerate(pruned) if size <= 24 or i % 8 == 0]
        path = [_refit_intercept(blend, terms, targets) if blend[-1] else blend for blend in path]
        return [build_blend_tokens(np.bincount(members, blend[:-1]), blend[-1]) for blend in path]


def _append_ones(scores: np.ndarray) -> np.ndarray:
    """Return `scores` with a last term of ones, whose weight is the intercept."""
    return np.concatenate([scores, np.ones_like(scores[:1])])


def _refit_intercept(weights: np.ndarray, terms: np.ndarray, targets: Targets) -> np.ndarray:
    """Solve for the last of `weights` exactly, since Newton steps approach a quantile slowly."""
    return np.append(weights[:-1], weights[-1] + blends.fit_intercept(weights, terms, targets))


def _select_penalty(table: PoolTable, seed: int) -> float | None:
    """Return the ridge penalty whose signed blend beats the non-negative one in cross-validation.

    Return None unless the gain is significant.
    """
    value_count = max(_MAX_FOLD_OPERATIONS // table.network_count**2, 200)
    table = table.subsample_rows(min(_MAX_CV_VALUES, value_count))
    if table.group_count < _MIN_GROUP_COUNT:
        return None
    terms, targets = _append_ones(table.scores), table.targets
    # Skip the cross-validation if no signed blend gains even on its training rows.
    baseline, *candidates = _predict_candidates(terms, targets, terms)
    if not any(has_significant_gain(scores, baseline, table, 0.5) for scores in candidates):
        return None
    fold_indices = assign_folds(_FOLD_COUNT, table.groups, np.random.default_rng(seed))
    scores = np.empty((1 + len(_RIDGE_PENALTIES), *targets.values.shape))
    for mask in (fold_indices == fold for fold in range(_FOLD_COUNT)):
        train_terms, validation_terms = (terms.compress(rows, axis=1) for rows in (~mask, mask))
        scores[:, mask] = _predict_candidates(train_terms, targets.take(~mask), validation_terms)
    best = int(np.argmin(list(map(targets.error, scores[1:]))))
    is_significant = has_significant_gain(scores[1 + best], scores[0], table)
    return _RIDGE_PENALTIES[best] if is_significant else None


def _predict_candidates(
    terms: np.ndarray, targets: Targets, validation_terms: np.ndarray
) -> list[np.ndarray]:
    """Return the validation scores of the non-negative blend, then of each signed blend."""
    baseline = np.append(blends.fit_nnls_weights(terms[:-1], targets), 0)
    return [
        blends.compute_blend_scores(_refit_intercept(weights, terms, targets), validation_terms)
        for weights in [
            baseline,
            *blends.fit_ridge_weights(terms, targets, baseline, _RIDGE_PENALTIES),
        ]
    ]


class _StepwiseRegression:
    """Least squares on an intercept and a growing subset of `terms`, by Gram-Schmidt."""

    def __init__(self, terms: np.ndarray, y: np.ndarray, ones: np.ndarray, row_count: int) -> None:
        self.terms, self.residuals, self.row_count = terms, y, row_count
        self.basis = np.empty((0, len(y)))
        self.squares = np.einsum("nc,nc->n", terms, terms)
        self.products, self.min_squares = terms @ y, _ROUNDING_TOLERANCE * self.squares + 1e-300
        self.add_term(ones)

    def add_term(self, term: np.ndarray) -> None:
        direction = term - (self.basis @ term) @ self.basis
        direction /= np.linalg.norm(direction) + 1e-300
        projections, coefficient = self.terms @ direction, self.residuals @ direction
        self.basis = np.vstack([self.basis, direction])
        self.residuals = self.residuals - coefficient * direction
        self.squares = self.squares - projections**2
        self.products = self.products - coefficient * projections

    def compute_gains(self) -> np.ndarray:
        """Return each term's likelihood-ratio statistic, whose mean is 1 for pure noise."""
        squares = np.where(self.squares > self.min_squares, self.squares, np.inf)
        partial_r2 = self.products**2 / squares / (self.residuals @ self.residuals + 1e-300)
        return -self.row_count * np.log1p(-np.minimum(partial_r2, 1 - _ROUNDING_TOLERANCE))


def _screen_networks(table: PoolTable) -> np.ndarray:
    """Return the sorted indices of the few useful networks, or of all if many contribute.

    Forward stepwise regression adds networks while they pass the risk inflation criterion (Foster
    and George, 1994).
    """
    count = table.network_count
    if count <= _MAX_SCREENED_COUNT or not table.targets.loss.quadratic:
        return np.arange(count)
    table = table.subsample_rows(_MAX_SCREENING_VALUES)
    root_weights = np.sqrt(table.targets.weights).ravel()
    y = table.targets.values.ravel() * root_weights
    terms = _build_screening_terms(table, root_weights, y)
    regression = _StepwiseRegression(terms, y, root_weights, table.group_count)
    gains, threshold = regression.compute_gains(), 2 * np.log(count)
    best_average_gain, total_gain = gains[count:].max(), 0.0
    selected: list[int] = []
    while gains[:count].max() > threshold and len(selected) <= _MAX_SCREENED_COUNT:
        selected.append(int(gains[:count].argmax()))
        total_gain += gains[selected[-1]] - threshold
        regression.add_term(terms[selected[-1]])
        gains = regression.compute_gains()
    beats_averages = total_gain > best_average_gain and gains[count:].max() < threshold
    remainder_is_noise = gains[:count].mean() < 1 + 4 * np.sqrt(2 / count)
    is_sufficient = len(selected) <= _MAX_SCREENED_COUNT and beats_averages and remainder_is_noise
    return np.sort(selected) if is_sufficient else np.arange(count)


def _build_screening_terms(table: PoolTable, root_weights: np.ndarray, y: np.ndarray) -> np.ndarray:
    """Return the weighted networks, followed by the means of all, of the best half, and so on."""
    count = table.network_count
    sizes = count >> np.arange((count // 16).bit_length())
    terms = np.empty((count + len(sizes), len(y)))
    scores = np.multiply(table.scores.reshape(count, -1), root_weights, out=terms[:count])
    # Each half of the rows ranks the networks for the other half, which avoids selection bias.
    halves = slice(len(y) // 2), slice(len(y) // 2, None)
    for ranking_rows, rows in (halves, halves[::-1]):
        sample = scores[:, ranking_rows]
        errors = np.einsum("nc,nc->n", sample, sample) - 2 * (sample @ y[ranking_rows])
        is_among_best = errors.argsort().argsort() < sizes[:, None]
        terms[count:, rows] = (is_among_best / sizes[:, None]) @ scores[:, rows]
    return terms
