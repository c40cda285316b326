"""Serialization of a `Policy`."""

from numbers import Integral
from typing import Any

from deap_nn.control import Policy
from deap_nn.control.observations import ObservationPart
from deap_nn.networks import Network
from deap_nn.storage.fields import Record, check_bounds, read_array, read_field
from deap_nn.storage.networks import read_network, write_network
from deap_nn.support.checks import check_int
from deap_nn.support.json_envelope import check_condition


def write_policy(policy: Policy) -> dict[str, Any]:
    parts = [
        {
            "keys": [int(key) if isinstance(key, Integral) else key for key in keys],
            "size": int(size),
            "first": None if first is None else int(first),
        }
        for keys, size, first in policy.observation_parts
    ]
    return {
        "network": write_network(policy.network),
        "action_kind": policy.action_kind,
        "low": policy.low,
        "high": policy.high,
        "n_memory": int(policy.n_memory),
        "observation_parts": parts,
    }


def read_policy(record: Record) -> Policy:
    """`Policy` itself checks that the network matches the observations, actions and memory."""
    network = read_network(record["network"])
    if not isinstance(network, Network) or network.inputs.derived:
        raise ValueError("a policy's network must be a Network without derived inputs")
    low, high = read_array(record, "low"), read_array(record, "high")
    check_condition(low.size, "a policy's low must not be empty")
    parts = tuple(map(_read_part, read_field(record, "observation_parts", list)))
    policy = Policy(network, record["action_kind"], low, high, record["n_memory"], parts)
    check_bounds(low, high, "an action")
    return policy


def _read_part(record: Record) -> ObservationPart:
    keys = tuple(read_field(record, "keys", list))
    check_condition(
        all(type(key) in (str, int) for key in keys), "keys must be strings or integers"
    )
    first = None if record["first"] is None else read_field(record, "first", int)
    return ObservationPart(keys, check_int("size", record["size"]), first)
