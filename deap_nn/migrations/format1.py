"""Conversion of a model record from format 1 to format 2."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from deap_nn.migrations.columns import migrate_column_from_format_1

type _Record = Mapping[str, Any]

_LOSS_BY_LINK = {"identity": "squared_error", "sigmoid": "binary_log_loss", "softmax": "log_loss"}
# Intervals of format 1 are symmetric, and their width does not depend on the prediction.
_INTERVAL_DEFAULTS = {"growth": 0.0, "power": 1.0, "shift": 0.0, "below": 1.0, "above": 1.0}


def migrate_from_format_1(record: _Record) -> dict[str, Any]:
    """Return the record in format 2. The reader of the current format validates it."""
    if record["type"] == "Network":
        return {**_migrate_network(record), "derived": []}
    combiner_key = "network" if "network" in record else "formula"
    assessment, is_numeric = record.get("assessment"), record["link"] == "identity"
    return {
        "formulas": [],
        "front": 0,
        **record,
        "columns": list(map(migrate_column_from_format_1, record["columns"])),
        "loss": {"name": _LOSS_BY_LINK[record["link"]], "quantile": None},
        "combiner": {combiner_key: record[combiner_key]},
        "derived": [],
        "networks": list(map(_migrate_network, record["networks"])),
        "assessment": None if assessment is None else _migrate_assessment(assessment, is_numeric),
        **dict.fromkeys(["headers", "trend", "memory", "floor"]),
    }


def _migrate_network(record: _Record) -> dict[str, Any]:
    inputs = _migrate_scaling(record["inputs"])
    outputs = None if record["outputs"] is None else _migrate_scaling(record["outputs"])
    return {**record, "type": "Network", "inputs": inputs, "outputs": outputs}


def _migrate_scaling(record: _Record) -> dict[str, Any]:
    # Each row of the table starts with a column index. A row that repeats the index is a ramp.
    columns = record["table"][:, 0]
    return {**record, "derived": [], "is_ramp": np.append(False, columns[1:] == columns[:-1])}


def _migrate_assessment(record: _Record, is_numeric: bool) -> dict[str, Any]:
    return {
        **record,
        "errors": record["oof_error"],
        "metrics": [{"name": "r2" if is_numeric else "accuracy", "value": record["oof_score"]}],
        "uncertainty": _migrate_uncertainty(record["uncertainty"]) if is_numeric else None,
    }


def _migrate_uncertainty(record: _Record) -> dict[str, Any]:
    columns = record["noise"].tolist(), record["slope"].tolist(), record["misses"]
    outputs = [
        {"noise": noise, "slope": slope, "misses": quantiles, **_INTERVAL_DEFAULTS}
        for noise, slope, quantiles in zip(*columns, strict=True)
    ]
    low = record["low"]
    return {**record, "outputs": outputs, "far_values": low[None], "drift": np.ones((2, len(low)))}
