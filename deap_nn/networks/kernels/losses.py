"""The built-in losses of `networks.losses`, compiled.

Each array is a flattened (outputs, lanes) block. `scratch` has shape (2, lanes) for softmax, and
(2, outputs * lanes) otherwise.
"""

from typing import NamedTuple

import numpy as np
from numpy import ndarray as Array

from deap_nn.networks.kernels.callbacks import invoke_callback
from deap_nn.networks.kernels.elementary import exp, log
from deap_nn.networks.kernels.jit import HALF, ONE, TWO, ZERO, helper

SQUARED, QUANTILE, POISSON, GAMMA, LOGISTIC, SOFTMAX = range(6)

# The quantile loss's curvature is estimated as |gradient| / max(|residual|, MIN_RESIDUAL).
MIN_RESIDUAL = np.float32(0.01)
# Log-link scores are clipped to this magnitude, so that the gamma loss is finite in float32.
MAX_LOG_SCORE = np.float32(25)
_TINY = np.float32(1e-30)


class LossCode(NamedTuple):
    """A loss in kernel form. The `code` of a user-defined loss is its `Callback.address`."""

    code: int
    parameter: np.float32
    numeric: bool
    exclusive: bool


def allocate_loss_scratch(
    loss: LossCode, n_outputs: int, lane_count: int, dtype: np.dtype
) -> Array:
    return np.zeros((2, lane_count if loss.exclusive else n_outputs * lane_count), dtype)


@helper
def _compute_logsumexp(scores: Array, scratch: Array) -> None:
    """Set `scratch[0]` to each lane's log-sum-exp over the classes."""
    maxima, sums, lane_count = scratch[0], scratch[1], scratch.shape[1]
    for lane in range(lane_count):
        maxima[lane], sums[lane] = scores[lane], ZERO
    for start in range(0, len(scores), lane_count):
        class_scores = scores[start:]
        for lane in range(lane_count):
            maxima[lane] = class_scores[lane] if class_scores[lane] > maxima[lane] else maxima[lane]
    for start in range(0, len(scores), lane_count):
        class_scores = scores[start:]
        for lane in range(lane_count):
            sums[lane] += exp(class_scores[lane] - maxima[lane])
    for lane in range(lane_count):
        maxima[lane] += log(sums[lane])


@helper
def _clip_log_score(score: float) -> float:
    score = score if score < MAX_LOG_SCORE else MAX_LOG_SCORE
    return score if score > -MAX_LOG_SCORE else -MAX_LOG_SCORE


@helper
def sum_losses(loss: LossCode, scores: Array, y: Array, weights: Array, scratch: Array) -> float:
    """Return the weighted sum of the elementwise losses."""
    total, code = scores.dtype.type(0), loss.code
    if code == SQUARED:
        for i in range(len(scores)):
            total += HALF * weights[i] * (scores[i] - y[i]) * (scores[i] - y[i])
    elif code == QUANTILE:
        for i in range(len(scores)):
            residual = scores[i] - y[i]
            total += weights[i] * (abs(residual) + (ONE - TWO * loss.parameter) * residual)
    elif code in (POISSON, GAMMA):
        for i in range(len(scores)):
            score = _clip_log_score(scores[i])
            rate, log_ratio = exp(score), log(y[i] + _TINY) - score
            poisson, gamma = y[i] * (log_ratio - ONE) + rate, y[i] / rate - log_ratio - ONE
            total += weights[i] * (poisson if code == POISSON else gamma)
    elif code == LOGISTIC:
        for i in range(len(scores)):
            z = scores[i]
            total += weights[i] * ((z if z > ZERO else ZERO) + log(ONE + exp(-abs(z))) - y[i] * z)
    elif code == SOFTMAX:
        _compute_logsumexp(scores, scratch)
        for start in range(0, len(scores), scratch.shape[1]):
            class_scores, is_class = scores[start:], y[start:]
            for lane in range(scratch.shape[1]):
                total += weights[lane] * is_class[lane] * (scratch[0, lane] - class_scores[lane])
    else:
        invoke_callback(code, (scores, y, scratch[0]))
        for i in range(len(scores)):
            total += weights[i] * scratch[0, i] if weights[i] > ZERO else ZERO
    return total


@helper
def compute_loss_derivatives(
    loss: LossCode,
    scores: Array,
    y: Array,
    weights: Array,
    scratch: Array,
    gradients: Array,
    curvatures: Array,
) -> None:
    """Fill `gradients` and `curvatures` with the loss's weighted elementwise derivatives."""
    code = loss.code
    if code == SQUARED:
        for i in range(len(scores)):
            gradients[i], curvatures[i] = scores[i] - y[i], ONE
    elif code == QUANTILE:
        for i in range(len(scores)):
            residual = scores[i] - y[i]
            gradient = TWO * ((ONE if residual > ZERO else ZERO) - loss.parameter)
            magnitude = abs(residual) if abs(residual) > MIN_RESIDUAL else MIN_RESIDUAL
            gradients[i], curvatures[i] = gradient, abs(gradient) / magnitude
    elif code in (POISSON, GAMMA):
        for i in range(len(scores)):
            rate = exp(_clip_log_score(scores[i]))
            curvatures[i] = rate if code == POISSON else ONE
            gradients[i] = (rate - y[i]) * (ONE if code == POISSON else ONE / rate)
    elif code == LOGISTIC:
        for i in range(len(scores)):
            p = ONE / (ONE + exp(-scores[i]))
            gradients[i], curvatures[i] = p - y[i], p * (ONE - p)
    elif code == SOFTMAX:
        _compute_logsumexp(scores, scratch)
        for start in range(0, len(scores), scratch.shape[1]):
            class_scores, probabilities = scores[start:], curvatures[start:]
            for lane in range(scratch.shape[1]):
                probabilities[lane] = exp(class_scores[lane] - scratch[0, lane])
        for i in range(len(scores)):
            gradients[i] = curvatures[i] - y[i]
    else:
        invoke_callback(code, (scores, y, gradients, curvatures))
    for i in range(len(scores)):
        has_weight = weights[i] > ZERO
        gradients[i] = weights[i] * gradients[i] if has_weight else ZERO
        curvatures[i] = weights[i] * curvatures[i] if has_weight else ZERO
