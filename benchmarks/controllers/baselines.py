"""The baselines: pycma with a NumPy network, and neat-python.

Both get standardised observations, episode seeds that are common to a generation and change with
every generation, and, where velocities are hidden, each observation's latest change.
"""

import copy
import random
from functools import partial
from pathlib import Path

import cma
import gymnasium
import neat
import numpy as np

from controllers.tasks import run_episode

HIDDEN = 8


class InputScaler:
    """Standardises by the running mean and standard deviation of all earlier generations."""

    def __init__(self, env, with_changes):
        self.with_changes = with_changes
        self.size = env.observation_space.shape[0] * (1 + with_changes)
        self.center, self.scale = np.zeros(self.size), np.ones(self.size)
        self.observations, self.count, self.sums = [], 0, np.zeros((2, self.size))

    def update(self):
        observations = np.array(self.observations, dtype=float)
        self.observations, self.count = [], self.count + len(observations)
        self.sums = self.sums + np.array([observations.sum(axis=0), (observations**2).sum(axis=0)])
        self.center, squares = self.sums / self.count
        std = np.sqrt(np.maximum(squares - self.center**2, 0))
        self.scale = 1 / np.where(std > 1e-8, std, 1)

    def copy_for_test(self):
        """Return a copy, so that the monitor's episodes do not enter the statistics."""
        scaler = copy.copy(self)
        scaler.observations = []
        return scaler


class BaselinePolicy:
    def __init__(self, network, inputs, actions):
        self.network, self.inputs = network, inputs
        self.bound = None if isinstance(actions, gymnasium.spaces.Discrete) else actions.high

    def reset(self):
        self.previous = None

    def __call__(self, observation):
        inputs = self.inputs
        if inputs.with_changes:
            previous = observation if self.previous is None else self.previous
            self.previous = observation
            observation = np.concatenate([observation, observation - previous])
        inputs.observations.append(observation)
        scores = self.network((observation - inputs.center) * inputs.scale)
        return int(scores.argmax()) if self.bound is None else self.bound * np.tanh(scores)


class Trainer:
    """Evaluates generations of networks, and passes the best ones to the monitor."""

    def __init__(self, monitor, seed, episode_count):
        self.monitor, self.env, self.episode_count = (
            monitor,
            monitor.task.make_environment(),
            episode_count,
        )
        self.inputs = InputScaler(self.env, monitor.task.hides_velocities)
        self.n_outputs = gymnasium.spaces.flatdim(self.env.action_space)
        self.rng = np.random.default_rng(seed)

    def evaluate_networks(self, networks):
        seeds, rewards = self.rng.integers(2**31, size=self.episode_count).tolist(), []
        for network in networks:
            policy = BaselinePolicy(network, self.inputs, self.env.action_space)
            totals, steps = zip(
                *(run_episode(self.env, policy, seed) for seed in seeds), strict=True
            )
            self.monitor.step_count += sum(steps)
            rewards.append(sum(totals) / len(totals))
        return np.array(rewards)

    def should_stop(self, networks):
        inputs, actions = self.inputs.copy_for_test(), self.env.action_space
        self.inputs.update()
        return self.monitor.should_stop(
            lambda: [BaselinePolicy(network, inputs, actions) for network in networks]
        )


def make_numpy_network(weights, n_inputs, n_outputs, hidden):
    """Return a linear map without biases, plus a tanh layer if `hidden` is not 0."""
    sizes = np.cumsum([n_outputs * n_inputs, hidden * n_inputs, hidden])
    direct, first, bias, second = np.split(weights, sizes)
    direct, first = direct.reshape(n_outputs, n_inputs), first.reshape(hidden, n_inputs)
    second = second.reshape(n_outputs, hidden)
    if not hidden:
        return direct.dot
    return lambda x: direct.dot(x) + second.dot(np.tanh(first.dot(x) + bias))


def run_pycma(monitor, seed, hidden=HIDDEN, episode_count=1):
    """CMA-ES, restarted with twice the population whenever it stops."""
    trainer = Trainer(monitor, seed, episode_count)
    n_inputs, n_outputs = trainer.inputs.size, trainer.n_outputs
    build_network = partial(
        make_numpy_network, n_inputs=n_inputs, n_outputs=n_outputs, hidden=hidden
    )
    size = n_outputs * n_inputs + hidden * (n_inputs + 1 + n_outputs)
    options = {"seed": seed + 1, "verbose": -9, "tolflatfitness": 10, "tolfun": 0, "tolfunhist": 0}
    while True:
        strategy = cma.CMAEvolutionStrategy(np.zeros(size), 0.5, options)
        while not strategy.stop():
            points = strategy.ask()
            networks = list(map(build_network, points))
            rewards = trainer.evaluate_networks(networks)
            strategy.tell(points, (-rewards).tolist())
            if trainer.should_stop(
                [build_network(strategy.mean.copy()), networks[rewards.argmax()]]
            ):
                return
        options |= {"seed": options["seed"] + 1000, "popsize": 2 * strategy.popsize}


def run_neat(monitor, seed, episode_count=2):
    """NEAT, whose elites are scored again in every generation."""
    trainer = Trainer(monitor, seed, episode_count)
    classes = neat.DefaultGenome, neat.DefaultReproduction, neat.DefaultSpeciesSet
    config = neat.Config(*classes, neat.DefaultStagnation, Path(__file__).with_name("neat.cfg"))
    shape = config.genome_config
    shape.num_inputs, shape.num_outputs = trainer.inputs.size, trainer.n_outputs
    shape.input_keys = [-1 - i for i in range(shape.num_inputs)]
    shape.output_keys = list(range(shape.num_outputs))
    random.seed(seed)
    population, is_finished = neat.Population(config), False

    def build_network(genome):
        network = neat.nn.FeedForwardNetwork.create(genome, config)
        # The outputs are tanh values, so they are scaled to reach a continuous action's bounds.
        return lambda x: np.multiply(network.activate(x.tolist()), 3)

    def assign_fitness(genomes, config):
        nonlocal is_finished
        networks = [build_network(genome) for _, genome in genomes]
        rewards = trainer.evaluate_networks(networks)
        for (_, genome), reward in zip(genomes, rewards.tolist(), strict=True):
            genome.fitness = reward
        is_finished = trainer.should_stop([networks[i] for i in np.argsort(-rewards)[:2]])

    while not is_finished:
        population.run(assign_fitness, 1)
