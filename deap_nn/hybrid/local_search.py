"""Local search by gradient descent with weight decay, and cross-validation of that decay."""

from collections.abc import Callable, Sequence
from itertools import count

import numpy as np
from scipy.optimize import OptimizeResult, minimize

from deap_nn.data.folds import Fold
from deap_nn.networks import Adam, LevenbergMarquardt, Targets, TrainingSet
from deap_nn.networks.kernels.blas import single_threaded_blas
from deap_nn.networks.trainers import (
    choose_trainer,
    estimate_adam_row_flops,
    estimate_levenberg_step_flops,
)
from deap_nn.support.deadline import Deadline
from deap_nn.support.parallel import run_tasks

# The budget of one descent, by which `choose_trainer` selects Levenberg-Marquardt or L-BFGS.
_FLOP_BUDGET = 5e8
_LBFGS_ITERATIONS_PER_STEP = 3
# Tasks of fewer multiply-adds run serially, because starting threads would cost more.
_MIN_FLOPS_FOR_THREADS = 1e8

# A descent has stagnated if _STEPS_PER_ROUND steps reduce the loss by less than _MIN_RELATIVE_GAIN.
_STEPS_PER_ROUND = 5
_MIN_RELATIVE_GAIN = 0.03
# The approximate cost of one `is_solved` call. Rounds that are cheaper share one call.
_SOLUTION_CHECK_FLOPS = 2e6
_ADAM_EPOCHS = 30
_ADAM_LEARNING_RATE = 0.05

# Coarse values precede fine ones, because a deadline can end the validation early.
DECAYS = (1.0, 0.1, 0.01, 10.0, 3.0, 0.3, 0.03, 0.001, 100.0)
_VALIDATION_STEPS = 30
# After each fold, drop a decay whose loss exceeds _PRUNING_LOSS_RATIO times the lowest.
_PRUNING_LOSS_RATIO = 3.0


def minimize_loss(
    data: TrainingSet,
    weights: np.ndarray,
    decay: float,
    steps: int,
    deadline: Deadline | None = None,
) -> np.ndarray:
    """Minimize the summed loss plus `decay / 2 * weights @ weights`, and return the weights.

    A step is one Levenberg-Marquardt step or, for large problems, three L-BFGS iterations. Adam's
    decoupled decay is unsuitable, because it minimizes no objective that a fitness could evaluate.
    """
    deadline = deadline or Deadline()
    if not steps or deadline.passed:
        return weights
    if _should_use_levenberg(data):
        return LevenbergMarquardt(steps, decay, automatic=False).fit(data, weights, deadline)
    return _run_lbfgs(data, weights, decay, steps, deadline)


def minimize_until_solved(
    data: TrainingSet,
    weights: np.ndarray,
    decay: float,
    steps: int,
    deadline: Deadline,
    is_solved: Callable[[np.ndarray], bool],
) -> tuple[np.ndarray, bool]:
    """Run `minimize_loss` until `is_solved(weights)` or the loss stagnates.

    Return the weights, and whether they are a solution. BLAS must be limited to one thread.
    """
    if not steps or deadline.passed:
        return weights, False
    round_flops = _STEPS_PER_ROUND * estimate_levenberg_step_flops(
        data.network.architecture, len(data.rows)
    )
    steps_per_check = _STEPS_PER_ROUND * (1 + int(_SOLUTION_CHECK_FLOPS / round_flops))
    previous_loss, has_solution = np.inf, False

    def should_stop(step: int, current_weights: np.ndarray, loss: float) -> bool:
        nonlocal previous_loss, has_solution
        if step % _STEPS_PER_ROUND:
            return False
        has_stagnated, previous_loss = not loss < (1 - _MIN_RELATIVE_GAIN) * previous_loss, loss
        if has_stagnated or step % steps_per_check == 0:
            has_solution = is_solved(current_weights.astype(np.float64))
        return has_stagnated or has_solution

    if _should_use_levenberg(data):
        trainer = LevenbergMarquardt(steps, decay, automatic=False)
        for state in trainer.rounds(data, weights, _STEPS_PER_ROUND):
            if deadline.passed or should_stop(*state):
                break
        return state.weights.astype(np.float64), has_solution
    # Adam's steps are cheaper than those of L-BFGS, and suffice for an easy problem.
    adam_steps = 1 + _ADAM_EPOCHS * len(data.rows) // Adam.batch_size
    adam = Adam(adam_steps, _ADAM_LEARNING_RATE, decay=0, random_state=0)
    weights = adam.fit(data, weights, deadline)
    has_solution = is_solved(weights)
    if not (has_solution or deadline.passed):
        weights = _run_lbfgs(data, weights, decay, steps, deadline, should_stop)
    return weights, has_solution


def _should_use_levenberg(data: TrainingSet) -> bool:
    trainer_type = choose_trainer(data.network.architecture, len(data.rows), _FLOP_BUDGET)
    return trainer_type is LevenbergMarquardt


def _run_lbfgs(
    data: TrainingSet,
    weights: np.ndarray,
    decay: float,
    steps: int,
    deadline: Deadline,
    should_stop: Callable[[int, np.ndarray, float], bool] = lambda *_: False,
) -> np.ndarray:
    """Run L-BFGS on the objective of `minimize_loss`, until `should_stop(step, weights, loss)`."""
    iterations = count(1)

    def compute_objective(point: np.ndarray) -> tuple[float, np.ndarray]:
        loss, gradient = data.loss_and_gradient(point)
        return loss + decay / 2 * (point @ point), gradient + decay * point

    # SciPy passes the loss only to a parameter named `intermediate_result`.
    def check_stop(intermediate_result: OptimizeResult) -> None:
        step, remainder = divmod(next(iterations), _LBFGS_ITERATIONS_PER_STEP)
        point, loss = intermediate_result.x, intermediate_result.fun
        if deadline.passed or (not remainder and should_stop(step, point, loss)):
            raise StopIteration

    options = {"maxiter": _LBFGS_ITERATIONS_PER_STEP * steps, "ftol": 1e-7}
    with single_threaded_blas:
        return minimize(
            compute_objective,
            weights,
            jac=True,
            method="L-BFGS-B",
            callback=check_stop,
            options=options,
        ).x


def limit_jobs(data: TrainingSet, steps: int, n_jobs: int | None) -> int | None:
    """Return `n_jobs`, or 1 if a descent of `steps` steps is too short to benefit from threads."""
    row_updates = len(data.rows) * _LBFGS_ITERATIONS_PER_STEP * steps
    flops = estimate_adam_row_flops(data.network.architecture) * row_updates
    return n_jobs if flops > _MIN_FLOPS_FOR_THREADS else 1


def compute_validation_scores(
    data: TrainingSet, weights: np.ndarray, decay: float, fold: Fold, deadline: Deadline
) -> np.ndarray | None:
    """Train from `weights`, and return the scores of the validation rows, or None on a timeout.

    `fold` indexes `data.rows`.
    """
    train_rows, validation_rows = (data.rows[indices] for indices in fold)
    weights = minimize_loss(data.take(train_rows), weights, decay, _VALIDATION_STEPS, deadline)
    if deadline.passed:
        return None
    return data.network.with_weights(weights).scores(data.X, validation_rows)


def cross_validate_decay(
    data: TrainingSet,
    targets: Targets,
    folds: Sequence[Fold],
    rng: np.random.Generator,
    deadline: Deadline,
    n_jobs: int | None,
) -> tuple[float, np.ndarray]:
    """Return the one of `DECAYS` with the lowest validation loss, and that loss for each row.

    `targets` has the rows `data.rows`. The losses are in the order of `folds`, and omit the folds
    that `deadline` interrupts.
    """
    losses = dict.fromkeys(DECAYS, np.empty(0))
    n_jobs = limit_jobs(data, _VALIDATION_STEPS, n_jobs)
    for fold in folds:
        weights = data.network.architecture.random_weights(rng)
        tasks = [(weights, decay, fold, deadline) for decay in losses]
        results = run_tasks(compute_validation_scores, tasks, n_jobs, shared=data)
        finished = {
            decay: np.append(losses[decay], targets.take(fold[1]).row_losses(scores))
            for decay, scores in zip(losses, results, strict=True)
            if scores is not None
        }
        if not finished or (len(finished) < len(losses) and fold is not folds[0]):
            break
        threshold = _PRUNING_LOSS_RATIO * min(map(np.sum, finished.values()))
        losses = {decay: loss for decay, loss in finished.items() if not loss.sum() > threshold}
    return min(losses.items(), key=lambda item: item[1].sum())
