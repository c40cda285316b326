"""The regressor and classifier mixins: their targets, prediction methods and `score`."""

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import ClassifierMixin, RegressorMixin
from sklearn.metrics import accuracy_score, r2_score
from sklearn.utils import Tags
from sklearn.utils.class_weight import compute_sample_weight
from sklearn.utils.validation import column_or_1d

from deap_nn.estimators.target_validation import (
    check_class_count,
    check_classes,
    check_target_bounds,
    convert_label,
    is_multilabel,
    merge_equivalent_labels,
    normalize_label,
    read_class_targets,
    read_numeric_targets,
    warn_about_outliers,
)
from deap_nn.estimators.training_data import Outputs
from deap_nn.model import Model
from deap_nn.networks import Loss, Targets, as_loss
from deap_nn.networks.targets import check_sample_weight
from deap_nn.support.checks import check_real


class Regression(RegressorMixin):
    """Numeric targets: one output or several, some of which may be unmeasured in a row."""

    loss: str | Loss
    quantile: float | None
    target_bounds: tuple[float | None, float | None] | None
    _get_model: Callable[..., Model]

    def _read_outputs(self, y: Any, row_count: int, sample_weight: ArrayLike | None) -> Outputs:
        loss = as_loss(self.loss, self.quantile)
        names, values, row_weight = read_numeric_targets(y, row_count, sample_weight)
        targets = Targets.of(values, row_count, "regression", row_weight, loss)
        if loss.quadratic:
            columns = values.reshape(row_count, -1).T
            for name, column, weights in zip(names, columns, targets.weights.T, strict=True):
                warn_about_outliers(name, column, weights > 0)
        return Outputs(targets, names, bounds=check_target_bounds(self.target_bounds, targets))

    def score(self, X: Any, y: Any, sample_weight: ArrayLike | None = None) -> float:
        """Return R², averaged over the outputs. Each output is scored on its non-missing rows."""
        predictions = self.predict(X)
        row_count = len(predictions)
        _, values, weights = read_numeric_targets(y, row_count, sample_weight)
        values, predictions = values.reshape(row_count, -1), predictions.reshape(row_count, -1)
        if values.shape != predictions.shape:
            raise ValueError(f"y must have {predictions.shape[1]} outputs; got {values.shape[1]}.")
        row_masks = ~np.isnan(values.T) & (weights > 0)
        scores = [
            r2_score(expected[mask], actual[mask], sample_weight=weights[mask])
            for expected, actual, mask in zip(values.T, predictions.T, row_masks, strict=True)
            if mask.any()
        ]
        return float(np.mean(scores))

    def predict(self, X: Any) -> np.ndarray:
        """Return predictions: (rows,), or (rows, outputs) if `y` was a matrix."""
        model = self._get_model(X)
        return _squeeze_outputs(model, model.predict(X))

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.target_tags.multi_output = True
        return tags


class RegressionWithIntervals(Regression):
    """`Regression` for a model that has out-of-fold errors."""

    def predict(self, X: Any, return_std: bool = False) -> Any:
        """Return predictions: (rows,), or (rows, outputs) if `y` was a matrix.

        With `return_std`, also return the standard deviation of each one's error. It comes from the
        whole pool's spread, calibrated out of fold, and grows outside the training data's range.
        """
        if not return_std:
            return super().predict(X)
        model = self._get_model(X)
        return tuple(_squeeze_outputs(model, part) for part in model.predict_with_deviations(X))

    def predict_interval(self, X: Any, coverage: float = 0.9) -> np.ndarray:
        """Return the bounds that should contain `coverage` of true values, along a last axis of 2.

        The result is (rows, 2), or (rows, outputs, 2) if `y` was a matrix: lower, then upper.
        """
        if not 0 < check_real("coverage", coverage) < 1:
            raise ValueError(f"coverage must lie between 0 and 1, such as 0.9; got {coverage!r}.")
        model = self._get_model(X)
        return _squeeze_outputs(model, model.predict_interval(X, coverage))


class Classification(ClassifierMixin):
    """Class labels of any kind; with the `multi_label` tag, also a matrix of 0 and 1."""

    class_weight: dict[Any, float] | str | None
    _get_model: Callable[..., Model]

    def _read_outputs(self, y: Any, row_count: int, sample_weight: ArrayLike | None) -> Outputs:
        name, labels, weights = read_class_targets(y, row_count, sample_weight)
        if is_multilabel(labels) and self.__sklearn_tags__().classifier_tags.multi_label:
            check_class_count(name, labels.shape[1], row_count)
            targets = Targets.of(labels, row_count, "multilabel", self.row_weights(labels, weights))
            return Outputs(targets, classes=np.arange(labels.shape[1]))
        labels = merge_equivalent_labels(name, column_or_1d(labels, warn=True))
        classes, codes = np.unique(labels, return_inverse=True)
        check_classes(name, classes, row_count)
        weights = self.row_weights(labels, weights)
        return Outputs(Targets.of(codes, row_count, "classification", weights), classes=classes)

    def score(self, X: Any, y: Any, sample_weight: ArrayLike | None = None) -> float:
        """Return the accuracy. The labels of `y` are read as in `fit`."""
        predictions = self.predict(X)
        _, labels, weights = read_class_targets(y, len(predictions), sample_weight)
        if labels.dtype.kind in "UO" and predictions.dtype.kind in "UO":
            labels, predictions = (
                np.array(list(map(normalize_label, array.ravel().tolist())), dtype=object)
                for array in (labels, predictions)
            )
        return float(accuracy_score(labels, predictions, sample_weight=weights))

    def row_weights(self, labels: np.ndarray, sample_weight: ArrayLike | None) -> np.ndarray:
        """Return `sample_weight` times each row's `class_weight`."""
        weights = check_sample_weight(sample_weight, len(labels))
        if self.class_weight is None:
            return weights
        if isinstance(self.class_weight, dict):
            class_weight = {convert_label(key): value for key, value in self.class_weight.items()}
            return weights * compute_sample_weight(class_weight, labels)
        if isinstance(self.class_weight, list):
            return weights * compute_sample_weight(self.class_weight, labels)
        if self.class_weight != "balanced":
            raise ValueError(
                "class_weight must be None, 'balanced' or a dict from class to weight; "
                f"got {self.class_weight!r}."
            )
        balanced = weights
        for column in labels.reshape(len(labels), -1).T:
            codes = np.unique(column, return_inverse=True)[1]
            totals = np.bincount(codes, weights)
            balanced = (
                balanced * (totals.sum() / (len(totals) * np.where(totals > 0, totals, 1)))[codes]
            )
        return balanced

    @property
    def classes_(self) -> np.ndarray:
        classes = self._get_model().classes
        assert classes is not None
        return classes

    def predict_proba(self, X: Any) -> np.ndarray:
        """Return (rows, classes) probabilities, in the order of `classes_`."""
        return self._get_model(X).predict(X)

    def predict(self, X: Any) -> np.ndarray:
        """Return each row's likeliest class, or for multi-label targets a matrix of 0 and 1."""
        probabilities = self.predict_proba(X)
        if self._get_model().loss.exclusive:
            return self.classes_[probabilities.argmax(axis=1)]
        return (probabilities > 0.5).astype(int)


def _squeeze_outputs(model: Model, values: np.ndarray) -> np.ndarray:
    return values[:, 0] if model.flat else values
