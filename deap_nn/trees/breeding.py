"""Variation and survival for a generation of trees, which may be a list or packed."""

from collections.abc import Sequence
from typing import Any

import moocore
import numpy as np
from deap import base

from deap_nn.evolution.batching import is_packed_alias, unwrap_alias
from deap_nn.evolution.individuals import Individual, clone
from deap_nn.evolution.packing import (
    PackedPopulation,
    accept_packed,
    concatenate_populations,
    register_packer,
    stack_weighted_values,
    take_individuals,
)
from deap_nn.evolution.selection import rank_by_fitness
from deap_nn.evolution.toolbox import resolve_rng
from deap_nn.evolution.variation import apply_operator
from deap_nn.support.checks import check_real
from deap_nn.trees.nodes import Limits, PrimitiveTable
from deap_nn.trees.operators import NO_LIMITS
from deap_nn.trees.packed_population import PackedTreePopulation, are_within_limits, get_tree_sizes


def _pack_population(
    population: Sequence[Individual], toolbox: base.Toolbox, **_: Any
) -> PackedTreePopulation | None:
    """Pack `population`, or return None if an operator that `vary_trees` calls needs a list."""
    aliases = [getattr(toolbox, name, None) for name in ("select", "mate", "mutate")]
    if not all(map(is_packed_alias, aliases)) or unwrap_alias(toolbox.clone) != (clone, (), {}):
        return None
    # The packed codes must be those of the primitive set from which `mutate` draws nodes.
    if (pset := unwrap_alias(toolbox.mutate)[2].get("pset")) is None:
        return None
    primitives = PrimitiveTable.from_pset(pset)
    if isinstance(population, PackedTreePopulation):
        return population if population.primitives is primitives else None
    return PackedTreePopulation.from_trees(population, primitives)


def _clone_trees(trees: Sequence[Individual], toolbox: base.Toolbox) -> Any:
    # Packed trees are immutable, so they need no copy.
    return trees if isinstance(trees, PackedPopulation) else list(map(toolbox.clone, trees))


@register_packer(_pack_population)
def vary_trees(
    population: Sequence[Individual],
    toolbox: base.Toolbox,
    cxpb: float = 0.8,
    mutpb: float = 0.15,
    limits: Limits = NO_LIMITS,
    rng: np.random.Generator | None = None,
) -> list[Individual]:
    """Make each child from selected parents by crossover, by mutation, or else by copying.

    If a user-defined operator makes a child that exceeds `limits`, its parent is copied instead.
    """
    check_real(
        "cxpb + mutpb", check_real("cxpb", cxpb, 0, 1) + check_real("mutpb", mutpb, 0, 1), 0, 1
    )
    draws = resolve_rng(rng).random(len(population))
    crossover_count = np.count_nonzero(draws < cxpb)
    varied_count = np.count_nonzero(draws < cxpb + mutpb)
    parents = toolbox.select(population, len(population))
    children = _clone_trees(parents[:0], toolbox)
    if pair_count := (crossover_count + 1) // 2:
        # If crossover_count is odd, one more parent is used, and its child is discarded.
        partners = take_individuals(parents, np.arange(pair_count, 2 * pair_count) % len(parents))
        groups = _clone_trees(parents[:pair_count], toolbox), _clone_trees(partners, toolbox)
        children = concatenate_populations(*apply_operator(toolbox.mate, *groups))[:crossover_count]
    if varied_count > crossover_count:
        (mutants,) = apply_operator(
            toolbox.mutate, _clone_trees(parents[crossover_count:varied_count], toolbox)
        )
        children = concatenate_populations(children, mutants)
    if not isinstance(children, PackedPopulation):
        for child in children:
            del child.fitness.values
    copied = parents[varied_count:]
    if not (is_allowed := are_within_limits(children, limits)).all():
        children = take_individuals(children, is_allowed.nonzero()[0])
        copied = concatenate_populations(
            take_individuals(parents, (~is_allowed).nonzero()[0]), copied
        )
    return concatenate_populations(children, _clone_trees(copied, toolbox))


@accept_packed
def survive_elite(
    parents: Sequence[Individual], children: Sequence[Individual]
) -> list[Individual]:
    """The children survive, except that the best parent replaces the worst of them."""
    candidates = concatenate_populations(
        children, take_individuals(parents, rank_by_fitness(parents)[:1])
    )
    return take_individuals(candidates, rank_by_fitness(candidates)[: len(parents)])


@accept_packed
def survive_fronts(
    parents: Sequence[Individual], children: Sequence[Individual], parsimony: float = 2e-4
) -> list[Individual]:
    """Keep the leading Pareto fronts of error and size. Each node adds `parsimony` of the error."""
    candidates = concatenate_populations(parents, children)
    sizes, errors = get_tree_sizes(candidates), -stack_weighted_values(candidates)[:, 0]
    sizes = sizes.astype(np.min_scalar_type(sizes.max()))  # NumPy radix-sorts small integers.
    order = np.lexsort((sizes, errors + np.abs(errors) * parsimony * sizes))
    # With positions in `order` as errors, the copies of a tree fall into successive fronts.
    fronts = moocore.pareto_rank(np.column_stack([sizes[order], np.arange(len(order))]))
    return take_individuals(candidates, order[fronts.argsort(kind="stable")[: len(parents)]])
