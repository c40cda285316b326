"""A population of trees as arrays, the form in which `evolve` selects, varies and evaluates it."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from deap_nn.evolution.individuals import Fitness, Individual
from deap_nn.evolution.packing import PackedPopulation, stack_weighted_values
from deap_nn.trees.nodes import Limits, PrimitiveTable, Tree
from deap_nn.trees.programs import Programs, take_rows
from deap_nn.trees.variation_kernels import compute_heights

# The arrays are compacted once their length exceeds _MAX_OVERHEAD times the trees' total size.
_MAX_OVERHEAD = 3


@dataclass(eq=False, repr=False)
class PackedTreePopulation(PackedPopulation):
    """Trees with no user-defined terminals or attributes, and with one fitness class."""

    programs: Programs
    wvalues: np.ndarray
    primitives: PrimitiveTable
    fitness: type[Fitness]

    @classmethod
    def from_trees(cls, trees: Sequence[Individual], primitives: PrimitiveTable) -> Self | None:
        """Pack evaluated `trees`, or return None if unpacking would not restore them exactly."""
        fitness = type(trees[0].fitness)
        is_packable = all(
            type(tree) is Tree
            and len(vars(tree)) == 1
            and type(tree.fitness) is fitness
            and tree.fitness.wvalues
            for tree in trees
        )
        if not (is_packable and issubclass(fitness, Fitness)) or primitives.user_terminals:
            return None
        if (programs := primitives.encode(trees)) is None:
            return None
        return cls(programs, stack_weighted_values(trees), primitives, fitness)

    def _with_arrays(self, programs: Programs, wvalues: np.ndarray) -> Self:
        return type(self)(programs, wvalues, self.primitives, self.fitness)

    def take(self, indices: np.ndarray | slice) -> Self:
        return self._with_arrays(self.programs.take(indices), take_rows(self.wvalues, indices))

    def with_programs(self, programs: Programs) -> Self:
        """Return a population of the unevaluated `programs`, with the same primitives."""
        return self._with_arrays(programs, np.full((len(programs), self.wvalues.shape[1]), np.nan))

    def __add__(self, other: Self) -> Self:
        if not (len(self) and len(other)):
            return self if len(self) else other
        programs = self.programs + other.programs
        if len(programs.codes) > _MAX_OVERHEAD * programs.sizes.sum():
            programs = programs.to_contiguous()
        return self._with_arrays(programs, np.concatenate([self.wvalues, other.wvalues]))

    def __iter__(self) -> Iterator[Tree]:
        trees = self.primitives.decode(self.programs.to_contiguous())
        for nodes, wvalues in zip(trees, self.wvalues.tolist(), strict=True):
            tree = Tree(nodes, self.fitness)
            if not math.isnan(wvalues[0]):
                tree.fitness.wvalues = tuple(wvalues)
            yield tree


def encode_trees(trees: Sequence[Individual], primitives: PrimitiveTable) -> Programs:
    """Return `trees` in the interpreter's form. User-defined terminals become constants."""
    if isinstance(trees, PackedTreePopulation) and trees.primitives.has_same_codes(primitives):
        return trees.programs
    trees = list(trees)
    return primitives.encode(trees) or Programs.from_tokens(
        list(map(primitives.to_tokens, trees)), len(primitives.inputs), primitives.user_functions
    )


def get_tree_sizes(trees: Sequence[Individual]) -> np.ndarray:
    """Return the number of nodes in each tree."""
    if isinstance(trees, PackedTreePopulation):
        return trees.programs.sizes
    return np.fromiter(map(len, trees), np.int64, len(trees))


def are_within_limits(trees: Sequence[Individual], limits: Limits) -> np.ndarray:
    """Return a mask of the `trees` that do not exceed `limits`."""
    if not isinstance(trees, PackedTreePopulation):
        return np.fromiter(map(limits.allow, trees), bool, len(trees))
    programs, (size, height) = trees.programs, limits.bounds
    heights = np.zeros(len(trees), np.int64)
    if limits.height is not None:
        arities, depths = trees.primitives.grammar.arities, np.empty_like(programs.codes)
        compute_heights(programs.codes, programs.spans, arities, depths, heights)
    return (programs.sizes <= size) & (heights <= height)
