"""`save` and `load`, and the serialization of an estimator's class and parameters."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from sklearn.base import is_regressor
from sklearn.utils.validation import check_is_fitted

from deap_nn import estimators
from deap_nn.control import Policy
from deap_nn.estimators.base import Estimator
from deap_nn.migrations.models import migrate_model
from deap_nn.model import Model
from deap_nn.networks import Loss, Network, RadialNetwork
from deap_nn.storage.fields import Record, read_field, read_number
from deap_nn.storage.models import read_loss, read_model, write_loss, write_model
from deap_nn.storage.networks import read_network, write_network
from deap_nn.storage.policies import read_policy, write_policy
from deap_nn.support.json_envelope import (
    NeedsNewerReleaseError,
    check_condition,
    check_output_path,
    read_document,
    to_builtin,
    wrap_parse_errors,
    write_document,
)
from deap_nn.support.paths import FilePath, to_path

_ESTIMATORS = {name: getattr(estimators, name) for name in estimators.__all__}
_Hybrid = estimators.HybridGAClassifier | estimators.HybridGARegressor

# A loaded estimator must not write to a path that the file's author chose, nor resume a run that
# the file does not contain.
_OMITTED_PARAMETERS = ("checkpoint", "warm_start")


def _write_estimator(estimator: Estimator) -> dict[str, Any]:
    check_is_fitted(estimator)
    model = write_model(estimator.model_)
    decay = {"decay": float(estimator.decay_)} if isinstance(estimator, _Hybrid) else {}
    return _write_parameters(estimator) | decay | model


def _read_estimator(record: Record) -> Estimator:
    estimator, model = _read_parameters(record), read_model(record)
    actual = model.loss.numeric, model.formula is not None, model.assessment is not None
    attributes = dir(type(estimator))
    expected = is_regressor(estimator), "formula_" in attributes, "oof_score_" in attributes
    check_condition(actual == expected, f"its model is not that of a {type(estimator).__name__}")
    if model.target_bounds is not None and getattr(estimator, "target_bounds", None) is None:
        # The parameter is omitted if it contains infinity, which JSON lacks.
        estimator.set_params(target_bounds=model.target_bounds)
    if isinstance(estimator, _Hybrid):
        estimator.decay_ = read_number(record["decay"], "decay")
    return estimator.adopt(model)


def _write_parameters(estimator: Estimator) -> dict[str, Any]:
    """Parameters that are not plain data, such as `configure` or a splitter, are omitted."""
    parameters: dict[str, Any] = {}
    for name, value in estimator.get_params(deep=False).items():
        if type(value) in _ESTIMATORS.values():
            parameters[name] = _write_parameters(value)
        elif isinstance(value, Loss) and value.built_in:
            parameters[name] = {"loss": write_loss(value)}
        elif isinstance(value, dict) and all(map(_is_scalar, [*value, *value.values()])):
            parameters[name] = {"pairs": [list(map(to_builtin, pair)) for pair in value.items()]}
        elif isinstance(value, list | tuple) and all(map(_is_scalar, value)):
            parameters[name] = list(map(to_builtin, value))
        elif _is_scalar(value) and name not in _OMITTED_PARAMETERS:
            parameters[name] = to_builtin(value)
    return {"type": type(estimator).__name__, "parameters": parameters}


def _read_parameters(record: Record) -> Estimator:
    """Return an unfitted estimator. Parameters that this release does not have are skipped."""
    if (kind := read_field(record, "type", str)) not in _ESTIMATORS:
        raise NeedsNewerReleaseError(f"this release has no estimator {kind!r:.80}")
    estimator = _ESTIMATORS[kind]()
    accepted_names = estimator.get_params(deep=False).keys() - _OMITTED_PARAMETERS
    for name, value in read_field(record, "parameters", dict).items():
        if name in accepted_names:
            setattr(estimator, name, _read_parameter(name, value))
    return estimator


def _read_parameter(name: str, value: Any) -> Any:
    if isinstance(value, dict):
        if "loss" in value:
            return read_loss(value["loss"])
        return dict(value["pairs"]) if "pairs" in value else _read_parameters(value)
    values = value if isinstance(value, list) else [value]
    check_condition(all(map(_is_scalar, values)), f"the parameter {name} is not plain data")
    return value


def _is_scalar(value: Any) -> bool:
    value = to_builtin(value)
    return isinstance(value, str | int | None) or (isinstance(value, float) and np.isfinite(value))


class _Codec(NamedTuple):
    write: Callable[[Any], dict[str, Any]]
    read: Callable[[Record], Any]


_CODECS: dict[type, _Codec] = {
    Model: _Codec(write_model, read_model),
    Policy: _Codec(write_policy, read_policy),
    **dict.fromkeys([Network, RadialNetwork], _Codec(write_network, read_network)),
    **dict.fromkeys(_ESTIMATORS.values(), _Codec(_write_estimator, _read_estimator)),
}
_READERS = {cls.__name__: codec.read for cls, codec in _CODECS.items()}


def save(model: Any, path: FilePath) -> None:
    """Write a fitted estimator, a network or a policy to a JSON file that contains no code.

    The file contains everything that predictions, intervals, importances and export need, without
    rounding, but not `run_`, `oof_prediction_` or `pool_.outputs`. A default model's file contains
    no training row, but it does contain column names, repeated labels and summary statistics.

    Parameters
    ----------
    model : fitted deap_nn estimator, Model, Network, RadialNetwork or control.Policy
    path : str or path
        Replaced atomically: if saving fails, an existing file is unchanged.

    Raises
    ------
    ValueError
        If the model has a custom activation, loss or primitive, or a combiner from another library,
        or if `path` is a checkpoint.

    Examples
    --------
    >>> from pathlib import Path
    >>> from tempfile import TemporaryDirectory
    >>> network = Network.untrained([[0.0], [1.0]], [0.0, 1.0], hidden=2, random_state=0)
    >>> with TemporaryDirectory() as directory:
    ...     save(network, Path(directory, "network.json"))
    ...     load(Path(directory, "network.json"))
    Network(1:2:1, tanh, 7 weights)
    """
    if type(model) not in _CODECS:
        raise TypeError(
            "model must be one of deap_nn's estimators, a Model, a network or a Policy, not a "
            f"subclass or a pipeline; got {type(model).__name__}. The call is save(model, path)."
        )
    file, codec = check_output_path(path), _CODECS[type(model)]
    record = {"type": type(model).__name__} | codec.write(model)
    try:
        codec.read(record)
    except ValueError as error:
        raise ValueError(f"This model would not load again, so it is not saved: {error}") from error
    write_document(file, "model", record)


def load(path: FilePath) -> Any:
    """Return what `save` wrote, in this release or an earlier one. No code from the file is run.

    Parameters
    ----------
    path : str or path

    Raises
    ------
    ValueError
        If the file is not a model, is corrupt, has a newer format, or exceeds a limit.
    """
    record = read_document(to_path("path", path), "model")
    with wrap_parse_errors(path):
        current = migrate_model(record, record.version)
        if (kind := read_field(current, "type", str)) not in _READERS:
            raise NeedsNewerReleaseError(f"this release has no type {kind!r:.80}")
        return _READERS[kind](current)
