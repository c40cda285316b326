"""The HTML, SVG and LaTeX with which a notebook displays models and their parts."""

import io
from collections.abc import Sequence
from html import escape
from typing import Any

import numpy as np

from deap_nn.control import Policy
from deap_nn.display.latex import format_formula
from deap_nn.ensemble import Formula
from deap_nn.estimators.base import Estimator
from deap_nn.evolution import Run
from deap_nn.model import Model
from deap_nn.networks import Network, Predictor, RadialNetwork
from deap_nn.structure import Pool
from deap_nn.support.rich_output import render_rich_output
from deap_nn.tables.columns import (
    CategoricalColumn,
    Column,
    DateColumn,
    IgnoredColumn,
    NumberColumn,
    QuantityColumn,
)

_MAX_GENERATION_ROWS = 6
_MAX_MEMBER_ROWS = 40
_MAX_COLUMN_ROWS = 20
_MAX_LISTED_NAMES = 5
_METRIC_LABELS = {
    "r2": "R²",
    "d2": "D²",
    "log_loss": "log loss",
    "roc_auc": "ROC AUC",
    "rmse_unseen_labels": "RMSE for unseen labels",
    "accuracy_unseen_labels": "accuracy for unseen labels",
}


@render_rich_output.register
def _render_network(source: Predictor | Policy) -> str:
    from matplotlib import rc_context
    from matplotlib.figure import Figure

    from deap_nn.plot import networks

    diagram = networks.Diagram(source.network if isinstance(source, Policy) else source)
    # The notebook would also display a figure that is created through pyplot.
    figure, buffer = Figure(diagram.figure_size, layout="constrained"), io.StringIO()
    networks.network(source, ax=figure.subplots())
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": "deap_nn"}), np.errstate(all="ignore"):
        figure.savefig(buffer, format="svg", metadata={"Date": None})
    return buffer.getvalue()


@render_rich_output.register
def _render_formula(formula: Formula) -> str:
    return f"$${format_formula(formula)}$$"


@render_rich_output.register
def _render_run(run: Run) -> str:
    """Return a table of evenly spaced generations, including the first and the last."""
    header, record_count = ["gen", "nevals", "best", "loss", "seconds"], len(run.logbook)
    indices = np.linspace(0, record_count - 1, min(record_count, _MAX_GENERATION_ROWS)).round()
    rows = [[run.logbook[int(index)].get(key, "") for key in header] for index in indices]
    return _format_table(repr(run), header, rows)


@render_rich_output.register
def _render_pool(pool: Pool) -> str:
    rows: list[list[Any]] = []
    for index, network in enumerate(pool[:_MAX_MEMBER_ROWS]):
        activations, error = _describe_activations(network), pool.errors[index]
        weight_count = network.weights.size // network.n_copies
        rows.append([f"n{index}", network.shape, activations, weight_count, error])
    if len(pool) > _MAX_MEMBER_ROWS:
        rows.append([f"{len(pool) - _MAX_MEMBER_ROWS} more", "", "", "", ""])
    return _format_table(repr(pool), ["network", "shape", "activations", "weights", "error"], rows)


def _describe_activations(network: Network | RadialNetwork) -> str:
    if isinstance(network, RadialNetwork):
        return f"{network.kernel} radial basis"
    return ", ".join(sorted(map(str, network.architecture.activations))) or "no hidden layer"


@render_rich_output.register
def _render_model(source: Model | Estimator) -> str:
    """Return a table of the model's parts and scores, and one of its columns."""
    model = source if isinstance(source, Model) else source.model_
    rows: list[list[Any]] = [["predicts", _join_names(model.output_names)]]
    rows += [["evolved input", text] for text in model.inputs or ["none"]]
    if model.formula is not None:
        rows.append(["formula", str(model.formula)])
    elif model.network is not None:
        rows.append(["network", repr(model.network)])
    if model.assessment is not None:
        rows += [
            [f"out-of-fold {_METRIC_LABELS.get(key, key)}", value]
            for key, value in model.assessment.metrics.items()
            # D² equals R² under squared error.
            if key != "d2" or not model.loss.quadratic
        ]
    return _format_table(repr(source), ["part", "value"], rows) + _format_column_table(model)


def _format_column_table(model: Model) -> str:
    """Return the encoding of up to `_MAX_COLUMN_ROWS` columns, most important first."""
    columns, header = model.encoder.columns, ["column", "read as", "details"]
    rows = [[column.name, column.kind, _describe_encoding(column)] for column in columns]
    if model.assessment is not None:
        importances = np.asarray(model.assessment.importances)
        header.append("importance")
        order = np.argsort(-importances, kind="stable")
        rows = [[*rows[j], f"{importances[j]:.0%}"] for j in order]
    is_truncated = len(rows) > _MAX_COLUMN_ROWS
    caption = f"{_MAX_COLUMN_ROWS} of {len(rows)} columns" if is_truncated else "Columns"
    return _format_table(caption, header, rows[:_MAX_COLUMN_ROWS])


def _describe_encoding(column: Column) -> str:
    details = []
    if isinstance(column, IgnoredColumn):
        details.append("its labels never repeat")
    if isinstance(column, CategoricalColumn):
        details.append(_join_names([label or "(missing)" for label in column.categories]))
    if isinstance(column, NumberColumn) and column.unit:
        details.append(f"in {column.unit}")
    if isinstance(column, DateColumn) and column.order:
        details.append(f"in the order {column.order}")
    if isinstance(column, DateColumn) and column.cycles:
        details.append(f"with {', '.join(column.cycles)}")
    if isinstance(column, QuantityColumn) and column.flags_missing:
        details.append("missing values are filled and flagged")
    return "; ".join(details)


def _join_names(names: list[str]) -> str:
    omitted_count = len(names) - _MAX_LISTED_NAMES
    suffix = f" and {omitted_count} more" if omitted_count > 0 else ""
    return ", ".join(names[:_MAX_LISTED_NAMES]) + suffix


def _format_table(caption: str, header: Sequence[str], rows: Sequence[Sequence[Any]]) -> str:
    """Return an HTML table with all text escaped."""
    body = "".join(_format_row("td", row) for row in rows)
    # These classes stop MathJax from typesetting the text between two dollar signs.
    return (
        f'<div class="tex2jax_ignore mathjax_ignore"><p>{escape(caption)}</p>'
        f"<table><thead>{_format_row('th', header)}</thead><tbody>{body}</tbody></table></div>"
    )


def _format_row(tag: str, values: Sequence[Any]) -> str:
    texts = (f"{value:.4g}" if isinstance(value, float) else str(value) for value in values)
    elements = (f'<{tag} style="text-align: left">{escape(text)}</{tag}>' for text in texts)
    return f"<tr>{''.join(elements)}</tr>"
