"""Compiled growth and variation of many trees at once.

Trees are `programs.Programs`: a code and a value for each node, in prefix order. A negative code
denotes an opaque node, which is only copied, and equals -1 - arity.
"""

from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray as Array

from deap_nn.networks.kernels.jit import helper, kernel

CROSS, SUBTREE, POINT, PRUNE, INSERT, ADD_TERM = range(6)
"""The kinds of edit."""

MAX_NEW_HEIGHT = 2
"""The maximum height of a subtree that a mutation grows."""

_LEAF_PROBABILITY = 0.3


class Grammar(NamedTuple):
    """The distribution of new nodes. Kernels take it as the plain tuple `fields`, for speed.

    Attributes
    ----------
    arities : ndarray
        By code.
    functions, terminals : ndarray
        The codes to draw.
    constant_probability : float
        The probability that a constant replaces a drawn terminal.
    add, mul, constant : int
        The codes of the nodes with these names.
    """

    arities: Array
    functions: Array
    terminals: Array
    constant_probability: float
    add: int
    mul: int
    constant: int


@helper
def _draw_uniform(state: Array) -> float:
    """Draw from [0, 1) by SplitMix64 (Steele, Lea and Flood, 2014)."""
    state[0] += np.uint64(0x9E3779B97F4A7C15)
    bits = (state[0] ^ (state[0] >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return np.int64((bits ^ (bits >> np.uint64(31))) >> np.uint64(11)) * 2.0**-53


@helper
def _get_arity(code: int, arities: Array) -> int:
    return arities[code] if code >= 0 else -1 - code


@helper
def _draw_subtree(
    codes: Array, start: int, stop: int, arities: Array, state: Array
) -> tuple[int, int]:
    """Return the bounds of a random subtree of the tree between `start` and `stop`."""
    first = start + int(_draw_uniform(state) * (stop - start))
    end, missing_count = first, 1
    while missing_count and end < stop:
        missing_count += _get_arity(codes[end], arities) - 1
        end += 1
    return first, end


@helper
def _compute_height(codes: Array, start: int, stop: int, arities: Array, depths: Array) -> int:
    """Return the height of the tree between `start` and `stop`. `depths` is scratch space."""
    top = 0
    for position in range(stop - 1, start - 1, -1):
        height = 0
        for _ in range(_get_arity(codes[position], arities)):
            top -= top > 0
            height = depths[top] + 1 if depths[top] >= height else height
        depths[top] = height
        top += 1
    return depths[0]


@helper
def _write_leaf(grammar: Grammar, state: Array, codes: Array, values: Array, index: int) -> None:
    code = grammar.terminals[int(_draw_uniform(state) * len(grammar.terminals))]
    codes[index] = grammar.constant if _draw_uniform(state) < grammar.constant_probability else code
    values[index] = 2 * _draw_uniform(state) - 1


@helper
def _grow_tree(
    min_height: int,
    max_height: int,
    grammar: Grammar,
    state: Array,
    codes: Array,
    values: Array,
    index: int,
    depths: Array,
) -> tuple[int, int]:
    """Write a tree at `index` by the full or grow method, and return its end and drawn height.

    If the tree does not fit, the end exceeds `len(codes)`.
    """
    height = min_height + int(_draw_uniform(state) * (max_height - min_height + 1))
    is_full = _draw_uniform(state) < 0.5
    depths[0], top = 0, 1
    while top and index + top <= len(codes):
        top -= 1
        depth = depths[top]
        if depth == height or (
            not is_full and depth >= min_height and _draw_uniform(state) < _LEAF_PROBABILITY
        ):
            _write_leaf(grammar, state, codes, values, index)
        else:
            codes[index] = grammar.functions[int(_draw_uniform(state) * len(grammar.functions))]
            for _ in range(grammar.arities[codes[index]]):
                depths[top] = depth + 1
                top += 1
        index += 1
    return index + top, height


@kernel
def compute_heights(codes: Array, spans: Array, arities: Array, depths: Array, out: Array) -> None:
    """Set each tree's height. `depths` is scratch space, as long as `codes`."""
    for tree in range(len(spans)):
        out[tree] = _compute_height(codes, spans[tree, 0], spans[tree, 1], arities, depths)


@kernel
def grow_trees(
    min_height: int,
    max_height: int,
    fields: tuple[Any, ...],
    limits: tuple[int, int],
    state: Array,
    depths: Array,
    codes: Array,
    values: Array,
    spans: Array,
) -> int:
    """Fill `spans` with trees by ramped half-and-half. Return their end index.

    The end exceeds `len(codes)` if they do not fit. A tree that exceeds the (size, height) `limits`
    is drawn again, one level lower.
    """
    grammar = Grammar(*fields)
    index: Any = np.int64(0)  # With a literal 0, Numba would compile the helpers twice.
    for tree in range(len(spans)):
        low, high = min_height, max_height
        while True:
            end, height = _grow_tree(low, high, grammar, state, codes, values, index, depths)
            fits = end - index <= limits[0]
            if end > len(codes) and (fits or not height):
                return end
            if not height or (
                fits and _compute_height(codes, index, end, grammar.arities, depths) <= limits[1]
            ):
                break
            low, high = low if low < height else height - 1, height - 1
        spans[tree, 0], spans[tree, 1], index = index, end, end
    return index


@helper
def _copy_nodes(
    source: tuple[Array, Array], start: int, stop: int, out: tuple[Array, Array], index: int
) -> int:
    for i in range(stop - start):
        out[0][index + i], out[1][index + i] = source[0][start + i], source[1][start + i]
    return index + stop - start


@helper
def _draw_same_arity(code: int, grammar: Grammar, state: Array) -> int:
    """Return a random function with the arity of `code`, or `code` if there is none."""
    arity, count = _get_arity(code, grammar.arities), 0
    for i in range(len(grammar.functions)):
        if grammar.arities[grammar.functions[i]] == arity:
            count += 1
            code = grammar.functions[i] if _draw_uniform(state) * count < 1 else code
    return code


@helper
def _mutate_subtree(
    kind: int,
    source: tuple[Array, Array],
    first: int,
    end: int,
    grammar: Grammar,
    state: Array,
    depths: Array,
    out: tuple[Array, Array],
    index: int,
) -> int:
    """Write the replacement of the subtree from `first` to `end`, and return its end."""
    codes, values = out
    if kind == PRUNE:
        first, end = _draw_subtree(source[0], first, end, grammar.arities, state)
    elif kind == POINT:
        stop = _copy_nodes(source, first, end, out, index)
        if _get_arity(codes[index], grammar.arities):
            codes[index] = _draw_same_arity(codes[index], grammar, state)
        else:
            _write_leaf(grammar, state, codes, values, index)
        return stop
    elif kind == INSERT:
        codes[index] = grammar.functions[int(_draw_uniform(state) * len(grammar.functions))]
        arity, index = grammar.arities[codes[index]], index + 1
        subtree_argument = int(_draw_uniform(state) * arity)
        for argument in range(arity):
            _write_leaf(grammar, state, codes, values, index)
            index = (
                _copy_nodes(source, first, end, out, index)
                if argument == subtree_argument
                else index + 1
            )
        return index
    else:
        if kind == ADD_TERM:
            codes[index], codes[index + 1], codes[index + 2] = (
                grammar.add,
                grammar.mul,
                grammar.constant,
            )
            values[index + 2], index = 0.0, index + 3
        index = _grow_tree(
            np.int64(0), np.int64(MAX_NEW_HEIGHT), grammar, state, codes, values, index, depths
        )[0]
        first = first if kind == ADD_TERM else end
    return _copy_nodes(source, first, end, out, index)


@kernel
def edit_trees(
    source: tuple[Array, Array],
    spans: Array,
    kinds: Array,
    fields: tuple[Any, ...],
    limits: tuple[int, int],
    state: Array,
    depths: Array,
    out: tuple[Array, Array],
    out_spans: Array,
) -> int:
    """Write each tree to `out` with one subtree edited, or unchanged if that exceeds `limits`.

    `source` and `out` are (codes, values). To cross trees, each of the first half is paired with
    one of the second. Returns the end of the last tree.
    """
    subtrees, half = depths[: 2 * len(spans)], len(spans) // 2
    grammar, depths = Grammar(*fields), depths[len(subtrees) :]
    index: Any = np.int64(0)
    for tree in range(len(spans)):
        subtree = spans[tree, 0], spans[tree, 1]
        if kinds[tree] != ADD_TERM:
            subtree = _draw_subtree(source[0], subtree[0], subtree[1], grammar.arities, state)
        subtrees[2 * tree], subtrees[2 * tree + 1] = subtree
    for tree in range(len(spans)):
        start, stop, first, end = (
            spans[tree, 0],
            spans[tree, 1],
            subtrees[2 * tree],
            subtrees[2 * tree + 1],
        )
        last = _copy_nodes(source, start, first, out, index)
        if kinds[tree] == CROSS:
            partner = tree + half if tree < half else tree - half
            last = _copy_nodes(source, subtrees[2 * partner], subtrees[2 * partner + 1], out, last)
        else:
            last = _mutate_subtree(
                kinds[tree], source, first, end, grammar, state, depths, out, last
            )
        last = _copy_nodes(source, end, stop, out, last)
        size = last - index
        if size > limits[0] or (
            size > limits[1]
            and _compute_height(out[0], index, last, grammar.arities, depths) > limits[1]
        ):
            last = _copy_nodes(source, start, stop, out, index)
        out_spans[tree, 0], out_spans[tree, 1], index = index, last, last
    return index
