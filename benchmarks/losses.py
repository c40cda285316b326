"""The regressors' losses against scikit-learn's linear models and boosting, on synthetic tables.

python benchmarks/losses.py [--seeds 5] [--only poisson]
"""

import argparse
import warnings
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd
from datasets import format_markdown
from sklearn import linear_model, metrics
from sklearn.ensemble import HistGradientBoostingRegressor

import deap_nn

TEST_ROW_COUNT, COLUMN_COUNT = 10_000, 6
ESTIMATORS = {
    "ensemble": deap_nn.EvolvedEnsembleRegressor,
    "network": partial(deap_nn.EvolvedNetworkRegressor, effort=0.2),
    "hybrid": deap_nn.HybridGARegressor,
}


def compute_linear_effect(X):
    return 0.6 * X[:, 0] - 0.4 * X[:, 1] + 0.2 * X[:, 2]


def compute_nonlinear_effect(X):
    return np.sin(2 * X[:, 0]) + 0.4 * X[:, 1] * np.tanh(2 * X[:, 2]) + 0.5 * (X[:, 3] > 0.5)


def sample_claim_rates(effect, rng):
    years = rng.uniform(0.1, 2, len(effect))
    return rng.poisson(years * np.exp(effect)) / years, years


def sample_costs(effect, rng):
    return rng.gamma(2, 500 * np.exp(effect)), np.ones(len(effect))


def sample_with_outliers(effect, rng):
    """Add outliers of hundreds of times the noise to 5 % of the training rows."""
    y = effect + 0.2 * rng.normal(size=len(effect))
    is_outlier = (rng.random(len(y)) < 0.05) & (np.arange(len(y)) >= TEST_ROW_COUNT)
    return y + is_outlier * rng.exponential(100, len(y)), np.ones(len(y))


def sample_heteroscedastic(effect, rng):
    return effect + 0.4 * np.exp(effect / 2) * rng.normal(size=len(effect)), np.ones(len(effect))


class Case(NamedTuple):
    settings: dict
    sample_targets: Callable
    metric: Callable
    linear_peer: Callable


CASES = {
    "poisson": Case(
        {"loss": "poisson"},
        sample_claim_rates,
        metrics.mean_poisson_deviance,
        partial(linear_model.PoissonRegressor, alpha=1e-4),
    ),
    "gamma": Case(
        {"loss": "gamma"},
        sample_costs,
        metrics.mean_gamma_deviance,
        partial(linear_model.GammaRegressor, alpha=1e-4),
    ),
    "absolute error": Case(
        {"loss": "absolute_error"},
        sample_with_outliers,
        metrics.mean_absolute_error,
        partial(linear_model.QuantileRegressor, alpha=0),
    ),
    "quantile 0.9": Case(
        {"loss": "quantile", "quantile": 0.9},
        sample_heteroscedastic,
        partial(metrics.mean_pinball_loss, alpha=0.9),
        partial(linear_model.QuantileRegressor, quantile=0.9, alpha=0),
    ),
}
EFFECTS = {"linear": compute_linear_effect, "curved": compute_nonlinear_effect}
TABLES = [("linear", 100), ("linear", 400), ("curved", 1000)]


def measure_losses(case, effect_name, n_rows, seed):
    """Yield each model's test loss, and its fraction of test rows below the prediction."""
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(TEST_ROW_COUNT + n_rows, COLUMN_COUNT))
    y, weights = case.sample_targets(EFFECTS[effect_name](X), rng)
    test, train = slice(TEST_ROW_COUNT), slice(TEST_ROW_COUNT, None)
    factories = {**ESTIMATORS, "boosting": HistGradientBoostingRegressor}
    models = {name: make(**case.settings, random_state=seed) for name, make in factories.items()}
    for name, model in (models | {"linear": case.linear_peer()}).items():
        model.fit(X[train], y[train], sample_weight=weights[train])
        predictions = model.predict(X[test])
        loss = case.metric(y[test], predictions, sample_weight=weights[test])
        yield {"model": name, "loss": loss, "below": np.mean(y[test] < predictions)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--only", choices=CASES, nargs="+", default=CASES)
    arguments = parser.parse_args()
    warnings.filterwarnings("ignore", "The target")
    for name in arguments.only:
        results = pd.DataFrame(
            {"table": f"{effect_name}, {n_rows} rows", **row}
            for effect_name, n_rows in TABLES
            for seed in range(arguments.seeds)
            for row in measure_losses(CASES[name], effect_name, n_rows, seed)
        )
        for metric in ["loss", "below"] if "quantile" in name else ["loss"]:
            means = results.pivot_table(metric, "table", "model", sort=False)
            print(f"\n{name}: {metric}\n\n{format_markdown(means)}", flush=True)


if __name__ == "__main__":
    main()
