"""Custom objectives, islands and self-configuring operators on each built-in toolbox."""

import pickle
import random
import warnings

import numpy as np
import pytest
from deap import algorithms, gp, tools

from deap_nn import evolve
from deap_nn.evolution import self_configure


def measure_genome(individual):
    is_tree = isinstance(individual, gp.PrimitiveTree)
    return float(len(individual) if is_tree else np.sum(individual))


def evaluate_one_objective(individual):
    return (measure_genome(individual),)


def evaluate_two_objectives(individual):
    return measure_genome(individual), measure_genome(individual)


@pytest.mark.parametrize(("direction", "extreme"), [("min", min), ("max", max)])
def test_set_objectives_sets_direction(direction, extreme, make_toolbox):
    toolbox, values = make_toolbox(), []
    toolbox.register(
        "evaluate", lambda individual: values.append(measure_genome(individual)) or (values[-1],)
    )
    toolbox.set_objectives(direction)
    with warnings.catch_warnings(action="error"):
        run = evolve(toolbox, 6, 3)
    assert measure_genome(run.best) == extreme(values)
    assert toolbox.individual().fitness.weights == run.best.fitness.weights


def test_multiobjective_run_has_picklable_front(make_toolbox):
    toolbox = make_toolbox()
    toolbox.set_objectives("min", "max")
    toolbox.register("evaluate", evaluate_two_objectives)
    run = evolve(pickle.loads(pickle.dumps(toolbox)), 6, 2)
    assert len(set(map(measure_genome, run.population))) > 2
    assert {measure_genome(individual) for individual in run.population} <= {
        measure_genome(individual) for individual in run.front
    }
    assert type(pickle.loads(pickle.dumps(run.best)).fitness) is type(run.best.fitness)


def test_replacing_evaluate_without_set_objectives_warns(make_toolbox):
    def run_deap_loop(toolbox):
        random.seed(0)
        algorithms.eaSimple(toolbox.population(n=4), toolbox, 0.5, 0.5, 0, verbose=False)

    for loop in (run_deap_loop, lambda toolbox: evolve(toolbox, 4, 0)):
        toolbox = make_toolbox()
        n_objectives = len(toolbox.individual().fitness.weights)
        toolbox.register(
            "evaluate", (evaluate_one_objective, evaluate_two_objectives)[n_objectives - 1]
        )
        with pytest.warns(UserWarning, match="set_objectives"):
            loop(toolbox)


def test_decorating_evaluate_keeps_direction_without_warning(toolboxes):
    toolbox = toolboxes["hybrid paper"]
    toolbox.decorate("evaluate", tools.DeltaPenalty(lambda individual: True, 0))
    with warnings.catch_warnings(action="error"):
        assert evolve(toolbox, 4, 1).best.fitness.weights == (1,)


def test_self_configured_operators_work_on_islands(make_toolbox):
    toolbox = make_toolbox()
    self_configure(toolbox, "mutate", {"builtin": toolbox.mutate, "none": mutate_nothing})
    run = evolve(pickle.loads(pickle.dumps(toolbox)), 4, 4, islands=2)
    assert list(map(len, run.islands)) == [4, 4]
    assert run.logbook[-1]["mutate: builtin"] + run.logbook[-1]["mutate: none"] == pytest.approx(1)
    assert toolbox.evaluate(run.best) == pytest.approx(run.best.fitness.values)


def mutate_nothing(individual):
    return (individual,)
