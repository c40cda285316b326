import matplotlib
import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure

import deap_nn

matplotlib.use("agg")

# These names contain the syntax of Python, HTML and mathtext.
COLUMN_NAMES = ["a b", "N", "lambda", "$x$", "<b>", "$\\oops{$\n'"]


@pytest.fixture(scope="package")
def data():
    X = pd.DataFrame(
        np.random.default_rng(0).normal(size=(50, len(COLUMN_NAMES))), columns=COLUMN_NAMES
    )
    return X, (np.sin(X["$x$"]) + 0.3 * X["N"]).rename("$y$")


@pytest.fixture(scope="package")
def model(data):
    return deap_nn.EvolvedEnsembleRegressor(
        max_neurons=4, pool_size=3, population_size=3, generations=1, effort=0.1, random_state=0
    ).fit(*data)


@pytest.fixture
def ax():
    return Figure().subplots()
