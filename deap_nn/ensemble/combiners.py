"""The combiners that need no evolution."""

import numpy as np
from numpy.typing import ArrayLike

from deap_nn.ensemble import blends
from deap_nn.ensemble.formula import Formula, build_blend_tokens
from deap_nn.ensemble.regularized import RegularizedBlender
from deap_nn.ensemble.table import PoolTable
from deap_nn.networks.kernels.blas import single_threaded_blas
from deap_nn.networks.targets import Targets, Task
from deap_nn.support.checks import check_choice
from deap_nn.support.deadline import Deadline

_WEIGHT_FITTERS = {
    "mean": blends.fit_equal_weights,
    "weighted_mean": blends.fit_inverse_loss_weights,
    "greedy": blends.fit_greedy_weights,
    "nnls": blends.fit_nnls_weights,
    "vote": blends.fit_equal_weights,
    "weighted_vote": blends.fit_vote_weights,
}
METHODS = (*_WEIGHT_FITTERS, "regularized")
"""The names of the methods that `blend` accepts."""
VOTING_METHODS = ("vote", "weighted_vote")


@np.errstate(under="ignore")
def blend(
    outputs: ArrayLike,
    y: ArrayLike | Targets,
    method: str,
    *,
    task: Task = "regression",
    sample_weight: ArrayLike | None = None,
    groups: ArrayLike | None = None,
) -> Formula:
    """Return a weighted sum of a pool's networks. For classes, its temperature is fitted too.

    Parameters
    ----------
    outputs, y, task, sample_weight, groups
        As for `ensemble.toolbox`.
    method : {"mean", "weighted_mean", "greedy", "nnls", "vote", "weighted_vote", "regularized"}
        Equal weights; weights inverse to each network's loss; greedy ensemble selection;
        non-negative least squares; for classes, equal votes or votes weighted by accuracy; or the
        blend that the tuned toolbox starts from.

    Examples
    --------
    >>> blend([[1, 3], [3, 5], [5, 7]], [2, 4, 6], "mean")
    Formula(0.5 * n0 + 0.5 * n1)
    """
    is_voting = check_choice("method", method, METHODS) in VOTING_METHODS
    table = PoolTable.from_outputs(outputs, y, task, sample_weight, is_voting, groups=groups)
    scores, targets = table.scores, table.targets
    if is_voting and not targets.loss.exclusive:
        raise ValueError(
            f"method {method!r} is for classes; for numbers use 'mean' or 'weighted_mean'."
        )
    if method == "regularized":
        return table.create_formula(RegularizedBlender(table, 0, Deadline()).fit(table)[0])
    with single_threaded_blas:
        weights = _WEIGHT_FITTERS[method](scores, targets)
    weights *= targets.best_sharpness(blends.compute_blend_scores(weights, scores))
    intercept = blends.fit_intercept(weights, scores, targets)
    return table.create_formula(build_blend_tokens(weights, intercept))
