"""Scale invariance and descriptions of evolved expressions."""

import numpy as np
import pandas as pd
import pytest
from scipy.stats import spearmanr

import deap_nn
from deap_nn import evolve, export, inputs
from deap_nn.networks import Architecture, Network, Scaling

RATIO_OF_SUM = ("div", 0, "add", 1, 2)


def compute_rank_correlation(first, second):
    return spearmanr(np.ravel(first).astype(float), np.ravel(second)).statistic


@pytest.mark.parametrize(
    "scales", [1e-9, 1e9, [1e-9, 1e9, 3e-4, 1, 70, 1e5]], ids=["small", "large", "per column"]
)
def test_search_finds_ratio_of_sum_for_any_column_scale(scales, rng):
    X = rng.lognormal(size=(600, 6))
    ratio = X[:, 0] / (X[:, 1] + X[:, 2])
    y = np.sin(3 * np.log(ratio)) + 0.1 * rng.normal(size=600)
    features = inputs.search(X * scales, y, random_state=0)
    assert abs(compute_rank_correlation(ratio, features.derive(X * scales)[:, 0])) > 0.999


def test_search_keeps_raw_difference_of_columns_with_different_magnitudes(rng):
    X = rng.uniform(0, 4, (600, 4)) + np.array([30, 0, 0, 0])
    y = np.sin(3 * (X[:, 0] - X[:, 1])) + 0.1 * rng.normal(size=600)
    assert inputs.search(X, y, random_state=0).describe()[0] in ("x0 - x1", "x1 - x0")


def test_toolbox_finds_ratio_of_small_columns(rng):
    X = 1e-9 * rng.uniform(1, 9, (300, 4))
    toolbox = inputs.toolbox(X, np.sin(3 * np.log(X[:, 1] / X[:, 3])), random_state=0)
    assert toolbox.describe(evolve(toolbox).best) in ("x1 / x3", "x3 / x1")


@pytest.mark.parametrize("scale", [1e-12, 1e12])
@pytest.mark.parametrize(
    "tokens", [RATIO_OF_SUM, ("mul", "mul", 0, 1, "mul", 2, 0), ("div", 0, "mul", 1, "mul", 2, 2)]
)
def test_expression_values_do_not_depend_on_scale(tokens, scale, rng):
    X = rng.lognormal(size=(200, 3))
    expected, actual = inputs.Expression.fit(tokens, X), inputs.Expression.fit(tokens, scale * X)
    np.testing.assert_allclose(actual.compute(scale * X), expected.compute(X), atol=1e-9)
    assert actual.describe("abc") == expected.describe("abc")


@pytest.mark.parametrize("scale", [1e-9, 1, 1e9])
@pytest.mark.parametrize(
    "tokens",
    [
        ("div", 0, 1),
        ("div", 2, "div", 1, 0),
        ("div", "div", 2, 0, 1),
        ("add", 2, "div", 0, 1),
        ("div", 2, "sub", 0, 1),
        ("div", 2, "gt", 0, 1),
        ("sub", "gt", 0, 1, "gt", 2, 0),
        ("add", 3, 4),
        ("add", 3, "add", 4, "gt", 0, 1),
        ("div", 3, 4),
    ],
)
def test_evaluated_description_has_rank_order_of_expression(tokens, scale, rng):
    """Half of the values in the first two columns are 0, and the last two columns are Boolean."""
    values = scale * rng.normal(size=(400, 3)) * (rng.random((400, 3)) < [0.5, 0.5, 1])
    frame = pd.DataFrame(values, columns=["lambda", "a `b`", "True"])
    frame[["$x$", "flag"]] = rng.random((400, 2)) < 0.5
    X = frame.to_numpy(float)
    expression = inputs.Expression.fit(tokens, X)
    described = frame.eval(expression.describe(frame.columns))
    assert compute_rank_correlation(described, expression.compute(X)) > 0.995


def test_zero_divisor_in_new_rows_gives_extreme_rank_with_sign_of_numerator(rng):
    expression = inputs.Expression.fit(("div", 0, 1), rng.normal(size=(300, 2)))
    assert expression.describe("ab") == "a / b"
    actual = expression.compute(np.array([[1, 0], [-1, 0], [1e300, 1e-300]]))
    np.testing.assert_allclose(actual[:, 0], [3.2, -3.2, 3.2], atol=0.5)


@pytest.mark.parametrize("scale", [1e-9, 1e9])
def test_saved_and_exported_network_reproduce_expression_with_zero_divisors(scale, rng, tmp_path):
    X = scale * rng.lognormal(size=(60, 3)) * (rng.random((60, 3)) < 0.6)
    expression = inputs.Expression.fit(RATIO_OF_SUM, X)
    scaling = Scaling.identity(1).reading(np.array([3]), 3, (expression,))
    network = Network(Architecture(1, (), 1), np.array([1.0, 0.0]), scaling)
    deap_nn.save(network, tmp_path / "network.json")
    namespace = {}
    exec(export.to_python(network), namespace)
    for predict in deap_nn.load(tmp_path / "network.json").predict, namespace["predict"]:
        np.testing.assert_allclose(predict(X), expression.compute(X), atol=1e-5)
