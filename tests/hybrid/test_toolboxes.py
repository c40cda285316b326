"""Runs of the hybrid and standard toolboxes, and validation of their arguments."""

import pickle
import random

import numpy as np
import pytest
from deap import algorithms, cma, tools

from deap_nn import evolve, hybrid, problems
from deap_nn.networks import Activation

PARITY = problems.parity(4)
TOOLBOX_CASES = [
    (make_toolbox, preset)
    for make_toolbox in (hybrid.toolbox, hybrid.standard_toolbox)
    for preset in ("paper", "tuned")
]


def is_solved(toolbox, run, X, y):
    return run.stop_reason == "target" and ((toolbox.decode(run.best).predict(X) > 0.5) == y).all()


@pytest.mark.parametrize(
    ("data", "hidden", "settings"),
    [
        (problems.xor(), 2, {"preset": "paper"}),
        (PARITY, 6, {"preset": "paper"}),
        (PARITY, 6, {"preset": "paper", "code": "gray", "align": True, "signal": "atanh"}),
        (PARITY, 6, {"preset": "paper", "code": "real", "population_size": 51}),
        (PARITY, 6, {"preset": "paper", "bits": 7, "limit": 12}),
        (problems.adder(2), 6, {"preset": "paper", "rate": 0.5, "indpb": 0.005}),
        (problems.parity(8), 8, {}),
        (problems.adder(3), 8, {"code": "real"}),
        (problems.two_spirals(), 30, {}),
    ],
)
def test_hybrid_ga_classifies_all_patterns_correctly(data, hidden, settings):
    toolbox = hybrid.toolbox(*data, hidden, random_state=0, **settings)
    assert is_solved(toolbox, evolve(toolbox), *data)


@pytest.mark.parametrize("preset", ["paper", "tuned"])
def test_standard_ga_learns_parity(preset):
    toolbox = hybrid.standard_toolbox(*problems.parity(3), 5, preset=preset, random_state=0)
    assert is_solved(toolbox, evolve(toolbox), *problems.parity(3))


def test_tuned_preset_fits_numeric_targets_and_class_labels():
    X, y = problems.surface(1, random_state=0)
    toolbox = hybrid.toolbox(X, 1e6 * y, 4, random_state=0)
    assert (
        np.abs(toolbox.decode(evolve(toolbox, generations=3).best).predict(X) / 1e6 - y).max()
        < 0.02
    )
    labels = np.array(["a", "b", "c"])[np.digitize(y, [-0.5, 0.5])]
    toolbox = hybrid.toolbox(X, labels, 12, task="classification", random_state=0)
    predicted_indices = (
        toolbox.decode(evolve(toolbox, generations=5).best).predict(X).argmax(axis=1)
    )
    assert (np.unique(labels)[predicted_indices] == labels).mean() > 0.95


@pytest.mark.parametrize(("make_toolbox", "preset"), TOOLBOX_CASES)
def test_pickled_toolbox_reproduces_run_and_spawned_toolboxes_differ(make_toolbox, preset):
    toolbox = make_toolbox(*problems.parity(5), 2, preset=preset, random_state=0)
    first, second = toolbox.spawn(2)
    unpickled, state = pickle.loads(pickle.dumps(toolbox)), random.getstate()
    run = evolve(toolbox, 9, 4)
    assert len(run.population) == 9
    assert run.population == evolve(unpickled, 9, 4, n_jobs=2).population
    assert evolve(first, 9, 4).population != evolve(second, 9, 4).population
    assert toolbox.evaluate(run.best) == run.best.fitness.values
    assert random.getstate() == state


@pytest.mark.parametrize(("make_toolbox", "preset"), TOOLBOX_CASES)
def test_deap_loop_improves_best_fitness(make_toolbox, preset):
    random.seed(0)
    toolbox = make_toolbox(*problems.adder(2), 5, preset=preset, random_state=0)
    population, hall_of_fame = toolbox.population(n=40), tools.HallOfFame(2)
    before = max(toolbox.map(toolbox.evaluate, population))
    algorithms.eaMuPlusLambda(population, toolbox, 40, 40, 0.6, 0.4, 25, None, hall_of_fame, False)
    assert hall_of_fame[0].fitness.values > before
    assert hall_of_fame[0] != hall_of_fame[1]


@pytest.mark.parametrize(
    ("alias", "operator", "settings"),
    [
        ("mate", tools.cxTwoPoint, {}),
        ("mutate", tools.mutFlipBit, {"indpb": 0.01}),
        ("select", tools.selTournament, {"tournsize": 2}),
    ],
)
def test_reregistered_alias_is_called(alias, operator, settings):
    random.seed(0)
    toolbox, calls = hybrid.toolbox(*problems.parity(5), 2, preset="paper", random_state=0), []
    toolbox.register(alias, lambda *args: calls.append(alias) or operator(*args, **settings))
    assert evolve(toolbox, 10, 3).evaluations == 40
    assert len(calls) >= 3


@pytest.mark.parametrize("make_toolbox", [hybrid.toolbox, hybrid.standard_toolbox])
def test_real_genomes_work_with_deap_operators_and_cma(make_toolbox):
    random.seed(0)
    np.random.seed(0)  # noqa: NPY002 (deap.cma uses the global generator)
    X, y = problems.parity(3)
    toolbox = make_toolbox(X, y, 5, code="real", random_state=0)
    toolbox.register("mate", tools.cxBlend, alpha=0.5)
    toolbox.register("mutate", tools.mutGaussian, mu=0, sigma=2, indpb=0.1)
    assert is_solved(toolbox, evolve(toolbox), X, y)
    strategy = cma.Strategy(np.zeros(toolbox.layout.n_genes), sigma=3, lambda_=40)
    toolbox.register("generate", strategy.generate, toolbox.encode)
    toolbox.register("update", strategy.update)
    hall_of_fame = tools.HallOfFame(1)
    algorithms.eaGenerateUpdate(toolbox, 100, hall_of_fame, verbose=False)
    assert hall_of_fame[0].fitness.values[0] == 8


def test_standard_ga_solves_cart_pole():
    environment = pytest.importorskip("gymnasium").make("CartPole-v1")

    def compute_return(network, seeds=(0, 1, 2)):
        total = 0.0
        for seed in seeds:
            state, is_done = environment.reset(seed=seed)[0], False
            while not is_done:
                action = int(network.predict([state])[0, 0] > 0)
                state, step_reward, is_terminated, is_truncated, _ = environment.step(action)
                total, is_done = total + step_reward, is_terminated or is_truncated
        return total / len(seeds)

    toolbox = hybrid.standard_toolbox(fitness=compute_return, n_inputs=4, hidden=3, random_state=0)
    run = evolve(toolbox, 30, 60, target=500)
    assert run.stop_reason == "target"
    assert compute_return(toolbox.decode(run.best), seeds=range(10, 15)) >= 475


@pytest.mark.parametrize(
    "settings",
    [
        {"hidden": 0},
        {"preset": "best"},
        {"bits": 64},
        {"limit": 0},
        {"code": "hex"},
        {"p": 2},
        {"tolerance": 0.6},
        {"decay": -1},
        {"signal": "atanh"},
        {"signal": "tanh", "preset": "paper"},
        {"steps": -1},
        {"task": "ranking"},
    ],
)
def test_invalid_setting_is_rejected_by_name(settings):
    with pytest.raises(ValueError, match=f"^{next(iter(settings))} "):
        hybrid.toolbox(*PARITY, **settings)


def test_error_messages_name_valid_alternatives():
    with pytest.raises(ValueError, match="preset='tuned'"):
        hybrid.toolbox(PARITY[0], 2 * PARITY[1], preset="paper")
    with pytest.raises(TypeError, match="pm is not a setting"):
        hybrid.toolbox(*PARITY, pm=0.1)
    with pytest.raises(ValueError, match="either X and y, or fitness"):
        hybrid.standard_toolbox(PARITY[0])
    for preset in ("paper", "tuned"):
        toolbox = hybrid.toolbox(*PARITY, 6, preset=preset)
        with pytest.raises(ValueError, match="must have 480 genes"):
            toolbox.evaluate([0] * 479)
        with pytest.raises(ValueError, match="code='real'"):
            toolbox.evaluate([0.5] * 480)


def test_replaced_fitness_ignores_preset_target():
    toolbox = hybrid.toolbox(*problems.parity(4), hidden=4, preset="paper", random_state=0)
    count_correct = toolbox.evaluate
    toolbox.register("evaluate", lambda individual: (100 * count_correct(individual)[0],))
    toolbox.set_objectives("max")
    assert evolve(toolbox, 10, 3).stop_reason == "generations"


@pytest.mark.parametrize("hidden", [[], [3], [3, 2], (2, 2, 2)])
def test_standard_ga_accepts_any_layer_count(hidden):
    X, y = problems.xor()
    toolbox = hybrid.standard_toolbox(X, y if hidden else X.max(axis=1), hidden, random_state=0)
    run = evolve(toolbox, 60, 150)
    network = toolbox.decode(run.best)
    assert network.architecture.widths == (2, *hidden, 1)
    assert run.stop_reason == "target"
    assert (network.predict(X).round().ravel() == (y.ravel() if hidden else X.max(axis=1))).all()


def test_neuron_operators_work_in_every_layer():
    toolbox = hybrid.standard_toolbox(
        fitness=len, n_inputs=2, hidden=[4, 3], code="real", spread=1, random_state=0
    )
    first, second = toolbox.population(n=2)
    rows, genes = np.eye(2), list(second)
    before = toolbox.decode(second).predict(rows)
    hybrid.align_neurons(first, second, toolbox.layout)
    assert list(second) != genes
    assert toolbox.decode(second).predict(rows) == pytest.approx(before, abs=1e-5)
    changed = np.zeros(toolbox.layout.n_weights, bool)
    for _ in range(60):
        (mutant,) = hybrid.mut_neuron(toolbox.clone(first), toolbox.layout, rng=toolbox.rng)
        changed |= mutant.genes != first.genes
    assert [layer.all() for layer in toolbox.layout.split(changed)] == [True, True, False]


def test_standard_ga_spans_pareto_front_of_two_objectives():
    def compute_objectives(network):
        output = network.predict([[1.0]])[0, 0]
        return abs(output), -abs(output - 2)

    toolbox = hybrid.standard_toolbox(
        fitness=compute_objectives, n_inputs=1, hidden=[], maximize=[False, True], random_state=0
    )
    outputs = [
        toolbox.decode(individual).predict([[1.0]])[0, 0]
        for individual in evolve(toolbox, 20, 30).population
    ]
    assert -0.1 < min(outputs) < 0.2
    assert 1.8 < max(outputs) < 2.1


def test_fitness_with_seed_parameter_is_treated_as_noisy():
    def sample_noise(network, seed):
        return np.random.default_rng(seed).normal()

    run = evolve(hybrid.standard_toolbox(fitness=sample_noise, n_inputs=1, random_state=0), 4, 2)
    assert abs(run.best.fitness.values[0]) < 3 * run.standard_error


def test_standard_toolbox_rejects_settings_without_effect():
    for arguments in ({"steps": 5}, {"sample_weight": [1, 2]}, {"tie_break": False}):
        with pytest.raises(ValueError, match="requires X and y"):
            hybrid.standard_toolbox(fitness=len, n_inputs=1, **arguments)
    with pytest.raises(ValueError, match="X and y determine"):
        hybrid.standard_toolbox(*problems.xor(), n_outputs=3)


@pytest.mark.parametrize("bits", [3, 4, 6])
def test_tuned_preset_solves_parity_with_few_bits(bits):
    toolbox = hybrid.toolbox(*PARITY, 8, bits=bits, random_state=0)
    assert len(np.unique(toolbox.layout.weights(toolbox.population(n=20)))) > 4
    assert evolve(toolbox, generations=50).stop_reason == "target"


def test_step_activation_is_accepted_without_gradient_steps():
    X, y = problems.xor()
    step = Activation("step", np.sign)
    toolbox = hybrid.toolbox(X, y, 4, activation=step, steps=0, random_state=0)
    assert is_solved(toolbox, evolve(toolbox, 20, 50), X, y)


@pytest.mark.parametrize("preset", ["paper", "tuned"])
@pytest.mark.parametrize("alias", ["select", "evaluate", "individual", "mate"])
def test_pass_through_decorator_does_not_change_run(alias, preset):
    def wrap_function(function):
        return lambda *args, **kwargs: function(*args, **kwargs)

    expected, actual = (hybrid.toolbox(*PARITY, 3, preset=preset, random_state=0) for _ in range(2))
    actual.decorate(alias, wrap_function)
    assert evolve(actual, 6, 3).population == evolve(expected, 6, 3).population


@pytest.mark.parametrize(
    ("make_oversized", "name"),
    [
        (lambda: hybrid.toolbox(*PARITY, 10**6), "hidden"),
        (lambda: hybrid.backprop(*PARITY, 10**9), "hidden"),
        (lambda: hybrid.toolbox(np.eye(1000), np.arange(1000) % 2, 2000), "hidden"),
        (lambda: hybrid.standard_toolbox(*PARITY, [2000, 2000]), "hidden"),
        (lambda: hybrid.standard_toolbox(*PARITY, range(1, 10**9)), "hidden"),
        (lambda: hybrid.standard_toolbox(fitness=len, n_inputs=10**9), "n_inputs"),
        (lambda: evolve(hybrid.toolbox(*PARITY, 1000), 10**5), "population_size"),
    ],
)
def test_oversized_parameter_is_rejected_by_name(make_oversized, name):
    with pytest.raises(ValueError, match=name):
        make_oversized()
