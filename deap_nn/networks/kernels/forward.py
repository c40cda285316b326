"""The forward pass from raw rows to a network's scores, one block of rows at a time.

`activations` has shape (units, block_size), and a lane is one row's index in the block. Each
layer's units are consecutive. Every layer but the output is followed by a bias unit of value 1. A
row of `connections` describes one weight matrix: (first source unit, source count, first
destination unit, destination count, weight offset).
"""

import numpy as np
from numpy import ndarray as Array

from deap_nn.networks.kernels.activations import apply_activation
from deap_nn.networks.kernels.elementary import log
from deap_nn.networks.kernels.jit import helper, kernel
from deap_nn.networks.kernels.products import compute_weighted_sums

# The column indices of `Scaling.table`.
COLUMN, LOW, HIGH, CENTER, SCALE, USE_ASINH, GAIN, OFFSET = range(8)


@helper
def load_inputs(
    X: Array, derived: Array, rows: Array, scaling: Array, column_buffer: Array, activations: Array
) -> None:
    """Scale `rows` into the input units. The column indices of `derived` follow those of `X`.

    `column_buffer` is a float64 scratch array for one column of the block.
    """
    for unit in range(len(scaling)):
        column = int(scaling[unit, COLUMN])
        if unit == 0 or column != scaling[unit - 1, COLUMN]:
            if column < X.shape[1]:
                # Unsigned indices avoid Numba's check for a negative index on every access.
                for lane in range(len(rows)):
                    column_buffer[lane] = X[np.uint64(rows[lane]), np.uint64(column)]
            else:
                for lane in range(len(rows)):
                    column_buffer[lane] = derived[rows[lane], column - X.shape[1]]
        low, high = scaling[unit, LOW], scaling[unit, HIGH]
        center, scale = scaling[unit, CENTER], scaling[unit, SCALE]
        gain, offset = scaling[unit, GAIN], scaling[unit, OFFSET]
        use_asinh = scaling[unit, USE_ASINH] != 0
        for lane in range(len(column_buffer)):
            x = column_buffer[lane] if column_buffer[lane] > low else low
            x = ((x if x < high else high) - center) * scale
            if use_asinh:
                magnitude = log(abs(x) + np.sqrt(x * x + 1))
                x = magnitude if x > 0 else -magnitude
            activations[unit, lane] = gain * x + offset


@helper
def propagate_forward(
    connections: Array,
    activation_runs: Array,
    weights: Array,
    activations: Array,
    derivatives: Array,
    masks: Array,
    block_size: int,
) -> None:
    """Propagate the input units through the flattened `activations`.

    A row of `activation_runs` is (connection, start unit, stop unit, activation code), for
    consecutive units with the same activation. Unless it is empty, `masks` multiplies the hidden
    units for dropout.
    """
    run = 0
    for index in range(len(connections)):
        source, source_count = connections[index, 0], connections[index, 1]
        destination, destination_count = connections[index, 2], connections[index, 3]
        accumulate = index > 0 and connections[index - 1, 2] == destination
        compute_weighted_sums((
            (activations, destination * block_size), (weights, connections[index, 4]),
            (activations, source * block_size),
            destination_count, source_count, block_size, source_count, 1, accumulate,
        ))  # fmt: skip
        while run < len(activation_runs) and activation_runs[run, 0] == index:
            start, stop = activation_runs[run, 1] * block_size, activation_runs[run, 2] * block_size
            values, run_derivatives = activations[start:stop], derivatives[start:stop]
            apply_activation(activation_runs[run, 3], values, run_derivatives)
            if len(masks):
                mask = masks[start:stop]
                for i in range(len(values)):
                    values[i] *= mask[i]
                    run_derivatives[i] *= mask[i]
            run += 1


@kernel
def compute_mean_activations(
    connections: Array,
    activation_runs: Array,
    scaling: Array,
    weight_copies: Array,
    X: Array,
    derived: Array,
    rows: Array,
    first_unit: int,
    activations: Array,
    flat_activations: Array,
    derivatives: Array,
    column_buffer: Array,
    out: Array,
    flat_X: Array,
) -> float:
    """Add to `out` (rows, k) the k units from `first_unit`, averaged over `weight_copies`.

    Returns the sum of `flat_X`, which is empty or `X[rows]` flattened, for a finiteness check.
    """
    block_size, total = len(column_buffer), 0.0
    for start in range(0, len(rows), block_size):
        block_rows = rows[start : start + block_size]
        # This sequential pass adds no time, because it prefetches the block into the CPU cache for
        # `load_inputs`, which reads by column.
        block_values = flat_X[start * X.shape[1] : (start + block_size) * X.shape[1]]
        for i in range(len(block_values)):
            total += block_values[i]
        load_inputs(X, derived, block_rows, scaling, column_buffer, activations)
        for copy in range(len(weight_copies)):
            propagate_forward(
                connections,
                activation_runs,
                weight_copies[copy],
                flat_activations,
                derivatives,
                derivatives[:0],
                block_size,
            )
            for k in range(out.shape[1]):
                unit_values, totals = activations[first_unit + k], out[start:]
                for lane in range(len(block_rows)):
                    totals[lane, k] += unit_values[lane] / len(weight_copies)
    return total
