"""The fitness functions and backpropagation, compared with reference code in NumPy."""

from dataclasses import replace

import numpy as np
import pytest
from deap import tools
from scipy.special import expit

from deap_nn import evolve, hybrid, problems
from deap_nn.hybrid import backpropagation


def decode_reference_weights(bits):
    codes = ["".join(map(str, bits[start : start + 16])) for start in range(0, len(bits), 16)]
    return np.array([-30 + 60 * int(code, 2) / 65535 for code in codes])


def compute_reference_signal(error, signal):
    return np.arctanh(np.clip(error, -0.9999, 0.9999)) if signal == "atanh" else error


def compute_reference_outputs(bits, X, Y, rate, signal):
    hidden_weights = decode_reference_weights(bits).reshape(-1, X.shape[1] + 1)
    activations = [np.append(expit(hidden_weights @ np.append(x, 1)), 1) for x in X]
    output_weights = np.zeros((Y.shape[1], len(hidden_weights) + 1))
    for _ in range(30):
        for activation, target in zip(activations, Y, strict=True):
            output = expit(output_weights @ activation)
            output_weights += rate * np.outer(
                compute_reference_signal(target - output, signal) * output * (1 - output),
                activation,
            )
    return np.array([expit(output_weights @ activation) for activation in activations])


def count_correct_outputs(outputs, Y, tolerance=0.5):
    return int(((np.abs(outputs - Y) <= tolerance) & (outputs != 0.5)).sum())


@pytest.mark.parametrize("signal", ["difference", "atanh"])
@pytest.mark.parametrize(
    ("data", "rate", "tolerance"),
    [(problems.xor(), 1.0, 0.5), (problems.parity(4), 1.0, 0.5), (problems.adder(2), 0.5, 0.3)],
)
def test_paper_fitness_matches_reference_implementation(data, rate, tolerance, signal):
    X, Y = data[0], data[1].reshape(len(data[1]), -1)
    settings = {"rate": rate, "signal": signal, "tolerance": tolerance}
    toolbox = hybrid.toolbox(X, Y, 6, preset="paper", random_state=0, **settings)
    population = toolbox.population(n=20)
    for individual, values in zip(
        population, toolbox.map(toolbox.evaluate, population), strict=True
    ):
        outputs = compute_reference_outputs(individual, X, Y, rate, signal)
        assert values == (count_correct_outputs(outputs, Y, tolerance),)
        np.testing.assert_allclose(toolbox.decode(individual).predict(X), outputs, atol=1e-4)


def test_standard_fitness_counts_each_row_once_across_chunks():
    rng = np.random.default_rng(0)
    X, y = rng.normal(size=(1501, 3)), rng.integers(2, size=1501)
    toolbox = hybrid.standard_toolbox(X, y, 5, random_state=0)
    population = toolbox.population(n=3)
    for individual, values in zip(
        population, toolbox.map(toolbox.evaluate, population), strict=True
    ):
        outputs = toolbox.decode(individual).predict(X)
        assert values == pytest.approx(
            (count_correct_outputs(outputs, y), np.mean((outputs - y) ** 2)), 1e-5
        )


def test_standard_fitness_uses_output_layer_of_genome():
    X, Y = problems.adder(2)
    toolbox = hybrid.standard_toolbox(X, Y, 4, preset="paper", random_state=0)
    for individual in toolbox.population(n=20):
        hidden_weights, output_weights = np.split(decode_reference_weights(individual), [20])
        activations = expit(np.c_[X, np.ones(16)] @ hidden_weights.reshape(4, 5).T)
        outputs = expit(np.c_[activations, np.ones(16)] @ output_weights.reshape(3, 5).T)
        assert toolbox.evaluate(individual) == (count_correct_outputs(outputs, Y),)


def test_output_of_one_half_is_not_counted_as_correct():
    toolbox = hybrid.toolbox(*problems.xor(), 2, preset="paper", steps=0, random_state=0)
    assert toolbox.evaluate(toolbox.individual()) == (0,)


@pytest.mark.parametrize("settings", [{"preset": "paper", "tie_break": True}, {}, {"goal": "loss"}])
def test_fitness_is_pure_and_independent_of_the_batch(settings):
    toolbox = hybrid.toolbox(*problems.adder(2), 5, random_state=0, **settings)
    population = toolbox.population(n=140)
    copies, state = list(map(toolbox.clone, population)), toolbox.rng.bit_generator.state
    assert toolbox.map(toolbox.evaluate, population) == list(map(toolbox.evaluate, population))
    assert population == copies
    assert toolbox.rng.bit_generator.state == state


def test_solved_output_layer_equals_weighted_ridge_solution():
    rng = np.random.default_rng(0)
    X, y, sample_weight = (
        rng.normal(size=(40, 2)),
        rng.normal(size=(40, 2)),
        rng.uniform(0.5, 2, 40),
    )
    y[:10, 1] = np.nan
    toolbox = hybrid.toolbox(X, y, 3, decay=0.3, sample_weight=sample_weight, random_state=0)
    network = toolbox.decode(toolbox.individual())
    activations = np.c_[network.hidden_outputs(X), np.ones(40)]
    target_weights = ~np.isnan(y) * sample_weight[:, None]
    errors = (
        np.nan_to_num(network.outputs.transform(y))
        - activations @ network.weights[9:].reshape(2, 4).T
    )
    negative_gradient = (
        errors * target_weights / target_weights[target_weights > 0].mean()
    ).T @ activations
    np.testing.assert_allclose(negative_gradient.ravel(), 0.3 * network.weights[9:], atol=1e-8)


@pytest.mark.parametrize("signal", ["difference", "atanh"])
def test_backprop_matches_reference_implementation(signal, monkeypatch):
    monkeypatch.setattr(backpropagation, "UPDATES_PER_CALL", 1000)
    X, Y = problems.adder(2)
    start = hybrid.backprop(X, Y, 3, iterations=0, random_state=0).network
    hidden_weights, output_weights = start.architecture.matrices(start.weights.copy())
    for _ in range(10):
        for x, target in zip(np.c_[X, np.ones(16)], Y, strict=True):
            activation = np.append(expit(hidden_weights @ x), 1)
            output = expit(output_weights @ activation)
            delta = 0.5 * compute_reference_signal(target - output, signal) * output * (1 - output)
            hidden_weights += np.outer(
                (delta @ output_weights * activation * (1 - activation))[:-1], x
            )
            output_weights += np.outer(delta, activation)
    run = hybrid.backprop(X, Y, 3, rate=0.5, signal=signal, iterations=10, random_state=0)
    np.testing.assert_allclose(
        run.network.weights, np.r_[hidden_weights.ravel(), output_weights.ravel()], atol=1e-9
    )
    assert run.logbook.select("gen") == list(range(11))
    assert run.logbook[-1]["loss"] == pytest.approx(((run.network.predict(X) - Y) ** 2).mean())


def test_finish_reaches_target_error_without_modifying_individual():
    X, y = problems.parity(4)
    toolbox = hybrid.toolbox(X, y, 6, preset="paper", random_state=0)
    best = evolve(toolbox).best
    before = toolbox.clone(best)
    finish = toolbox.finish(best)
    assert finish.stop_reason == "target"
    assert ((finish.network.predict(X) - y) ** 2).mean() <= 0.001 < finish.logbook[-2]["loss"]
    assert (best, best.fitness.values) == (before, before.fitness.values)


def test_improve_and_finish_reduce_loss():
    X, y = problems.surface(2, random_state=0)
    toolbox = hybrid.toolbox(X, y, 6, random_state=0)
    individual = toolbox.individual()
    (before,) = toolbox.evaluate(individual)
    (after,) = toolbox.evaluate(toolbox.improve([individual])[0])
    start, end = toolbox.finish(individual).logbook.select("loss")
    assert end < after < before / 2
    assert start == pytest.approx(after, rel=1e-3)


@pytest.mark.parametrize("column_count", [4, 60], ids=["levenberg", "adam and l-bfgs"])
def test_easy_problem_is_solved_in_initial_generation(column_count):
    X = np.random.default_rng(0).normal(size=(300, column_count))
    y = X[:, 0] * X[:, 1] > 0
    toolbox = hybrid.toolbox(X, y, 8, random_state=0)
    run = evolve(toolbox)
    assert (run.generation, run.stop_reason) == (0, "target")
    assert run.population == [run.best] * 4
    assert ((toolbox.decode(run.best).predict(X) > 0.5) == y).all()


def replace_evaluate(toolbox):
    toolbox.register(
        "evaluate", lambda individual: (abs(toolbox.decode(individual).weights).sum(),)
    )
    toolbox.set_objectives("min")


def remove_target(toolbox):
    toolbox.defaults = replace(toolbox.defaults, target=None)


@pytest.mark.parametrize("change", [replace_evaluate, remove_target])
def test_improve_trains_all_individuals_without_target(change):
    toolbox = hybrid.toolbox(*problems.xor(), 4, random_state=0)
    change(toolbox)
    assert len({tuple(individual) for individual in evolve(toolbox, 6, 0).population}) == 6


def test_run_finds_solution_that_satisfies_delta_penalty():
    toolbox = hybrid.toolbox(*problems.xor(), 4, random_state=0)
    toolbox.decorate("evaluate", tools.DeltaPenalty(lambda genes: genes[0] and genes[16], (0, 1)))
    run = evolve(toolbox)
    assert (run.stop_reason, run.best[0], run.best[16]) == ("target", 1, 1)


def test_improve_stops_at_stagnation_for_any_step_limit():
    toolbox = hybrid.toolbox(*problems.parity(5), 2, random_state=0)
    individual = toolbox.individual()
    [short], [long] = (
        toolbox.improve([toolbox.clone(individual)], steps=steps) for steps in (200, 10**7)
    )
    assert short == long != individual


def test_modifying_decoded_network_does_not_change_fitness():
    toolbox = hybrid.toolbox(*problems.adder(2), 5, random_state=0)
    individual = toolbox.individual()
    before = toolbox.evaluate(individual)
    toolbox.decode(individual).weights[:] = 0
    assert toolbox.evaluate(individual) == before
