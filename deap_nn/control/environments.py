"""The environment interface, and batched episodes in Gymnasium environments."""

import inspect
import uuid
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any, Literal, NamedTuple, Self

import numpy as np

from deap_nn.control.observations import ObservationPart, write_observation
from deap_nn.control.policy import ActionKind, PolicyBatch, PolicyLayout, count_scores
from deap_nn.support.checks import check_int

MAX_OBSERVATION_SIZE = 32_768
# The step limit if the environment has none, because a bad policy may never end an episode.
_DEFAULT_MAX_STEPS = 10_000
_BATCH_SIZE = 16


@dataclass(frozen=True, eq=False)
class Spaces:
    """An environment's observation and action spaces. See `Policy` for the other fields.

    Attributes
    ----------
    limits : ndarray of shape (components,)
        Each observation component's maximum absolute value, which may be infinite.
    """

    limits: np.ndarray
    observation_parts: tuple[ObservationPart, ...]
    action_kind: ActionKind
    low: np.ndarray
    high: np.ndarray

    @property
    def n_scores(self) -> int:
        return count_scores(self.action_kind, self.low, self.high)

    @classmethod
    def from_gymnasium(cls, observation_space: Any, action_space: Any) -> Self:
        from gymnasium import spaces

        parts = tuple(_iterate_parts(observation_space, ()))
        size = sum(part.size for part in parts)
        check_int("environment's flattened observation size", size, 1, MAX_OBSERVATION_SIZE)
        flattened: Any = spaces.flatten_space(observation_space)
        limits = np.abs(np.array([flattened.low, flattened.high], dtype=float)).max(axis=0)
        kind: ActionKind = "multi_discrete"
        low: Any
        high: Any
        match action_space:
            case spaces.Discrete(start=low, n=count):
                kind, high = "discrete", low + (count - 1)
            case spaces.MultiDiscrete(start=low, nvec=counts):
                high = low + (counts - 1)
            case spaces.MultiBinary():
                low, high = np.zeros(action_space.shape), np.ones(action_space.shape)
            case spaces.Box(low=low, high=high) if np.issubdtype(low.dtype, np.floating):
                kind = "continuous"
            case _:
                raise ValueError(
                    "action_space must be Discrete, MultiDiscrete, MultiBinary or a Box of floats; "
                    f"got {action_space}. A gymnasium.ActionWrapper can convert it."
                )
        parts = () if parts == (ObservationPart((), size),) else parts
        return cls(limits, parts, kind, np.array(low, dtype=float), np.array(high, dtype=float))


def _iterate_parts(space: Any, keys: tuple[str | int, ...]) -> Iterator[ObservationPart]:
    from gymnasium import spaces

    if isinstance(space, spaces.Box | spaces.MultiBinary):
        yield ObservationPart(keys, spaces.flatdim(space))
    elif isinstance(space, spaces.Discrete):
        yield ObservationPart(keys, int(space.n), int(space.start))
    elif isinstance(space, spaces.MultiDiscrete):
        for index, size in np.ndenumerate(space.nvec):
            yield ObservationPart((*keys, *index), int(size), int(space.start[index]))
    elif isinstance(space, spaces.Tuple | spaces.Dict):
        for key, subspace in space.items() if isinstance(space, spaces.Dict) else enumerate(space):
            yield from _iterate_parts(subspace, (*keys, key))
    else:
        raise ValueError(
            "observation_space must be a Box, Discrete, MultiDiscrete or MultiBinary, or a Tuple "
            f"or Dict of those; got {space}."
        )


class Episodes(NamedTuple):
    """Each episode's total reward and observation statistics (see `kernels.STATISTICS_ROWS`)."""

    rewards: np.ndarray
    statistics: np.ndarray


def concatenate_episodes(batches: Sequence[Episodes]) -> Episodes:
    return Episodes(*map(np.concatenate, zip(*batches, strict=True)))


class Environment:
    """A task in which policies run episodes.

    Attributes
    ----------
    deterministic : bool
        Whether all episodes of one policy are identical.
    """

    spaces: Spaces
    deterministic: bool = False
    # The kind of worker that `n_jobs` distributes episodes over. None ignores `n_jobs`.
    worker_kind: Literal["threads", "processes"] | None = None

    def run_episodes(
        self, layout: PolicyLayout, parameters: Sequence[np.ndarray], seeds: Sequence[int]
    ) -> Episodes:
        """Run one episode for each pair of a parameter vector and a seed."""
        raise NotImplementedError

    def identity(self) -> object:
        """Return the caller's definition of the task, which a checkpoint compares."""
        raise NotImplementedError

    def close(self) -> None:
        """Release any resources."""


def create_environment(source: Any, max_steps: int | None, reuse_instances: bool) -> Environment:
    """Return the `Environment` for a Gymnasium id, a factory function or an `Environment`.

    Unless `reuse_instances` is true, each call of `run_episodes` closes its Gymnasium instances.
    """
    if isinstance(source, Environment):
        if max_steps is not None:
            raise ValueError("max_steps must be None for a CompiledEnvironment, which defines it.")
        return source
    if not isinstance(source, str) and not callable(source):
        raise TypeError(
            "environment must be a Gymnasium id, a function that creates a new environment, such "
            f"as lambda: gymnasium.make(...), or a CompiledEnvironment; got {source!r}."
        )
    try:
        import gymnasium
    except ImportError as error:
        raise ImportError("environment requires Gymnasium: pip install gymnasium") from error
    if max_steps is not None:
        max_steps = check_int("max_steps", max_steps)
    instance: Any
    if isinstance(source, str):
        instance = gymnasium.make(source, max_episode_steps=max_steps)
        # Workers lack the ids that this process registered, so the factory carries the spec.
        spec = gymnasium.spec(instance.unwrapped.spec.id)
        source = partial(gymnasium.make, spec, max_episode_steps=max_steps)
    else:
        instance = source()
    if isinstance(instance, gymnasium.vector.VectorEnv):
        return _VectorEnvironment(source, instance, max_steps, reuse_instances)
    if isinstance(instance, gymnasium.Env):
        return _GymnasiumEnvironment(source, instance, max_steps, reuse_instances)
    raise TypeError(f"environment must return a Gymnasium environment; got {instance!r}.")


class _InstancePool:
    """The idle instances of one environment in one process. Garbage collection closes them."""

    def __init__(self, key: str) -> None:
        self.key = key
        self.instances: list[Any] = []
        weakref.finalize(self, _close_instances, self.instances)

    def __reduce__(self) -> tuple[Any, ...]:
        # Instances stay in their process, and a worker reuses its pool from task to task.
        return _get_worker_pool, (self.key,)


@lru_cache(maxsize=8)
def _get_worker_pool(key: str) -> _InstancePool:
    return _InstancePool(key)


def _close_instances(instances: list[Any]) -> None:
    while instances:
        instances.pop().close()


def _list_layers(instance: Any) -> list[Any]:
    """Return the wrappers of `instance` from the outside in, and then the base environment.

    A vector of separate environments is followed by the layers of its sub-environments.
    """
    from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

    if isinstance(instance, SyncVectorEnv):
        return [instance, *(layer for child in instance.envs for layer in _list_layers(child))]
    if isinstance(instance, AsyncVectorEnv):
        # The sub-environments are in other processes, so a temporary one represents them.
        with closing(instance.env_fns[0]()) as child:
            return [instance, *_list_layers(child)]
    is_wrapper = instance is not instance.unwrapped and hasattr(instance, "env")
    return [instance, *(_list_layers(instance.env) if is_wrapper else [])]


def _get_constructor_arguments(layer: Any) -> dict[str, Any]:
    """Return the arguments that Gymnasium recorded, or else the same-named scalar attributes."""
    from gymnasium import Space

    attributes = vars(layer)
    if "_saved_kwargs" in attributes:
        return {
            name: repr(value) if isinstance(value, Space) else value
            for name, value in attributes["_saved_kwargs"].items()
            if name != "env"
        }
    return {
        name: attributes[name]
        for name in inspect.signature(type(layer).__init__).parameters
        if np.isscalar(attributes.get(name))
    }


def _convert_reward(reward: Any) -> float:
    try:
        return float(np.asarray(reward).item())
    except (TypeError, ValueError) as error:
        raise ValueError(f"environment's reward must be one number; got {reward!r}.") from error


class _GymnasiumEnvironment(Environment):
    """Instances of one environment that step in lockstep, so one kernel call serves them all."""

    worker_kind: Literal["threads", "processes"] | None = "processes"
    batch_size = _BATCH_SIZE

    def __init__(
        self,
        factory: Callable[[], Any],
        instance: Any,
        max_steps: int | None,
        reuse_instances: bool,
    ) -> None:
        self.factory, self.reuse_instances = factory, reuse_instances
        self.pool = _InstancePool(uuid.uuid4().hex)
        self.pool.instances.append(instance)
        observation_space, action_space = self._get_spaces(instance)
        self.spaces = Spaces.from_gymnasium(observation_space, action_space)
        # `MultiDiscrete.contains` refuses an array of a wider integer type than the space's.
        is_multi_discrete = self.spaces.action_kind == "multi_discrete"
        self.action_dtype = action_space.dtype if is_multi_discrete else None
        spec = instance.unwrapped.spec
        layers = [
            (type(layer).__name__, _get_constructor_arguments(layer))
            for layer in _list_layers(instance)
        ]
        self.definition = factory if spec is None else (spec.id, spec.kwargs), layers, max_steps
        # `TimeLimit` wrappers and natively vectorized environments enforce these limits themselves.
        step_limits = [arguments.get("max_episode_steps") for _, arguments in layers]
        self.max_steps = max_steps or max(filter(None, step_limits), default=_DEFAULT_MAX_STEPS)

    def _get_spaces(self, instance: Any) -> tuple[Any, Any]:
        return instance.observation_space, instance.action_space

    def identity(self) -> object:
        return self.definition

    def close(self) -> None:
        _close_instances(self.pool.instances)

    def run_episodes(
        self, layout: PolicyLayout, parameters: Sequence[np.ndarray], seeds: Sequence[int]
    ) -> Episodes:
        pool = self.pool if self.reuse_instances else _InstancePool(self.pool.key)
        size = self.batch_size
        try:
            return concatenate_episodes(
                [
                    self._run_batch(pool, layout, parameters[i : i + size], seeds[i : i + size])
                    for i in range(0, len(seeds), size)
                ]
            )
        finally:
            if not self.reuse_instances:
                _close_instances(pool.instances)

    @contextmanager
    def _acquire_instances(self, pool: _InstancePool, count: int) -> Iterator[list[Any]]:
        """Yield `count` instances that no other thread is using, and then put them in `pool`."""
        instances = []
        try:
            for _ in range(count):
                try:
                    instances.append((pool.instances or self.pool.instances).pop())
                except IndexError:
                    instances.append(self.factory())
            if len({id(instance.unwrapped) for instance in instances}) < count:
                raise ValueError("environment must create a new environment in each call.")
            yield instances
        except BaseException:
            # An instance that failed within a step may be in an invalid state.
            _close_instances(instances)
            raise
        pool.instances.extend(instances)

    def _run_batch(
        self,
        pool: _InstancePool,
        layout: PolicyLayout,
        parameters: Sequence[np.ndarray],
        seeds: Sequence[int],
    ) -> Episodes:
        batch, parts = PolicyBatch(layout, parameters), layout.observation_parts
        rows, totals = batch.rows, [0.0] * len(seeds)
        # Iterating over a list is faster, and the kernel requires an array.
        active, active_array = list(range(len(seeds))), batch.all_indices
        with self._acquire_instances(pool, len(seeds)) as instances:
            for instance, seed, row in zip(instances, seeds, rows, strict=True):
                write_observation(instance.reset(seed=seed)[0], parts, row)
            for _ in range(self.max_steps):
                actions, finished = batch.step_policies(active_array), []
                if self.action_dtype is not None:
                    actions = actions.astype(self.action_dtype)
                for i in active:
                    observation, reward, terminated, truncated, _ = instances[i].step(actions[i])
                    try:
                        totals[i] += float(reward)
                    except TypeError, ValueError:
                        totals[i] += _convert_reward(reward)
                    if terminated or truncated:
                        finished.append(i)
                    else:
                        write_observation(observation, parts, rows[i])
                if finished:
                    active = [i for i in active if i not in finished]
                    if not active:
                        break
                    active_array = np.array(active)
        return Episodes(np.array(totals), batch.statistics)


class _VectorEnvironment(_GymnasiumEnvironment):
    """A Gymnasium vector environment, with one policy in each sub-environment."""

    worker_kind = None

    def __init__(self, factory: Callable[[], Any], instance: Any, *options: Any) -> None:
        from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

        super().__init__(factory, instance, *options)
        self.batch_size, base = instance.num_envs, instance.unwrapped
        # A natively vectorized environment has one generator for all its sub-environments.
        self.takes_seed_list = isinstance(base, SyncVectorEnv | AsyncVectorEnv)
        mode = getattr(base, "autoreset_mode", base.metadata.get("autoreset_mode"))
        self.requires_reset = mode == AutoresetMode.DISABLED

    def _get_spaces(self, instance: Any) -> tuple[Any, Any]:
        return instance.single_observation_space, instance.single_action_space

    def _run_batch(
        self,
        pool: _InstancePool,
        layout: PolicyLayout,
        parameters: Sequence[np.ndarray],
        seeds: Sequence[int],
    ) -> Episodes:
        from gymnasium.vector.utils import iterate

        # Surplus sub-environments repeat the first episodes, and their results are discarded.
        indices = [i % len(seeds) for i in range(self.batch_size)]
        batch = PolicyBatch(layout, [parameters[i] for i in indices])
        totals, is_active = np.zeros(self.batch_size), np.ones(self.batch_size, dtype=bool)
        with self._acquire_instances(pool, 1) as (instance,):
            seed = [seeds[i] for i in indices] if self.takes_seed_list else seeds[0]
            observations = instance.reset(seed=seed)[0]
            for _ in range(self.max_steps):
                if layout.observation_parts:
                    for i, value in enumerate(iterate(instance.observation_space, observations)):
                        write_observation(value, layout.observation_parts, batch.rows[i])
                else:
                    batch.observations[:] = np.reshape(observations, batch.observations.shape)
                actions = np.asarray(batch.step_policies(is_active.nonzero()[0]), self.action_dtype)
                observations, rewards, terminated, truncated, _ = instance.step(actions)
                totals[is_active] += np.ravel(rewards)[is_active]
                is_finished = terminated | truncated
                is_active &= ~is_finished
                if not is_active[: len(seeds)].any():
                    break
                if self.requires_reset and is_finished.any():
                    instance.reset(options={"reset_mask": is_finished})
        return Episodes(totals[: len(seeds)], batch.statistics[: len(seeds)])
