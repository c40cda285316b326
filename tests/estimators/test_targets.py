"""Validation of `y` in `fit` and `score`."""

import datetime
import enum
import uuid

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from numpy.testing import assert_array_equal
from sklearn.metrics import r2_score

import deap_nn

pytestmark = pytest.mark.filterwarnings("error")

X = np.random.default_rng(0).normal(size=(60, 2))
CODES = (X[:, 0] > 0).astype(int)
WEIGHTS = np.arange(60) >= 3
BUDGET = {"hidden": 3, "population_size": 2, "generations": 0, "n_jobs": 1, "random_state": 0}
Grade = enum.Enum("Grade", ["LOW", "HIGH"])


def make_regressor():
    return deap_nn.HybridGARegressor(**BUDGET)


def make_classifier(**parameters):
    return deap_nn.HybridGAClassifier(**BUDGET, **parameters)


@pytest.mark.parametrize("invalid_value", [np.nan, np.inf])
@pytest.mark.parametrize(
    ("make_estimator", "y"),
    [
        (make_regressor, X[:, 0]),
        (make_regressor, X),
        (make_classifier, 1.0 * CODES),
        (make_classifier, np.array(["no", "yes"], dtype=object)[CODES]),
    ],
)
def test_fit_and_score_ignore_invalid_targets_of_zero_weight(make_estimator, y, invalid_value):
    invalid_y = y.copy()
    invalid_y[:3] = invalid_value
    expected = make_estimator().fit(X, y, WEIGHTS)
    actual = make_estimator().fit(X, invalid_y, WEIGHTS)
    assert actual.score(X, invalid_y, WEIGHTS) == pytest.approx(expected.score(X[3:], y[3:]), 1e-3)
    with pytest.raises(ValueError, match=r"(missing \(NaN\)|infinity) in row 2"):
        actual.fit(X, invalid_y, np.arange(60) >= 2)


def test_score_averages_outputs_over_their_measured_rows():
    y = X.copy()
    y[:20, 1] = np.nan
    model = make_regressor().fit(X, y)
    predictions = model.predict(X)
    scores = r2_score(y[:, 0], predictions[:, 0]), r2_score(y[20:, 1], predictions[20:, 1])
    assert model.score(X, np.ma.masked_invalid(y)) == pytest.approx(np.mean(scores))
    assert model.score(X[:20], y[:20]) == r2_score(y[:20, 0], predictions[:20, 0])
    with pytest.raises(ValueError, match="2 outputs; got 1"):
        model.score(X, y[:, 0])


@pytest.mark.parametrize(
    ("make_estimator", "y"),
    [
        (make_regressor, np.ma.masked_equal([1.5, -999, 2.5, 3.5], -999)),
        (make_classifier, np.ma.masked_equal([0, -1, 1, 1], -1)),
        (make_classifier, ["a", np.nan, "b", "b"]),
        (make_classifier, np.array(["2020", "NaT", "2021", "2021"], dtype="M8[D]")),
        (make_classifier, pa.chunked_array([["a", None, "b", "b"]]).dictionary_encode()),
    ],
)
def test_fit_rejects_missing_target_in_any_container(make_estimator, y):
    with pytest.raises(ValueError, match=r"missing .* row 1"):
        make_estimator().fit(np.eye(4), y)


@pytest.mark.parametrize(
    "classes",
    [
        [pd.Interval(0, 1), pd.Interval(1, 2)],
        [uuid.UUID(int=1), uuid.UUID(int=2)],
        [datetime.date(2020, 1, 1), datetime.date(2021, 1, 1)],
        list(Grade),
    ],
)
def test_classifier_converts_object_labels_to_text(classes, tmp_path):
    y = pd.Series([classes[code] for code in CODES])
    model = make_classifier(class_weight={classes[0]: 1, classes[1]: 2}).fit(X, y)
    assert set(model.classes_) == set(map(str, classes))
    assert model.score(X, y) > 0.9
    deap_nn.save(model.set_params(class_weight=None), tmp_path / "model.json")
    assert_array_equal(deap_nn.load(tmp_path / "model.json").predict(X), model.predict(X))


@pytest.mark.parametrize("variant", ["caf\u00e9\t", "\ufeffcaf\u00e9", "cafe\u0301"])
def test_classifier_merges_labels_that_differ_invisibly(variant):
    y = np.array([" tea", "caf\u00e9"], dtype=object)[CODES]
    variant_y = y.copy()
    variant_y[np.flatnonzero(CODES)[:2]] = variant
    model = make_classifier().fit(X, variant_y)
    assert model.classes_.tolist() == [" tea", "caf\u00e9"]
    assert model.score(X, variant_y) == model.score(X, y)


def test_classifier_warns_about_labels_that_differ_in_case():
    with pytest.warns(UserWarning, match=r"\['Ill', 'ill'\]"):
        make_classifier().fit(X, np.array(["Ill", "ill"])[CODES])


@pytest.mark.parametrize(
    ("y", "message"),
    [
        (np.arange(60) % 3 / 2, "continuous values, such as 0.5.*regressor"),
        (7 * np.arange(60), "60 classes in 60 rows.*regressor"),
        (np.arange(3003) % 1001, "1,001 classes; the limit is 1,000"),
        (np.arange(300_000) % 1000, "y has 300,000 rows and 1,000 classes"),
    ],
)
def test_classifier_rejects_regression_target_and_too_many_classes(y, message):
    with pytest.raises(ValueError, match=message):
        make_classifier().fit(np.zeros((len(y), 1)), y)
