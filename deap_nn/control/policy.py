"""A network that maps observations to actions."""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any, Literal, get_args

import numpy as np

from deap_nn.control.kernels import STATISTICS_ROWS, KernelLayout, compute_actions
from deap_nn.control.observations import ObservationPart, write_observation
from deap_nn.networks import Network
from deap_nn.support.checks import as_floats, check_choice, check_int
from deap_nn.support.rich_output import render_rich_output

ActionKind = Literal["discrete", "multi_discrete", "continuous"]

_FLOAT32_MAX = float(np.finfo(np.float32).max)


def count_scores(action_kind: ActionKind, low: np.ndarray, high: np.ndarray) -> int:
    """Return the number of network outputs that determine one action."""
    return low.size if action_kind == "continuous" else int(np.sum(high - low + 1))


@dataclass(frozen=True, eq=False, repr=False)
class Policy:
    """A controller: call it with an observation, and pass the result to `env.step`.

    Parameters
    ----------
    network : Network
        Maps the observation, followed by the memory, to the action's scores, followed by the next
        memory before its tanh. Its hidden neurons are tanh, and its `inputs` scale each column.
    action_kind : {"discrete", "multi_discrete", "continuous"}
        A discrete action is the integer `low + argmax(scores)`. A multi-discrete action is an
        integer array in the shape of `low`, whose components are each selected in that way from
        consecutive groups of scores. A continuous action is the float32 array
        `clip(scores, low, high)`, in the shape of `low`.
    low, high : array-like
        The inclusive bounds of the action. They may be infinite if it is continuous.
    n_memory : int
        The length of the state vector that is carried between steps. It starts at zero.
    observation_parts : sequence of (keys, size, first)
        How a dict, tuple or category is flattened into the network's columns, which are those of
        `gymnasium.spaces.flatten`. Empty if the observation is a numeric array.

    Examples
    --------
    >>> from deap_nn.networks import Architecture
    >>> follow_sign = Network(Architecture(1, [], 2), [-1, 0, 1, 0])
    >>> policy = Policy(follow_sign, "discrete", low=0, high=1)
    >>> policy([-0.3]), policy([0.3])
    (0, 1)
    """

    network: Network
    action_kind: ActionKind
    low: np.ndarray
    high: np.ndarray
    n_memory: int = 0
    observation_parts: tuple[ObservationPart, ...] = ()

    def __post_init__(self) -> None:
        check_choice("action_kind", self.action_kind, get_args(ActionKind))
        check_int("n_memory", self.n_memory, 0, self.network.architecture.n_inputs - 1)
        parts = tuple(
            ObservationPart(tuple(keys), size, first)
            for keys, size, first in self.observation_parts
        )
        low, high = as_floats("low", self.low), as_floats("high", self.high)
        vars(self).update(observation_parts=parts, low=low, high=high)
        if low.shape != high.shape or not (low <= high).all():
            raise ValueError(f"low must have high's shape, and not exceed it; got {low, high}.")
        # The kernel derives score indices from these bounds, without a bounds check.
        bounds = np.array([low, high])
        if self.action_kind != "continuous" and (
            (np.abs(bounds) > 2**24).any()
            or (bounds % 1).any()
            or (self.action_kind == "discrete" and low.size != 1)
        ):
            raise ValueError(
                "low and high must be integers from -2**24 to 2**24, and scalars if action_kind is "
                f"'discrete'; got {low, high}."
            )
        if self.n_scores != (expected_count := count_scores(self.action_kind, low, high)):
            raise ValueError(
                f"network must output {expected_count} scores and n_memory={self.n_memory} further "
                f"values; it has {self.network.architecture.n_outputs} outputs."
            )
        if parts and sum(part.size for part in parts) != self.n_observations:
            raise ValueError(f"The sizes in observation_parts must sum to {self.n_observations}.")
        _check_network(self.network)

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy starts a new episode, and shares no buffer with the original.
        return type(self), tuple(getattr(self, field.name) for field in fields(self))

    def __repr__(self) -> str:
        memory = f", memory of {self.n_memory}" if self.n_memory else ""
        return f"Policy({self.network!r}, {self.action_kind} actions{memory})"

    def _repr_svg_(self) -> str | None:
        return render_rich_output(self)

    @property
    def n_observations(self) -> int:
        """The length of a flattened observation."""
        return self.network.architecture.n_inputs - self.n_memory

    @property
    def n_scores(self) -> int:
        """The number of network outputs that determine the action."""
        return self.network.architecture.n_outputs - self.n_memory

    @property
    def memory(self) -> np.ndarray:
        """A copy of the current memory."""
        return self._batch.memories[0].copy()

    def reset(self) -> None:
        """Clear the memory. Call it before each episode."""
        self._batch.memories[:] = 0.0

    def __call__(self, observation: Any) -> Any:
        """Return the action for one finite observation, and update the memory."""
        batch = self._batch
        write_observation(observation, self.observation_parts, batch.rows[0])
        if not compute_actions(*batch.kernel_arguments, batch.all_indices):
            raise ValueError(f"observation must be finite; got {observation!r}.")
        return batch.copy_actions()[0]

    @property
    def parameters(self) -> np.ndarray:
        """The weights, then each input's center, then each input's scale."""
        _, _, _, center, scale, *_ = self.network.inputs.table.T
        return np.concatenate([self.network.weights.ravel(), center, scale])

    @cached_property
    def layout(self) -> PolicyLayout:
        architecture = self.network.architecture
        return PolicyLayout(
            architecture.widths,
            architecture.skip,
            self.action_kind,
            self.low,
            self.high,
            self.n_memory,
            self.observation_parts,
        )

    @cached_property
    def _batch(self) -> PolicyBatch:
        return PolicyBatch(self.layout, [self.parameters])


def _check_network(network: Network) -> None:
    architecture = network.architecture
    column, low, high, _, _, use_asinh, gain, offset = network.inputs.table.T
    requirements = {
        "tanh neurons only": all(name == "tanh" for layer in architecture.hidden for name in layer),
        "one set of weights": network.weights.size == architecture.n_weights,
        "no link and no output scaling": network.link == "identity" and network.outputs is None,
        "inputs that only center and scale each column": (
            np.array_equal(column, range(network.inputs.n_columns))
            and np.isinf([low, high]).all()
            and not np.any([use_asinh, gain - 1, offset])
        ),
    }
    if violations := [text for text, is_met in requirements.items() if not is_met]:
        raise ValueError(f"A policy's network must have {', and '.join(violations)}.")


@dataclass(frozen=True, eq=False)
class PolicyLayout:
    """Everything that defines a policy except its parameters. See `Policy` for the other fields.

    Attributes
    ----------
    widths : tuple of int
        The size of each layer, from the inputs to the outputs.
    copied_count : int
        The number of leading memory entries that the kernel copies from the observation. They have
        no network outputs, whose weight count would be quadratic in the observation's length.
    """

    widths: tuple[int, ...]
    skip: bool
    action_kind: ActionKind
    low: np.ndarray
    high: np.ndarray
    n_memory: int
    observation_parts: tuple[ObservationPart, ...]
    copied_count: int = 0

    @property
    def bounds(self) -> np.ndarray:
        """A float32 row of (low, high) for each action component, rounded inward."""
        bounds = np.column_stack([self.low.ravel(), self.high.ravel()])
        rounded = np.clip(bounds, -_FLOAT32_MAX, _FLOAT32_MAX).astype(np.float32)
        is_outside = (rounded - bounds) * [-1, 1] > 0
        return np.where(is_outside, np.nextafter(rounded, rounded[:, ::-1]), rounded)

    @cached_property
    def kernel_layout(self) -> KernelLayout:
        is_categorical = self.action_kind != "continuous"
        return np.array(self.widths), self.skip, is_categorical, self.bounds, self.copied_count


class PolicyBatch:
    """The buffers of policies that share a layout, with one row for each policy."""

    def __init__(self, layout: PolicyLayout, parameters: Sequence[np.ndarray]) -> None:
        count, observation_size = len(parameters), layout.widths[0] - layout.n_memory
        self.all_indices = np.arange(count)
        self.observations = np.zeros((count, observation_size))
        self.rows = list(self.observations)
        self.memories = np.zeros((count, layout.n_memory))
        self.statistics = np.zeros((count, len(STATISTICS_ROWS), observation_size))
        actions = np.zeros((count, layout.low.size), dtype=np.float32)
        self._action_kind = layout.action_kind
        action_shape = () if layout.action_kind == "discrete" else layout.low.shape
        self._actions = actions.reshape(count, *action_shape)
        buffers = self.observations, self.memories, self.statistics, actions
        self.kernel_arguments = *layout.kernel_layout, np.array(parameters), *buffers

    def step_policies(self, indices: np.ndarray) -> Any:
        """Step the policies at `indices` in one kernel call. Return the actions of all policies."""
        compute_actions(*self.kernel_arguments, indices)
        return self.copy_actions()

    def copy_actions(self) -> Any:
        """Return a copy of the actions, because an environment may retain a reference to one."""
        if self._action_kind == "continuous":
            return self._actions.copy()
        actions = self._actions.astype(int)
        return actions.tolist() if self._action_kind == "discrete" else actions
