import random
from functools import partial

import numpy as np
import pytest
from deap import algorithms, gp, tools

from deap_nn import evolve
from deap_nn.evolution import self_configure

MUTATIONS = {
    "low rate": partial(tools.mutFlipBit, indpb=0.01),
    "high rate": partial(tools.mutFlipBit, indpb=0.5),
    "identity": lambda individual: (individual,),
}


@pytest.mark.parametrize("direction", [1.0, -1.0])
def test_successful_mutation_gains_probability_and_others_keep_floor(
    direction, make_onemax_toolbox
):
    toolbox = make_onemax_toolbox(weights=(direction,), length=100)
    self_configure(toolbox, "mutate", MUTATIONS, floor=0.3)
    run = evolve(toolbox, 30, 25, cxpb=0)
    table = np.array(run.logbook.select(*(f"mutate: {name}" for name in MUTATIONS)))
    assert table[:, 0] == pytest.approx(1 / 3)
    assert table.sum(axis=0) == pytest.approx(1)
    assert table.min() >= 0.1
    assert table[0, 10:].mean() > 0.6
    assert all(vars(individual).keys() == {"fitness"} for individual in [run.best, *run.population])


def test_selection_and_crossover_adapt_together(make_onemax_toolbox):
    toolbox = make_onemax_toolbox(length=100)
    self_configure(toolbox, "select", {"best": toolbox.select, "worst": tools.selWorst})
    self_configure(toolbox, "mate", {"none": lambda a, b: (a, b), "points": toolbox.mate})
    run = evolve(toolbox, 40, 10, survival="comma", mutpb=0)
    assert run.logbook[-1]["select: best"] > 0.7
    assert run.logbook[-1]["mate: points"] > 0.7


def test_self_configured_operator_works_in_deap_loop(make_onemax_toolbox):
    toolbox = make_onemax_toolbox()
    self_configure(toolbox, "mutate", {"low rate": MUTATIONS["low rate"]})
    population, _ = algorithms.eaSimple(
        toolbox.population(n=20), toolbox, 0.5, 0.5, 15, verbose=False
    )
    assert max(map(sum, population)) > 30


def test_operators_that_are_not_a_dict_raise(make_onemax_toolbox):
    with pytest.raises(ValueError, match="operators must"):
        self_configure(make_onemax_toolbox(), "mutate", [tools.mutFlipBit])


def test_static_limit_applies_to_self_configured_operator(make_onemax_toolbox):
    toolbox = make_onemax_toolbox()
    self_configure(
        toolbox, "mutate", {"grow": lambda individual: (type(individual)([*individual, 1]),)}
    )
    toolbox.decorate("mutate", gp.staticLimit(len, 41))
    assert {len(individual) for individual in evolve(toolbox, 10, 6, cxpb=0).population} == {41}


def test_probabilities_reset_unless_run_continues_from_population(make_onemax_toolbox):
    toolbox, runs = make_onemax_toolbox(), []
    self_configure(
        toolbox, "mutate", {"flip": toolbox.mutate, "keep": lambda individual: (individual,)}
    )
    for _ in range(2):
        random.seed(1)
        runs.append(evolve(toolbox, 10, 5))
    assert runs[0].logbook.select("mutate: flip") == runs[1].logbook.select("mutate: flip")
    final_probability = runs[1].logbook[-1]["mutate: flip"]
    continued_run = evolve(toolbox, generations=0, population=runs[1].population)
    assert continued_run.logbook[0]["mutate: flip"] == final_probability != 0.5
