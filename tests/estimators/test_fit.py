"""What `fit` does for every estimator: state, subclasses, seeds and floating-point settings."""

import numpy as np
import pandas as pd
import pytest

import deap_nn
from deap_nn.estimators.config import Stage
from deap_nn.support.deadline import Deadline

X = np.random.default_rng(0).normal(size=(60, 3))
Y = np.sin(2 * X[:, 0]) + X[:, 1]


def test_refit_discards_state_of_previous_fit(make_estimator, family):
    initial_parameters = {"method": "ga2", "generations": 1} if family == "Blend" else {}
    model = make_estimator(family + "Regressor", **initial_parameters)
    model.fit(pd.DataFrame(X[:, :2], columns=["a", "b"]), np.exp(X[:, :2]))
    expected = make_estimator(family + "Regressor").fit(X, X[:, 0])
    model.set_params(**expected.get_params(deep=False)).fit(X, X[:, 0])
    assert vars(model).keys() == vars(expected).keys()
    np.testing.assert_array_equal(model.predict(X), expected.predict(X))


def test_subclass_with_different_parameters_fits():
    class AnnotatedRegressor(deap_nn.EvolvedEnsembleRegressor):
        def __init__(self, annotation=""):
            super().__init__(effort=0.01, random_state=0)
            self.annotation = annotation

    assert AnnotatedRegressor().fit(X, X[:, 0]).score(X, X[:, 0]) > 0.9


def test_attribute_that_subclass_sets_before_base_fit_is_preserved():
    class CenteredRegressor(deap_nn.BlendRegressor):
        def fit(self, X, y):
            self.mean_ = y.mean()
            return super().fit(X, y - self.mean_)

    assert CenteredRegressor().fit(X, Y).mean_ == Y.mean()


def test_no_op_configure_changes_neither_generations_nor_model(pool_family):
    estimator_class = getattr(deap_nn, pool_family + "Regressor")
    expected, actual = (
        estimator_class(effort=0.01, configure=configure, n_jobs=1, random_state=0).fit(X, Y)
        for configure in (None, lambda toolbox: None)
    )
    assert actual.run_.generation == expected.run_.generation
    assert actual.run_.evaluations == expected.run_.evaluations
    np.testing.assert_array_equal(actual.predict(X), expected.predict(X))


@pytest.mark.parametrize("task", ["Regressor", "Classifier"])
def test_fit_and_predict_succeed_when_numpy_raises_on_all_errors(make_estimator, family, task):
    y = Y if task == "Regressor" else X[:, 0] > 0
    with np.errstate(all="raise"):
        assert make_estimator(family + task).fit(X, y).score(X, y) > 0.5
        assert set(np.geterr().values()) == {"raise"}


def test_stage_seed_depends_only_on_root_seed_and_stage_names():
    def create_root(entropy):
        return Stage(np.random.SeedSequence(entropy), Deadline(), store=None)

    root, expected = create_root(1), create_root(1).spawn("pool").create_rng().random()
    other_stages = [root, root.spawn("folds"), root.spawn("folds").spawn("pool")]
    other_stages.append(create_root(2).spawn("pool"))
    assert len({expected, *(stage.create_rng().random() for stage in other_stages)}) == 5
    assert root.spawn("pool", 0.5).create_rng().random() == expected


def test_random_draws_of_structure_search_do_not_affect_later_stages(make_estimator):
    # With a population of 3, all structures are the preset's, and only the draws differ.
    expected, actual = (
        make_estimator("EvolvedEnsembleRegressor", configure=configure).fit(X, Y)
        for configure in (None, lambda toolbox: toolbox.rng.random(1000))
    )
    assert list(map(str, actual.combiner_.run_.population)) == list(
        map(str, expected.combiner_.run_.population)
    )
    np.testing.assert_array_equal(actual.predict_interval(X), expected.predict_interval(X))
