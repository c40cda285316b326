"""Extraction of the model, or of its run, network, formula or pool, from a function's argument."""

from typing import Any

from sklearn.utils.validation import check_is_fitted

from deap_nn.ensemble import Formula
from deap_nn.evolution import Run
from deap_nn.model.model import Model
from deap_nn.networks import Predictor
from deap_nn.structure import Pool

# For error messages: the name of each type of part, and the reason why a model may lack it.
_DESCRIPTIONS: dict[type, tuple[str, str]] = {
    Run: ("a Run", "contains no run: it was loaded from a file, or its fit needs no search"),
    Formula: ("a Formula", "has no formula: one network predicts, or another library's combiner"),
    Pool: ("a Pool", "has no pool with out-of-fold errors: only the Evolved estimators do"),
    Predictor: ("a network", "predicts with several networks: pass one of its pool_"),
}


def get_model(source: Any) -> Model | None:
    """Return `source` or its `model_`, if that is a `Model`; otherwise None.

    An unfitted estimator of this package, recognized by its `encoder_` property, raises
    `NotFittedError`.
    """
    if hasattr(type(source), "encoder_"):
        check_is_fitted(source)
    model = getattr(source, "model_", source)
    return model if isinstance(model, Model) else None


def get_component[Part](source: object, part_type: type[Part], argument: str = "model") -> Part:
    """Return `source` if it is a `part_type`, or else that part of its model."""
    if isinstance(source, part_type):
        return source
    name, reason = _DESCRIPTIONS[part_type]
    if (model := get_model(source)) is None:
        raise TypeError(
            f"{argument} must be {name}, or a fitted estimator that has one; "
            f"got {type(source).__name__}."
        )
    parts: dict[type, Any] = {
        Run: getattr(source, "run_", None),
        Formula: model.formula,
        Pool: None if model.assessment is None else model.assessment.pool,
        Predictor: model.network,
    }
    if parts[part_type] is None:
        raise ValueError(f"{argument} {reason}.")
    return parts[part_type]
