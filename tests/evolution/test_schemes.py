import random
import threading
from functools import partial

import numpy as np
import pytest
from deap import base, cma, creator, tools
from joblib import parallel_config

from deap_nn import compare, evolve, hybrid, problems
from deap_nn.evolution import Defaults, Genome, Islands, Noise, breed, fitness_class, survive_pareto
from deap_nn.evolution.pareto import assign_crowding


def test_cxpb_and_mutpb_determine_which_offspring_are_evaluated(make_onemax_toolbox):
    toolbox, calls = make_onemax_toolbox(), {"mate": 0, "mutate": 0}

    def count_calls(alias, operator, *individuals):
        calls[alias] += 1
        return operator(*individuals)

    for alias in calls:
        toolbox.register(alias, count_calls, alias, getattr(toolbox, alias))
    run = evolve(toolbox, 100, 10, cxpb=0.4, mutpb=0.1)
    assert calls == pytest.approx({"mate": 200, "mutate": 100}, rel=0.25)
    assert run.evaluations - 100 == pytest.approx(1000 * (1 - 0.6 * 0.9), rel=0.15)
    assert all(individual.fitness.values == (sum(individual),) for individual in run.population)


@pytest.mark.parametrize("survival", ["plus", "comma"])
def test_parents_survive_only_under_plus_survival(survival, make_onemax_toolbox):
    toolbox = make_onemax_toolbox()
    toolbox.register("mutate", lambda individual: (type(individual)([0] * 40),))
    toolbox.defaults = Defaults(offspring=15, survival=survival)
    run = evolve(toolbox, 5, 2)
    assert run.logbook.select("nevals") == [5, 15, 15]
    assert [any(individual) for individual in run.population] == [survival == "plus"] * 5
    assert any(run.best)


def test_offspring_inherit_copies_of_parent_attributes(make_onemax_toolbox):
    toolbox = make_onemax_toolbox()
    first = toolbox.population(n=6)
    for index, individual in enumerate(first):
        individual.lineage = [index]
    run = evolve(toolbox, generations=3, population=first, survival="comma")
    assert all(individual.lineage[0] in range(6) for individual in run.population)
    assert len({id(individual.lineage) for individual in run.population}) == 6


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"cxpb": 2}, "cxpb must"),
        ({"survival": "best"}, "survival must"),
        ({"survival": "comma", "offspring": 3}, "offspring must"),
        ({"islands": 0}, "islands must"),
        ({"noise": 3}, "noise must"),
    ],
)
def test_invalid_setting_error_names_parameter(settings, message, make_onemax_toolbox):
    with pytest.raises(ValueError, match=message):
        evolve(make_onemax_toolbox(), 6, 1, **settings)


@pytest.mark.parametrize("settings", [{"mutpb": 0.5}, {"survival": "comma"}])
def test_setting_overridden_by_alias_raises(settings):
    with pytest.raises(ValueError, match="no effect"):
        evolve(hybrid.toolbox(*problems.xor(), preset="paper"), **settings)


SELECTORS = {
    "NSGA-II": tools.selNSGA2,
    "NSGA-III": partial(tools.selNSGA3, ref_points=tools.uniform_reference_points(2, 11)),
    "SPEA2": tools.selSPEA2,
    "crowded tournament": tools.selTournamentDCD,
    "random": tools.selRandom,
}


@pytest.mark.parametrize("name", SELECTORS)
def test_two_objective_run_reaches_true_front(name, make_zdt1_toolbox):
    toolbox = make_zdt1_toolbox()
    np.random.seed(0)  # noqa: NPY002 - DEAP's NSGA-III draws from the global generator.
    toolbox.register("select", SELECTORS[name])
    run = evolve(toolbox, 12, 60)
    for group in (run.population, run.front):
        first, second = np.array([individual.fitness.values for individual in group]).T
        assert np.ptp(first) > 0.5
        assert np.median(second - (1 - np.sqrt(first))) < 0.1
    assert not any(a.fitness.dominates(b.fitness) for a in run.population for b in run.front)


def test_nsga2_with_crowded_tournament_runs_on_islands(make_zdt1_toolbox):
    toolbox = make_zdt1_toolbox()
    toolbox.register("select", tools.selTournamentDCD)
    toolbox.register(
        "survive", lambda parents, offspring: tools.selNSGA2(parents + offspring, len(parents))
    )
    run = evolve(toolbox, 8, 30, islands=2)
    assert np.ptp([individual.fitness.values[0] for individual in run.population]) > 0.7


def test_improving_front_prevents_stall(make_zdt1_toolbox):
    toolbox = make_zdt1_toolbox()
    first = toolbox.population(n=12)
    # Start with the optimum of objective 0, so that only the Pareto front can improve.
    first[0][:] = [0.0] * 3
    assert evolve(toolbox, generations=10, population=first, stall=3).stop_reason == "generations"


def test_pareto_survival_and_crowding_distance_match_deap(rng):
    individuals = [Genome([i], fitness_class((-1.0, 1.0, -1.0))) for i in range(60)]
    for individual in individuals:
        individual.fitness.values = tuple(rng.random(3))
    expected = tools.selNSGA2(individuals, 60)
    distances = [3 * individual.fitness.crowding_dist for individual in individuals]
    assign_crowding(individuals)
    assert [individual.fitness.crowding_dist for individual in individuals] == pytest.approx(
        distances
    )
    size = sum(map(len, tools.sortNondominated(individuals, 20)))
    actual = survive_pareto(individuals[:size], individuals[size:])
    assert {individual[0] for individual in actual} == {
        individual[0] for individual in expected[:size]
    }


def test_lexicase_run_ranks_by_total_error(make_onemax_toolbox):
    toolbox, totals = make_onemax_toolbox(weights=(-1.0,) * 30, length=30), []
    toolbox.register(
        "evaluate", lambda individual: totals.append(sum(individual)) or tuple(individual)
    )
    toolbox.register("select", tools.selLexicase)
    run = evolve(toolbox, 20, 100, target=2)
    assert run.stop_reason == "target"
    assert sum(run.best) == min(totals) == run.logbook[-1]["best"] <= 2
    assert evolve(toolbox, 20, 5, target=0, rank_by="first").generation == 0
    toolbox.register("select", tools.selTournament, tournsize=2)
    assert evolve(toolbox, 20, 0).rank_by == "first"


@pytest.mark.parametrize(("migrants", "reached"), [(0, [1, 1, 1, 1, 1]), (1, [1, 1, 2, 2, 3])])
def test_best_individual_migrates_around_ring(migrants, reached, make_onemax_toolbox):
    toolbox, counts = make_onemax_toolbox(), []
    first = toolbox.population(n=12)
    first[0][:] = [1] * 40

    def count(run):
        counts.append(sum(first[0] in island for island in run.islands))

    islands = Islands(3, interval=2, migrants=migrants)
    run = evolve(toolbox, generations=4, population=first, islands=islands, callbacks=count)
    assert counts == reached
    assert list(map(len, run.islands)) == [4, 4, 4]


def test_islands_share_budget_and_accept_deap_migration(make_onemax_toolbox):
    toolbox, migrations = make_onemax_toolbox(), []
    toolbox.register(
        "migrate", lambda demes: migrations.append(tools.migRing(demes, 2, tools.selBest))
    )
    run = evolve(toolbox, 10, 100, islands=3, max_evaluations=340)
    assert run.logbook.select("nevals") == [30] * 11 + [10]
    assert len(migrations) == 2
    assert len(evolve(toolbox, 10, 5, islands=3, max_evaluations=15).islands) == 2


def test_knapsack_with_set_individuals_finds_whole_front(
    create_individual_class, make_onemax_toolbox
):
    toolbox, set_class, values = (
        make_onemax_toolbox(),
        create_individual_class(set, (-1.0, 1.0)),
        [5, 9, 2, 7, 4, 8],
    )
    toolbox.register(
        "population", lambda n: [set_class(random.sample(range(6), 2)) for _ in range(n)]
    )
    toolbox.register("evaluate", lambda items: (len(items), sum(values[i] for i in items)))
    toolbox.register("mate", lambda a, b: (set_class(a & b), set_class(a ^ b)))
    toolbox.register("mutate", lambda items: (set_class(items ^ {random.randrange(6)}),))
    toolbox.register("select", tools.selNSGA2)
    front = evolve(toolbox, 10, 40).front
    assert [individual.fitness.values[1] for individual in front] == [0, 9, 17, 24, 29, 33, 35]


def make_incrementing_toolbox():
    """Return a strategy that increments a copy of the last individual, keeping its fitness."""
    toolbox, last = base.Toolbox(), [Genome([0])]

    def generate():
        child = toolbox.clone(last[0])
        child[0] += 1
        return [child]

    toolbox.register("generate", generate)
    toolbox.register("update", lambda population: last.insert(0, population[0]))
    toolbox.register("evaluate", lambda individual: (-individual[0],))
    return toolbox


def test_all_generated_individuals_are_evaluated():
    assert evolve(make_incrementing_toolbox(), generations=3).best.fitness.values == (-4,)


def test_population_size_that_generate_ignores_raises():
    assert len(evolve(make_incrementing_toolbox(), 1, 1).population) == 1
    with pytest.raises(ValueError, match="population_size=5 would have no effect"):
        evolve(make_incrementing_toolbox(), 5)


def test_compare_rejects_reused_strategy():
    toolbox = make_incrementing_toolbox()
    with pytest.raises(ValueError, match="must make a new toolbox"):
        compare({"shared": lambda seed: toolbox}, seeds=2, generations=1)


def test_registered_population_size_is_default(make_onemax_toolbox):
    toolbox = make_onemax_toolbox()
    toolbox.register("population", toolbox.population, n=7)
    assert [len(evolve(toolbox, size, 0).population) for size in (None, 4)] == [7, 4]


@pytest.mark.parametrize(("alias", "rate"), [("mate", "cxpb"), ("mutate", "mutpb")])
def test_operator_with_zero_probability_may_be_unregistered(alias, rate, make_onemax_toolbox):
    toolbox = make_onemax_toolbox()
    toolbox.unregister(alias)
    run = evolve(toolbox, 10, 5, **{rate: 0})
    assert run.logbook[-1]["best"] > run.logbook[0]["best"]


def test_offspring_of_one_samples_mates_from_all_selected_parents(make_onemax_toolbox):
    toolbox, parents = make_onemax_toolbox(), set()
    toolbox.register("select", tools.selBest)
    toolbox.register("mate", lambda *pair: parents.update(map(tuple, pair)) or pair)
    toolbox.register("survive", lambda parents, offspring: parents)
    run = evolve(toolbox, 6, 30, offspring=1, cxpb=1)
    assert run.logbook.select("nevals")[1:] == [1] * 30
    assert len(parents) == 6


def test_n_jobs_parallelizes_plain_toolbox(make_onemax_toolbox):
    toolbox = make_onemax_toolbox()
    toolbox.register(
        "evaluate", lambda individual: (threading.current_thread() is threading.main_thread(),)
    )
    with parallel_config(backend="threading"):
        assert evolve(toolbox, 4, 0, n_jobs=2).best.fitness.values == (0,)


def test_defaults_of_wrong_type_raises(make_onemax_toolbox):
    toolbox = make_onemax_toolbox()
    toolbox.defaults = {"cxpb": 0.5}
    with pytest.raises(TypeError, match="defaults must be"):
        evolve(toolbox)


def test_statistic_named_best_replaces_builtin_column(make_zdt1_toolbox):
    stats = tools.Statistics(lambda individual: individual.fitness.values)
    stats.register("best", min)
    run = evolve(make_zdt1_toolbox(), 8, 2, stats=stats)
    assert run.logbook[-1]["best"] == min(
        individual.fitness.values for individual in run.population
    )
    assert run.logbook.header.count("best") == 1


def test_toolbox_with_vary_and_strategy_raises():
    X = np.random.default_rng(0).normal(size=(30, 2))
    toolbox = hybrid.toolbox(X, X[:, 0] > 0, code="real", preset="paper", random_state=0)
    strategy = cma.Strategy([0.0] * toolbox.layout.n_genes, sigma=1.0)
    toolbox.register("generate", strategy.generate, toolbox.encode)
    toolbox.register("update", strategy.update)
    with pytest.raises(ValueError, match=r"unregister\('vary'\)"):
        evolve(toolbox, generations=1)
    toolbox.unregister("vary")
    assert len(evolve(toolbox, generations=1).population) == strategy.lambda_


def swap_tails(first, second):
    first[2:], second[2:] = second[2:], first[2:]
    return first, second


def swap_through_views(first, second):
    first_head, second_head, saved_head = first[:2], second[:2], first[:2].copy()
    first_head[...] = second_head
    second_head[...] = saved_head
    return first, second


@pytest.mark.parametrize("shape", [(5,), (5, 2)])
@pytest.mark.parametrize(
    "mate",
    [tools.cxESTwoPoint, partial(tools.cxUniform, indpb=0.5), swap_tails, swap_through_views],
)
def test_crossover_of_ndarray_individuals_conserves_genes(mate, shape, create_individual_class):
    random.seed(0)
    cls, toolbox = create_individual_class(np.ndarray, (1.0,)), base.Toolbox()
    genes = np.arange(8.0 * np.prod(shape)).reshape(8, *shape)
    parents = list(map(cls, genes))
    for parent in parents:
        parent.strategy = -np.array(parent)
    toolbox.register("mate", mate)
    toolbox.register("mutate", lambda individual: (individual,))
    offspring = breed(parents, toolbox, cxpb=1)
    assert not np.array_equal(offspring, genes)
    assert set(np.ravel(offspring)) == set(genes.ravel())
    assert set(np.ravel([-child.strategy for child in offspring])) == set(genes.ravel())
    assert {(type(child), type(child.strategy)) for child in offspring} == {(cls, np.ndarray)}


@pytest.mark.parametrize("size", [1, 2, 7, 10])
def test_crowded_tournament_accepts_any_population_size(size, make_zdt1_toolbox):
    toolbox = make_zdt1_toolbox()
    toolbox.register("select", lambda individuals, k: tools.selTournamentDCD(individuals, k))
    assert len(evolve(toolbox, size, 2).population) == size


@pytest.mark.parametrize("select", [tools.selNSGA2, tools.selRandom])
def test_front_and_best_honor_overridden_dominates(select, make_zdt1_toolbox):
    toolbox = make_zdt1_toolbox()
    toolbox.register("select", select)

    def dominates(fitness, other):
        is_feasible, is_other_feasible = fitness.values[0] > 0.5, other.values[0] > 0.5
        if is_feasible != is_other_feasible:
            return is_feasible
        return base.Fitness.dominates(fitness, other)

    type(toolbox.individual().fitness).dominates = dominates
    run = evolve(toolbox, 12, 8)
    assert min(member.fitness.values[0] for member in [run.best, *run.front, *run.population]) > 0.5


@pytest.mark.parametrize("container", [list, np.ndarray])
@pytest.mark.parametrize("noise", [False, Noise(test_samples=2)])
def test_changes_by_evaluate_are_returned_from_worker_processes(
    container, noise, create_individual_class, make_zdt1_toolbox
):
    cls = create_individual_class(container, (-1.0,))

    def evaluate(individual, seed=None):
        individual[0] = 0.5
        individual.is_repaired = True
        return (sum(individual),)

    def evolve_population(n_jobs):
        toolbox = make_zdt1_toolbox()
        toolbox.register("population", lambda n: [cls([random.random()] * 3) for _ in range(n)])
        toolbox.register("select", tools.selBest)
        toolbox.register("evaluate", evaluate)
        population = evolve(toolbox, 4, 2, noise=noise, n_jobs=n_jobs).population
        return [(type(member), list(member), member.is_repaired) for member in population]

    assert evolve_population(n_jobs=2) == evolve_population(n_jobs=1)
    assert getattr(creator, cls.__name__) is cls
