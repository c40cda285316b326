import random
from functools import partial

import numpy as np
import pytest
from deap import base, cma, tools

from deap_nn import batch_map, evolve, vectorized
from deap_nn.evolution import FitnessMax, Genome, Noise
from deap_nn.support import deadline


def compute_sphere(individual):
    return sum(gene**2 for gene in individual)


def evaluate_with_seed(individual, seed):
    return (compute_sphere(individual) + random.Random(f"{seed}{individual[0]}").gauss(0, 1),)


def evaluate_without_seed(individual):
    return (compute_sphere(individual) + random.gauss(0, 1),)


def make_ga_toolbox(evaluate, seed=0):
    random.seed(seed)
    toolbox = base.Toolbox()
    toolbox.calls = calls = []
    toolbox.register(
        "population", lambda n: [Genome([random.uniform(-3, 3)] * 3) for _ in range(n)]
    )
    toolbox.register("map", lambda f, items: calls.extend(items) or batch_map(f, items))
    toolbox.register("evaluate", evaluate)
    toolbox.register("mate", tools.cxBlend, alpha=0.3)
    toolbox.register("mutate", tools.mutGaussian, mu=0, sigma=0.2, indpb=0.5)
    toolbox.register("select", tools.selTournament, tournsize=2)
    return toolbox


def make_cma_toolbox(evaluate=evaluate_with_seed):
    toolbox = make_ga_toolbox(evaluate)
    del toolbox.calls
    np.random.seed(0)  # noqa: NPY002 - DEAP's CMA-ES draws from the global generator.
    toolbox.strategy, toolbox.checkpointed = cma.Strategy([2.0] * 3, 1.0, lambda_=8), ["strategy"]
    toolbox.register("generate", toolbox.strategy.generate, Genome)
    toolbox.register("update", toolbox.strategy.update)
    toolbox.register("finalists", lambda: [Genome(toolbox.strategy.centroid)])
    return toolbox


def test_reported_fitness_is_unbiased_with_calibrated_standard_error():
    runs = [evolve(make_ga_toolbox(evaluate_with_seed, seed), 8, 4) for seed in range(40)]
    z_scores = [
        (run.best.fitness.values[0] - compute_sphere(run.best)) / run.standard_error for run in runs
    ]
    assert abs(np.mean(z_scores)) < 0.45
    assert 0.7 < np.std(z_scores) < 1.35
    assert all(run.logbook[-1]["best"] == run.best.fitness.values[0] for run in runs)


def test_parents_and_offspring_share_seeds_of_generation():
    batches = []

    def record(genomes, seeds):
        batches.append(seeds)
        return (genomes**2).sum(axis=1)

    toolbox = make_ga_toolbox(vectorized(record))
    run = evolve(toolbox, 5, 2, noise=Noise(samples=3))
    assert run.logbook.select("nevals")[:2] == [15, 30]
    assert batches[1] == batches[2] == batches[1][:3] * 5
    assert not set(batches[0]) & set(batches[1])
    assert len(set(batches[-1]) - {seed for batch in batches[:-1] for seed in batch}) == 40
    assert toolbox.evaluate([1, 2], seed=7) == (5.0,)
    assert batches[-1] == [7]


@pytest.mark.filterwarnings("ignore:The fitness is noisy")
@pytest.mark.parametrize("budget", [1, 2, 3, 7, 30, 101, 500])
@pytest.mark.parametrize("noise", [None, Noise(samples=3)])
@pytest.mark.parametrize(
    "evaluate",
    [evaluate_with_seed, evaluate_without_seed, lambda individual: (compute_sphere(individual),)],
)
def test_all_evaluations_are_logged_and_within_budget(evaluate, noise, budget):
    toolbox = make_ga_toolbox(evaluate)
    run = evolve(toolbox, 10, 1000, max_evaluations=budget, noise=noise, target=-9)
    assert len(toolbox.calls) == run.evaluations == sum(run.logbook.select("nevals")) <= budget
    assert run.stop_reason == "max_evaluations"


def test_undeclared_noise_warns_once_without_extra_evaluations():
    with pytest.warns(UserWarning, match="fitness is noisy") as records:
        run = evolve(make_ga_toolbox(evaluate_without_seed), 20, 20)
    assert (len(records), run.evaluations) == (1, 420)


@pytest.mark.filterwarnings("error")
def test_exact_fitness_or_noise_false_does_not_warn():
    assert evolve(make_ga_toolbox(lambda genes: (compute_sphere(genes),)), 20, 20).generation == 20
    assert evolve(make_ga_toolbox(evaluate_without_seed), 20, 20, noise=False).generation == 20


def test_bound_seed_parameter_does_not_declare_noise():
    toolbox = make_ga_toolbox(evaluate_with_seed)
    for evaluate in (
        partial(evaluate_with_seed, seed=1),
        partial(lambda seed, genes: evaluate_with_seed(genes, seed), 1),
        lambda seed: evaluate_with_seed(seed, 1),
    ):
        toolbox.register("evaluate", evaluate)
        assert evolve(toolbox, 4, 1).standard_error is None


def test_seed_parameter_is_found_despite_undefined_annotation():
    def evaluate(individual: UndefinedType, seed: int):  # noqa: F821
        return evaluate_with_seed(individual, seed)

    assert evolve(make_ga_toolbox(evaluate), 4, 1).standard_error > 0


@pytest.mark.parametrize(
    "make_toolbox", [make_cma_toolbox, lambda: make_ga_toolbox(evaluate_with_seed)]
)
def test_target_stops_run_only_after_confirmation(make_toolbox):
    run = evolve(make_toolbox(), generations=60, target=1.0, noise=Noise(samples=2))
    assert run.stop_reason == "target"
    assert max(compute_sphere(run.best), run.best.fitness.values[0]) <= 1
    assert evolve(make_toolbox(), 8, 15, target=-0.7).stop_reason == "generations"


def test_candidate_from_finalists_alias_can_become_run_best():
    toolbox = make_ga_toolbox(evaluate_with_seed)
    toolbox.register("finalists", lambda: [Genome([0.0] * 3)])
    assert list(evolve(toolbox, 2, 0).best) == [0, 0, 0]


def test_final_test_fits_within_max_time(monkeypatch):
    toolbox = make_ga_toolbox(evaluate_with_seed)
    monkeypatch.setattr(deadline.time, "monotonic", lambda: len(toolbox.calls) / 10)
    run = evolve(toolbox, 10, 1000, max_time=60)
    assert run.stop_reason == "max_time"
    assert run.logbook[-1]["seconds"] <= 60.3
    assert run.standard_error < 0.25


@pytest.mark.parametrize(
    "make_toolbox", [make_cma_toolbox, lambda: make_ga_toolbox(evaluate_with_seed)]
)
def test_resumed_noisy_run_equals_uninterrupted_run(make_toolbox, tmp_path):
    def run_evolution(generations, **options):
        toolbox = make_toolbox()
        vars(toolbox).pop("calls", None)
        return evolve(toolbox, 8, generations, **options)

    run_evolution(3, checkpoint=tmp_path / "run.json")
    resumed, expected = run_evolution(6, checkpoint=tmp_path / "run.json"), run_evolution(6)
    assert resumed.best == expected.best
    assert resumed.standard_error == expected.standard_error
    assert resumed.logbook.select("nevals", "best") == expected.logbook.select("nevals", "best")


def test_toolbox_finalist_gets_fitness_weights_of_run():
    toolbox = make_cma_toolbox(lambda individual, seed: (-compute_sphere(individual),))
    toolbox.register("generate", toolbox.strategy.generate, partial(Genome, fitness=FitnessMax))
    toolbox.register("finalists", lambda: [Genome([9.0] * 3), Genome([0.0] * 3)])
    best = evolve(toolbox, generations=2).best
    assert (list(best), best.fitness.weights) == ([0, 0, 0], (1,))
    toolbox.register("finalists", lambda: [toolbox.strategy.centroid])
    with pytest.raises(TypeError, match="finalists must return"):
        evolve(toolbox, generations=0)
