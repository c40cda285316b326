"""Plots of how a classifier separates its classes."""

from dataclasses import replace
from itertools import cycle
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from numpy.typing import ArrayLike

from deap_nn.model import Model
from deap_nn.model.components import get_component, get_model
from deap_nn.networks import Network, Predictor, RadialNetwork
from deap_nn.networks.links import NUMERIC_LINKS
from deap_nn.plot.style import (
    DARK_GREY,
    MARKERS,
    add_legend,
    format_label,
    make_class_colors,
    prepare_axes,
)
from deap_nn.support.checks import as_matrix, check_int
from deap_nn.tables.columns import CategoricalColumn

_MAX_CLASSES = 30
_GRID_SIZE = 200


@np.errstate(all="ignore")
def hidden_layer(
    model: Any, X: Any, y: ArrayLike, *, layer: int | None = None, ax: Axes | None = None
) -> Axes:
    """Plot the rows in the activation space of a hidden layer, which the outputs split linearly.

    The neurons of a two-neuron layer are the axes. A wider layer is projected onto the directions
    that determine the outputs, and then onto the first principal component of the remainder.

    Parameters
    ----------
    model : Network, RadialNetwork, or fitted estimator with a `network_`
    X : table of shape (rows, columns)
    y : array-like of shape (rows,) or (rows, labels)
        The classes, which determine the points' colors.
    layer : int, optional
        The index of the hidden layer. The default is the last.
    ax : matplotlib Axes, optional
    """
    network, fitted = get_component(model, Predictor).copies()[0], get_model(model)
    X = as_matrix("X", X) if fitted is None else fitted.encoder.transform(X)
    points = _compute_activations(network, X, layer)
    labels, classes = _parse_labels(y, len(X))
    axis_labels = "neuron 1", "neuron 2"
    if points.shape[1] == 1:
        points, axis_labels = np.column_stack([points, np.arange(len(X))]), ("neuron 1", "row")
    elif points.shape[1] > 2:
        points, axis_labels = _project_activations(points, network.scores(X))
    ax = prepare_axes(ax, (4.8, 3.6))
    _draw_points(ax, points, labels, classes)
    ax.set(xlabel=axis_labels[0], ylabel=axis_labels[1])
    return ax


def _compute_activations(network: Predictor, X: np.ndarray, layer: int | None) -> np.ndarray:
    n_layers = len(network.architecture.hidden) if isinstance(network, Network) else 1
    if not n_layers:
        raise ValueError("model must have a hidden layer, but it is linear.")
    layer = n_layers - 1 if layer is None else check_int("layer", layer, 0, n_layers - 1)
    if isinstance(network, Network):
        return network.hidden_outputs(X, layer)
    assert isinstance(network, RadialNetwork)
    identity_weights = np.eye(network.n_neurons, network.n_neurons + 1)
    return replace(network, weights=identity_weights, outputs=None, link="identity").scores(X)


def _project_activations(
    activations: np.ndarray, scores: np.ndarray
) -> tuple[np.ndarray, tuple[str, str]]:
    """Return two coordinates for each row, and their axis labels."""
    centered = activations - activations.mean(axis=0)
    explained = centered @ np.linalg.lstsq(centered, scores - scores.mean(axis=0), rcond=None)[0]
    vectors, norms, _ = np.linalg.svd(explained, full_matrices=False)
    if len(norms) > 1 and norms[1] > 1e-6 * norms[0]:
        return vectors[:, :2] * norms[:2], ("output direction 1", "output direction 2")
    first = vectors[:, :1]
    vectors, norms, _ = np.linalg.svd(centered - first @ (first.T @ centered), full_matrices=False)
    points = np.column_stack([explained[:, -1] + scores[:, -1].mean(), vectors[:, 0] * norms[0]])
    return points, ("direction that the output reads", "main other direction")


@np.errstate(all="ignore")
def decision_boundary(model: Any, X: Any, y: ArrayLike, *, ax: Axes | None = None) -> Axes:
    """Plot the decision regions of a classifier of two numeric columns, and the rows of `X`.

    A region is paler where the margin over the second most probable class is smaller. The regions
    apply to complete rows. A missing value is drawn at its column's median.

    Parameters
    ----------
    model : Network, RadialNetwork or fitted classifier
    X : table of shape (rows, 2)
    y : array-like of shape (rows,)
    ax : matplotlib Axes, optional
    """
    classifier = get_model(model) or get_component(model, Predictor)
    points, names = _extract_two_columns(classifier, X)
    model_classes = classifier.classes if isinstance(classifier, Model) else None
    labels, classes = _parse_labels(y, len(points), model_classes)
    padding = 0.08 * np.where(np.ptp(points, axis=0) > 0, np.ptp(points, axis=0), 1)
    xs, ys = np.linspace(points.min(axis=0) - padding, points.max(axis=0) + padding, _GRID_SIZE).T
    grid = np.stack(np.meshgrid(xs, ys), axis=-1).reshape(-1, 2)
    probabilities = _predict_probabilities(classifier, grid, X).reshape(_GRID_SIZE, _GRID_SIZE, -1)
    decisions, ranked = probabilities.argmax(axis=2), np.sort(probabilities, axis=2)
    image = make_class_colors(probabilities.shape[2]).take(decisions, axis=0, mode="wrap")
    image[..., 3] = 0.3 * (ranked[..., -1] - ranked[..., -2])
    ax = prepare_axes(ax, (4.8, 3.8))
    ax.imshow(image, extent=(xs[0], xs[-1], ys[0], ys[-1]), origin="lower", aspect="auto")
    for k in np.unique(decisions)[1:]:
        margin = probabilities[..., k] - np.delete(probabilities, k, axis=2).max(axis=2)
        ax.contour(xs, ys, margin, [0], colors=DARK_GREY, linewidths=0.7)
    _draw_points(ax, points, labels, classes)
    ax.set(xlabel=format_label(names[0]), ylabel=format_label(names[1]))
    return ax


def _extract_two_columns(classifier: Model | Predictor, X: Any) -> tuple[np.ndarray, list[str]]:
    """Return the two columns of `X` with missing values imputed, and their names."""
    if isinstance(classifier, Model):
        encoder = classifier.encoder
        for column in encoder.columns:
            if isinstance(column, CategoricalColumn):
                raise ValueError(f"X must have 2 numeric columns; {column.name!r} is categorical.")
        # A column's first feature is its value. A missing indicator and date cycles may follow.
        first_features = np.unique(encoder.source_indices, return_index=True)[1]
        values = encoder.transform(X)[:, first_features]
        names = [column.name for column in encoder.columns if column.input_names]
    else:
        values, names = as_matrix("X", X), ["x0", "x1"]
    if values.shape[1] != 2:
        raise ValueError(f"X must have 2 numeric columns; got {values.shape[1]}.")
    return values, names


def _predict_probabilities(classifier: Model | Predictor, points: np.ndarray, X: Any) -> np.ndarray:
    """Return an array of shape (points, classes) for `points` in the columns of the table `X`."""
    if isinstance(classifier, Model):
        link, encoder = classifier.loss.link, classifier.encoder
        # A date column may have a second input, its local time. That gets the median UTC offset.
        counts = [len(column.input_names) for column in encoder.columns if column.input_names]
        inputs = encoder.read(X)
        offsets = np.nanmedian(inputs - inputs[:, np.repeat([0, counts[0]], counts)], axis=0)
        features = encoder.compute_features(
            np.repeat(points, counts, axis=1) + np.nan_to_num(offsets)
        )
        outputs = classifier.predict_features(features)
    else:
        link, outputs = classifier.link, classifier.predict(points).reshape(len(points), -1)
    if link in NUMERIC_LINKS or (link == "sigmoid" and outputs.shape[1] > 1):
        raise ValueError(
            "model must predict one class for each row, not numbers or several labels."
        )
    return outputs if link == "softmax" else np.hstack([1 - outputs, outputs])


def _parse_labels(
    y: ArrayLike, n_rows: int, model_classes: np.ndarray | None = None
) -> tuple[np.ndarray, list[Any]]:
    """Return one label for each row, and the distinct labels with `model_classes` first."""
    labels = np.asarray(y)
    if labels.ndim not in (1, 2) or len(labels) != n_rows:
        raise ValueError(
            f"y must have a label for each of {n_rows} rows; got shape {labels.shape}."
        )
    if labels.ndim == 2:
        joined = [" ".join(map(str, row)) for row in labels]
        labels = labels[:, 0] if labels.shape[1] == 1 else np.array(joined)
    leading_classes = () if model_classes is None else model_classes
    classes = list(dict.fromkeys([*leading_classes, *np.unique(labels)]))
    if len(classes) > _MAX_CLASSES:
        raise ValueError(f"y must have at most {_MAX_CLASSES} classes; got {len(classes)}.")
    return labels, classes


def _draw_points(ax: Axes, points: np.ndarray, labels: np.ndarray, classes: list[Any]) -> None:
    size, colors = float(np.clip(4000 / len(points), 8, 60)), make_class_colors(len(classes))
    style: dict[str, Any] = {"s": size, "edgecolors": "white", "linewidths": 0.4, "zorder": 3}
    handles = [
        ax.scatter(*points[labels == label].T, color=color, marker=marker, **style)
        for label, color, marker in zip(classes, colors, cycle(MARKERS), strict=False)
    ]
    layout = {"loc": "upper left", "bbox_to_anchor": (1, 1), "ncols": 1 + len(classes) // 16}
    add_legend(
        ax, handles, list(map(format_label, classes)), handletextpad=0, frameon=True, **layout
    )
