"""Individuals and fitnesses that work with DEAP's tools.

They are module-level classes, because unpickling a `deap.creator` class creates a new class.
"""

import copy
import copyreg
from collections.abc import Iterator, MutableSequence, Sequence
from functools import cache
from itertools import islice
from typing import Any, Self

import numpy as np
from deap import base
from numpy.typing import ArrayLike, DTypeLike

Individual = Any
"""Anything with a DEAP `fitness`: one of ours, or an instance of a `creator` class."""

PENALTY = 1e100
"""Replaces a fitness that is not finite. In DEAP, NaN can win and infinity breaks NSGA-II."""


class Fitness(base.Fitness):
    """Base of our fitnesses: DEAP's, with a cheaper constructor and copy."""

    def __init__(self, values: Sequence[float] = ()) -> None:
        if len(values):
            self.values = values

    def __deepcopy__(self, memo: dict[int, Any] | None) -> Self:
        duplicate = object.__new__(type(self))
        duplicate.wvalues = self.wvalues
        return duplicate


class FitnessMin(Fitness):
    """One objective, minimised."""

    weights = (-1.0,)


class FitnessMax(Fitness):
    """One objective, maximised."""

    weights = (1.0,)


class FitnessErrorSize(Fitness):
    """Error, then size, both minimised."""

    weights = (-1.0, -1.0)


class _FitnessMetaclass(type):
    """The type of fitness classes that are created at run time. They pickle as their weights."""

    weights: tuple[float, ...]


@cache
def fitness_class(weights: tuple[float, ...]) -> type[Fitness]:
    """Return a fitness class with any weights. Unlike `creator`'s, it is safe to send to workers.

    >>> fitness_class((1.0, -1.0))((3, 2)).wvalues
    (3.0, -2.0)
    """
    if not weights or not all(0 < abs(weight) < np.inf for weight in weights):
        raise ValueError(f"weights must be one or more finite numbers other than 0; got {weights}.")
    attributes = {"weights": tuple(map(float, weights))}
    cls: Any = _FitnessMetaclass("WeightedFitness", (Fitness,), attributes)
    return cls


def _reduce_class(cls: _FitnessMetaclass) -> Any:
    return fitness_class, (cls.weights,)


copyreg.pickle(_FitnessMetaclass, _reduce_class)


class Genome:
    """A fixed-length mutable sequence of numbers, with a fitness.

    Unlike a NumPy array, it compares to one Boolean and its slices are copies, so `HallOfFame`
    and the slice crossovers work on it.

    Parameters
    ----------
    genes : array-like of shape (length,), or iterator
        Copied into the attribute `genes`, a NumPy array. Its dtype is widened if an assigned value
        requires it, so integer genes accept a Gaussian mutation.
    fitness : class, default FitnessMin
    """

    def __init__(self, genes: ArrayLike, fitness: type[base.Fitness] = FitnessMin) -> None:
        self.genes = np.array(list(genes) if isinstance(genes, Iterator) else genes)
        self.fitness = fitness()

    def __len__(self) -> int:
        return len(self.genes)

    def __iter__(self) -> Iterator[Any]:
        return iter(self.genes.tolist())

    def __getitem__(self, index: int | slice) -> Any:
        return self.genes[index].tolist()

    def __setitem__(self, index: int | slice, value: Any) -> None:
        if type(value) is not int and (dtype := self.genes.dtype).kind != "f":
            values = np.asarray(value)
            with np.errstate(invalid="ignore"):
                if values.dtype != dtype and (values.astype(dtype) != values).any():
                    self.genes = self.genes.astype(np.result_type(dtype, values))
        self.genes[index] = value

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> np.ndarray:
        return np.array(self.genes, dtype=dtype)

    def __eq__(self, other: object) -> bool:
        if isinstance(other, Genome):
            return len(self) == len(other) and bool((self.genes == other.genes).all())
        return isinstance(other, Sequence) and list(self) == list(other)

    def __deepcopy__(self, memo: dict[int, Any] | None) -> Self:
        duplicate = object.__new__(type(self))
        duplicate.genes = self.genes.copy()
        duplicate.fitness = self.fitness.__deepcopy__(memo)
        if len(self.__dict__) > 2:
            copy_attributes(self, duplicate, memo)
        return duplicate

    def __repr__(self) -> str:
        genes = np.array2string(self.genes, threshold=40, max_line_width=10**6, separator=", ")
        return f"{type(self).__name__}({genes})"


MutableSequence.register(Genome)


def is_individual(value: object) -> bool:
    """Return whether `value` has a DEAP fitness, which is all that DEAP asks of an individual."""
    return isinstance(getattr(value, "fitness", None), base.Fitness)


def copy_attributes(source: Individual, duplicate: Individual, memo: dict[int, Any] | None) -> None:
    """Deep-copy the attributes of `source` that `duplicate` lacks."""
    for name in source.__dict__.keys() - duplicate.__dict__.keys():
        setattr(duplicate, name, copy.deepcopy(source.__dict__[name], memo))


def clone(individual: Individual) -> Individual:
    """Return a deep copy, without `copy.deepcopy`'s overhead if the class has `__deepcopy__`."""
    try:
        copy_method = individual.__deepcopy__
    except AttributeError:
        return copy.deepcopy(individual)
    return copy_method({})


def replace_contents(container: Any, contents: Any) -> None:
    """Replace the contents in place, which preserves all references to `container`."""
    if isinstance(container, np.ndarray):
        container[...] = contents
    else:
        container.clear()
        (container.extend if isinstance(container, MutableSequence) else container.update)(contents)


def split_population(individuals: Sequence[Any], sizes: Sequence[int]) -> list[list[Any]]:
    """Return consecutive parts of `individuals` with the given `sizes`."""
    iterator = iter(individuals)
    return [list(islice(iterator, size)) for size in sizes]


def stack_genes(individuals: Sequence[Individual], dtype: DTypeLike | None = None) -> np.ndarray:
    """Return a new array of shape (individuals, length)."""
    rows = [member.genes if isinstance(member, Genome) else member for member in individuals]
    try:
        return np.array(rows, dtype=dtype)
    except ValueError as error:
        lengths = sorted({len(row) for row in rows})
        raise ValueError(
            f"Genomes must be sequences of numbers, all of one length; got lengths {lengths}."
        ) from error


def write_genes(individuals: Sequence[Individual], rows: np.ndarray) -> None:
    """Assign each row to its individual in place, which preserves the class and its attributes."""
    for individual, row in zip(individuals, rows, strict=True):
        if isinstance(individual, Genome):
            (individual.genes if row.dtype == individual.genes.dtype else individual)[:] = row
        else:
            for index, gene in enumerate(row.tolist()):
                individual[index] = gene
