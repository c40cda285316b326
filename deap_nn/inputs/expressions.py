"""Derived inputs that are expressions of columns, such as a ratio."""

import keyword
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Self

import numpy as np
from scipy import special

from deap_nn.networks.features import DerivedInput
from deap_nn.networks.scaling import subsample_rows
from deap_nn.support.array_functions import interpolate
from deap_nn.trees.functions import FUNCTIONS
from deap_nn.trees.printing import format_tree, quote_name
from deap_nn.trees.programs import Token, UserFunction, evaluate_tokens

ARITHMETIC = ("add", "sub", "mul", "div", "gt")
"""The functions whose expressions are evaluated independently of the scale of the columns."""

# A divisor of 0 is replaced by this fraction of a typical one. Added to a nonzero divisor, it is
# lost in rounding.
_RELATIVE_EPSILON = 1e-17
# The smallest scaled divisor. It exceeds 1e-6, below which `div` returns 1, and it
# differs from every scaled power of ten, so `fold_constants` can recognize it.
_DIVISOR_GUARD = 1.5e-6
# Columns are scaled by powers of 2 ** _EXPONENT_STEP, so that most need no scaling.
_EXPONENT_STEP = 32
_NORMAL_SCORES = np.linspace(-3.2, 3.2, 81)
# The step next to a frequent value spans _STEP_WIDTH of the distance to the adjacent knot.
_STEP_WIDTH = 0.01


@dataclass(frozen=True, eq=False)
class Expression(DerivedInput):
    """An expression of columns, mapped through its quantiles onto a normal distribution.

    The map bounds the result, also where a divisor is near zero.

    Attributes
    ----------
    tokens : tuple
        The tree in prefix order: names of `ensemble.FUNCTIONS` (str), columns (int) and constants
        (float). `fit` adds constants that keep products and divisors within the functions' limits.
    knots, heights : ndarray of shape (1, knots)
        The map, which is linear between its knots and constant beyond them.
    own : mapping
        The user-defined functions that the tree calls. They prevent saving and export.
    """

    tokens: tuple[Token, ...]
    knots: np.ndarray = field(repr=False)
    heights: np.ndarray = field(repr=False)
    own: Mapping[str, UserFunction] = field(default_factory=dict, repr=False)

    @classmethod
    def fit(
        cls, tokens: Sequence[Token], X: np.ndarray, own: Mapping[str, UserFunction] | None = None
    ) -> Self:
        """Return the expression of `tokens`, with a quantile map that is fitted to `X`."""
        if not any(isinstance(token, int) for token in tokens):
            raise ValueError(f"An expression must read a column; got {tokens}.")
        # A user-defined function with a name in `FUNCTIONS` would be saved as that function.
        own = own or {}
        names: dict[Token, str] = {
            name: f"own_{name}" if name in FUNCTIONS else name for name in own
        }
        used_functions = {names[name]: function for name, function in own.items() if name in tokens}
        tokens = tuple(names.get(token, token) for token in tokens)
        if _is_arithmetic(tokens):
            tokens = _scale_subtree(iter(tokens), X).tokens
        values = _evaluate_expression(tokens, subsample_rows(X, 20_000), used_functions)
        return cls(tokens, *_add_steps(*_fit_quantile_map(values)), used_functions)

    def fingerprint_parts(self) -> tuple[object, ...]:
        # User-defined functions contribute only their names, which are in `tokens`.
        return self.tokens, self.knots, self.heights

    @property
    def width(self) -> int:
        return 1

    @property
    def columns(self) -> tuple[int, ...]:
        return tuple(sorted({token for token in self.tokens if isinstance(token, int)}))

    def compute(self, X: Any) -> Any:
        if self.own and not isinstance(X, np.ndarray):
            raise ValueError(f"An input with a user-defined primitive cannot be exported: {self}.")
        return interpolate(_evaluate_expression(self.tokens, X, self.own), self.knots, self.heights)

    def describe(self, names: Sequence[str]) -> str:
        tokens = (
            fold_constants(iter(self.tokens))[1] if _is_arithmetic(self.tokens) else self.tokens
        )
        return format_tree(tokens, {j: _quote_name(names[j]) for j in self.columns}, self.own)


def _quote_name(name: str) -> str:
    """Return a column name in the syntax of `DataFrame.eval`."""
    return f"`{name}`" if keyword.iskeyword(name) else quote_name(name)


def _is_arithmetic(tokens: Sequence[Token]) -> bool:
    return all(token in ARITHMETIC for token in tokens if isinstance(token, str))


def compute_magnitude(values: np.ndarray, quantile: float | None = None) -> float:
    """Return the geometric mean, or `quantile`, of the nonzero `abs(values)`; 1 if none."""
    logs = np.log(np.abs(values[values != 0])) if values.any() else np.zeros(1)
    return math.exp(logs.mean() if quantile is None else np.quantile(logs, quantile))


class _ScaledTree(NamedTuple):
    """A tree whose result is `values * factor`, where `values` is that of the unscaled tree."""

    tokens: tuple[Token, ...]
    values: np.ndarray
    factor: float
    has_boolean_node: bool


def _scale_subtree(tokens: Iterator[Token], X: np.ndarray) -> _ScaledTree:
    """Consume one subtree of `tokens`, and insert factors that suit the magnitudes in `X`.

    `mul` and `div` have absolute limits, which would otherwise change the order of the results for
    very large or small columns. Each factor is a power of two, so it causes no rounding error.
    """
    token = next(tokens)
    if isinstance(token, float):
        return _ScaledTree((token,), np.full(len(X), token), 1.0, False)
    if isinstance(token, int):
        values = X[:, token]
        steps = round(math.log2(compute_magnitude(values)) / _EXPONENT_STEP)
        factor = 2.0 ** (-_EXPONENT_STEP * steps)
        return _ScaledTree(_multiply_tree(factor, (token,)), values, factor, _is_boolean(values))
    left, right = _scale_subtree(tokens, X), _scale_subtree(tokens, X)
    first, second = left.tokens, right.tokens
    if token in ("add", "sub", "div") and _is_boolean(left.values) and right.has_boolean_node:
        # pandas adds two Booleans by `or`, and refuses to subtract or divide them.
        first = ("mul", *first, 1.0)
    if token == "mul":
        result, values = ("mul", *first, *second), left.values * right.values
        factor = left.factor * right.factor
    elif token == "div":
        typical_divisor = compute_magnitude(right.values, quantile=0.25)
        epsilon = _RELATIVE_EPSILON * 10.0 ** math.floor(math.log10(typical_divisor))
        gain = 2.0 ** math.ceil(math.log2(_DIVISOR_GUARD / (epsilon * right.factor)))
        offset = _DIVISOR_GUARD if right.values.all() else epsilon * right.factor * gain
        result = ("mul", gain, "div", *first, "add", "mul", gain, *second, offset)
        values, factor = left.values / (right.values + epsilon), left.factor / right.factor
    else:
        result = (token, *first, *_multiply_tree(left.factor / right.factor, second))
        values = FUNCTIONS[token](left.values, right.values)
        factor = 1.0 if token == "gt" else left.factor
    has_boolean_node = left.has_boolean_node or right.has_boolean_node or _is_boolean(values)
    return _ScaledTree(result, values, factor, has_boolean_node)


def _is_boolean(values: np.ndarray) -> bool:
    return bool(((values == 0) | (values == 1)).all())


def _multiply_tree(factor: float, tokens: tuple[Token, ...]) -> tuple[Token, ...]:
    if factor == 1:
        return tokens
    return (factor * tokens[0],) if isinstance(tokens[0], float) else ("mul", factor, *tokens)


def fold_constants(tokens: Iterator[Token]) -> tuple[float, tuple[Token, ...]]:
    """Consume one subtree of `tokens`, and return it as a positive factor times a simpler tree.

    The tree retains only the coefficients that affect the order of its results, to four digits.
    """
    token = next(tokens)
    if not isinstance(token, str):
        return 1.0, (token,)
    (left_factor, left), (right_factor, right) = fold_constants(tokens), fold_constants(tokens)
    if token == "mul" and isinstance(left[0], float) and left[0] > 0:
        return left_factor * left[0] * right_factor, right
    if token == "add" and right == (_DIVISOR_GUARD,):
        return left_factor, left
    if token in ("mul", "div"):
        factor = left_factor * right_factor if token == "mul" else left_factor / right_factor
        return factor, (token, *left, *right)
    ratio = right_factor / left_factor
    right = _multiply_tree(ratio if isinstance(right[0], float) else float(f"{ratio:.4g}"), right)
    return 1.0 if token == "gt" else left_factor, (token, *left, *right)


def _fit_quantile_map(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the knots and heights that map the quantiles of `values` to `_NORMAL_SCORES`.

    Knots that differ only by rounding are merged. The tolerance does not depend on the largest
    knots, which are huge where a divisor is 0.
    """
    knots = np.quantile(values, special.ndtr(_NORMAL_SCORES), method="nearest")
    spread = np.ptp(np.quantile(knots, [0.25, 0.75]))
    tolerance = 1e-9 * min(spread, compute_magnitude(knots, quantile=0.1)) + 1e-14 * np.abs(knots)
    is_distinct = np.diff(knots, prepend=-np.inf) > tolerance
    tie_indices = is_distinct.cumsum() - 1
    heights = np.bincount(tie_indices, _NORMAL_SCORES) / np.bincount(tie_indices)
    return knots[is_distinct][None, tie_indices], heights[None, tie_indices]


def _add_steps(knots: np.ndarray, heights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the quantile map with a step on each side of every frequent value.

    If `a` often equals `b`, a small nonzero `a - b` can have a very different effect from 0.
    """
    [original], knots, heights = knots, knots.copy(), heights.copy()
    starts, counts = np.unique(original, return_index=True, return_counts=True)[1:]
    for first, last in zip(starts[counts > 3], (starts + counts - 1)[counts > 3], strict=True):
        for end, neighbor in (first, first - 1), (last, last + 1):
            if 0 <= neighbor < len(original):
                knots[0, end] += _STEP_WIDTH * (original[neighbor] - original[end])
                heights[0, end] = _NORMAL_SCORES[end]
    return knots, heights


def _evaluate_expression(
    tokens: Sequence[Token], X: Any, functions: Mapping[str, UserFunction]
) -> Any:
    with np.errstate(all="ignore"):
        return evaluate_tokens(tokens, lambda column: X[:, [column]], functions)
