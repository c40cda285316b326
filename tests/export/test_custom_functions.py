"""Custom activations and GP primitives, in every export format."""

import math
from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import special

import deap_nn
from deap_nn import export
from deap_nn.networks import Activation, Architecture, Network
from deap_nn.trees.programs import UserFunction

COEFFICIENT = 0.5
X = np.random.default_rng(0).normal(size=(20, 3))
TRACEABLE_ACTIVATIONS = {
    "elu": lambda z: np.where(z > 0, z, np.expm1(z)),
    "gelu": lambda z: z * special.ndtr(z),
    "soft plus": lambda z: np.logaddexp(0, z) + np.arctan(z) * special.expit(z),
    "hard": lambda z: np.clip(z, -1, 1) + (z >= 0.5) * np.ceil(z) + np.heaviside(z, 0.5),
    "mixed": lambda z: np.log10(np.cosh(np.cos(z))) - np.exp2(-abs(z)) + np.hypot(z, 1) ** 0.3,
}


def make_network(*activations):
    architecture = Architecture(3, [activations, activations], 1)
    return Network(
        architecture, np.random.default_rng(0).normal(size=architecture.n_weights), flat=True
    )


@pytest.fixture
def traceable_case():
    network = make_network(*(Activation(*item) for item in TRACEABLE_ACTIVATIONS.items()))
    rows = np.vstack([X, [[30, 0, -30]]])
    return network, rows, network.predict(rows)


def make_estimator_with_primitive(function):
    """Return an estimator that applies a primitive to two of its three columns."""
    y = np.linspace(-3, 3, 9)
    model = deap_nn.BlendRegressor("mean").fit(np.column_stack([y, y, y]), y)
    primitives = {"custom": UserFunction(function, 2)}
    model.formula_ = replace(
        model.formula_, tokens=("custom", 0, "custom", 1.0, 2.0), own=primitives
    )
    model.formula_ = replace(model.formula_, tokens=("add", "custom", 0, 1, *model.formula_.tokens))
    return model


def test_traceable_activations_match_in_c_and_onnx(traceable_case, run_compiled):
    network, rows, expected = traceable_case
    assert_allclose(run_compiled(network, rows)[:, 0], expected, atol=1e-11, rtol=1e-11)


def test_traceable_activations_match_in_python_and_sympy(
    traceable_case, load_python, run_equations
):
    network, rows, expected = traceable_case
    assert_allclose(load_python(network)["predict"](rows), expected)
    assert_allclose(run_equations(network, rows)[-1], expected)


def test_sympy_derivative_of_custom_activation_uses_its_slope_function():
    elu = Activation("elu", TRACEABLE_ACTIVATIONS["elu"], slope=lambda z: np.exp(np.minimum(z, 0)))
    network = Network(Architecture(1, [[elu]], 1), [2, 0, 3, 0], flat=True)
    expression, [x] = export.to_sympy(network), export.symbols(network)
    assert str(expression) == "3*elu(2*x0)"
    assert float(expression.diff(x).subs(x, -1)) == pytest.approx(6 * math.exp(-2))


def apply_leaky_relu(z):
    result = z.copy()
    result[z < 0] *= COEFFICIENT
    return result


def test_untraceable_activation_is_exported_to_all_formats_except_onnx(
    load_python, run_c, run_sympy
):
    network = make_network(Activation("leaky", apply_leaky_relu), "tanh")
    assert_allclose(load_python(network)["predict"](X), network.predict(X))
    assert_allclose(run_sympy(network, X), network.predict(X))
    definition = "double leaky(double z) { return z < 0 ? z / 2 : z; }"
    assert_allclose(run_c(network, X, definition)[:, 0], network.predict(X))
    with pytest.raises(ValueError, match="activation 'leaky', which cannot be translated to ONNX"):
        export.to_onnx(network)


def test_compiled_primitive_returns_zero_where_undefined(run_compiled):
    model = make_estimator_with_primitive(lambda a, b: np.maximum(np.log(a), b))
    assert_allclose(run_compiled(model, X)[:, 0], model.predict(X), atol=1e-9)


def test_c_declares_untraceable_primitive(run_c):
    model = make_estimator_with_primitive(lambda a, b: math.sqrt(a) + b)
    result = run_c(model, X, "double custom(double a, double b) { return sqrt(a) + b; }")
    assert_allclose(result[:, 0], model.predict(X), atol=1e-9)


def erf(a, b):
    """Has the same name as a helper function of the exported Python module."""
    return math.log(a) + COEFFICIENT * np.tanh(b)


@pytest.mark.parametrize("function", [np.hypot, math.atan2, max, erf, lambda a, b: a / b])
def test_custom_primitives_match_in_python_and_sympy(function, load_python, run_sympy):
    model = make_estimator_with_primitive(function)
    assert_allclose(load_python(model)["predict"](X), model.predict(X), atol=1e-9)
    assert_allclose(run_sympy(model, X), model.predict(X), atol=1e-9)


def call_other_function(a, b):
    return erf(a, b)


@pytest.mark.parametrize("function", [lambda a, b: max(a, b), call_other_function])
def test_to_python_rejects_primitive_whose_source_cannot_be_copied(function):
    with pytest.raises(ValueError, match="primitive 'custom'"):
        export.to_python(make_estimator_with_primitive(function))


@pytest.mark.parametrize("name", ["tanh_", "gamma", "double", "x", "predict", "a\n*/ b\\"])
def test_c_declares_custom_function_under_conflict_free_name(name, run_c):
    network = make_network(Activation(name, apply_leaky_relu), "tanh")
    c_name = name if name == "tanh_" else "predict_custom0"
    definition = f"double {c_name}(double z) {{ return z < 0 ? z / 2 : z; }}"
    assert_allclose(run_c(network, X, definition)[:, 0], network.predict(X))


def test_c_uses_math_h_for_function_of_math_module(run_c):
    formula = make_estimator_with_primitive(math.atan2).formula_
    formula = replace(formula, tokens=("atan2", 0, 1), own={"atan2": UserFunction(math.atan2, 2)})
    assert_allclose(run_c(formula, X)[:, 0], formula.predict(X))


def test_custom_function_name_is_text_in_sympy_and_latex(run_sympy):
    network = make_network(Activation("$f$_1\n", apply_leaky_relu))
    assert_allclose(run_sympy(network, X), network.predict(X))
    assert r"{\$\text{f}\$\_\text{1}}\left(" in export.to_latex(network)
