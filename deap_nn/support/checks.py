"""Argument validation. Errors name the parameter and its allowed values."""

import math
from collections.abc import Collection
from numbers import Integral, Real
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy.sparse import issparse

Seed = int | np.random.Generator | np.random.RandomState | np.random.SeedSequence | None

PRESETS = ("tuned", "paper")


def check_int(name: str, value: Any, low: int = 1, high: float = math.inf) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or not low <= int(value) <= high:
        allowed = f"of at least {low}" if high == math.inf else f"from {low} to {high}"
        raise ValueError(f"{name} must be an integer {allowed}; got {value!r}.")
    return int(value)


def check_real(name: str, value: Any, low: float = -math.inf, high: float = math.inf) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not low <= float(value) <= high:
        allowed = f" of at least {low}" if high == math.inf else f" from {low} to {high}"
        allowed = "" if (low, high) == (-math.inf, math.inf) else allowed
        raise ValueError(f"{name} must be a number{allowed}; got {value!r}.")
    return float(value)


def check_choice(name: str, value: Any, choices: Collection[Any]) -> Any:
    if not any(isinstance(value, type(choice)) and value == choice for choice in choices):
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}; got {value!r}.")
    return value


def check_n_jobs(n_jobs: Any) -> None:
    if n_jobs is not None and (not isinstance(n_jobs, Integral) or n_jobs == 0):
        raise ValueError(
            f"n_jobs must be None, a positive integer, or -1 for all cores; got {n_jobs!r}."
        )


def as_floats(name: str, values: ArrayLike) -> np.ndarray:
    if issparse(values):
        raise TypeError(f"{name} is sparse, but dense data is required: pass {name}.toarray().")
    try:
        array = np.asarray(values)
        if array.dtype.kind == "c":
            raise ValueError("Complex data not supported")
        return array.astype(np.float64, copy=False)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{name} must contain real numbers only: {error}.") from error


def check_finite(name: str, array: np.ndarray) -> None:
    # Fast path without a temporary array: a sum is finite only if all its terms are.
    if array.size > 4096 and math.isfinite(np.einsum(array, range(array.ndim), [])):
        return
    finite = np.isfinite(array)
    if not finite.all():
        first = np.argwhere(~finite)[0]
        location = f"row {first[0]}" + (f", column {first[1]}" if len(first) > 1 else "")
        value_name = "NaN" if np.isnan(array[tuple(first)]) else "infinity"
        raise ValueError(f"{name} must be finite, but contains {value_name} in {location}.")


def as_matrix(name: str, values: ArrayLike) -> np.ndarray:
    """Return a finite float64 array of shape (rows, columns), neither of them zero."""
    matrix = as_floats(name, values)
    if matrix.ndim != 2 or matrix.size == 0:
        raise ValueError(
            f"{name} must have shape (rows, columns), with at least one of each; "
            f"got shape {matrix.shape}."
        )
    check_finite(name, matrix)
    return np.ascontiguousarray(matrix)


def as_generator(random_state: Seed) -> np.random.Generator:
    """Return a new generator seeded from `random_state`. Global generators are not used."""
    if isinstance(random_state, np.random.RandomState):
        return np.random.default_rng(random_state.randint(2**31, size=4))
    if isinstance(random_state, np.random.Generator):
        return np.random.default_rng(random_state.integers(2**31, size=4))
    is_seed = isinstance(random_state, Integral) and random_state >= 0
    if is_seed or isinstance(random_state, np.random.SeedSequence | None):
        return np.random.default_rng(random_state)
    raise ValueError(
        "random_state must be None, an integer of at least 0, or a NumPy Generator or "
        f"RandomState; got {random_state!r}."
    )


def check_elementwise(name: str, function: Any, *test_points: np.ndarray) -> np.ndarray:
    """Return `function(*test_points)`, after checking that it is finite and elementwise."""
    requirement = (
        f"{name} must be a function of NumPy arrays that gives a finite number for each element"
    )
    try:
        result = function(*map(np.copy, test_points))
        values = np.broadcast_to(result, test_points[0].shape).astype(float)
    except (TypeError, ValueError) as error:
        raise ValueError(f"{requirement}: {error}") from error
    if not np.isfinite(values).all():
        raise ValueError(f"{requirement}; got {values[~np.isfinite(values)][0]}.")
    return values


def check_derivative(name: str, function: Any, derivative: Any, *test_points: np.ndarray) -> None:
    """Check `derivative` against finite differences of `function` in its first argument."""
    first, *others = test_points
    actual = check_elementwise(name, derivative, *test_points)
    above, below = (check_elementwise(name, function, first + d, *others) for d in (1e-6, -1e-6))
    expected = (above - below) / 2e-6
    if (is_mismatch := ~np.isclose(actual, expected, rtol=1e-3, atol=1e-5)).any():
        index = is_mismatch.argmax()
        raise ValueError(
            f"{name} is {actual[index]:.4g} at {first[index]:.4g}, but finite differences give "
            f"{expected[index]:.4g}."
        )


def check_groups(groups: ArrayLike | None, n_rows: int) -> None:
    """Raise ValueError unless `groups` is None or has one label per row."""
    if groups is not None and np.shape(groups) != (n_rows,):
        raise ValueError(f"groups must have shape ({n_rows},); got {np.shape(groups)}.")
