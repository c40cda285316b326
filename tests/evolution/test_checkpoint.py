"""Checkpoints of plain DEAP toolboxes: a resumed run equals an uninterrupted one."""

import array
import operator
import random
from functools import partial

import numpy as np
import pytest
from deap import base, benchmarks, cma, gp, tools

from deap_nn import evolve
from deap_nn.evolution import checkpoint, self_configure


@pytest.fixture
def assert_resumes_exactly(tmp_path):
    def check(make_toolbox, size=8, **settings):
        def run_evolution(generations, **options):
            random.seed(0)
            np.random.seed(0)  # noqa: NPY002
            toolbox = make_toolbox()
            return toolbox, evolve(toolbox, size, generations, **settings, **options)

        def summarize_run(run):
            individuals = [run.best, *run.population, *run.front]
            rows = [row | {"seconds": 0} for row in run.logbook]
            return [
                (list(individual), individual.fitness.values) for individual in individuals
            ], rows

        run_evolution(4, checkpoint=tmp_path / "run.json")
        callback_calls = []
        toolbox, resumed = run_evolution(
            9, checkpoint=tmp_path / "run.json", callbacks=callback_calls.append
        )
        assert len(callback_calls) == 5
        assert summarize_run(resumed) == summarize_run(run_evolution(9)[1])
        return toolbox, resumed

    return check


class StepSizes(array.array):
    def __deepcopy__(self, memo):
        return StepSizes("d", self)


def test_step_size_attribute_is_restored_with_its_class(
    assert_resumes_exactly, create_individual_class, make_onemax_toolbox
):
    individual_class = create_individual_class(array.array, (-1.0,), typecode="d", strategy=None)

    def create_individual():
        result = individual_class(random.random() for _ in range(4))
        result.strategy = StepSizes("d", [0.5] * 4)
        return result

    def make_toolbox():
        toolbox = make_onemax_toolbox()
        toolbox.register("population", tools.initRepeat, list, create_individual)
        toolbox.register("evaluate", benchmarks.sphere)
        toolbox.register("mate", tools.cxESBlend, alpha=0.1)
        toolbox.register("mutate", tools.mutESLogNormal, c=1, indpb=0.5)
        return toolbox

    _, run = assert_resumes_exactly(make_toolbox, survival="comma", offspring=16)
    assert type(run.best.strategy) is StepSizes


def test_set_individuals_resume(assert_resumes_exactly, create_individual_class, make_zdt1_toolbox):
    set_class = create_individual_class(set, (-1.0, 1.0))

    def make_toolbox():
        toolbox = make_zdt1_toolbox()
        toolbox.register("population", lambda n: [set_class({i}) for i in range(n)])
        toolbox.register("evaluate", lambda items: (len(items), sum(items)))
        toolbox.register("mutate", lambda items: (set_class(items ^ {random.randrange(8)}),))
        return toolbox

    assert_resumes_exactly(make_toolbox, cxpb=0)


def test_fronts_and_islands_resume(assert_resumes_exactly, make_zdt1_toolbox):
    assert_resumes_exactly(make_zdt1_toolbox, islands=2)


def test_creator_trees_resume(assert_resumes_exactly, create_individual_class, make_onemax_toolbox):
    pset, tree = gp.PrimitiveSet("main", 1), create_individual_class(gp.PrimitiveTree, (-1.0,))
    pset.addPrimitive(operator.add, 2)
    pset.addEphemeralConstant("resumed_constant", partial(random.uniform, -1, 1))
    pset.renameArguments(ARG0="x")

    def make_toolbox():
        toolbox, grow = make_onemax_toolbox(), partial(gp.genFull, min_=1, max_=2)
        toolbox.pset = pset
        toolbox.register("population", tools.initRepeat, list, lambda: tree(grow(pset)))
        toolbox.register(
            "evaluate", lambda individual: (abs(gp.compile(individual, pset)(1.0) - 7.5),)
        )
        toolbox.register("mate", gp.cxOnePoint)
        toolbox.register("mutate", gp.mutUniform, expr=grow, pset=pset)
        return toolbox

    assert_resumes_exactly(make_toolbox)


def test_changed_toolbox_attributes_are_restored_but_unchanged_ones_are_not(
    assert_resumes_exactly, make_onemax_toolbox
):
    notes = iter(range(9))

    def make_toolbox():
        toolbox = make_onemax_toolbox()
        toolbox.rate, toolbox.note, toolbox.history = 0.5, next(notes), (history := [])

        def mutate(individual):
            toolbox.rate *= 0.95
            history.append(toolbox.rate)
            return tools.mutFlipBit(individual, toolbox.rate)

        toolbox.register("mutate", mutate)
        return toolbox

    toolbox, _ = assert_resumes_exactly(make_toolbox)
    assert (toolbox.note, len(toolbox.history)) == (1, 72)


def test_self_configured_probabilities_resume(assert_resumes_exactly, make_onemax_toolbox):
    def make_toolbox():
        toolbox = make_onemax_toolbox()
        self_configure(
            toolbox, "mutate", {"a": toolbox.mutate, "b": partial(tools.mutFlipBit, indpb=0.3)}
        )
        return toolbox

    assert_resumes_exactly(make_toolbox)


@pytest.mark.parametrize("kind", ["CMA-ES", "one plus lambda", "multi-objective"])
def test_deap_strategy_resumes(kind, assert_resumes_exactly, create_individual_class):
    is_multiobjective = kind == "multi-objective"
    individual_class = create_individual_class(list, (-1.0,) * (1 + is_multiobjective))

    def make_toolbox():
        toolbox, parents = (
            base.Toolbox(),
            [individual_class([0.1 * i, 0.5, 0.2]) for i in range(1, 5)],
        )
        toolbox.register("evaluate", benchmarks.fonseca if is_multiobjective else benchmarks.sphere)
        for parent in parents:
            parent.fitness.values = toolbox.evaluate(parent)
        if is_multiobjective:
            toolbox.strategy = cma.StrategyMultiObjective(parents, 0.3, mu=4, lambda_=4)
        elif kind == "CMA-ES":
            toolbox.strategy = cma.Strategy(parents[0], 0.3, lambda_=5)
        else:
            toolbox.strategy = cma.StrategyOnePlusLambda(parents[0], 0.3, lambda_=5)
        toolbox.checkpointed = ["strategy"]
        toolbox.register("generate", toolbox.strategy.generate, individual_class)
        toolbox.register("update", toolbox.strategy.update)
        return toolbox

    assert_resumes_exactly(make_toolbox, None)


def test_run_with_global_pcg64_generator_resumes(assert_resumes_exactly, make_zdt1_toolbox):
    def make_toolbox():
        toolbox = make_zdt1_toolbox()
        toolbox.register("select", tools.selNSGA3, ref_points=tools.uniform_reference_points(2, 7))
        return toolbox

    original_generator = np.random.get_bit_generator()
    np.random.set_bit_generator(np.random.PCG64(0))
    try:
        assert_resumes_exactly(make_toolbox)
    finally:
        np.random.set_bit_generator(original_generator)


@pytest.mark.parametrize("failing_step", ["evaluate", "mutate", "callback"])
def test_exception_loses_no_finished_generation(
    failing_step, make_onemax_toolbox, tmp_path, monkeypatch
):
    def run_evolution(failing_step, **options):
        toolbox, generations = make_onemax_toolbox(), []
        toolbox.rates = [0.5] * 2000  # This exceeds the size that is compared in each generation.

        def check_step(step):
            if step == failing_step and generations[-1:] == [4]:
                raise RuntimeError

        def lower_rate(run):
            generations.append(run.generation)
            check_step("callback")
            toolbox.rates[0] *= 0.8

        def mutate(individual):
            check_step("mutate")
            return tools.mutFlipBit(individual, toolbox.rates[0])

        toolbox.register("evaluate", lambda genes: check_step("evaluate") or (sum(genes),))
        toolbox.register("mutate", mutate)
        return evolve(toolbox, 6, 7, callbacks=lower_rate, **options), generations

    monkeypatch.setattr(checkpoint, "_WRITE_INTERVAL_RATIO", 1e9)
    with pytest.raises(RuntimeError):
        run_evolution(failing_step, checkpoint=tmp_path / "run.json")
    resumed, generations = run_evolution(None, checkpoint=tmp_path / "run.json")
    assert generations == ([4, 5, 6, 7] if failing_step == "callback" else [5, 6, 7])
    assert resumed.population == run_evolution(None)[0].population


@pytest.mark.parametrize(("max_evaluations", "expected_generation"), [(18, 2), (17, 1)])
def test_last_complete_generation_within_budget_is_saved(
    max_evaluations, expected_generation, make_onemax_toolbox, tmp_path
):
    evolve(make_onemax_toolbox(), 6, max_evaluations=max_evaluations, checkpoint=tmp_path / "run")
    run = evolve(make_onemax_toolbox(), 6, 0, checkpoint=tmp_path / "run")
    assert run.generation == expected_generation


def test_concurrent_runs_on_one_path_are_both_saved(make_onemax_toolbox, tmp_path):
    path = tmp_path / "run.json"

    def start_second_run(run):
        if run.generation == 0:
            evolve(make_onemax_toolbox(), 8, 5, checkpoint=path)

    with pytest.warns(UserWarning, match="Another run"):
        evolve(make_onemax_toolbox(), 4, 3, checkpoint=path, callbacks=start_second_run)
    [alternative_path] = tmp_path.glob("run-*.json")
    assert evolve(make_onemax_toolbox(), 8, 0, checkpoint=path).generation == 5
    assert evolve(make_onemax_toolbox(), 4, 0, checkpoint=alternative_path).generation == 3


def test_unchanged_toolbox_attribute_is_not_written(make_onemax_toolbox, tmp_path):
    toolbox = make_onemax_toolbox()
    toolbox.distances = np.arange(100_000.0)
    evolve(toolbox, 4, 3, checkpoint=tmp_path / "run.json")
    assert (tmp_path / "run.json").stat().st_size < 20_000
