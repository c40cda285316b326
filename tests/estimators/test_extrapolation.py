"""Predictions outside the training range: the linear baseline, saturation and `target_bounds`."""

import numpy as np
import pandas as pd
import pytest
from sklearn.model_selection import TimeSeriesSplit

import deap_nn

ENSEMBLE = "EvolvedEnsembleRegressor"


@pytest.fixture
def ensemble(make_estimator):
    """An ensemble with the default combiner, which enables the linear baseline."""
    return make_estimator(ENSEMBLE, combiner=None)


@pytest.fixture
def regressor(make_estimator, pool_family, ensemble):
    """Each regressor that has a linear baseline."""
    return (
        ensemble if pool_family == "EvolvedEnsemble" else make_estimator(pool_family + "Regressor")
    )


def compute_coverage(model, X, y):
    lower, upper = model.predict_interval(X).T
    return np.mean((lower <= y) & (y <= upper))


def fit_noisy_function(model, target_function, rng):
    x = rng.uniform(0, 10, (200, 1))
    return model.fit(x, target_function(x[:, 0]) + 0.2 * rng.normal(size=200))


def test_linear_target_is_extrapolated_in_both_directions(regressor, rng):
    x = np.array([-80.0, -10, 30, 80])
    fit_noisy_function(regressor, lambda x: 5 - 3 * x, rng)
    assert regressor.predict(x[:, None]) == pytest.approx(5 - 3 * x, rel=0.02)
    assert regressor.predict([[-9999.0]]) == regressor.predict([[-1000.0]])


def test_log_linear_target_is_extrapolated_in_both_directions(regressor, rng):
    x = np.array([-2.0, 12, 15])
    fit_noisy_function(regressor, lambda x: 3 * np.exp(0.2 * x), rng)
    assert regressor.predict(x[:, None]) == pytest.approx(3 * np.exp(0.2 * x), rel=0.05)


def test_nonlinear_model_saturates_outside_training_range(regressor, rng):
    fit_noisy_function(regressor, lambda x: 3 * np.abs(x - 5.5), rng)
    predictions = regressor.predict([[-1e3], [1e3]])
    assert regressor.oof_score_ > 0.98
    assert ((predictions > 8) & (predictions < 35)).all()
    assert regressor.predict([[-1e9], [1e9]]) == pytest.approx(predictions, rel=0.01)


@pytest.mark.parametrize("function", [np.tanh, np.sin])
def test_extrapolation_of_bounded_target_is_bounded_and_covered(ensemble, rng, function):
    fit_noisy_function(ensemble, lambda x: 5 * function(x), rng)
    x = np.linspace(10, 20, 50)
    assert abs(ensemble.predict([[1000]])[0]) < 12
    assert compute_coverage(ensemble, x[:, None], 5 * function(x)) > 0.9


def test_slope_of_one_category_is_not_applied_to_other_categories(regressor, rng):
    X = pd.DataFrame({"x": rng.uniform(0, 10, 300), "category": rng.choice(list("abc"), 300)})
    regressor.fit(X, 3 * X.x * (X.category == "a") + 0.2 * rng.normal(size=300))
    X_test = pd.DataFrame({"x": [20, 20, 100, 100], "category": list("bcbc")})
    assert np.abs(regressor.predict(X_test)).max() < 3
    assert regressor.predict(X_test.assign(category="a")).min() > 25


@pytest.mark.parametrize("seasonality", ["additive", "multiplicative"])
def test_forecast_continues_growth_and_seasonality(ensemble, rng, seasonality):
    X, weeks = pd.DataFrame({"day": pd.date_range("2015", periods=260, freq="7D")}), np.arange(260)
    season = np.sin(2 * np.pi * weeks * 7 / 365.25)
    if seasonality == "additive":
        y = 100 + weeks / 2 + 15 * season + rng.normal(size=260)
    else:
        y = 100 * np.exp(weeks / 200 + 0.15 * season + 0.01 * rng.normal(size=260))
    ensemble.fit(X[:200], y[:200])
    assert np.abs(ensemble.predict(X[200:]) / y[200:] - 1).mean() < 0.025
    assert compute_coverage(ensemble, X[200:], y[200:]) > 0.8


@pytest.mark.parametrize("sentinel", [-9999, 9999])
def test_frequent_sentinel_value_does_not_extend_training_range(make_estimator, rng, sentinel):
    x = rng.uniform(-5, 5, 200)
    y, x[:25] = 2 * x + 0.2 * rng.normal(size=200), sentinel
    y[:25] = 0.2 * rng.normal(size=25)
    model = make_estimator(ENSEMBLE).fit(x[:, None], y)
    assert model.score(x[25:, None], y[25:]) > 0.98
    assert compute_coverage(model, [[-20], [20]], np.array([-40, 40])) == 1
    assert np.ptp(model.predict_interval([[sentinel]])) < 3


def test_error_is_bounded_on_new_rows_of_collinear_columns(rng):
    # The target is a small difference between highly correlated columns.
    wavelengths, concentrations = np.linspace(0, 1, 60), rng.uniform(0, 1, (1200, 3))
    peaks = np.exp(-(((wavelengths - [[0.4], [0.5], [0.6]]) / 0.2) ** 2)) * [[0.2], [1], [1]]
    X = np.tanh(concentrations @ peaks / 2) + rng.normal(size=(1200, 1))
    X, y = X + 1e-4 * rng.normal(size=X.shape), concentrations[:, 0]
    model = deap_nn.EvolvedEnsembleRegressor(effort=0.3, random_state=0).fit(X[:100], y[:100])
    assert np.abs(model.predict(X[100:]) - y[100:]).max() < 0.5


@pytest.mark.parametrize("name", [ENSEMBLE, "EvolvedNetworkRegressor", "HybridGARegressor"])
@pytest.mark.parametrize("parameters", [{"target_bounds": (0, None)}, {"loss": "poisson"}], ids=str)
def test_count_predictions_are_nonnegative_and_unbiased(make_estimator, rng, name, parameters):
    X = rng.normal(size=(1300, 2))
    y = rng.poisson(np.exp(X[:, 0] - 1))
    model = make_estimator(name, **parameters).fit(X[:300], y[:300])
    assert model.predict(X[:300]).sum() == pytest.approx(y[:300].sum(), rel=0.04)
    assert model.predict(3 * X).min() >= 0
    if name == ENSEMBLE:
        assert model.predict_interval(3 * X).min() >= 0
        assert 0.85 < compute_coverage(model, X[300:], y[300:]) < 0.96


def test_positive_target_implies_no_lower_bound(ensemble, rng):
    fit_noisy_function(ensemble, lambda x: 2 + x, rng)
    assert ensemble.predict([[-10]]) == pytest.approx([-8], abs=0.3)


def test_target_bounds_clip_predictions_before_and_after_saving(
    make_estimator, family, rng, tmp_path
):
    X = rng.uniform(-0.2, 1.2, (100, 1)) + 0.01 * rng.normal(size=(100, 2))
    y, X_test = np.clip(X.mean(axis=1), 0.1, 0.9), np.linspace([-3, -3], [4, 4], 200)
    unbounded = make_estimator(family + "Regressor").fit(X, y).predict(X_test)
    model = make_estimator(family + "Regressor", target_bounds=(0.1, 0.9)).fit(X, y)
    assert unbounded.min() < 0.1 or unbounded.max() > 0.9
    np.testing.assert_array_equal(model.predict(X_test), np.clip(unbounded, 0.1, 0.9))
    deap_nn.save(model, tmp_path / "model.json")
    loaded = deap_nn.load(tmp_path / "model.json")
    assert tuple(loaded.target_bounds) == (0.1, 0.9)
    np.testing.assert_array_equal(loaded.predict(X_test), model.predict(X_test))


def test_target_bounds_clip_intervals_and_oof_predictions(regressor, rng):
    X = rng.uniform(0, 1, (100, 1))
    y = np.clip(X[:, 0] + 0.1 * rng.normal(size=100), 0, 1)
    intervals = regressor.set_params(target_bounds=(0, 1)).fit(X, y).predict_interval(6 * X - 3)
    assert (intervals.min(), intervals.max()) == (0, 1)
    assert 0 <= regressor.oof_prediction_.min() < regressor.oof_prediction_.max() <= 1


def test_formula_is_weighted_mean_if_errors_depend_on_the_period(make_estimator, rng):
    x = np.arange(300.0)
    y = 5 * np.sin(x / 35) + 0.02 * x + 0.5 * rng.normal(size=300)
    model = make_estimator("EvolvedEnsembleRegressor", cv=TimeSeriesSplit(4), pool_size=4)
    weights = model.fit(x[:, None], y).formula_.blend_weights()[:-1]
    assert weights.min() >= 0
    assert weights.sum() == pytest.approx(1)
