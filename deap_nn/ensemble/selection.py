"""Selecting formulas on validation rows.

Evolution finds formulas whose training error is below that of any blend, but whose test error is
usually higher. So the default is a blend, and another formula must be significantly better.
"""

from collections.abc import Sequence, Sized
from dataclasses import replace
from functools import cache, cached_property

import numpy as np
from deap import base

from deap_nn.data.folds import assign_folds
from deap_nn.ensemble.fitness import FormulaFitness
from deap_nn.ensemble.formula import Formula
from deap_nn.ensemble.regularized import RegularizedBlender, has_significant_gain
from deap_nn.ensemble.table import PoolTable
from deap_nn.ensemble.tuning import tune_formula
from deap_nn.evolution import Run
from deap_nn.evolution.batching import batch_map
from deap_nn.evolution.individuals import Individual
from deap_nn.evolution.pareto import find_nondominated
from deap_nn.support.deadline import Deadline
from deap_nn.trees.nodes import PrimitiveTable
from deap_nn.trees.programs import Token


def _find_pareto_front(trees: Sequence[Sized], errors: Sequence[float]) -> list[int]:
    """Return the indices of the trees that are nondominated in size and error, smallest first."""
    costs = np.column_stack([list(map(len, trees)), errors])
    return find_nondominated(costs).tolist() if len(costs) else []


def _filter_penalized(
    candidates: list[tuple[Token, ...]],
    fitness: FormulaFitness,
    toolbox: base.Toolbox,
    template: Individual,
) -> list[tuple[Token, ...]]:
    """Return the `candidates` for which `toolbox.evaluate` and `fitness` give the same error."""
    trees = [toolbox.clone(template) for _ in candidates]
    primitives = PrimitiveTable.from_pset(fitness.pset)
    for tree, tokens in zip(trees, candidates, strict=True):
        tree[0 : len(tree)] = primitives.to_nodes(tokens)
    results = zip(
        candidates, batch_map(toolbox.evaluate, trees), batch_map(fitness, trees), strict=True
    )
    return [tokens for tokens, actual, expected in results if actual[0] == expected[0]]


class FormulaSelector:
    """Splits `table` into training and validation rows, and implements the toolbox's `front`."""

    def __init__(
        self,
        table: PoolTable,
        validation_fraction: float,
        max_size: int | None,
        rng: np.random.Generator,
        deadline: Deadline,
    ) -> None:
        self.table, self.max_size, self.deadline = table, max_size, deadline
        self.blender = RegularizedBlender(table, int(rng.integers(2**32)), deadline)
        # With one fold per group, the first `held_out_count` folds are the requested fraction.
        held_out_count = int(validation_fraction * table.group_count)
        folds = assign_folds(table.group_count, table.groups, rng)
        self.validation_mask = mask = folds < held_out_count
        self.validation_table = table.take_rows(np.flatnonzero(mask)) if held_out_count else None
        self.training_table = table.take_rows(np.flatnonzero(~mask)) if held_out_count else table

    @cached_property
    def training_blends(self) -> list[tuple[Token, ...]]:
        """The regularized blend of the training rows, then successively sparser ones."""
        return self.blender.fit(self.training_table, self.max_size)

    def select_front(
        self, run: Run | Sequence[Individual], fitness: FormulaFitness, toolbox: base.Toolbox
    ) -> list[Formula]:
        """Return formulas of increasing size and decreasing error, and last the one to use.

        The last is selected by validation, so its training error may exceed its predecessor's.

        With validation rows, the formulas are the blends, and the evolved trees that are
        significantly better than the blend of their size. All are refitted on every row.

        That test uses the built-in error, so a formula whose error `toolbox.evaluate` changes, as
        a penalty does, is omitted. If no blend remains, the run's fitness values decide.
        """
        trees = (
            [*run.population, run.best, *(run.halloffame or [])] if isinstance(run, Run) else run
        )
        errors = [-tree.fitness.wvalues[0] for tree in trees]
        trees = [trees[index] for index in _find_pareto_front(trees, errors)]
        if self.validation_table is None:
            return list(map(fitness.decode, trees))
        primitives = PrimitiveTable.from_pset(fitness.pset)
        baselines, blends, candidates = (
            _filter_penalized(group, fitness, toolbox, trees[0])
            for group in (
                self.training_blends,
                self.blender.fit(self.table, self.max_size),
                list(map(primitives.to_tokens, trees)),
            )
        )
        if not (baselines and blends):
            return list(map(fitness.decode, trees))
        accepted, best = _test_trees(candidates, baselines, self.validation_table, primitives)
        # The selected formula is refitted first, in case the deadline passes.
        selected = self._refit(best, primitives) if best else self.table.create_formula(blends[0])
        smaller = [self.table.create_formula(tree) for tree in blends if len(tree) < selected.size]
        smaller += [self._refit(tree, primitives) for tree in accepted if len(tree) < selected.size]
        indices = _find_pareto_front([f.tokens for f in smaller], [f.error for f in smaller])
        front = [*(smaller[index] for index in indices), selected]
        return [replace(formula, names=tuple(fitness.pset.arguments)) for formula in front]

    def _refit(self, tokens: tuple[Token, ...], primitives: PrimitiveTable) -> Formula:
        formula = self.table.create_formula(tokens, primitives.user_functions)
        return formula if self.deadline.passed else tune_formula(formula, self.table)


@np.errstate(under="ignore")
def _test_trees(
    candidates: list[tuple[Token, ...]],
    baselines: list[tuple[Token, ...]],
    table: PoolTable,
    primitives: PrimitiveTable,
) -> tuple[list[tuple[Token, ...]], tuple[Token, ...] | None]:
    """Return the accepted `candidates`, and the best one that beats `baselines[0]` on `table`.

    A candidate is accepted if it beats that blend, or the largest baseline that is not larger.
    """

    @cache
    def compute_scores(tokens: tuple[Token, ...]) -> np.ndarray:
        return table.compute_scores(table.create_formula(tokens, primitives.user_functions))

    def has_gain(tokens: tuple[Token, ...], max_size: float) -> bool:
        baseline = next((blend for blend in baselines if len(blend) <= max_size), baselines[-1])
        return has_significant_gain(compute_scores(tokens), compute_scores(baseline), table)

    winners = [tree for tree in candidates if has_gain(tree, np.inf)]
    accepted = [tree for tree in candidates if tree in winners or has_gain(tree, len(tree))]
    best = min(winners, key=lambda tree: table.targets.error(compute_scores(tree)), default=None)
    return accepted, best
