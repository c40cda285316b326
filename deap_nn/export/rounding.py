"""Selection of the significant digits with which a formula's constants are printed.

A fixed number of digits can destroy a formula, because its terms may cancel: a column may be far
from zero, or large weights may offset each other. So the requested `digits` is a minimum, and
constants get more until the predictions are accurate to `digits` digits of their standard
deviation. The error is measured on probe rows, which are drawn from the model's input scaling.
"""

import heapq
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import reduce
from typing import Any

import numpy as np
from scipy import special
from scipy.spatial.distance import cdist

from deap_nn.control import Policy
from deap_nn.ensemble import Formula
from deap_nn.export.graph import Node
from deap_nn.export.symbolic_graph import SymbolicGraph
from deap_nn.model import Model
from deap_nn.support.array_functions import interpolate, look_up
from deap_nn.trees.programs import UserFunction

# A float64 survives a round trip through MAX_DIGITS decimal digits.
MAX_DIGITS = 17
_PROBE_ROW_COUNT = 64
# An unclipped input is probed as if it were clipped at this many standard deviations.
_DEFAULT_LIMIT = 3.5
# Keyed by the name of a SymPy class. Any other function has the same name in NumPy.
_SYMPY_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "Add": lambda *terms: sum(terms),
    "Mul": lambda *factors: reduce(np.multiply, factors),
    "Min": lambda *values: reduce(np.minimum, values),
    "Max": lambda *values: reduce(np.maximum, values),
    "Pow": np.power,
    "Abs": np.abs,
    "erf": special.erf,
}
# Keyed by graph operation. The parameters are a node's arguments, followed by its data.
_GRAPH_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "constant": lambda row: row,
    "take": lambda x, columns: x[:, columns],
    "concatenate": lambda *parts: np.hstack(parts),
    "sum": lambda x: x.sum(axis=1, keepdims=True),
    "max": lambda x: x.max(axis=1, keepdims=True),
    "argmax": lambda x: x.argmax(axis=1, keepdims=True),
    "affine": lambda x, weights, bias: x @ weights.T + bias,
    "distances": lambda x, centers, p: cdist(x, centers, "cityblock" if p == 1 else "sqeuclidean"),
    "interpolate": interpolate,
    "look_up": lambda x, *data: look_up(x[:, 0], *data),
    "erf": special.erf,
}


def _sample_probe_rows(graph: SymbolicGraph, rng: np.random.Generator) -> np.ndarray:
    """Return rows whose columns are independent and span the range of the training data."""
    source, n_columns = graph.source, len(graph.input_names)
    # In [0, 1] across a column's limits, of which the training data fill the middle half.
    positions = rng.uniform(0.25, 0.75, (_PROBE_ROW_COUNT, n_columns))
    X = _DEFAULT_LIMIT * (2 * positions - 1)
    # The unscaled inputs of a formula or a blend are predictions, in the units of the target.
    if isinstance(formula := source.formula if isinstance(source, Model) else source, Formula):
        X = np.resize(formula.center, n_columns) + np.resize(formula.spread, n_columns) * X
    if isinstance(source, Formula):
        return X
    if isinstance(source, Model):
        networks = source.networks
    else:
        networks = (source.network if isinstance(source, Policy) else source,)
    for scaling in (network.inputs for network in networks):
        _, low, high, center, scale, use_asinh, *_ = scaling.table.T
        limits = (np.array([low, high]) - center) * scale
        limits = np.where(use_asinh, np.arcsinh(limits), limits)
        is_scaled = np.isfinite(limits).any(axis=0) | (center != 0) | (scale != 1)
        mask = is_scaled & ~scaling.is_ramp & (scaling.columns < n_columns)
        start, end = np.nan_to_num(limits, posinf=_DEFAULT_LIMIT, neginf=-_DEFAULT_LIMIT)
        scaled = start[mask] + (end - start)[mask] * positions[:, scaling.columns[mask]]
        scaled = np.where(use_asinh[mask], np.sinh(scaled), scaled)
        X[:, scaling.columns[mask]] = center[mask] + scaled / scale[mask]
    return X


def _compute_scale(values: np.ndarray) -> np.ndarray:
    """Return the standard deviation along axis 0, or the magnitude where `values` are constant."""
    magnitude = np.where(values[0] != 0, np.abs(values[0]), 1.0)
    return np.where(np.ptp(values, axis=0) > 0, values.std(axis=0), magnitude)


def _compute_output_scale(graph: SymbolicGraph, predictions: np.ndarray) -> np.ndarray:
    """Return the scale of each column of `predictions`, capped at the target's if that is known.

    Independent probe columns can give far larger predictions than correlated training columns do.
    """
    scale, source = _compute_scale(predictions), graph.source
    predictor = (source.formula or source.network) if isinstance(source, Model) else source
    if predictor is None or isinstance(predictor, Policy) or predictor.link != "identity":
        return scale
    if isinstance(predictor, Formula):
        return np.minimum(scale, predictor.spread)
    if predictor.outputs is None:
        return scale
    ends = predictor.outputs.invert(np.outer([-1.0, 1.0], np.ones(len(scale))))
    return np.minimum(scale, _compute_scale(ends))


def _compute_tolerance(digits: int) -> float:
    """Return the largest relative error of rounding one number to `digits` digits."""
    return 0.5 * 10.0 ** (1 - digits)


def _round_number(value: float, digits: int) -> float:
    return float(f"{value:.{digits}g}")


def count_table_digits(values: np.ndarray, digits: int) -> int:
    """Return `digits` plus the number of leading digits that most `values` have in common."""
    low, median, high = np.quantile(values, [0.25, 0.5, 0.75])
    width = high - low or np.ptp(values)
    return min(digits + int(np.log10(max(abs(median) / width, 1) if width else 1)), MAX_DIGITS)


def round_constants(
    graph: SymbolicGraph, inputs: Sequence[Any], definitions: Mapping[Any, Any], digits: int
) -> dict[Any, float]:
    """Return the rounded value of each SymPy Float in `definitions`.

    `definitions` maps symbols to expressions in `inputs` and in earlier symbols, outputs last.
    """
    sensitivities = _compute_sensitivities(graph, inputs, definitions)
    constants = list(sensitivities)

    def make_entry(index: int, digit_count: int) -> tuple[float, int, int, float]:
        exact = float(constants[index])
        rounded = _round_number(exact, digit_count)
        error = (rounded - exact) * sensitivities[constants[index]]
        return -error * error, index, digit_count, rounded

    # Rounding errors are independent, so their squares add. The heap's top has the largest square,
    # and gets one more digit until the sum is within the tolerance.
    heap = sorted(make_entry(index, digits) for index in range(len(constants)))
    while (excess := -sum(entry[0] for entry in heap) - _compute_tolerance(digits) ** 2) > 0:
        # The running total loses precision as it falls, so it is recomputed each time it halves.
        target = excess / 2 if excess > _compute_tolerance(digits) ** 2 else 0
        while excess > target and heap[0][0]:
            negative_square, index, digit_count, _ = heap[0]
            heapq.heapreplace(heap, entry := make_entry(index, digit_count + 1))
            excess += negative_square - entry[0]
    return {constants[index]: rounded for _, index, _, rounded in heap}


def _compute_sensitivities(
    graph: SymbolicGraph, inputs: Sequence[Any], definitions: Mapping[Any, Any]
) -> dict[Any, float]:
    """Return the RMS derivative of the standardized outputs with respect to each Float.

    This is reverse-mode differentiation. Weighting each output with a random sign for each row
    estimates the sum of squares over all outputs in a single pass.
    """
    rng = np.random.default_rng(0)
    # Subexpressions are inserted after their arguments, so the keys are in topological order.
    values: dict[Any, Any] = dict(zip(inputs, _sample_probe_rows(graph, rng).T, strict=True))

    def evaluate(expression: Any) -> Any:
        if expression not in values:
            if expression.args:
                values[expression] = _get_function(expression)(*map(evaluate, expression.args))
            else:
                values[expression] = np.full(_PROBE_ROW_COUNT, float(expression))
        return values[expression]

    for symbol, expression in definitions.items():
        values[symbol] = evaluate(expression)
    adjoints: dict[Any, Any] = defaultdict(float)
    outputs = list(definitions)[-len(graph.output_names) :]
    predictions = np.column_stack([values[output] for output in outputs])
    for output, scale in zip(outputs, _compute_output_scale(graph, predictions), strict=True):
        adjoints[output] = rng.choice([-1, 1], _PROBE_ROW_COUNT) / scale
    for expression in reversed(values):
        if expression in definitions:
            adjoints[definitions[expression]] += adjoints[expression]
        elif type(expression).__name__ in ("sign", "floor"):
            # A step function has no useful derivative, so its argument counts as another output.
            [argument] = expression.args
            signs = rng.choice([-1, 1], _PROBE_ROW_COUNT)
            adjoints[argument] += signs / _compute_scale(values[argument])
        else:
            arguments = [values[argument] for argument in expression.args]
            for index, argument in enumerate(expression.args):
                derivative = _compute_partial_derivative(expression, arguments, index)
                adjoints[argument] += adjoints[expression] * derivative
    constants = [expression for expression in values if expression.is_Float]
    matrix = np.zeros((len(constants), _PROBE_ROW_COUNT))
    for row, constant in zip(matrix, constants, strict=True):
        row[:] = adjoints[constant]
    # A row on which an unclipped formula overflows carries no information.
    matrix = np.where(np.abs(matrix) < 1e100, matrix, 0)
    return dict(zip(constants, np.sqrt(np.mean(matrix**2, axis=1)).tolist(), strict=True))


def _get_function(expression: Any) -> Callable[..., Any]:
    name = type(expression).__name__
    return getattr(expression, "_imp_", None) or _SYMPY_FUNCTIONS.get(name) or getattr(np, name)


def _compute_partial_derivative(expression: Any, arguments: list[Any], index: int) -> Any:
    # Every argument of Min and Max counts as active, because a clipping limit that no probe row
    # reaches must still be accurate.
    if type(expression).__name__ in ("Add", "Min", "Max"):
        return 1.0
    before, x, after = arguments[:index], arguments[index], arguments[index + 1 :]
    function = _get_function(expression)
    if expression.is_Mul:
        return function(*before, *after)
    # The step is small relative to both the element and the column's scale, since either may be far
    # larger than the other, but it stays above the element's float64 resolution.
    step = 1e-6 * np.minimum(_compute_scale(x), np.abs(x) + 1e-3) + 1e-13 * np.abs(x)
    return (function(*before, x + step, *after) - function(*arguments)) / step


def select_array_digits(graph: SymbolicGraph, digits: int) -> tuple[int, int]:
    """Return the digits for all scalars and vectors of `graph`, and those for all its matrices.

    The two differ because offsets, which need many digits, occur only in scalars and vectors.
    """
    X = _sample_probe_rows(graph, np.random.default_rng(0))
    expected = _evaluate_graph(graph.nodes, X, MAX_DIGITS, MAX_DIGITS)
    is_finite = np.isfinite(expected).all(axis=1)
    if not is_finite.any():
        return digits, digits
    X, expected = X[is_finite], expected[is_finite]
    max_errors = _compute_tolerance(digits) * _compute_output_scale(graph, expected)

    def is_accurate(vector_digits: int, matrix_digits: int) -> bool:
        errors = _evaluate_graph(graph.nodes, X, vector_digits, matrix_digits) - expected
        return bool((np.sqrt(np.mean(errors**2, axis=0)) <= max_errors).all())

    vector_digits = next((n for n in range(digits, MAX_DIGITS) if is_accurate(n, n)), MAX_DIGITS)
    candidates = (n for n in range(digits, vector_digits) if is_accurate(vector_digits, n))
    return vector_digits, next(candidates, vector_digits)


def _evaluate_graph(
    nodes: Sequence[Node], X: np.ndarray, vector_digits: int, matrix_digits: int
) -> np.ndarray:
    """Return the last node's result for `X`, with all data but lookup tables rounded."""

    def round_data(data: Any) -> Any:
        digits = matrix_digits if np.ndim(data) == 2 else vector_digits
        if not isinstance(data, np.ndarray) or data.dtype.kind != "f" or digits == MAX_DIGITS:
            return data
        factors = 10.0 ** (digits - 1 - np.floor(np.log10(np.abs(data))))
        rounded = np.round(data * factors) / factors
        return np.where(np.isfinite(rounded), rounded, data)

    results: dict[Node, np.ndarray] = {}
    for node in nodes:
        arguments = [results[argument] for argument in node.arguments]
        if node.operation == "input":
            result = X
        elif node.operation == "call":
            function = UserFunction(node.data[0].function, len(arguments))
            result = function(*(array.flatten() for array in np.broadcast_arrays(*arguments)))
            result = result.reshape(len(X), -1)
        else:
            data = node.data if node.operation == "look_up" else map(round_data, node.data)
            evaluate = _GRAPH_FUNCTIONS.get(node.operation) or getattr(np, node.operation)
            result = evaluate(*arguments, *data)
        results[node] = np.broadcast_to(result, (len(X), node.width))
    return results[nodes[-1]]
