"""The objects that can be exported, and the names of their inputs and outputs."""

import importlib
from collections.abc import Iterable
from typing import Any

from deap_nn.control import Policy
from deap_nn.ensemble import Formula
from deap_nn.estimators.sklearn_combiner import SklearnCombiner
from deap_nn.export.lowering import ExportSource
from deap_nn.model import Model
from deap_nn.model.components import get_model
from deap_nn.model.names import (
    create_indexed_names,
    create_target_names,
    get_policy_names,
    resolve_names,
)
from deap_nn.networks import Predictor


def import_optional(package: str) -> Any:
    """Import an optional dependency. The ImportError gives the install command."""
    try:
        return importlib.import_module(package)
    except ImportError as error:
        raise ImportError(
            f"This export requires {package}. Install it with: pip install {package}"
        ) from error


def resolve_export_source(model: Any) -> ExportSource:
    """Return a fitted estimator's `Model`, or `model` itself if it can be exported."""
    source = get_model(model) or model
    if not isinstance(source, Model | Predictor | Formula | Policy):
        raise TypeError(
            "model must be a fitted deap_nn estimator, a network, a Formula or a Policy; "
            f"got {type(model).__name__}."
        )
    if isinstance(source, Model) and isinstance(source.combiner, SklearnCombiner):
        raise ValueError(
            "model has no formula, because its combiner is a "
            f"{type(source.combiner.estimator).__name__}. "
            "Fit it with combiner=None or the name of a blend."
        )
    return source


def list_input_names(source: ExportSource, names: Iterable[str] | None = None) -> list[str]:
    """Return a name for each input column of the graph. `names` overrides the defaults."""
    if isinstance(source, Model):
        return resolve_names(names, source.encoder.input_names)
    if isinstance(source, Predictor):
        return resolve_names(names, [f"x{j}" for j in range(source.inputs.n_columns)])
    if isinstance(source, Policy):
        return get_policy_names(source, names)[0]
    members = resolve_names(names, list(source.names))
    return [name for member in members for name in create_indexed_names(member, len(source.center))]


def list_output_names(source: ExportSource) -> list[str]:
    """Return a name for each output column of the graph."""
    if isinstance(source, Policy):
        memory_names = get_policy_names(source, None)[1][source.n_scores :]
        return create_indexed_names("action", source.low.size) + memory_names
    if isinstance(source, Model) and source.output_names:
        return source.output_names
    return create_target_names(
        len(source.center) if isinstance(source, Formula) else source.n_outputs
    )


def has_scalar_output(source: ExportSource) -> bool:
    """Return whether the result for one row is a scalar rather than a vector."""
    if isinstance(source, Policy):
        return source.action_kind == "discrete" and not source.n_memory
    return source.flat and not (isinstance(source, Model) and source.classes is not None)
