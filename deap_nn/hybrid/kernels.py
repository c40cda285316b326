"""Per-pattern backpropagation in sigmoid networks of one hidden layer.

Each update depends on the previous one, so the kernels vectorize over individuals ("lanes"), not
over patterns. The last input column is 1, and the last column of each weight matrix is the bias.
"""

import numpy as np
from numpy import ndarray as Array

from deap_nn.networks.kernels.elementary import exp, log
from deap_nn.networks.kernels.jit import HALF, ONE, ZERO, helper, kernel
from deap_nn.networks.kernels.products import compute_weighted_sums

ATANH_CLAMP = np.float32(0.9999)


@helper
def _compute_sigmoid(z: np.float32) -> np.float32:
    return ONE / (ONE + exp(-z))


@helper
def _compute_atanh_signal(error: np.float32) -> np.float32:
    error = error if error < ATANH_CLAMP else ATANH_CLAMP
    error = error if error > -ATANH_CLAMP else -ATANH_CLAMP
    return HALF * log((ONE + error) / (ONE - error))


@kernel
def compute_activations(inputs: Array, weights: Array, activations: Array) -> None:
    """Set `activations` (rows, hidden + 1, lanes) from `weights` (inputs + 1, hidden + 1, lanes).

    The last activation is the constant 1. It has weights so that all sums are one matrix product.
    """
    input_count, neuron_count, lane_count = weights.shape
    compute_weighted_sums((
        (activations, 0), (inputs, 0), (weights, 0),
        len(inputs), input_count, neuron_count * lane_count, input_count, 1, False,
    ))  # fmt: skip
    for row in range(len(inputs)):
        for j in range(neuron_count - 1):
            for lane in range(lane_count):
                activations[row, j, lane] = _compute_sigmoid(activations[row, j, lane])
        for lane in range(lane_count):
            activations[row, neuron_count - 1, lane] = ONE


@helper
def _compute_output(activations: Array, row: int, weights: Array, k: int, out: Array) -> None:
    for lane in range(len(out)):
        out[lane] = weights[k, 0, lane] * activations[row, 0, lane]
    for j in range(1, weights.shape[1]):
        for lane in range(len(out)):
            out[lane] += weights[k, j, lane] * activations[row, j, lane]
    for lane in range(len(out)):
        out[lane] = _compute_sigmoid(out[lane])


@kernel
def train_outputs(
    activations: Array,
    targets: Array,
    learning_rates: Array,
    passes: int,
    use_atanh: bool,
    weights: Array,
    out: Array,
) -> None:
    """Train `weights` (outputs, hidden + 1, lanes), with one of `learning_rates` per target."""
    for _ in range(passes):
        for row in range(len(targets)):
            for k in range(len(weights)):
                _compute_output(activations, row, weights, k, out)
                target, learning_rate = targets[row, k], learning_rates[row, k]
                if use_atanh:
                    for lane in range(len(out)):
                        out[lane] *= (
                            learning_rate
                            * _compute_atanh_signal(target - out[lane])
                            * (ONE - out[lane])
                        )
                else:
                    for lane in range(len(out)):
                        out[lane] *= learning_rate * (target - out[lane]) * (ONE - out[lane])
                for j in range(weights.shape[1]):
                    for lane in range(len(out)):
                        weights[k, j, lane] += out[lane] * activations[row, j, lane]


@kernel
def count_errors(
    activations: Array,
    targets: Array,
    target_weights: Array,
    tolerance: float,
    weights: Array,
    out: Array,
    totals: Array,
) -> None:
    """Add the weighted count of wrong outputs and the squared error to `totals` (2, lanes)."""
    for row in range(len(targets)):
        for k in range(len(weights)):
            _compute_output(activations, row, weights, k, out)
            target, target_weight = targets[row, k], target_weights[row, k]
            for lane in range(len(out)):
                error = abs(target - out[lane])
                totals[0, lane] += ZERO if error <= tolerance and error != HALF else target_weight
                totals[1, lane] += target_weight * error * error


@helper
def _propagate_layer(weights: Array, sources: Array, activations: Array) -> None:
    for j in range(len(weights)):
        total = 0.0
        for i in range(len(sources)):
            total += weights[j, i] * sources[i]
        activations[j] = 1 / (1 + exp(-total))


@helper
def _update_weights(weights: Array, deltas: Array, sources: Array) -> None:
    for j in range(len(weights)):
        for i in range(len(sources)):
            weights[j, i] += deltas[j] * sources[i]


@kernel
def train_layers(
    inputs: Array,
    targets: Array,
    target_weights: Array,
    learning_rate: float,
    use_atanh: bool,
    hidden_weights: Array,
    output_weights: Array,
    scratch: Array,
    target_error: float,
    errors: Array,
) -> int:
    """Train one network, and write its summed squared error before each pass to `errors`.

    Stop when `errors` is full or the error is at most `target_error`. Return the number of errors.
    """
    activations, deltas, out = scratch[0, : len(hidden_weights) + 1], scratch[1], scratch[2]
    activations[-1] = 1.0
    for iteration in range(len(errors)):
        errors[iteration] = 0.0
        for row in range(len(inputs)):
            _propagate_layer(hidden_weights, inputs[row], activations)
            _propagate_layer(output_weights, activations, out)
            for k in range(len(output_weights)):
                errors[iteration] += target_weights[row, k] * (targets[row, k] - out[k]) ** 2
        if errors[iteration] <= target_error or iteration == len(errors) - 1:
            return iteration + 1
        for row in range(len(inputs)):
            _propagate_layer(hidden_weights, inputs[row], activations)
            _propagate_layer(output_weights, activations, out)
            for k in range(len(output_weights)):
                error = targets[row, k] - out[k]
                signal = _compute_atanh_signal(error) if use_atanh else error
                out[k] *= learning_rate * target_weights[row, k] * signal * (1 - out[k])
            for j in range(len(hidden_weights)):
                total = 0.0
                for k in range(len(output_weights)):
                    total += out[k] * output_weights[k, j]
                deltas[j] = total * activations[j] * (1 - activations[j])
            _update_weights(output_weights, out, activations)
            _update_weights(hidden_weights, deltas, inputs[row])
    return 0
