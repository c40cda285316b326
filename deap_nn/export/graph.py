"""The computation graph of a prediction, from which every export is generated.

Each node represents a (rows, width) matrix, and no operation combines different rows.

| Operation | Data | Result |
|---|---|---|
| input | | The input matrix |
| constant | values | The same row for all rows |
| any of `ELEMENTWISE_OPERATIONS` | | As in NumPy. An argument of width 1 is broadcast |
| call | CustomFunction | A user's function, applied elementwise |
| take | columns | The selected columns |
| concatenate | | The arguments, stacked horizontally |
| sum, max, argmax | | The reduction of each row |
| affine | weights, bias | `x @ weights.T + bias` |
| distances | centers, power | For each center, the sum of `abs(x - center) ** power` |
| interpolate | knots, heights | As in `support.array_functions` |
| look_up | keys, values, tolerance | As in `support.array_functions` |
"""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

_LOGICAL_OPERATIONS = frozenset({"logical_and", "logical_or", "logical_not"})
# These return Booleans, which only `where` and _LOGICAL_OPERATIONS accept as arguments.
BOOLEAN_OPERATIONS = _LOGICAL_OPERATIONS | {"less", "less_equal", "equal", "isnan"}
ELEMENTWISE_OPERATIONS = BOOLEAN_OPERATIONS | {
    *("add", "subtract", "multiply", "divide", "negative", "power", "minimum", "maximum", "where"),
    *("absolute", "sign", "floor", "sqrt", "exp", "log", "erf"),
    *("sin", "cos", "arctan", "sinh", "tanh", "arcsinh"),
}


@dataclass(frozen=True)
class CustomFunction:
    """A user's function that the graph calls as an opaque operation."""

    role: str
    """Either "activation" or "primitive"."""
    name: str
    function: Callable[..., Any]
    derivative: Callable[..., Any] | None = None

    def __str__(self) -> str:
        return f"{self.role} {self.name!r}"


@dataclass(eq=False, repr=False)
class Node:
    """One operation on the results of its `arguments`."""

    operation: str
    arguments: tuple[Node, ...]
    width: int
    data: tuple[Any, ...] = ()
    variable_prefix: str = ""
    """If set, exports assign the result to a variable with this prefix, such as "h" for neurons."""
    name: str = ""
    """The result's name in the public API, such as "n0" for a network's scores."""


class Graph:
    """Creates nodes. Identical operations get the same node, so that they are computed once."""

    def __init__(self) -> None:
        self._nodes: dict[tuple[Any, ...], Node] = {}
        self.records_clip = True
        """Whether tracing records `np.clip`. If False, `np.clip` returns its argument."""

    def add_node(self, operation: str, arguments: Sequence[Node], width: int, *data: Any) -> Node:
        data_keys = [(x.shape, x.tobytes()) if isinstance(x, np.ndarray) else x for x in data]
        node = Node(operation, tuple(arguments), width, data)
        return self._nodes.setdefault((operation, node.arguments, width, *data_keys), node)

    def add_constant(self, values: Any) -> Node:
        row = np.array(values, dtype=np.float64).ravel()
        return self.add_node("constant", (), len(row), row)


def count_boolean_arguments(operation: str, n_arguments: int) -> int:
    """Return the number of leading arguments of `operation` that are Booleans."""
    return n_arguments if operation in _LOGICAL_OPERATIONS else int(operation == "where")


def sort_topologically(output: Node) -> list[Node]:
    """Return `output` and all nodes that it depends on, each after its arguments."""
    ordered: dict[Node, None] = {}
    # An explicit stack, because a formula can be deeper than Python's recursion limit.
    stack = [(output, False)]
    while stack:
        node, is_expanded = stack.pop()
        if is_expanded:
            ordered[node] = None
        elif node not in ordered:
            stack += [(node, True), *((argument, False) for argument in reversed(node.arguments))]
    return list(ordered)


def find_inline_nodes(nodes: Sequence[Node]) -> set[Node]:
    """Return the unnamed nodes that can be inlined in their only consumer without recomputation."""
    use_counts = Counter(argument for node in nodes for argument in node.arguments)
    return {
        argument
        for node in nodes
        if node.operation in ELEMENTWISE_OPERATIONS
        for argument in node.arguments
        if argument.operation in ELEMENTWISE_OPERATIONS or argument.operation == "take"
        if use_counts[argument] == 1 and argument.width == node.width
        if not (argument.variable_prefix or argument.name)
    }


def count_weights(nodes: Sequence[Node]) -> int:
    """Return the total number of weights and center coordinates in `nodes`."""
    return sum(node.data[0].size for node in nodes if node.operation in ("affine", "distances"))


def downcast_losslessly(array: np.ndarray) -> np.ndarray:
    """Return `array` as float32 if that is exact, as for weights trained in single precision."""
    with np.errstate(all="ignore"):
        single = array.astype(np.float32)
    return single if np.array_equal(single, array) else array
