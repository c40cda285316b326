"""Serialization of a classifier's class labels."""

import re
from typing import Any

import numpy as np

from deap_nn.storage.fields import Record, read_field, read_strings
from deap_nn.support.json_envelope import check_condition

_TIME_DTYPE = re.compile(r"(datetime|timedelta)64\[[A-Za-z]{1,2}\]")


def write_labels(labels: np.ndarray) -> dict[str, Any]:
    if labels.dtype.kind in "UO":
        return {"kind": "text" if labels.dtype.kind == "U" else "object", "values": labels.tolist()}
    if labels.dtype.kind in "Mm":
        return {"kind": labels.dtype.name, "values": labels.astype(np.int64)}
    return {"kind": "number", "values": labels}


def read_labels(record: Record, n_classes: int) -> np.ndarray:
    kind = read_field(record, "kind", str)
    if kind in ("text", "object"):
        return np.array(
            read_strings(record, "values", n_classes), str if kind == "text" else object
        )
    values = read_field(record, "values", np.ndarray)
    check_condition(values.shape == (n_classes,), f"values must contain {n_classes} classes")
    check_condition(
        kind == "number" or _TIME_DTYPE.fullmatch(kind), f"{kind!r} is not a valid label kind"
    )
    return values if kind == "number" else values.astype(kind)
