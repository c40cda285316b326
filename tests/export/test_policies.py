import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from deap_nn.control import Policy
from deap_nn.networks import Architecture, Network

OBSERVATIONS = np.random.default_rng(0).normal(size=(30, 3))
ACTIONS = {
    "multi_discrete": ([0, -1], [1, 1], 5),
    "discrete": (-1, 1, 3),
    "continuous": ([-0.3, -np.inf], [0.7, np.inf], 2),
}


def make_policy(kind, n_memory, parts=()):
    low, high, n_scores = ACTIONS[kind]
    architecture = Architecture(3 + n_memory, [4], n_scores + n_memory, skip=True)
    network = Network(architecture, np.random.default_rng(1).normal(size=architecture.n_weights))
    return Policy(network, kind, low, high, n_memory, parts)


@pytest.fixture(
    params=[("discrete", 0), ("multi_discrete", 1), ("discrete", 2), ("continuous", 1)], ids=str
)
def episode(request):
    """A policy, its inputs (observation, memory) and its outputs (action, next memory) by step."""
    policy, inputs, outputs = make_policy(*request.param), [], []
    for observation in OBSERVATIONS:
        inputs.append(np.append(observation, policy.memory))
        outputs.append(np.append(policy(observation), policy.memory))
    return policy, np.array(inputs), np.array(outputs)


def test_compiled_export_matches_policy_steps(episode, run_compiled):
    policy, inputs, outputs = episode
    assert_allclose(run_compiled(policy, inputs), outputs, rtol=1e-7)


def test_sympy_export_matches_policy_steps(episode, run_sympy):
    policy, inputs, outputs = episode
    assert_allclose(run_sympy(policy, inputs).reshape(outputs.shape), outputs, rtol=1e-7)


@pytest.mark.parametrize("kind", ACTIONS)
def test_python_export_matches_policy_across_resets(kind, load_python):
    policy = make_policy(kind, 2, [(("speed",), 1, None), (("gear",), 2, 1)])
    module = load_python(policy)
    for _ in range(2):
        for speed, gear, _ in OBSERVATIONS:
            observation = {"speed": speed, "gear": 1 + (gear > 0)}
            assert_array_equal(module["act"](observation), policy(observation), strict=True)
        policy.reset()
        module["reset"]()
