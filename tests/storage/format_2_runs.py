"""The toolboxes and fits whose checkpoints release 0.2.0 wrote to format_2/checkpoints/.

Each entry is a function of `(generations, checkpoint)` that returns the `Run`. This module uses
only documented names, so every release can run it. Never regenerate a fixture.
"""

import operator
import random
from functools import partial

import numpy as np
import pandas as pd
from deap import base, benchmarks, cma, gp, tools

import deap_nn
from deap_nn import control, ensemble, evolve, hybrid, inputs, structure
from deap_nn.evolution import FitnessMax, Genome, Islands, Noise, self_configure

SAVED_GENERATIONS = 2

X = np.random.default_rng(0).random((40, 3)).round(2)
Y = (np.sin(4 * X[:, 0]) + X[:, 1] * X[:, 2]).round(3)
BITS = np.random.default_rng(1).integers(2, size=40)
FRAME = pd.DataFrame(
    {"a": np.where(np.arange(40) % 7, X[:, 0], np.nan), "kind": list("uv") * 20, "b": X[:, 1]}
)
DATED_FRAME = FRAME.assign(day=pd.date_range("2020-01-01", periods=40, freq="23D"))


class FitnessMin(base.Fitness):
    weights = (-1.0,)


class FitnessTwoObjectives(base.Fitness):
    weights = (-1.0, -1.0)


class ListIndividual(list):
    def __init__(self, genes=(), fitness_class=FitnessMin):
        super().__init__(genes)
        self.fitness = fitness_class()


class TreeIndividual(gp.PrimitiveTree):
    def __init__(self, nodes):
        super().__init__(nodes)
        self.fitness = FitnessMin()


def count_ones(individual):
    return (sum(individual),)


def count_nodes(tree):
    return (abs(len(tree) - 12),)


def evaluate_noisy_sphere(individual, seed):
    return (benchmarks.sphere(individual)[0] + np.random.default_rng(seed).normal(0, 0.1),)


def sample_constant():
    return round(random.uniform(-1, 1), 3)


def make_plain_toolbox(make_individual, evaluate, mate, mutate):
    random.seed(0)
    toolbox = base.Toolbox()
    toolbox.register("population", tools.initRepeat, list, make_individual)
    toolbox.register("evaluate", evaluate)
    toolbox.register("mate", mate)
    toolbox.register("mutate", mutate)
    toolbox.register("select", tools.selTournament, tournsize=2)
    return toolbox


def make_bit_toolbox():
    return make_plain_toolbox(
        lambda: Genome(random.choices([0, 1], k=30), FitnessMax),
        count_ones,
        tools.cxTwoPoint,
        partial(tools.mutFlipBit, indpb=0.05),
    )


def make_real_toolbox(evaluate, fitness_class=FitnessMin):
    bounds = {"eta": 20.0, "low": 0.0, "up": 1.0}
    return make_plain_toolbox(
        lambda: ListIndividual((random.random() for _ in range(4)), fitness_class),
        evaluate,
        partial(tools.cxSimulatedBinaryBounded, **bounds),
        partial(tools.mutPolynomialBounded, indpb=0.3, **bounds),
    )


def make_nsga2_toolbox():
    toolbox = make_real_toolbox(benchmarks.zdt1, FitnessTwoObjectives)
    toolbox.register("select", tools.selNSGA2)
    return toolbox


def make_self_configuring_toolbox():
    toolbox = make_bit_toolbox()
    mutations = {str(rate): partial(tools.mutFlipBit, indpb=rate) for rate in (0.02, 0.3)}
    self_configure(toolbox, "mutate", mutations)
    return toolbox


def make_tree_toolbox():
    pset = gp.PrimitiveSet("main", 1)
    pset.addPrimitive(operator.add, 2)
    pset.addPrimitive(operator.neg, 1)
    pset.addEphemeralConstant("format_2_constant", sample_constant)
    toolbox = make_plain_toolbox(
        lambda: TreeIndividual(gp.genFull(pset, 2, 3)),
        count_nodes,
        gp.cxOnePoint,
        partial(gp.mutNodeReplacement, pset=pset),
    )
    toolbox.pset = pset
    return toolbox


def make_cma_toolbox():
    np.random.seed(0)  # noqa: NPY002
    toolbox = base.Toolbox()
    toolbox.strategy = cma.Strategy(centroid=[3.0] * 3, sigma=1.0, lambda_=4)
    toolbox.checkpointed = ["strategy"]
    toolbox.register("generate", toolbox.strategy.generate, Genome)
    toolbox.register("update", toolbox.strategy.update)
    toolbox.register("evaluate", benchmarks.sphere)
    return toolbox


def run_toolbox(make_toolbox, generations, checkpoint, population_size=4, **options):
    return evolve(make_toolbox(), population_size, generations, checkpoint=checkpoint, **options)


def fit_estimator(class_name, parameters, table, y, generations, checkpoint):
    parameters = {"population_size": 4, "n_jobs": 1, "random_state": 0} | parameters
    model = getattr(deap_nn, class_name)(
        generations=generations, checkpoint=checkpoint, **parameters
    )
    return model.fit(table, y).run_


def train_pool(checkpoint):
    toolbox = structure.toolbox(X, Y, preset="paper", cv=2, random_state=0)
    return structure.pool(toolbox, evolve(toolbox, 4, 2), 2, checkpoint=checkpoint)


_TOOLBOX_FACTORIES = {
    "hybrid_paper": partial(hybrid.toolbox, X, BITS, 2, preset="paper", random_state=0),
    "hybrid_tuned": partial(hybrid.toolbox, X, Y, 2, steps=3, random_state=0),
    "standard": partial(hybrid.standard_toolbox, X, BITS, 2, code="real", random_state=0),
    "structure_paper": partial(structure.toolbox, X, Y, preset="paper", cv=2, random_state=0),
    "structure_tuned": partial(structure.toolbox, X, Y, cv=2, random_state=0),
    "structure_radial": partial(structure.toolbox, X, Y, radial=True, cv=2, random_state=0),
    "columns": partial(structure.column_toolbox, X, Y, random_state=0),
    "inputs": partial(inputs.toolbox, X, Y, np.full(len(Y), Y.mean()), random_state=0),
    "formula_paper": partial(ensemble.toolbox, X, Y, preset="paper", random_state=0),
    "formula_tuned": partial(ensemble.toolbox, X, Y, random_state=0),
    "blend": partial(ensemble.blend_toolbox, X, Y, "ga2", random_state=0),
    "control": partial(control.toolbox, "CartPole-v1", max_steps=20, random_state=0),
    "control_recurrent": partial(
        control.toolbox, "CartPole-v1", recurrent=True, max_steps=20, random_state=0
    ),
    "bits": make_bit_toolbox,
    "nsga2": make_nsga2_toolbox,
    "self_configuring": make_self_configuring_toolbox,
    "trees": make_tree_toolbox,
    "cma": make_cma_toolbox,
}

_ESTIMATOR_FAMILIES = {
    "Blend": ({"method": "gasen"}, X),
    "EvolvedEnsemble": ({"pool_size": 2, "effort": 0.1, "cv": 2}, FRAME),
    "EvolvedNetwork": ({"max_neurons": 3, "effort": 0.1, "cv": 2}, FRAME),
    "Formula": ({}, X),
    "HybridGA": ({"hidden": 2}, FRAME),
}
_ENSEMBLE = partial(
    fit_estimator, "EvolvedEnsembleRegressor", _ESTIMATOR_FAMILIES["EvolvedEnsemble"][0]
)

TOOLBOX_RUNS = {
    name: partial(run_toolbox, make_toolbox) for name, make_toolbox in _TOOLBOX_FACTORIES.items()
} | {
    "islands": partial(run_toolbox, make_bit_toolbox, islands=Islands(2, interval=1)),
    "noise": partial(
        run_toolbox, partial(make_real_toolbox, evaluate_noisy_sphere), noise=Noise(samples=2)
    ),
}

ESTIMATOR_RUNS = {
    family + task: partial(fit_estimator, family + task, parameters, table, y)
    for family, (parameters, table) in _ESTIMATOR_FAMILIES.items()
    for task, y in (("Regressor", Y), ("Classifier", Y > 0.7))
} | {
    "dates": partial(_ENSEMBLE, DATED_FRAME, Y),
    "outputs": partial(_ENSEMBLE, X, np.c_[Y, Y**2]),
}
