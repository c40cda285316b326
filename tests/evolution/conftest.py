"""Factories for plain DEAP toolboxes."""

import random

import pytest
from deap import base, benchmarks, creator, tools


@pytest.fixture
def create_individual_class():
    """Return a function that creates a `creator` class, which is removed after the test."""
    names = []

    def create_class(container, weights, **attributes):
        name = f"TestIndividual{len(names)}"
        creator.create(f"{name}Fitness", base.Fitness, weights=weights)
        creator.create(name, container, fitness=getattr(creator, f"{name}Fitness"), **attributes)
        names.extend([name, f"{name}Fitness"])
        return getattr(creator, name)

    yield create_class
    for name in names:
        delattr(creator, name)


@pytest.fixture
def make_onemax_toolbox(create_individual_class):
    def make_toolbox(seed=0, weights=(1.0,), length=40):
        random.seed(seed)
        toolbox, cls = base.Toolbox(), create_individual_class(list, weights)
        toolbox.register("individual", lambda: cls(random.choices((0, 1), k=length)))
        toolbox.register("population", tools.initRepeat, list, toolbox.individual)
        toolbox.register("evaluate", lambda individual: (sum(individual),))
        toolbox.register("mate", tools.cxTwoPoint)
        toolbox.register("mutate", tools.mutFlipBit, indpb=1 / length)
        toolbox.register("select", tools.selTournament, tournsize=3)
        return toolbox

    return make_toolbox


@pytest.fixture
def make_zdt1_toolbox(create_individual_class):
    def make_toolbox(seed=0):
        random.seed(seed)
        toolbox, cls = base.Toolbox(), create_individual_class(list, (-1.0, -1.0))
        bounds = {"eta": 20.0, "low": 0.0, "up": 1.0}
        toolbox.register("individual", tools.initRepeat, cls, random.random, 3)
        toolbox.register("population", tools.initRepeat, list, toolbox.individual)
        toolbox.register("evaluate", benchmarks.zdt1)
        toolbox.register("mate", tools.cxSimulatedBinaryBounded, **bounds)
        toolbox.register("mutate", tools.mutPolynomialBounded, indpb=1 / 3, **bounds)
        toolbox.register("select", tools.selNSGA2)
        return toolbox

    return make_toolbox
