"""Newton's method for a network with no hidden layer.

With piecewise-linear (ramp) features, such a network is an additive model: one curve per column,
regularized by MacKay's evidence rule. On noisy data it often matches deeper networks, and it trains
in milliseconds.
"""

from dataclasses import dataclass

import numpy as np
from scipy.linalg import lapack

from deap_nn.networks.kernels.blas import single_threaded_blas
from deap_nn.networks.scaling import subsample_rows
from deap_nn.networks.targets import Targets
from deap_nn.networks.trainers import Trainer
from deap_nn.networks.training_set import TrainingSet
from deap_nn.support.deadline import Deadline

MAX_NEWTON_FEATURES = 1200
_MAX_DESIGN_ELEMENTS = 10_000_000
# One entry per step: "c" recomputes the curvature, and "d" re-estimates the weight decays.
_SCHEDULE, _REFIT_SCHEDULE = ("c", "d", "cd", "d", "cd", "d", "", ""), ("c", "")
_INITIAL_DECAY, _BIAS_DECAY = 20.0, 1e-3
# A weak prior on each group's decay: a pseudo-count of weights, and their sum of squares.
_PRIOR_WEIGHT_COUNT, _PRIOR_SQUARED_SUM = 0.3, 0.003


@dataclass(eq=False)
class Newton(Trainer):
    """Newton's method with one Hessian for all outputs, and decays set by the evidence rule.

    Parameters
    ----------
    groups : ndarray of int, shape (features,)
        Features with the same group index have the same weight decay.
    """

    groups: np.ndarray

    def __post_init__(self) -> None:
        self.groups = np.unique(self.groups, return_inverse=True)[1]
        self._decays = np.full(self.groups.max() + 1, _INITIAL_DECAY)

    def __repr__(self) -> str:
        return f"Newton({len(self._decays)} groups)"

    def fit(
        self, data: TrainingSet, weights: np.ndarray, deadline: Deadline | None = None
    ) -> np.ndarray:
        self._decays = np.full_like(self._decays, _INITIAL_DECAY)
        return self._run(data, None, _SCHEDULE)

    def refit(
        self, data: TrainingSet, weights: np.ndarray, deadline: Deadline | None = None
    ) -> np.ndarray:
        return self._run(data, weights, _REFIT_SCHEDULE)

    def _run(
        self, data: TrainingSet, start: np.ndarray | None, schedule: tuple[str, ...]
    ) -> np.ndarray:
        design, targets = _build_design_matrix(data)
        weights = np.zeros((design.shape[1], targets.n_outputs))
        weights[-1] = targets.base_scores
        weights = weights if start is None else start.reshape(weights.shape[::-1]).T
        with single_threaded_blas:
            for updates in schedule:
                scores = _compute_scores(design, weights)
                gradients, curvatures = targets.derivatives(scores)
                if "c" in updates:
                    row_scales = np.sqrt(_compute_row_curvatures(curvatures, targets))
                    scaled = design * row_scales[:, None].astype(np.float32)
                    hessian = (scaled.T @ scaled).astype(np.float64)
                decays = np.append(self._decays[self.groups], _BIAS_DECAY)[:, None]
                root = _invert_cholesky(hessian, decays[:, 0])
                step = root.T @ (
                    root @ (design.T @ gradients.astype(np.float32) + decays * weights)
                )
                weights = weights - step * _search_step_size(
                    targets, scores, _compute_scores(design, step), weights, step, decays
                )
                if "d" in updates:
                    effective = np.maximum(1 - decays[:, 0] * (root**2).sum(axis=0), 0)
                    self._update_decays(
                        weights, effective, targets, _compute_scores(design, weights)
                    )
        return weights.T.ravel()

    def _update_decays(
        self, weights: np.ndarray, effective: np.ndarray, targets: Targets, scores: np.ndarray
    ) -> None:
        """Set each group's decay to the noise variance over its effective weights' variance."""
        n_free, noise = targets.n_outputs - targets.loss.exclusive, 1.0
        if targets.loss.numeric:
            gradients, curvatures = targets.derivatives(scores)
            target_count = np.count_nonzero(targets.weights)
            noise = (gradients**2 / (curvatures + 1e-300)).sum() / max(
                target_count - n_free * effective.sum(), target_count / 10
            )
        counts = n_free * np.bincount(self.groups, effective[:-1]) + _PRIOR_WEIGHT_COUNT
        squares = np.bincount(self.groups, (weights[:-1] ** 2).sum(axis=1)) + _PRIOR_SQUARED_SUM
        self._decays = noise * counts / squares + 1e-10


def _build_design_matrix(data: TrainingSet) -> tuple[np.ndarray, Targets]:
    """Return the design matrix, with a bias column, and the targets of a row subsample."""
    inputs = data.network.inputs
    if data.network.architecture.hidden:
        raise ValueError("Newton requires a network without hidden layers.")
    rows = subsample_rows(data.rows, _MAX_DESIGN_ELEMENTS // (len(inputs) + 1))
    design = np.ones((len(rows), len(inputs) + 1), np.float32)
    for part in np.array_split(np.arange(len(rows)), 1 + design.size // 2**17):
        design[part, :-1] = inputs.transform(data.X[rows[part]], data.derived[rows[part]])
    zeros = np.zeros(data.targets.shape[1])
    y, weights = data.targets[rows].astype(float), data.target_weights[rows].astype(float)
    return design, Targets(y, weights, data.loss, zeros, zeros + 1, False)


def _compute_scores(design: np.ndarray, weights: np.ndarray) -> np.ndarray:
    return (design @ weights.astype(np.float32)).astype(np.float64)


def _compute_row_curvatures(curvatures: np.ndarray, targets: Targets) -> np.ndarray:
    if not targets.loss.exclusive:
        return curvatures.mean(axis=1)
    # The trace of diag(p) - p p', divided by its rank.
    traces = (curvatures * (1 - curvatures / (targets.weights + 1e-300))).sum(axis=1)
    return np.maximum(traces / (targets.n_outputs - 1), 1e-4 * targets.weights[:, 0])


def _invert_cholesky(hessian: np.ndarray, decays: np.ndarray) -> np.ndarray:
    """Return the triangular R for which R' R is the inverse of `hessian + diag(decays)`."""
    # The Hessian was summed in float32, whose rounding can leave it slightly indefinite.
    jitter, failed = 1e-6 * np.diag(hessian), True
    while failed:
        factor, failed = lapack.dpotrf(hessian + np.diag(decays + jitter), lower=True)
        jitter = 10 * jitter + 1e-12
    return lapack.dtrtri(factor, lower=True, overwrite_c=True)[0]


def _search_step_size(
    targets: Targets,
    scores: np.ndarray,
    score_step: np.ndarray,
    weights: np.ndarray,
    step: np.ndarray,
    decays: np.ndarray,
) -> float:
    """Return the first backtracking step size that lowers the penalized loss, or 0."""

    def compute_objective(step_size: float) -> float:
        penalty = (decays * (weights - step_size * step) ** 2).sum() / 2
        return float(targets.row_losses(scores - step_size * score_step).sum() + penalty)

    initial_objective = compute_objective(0.0)
    for step_size in (1.0, 0.5, 0.2, 0.05):
        if compute_objective(step_size) < initial_objective:
            return step_size
    return 0.0
