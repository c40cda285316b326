"""Tables from a directory of CSV files, with the folds and error metric of all benchmarks."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.model_selection import KFold

# Above MAX_CROSS_VALIDATED_ROWS rows, a table uses one fold, which is precise enough and faster.
MAX_CROSS_VALIDATED_ROWS = 2500


@dataclass
class Table:
    name: str
    task: str
    X: pd.DataFrame
    y: np.ndarray

    @property
    def folds(self):
        splits = list(KFold(5, shuffle=True, random_state=0).split(self.y))
        return splits if len(self.y) <= MAX_CROSS_VALIDATED_ROWS else splits[:1]

    def compute_squared_errors(self, rows, predictions, classes=None):
        """Return each row's standardised squared error, or its Brier score."""
        if self.task == "regression":
            return (predictions - self.y[rows]) ** 2 / self.y.var()
        one_hot = self.y[rows, None] == classes
        return ((predictions - one_hot) ** 2).sum(axis=1) + ~one_hot.any(axis=1)


def read_tables(directory, only=None, task=None):
    """Read every CSV file under `directory`; the last column is the target.

    A table is for classification if its directory is named so, or if its target is not numeric.
    """
    tables = []
    for path in sorted(Path(directory).rglob("*.csv")):
        if path.parent.name in ("raw", "arena") or (only and path.stem not in only):
            continue
        frame = pd.read_csv(path)
        X, y = frame.iloc[:, :-1], frame.iloc[:, -1]
        if path.parent.name == "classification" or not pd.api.types.is_numeric_dtype(y):
            tables.append(Table(path.stem, "classification", X, pd.factorize(y, sort=True)[0]))
        else:
            tables.append(Table(path.stem, "regression", X, y.to_numpy(float)))
    tables = [table for table in tables if task in (None, table.task)]
    if not tables:
        raise SystemExit(f"No matching CSV files under {directory}.")
    return tables


def compute_geometric_mean(ratios):
    return float(np.exp(np.mean(np.log(ratios))))


def format_markdown(frame, digits=3):
    """Return a frame as a Markdown table, its index first."""
    texts = frame.map(
        lambda value: f"{value:.{digits}f}" if isinstance(value, float) else str(value)
    )
    rows = [[str(frame.index.name or ""), *map(str, frame.columns)], ["---"] * (frame.shape[1] + 1)]
    rows += [
        [str(name), *values] for name, values in zip(texts.index, texts.to_numpy(), strict=True)
    ]
    return "\n".join("| " + " | ".join(row) + " |" for row in rows)
