"""Conversion of arrays, lists, sparse matrices and data frames to one NumPy vector per column."""

import zoneinfo
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
from scipy import sparse
from sklearn.utils import check_array

from deap_nn.tables.parsing import NAIVE_ZONE, convert_to_array

MAX_DENSE_SIZE = 250_000_000


@dataclass(frozen=True)
class Table:
    """The values of a table, and the metadata of its data frame."""

    columns: Sequence[np.ndarray] | np.ndarray
    """One vector per column; a single (columns, rows) array if all have the same dtype."""
    headers: tuple[str, ...] | None = None
    """A data frame's column labels, converted to text."""
    named: bool = False
    """Whether all those labels were text. Only then are they the column names."""
    dtypes: Sequence[Any] = ()
    """The narwhals dtypes of a data frame, unless it was converted as one numeric block."""

    @cached_property
    def names(self) -> Sequence[str]:
        if self.named and self.headers:
            return self.headers
        return [f"x{index}" for index in range(len(self.columns))]

    def is_categorical(self, index: int) -> bool:
        return bool(self.dtypes) and self.dtypes[index] in (nw.Categorical, nw.Enum)

    def get_time_zone(self, index: int) -> str | None:
        """Return the zone of a datetime64 column of a frame, `NAIVE_ZONE`, or else None."""
        if not self.dtypes or self.columns[index].dtype.kind != "M":
            return None
        return getattr(self.dtypes[index], "time_zone", None) or NAIVE_ZONE


def check_dense_size(name: str, row_count: int, width: int, width_name: str) -> None:
    """Reject a float64 matrix of over `MAX_DENSE_SIZE` elements, before it is allocated."""
    if row_count * width > MAX_DENSE_SIZE:
        raise ValueError(
            f"{name} has {row_count:,} rows and {width:,} {width_name}, which need "
            f"{8e-9 * row_count * width:,.1f} GB as a dense matrix. The limit is "
            f"{MAX_DENSE_SIZE:,} elements. Reduce either dimension."
        )


def is_time_zone(name: str) -> bool:
    """Return whether `name` is a key of the IANA time zone database."""
    try:
        zoneinfo.ZoneInfo(name)
    except zoneinfo.ZoneInfoNotFoundError, ValueError, OSError:
        return False
    return True


def get_shape(X: Any) -> tuple[int, int]:
    """Return the numbers of rows and columns of `X`, or raise if it is not a table."""
    frame = X if _is_valid_pandas_frame(X) else _convert_to_frame(X)
    return (_convert_to_matrix(X) if frame is None else frame).shape


def count_rows(X: Any) -> int:
    return get_shape(X)[0]


def split_table(X: Any, has_labels: bool = False) -> Table:
    """Split `X` into columns. With `has_labels`, integers are never converted to floats."""
    # pandas stores numbers in blocks, and is slow to return columns one by one.
    if not has_labels and _is_valid_pandas_frame(X) and all(map(_is_numeric, X.dtypes.to_numpy())):
        return Table(X.to_numpy(np.float64).T, *_format_headers(X.columns.tolist()))
    frame = _convert_to_frame(X)
    if frame is None:
        matrix = _convert_to_matrix(X)
        return Table((matrix.toarray() if sparse.issparse(matrix) else matrix).T)
    all_series = [frame.get_column(label) for label in frame.columns]
    dtypes = [series.dtype for series in all_series]
    columns = list(map(_convert_series, all_series, dtypes, strict=True))
    return Table(columns, *_format_headers(frame.columns), dtypes)


def unmask_targets(y: Any) -> Any:
    """Return `y` in a form whose missing values remain missing in a NumPy array."""
    is_mixed = isinstance(y, list | tuple) and len({isinstance(value, str) for value in y}) > 1
    if is_mixed or (isinstance(y, np.ma.MaskedArray) and np.ma.is_masked(y)):
        return convert_to_array(y)
    series = nw.from_native(y, series_only=True, pass_through=True)
    has_missing = isinstance(series, nw.Series) and series.null_count()
    return _convert_series(series, series.dtype) if has_missing else y


def _format_headers(labels: list[Any]) -> tuple[tuple[str, ...], bool]:
    """Return a frame's column labels as text, and whether all of them were text."""
    return tuple(map(str, labels)), all(isinstance(label, str) for label in labels)


def _convert_series(series: nw.Series[Any], dtype: Any) -> np.ndarray:
    if dtype in (nw.Struct, nw.Array):
        raise TypeError(
            f"Column {series.name!r} has several values per row. Split it into columns."
        )
    time_zone = getattr(dtype, "time_zone", None)
    # `to_numpy` would drop a fixed UTC offset, and replace a null in an Arrow dictionary array
    # with a category.
    if (time_zone and not is_time_zone(time_zone)) or (
        series.implementation.is_pyarrow() and dtype == nw.Categorical
    ):
        return np.array(series.to_list(), dtype=object)
    return series.to_numpy() if dtype.is_float() else convert_to_array(series)


def _convert_to_frame(X: Any) -> nw.DataFrame[Any] | None:
    if isinstance(X, np.ndarray | list):
        return None
    if nw.dependencies.is_pandas_dataframe(X) and not X.columns.is_unique:
        duplicate = X.columns[X.columns.duplicated()].tolist()[0]
        raise ValueError(f"X has several columns named {duplicate!r}. Make the names unique.")
    if (pyarrow := nw.dependencies.get_pyarrow()) and isinstance(X, pyarrow.RecordBatch):
        X = pyarrow.table(X)
    frame = nw.from_native(X, pass_through=True)
    if isinstance(frame, nw.LazyFrame):
        raise TypeError("X is a lazy frame, which has no rows yet. Collect it first.")
    if not isinstance(frame, nw.DataFrame):
        return None
    if 0 in frame.shape:
        raise ValueError(f"X must have at least one row and column; got shape {frame.shape}.")
    return frame


def _is_valid_pandas_frame(X: Any) -> bool:
    """Return whether `X` is a pandas frame that the slower `_convert_to_frame` would accept."""
    return nw.dependencies.is_pandas_dataframe(X) and 0 not in X.shape and X.columns.is_unique


def _is_numeric(dtype: Any) -> bool:
    return isinstance(dtype, np.dtype) and dtype.kind in "fiu"


def _convert_to_matrix(X: Any) -> Any:
    if type(X) is np.ndarray and X.ndim == 2 and X.size and X.dtype.kind in "fiub":
        return X
    if sparse.issparse(X) and X.ndim == 2:
        check_dense_size("The sparse matrix X", X.shape[0], X.shape[1], "columns")
    if isinstance(X, np.ma.MaskedArray):
        X = convert_to_array(X)
    # Without the object dtype, NumPy converts the numbers of a list that contains text to text.
    dtype = object if isinstance(X, list | tuple) else None
    return check_array(X, accept_sparse="csr", dtype=dtype, ensure_all_finite=False, input_name="X")
