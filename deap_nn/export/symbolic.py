"""Export to SymPy expressions and to LaTeX."""

# SymPy is optional, so the annotations that name its types must remain strings.
from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np

from deap_nn.display.latex import format_aligned, format_name
from deap_nn.export.export_source import has_scalar_output, import_optional
from deap_nn.export.graph import Node, count_weights
from deap_nn.export.matrix_latex import format_array, format_matrix_lines
from deap_nn.export.rounding import MAX_DIGITS, count_table_digits, round_constants
from deap_nn.export.symbolic_graph import SymbolicGraph
from deap_nn.support.checks import check_int

if TYPE_CHECKING:
    from sympy import Eq, Expr, Symbol

    from deap_nn.export.equations import Equations

# A single expression repeats a neuron at every use. SymPy takes minutes to print one with more than
# _MAX_EXPRESSION_SIZE nodes, and seconds to simplify one with more than _MAX_SIMPLIFIED_SIZE.
_MAX_EXPRESSION_SIZE = 300_000
_MAX_SIMPLIFIED_SIZE = 5000
# SymPy takes up to a second to build the equations of _MAX_EAGER_WEIGHTS weights, or to typeset
# those of _MAX_SCALAR_LATEX_WEIGHTS.
_MAX_EAGER_WEIGHTS = 5000
_MAX_SCALAR_LATEX_WEIGHTS = 1000


@np.errstate(all="ignore")
def symbols(model: Any, *, names: Iterable[str] | None = None) -> list[Symbol]:
    """Return the input symbols of a model's SymPy forms, in order.

    They represent the columns of `model.encode(X)` for an estimator, those of `X` for a network,
    each network's outputs for a `Formula`, and the observation and then the memory for a `Policy`.
    Parameters are as for `to_sympy`.
    """
    return _build_equations(SymbolicGraph(model, names, clip=True)).inputs


@np.errstate(all="ignore")
def to_sympy(
    model: Any, *, names: Iterable[str] | None = None, clip: bool = True, digits: int | None = None
) -> Expr | list[Expr]:
    """Return a model's prediction as one SymPy expression, in the units of its columns and target.

    Parameters
    ----------
    model : fitted estimator, Network, RadialNetwork, Formula or Policy
    names : list of str, optional
        Input names. The default is an estimator's column names, with a 0/1 symbol such as
        `colour=red` for each category and `age=missing` for missing values.
    clip : bool
        Whether to include the limits that clip inputs and predictions near the training data.
        Without them the expression is shorter, and differs from `predict` only where they apply.
    digits : int, optional
        Round each constant to at least this many significant digits. Constants keep more digits
        where that is necessary for predictions within the range of the training data to be accurate
        to about `digits` digits of their standard deviation.

    Returns
    -------
    Expr or list of Expr
        A list for several outputs, and for class probabilities.

    Raises
    ------
    ValueError
        If the model is too large for one expression. `to_equations` has no such limit.

    Examples
    --------
    >>> from deap_nn.networks import Architecture, Network
    >>> to_sympy(Network(Architecture(1, [["tanh"]], 1), [2, 1, 3, 0], flat=True), names=["age"])
    3*tanh(2*age + 1)
    """
    sympy, graph = import_optional("sympy"), SymbolicGraph(model, names, clip)
    _check_size(_estimate_min_size(graph.nodes))
    equations = _build_equations(graph)
    definitions = {equation.lhs: equation.rhs for equation in equations}
    sizes: dict[Symbol, int] = {}
    for symbol, expression in definitions.items():
        sizes[symbol] = sum(sizes.get(node, 1) for node in sympy.preorder_traversal(expression))
    _check_size(size := sum(sizes[output] for output in equations.outputs))
    if (digits is not None or not clip) and size <= _MAX_SIMPLIFIED_SIZE:
        # For readability, merge each weight with its input's scale. Also multiply out the
        # centering, unless a large offset would make the terms cancel.
        with sympy.core.parameters.distribute(not clip and not graph.has_large_offset):
            simplified = _substitute_definitions(definitions, evaluate=True)
        definitions = {output: simplified[output] for output in equations.outputs}
    if digits is not None:
        definitions = _round_definitions(graph, equations.inputs, definitions, digits)
    expressions = _substitute_definitions(definitions, evaluate=False)
    results = [expressions[output] for output in equations.outputs]
    return results[0] if has_scalar_output(graph.source) else results


@np.errstate(all="ignore")
def to_equations(
    model: Any, *, names: Iterable[str] | None = None, clip: bool = True, digits: int | None = None
) -> Sequence[Eq]:
    """Return a model as SymPy equations, one for each scaled input, neuron, node and output.

    An equation refers only to the inputs and to earlier equations, and the outputs come last. The
    result is a list, except that an unrounded model of more than 5,000 weights gives a sequence
    that builds each equation on access. Parameters are as for `to_sympy`.
    """
    sympy, graph = import_optional("sympy"), SymbolicGraph(model, names, clip)
    equations = _build_equations(graph)
    if digits is None:
        return equations if count_weights(graph.nodes) > _MAX_EAGER_WEIGHTS else list(equations)
    definitions = {equation.lhs: equation.rhs for equation in equations}
    rounded = _round_definitions(graph, equations.inputs, definitions, digits)
    return [sympy.Eq(*sides, evaluate=False) for sides in rounded.items()]


@np.errstate(all="ignore")
def to_latex(
    model: Any, *, names: Iterable[str] | None = None, clip: bool = True, digits: int = 4
) -> str:
    """Return the rounded equations of `to_equations` as an `aligned` block for math mode.

    A model of more than 1,000 weights is written in matrix notation instead. Names are typeset as
    text, whatever characters they contain. Parameters are as for `to_sympy`.
    """
    sympy, graph = import_optional("sympy"), SymbolicGraph(model, names, clip)
    check_int("digits", digits, 1, MAX_DIGITS)
    if count_weights(graph.nodes) > _MAX_SCALAR_LATEX_WEIGHTS:
        matrix_graph = SymbolicGraph(model, None, clip, is_vectorized=True)
        matrix_graph.input_names = graph.input_names
        return format_aligned(format_matrix_lines(matrix_graph, digits))
    equations = _build_equations(graph)
    definitions = {equation.lhs: equation.rhs for equation in equations}
    labels = {symbol: format_name(symbol.name) for symbol in [*equations.inputs, *definitions]}
    typeset = partial(sympy.latex, symbol_names=labels, mul_symbol=r"\,", min=-4, max=6)
    rounded = _round_definitions(graph, equations.inputs, definitions, digits)
    lines = [f"{labels[symbol]} &= {typeset(expression)}" for symbol, expression in rounded.items()]
    for node, name in equations.table_names.items():
        lines += _format_table_lines(node, typeset(sympy.Function(name)), digits)
    return format_aligned(lines)


def _build_equations(graph: SymbolicGraph) -> Equations:
    import_optional("sympy")
    from deap_nn.export.equations import Equations

    return Equations(graph)


def _estimate_min_size(nodes: Sequence[Node]) -> float:
    """Return a lower bound on the node count of the output expressions, without building them."""
    sizes: dict[Node, float] = {}
    for node in nodes:
        argument_sizes = [sizes[argument] for argument in node.arguments]
        match node.operation:
            case "affine" | "distances":
                sizes[node] = (node.data[0] != 0).sum() / node.width * (argument_sizes[0] + 2)
            case "concatenate":
                sizes[node] = sum(sizes[part] * part.width for part in node.arguments) / node.width
            case "sum":
                sizes[node] = argument_sizes[0] * node.arguments[0].width
            case "where":
                sizes[node] = 1 + max(argument_sizes)
            case _:
                sizes[node] = 1 + sum(argument_sizes)
    return sizes[nodes[-1]] * nodes[-1].width


def _check_size(size: float) -> None:
    if size > _MAX_EXPRESSION_SIZE:
        raise ValueError(
            f"model would be an expression of more than {_MAX_EXPRESSION_SIZE:,} nodes. Use "
            "to_equations, to_c or to_python, or fit with max_neurons."
        )


def _substitute_definitions(definitions: dict[Symbol, Expr], evaluate: bool) -> dict[Symbol, Expr]:
    """Return each definition in terms of the input symbols only."""
    substituted: dict[Symbol, Expr] = {}
    with import_optional("sympy").evaluate(evaluate):
        for symbol, expression in definitions.items():
            substituted[symbol] = expression.xreplace(substituted)
    return substituted


def _round_definitions(
    graph: SymbolicGraph, inputs: list[Symbol], definitions: dict[Symbol, Expr], digits: int
) -> dict[Symbol, Expr]:
    from deap_nn.export.sympy_functions import RoundedFloat

    check_int("digits", digits, 1, MAX_DIGITS)
    # A Float prints 15 digits, so a constant that needs more is not replaced.
    replacements = {
        constant: RoundedFloat(value)
        for constant, value in round_constants(graph, inputs, definitions, digits).items()
        if value == float(f"{value:.15g}")
    }
    with import_optional("sympy").evaluate(False):
        return {symbol: rhs.xreplace(replacements) for symbol, rhs in definitions.items()}


def _format_table_lines(node: Node, name: str, digits: int) -> list[str]:
    """Return lines that list the arguments and values of an "interpolate" or "look_up" node."""
    if node.operation == "look_up":
        tables = {"keys": [node.data[0]], "values": node.data[1].T}
    else:
        tables = {"knots": node.data[0], "heights": node.data[1]}
    return [
        rf"\text{{{label} of }} {name}{f'[{index + 1}]' if len(rows) > 1 else ''} &= "
        + format_array(row, MAX_DIGITS if label == "keys" else count_table_digits(row, digits))
        for label, rows in tables.items()
        for index, row in enumerate(rows)
    ]
