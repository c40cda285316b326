from functools import partial

import numpy as np
import pytest

from deap_nn import control
from deap_nn.control.genome import QuadraticFamily
from deap_nn.control.search import MirroredStrategy
from deap_nn.networks import Network


def test_quadratic_family_approximates_products_of_inputs():
    genome = control.toolbox("Pendulum-v1").search.genome
    family, rng = QuadraticFamily(genome), np.random.default_rng(0)
    point = rng.normal(size=10)
    terms = family.weight_stds[family.weight_stds > 0] * point
    X = rng.uniform(-1.5, 1.5, size=(50, 3))
    first, second = np.triu_indices(3)
    expected = np.column_stack([X[:, first] * X[:, second], np.ones(50), X]) @ terms
    actual = Network(genome.architecture, family.compute_weights(point)).predict(X)[:, 0]
    np.testing.assert_allclose(actual, expected, atol=0.03 * expected.std())


def test_strategy_converges_on_noisy_sphere():
    strategy, rng = MirroredStrategy(5, floor=0.05), np.random.default_rng(0)
    for _ in range(150):
        mutations = strategy.sample_mutations(10, rng)
        points = strategy.compute_point(mutations)
        strategy.update(mutations, rng.normal(size=10) - ((points - 8) ** 2).sum(axis=1))
    assert strategy.average == pytest.approx(8, abs=0.3)


def test_equal_rewards_increase_step_size_and_leave_mean_unchanged():
    strategy = MirroredStrategy(5, floor=0.1)
    strategy.update(strategy.sample_mutations(10, np.random.default_rng(0)), np.zeros(10))
    assert strategy.step_size > 1
    assert not strategy.mean.any()


def test_restarts_cycle_through_families_with_growing_population():
    toolbox, sizes = control.toolbox("CartPole-v1", random_state=0), {}
    for _ in range(200):
        population = toolbox.generate()
        sizes.setdefault(toolbox.report()["family"], len(population))
        for individual in population:
            individual.fitness.values = (0,)
        toolbox.update(population)
    assert list(sizes) == ["linear", "quadratic", "network"]
    assert sizes["linear"] < sizes["quadratic"] < sizes["network"]
    assert len(toolbox.finalists()) == 3


def test_update_is_independent_of_order_and_refuses_incomplete_generation():
    def generate_after_updates(reorder):
        toolbox = control.toolbox("CartPole-v1", random_state=0)
        for _ in range(6):
            population = toolbox.generate()
            for individual in population:
                individual.fitness.values = (sum(individual),)
            toolbox.update(reorder(population))
        return toolbox.generate()

    assert generate_after_updates(list) == generate_after_updates(partial(sorted, key=sum))
    with pytest.raises(ValueError, match="all individuals that generate last returned"):
        generate_after_updates(lambda population: population[2:])
