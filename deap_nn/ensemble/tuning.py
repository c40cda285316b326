"""Fitting the constants of several trees at a time, by damped Gauss-Newton steps."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from deap import gp

from deap_nn.ensemble.formula import Formula
from deap_nn.ensemble.table import PoolTable
from deap_nn.evolution.individuals import Individual
from deap_nn.evolution.packing import accept_packed, take_individuals
from deap_nn.networks.kernels.blas import single_threaded_blas
from deap_nn.support.checks import check_int
from deap_nn.trees.interpreter import CONSTANT
from deap_nn.trees.nodes import PrimitiveTable, create_constant
from deap_nn.trees.packed_population import PackedTreePopulation, encode_trees
from deap_nn.trees.programs import Programs, UserFunction


class _StepBudget(NamedTuple):
    """Limits for the Jacobian of one tree: on target values, and on node evaluations."""

    max_value_count: int
    max_operation_count: int


# During the search a rough fit suffices, since `tune_formula` refits the selected trees.
_SEARCH_BUDGET = _StepBudget(2500, 10**7)
_FINAL_BUDGET = _StepBudget(20_000, 2 * 10**8)
_FINAL_STEP_COUNT = 4
_MIN_VALUES_PER_CONSTANT = 10
_DAMPINGS = np.array([1e-9, 1e-5, 1e-2, 1.0])
# `mut_add_term` gives add(mul(0.0, term), tree): its weight is node 2 of at least 5.
_NEW_WEIGHT_INDEX = 2
_MIN_SIZE_WITH_NEW_TERM = 5


class _ConstantOptimizer:
    """Updates `programs.values` in place. `indices` has the constants' indices for each tree."""

    def __init__(
        self,
        programs: Programs,
        indices: list[np.ndarray],
        user_functions: Mapping[str, UserFunction],
        table: PoolTable,
    ) -> None:
        self.programs, self.user_functions, self.table = programs, user_functions, table
        self.counts = np.array(list(map(len, indices)))
        self.indices = np.concatenate(indices)
        self.tree_indices = np.arange(len(indices)).repeat(self.counts)
        self.offsets = self.indices - programs.spans[self.tree_indices, 0]
        # The mask of the constants in a zero-padded (trees, constants) matrix.
        self.mask = np.arange(self.counts.max()) < self.counts[:, None]

    def take_step(self) -> bool:
        """Update each tree with its best of `_DAMPINGS`, and return whether any tree improved."""
        programs = self.programs
        # Candidate 0 keeps the current constants.
        values = np.repeat(programs.values[None], 1 + len(_DAMPINGS), axis=0)
        values[1:, self.indices] -= self._compute_steps()
        offsets = np.arange(0, values.size, values.shape[1])[:, None, None]
        codes = np.concatenate([programs.codes] * len(values))
        candidates = Programs(codes, values.ravel(), (programs.spans + offsets).reshape(-1, 2))
        losses = self.table.tree_evaluator.compute_losses(candidates, self.user_functions)
        losses = losses.reshape(-1, len(programs))
        losses[0] -= 2e-9 * np.abs(losses[0])  # A gain within rounding error is no improvement.
        best = np.where(np.isfinite(losses), losses, np.inf).argmin(axis=0)
        programs.values[self.indices] = values[best[self.tree_indices], self.indices]
        return bool(best.any())

    def _compute_steps(self) -> np.ndarray:
        """Return the (dampings, constants) steps, from a finite-difference Jacobian."""
        tree_count, width = self.mask.shape
        deltas = 1e-6 * np.maximum(np.abs(self.programs.values[self.indices]), 1)
        # The trees themselves come first, then a perturbed copy for each constant.
        copies = self.programs.take(
            np.append(np.arange(tree_count), self.tree_indices)
        ).to_contiguous()
        copies.values[copies.spans[tree_count:, 0] + self.offsets] += deltas
        scores = self.table.tree_evaluator.compute_scores(copies, self.user_functions)
        hessians, gradients = np.zeros((tree_count, width, width)), np.zeros((tree_count, width, 1))
        start = tree_count
        for tree, count in enumerate(self.counts.tolist()):
            differences = scores[start : start + count]
            differences -= scores[tree]
            hessians[tree, :count, :count], gradients[tree, :count, 0] = (
                self.table.targets.normal_equations(differences, scores[tree])
            )
            start += count
        # The unknowns are in multiples of `deltas`, which avoids dividing every difference.
        diagonals = np.ones((tree_count, width))
        diagonals[self.mask] = 1e-12 * deltas**2
        diagonals += hessians.diagonal(axis1=1, axis2=2)
        damped = hessians + _DAMPINGS[:, None, None, None] * (np.eye(width) * diagonals[:, None])
        return np.linalg.solve(damped, gradients)[:, self.mask, 0] * deltas


def _tune_programs(
    programs: Programs,
    user_functions: Mapping[str, UserFunction],
    table: PoolTable,
    step_count: int,
    budget: _StepBudget,
) -> Programs:
    """Return a compact copy with fitted constants. A tree that exceeds `budget` is unchanged."""
    tuned = programs.to_contiguous()
    trees_by_value_count: dict[int, dict[int, np.ndarray]] = {}
    is_constant = tuned.codes == CONSTANT
    for tree, (start, stop) in enumerate(tuned.spans.tolist()):
        indices = start + is_constant[start:stop].nonzero()[0]
        value_count = budget.max_operation_count // ((stop - start) * max(len(indices), 1))
        if 0 < _MIN_VALUES_PER_CONSTANT * len(indices) <= value_count:
            value_count = min(value_count, budget.max_value_count)
            trees_by_value_count.setdefault(value_count, {})[tree] = indices
    with single_threaded_blas, np.errstate(under="ignore"):
        for value_count, group in trees_by_value_count.items():
            trees, sample = tuned.take(np.array(list(group))), table.subsample_rows(value_count)
            optimizer = _ConstantOptimizer(trees, list(group.values()), user_functions, sample)
            for _ in range(step_count):
                if not optimizer.take_step():
                    break
    return tuned


def tune_formula(formula: Formula, table: PoolTable) -> Formula:
    """Return `formula` with its constants fitted to `table`."""
    programs = Programs.from_tokens([formula.tokens], table.network_count, formula.own)
    tuned = _tune_programs(programs, formula.own, table, _FINAL_STEP_COUNT, _FINAL_BUDGET)
    return table.create_formula(tuned.to_tokens(0, table.network_count, formula.own), formula.own)


@accept_packed
def tune_constants(
    trees: Sequence[Individual], pset: gp.PrimitiveSet, table: PoolTable, n: int = 8, steps: int = 1
) -> Sequence[Individual]:
    """The toolbox's `improve`: fit the constants of `n` trees in place, and return all the trees.

    Trees that have just gained a term from `mut_add_term` have priority.
    """
    primitives = PrimitiveTable.from_pset(pset)
    programs = encode_trees(trees, primitives)
    weight_indices = programs.spans[:, 0] + _NEW_WEIGHT_INDEX
    has_new_term = programs.codes.take(weight_indices, mode="clip") == CONSTANT
    has_new_term &= programs.values.take(weight_indices, mode="clip") == 0
    has_new_term &= programs.sizes >= _MIN_SIZE_WITH_NEW_TERM
    selected = (~has_new_term).argsort(kind="stable")[: check_int("n", n, 0)]
    tuned = _tune_programs(
        programs.take(selected), primitives.user_functions, table, steps, _SEARCH_BUDGET
    )
    if isinstance(trees, PackedTreePopulation):
        order = np.arange(len(trees))
        order[selected] = np.arange(len(trees), len(trees) + len(selected))
        return trees.with_programs((trees.programs + tuned).take(order))
    for tree, old_span, new_span in zip(
        take_individuals(trees, selected), programs.spans[selected], tuned.spans, strict=True
    ):
        values = tuned.values[slice(*new_span)]
        for index in np.flatnonzero(values != programs.values[slice(*old_span)]).tolist():
            tree[index] = create_constant(values[index])
            del tree.fitness.values
    return list(trees)
