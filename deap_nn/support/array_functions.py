"""Columnwise interpolation and table lookup, which NumPy does not provide.

They dispatch on their first argument, so that exports can trace them.
"""

from functools import singledispatch
from typing import Any

import numpy as np


@singledispatch
def interpolate(X: Any, knots: np.ndarray, heights: np.ndarray) -> Any:
    """Apply `np.interp` to each column of `X`, with its row of `knots` and of `heights`.

    Each row of `knots` is nondecreasing, and equal knots have equal heights.
    """
    result = np.empty(X.shape)
    for j, curve in enumerate(zip(knots, heights, strict=True)):
        result[:, j] = np.interp(X[:, j], *curve)
    return result


@singledispatch
def look_up(x: Any, keys: np.ndarray, values: np.ndarray, tolerance: float = 0.0) -> Any:
    """Return the row of `values` whose key matches each element of `x`, or zeros if none does.

    `keys` are in ascending order. The match is the first key within `tolerance` of the element.
    """
    indices = np.minimum(np.searchsorted(keys, x - tolerance), len(keys) - 1)
    return np.where((np.abs(keys[indices] - x) <= tolerance)[:, None], values[indices], 0.0)
