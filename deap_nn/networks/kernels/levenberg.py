"""Steps of Levenberg-Marquardt, with weight decays set by MacKay's (1992) evidence rule.

Jacobians are float32, for speed; the normal equations are summed and solved in float64.
"""

from typing import NamedTuple

import numpy as np
from numpy import ndarray as Array

from deap_nn.networks.kernels.backward import (
    KernelWorkspace,
    add_gradient,
    compute_block_loss,
    propagate_backward,
    run_block,
    set_output_deltas,
)
from deap_nn.networks.kernels.blas import LOWER, NON_UNIT_DIAGONAL, potrf, potrs, trtri
from deap_nn.networks.kernels.jit import ZERO, helper, kernel
from deap_nn.networks.kernels.products import compute_inner_products

# The relative error of the curvature's diagonal from float32 rounding.
_ROUNDING_ERROR = 3e-7
_STRIP_ROWS = 4
_MAX_DAMPING = 1e7
_TINY = np.float32(1e-20)
# A weak prior on each group's decay: a pseudo-count of weights, and their sum of squares.
_PRIOR_WEIGHT_COUNT, _PRIOR_SQUARED_SUM = 0.3, 0.01


class Solver(NamedTuple):
    """Weight decays and scratch arrays. Only the upper triangle of square matrices is used."""

    groups: Array
    decays: Array
    group_sums: Array
    jacobian: Array
    block_curvature: Array
    curvature: Array
    factor: Array
    gradient: Array
    trial: Array
    step: Array
    status: Array
    pearson_statistic: Array


@helper
def _set_hessian_root_deltas(workspace: KernelWorkspace, k: int) -> None:
    """Set the output deltas to column `k` of a square root of the loss's Hessian."""
    block_size, output_count = len(workspace.column_buffer), workspace.targets.shape[1]
    deltas = workspace.deltas[len(workspace.deltas) - output_count * block_size :]
    curvatures = workspace.curvatures
    for i in range(len(deltas)):
        deltas[i] = ZERO
    if not workspace.loss.exclusive:
        for i in range(k * block_size, (k + 1) * block_size):
            deltas[i] = np.sqrt(curvatures[i])
        return
    # For softmax, `curvatures` contains weighted probabilities p. This is the Cholesky factor of
    # diag(p) - p p' / sum(p), whose last column is zero.
    for lane in range(block_size):
        p, tail = curvatures[k * block_size + lane], _TINY
        for j in range(k + 1, output_count):
            tail += curvatures[j * block_size + lane]
        diagonal = np.sqrt(p * (tail / (p + tail)))
        deltas[k * block_size + lane] = diagonal
        for j in range(k + 1, output_count):
            deltas[j * block_size + lane] = -diagonal * (curvatures[j * block_size + lane] / tail)


@helper
def _compute_pearson_statistic(workspace: KernelWorkspace) -> float:
    """Return the block's sum of gradient² / curvature. Call `set_output_deltas` first."""
    total, gradients = 0.0, workspace.deltas[len(workspace.deltas) - len(workspace.curvatures) :]
    for i in range(len(gradients)):
        total += gradients[i] * gradients[i] / (workspace.curvatures[i] + _TINY)
    return total


@helper
def _add_curvature(workspace: KernelWorkspace, solver: Solver, weights: Array) -> None:
    """Add the block's Gauss-Newton matrix to `solver.curvature`, after `set_output_deltas`."""
    connections = workspace.connections
    activations = workspace.activations
    jacobian = solver.jacobian
    size, block_size = jacobian.shape
    for k in range(workspace.targets.shape[1] - (1 if workspace.loss.exclusive else 0)):
        _set_hessian_root_deltas(workspace, k)
        propagate_backward(workspace, weights)
        weight = 0
        for index in range(len(connections)):
            first_source, source_count = connections[index, 0], connections[index, 1]
            first_destination, destination_count = connections[index, 2], connections[index, 3]
            for destination in range(first_destination, first_destination + destination_count):
                deltas = workspace.deltas[destination * block_size :]
                for source in range(first_source, first_source + source_count):
                    for lane in range(block_size):
                        jacobian[weight, lane] = deltas[lane] * activations[source, lane]
                    weight += 1
        # Processing _STRIP_ROWS rows at a time skips most of the lower triangle.
        for first in range(0, size, _STRIP_ROWS):
            rows = (jacobian, first * block_size)
            compute_inner_products((
                (solver.block_curvature, first * (size + 1)), rows, rows,
                min(size - first, _STRIP_ROWS), size - first, block_size, size, k > 0,
            ))  # fmt: skip
    for i in range(size):
        total, block_row = solver.curvature[i, i:], solver.block_curvature[i, i:]
        for j in range(len(total)):
            total[j] += block_row[j]


@helper
def _evaluate_loss(
    workspace: KernelWorkspace, solver: Solver, weights: Array, linearize: bool
) -> float:
    """Return the total loss. With `linearize`, also recompute the gradient and curvature."""
    if linearize:
        solver.pearson_statistic[0] = 0.0
        for i in range(len(weights)):
            for j in range(len(weights)):
                solver.curvature[i, j] = 0.0
    block_size, total = len(workspace.column_buffer), 0.0
    for start in range(0, len(workspace.rows), block_size):
        rows = workspace.rows[start : start + block_size]
        run_block(workspace, rows, weights, weights[:0], weights[:0])
        total += compute_block_loss(workspace)
        if linearize:
            set_output_deltas(workspace)
            solver.pearson_statistic[0] += _compute_pearson_statistic(workspace)
            add_gradient(workspace, weights, solver.gradient, start > 0)
            _add_curvature(workspace, solver, weights)
    return total


@helper
def _compute_penalty(solver: Solver, weights: Array) -> float:
    total = 0.0
    for i in range(len(weights)):
        total += 0.5 * solver.decays[solver.groups[i]] * weights[i] * weights[i]
    return total


@helper
def _factorize(solver: Solver, damping: float) -> bool:
    size = len(solver.factor)
    for i in range(size):
        row, curvature = solver.factor[i, i:], solver.curvature[i, i:]
        for j in range(len(row)):
            row[j] = curvature[j]
        row[0] += _ROUNDING_ERROR * row[0] + solver.decays[solver.groups[i]] + damping
    potrf((LOWER, size, solver.factor, size, solver.status))
    return bool(solver.status[0] == 0)


@helper
def _update_decays(
    workspace: KernelWorkspace, solver: Solver, weights: Array, target_count: float
) -> None:
    """Set each group's decay to the noise variance over the variance of its effective weights."""
    if not _factorize(solver, np.float64(0)):
        return
    size, effective_counts, squared_sums = len(weights), solver.group_sums[0], solver.group_sums[1]
    trtri((LOWER, NON_UNIT_DIAGONAL, size, solver.factor, size, solver.status))
    for group in range(len(effective_counts)):
        effective_counts[group], squared_sums[group] = _PRIOR_WEIGHT_COUNT, _PRIOR_SQUARED_SUM
    residual_dof = target_count
    for i in range(size):
        group, variance, column = solver.groups[i], 0.0, solver.factor[i, i:]
        for j in range(len(column)):
            variance += column[j] * column[j]
        fraction = 1 - variance * (solver.decays[group] + _ROUNDING_ERROR * solver.curvature[i, i])
        fraction = fraction if fraction > 0 else 0.0
        effective_counts[group] += fraction
        squared_sums[group] += weights[i] * weights[i]
        residual_dof -= fraction
    residual_dof = residual_dof if residual_dof > 0.1 * target_count else 0.1 * target_count
    noise_var = solver.pearson_statistic[0] / residual_dof if workspace.loss.numeric else 1.0
    for group in range(len(effective_counts)):
        solver.decays[group] = noise_var * effective_counts[group] / squared_sums[group] + 1e-10


@kernel
def run_levenberg_steps(
    workspace: KernelWorkspace,
    solver: Solver,
    weights: Array,
    decay_update_mask: Array,
    damping: float,
    target_count: float,
) -> tuple[float, float]:
    """Take one step per element of `decay_update_mask`, re-estimating the decays where true.

    Returns the damping for the next call, and the loss before the last step.
    """
    size, step, trial = len(weights), solver.step, solver.trial
    is_stalled, loss = False, 0.0
    for update_decays in decay_update_mask:
        if is_stalled and not update_decays:
            continue
        loss = _evaluate_loss(workspace, solver, weights, size > 0)
        if update_decays:
            _update_decays(workspace, solver, weights, target_count)
        objective = loss + _compute_penalty(solver, weights)
        is_stalled, initial_damping = True, damping
        while is_stalled and damping < _MAX_DAMPING:
            if _factorize(solver, damping):
                for i in range(size):
                    step[i] = solver.gradient[i] + solver.decays[solver.groups[i]] * weights[i]
                potrs((LOWER, size, 1, solver.factor, size, step, size, solver.status))
                for i in range(size):
                    trial[i] = weights[i] - step[i]
                trial_loss = _evaluate_loss(workspace, solver, trial, size < 0)
                trial_objective = trial_loss + _compute_penalty(solver, trial)
                is_stalled = not trial_objective < objective
            damping = 4 * damping if is_stalled else 0.4 * damping + 1e-10
        if is_stalled:
            damping = initial_damping
        else:
            for i in range(size):
                weights[i] = trial[i]
            is_stalled = trial_objective > objective * (1 - 1e-6)
    return damping, loss
