"""Test RMSE of the default ensemble on published train/test splits.

    python benchmarks/standard_splits.py DATA

DATA contains NAME.csv at any depth, and splits/NAME_test.txt with one line of test rows per split.
"""

import argparse
from pathlib import Path

import numpy as np
from datasets import read_tables
from joblib import Parallel, delayed

from deap_nn import EvolvedEnsembleRegressor


def compute_test_rmse(table, test_indices, seed):
    train_indices = np.setdiff1d(np.arange(len(table.y)), test_indices)
    model = EvolvedEnsembleRegressor(n_jobs=1, random_state=seed).fit(
        table.X.iloc[train_indices], table.y[train_indices]
    )
    return np.sqrt(
        np.mean((model.predict(table.X.iloc[test_indices]) - table.y[test_indices]) ** 2)
    )


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("data", type=Path)
    parser.add_argument("--jobs", type=int, default=-1)
    options = parser.parse_args()
    for path in sorted((options.data / "splits").glob("*_test.txt")):
        [table] = read_tables(options.data, [path.name.removesuffix("_test.txt")])
        splits = enumerate(np.loadtxt(path, dtype=int, ndmin=2))
        errors = Parallel(options.jobs)(
            delayed(compute_test_rmse)(table, test_indices, seed) for seed, test_indices in splits
        )
        standard_error = np.std(errors, ddof=1) / np.sqrt(len(errors))
        print(
            f"{table.name}: {np.mean(errors):.3f} ± {standard_error:.3f} over {len(errors)} splits",
            flush=True,
        )


if __name__ == "__main__":
    main()
