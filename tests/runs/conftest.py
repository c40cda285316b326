from functools import partial

import numpy as np
import pytest

import deap_nn
from deap_nn import ensemble, hybrid, structure
from deap_nn.networks import Adam

ROWS = np.random.default_rng(0).random((48, 3))
TARGET = np.sin(4 * ROWS[:, 0]) + ROWS[:, 1] * ROWS[:, 2]
RANDOM_BITS = np.random.default_rng(1).integers(2, size=48)

TOOLBOXES = {
    "hybrid paper": lambda X: hybrid.toolbox(X, RANDOM_BITS, 2, preset="paper", random_state=0),
    "hybrid tuned": lambda X: hybrid.toolbox(X, TARGET, 2, steps=3, random_state=0),
    "standard": lambda X: hybrid.standard_toolbox(X, RANDOM_BITS, 2, code="real", random_state=0),
    "structure": lambda X: structure.toolbox(
        X, TARGET, cv=2, with_size=True, max_neurons=4, trainer=Adam(5), random_state=0
    ),
    "formula paper": lambda X: ensemble.toolbox(X, TARGET, preset="paper", random_state=0),
    "formula tuned": lambda X: ensemble.toolbox(X, TARGET, functions=["sub"], random_state=0),
    "blend": lambda X: ensemble.blend_toolbox(X, TARGET, "ga2", random_state=0),
}

SETTINGS = {
    "Blend": {"method": "gasen"},
    "EvolvedEnsemble": {"pool_size": 2, "max_neurons": 3, "cv": 2},
    "EvolvedNetwork": {"max_neurons": 3, "cv": 2},
    "Formula": {},
    "HybridGA": {"hidden": 2},
}


@pytest.fixture
def X():
    return ROWS


@pytest.fixture
def target():
    return TARGET


@pytest.fixture(params=TOOLBOXES)
def make_toolbox(request):
    return lambda X=ROWS: TOOLBOXES[request.param](X)


@pytest.fixture
def toolboxes():
    return {name: factory(ROWS) for name, factory in TOOLBOXES.items()}


def create_estimator_case(name):
    family = name.removesuffix("Regressor").removesuffix("Classifier")
    small_budget = {"population_size": 4, "generations": 1, "n_jobs": 1, "random_state": 0}
    factory = partial(getattr(deap_nn, name), **small_budget, **SETTINGS[family])
    return factory, TARGET if name.endswith("Regressor") else TARGET > 0.7


@pytest.fixture(params=deap_nn.estimators.__all__)
def estimator_case(request):
    """A factory of small estimators of one class, and a target for them."""
    return create_estimator_case(request.param)


@pytest.fixture
def estimator_cases():
    return {name: create_estimator_case(name) for name in deap_nn.estimators.__all__}


@pytest.fixture
def predict_rows():
    """Return a function that gives a model's predictions for ROWS as a list."""
    return lambda model: getattr(model, "predict_proba", model.predict)(ROWS).tolist()


@pytest.fixture
def summarize_run():
    """Return a function that gives the state of a run, without timings, as nested lists."""

    def summarize(run):
        individuals = [run.best, *run.population, *(run.halloffame or [])]
        return (
            [
                ([getattr(gene, "value", getattr(gene, "name", gene)) for gene in individual])
                for individual in individuals
            ],
            [individual.fitness.values for individual in individuals],
            [
                {key: np.asarray(value).tolist() for key, value in row.items() if key != "seconds"}
                for row in run.logbook
            ],
            (run.generation, run.evaluations, run.improved_at, run.stop_reason),
        )

    return summarize


@pytest.fixture
def path(tmp_path):
    return tmp_path / "checkpoint.json"
