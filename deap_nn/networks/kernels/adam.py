"""Steps of Adam with decoupled weight decay (Kingma and Ba 2015; Loshchilov and Hutter 2019)."""

import numpy as np
from numpy import ndarray as Array

from deap_nn.networks.kernels.backward import (
    KernelWorkspace,
    add_gradient,
    run_block,
    set_output_deltas,
)
from deap_nn.networks.kernels.jit import ONE, kernel

_BETA1, _BETA2 = np.float32(0.9), np.float32(0.95)
# Generating random numbers would cost more than a step, so each step reads the pregenerated `masks`
# and `noise` from one of RANDOM_OFFSET_COUNT start offsets.
RANDOM_OFFSET_COUNT = 8191
_EPSILON = np.float32(1e-6)
# Added to the moments so that zero gradients do not decay them to slow subnormal numbers.
_TINY = np.float32(1e-25)


@kernel
def run_adam_steps(
    workspace: KernelWorkspace,
    weights: Array,
    moments: Array,
    decays: Array,
    learning_rates: Array,
    first_step: int,
    masks: Array,
    noise: Array,
    seed: int,
) -> None:
    """Take one step per learning rate, on batches sampled without replacement.

    `moments` has shape (3, weights): the gradient, its moving average, and the moving average of
    its square. `masks` (dropout) and `noise` (on the inputs) are empty if unused.
    """
    gradient, mean, mean_square = moments[0], moments[1], moments[2]
    rows, rng_state = workspace.rows, np.uint64(seed)
    batch_count = (len(rows) + len(workspace.column_buffer) - 1) // len(workspace.column_buffer)
    for step in range(first_step, first_step + len(learning_rates)):
        batch = step % batch_count
        start, stop = batch * len(rows) // batch_count, (batch + 1) * len(rows) // batch_count
        random_bits = np.uint64(0)
        for i in range(start, stop):
            # Incremental Fisher-Yates shuffle, with Knuth's 64-bit linear congruential generator.
            rng_state = rng_state * np.uint64(6364136223846793005) + np.uint64(1442695040888963407)
            random_bits = rng_state >> np.uint64(32)
            j = i + np.int64(random_bits * np.uint64(len(rows) - i) >> np.uint64(32))
            rows[i], rows[j] = rows[j], rows[i]
        offset = np.int64(random_bits) % RANDOM_OFFSET_COUNT
        run_block(workspace, rows[start:stop], weights, masks[offset:], noise[offset:])
        set_output_deltas(workspace)
        # `step < 0` is False. A literal would compile another specialization of the function.
        add_gradient(workspace, weights, gradient, step < 0)

        learning_rate = learning_rates[step - first_step]
        bias_correction = np.float32(
            np.sqrt(1 - _BETA2 ** (step + 1.0)) / (1 - _BETA1 ** (step + 1.0))
        )
        for i in range(len(weights)):
            mean[i] = _BETA1 * mean[i] + (ONE - _BETA1) * gradient[i] + _TINY
            mean_square[i] = _BETA2 * mean_square[i] + (ONE - _BETA2) * gradient[i] ** 2 + _TINY
            direction = bias_correction * mean[i] / (np.sqrt(mean_square[i]) + _EPSILON)
            weights[i] -= learning_rate * (direction + decays[i] * weights[i])
