"""Functions that `to_python` embeds in its file, together with their dependencies.

They may depend only on NumPy and the standard library.
"""

import base64
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from deap_nn.tables.parsing import convert_to_array, read_entries


def decode_array(text: str, dtype: str, shape: tuple[int, ...]) -> np.ndarray:
    """Return the float64 array whose elements `text` encodes in base64."""
    return np.frombuffer(base64.b64decode(text), dtype).astype(np.float64).reshape(shape)


def read_table(
    X: Any, columns: list[dict[str, Any]], named: bool, allow_missing: bool
) -> np.ndarray:
    """Return a table as a matrix. A missing value is NaN if `allow_missing`, or else an error."""
    values = _split_columns(X, [column["name"] for column in columns], named)
    entries = np.hstack(list(map(read_entries, columns, values, strict=True)))
    if not allow_missing and np.isnan(entries).any():
        row, column = np.argwhere(np.isnan(entries))[0]
        raise ValueError(f"Column {columns[column]['name']!r} contains nan in row {row}.")
    return entries


def _split_columns(X: Any, names: list[str], named: bool) -> list[np.ndarray]:
    """Return one vector per column. A dict, and if `named` a frame, is indexed by `names`."""
    # The exported file imports no data frame library, so it identifies containers by attributes.
    if hasattr(type(X), "to_pydict"):
        X = X.to_pydict() if named else list(zip(*X.to_pydict().values(), strict=True))
    X = X.toarray() if hasattr(type(X), "toarray") else X
    is_frame = hasattr(X, "columns")
    if isinstance(X, dict) or (named and is_frame):
        if missing_names := [name for name in names if name not in getattr(X, "columns", X)]:
            raise ValueError(f"X lacks the columns {missing_names}.")
        return [_convert_column(X[name]) for name in names]
    X = X if is_frame else convert_to_array(X)
    if len(X.shape) != 2 or X.shape[1] != len(names):
        raise ValueError(f"X must have shape (rows, {len(names)}); got {X.shape}.")
    return [_convert_column(X[label]) for label in X.columns] if is_frame else list(X.T)


def _convert_column(values: Any) -> np.ndarray:
    # polars drops the time zone in its conversion to NumPy.
    has_time_zone = getattr(getattr(values, "dtype", None), "time_zone", None)
    return np.atleast_1d(convert_to_array(values.to_list() if has_time_zone else values))


def compute_in_blocks(
    compute: Callable[[np.ndarray], np.ndarray], X: np.ndarray, block_size: int
) -> np.ndarray:
    """Apply `compute` to blocks of at most `block_size` rows, which bounds the memory use."""
    # np.where evaluates both branches, and the unselected one may overflow.
    with np.errstate(all="ignore"):
        return np.vstack([compute(block) for block in np.array_split(X, 1 + len(X) // block_size)])


def distances(X: np.ndarray, centers: np.ndarray, power: int) -> np.ndarray:
    """Return for each row and center the sum of `abs(row - center) ** power`."""
    total = np.zeros((len(X), len(centers)))
    for column, coordinates in zip(X.T, np.ascontiguousarray(centers.T), strict=True):
        deltas = column[:, None] - coordinates
        total += np.abs(deltas, out=deltas) if power == 1 else np.square(deltas, out=deltas)
    return total


def erf(X: np.ndarray) -> np.ndarray:
    return np.vectorize(math.erf, otypes=[float])(X)
