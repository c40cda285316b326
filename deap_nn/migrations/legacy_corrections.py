"""The corrections and the interval rule of models of formats 1 and 2. No new model has them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

type _Record = Mapping[str, Any]

_KEY_TOLERANCE = 1e-11
_TREND_RELATIVE_ERROR = 0.3
_MAX_DISTANCE = 1e6


@dataclass(frozen=True, eq=False)
class LegacyCorrections:
    """The `legacy` record of a model file. docs/file-format.md defines its fields."""

    trend: _Record | None = None
    memory: _Record | None = None
    floor: np.ndarray | None = None

    @classmethod
    def from_record(cls, record: _Record, n_features: int, n_outputs: int) -> Self:
        """Return the corrections in `record`, or raise ValueError if they are inconsistent."""
        trend, memory = record["trend"], record["memory"]
        if trend is not None:
            columns = trend["columns"]
            in_range = all(type(column) is int and 0 <= column < n_features for column in columns)
            _check_condition(in_range and type(columns) is list, "columns must index the features")
            _check_arrays(trend, finite=False, low=(n_features,), high=(n_features,))
            _check_arrays(trend, reach=(len(columns),), slopes=(len(columns), n_outputs))
            low, high = trend["low"], trend["high"]
            is_valid = ((low <= high) & (low < np.inf) & (high > -np.inf)).all()
            _check_condition(is_valid, "a trend's low and high must enclose a finite number")
            is_valid = np.isfinite(_get_trend_origins(trend)).all()
            _check_condition(is_valid, "a trend must start at a finite bound")
        if memory is not None:
            keys = memory["keys"]
            _check_arrays(memory, center=(n_features,), direction=(n_features,))
            _check_arrays(memory, keys=(len(keys),), effects=(len(keys), n_outputs))
            _check_condition((keys[1:] >= keys[:-1]).all(), "keys must be in ascending order")
        if record["floor"] is not None:
            _check_arrays(record, finite=False, floor=(n_outputs,))
            _check_condition((record["floor"] < np.inf).all(), "floor must be less than infinity")
        return cls(trend, memory, record["floor"])

    def correct_scores(
        self, compute_scores: Callable[[Any], Any], features: Any, look_up: Callable[..., Any]
    ) -> Any:
        """Return `compute_scores(features)` with the trend and the row memory applied.

        `features` may be an export's traced array, so the caller supplies the traceable `look_up`.
        """
        if self.trend is None:
            scores = compute_scores(features)
        else:
            clipped = np.clip(features, self.trend["low"], self.trend["high"])
            scores = compute_scores(clipped) + _extrapolate_trend(self.trend, features)
        if (memory := self.memory) is None:
            return scores
        keys = ((features - memory["center"]) @ memory["direction"][:, None])[:, 0]
        return scores + look_up(keys, memory["keys"], memory["effects"], _KEY_TOLERANCE)

    def drop_memory(self) -> Self:
        """Return a copy without the row memory, which is valid only for the original combiner."""
        return replace(self, memory=None)

    def drop_extrapolation(self) -> Self:
        """Return a copy without the trend and the floor, for an export that does not clip."""
        return replace(self, trend=None, floor=None)

    def apply_floor(self, values: Any) -> Any:
        return values if self.floor is None else np.maximum(values, self.floor)


@dataclass(frozen=True, eq=False)
class LegacyIntervals:
    """The `legacy_uncertainty` record of a model file, with the interface of `IntervalModel`."""

    record: _Record
    importances: np.ndarray
    corrections: LegacyCorrections | None
    has_log_link: bool

    def validate(self, n_features: int, n_outputs: int) -> None:
        """Raise ValueError if `record` is inconsistent."""
        record, width = self.record, (n_features,)
        _check_arrays(record, spread=(n_outputs,), low=width, high=width, drift=(2, *width))
        _check_arrays(record, far_values=(len(record["far_values"]), *width))
        _check_condition((record["spread"] > 0).all(), "spread must be positive")
        _check_condition(len(record["outputs"]) == n_outputs, "outputs must match the model")
        for output in record["outputs"]:
            _check_arrays(output, misses=(len(output["misses"]),))
            for name in ("noise", "slope", "growth", "power", "shift", "below", "above"):
                is_valid = type(output[name]) in (int, float) and np.isfinite(float(output[name]))
                is_valid = is_valid and (output[name] >= 0 or name == "shift")
                _check_condition(is_valid, f"{name} has an invalid value")

    @property
    def disagreement_unit(self) -> np.ndarray:
        return self.record["spread"]

    def compute_std(self, rows: tuple[np.ndarray, ...], is_unknown: np.ndarray) -> np.ndarray:
        (X, predictions, disagreement), unit = rows, self.record["spread"]
        low, high = self.record["low"], self.record["high"]
        distances = np.maximum(np.maximum(low - X, X - high), 0)
        for values in self.record["far_values"]:
            distances = np.minimum(distances, np.abs(X - values))
        distances = np.minimum(distances / np.where(high > low, high - low, np.inf), _MAX_DISTANCE)
        distances *= np.where(low > X, *self.record["drift"])
        noise, slope, growth, power = self._stack_outputs("noise", "slope", "growth", "power")
        variance = (
            noise + slope * disagreement + growth * np.maximum(predictions / unit, 0) ** power
        )
        variance += ((distances**2).sum(axis=1) + is_unknown @ self.importances)[:, None]
        if self.corrections is not None and self.corrections.trend is not None:
            error = _TREND_RELATIVE_ERROR * _extrapolate_trend(self.corrections.trend, X)
            variance += (error * (predictions if self.has_log_link else 1) / unit) ** 2
        return unit * np.sqrt(variance)

    def compute_interval(
        self, rows: tuple[np.ndarray, ...], is_unknown: np.ndarray, coverage: float
    ) -> np.ndarray:
        quantiles = [
            scores[min(int(np.ceil(coverage * (len(scores) + 1))), len(scores)) - 1]
            for scores in (output["misses"] for output in self.record["outputs"])
        ]
        shift, below, above = self._stack_outputs("shift", "below", "above")
        multiples = np.array([shift - below * quantiles, shift + above * quantiles])
        return rows[1] + multiples[:, None] * self.compute_std(rows, is_unknown)

    def _stack_outputs(self, *names: str) -> np.ndarray:
        outputs = self.record["outputs"]
        return np.array([[output[name] for output in outputs] for name in names], np.float64)


def _get_trend_origins(trend: _Record) -> np.ndarray:
    columns = trend["columns"]
    return np.where(trend["reach"] > 0, trend["high"][columns], trend["low"][columns])


def _extrapolate_trend(trend: _Record, features: Any) -> Any:
    distances = features[:, np.array(trend["columns"])] - _get_trend_origins(trend)
    limits = np.minimum(trend["reach"], 0), np.maximum(trend["reach"], 0)
    return np.clip(distances, *limits) @ trend["slopes"]


def _check_arrays(record: _Record, finite: bool = True, **shapes: tuple[int, ...]) -> None:
    for name, shape in shapes.items():
        values = record[name]
        is_valid = values.dtype == np.float64 and values.shape == shape and values.size
        _check_condition(is_valid, f"{name} must have shape {shape}, float64 and not empty")
        is_valid = (np.isfinite(values) if finite else ~np.isnan(values)).all()
        _check_condition(is_valid, f"{name} contains an invalid value")


def _check_condition(condition: object, message: str) -> None:
    if not condition:
        raise ValueError(message)
