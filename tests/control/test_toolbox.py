import gc
import pickle
import random
import uuid
from dataclasses import replace
from functools import partial

import gymnasium
import numpy as np
import pytest
from deap import algorithms, tools
from gymnasium import spaces, wrappers
from gymnasium.envs.registration import EnvSpec

from deap_nn import control, evolve
from deap_nn.networks import Architecture, Network

UNIT_BOX = spaces.Box(-1, 1, (1,))


class TargetEnvironment(gymnasium.Env):
    """The reward is the negative distance between the action and `get_target(observation)`."""

    def __init__(self, observation_space, action_space, get_target, length=8):
        self.observation_space, self.action_space = observation_space, action_space
        self.get_target, self.length = get_target, length

    def reset(self, *, seed=None, options=None):
        self.observation_space.seed(seed)
        self.step_count, self.observation = 0, self.observation_space.sample()
        return self.observation, {}

    def step(self, action):
        assert self.action_space.contains(action)
        error = np.abs(np.asarray(action) - self.get_target(self.observation)).mean()
        self.step_count, self.observation = self.step_count + 1, self.observation_space.sample()
        return self.observation, -error / self.length, self.step_count == self.length, False, {}


class RecallEnvironment(gymnasium.Env):
    """Only the first observation shows the action that is rewarded in step 6."""

    observation_space, action_space = spaces.Box(-1, 1, (1,)), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.cue, self.step_count = seed % 2, 0
        return np.float32([2 * self.cue - 1]), {}

    def step(self, action):
        self.step_count += 1
        is_finished = self.step_count == 6
        return np.float32([0]), float(is_finished and action == self.cue), is_finished, False, {}


def make_short_pendulum():
    return gymnasium.make("Pendulum-v1", max_episode_steps=8)


def run_episode(policy, env, seed):
    policy.reset()
    observation, total, is_finished = env.reset(seed=seed)[0], 0.0, False
    while not is_finished:
        observation, reward, terminated, truncated, _ = env.step(policy(observation))
        total, is_finished = total + reward, terminated or truncated
    return total


def test_best_fitness_equals_mean_reward_of_new_episodes():
    toolbox = control.toolbox("Pendulum-v1", max_steps=20, random_state=0)
    run = evolve(toolbox, generations=10)
    rewards = control.play(toolbox.decode(run.best), "Pendulum-v1", range(200), max_steps=20)
    assert run.best.fitness.values[0] == pytest.approx(rewards.mean(), abs=3 * run.standard_error)


@pytest.mark.parametrize("recurrent", [False, True])
@pytest.mark.parametrize("hidden", [None, 0, 3, [3, 2]])
def test_decoded_policy_reproduces_evaluated_reward(hidden, recurrent):
    toolbox = control.toolbox(
        make_short_pendulum, hidden=hidden, recurrent=recurrent, random_state=0
    )
    evolve(toolbox, generations=2, max_evaluations=40)
    individual = toolbox.generate()[0]
    (expected,) = toolbox.evaluate(individual, seed=5)
    evolve(toolbox, generations=2, max_evaluations=40)
    policy = toolbox.decode(individual)
    assert run_episode(policy, make_short_pendulum(), 5) == pytest.approx(expected)
    assert (policy.n_memory > 0) == recurrent
    if hidden is not None:
        assert policy.network.architecture.widths[1:-1] == tuple(np.atleast_1d(hidden or []))


def test_seeded_run_is_independent_of_n_jobs_and_of_global_generators():
    def evolve_genes(n_jobs):
        toolbox = control.toolbox("Pendulum-v1", max_steps=8, recurrent=True, random_state=3)
        run = evolve(toolbox, generations=3, n_jobs=n_jobs)
        return [*run.best, *run.best.fitness.values]

    initial_states = pickle.dumps((random.getstate(), np.random.get_state()))  # noqa: NPY002
    expected = evolve_genes(1)
    assert initial_states == pickle.dumps((random.getstate(), np.random.get_state()))  # noqa: NPY002
    assert expected == evolve_genes(2)


def test_resumed_run_equals_uninterrupted_run_across_restarts(tmp_path):
    def run_search(generations, checkpoint=None):
        toolbox = control.toolbox(RecallEnvironment, random_state=0)
        return evolve(toolbox, generations=generations, checkpoint=checkpoint)

    assert run_search(110, tmp_path / "run.json").logbook[-1]["restarts"] > 0
    resumed, expected = run_search(125, tmp_path / "run.json"), run_search(125)
    assert resumed.population == expected.population
    assert (resumed.best, resumed.best.fitness) == (expected.best, expected.best.fitness)
    with pytest.raises(ValueError, match="other data"):
        evolve(control.toolbox(RecallEnvironment, hidden=2), checkpoint=tmp_path / "run.json")


def test_recurrent_policy_recalls_first_observation():
    toolbox = control.toolbox(RecallEnvironment, recurrent=True, random_state=0)
    run = evolve(toolbox, target=1)
    assert control.play(toolbox.decode(run.best), RecallEnvironment, range(10)).min() == 1


def test_discrete_spaces_with_nonzero_start_are_learned():
    def make_environment():
        actions = spaces.Discrete(3, start=-1)
        return TargetEnvironment(
            spaces.Discrete(4, start=3), actions, lambda observation: observation % 3 - 1
        )

    assert (
        evolve(control.toolbox(make_environment, random_state=0), target=0).stop_reason == "target"
    )


@pytest.mark.parametrize(("offset", "size"), [(0, 1e-6), (0, 1e6), (3000, 1)])
def test_search_is_invariant_to_scale_and_offset_of_observations(offset, size):
    def make_environment():
        observations = spaces.Box(offset - size, offset + size, (1,), dtype=np.float64)
        actions = spaces.Box(-100, 100, (1, 2))
        return TargetEnvironment(
            observations, actions, lambda observation: 80 * (observation - offset) / size
        )

    # The zero action has the reward -40.
    run = evolve(control.toolbox(make_environment, random_state=0), generations=60, target=-25)
    assert run.stop_reason == "target"


def test_nested_observation_is_flattened_like_gymnasium():
    pair = spaces.Tuple([spaces.Discrete(3, start=1), spaces.MultiBinary(2)])
    grid = spaces.MultiDiscrete([[2, 3], [4, 2]])
    nested = spaces.Dict({"b": spaces.Box(-1, 1, (2, 2)), "a": pair, "c": grid}, seed=0)
    unbounded = spaces.Box(-np.inf, np.inf, (2,))
    toolbox = control.toolbox(lambda: TargetEnvironment(nested, unbounded, None), random_state=0)
    policy = toolbox.decode(toolbox.generate()[0])
    for observation in (nested.sample() for _ in range(5)):
        expected = policy.network.predict([spaces.flatten(nested, observation)])[0]
        np.testing.assert_allclose(policy(observation), expected, rtol=1e-5)


@pytest.mark.parametrize("name", ["Pendulum-v1", "FrozenLake-v1"])
def test_vector_environment_gives_same_run_as_single_environments(name):
    vector = partial(gymnasium.make_vec, name, 4, "sync")
    runs = [
        evolve(control.toolbox(source, max_steps=6, random_state=0), generations=2)
        for source in (name, vector)
    ]
    assert runs[0].population == runs[1].population
    assert runs[0].best.fitness == runs[1].best.fitness


def test_natively_vectorized_environment_is_learned():
    vector = partial(gymnasium.make_vec, "CartPole-v1", 20, "vector_entry_point")
    toolbox = control.toolbox(vector, max_steps=60, random_state=0)
    policy = toolbox.decode(evolve(toolbox, target=58).best)
    assert control.play(policy, "CartPole-v1", range(20), max_steps=60).mean() > 55


def test_toolbox_runs_in_ea_generate_update():
    toolbox, best = (
        control.toolbox("CartPole-v1", max_steps=30, random_state=0),
        tools.HallOfFame(1),
    )
    algorithms.eaGenerateUpdate(toolbox, 3, halloffame=best, verbose=False)
    assert best[0].fitness.values == toolbox.evaluate(best[0]) == (30,)


def test_policy_with_nan_reward_is_never_best():
    def make_environment():
        return wrappers.TransformReward(
            TargetEnvironment(
                spaces.Discrete(1), spaces.Discrete(2), lambda observation: 0, length=1
            ),
            lambda reward: reward or np.nan,
        )

    assert evolve(
        control.toolbox(make_environment, random_state=0), generations=5
    ).best.fitness.values == (-1,)


def test_invalid_arguments_are_named_in_errors():
    env = gymnasium.make("CartPole-v1")
    with pytest.raises(TypeError, match="function that creates"):
        control.toolbox(env)
    with pytest.raises(ValueError, match="new environment in each call"):
        evolve(control.toolbox(lambda: env))
    with pytest.raises(ValueError, match="action_space must be"):
        control.toolbox(lambda: TargetEnvironment(spaces.Discrete(2), spaces.Text(2), None))
    with pytest.raises(ValueError, match="observation_space must be"):
        control.toolbox(lambda: TargetEnvironment(spaces.Text(2), spaces.Discrete(2), None))
    with pytest.raises(ValueError, match="hidden must be"):
        control.toolbox("CartPole-v1", hidden=[4, 0])
    toolbox = control.toolbox("CartPole-v1")
    with pytest.raises(ValueError, match="same toolbox"):
        evolve(toolbox, population=toolbox.finalists())
    with pytest.raises(ValueError, match="4 observation components"):
        control.play(toolbox.decode(toolbox.generate()[0]), "Pendulum-v1")


def test_time_or_evaluation_limit_replaces_default_generations():
    def get_stop_reason(**limits):
        toolbox = control.toolbox(RecallEnvironment, random_state=0)
        toolbox.defaults = replace(toolbox.defaults, generations=1)
        return evolve(toolbox, callbacks=lambda run: run.generation == 3, **limits).stop_reason

    assert get_stop_reason() == get_stop_reason(max_time=600, generations=2) == "generations"
    assert get_stop_reason(max_time=600) == get_stop_reason(max_evaluations=10_000) == "callback"


def test_population_size_of_evolve_equals_that_of_toolbox():
    actual = evolve(control.toolbox(RecallEnvironment, random_state=0), 6, 2)
    expected = evolve(
        control.toolbox(RecallEnvironment, population_size=6, random_state=0), generations=2
    )
    assert len(actual.population) == 6
    assert actual.population == expected.population


def test_max_steps_can_exceed_registered_limit():
    toolbox = control.toolbox("MountainCar-v0", max_steps=210)
    zero_policy = toolbox.finalists()[0]
    assert toolbox.evaluate(zero_policy, seed=0) == (-210,)
    assert (
        list(control.play(toolbox.decode(zero_policy), "MountainCar-v0", [0, 1], max_steps=205))
        == [-205] * 2
    )


def make_tracking_environment(action_space=UNIT_BOX, observation_size=1, gain=1):
    """Return an environment in which the zero action has a mean reward of `-gain / 2`."""
    observation_space = spaces.Box(-1, 1, (observation_size,))
    return TargetEnvironment(observation_space, action_space, lambda x: gain * x[0], length=4)


@pytest.mark.parametrize(
    ("low", "high", "gain"), [(-100, 100, 1), (-1, 1e9, 1), (-1e6, 1e6, 1e3), (-1e4, 1e4, 1e4)]
)
def test_search_finds_scale_of_action_within_wide_bounds(low, high, gain):
    make_environment = partial(make_tracking_environment, spaces.Box(low, high, (1,)), gain=gain)
    run = evolve(control.toolbox(make_environment, random_state=0), generations=25)
    assert run.best.fitness.values[0] > -0.45 * gain


def test_initial_policies_for_many_observations_do_not_saturate_actions():
    make_environment = partial(make_tracking_environment, spaces.Box(-1, 1, (8,)), 100)
    toolbox = control.toolbox(make_environment, random_state=0)
    actions = [toolbox.decode(individual)(np.ones(100)) for individual in toolbox.generate()]
    assert 0 < np.abs(actions).max() < 0.5


@pytest.mark.parametrize(
    "action_space",
    [spaces.MultiDiscrete([3, 2], dtype=np.int8, start=[-1, 1]), spaces.MultiBinary(2)],
)
def test_multi_discrete_actions_are_learned(action_space):
    def make_environment():
        return TargetEnvironment(spaces.Discrete(2), action_space, lambda x: [x, 1], length=4)

    run = evolve(control.toolbox(make_environment, random_state=0), generations=100, target=0)
    assert run.stop_reason == "target"


@pytest.mark.parametrize("value", [np.nan, -np.inf])
def test_non_finite_observation_gives_nan_reward_and_stops_search(value):
    def make_environment():
        return wrappers.TransformObservation(make_tracking_environment(), lambda x: x * value, None)

    toolbox = control.toolbox(make_environment, random_state=0)
    with pytest.warns(UserWarning, match="observation, at the flattened index 0"):
        assert np.isnan(control.play(toolbox.decode(toolbox.generate()[0]), make_environment, [0]))
    with pytest.warns(UserWarning, match="NaN"), pytest.raises(ValueError, match="observation"):
        evolve(toolbox, generations=1)


def test_reward_may_be_array_of_one_element_only():
    def evaluate(convert):
        toolbox = control.toolbox(
            lambda: wrappers.TransformReward(make_tracking_environment(), convert), random_state=0
        )
        return toolbox.evaluate(toolbox.generate()[0], seed=np.uint32(3))

    assert evaluate(np.atleast_2d) == evaluate(float)
    with pytest.raises(ValueError, match="reward must be one number"):
        evaluate(lambda reward: [reward, reward])


@pytest.mark.parametrize("mode", ["sync", "vector_entry_point"])
def test_time_limit_of_vector_environment_overrides_registered_limit(mode):
    make_vector = partial(gymnasium.make_vec, "CartPole-v1", 2, mode, max_episode_steps=520)
    network = Network(Architecture(4, [], 2), [0, 0, 0, 0, 0, 0.1, 0.5, 10, 2, 0])
    policy = control.Policy(network, "discrete", 0, 1)
    assert control.play(policy, make_vector, [0]).tolist() == [520]


@pytest.mark.parametrize("mode", gymnasium.vector.AutoresetMode)
def test_rewards_are_independent_of_autoreset_mode(mode):
    make_single = partial(gymnasium.make, "CartPole-v1")
    make_vector = partial(gymnasium.vector.SyncVectorEnv, [make_single] * 3, autoreset_mode=mode)
    toolbox = control.toolbox(make_single, random_state=0)
    policy = toolbox.decode(toolbox.generate()[0])
    expected = control.play(policy, make_single, range(5))
    assert control.play(policy, make_vector, range(5)).tolist() == expected.tolist()


def test_registered_entry_point_may_return_wrapper(monkeypatch):
    spec = EnvSpec("Wrapped-v0", lambda: wrappers.TransformReward(RecallEnvironment(), lambda _: 2))
    monkeypatch.setitem(gymnasium.registry, spec.id, spec)
    toolbox = control.toolbox(spec.id, random_state=0)
    assert toolbox.evaluate(toolbox.generate()[0]) == (12,)


@pytest.mark.parametrize("n_jobs", [1, 2])
def test_play_and_deleted_toolbox_close_their_environments(n_jobs, tmp_path):
    class FileEnvironment(RecallEnvironment):
        def __init__(self):
            self.path = tmp_path / uuid.uuid4().hex
            self.path.touch()

        def close(self):
            self.path.unlink()

    toolbox = control.toolbox(FileEnvironment, random_state=0)
    policy = toolbox.decode(evolve(toolbox, generations=0, max_evaluations=12).best)
    del toolbox
    gc.collect()
    assert not any(tmp_path.iterdir())
    control.play(policy, FileEnvironment, range(20), n_jobs=n_jobs)
    assert not any(tmp_path.iterdir())


class ScaledReward(gymnasium.RewardWrapper):
    def __init__(self, env, factor):
        super().__init__(env)
        self.factor = factor

    def reward(self, reward):
        return self.factor * reward


@pytest.mark.parametrize("is_vector", [False, True])
@pytest.mark.parametrize("wrapper", [ScaledReward, wrappers.ClipReward])
def test_checkpoint_refuses_changed_wrapper_argument(wrapper, is_vector, tmp_path):
    def run_search(argument):
        def make_single():
            return wrapper(make_short_pendulum(), argument)

        def make_vector():
            return gymnasium.vector.SyncVectorEnv([make_single] * 4)

        toolbox = control.toolbox(make_vector if is_vector else make_single, random_state=0)
        return evolve(toolbox, generations=1, noise=False, checkpoint=tmp_path / "run.json")

    assert run_search(-1).population == run_search(-1).population
    with pytest.raises(ValueError, match="other data"):
        run_search(-2)


def test_gene_count_of_recurrent_policy_is_linear_in_observation_size():
    factories = [partial(make_tracking_environment, observation_size=n) for n in (10, 20, 30)]
    lengths = [len(control.toolbox(make, recurrent=True).generate()[0]) for make in factories]
    assert np.diff(lengths, 2) == 0


@pytest.mark.parametrize(
    ("observation_count", "action_count", "parameters", "message"),
    [
        (2, 2, {"hidden": 10**12}, "hidden"),
        (2, 2, {"hidden": [10**4, 10**4]}, "hidden"),
        (2, 2, {"population_size": 10**9}, "population_size"),
        (10**4, 2, {"population_size": 10**4}, "population_size"),
        (10**4, 2, {"recurrent": True}, "recurrent"),
        (10**12, 2, {}, "observation size"),
        (2, 10**12, {}, "action scores"),
    ],
)
def test_oversized_policy_is_refused(observation_count, action_count, parameters, message):
    space_pair = spaces.Discrete(observation_count), spaces.Discrete(action_count)
    with pytest.raises(ValueError, match=message):
        control.toolbox(partial(TargetEnvironment, *space_pair, None), **parameters)
