"""Growth and variation of trees. Unlike DEAP's operators, these take a generator, `rng`.

Each operator has a batch form, which edits a whole generation in one call of a kernel. The form
that DEAP calls is a batch of one tree.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from deap import base, gp

from deap_nn.evolution.individuals import Individual
from deap_nn.evolution.packing import concatenate_populations, register_batch_form
from deap_nn.evolution.toolbox import call_repeatedly, resolve_rng
from deap_nn.support.checks import check_int
from deap_nn.trees import variation_kernels
from deap_nn.trees.nodes import (
    MAX_TREE_HEIGHT,
    MAX_TREE_SIZE,
    Limits,
    Node,
    PrimitiveTable,
    Tree,
    create_function_set,
)
from deap_nn.trees.packed_population import PackedTreePopulation
from deap_nn.trees.programs import Programs
from deap_nn.trees.variation_kernels import ADD_TERM, CROSS, POINT, PRUNE, SUBTREE

NO_LIMITS = Limits()

# Crossover creates no nodes, so its primitive set is arbitrary.
_CROSSOVER_PSET = create_function_set(1, ["add"], "x")
_CROSSOVER_KINDS = np.full(2, CROSS)
_INITIAL_NODES_PER_TREE = 64
# The node count of all trees that are grown in one call, which takes about 1 GB of memory.
_MAX_TOTAL_SIZE = 2**24


def _draw_kernel_state(rng: np.random.Generator | None) -> np.ndarray:
    return resolve_rng(rng).bit_generator.random_raw(1)


def _grow_batch(
    n: int,
    pset: gp.PrimitiveSet,
    min_: int = 2,
    max_: int = 4,
    type_: Any = None,
    *,
    limits: Limits = NO_LIMITS,
    rng: np.random.Generator | None = None,
) -> list[list[Node]]:
    check_int("The population size", n, 0, _MAX_TOTAL_SIZE)
    heights = check_int("min_", min_, 0), check_int("max_", max_, min_, MAX_TREE_HEIGHT)
    primitives = PrimitiveTable.from_pset(pset)
    state = _draw_kernel_state(rng)
    capacity = _INITIAL_NODES_PER_TREE * (n + 1)
    grammar, spans = tuple(primitives.grammar), np.zeros((n, 2), np.int64)
    max_capacity = min(n * MAX_TREE_SIZE, _MAX_TOTAL_SIZE)
    while True:
        capacity = min(capacity, max_capacity)
        codes, values = np.empty(capacity, np.int64), np.zeros(capacity)
        depths = np.empty(capacity + primitives.max_arity, np.int64)
        settings = grammar, limits.bounds, state.copy(), depths
        end = variation_kernels.grow_trees(*heights, *settings, codes, values, spans)
        programs = Programs(codes[:end], values[:end], spans)
        if end > capacity == max_capacity or programs.sizes.max(initial=0) > MAX_TREE_SIZE:
            raise ValueError(
                f"A tree may have at most {MAX_TREE_SIZE:,} nodes, and a population "
                f"{_MAX_TOTAL_SIZE:,}; lower max_={max_} or the population size {n}."
            )
        if end <= capacity:
            return primitives.decode(programs)
        capacity *= 4


@register_batch_form(_grow_batch)
def gen_ramped(
    pset: gp.PrimitiveSet,
    min_: int = 2,
    max_: int = 4,
    type_: Any = None,
    *,
    limits: Limits = NO_LIMITS,
    rng: np.random.Generator | None = None,
) -> list[Node]:
    """Return a random tree's nodes by ramped half-and-half: `gp.genHalfAndHalf` with a generator.

    A tree that exceeds `limits` is drawn again, one level lower.
    """
    return _grow_batch(1, pset, min_, max_, limits=limits, rng=rng)[0]


def _create_random_trees(n: int, toolbox: base.Toolbox) -> list[Tree]:
    return [Tree(nodes, toolbox.pset.fitness) for nodes in call_repeatedly(toolbox.expr, n)]


@register_batch_form(_create_random_trees)
def create_random_tree(toolbox: base.Toolbox) -> Tree:
    """Return a tree from the toolbox's `expr`, with the fitness of its `pset`."""
    return _create_random_trees(1, toolbox)[0]


def _edit_programs(
    programs: Programs,
    n_nodes: int,
    kinds: np.ndarray,
    primitives: PrimitiveTable,
    limits: Limits,
    rng: np.random.Generator | None,
) -> Programs:
    # A child has at most the nodes of two parents, or of one and a new term.
    max_term_size = 3 + (1 + primitives.max_arity) ** variation_kernels.MAX_NEW_HEIGHT
    capacity, spans = 2 * n_nodes + max_term_size * len(kinds), np.empty_like(programs.spans)
    out = np.empty(capacity, np.int64), np.empty(capacity)
    depths = np.empty(capacity + spans.size, np.int64)
    source, settings = (programs.codes, programs.values), (limits.bounds, _draw_kernel_state(rng))
    end = variation_kernels.edit_trees(
        source, programs.spans, kinds, tuple(primitives.grammar), *settings, depths, out, spans
    )
    return Programs(out[0][:end], out[1][:end], spans)


def apply_edits(
    trees: Sequence[Individual],
    kinds: np.ndarray,
    pset: gp.PrimitiveSet,
    limits: Limits,
    rng: np.random.Generator | None,
) -> Sequence[Individual]:
    """Apply the edit `kinds[i]` to `trees[i]`: in place for a list, and in a copy if packed."""
    if isinstance(trees, PackedTreePopulation):
        n_nodes = int(trees.programs.sizes.sum())
        return trees.with_programs(
            _edit_programs(trees.programs, n_nodes, kinds, trees.primitives, limits, rng)
        )
    if not all(trees):
        raise ValueError("A tree must have at least one node.")
    # Only arities matter here, so the trees may be of any primitive set.
    nodes: list[Node] = []
    bounds, primitives = [], PrimitiveTable.from_pset(pset)
    for tree in trees:
        bounds += [len(nodes), len(nodes) + len(tree)]
        nodes += tree
    codes = np.array([~node.arity for node in nodes], np.int64)
    spans = np.array(bounds, np.int64).reshape(-1, 2)
    programs = Programs(codes, np.arange(0.0, len(nodes)), spans)
    children = primitives.decode(
        _edit_programs(programs, len(nodes), kinds, primitives, limits, rng), nodes
    )
    for tree, child in zip(trees, children, strict=True):
        # Bypass `PrimitiveTree.__setitem__`, which would traverse the nodes to validate them.
        list.__setitem__(tree, slice(None), child)
    return trees


def _cross_batch(
    first_parents: Sequence[Individual],
    second_parents: Sequence[Individual],
    limits: Limits = NO_LIMITS,
    rng: np.random.Generator | None = None,
) -> tuple[Sequence[Individual], Sequence[Individual]]:
    n = len(first_parents)
    children = apply_edits(
        concatenate_populations(first_parents, second_parents),
        _CROSSOVER_KINDS.repeat(n),
        _CROSSOVER_PSET,
        limits,
        rng,
    )
    return children[:n], children[n:]


@register_batch_form(_cross_batch)
def cx_subtree(
    first: Individual,
    second: Individual,
    limits: Limits = NO_LIMITS,
    rng: np.random.Generator | None = None,
) -> tuple[Individual, Individual]:
    """Exchange a random subtree of each, in place. An edit that exceeds `limits` is undone."""
    _cross_batch([first], [second], limits, rng)
    return first, second


def _mutate_batch(
    choices: np.ndarray,
    trees: Sequence[Individual],
    pset: gp.PrimitiveSet,
    limits: Limits = NO_LIMITS,
    rng: np.random.Generator | None = None,
) -> tuple[Sequence[Individual]]:
    """Apply to each tree a kind of edit that is drawn from `choices`."""
    rng = resolve_rng(rng)
    kinds = choices.take((rng.random(len(trees)) * len(choices)).astype(np.int64))
    return (apply_edits(trees, kinds, pset, limits, rng),)


_mut_subtree_batch = partial(_mutate_batch, np.array([SUBTREE]))
_mut_point_batch = partial(_mutate_batch, np.array([POINT]))
_mut_prune_batch = partial(_mutate_batch, np.array([PRUNE]))
_mut_add_term_batch = partial(_mutate_batch, np.array([ADD_TERM]))
_mut_mixed_batch = partial(_mutate_batch, np.array([SUBTREE, POINT, PRUNE, ADD_TERM]))


@register_batch_form(_mut_subtree_batch)
def mut_subtree(
    tree: Individual,
    pset: gp.PrimitiveSet,
    limits: Limits = NO_LIMITS,
    rng: np.random.Generator | None = None,
) -> tuple[Individual]:
    """Replace a random subtree by a new one of height 0 to 2, in place."""
    _mut_subtree_batch([tree], pset, limits, rng)
    return (tree,)


@register_batch_form(_mut_point_batch)
def mut_point(
    tree: Individual,
    pset: gp.PrimitiveSet,
    limits: Limits = NO_LIMITS,
    rng: np.random.Generator | None = None,
) -> tuple[Individual]:
    """Replace one node by another of the same arity, in place."""
    _mut_point_batch([tree], pset, limits, rng)
    return (tree,)


@register_batch_form(_mut_prune_batch)
def mut_prune(
    tree: Individual,
    pset: gp.PrimitiveSet,
    limits: Limits = NO_LIMITS,
    rng: np.random.Generator | None = None,
) -> tuple[Individual]:
    """Replace a random subtree by one of its own subtrees, in place."""
    _mut_prune_batch([tree], pset, limits, rng)
    return (tree,)


@register_batch_form(_mut_add_term_batch)
def mut_add_term(
    tree: Individual,
    pset: gp.PrimitiveSet,
    limits: Limits = NO_LIMITS,
    rng: np.random.Generator | None = None,
) -> tuple[Individual]:
    """Turn the tree into `0 * term + tree`, in place. Tuning then finds the new term's weight."""
    _mut_add_term_batch([tree], pset, limits, rng)
    return (tree,)


@register_batch_form(_mut_mixed_batch)
def mut_mixed(
    tree: Individual,
    pset: gp.PrimitiveSet,
    limits: Limits = NO_LIMITS,
    rng: np.random.Generator | None = None,
) -> tuple[Individual]:
    """Apply one of `mut_subtree`, `mut_point`, `mut_prune` and `mut_add_term`."""
    _mut_mixed_batch([tree], pset, limits, rng)
    return (tree,)
