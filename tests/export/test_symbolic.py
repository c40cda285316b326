import sys
from dataclasses import replace

import numpy as np
import pytest
import sympy
from numpy.testing import assert_allclose

from deap_nn import export
from deap_nn.ensemble import Formula
from deap_nn.networks import ACTIVATIONS, Network, RadialNetwork, Scaling
from deap_nn.trees.programs import UserFunction


def test_equations_match_estimator(estimator, table, run_equations):
    expected = estimator.model_.predict(table)
    results = run_equations(estimator, estimator.encode(table))[-expected.shape[1] :]
    # `lambdify` multiplies out the scaling of the column near 1e9, which costs digits.
    assert_allclose(np.transpose(results), expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("estimator", ["ensemble", "gamma", "hybrid"], indirect=True)
def test_expression_matches_estimator(estimator, table, run_sympy):
    expected = getattr(estimator, "predict_proba", estimator.predict)(table)
    result = run_sympy(estimator, estimator.encode(table))
    assert_allclose(result, expected, rtol=1e-5, atol=1e-5, strict=True)


def test_equations_match_composite_model(composite_model_and_rows, run_equations):
    model, rows = composite_model_and_rows
    results = run_equations(model, model.encoder.transform(rows))[-2:]
    assert_allclose(np.transpose(results), model.predict(rows), atol=1e-9)


def test_sympy_primitives_match_formula_on_edge_cases(formulas_and_rows, run_sympy):
    formulas, X = formulas_and_rows
    for name, formula in formulas.items():
        assert_allclose(run_sympy(formula, X), formula.predict(X), atol=1e-9, err_msg=name)


@pytest.mark.parametrize(
    "tokens",
    [
        ("div", 0, "sub", 1, 1),
        ("div", 0, 0.0),
        ("if_else", "gt", "div", 0, 1, -0.5, "not_", "and_", 0, 1, "mul", -2.0, "sub", 0, 1),
        ("custom", 0, "sqrt", -2.0),
    ],
)
def test_expression_matches_nested_multioutput_formula(tokens):
    primitives = {"custom": UserFunction(np.hypot, 2)}
    center, spread = np.array([1.0, -2.0]), np.array([2.0, 0.5])
    formula = Formula(tokens, ("a", "b"), center, spread, (-9, 9), flat=False, own=primitives)
    scores = np.random.default_rng(0).integers(-2, 3, size=(40, 2, 2)).astype(float)
    function = sympy.lambdify(export.symbols(formula), export.to_sympy(formula), dummify=True)
    assert_allclose([function(*row.ravel()) for row in scores], formula.predict(scores), atol=1e-9)


def test_equations_can_be_evaluated_in_order(network_and_rows):
    network, X = network_and_rows
    values = dict(zip(export.symbols(network), map(sympy.Float, X[0]), strict=True))
    for equation in export.to_equations(network, clip=False):
        values[equation.lhs] = sympy.Float(equation.rhs.xreplace(values).evalf())
    assert_allclose(np.array(list(values.values())[-2:], float), network.predict(X)[0])


def test_unclipped_expression_has_no_min_or_max_and_matches_in_range(run_sympy):
    X = np.random.default_rng(0).normal(size=(20, 2))
    network = Network.untrained(X, X[:, 0], 2, random_state=0)
    assert not export.to_sympy(network, clip=False).has(sympy.Max, sympy.Min)
    assert_allclose(run_sympy(network, X, clip=False), network.predict(X))
    assert max(len(str(x)) for x in export.to_sympy(network, digits=3).atoms(sympy.Float)) < 10


def test_symbols_are_named_after_columns(regressor):
    names = [symbol.name for symbol in export.symbols(regressor)]
    assert names == [*regressor.encoder_.feature_names[:-1], "tanh'"]
    assert {"a b", "N=red", "lambda", "$x$=missing", "<b>"} <= set(names)


def test_duplicate_and_reserved_column_names_get_distinct_symbols():
    X = np.random.default_rng(0).normal(size=(20, 4))
    network, names = Network.untrained(X, X[:, 0], 2, random_state=0), ["h1", "u1", "y", "y"]
    inputs = export.symbols(network, names=names)
    function = sympy.lambdify(inputs, export.to_sympy(network, names=names), dummify=True)
    assert_allclose(function(*X.T), network.predict(X))


def test_latex_escapes_names_and_rounds_constants(regressor):
    latex = export.to_latex(regressor, digits=3)
    for name in r"\text{a b}", r"\text{lambda}", r"\$\text{x}\$", r"{<}\text{b}{>}":
        assert name in latex
    assert latex.count("{") == latex.count("}")
    formula = replace(regressor.formula_, tokens=("mul", 1 / 3, 0), spread=np.ones(1))
    assert r"0.333\,n_{0}" in export.to_latex(formula, digits=3, clip=False)


def test_deep_network_is_rejected_by_to_sympy_but_not_by_to_equations():
    network = Network.untrained(np.eye(3), np.arange(3), [6] * 7, random_state=0)
    with pytest.raises(ValueError, match="Use to_equations"):
        export.to_sympy(network)
    assert len(export.to_equations(network)) == 3 + 42 + 1


def test_large_model_has_lazy_equations_and_matrix_latex():
    centers = np.arange(6000).reshape(-1, 2) / 8
    network = RadialNetwork("city-block", centers, np.ones((1, 3001)), Scaling.identity(2))
    equations = export.to_equations(network, names=["a", "b"])
    assert len(equations) == 3001
    assert float(equations[2].rhs.subs({"a": 0, "b": 1})) == pytest.approx(np.exp(-0.875))
    latex = export.to_latex(network, names=["a", "<b>"])
    assert r"\mathbf{x} &= \left(a, {{<}\text{b}{>}}\right)" in latex
    assert "\n0.5 & 0.625 \\\\\n" in latex
    assert latex.count("{") == latex.count("}")


def test_latex_lists_interpolation_and_lookup_tables(composite_model_and_rows):
    latex = export.to_latex(composite_model_and_rows[0])
    assert r"\text{knots of } \operatorname{curve}_{1} &= " in latex
    assert r"\text{keys of } \operatorname{table}_{1} &= " in latex


@pytest.mark.parametrize("function", [export.to_sympy, export.to_equations, export.to_latex])
def test_invalid_digits_are_rejected(function, regressor):
    with pytest.raises(ValueError, match="digits must be"):
        function(regressor, digits=0)


def test_missing_sympy_error_gives_install_command(regressor, monkeypatch):
    monkeypatch.setitem(sys.modules, "sympy", None)
    with pytest.raises(ImportError, match="pip install sympy"):
        export.to_sympy(regressor)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_derivative_of_clipped_network_matches_finite_difference(activation, rng):
    X = np.exp(rng.normal(size=(20, 2)))
    network = Network.untrained(X, X[:, 0], [2, 2], activation=activation, random_state=0)
    scaling = Scaling.standard(X).curved(X, logarithms=True)
    network = replace(network, inputs=scaling, outputs=Scaling.standard(X[:, :1]).curved(X))
    inputs = export.symbols(network)
    derivative = export.to_sympy(network).diff(inputs[0])
    # Printing a Heaviside converts it to a Piecewise, which takes minutes.
    assert not derivative.has(sympy.Heaviside, sympy.DiracDelta, sympy.Derivative)
    step = np.array([1e-6, 0])
    expected = (network.predict(X + step) - network.predict(X - step)) / 2e-6
    assert_allclose(sympy.lambdify(inputs, derivative)(*X.T), expected, atol=1e-5)


def test_derivative_of_every_primitive_matches_finite_difference(formulas_and_rows, rng):
    X, step = rng.normal(size=(9, 3)), np.array([0, 1e-6, 0])
    for name, formula in formulas_and_rows[0].items():
        inputs = export.symbols(formula)
        derivative = sympy.lambdify(inputs, export.to_sympy(formula).diff(inputs[1]))
        expected = (formula.predict(X + step) - formula.predict(X - step)) / 2e-6
        assert_allclose(derivative(*X.T), expected, atol=1e-5, rtol=1e-5, err_msg=name)
