"""Permutation importance of each column of a table."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from deap_nn.networks import Features
from deap_nn.networks.scaling import subsample_rows

_FLOP_BUDGET = 1e9
# The cost of copying and scaling one element, in multiply-adds.
_ELEMENT_COST = 100
_MIN_ROWS, _MAX_ROWS = 16, 300
# Weaker columns than the first _MAX_SEPARATE_COLUMNS are permuted together, which bounds the cost.
_MAX_SEPARATE_COLUMNS = 64


class Importances(np.ndarray):
    """An array with a fraction for each column, which can also be indexed by column name.

    >>> importances = Importances([0.25, 0.75], ["age", "water"])
    >>> float(importances["water"]), importances.to_dict()
    (0.75, {'water': 0.75, 'age': 0.25})
    """

    names: tuple[str, ...] = ()

    def __new__(cls, values: Any, names: Sequence[str]) -> Importances:
        instance = np.array(values, dtype=np.float64).view(cls)
        instance.names = tuple(names)
        return instance

    def __reduce__(self) -> tuple[Any, ...]:
        return Importances, (self.tolist(), self.names)

    def __deepcopy__(self, memo: Any) -> Importances:
        return Importances(self, self.names)

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        plain = np.asarray(array)
        return plain[()] if plain.ndim == 0 else plain

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, str) and key not in self.names:
            raise KeyError(key)
        return np.asarray(self)[self.names.index(key) if isinstance(key, str) else key]

    def to_dict(self) -> dict[str, float]:
        """Return the importances by column name, in descending order."""
        return dict(sorted(zip(self.names, self.tolist(), strict=True), key=lambda item: -item[1]))

    def __repr__(self) -> str:
        if not self.names:
            return repr(np.asarray(self))
        items = ", ".join(f"{name}: {value:.3f}" for name, value in self.to_dict().items())
        return f"Importances({items})"


def compute_importances(
    predict: Callable[[np.ndarray], np.ndarray],
    features: Features,
    strengths: np.ndarray,
    row_cost: float,
    rng: np.random.Generator,
) -> Importances:
    """Return each column's fraction of the squared change in predictions when it is permuted.

    These are Sobol's total effects, scaled to sum to 1. `strengths` is a cheap estimate for each
    feature. `row_cost`, the multiply-adds per predicted row, determines the number of sampled rows.
    """
    X, n_columns = subsample_rows(features.X, 200_000), len(features.source_names)
    column_strengths = np.bincount(features.sources, strengths, n_columns)
    order = np.argsort(-column_strengths, kind="stable")[: np.count_nonzero(column_strengths)]
    column_sets = [
        *order[:_MAX_SEPARATE_COLUMNS, None],
        *([order[_MAX_SEPARATE_COLUMNS:]] if len(order) > _MAX_SEPARATE_COLUMNS else []),
    ]
    row_cost += _ELEMENT_COST * X.shape[1]
    n_rows = int(
        np.clip(_FLOP_BUDGET / (2 * row_cost * max(len(column_sets), 1) + 1), _MIN_ROWS, _MAX_ROWS)
    )
    rows, effects = X[rng.integers(len(X), size=n_rows)], np.zeros(n_columns)
    batch_size = 1 + 2**20 // rows.size
    for batch in (
        column_sets[start : start + batch_size] for start in range(0, len(column_sets), batch_size)
    ):
        pairs = [
            _sample_donor_pairs(X, rows, np.isin(features.sources, columns), rng)
            for columns in batch
        ]
        mixed, weights = map(np.array, zip(*pairs, strict=True))
        results = predict(mixed.reshape(-1, X.shape[1])).reshape(len(batch), 2, n_rows, -1)
        totals = (((results[:, 0] - results[:, 1]) ** 2).sum(axis=2) * weights).sum(axis=1)
        for columns, total in zip(batch, totals, strict=True):
            effects[columns] = total * column_strengths[columns] / column_strengths[columns].sum()
    return Importances(effects / (effects.sum() or 1.0), features.source_names)


def _sample_donor_pairs(
    X: np.ndarray, rows: np.ndarray, replaced: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Return two copies of `rows` with donor rows' values in `replaced`, and each pair's weight.

    The first donor is drawn by importance sampling that favors unusual values, which the weight
    corrects. Otherwise a rare indicator would seldom be drawn.
    """
    values = X[:, replaced] - X[0, replaced]
    values /= np.maximum(np.abs(values).max(axis=0), 1e-300)
    squares = (values - values.mean(axis=0)) ** 2
    sampling_weights = 1 + (squares / np.maximum(squares.mean(axis=0), 1e-300)).mean(axis=1)
    sampling_weights /= sampling_weights.mean()
    donors = np.array(
        [
            rng.choice(len(X), len(rows), p=sampling_weights / sampling_weights.sum()),
            rng.integers(len(X), size=len(rows)),
        ]
    )
    return np.where(replaced, X[donors], rows), 2 / sampling_weights[donors].sum(axis=0)
