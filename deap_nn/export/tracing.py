"""A symbolic array that records the NumPy operations applied to it in a graph.

An unsupported operation raises a TypeError, so a trace is never silently wrong.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import numpy as np
from numpy.lib.mixins import NDArrayOperatorsMixin
from scipy import special

from deap_nn.export.graph import (
    BOOLEAN_OPERATIONS,
    ELEMENTWISE_OPERATIONS,
    Graph,
    Node,
    count_boolean_arguments,
)
from deap_nn.support.array_functions import interpolate, look_up

# The second argument for which an operation returns its first argument unchanged.
_IDENTITY_ELEMENTS = {
    "add": 0, "subtract": 0, "multiply": 1, "divide": 1, "power": 1,
    "minimum": np.inf, "maximum": -np.inf,
}  # fmt: skip
_COMMUTATIVE_OPERATIONS = ("add", "multiply", "minimum", "maximum")


class TracedArray(NDArrayOperatorsMixin):
    """A (rows, width) matrix, or with `is_vector` a (rows,) vector, with unknown values."""

    def __init__(self, graph: Graph, node: Node, is_vector: bool = False) -> None:
        self.graph, self.node, self.is_vector = graph, node, is_vector

    @property
    def shape(self) -> tuple[Any, ...]:
        return (None,) if self.is_vector else (None, self.node.width)

    def apply_operation(self, operation: str, width: int, *data: Any) -> TracedArray:
        """Record `operation` with this array as its argument, and return the result."""
        return TracedArray(
            self.graph, self.graph.add_node(operation, [_to_numeric(self).node], width, *data)
        )

    def apply_affine(self, weights: np.ndarray, bias: Any = 0.0) -> TracedArray:
        """Return `self @ weights.T + bias`."""
        weights = np.ascontiguousarray(weights, dtype=np.float64)
        return self.apply_operation("affine", len(weights), weights, bias + np.zeros(len(weights)))

    def __getitem__(self, index: Any) -> TracedArray:
        match index:
            case (slice(start=None, stop=None, step=None), None) if self.is_vector:
                return TracedArray(self.graph, self.node)
            case (slice(start=None, stop=None, step=None), columns) if not self.is_vector:
                indices = np.arange(self.node.width)[columns]
                node = _take_columns(self.graph, _to_numeric(self).node, indices.ravel())
                return TracedArray(self.graph, node, indices.ndim == 0)
        raise TypeError("A traced array can be indexed only by whole columns.")

    def __array_ufunc__(self, ufunc: Any, method: str, *values: Any, **options: Any) -> Any:
        if method != "__call__" or options:
            return NotImplemented
        if ufunc in _COMPOSITE_UFUNCS:
            return _COMPOSITE_UFUNCS[ufunc](*values)
        if ufunc in _UFUNC_OPERATIONS:
            return trace_elementwise(_UFUNC_OPERATIONS[ufunc], *values)
        return NotImplemented

    def __array_function__(self, function: Any, types: Any, values: Any, options: Any) -> Any:
        if function not in _ARRAY_FUNCTIONS:
            return NotImplemented
        return _ARRAY_FUNCTIONS[function](*values, **options)

    def _reject_conversion(self, *arguments: Any, **options: Any) -> NoReturn:
        raise TypeError("The values of a traced array are unknown.")

    __array__ = __bool__ = __float__ = __iter__ = _reject_conversion


def trace_elementwise(operation: str, *values: Any, data: tuple[Any, ...] = ()) -> TracedArray:
    """Record `operation` on traced arrays, scalars and constant rows. Omit it if it is a no-op."""
    traced = [value for value in values if isinstance(value, TracedArray)]
    graph, is_vector = traced[0].graph, traced[0].is_vector
    if any(value.is_vector != is_vector for value in traced) or any(
        np.ndim(value) > (not is_vector) for value in values if not isinstance(value, TracedArray)
    ):
        raise TypeError("A traced operation must not combine different rows.")
    boolean_count = count_boolean_arguments(operation, len(values))
    values = (*map(_to_boolean, values[:boolean_count]), *map(_to_numeric, values[boolean_count:]))
    nodes = [
        value.node if isinstance(value, TracedArray) else graph.add_constant(value)
        for value in values
    ]
    [width] = np.broadcast_shapes(*(node.width for node in nodes))
    if any(value.node.width == width for value in traced):
        nodes = [_collapse_constant(graph, node) for node in nodes]
    for operand, other in (nodes, nodes[::-1]) if len(nodes) == 2 else ():
        is_removable = other is nodes[1] or operation in _COMMUTATIVE_OPERATIONS
        if (
            is_removable
            and operand.width == width
            and _is_constant(other, _IDENTITY_ELEMENTS.get(operation, np.nan))
        ):
            return TracedArray(graph, operand, is_vector)
    return TracedArray(graph, graph.add_node(operation, nodes, width, *data), is_vector)


def _is_constant(node: Node, number: float) -> bool:
    return node.operation == "constant" and bool((node.data[0] == number).all())


def _collapse_constant(graph: Graph, node: Node) -> Node:
    """Return a constant of width 1 if `node` is a row of equal constants, or else `node`."""
    if node.operation == "constant" and _is_constant(node, node.data[0][0]):
        return graph.add_constant(node.data[0][0])
    return node


def _is_boolean(value: Any) -> bool:
    return isinstance(value, TracedArray) and value.node.operation in BOOLEAN_OPERATIONS


def _to_numeric(value: Any) -> Any:
    return trace_elementwise("where", value, 1.0, 0.0) if _is_boolean(value) else value


def _to_boolean(value: Any) -> Any:
    return value if _is_boolean(value) else np.not_equal(value, 0)


def _take_columns(graph: Graph, node: Node, columns: np.ndarray) -> Node:
    if node.operation == "take":
        return _take_columns(graph, node.arguments[0], node.data[0][columns])
    start = 0
    for part in node.arguments if node.operation == "concatenate" else ():
        if start <= columns.min() and columns.max() < start + part.width:
            return _take_columns(graph, part, columns - start)
        start += part.width
    if np.array_equal(columns, np.arange(node.width)):
        return node
    return graph.add_node("take", [node], len(columns), columns)


def _trace_hstack(parts: Sequence[TracedArray]) -> TracedArray:
    if any(part.is_vector for part in parts):
        raise TypeError("A traced operation must not combine different rows.")
    if len(parts) == 1:
        return parts[0]
    graph, nodes = parts[0].graph, [_to_numeric(part).node for part in parts]
    return TracedArray(
        graph, graph.add_node("concatenate", nodes, sum(node.width for node in nodes))
    )


def _make_reduction(operation: str) -> Callable[..., TracedArray]:
    def reduce(x: TracedArray, axis: int, keepdims: bool = False) -> TracedArray:
        if x.is_vector or axis not in (1, -1):
            raise TypeError("A traced operation must not combine different rows.")
        return TracedArray(x.graph, x.apply_operation(operation, 1).node, not keepdims)

    return reduce


def _trace_clip(x: Any, low: Any, high: Any) -> Any:
    if isinstance(x, TracedArray) and not x.graph.records_clip:
        return x
    x = x if low is None else np.maximum(x, low)
    return x if high is None else np.minimum(x, high)


def _trace_where(condition: Any, a: Any, b: Any) -> Any:
    if not isinstance(condition, TracedArray) and np.all(condition) == np.any(condition):
        return a if np.all(condition) else b
    return trace_elementwise("where", condition, a, b)


def _trace_power(x: Any, exponent: Any) -> Any:
    is_root = isinstance(exponent, float) and exponent == 0.5
    return np.sqrt(x) if is_root else trace_elementwise("power", x, exponent)


def _trace_matmul(x: Any, matrix: Any) -> Any:
    if not isinstance(matrix, np.ndarray) or matrix.ndim != 2 or x.shape[1:] != matrix.shape[:1]:
        return NotImplemented
    return x.apply_affine(matrix.T)


@interpolate.register
def _trace_interpolate(X: TracedArray, knots: np.ndarray, heights: np.ndarray) -> TracedArray:
    return X.apply_operation("interpolate", len(knots), knots, heights)


@look_up.register
def _trace_look_up(
    x: TracedArray, keys: np.ndarray, values: np.ndarray, tolerance: float = 0.0
) -> TracedArray:
    return x.apply_operation("look_up", values.shape[1], keys, values, float(tolerance))


_UFUNC_OPERATIONS = {
    getattr(np, name): name for name in ELEMENTWISE_OPERATIONS - {"where", "erf"}
} | {
    special.erf: "erf",
    np.fabs: "absolute",
    np.bitwise_and: "logical_and",
    np.bitwise_or: "logical_or",
    np.invert: "logical_not",
}
# These are expressed through other operations, so that no export has to implement them.
_COMPOSITE_UFUNCS: dict[Any, Callable[..., Any]] = {
    np.matmul: _trace_matmul,
    np.power: _trace_power,
    np.greater: lambda a, b: np.less(b, a),
    np.greater_equal: lambda a, b: np.less_equal(b, a),
    np.not_equal: lambda a, b: ~np.equal(a, b),
    np.positive: lambda x: x,
    np.square: lambda x: x**2,
    np.reciprocal: lambda x: 1 / x,
    np.ceil: lambda x: -np.floor(-x),
    np.expm1: lambda x: np.exp(x) - 1,
    np.log1p: lambda x: np.log(1 + x),
    np.exp2: lambda x: 2**x,
    np.log2: lambda x: np.log(x) / math.log(2),
    np.log10: lambda x: np.log(x) / math.log(10),
    np.tan: lambda x: np.sin(x) / np.cos(x),
    np.cosh: lambda x: (np.exp(x) + np.exp(-x)) / 2,
    np.hypot: lambda a, b: np.sqrt(a**2 + b**2),
    np.logaddexp: lambda a, b: np.maximum(a, b) + np.log1p(np.exp(-abs(a - b))),
    np.heaviside: lambda x, at_zero: np.where(x == 0, at_zero, np.maximum(np.sign(x), 0)),
    special.expit: lambda x: (1 + np.tanh(x / 2)) / 2,
    special.ndtr: lambda x: (1 + special.erf(x / math.sqrt(2))) / 2,
}
_ARRAY_FUNCTIONS: dict[Any, Callable[..., Any]] = {
    np.where: _trace_where,
    np.clip: _trace_clip,
    np.hstack: _trace_hstack,
    np.sum: _make_reduction("sum"),
    np.max: _make_reduction("max"),
    np.argmax: _make_reduction("argmax"),
    np.zeros_like: lambda x: np.float64(0),
    np.ones_like: lambda x: np.float64(1),
}
