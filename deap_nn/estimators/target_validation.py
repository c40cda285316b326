"""Reading and validating the `y` of a regressor or a classifier."""

import unicodedata
import warnings
from collections import Counter
from collections.abc import Hashable
from numbers import Real
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from sklearn.utils import check_array
from sklearn.utils.multiclass import type_of_target

from deap_nn.networks import Targets
from deap_nn.networks.scaling import compute_inlier_range
from deap_nn.networks.targets import check_sample_weight
from deap_nn.support.checks import check_real
from deap_nn.support.paths import PACKAGE_PREFIXES
from deap_nn.tables.frames import check_dense_size, unmask_targets
from deap_nn.tables.parsing import is_missing
from deap_nn.tables.type_inference import parse_targets

MAX_CLASS_COUNT = 1000
# In fewer rows than this, neither outliers nor a regression target can be identified.
_MIN_DIAGNOSTIC_ROWS = 20


def check_target_bounds(bounds: Any, targets: Targets) -> tuple[float, float] | None:
    """Return `bounds` as two floats, which must enclose the measured `targets`."""
    if bounds is None:
        return None
    if not isinstance(bounds, tuple | list | np.ndarray) or len(bounds) != 2:
        raise ValueError(f"target_bounds must be None or a pair (low, high); got {bounds!r}.")
    low, high = (
        default if bound is None else check_real("each of target_bounds", bound)
        for bound, default in zip(bounds, (-np.inf, np.inf), strict=True)
    )
    measured = targets.values[targets.weights > 0]
    if measured.min() < low or high < measured.max():
        raise ValueError(
            f"target_bounds={bounds!r} must enclose y, which ranges from {measured.min():.6g} to "
            f"{measured.max():.6g}."
        )
    return low, high


def _read_target_array(y: Any, row_count: int) -> tuple[tuple[str, ...], np.ndarray]:
    """Return the name of each output, and `y` as a vector or matrix of `row_count` rows."""
    values = check_array(
        unmask_targets(y), dtype=None, ensure_2d=False, ensure_all_finite=False, input_name="y"
    )
    if len(values) != row_count:
        raise ValueError(
            f"y must have shape ({row_count},) or ({row_count}, outputs), to match X; "
            f"got {values.shape}."
        )
    if values.ndim == 1:
        return (str(getattr(y, "name", None) or "y"),), values
    default_names = getattr(y, "columns", [f"y{index}" for index in range(values.shape[1])])
    return tuple(map(str, getattr(y, "column_names", default_names))), values


def _replace_invalid_targets(
    names: tuple[str, ...], values: np.ndarray, is_invalid: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    """Raise for an invalid target of positive weight, and replace those of zero weight.

    `is_invalid` has shape (rows, outputs). Later steps then need no case for such rows.
    """
    if not is_invalid.any():
        return values
    if len(indices := np.argwhere(is_invalid & (weights > 0)[:, None])):
        row, column = indices[0]
        value = values.reshape(is_invalid.shape)[row, column]
        cause = "missing (NaN)" if is_missing(value) else "infinity"
        raise ValueError(
            f"The target {names[column]!r} is {cause} in row {row}. Drop that row, or give it a "
            "sample_weight of 0."
        )
    return values[np.where(is_invalid.any(axis=1), weights.argmax(), np.arange(len(values)))]


def read_numeric_targets(
    y: Any, row_count: int, sample_weight: ArrayLike | None
) -> tuple[tuple[str, ...], np.ndarray, np.ndarray]:
    """Return the output names, `y` as floats with NaN for unmeasured outputs, and row weights."""
    names, raw_values = _read_target_array(y, row_count)
    weights = check_sample_weight(sample_weight, row_count)
    columns = raw_values.reshape(row_count, -1).T
    matrix = np.column_stack(list(map(parse_targets, names, columns, strict=True)))
    is_invalid = np.isinf(matrix) | np.isnan(matrix).all(axis=1, keepdims=True)
    values = matrix.reshape(raw_values.shape)
    return names, _replace_invalid_targets(names, values, is_invalid, weights), weights


def warn_about_outliers(name: str, values: np.ndarray, is_measured: np.ndarray) -> None:
    if is_measured.sum() < _MIN_DIAGNOSTIC_ROWS:
        return
    low, high = compute_inlier_range(values[is_measured])
    if len(rows := np.flatnonzero(is_measured & ((values < low) | (values > high)))):
        examples = ", ".join(f"{values[row]:.6g} in row {row}" for row in rows[:5])
        warnings.warn(
            f"The target {name!r} ranges from {low:.6g} to {high:.6g}, except for {examples}"
            f"{' and more' * (len(rows) > 5)}. These outliers keep their full weight. If they are "
            'errors, correct or drop them, or fit with loss="absolute_error".',
            skip_file_prefixes=PACKAGE_PREFIXES,
        )


def read_class_targets(
    y: Any, row_count: int, sample_weight: ArrayLike | None
) -> tuple[str, np.ndarray, np.ndarray]:
    """Return the target's name, its labels as all text or all numbers, and the row weights."""
    names, labels = _read_target_array(y, row_count)
    weights = check_sample_weight(sample_weight, row_count)
    if labels.dtype.kind == "S":
        raise TypeError(f"The target {names[0]!r} has labels of type bytes. Decode them to str.")
    if labels.dtype.kind in "fMmO":
        if labels.dtype.kind == "O":
            if not all(isinstance(label, Hashable) for label in labels.flat):
                raise ValueError(f"Unknown label type: the target {names[0]!r} has nested values.")
            is_invalid = np.array([is_missing(x) or x in (np.inf, -np.inf) for x in labels.flat])
        else:
            is_invalid = ~np.isfinite(labels)
        is_invalid = np.reshape(is_invalid, (row_count, -1))
        labels = _replace_invalid_targets(names, labels, is_invalid, weights)
    if labels.dtype.kind == "O":
        converted = list(map(convert_label, labels.flat))
        is_text = {isinstance(label, str) for label in converted}
        if len(is_text) > 1:
            raise ValueError(f"The target {names[0]!r} mixes text and numbers; use one label type.")
        labels = np.array(converted, dtype=object if True in is_text else None).reshape(
            labels.shape
        )
    return names[0], labels, weights


def convert_label(label: Any) -> Any:
    """Return `label` as text, unless it has a type that model files and exports can store."""
    return label if isinstance(label, str | Real | np.generic) else str(label)


def normalize_label(label: str) -> str:
    """Return `label` without invisible differences: whitespace, byte order mark, Unicode form."""
    text = unicodedata.normalize("NFC", label).replace("\ufeff", "").replace("\u200b", "")
    return " ".join(text.split()) or label


def merge_equivalent_labels(name: str, labels: np.ndarray) -> np.ndarray:
    """Replace text labels with equal `_normalize_label` by their most frequent spelling."""
    if labels.dtype.kind not in "UO":
        return labels
    spellings: dict[str, str] = {}
    replacements = {
        label: spellings.setdefault(normalize_label(label), label)
        for label, _ in Counter(labels.tolist()).most_common()
    }
    # Single letters are exempt, since upper and lower case are distinct in character recognition.
    case_counts = Counter(label.casefold() for label in spellings if len(label) > 1)
    if variants := sorted(label for label in spellings if case_counts[label.casefold()] > 1):
        warnings.warn(
            f"The target {name!r} has classes that differ only in case: {variants[:6]}. They are "
            "fitted as separate classes.",
            skip_file_prefixes=PACKAGE_PREFIXES,
        )
    if len(spellings) == len(replacements):
        return labels
    return np.array([replacements[label] for label in labels.tolist()], dtype=labels.dtype)


def is_multilabel(labels: np.ndarray) -> bool:
    return labels.ndim == 2 and type_of_target(labels) == "multilabel-indicator"


def check_classes(name: str, classes: np.ndarray, row_count: int) -> None:
    """Reject a single class, too many classes, and a regression target."""
    advice = "If it is a quantity, use a regressor."
    if classes.dtype.kind == "f" and (fractional := classes[classes % 1 != 0]).size:
        raise ValueError(
            f"Unknown label type: the target {name!r} has continuous values, such as "
            f"{fractional[0]}. {advice}"
        )
    if len(classes) < 2:
        raise ValueError(f"y must have at least 2 classes, but has one class: {classes[0]}.")
    if row_count > _MIN_DIAGNOSTIC_ROWS and 2 * len(classes) > row_count:
        raise ValueError(
            f"The target {name!r} has {len(classes):,} classes in {row_count:,} rows, like a "
            f"regression target; a classifier needs 2 rows per class on average. {advice}"
        )
    check_class_count(name, len(classes), row_count)


def check_class_count(name: str, class_count: int, row_count: int) -> None:
    if class_count > MAX_CLASS_COUNT:
        raise ValueError(
            f"The target {name!r} has {class_count:,} classes; the limit is {MAX_CLASS_COUNT:,}. "
            "Merge rare classes of y, or use a regressor if it is a quantity."
        )
    check_dense_size("y", row_count, class_count, "classes")
