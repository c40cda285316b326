"""LaTeX in matrix notation, for models with too many weights for scalar equations."""

from collections import Counter
from collections.abc import Iterable

import numpy as np

from deap_nn.display.latex import format_name
from deap_nn.export.graph import Node, find_inline_nodes
from deap_nn.export.rounding import MAX_DIGITS, select_array_digits
from deap_nn.export.symbolic_graph import SymbolicGraph

# The format fields are a node's arguments, followed by its data.
_OPERATION_FORMATS = {
    "add": "{0} + {1}",
    "subtract": "{0} - {1}",
    "multiply": r"{0} \odot {1}",
    "divide": r"{0} \oslash {1}",
    "negative": "-{0}",
    "power": "{{{0}}}^{{{1}}}",
    "less": "{0} < {1}",
    "less_equal": r"{0} \le {1}",
    "equal": "{0} = {1}",
    "take": "{0}[{1}]",
    "affine": r"{1}\,{0} + {2}",
    "distances": r"\Big(\sum_j \big|({0})_j - ({1})_{{ij}}\big|^{{{2}}}\Big)_i",
}


def format_array(array: np.ndarray, digits: int) -> str:
    """Return a matrix, or a vector as one row, with `digits` significant digits."""
    row_format = " & ".join([f"%.{digits}g"] * array.shape[-1])
    rows = [row_format % tuple(row) for row in np.atleast_2d(array).tolist()]
    body = _typeset_numbers(" \\\\\n".join(rows))
    return rf"\left[\begin{{array}}{{{'r' * array.shape[-1]}}} {body} \end{{array}}\right]"


def _typeset_numbers(text: str) -> str:
    for python_form, latex in (("e-", r"\text{e-}"), ("e+", r"\text{e}"), ("inf", r"\infty")):
        text = text.replace(python_form, latex)
    return text


def _format_tuple(items: Iterable[str]) -> str:
    return rf"\left({', '.join(items)}\right)"


def format_matrix_lines(graph: SymbolicGraph, digits: int) -> list[str]:
    """Return a line for the inputs, each intermediate vector, the outputs, and each array."""
    vector_digits, matrix_digits = select_array_digits(graph, digits)
    lines = [rf"\mathbf{{x}} &= {_format_tuple(map(format_name, graph.input_names))}"]
    array_lines: list[str] = []
    references: dict[Node, str] = {}
    inline_nodes, letter_counts = find_inline_nodes(graph.nodes), Counter[str]()

    def generate_name(letter: str) -> str:
        letter_counts[letter] += 1
        return rf"\mathbf{{{letter}}}_{{{letter_counts[letter]}}}"

    def format_data(node: Node, value: np.ndarray | float) -> str:
        """Return a scalar's literal, or add a line for an array and return its name."""
        array = np.asarray(value)
        digit_count = matrix_digits if array.ndim == 2 else vector_digits
        if array.dtype.kind == "i" or (node.operation == "look_up" and value is not node.data[1]):
            digit_count = MAX_DIGITS
        if array.size == 1:
            text = _typeset_numbers(f"{array.item():.{digit_count}g}")
            return f"({text})" if array.item() < 0 else text
        name = generate_name("A" if array.ndim == 2 else "a")
        array_lines.append(f"{name} &= {format_array(array, digit_count)}")
        return name

    for node in graph.nodes:
        data = [] if node.operation == "call" else [format_data(node, x) for x in node.data]
        if not node.arguments:
            references[node] = data[0] if data else r"\mathbf{x}"
            continue
        arguments = [references[argument] for argument in node.arguments]
        text = _format_operation(node, arguments, data, inline_nodes)
        if node in inline_nodes:
            references[node] = text
        elif node is graph.nodes[-1]:
            lines.append(f"{_format_tuple(map(format_name, graph.output_names))} &= {text}")
        else:
            name = (
                format_name(node.name) if node.name else generate_name(node.variable_prefix or "v")
            )
            references[node] = name
            lines.append(f"{name} &= {text}")
    return lines + array_lines


def _format_operation(
    node: Node, arguments: list[str], data: list[str], inline_nodes: set[Node]
) -> str:
    if node.operation not in _OPERATION_FORMATS:
        name = node.data[0].name if node.operation == "call" else node.operation.replace("_", " ")
        return format_name(name) + _format_tuple(arguments + data)
    infix_operations = _OPERATION_FORMATS.keys() - {"take"}
    operands = [
        _format_tuple([text]) if x in inline_nodes and x.operation in infix_operations else text
        for x, text in zip(node.arguments, arguments, strict=True)
    ]
    return _OPERATION_FORMATS[node.operation].format(*operands, *data)
