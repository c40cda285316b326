"""HybridGAClassifier and HybridGARegressor."""

import pickle

import numpy as np
import pytest
from sklearn.datasets import load_iris, make_friedman1, make_multilabel_classification
from sklearn.metrics import log_loss

from deap_nn import problems
from deap_nn.estimators.hybrid import HybridGAClassifier, HybridGARegressor


@pytest.mark.parametrize("preset", ["tuned", "paper"])
@pytest.mark.parametrize("data", [problems.xor(), problems.parity(4), problems.adder(2)])
def test_classifier_fits_truth_table_exactly(data, preset):
    X, y = data
    model = HybridGAClassifier(preset=preset, random_state=0).fit(X, y)
    np.testing.assert_array_equal(model.predict(X), y)


@pytest.mark.parametrize(("preset", "generations"), [("tuned", None), ("paper", 10)])
def test_classifier_predicts_string_labels_on_test_rows(preset, generations):
    X, y = load_iris(return_X_y=True)
    labels = np.array(["setosa", "versicolor", "virginica"])[y]
    model = HybridGAClassifier(preset=preset, generations=generations, random_state=0)
    model.fit(X[::2], labels[::2])
    assert model.score(X[1::2], labels[1::2]) > 0.9
    np.testing.assert_allclose(model.predict_proba(X), model.network_.predict(model.encode(X)))


def test_classifier_predicts_multilabel_targets_on_test_rows():
    X, Y = make_multilabel_classification(400, 10, n_classes=3, length=200, random_state=0)
    model = HybridGAClassifier(hidden=6, random_state=0).fit(X[:300], Y[:300])
    assert (model.predict(X[300:]) == Y[300:]).mean() > 0.9


def test_regressor_error_is_below_noise_level():
    X, y = make_friedman1(1300, 5, random_state=0)
    noisy_targets = y[:300] + np.random.default_rng(0).normal(0, 2, 300)
    model = HybridGARegressor(random_state=0).fit(X[:300], noisy_targets)
    assert (model.predict(X[300:]) - y[300:]).std() < 1.3


def test_predictions_for_random_targets_are_near_mean():
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(200, 5)), rng.normal(size=200)
    assert HybridGARegressor(random_state=0).fit(X, y).predict(X).std() < 0.25
    probabilities = HybridGAClassifier(random_state=0).fit(X, y > 0.8).predict_proba(X)[:, 1]
    assert np.abs(probabilities - (y > 0.8).mean()).mean() < 0.08


def test_seeded_fit_does_not_depend_on_n_jobs():
    X, y = make_friedman1(3000, 5, random_state=0)
    serial, parallel = (
        HybridGARegressor(decay=0.1, generations=1, n_jobs=n_jobs, random_state=0).fit(X, y)
        for n_jobs in (1, 2)
    )
    np.testing.assert_array_equal(
        serial.predict(X), pickle.loads(pickle.dumps(parallel)).predict(X)
    )
    assert serial.score(X, y) > 0.99


def test_zero_max_time_returns_usable_model():
    X, y = make_friedman1(200, 5, random_state=0)
    model = HybridGARegressor(max_time=0, n_jobs=1, random_state=0).fit(X, y)
    assert (model.run_.stop_reason, model.run_.evaluations) == ("max_time", 1)
    assert model.score(X, y) > 0.3


def test_configure_receives_toolbox():
    toolboxes = []
    model = HybridGARegressor(3, decay=1, generations=1, configure=toolboxes.append)
    model.fit(*problems.surface(1, random_state=0))
    assert [toolbox.layout.hidden for toolbox in toolboxes] == [3]


@pytest.mark.parametrize("settings", [{"hidden": 0}, {"decay": -1}, {"preset": "paper"}])
def test_invalid_parameter_is_rejected_by_name(settings):
    with pytest.raises(ValueError, match=next(iter(settings))):
        HybridGARegressor(**settings).fit(*problems.surface(1))


def test_validation_selects_periodic_network_for_two_spirals():
    X, y = problems.two_spirals()
    model = HybridGAClassifier(random_state=0).fit(X, y)
    assert model.score(X, y) == 1
    midpoints = (X[2:] + X[:-2]) / 2
    assert model.score(midpoints, y[2:]) > 0.8


def test_classifier_generalizes_parity_to_unseen_rows():
    X, y = problems.parity(8)
    train, test = np.split(np.random.default_rng(0).permutation(256), [220])
    model = HybridGAClassifier(hidden=10, random_state=0).fit(X[train], y[train])
    assert model.score(X[test], y[test]) > 0.95


@pytest.mark.parametrize("has_equal_labels", [True, False], ids=["repeats", "matched pairs"])
def test_classifier_is_not_overconfident_on_near_duplicate_rows(has_equal_labels, rng):
    subjects = np.repeat(np.arange(500), 2)
    X = rng.normal(size=(500, 3))[subjects] + 0.02 * rng.normal(size=(1000, 3))
    y = (rng.random(500) < 0.5)[subjects] if has_equal_labels else np.arange(1000) % 2
    model = HybridGAClassifier(random_state=0).fit(X[:160], y[:160])
    assert log_loss(y[160:], model.predict_proba(X[160:])) < 0.8


def test_regressor_continues_linear_trend_and_stays_bounded(rng):
    X = rng.uniform(0, 10, (200, 1))
    model = HybridGARegressor(8, decay=0.1, generations=1, random_state=0)
    model.fit(X, 3 * X[:, 0] + 0.2 * rng.normal(size=200))
    assert model.predict([[-10], [20]]) == pytest.approx([-30, 60], rel=0.2)
    assert model.predict([[1e9]])[0] < 100


@pytest.mark.parametrize("parameters", [{"hidden": 10**6}, {"population_size": 900_000}])
def test_oversized_parameter_is_rejected_by_name(parameters, rng):
    X = rng.normal(size=(60, 8))
    with pytest.raises(ValueError, match=next(iter(parameters))):
        HybridGARegressor(**parameters).fit(X, X[:, 0])
