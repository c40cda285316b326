"""Plots of a fitted model's predictions, calibration and column importances."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from numpy.typing import ArrayLike
from scipy import stats
from sklearn.base import BaseEstimator, is_classifier
from sklearn.metrics import r2_score, roc_auc_score

from deap_nn.model import Model
from deap_nn.model.components import get_model
from deap_nn.model.names import get_output_names, resolve_names
from deap_nn.plot.style import (
    BLUE,
    COLORS,
    DARK_GREY,
    MARKERS,
    add_legend,
    format_label,
    prepare_axes,
)
from deap_nn.support.checks import as_floats, check_int, check_real
from deap_nn.tables.parsing import is_missing

_BIN_COUNT_RANGE = (4, 10)
# Of two classes, the first is drawn instead of the second if its frequency is below this.
_RARE_CLASS_FRACTION = 0.25


@np.errstate(all="ignore")
def predictions(
    model: Any,
    X: Any,
    y: ArrayLike,
    *,
    coverage: float | None = 0.9,
    output: int | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Plot predicted against measured values, or a classifier's calibration curve.

    A regressor's points get prediction intervals if the model provides them. A classifier's rows
    are binned by predicted probability; the bins of a calibrated classifier lie on the diagonal.

    Parameters
    ----------
    model : fitted regressor or classifier, Model or network
    X : table of shape (rows, columns)
        Pass test rows, since training rows understate the error.
    y : array-like of shape (rows,) or (rows, outputs)
        Rows with a missing target are omitted.
    coverage : float or None
        The nominal coverage of the intervals. None omits them.
    output : int, optional
        The index of the target or class to plot. The default is the first target, the second of two
        classes (the first if it is rare), or the seven most frequent of more classes.
    ax : matplotlib Axes, optional
    """
    fitted = get_model(model)
    if coverage is not None and not 0 < check_real("coverage", coverage) < 1:
        raise ValueError(f"coverage must be None, or between 0 and 1; got {coverage!r}.")
    if fitted is not None and fitted.classes is not None:
        return _plot_calibration(fitted.predict(X), fitted.classes, y, coverage, output, ax)
    is_sklearn_classifier = isinstance(model, BaseEstimator) and is_classifier(model)
    if is_sklearn_classifier and hasattr(model, "predict_proba"):
        return _plot_calibration(model.predict_proba(X), model.classes_, y, coverage, output, ax)
    if is_sklearn_classifier or not hasattr(model, "predict"):
        raise TypeError(
            "model must be a fitted regressor, a classifier with predict_proba, or a network; "
            f"got {type(model).__name__}."
        )
    return _plot_regression(model, X, y, coverage, 0 if output is None else output, ax)


def _plot_regression(
    model: Any, X: Any, y: ArrayLike, coverage: float | None, output: int, ax: Axes | None
) -> Axes:
    fitted = get_model(model)
    predicted, measured = np.asarray(model.predict(X)), as_floats("y", y)
    if measured.shape[:1] != predicted.shape[:1] or measured.size != predicted.size:
        raise ValueError(f"y must have shape {predicted.shape}; got {measured.shape}.")
    n_outputs = predicted.size // len(predicted)
    indices = np.arange(check_int("output", output, 0, n_outputs - 1), predicted.size, n_outputs)
    indices = indices[np.isfinite(measured.ravel()[indices])]
    if not len(indices):
        raise ValueError(f"y must contain a finite value for output {output}.")
    predicted, measured = predicted.ravel()[indices], measured.ravel()[indices]
    ax, alpha = prepare_axes(ax, (4.2, 4.0)), float(np.clip(200 / len(indices), 0.15, 1))
    ax.axline((measured[0], measured[0]), slope=1, color=DARK_GREY, linewidth=0.8, linestyle="--")
    handles: list[Any] = ax.plot(measured, predicted, "o", color=BLUE, ms=4, mew=0, alpha=alpha)
    labels = [_format_score(fitted, measured, predicted)]
    if coverage is not None and fitted is not None and fitted.assessment is not None:
        low, high = fitted.predict_interval(X, coverage).reshape(-1, 2)[indices].T
        handles.append(ax.vlines(measured, low, high, color=BLUE, alpha=0.2 * alpha, linewidth=1.2))
        actual_coverage = np.mean((low <= measured) & (measured <= high))
        labels.append(f"{100 * coverage:g}% intervals cover {100 * actual_coverage:.3g}%")
    add_legend(ax, handles, labels, loc="upper left", handlelength=1, borderaxespad=0.2)
    name = format_label(get_output_names(fitted, n_outputs)[output])
    ax.set(xlabel=f"measured {name}", ylabel=f"predicted {name}")
    return ax


def _format_score(model: Model | None, measured: np.ndarray, predicted: np.ndarray) -> str:
    # R² would penalize the bias that a quantile other than the median is meant to have.
    if model is not None and (quantile := model.loss.quantile) not in (None, 0.5):
        return f"{np.mean(measured <= predicted):.0%} are below their {quantile:g} quantile"
    return f"R² = {r2_score(measured, predicted):.3f}" if len(measured) > 1 else "one row"


def _plot_calibration(
    probabilities: np.ndarray,
    classes: np.ndarray,
    y: ArrayLike,
    coverage: float | None,
    output: int | None,
    ax: Axes | None,
) -> Axes:
    """Plot each class's observed frequency against its predicted probability, by bin."""
    labelled_rows, indicators = _encode_labels(y, classes, len(probabilities))
    class_indices = _select_classes(indicators, output)
    ax, handles, labels = prepare_axes(ax, (4.2, 4.0)), [], []
    ax.axline((0, 0), slope=1, color=DARK_GREY, linewidth=0.8, linestyle="--")
    for k, color, marker in zip(class_indices, COLORS, MARKERS, strict=False):
        predicted, is_positive = probabilities[labelled_rows, k], indicators[:, k]
        bins = _assign_bins(predicted)
        row_counts, positive_counts = np.bincount(bins), np.bincount(bins, is_positive).astype(int)
        means, frequencies = np.bincount(bins, predicted) / row_counts, positive_counts / row_counts
        handles += ax.plot(means, frequencies, color=color, marker=marker, ms=4, lw=1)
        if coverage is not None:
            tests = map(stats.binomtest, positive_counts, row_counts, strict=True)
            bounds = np.transpose([test.proportion_ci(coverage, method="wilson") for test in tests])
            ax.vlines(means, *bounds, color=color, alpha=0.35)
        labels.append(format_label(classes[k]))
        if is_positive.any() and not is_positive.all():
            labels[-1] += f": ROC AUC {roc_auc_score(is_positive, predicted):.3f}"
    # Both axes end at the largest plotted value, so that the curve of a rare class fills the plot.
    maximum = max(ax.dataLim.xmax, ax.dataLim.ymax)
    limits = (-0.03 * maximum, 1.03 * maximum)
    add_legend(ax, handles, labels, loc="best", borderaxespad=0.2)
    suffix = "" if coverage is None else f", with {100 * coverage:g}% intervals"
    ax.set(xlabel="predicted probability", ylabel=f"observed frequency{suffix}")
    ax.set(xlim=limits, ylim=limits)
    return ax


def _encode_labels(y: ArrayLike, classes: np.ndarray, n_rows: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices of the labelled rows, and their Boolean (rows, classes) indicators."""
    labels = np.asarray(y, dtype=object)
    if labels.shape not in ((n_rows,), (n_rows, 1), (n_rows, len(classes))):
        raise ValueError(
            f"y must have a label for each of {n_rows} rows; got shape {labels.shape}."
        )
    labels = labels.reshape(n_rows, -1)
    labelled_rows = np.flatnonzero([not any(map(is_missing, row)) for row in labels])
    if labels.shape[1] > 1:
        return labelled_rows, labels[labelled_rows] == 1
    indicators = labels[labelled_rows] == classes.astype(object)
    if not indicators.any():
        raise ValueError(f"y must contain some of the model's classes, {classes.tolist()}.")
    return labelled_rows, indicators


def _select_classes(indicators: np.ndarray, output: int | None) -> list[int]:
    n_classes = indicators.shape[1]
    if output is not None:
        return [check_int("output", output, 0, n_classes - 1)]
    if n_classes == 2 and (indicators.sum(axis=1) == 1).all():
        # The two curves are mirror images, and that of a dominant class is confined to a corner.
        return [0 if indicators[:, 0].mean() < _RARE_CLASS_FRACTION else 1]
    return sorted(np.argsort(-indicators.sum(axis=0), kind="stable")[: len(MARKERS)].tolist())


def _assign_bins(probabilities: np.ndarray) -> np.ndarray:
    """Return a bin index for each probability.

    A row's weight is the standard deviation of its outcome, and the bins have equal total weight.
    Equal-width bins may be nearly empty, and equal-count bins concentrate near 0 and 1.
    """
    values, inverse, counts = np.unique(probabilities, return_inverse=True, return_counts=True)
    variances = values * (1 - values) + 1e-6
    n_bins = int(np.clip(np.sqrt(counts @ variances), *_BIN_COUNT_RANGE))
    weights = counts * np.sqrt(variances)
    midpoints = (np.cumsum(weights) - weights / 2) / weights.sum()
    return np.unique(np.floor(midpoints * n_bins), return_inverse=True)[1][inverse]


@np.errstate(all="ignore")
def importance(
    model: Any, *, top: int = 15, names: Iterable[str] | None = None, ax: Axes | None = None
) -> Axes:
    """Plot the largest of a model's `feature_importances_`.

    Parameters
    ----------
    model : fitted estimator with `feature_importances_`, or its Model
    top : int
        The maximum number of columns to show.
    names : list of str, optional
        Column names, which override those of the model.
    ax : matplotlib Axes, optional
    """
    fitted = get_model(model)
    if fitted is None or fitted.assessment is None:
        raise TypeError(
            "model must be a fitted estimator with feature_importances_, such as "
            f"EvolvedEnsembleRegressor; got {type(model).__name__}."
        )
    values = np.asarray(fitted.assessment.importances)
    labels = resolve_names(names, fitted.column_names)
    order = np.argsort(-values, kind="stable")[: check_int("top", top)]
    ax = prepare_axes(ax, (5.0, 1.0 + 0.22 * len(order)))
    bars = ax.barh(range(len(order)), values[order], color=BLUE, height=0.7)
    ax.bar_label(bars, [f"{value:.0%}" for value in values[order]], padding=3, fontsize="small")
    ax.set_yticks(range(len(order)), [format_label(labels[j]) for j in order])
    suffix = f" (top {len(order)} of {len(values)} columns)" if len(order) < len(values) else ""
    ax.margins(x=0.12)
    ax.set(xlabel=f"relative importance{suffix}", ylim=(len(order) - 0.4, -0.6))
    return ax
