"""Serialization of networks and their derived inputs.

The kernels do not check indices, so the readers validate every size that they rely on.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from deap_nn.inputs import Expression, Lookup
from deap_nn.inputs.lookups import Key
from deap_nn.networks import Architecture, Network, Predictor, RadialNetwork, Scaling
from deap_nn.networks.features import DerivedInput
from deap_nn.networks.kernels.forward import COLUMN, GAIN, HIGH, LOW, SCALE
from deap_nn.networks.transforms import Ranks, Whitening
from deap_nn.storage.fields import (
    MAX_COLUMNS,
    CustomCodeError,
    Record,
    check_bounds,
    read_array,
    read_field,
    read_finite_array,
    read_indices,
    read_sorted_array,
    read_strings,
)
from deap_nn.storage.trees import read_tokens, write_tokens
from deap_nn.support.checks import check_choice, check_int
from deap_nn.support.json_envelope import check_condition

MAX_UNITS = 2**20


def write_networks(networks: Sequence[Predictor]) -> dict[str, Any]:
    """Return the keys "networks" and "derived". A shared derived input is stored once."""
    derived = list(dict.fromkeys(item for network in networks for item in network.inputs.derived))
    return {
        "derived": list(map(_write_derived, derived)),
        "networks": [_write_predictor(network, derived) for network in networks],
    }


def read_networks(record: Record) -> tuple[Predictor, ...]:
    """Return the networks from a record with the keys of `write_networks`, ignoring other keys."""
    derived = list(map(_read_derived, read_field(record, "derived", list)))
    networks = tuple(
        _read_predictor(item, derived) for item in read_field(record, "networks", list)
    )
    check_condition(networks, "networks must not be empty")
    return networks


def write_network(network: Predictor) -> dict[str, Any]:
    record = write_networks([network])
    return record["networks"][0] | {"derived": record["derived"]}


def read_network(record: Record) -> Predictor:
    return read_networks({"derived": record["derived"], "networks": [record]})[0]


def _write_predictor(network: Predictor, derived: list[DerivedInput]) -> dict[str, Any]:
    if type(network) is Network:
        layers = _write_architecture(network.architecture)
    elif type(network) is RadialNetwork:
        layers = {"kernel": network.kernel, "centers": network.centers}
    else:
        raise CustomCodeError(f"the custom network type {type(network).__name__}")
    return {
        "type": type(network).__name__,
        **layers,
        "weights": network.weights,
        "inputs": _write_scaling(network.inputs, derived),
        "outputs": None if network.outputs is None else _write_scaling(network.outputs, []),
        "link": network.link,
        "flat": bool(network.flat),
    }


def _read_predictor(record: Record, derived: list[DerivedInput]) -> Predictor:
    inputs = _read_scaling(record["inputs"], derived)
    outputs = None if record["outputs"] is None else _read_scaling(record["outputs"], [])
    if outputs is not None:
        check_condition(
            outputs.table[:, [SCALE, GAIN]].all(), "an output scaling must be invertible"
        )
    weights, flat = read_finite_array(record, "weights"), read_field(record, "flat", bool)
    check_condition(weights.ndim, "weights must not be a single number")
    common_arguments = weights, inputs, outputs, record["link"], flat
    network: Predictor
    if check_choice("type", record["type"], ("Network", "RadialNetwork")) == "Network":
        network = Network(_read_architecture(record, len(inputs)), *common_arguments)
    else:
        network = RadialNetwork(
            record["kernel"], read_finite_array(record, "centers"), *common_arguments
        )
    n_units = len(inputs) + network.n_neurons + network.n_outputs
    check_condition(n_units <= MAX_UNITS, f"a network may have at most {MAX_UNITS} units")
    check_condition(network.n_outputs == 1 or not flat, "a flat network must have one output")
    return network


def _write_architecture(architecture: Architecture) -> dict[str, Any]:
    if names := [
        activation.name for activation in architecture.activations if not activation.built_in
    ]:
        raise CustomCodeError(f"the custom activation {', '.join(map(repr, names))}")
    return {
        "hidden": [list(map(str, layer)) for layer in architecture.hidden],
        "n_outputs": int(architecture.n_outputs),
        "skip": architecture.skip,
    }


def _read_architecture(record: Record, n_inputs: int) -> Architecture:
    hidden = tuple(
        read_strings({"hidden": layer}, "hidden") for layer in read_field(record, "hidden", list)
    )
    n_outputs = check_int("n_outputs", record["n_outputs"], 1, MAX_UNITS)
    return Architecture(n_inputs, hidden, n_outputs, read_field(record, "skip", bool))


def _write_scaling(scaling: Scaling, derived: list[DerivedInput]) -> dict[str, Any]:
    return {
        "n_columns": int(scaling.n_columns),
        "table": scaling.table,
        "derived": list(map(derived.index, scaling.derived)),
        "is_ramp": scaling.is_ramp,
    }


def _read_scaling(record: Record, derived: list[DerivedInput]) -> Scaling:
    n_columns = check_int("n_columns", record["n_columns"], 1, MAX_COLUMNS)
    used = tuple(derived[index] for index in read_indices(record, "derived", len(derived)))
    check_condition(
        all(max(item.columns) < n_columns for item in used),
        "a derived input reads a column that does not exist",
    )
    width = n_columns + sum(item.width for item in used)
    check_condition(width <= MAX_COLUMNS, f"a network may read at most {MAX_COLUMNS} columns")
    table = read_array(record, "table", (None, 8))
    read_finite_array({"table": np.delete(table, [LOW, HIGH], axis=1)}, "table")
    check_condition(
        (table[:, COLUMN] % 1 == 0).all(), "a scaling table must have integer column indices"
    )
    check_bounds(table[:, LOW], table[:, HIGH], "a scaling")
    return Scaling(table, n_columns, used, read_field(record, "is_ramp", np.ndarray))


def _write_derived(derived: DerivedInput) -> dict[str, Any]:
    for kind, (input_type, write, _) in _DERIVED_CODECS.items():
        if type(derived) is input_type:
            return {"kind": kind} | write(derived)
    raise CustomCodeError(f"the custom derived input {type(derived).__name__}")


def _read_derived(record: Record) -> DerivedInput:
    """Return the input. `_read_scaling` checks that its columns exist."""
    *_, read = _DERIVED_CODECS[check_choice("kind", record["kind"], _DERIVED_CODECS)]
    return read(record)


def _read_columns(record: Record) -> list[int]:
    columns = read_indices(record, "columns", MAX_COLUMNS)
    check_condition(columns, "a derived input must read a column")
    return columns


def _read_curves(record: Record, count: int) -> tuple[np.ndarray, np.ndarray]:
    knots = read_sorted_array(record, "knots", (count, None))
    return knots, read_finite_array(record, "heights", knots.shape)


def _write_expression(expression: Expression) -> dict[str, Any]:
    tokens = write_tokens(expression.tokens, "column")
    return {"tokens": tokens, "knots": expression.knots, "heights": expression.heights}


def _read_expression(record: Record) -> Expression:
    expression = Expression(read_tokens(record, "column", MAX_COLUMNS), *_read_curves(record, 1))
    check_condition(expression.columns, "an expression must read a column")
    return expression


def _write_lookup(lookup: Lookup) -> dict[str, Any]:
    keys = [
        {"name": key.name, "columns": list(map(int, key.columns)), "values": key.values}
        for key in lookup.keys
    ]
    return {"keys": keys, "combinations": lookup.combinations, "effects": lookup.effects}


def _read_lookup(record: Record) -> Lookup:
    keys = tuple(
        Key(
            read_field(key, "name", str),
            tuple(_read_columns(key)),
            read_sorted_array(key, "values"),
        )
        for key in read_field(record, "keys", list)
    )
    check_condition(keys, "a lookup must have a key")
    combinations = read_sorted_array(record, "combinations")
    return Lookup(
        keys, combinations, read_finite_array(record, "effects", (len(combinations), None))
    )


def _write_ranks(ranks: Ranks) -> dict[str, Any]:
    return {"columns": ranks.read.tolist(), "knots": ranks.knots, "heights": ranks.heights}


def _read_ranks(record: Record) -> Ranks:
    columns = np.array(_read_columns(record))
    return Ranks(columns, *_read_curves(record, len(columns)))


def _write_whitening(whitening: Whitening) -> dict[str, Any]:
    return {
        "columns": whitening.read.tolist(),
        "low": whitening.low,
        "high": whitening.high,
        "center": whitening.center,
        "matrix": whitening.matrix,
    }


def _read_whitening(record: Record) -> Whitening:
    columns = np.array(_read_columns(record))
    low, high, center = (
        read_finite_array(record, name, columns.shape) for name in ("low", "high", "center")
    )
    check_bounds(low, high, "a whitening")
    return Whitening(
        columns, low, high, center, read_finite_array(record, "matrix", (len(columns), None))
    )


_DERIVED_CODECS: dict[str, tuple[type, Callable[..., Any], Callable[[Record], Any]]] = {
    "expression": (Expression, _write_expression, _read_expression),
    "lookup": (Lookup, _write_lookup, _read_lookup),
    "ranks": (Ranks, _write_ranks, _read_ranks),
    "whitening": (Whitening, _write_whitening, _read_whitening),
}
