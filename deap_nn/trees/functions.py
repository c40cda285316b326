"""The functions that a formula can use, as NumPy code.

Each gives a finite result for finite arguments. A value is true if it is above 0, and Boolean
results are 0 or 1. `gp.compile` and export use these; `interpreter` has compiled equivalents.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

MAX_MAGNITUDE = 1e30
MIN_DIVISOR = 1e-6
MAX_EXPONENT = 30.0
MAX_ANGLE = 1e6


def add(a: Any, b: Any) -> Any:
    return a + b


def sub(a: Any, b: Any) -> Any:
    return a - b


def mul(a: Any, b: Any) -> Any:
    return np.clip(a * b, -MAX_MAGNITUDE, MAX_MAGNITUDE)


def div(a: Any, b: Any) -> Any:
    """Protected division: 1 where the divisor is nearly 0."""
    safe = np.abs(b) >= MIN_DIVISOR
    return np.where(safe, np.clip(a / np.where(safe, b, 1.0), -MAX_MAGNITUDE, MAX_MAGNITUDE), 1.0)


def ratio(a: Any, b: Any) -> Any:
    """The analytic quotient of Ni, Drieberg and Rockett (2013): a division without a pole."""
    return a / np.sqrt(1 + b * b)


def minimum(a: Any, b: Any) -> Any:
    return np.minimum(a, b)


def maximum(a: Any, b: Any) -> Any:
    return np.maximum(a, b)


def gt(a: Any, b: Any) -> Any:
    return np.where(a > b, 1.0, 0.0)


def and_(a: Any, b: Any) -> Any:
    return np.where((a > 0) & (b > 0), 1.0, 0.0)


def or_(a: Any, b: Any) -> Any:
    return np.where((a > 0) | (b > 0), 1.0, 0.0)


def not_(a: Any) -> Any:
    return np.where(a > 0, 0.0, 1.0)


def sqrt(a: Any) -> Any:
    """Square root of the magnitude."""
    return np.sqrt(np.abs(a))


def exp(a: Any) -> Any:
    return np.exp(np.clip(a, -MAX_EXPONENT, MAX_EXPONENT))


def log(a: Any) -> Any:
    """Logarithm of 1 plus the magnitude, which has no pole."""
    return np.log(1 + np.abs(a))


def sin(a: Any) -> Any:
    return np.sin(np.clip(a, -MAX_ANGLE, MAX_ANGLE))


def tanh(a: Any) -> Any:
    return np.tanh(a)


def if_else(condition: Any, a: Any, b: Any) -> Any:
    return np.where(condition > 0, a, b)


# In the order of the interpreter's codes.
_ALL = (
    add, sub, mul, div, ratio, minimum, maximum, gt, and_, or_,
    not_, sqrt, exp, log, sin, tanh, if_else,
)  # fmt: skip

FUNCTIONS: dict[str, Callable[..., Any]] = {function.__name__: function for function in _ALL}
"""The built-in functions of formulas, by name."""
ARITIES = {name: function.__code__.co_argcount for name, function in FUNCTIONS.items()}
