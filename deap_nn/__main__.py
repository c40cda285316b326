"""`python -m deap_nn`: evolve an input on a real table, and compare with two baselines."""

import argparse
import re
import warnings
from collections.abc import Sequence

import numpy as np
from sklearn.compose import TransformedTargetRegressor
from sklearn.datasets import load_diabetes
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.exceptions import ConvergenceWarning
from sklearn.model_selection import KFold, cross_val_predict
from sklearn.neural_network import MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from deap_nn import EvolvedEnsembleRegressor, __version__

_FOLD_COUNT = 3
_INTRODUCTION = """\
scikit-learn's diabetes table describes 442 patients. Its column s4 is roughly their
total cholesterol (s1) over their HDL (s3). The model does not know that: it must predict s4
from the other nine columns.

Fitting takes a few seconds. The first run on a machine also compiles code,
for about half a minute.
"""


def print_model(X: np.ndarray, y: np.ndarray, names: Sequence[str]) -> None:
    model = EvolvedEnsembleRegressor(random_state=0).fit(X, y)
    # The model names an array's columns x0, x1 and so on, so substitute the real names.
    inputs = re.sub(r"\bx(\d+)", lambda match: names[int(match[1])], ", ".join(model.inputs_))
    print(f"Evolved inputs: {inputs or 'none'}")
    importances = np.asarray(model.feature_importances_)
    top_columns = [f"{names[j]} {importances[j]:.0%}" for j in np.argsort(-importances)[:3]]
    print(f"Most important columns: {', '.join(top_columns)}")
    print(f"Formula over its networks n0, n1 and so on: {model.formula_}\n")


def print_errors(X: np.ndarray, y: np.ndarray) -> None:
    # MLPRegressor trains well only if both its inputs and its target are standardised.
    mlp = make_pipeline(StandardScaler(), MLPRegressor(solver="lbfgs", alpha=1, random_state=0))
    models = {
        "EvolvedEnsembleRegressor": EvolvedEnsembleRegressor(random_state=0),
        "MLPRegressor, standardised": TransformedTargetRegressor(mlp, transformer=StandardScaler()),
        "HistGradientBoostingRegressor": HistGradientBoostingRegressor(random_state=0),
    }
    folds = KFold(_FOLD_COUNT, shuffle=True, random_state=0)
    print(f"RMSE on held-out rows, with {_FOLD_COUNT}-fold cross-validation:", flush=True)
    for name, model in models.items():
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            predictions = cross_val_predict(model, X, y, cv=folds)
        print(f"  {name:32}{np.sqrt(np.mean((predictions - y) ** 2)):.3f}", flush=True)


def main(arguments: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(
        prog="python -m deap_nn",
        description="A demonstration: evolve an input on a real table, and compare the model with "
        "two of scikit-learn's. It takes a few seconds, and downloads nothing.",
        epilog="The first run on a machine also compiles code, which takes longer.",
    )
    parser.add_argument("--version", action="version", version=f"deap_nn {__version__}")
    parser.parse_args(arguments)

    table = load_diabetes(scaled=False)
    target = table.feature_names.index("s4")
    X, y = np.delete(table.data, target, axis=1), table.data[:, target]
    print(_INTRODUCTION, flush=True)
    print_model(X, y, [name for name in table.feature_names if name != "s4"])
    print_errors(X, y)


if __name__ == "__main__":
    main()
