"""Compiled kernels for one step of a policy.

A forward pass on one observation is too small for BLAS, so these are plain loops. A policy's
`parameters` are its weights, then each input's center, then each input's scale.
"""

import math

import numpy as np
from numpy import ndarray as Array

from deap_nn.networks.kernels.jit import helper, kernel

# The rows of an episode's statistics, which have a column for each observation component.
# SQUARED_DEVIATIONS sums the squared deviations from MEAN, and SQUARED_CHANGES sums the squared
# differences between consecutive steps.
STEP_COUNT, MEAN, SQUARED_DEVIATIONS, SQUARED_CHANGES, LAST_VALUE = STATISTICS_ROWS = range(5)

# The memory stores tanh(COPY_GAIN * scaled observation). A small gain keeps tanh nearly linear.
COPY_GAIN = 0.01

KernelLayout = tuple[Array, bool, bool, Array, int]
"""The `widths`, `skip`, `is_categorical`, `bounds` and `copied_count` of a `PolicyLayout`."""


@helper
def _propagate_layers(widths: Array, skip: bool, weights: Array, activations: Array) -> int:
    """Compute the layers that follow the inputs in `activations`. Return the outputs' offset."""
    source = offset = 0
    for layer in range(1, len(widths)):
        target = source + widths[layer - 1]
        for neuron in range(widths[layer]):
            total = 0.0
            for i in range(widths[layer - 1]):
                total += weights[offset + i] * activations[source + i]
            total += weights[offset + widths[layer - 1]]
            offset += widths[layer - 1] + 1
            activations[target + neuron] = total if layer == len(widths) - 1 else math.tanh(total)
        source = target
    if skip:
        for neuron in range(widths[-1]):
            for i in range(widths[0]):
                activations[source + neuron] += weights[offset + i] * activations[i]
            offset += widths[0]
    return source


@helper
def compute_action(
    layout: KernelLayout,
    parameters: Array,
    observation: Array,
    memory: Array,
    activations: Array,
    action: Array,
) -> bool:
    """Write `action` and update `memory`. Return whether `observation` was finite.

    `activations` is scratch space. A non-finite input is replaced by its center, so that the
    environment always receives a valid action.
    """
    widths, skip, is_categorical, bounds, copied_count = layout
    input_count, is_finite = widths[0], True
    centers = len(parameters) - 2 * input_count
    for i in range(input_count):
        value = observation[i] if i < len(observation) else memory[i - len(observation)]
        if not math.isfinite(value):
            value, is_finite = parameters[centers + i], False
        activations[i] = (value - parameters[centers + i]) * parameters[centers + input_count + i]
    offset = _propagate_layers(widths, skip, parameters, activations)
    for i in range(len(action)):
        low, high = bounds[i, 0], bounds[i, 1]
        if is_categorical:
            score_count, best = int(high - low) + 1, 0
            for j in range(1, score_count):
                if activations[offset + j] > activations[offset + best]:
                    best = j
            action[i] = low + best
            offset += score_count
        else:
            action[i] = min(max(activations[offset], low), high)
            offset += 1
    for i in range(copied_count):
        memory[i] = math.tanh(COPY_GAIN * activations[i])
    for i in range(copied_count, len(memory)):
        memory[i] = math.tanh(activations[offset + i - copied_count])
    return is_finite


@helper
def update_statistics(observation: Array, statistics: Array) -> None:
    """Add one observation to an episode's `statistics`, by Welford's method."""
    for i in range(len(observation)):
        value = observation[i]
        if statistics[STEP_COUNT, i]:
            statistics[SQUARED_CHANGES, i] += (value - statistics[LAST_VALUE, i]) ** 2
        statistics[STEP_COUNT, i] += 1
        deviation = value - statistics[MEAN, i]
        statistics[MEAN, i] += deviation / statistics[STEP_COUNT, i]
        statistics[SQUARED_DEVIATIONS, i] += deviation * (value - statistics[MEAN, i])
        statistics[LAST_VALUE, i] = value


@kernel
def compute_actions(
    widths: Array,
    skip: bool,
    is_categorical: bool,
    bounds: Array,
    copied_count: int,
    parameters: Array,
    observations: Array,
    memories: Array,
    statistics: Array,
    actions: Array,
    indices: Array,
) -> bool:
    """Step the policies in the rows `indices`. Return whether their observations were finite.

    The layout is passed field by field, because Numba's dispatch is slower for a tuple.
    """
    layout = widths, skip, is_categorical, bounds, copied_count
    activations, is_finite = np.empty(widths.sum()), True
    for i in indices:
        update_statistics(observations[i], statistics[i])
        is_finite &= compute_action(
            layout, parameters[i], observations[i], memories[i], activations, actions[i]
        )
    return is_finite
