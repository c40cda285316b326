"""Validated access to the fields of a record, each with the exact type that the format defines."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from deap_nn.support.checks import check_int
from deap_nn.support.json_envelope import check_condition

type Record = Mapping[str, Any]
type Shape = tuple[int | None, ...]
"""None matches any positive length."""

MAX_COLUMNS = 2**20
MIN_POSITIVE = 5e-324


class CustomCodeError(ValueError):
    """A component of a model is user-defined code, which a file cannot contain."""

    def __init__(self, component: str) -> None:
        super().__init__(
            f"This model needs {component}, and a model file contains no code. Pickle the model, "
            "or fit it with built-in components only."
        )


def read_field[Value](record: Record, key: str, value_type: type[Value]) -> Value:
    check_condition(type(record[key]) is value_type, f"{key} must be of type {value_type.__name__}")
    return record[key]


def read_number(value: Any, name: str, minimum: float = -math.inf) -> float:
    """Return a finite float. An int is accepted, since many JSON tools write 1.0 as 1."""
    check_condition(
        type(value) in (int, float) and math.isfinite(value), f"{name} must be a finite number"
    )
    check_condition(value >= minimum, f"{name} must be at least {minimum}")
    return float(value)


def read_strings(record: Record, key: str, length: int | None = None) -> tuple[str, ...]:
    values = read_field(record, key, list)
    check_condition(all(type(value) is str for value in values), f"{key} must be a list of strings")
    check_condition(length in (None, len(values)), f"{key} must have {length} entries")
    return tuple(values)


def read_indices(record: Record, key: str, length: int) -> list[int]:
    """Return a list of valid indices into a sequence of `length` items."""
    return [check_int(key, index, 0, length - 1) for index in read_field(record, key, list)]


def read_array(record: Record, key: str, shape: Shape | None = None) -> np.ndarray:
    """Return a float64 array, which may contain infinity but not NaN."""
    values = read_field(record, key, np.ndarray)
    check_condition(values.dtype == np.float64, f"{key} must be an array of float64")
    if shape is not None:
        matches = values.ndim == len(shape) and all(
            actual > 0 and expected in (None, actual)
            for actual, expected in zip(values.shape, shape, strict=True)
        )
        check_condition(matches, f"{key} must have shape {shape}".replace("None", "any"))
    check_condition(not np.isnan(values).any(), f"{key} contains NaN")
    return values


def read_finite_array(
    record: Record, key: str, shape: Shape | None = None, minimum: float = -np.inf
) -> np.ndarray:
    values = read_array(record, key, shape)
    check_condition(np.isfinite(values).all(), f"{key} contains infinity")
    check_condition((values >= minimum).all(), f"{key} must be at least {minimum}")
    return values


def read_sorted_array(record: Record, key: str, shape: Shape = (None,)) -> np.ndarray:
    """Return a finite array that is sorted along its last axis, as a binary search requires."""
    values = read_finite_array(record, key, shape)
    check_condition(
        (values[..., 1:] >= values[..., :-1]).all(), f"{key} must be in ascending order"
    )
    return values


def check_bounds(low: np.ndarray, high: np.ndarray, name: str) -> None:
    is_valid = ((low <= high) & (low < np.inf) & (high > -np.inf)).all()
    check_condition(is_valid, f"the bounds of {name} enclose no finite number")


def write_optional_number(value: float) -> float | None:
    """Return None for NaN and infinity, which JSON lacks."""
    return float(value) if np.isfinite(value) else None


def read_optional_number(value: Any) -> float:
    return np.nan if value is None else read_number(value, "an error or score")
