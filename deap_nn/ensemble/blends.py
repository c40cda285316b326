"""Fitting the weights of a blend, which is a weighted sum of networks.

`scores` is a pool's standardized (networks, rows, outputs), and `targets` is standardized too.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice

import numpy as np
from scipy import linalg, optimize

from deap_nn.data.selection import select_greedily
from deap_nn.networks.targets import Targets

_GREEDY_ROUND_COUNT = 50
# The precision of the Gaussian prior on each weight, about equal weights and about the weights of
# `_compute_likelihood_prior`.
_UNIFORM_PRIOR_PRECISION = 25.0
_LIKELIHOOD_PRIOR_PRECISION = 200.0
# A network's prior weight is exp(-total loss / (_PRIOR_TEMPERATURE * mean loss of the best)). In
# that mean, a row's loss is clipped to _MAX_LOSS_RATIO times the median.
_PRIOR_TEMPERATURE = 6.0
_MAX_LOSS_RATIO = 20.0
# In pools of up to 20 networks, one with a smaller fraction of the total weight is pruned.
_MIN_WEIGHT_FRACTION = 0.02
# Without a penalty, the weights for separable classes would diverge.
_MIN_CLASSIFICATION_PENALTY = 0.05
# Newton's method stops once the predicted relative decrease is below _NEWTON_TOLERANCE.
_MAX_NEWTON_STEPS = 8
_NEWTON_TOLERANCE = 1e-7
# Above _MAX_SINGLE_REMOVAL_SIZE terms, matrix inversion dominates the time of pruning, so each
# inverse serves up to _MAX_REMOVALS_PER_INVERSE removals.
_MAX_SINGLE_REMOVAL_SIZE = 32
_MAX_REMOVALS_PER_INVERSE = 24


def compute_blend_scores(weights: np.ndarray, scores: np.ndarray) -> np.ndarray:
    """Return the (rows, outputs) scores of the blend with `weights`."""
    return np.einsum("n,nrk->rk", weights, scores)


def fit_equal_weights(scores: np.ndarray, targets: Targets) -> np.ndarray:
    return np.full(len(scores), 1 / len(scores))


def fit_inverse_loss_weights(scores: np.ndarray, targets: Targets) -> np.ndarray:
    weights = 1 / (np.array([targets.row_losses(member).mean() for member in scores]) + 1e-30)
    return weights / weights.sum()


def fit_vote_weights(votes: np.ndarray, targets: Targets) -> np.ndarray:
    """Weight each network by its log odds of a correct vote, as suits independent voters."""
    correct = (votes * targets.values * targets.weights).sum(axis=(1, 2))
    incorrect = targets.weights[:, 0].sum() - correct
    weights = np.maximum(np.log((correct + 1) / (incorrect + 1) * (targets.n_outputs - 1)), 1e-3)
    return weights / weights.sum()


def fit_greedy_weights(scores: np.ndarray, targets: Targets) -> np.ndarray:
    """Return the weights of the best round of ensemble selection with replacement."""
    rounds = islice(select_greedily(scores, targets.error), _GREEDY_ROUND_COUNT)
    indices, errors = zip(*rounds, strict=True)
    size = int(np.argmin(errors)) + 1
    return np.bincount(indices[:size], minlength=len(scores)) / size


def fit_nnls_weights(scores: np.ndarray, targets: Targets) -> np.ndarray:
    """Return the non-negative weights that minimize the loss."""
    if not targets.values.any():  # A constant target, which rounding errors must not perturb.
        return np.zeros(len(scores))
    weights = _minimize_loss(scores, targets, fit_equal_weights(scores, targets), 0.0)
    return np.where(weights > 1e-6 * weights.max(), weights, 0.0)


def fit_shrunk_weights(scores: np.ndarray, targets: Targets) -> np.ndarray:
    """Return non-negative weights that are shrunk towards a prior, with negligible ones pruned.

    Without a prior, a few noisy or misclassified rows would decide among similar networks.
    """
    weighted_targets = targets
    if targets.loss.numeric and not targets.loss.quadratic:
        prior, mean_loss = _compute_likelihood_prior(scores, targets)
        penalty = _LIKELIHOOD_PRIOR_PRECISION * mean_loss
    else:
        unshrunk, penalty = fit_nnls_weights(scores, targets), _UNIFORM_PRIOR_PRECISION
        prior = fit_equal_weights(scores, targets) * unshrunk.sum()
        if targets.loss.quadratic:
            if unshrunk.any():
                weighted_targets = _apply_precision_weights(unshrunk, scores, targets)
            squared_error = (
                2 * weighted_targets.row_losses(compute_blend_scores(unshrunk, scores)).sum()
            )
            penalty *= squared_error / np.count_nonzero(weighted_targets.weights)
    weights = _minimize_loss(scores, weighted_targets, prior, penalty)
    if targets.loss.numeric:
        # A network that is more accurate than the whole blend contradicts the prior, and gets at
        # least half of the weight. For a convex loss, this lowers the blend's error.
        errors = list(map(targets.error, scores))
        if min(errors) < targets.error(compute_blend_scores(weights, scores)):
            weights = (weights + (np.arange(len(scores)) == np.argmin(errors))) / 2
    min_weight = _MIN_WEIGHT_FRACTION * min(1, 20 / len(scores)) * weights.sum()
    if member_count := np.count_nonzero(weights > min_weight):
        for size, pruned in iter_pruned_weights(weights, scores, weighted_targets):
            weights = pruned if size >= member_count else weights
            if size <= member_count:
                break
    return weights


def _compute_likelihood_prior(scores: np.ndarray, targets: Targets) -> tuple[np.ndarray, float]:
    """Return weights proportional to each network's tempered likelihood, and the best mean loss.

    Under a log link or a quantile loss some networks overfit badly, so a uniform prior is poor.
    """
    losses = np.array([targets.row_losses(member) for member in scores])
    totals = losses.sum(axis=1)
    best_losses = losses[totals.argmin()]
    clipped_total = np.minimum(best_losses, _MAX_LOSS_RATIO * np.median(best_losses)).sum()
    mean_loss = clipped_total / targets.total_weight + 1e-30
    weights = np.exp((totals.min() - totals) / (_PRIOR_TEMPERATURE * mean_loss))
    return weights / weights.sum(), float(mean_loss)


def _apply_precision_weights(weights: np.ndarray, scores: np.ndarray, targets: Targets) -> Targets:
    """Return `targets` weighted by inverse variance, as in weighted least squares.

    With several outputs, that is each output's residual variance. With one, it is estimated from
    the members' disagreement on each row; residuals would bias the blend towards the median.
    """
    if targets.n_outputs > 1:
        squares = targets.weights * (compute_blend_scores(weights, scores) - targets.values) ** 2
        variances = squares.sum(axis=0) / (targets.weights.sum(axis=0) + 1e-300)
        variances += 1e-6 * variances.max() + 1e-300
    else:
        fractions = weights / weights.sum()
        disagreement = compute_blend_scores(
            fractions, (scores - compute_blend_scores(fractions, scores)) ** 2
        )
        variances = 1 + disagreement / (disagreement.mean() + 1e-300)
    return replace(targets, weights=targets.weights * variances.min() / variances)


def fit_ridge_weights(
    scores: np.ndarray, targets: Targets, prior: np.ndarray, penalties: Sequence[float]
) -> list[np.ndarray]:
    """Return weights of any sign, shrunk towards `prior`, for each of the `penalties` per row."""
    equations = targets.normal_equations(scores, compute_blend_scores(prior, scores))
    totals = [_clip_penalty(penalty * len(targets), targets) for penalty in penalties]
    weights = {
        total: _minimize_loss(scores, targets, prior, total, signed=True, equations=equations)
        for total in set(totals)
    }
    return [weights[total] for total in totals]


def _clip_penalty(penalty: float, targets: Targets) -> float:
    return penalty if targets.loss.numeric else max(penalty, _MIN_CLASSIFICATION_PENALTY)


@np.errstate(under="ignore")
def fit_intercept(weights: np.ndarray, scores: np.ndarray, targets: Targets) -> float:
    """Return the constant that minimizes the loss when it is added to the blend.

    It is 0 for squared error, whose targets are centered, and for classes, as softmax ignores it.
    """
    if targets.loss.quadratic or not targets.loss.numeric:
        return 0.0
    blend_scores = compute_blend_scores(weights, scores)
    return float(targets.best_offsets(lambda offsets: blend_scores + offsets).mean())


def iter_pruned_weights(
    weights: np.ndarray, scores: np.ndarray, targets: Targets
) -> Iterator[tuple[int, np.ndarray]]:
    """Yield the term count and the weights of successively sparser approximations of a blend.

    As in Optimal Brain Surgeon, each step removes the term that the others can best replace.
    """
    members = np.flatnonzero(weights)
    if not len(members):
        return
    dense, scores = weights[members], scores[members] if len(members) < len(scores) else scores
    hessian = _make_definite(
        targets.normal_equations(scores, compute_blend_scores(dense, scores))[0]
    )
    active = np.arange(len(members))
    while len(active):
        rows, removed = hessian[active], dense.copy()
        inverse, removed[active] = np.linalg.inv(rows.take(active, axis=1)), 0
        refitted, sparse = dense[active] + inverse @ (rows @ removed), np.zeros_like(weights)
        sparse[members[active]] = refitted
        yield len(active), sparse
        count = min(max(len(active) - _MAX_SINGLE_REMOVAL_SIZE, 1), _MAX_REMOVALS_PER_INVERSE)
        active = active[_remove_terms(refitted, inverse, count)]


def _remove_terms(weights: np.ndarray, inverse: np.ndarray, count: int) -> np.ndarray:
    """Return the indices that remain after `count` removals, each a rank-one update of `inverse`.

    Only the diagonal of the inverse Hessian and the rows of removed terms are updated.
    """
    active, diagonal = np.arange(len(weights)), inverse.diagonal()
    rows, updates = np.empty((2, count, len(weights)))
    for step in range(count):
        removed = active[np.argmin(weights[active] ** 2 / diagonal[active])]
        active = active[active != removed]
        if step + 1 < count:
            rows[step] = inverse[removed] - rows[:step, removed] @ updates[:step]
            updates[step] = rows[step] / rows[step, removed]
            weights = weights - weights[removed] * updates[step]
            diagonal = diagonal - rows[step] * updates[step]
    return active


def _make_definite(hessian: np.ndarray, penalty: float = 0.0) -> np.ndarray:
    """Return a positive definite copy, with `penalty` and a small jitter added to the diagonal."""
    diagonal, definite = hessian.diagonal() + penalty, hessian.copy()
    jitter = 1e-13 * diagonal.sum() / len(diagonal) + 1e-100
    definite.flat[:: len(diagonal) + 1] = diagonal * (1 + 1e-13) + jitter
    return definite


def _minimize_loss(
    scores: np.ndarray,
    targets: Targets,
    prior: np.ndarray,
    penalty: float,
    signed: bool = False,
    equations: tuple[np.ndarray, np.ndarray] | None = None,
) -> np.ndarray:
    """Minimize the summed loss plus `penalty / 2 * |weights - prior|^2` by Newton's method.

    Weights are non-negative unless `signed`. `equations` caches the normal equations at `prior`.
    """
    is_quadratic, penalty = targets.loss.quadratic, _clip_penalty(penalty, targets)

    def compute_objective(weights: np.ndarray) -> float:
        loss = targets.row_losses(compute_blend_scores(weights, scores)).sum()
        return float(loss + penalty / 2 * ((weights - prior) ** 2).sum())

    weights, objective = prior, 0.0 if is_quadratic else compute_objective(prior)
    for _ in range(_MAX_NEWTON_STEPS):
        hessian, gradient = equations or targets.normal_equations(
            scores, compute_blend_scores(weights, scores)
        )
        gradient, equations = gradient + penalty * (weights - prior), None
        root = np.linalg.cholesky(_make_definite(hessian, penalty)).T
        half_step = linalg.blas.dtrsv(root, gradient, trans=1)
        if signed:
            minimum = weights - linalg.blas.dtrsv(root, half_step)
        else:
            minimum = optimize.nnls(root, root @ weights - half_step, maxiter=100 * len(root))[0]
        if is_quadratic or gradient @ (weights - minimum) <= _NEWTON_TOLERANCE * abs(objective):
            return minimum
        for step_size in 0.3 ** np.arange(8):  # A backtracking line search.
            candidate = weights + step_size * (minimum - weights)
            if (candidate_objective := compute_objective(candidate)) < objective:
                weights, objective = candidate, candidate_objective
                break
        else:
            break
    return weights
