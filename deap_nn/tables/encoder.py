"""Encoding of a table as a finite matrix of features."""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any, Self

import numpy as np

from deap_nn.support.paths import PACKAGE_PREFIXES
from deap_nn.tables.columns import (
    BooleanColumn,
    CategoricalColumn,
    Column,
    IgnoredColumn,
    NumberColumn,
)
from deap_nn.tables.features import Feature
from deap_nn.tables.frames import Table, check_dense_size, get_shape, split_table
from deap_nn.tables.parsing import MISSING_LABEL, read_entries
from deap_nn.tables.type_inference import infer_column

MAX_COLUMN_COUNT = 100_000

# `learn` reports a column as an identifier if its `rare_share` exceeds this fraction.
_IDENTIFIER_FRACTION = 0.9
# `read` warns if most labels of a column, and at least _MIN_UNSEEN_ROWS, are unseen, unless its
# `rare_share` of at least _EXPECTED_UNSEEN_FRACTION predicts many.
_MIN_UNSEEN_ROWS = 5
_EXPECTED_UNSEEN_FRACTION = 0.25


@dataclass(frozen=True)
class TableEncoder:
    """The kind and format of each column of a table, as immutable plain data.

    `read` parses a table into a matrix of *entries*, which `compute_features` turns into features.

    Attributes
    ----------
    columns : tuple of Column
    named : bool
        Whether the column names came from a data frame. Otherwise they are x0, x1 and so on.
    headers : tuple of str, optional
        The column labels of a data frame, as text, if they were of another type.

    Examples
    --------
    >>> encoder = TableEncoder.learn([[1, "a"], [None, "a"], [3, "b"], [8, "b"]])
    >>> encoder.feature_names
    ['x0', 'x0=missing', 'x1=a', 'x1=b']
    >>> encoder.transform([[None, "b"]])
    array([[3., 1., 0., 1.]])
    """

    columns: tuple[Column, ...]
    named: bool = False
    headers: tuple[str, ...] | None = None

    @classmethod
    def learn(cls, X: Any, rows: np.ndarray | None = None) -> Self:
        """Infer the kind and format of each column, and warn about ignored columns.

        Parameters
        ----------
        X : array, list of rows, sparse matrix, or pandas, polars or Arrow table
        rows : Boolean array of shape (rows,), optional
            The mask of the training rows. By default all rows are used.
        """
        row_count, column_count = get_shape(X)
        check_dense_size("X", row_count, column_count, "columns")
        if column_count > MAX_COLUMN_COUNT:
            raise ValueError(f"X has {column_count:,} columns; the limit is {MAX_COLUMN_COUNT:,}.")
        table = split_table(X)
        selected_rows = slice(None) if rows is None or rows.all() else rows
        columns = [infer_column(table, j, selected_rows) for j in range(column_count)]
        _report_ignored_columns(columns)
        encoder = cls(tuple(columns), table.named, None if table.named else table.headers)
        encoder._check_encoded_size(row_count)
        return encoder

    @cached_property
    def features(self) -> tuple[Feature, ...]:
        """The description of each column of the matrix of `transform`."""
        return tuple(feature for features in self._features_by_column for feature in features)

    @property
    def input_names(self) -> list[str]:
        """The name of each column of the matrix of `read`."""
        return [name for column in self.columns for name in column.input_names]

    @property
    def feature_names(self) -> list[str]:
        """The name of each column of the matrix of `transform`."""
        return [feature.name for feature in self.features]

    @property
    def source_indices(self) -> np.ndarray:
        """For each feature, the index of the table column from which it is computed."""
        return np.repeat(np.arange(len(self.columns)), list(map(len, self._features_by_column)))

    def read(self, X: Any) -> np.ndarray:
        """Return the float64 (rows, entries) matrix of a table, with NaN for missing values.

        The result may share memory with `X`, so do not modify it.
        """
        table = split_table(X, self._has_labels)
        self._check_columns(table)
        values = table.columns
        if self._is_numeric and isinstance(values, np.ndarray) and values.dtype.kind in "fiub":
            entries = np.ascontiguousarray(values.T, dtype=np.float64)
            if not np.isinf(entries).any():
                return entries
        self._check_encoded_size(len(values[0]))
        return np.hstack([_read_column(column, table, j) for j, column in enumerate(self.columns)])

    def compute_features(self, entries: np.ndarray) -> np.ndarray:
        """Return the finite (rows, features) matrix for `entries`. It may be the same array."""
        if len(self.features) == entries.shape[1] and not np.isnan(entries).any():
            return entries
        result = entries.take([feature.entry for feature in self.features], axis=1)
        for j, feature in enumerate(self.features):
            if feature.role not in ("label", "code"):
                result[:, j] = feature.compute(result[:, j])
        return result

    def transform(self, X: Any) -> np.ndarray:
        """Return the finite float64 (rows, features) matrix of a table."""
        return self.compute_features(self.read(X))

    def find_unseen(self, entries: np.ndarray) -> np.ndarray:
        """Return the (rows, columns) mask of unseen labels and unflagged missing values."""
        pairs = zip(self.columns, self._entry_slices, strict=True)
        return np.column_stack([column.find_unseen(entries[:, part]) for column, part in pairs])

    @cached_property
    def _entry_slices(self) -> list[slice]:
        bounds = accumulate((len(column.input_names) for column in self.columns), initial=0)
        return [slice(start, stop) for start, stop in pairwise(bounds)]

    @cached_property
    def _features_by_column(self) -> list[list[Feature]]:
        pairs = zip(self.columns, self._entry_slices, strict=True)
        return [column.create_features(part.start) for column, part in pairs]

    @cached_property
    def _has_labels(self) -> bool:
        return any(isinstance(column, CategoricalColumn) for column in self.columns)

    @cached_property
    def _is_numeric(self) -> bool:
        return all(
            isinstance(column, BooleanColumn)
            or (isinstance(column, NumberColumn) and not column.unit)
            for column in self.columns
        )

    @cached_property
    def _feature_description(self) -> str:
        counts = list(map(len, self._features_by_column))
        widest = self.columns[counts.index(max(counts))]
        return f"features after encoding ({max(counts)} from column {widest.name!r})"

    def _check_encoded_size(self, row_count: int) -> None:
        check_dense_size("X", row_count, len(self.features), self._feature_description)

    def _check_columns(self, table: Table) -> None:
        """Reject columns that differ from those in `learn`, with scikit-learn's messages."""
        if table.headers is not None and (self.named or self.headers is not None):
            expected = self.headers or tuple(column.name for column in self.columns)
            # Like an array, a frame with integer labels may replace a frame with named columns.
            is_comparable = table.named == self.named or set(table.headers) == set(expected)
            if is_comparable and table.headers != expected:
                raise ValueError(_describe_header_mismatch(expected, table.headers))
        if len(table.columns) != len(self.columns):
            raise ValueError(
                f"X has {len(table.columns)} features, but TableEncoder is expecting "
                f"{len(self.columns)} features as input."
            )


def _read_column(column: Column, table: Table, index: int) -> np.ndarray:
    values = table.columns[index]
    entries = read_entries(column.record, values, table.get_time_zone(index))
    if isinstance(column, CategoricalColumn) and column.rare_share < _EXPECTED_UNSEEN_FRACTION:
        is_unseen = column.find_unseen(entries)
        if is_unseen.sum() >= _MIN_UNSEEN_ROWS and is_unseen.mean() > 0.5:
            warnings.warn(
                f"Column {column.name!r} has an unseen label in {is_unseen.sum()} of {len(values)} "
                f"rows, such as {values[is_unseen][:1].tolist()[0]!r:.60}. Its categories include "
                f"{column.categories[-1]!r:.60}.",
                skip_file_prefixes=PACKAGE_PREFIXES,
            )
    return entries


def _report_ignored_columns(columns: Sequence[Column]) -> None:
    ignored_names = [column.name for column in columns if isinstance(column, IgnoredColumn)]
    if len(ignored_names) == len(columns):
        raise ValueError(
            "X has no column to learn from: each is empty, or has labels that never repeat, "
            f"like an identifier ({', '.join(ignored_names[:5])})."
        )
    for column in columns:
        if isinstance(column, IgnoredColumn):
            status = "is ignored: it is empty, or its labels never repeat"
        elif isinstance(column, CategoricalColumn) and (
            column.rare_share > _IDENTIFIER_FRACTION
            or (column.rare_share and column.categories == (MISSING_LABEL,))
        ):
            status = "is mostly ignored: its labels rarely repeat"
        else:
            continue
        warnings.warn(
            f"Column {column.name!r} {status}, like those of an identifier. Drop it, or convert it "
            "to numbers or dates if it contains quantities.",
            skip_file_prefixes=PACKAGE_PREFIXES,
        )


def _describe_header_mismatch(expected: Sequence[str], actual: Sequence[str]) -> str:
    lines = []
    for title, names in (
        ("unseen at fit time", sorted(set(actual) - set(expected))),
        ("seen at fit time, yet now missing", sorted(set(expected) - set(actual))),
    ):
        if names:
            listed_names = names if len(names) <= 5 else [*names[:5], "..."]
            lines += [f"Feature names {title}:", *(f"- {name}" for name in listed_names)]
    lines = lines or ["Feature names must be in the same order as they were in fit."]
    summary = "The feature names should match those that were passed during fit."
    return "\n".join([summary, *lines, ""])
