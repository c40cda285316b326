import pickle

import numpy as np
import pytest

from deap_nn import load, save
from deap_nn.control import Policy
from deap_nn.networks import Architecture, Network, Scaling


def make_random_network(n_inputs, hidden, n_outputs):
    rng = np.random.default_rng(0)
    architecture = Architecture(n_inputs, hidden, n_outputs, skip=True)
    table = Scaling.identity(n_inputs).table
    table[:, 3:5] = rng.uniform(0.5, 2, (n_inputs, 2))
    return Network(architecture, rng.normal(size=architecture.n_weights), Scaling(table, n_inputs))


@pytest.mark.parametrize("hidden", [[], [4], [3, 5]])
@pytest.mark.parametrize("n_memory", [0, 2])
def test_actions_and_memory_match_network_predictions(hidden, n_memory):
    network = make_random_network(3 + n_memory, hidden, 2 + n_memory)
    discrete = Policy(network, "discrete", 5, 6, n_memory)
    continuous = Policy(network, "continuous", [-1, -np.inf], [2, np.inf], n_memory)
    memory = np.zeros(n_memory)
    for observation in np.random.default_rng(1).normal(size=(20, 3)):
        outputs = network.predict([[*observation, *memory]])[0]
        scores, memory = outputs[:2], np.tanh(outputs[2:])
        assert discrete(observation) == 5 + scores.argmax()
        expected = np.clip(scores, continuous.low, continuous.high)
        np.testing.assert_allclose(continuous(observation), expected, rtol=1e-5)
        np.testing.assert_allclose(continuous.memory, memory, atol=1e-9)


def test_reset_and_pickling_clear_memory():
    policy = Policy(make_random_network(3, [2], 3), "continuous", [-99], [99], n_memory=2)
    first, second = policy([0.5]), policy([0.5])
    assert first != second
    assert pickle.loads(pickle.dumps(policy))([0.5]) == first
    policy.reset()
    assert policy([0.5]) == first


def test_float32_rounding_keeps_action_within_bounds():
    network = Network(Architecture(1, [], 1), [1, 0])
    policy = Policy(network, "continuous", [-0.1], [0.1])
    assert -0.1 <= float(policy([-5])[0]) < -0.0999
    assert 0.0999 < float(policy([5])[0]) <= 0.1


@pytest.mark.parametrize("observation", [[1.0], 1.0, [1, 2, 3], (np.zeros(2), {}), "ab"])
def test_observation_of_wrong_size_or_type_is_refused(observation):
    with pytest.raises(ValueError, match="observation must have 2 numbers"):
        Policy(make_random_network(2, [], 2), "discrete", 0, 1)(observation)


def test_network_with_wrong_outputs_or_activation_is_refused():
    with pytest.raises(ValueError, match="must output 3 scores"):
        Policy(make_random_network(2, [], 2), "discrete", 0, 2)
    with pytest.raises(ValueError, match="tanh neurons only"):
        Policy(make_random_network(2, [["relu"]], 2), "discrete", 0, 1)


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_non_finite_observation_is_refused(value):
    with pytest.raises(ValueError, match="observation must be finite"):
        Policy(make_random_network(2, [], 2), "discrete", 0, 1)([0, value])


def test_multi_discrete_action_is_argmax_of_each_score_group_after_saving(tmp_path):
    network = make_random_network(3, [4], 5)
    save(Policy(network, "multi_discrete", [[-1, 4]], [[1, 5]]), tmp_path / "policy.json")
    policy = load(tmp_path / "policy.json")
    observations = np.random.default_rng(1).normal(size=(20, 3))
    for observation, scores in zip(observations, network.predict(observations), strict=True):
        assert policy(observation).tolist() == [[scores[:3].argmax() - 1, scores[3:].argmax() + 4]]


@pytest.mark.parametrize(("low", "high"), [([0.5, 0], [1, 0.5]), ([0, 0], [1, np.inf])])
def test_non_integer_bounds_of_categorical_action_are_refused(low, high):
    with pytest.raises(ValueError, match="low and high must be integers"):
        Policy(make_random_network(2, [], 3), "multi_discrete", low, high)
