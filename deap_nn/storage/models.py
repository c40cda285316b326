"""Serialization of a `Model` and its `Assessment`."""

from dataclasses import replace
from typing import Any

import numpy as np

from deap_nn.ensemble import Formula
from deap_nn.migrations.legacy_corrections import LegacyCorrections, LegacyIntervals
from deap_nn.model import Assessment, Combiner, Model, OneNetwork
from deap_nn.model.importance import Importances
from deap_nn.model.intervals import IntervalModel
from deap_nn.networks import Loss, as_loss
from deap_nn.networks.losses import BINARY_LOG_LOSS, LOG_LOSS
from deap_nn.storage.columns import read_encoder, write_encoder
from deap_nn.storage.fields import (
    CustomCodeError,
    Record,
    check_bounds,
    read_array,
    read_field,
    read_finite_array,
    read_optional_number,
    read_strings,
    write_optional_number,
)
from deap_nn.storage.intervals import read_intervals, write_intervals
from deap_nn.storage.labels import read_labels, write_labels
from deap_nn.storage.networks import read_networks, write_networks
from deap_nn.storage.trees import read_formula, write_formula
from deap_nn.structure import Pool
from deap_nn.support.checks import check_int
from deap_nn.support.json_envelope import check_condition

_CLASS_LOSSES = {loss.name: loss for loss in (LOG_LOSS, BINARY_LOG_LOSS)}


def write_model(model: Model) -> dict[str, Any]:
    return {
        **write_encoder(model.encoder),
        "loss": write_loss(model.loss),
        "flat": bool(model.flat),
        "targets": list(model.target_names),
        "classes": None if model.classes is None else write_labels(model.classes),
        **_write_combiner(model),
        **write_networks(model.networks),
        "target_bounds": model.target_bounds and np.array(model.target_bounds, dtype=np.float64),
        "legacy": model.legacy and vars(model.legacy),
        "assessment": None if model.assessment is None else _write_assessment(model.assessment),
    }


def read_model(record: Record) -> Model:
    encoder, networks, loss = read_encoder(record), read_networks(record), read_loss(record["loss"])
    n_features, n_outputs = len(encoder.features), networks[0].n_outputs
    for network in networks:
        actual = network.inputs.n_columns, network.n_outputs, network.link
        check_condition(
            actual == (n_features, n_outputs, loss.link), "a network does not match its model"
        )
    flat = read_field(record, "flat", bool)
    check_condition(n_outputs == 1 or not flat, "a flat model must have one output")
    combiner, front = _read_combiner(record, len(networks), n_outputs, loss)
    legacy = record["legacy"]
    model = Model(
        encoder,
        networks,
        combiner,
        loss,
        flat,
        read_strings(record, "targets", n_outputs) if loss.numeric else (),
        None if loss.numeric else read_labels(record["classes"], n_outputs),
        front,
        None if record["target_bounds"] is None else _read_target_bounds(record),
        None if legacy is None else LegacyCorrections.from_record(legacy, n_features, n_outputs),
    )
    if record["assessment"] is None:
        return model
    return replace(model, assessment=_read_assessment(record["assessment"], model))


def write_loss(loss: Loss) -> dict[str, Any]:
    """Return the arguments of `as_loss`."""
    if not loss.built_in:
        raise CustomCodeError(f"the custom loss {loss.name!r}")
    return {"name": loss.name, "quantile": loss.quantile if loss.name == "quantile" else None}


def read_loss(record: Record) -> Loss:
    name = read_field(record, "name", str)
    return _CLASS_LOSSES[name] if name in _CLASS_LOSSES else as_loss(name, record["quantile"])


def _write_combiner(model: Model) -> dict[str, Any]:
    combiner = model.combiner
    # The front only lists alternatives, so those with a custom primitive are omitted.
    formulas = [formula for formula in model.front if not formula.own]
    front_size = len(formulas)
    if type(combiner) is OneNetwork:
        selection = {"network": int(combiner.index)}
    elif type(combiner) is Formula:
        formulas += [] if combiner in formulas else [combiner]
        selection = {"formula": formulas.index(combiner)}
    else:
        estimator = getattr(combiner, "estimator", combiner)
        raise CustomCodeError(f"the combiner {type(estimator).__name__}")
    return {
        "combiner": selection,
        "formulas": list(map(write_formula, formulas)),
        "front": front_size,
    }


def _read_combiner(
    record: Record, n_networks: int, n_outputs: int, loss: Loss
) -> tuple[Combiner, tuple[Formula, ...]]:
    """Return the combiner and the front."""
    records, selection = read_field(record, "formulas", list), read_field(record, "combiner", dict)
    formulas = tuple(read_formula(item, n_networks, n_outputs) for item in records)
    check_condition(
        all(formula.link == loss.link for formula in formulas),
        "a formula's link must match the loss",
    )
    front = formulas[: check_int("front", record["front"], 0, len(formulas))]
    if "network" in selection:
        return OneNetwork(check_int("network", selection["network"], 0, n_networks - 1)), front
    return formulas[check_int("formula", selection["formula"], 0, len(formulas) - 1)], front


def _read_target_bounds(record: Record) -> tuple[float, float]:
    low, high = read_array(record, "target_bounds", (2,))
    check_bounds(low, high, "target_bounds")
    return float(low), float(high)


def _write_assessment(assessment: Assessment) -> dict[str, Any]:
    intervals = assessment.uncertainty
    return {
        "pool_errors": list(map(write_optional_number, assessment.pool.errors)),
        "errors": list(map(write_optional_number, assessment.errors)),
        # A list, since the first metric is the score, and JSON tools may sort an object's keys.
        "metrics": [
            {"name": name, "value": write_optional_number(value)}
            for name, value in assessment.metrics.items()
        ],
        "importances": np.asarray(assessment.importances),
        "uncertainty": write_intervals(intervals) if isinstance(intervals, IntervalModel) else None,
        "legacy_uncertainty": intervals.record if isinstance(intervals, LegacyIntervals) else None,
    }


def _read_assessment(record: Record, model: Model) -> Assessment:
    """Return the assessment of `model`, whose other fields are already read."""
    numeric, n_outputs = model.loss.numeric, model.n_outputs
    pool_errors, errors = _read_errors(record, "pool_errors"), _read_errors(record, "errors")
    size = len(pool_errors)
    min_size = len(model.networks) if model.network is None else 1
    check_condition(min_size <= size <= len(model.networks), "pool_errors must match the networks")
    check_condition(len(errors) == (n_outputs if numeric else 1), "errors must match the outputs")
    metrics = {
        read_field(metric, "name", str): read_optional_number(metric["value"])
        for metric in read_field(record, "metrics", list)
    }
    check_condition(metrics, "metrics must not be empty")
    importances = read_finite_array(record, "importances", (len(model.encoder.columns),), minimum=0)
    empty_outputs = np.empty((0, size) if model.flat else (0, size, n_outputs))
    return Assessment(
        Pool(model.networks[:size], empty_outputs, pool_errors),
        errors,
        metrics,
        Importances(importances, model.column_names),
        _read_uncertainty(record, model) if numeric else None,
    )


def _read_errors(record: Record, name: str) -> np.ndarray:
    return np.array(list(map(read_optional_number, read_field(record, name, list))))


def _read_uncertainty(record: Record, model: Model) -> IntervalModel | LegacyIntervals:
    if record["legacy_uncertainty"] is None:
        return read_intervals(record["uncertainty"], model)
    intervals = LegacyIntervals(
        record["legacy_uncertainty"], record["importances"], model.legacy, model.loss.multiplicative
    )
    intervals.validate(len(model.encoder.features), model.n_outputs)
    return intervals
