"""The error of the estimators with and without each of their special cases.

python benchmarks/special_cases.py [--seeds 4]
"""

import argparse
from functools import partial
from unittest import mock

import numpy as np
import pandas as pd
from datasets import format_markdown
from sklearn import metrics
from sklearn.datasets import make_friedman1

import deap_nn
from deap_nn import problems

TEST_ROWS = 2000
HYBRID_MODULE, STAGES_MODULE = "deap_nn.estimators.hybrid.", "deap_nn.estimators.stages."
HybridClassifier, HybridRegressor = deap_nn.HybridGAClassifier, deap_nn.HybridGARegressor
NetworkRegressor = partial(deap_nn.EvolvedNetworkRegressor, effort=0.3)


def measure_error_rate(problem, model, rng, train_fraction=1.0):
    """Return the error rate on all rows of `problem`, after a fit on `train_fraction` of them."""
    X, y = problem()
    rows = rng.permutation(len(X))[: int(train_fraction * len(X))]
    return np.mean(model.fit(X[rows], y[rows]).predict(X) != y)


def measure_rare_class_loss(signal, model, rng):
    X = rng.normal(size=(TEST_ROWS + 100, 20))
    y = signal * X[:, 0] + rng.logistic(size=len(X)) > 2.7
    model.fit(X[TEST_ROWS:], y[TEST_ROWS:])
    return metrics.log_loss(y[:TEST_ROWS], model.predict_proba(X[:TEST_ROWS]))


def measure_friedman_rmse(noise_levels, model, rng, row_count=200):
    """Return the RMSE of the first output. Outputs differ in noise level and column order."""
    X = make_friedman1(TEST_ROWS + row_count, 5, random_state=int(rng.integers(2**31)))[0]
    a, b, c, d, e = np.stack([np.roll(X, k, axis=1) for k in range(len(noise_levels))], 1).T
    expected = (10 * np.sin(np.pi * a * b) + 20 * (c - 0.5) ** 2 + 10 * d + 5 * e).T
    y = expected + noise_levels * rng.normal(size=expected.shape)
    predictions = model.fit(X[TEST_ROWS:], y[TEST_ROWS:]).predict(X[:TEST_ROWS])
    return metrics.root_mean_squared_error(expected[:TEST_ROWS, 0], predictions[:, 0])


def skip_output_weighting(features, targets):
    return targets


MULTI_OUTPUT_PROBLEMS = {
    "a clean and a noisy output": partial(measure_friedman_rmse, [0.1, 10]),
    "two equal outputs": partial(measure_friedman_rmse, [1, 1]),
}
# For each special case: the name to patch, its replacement, the estimator, and the problems.
CASES = {
    "truth tables": (
        HYBRID_MODULE + "is_truth_table",
        lambda *_: False,
        HybridClassifier,
        {
            "XOR": partial(measure_error_rate, problems.xor),
            "2-bit adder": partial(measure_error_rate, partial(problems.adder, 2)),
        },
    ),
    "sine candidate": (
        HYBRID_MODULE + "_MAX_PERIODIC_ELEMENTS",
        0,
        HybridClassifier,
        {
            "two spirals": partial(measure_error_rate, problems.two_spirals),
            "7-bit parity, 90 % seen": partial(
                measure_error_rate, partial(problems.parity, 7), train_fraction=0.9
            ),
        },
    ),
    "bias correction": (
        HYBRID_MODULE + "_HybridGA._compute_bias_corrections",
        lambda *_: 0.0,
        HybridClassifier,
        {
            f"rare class, signal {signal}": partial(measure_rare_class_loss, signal)
            for signal in (0.5, 1.5)
        },
    ),
    "balance, hybrid": (
        HYBRID_MODULE + "apply_output_weights",
        skip_output_weighting,
        HybridRegressor,
        MULTI_OUTPUT_PROBLEMS,
    ),
    "balance, network": (
        STAGES_MODULE + "apply_output_weights",
        skip_output_weighting,
        NetworkRegressor,
        MULTI_OUTPUT_PROBLEMS,
    ),
}


def compute_mean_error(estimator, measure_error, seeds):
    return np.mean(
        [measure_error(estimator(random_state=seed), np.random.default_rng(seed)) for seed in seeds]
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=4)
    seeds, rows = range(parser.parse_args().seeds), []
    for case, (target, replacement, estimator, problem_set) in CASES.items():
        for name, measure_error in problem_set.items():
            with mock.patch(target, replacement):
                error_without = compute_mean_error(estimator, measure_error, seeds)
            rows.append(
                (case, name, compute_mean_error(estimator, measure_error, seeds), error_without)
            )
    print(
        format_markdown(
            pd.DataFrame(rows, columns=["case", "table", "with", "without"]).set_index("case")
        )
    )


if __name__ == "__main__":
    main()
