"""Synthetic problems with a planted structure and a known noise level, to measure the searches.

    python benchmarks/planted.py --seeds 5 --variants default "random candidates"

Prints the test RMSE divided by the noise's standard deviation, so 1 is optimal. For the spectra,
the divisor is the test RMSE of cross-validated partial least squares.
"""

import argparse

import numpy as np
import pandas as pd
from ablations import VARIANTS, use_variant
from datasets import compute_geometric_mean, format_markdown
from sklearn.cross_decomposition import PLSRegression
from sklearn.datasets import make_friedman1
from sklearn.metrics import root_mean_squared_error
from sklearn.model_selection import GridSearchCV

from deap_nn import EvolvedEnsembleRegressor

TEST_ROWS = 2000


def make_ratio_data(rng, row_count):
    """The target is a sinusoid of the log ratio of 3 of 40 columns."""
    X = rng.lognormal(size=(row_count, 40))
    a, b, c = X[:, rng.choice(40, 3, replace=False)].T
    return X, np.sin(3 * np.log(a / (b + c)))


def make_friedman_data(rng, row_count):
    """The target is Friedman's first function of 5 of 2,000 columns."""
    X, y = make_friedman1(row_count, 2000, random_state=int(rng.integers(2**31)))
    return X[:, rng.permutation(2000)], y


def make_label_pair_data(rng, row_count):
    """The target is an interaction of 2 of 15 categorical columns, plus 4 main effects."""
    codes = rng.integers(12, size=(row_count, 15))
    first, second = codes[:, rng.choice(15, 2, replace=False)].T
    X = pd.DataFrame(np.array(list("abcdefghijkl"))[codes]).add_prefix("label")
    main_effects = np.take_along_axis(rng.normal(size=(12, 4)), codes[:, :4], axis=0).sum(axis=1)
    return X, rng.normal(size=(12, 12))[first, second] + main_effects / 2


def make_spectra_data(rng, row_count):
    """The target is the concentration of 1 of 6 absorbers, under scatter, drift and saturation."""
    wavelengths, concentrations = np.linspace(0, 1, 200), rng.uniform(0, 1, (row_count, 6))
    peak_centers, widths = rng.uniform(0.1, 0.9, (6, 3, 1)), rng.uniform(0.04, 0.15, (6, 3, 1))
    pure_spectra = np.exp(-(((wavelengths - peak_centers) / widths) ** 2)).sum(axis=1) * [
        [0.2],
        *[[1]] * 5,
    ]
    absorbance = 4 * np.tanh(concentrations @ pure_spectra / 4) * rng.normal(1, 0.1, (row_count, 1))
    baseline = rng.normal(size=(row_count, 2)) @ [np.ones(200), wavelengths / 2]
    return absorbance + baseline + 0.001 * rng.normal(size=(row_count, 200)), concentrations[:, 0]


# For each problem: its generator, its number of training rows, and its noise's standard deviation.
PROBLEMS = {
    "ratio": (make_ratio_data, 800, 0.1),
    "friedman": (make_friedman_data, 200, 1.0),
    "label_pair": (make_label_pair_data, 1500, 0.3),
    "spectra": (make_spectra_data, 250, 0.005),
}


def measure_relative_error(problem, seed):
    rng, (make_data, row_count, noise_std) = np.random.default_rng(seed), PROBLEMS[problem]
    X, y = make_data(rng, row_count + TEST_ROWS)
    y = y + noise_std * rng.normal(size=len(y))

    def measure_rmse(model):
        model.fit(X[:row_count], y[:row_count])
        return root_mean_squared_error(y[row_count:], model.predict(X[row_count:]))

    reference_rmse = noise_std
    if problem == "spectra":
        reference_rmse = measure_rmse(
            GridSearchCV(PLSRegression(), {"n_components": range(2, 31, 2)})
        )
    return measure_rmse(EvolvedEnsembleRegressor(random_state=seed)) / reference_rmse


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--first-seed", type=int, default=100)
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=list(VARIANTS)[:2])
    options, rows = parser.parse_args(), []
    for name in options.variants:
        for seed in range(options.first_seed, options.first_seed + options.seeds):
            with use_variant(name):
                rows += [
                    (name, problem, measure_relative_error(problem, seed)) for problem in PROBLEMS
                ]
    errors = (
        pd.DataFrame(rows, columns=["variant", "problem", "error"])
        .groupby(["problem", "variant"])
        .error
    )
    for title, statistic in (
        ("Geometric mean", compute_geometric_mean),
        ("Worst seed", "max"),
    ):
        print(
            f"\n{title}\n\n{format_markdown(errors.agg(statistic).unstack()[options.variants], 2)}"
        )


if __name__ == "__main__":
    main()
