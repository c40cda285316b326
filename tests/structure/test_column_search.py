"""The search for column scales, and the transforms of columns."""

import numpy as np
from deap import algorithms
from sklearn.datasets import make_friedman1

from deap_nn import evolve, structure
from deap_nn.networks.transforms import Ranks, Whitening


def test_search_finds_five_relevant_columns_among_1000():
    for seed in range(3):
        X, y = make_friedman1(200, 1000, noise=1, random_state=seed)
        toolbox = structure.column_toolbox(X, y, random_state=0)
        selected_columns = set(toolbox.decode(evolve(toolbox).best).scales.nonzero()[0])
        assert set(range(5)) <= selected_columns
        assert len(selected_columns) < 8


def test_probabilistic_search_finds_better_scales_than_random_search(rng):
    X = rng.uniform(-1, 1, (400, 20))
    y = np.sin(3 * X[:, 0] * X[:, 1]) + X[:, 2] * X[:, 3] + 0.1 * rng.normal(size=400)
    costs = {}
    for search in ("probabilistic", "random"):
        toolbox = structure.column_toolbox(X, y, search=search, random_state=0)
        costs[search] = evolve(toolbox, generations=12, stall=99).best.fitness.values[0]
    assert costs["probabilistic"] < costs["random"] - 20


def test_toolbox_works_with_deap_generate_update_loop(rng):
    X = rng.normal(size=(150, 6))
    toolbox = structure.column_toolbox(X, np.sin(2 * X[:, 2]) * X[:, 4], random_state=0)
    algorithms.eaGenerateUpdate(toolbox, ngen=10, verbose=False)
    assert set(np.argsort(toolbox.decode(toolbox.generate()[0]).scales)[-2:]) == {2, 4}
    np.testing.assert_allclose(np.sum(toolbox.probabilities, axis=2), 1)


def test_ga_search_has_nonzero_mutation_rate(rng):
    X = rng.random((40, 5))
    toolbox = structure.column_toolbox(X, X[:, 0], search="ga", random_state=0)
    assert any(
        list(toolbox.mutate(toolbox.clone(individual))[0]) != list(individual)
        for individual in toolbox.population(n=40)
    )


def test_ranks_are_uniform_and_ties_get_their_mean_rank(rng):
    X = np.c_[rng.lognormal(sigma=3, size=1000), np.maximum(rng.normal(size=1000), 0)]
    ranks = Ranks.fit(X, np.arange(2)).compute(X)
    np.testing.assert_allclose(np.sort(ranks[:, 0]), np.linspace(0, 1, 1000), atol=0.032)
    np.testing.assert_allclose(ranks[X[:, 1] == 0, 1], 0.25, atol=0.03)


def test_whitening_retains_components_above_noise_level(rng):
    X = rng.normal(size=(300, 4)) * [1, 0.3, 0.1, 0.01] @ rng.normal(size=(4, 80))
    X += 1e-4 * rng.normal(size=X.shape)
    components = Whitening.fit(X, np.arange(80)).compute(X)
    assert 4 <= components.shape[1] < 20
    np.testing.assert_allclose(np.cov(components.T), np.eye(components.shape[1]), atol=0.01)
