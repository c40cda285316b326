"""The ensemble and network estimators: combiners, weights and parameters."""

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import LogisticRegression, RidgeCV
from sklearn.model_selection import KFold

import deap_nn
from deap_nn import Network, problems
from deap_nn.networks import RadialNetwork

REGRESSOR, CLASSIFIER = "EvolvedEnsembleRegressor", "EvolvedEnsembleClassifier"


def make_noisy_table(rng, row_count):
    X = pd.DataFrame(rng.uniform(-2, 2, (row_count, 3)), columns=["strong", "weak", "irrelevant"])
    return X, (2 * np.sin(X.strong) + 0.5 * X.weak + 0.3 * rng.normal(size=row_count)).to_numpy()


@pytest.mark.parametrize("preset", ["tuned", "paper"])
def test_default_budget_fits_concrete_slump(raw_data, preset):
    X, y = problems.concrete_slump(raw_data)
    is_test = np.arange(len(y)) % 5 == 0
    model = deap_nn.EvolvedEnsembleRegressor(preset=preset, random_state=0)
    predictions = model.fit(X[~is_test], y[~is_test]).predict(X[is_test])
    assert problems.percent_error(y[is_test], predictions, np.ptp(y)) < 1


def test_predict_evaluates_only_networks_in_formula(make_estimator, rng, monkeypatch):
    X, y = make_noisy_table(rng, 100)
    model = make_estimator(REGRESSOR, combiner=deap_nn.FormulaRegressor(max_size=3)).fit(X, y)
    evaluated, compute_scores = [], Network.scores

    def record_call(network, *arguments):
        evaluated.append(network)
        return compute_scores(network, *arguments)

    for network_class in (Network, RadialNetwork):
        monkeypatch.setattr(network_class, "scores", record_call)
    model.predict(X)
    assert evaluated == [model.pool_[index] for index in model.formula_.members]
    assert len(evaluated) < len(model.pool_)


@pytest.mark.parametrize(
    "combiner", ["mean", "weighted_mean", "greedy", "nnls", "gasen", "ga1", "ga2", RidgeCV()]
)
def test_regressor_is_accurate_with_each_combiner(make_estimator, rng, combiner):
    X, y = make_noisy_table(rng, 200)
    model = make_estimator(REGRESSOR, combiner=combiner).fit(X[:100], y[:100])
    assert model.score(X[100:], y[100:]) > 0.9


@pytest.mark.parametrize(
    "combiner", [None, "vote", "weighted_vote", "nnls", "ga2", LogisticRegression()]
)
def test_classifier_is_accurate_with_each_combiner(make_estimator, rng, combiner):
    X, y = make_noisy_table(rng, 200)
    labels = np.digitize(y, [-1, 1])
    model = make_estimator(CLASSIFIER, combiner=combiner).fit(X[:100], labels[:100])
    assert model.score(X[100:], labels[100:]) > 0.75


def test_diagnostics_match_errors_on_new_rows(make_estimator, pool_family, rng):
    (X, y), (X_test, y_test) = make_noisy_table(rng, 500), make_noisy_table(rng, 3000)
    model = make_estimator(pool_family + "Regressor").fit(X, y)
    predictions, deviations = model.predict(X_test, return_std=True)
    assert model.oof_error_ == pytest.approx(np.sqrt(np.mean((model.oof_prediction_ - y) ** 2)))
    assert model.oof_error_ == pytest.approx(np.std(predictions - y_test), rel=0.1)
    assert np.std((predictions - y_test) / deviations) == pytest.approx(1, abs=0.12)
    for coverage in (0.5, 0.9):
        lower, upper = model.predict_interval(X_test, coverage).T
        assert np.mean((lower <= y_test) & (y_test <= upper)) == pytest.approx(coverage, abs=0.06)
    widths = np.diff(model.predict_interval(X[:3].assign(weak=[0, 4, 40])))[:, 0]
    assert widths[0] < widths[1] / 2 < widths[2] / 10
    importances = model.feature_importances_
    assert importances["strong"] > importances["weak"] > 0.02 > importances["irrelevant"]
    assert importances["irrelevant"] == importances[2]
    assert importances.sum() == pytest.approx(1)


def test_probabilities_are_calibrated(make_estimator, pool_family, rng):
    X = rng.normal(size=(600, 2))
    expected = 1 / (1 + np.exp(-1.5 * X[:, 0]))
    model = make_estimator(pool_family + "Classifier").fit(X, rng.random(600) < expected)
    assert np.abs(model.predict_proba(X)[:, 1] - expected).mean() < 0.06


@pytest.mark.filterwarnings("ignore:The oof_ estimates")
@pytest.mark.parametrize("family", ["EvolvedEnsemble", "HybridGA"])
def test_effect_of_each_of_250_labels_is_learned(make_estimator, rng, family):
    stores = rng.integers(250, size=1500)
    X, y = pd.DataFrame({"store": [f"s{store}" for store in stores]}), rng.normal(size=250)[stores]
    for task, target in [("Regressor", y), ("Classifier", np.digitize(y, [-0.5, 0.5]))]:
        model = make_estimator(family + task).fit(X[:1200], target[:1200])
        assert model.score(X[1200:], target[1200:]) > 0.93
        assert getattr(model, "oof_score_", 1) > 0.85


def test_noise_free_output_keeps_small_error_and_interval_beside_noisy_output(rng):
    X = rng.uniform(-1, 1, (400, 3))
    y = np.c_[np.sin(2 * X[:, 0]) * X[:, 1], X[:, 2] + rng.normal(size=400)]
    parameters = {"effort": 0.3, "population_size": 4, "pool_size": 2, "random_state": 0}
    model = deap_nn.EvolvedEnsembleRegressor(**parameters).fit(X[:150], y[:150])
    assert np.std(model.predict(X[150:])[:, 0] - y[150:, 0]) < 0.01
    widths = np.diff(model.predict_interval(X[150:])).mean(axis=0)[:, 0]
    assert widths[0] < 0.1 < 2.5 < widths[1] < 4.5


def test_zero_weight_is_equivalent_to_dropping_row(make_estimator, rng):
    X, y = make_noisy_table(rng, 90)
    row_mask = np.arange(90) % 3 > 0
    weighted = make_estimator(REGRESSOR, cv=list(KFold(3).split(X)))
    weighted.fit(X, np.where(row_mask, y, 1e6), row_mask)
    filtered = make_estimator(REGRESSOR, cv=KFold(3)).fit(X[row_mask], y[row_mask])
    np.testing.assert_allclose(weighted.predict(X), filtered.predict(X), atol=1e-3)
    np.testing.assert_array_equal(np.isnan(weighted.oof_prediction_), ~row_mask)


@pytest.mark.parametrize(
    "combiner_class", [LogisticRegression, deap_nn.BlendClassifier, deap_nn.FormulaClassifier]
)
@pytest.mark.parametrize("class_weight", ["balanced", {"rare": 9}])
def test_class_weight_of_combiner_is_applied(make_estimator, rng, combiner_class, class_weight):
    X, y = rng.normal(size=(200, 2)), np.where(np.arange(200) < 20, "rare", "typical")
    model = make_estimator(CLASSIFIER, combiner=combiner_class(class_weight=class_weight))
    assert model.fit(X, y).predict_proba(X)[:, 0].mean() == pytest.approx(0.5, abs=0.1)


def test_balanced_class_weight_accounts_for_sample_weight(make_estimator, family, rng):
    X, y = rng.normal(size=(200, 2)), np.arange(200) % 2
    model = make_estimator(family + "Classifier", class_weight="balanced")
    model.fit(X, y, np.where(y, 1, 10))
    assert model.predict_proba(X)[:, 1].mean() == pytest.approx(0.5, abs=0.05)


def test_max_neurons_limits_size_of_single_network(make_estimator, rng):
    model = make_estimator("EvolvedNetworkRegressor", max_neurons=3)
    model.fit(*make_noisy_table(rng, 200))
    assert model.network_.weights.size <= 20
    assert model.oof_score_ > 0.9


def test_constant_target_is_predicted_exactly(make_estimator, family, rng):
    X = rng.normal(size=(30, 2))
    model = make_estimator(family + "Regressor").fit(X, np.full(30, 4.2))
    np.testing.assert_array_equal(model.predict(X), 4.2)


def test_formula_with_zero_max_time_blends_most_accurate_columns(rng):
    y = rng.normal(size=300)
    columns = y[:, None] + np.linspace(3, 0.3, 200) * rng.normal(size=(300, 200))
    model = deap_nn.FormulaRegressor(max_time=0, random_state=0).fit(columns, y)
    assert min(model.formula_.members) > 100
    assert model.score(columns, y) > 0.98


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"preset": "fast"}, "preset must be one of"),
        ({"effort": 0}, "effort must be a number"),
        ({"population_size": 0}, "population_size must"),
        ({"generations": 1.5}, "generations must"),
        ({"max_time": -1}, "max_time must"),
        ({"n_jobs": 0}, "n_jobs must"),
        ({"pool_size": 0}, "pool_size must"),
        ({"max_neurons": "few"}, "max_neurons must"),
        ({"cv": "five"}, "cv must"),
        ({"random_state": "seed"}, "random_state must"),
        ({"configure": 3}, "configure must"),
        ({"combiner": "vote"}, "must be one of"),
        ({"combiner": LogisticRegression()}, "combiner must"),
        ({"combiner": deap_nn.FormulaRegressor(functions=["cos"])}, "functions must"),
        ({"target_bounds": 0}, "target_bounds must be None or a pair"),
        ({"target_bounds": (0, 1, 2)}, "target_bounds must be None or a pair"),
        ({"target_bounds": ("low", None)}, "target_bounds must"),
        ({"target_bounds": (np.nan, None)}, "target_bounds must"),
        ({"target_bounds": (1e6, -1e6)}, "target_bounds=.* must enclose y"),
        ({"target_bounds": (None, -1e6)}, "target_bounds=.* must enclose y"),
    ],
)
def test_invalid_parameter_is_rejected_before_training(parameters, message, monkeypatch):
    monkeypatch.delattr("deap_nn.structure.training.FoldTrainer.train")
    with pytest.raises(ValueError, match=message):
        deap_nn.EvolvedEnsembleRegressor(**parameters).fit(*problems.surface(1))
