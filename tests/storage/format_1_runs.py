"""The toolboxes and fits whose checkpoints release 0.1.0 wrote to format_1/checkpoints/.

Each entry is a function of `(generations, checkpoint)` that returns the `Run`.
"""

import random
from functools import partial

import numpy as np
import pandas as pd
from deap import base, tools

import deap_nn
from deap_nn import ensemble, hybrid, structure
from deap_nn.evolution import FitnessMax, Genome

X = np.random.default_rng(0).random((40, 3)).round(2)
Y = (np.sin(4 * X[:, 0]) + X[:, 1] * X[:, 2]).round(3)
BITS = np.random.default_rng(1).integers(2, size=40)
FRAME = pd.DataFrame(
    {
        "a": np.where(np.arange(40) % 7, X[:, 0], np.nan),
        "kind": list("uv") * 20,
        "b": X[:, 1],
    }
)
DATED_FRAME = FRAME.assign(day=pd.date_range("2020-01-01", periods=40, freq="23D"))


def count_ones(individual):
    return (sum(individual),)


def make_bit_toolbox():
    random.seed(0)
    toolbox = base.Toolbox()
    toolbox.register("individual", lambda: Genome(random.choices([0, 1], k=30), FitnessMax))
    toolbox.register("population", tools.initRepeat, list, toolbox.individual)
    toolbox.register("evaluate", count_ones)
    toolbox.register("mate", tools.cxTwoPoint)
    toolbox.register("mutate", tools.mutFlipBit, indpb=0.05)
    toolbox.register("select", tools.selTournament, tournsize=2)
    return toolbox


def run_toolbox(make_toolbox, generations, checkpoint):
    return deap_nn.evolve(make_toolbox(), 4, generations, checkpoint=checkpoint)


def fit_estimator(class_name, parameters, table, y, generations, checkpoint):
    parameters = {"population_size": 4, "n_jobs": 1, "random_state": 0} | parameters
    model = getattr(deap_nn, class_name)(generations=generations, checkpoint=checkpoint)
    return model.set_params(**parameters).fit(table, y).run_


def train_pool(checkpoint):
    toolbox = _TOOLBOX_FACTORIES["structure_paper"]()
    return structure.pool(toolbox, deap_nn.evolve(toolbox, 4, 2), 2, checkpoint=checkpoint)


_TOOLBOX_FACTORIES = {
    "hybrid_paper": partial(hybrid.toolbox, X, BITS, 2, preset="paper", random_state=0),
    "hybrid_tuned": partial(hybrid.toolbox, X, Y, 2, steps=3, random_state=0),
    "standard": partial(hybrid.standard_toolbox, X, BITS, 2, code="real", random_state=0),
    "structure_paper": partial(structure.toolbox, X, Y, preset="paper", cv=2, random_state=0),
    "structure_tuned": partial(structure.toolbox, X, Y, cv=2, random_state=0),
    "formula_paper": partial(ensemble.toolbox, X, Y, preset="paper", random_state=0),
    "formula_tuned": partial(ensemble.toolbox, X, Y, random_state=0),
    "blend": partial(ensemble.blend_toolbox, X, Y, "ga2", random_state=0),
    "plain": make_bit_toolbox,
}

# A migrated checkpoint does not verify parameters, so a small `effort` can keep the tests fast.
_SMALL_SEARCH = {"cv": 2, "effort": 0.1}
_ESTIMATOR_FAMILIES = {
    "Blend": ({"method": "gasen"}, X),
    "EvolvedEnsemble": ({"pool_size": 2, "max_neurons": 3} | _SMALL_SEARCH, FRAME),
    "EvolvedNetwork": ({"max_neurons": 3} | _SMALL_SEARCH, FRAME),
    "Formula": ({}, X),
    "HybridGA": ({"hidden": 2}, FRAME),
}

TOOLBOX_RUNS = {name: partial(run_toolbox, make) for name, make in _TOOLBOX_FACTORIES.items()}

ESTIMATOR_RUNS = {
    family + task: partial(fit_estimator, family + task, parameters, table, y)
    for family, (parameters, table) in _ESTIMATOR_FAMILIES.items()
    for task, y in (("Regressor", Y), ("Classifier", Y > 0.7))
} | {
    "dates": partial(
        fit_estimator, "EvolvedEnsembleRegressor", {"pool_size": 2} | _SMALL_SEARCH, DATED_FRAME, Y
    ),
    "outputs": partial(
        fit_estimator,
        "EvolvedNetworkRegressor",
        {"max_neurons": 3} | _SMALL_SEARCH,
        X,
        np.c_[Y, Y**2],
    ),
}
