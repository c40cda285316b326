"""Rounded formulas are accurate to about `digits` digits of the predictions' standard deviation."""

import re
from dataclasses import replace

import numpy as np
import pytest
import sympy

import deap_nn
from deap_nn import export
from deap_nn.networks import Architecture, Network, Scaling

# Three times the error that `digits=3` aims for.
MAX_RELATIVE_RMSE = 0.015


def compute_relative_rmse(actual, expected):
    return np.sqrt(np.mean((actual - expected) ** 2)) / expected.std()


def make_cancelling_network(X):
    """Return a network whose output is the small difference between two large neurons."""
    weights = [0.71234, 0.31234, 0.1, 0.71256, 0.31201, 0.1, 4321.987, -4321.123, 0]
    return Network(Architecture(2, [2], 1), weights, Scaling.standard(X), flat=True)


@pytest.mark.parametrize("clip", [True, False])
@pytest.mark.parametrize(("start", "span"), [(2.3, 1), (2011.3, 9), (1.6e9 + 0.5, 1e5)])
def test_printed_expression_is_accurate_for_offset_column_and_target(start, span, clip):
    x = np.linspace(0, 1, 30)
    X, y = start + span * x[:, None], 5000 + np.sin(3 * x)
    network = Network.untrained(X, y, hidden=2, random_state=0)
    code = str(export.to_sympy(network, clip=clip, digits=3))
    actual = eval(code, {"x0": X[:, 0], "tanh": np.tanh, "Min": np.minimum, "Max": np.maximum})
    assert compute_relative_rmse(actual, network.predict(X)) < MAX_RELATIVE_RMSE


@pytest.mark.parametrize("clip", [True, False])
def test_rounding_is_accurate_for_cancelling_weights(clip, rng, run_sympy, run_equations):
    X = rng.uniform(1, 3, (50, 2))
    network = make_cancelling_network(X)
    options = {"clip": clip, "digits": 3}
    for actual in run_sympy(network, X, **options), run_equations(network, X, **options)[-1]:
        assert 0 < compute_relative_rmse(actual, network.predict(X)) < MAX_RELATIVE_RMSE


def test_only_sensitive_constants_get_extra_digits(rng):
    X = rng.uniform([2000.3, 0], [2010.3, 1], (50, 2))
    network = Network.untrained(X, X[:, 1], 3, random_state=0)
    numbers = re.findall(r"\d+\.\d+", str(export.to_sympy(network, clip=False, digits=3)))
    digit_counts = [len(number.replace(".", "").strip("0")) for number in numbers]
    assert np.median(digit_counts) == 3
    assert max(digit_counts) in (5, 6, 7)


@pytest.mark.parametrize("estimator", ["multiclass", "gamma", "paper"], indirect=True)
def test_rounded_equations_match_estimator(estimator, table, run_equations):
    # Row 2 is far outside the training range.
    table = table.drop(index=2)
    expected = estimator.model_.predict(table)
    actual = run_equations(estimator, estimator.encode(table), digits=3)[-expected.shape[1] :]
    assert compute_relative_rmse(np.transpose(actual), expected) < MAX_RELATIVE_RMSE


def test_rounded_blend_is_accurate_for_offset_target(rng, run_sympy):
    y = 1e6 + rng.normal(size=60)
    X = y[:, None] + rng.normal(size=(60, 3)) / 3
    model = deap_nn.BlendRegressor("mean").fit(X, y)
    for source in model, model.formula_:
        actual = run_sympy(source, X, digits=3)
        assert compute_relative_rmse(actual, model.predict(X)) < MAX_RELATIVE_RMSE


def test_matrix_latex_keeps_digits_of_cancelling_weights(rng):
    X = rng.uniform(1, 3, (50, 2))
    small = make_cancelling_network(X)
    hidden, output = small.architecture.matrices(small.weights)
    # 400 idle neurons make the network too large for scalar equations.
    weights = np.concatenate([hidden.ravel(), np.zeros(1200), output[0, :2], np.zeros(401)])
    network = replace(small, architecture=Architecture(2, [402], 1), weights=weights)
    assert "0.71234 & 0.31234" in export.to_latex(network, digits=3)


def test_matrix_latex_evaluates_every_operation(composite_model_and_rows, monkeypatch):
    monkeypatch.setattr("deap_nn.export.symbolic._MAX_SCALAR_LATEX_WEIGHTS", 0)
    latex = export.to_latex(composite_model_and_rows[0], digits=3)
    assert r"\text{look up}" in latex
    assert r"\text{interpolate}" in latex


def test_rounded_constants_compute_in_double_precision(rng):
    X = 2000 + rng.uniform(0, 9, (20, 1))
    network = Network.untrained(X, X[:, 0], 2, random_state=0)
    expression = export.to_sympy(network, clip=False, digits=3)
    expected = sympy.lambdify("x0", expression)(2005)
    assert float(expression.subs("x0", 2005)) == pytest.approx(expected, rel=1e-12)
