"""Names of the inputs and outputs of a network or a policy."""

from collections.abc import Iterable

from deap_nn.control import Policy
from deap_nn.model.model import Model


def resolve_names(names: Iterable[str] | None, default: list[str]) -> list[str]:
    """Return `names`, which must have the length of `default`, or `default` if it is None."""
    if names is None:
        return default
    name_list = list(names) if isinstance(names, Iterable) and not isinstance(names, str) else []
    if len(name_list) != len(default):
        raise ValueError(f"names must be a list of {len(default)} names; got {names!r}.")
    return list(map(str, name_list))


def get_input_names(model: Model | None, n_columns: int) -> list[str]:
    """Return the names of the model's features, or without a model x0, x1 and so on."""
    return [f"x{j}" for j in range(n_columns)] if model is None else model.encoder.feature_names


def get_output_names(model: Model | None, n_outputs: int) -> list[str]:
    return create_target_names(n_outputs) if model is None else model.output_names


def create_target_names(n_outputs: int) -> list[str]:
    return ["y"] if n_outputs == 1 else [f"y{k}" for k in range(n_outputs)]


def get_policy_names(policy: Policy, names: Iterable[str] | None) -> tuple[list[str], list[str]]:
    """Return the names of a policy's inputs and outputs. `names` are for observations."""
    observations = []
    for keys, size, first in policy.observation_parts:
        name = ".".join(map(str, keys)) or "x"
        if first is None:
            observations += create_indexed_names(name, size)
        else:
            observations += [f"{name}={first + k}" for k in range(size)]
    observations = resolve_names(
        names, observations or get_input_names(None, policy.n_observations)
    )
    actions = create_indexed_names("action", policy.n_scores)
    if policy.action_kind == "discrete":
        actions = [f"action {int(policy.low.item()) + k}" for k in range(policy.n_scores)]
    memory = create_indexed_names("memory", policy.n_memory)
    return observations + memory, actions + [f"next {name}" for name in memory]


def create_indexed_names(name: str, count: int) -> list[str]:
    return [name] if count == 1 else [f"{name}[{k}]" for k in range(count)]
