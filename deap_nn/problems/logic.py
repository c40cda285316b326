"""Small noise-free problems with binary targets, on which gradient descent often fails."""

import numpy as np

from deap_nn.support.checks import check_int


def _to_bits(numbers: np.ndarray, bits: int) -> np.ndarray:
    return (numbers[:, None] >> np.arange(bits - 1, -1, -1)) & 1


def parity(n: int = 4) -> tuple[np.ndarray, np.ndarray]:
    """Return all patterns of `n` bits, and a target that is 1 if the number of ones is odd.

    Examples
    --------
    >>> X, y = parity(3)
    >>> X.shape, y.tolist()
    ((8, 3), [0, 1, 1, 0, 1, 0, 0, 1])
    """
    n = check_int("n", n, 1, 20)
    patterns = _to_bits(np.arange(2**n), n)
    return patterns.astype(np.float64), patterns.sum(axis=1) % 2


def xor() -> tuple[np.ndarray, np.ndarray]:
    """Return the four patterns of exclusive or, which is `parity(2)`."""
    return parity(2)


def adder(bits: int = 2) -> tuple[np.ndarray, np.ndarray]:
    """Return all pairs of numbers of `bits` bits, and the `bits + 1` bits of each pair's sum.

    Every number has its most significant bit first.

    Examples
    --------
    >>> X, y = adder(2)
    >>> X[14], y[14]
    (array([1., 1., 1., 0.]), array([1, 0, 1]))
    """
    bits = check_int("bits", bits, 1, 10)
    pairs = np.arange(4**bits)
    first, second = np.divmod(pairs, 2**bits)
    return _to_bits(pairs, 2 * bits).astype(np.float64), _to_bits(first + second, bits + 1)


def two_spirals() -> tuple[np.ndarray, np.ndarray]:
    """Return the 194 points of Lang and Witbrock (1988): two interlocked spirals of three turns.

    Examples
    --------
    >>> X, y = two_spirals()
    >>> X.shape, X[0], int(y.sum())
    ((194, 2), array([0. , 6.5]), 97)
    """
    step = np.arange(97)
    angle, radius = step * np.pi / 16, 6.5 * (104 - step) / 104
    spiral = radius[:, None] * np.column_stack([np.sin(angle), np.cos(angle)])
    return np.stack([spiral, -spiral], axis=1).reshape(-1, 2), np.tile([1, 0], 97)
