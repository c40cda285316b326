"""Translation of a graph to SymPy equations, each in terms of the inputs and earlier equations.

A Boolean is 0 or 1, and a conditional is written with `sign` and `Max` rather than `Piecewise`,
because SymPy expands a `Piecewise` in another's condition into every combination of cases.
"""

import keyword
import operator
import re
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import numpy as np
import sympy
from sympy import Expr, Symbol

from deap_nn.display.latex import format_name
from deap_nn.export import sympy_functions
from deap_nn.export.graph import ELEMENTWISE_OPERATIONS, CustomFunction, Node
from deap_nn.export.symbolic_graph import SymbolicGraph
from deap_nn.export.sympy_functions import Abs, Max, Min, define_numeric_function, sign
from deap_nn.model.names import create_indexed_names
from deap_nn.support.array_functions import look_up
from deap_nn.trees.programs import UserFunction

# In `lambdify`, a symbol with one of these names would shadow the NumPy function.
_RESERVED_NAMES = (
    "abs", "arcsinh", "arctan", "cos", "erf", "exp", "floor", "log", "maximum", "minimum", "reduce",
    "sign", "sin", "sinh", "sqrt", "tanh",
)  # fmt: skip
# A sum of more than _MAX_SIMPLIFIED_TERMS terms is neither flattened nor multiplied out.
_MAX_SIMPLIFIED_TERMS = 32
_TABLE_PREFIXES = {"interpolate": "curve", "look_up": "table"}


def _to_number(value: float) -> Expr:
    """Return an Integer if `value` is one, or else a Float that prints every float64 digit."""
    is_integer = float(value).is_integer() and abs(value) < 2**31
    return sympy.Integer(int(value)) if is_integer else sympy.Float(float(value), 17)


def _build_is_positive(x: Expr) -> Expr:
    return Max(0, sign(x))


def _build_is_argmax(scores: Sequence[Expr], index: int) -> Expr:
    """Return an expression that is 1 if `scores[index]` is the first maximum, and otherwise 0."""
    exceeds_earlier = [_build_is_positive(scores[index] - other) for other in scores[:index]]
    reaches_later = [1 - _build_is_positive(other - scores[index]) for other in scores[index + 1 :]]
    return sympy.Mul(*exceeds_earlier, *reaches_later)


def _is_long_sum(x: Expr) -> bool:
    return x.is_Add and len(x.args) > _MAX_SIMPLIFIED_TERMS


def _build_sum(a: Expr, b: Expr) -> Expr:
    is_long = any(_is_long_sum(term.as_coeff_Mul()[1]) for term in (a, b))
    return sympy.Add(a, b, evaluate=not (is_long and a != 0 and b != 0))


def _build_product(a: Expr, b: Expr) -> Expr:
    factor, other = (a, b) if a.is_Number else (b, a)
    scale, rest = other.as_coeff_Mul()
    constant, shifted = rest.as_coeff_Add()
    # Multiplying out `factor * (x - center)` loses digits if `center` is large, and multiplying out
    # a long sum is slow.
    is_centered = constant and not (shifted.is_Add or shifted.is_Mul)
    if factor.is_Number and (is_centered or _is_long_sum(rest)):
        product = factor * scale
        return product * rest if product in (0, 1) else sympy.Mul(product, rest, evaluate=False)
    return a * b


def _build_power(a: Expr, b: Expr) -> Expr:
    return a if b == 1 else sympy.Pow(a, b, evaluate=a.is_Number and b.is_Number)


def _build_dot_product(weights: Sequence[float], inputs: Sequence[Any]) -> Expr:
    # A weighted sum of plain symbols has nothing to simplify, so SymPy's slow evaluation is off.
    terms = [
        sympy.Mul(_to_number(weight), x, evaluate=weight == 1 or not isinstance(x, Symbol))
        for weight, x in zip(weights, inputs, strict=True)
        if weight
    ]
    return sympy.Add(*terms, evaluate=not all(isinstance(x, Symbol | int) for x in inputs))


_ELEMENTWISE_BUILDERS: dict[str, Callable[..., Expr]] = {
    "add": _build_sum,
    "subtract": operator.sub,
    "multiply": _build_product,
    "divide": lambda a, b: _build_product(a, 1 / b) if b.is_Number else a / b,
    "negative": lambda a: sympy.Mul(-1, a, evaluate=a.is_Number or a.is_Mul),
    "power": _build_power,
    "minimum": lambda a, b: a if b is sympy.oo else Min(b, a),
    "maximum": lambda a, b: a if b is -sympy.oo else Max(b, a),
    "absolute": Abs,
    "sqrt": lambda a: _build_power(a, sympy.S.Half),
    "exp": lambda a: sympy.exp(a, evaluate=a.is_Number),
    "arctan": sympy_functions.atan,
    "arcsinh": sympy_functions.asinh,
    "less": lambda a, b: _build_is_positive(b - a),
    "less_equal": lambda a, b: 1 - _build_is_positive(a - b),
    "equal": lambda a, b: 1 - Abs(sign(a - b)),
    "isnan": lambda a: sympy.S.Zero,
    "logical_and": Min,
    "logical_or": Max,
    "logical_not": lambda a: 1 - a,
    "where": lambda condition, a, b: condition * a + (1 - condition) * b,
    **{
        name: getattr(sympy_functions, name)
        for name in ("sign", "floor", "log", "erf", "sin", "cos", "sinh", "tanh")
    },
}


class Equations(Sequence[sympy.Eq]):
    """A model's equations, with the outputs last. An equation is built when it is accessed.

    Attributes
    ----------
    inputs, outputs : list of Symbol
    defined_symbols : list of Symbol
        The left-hand side of each equation.
    table_names : dict
        Maps each "interpolate" or "look_up" node to the name of the function that represents it.
    """

    def __init__(self, graph: SymbolicGraph) -> None:
        self._used_names, self._prefix_counts = set(_RESERVED_NAMES), Counter[str]()
        self.inputs = self._create_symbols(graph.input_names)
        self.outputs = self._create_symbols(graph.output_names)
        self.table_names: dict[Node, str] = {}
        self._columns: dict[Node, list[Expr]] = {}
        self._get_function = cache(self._create_function)
        self._custom_functions: dict[CustomFunction, Any] = {}
        self._definitions: list[tuple[Symbol, Node, int]] = []
        for node in graph.nodes:
            if prefix := _TABLE_PREFIXES.get(node.operation):
                self.table_names[node] = self._reserve_function_name(self._generate_name(prefix))
            elif node.operation == "call" and node.data[0] not in self._custom_functions:
                name = self._reserve_function_name(node.data[0].name)
                self._custom_functions[node.data[0]] = _define_custom_function(name, node)
            if node is graph.nodes[-1]:
                self._define_node(node, self.outputs)
            elif node.name:
                self._define_node(
                    node, self._create_symbols(create_indexed_names(node.name, node.width))
                )
            elif node.variable_prefix:
                names = [self._generate_name(node.variable_prefix) for _ in range(node.width)]
                self._define_node(node, self._create_symbols(names))
        self.defined_symbols = [symbol for symbol, _, _ in self._definitions]

    def __len__(self) -> int:
        return len(self._definitions)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return [self[i] for i in range(len(self))[index]]
        symbol, node, column = self._definitions[index]
        return sympy.Eq(symbol, self._build_expression(node, column), evaluate=False)

    def __repr__(self) -> str:
        first, last = self.defined_symbols[0], self.defined_symbols[-1]
        return f"<{len(self):,} equations, from {first} to {last}>"

    def _generate_name(self, prefix: str) -> str:
        self._prefix_counts[prefix] += 1
        return f"{prefix}{self._prefix_counts[prefix]}"

    def _create_symbols(self, names: Sequence[str]) -> list[Symbol]:
        """Return a new symbol for each name, with primes appended if the name is in use."""
        symbols = []
        for name in names:
            while name in self._used_names:
                name += "'"
            self._used_names.add(name)
            symbols.append(Symbol(name))
        return symbols

    def _reserve_function_name(self, name: str) -> str:
        """Return an unused identifier, because `lambdify` emits a function's name as code."""
        name = re.sub(r"\W|^(?=\d|$)", "_", name, flags=re.ASCII if not name.isidentifier() else 0)
        while keyword.iskeyword(name) or name in self._used_names:
            name += "_"
        self._used_names.add(name)
        return name

    def _define_node(self, node: Node, symbols: list[Symbol]) -> None:
        self._columns[node] = symbols
        self._definitions += [(symbol, node, column) for column, symbol in enumerate(symbols)]

    def _get_columns(self, node: Node) -> list[Expr]:
        """Return the symbol or expression by which other nodes refer to each column of `node`."""
        if node not in self._columns:
            self._columns[node] = [self._build_expression(node, k) for k in range(node.width)]
        return self._columns[node]

    def _get_column(self, node: Node, column: int) -> Expr:
        return self._get_columns(node)[column if node.width > 1 else 0]

    def _build_expression(self, node: Node, column: int) -> Expr:
        match node.operation, node.arguments:
            case "input", _:
                return self.inputs[column]
            case "constant", _:
                return _to_number(node.data[0][column])
            case "equal", (Node(operation="argmax") as argmax, Node(operation="constant") as index):
                scores = self._get_columns(argmax.arguments[0])
                return _build_is_argmax(scores, int(self._get_column(index, column)))
            case "concatenate", parts:
                ends = np.cumsum([part.width for part in parts])
                part_index = int(np.searchsorted(ends, column, side="right"))
                return self._get_columns(parts[part_index])[column - ends[part_index]]
            case operation, _ if operation in ELEMENTWISE_OPERATIONS:
                function = _ELEMENTWISE_BUILDERS[operation]
            case "call" | "interpolate" | "look_up", _:
                function = self._get_function(node, column)
            case _:
                return _build_row_operation(node, self._get_columns(node.arguments[0]), column)
        return function(*(self._get_column(argument, column) for argument in node.arguments))

    def _create_function(self, node: Node, column: int) -> Any:
        if node.operation == "call":
            return self._custom_functions[node.data[0]]
        name = self.table_names[node] + (f"_{column + 1}" if node.width > 1 else "")
        if node.operation == "look_up":
            keys, values, tolerance = node.data
            lookup = partial(look_up, keys=keys, values=values[:, [column]], tolerance=tolerance)
            return define_numeric_function(name, lookup, lambda x: 0)
        knots, first_indices = np.unique(node.data[0][column], return_index=True)
        heights = node.data[1][column][first_indices]
        gradients = np.pad(np.diff(heights) / np.diff(knots), 1)
        derivative = define_numeric_function(
            f"{name}_slope", lambda x: gradients[np.searchsorted(knots, x)], lambda x: 0
        )
        return define_numeric_function(name, partial(np.interp, xp=knots, fp=heights), derivative)


def _build_row_operation(node: Node, row: list[Expr], column: int) -> Expr:
    """Return output `column` of a non-elementwise `node`, given its input expressions `row`."""
    match node.operation, node.data:
        case "take", (columns,):
            return row[columns[column]]
        case "affine", (weights, bias):
            return _build_dot_product([*weights[column].tolist(), bias[column]], [*row, 1])
        case "distances", (centers, power):
            differences = [
                sympy.Add(x, _to_number(-center), evaluate=not center)
                for x, center in zip(row, centers[column].tolist(), strict=True)
            ]
            exponent = _to_number(power)
            terms = [Abs(x) if power == 1 else _build_power(x, exponent) for x in differences]
            return sympy.Add(*terms, evaluate=False)
        case "argmax", _:
            return sympy.Add(*(j * _build_is_argmax(row, j) for j in range(1, len(row))))
    return {"sum": sympy.Add, "max": Max}[node.operation](*row)


def _define_custom_function(name: str, call: Node) -> Any:
    custom: CustomFunction = call.data[0]
    function, derivative = custom.function, None
    if custom.role == "primitive":
        function = UserFunction(custom.function, len(call.arguments)).__call__
    elif custom.derivative:
        derivative = define_numeric_function(f"{name}_slope", custom.derivative)
    return define_numeric_function(name, function, derivative, format_name(custom.name))
