"""The toolbox that evolves a policy, and the evaluation of policies."""

import warnings
from collections.abc import Iterable, Sequence
from contextlib import closing
from itertools import pairwise
from typing import Any

import numpy as np

from deap_nn.control.environments import (
    Environment,
    Episodes,
    concatenate_episodes,
    create_environment,
)
from deap_nn.control.genome import PolicyGenome, create_families
from deap_nn.control.kernels import MEAN
from deap_nn.control.policy import Policy, PolicyLayout
from deap_nn.control.search import Candidate, PolicySearch
from deap_nn.evolution import BatchEvaluator, Defaults, Noise, Toolbox
from deap_nn.evolution.batching import CURRENT_N_JOBS
from deap_nn.support.checks import Seed, check_choice, check_int, check_n_jobs
from deap_nn.support.parallel import count_workers, run_tasks
from deap_nn.support.paths import PACKAGE_PREFIXES

# The number of episodes if the caller passes no seeds, as DEAP's loops do.
_DEFAULT_EPISODE_COUNT = 8


def toolbox(
    environment: Any,
    *,
    recurrent: bool = False,
    hidden: int | Sequence[int] | None = None,
    population_size: int = 10,
    max_steps: int | None = None,
    random_state: Seed = None,
) -> Toolbox:
    """Return a toolbox that evolves a policy to maximize the total reward of an episode.

    Run it with `evolve`, and a `target` or a `max_time`. `toolbox.decode(run.best)` is the
    `Policy`, and `run.best.fitness.values[0]` is its mean reward on new episodes.

    Parameters
    ----------
    environment : str, callable or CompiledEnvironment
        A Gymnasium id, or a function that creates a new environment or vector environment. The
        flattened observation may have up to 32,768 components.
    recurrent : bool
        Give the policy a memory: the previous observation, and two evolved state variables. The
        observation may then have up to 2,000 components.
    hidden : int or list of int, optional
        The widths of the tanh layers; 0 or [] for none. By default, linear policies, quadratic
        ones and those with 8 neurons are searched in turn, each until it stagnates. A policy may
        have up to 1,000,000 parameters.
    population_size : int
        The initial size, rounded down to an even number. It grows when the search stagnates. A
        generation may have up to 50,000,000 parameters in total.
    max_steps : int, optional
        The maximum episode length. By default, the environment's time limit, or else 10,000. An
        environment that your function creates also keeps its time limit.
    random_state : int, Generator or RandomState, optional

    Returns
    -------
    Toolbox
        With the aliases `generate`, `update`, `evaluate`, `finalists`, `report` and `decode`.
    """
    recurrent = check_choice("recurrent", recurrent, (False, True))
    widths = None if hidden is None else _check_hidden(hidden)
    environment = create_environment(environment, max_steps, reuse_instances=True)
    families = create_families(environment.spaces, widths, recurrent)
    result: Any = Toolbox(random_state)
    result.search = search = PolicySearch(families, population_size, result.rng)
    # The strategy's averaged mean is always a finalist, and a sample is seldom as good.
    noise = None if environment.deterministic else Noise(finalists=1, test_samples=100)
    result.defaults = Defaults(population_size, generations=1000, noise=noise, open_ended=True)
    result.checkpointed = ["search"]
    result.register("generate", search.generate)
    result.register("update", search.update)
    result.register("finalists", search.create_finalists)
    result.register("report", search.report_state)
    result.register("evaluate", EpisodeReward(environment, search.genome, widths))
    result.register("decode", search.genome.decode)
    return result


def _check_hidden(hidden: Any) -> tuple[int, ...]:
    if isinstance(hidden, Iterable):
        return tuple(check_int("hidden", width) for width in hidden)
    width = check_int("hidden", hidden, 0)
    return (width,) if width else ()


class EpisodeReward(BatchEvaluator):
    """The total reward of the episode with the given seed, or else the mean over fixed seeds.

    A `Candidate` without a valid fitness also receives its episodes' observation statistics.
    """

    def __init__(
        self, environment: Environment, genome: PolicyGenome, hidden: tuple[int, ...] | None
    ) -> None:
        self.environment, self.genome, self.hidden = environment, genome, hidden
        self.layout = genome.create_layout()

    def identity(self) -> object:
        spaces = self.environment.spaces
        bounds = spaces.limits, spaces.low, spaces.high
        return self.environment.identity(), bounds, self.hidden, self.genome.recurrent

    def evaluate_batch(
        self, individuals: Sequence[Any], seeds: Sequence[int] | None = None
    ) -> np.ndarray:
        # The final test repeats one individual for many seeds, and its genes are copied only once.
        distinct = {id(individual): individual for individual in individuals}
        genes = {key: self.genome.copy_genes(individual) for key, individual in distinct.items()}
        count = 1
        if seeds is None:
            count = 1 if self.environment.deterministic else _DEFAULT_EPISODE_COUNT
            seeds = [*range(count)] * len(individuals)
        parameters = [genes[id(individual)] for individual in individuals for _ in range(count)]
        seeds = [check_int("seed", seed, 0) for seed in seeds]
        rewards, statistics = _distribute_episodes(
            self.environment, self.layout, parameters, seeds, CURRENT_N_JOBS.get()
        )
        for i, individual in enumerate(individuals):
            if isinstance(individual, Candidate) and not individual.fitness.valid:
                individual.observation_statistics.extend(statistics[i * count : (i + 1) * count])
        return rewards.reshape(-1, count).mean(axis=1)


def play(
    policy: Policy,
    environment: Any,
    seeds: Iterable[int] = range(100),
    *,
    max_steps: int | None = None,
    n_jobs: int | None = None,
) -> np.ndarray:
    """Return the total reward of one episode for each seed.

    `environment` and `max_steps` are as in `control.toolbox`. The policy's memory is not modified,
    and all Gymnasium environments that the call creates are closed.
    """
    check_n_jobs(n_jobs)
    seeds = [check_int("seeds", seed, 0) for seed in seeds]
    check_int("The number of seeds", len(seeds))
    with closing(create_environment(environment, max_steps, reuse_instances=False)) as environment:
        spaces = environment.spaces
        expected = policy.n_observations, policy.action_kind, policy.n_scores
        actual = len(spaces.limits), spaces.action_kind, spaces.n_scores
        if actual != expected:
            describe = "{} observation components and {} actions with {} scores".format
            raise ValueError(
                f"policy has {describe(*expected)}, but environment has {describe(*actual)}."
            )
        parameters = [policy.parameters] * len(seeds)
        return _distribute_episodes(environment, policy.layout, parameters, seeds, n_jobs).rewards


def _distribute_episodes(
    environment: Environment,
    layout: PolicyLayout,
    parameters: Sequence[np.ndarray],
    seeds: Sequence[int],
    n_jobs: int | None,
) -> Episodes:
    """Run the episodes in one chunk per worker. A non-finite observation gives the reward NaN."""
    worker_kind = environment.worker_kind
    chunk_count = min(count_workers(n_jobs), len(seeds)) if worker_kind else 1
    offsets = [len(seeds) * i // chunk_count for i in range(chunk_count + 1)]
    tasks = [(layout, parameters[start:end], seeds[start:end]) for start, end in pairwise(offsets)]
    chunks = run_tasks(environment.run_episodes, tasks, n_jobs, worker_kind or "threads")
    episodes = concatenate_episodes(chunks)
    is_invalid = ~np.isfinite(episodes.statistics[:, MEAN])
    if is_invalid.any():
        episodes.rewards[is_invalid.any(axis=1)] = np.nan
        warnings.warn(
            "environment returned a NaN or infinite observation, at the flattened index "
            f"{is_invalid.any(axis=0).argmax()}. The reward of such an episode is NaN.",
            skip_file_prefixes=PACKAGE_PREFIXES,
        )
    return episodes
