"""The fitness of a tree."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from deap import gp

from deap_nn.ensemble.formula import Formula
from deap_nn.ensemble.table import PoolTable, TreeEvaluator
from deap_nn.evolution.batching import BatchEvaluator
from deap_nn.evolution.individuals import Individual
from deap_nn.networks.losses import ABSOLUTE_ERROR
from deap_nn.networks.targets import Targets
from deap_nn.trees.nodes import PrimitiveTable, parse_tree
from deap_nn.trees.packed_population import encode_trees

# A worker's task computes this many scores (trees x rows x outputs), in some tens of milliseconds.
_SCORES_PER_TASK = 4_000_000
# From this row count on, fitness uses float32, which is 2 to 3 times as fast as float64.
_MIN_FLOAT32_ROWS = 5000


class FormulaFitness(BatchEvaluator):
    """Evaluates a generation of trees on a pool's outputs, in one call of the interpreter.

    The error is `Targets.error`. With `uses_percent_error`, the percent error replaces squared
    error. `with_size` adds the node count as a second objective.
    `table` has the rows outside `validation_mask`.
    """

    takes_packed = True

    def __init__(
        self,
        pset: gp.PrimitiveSet,
        table: PoolTable,
        validation_mask: np.ndarray,
        *,
        with_size: bool,
        uses_percent_error: bool,
    ) -> None:
        self.pset, self.table, self.validation_mask = pset, table, validation_mask
        self.with_size, self.uses_percent_error = with_size, uses_percent_error
        targets = table.targets
        # A task loads every column that its trees read, so a wide table gets larger tasks.
        min_batch_size = min(max(table.network_count // 5, 20), 100)
        self.batch_size = max(_SCORES_PER_TASK // targets.values.size, min_batch_size)
        if uses_percent_error and targets.loss.quadratic:
            targets = replace(
                targets, loss=ABSOLUTE_ERROR, weights=compute_percent_weights(targets)
            )
        else:
            targets = replace(targets, weights=targets.weights / targets.total_weight)
        dtype = np.float32 if len(table) >= _MIN_FLOAT32_ROWS else np.float64
        self.evaluator = TreeEvaluator(table, targets, dtype)

    def identity(self) -> object:
        objectives = self.with_size, self.uses_percent_error
        return self.table.source_data, self.validation_mask, objectives, list(self.pset.mapping)

    def evaluate_batch(self, individuals: Sequence[Individual]) -> np.ndarray:
        primitives = PrimitiveTable.from_pset(self.pset)
        programs = encode_trees(individuals, primitives)
        errors = self.evaluator.loss.error(
            self.evaluator.compute_losses(programs, primitives.user_functions)
        )
        return np.array([errors, programs.sizes]).T if self.with_size else errors

    def decode(self, tree: Individual) -> Formula:
        """Return a tree, or its text, as a `Formula`, which takes the pool's raw outputs."""
        primitives = PrimitiveTable.from_pset(self.pset)
        tree = parse_tree(tree, self.pset) if isinstance(tree, str) else tree
        formula = self.table.create_formula(primitives.to_tokens(tree), primitives.user_functions)
        return replace(formula, names=tuple(self.pset.arguments))


def compute_percent_weights(targets: Targets) -> np.ndarray:
    """Return the weights with which a sum of absolute errors is the paper's percent error."""
    span = np.ptp(targets.values, axis=0)
    return 100 * targets.weights / targets.weights.sum() / np.where(span > 0, span, 1)
