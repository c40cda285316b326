import pytest

import deap_nn


def reduce_flop_budget(toolbox):
    """Shorten each network's training, since these tests fit hundreds of models."""
    toolbox.fitness.flop_budget = 5e7


SMALL_SEARCH = {
    "effort": 0.01,
    "population_size": 3,
    "generations": 0,
    "cv": 3,
    "configure": reduce_flop_budget,
}
SMALL_BUDGETS = {
    "HybridGA": {"hidden": 8, "population_size": 2, "generations": 1},
    "EvolvedNetwork": SMALL_SEARCH,
    "EvolvedEnsemble": SMALL_SEARCH | {"pool_size": 3},
    "Formula": {"population_size": 10, "generations": 1},
    "Blend": {},
}


@pytest.fixture
def make_estimator():
    """Return a factory of estimators with a small budget: `make_estimator("FormulaRegressor")`.

    An ensemble gets an explicit combiner, so the linear baseline never replaces its pool. Pass
    `combiner=None` to test that baseline.
    """

    def create_estimator(name, **parameters):
        family = name.removesuffix("Regressor").removesuffix("Classifier")
        defaults = SMALL_BUDGETS[family] | {"random_state": 0, "n_jobs": 1}
        if family == "EvolvedEnsemble":
            defaults["combiner"] = create_estimator(name.replace(family, "Formula"))
        return getattr(deap_nn, name)(**(defaults | parameters))

    return create_estimator


@pytest.fixture(params=SMALL_BUDGETS)
def family(request):
    """The class name of each estimator, without "Regressor" or "Classifier"."""
    return request.param


@pytest.fixture(params=["EvolvedEnsemble", "EvolvedNetwork"])
def pool_family(request):
    """The families that train a pool, and have out-of-fold estimates."""
    return request.param
