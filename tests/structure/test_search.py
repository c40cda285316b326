"""The structure search: its operators, its fitness and the pool that results from it."""

import pickle
import random

import numpy as np
import pytest
from deap import algorithms, tools
from sklearn.model_selection import TimeSeriesSplit

from deap_nn import ensemble, evolve, problems, structure
from deap_nn.evolution import FitnessMax, FitnessMin
from deap_nn.networks import Adam, LevenbergMarquardt
from deap_nn.structure import Space

X, Y = problems.surface(2, 80, random_state=0)


def make_toolbox(y=Y, **parameters):
    defaults = {"preset": "paper", "trainer": LevenbergMarquardt(8), "random_state": 0}
    return structure.toolbox(X, y, **(defaults | parameters))


class ListIndividual(list):
    def __init__(self, genes):
        super().__init__(genes)
        self.fitness = FitnessMin()


def test_probabilities_are_estimated_per_layer():
    space = Space(2, 2, ["tanh", "relu"])
    probabilities = structure.estimate_probabilities([[0, 1, 2, 2], [1, 1, 0, 2]], space)
    np.testing.assert_allclose(probabilities, [[0.25, 0.75, 0], [0.25, 0, 0.75]])


def test_sampled_gene_frequencies_match_probabilities(rng):
    space = Space(2, 3, ["tanh", "relu"], options={"skip": (False, True)})
    expected = np.array([[0.2, 0.8, 0], [0.5, 0.1, 0.4], [0.3, 0.7, 0]])
    sample = structure.sample_structures(expected, 4000, space, rng=rng)
    np.testing.assert_allclose(
        structure.estimate_probabilities(sample, space), expected, atol=0.025
    )


def test_paper_prior_omits_half_of_the_neurons():
    toolbox = make_toolbox()
    np.testing.assert_allclose(toolbox.space.prior, [[0.5] + [0.5 / 7] * 7] * 3)
    assert (np.array(toolbox.population(n=400)) == 0).mean() == pytest.approx(0.5, abs=0.03)


def test_decoding_skips_empty_layers():
    design = Space().design([2, 0, 1, 0, 0] + [0] * 9 + [5])
    assert design.hidden == (("sigmoid", "tanh"), ("relu",))


def test_genome_without_neurons_decodes_to_linear_model():
    y = X @ [2.0, -1.0]
    network = make_toolbox(y, trainer=None).decode([0] * 15)
    assert network.n_neurons == 0
    np.testing.assert_allclose(network.predict(X), y, atol=1e-3)


@pytest.mark.parametrize("max_neurons", [0, 3, 20])
def test_max_neurons_limits_size_and_excludes_ramp_inputs(max_neurons):
    toolbox = make_toolbox(preset="tuned", max_neurons=max_neurons)
    designs = list(map(toolbox.space.design, toolbox.population(n=100)))
    assert max(sum(map(len, design.hidden)) for design in designs) == max_neurons
    assert not any("ramps" in design.inputs for design in designs)


def test_operators_preserve_custom_individual_class(rng):
    first, second = ListIndividual([0] * 15), ListIndividual([1] * 15)
    assert structure.cx_uniform(first, second, rng=rng)[0] is first
    assert 0 < sum(first) == 15 - sum(second)
    (mutant,) = structure.mut_redraw(first, Space(), indpb=1.0, rng=rng)
    assert type(mutant) is ListIndividual
    assert max(mutant) > 1


def test_fitness_is_independent_of_evaluation_order_and_pickling():
    toolbox, unused_toolbox = make_toolbox(), make_toolbox()
    run = evolve(toolbox, 8, 3)
    for individual in reversed(run.population):
        assert unused_toolbox.evaluate(individual) == individual.fitness.values
    assert pickle.loads(pickle.dumps(toolbox)).evaluate(run.best) == run.best.fitness.values


def test_pruning_of_poor_design_does_not_affect_other_fitness_values(rng):
    x = rng.uniform(-3, 3, (150, 1))
    first, second = (
        structure.toolbox(x, np.sin(2 * x[:, 0]), effort=0.05, random_state=0) for _ in range(2)
    )
    linear, periodic = (first.space.encode(hidden, width=2) for hidden in ([], [["sine"] * 2]))
    assert first.evaluate(linear)[0] > 0.8
    assert len(first.fitness.get_cached_results(first.fitness.get_design(linear))) == 2
    assert first.evaluate(periodic) == second.evaluate(periodic)
    assert first.evaluate(linear) == second.evaluate(linear)


def test_higher_effort_increases_pool_size_and_flop_budget():
    low, high = (make_toolbox(preset="tuned", effort=effort) for effort in (0.2, 10))
    assert low.pool_builder.config.size < high.pool_builder.config.size
    assert low.fitness.flop_budget < high.fitness.flop_budget


def test_probabilities_converge_and_are_logged():
    toolbox = make_toolbox()
    toolbox.register("evaluate", lambda genome: (float(sum(gene != 4 for gene in genome[:5])),))
    toolbox.set_objectives("min")
    history = np.array(evolve(toolbox, 30, 10).logbook.select("probabilities"))
    np.testing.assert_array_equal(history, toolbox.probabilities)
    assert history.shape == (11, 3, 8)
    assert history[-1, 0, 4] > 0.9


def test_deap_generate_update_loop_matches_evolve():
    toolbox, hall_of_fame = make_toolbox(), tools.HallOfFame(1)
    algorithms.eaGenerateUpdate(toolbox, ngen=3, halloffame=hall_of_fame, verbose=False)
    expected = evolve(make_toolbox(), generations=2).best.fitness.values
    assert hall_of_fame[0].fitness.values == expected
    assert len(toolbox.probabilities) == 3


@pytest.mark.parametrize("search", ["ga", "random"])
def test_baseline_search_differs_only_after_initial_population(search):
    run, baseline = evolve(make_toolbox(), 8, 3), evolve(make_toolbox(search=search), 8, 3)
    assert run.logbook[0]["loss"] == baseline.logbook[0]["loss"]
    assert run.evaluations == baseline.evaluations
    assert run.population != baseline.population


def test_search_uses_reregistered_operators():
    def clear_genes(individual):
        individual[:] = [0] * len(individual)
        return (individual,)

    toolbox = make_toolbox()
    toolbox.register("mutate", clear_genes)
    toolbox.register("survive", lambda parents, offspring: offspring)
    assert not np.any(evolve(toolbox, 4, 1).population)


@pytest.mark.filterwarnings("ignore:evaluate was replaced")
def test_search_preserves_custom_individual_class_and_maximizes_its_fitness():
    def create_individual():
        individual = ListIndividual([0] * 15)
        individual.fitness = FitnessMax()
        return individual

    toolbox = make_toolbox()
    toolbox.register("individual", create_individual)
    toolbox.register("evaluate", lambda individual: (float(sum(individual)),))
    run = evolve(toolbox, 10, 10)
    assert set(map(type, run.population)) == {ListIndividual}
    assert run.best.fitness.values[0] > 10


def test_with_size_gives_pareto_front_of_error_and_neuron_count():
    random.seed(0)
    toolbox, front = make_toolbox(with_size=True), tools.ParetoFront()
    evolve(toolbox, 12, 3, halloffame=front)
    toolbox.register("select", tools.selNSGA2)
    algorithms.eaMuPlusLambda(
        toolbox.population(n=8), toolbox, 8, 8, 0.5, 0.5, 2, halloffame=front, verbose=False
    )
    objectives = sorted({individual.fitness.values for individual in front})
    assert len(objectives) > 1
    assert np.all(np.diff(objectives, axis=0)[:, 1] < 0)
    assert toolbox.decode(front[0]).n_neurons == front[0].fitness.values[1]


def test_with_size_selects_both_ends_of_pareto_front_equally_often():
    toolbox, objectives = make_toolbox(with_size=True), [(0.1, 12), (0.4, 6), (0.9, 1), (1.0, 13)]
    population = toolbox.population(n=4)
    for individual, values in zip(population, objectives, strict=True):
        individual.fitness.values = values
    selected = [parent.fitness.values for parent in toolbox.select(population, 3000)]
    frequencies = [selected.count(values) / 3000 for values in objectives]
    assert frequencies == pytest.approx([1 / 3, 1 / 3, 1 / 3, 0], abs=0.04)


@pytest.mark.parametrize("preset", ["paper", "tuned"])
def test_pool_is_distinct_and_independent_of_cache_n_jobs_and_batching(preset):
    toolbox = make_toolbox(preset=preset, max_neurons=10)
    run = evolve(toolbox, 8, 1)
    pool = structure.pool(toolbox, run, 5)
    assert pool.outputs.shape == pool.predict(X).shape == (80, 5)
    assert len({network.weights.tobytes() for network in pool}) == 5
    rebuilt = structure.pool(pickle.loads(pickle.dumps(toolbox)), run, 5, n_jobs=2, max_time=1e6)
    np.testing.assert_array_equal(rebuilt.predict(X), pool.predict(X))


def test_tuned_pool_outputs_are_out_of_fold(rng):
    noise, trainer = rng.normal(size=80), LevenbergMarquardt(60, 1e-3, automatic=False)
    toolbox = make_toolbox(noise, preset="tuned", space=Space(), trainer=trainer)
    largest = ListIndividual([2] * 15)
    largest.fitness.values = toolbox.evaluate(largest)
    pool = structure.pool(toolbox, [largest])
    assert np.corrcoef(pool.outputs[:, 0], noise)[0, 1] < 0.3
    assert np.corrcoef(pool.predict(X)[:, 0], noise)[0, 1] > 0.7


def test_tuned_pool_outputs_are_nan_for_rows_that_are_never_validated():
    toolbox = make_toolbox(preset="tuned", max_neurons=4, cv=TimeSeriesSplit(3))
    outputs = structure.pool(toolbox, evolve(toolbox, 2, 0)).outputs
    assert np.isnan(outputs[:20]).all()
    assert np.isfinite(outputs[20:]).all()


def test_formula_fitted_to_paper_pool_outputs_generalizes_to_new_rows():
    toolbox = make_toolbox(trainer=LevenbergMarquardt(30))
    pool = structure.pool(toolbox, evolve(toolbox, 8, 1), 6)
    np.testing.assert_array_equal(pool.outputs, pool.predict(X))
    formula_toolbox = ensemble.toolbox(pool.outputs, Y, preset="paper", random_state=0)
    formula = formula_toolbox.decode(evolve(formula_toolbox, 200, 20).best)
    X_test, y_test = problems.surface(2, 500, random_state=1)
    outputs = pool.predict(X_test)
    median_member_error = np.median(np.abs(outputs - y_test[:, None]).mean(axis=0))
    assert np.abs(formula.predict(outputs) - y_test).mean() < 1.2 * median_member_error
    best_training_error = np.abs(pool.outputs - Y[:, None]).mean(axis=0).min()
    assert np.abs(formula.predict(pool.outputs) - Y).mean() < 1.001 * best_training_error


def test_pool_excludes_penalized_structures():
    toolbox = make_toolbox(preset="tuned", trainer=Adam(20))
    # Gene 15 is the width, whose first two values give at most 2 neurons per position.
    toolbox.decorate("evaluate", tools.DeltaPenalty(lambda genome: genome[15] < 2, 1e3))
    pool = structure.pool(toolbox, evolve(toolbox, 12, 0))
    assert max(network.n_neurons for network in pool) <= 30


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: make_toolbox(preset="best"), "preset must be one of 'paper', 'tuned'"),
        (lambda: make_toolbox(cv=1), "cv must"),
        (lambda: make_toolbox(max_neurons=-1), "max_neurons must"),
        (lambda: make_toolbox(groups=[1, 2]), "groups must"),
        (lambda: make_toolbox().evaluate([1, 2]), "15 genes"),
        (lambda: make_toolbox().evaluate([9] * 15), "from 0 to 7"),
        (lambda: structure.sample_structures(np.ones((3, 8)), 1, Space()), "probabilities must"),
    ],
)
def test_invalid_argument_is_rejected_by_name(call, message):
    with pytest.raises(ValueError, match=message):
        call()
