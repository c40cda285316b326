"""Compatibility with scikit-learn's checks, meta-estimators and inspection tools."""

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from sklearn.datasets import load_iris, make_friedman1
from sklearn.ensemble import StackingClassifier, StackingRegressor
from sklearn.inspection import PartialDependenceDisplay, permutation_importance
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import GridSearchCV
from sklearn.neighbors import KNeighborsClassifier, KNeighborsRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import SVC
from sklearn.utils.estimator_checks import check_dataframe_column_names_consistency, check_estimator

EXPECTED_FAILURES = {
    f"check_sample_weight_equivalence_on_{matrix_format}_data": (
        "Weights are relative and folds are random, so weighting a row differs from repeating it."
    )
    for matrix_format in ("dense", "sparse")
}


@pytest.mark.parametrize("task", ["Regressor", "Classifier"])
def test_estimator_passes_sklearn_checks(make_estimator, family, task):
    estimator = make_estimator(family + task)
    results = check_estimator(
        estimator, expected_failed_checks=EXPECTED_FAILURES, on_fail=None, on_skip=None
    )
    assert len(results) > 45
    assert [result for result in results if result["status"] == "failed"] == []
    check_dataframe_column_names_consistency(family + task, estimator)


def test_estimator_works_with_grid_search_and_inspection_tools(make_estimator, family):
    X = pd.DataFrame(np.random.default_rng(0).normal(size=(80, 3)), columns=["a", "b", "c"])
    y = 2 * X.b
    pipeline = make_pipeline(StandardScaler(), make_estimator(family + "Regressor"))
    search = GridSearchCV(pipeline, {f"{pipeline.steps[1][0]}__random_state": [0, 1]}, cv=2).fit(
        X, y
    )
    assert search.best_score_ > 0.9
    assert (
        permutation_importance(search, X, y, n_repeats=2, random_state=0).importances_mean.argmax()
        == 1
    )
    model = make_estimator(family + "Classifier").fit(X, y > 0)
    display = PartialDependenceDisplay.from_estimator(
        model, X, ["b"], grid_resolution=4, ax=Figure().subplots()
    )
    curve = display.pd_results[0].average[0]
    assert curve[0] < 0.3 < 0.7 < curve[-1]


@pytest.mark.parametrize("passthrough", [False, True])
def test_formula_as_final_estimator_matches_best_stacked_regressor(make_estimator, passthrough):
    X, y = make_friedman1(600, 5, random_state=0)
    models = [("ridge", Ridge()), ("neighbors", KNeighborsRegressor())]
    stack = StackingRegressor(
        models, make_estimator("FormulaRegressor"), passthrough=passthrough
    ).fit(X[:300], y[:300])
    assert (
        stack.score(X[300:], y[300:])
        > max(model.score(X[300:], y[300:]) for model in stack.estimators_) - 0.005
    )
    assert stack.final_estimator_.formula_.names[:2] == ("x0", "x1")


@pytest.mark.parametrize("n_classes", [2, 3])
@pytest.mark.parametrize("passthrough", [False, True])
def test_formula_as_final_estimator_groups_class_scores_by_model(
    make_estimator, n_classes, passthrough
):
    X, y = load_iris(return_X_y=True)
    X, y = X[y >= 3 - n_classes], y[y >= 3 - n_classes]
    models = [
        ("linear", LogisticRegression(max_iter=500)),
        ("svm", SVC()),
        ("neighbors", KNeighborsClassifier()),
    ]
    stack = StackingClassifier(
        models, make_estimator("FormulaClassifier"), passthrough=passthrough
    ).fit(X[::2], y[::2])
    names = ("x0", "x1", "x2") if n_classes == 2 else ("x0..x2", "x3..x5", "x6..x8")
    assert stack.final_estimator_.formula_.names == names + ("linear(all columns)",) * passthrough
    assert stack.score(X[1::2], y[1::2]) >= 0.9
    probabilities = stack.final_estimator_.pool_[0].predict(stack.transform(X))
    np.testing.assert_allclose(probabilities, stack.estimators_[0].predict_proba(X), atol=0.003)
