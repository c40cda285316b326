"""Kernels that evaluate a generation of candidate inputs and score it against residuals."""

import numpy as np
from numpy import ndarray as Array

from deap_nn.networks.kernels.jit import helper, kernel
from deap_nn.trees.interpreter import DIV, FIRST_INPUT, GT, MUL, SUB

BIN_COUNT = 16
_FINE_PER_COARSE = 4
# Added to each divisor. It is lost in rounding unless the divisor is 0.
_DIVISOR_OFFSET = 1e-70


@kernel
def evaluate_arithmetic(
    codes: Array, spans: Array, table: Array, memory: Array, stack: Array, out: Array
) -> None:
    """Evaluate `ARITHMETIC` trees on `table` (columns, rows), into `out` (trees, rows).

    Unlike `trees.interpreter`, this has no absolute limit on divisors or products, so the order of
    the results does not depend on the scale of `table`. `memory` has one row per node of a tree.
    """
    for tree in range(len(spans)):
        nodes, depth = codes[spans[tree, 0] : spans[tree, 1]], -1
        for node in range(len(nodes) - 1, -1, -1):
            code = nodes[node]
            if code >= FIRST_INPUT:
                depth += 1
                stack[depth] = node
                continue
            depth -= 1
            left, right = stack[depth + 1], stack[depth]
            a = table[nodes[left] - FIRST_INPUT] if nodes[left] >= FIRST_INPUT else memory[left]
            b = table[nodes[right] - FIRST_INPUT] if nodes[right] >= FIRST_INPUT else memory[right]
            stack[depth] = node
            _apply_operator(code, a, b, memory[node] if node else out[tree])


@helper
def _apply_operator(code: int, a: Array, b: Array, out: Array) -> None:
    if code == MUL:
        for i in range(len(out)):
            out[i] = a[i] * b[i]
    elif code == DIV:
        for i in range(len(out)):
            out[i] = a[i] / (b[i] + _DIVISOR_OFFSET)
    elif code == GT:
        for i in range(len(out)):
            out[i] = 1.0 if a[i] > b[i] else 0.0
    else:
        sign = -1.0 if code == SUB else 1.0
        for i in range(len(out)):
            out[i] = a[i] + sign * b[i]


@helper
def _compute_chi_square(sums: Array, output_count: int, bins_per_group: int) -> float:
    """Return the chi-square statistic of the merged bins, minus twice its degrees of freedom."""
    total, used_count = 0.0, 0
    for start in range(0, BIN_COUNT, bins_per_group):
        is_used = False
        for k in range(output_count):
            gradient_sum, variance = 0.0, 0.0
            for bin_ in range(start, start + bins_per_group):
                gradient_sum, variance = (
                    gradient_sum + sums[bin_, k],
                    variance + sums[bin_, output_count + k],
                )
            if variance > 0:
                total, is_used = total + gradient_sum * gradient_sum / variance, True
        used_count += is_used
    return total - 2.0 * output_count * (used_count - 1)


@kernel
def score_bins(values: Array, edges: Array, moments: Array, bins: Array, out: Array) -> None:
    """Write to `out` the larger chi-square, of 16 or of 4 bins, for each row of `values`.

    A row of `edges` has the 15 bin edges. `moments` is `Residuals.moments`. On return, `bins` has
    the bin indices of the last row of `values`.
    """
    sums = np.empty((BIN_COUNT, moments.shape[1]))
    for tree in range(len(values)):
        row, bounds = values[tree], edges[tree]
        for i in range(len(bins)):
            count = np.int32(0)
            for k in range(BIN_COUNT - 1):
                count += np.int32(row[i] > bounds[k])
            bins[i] = count
        for bin_ in range(BIN_COUNT):
            for k in range(moments.shape[1]):
                sums[bin_, k] = 0.0
        for i in range(len(bins)):
            for k in range(moments.shape[1]):
                sums[bins[i], k] += moments[i, k]
        fine = _compute_chi_square(sums, moments.shape[1] // 2, np.int64(1))
        coarse = _compute_chi_square(sums, moments.shape[1] // 2, np.int64(_FINE_PER_COARSE))
        out[tree] = fine if fine > coarse else coarse


@kernel
def score_agreement(
    codes: Array, moments: Array, prior_row_count: float, sums: Array, seen_codes: Array
) -> float:
    """Return the z-score of the summed products of residuals over pairs of rows with equal `codes`.

    `moments` is `Residuals.moments`. `sums` (codes, 4 * outputs + 1) is 0 on entry and on return.
    """
    width, seen_count = moments.shape[1], 0
    for i in range(len(codes)):
        group = sums[codes[i]]
        if group[-1] == 0:
            seen_codes[seen_count] = codes[i]
            seen_count += 1
        group[-1] += 1
        for k in range(width):
            group[k] += moments[i, k]
            group[width + k] += moments[i, k] * moments[i, k]
    total, variance = 0.0, 1e-300
    for i in range(seen_count):
        group = sums[seen_codes[i]]
        weight = 1 / (group[-1] + prior_row_count)
        for k in range(width // 2):
            j = width // 2 + k
            # The square of a sum minus the sum of squares is the sum over all distinct pairs.
            total += weight * (group[k] * group[k] - group[width + k])
            variance += 2 * weight * weight * (group[j] * group[j] - group[width + j])
        for k in range(len(group)):
            group[k] = 0.0
    return total / np.sqrt(variance) if variance > 1e-200 else 0.0
