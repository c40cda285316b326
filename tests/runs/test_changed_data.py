"""A checkpoint verifies the variables that `evaluate` reads, except those that a run mutates."""

import random
from collections import defaultdict
from dataclasses import dataclass
from functools import cache

import numpy as np
import pytest
from deap import base, tools

from deap_nn import evolve
from deap_nn.evolution import Genome, checkpoint

DISTANCES = [[0, 1], [1, 0]]


@dataclass
class Item:
    weight: float


CONTAINER_FACTORIES = {
    "list": lambda value: [0.5, value],
    "matrix": lambda value: ((0, value), (value, 0)),
    "set": lambda value: {"a", value},
    "dict_of_scalars": lambda value: {"apple": value},
    "dict_of_arrays": lambda value: {"target": np.full(3, value)},
    "records": lambda value: [{"weight": value}],
    "dataclasses": lambda value: [Item(value)],
}


@pytest.fixture
def run_evolution(tmp_path):
    def run_evolution(evaluate, generations):
        rng, toolbox = random.Random(0), base.Toolbox()
        toolbox.register("population", lambda n: [Genome([rng.random()]) for _ in range(n)])
        toolbox.register("select", tools.selBest)
        toolbox.register("mate", lambda first, second: (first, second))
        toolbox.register("mutate", lambda individual: (Genome([individual[0] / 2]),))
        toolbox.register("evaluate", evaluate)
        return evolve(toolbox, 6, generations, checkpoint=tmp_path / "run.json")

    return run_evolution


@cache
def get_distance(index):
    return DISTANCES[index][1]


def evaluate_with_helper(individual):
    return (individual[0] * get_distance(0),)


@pytest.mark.parametrize("kind", CONTAINER_FACTORIES)
def test_changed_container_is_rejected(kind, run_evolution):
    def create_evaluate(value):
        data = CONTAINER_FACTORIES[kind](value)
        return lambda individual: (individual[0] * len(data),)

    run_evolution(create_evaluate(1), 1)
    assert run_evolution(create_evaluate(1), 2).generation == 2
    with pytest.raises(ValueError, match=r"other data: the variable <lambda>\.data"):
        run_evolution(create_evaluate(2), 3)


def test_changed_global_of_helper_is_rejected(run_evolution, monkeypatch):
    run_evolution(evaluate_with_helper, 1)
    monkeypatch.setitem(globals(), "DISTANCES", [[0, 2], [2, 0]])
    with pytest.raises(ValueError, match=r"get_distance\.DISTANCES"):
        run_evolution(evaluate_with_helper, 2)


def test_changed_state_and_flags_are_accepted_without_evaluation(run_evolution):
    history, counts, options, limit = [], defaultdict(int, {0: 0}), {"fail_after": 99}, [99]
    results = {"first": (0.0,), "second": (0.0,)}

    def evaluate(individual):
        history.append(counts[individual[0]])
        if len(history) > options["fail_after"] + limit[0]:
            results["third"] = (0.0,)
        return (individual[0],)

    run_evolution(evaluate, 2)
    history.clear()
    counts[-1] = options["fail_after"] = limit[0] = 50
    results["fourth"] = (1.0,)
    assert run_evolution(evaluate, 2).generation == 2
    assert not history


def test_variables_are_not_hashed_in_every_generation(run_evolution, monkeypatch):
    calls, compute = [], checkpoint.compute_variable_fingerprints
    monkeypatch.setattr(checkpoint, "_WRITE_INTERVAL_RATIO", 0)
    monkeypatch.setattr(
        checkpoint, "compute_variable_fingerprints", lambda f: calls.append(f) or compute(f)
    )
    run_evolution(evaluate_with_helper, 10)
    assert len(calls) == 3
