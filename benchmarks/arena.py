"""The default ensemble on tables of the TabArena benchmark, compared with published results.

    python benchmarks/arena.py DIRECTORY --out arena.csv
    python benchmarks/arena.py DIRECTORY --out arena.csv --effort 10 --splits 1

DIRECTORY contains each table as NAME.csv.gz with a column "target"; tables.json, with each
table's task, categorical columns and test rows; and published.csv (table, split, method, error,
seconds).
The error is TabArena's: RMSE, 1 - ROC AUC for two classes, log loss for more. Fits run on one
core, and those already in --out are not run again.
"""

import argparse
import json
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
from datasets import compute_geometric_mean, format_markdown
from sklearn.metrics import log_loss, roc_auc_score, root_mean_squared_error

import deap_nn

REFERENCE = "RealTabPFN-2.5"


@dataclass
class Split:
    table: str
    index: int
    X: pd.DataFrame
    y: np.ndarray
    is_test: np.ndarray
    is_classification: bool

    def fit_and_score(self, **settings):
        """Return the test error of the ensemble, and the duration of its fit in seconds."""
        kind = "Classifier" if self.is_classification else "Regressor"
        model = getattr(deap_nn, f"EvolvedEnsemble{kind}")(n_jobs=1, random_state=0, **settings)
        start_time = time.perf_counter()
        model.fit(self.X[~self.is_test], self.y[~self.is_test])
        seconds, X, y = time.perf_counter() - start_time, self.X[self.is_test], self.y[self.is_test]
        if not self.is_classification:
            return root_mean_squared_error(y, model.predict(X)), seconds
        if len(model.classes_) == 2:
            return 1 - roc_auc_score(y, model.predict_proba(X)[:, 1]), seconds
        return log_loss(y, model.predict_proba(X), labels=model.classes_), seconds


def read_splits(directory, n_splits):
    for name, metadata in json.loads((directory / "tables.json").read_text()).items():
        X = pd.read_csv(directory / f"{name}.csv.gz")
        y, X = X.pop("target").to_numpy(), X.astype(dict.fromkeys(metadata["labels"], "category"))
        for number, rows in enumerate(metadata["test_rows"][:n_splits]):
            is_test = np.isin(np.arange(len(y)), rows)
            yield Split(name, number, X, y, is_test, metadata["task"] != "regression")


def print_report(results, published):
    """Print our error over the reference's, and each effort's rank on the first split."""
    reference = published[published.method == REFERENCE].set_index(["table", "split"]).error
    errors = results.pivot_table(
        index=["table", "split"], columns="effort", values="error"
    ).dropna()
    ratios = (
        errors.groupby("table").mean().div(reference[errors.index].groupby("table").mean(), axis=0)
    )
    ratios.loc["geometric mean, within 0.5 and 2"] = ratios.clip(0.5, 2).apply(
        compute_geometric_mean
    )
    print(f"Error over {REFERENCE}'s, by effort\n\n{format_markdown(ratios)}")
    for effort, effort_results in results.groupby("effort"):
        first_split = pd.concat([effort_results.assign(method="deap_nn"), published]).query(
            "split == 0"
        )
        errors = first_split.pivot_table(index="table", columns="method", values="error").dropna(
            axis=1
        )
        ranking = errors.rank(axis=1).mean().sort_values().to_frame("mean rank")
        ranking["median seconds"] = first_split.groupby("method").seconds.median()
        ranking["position"] = range(1, len(ranking) + 1)
        is_listed = (ranking.position <= 12) | ranking.index.isin(["deap_nn", "CAT (default)"])
        print(f"\nEffort {effort:g}, among {len(ranking)} methods\n")
        print(format_markdown(ranking[is_listed], 1))


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("directory", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--splits", type=int, default=3)
    parser.add_argument("--effort", type=float, default=1.0)
    options = parser.parse_args()
    rows = pd.read_csv(options.out).to_dict("records") if options.out.exists() else []
    completed_keys = {(row["table"], row["split"], row["effort"]) for row in rows}
    # Compile the kernels before timing.
    deap_nn.EvolvedEnsembleRegressor().fit(*deap_nn.problems.surface(2, random_state=0))
    for split in read_splits(options.directory, options.splits):
        key = {"table": split.table, "split": split.index, "effort": options.effort}
        if tuple(key.values()) not in completed_keys:
            rows.append(
                key
                | dict(
                    zip(
                        ("error", "seconds"),
                        split.fit_and_score(effort=options.effort),
                        strict=True,
                    )
                )
            )
            pd.DataFrame(rows).to_csv(options.out, index=False)
    print_report(pd.DataFrame(rows), pd.read_csv(options.directory / "published.csv"))


if __name__ == "__main__":
    main()
