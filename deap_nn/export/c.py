"""Export to a C99 function that loops over static arrays of weights."""

import json
import math
import re
from collections.abc import Iterable
from string import Template
from typing import Any

import numpy as np

from deap_nn.export.c_names import ISO_MATH_FUNCTIONS, is_available_name
from deap_nn.export.export_source import list_input_names, list_output_names, resolve_export_source
from deap_nn.export.graph import (
    ELEMENTWISE_OPERATIONS,
    CustomFunction,
    Node,
    downcast_losslessly,
    find_inline_nodes,
    sort_topologically,
)
from deap_nn.export.lowering import lower_to_graph
from deap_nn.support.json_envelope import write_export
from deap_nn.support.paths import FilePath

_VALUES_PER_LINE = 6
_C_TYPES = {"float32": "float", "float64": "double"}
_LITERAL_FORMATS = {"float": "%.9g", "double": "%r", "long": "%d"}
# Matches the parameters and local variables of the exported function. They contain no underscore,
# so they cannot shadow an array or a helper, whose names are "<function>_<suffix>".
_LOCAL_NAME = re.compile(r"[xyi]|[a-z][0-9]+")
_OPERATION_FORMATS = {
    "add": "({} + {})",
    "subtract": "({} - {})",
    "multiply": "({} * {})",
    "divide": "({} / {})",
    "negative": "(- {})",
    "less": "({} < {})",
    "less_equal": "({} <= {})",
    "equal": "({} == {})",
    "logical_and": "({} && {})",
    "logical_or": "({} || {})",
    "logical_not": "(!{})",
    "where": "({} != 0 ? {} : {})",
}
# An operation that is not in _OPERATION_FORMATS, _MATH_NAMES or _HELPERS has its math.h name.
_MATH_NAMES = {"absolute": "fabs", "power": "pow", "arctan": "atan", "arcsinh": "asinh"}
# Templates for the operations that math.h lacks. A file contains only those that it calls.
_HELPERS = {
    "minimum": """
// Unlike fmin, this propagates NaN.
static double $name(double a, double b) { return a < b || isnan(a) ? a : b; }""",
    "maximum": """
// Unlike fmax, this propagates NaN.
static double $name(double a, double b) { return a > b || isnan(a) ? a : b; }""",
    "sign": """
static double $name(double a) { return a > 0 ? 1 : a < 0 ? -1 : a; }""",
    "sum": """
static double $name(const double x[], long n)
{
    double total = 0;
    for (long j = 0; j < n; j++) total += x[j];
    return total;
}""",
    "argmax": """
static long $name(const double x[], long n)
{
    long best = 0;
    for (long j = 1; j < n; j++) if (x[j] > x[best]) best = j;
    return best;
}""",
    "max": """
static double $name(const double x[], long n) { return x[${prefix}_argmax(x, n)]; }""",
    "affine": """
static void $name(
    const double x[], const $real weights[], const double bias[], long n, double y[], long m)
{
    for (long i = 0; i < m; i++) {
        double total = bias[i];
        for (long j = 0; j < n; j++) total += weights[i * n + j] * x[j];
        y[i] = total;
    }
}""",
    "distances": """
static void $name(
    const double x[], const $real centers[], int power, long n, double y[], long m)
{
    for (long i = 0; i < m; i++) {
        double total = 0;
        for (long j = 0; j < n; j++) {
            const double difference = x[j] - centers[i * n + j];
            total += power == 1 ? fabs(difference) : difference * difference;
        }
        y[i] = total;
    }
}""",
    "search": """
// Returns the number of keys below x. The keys are in ascending order.
static long $name(const double keys[], long size, double x)
{
    long low = 0, high = size;
    while (low < high) {
        const long middle = low + (high - low) / 2;
        if (keys[middle] < x) low = middle + 1; else high = middle;
    }
    return low;
}""",
    "interpolate": """
// Applies to each input a piecewise-linear curve of `size` knots, constant beyond its ends.
static void $name(
    const double x[], const double knots[], const double heights[], long size,
    double y[], long m)
{
    for (long i = 0; i < m; i++) {
        const double *k = knots + i * size, *h = heights + i * size;
        const long j = ${prefix}_search(k, size, x[i]);
        if (j == 0 || j == size) y[i] = h[j == 0 ? 0 : size - 1];
        else y[i] = h[j - 1] + (h[j] - h[j - 1]) * ((x[i] - k[j - 1]) / (k[j] - k[j - 1]));
    }
}""",
    "look_up": """
// Writes the row of `values` whose key is x[0], or zeros if there is no such key.
static void $name(
    const double x[], const double keys[], const double values[], double tolerance,
    long size, double y[], long m)
{
    const long j = ${prefix}_search(keys, size - 1, x[0] - tolerance);
    const int is_match = fabs(keys[j] - x[0]) <= tolerance;
    for (long i = 0; i < m; i++) y[i] = is_match ? values[j * m + i] : 0;
}""",
}
_HELPER_DEPENDENCIES = {"max": ["argmax"], "interpolate": ["search"], "look_up": ["search"]}


@np.errstate(all="ignore")
def to_c(
    model: Any,
    path: FilePath | None = None,
    *,
    names: Iterable[str] | None = None,
    function: str = "predict",
) -> str:
    """Return the C99 function `void predict(const double x[], double y[])`, for one row.

    `x` is a row of `model.encoder_.read(X)`: unscaled numbers with NaN for missing values, and 0
    or 1 for each category. `y` receives the predictions or the class probabilities. A comment lists
    both. A row that contains infinity, or a NaN that the model cannot impute, yields NaN.

    Parameters
    ----------
    model : fitted estimator, Network, RadialNetwork, Formula or Policy
    path : path, optional
        The file to write. An existing file is replaced, unless it is a checkpoint.
    names : list of str, optional
        Input names for the comment.
    function : str
        The function's name, and the prefix of the file's arrays and helper functions. It must not
        be a keyword or a name of the C library, such as "double", "gamma" or "time".
    """
    if not is_available_name(function):
        raise ValueError(
            "function must be a C identifier that is neither a keyword nor a name of the C "
            f"library, such as 'predict'; got {function!r}."
        )
    source = resolve_export_source(model)
    input_names = list_input_names(source, names)
    comments = [
        f"// {array}[{index}]: {_format_comment_text(name)}"
        for array, array_names in (("x", input_names), ("y", list_output_names(source)))
        for index, name in enumerate(array_names)
    ]
    code = "\n".join(
        [*comments, "", _CWriter(lower_to_graph(source, len(input_names)), function).code]
    )
    if path is not None:
        write_export(path, code.encode())
    return code


def _format_comment_text(text: str) -> str:
    """Quote `text` as ASCII without trigraphs, so that it cannot end or continue a line comment."""
    return json.dumps(text).replace("??", r"?\u003f")


class _CWriter:
    """Translates a graph to C. A node is a stack array, or is inlined in its consumer's loop."""

    def __init__(self, output: Node, function: str) -> None:
        self._function = function
        self._declarations: dict[str, None] = {}
        self._static_arrays: list[str] = []
        self._array_names: dict[Node, str] = {}
        self._custom_names: dict[CustomFunction, str] = {}
        nodes = sort_topologically(output)
        self._inline_nodes, lines = find_inline_nodes(nodes), []
        for node in nodes:
            if node.operation == "input":
                self._array_names[node] = "x"
            elif node.arguments and node not in self._inline_nodes:
                name = f"{node.variable_prefix or 'v'}{len(self._array_names)}"
                self._array_names[node] = name
                lines += [f"double {name}[{node.width}];", *self._format_statements(node, name)]
        # `y` is written last, so that it may alias `x`.
        lines.append(_format_loop(output.width, "y[{i}]", self._format_element(output, "i")))
        body = "".join(f"    {line}\n" for line in lines)
        definition = f"void {function}(const double x[], double y[])\n{{\n{body}}}\n"
        sections = ["#include <math.h>", *self._declarations, *self._static_arrays, definition]
        self.code = "\n\n".join(sections)

    def _format_statements(self, node: Node, name: str) -> list[str]:
        """Return the statements that fill the array `name` with the result of `node`."""
        operation, first = node.operation, node.arguments[0]
        if operation in ELEMENTWISE_OPERATIONS or operation in ("take", "call"):
            value = self._format_expression(node, "i" if node.width > 1 else "0")
            return [_format_loop(node.width, name + "[{i}]", value)]
        if operation == "concatenate":
            starts = np.cumsum([0, *(part.width for part in node.arguments)])
            return [
                _format_loop(part.width, f"{name}[{start} + {{i}}]", self._format_element(part))
                for start, part in zip(starts, node.arguments, strict=False)
            ]
        x, data = self._array_names[first], list(node.data)
        if not data:
            return [f"{name}[0] = {self._add_helper(operation)}({x}, {first.width});"]
        # These helpers take the argument, the node's data, the data's row size, and the result.
        data[0] = downcast_losslessly(data[0]) if operation in ("affine", "distances") else data[0]
        values = [self._add_array(value) if np.ndim(value) else repr(value) for value in data]
        helper = self._add_helper(operation, _C_TYPES[data[0].dtype.name])
        return [f"{helper}({x}, {', '.join(values)}, {data[0].shape[-1]}, {name}, {node.width});"]

    def _format_element(self, node: Node, index: str = "i") -> str:
        """Return the C expression that reads column `index` of `node`."""
        index = index if node.width > 1 else "0"
        if node in self._inline_nodes:
            return self._format_expression(node, index)
        if node.operation == "constant" and node.width == 1:
            return _replace_nonfinite(repr(node.data[0].item()))
        if node not in self._array_names:
            self._array_names[node] = self._add_array(node.data[0])
        return f"{self._array_names[node]}[{index}]"

    def _format_expression(self, node: Node, index: str) -> str:
        """Return the C expression that computes column `index` of `node`."""
        operation = node.operation
        if operation == "take":
            columns = node.data[0]
            column = f"{self._add_array(columns)}[{index}]" if node.width > 1 else str(columns[0])
            return self._format_element(node.arguments[0], column)
        arguments = [self._format_element(argument, index) for argument in node.arguments]
        if operation in _OPERATION_FORMATS:
            return _OPERATION_FORMATS[operation].format(*arguments)
        if operation == "call":
            name = self._declare_custom_function(node.data[0], len(arguments))
        elif operation in _HELPERS:
            name = self._add_helper(operation)
        else:
            name = _MATH_NAMES.get(operation, operation)
        return f"{name}({', '.join(arguments)})"

    def _add_helper(self, operation: str, real_type: str = "double") -> str:
        for dependency in _HELPER_DEPENDENCIES.get(operation, ()):
            self._add_helper(dependency)
        name = f"{self._function}_{operation}" + ("_float" if real_type == "float" else "")
        template = Template(_HELPERS[operation].lstrip())
        code = template.substitute(name=name, prefix=self._function, real=real_type)
        self._declarations[code] = None
        return name

    def _declare_custom_function(self, custom: CustomFunction, arity: int) -> str:
        """Declare `custom` under its name, or under a generated name if that one conflicts."""
        name = custom.name
        if name in ISO_MATH_FUNCTIONS and getattr(math, name, None) is custom.function:
            return name
        if custom not in self._custom_names:
            has_conflict = (
                not is_available_name(name)
                or _LOCAL_NAME.fullmatch(name)
                or f"{name}_".startswith(f"{self._function}_")
                or name in self._custom_names.values()
            )
            name = f"{self._function}_custom{len(self._custom_names)}" if has_conflict else name
            self._custom_names[custom] = name
            comment = f"// Define the {custom.role} {_format_comment_text(custom.name)}."
            self._declarations[f"{comment}\ndouble {name}({', '.join(['double'] * arity)});"] = None
        return self._custom_names[custom]

    def _add_array(self, array: np.ndarray) -> str:
        name = f"{self._function}_array{len(self._static_arrays)}"
        c_type = _C_TYPES.get(array.dtype.name, "long")
        # One format string for the whole array is much faster than formatting each value.
        full_line_count, remainder = divmod(array.size, _VALUES_PER_LINE)
        full_line, *last_line = (
            "\n    " + ", ".join([_LITERAL_FORMATS[c_type]] * count)
            for count in (_VALUES_PER_LINE, remainder)
            if count
        )
        array_format = ",".join([full_line] * full_line_count + last_line)
        values = _replace_nonfinite(array_format % tuple(array.ravel().tolist()))
        self._static_arrays.append(f"static const {c_type} {name}[{array.size}] = {{{values}\n}};")
        return name


def _format_loop(count: int, target: str, value: str) -> str:
    if count == 1:
        return f"{target.format(i=0)} = {value};"
    return f"for (long i = 0; i < {count}; i++) {target.format(i='i')} = {value};"


def _replace_nonfinite(literals: str) -> str:
    return literals.replace("inf", "HUGE_VAL").replace("nan", "NAN")
