"""The compiled interpreter of formulas.

A program is its tree in prefix order: a code for each node, and a value for each constant. Row p of
`spans` has program p's start and stop. Data comes in blocks of shape (inputs, block size) that fit
the CPU cache, and all programs run on one block before the next.
"""

import numpy as np
from numpy import ndarray as Array

from deap_nn.networks.kernels.elementary import exp, log, sin
from deap_nn.networks.kernels.jit import ONE, TWO, ZERO, helper, kernel
from deap_nn.networks.kernels.losses import LossCode, sum_losses

# An input's code is its index plus FIRST_INPUT. The codes and numeric limits duplicate those of
# `functions`, since Numba's cache would not detect a change in that file. Tests compare the two.
ADD, SUB, MUL, DIV, RATIO, MINIMUM, MAXIMUM, GT, AND, OR = range(10)
NOT, SQRT, EXP, LOG, SIN, TANH, IF_ELSE, CONSTANT, FIRST_INPUT = range(10, 19)


@helper
def _clip(x: float, limit: float) -> float:
    x = x if x < limit else limit
    return x if x > -limit else -limit


@helper
def _apply_binary(code: int, a: Array, b: Array, out: Array) -> None:
    largest, smallest = out.dtype.type(1e30), out.dtype.type(1e-6)
    if code in (ADD, SUB):
        sign = ONE if code == ADD else -ONE
        for i in range(len(out)):
            out[i] = a[i] + sign * b[i]
    elif code == MUL:
        for i in range(len(out)):
            out[i] = _clip(a[i] * b[i], largest)
    elif code == DIV:
        for i in range(len(out)):
            quotient = _clip(a[i] / b[i], largest)
            out[i] = quotient if abs(b[i]) >= smallest else ONE
    elif code == RATIO:
        for i in range(len(out)):
            out[i] = a[i] / np.sqrt(ONE + b[i] * b[i])
    elif code in (MINIMUM, MAXIMUM):
        for i in range(len(out)):
            x, y = a[i], b[i]
            out[i] = x if (x < y) == (code == MINIMUM) else y
    elif code == GT:
        for i in range(len(out)):
            out[i] = ONE if a[i] > b[i] else ZERO
    else:
        min_true_count = 2 if code == AND else 1
        for i in range(len(out)):
            out[i] = ONE if (a[i] > ZERO) + (b[i] > ZERO) >= min_true_count else ZERO


@helper
def _apply_unary(code: int, a: Array, out: Array) -> None:
    real = out.dtype.type
    if code == NOT:
        for i in range(len(out)):
            out[i] = ZERO if a[i] > ZERO else ONE
    elif code == SQRT:
        for i in range(len(out)):
            out[i] = np.sqrt(abs(a[i]))
    elif code == EXP:
        for i in range(len(out)):
            out[i] = exp(_clip(a[i], real(30)))
    elif code == LOG:
        for i in range(len(out)):
            out[i] = log(ONE + abs(a[i]))
    elif code == SIN:
        for i in range(len(out)):
            out[i] = sin(_clip(a[i], real(1e6)))
    else:
        for i in range(len(out)):
            out[i] = ONE - TWO / (ONE + exp(TWO * a[i]))


@helper
def _run(codes: Array, values: Array, block: Array, memory: Array, stack: Array) -> int:
    """Run one program from its last node to its first, and return the slot of its result.

    A slot is a row of `block`, or if negative, a row of `memory` counted from its end. `memory` has
    two rows for each level of the stack, so that no result overwrites its own argument, which
    would prevent vectorization.
    """
    level = -1
    for position in range(len(codes) - 1, -1, -1):
        code = codes[position]
        if code >= FIRST_INPUT:
            level += 1
            stack[level] = code - FIRST_INPUT
            continue
        top = level
        level += 1 if code == CONSTANT else -2 if code == IF_ELSE else -1 if code < NOT else 0
        slot = -1 - 2 * level
        slot -= 1 if stack[level] == slot else 0
        out, first, last = memory[slot], stack[top], stack[level]
        stack[level] = slot
        if code == CONSTANT:
            value = _clip(values[position], 1e30)
            for i in range(len(out)):
                out[i] = value
            continue
        a = block[first] if first >= 0 else memory[first]
        b = block[last] if last >= 0 else memory[last]
        if code < NOT:
            _apply_binary(code, a, b, out)
        elif code < IF_ELSE:
            _apply_unary(code, a, out)
        else:
            middle = stack[top - 1]
            if_true = block[middle] if middle >= 0 else memory[middle]
            for i in range(len(out)):
                x, y = if_true[i], b[i]
                out[i] = x if a[i] > ZERO else y
    return stack[0]


@helper
def _is_affine(codes: Array, degrees: Array) -> bool:
    """Return whether a program is a weighted sum of its inputs. `degrees` is scratch space."""
    level = -1
    for position in range(len(codes) - 1, -1, -1):
        code = codes[position]
        if code >= CONSTANT:
            level += 1
            degrees[level] = code != CONSTANT
            continue
        if code > MUL:
            return False
        level -= 1
        if code == MUL and degrees[level] and degrees[level + 1]:
            return False
        degrees[level] |= degrees[level + 1]
    return True


@helper
def _fill_bounds(
    codes: Array, spans: Array, limits: tuple[float, float], stack: Array, bounds: Array
) -> None:
    """Set each program's row of `bounds` to `limits`, or to infinities if it is affine."""
    for p in range(len(spans)):
        is_affine = _is_affine(codes[spans[p, 0] : spans[p, 1]], stack)
        bounds[p, 0], bounds[p, 1] = (-np.inf, np.inf) if is_affine else limits


@helper
def _copy_clipped(values: Array, low: float, high: float, out: Array) -> None:
    for i in range(len(values)):
        value = values[i] if values[i] > low else low
        out[i] = value if value < high else high


@kernel
def compute_program_values(
    codes: Array,
    values: Array,
    spans: Array,
    blocks: Array,
    limits: tuple[float, float],
    bounds: Array,
    memory: Array,
    stack: Array,
    out: Array,
) -> None:
    """Run each program into `out`, of shape (programs, blocks, block size).

    Results are clipped to `limits`, except those of affine programs.
    """
    _fill_bounds(codes, spans, limits, stack, bounds)
    for b in range(len(blocks)):
        for p in range(len(spans)):
            start, stop = spans[p, 0], spans[p, 1]
            slot = _run(codes[start:stop], values[start:stop], blocks[b], memory, stack)
            result = blocks[b, slot] if slot >= 0 else memory[slot]
            _copy_clipped(result, bounds[p, 0], bounds[p, 1], out[p, b])


@kernel
def accumulate_program_losses(
    codes: Array,
    values: Array,
    spans: Array,
    blocks: Array,
    limits: tuple[float, float],
    bounds: Array,
    memory: Array,
    stack: Array,
    targets: Array,
    weights: Array,
    loss: LossCode,
    scores: Array,
    scratch: Array,
    out: Array,
) -> None:
    """Add the weighted loss of each program's clipped result to `out`.

    `scores` is scratch space for the result on one block.
    """
    _fill_bounds(codes, spans, limits, stack, bounds)
    for b in range(len(blocks)):
        block, block_targets, block_weights = blocks[b], targets[b], weights[b]
        for p in range(len(spans)):
            start, stop = spans[p, 0], spans[p, 1]
            slot = _run(codes[start:stop], values[start:stop], block, memory, stack)
            result = block[slot] if slot >= 0 else memory[slot]
            _copy_clipped(result, bounds[p, 0], bounds[p, 1], scores)
            out[p] += sum_losses(loss, scores, block_targets, block_weights, scratch)
