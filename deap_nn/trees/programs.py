"""Trees as tokens and as arrays, and their evaluation by the interpreter or by NumPy."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np
from numpy.typing import DTypeLike

from deap_nn.networks.kernels.products import allocate_aligned
from deap_nn.trees.functions import ARITIES, FUNCTIONS, MAX_MAGNITUDE
from deap_nn.trees.interpreter import CONSTANT, FIRST_INPUT, compute_program_values

Token = str | int | float
"""A node of a formula in prefix order: a function's name, a network's index, or a constant."""


@dataclass(frozen=True)
class UserFunction:
    """A user-defined primitive, written for arrays or for scalars."""

    function: Callable[..., Any]
    arity: int

    @cached_property
    def _is_elementwise(self) -> bool:
        return is_elementwise(self.function, self.arity)

    def __call__(self, *arguments: Any) -> np.ndarray:
        return apply_elementwise(
            self.function, np.broadcast_arrays(*arguments), self._is_elementwise
        )


CODES = {name: code for code, name in enumerate(FUNCTIONS)}

UNBOUNDED = (-np.inf, np.inf)

# The number of values per input in a block, by item size: float32 tables are the large ones.
_BLOCK_SIZES = {4: 1024, 8: 256}
# By code, the change in the number of missing arguments. Constants and inputs come last.
_ARITY_INCREMENTS = np.array([arity - 1 for arity in ARITIES.values()] + [-1, -1])


@dataclass(slots=True, eq=False)
class Programs:
    """Many trees as arrays. Trees may share nodes, so the arrays must not be modified.

    Attributes
    ----------
    codes : ndarray of shape (nodes,)
        The interpreter's codes. Those of user-defined functions follow the last input's.
    values : ndarray of shape (nodes,)
        The value of each constant; undefined for other nodes.
    spans : ndarray of shape (trees, 2)
        The start and stop index of each tree.
    """

    codes: np.ndarray
    values: np.ndarray
    spans: np.ndarray

    @classmethod
    def from_sizes(
        cls, codes: np.ndarray, values: np.ndarray, sizes: np.ndarray | list[int]
    ) -> Self:
        """Return trees of `sizes` that are stored contiguously in `codes` and `values`."""
        spans = np.empty((len(sizes), 2), np.int64)
        spans[:, 1] = np.add.accumulate(sizes)
        spans[:, 0] = spans[:, 1] - sizes
        return cls(codes, values, spans)

    @classmethod
    def from_tokens(
        cls,
        trees: Sequence[Sequence[Token]],
        n_inputs: int,
        user_functions: Mapping[str, UserFunction],
    ) -> Self:
        """Return `trees` as arrays. Raise ValueError unless each is one complete expression."""
        table = CODES | {name: FIRST_INPUT + n_inputs + i for i, name in enumerate(user_functions)}
        tokens = [token for tree in trees for token in tree]
        codes = [
            table[t]
            if isinstance(t, str)
            else CONSTANT
            if isinstance(t, float)
            else FIRST_INPUT + t
            for t in tokens
        ]
        values = [token if isinstance(token, float) else 0.0 for token in tokens]
        programs = cls.from_sizes(
            np.array(codes, np.int64), np.array(values), list(map(len, trees))
        )
        programs.check_syntax(n_inputs, user_functions)
        return programs

    def to_tokens(
        self, tree: int, n_inputs: int, user_functions: Mapping[str, UserFunction]
    ) -> list[Token]:
        """Return the tokens of the tree at index `tree`."""
        table: list[Token] = [*FUNCTIONS, 0.0, *range(n_inputs), *user_functions]
        nodes = slice(*self.spans[tree])
        pairs = zip(self.codes[nodes].tolist(), self.values[nodes].tolist(), strict=True)
        return [value if code == CONSTANT else table[code] for code, value in pairs]

    def check_syntax(self, n_inputs: int, user_functions: Mapping[str, UserFunction]) -> None:
        """Check the argument counts of contiguous trees, since kernels do not check indices."""
        increments = _ARITY_INCREMENTS.take(self.codes, mode="clip")
        for code, function in enumerate(user_functions.values(), FIRST_INPUT + n_inputs):
            increments[self.codes == code] = function.arity - 1
        # The cumulative sum reaches a new minimum exactly where a tree ends.
        minima = np.minimum.accumulate(np.concatenate([[0], increments.cumsum()]))
        if not np.array_equal((minima[1:] < minima[:-1]).nonzero()[0] + 1, self.spans[:, 1]):
            raise ValueError(
                "Each tree must be one whole expression, with each function's argument count."
            )

    def __len__(self) -> int:
        return len(self.spans)

    @property
    def sizes(self) -> np.ndarray:
        return self.spans[:, 1] - self.spans[:, 0]

    def take(self, trees: np.ndarray | slice) -> Self:
        """Return the trees at the indices `trees`, without copying their nodes."""
        return type(self)(self.codes, self.values, take_rows(self.spans, trees))

    def to_contiguous(self) -> Self:
        """Return a contiguous copy of the trees, without unreferenced nodes."""
        sizes = self.sizes
        compact = self.from_sizes(self.codes, self.values, sizes)
        indices = (self.spans[:, 0] - compact.spans[:, 0]).repeat(sizes)
        indices += np.arange(len(indices))
        compact.codes, compact.values = self.codes.take(indices), self.values.take(indices)
        return compact

    def __add__(self, other: Self) -> Self:
        if self.codes is other.codes and self.values is other.values:
            return type(self)(self.codes, self.values, np.concatenate([self.spans, other.spans]))
        return type(self)(
            np.concatenate([self.codes, other.codes]),
            np.concatenate([self.values, other.values]),
            np.concatenate([self.spans, other.spans + len(self.codes)]),
        )

    def has_user_function(self, n_inputs: int) -> np.ndarray:
        """Return a mask of the trees that call a user-defined function."""
        counts = np.concatenate([[0], (self.codes >= FIRST_INPUT + n_inputs).cumsum()])
        return counts[self.spans[:, 1]] > counts[self.spans[:, 0]]


def take_rows(matrix: np.ndarray, rows: np.ndarray | slice) -> np.ndarray:
    """Return `matrix[rows]`, several times as fast as indexing if the rows are short."""
    return matrix[rows] if isinstance(rows, slice) else matrix.take(rows, axis=0)


def to_blocks(array: np.ndarray, dtype: DTypeLike = np.float64) -> np.ndarray:
    """Convert (rows, columns, outputs) to zero-padded (blocks, columns, outputs * block rows)."""
    n_rows, n_columns, n_outputs = array.shape
    n_blocks = -(-n_rows // max(_BLOCK_SIZES[np.dtype(dtype).itemsize] // n_outputs, 16))
    block_rows = -(-n_rows // n_blocks)
    block_rows += -block_rows % 16 if n_rows > 16 else 0
    blocks = allocate_aligned((-(-n_rows // block_rows), n_columns, n_outputs, block_rows), dtype)
    by_row, (n_full, n_left) = blocks.transpose(0, 3, 1, 2), divmod(n_rows, block_rows)
    by_row[:n_full] = array[: n_rows - n_left].reshape(by_row[:n_full].shape)
    by_row[n_full:] = 0
    by_row[n_full:, :n_left] = array[n_rows - n_left :]
    return blocks.reshape(len(blocks), n_columns, n_outputs * block_rows)


def from_blocks(values: np.ndarray, n_rows: int, n_outputs: int) -> np.ndarray:
    """Convert (trees, blocks, block size) to (trees, rows, outputs)."""
    split = values.reshape(*values.shape[:2], n_outputs, -1).transpose(0, 1, 3, 2)
    return split.reshape(len(values), -1, n_outputs)[:, :n_rows]


def build_kernel_arguments(
    programs: Programs, blocks: np.ndarray, limits: tuple[float, float]
) -> tuple[Any, ...]:
    """Return the leading arguments of the interpreter's kernels, including scratch arrays."""
    max_size = int(programs.sizes.max(initial=1))
    bounds = np.empty((len(programs), 2), blocks.dtype)
    memory = allocate_aligned((2 * max_size, blocks.shape[2]), blocks.dtype)
    stack = np.zeros(max_size, np.int64)
    return programs.codes, programs.values, programs.spans, blocks, limits, bounds, memory, stack


def get_arity(token: Token, user_functions: Mapping[str, UserFunction]) -> int:
    if not isinstance(token, str):
        return 0
    return user_functions[token].arity if token in user_functions else ARITIES[token]


def is_affine(tokens: Sequence[Token], user_functions: Mapping[str, UserFunction]) -> bool:
    """Return whether a tree is a weighted sum of its inputs, by the interpreter's criterion."""
    degrees: list[int] = []
    for token in reversed(tokens):
        if not isinstance(token, str):
            degrees.append(isinstance(token, int))
        elif token not in ("add", "sub", "mul") or token in user_functions:
            return False
        else:
            a, b = degrees.pop(), degrees.pop()
            degrees.append(a + b if token == "mul" else max(a, b))
    return degrees[0] <= 1


def compute_affine_weights(
    tokens: Sequence[Token], n_inputs: int, user_functions: Mapping[str, UserFunction]
) -> np.ndarray | None:
    """Return each input's weight followed by the intercept, or None if the tree is not affine."""
    if not is_affine(tokens, user_functions):
        return None
    stack: list[np.ndarray] = []
    for token in reversed(tokens):
        if isinstance(token, str):
            a, b = stack.pop(), stack.pop()
            if token == "mul":
                weights = a * b[-1] if a[:-1].any() else b * a[-1]
            else:
                weights = a + b if token == "add" else a - b
        else:
            weights = np.zeros(n_inputs + 1)
            index, value = (token, 1) if isinstance(token, int) else (-1, token)
            weights[index] = value
        stack.append(weights)
    return stack[0]


def run_programs(
    programs: Programs,
    user_functions: Mapping[str, UserFunction],
    blocks: np.ndarray,
    limits: tuple[float, float] = UNBOUNDED,
) -> np.ndarray:
    """Return the trees' values as (trees, blocks, block size), clipped to `limits` unless affine.

    Trees that call a user-defined function run in NumPy.
    """
    n_blocks, n_inputs, block_size = blocks.shape
    out = np.empty((len(programs), n_blocks, block_size), blocks.dtype)
    if not user_functions:
        compute_program_values(*build_kernel_arguments(programs, blocks, limits), out)
        return out
    needs_numpy = programs.has_user_function(n_inputs)
    out[~needs_numpy] = run_programs(
        programs.take(np.flatnonzero(~needs_numpy)), {}, blocks, limits
    )
    with np.errstate(all="ignore"):
        for tree in np.flatnonzero(needs_numpy).tolist():
            tokens = programs.to_tokens(tree, n_inputs, user_functions)
            values = evaluate_tokens(
                tokens, lambda i: blocks[:, i].astype(np.float64), user_functions
            )
            out[tree] = np.clip(values, *limits)
    return out


def run_tokens(
    tokens: Sequence[Token], user_functions: Mapping[str, UserFunction], inputs: np.ndarray
) -> np.ndarray:
    """Return one tree's (rows, outputs) values for (rows, inputs, outputs) `inputs`."""
    n_rows, n_inputs, n_outputs = inputs.shape
    programs = Programs.from_tokens([tokens], n_inputs, user_functions)
    values = run_programs(programs, user_functions, to_blocks(inputs))
    return from_blocks(values, n_rows, n_outputs)[0]


def evaluate_tokens(
    tokens: Sequence[Token],
    read_input: Callable[[int], Any],
    user_functions: Mapping[str, UserFunction] | None = None,
) -> Any:
    """Run a tree node by node on whole arrays, in plain NumPy that exports can trace.

    `read_input(i)` returns input i. `user_functions` extends and overrides `FUNCTIONS`.
    """
    user_functions = user_functions or {}
    stack: list[Any] = []
    for token in reversed(tokens):
        if isinstance(token, float):
            stack.append(np.float64(min(max(token, -MAX_MAGNITUDE), MAX_MAGNITUDE)))
        elif isinstance(token, int):
            stack.append(read_input(token))
        else:
            function = user_functions.get(token) or FUNCTIONS[token]
            stack.append(function(*[stack.pop() for _ in range(get_arity(token, user_functions))]))
    return stack[0]


def _call_on_scalars(function: Callable[..., Any], *scalars: float) -> float:
    """Return `function` of one element of each argument, or 0 where it is undefined."""
    try:
        try:
            return float(function(*scalars))
        except TypeError, AttributeError, IndexError:  # It accepts arrays only.
            return float(np.asarray(function(*np.array(scalars)[:, None])).item())
    except ArithmeticError, ValueError:
        return 0.0


def _call_on_vectors(function: Callable[..., Any], vectors: np.ndarray) -> np.ndarray | None:
    """Return `function` of the rows of `vectors`, or None unless it gives a value per element."""
    try:
        return np.asarray(function(*vectors.copy()), np.float64).reshape(vectors.shape[1])
    except TypeError, AttributeError, IndexError, ArithmeticError, ValueError:
        return None


def is_elementwise(function: Callable[..., Any], arity: int) -> bool:
    """Return whether one call on arrays equals a call for each element, on fixed sample values.

    A function for scalars may accept arrays and mix their elements, as `a + np.mean([b, c])` does.
    """
    rng = np.random.default_rng(0)
    sample = (rng.normal(size=(arity, 64)) * np.geomspace(0.01, 100, 64)).round(2)
    with np.errstate(all="ignore"):
        if (values := _call_on_vectors(function, sample)) is None:
            return False
        is_defined = np.isfinite(values)
        expected = [_call_on_scalars(function, *row) for row in sample.T[is_defined].tolist()]
        return bool(is_defined.any()) and np.allclose(values[is_defined], expected, 1e-9, 1e-12)


def apply_elementwise(
    function: Callable[..., Any], arguments: Sequence[np.ndarray], elementwise: bool | None = None
) -> np.ndarray:
    """Apply `function` to each element of `arguments`. The result is 0 where it is undefined.

    `elementwise` is the result of `is_elementwise`, if the caller has it.
    """
    if elementwise is None:
        elementwise = is_elementwise(function, len(arguments))
    vectors = np.array(arguments, np.float64).reshape(len(arguments), -1)
    with np.errstate(all="ignore"):
        values = _call_on_vectors(function, vectors) if elementwise else None
        if values is None:
            values = np.array([_call_on_scalars(function, *row) for row in vectors.T.tolist()])
    return np.clip(np.nan_to_num(values), -MAX_MAGNITUDE, MAX_MAGNITUDE).reshape(arguments[0].shape)
