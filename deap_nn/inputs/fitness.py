"""The fitness functions that score expression trees and lookup trees against residuals."""

from collections.abc import Sequence
from itertools import chain
from typing import Any

import numpy as np
from deap import gp

from deap_nn.evolution import BatchEvaluator
from deap_nn.evolution.individuals import Individual
from deap_nn.inputs.expressions import ARITHMETIC, fold_constants
from deap_nn.inputs.kernels import BIN_COUNT, evaluate_arithmetic, score_agreement, score_bins
from deap_nn.inputs.lookups import Key
from deap_nn.inputs.residuals import Residuals
from deap_nn.trees.interpreter import FIRST_INPUT
from deap_nn.trees.nodes import PrimitiveTable
from deap_nn.trees.packed_population import encode_trees
from deap_nn.trees.programs import CODES, Programs, Token, run_programs

# Bin edges are quantiles of the first _EDGE_SAMPLE_SIZE rows, which are in random order.
_EDGE_SAMPLE_SIZE = 128
_VALUES_PER_CALL = 2**16
# Each expression node and each lookup key costs a constant plus a fraction of the score.
_NODE_COST, _NODE_COST_FRACTION = 0.5, 0.02
_KEY_COST, _KEY_COST_FRACTION = 0.1, 0.13
# Normalized columns add coefficients to a tree, so raw columns are preferred if they reach
# _RAW_SCORE_FRACTION of the score.
_RAW_SCORE_FRACTION = 0.93
# These masks are indexed by node code. The last entry represents all columns.
_IS_ARITHMETIC = np.isin(range(FIRST_INPUT + 1), [FIRST_INPUT, *(CODES[f] for f in ARITHMETIC)])
_IS_ADDITIVE = np.isin(range(FIRST_INPUT + 1), [CODES["add"], CODES["sub"], CODES["gt"]])
_AGREEMENT_PRIOR_ROW_COUNT = 3.0
# Combination codes are renumbered once their range exceeds _MAX_DIRECT_CODES.
_MAX_DIRECT_CODES = 2**15


class InputFitness(BatchEvaluator):
    """The base of the fitness functions. `arguments` are the caller's data, for `identity`."""

    min_score: float
    """The typical score of pure noise. Lower scores are rejected without a permutation test."""

    def __init__(self, pset: gp.PrimitiveSet, residuals: Residuals, arguments: object) -> None:
        self.pset, self.residuals, self.arguments = pset, residuals, arguments

    def identity(self) -> object:
        return self.arguments, list(self.pset.mapping)

    def evaluate_batch(self, individuals: Sequence[Individual]) -> np.ndarray:
        raise NotImplementedError

    def compute_threshold(self, null_score: float) -> float:
        """Return a derived input's minimum score. `null_score` is the best on permuted data."""
        raise NotImplementedError

    def compute_steps(self, tree: Individual) -> np.ndarray:
        """Return the (rows, outputs) changes of the model's scores that `tree` predicts."""
        raise NotImplementedError

    def to_spec(self, tree: Individual) -> list[Any]:
        """Return `tree` as JSON-compatible data that refers to the columns of `features.X`."""
        raise NotImplementedError


class ExpressionFitness(InputFitness):
    """The chi-square statistic of the residuals in the quantile bins of an expression.

    Bins make no assumption about the shape of the effect. Each entry of `magnitudes` is a divisor
    for each column of `table`, or None for raw columns. A tree is scored under the best entry.
    """

    min_score = 25.0
    takes_packed = True

    def __init__(
        self,
        pset: gp.PrimitiveSet,
        residuals: Residuals,
        arguments: object,
        table: np.ndarray,
        columns: np.ndarray,
        magnitudes: Sequence[np.ndarray | None],
    ) -> None:
        super().__init__(pset, residuals, arguments)
        self.columns, self.magnitudes = columns, magnitudes
        self.tables = [
            np.ascontiguousarray((table if divisors is None else table / divisors).T)
            for divisors in magnitudes
        ]

    def compute_threshold(self, null_score: float) -> float:
        # With many rows, an effect can be significant and still too small to justify an input.
        return max(1.3 * null_score + 10, 0.004 * len(self.residuals))

    def evaluate_batch(self, individuals: Sequence[Individual]) -> np.ndarray:
        programs = encode_trees(individuals, PrimitiveTable.from_pset(self.pset)).to_contiguous()
        scores = self._score_all_tables(programs).max(axis=0)
        scores -= (_NODE_COST + _NODE_COST_FRACTION * np.abs(scores)) * programs.sizes
        # A function of one column scores 0, because that column is already an input.
        columns, starts = programs.codes - FIRST_INPUT, programs.spans[:, 0]
        columns = np.where((columns >= 0) & (columns < len(self.columns)), columns, np.nan)
        has_two_columns = np.fmin.reduceat(columns, starts) < np.fmax.reduceat(columns, starts)
        return np.where(has_two_columns, scores, 0.0)

    def compute_steps(self, tree: Individual) -> np.ndarray:
        programs = encode_trees([tree], PrimitiveTable.from_pset(self.pset))
        table = self.tables[self._score_all_tables(programs).argmax()]
        return self.residuals.compute_steps(self._score_table(programs, table)[1], 1)

    def to_spec(self, tree: Individual) -> list[Token]:
        primitives = PrimitiveTable.from_pset(self.pset)
        tokens = primitives.to_tokens(tree)
        table_index = self._score_all_tables(encode_trees([tree], primitives)).argmax()
        if (divisors := self.magnitudes[int(table_index)]) is not None:
            subtrees = (
                ("mul", float(1 / divisors[token]), token) if isinstance(token, int) else (token,)
                for token in tokens
            )
            tokens = fold_constants(chain.from_iterable(subtrees))[1]
        return [int(self.columns[token]) if isinstance(token, int) else token for token in tokens]

    def _score_all_tables(self, programs: Programs) -> np.ndarray:
        """Return the (tables, trees) scores of contiguous `programs`; -inf if not eligible."""
        scores = np.full((len(self.tables), len(programs)), -np.inf)
        scores[0] = self._score_table(programs, self.tables[0])[0]
        for index, table in enumerate(self.tables[1:], 1):
            # The order of products and quotients of columns is the same in every table.
            is_additive = _IS_ADDITIVE.take(programs.codes, mode="clip")
            trees = np.flatnonzero(np.logical_or.reduceat(is_additive, programs.spans[:, 0]))
            score = self._score_table(programs.take(trees).to_contiguous(), table)[0]
            is_better = _RAW_SCORE_FRACTION * score > np.maximum(scores[0, trees], 0)
            scores[index, trees[is_better]] = score[is_better]
        return scores

    def _score_table(self, programs: Programs, table: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the scores of contiguous `programs`, and each row's bin under the last one."""
        codes, sizes, row_count = programs.codes, programs.sizes, table.shape[1]
        is_arithmetic = _IS_ARITHMETIC.take(codes, mode="clip") & (codes < FIRST_INPUT + len(table))
        is_compiled = np.logical_and.reduceat(is_arithmetic, programs.spans[:, 0]) & (sizes > 1)
        # The kernel skips an empty span, and `run_programs` evaluates that tree instead.
        spans = programs.spans * is_compiled[:, None]
        scores, bins = np.empty(len(programs)), np.empty(row_count, np.int32)
        batch_size, max_size = max(_VALUES_PER_CALL // row_count, 1), sizes.max(initial=1)
        workspace = np.empty((max_size, row_count)), np.empty(max_size, np.int64)
        buffer = np.empty((min(batch_size, len(programs)), row_count))
        edge_ranks = np.arange(1, BIN_COUNT) * min(row_count, _EDGE_SAMPLE_SIZE) // BIN_COUNT
        for start in range(0, len(programs), batch_size):
            batch, values = slice(start, start + batch_size), buffer[: len(programs) - start]
            evaluate_arithmetic(codes, spans[batch], table, *workspace, values)
            if len(others := np.flatnonzero(~is_compiled[batch])):
                functions = PrimitiveTable.from_pset(self.pset).user_functions
                trees = programs.take(start + others)
                values[others] = run_programs(trees, functions, table[None])[:, 0]
            edges = np.sort(values[:, :_EDGE_SAMPLE_SIZE], axis=1).take(edge_ranks, axis=1)
            # A frequent value, such as a - b = 0 for equal columns, gets a separate bin.
            is_repeated = edges[:, :-1] == edges[:, 1:]
            np.nextafter(edges[:, :-1], -np.inf, out=edges[:, :-1], where=is_repeated)
            score_bins(values, edges, self.residuals.moments, bins, scores[batch])
        return scores, bins


class LookupFitness(InputFitness):
    """The z-score of the correlation between the residuals of rows that have equal key values.

    No row is paired with itself, so more combinations do not raise the score of noise. `codes` has
    the result of `Key.encode` for each of `keys`.
    """

    min_score = 3.0

    def __init__(
        self,
        pset: gp.PrimitiveSet,
        residuals: Residuals,
        arguments: object,
        keys: list[Key],
        codes: np.ndarray,
    ) -> None:
        super().__init__(pset, residuals, arguments)
        self.keys, self.codes = keys, codes
        self._score_cache: dict[tuple[int, ...], float] = {}

    def compute_threshold(self, null_score: float) -> float:
        return max(1.3 * null_score + 1.5, 4.0)

    def evaluate_batch(self, individuals: Sequence[Individual]) -> np.ndarray:
        key_sets, moments = self._get_key_indices(individuals), self.residuals.moments
        sums = np.zeros((max(_MAX_DIRECT_CODES, len(moments)), 2 * moments.shape[1] + 1))
        seen_codes = np.empty(len(moments), np.int64)
        for keys in set(key_sets) - self._score_cache.keys():
            codes = self._combine_codes(keys)
            score = score_agreement(codes, moments, _AGREEMENT_PRIOR_ROW_COUNT, sums, seen_codes)
            key_cost = _KEY_COST + _KEY_COST_FRACTION * abs(score)
            self._score_cache[keys] = score - key_cost * len(keys)
        return np.array([self._score_cache[keys] for keys in key_sets])

    def compute_steps(self, tree: Individual) -> np.ndarray:
        codes = self._combine_codes(*self._get_key_indices([tree]))
        return self.residuals.compute_steps(codes, self.residuals.select_prior_row_count(codes))

    def to_spec(self, tree: Individual) -> list[list[int]]:
        return [list(self.keys[index].columns) for index in self._get_key_indices([tree])[0]]

    def _get_key_indices(self, trees: Sequence[Individual]) -> list[tuple[int, ...]]:
        indices = PrimitiveTable.from_pset(self.pset).indices
        return [
            tuple(sorted({indices[node.name] for node in tree if not node.arity})) for tree in trees
        ]

    def _combine_codes(self, key_indices: Sequence[int]) -> np.ndarray:
        codes, code_count = np.zeros(len(self.residuals), np.int64), 1
        for index in key_indices:
            radix = len(self.keys[index].values) + 1
            codes, code_count = codes * radix + self.codes[index], code_count * radix
            if code_count > _MAX_DIRECT_CODES:
                codes, code_count = np.unique(codes, return_inverse=True)[1], len(codes)
        return codes
