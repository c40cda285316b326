"""Out-of-fold estimates on noise, duplicated rows, groups and custom splitters."""

import numpy as np
import pytest
from sklearn.model_selection import GroupKFold, LeaveOneOut, PredefinedSplit
from sklearn.neighbors import KNeighborsRegressor

import deap_nn

REGRESSOR = "EvolvedEnsembleRegressor"


def make_clustered_noise(rng):
    """Return 20 clusters of 6 similar rows, a random target per cluster, and the cluster indices.

    The clusters are too diffuse to be detected as duplicates.
    """
    groups = np.repeat(np.arange(20), 6)
    X = rng.normal(size=(20, 5))[groups] + 0.35 * rng.normal(size=(120, 5))
    return X, rng.normal(size=20)[groups], groups


def test_random_targets_give_chance_oof_score_and_nearly_constant_predictions(pool_family, rng):
    X = rng.normal(size=(400, 6))
    regressor, classifier = (
        getattr(deap_nn, pool_family + task)(effort=0.2, generations=0, random_state=0)
        for task in ("Regressor", "Classifier")
    )
    regressor.fit(X[:150], rng.normal(size=150))
    assert -0.1 < regressor.oof_score_ < 0.08
    assert regressor.predict(X[150:]).std() < 0.3
    classifier.fit(X[:150], np.arange(150) % 2)
    assert classifier.oof_score_ < 0.63
    assert classifier.oof_metrics_["log_loss"] == pytest.approx(np.log(2), abs=0.02)
    assert np.abs(classifier.predict_proba(X[150:]) - 0.5).mean() < 0.12


def test_column_selection_on_wide_noise_table_does_not_inflate_oof_score(make_estimator):
    scores = []
    for seed in range(4):
        rng = np.random.default_rng(seed)
        model = make_estimator(REGRESSOR, effort=0.3, population_size=5, random_state=seed)
        scores.append(model.fit(rng.normal(size=(60, 600)), rng.normal(size=60)).oof_score_)
    assert np.mean(scores) < 0.04


@pytest.mark.parametrize(("column_count", "slope"), [(5, 0), (100, 2)])
def test_leave_one_out_does_not_leak_targets(rng, column_count, slope):
    X = rng.normal(size=(35, column_count))
    model = deap_nn.EvolvedEnsembleRegressor(cv=LeaveOneOut(), effort=0.3, random_state=0)
    assert model.fit(X, slope * X[:, 0] + rng.normal(size=35)).oof_error_ > 0.6


@pytest.mark.parametrize(
    ("rows", "jitter"),
    [
        (np.tile(np.arange(80), 3), 0),
        (np.tile(np.arange(80), 3), 1e-3),
        (np.r_[:80, np.tile(np.arange(15), 6)], 0),
        (np.random.default_rng(0).integers(80, size=160), 0),
    ],
    ids=["all rows", "jittered", "some rows", "bootstrap"],
)
def test_duplicated_rows_do_not_cause_overfitting_or_undercoverage(
    make_estimator, rng, rows, jitter
):
    X = rng.normal(size=(1080, 4))
    y = X[:, 0] + rng.normal(size=1080)
    X_train, X_test, y_test = X[rows] + jitter * rng.normal(size=(len(rows), 4)), X[80:], y[80:]
    regressor = make_estimator(REGRESSOR).fit(X_train, y[rows])
    lower, upper = regressor.predict_interval(X_test).T
    assert regressor.score(X_test, y_test) > 0.25
    assert np.mean((lower <= y_test) & (y_test <= upper)) > 0.8
    classifier = make_estimator("EvolvedEnsembleClassifier").fit(X_train, y[rows] > 0)
    assert classifier.oof_score_ < classifier.score(X_test, y_test > 0) + 0.15


def test_duplicates_with_row_number_column_do_not_lower_oof_error(make_estimator, rng):
    X = rng.normal(size=(50, 3))
    y = X[:, 0] + rng.normal(size=50)
    table = np.c_[np.repeat(X, 4, axis=0), np.arange(200)]
    assert make_estimator(REGRESSOR).fit(table, np.repeat(y, 4)).oof_error_ > 0.8


@pytest.mark.parametrize("cv", [None, GroupKFold(3)])
def test_groups_prevent_leakage_between_similar_rows(make_estimator, rng, cv):
    X, y, groups = make_clustered_noise(rng)
    assert make_estimator(REGRESSOR).fit(X, y).oof_score_ > 0.5
    assert make_estimator(REGRESSOR, cv=cv).fit(X, y, groups=groups).oof_score_ < 0.3


def test_sklearn_combiner_is_validated_on_grouped_folds(make_estimator, rng):
    groups = np.arange(100) // 5
    X = rng.normal(size=(20, 3))[groups] + 1e-3 * rng.normal(size=(100, 3))
    model = make_estimator(REGRESSOR, combiner=KNeighborsRegressor(2))
    assert model.fit(X, rng.normal(size=20)[groups], groups=groups).oof_score_ < 0.4


@pytest.mark.filterwarnings("ignore:The target")
def test_oof_error_and_importances_include_rare_large_effect(make_estimator, rng):
    X = np.c_[rng.normal(size=(1000, 2)), np.arange(1000) < 4]
    y = X @ [1, 0, 50]
    assert make_estimator(REGRESSOR).fit(X, y).feature_importances_[2] > 0.5
    assert make_estimator(REGRESSOR).fit(X[:, :2], y).oof_error_ > 3


def test_splitter_receives_all_rows_including_those_of_zero_weight(make_estimator, rng):
    X, received_tables = rng.normal(size=(60, 2)), []

    class RecordingSplitter(PredefinedSplit):
        def split(self, X=None, y=None, groups=None):
            received_tables.append(X)
            return super().split()

    model = make_estimator(REGRESSOR, cv=RecordingSplitter(np.arange(60) % 3))
    model.fit(X, X[:, 0], np.arange(60) > 0)
    np.testing.assert_array_equal(received_tables, [X])
