"""Compare deap_nn with other models on a directory of CSV files, whose last column is the target.

    python benchmarks/tables.py DIRECTORY --out scores.csv
    python benchmarks/tables.py DIRECTORY --model EvolvedNetwork --peers stored.csv

Five shuffled folds (one above 2,500 rows), on one core. The error is test RMSE over the target's
standard deviation, or the root Brier score. Results already in --out are not run again.
"""

import argparse
import time
import warnings
from collections import defaultdict
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
from datasets import compute_geometric_mean, format_markdown, read_tables
from peers import PEERS, TORCH_PEERS, make_peer
from threadpoolctl import threadpool_limits
from tqdm import tqdm

import deap_nn
from deap_nn import ensemble

# Maps the name of each of our models to its estimator family and parameters.
ESTIMATORS = {
    "EvolvedEnsemble": ("EvolvedEnsemble", {}),
    "effort_0.2": ("EvolvedEnsemble", {"effort": 0.2}),
    "EvolvedNetwork": ("EvolvedNetwork", {}),
    "HybridGA": ("HybridGA", {}),
}
COMBINERS = ["mean", "greedy", "nnls", "five_networks"]


def make_model(name, task, seed=0):
    if name not in ESTIMATORS:
        return make_peer(name, task)
    kind = "Classifier" if task == "classification" else "Regressor"
    family, settings = ESTIMATORS[name]
    return getattr(deap_nn, family + kind)(n_jobs=1, random_state=seed, **settings)


def predict_with_other_combiners(model, table, train, test):
    """Yield the test predictions of other combiners of the same pool."""
    outputs = model.pool_.predict(model.encode(table.X.iloc[test]))
    for method in COMBINERS[:3]:
        blend = ensemble.blend(model.pool_.outputs, table.y[train], method, task=table.task)
        yield method, blend.predict(outputs)
    small_formulas = [formula for formula in model.front_ if len(formula.members) <= 5]
    yield "five_networks", small_formulas[-1].predict(outputs)


def score_model(name, table, n_folds, seed):
    squared_errors, seconds, covered, oof_errors = defaultdict(list), [], [], []
    for train, test in table.folds[:n_folds]:
        model, X = make_model(name, table.task, seed), table.X.iloc[test]
        start_time = time.perf_counter()
        with warnings.catch_warnings(action="default" if name in ESTIMATORS else "ignore"):
            model.fit(table.X.iloc[train], table.y[train])
            seconds.append(time.perf_counter() - start_time)
            classes = getattr(model, "classes_", None)
            predictions = {"error": model.predict(X) if classes is None else model.predict_proba(X)}
        if name == "EvolvedEnsemble":
            predictions |= predict_with_other_combiners(model, table, train, test)
        for key, values in predictions.items():
            squared_errors[key].extend(table.compute_squared_errors(test, values, classes))
        if hasattr(model, "oof_prediction_"):
            oof_errors.extend(table.compute_squared_errors(train, model.oof_prediction_, classes))
        if hasattr(model, "predict_interval"):
            low, high = model.predict_interval(X, 0.9).T
            covered.extend((low <= table.y[test]) & (table.y[test] <= high))
    row = {"task": table.task, "table": table.name, "model": name, "seconds": np.median(seconds)}
    row |= {key: np.mean(values) ** 0.5 for key, values in squared_errors.items()}
    row |= {"oof_estimate": np.mean(oof_errors) ** 0.5} if oof_errors else {}
    return row | ({"coverage": np.mean(covered)} if covered else {})


def rank_models(scores, name):
    """Rank one of our models among the peers, on the tables that all were run on."""
    compared = scores[(scores.model == name) | ~scores.model.isin(ESTIMATORS)]
    errors = compared.pivot_table(index="table", columns="model", values="error").dropna()
    ratios = pd.DataFrame(
        {model: errors[model] / errors.drop(columns=model).min(axis=1) for model in errors}
    )
    summary = {
        "mean rank": errors.rank(axis=1).mean(),
        "wins": (ratios < 1).sum(),
        "over best other": ratios.clip(0.5, 2).apply(compute_geometric_mean),
        "worst": ratios.max(),
        f"tables where {name} is better": errors.gt(errors[name], axis=0).sum(),
    }
    return errors, pd.DataFrame(summary).sort_values("mean rank")


def format_range(values):
    return f"from {values.min():.3f} ({values.idxmin()}) to {values.max():.3f} ({values.idxmax()})"


def print_rankings(scores):
    for task, task_scores in scores.groupby("task"):
        for name in [name for name in ESTIMATORS if name in set(task_scores.model)]:
            if not task_scores.model.isin(ESTIMATORS).all():
                print(
                    f"\n## {name}, {task}\n",
                    *map(format_markdown, rank_models(task_scores, name)),
                    sep="\n\n",
                )
            model_scores = (
                task_scores[task_scores.model == name].set_index("table").dropna(axis=1, how="all")
            )
            # Ratios of errors near zero would be outliers.
            model_scores = model_scores[model_scores.error > 1e-3]
            for key in model_scores.columns.intersection([*COMBINERS, "oof_estimate"]):
                ratio = model_scores.error / model_scores[key]
                print(
                    f"error over {key}: {compute_geometric_mean(ratio):.3f}, {format_range(ratio)}"
                )
            if "coverage" in model_scores:
                coverage = model_scores.coverage
                print(f"90 % intervals cover {coverage.mean():.3f}, {format_range(coverage)}")


def print_times(scores):
    """Print each of our models' time and error relative to each peer's, from local fits."""
    seconds, errors = (
        scores.pivot_table(index="table", columns="model", values=key)
        for key in ("seconds", "error")
    )
    rows = {}
    for name, peer in product(
        seconds.columns.intersection(ESTIMATORS), seconds.columns.difference(ESTIMATORS)
    ):
        times = (seconds[name] / seconds[peer]).dropna()
        rows[f"{name} over {peer}"] = {
            "time": compute_geometric_mean(times),
            "quicker on": f"{(times < 1).sum()} of {len(times)}",
            "time at worst": times.max(),
            "error": compute_geometric_mean((errors[name] / errors[peer]).dropna().clip(0.5, 2)),
            "more accurate on": (errors[name] < errors[peer]).sum(),
        }
    totals = seconds.agg(["median", "sum"]).T.add_suffix(" seconds")
    print("", format_markdown(totals, 2), format_markdown(pd.DataFrame(rows).T, 2), sep="\n\n")


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("directory", type=Path)
    parser.add_argument(
        "--model",
        nargs="*",
        choices=[*ESTIMATORS, *PEERS, *TORCH_PEERS],
        help="default: the ensemble and peers",
    )
    parser.add_argument("--only", nargs="+", help="names of tables")
    parser.add_argument(
        "--peers", type=Path, help="stored scores: task, table, model, error, seconds"
    )
    parser.add_argument("--folds", type=int, default=5, help="the number of folds to run")
    parser.add_argument("--seed", type=int, default=0, help="random_state of our models")
    parser.add_argument("--out", type=Path)
    options = parser.parse_args()
    default = ["EvolvedEnsemble", *([] if options.peers else PEERS)]
    models = default if options.model is None else options.model
    rows = (
        pd.read_csv(options.out).to_dict("records") if options.out and options.out.exists() else []
    )
    completed_keys = {(row["model"], row["table"]) for row in rows}
    tables = read_tables(options.directory, options.only)
    pending = [
        (name, table)
        for table in tables
        for name in models
        if (name, table.name) not in completed_keys
    ]
    with threadpool_limits(1):
        for name in {name for name, _ in pending} & set(
            ESTIMATORS
        ):  # Compile the kernels before timing.
            make_model(name, "regression").fit(*deap_nn.problems.surface(2, random_state=0))
        for name, table in tqdm(pending, disable=None):
            rows.append(score_model(name, table, options.folds, options.seed))
            if options.out:
                pd.DataFrame(rows).to_csv(options.out, index=False)
    stored = pd.read_csv(options.peers).to_dict("records") if options.peers else []
    print_rankings(pd.DataFrame(rows + stored).drop_duplicates(["model", "table"]))
    print_times(pd.DataFrame(rows))


if __name__ == "__main__":
    main()
