"""A pool's outputs and their targets, in the form that every combiner reads."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from deap_nn.ensemble.formula import Formula, check_pool_outputs
from deap_nn.networks.kernels.callbacks import raise_callback_error
from deap_nn.networks.kernels.losses import allocate_loss_scratch
from deap_nn.networks.kernels.products import allocate_aligned
from deap_nn.networks.losses import Loss
from deap_nn.networks.targets import Targets, Task
from deap_nn.support.checks import check_choice, check_groups
from deap_nn.support.rows import encode_groups
from deap_nn.trees.interpreter import accumulate_program_losses
from deap_nn.trees.programs import (
    UNBOUNDED,
    Programs,
    Token,
    UserFunction,
    build_kernel_arguments,
    from_blocks,
    is_affine,
    run_programs,
    to_blocks,
)

# Outputs are standardized in chunks of this many values, which fit the CPU cache.
_CHUNK_SIZE = 2**15
_IDENTITY_PROGRAM = Programs.from_tokens([[0]], 1, {})


@dataclass(frozen=True, eq=False)
class PoolTable:
    """Standardized outputs and targets.

    Attributes
    ----------
    scores : ndarray of shape (networks, rows, outputs)
        The standardized scores.
    targets : Targets
    template : Formula
        Has the scaling and the limits of all formulas for this table.
    groups : ndarray of shape (rows,)
        Group indices from 0. Rows of one group are not independent, so no split separates them.
    source_data : tuple
        The caller's validated `outputs` and `y`, with all rows, for a checkpoint's fingerprint.
    """

    scores: np.ndarray
    targets: Targets
    template: Formula
    groups: np.ndarray
    source_data: tuple[np.ndarray, Targets]

    @classmethod
    def from_outputs(
        cls,
        outputs: ArrayLike,
        y: ArrayLike | Targets,
        task: Task = "regression",
        sample_weight: ArrayLike | None = None,
        votes: bool = False,
        loss: str | Loss | None = None,
        groups: ArrayLike | None = None,
    ) -> Self:
        """Validate and standardize the arguments of `ensemble.toolbox`."""
        check_choice("task", task, ("regression", "classification"))
        scores = check_pool_outputs(outputs)
        row_count, network_count, output_count = scores.shape
        targets = Targets.of(y, row_count, task, sample_weight, loss)
        if output_count != targets.n_outputs:
            raise ValueError(
                f"outputs must have shape (rows, networks, {targets.n_outputs}), a score for each "
                f"class or column of y; got {np.shape(outputs)}."
            )
        check_groups(groups, row_count)
        template = replace(Formula.for_targets(targets, network_count), votes=votes)
        standardized = np.empty((network_count, row_count, output_count))
        step = max(_CHUNK_SIZE // scores[0].size, 16)
        for rows in (slice(start, start + step) for start in range(0, row_count, step)):
            standardized[:, rows] = template.standardise(scores[rows]).transpose(1, 0, 2)
        ranges = np.column_stack([standardized.min(axis=(1, 2)), standardized.max(axis=(1, 2))])
        return cls(
            standardized,
            targets.standardised(),
            replace(template, member_ranges=ranges),
            np.arange(row_count) if groups is None else encode_groups(groups),
            (scores, targets),
        )

    def __len__(self) -> int:
        return len(self.targets)

    @property
    def network_count(self) -> int:
        return len(self.scores)

    @property
    def group_count(self) -> int:
        return int(self.groups.max()) + 1

    def take_rows(self, rows: np.ndarray) -> Self:
        return replace(
            self,
            scores=self.scores.take(rows, axis=1),
            targets=self.targets.take(rows),
            groups=encode_groups(self.groups[rows]),
        )

    def take_networks(self, indices: np.ndarray) -> Self:
        """Return the networks at the sorted `indices`, for fitting weights but not formulas."""
        return (
            self if len(indices) == len(self.scores) else replace(self, scores=self.scores[indices])
        )

    def subsample_rows(self, max_value_count: int) -> Self:
        """Return evenly spaced rows, with at most about `max_value_count` scores per network."""
        stride = -(-self.targets.values.size // max_value_count)
        if stride > 1 and stride not in self._subsamples_by_stride:
            self._subsamples_by_stride[stride] = self.take_rows(np.arange(0, len(self), stride))
        return self._subsamples_by_stride.get(stride, self)

    @cached_property
    def _subsamples_by_stride(self) -> dict[int, Self]:
        # `tune_constants` requests the same subsample in every generation.
        return {}

    @cached_property
    def tree_evaluator(self) -> TreeEvaluator:
        return TreeEvaluator(self, self.targets)

    @np.errstate(under="ignore")
    def create_formula(
        self, tokens: Sequence[Token], user_functions: Mapping[str, UserFunction] | None = None
    ) -> Formula:
        """Return `tokens` as a formula on raw outputs, with its error on this table."""
        called = {name: item for name, item in (user_functions or {}).items() if name in tokens}
        formula = replace(self.template, tokens=tuple(tokens), own=called)
        values = self._compute_tree_values(formula)  # Validates the tree's syntax.
        if is_affine(tokens, called):
            formula = replace(formula, limits=UNBOUNDED, member_ranges=None)
        return replace(formula, error=self.targets.error(values.clip(*formula.limits)))

    def compute_scores(self, formula: Formula) -> np.ndarray:
        """Return the standardized (rows, outputs) scores of a result of `create_formula`."""
        # This table's rows lie within `member_ranges`, where the limits are constant.
        return self._compute_tree_values(formula).clip(*formula.limits)

    def _compute_tree_values(self, formula: Formula) -> np.ndarray:
        return formula.tree_values(self.scores[list(formula.members)].transpose(1, 0, 2))


class TreeEvaluator:
    """Runs many trees on `table` in one call of the interpreter, in the precision `dtype`.

    Results are clipped as the trees' formulas would clip them. `targets` supplies the loss.
    """

    def __init__(self, table: PoolTable, targets: Targets, dtype: DTypeLike = np.float64) -> None:
        self.loss = targets.loss
        self.shape = targets.values.shape
        self.limits = table.template.limits
        self.blocks = to_blocks(table.scores.transpose(1, 0, 2), dtype)
        self.target_blocks, self.weight_blocks = (
            to_blocks(array[:, None], dtype)[:, 0] for array in (targets.values, targets.weights)
        )

    def compute_scores(
        self, programs: Programs, user_functions: Mapping[str, UserFunction]
    ) -> np.ndarray:
        """Return the standardized scores, of shape (trees, rows, outputs)."""
        values = run_programs(programs, user_functions, self.blocks, self.limits)
        return from_blocks(values, *self.shape)

    def compute_losses(
        self, programs: Programs, user_functions: Mapping[str, UserFunction]
    ) -> np.ndarray:
        """Return each tree's weighted sum of losses."""
        if not user_functions:
            return self._run_kernel(programs, self.blocks)
        needs_numpy = programs.has_user_function(self.blocks.shape[1])
        losses = np.empty(len(programs))
        compiled = programs.take(np.flatnonzero(~needs_numpy))
        losses[~needs_numpy] = self._run_kernel(compiled, self.blocks)
        for index in np.flatnonzero(needs_numpy).tolist():
            tree = programs.take(slice(index, index + 1))
            values = run_programs(tree, user_functions, self.blocks, self.limits)
            [losses[index]] = self._run_kernel(_IDENTITY_PROGRAM, values[0][:, None])
        return losses

    def _run_kernel(self, programs: Programs, blocks: np.ndarray) -> np.ndarray:
        block_size, output_count, losses = blocks.shape[2], self.shape[1], np.zeros(len(programs))
        accumulate_program_losses(
            *build_kernel_arguments(programs, blocks, self.limits),
            self.target_blocks,
            self.weight_blocks,
            self.loss.code,
            allocate_aligned((block_size,), blocks.dtype),
            allocate_loss_scratch(
                self.loss.code, output_count, block_size // output_count, blocks.dtype
            ),
            losses,
        )
        raise_callback_error()
        return losses
