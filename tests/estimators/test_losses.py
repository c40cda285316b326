"""Fitting each regressor with each loss."""

import numpy as np
import pytest
from sklearn import metrics
from sklearn.linear_model import PoissonRegressor, RidgeCV

from deap_nn import BlendRegressor
from deap_nn.networks import Loss

TEST, TRAIN = slice(3000), slice(3000, None)


def make_table(rng, family, row_count):
    """Return inputs and the true mean. For a formula or blend, inputs are noisy copies of it."""
    X = rng.normal(size=(3000 + row_count, 3))
    mean = np.exp(0.6 * X[:, 0] - 0.3 * X[:, 1])
    estimates = mean[:, None] * np.exp(0.1 * rng.normal(size=X.shape))
    return estimates if family in ("Formula", "Blend") else X, mean


@pytest.mark.parametrize("loss", ["poisson", "gamma"])
def test_deviance_is_near_that_of_true_mean(make_estimator, family, rng, loss):
    (X, mean), exposure = make_table(rng, family, 300), rng.uniform(0.2, 3, 3300)
    y = (
        rng.poisson(mean * exposure) / exposure
        if loss == "poisson"
        else rng.gamma(exposure, mean / exposure)
    )
    model = make_estimator(family + "Regressor", loss=loss).fit(X[TRAIN], y[TRAIN], exposure[TRAIN])
    deviance = getattr(metrics, f"mean_{loss}_deviance")
    true_mean_deviance = deviance(y, mean, sample_weight=exposure)
    assert deviance(y, model.predict(X), sample_weight=exposure) < 1.1 * true_mean_deviance


@pytest.mark.parametrize("seed", range(3))
def test_deviance_on_small_table_with_exposure_is_near_poisson_regressor(make_estimator, seed):
    rng = np.random.default_rng(seed)
    X, mean = make_table(rng, "EvolvedEnsemble", 80)
    exposure = rng.uniform(0.2, 3, len(X))
    y = rng.poisson(mean * exposure) / exposure

    def compute_test_deviance(model):
        predictions = model.fit(X[TRAIN], y[TRAIN], exposure[TRAIN]).predict(X[TEST])
        return metrics.mean_poisson_deviance(y[TEST], predictions, sample_weight=exposure[TEST])

    model = make_estimator("EvolvedEnsembleRegressor", loss="poisson", combiner=None)
    assert compute_test_deviance(model) < 1.1 * compute_test_deviance(PoissonRegressor(alpha=1e-4))


@pytest.mark.parametrize("quantile", [0.25, 0.9])
def test_fraction_of_targets_below_prediction_equals_quantile(
    make_estimator, family, rng, quantile
):
    X, mean = make_table(rng, family, 600)
    y = mean + 0.5 * rng.normal(size=len(X))
    model = make_estimator(family + "Regressor", loss="quantile", quantile=quantile).fit(
        X[TRAIN], y[TRAIN]
    )
    assert np.mean(y[TEST] < model.predict(X[TEST])) == pytest.approx(quantile, abs=0.04)


@pytest.mark.parametrize("combiner", ["mean", BlendRegressor("ga2", generations=1), RidgeCV()])
def test_combiner_uses_quantile_loss_of_ensemble(make_estimator, rng, combiner):
    X, mean = make_table(rng, "EvolvedEnsemble", 400)
    y = mean + 0.5 * rng.normal(size=len(X))
    model = make_estimator(
        "EvolvedEnsembleRegressor", loss="quantile", quantile=0.9, combiner=combiner
    )
    predictions = model.fit(X[TRAIN], y[TRAIN]).predict(X[TEST])
    assert np.mean(y[TEST] < predictions) == pytest.approx(0.9, abs=0.04)
    with pytest.raises(ValueError, match="one loss"):
        model.set_params(combiner=BlendRegressor(loss="gamma")).fit(X, y)


def test_d2_is_invariant_to_constant_offset_of_custom_loss(make_estimator, rng):
    X, mean = make_table(rng, "EvolvedEnsemble", 200)
    custom_loss = Loss(
        "custom_loss", lambda s, y: np.exp(s) - y * s - 9, lambda s, y: np.exp(s) - y, link="log"
    )
    X, y = X[TRAIN], rng.poisson(mean[TRAIN])
    model = make_estimator("EvolvedEnsembleRegressor", loss=custom_loss).fit(X, y)
    expected = metrics.d2_tweedie_score(y, model.oof_prediction_, power=1)
    assert model.oof_metrics_["d2"] == pytest.approx(expected, abs=1e-3)
    assert expected > 0.25


@pytest.mark.parametrize(
    ("parameters", "metric"),
    [
        ({"loss": "gamma"}, lambda *pair: metrics.d2_tweedie_score(*pair, power=2)),
        ({"loss": "absolute_error"}, metrics.d2_absolute_error_score),
        (
            {"loss": "quantile", "quantile": 0.9},
            lambda *pair: metrics.d2_pinball_score(*pair, alpha=0.9),
        ),
    ],
)
def test_oof_d2_and_intervals_match_loss(make_estimator, rng, parameters, metric):
    X, mean = make_table(rng, "EvolvedEnsemble", 500)
    y = rng.gamma(4, mean / 4)
    model = make_estimator("EvolvedEnsembleRegressor", **parameters).fit(X[TRAIN], y[TRAIN])
    expected = metric(y[TRAIN], model.oof_prediction_)
    assert model.oof_metrics_["d2"] == pytest.approx(expected, abs=1e-3)
    lower, upper = model.predict_interval(X[TEST]).T
    assert np.mean((lower <= y[TEST]) & (y[TEST] <= upper)) == pytest.approx(0.9, abs=0.04)


@pytest.mark.parametrize("loss", ["poisson", "absolute_error"])
def test_loss_supports_multiple_outputs_of_different_scales(make_estimator, rng, loss):
    X, mean = make_table(rng, "EvolvedEnsemble", 150)
    y = np.column_stack([1e6 * mean, 1e-6 / mean])
    model = make_estimator("EvolvedEnsembleRegressor", loss=loss).fit(X[TRAIN], y[TRAIN])
    assert (np.median(np.abs(model.predict(X[TEST]) / y[TEST] - 1), axis=0) < 0.1).all()


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"loss": "huber"}, "must be one of"),
        ({"loss": "quantile"}, "go together"),
        ({"quantile": 0.9}, "go together"),
        ({"loss": "quantile", "quantile": 90}, "between 0 and 1"),
        ({"loss": "poisson"}, "must not be negative"),
        ({"loss": "gamma"}, "must be positive"),
    ],
)
def test_invalid_loss_or_incompatible_target_is_rejected(make_estimator, parameters, message):
    with pytest.raises(ValueError, match=message):
        make_estimator("HybridGARegressor", **parameters).fit([[0], [1], [2]], [-1, 0, 1])
