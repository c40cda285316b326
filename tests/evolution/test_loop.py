import copy
import pickle
import random

import numpy as np
import pytest
from deap import algorithms, base, cma, tools

from deap_nn import batch_map, evolve, vectorized
from deap_nn.ensemble import mut_jitter
from deap_nn.evolution import (
    PENALTY,
    Defaults,
    FitnessMax,
    FitnessMin,
    Genome,
    Toolbox,
    sel_tournament,
    vary_selected,
)
from deap_nn.evolution.toolbox import create_population
from deap_nn.evolution.variation import cx_uniform
from deap_nn.support import deadline as _clock


def sum_squares(genomes):
    return (genomes**2).sum(axis=1)


def create_genome(rng, fitness):
    return Genome(rng.random(5), fitness)


def make_sphere_toolbox(function=sum_squares, fitness=FitnessMin, batch_size=None):
    toolbox = Toolbox(0)
    toolbox.register("individual", create_genome, toolbox.rng, fitness)
    toolbox.register("population", create_population, toolbox)
    toolbox.register("evaluate", vectorized(function, batch_size))
    toolbox.register("mate", cx_uniform, rng=toolbox.rng)
    toolbox.register("mutate", mut_jitter, rng=toolbox.rng)
    toolbox.register("select", sel_tournament, rng=toolbox.rng)
    toolbox.register("vary", vary_selected, toolbox=toolbox, rng=toolbox.rng)
    return toolbox


class BatchSizeRecorder:
    def __init__(self):
        self.calls = []

    def __call__(self, genomes):
        self.calls.append(len(genomes))
        return sum_squares(genomes)


def test_generation_is_evaluated_in_one_batch_and_logged():
    recorder, stats = (
        BatchSizeRecorder(),
        tools.Statistics(lambda individual: individual.fitness.values[0]),
    )
    stats.register("minimum", min)
    toolbox = make_sphere_toolbox(recorder)
    run = evolve(toolbox, 20, 30, stats=stats)
    assert recorder.calls == run.logbook.select("nevals") == [20] * 31
    assert run.logbook.select("minimum") == run.logbook.select("loss")
    assert toolbox.evaluate(run.best) == run.best.fitness.values == (run.logbook[-1]["best"],)
    assert run.logbook[-1]["loss"] < 0.05 * run.logbook[0]["loss"]


def test_deap_loops_evaluate_in_batches():
    random.seed(0)
    recorder = BatchSizeRecorder()
    toolbox = make_sphere_toolbox(recorder)
    _, logbook = algorithms.eaMuPlusLambda(
        toolbox.population(n=10), toolbox, 10, 10, 0.5, 0.5, 3, verbose=False
    )
    assert recorder.calls == logbook.select("nevals") == [10] * 4


def test_batch_map_honors_bound_arguments_and_decorators():
    toolbox = make_sphere_toolbox()
    toolbox.register(
        "evaluate", vectorized(lambda a, genomes, b: a * sum_squares(genomes) + b), 2, b=1
    )
    assert toolbox.map(toolbox.evaluate, [[1, 1], [0, 0]]) == [(5.0,), (1.0,)]
    toolbox.register("evaluate", vectorized(sum_squares))
    toolbox.decorate("evaluate", tools.DeltaPenalty(lambda individual: individual[0] < 1, 99))
    assert toolbox.map(toolbox.evaluate, [Genome([1, 1]), Genome([0, 1])]) == [(99,), (1.0,)]
    assert toolbox.map(toolbox.evaluate, []) == []


@pytest.mark.parametrize(
    ("settings", "reason", "predicate"),
    [
        ({"generations": 3}, "generations", lambda run: run.generation == 3),
        ({"max_evaluations": 25}, "max_evaluations", lambda run: run.evaluations == 25),
        (
            {"target": 0.1},
            "target",
            lambda run: run.logbook[-2]["best"] > 0.1 >= run.logbook[-1]["best"],
        ),
        ({"stall": 4}, "stall", lambda run: len(set(run.logbook.select("best")[-5:])) == 1),
        ({"max_time": 0}, "max_time", lambda run: run.evaluations == 1),
        (
            {"callbacks": lambda run: run.generation == 2},
            "callback",
            lambda run: len(run.logbook) == 3,
        ),
    ],
)
def test_stop_rule_ends_run_with_its_reason(settings, reason, predicate):
    toolbox = make_sphere_toolbox()
    run = evolve(toolbox, 10, **({"generations": 1000} | settings))
    assert run.stop_reason == reason
    assert predicate(run)
    assert toolbox.evaluate(run.best) == run.best.fitness.values


def test_max_time_truncates_slow_generation(monkeypatch):
    deadline = [0.0]

    def evaluate_in_one_second(genomes):
        deadline[0] += len(genomes)
        return sum_squares(genomes)

    monkeypatch.setattr(_clock.time, "monotonic", lambda: deadline[0])
    assert (
        evolve(make_sphere_toolbox(evaluate_in_one_second), 100, 5, max_time=129.5).evaluations
        == 130
    )


def test_keyboard_interrupt_is_reraised_with_partial_run():
    def raise_interrupt(run):
        if run.generation == 2:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt) as error_info:
        evolve(make_sphere_toolbox(), 10, 50, callbacks=raise_interrupt)
    assert error_info.value.run.stop_reason == "interrupted"
    assert error_info.value.run.best == evolve(make_sphere_toolbox(), 10, 2).best


@pytest.mark.parametrize("fitness", [FitnessMin, FitnessMax])
@pytest.mark.parametrize("invalid_value", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("batched", [True, False])
def test_nonfinite_fitness_never_becomes_best(fitness, invalid_value, batched):
    toolbox = make_sphere_toolbox(
        lambda genomes: np.where(genomes[:, 0] > 0.5, invalid_value, sum_squares(genomes)), fitness
    )
    if not batched:
        toolbox.set_objectives(*fitness.weights)
        toolbox.register(
            "evaluate",
            lambda individual: (invalid_value if individual[0] > 0.5 else sum(individual),),
        )
        toolbox.register("map", map)
    run = evolve(toolbox, 20, 10)
    assert run.best[0] <= 0.5
    assert abs(run.best.fitness.values[0]) < PENALTY


def test_run_without_finite_fitness_raises():
    with pytest.raises(FloatingPointError, match="finite"):
        evolve(make_sphere_toolbox(lambda genomes: sum_squares(genomes) * np.nan), 5, 2)


def test_thread_count_does_not_change_population():
    serial, threaded = (evolve(make_sphere_toolbox(batch_size=3), 20, 3, n_jobs=n) for n in (1, 2))
    assert serial.population == threaded.population


def test_initial_population_is_not_modified_or_reevaluated():
    first = evolve(make_sphere_toolbox(), 10, 2)
    expected = copy.deepcopy(first.population)
    second = evolve(make_sphere_toolbox(), generations=3, population=first.population)
    assert second.logbook[0]["nevals"] == 0
    assert first.population == expected
    assert second.best.fitness >= first.best.fitness


def test_plain_deap_toolbox_reaches_target():
    random.seed(0)
    toolbox = base.Toolbox()
    toolbox.register("population", lambda n: [Genome([0] * 20, FitnessMax) for _ in range(n)])
    toolbox.register("evaluate", lambda individual: (sum(individual),))
    toolbox.register("mate", tools.cxTwoPoint)
    toolbox.register("mutate", tools.mutFlipBit, indpb=0.05)
    toolbox.register("select", tools.selTournament, tournsize=3)
    assert evolve(toolbox, 30, 200, target=20).stop_reason == "target"


@pytest.mark.parametrize("settings", [{}, {"max_evaluations": 405}])
def test_generate_update_toolbox_converges(settings):
    np.random.seed(0)  # noqa: NPY002 - DEAP's CMA-ES draws from the global generator.
    toolbox, strategy = base.Toolbox(), cma.Strategy([1.0] * 3, 0.5, lambda_=10)
    toolbox.register("evaluate", vectorized(sum_squares))
    toolbox.register("generate", strategy.generate, Genome)
    toolbox.register("update", strategy.update)
    assert evolve(toolbox, generations=60, **settings).best.fitness.values[0] < 1e-4


def test_spawned_toolboxes_differ_but_pickled_copies_repeat():
    toolbox = make_sphere_toolbox()
    copies = [pickle.loads(pickle.dumps(toolbox)) for _ in range(2)]
    assert evolve(copies[0], 6, 2).population == evolve(copies[1], 6, 2).population
    first, second = (evolve(pickle.loads(pickle.dumps(child)), 6, 2) for child in toolbox.spawn(2))
    assert first.best != second.best


def test_genome_works_with_deap_crossover_and_hall_of_fame():
    random.seed(0)
    zeros, ones = Genome([0] * 10), Genome([1] * 10)
    zeros.note = ["mine"]
    first, second = tools.cxTwoPoint(copy.deepcopy(zeros), copy.deepcopy(ones))
    assert 0 < sum(first) == 10 - sum(second)
    assert sum(zeros) == 0
    assert first.note == zeros.note
    assert first.note is not zeros.note
    hall_of_fame = tools.HallOfFame(5)
    zeros.fitness.values = (1.0,)
    hall_of_fame.update([zeros, copy.deepcopy(zeros)])
    assert len(hall_of_fame) == 1


def test_verbose_shows_progress_bar(capsys):
    evolve(make_sphere_toolbox(), 4, 2)
    assert not capsys.readouterr().err
    evolve(make_sphere_toolbox(), 4, 2, verbose=True)
    assert "2/2" in capsys.readouterr().err


@pytest.mark.parametrize(
    "settings",
    [
        {"population_size": 0},
        {"population_size": 10**8},
        {"offspring": 10**8},
        {"islands": 10**8},
        {"generations": -1},
        {"max_time": "1"},
        {"stall": 0},
        {"n_jobs": 0},
        {"population": []},
    ],
)
def test_invalid_setting_error_names_parameter(settings):
    with pytest.raises(ValueError, match=f"{next(iter(settings))} must"):
        evolve(make_sphere_toolbox(), **settings)


def test_vectorized_fitness_with_too_few_results_raises():
    with pytest.raises(ValueError, match="each of its 2 individuals"):
        batch_map(vectorized(lambda genomes: [1.0]), [[1], [2]])


@pytest.mark.parametrize(
    ("settings", "reason"), [({}, "max_evaluations"), ({"cxpb": 0, "mutpb": 0}, "stall")]
)
def test_max_evaluations_replaces_default_generations(settings, reason, make_onemax_toolbox):
    run = evolve(make_onemax_toolbox(length=4), 4, max_evaluations=400, **settings)
    assert run.stop_reason == reason
    assert run.generation > 50


def test_population_size_limit_counts_all_islands(make_onemax_toolbox):
    with pytest.raises(ValueError, match="population_size times islands"):
        evolve(make_onemax_toolbox(), 10**6, islands=2)


def test_exception_from_evaluate_has_partial_run(make_onemax_toolbox):
    toolbox, values = make_onemax_toolbox(), list(range(10))
    toolbox.register("evaluate", lambda individual: (values.pop(),))
    with pytest.raises(IndexError) as error_info:
        evolve(toolbox, 4, noise=False)
    run = error_info.value.run
    assert (run.stop_reason, run.generation, run.best.fitness.values) == ("error", 1, (9,))


@pytest.mark.parametrize("failure", ["indefinite covariance", "exception"])
def test_degenerate_strategy_ends_run_with_best_individual(failure):
    np.random.seed(0)  # noqa: NPY002
    toolbox, strategy = base.Toolbox(), cma.Strategy([1.0] * 3, 0.5)

    def update(population):
        if strategy.update_count == 3:
            strategy.C *= -1e6 if failure == "indefinite covariance" else np.nan
        strategy.update(population)

    toolbox.register("evaluate", lambda genome: (sum(map(round, genome)),))  # Raises on NaN.
    toolbox.register("generate", strategy.generate, Genome)
    toolbox.register("update", update)
    run = evolve(toolbox)
    assert (run.stop_reason, run.generation) == ("degenerate", 3)
    assert run.best.fitness.values == (run.logbook[-1]["best"],)


def test_genome_accepts_iterator_and_widens_dtype():
    genome = Genome(iter([0, 1, 0]))
    genome[0] = 1.0
    assert genome.genes.dtype.kind == "i"
    genome[1:] = [0.5, -0.25]
    assert list(genome) == [1, 0.5, -0.25]


def test_registering_evaluate_removes_target_but_decorating_keeps_it():
    toolbox = make_sphere_toolbox()
    toolbox.defaults = Defaults(target=0.1)
    toolbox.decorate("evaluate", tools.DeltaPenalty(lambda individual: True, 0))
    assert toolbox.defaults.target == 0.1
    toolbox.register("evaluate", vectorized(sum_squares))
    assert toolbox.defaults.target is None


@pytest.mark.parametrize("noise", [False, True])
def test_run_with_tiny_fitness_works_when_numpy_errors_raise(noise, make_zdt1_toolbox, tmp_path):
    toolbox = make_zdt1_toolbox()
    toolbox.register("evaluate", lambda genes: (1e-310 * genes[0], 1e-200 * genes[1]))
    toolbox.register("report", lambda: {"scale": np.full(1, 1e-300)})
    with np.errstate(all="raise"):
        assert evolve(toolbox, 8, 2, noise=noise, checkpoint=tmp_path / "run").generation == 2
