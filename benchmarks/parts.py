"""The contribution of each component of the default ensemble to its accuracy on real tables.

    python benchmarks/parts.py DIRECTORY --out parts.csv

Fits each variant of ablations.py on up to three splits of every table: the CSV files under
DIRECTORY, as tables.py reads them, and those of DIRECTORY/arena. Prints the ratio of each variant's
error to the default's, with a 95 % confidence interval over the tables.
"""

import argparse
from pathlib import Path

import numpy as np
import pandas as pd
from ablations import VARIANTS, use_variant
from arena import Split, read_splits
from datasets import MAX_CROSS_VALIDATED_ROWS, format_markdown, read_tables

from deap_nn.comparison.statistics import estimate_ratio

SPLIT_COUNT = 3
# These are duplicates of arena tables, or have errors near 0, which make ratios meaningless.
EXCLUDED_TABLES = (
    "airfoil",
    "concrete",
    "fish_toxicity",
    "german_credit",
    "wine_red",
    "banknote",
    "balance_scale",
)


def iterate_splits(directory):
    """Yield `SPLIT_COUNT` splits of each small table, and one of each large table."""
    for split in read_splits(directory / "arena", SPLIT_COUNT):
        if split.index == 0 or len(split.y) <= MAX_CROSS_VALIDATED_ROWS:
            yield split
    for table in read_tables(directory):
        if table.name in EXCLUDED_TABLES:
            continue
        is_classification = table.task == "classification"
        for index, (_, test_indices) in enumerate(table.folds[:SPLIT_COUNT]):
            is_test = np.isin(np.arange(len(table.y)), test_indices)
            yield Split(table.name, index, table.X, table.y, is_test, is_classification)


def print_report(results):
    errors = results.pivot_table(index="table", columns="variant", values="error") + 1e-6
    ratios = errors.drop(columns="default").div(errors["default"], axis=0).clip(0.5, 2)
    summary = {
        variant: {
            "relative error": f"{estimate_ratio(column.to_numpy(), np.ones(len(column))):.3f}",
            "worse on": int((column > 1.005).sum()),
            "better on": int((column < 0.995).sum()),
            "largest ratios": ", ".join(
                f"{table} {ratio:.2f}" for table, ratio in column.nlargest(3).items()
            ),
        }
        for variant, column in ratios.items()
    }
    print(f"{len(errors)} tables\n\n{format_markdown(pd.DataFrame(summary).T)}")


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("directory", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=list(VARIANTS))
    options = parser.parse_args()
    rows = pd.read_csv(options.out).to_dict("records") if options.out.exists() else []
    completed_keys = {(row["variant"], row["table"], row["split"]) for row in rows}
    for variant in options.variants:
        for split in iterate_splits(options.directory):
            key = {"variant": variant, "table": split.table, "split": split.index}
            if tuple(key.values()) not in completed_keys:
                with use_variant(variant):
                    rows.append(key | {"error": split.fit_and_score()[0]})
                pd.DataFrame(rows).to_csv(options.out, index=False)
    print_report(pd.DataFrame(rows))


if __name__ == "__main__":
    main()
