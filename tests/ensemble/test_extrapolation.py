"""Blends are not clipped, and the limits of other formulas follow their members' scores."""

from dataclasses import replace

import numpy as np
import pytest

import deap_nn
from deap_nn import ensemble, export

Y = np.linspace(-2, 8, 120)
OUTPUTS = Y[:, None] + np.random.default_rng(0).normal(0, 0.1, (120, 3))
POLE = "add(n2, div(1.0, sub(n0, n1)))"


def create_toolbox():
    return ensemble.toolbox(OUTPUTS, Y, functions=list(ensemble.FUNCTIONS), random_state=0)


def create_rows_near_pole(level):
    return level + np.array([[1e-4, 0, 0], [-1e-4, 0, 0], [0, 0, 0]])


@pytest.mark.parametrize("estimator_class", [deap_nn.FormulaRegressor, deap_nn.BlendRegressor])
def test_blend_extrapolates_with_its_members(estimator_class):
    model = estimator_class(generations=1, random_state=0).fit(OUTPUTS, Y)
    levels = np.array([-1e4, -5, 100])
    assert model.predict(np.tile(levels, (3, 1)).T) == pytest.approx(levels, rel=0.02)


@pytest.mark.parametrize("level", [-1000, 5, 1000])
def test_formula_with_pole_stays_near_member_scores(level):
    predictions = create_toolbox().decode(POLE).predict(create_rows_near_pole(level))
    assert np.abs(predictions - level).max() < 3.1 * np.ptp(Y)


@pytest.mark.parametrize("text", [POLE, "mul(50.0, n0)", "mul(n0, mul(n1, 50.0))", "exp(9.0)"])
def test_fitness_equals_error_of_predictions(text):
    toolbox = create_toolbox()
    tree = ensemble.Tree.from_string(text, toolbox.pset)
    formula = toolbox.decode(tree)
    expected = np.sqrt(np.mean((formula.predict(OUTPUTS) - Y) ** 2)) / Y.std()
    assert (toolbox.evaluate(tree)[0], formula.error) == pytest.approx((expected, expected))


@pytest.mark.parametrize("text", [POLE, "mul(50.0, n0)"])
def test_saved_and_exported_formulas_extrapolate_like_predict(text, tmp_path):
    model = deap_nn.BlendRegressor("mean").fit(OUTPUTS, Y)
    model.formula_ = replace(create_toolbox().decode(text), names=model.formula_.names)
    rows = np.vstack([create_rows_near_pole(level) for level in (-1000, 5, 1000)])
    expected, namespace = model.predict(rows), {"__name__": "exported"}
    deap_nn.save(model, tmp_path / "model")
    exec(export.to_python(model), namespace)
    np.testing.assert_array_equal(deap_nn.load(tmp_path / "model").predict(rows), expected)
    np.testing.assert_allclose(namespace["predict"](rows), expected)
