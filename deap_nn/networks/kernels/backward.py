"""Backpropagation, in the block layout that `kernels.forward` describes."""

from typing import NamedTuple

from numpy import ndarray as Array

from deap_nn.networks.kernels.forward import load_inputs, propagate_forward
from deap_nn.networks.kernels.jit import ZERO, helper, kernel
from deap_nn.networks.kernels.losses import LossCode, compute_loss_derivatives, sum_losses
from deap_nn.networks.kernels.products import compute_inner_products, compute_weighted_sums


class KernelWorkspace(NamedTuple):
    """A network's layout, its training data, and scratch arrays for one block of rows."""

    connections: Array
    activation_runs: Array
    scaling: Array
    loss: LossCode
    X: Array
    derived: Array
    targets: Array
    target_weights: Array
    rows: Array
    column_buffer: Array
    activations: Array
    flat_activations: Array
    derivatives: Array
    deltas: Array
    block_targets: Array
    block_weights: Array
    curvatures: Array
    loss_scratch: Array


@helper
def run_block(
    workspace: KernelWorkspace, rows: Array, weights: Array, masks: Array, noise: Array
) -> None:
    """Run the forward pass on one block of `rows`, and load their targets and weights.

    `noise` is added to the scaled inputs, unless it is empty.
    """
    targets, target_weights = workspace.block_targets, workspace.block_weights
    scaling, buffer = workspace.scaling, workspace.column_buffer
    activations, block_size = workspace.flat_activations, len(buffer)
    load_inputs(workspace.X, workspace.derived, rows, scaling, buffer, workspace.activations)
    for i in range(len(scaling) * block_size if len(noise) else 0):
        activations[i] += noise[i]
    connections, runs = workspace.connections, workspace.activation_runs
    propagate_forward(
        connections, runs, weights, activations, workspace.derivatives, masks, block_size
    )
    for k in range(workspace.targets.shape[1]):
        for lane in range(len(rows)):
            targets[k * block_size + lane] = workspace.targets[rows[lane], k]
            target_weights[k * block_size + lane] = workspace.target_weights[rows[lane], k]
        for lane in range(len(rows), block_size):
            target_weights[k * block_size + lane] = ZERO


@helper
def compute_block_loss(workspace: KernelWorkspace) -> float:
    """Return the block's weighted loss. Call `run_block` first."""
    activations, y = workspace.flat_activations, workspace.block_targets
    scores = activations[len(activations) - len(y) :]
    return sum_losses(workspace.loss, scores, y, workspace.block_weights, workspace.loss_scratch)


@helper
def set_output_deltas(workspace: KernelWorkspace) -> None:
    """Set the output deltas and `curvatures` from the loss. Call `run_block` first."""
    output_start = len(workspace.flat_activations) - len(workspace.block_targets)
    compute_loss_derivatives(
        workspace.loss,
        workspace.flat_activations[output_start:],
        workspace.block_targets,
        workspace.block_weights,
        workspace.loss_scratch,
        workspace.deltas[output_start:],
        workspace.curvatures,
    )


@helper
def propagate_backward(workspace: KernelWorkspace, weights: Array) -> None:
    """Propagate the output deltas back to the hidden units."""
    connections, block_size = workspace.connections, len(workspace.column_buffer)
    for index in range(len(connections) - 1, -1, -1):
        source, source_count = connections[index, 0], connections[index, 1]
        if source == 0:
            continue
        destination, destination_count = connections[index, 2], connections[index, 3]
        compute_weighted_sums((
            (workspace.deltas, source * block_size), (weights, connections[index, 4]),
            (workspace.deltas, destination * block_size),
            source_count - 1, destination_count, block_size, 1, source_count, False,
        ))  # fmt: skip
        deltas = workspace.deltas[source * block_size :]
        derivatives = workspace.derivatives[source * block_size :]
        for i in range((source_count - 1) * block_size):
            deltas[i] *= derivatives[i]


@helper
def add_gradient(
    workspace: KernelWorkspace, weights: Array, gradient: Array, accumulate: bool
) -> None:
    """Set `gradient` to the block's gradient, or add to it. Call `set_output_deltas` first."""
    connections, block_size = workspace.connections, len(workspace.column_buffer)
    propagate_backward(workspace, weights)
    for index in range(len(connections)):
        source_count = connections[index, 1]
        compute_inner_products((
            (gradient, connections[index, 4]),
            (workspace.deltas, connections[index, 2] * block_size),
            (workspace.activations, connections[index, 0] * block_size),
            connections[index, 3], source_count, block_size, source_count, accumulate,
        ))  # fmt: skip


@kernel
def compute_total_loss(workspace: KernelWorkspace, weights: Array, gradient: Array) -> float:
    """Return the loss summed over `workspace.rows`, and fill `gradient` unless it is empty."""
    block_size, total = len(workspace.column_buffer), 0.0
    for start in range(0, len(workspace.rows), block_size):
        rows = workspace.rows[start : start + block_size]
        run_block(workspace, rows, weights, weights[:0], weights[:0])
        total += compute_block_loss(workspace)
        if len(gradient):
            set_output_deltas(workspace)
            add_gradient(workspace, weights, gradient, start > 0)
    return total
