"""Coverage and width of prediction intervals, and the estimates for unseen labels."""

import warnings

import numpy as np
import pandas as pd
import pytest
from sklearn.model_selection import GroupKFold

import deap_nn
from deap_nn.support.json_envelope import read_document


@pytest.fixture
def regressor(make_estimator):
    return make_estimator("EvolvedEnsembleRegressor")


def compute_coverage(model, X, y, coverage=0.9):
    lower, upper = model.predict_interval(X, coverage).T
    return np.mean((lower <= y) & (y <= upper))


def compute_widths(model, X):
    return np.diff(model.predict_interval(X))[:, 0]


def simulate_growth(rng, subject_count):
    """Return a table of 10 days per subject, and weights whose growth rate differs by subject."""
    subjects, days = np.divmod(np.arange(10 * subject_count), 10)
    rates, attributes = rng.normal([[0.15], [0]], [[0.04], [1]], (2, subject_count))
    X = pd.DataFrame({"day": days, "animal": [f"a{subject}" for subject in subjects]})
    y = 40 * np.exp(rates[subjects] * days) + rng.normal(size=len(X))
    return X.assign(attribute=attributes[subjects]), y


@pytest.mark.parametrize(
    "select_noisy_rows",
    [lambda X: X.flag, lambda X: X.number > 0.8, lambda X: X.label.isin(["b", "e"])],
    ids=["binary", "numeric", "label"],
)
def test_width_follows_noise_of_subgroup(regressor, rng, select_noisy_rows):
    X = pd.DataFrame(rng.normal(size=(3000, 2)), columns=["signal", "number"])
    X = X.assign(flag=rng.random(3000) < 0.2, label=rng.choice(list("abcdefgh"), 3000))
    is_noisy = select_noisy_rows(X)
    y = X.signal + np.where(is_noisy, 2, 0.2) * rng.normal(size=3000)
    regressor.fit(X[:800], y[:800])
    for rows in (is_noisy & (X.index >= 800), ~is_noisy & (X.index >= 800)):
        assert 0.82 < compute_coverage(regressor, X[rows], y[rows]) < 0.97


def test_width_follows_noise_of_high_cardinality_label(regressor, rng):
    stores = rng.integers(120, size=4000)
    X = pd.DataFrame({"store": [f"s{store}" for store in stores], "x": rng.normal(size=4000)})
    y = X.x + np.where(stores < 30, 2, 0.2) * rng.normal(size=4000)
    regressor.fit(X[:2500], y[:2500])
    rows = (stores < 30) & (X.index >= 2500)
    assert compute_coverage(regressor, X[rows], y[rows]) > 0.8


def test_width_is_nearly_constant_for_constant_noise(regressor, rng):
    X = rng.normal(size=(1400, 6))
    y = X[:, 0] + rng.normal(size=1400)
    widths = compute_widths(regressor.fit(X[:400], y[:400]), X[400:])
    assert np.quantile(widths, [0.05, 0.95]) == pytest.approx(3.3, rel=0.2)


def test_coverage_above_resolution_of_small_table_is_met(regressor, rng):
    X = rng.normal(size=(4000, 2))
    y = X[:, 0] + rng.standard_t(3, size=4000)
    assert compute_coverage(regressor.fit(X[:25], y[:25]), X[25:], y[25:], 0.999) > 0.995


@pytest.mark.parametrize(("constant", "changed"), [(0.1, 0.2), (0, 1), ("steel", "brass")])
def test_interval_widens_when_constant_column_changes(regressor, rng, constant, changed):
    X = pd.DataFrame({"x": rng.normal(size=200), "setting": constant})
    y = X.x + 0.1 * rng.normal(size=200)
    regressor.fit(X, y)
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        assert compute_coverage(regressor, X.assign(setting=changed), y + 2) > 0.9
    assert np.median(compute_widths(regressor, X)) < 0.6


def test_float32_rounding_of_constant_column_is_not_a_change(regressor, rng):
    X = np.c_[rng.normal(size=100), np.full(100, 0.1)]
    regressor.fit(X, X[:, 0] + 0.1 * rng.normal(size=100))
    assert np.median(compute_widths(regressor, X.astype(np.float32))) < 0.6


@pytest.mark.parametrize("shape", ["diagonal", "ring"])
def test_interval_covers_rows_far_from_joint_distribution(regressor, rng, shape):
    angles = rng.uniform(0, 2 * np.pi, 300)
    if shape == "ring":
        X, X_new = 3 * np.c_[np.cos(angles), np.sin(angles)], rng.uniform(-1, 1, (100, 2))
    else:
        X, X_new = np.c_[angles, angles] - 3, rng.uniform(1, 2, (100, 2)) * [1, -1]
    X += 0.1 * rng.normal(size=X.shape)
    y, y_new = (rows.sum(axis=1) + 0.3 * (rows**2).sum(axis=1) for rows in (X, X_new))
    regressor.fit(X, y + 0.1 * rng.normal(size=300))
    assert compute_coverage(regressor, X_new, y_new) > 0.9
    assert np.median(compute_widths(regressor, X)) < compute_widths(regressor, X_new).min() / 3


@pytest.mark.parametrize("sentinel_count", [0, 1, 20])
def test_interval_widens_with_distance_beyond_range(regressor, rng, sentinel_count):
    X = rng.uniform(0, 10, (200, 1))
    y = X[:, 0] + 0.1 * rng.normal(size=200)
    X[:sentinel_count], y[:sentinel_count] = -9999, 5
    X_new = np.array([[5.0], [12], [-20], [100]])
    assert (np.diff(compute_widths(regressor.fit(X, y), X_new)) > 0).all()
    assert compute_coverage(regressor, X_new[1:], X_new[1:, 0]) == 1


@pytest.mark.parametrize("distribution", ["lognormal", "poisson"])
def test_lower_end_is_nonnegative_for_multiplicative_noise(regressor, rng, distribution):
    X = rng.normal(size=(2400, 2))
    y = rng.lognormal(X[:, 0]) if distribution == "lognormal" else rng.poisson(np.exp(X[:, 0]))
    regressor.fit(X[:400], y[:400])
    assert regressor.predict_interval(3 * X, 0.99).min() >= 0
    assert 0.85 < compute_coverage(regressor, X[400:], y[400:]) < 0.96


def test_lower_end_can_be_negative_for_positive_target_with_additive_noise(regressor, rng):
    X = rng.uniform(1, 10, (200, 1))
    regressor.fit(X, X[:, 0] + 0.1 * rng.normal(size=200))
    assert regressor.predict_interval([[-5]])[0, 0] < -5


@pytest.mark.parametrize("factor", [1e-9, 1e9])
def test_coverage_is_independent_of_units(regressor, rng, factor):
    X = rng.normal(size=(2300, 2))
    X, y = X / factor, factor * (X[:, 0] + np.exp(X[:, 1] / 2) * rng.normal(size=2300))
    assert 0.85 < compute_coverage(regressor.fit(X[:300], y[:300]), X[300:], y[300:]) < 0.95


@pytest.mark.parametrize("subject_count", [40, 120])
@pytest.mark.parametrize("columns", [["day", "animal"], ["day", "animal", "attribute"]], ids=len)
def test_unseen_subjects_are_covered_and_reported(regressor, rng, subject_count, columns):
    (X, y), split = simulate_growth(rng, subject_count + 200), 10 * subject_count
    with pytest.warns(UserWarning, match="'animal'.*groups="):
        regressor.fit(X[columns][:split], y[:split])
    X_new, y_new = X[columns][split:], y[split:]
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        assert 0.78 < compute_coverage(regressor, X_new, y_new) < 0.98
        error = np.sqrt(np.mean((regressor.predict(X_new) - y_new) ** 2))
    assert regressor.oof_metrics_["rmse_unseen_labels"] == pytest.approx(error, rel=0.3)


def test_classifier_reports_accuracy_for_unseen_subjects(make_estimator, rng):
    X, _ = simulate_growth(rng, 40)
    with pytest.warns(UserWarning, match="'animal'.*groups="):
        model = make_estimator("EvolvedEnsembleClassifier").fit(
            X[["day", "animal"]], X.attribute > 0
        )
    assert model.oof_metrics_["accuracy_unseen_labels"] < 0.75 < model.oof_score_


@pytest.mark.parametrize("argument", ["groups", "cv"])
def test_validation_by_subject_covers_unseen_subjects_without_warning(regressor, rng, argument):
    X, y = simulate_growth(rng, 240)
    groups = X.animal[:400]
    if argument == "cv":
        regressor.set_params(cv=list(GroupKFold(3).split(groups, groups=groups)))
    with warnings.catch_warnings(action="error"):
        regressor.fit(X[:400], y[:400], groups=groups if argument == "groups" else None)
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        assert compute_coverage(regressor, X[400:], y[400:]) > 0.78


@pytest.mark.parametrize(("label_count", "effect"), [(3, 3), (12, 3), (16, 3), (50, 0)])
def test_ordinary_category_causes_no_warning(regressor, rng, label_count, effect):
    labels = rng.integers(label_count, size=600)
    X = pd.DataFrame({"kind": [f"k{label}" for label in labels], "x": rng.normal(size=600)})
    y = X.x + effect * rng.normal(size=label_count)[labels] + 0.3 * rng.normal(size=600)
    with warnings.catch_warnings(action="error"):
        metrics = regressor.fit(X, y).oof_metrics_
    assert ("rmse_unseen_labels" in metrics) == (label_count == 16)


def test_stored_intervals_contain_no_value_of_a_single_row(regressor, rng, tmp_path):
    X = rng.lognormal(size=(200, 3))
    X[0, 0] = -9999
    y = X[:, 1] + X[:, 2] * rng.normal(size=200)
    deap_nn.save(regressor.fit(X, y), tmp_path / "model.json")
    pending, numbers = [read_document(tmp_path / "model.json", "model")["assessment"]], []
    while pending:
        if isinstance(node := pending.pop(), dict | list):
            pending += node.values() if isinstance(node, dict) else node
        elif isinstance(node, float | np.ndarray):
            numbers += np.ravel(node).tolist()
    assert len(numbers) < 400
    assert not np.isin(numbers, np.c_[X, y, regressor.oof_prediction_]).any()
    loaded = deap_nn.load(tmp_path / "model.json")
    np.testing.assert_array_equal(loaded.predict_interval(2 * X), regressor.predict_interval(2 * X))
