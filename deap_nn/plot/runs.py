"""Plots of convergence and of adaptive probabilities."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol, runtime_checkable

import numpy as np
from deap import base, tools
from matplotlib.axes import Axes
from matplotlib.lines import Line2D

from deap_nn.estimators.pool_estimator import PoolEstimator
from deap_nn.evolution import PENALTY, Run
from deap_nn.evolution.self_configuring import COLUMN_SEPARATOR
from deap_nn.model.components import get_component
from deap_nn.plot.style import COLORS, add_legend, format_label, prepare_axes, set_integer_ticks
from deap_nn.structure.column_search import ColumnSpace
from deap_nn.structure.space import GeneSpace
from deap_nn.support.checks import check_choice

_X_LABELS = {"gen": "generation", "evaluations": "evaluations", "seconds": "seconds"}
_LINE_STYLES = ("-", "--", "-.", ":")
_MAX_POINT_COUNT = 2000
_MAX_COLUMN_COUNT = 30
_SINGLE_GENERATION_TITLE = "Only the first population was scored"


@runtime_checkable
class NamedRuns(Protocol):
    """Named groups of runs, such as a `Comparison`."""

    def logbooks(self) -> Mapping[str, Sequence[tools.Logbook]]: ...


def convergence(runs: Any, *, x: str = "gen", y: str = "loss", ax: Axes | None = None) -> Axes:
    """Draw a run's convergence curve, or the median of several with an interquartile band.

    A run that ends early keeps its last value. The y-axis is logarithmic if the values are
    positive and span a factor of more than 30.

    Parameters
    ----------
    runs : Run, Logbook or fitted estimator; a list of them; a dict from labels to either; or a
        Comparison
    x : {"gen", "evaluations", "seconds"}
    y : str
        A column of the logbook, such as "loss", "best" or one of your statistics.
    ax : matplotlib Axes, optional
    """
    check_choice("x", x, _X_LABELS)
    runs = runs.logbooks() if isinstance(runs, NamedRuns) else runs
    groups = runs if isinstance(runs, Mapping) else {"": runs}
    logbook_groups = list(map(_list_logbooks, groups.values()))
    if not logbook_groups or not all(logbook_groups):
        raise ValueError("runs must contain at least one run.")
    bands = [
        _compute_quartiles([_extract_curve(logbook, x, y) for logbook in logbooks])
        for logbooks in logbook_groups
    ]
    ax, lines = prepare_axes(ax), []
    for x_values, low, median, high in bands:
        line_count = len(ax.lines)
        color = COLORS[line_count % len(COLORS)]
        line_style = _LINE_STYLES[line_count % len(_LINE_STYLES)]
        marker = "o" if len(x_values) < 12 else ""
        # A logged value applies until the next record, so interpolating would be wrong.
        style: dict[str, Any] = {"linestyle": line_style, "marker": marker, "markersize": 4}
        lines += ax.step(x_values, median, where="post", color=color, **style)
        if (low < high).any():
            ax.fill_between(x_values, low, high, step="post", color=color, alpha=0.18, linewidth=0)
    values = np.concatenate([band[1:] for band in bands], axis=None)
    values = values[np.isfinite(values)]
    if len(values) and values.max() > 30 * values.min() > 0:
        ax.set_yscale("log")
    if x != "seconds":
        set_integer_ticks(ax.xaxis)
    if isinstance(runs, Mapping):
        add_legend(ax, lines, list(map(format_label, runs)))
    if all(len(logbook) == 1 for logbooks in logbook_groups for logbook in logbooks):
        ax.set_title(_SINGLE_GENERATION_TITLE, fontsize="medium")
    ax.set(xlabel=_X_LABELS[x], ylabel=format_label(y))
    return ax


def _list_logbooks(runs: Any) -> list[tools.Logbook]:
    is_sequence = isinstance(runs, list | tuple) and not isinstance(runs, tools.Logbook)
    return [_get_logbook(run, "runs") for run in (runs if is_sequence else [runs])]


def _get_logbook(run: Any, argument: str) -> tools.Logbook:
    return run if isinstance(run, tools.Logbook) else get_component(run, Run, argument).logbook


def _extract_curve(logbook: tools.Logbook, x: str, y: str) -> tuple[np.ndarray, np.ndarray]:
    if not logbook:
        raise ValueError("runs must have logged at least one generation.")
    columns = [key for key, value in logbook[-1].items() if np.size(value) == 1]
    check_choice("y", y, columns)
    x_column = "nevals" if x == "evaluations" else x
    if x_column not in columns:
        raise ValueError(f"x={x!r} needs the column {x_column!r}, but the logbook has {columns}.")
    x_values, values = (
        np.array([np.nan if value is None else np.ravel(value)[0] for value in column], dtype=float)
        for column in logbook.select(x_column, y)
    )
    values[np.abs(values) >= PENALTY] = np.nan
    return x_values.cumsum() if x == "evaluations" else x_values, values


def _compute_quartiles(curves: list[tuple[np.ndarray, np.ndarray]]) -> np.ndarray:
    """Return four rows: the x values, and the curves' lower quartile, median and upper quartile."""
    x_values = np.unique(np.concatenate([x for x, _ in curves]))
    x_values = x_values[x_values >= max(x[0] for x, _ in curves)]
    if len(x_values) > _MAX_POINT_COUNT:
        x_values = x_values[
            np.unique(np.geomspace(1, len(x_values), _MAX_POINT_COUNT).round().astype(int)) - 1
        ]
    resampled = [values[np.searchsorted(x, x_values, side="right") - 1] for x, values in curves]
    return np.vstack([x_values, np.quantile(resampled, [0.25, 0.5, 0.75], axis=0)])


def probabilities(
    model: Any, *, space: GeneSpace | None = None, alias: str | None = None, ax: Axes | None = None
) -> Axes:
    """Draw how a run's probabilities changed from generation to generation.

    A run with self-configuring operators gives a line for each operator. A structure search gives
    a heat map of its activations and options. A search of `structure.column_toolbox` gives a heat
    map of the inclusion probabilities of the 30 most probable columns.

    Parameters
    ----------
    model : Run, Logbook, fitted estimator, or structure or column toolbox after its run
    space : a toolbox's space, optional
        Selects the heat map, and labels its rows. A bare `Run` needs `toolbox.space`.
    alias : str, optional
        Draw only this alias's operators, such as "mutate".
    ax : matplotlib Axes, optional
    """
    if space is None and not isinstance(model, base.Toolbox):
        logbook = _get_logbook(model, "model")
        columns = [key for key in (logbook[-1] if logbook else ()) if COLUMN_SEPARATOR in key]
        if columns:
            return _draw_operator_lines(logbook, columns, alias, ax)
    if alias is not None:
        raise ValueError("alias requires the run of a toolbox that was passed to self_configure.")
    history, space = _get_probability_history(model, space)
    if isinstance(space, ColumnSpace):
        return _draw_column_map(history, space, ax)
    return _draw_structure_map(history, space, ax)


def _draw_operator_lines(
    logbook: tools.Logbook, columns: list[str], alias: str | None, ax: Axes | None
) -> Axes:
    aliases = list(dict.fromkeys(column.partition(COLUMN_SEPARATOR)[0] for column in columns))
    check_choice("alias", alias, [None, *aliases])
    ax, labels = prepare_axes(ax, (6.0, 3.5)), []
    lines: list[Line2D] = []
    for column in columns:
        column_alias, _, name = column.partition(COLUMN_SEPARATOR)
        if alias in (None, column_alias):
            style_index = aliases.index(column_alias) if alias is None else 0
            line_style = _LINE_STYLES[style_index % len(_LINE_STYLES)]
            color = COLORS[len(lines) % len(COLORS)]
            lines += ax.plot(*logbook.select("gen", column), color=color, linestyle=line_style)
            labels.append(f"{format_label(column_alias)}{COLUMN_SEPARATOR}{format_label(name)}")
    add_legend(ax, lines, labels, loc="center left", bbox_to_anchor=(1, 0.5))
    set_integer_ticks(ax.xaxis)
    ax.set(xlabel="generation", ylabel="probability", ylim=(0, 1.02))
    return ax


def _draw_column_map(history: np.ndarray, space: ColumnSpace, ax: Axes | None) -> Axes:
    # The columns' genes come last, and their first value excludes the column.
    rows = 1 - history[:, -len(space.names) :, 0].T
    top_indices = np.argsort(-rows[:, -1], kind="stable")[:_MAX_COLUMN_COUNT]
    ax = _draw_heat_map(
        rows[top_indices], [space.names[j] for j in top_indices], "probability of being on", ax
    )
    if len(top_indices) < len(rows):
        ax.set_ylabel(f"{len(top_indices)} of {len(rows)} columns")
    return ax


def _draw_heat_map(rows: np.ndarray, names: Sequence[Any], label: str, ax: Axes | None) -> Axes:
    ax = prepare_axes(ax, (5.5, 0.9 + 0.125 * max(len(rows), 14)))
    image = ax.imshow(rows, cmap="Blues", vmin=0, vmax=1, aspect="auto", interpolation="nearest")
    ax.set_yticks(range(len(rows)), list(map(format_label, names)), fontsize="x-small")
    set_integer_ticks(ax.xaxis)
    ax.spines["top"].set_visible(True)
    ax.set_xlabel("generation")
    if rows.shape[1] == 1:
        ax.set_title(_SINGLE_GENERATION_TITLE, fontsize="medium")
    ax.figure.colorbar(image, ax=ax, label=label, shrink=0.6)
    return ax


def _draw_structure_map(history: np.ndarray, space: GeneSpace, ax: Axes | None) -> Axes:
    groups = space.group_values
    rows = np.vstack([history[:, i, : len(values)].T for i, values in enumerate(groups.values())])
    ax = _draw_heat_map(
        rows, [value for values in groups.values() for value in values], "probability", ax
    )
    ends = np.cumsum([len(values) for values in groups.values()]) - 0.5
    for end in ends[:-1]:
        ax.axhline(end, color="black", linewidth=0.6)
    group_axis = ax.secondary_yaxis("right")
    group_axis.set_ticks(
        ends - np.diff(ends, prepend=-0.5) / 2, list(map(format_label, groups)), fontsize="small"
    )
    group_axis.tick_params(length=0, pad=5)
    return ax


def _get_probability_history(model: Any, space: GeneSpace | None) -> tuple[np.ndarray, GeneSpace]:
    """Return the (generations, groups, values) probabilities, and the space that they describe."""
    if isinstance(model, base.Toolbox):
        tables, model_space = vars(model).get("probabilities", []), vars(model).get("space")
    else:
        tables = _get_logbook(model, "model").select("probabilities")
        model_space = model.space_ if isinstance(model, PoolEstimator) else None
    if not len(tables) or tables[0] is None:
        raise ValueError(
            "model must have run a structure search with search='probabilistic', or be the Run of "
            "a toolbox with self-configuring operators."
        )
    space = space or model_space
    if not isinstance(space, GeneSpace) or space.prior.shape != tables[0].shape:
        raise ValueError("space must be the space that was searched: toolbox.space.")
    return np.array(tables), space
