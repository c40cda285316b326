"""Serialization of an `IntervalModel`."""

from typing import Any

import numpy as np

from deap_nn.model import Model
from deap_nn.model.distance import Box, TrainingRegion
from deap_nn.model.intervals import ErrorDistribution, ErrorScale, IntervalModel
from deap_nn.model.noise import SOURCES, NoiseTerm
from deap_nn.storage.fields import (
    MIN_POSITIVE,
    Record,
    read_field,
    read_finite_array,
    read_indices,
    read_number,
    read_sorted_array,
)
from deap_nn.support.checks import check_choice, check_int
from deap_nn.support.json_envelope import check_condition

# The scalar fields of an `ErrorDistribution`, and the minimum of each.
_DISTRIBUTION_MINIMA = {
    "noise": 0.0,
    "shift": -np.inf,
    "below": MIN_POSITIVE,
    "above": MIN_POSITIVE,
    "target_std": 0.0,
    "std_factor": 0.0,
}


def write_intervals(intervals: IntervalModel) -> dict[str, Any]:
    region = intervals.region
    return {
        "errors": list(map(_write_distribution, intervals.errors)),
        "unseen_labels": [
            {"column": column, "errors": list(map(_write_distribution, errors))}
            for column, errors in intervals.unseen_label_errors.items()
        ],
        "unknown_variances": intervals.unknown_variances,
        "disagreement_unit": intervals.disagreement_unit,
        "region": {
            **vars(region),
            "joint_features": region.joint_features.tolist(),
            "boxes": [box._asdict() for box in region.boxes],
        },
    }


def read_intervals(record: Record, model: Model) -> IntervalModel:
    n_columns, n_features = len(model.encoder.columns), len(model.encoder.features)

    def read_errors(parent: Record) -> tuple[ErrorDistribution, ...]:
        records = read_field(parent, "errors", list)
        check_condition(
            len(records) == model.n_outputs, "errors must have an entry for each output"
        )
        return tuple(_read_distribution(errors, n_features) for errors in records)

    return IntervalModel(
        read_errors(record),
        {
            check_int("column", entry["column"], 0, n_columns - 1): read_errors(entry)
            for entry in read_field(record, "unseen_labels", list)
        },
        read_finite_array(record, "unknown_variances", (n_columns,), minimum=0),
        _read_region(record["region"], n_features),
        read_finite_array(record, "disagreement_unit", (model.n_outputs,), minimum=MIN_POSITIVE),
    )


def _write_distribution(errors: ErrorDistribution) -> dict[str, Any]:
    terms = [term._asdict() | {"columns": list(term.columns)} for term in errors.terms]
    return vars(errors) | {"scale": errors.scale._asdict(), "terms": terms}


def _read_distribution(record: Record, n_features: int) -> ErrorDistribution:
    scale = read_field(record, "scale", dict)
    offset, min_prediction = (
        read_number(scale[key], key, 0) for key in ("offset", "min_prediction")
    )
    probabilities = read_sorted_array(record, "tail_probabilities")
    check_condition(
        probabilities[0] > 0 and probabilities[-1] < 1, "tail_probabilities must be in (0, 1)"
    )
    return ErrorDistribution(
        ErrorScale(read_field(scale, "logarithmic", bool), offset, min_prediction),
        tuple(_read_noise_term(term, n_features) for term in read_field(record, "terms", list)),
        tail_probabilities=probabilities,
        quantiles=read_finite_array(record, "quantiles", probabilities.shape, minimum=0),
        **{
            key: read_number(record[key], key, minimum)
            for key, minimum in _DISTRIBUTION_MINIMA.items()
        },
    )


def _read_noise_term(record: Record, n_features: int) -> NoiseTerm:
    source = check_choice("source", record["source"], SOURCES)
    knots = read_sorted_array(record, "knots")
    columns = tuple(read_indices(record, "columns", n_features if source == "features" else 1))
    return NoiseTerm(source, columns, knots, read_finite_array(record, "heights", knots.shape))


def _read_region(record: Record, n_features: int) -> TrainingRegion:
    low, high = (read_finite_array(record, key, (n_features,)) for key in ("low", "high"))
    joint = np.array(read_indices(record, "joint_features", n_features), dtype=np.intp)
    check_condition((low[joint] < high[joint]).all(), "joint_features must have low < high")
    shapes = {"axes": (len(joint), len(joint)), "low": joint.shape, "high": joint.shape}
    return TrainingRegion(
        low,
        high,
        read_finite_array(record, "sentinels", (2, n_features)),
        read_finite_array(record, "slopes", (n_features,), minimum=0),
        joint,
        tuple(
            Box(*(read_finite_array(box, key, shape) for key, shape in shapes.items()))
            for box in read_field(record, "boxes", list)
        ),
        read_finite_array(record, "typical_distances", (3,), minimum=0),
    )
