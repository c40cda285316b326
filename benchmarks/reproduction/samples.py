"""The second paper's five problems and the regression tables, with a new split for each seed."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from deap_nn import problems

Source = Callable[[int], tuple[np.ndarray, np.ndarray]]
"""Returns X and y for a seed."""

SLUMP_FILE = Path("raw", "slump_test.data")


class Sample(NamedTuple):
    X: np.ndarray
    y: np.ndarray
    X_test: np.ndarray
    y_test: np.ndarray

    def compute_error(self, predictions: np.ndarray, test: bool = True) -> float:
        """Return the paper's percent error, over the range of the whole sample."""
        span = float(np.ptp(np.append(self.y, self.y_test)))
        return problems.percent_error(self.y_test if test else self.y, predictions, span)


def draw_sample(source: Source, seed: int) -> Sample:
    """Hold out a random fifth of the rows."""
    X, y = source(seed)
    # This random stream is independent of those of the inputs and of the search.
    test, train = np.split(np.random.default_rng([seed, 1]).permutation(len(y)), [len(y) // 5])
    return Sample(X[train], y[train], X[test], y[test])


def _get_fixed_data(X: np.ndarray, y: np.ndarray, seed: int) -> tuple[np.ndarray, np.ndarray]:
    return X, y


def load_paper_problems(data: Path | None) -> dict[str, Source]:
    """Return the problems by number; the fifth only if `data` is given."""
    sources: dict[str, Source] = {str(n): partial(problems.surface, n, None) for n in range(1, 5)}
    if data is not None:
        sources["5"] = partial(_get_fixed_data, *problems.concrete_slump(data / SLUMP_FILE))
    return sources


def load_regression_tables(data: Path | None) -> dict[str, Source]:
    """Return the tables under `data`/regression, with one-hot text and median imputation."""
    if data is None or not any((data / "regression").glob("*.csv")):
        return {}
    # Only the tables need pandas.
    import pandas as pd
    from datasets import read_tables

    sources: dict[str, Source] = {}
    for table in read_tables(data / "regression", task="regression"):
        frame = pd.get_dummies(table.X, dtype=float)
        sources[table.name] = partial(
            _get_fixed_data, frame.fillna(frame.median()).to_numpy(float), table.y
        )
    return sources
