"""Radial-basis neuron outputs, and the marginal likelihood that selects their scales."""

import numpy as np
from numpy import ndarray as Array

from deap_nn.networks.kernels.blas import LOWER, potrf, potrs
from deap_nn.networks.kernels.elementary import exp, log
from deap_nn.networks.kernels.jit import ONE, ZERO, helper, kernel

CITY_BLOCK, LAPLACE, GAUSSIAN = range(3)


@helper
def _compute_point_responses(
    code: int, point: Array, centers: Array, first: int, out: Array
) -> None:
    """Set `out` to the outputs of the neurons `centers[:, first:]` for one `point`.

    The loop is unrolled over four features, because loads and stores of `out` would dominate.
    """
    for i in range(len(out)):
        out[i] = ZERO
    for j in range(0, len(point), 4):
        a, b, c, d = point[j], point[j + 1], point[j + 2], point[j + 3]
        p, q = centers[j, first:], centers[j + 1, first:]
        r, s = centers[j + 2, first:], centers[j + 3, first:]
        if code == CITY_BLOCK:
            for i in range(len(out)):
                out[i] += abs(a - p[i]) + abs(b - q[i]) + abs(c - r[i]) + abs(d - s[i])
        else:
            for i in range(len(out)):
                w, x, y, z = a - p[i], b - q[i], c - r[i], d - s[i]
                out[i] += w * w + x * x + y * y + z * z
    if code == LAPLACE:
        for i in range(len(out)):
            out[i] = np.sqrt(out[i])
    for i in range(len(out)):
        out[i] = exp(-out[i])


@kernel
def fill_responses(code: int, points: Array, centers: Array, upper_only: bool, out: Array) -> None:
    """Fill `out` (points, neurons), or its upper triangle. `centers` is (features, neurons).

    The feature count must be a multiple of four.
    """
    for row in range(len(points)):
        first = row - row % 16 if upper_only else 0
        _compute_point_responses(code, points[row], centers, first, out[row, first:])


@kernel
def compute_block_evidence(
    code: int,
    points: Array,
    centers: Array,
    ridges: Array,
    targets: Array,
    gram: Array,
    solution: Array,
    status: Array,
) -> tuple[float, float]:
    """Solve for the output weights of one block of rows, with one neuron centered on each row.

    `targets` and `solution` are (outputs, rows). Returns half the log determinant of the system and
    the targets' squared norm under its inverse, the two terms of a Gaussian process's evidence.
    """
    size = len(points)
    for row in range(size):
        first = row - row % 16
        entries = gram[row, first:]
        _compute_point_responses(code, points[row], centers, first, entries)
        for i in range(len(entries)):
            entries[i] += ONE  # The constant kernel of the output bias.
        gram[row, row] += ridges[row]
        for k in range(len(targets)):
            solution[k, row] = targets[k, row]
    potrf((LOWER, size, gram, size, status))
    if status[0]:
        return np.inf, 1.0
    potrs((LOWER, size, len(targets), gram, size, solution, size, status))
    half_log_determinant, quadratic_form = 0.0, 0.0
    for row in range(size):
        half_log_determinant += log(gram[row, row])
        for k in range(len(targets)):
            quadratic_form += solution[k, row] * targets[k, row]
    return half_log_determinant, quadratic_form
