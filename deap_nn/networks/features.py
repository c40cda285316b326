"""Network inputs: a matrix whose columns have roles, and the columns derived from it."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike

from deap_nn.support.checks import as_matrix
from deap_nn.tables import TableEncoder


class DerivedInput:
    """Additional columns that a network computes from its raw columns, such as a ratio."""

    elementwise: ClassVar[bool] = False
    """Whether there is one output column per input column."""

    @property
    def width(self) -> int:
        """The number of output columns."""
        raise NotImplementedError

    @property
    def columns(self) -> tuple[int, ...]:
        """The indices of the raw columns that `compute` reads."""
        raise NotImplementedError

    def compute(self, X: Any) -> Any:
        """Return finite (rows, width) values, in plain NumPy that exports can trace."""
        raise NotImplementedError

    def describe(self, names: Sequence[str]) -> str:
        """Return a one-line description that uses `names` for the raw columns."""
        raise NotImplementedError

    def column_names(self, names: Sequence[str]) -> list[str]:
        """Return one name per output column."""
        text = self.describe(names)
        return [text] if self.width == 1 else [f"{text}[{k}]" for k in range(self.width)]


def compute_derived_columns(inputs: Sequence[DerivedInput], X: np.ndarray) -> np.ndarray:
    """Return the output columns of all `inputs`, concatenated."""
    return np.hstack([X[:, :0], *(derived.compute(X) for derived in inputs)])


def list_column_names(inputs: Sequence[DerivedInput], names: Sequence[str]) -> list[str]:
    """Return `names`, followed by the derived columns' names. Duplicates get a prime suffix."""
    result, name_counts = list(names), Counter(names)
    for name in (name for derived in inputs for name in derived.column_names(names)):
        result.append(name + "'" * name_counts[name])
        name_counts[name] += 1
    return result


class Derivation(NamedTuple):
    """A derived input, with the cross-fitted values that replace its output during training.

    An input that was fitted to the targets would leak them. `cross_fitted(train_indices)` returns
    (rows, width) values fitted on those rows only, and out of fold for each of them.
    """

    input: DerivedInput
    cross_fitted: Callable[[np.ndarray], np.ndarray] | None = None

    def values(self, X: np.ndarray, learn: np.ndarray | None = None) -> np.ndarray:
        """Return all training rows' values, fitted on the row indices `learn` (default: all)."""
        if self.cross_fitted is None:
            return self.input.compute(X)
        return self.cross_fitted(np.arange(len(X)) if learn is None else learn)


@dataclass(frozen=True, eq=False)
class Features:
    """A table's inputs, in the form that all toolboxes read.

    Attributes
    ----------
    X : ndarray of shape (rows, columns)
        Finite numbers.
    names : tuple of str
    roles : ndarray of str, shape (columns,)
        "number"; "label" for the 0/1 column of one category; "code" for a category's index, which
        only lookups may read; "flag" for a missing-value indicator; "cycle" for a date's season or
        weekday.
    sources : ndarray of shape (columns,)
        The index of each column's source in the table. One-hot columns have a common source.
    source_names : tuple of str
    derivations : tuple of Derivation
    encoder : TableEncoder, optional
        The encoder that produced `X` from a table.
    """

    X: np.ndarray
    names: tuple[str, ...]
    roles: np.ndarray
    sources: np.ndarray
    source_names: tuple[str, ...]
    derivations: tuple[Derivation, ...] = ()
    encoder: TableEncoder | None = None

    @classmethod
    def of(cls, X: ArrayLike | Features) -> Features:
        """Validate a numeric matrix and name its columns x0, x1, ... Accepts `Features` too."""
        if isinstance(X, Features):
            return X
        matrix = as_matrix("X", X)
        width = matrix.shape[1]
        names = tuple(f"x{j}" for j in range(width))
        return cls(matrix, names, np.full(width, "number"), np.arange(width), names)

    @classmethod
    def of_table(cls, X: Any, rows: np.ndarray | None = None) -> Features:
        """Encode a table with text, missing values or dates. Accepts `Features` too.

        The Boolean mask `rows` selects the rows that are used to fit the encoder, and returned.
        """
        if isinstance(X, Features):
            return X
        encoder = TableEncoder.learn(X, rows)
        matrix = encoder.transform(X)
        return cls(
            matrix if rows is None or rows.all() else matrix[rows],
            tuple(encoder.feature_names),
            np.array([feature.role for feature in encoder.features]),
            encoder.source_indices,
            tuple(column.name for column in encoder.columns),
            encoder=encoder,
        )

    def encode(self, X: Any) -> np.ndarray:
        """Encode new rows in the same way as `self.X`."""
        return as_matrix("X", X) if self.encoder is None else self.encoder.transform(X)

    def derive(self, X: Any) -> np.ndarray:
        """Return the derived columns of new rows.

        Lookups are fitted to the training targets, so use `matrix` for the training rows.
        """
        return compute_derived_columns(self.inputs, self.encode(X))

    def __len__(self) -> int:
        return len(self.X)

    def fingerprint_parts(self) -> tuple[Any, ...]:
        return self.X, self.inputs

    @cached_property
    def inputs(self) -> tuple[DerivedInput, ...]:
        return tuple(derivation.input for derivation in self.derivations)

    @cached_property
    def usable(self) -> np.ndarray:
        """The column indices that networks may read. Derived columns follow those of `X`."""
        derived = self.X.shape[1] + np.arange(sum(input_.width for input_ in self.inputs))
        return np.append(np.flatnonzero(self.roles != "code"), derived)

    @cached_property
    def groups(self) -> np.ndarray:
        """Each `usable` column's group index. A label or a derived input forms one group."""
        first = self.X.shape[1]
        raw_groups = np.where(self.roles == "label", -1 - self.sources, np.arange(first))
        derived = np.repeat(
            first + np.arange(len(self.inputs)), [input_.width for input_ in self.inputs]
        )
        return np.unique(np.append(raw_groups, derived)[self.usable], return_inverse=True)[1]

    @property
    def group_names(self) -> tuple[str, ...]:
        """The name of each group's first column."""
        names = list_column_names(self.inputs, self.names)
        return tuple(names[j] for j in self.usable[np.unique(self.groups, return_index=True)[1]])

    def describe(self) -> list[str]:
        """Return each derived input as text."""
        return [derivation.describe(self.names) for derivation in self.inputs]

    def with_derived(self, derivations: Sequence[Derivation]) -> Self:
        return replace(self, derivations=(*self.derivations, *derivations))

    def matrix(self) -> np.ndarray:
        """Return the `usable` columns, for training on all rows."""
        if len(self.usable) == self.X.shape[1] and not self.derivations:
            return self.X
        return np.hstack(
            [self.X, *(derivation.values(self.X) for derivation in self.derivations)]
        ).take(self.usable, axis=1)
