"""Plots of a pool's members, and of the trade-off between error and size."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.ticker import LogFormatter
from numpy.typing import ArrayLike

from deap_nn.ensemble import Formula
from deap_nn.evolution import PENALTY, Run
from deap_nn.evolution.pareto import find_nondominated
from deap_nn.model import Model
from deap_nn.model.components import get_component, get_model
from deap_nn.model.names import get_output_names
from deap_nn.networks import Predictor, RadialNetwork, Targets
from deap_nn.networks.links import NUMERIC_LINKS, apply_link
from deap_nn.plot.style import (
    BLUE,
    GREY,
    RED,
    add_legend,
    format_label,
    prepare_axes,
    set_integer_ticks,
)
from deap_nn.structure import Pool

_MAX_LABELLED_MEMBERS = 30
# An error axis is logarithmic if the largest error exceeds the smallest by this factor.
_LOG_SCALE_RATIO = 30


@np.errstate(all="ignore")
def pool(model: Any, *, formula: Formula | None = None, ax: Axes | None = None) -> Axes:
    """Plot each member's out-of-fold error, and mark the members that the model uses.

    A member that predicts only one of several outputs is labelled with that output, and shows its
    error on that output.

    Parameters
    ----------
    model : Pool, Model or fitted estimator
    formula : Formula, optional
        The formula whose members are marked, instead of the estimator's.
    ax : matplotlib Axes, optional
    """
    members, fitted = get_component(model, Pool), get_model(model)
    rows = np.arange(len(members))
    is_used = np.isin(rows, _list_used_members(fitted, members, formula))
    ax = prepare_axes(ax, (5.0, 1.2 + 0.2 * min(len(members), _MAX_LABELLED_MEMBERS)))
    handles = []
    for mask, color, face_color in (is_used, BLUE, BLUE), (~is_used, GREY, "w"):
        if mask.any():
            handles += ax.plot(members.errors[mask], rows[mask], "o", color=color, mfc=face_color)
    if len(handles) > 1:
        layout = {"loc": "lower right", "bbox_to_anchor": (1, 0.97), "ncols": 2}
        add_legend(ax, handles, ["used", "unused"], **layout)
    _set_member_ticks(ax.yaxis, len(members), _MAX_LABELLED_MEMBERS)
    if len(members) <= _MAX_LABELLED_MEMBERS:
        ax.set_yticks(
            rows, [f"n{i}  {_describe_member(members[i], fitted)}" for i in rows.tolist()]
        )
    if members.errors.max() > _LOG_SCALE_RATIO * members.errors.min() > 0:
        ax.set_xscale("log")
    else:
        ax.locator_params(axis="x", nbins=5)
    ax.grid(axis="y", color="0.92")
    ax.set(xlabel=f"out-of-fold {_get_error_label(fitted)}", ylim=(len(members) - 0.5, -0.5))
    return ax


def _set_member_ticks(axis: Axis, n_members: int, max_tick_count: int) -> None:
    indices = range(0, n_members, -(-n_members // max_tick_count))
    axis.set_ticks(indices, [f"n{i}" for i in indices], fontsize="small")


def _describe_member(network: Predictor, model: Model | None) -> str:
    label = network.shape.replace(" with skip", "+skip")
    label += " radial" if isinstance(network, RadialNetwork) else ""
    predicted_outputs = np.flatnonzero(network.covered_outputs)
    if len(predicted_outputs) == 1 < network.n_outputs:
        label += (
            f" for {format_label(get_output_names(model, network.n_outputs)[predicted_outputs[0]])}"
        )
    return label


def _list_used_members(model: Model | None, members: Pool, formula: Formula | None) -> list[int]:
    if formula is not None:
        if not isinstance(formula, Formula) or len(formula.names) != len(members):
            raise ValueError(
                f"formula must be a Formula over {len(members)} networks; got {formula!r}."
            )
        return list(formula.members)
    if model is None:
        return list(range(len(members)))
    if model.network is not None and model.network not in members:
        # The model predicts with a copy of the best member that is shrunk towards the mean.
        return [int(members.errors.argmin())]
    return list(model.combiner.members)


def _get_error_label(model: Model | None) -> str:
    # Without its model, a pool or formula has no record of the loss that it was fitted with.
    return "error" if model is None else format_label(model.loss.error_name)


@np.errstate(all="ignore")
def correlations(model: Any, y: ArrayLike | None = None, *, ax: Axes | None = None) -> Axes:
    """Plot the out-of-fold correlations of a pool's members. Uncorrelated members combine best.

    Two members are compared on the outputs that both predict. Without any, the entry is empty.

    Parameters
    ----------
    model : Pool, Model or fitted estimator
    y : array-like, optional
        The numeric training targets. If given, the members' errors are correlated, which is more
        informative than their outputs.
    ax : matplotlib Axes, optional
    """
    members = get_component(model, Pool)
    if not len(members.outputs):
        raise ValueError("model was loaded from a file, which stores no out-of-fold outputs.")
    values = members.outputs.reshape(len(members.outputs), len(members), -1)
    if y is not None:
        if members[0].link not in NUMERIC_LINKS:
            raise ValueError("y must be None for a classifier, whose scores are correlated.")
        targets = _align_targets(get_model(model), y, len(values))
        if targets.n_outputs != values.shape[2]:
            raise ValueError(f"y must have {values.shape[2]} column(s); got {targets.n_outputs}.")
        errors = apply_link(values, members[0].link) - targets.values[:, None]
        values = errors * (targets.weights[:, None] > 0)
    output_mask = np.array([network.covered_outputs for network in members])
    matrix = _compute_correlations(values[np.isfinite(values).all(axis=(1, 2))], output_mask)
    ax, minimum = prepare_axes(ax, (4.6, 3.6)), np.nanmin(matrix, initial=1 - 1e-3)
    image = ax.imshow(matrix, cmap="cividis", vmin=minimum, vmax=1, interpolation="nearest")
    _set_member_ticks(ax.xaxis, len(members), 8)
    _set_member_ticks(ax.yaxis, len(members), 8)
    label = "correlation of " + ("outputs" if y is None else "errors")
    ax.figure.colorbar(image, ax=ax, label=label, format="%.4g")
    return ax


def _compute_correlations(values: np.ndarray, output_mask: np.ndarray) -> np.ndarray:
    """Correlate (rows, members, outputs) `values` where the (members, outputs) mask is true."""
    scaled = np.nan_to_num((values - values.mean(axis=0)) * output_mask / values.std(axis=(0, 1)))
    squared_norms = (scaled**2).sum(axis=0) @ output_mask.T
    return np.tensordot(scaled, scaled, ([0, 2], [0, 2])) / np.sqrt(squared_norms * squared_norms.T)


def _align_targets(model: Model | None, y: ArrayLike, n_rows: int) -> Targets:
    """Return the targets of the pool's `n_rows` rows, omitting those that `fit` dropped."""
    row_mask = None if model is None or model.assessment is None else model.assessment.fitted_rows
    if row_mask is None or np.shape(y)[:1] == (n_rows,):
        return Targets.of(y, n_rows)
    return Targets.of(y, len(row_mask)).take(row_mask)


@np.errstate(all="ignore")
def front(model: Any, *, ax: Axes | None = None) -> Axes:
    """Plot error against size, and connect the points of the Pareto front.

    Parameters
    ----------
    model : fitted estimator, Model, list of Formula, Run, or list of individuals
        Individuals must have the fitness (error, size). A star marks an estimator's formula.
    ax : matplotlib Axes, optional
    """
    fitted = get_model(model)
    selected = None if fitted is None else get_component(fitted, Formula)
    points, labels = _collect_points(model if fitted is None else [*fitted.front, selected], fitted)
    errors, sizes = points[np.lexsort(points.T)].T
    finite = np.flatnonzero(np.isfinite(errors))
    on_front = np.zeros(len(errors), dtype=bool)
    on_front[finite[find_nondominated(np.column_stack([sizes, errors])[finite])]] = True
    ax = prepare_axes(ax)
    ax.step(sizes[on_front], errors[on_front], "o-", where="post", color=BLUE, ms=5, zorder=3)
    ax.plot(sizes[~on_front], errors[~on_front], ".", color=GREY)
    if selected is not None:
        point = selected.size, selected.error
        ax.plot(*point, "*", color=RED, markersize=14, zorder=4)
        ax.annotate("in use", point, (0, 10), textcoords="offset points", ha="center", color=RED)
        ax.margins(0.1)
    if errors.max() > _LOG_SCALE_RATIO * errors.min() > 0:
        ax.set_yscale("log")
    if sizes.max() > 100 * sizes.min() >= 100:
        ax.set_xscale("log")
        ax.xaxis.set_major_formatter(LogFormatter())
    else:
        set_integer_ticks(ax.xaxis)
    ax.set(xlabel=labels[0], ylabel=labels[1])
    return ax


def _collect_points(source: Any, model: Model | None) -> tuple[np.ndarray, tuple[str, str]]:
    """Return the distinct (error, size) rows, and the axis labels for size and error."""
    if isinstance(source, Run):
        source = [*(source.halloffame or []), *source.population]
    items = list(source) if isinstance(source, Iterable) else []
    points: list[Any]
    if items and all(isinstance(item, Formula) for item in items):
        points = [(formula.error, formula.size) for formula in items]
        labels = "nodes", _get_error_label(model)
    else:
        points = [getattr(getattr(item, "fitness", None), "values", ()) for item in items]
        labels = "size", "error"
    valid_points = [point for point in points if len(point) == 2 and point[0] < PENALTY]
    if not valid_points:
        raise ValueError(
            "model must be a fitted ensemble, a list of formulas, or a run or population whose "
            "fitness is (error, size)."
        )
    return np.unique(valid_points, axis=0), labels
