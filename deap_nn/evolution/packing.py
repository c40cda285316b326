"""Populations that are stored as arrays, and the operators that process a batch of individuals.

A Python object for each individual costs more than evaluating a small tree, so `evolve` keeps a
population packed for as long as every alias that it calls accepts that form.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import partial, update_wrapper
from itertools import chain
from typing import Any, Self, cast

import numpy as np

from deap_nn.evolution.individuals import Fitness, Individual


class PackedPopulation(Sequence[Individual]):
    """A population as arrays. Reading an individual from it creates a new object each time.

    Attributes
    ----------
    wvalues : ndarray of shape (individuals, objectives)
        The weighted fitness values; NaN where there are none yet.
    fitness : class
        The class of every individual's fitness.
    """

    wvalues: np.ndarray
    fitness: type[Fitness]

    def take(self, indices: np.ndarray | slice) -> Self:
        """Return these individuals, still packed."""
        raise NotImplementedError

    def with_fitness_values(self, values: Sequence[Sequence[float]]) -> Self:
        """Return the same individuals, with these fitness values."""
        result, matrix = self.take(slice(None)), np.fromiter(chain.from_iterable(values), float)
        result.wvalues = matrix.reshape(self.wvalues.shape) * self.fitness.weights
        return result

    def __add__(self, other: Self) -> Self:
        raise NotImplementedError

    def __iter__(self) -> Iterator[Individual]:
        raise NotImplementedError

    def __len__(self) -> int:
        return len(self.wvalues)

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, slice):
            return self.take(index)
        return next(iter(self.take(np.array([index]))))


def take_individuals(individuals: Sequence[Individual], indices: np.ndarray) -> Any:
    """Return the individuals at these indices: packed if they were, or else as a list."""
    if isinstance(individuals, PackedPopulation):
        return individuals.take(indices)
    return [individuals[index] for index in indices.tolist()]


def concatenate_populations(first: Sequence[Individual], second: Sequence[Individual]) -> Any:
    """Return both populations as one: packed if both were, or else as a list."""
    if isinstance(first, PackedPopulation) and isinstance(second, PackedPopulation):
        return first + second
    return [*first, *second]


def stack_weighted_values(individuals: Sequence[Individual]) -> np.ndarray:
    """Return the (individuals, objectives) fitness values, weighted so that larger is better."""
    if isinstance(individuals, PackedPopulation):
        return individuals.wvalues
    if not all(rows := [individual.fitness.wvalues for individual in individuals]):
        raise ValueError("Individuals must be evaluated before they are compared.")
    return np.fromiter(chain.from_iterable(rows), float).reshape(len(individuals), -1)


class BatchOperator:
    """An operator that is called like any function, and has a form for many individuals at once.

    The batch form must never bypass a user's decorator. A decorator copies an
    operator's attributes, but not its type.

    Attributes
    ----------
    batch_form : callable
        Takes the operator's keywords. That of `mate` or `mutate` takes a population for each
        individual and returns as many; that of `individual` or `expr` takes the number to create.
    """

    # In slots, since `Toolbox.register` copies `__dict__` to the alias, which must still pickle.
    __slots__ = ("__dict__", "__wrapped__", "batch_form")
    __wrapped__: Callable[..., Any]

    def __init__(self, function: Callable[..., Any], batch_form: Callable[..., Any]) -> None:
        update_wrapper(self, function, ("__module__", "__name__", "__doc__"))
        self.batch_form = batch_form

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.__wrapped__(*args, **kwargs)

    def __reduce__(self) -> str:
        return self.__wrapped__.__qualname__  # It is pickled by name, as a function is.

    def __repr__(self) -> str:
        return repr(self.__wrapped__)


class PackingVariation(BatchOperator):
    """A `vary` that can pack its individuals.

    Attributes
    ----------
    pack : callable
        Takes what `vary` takes. Returns the population packed, or None if `vary` needs a list.
    """

    __slots__ = ("pack",)

    def __init__(
        self, function: Callable[..., Any], pack: Callable[..., PackedPopulation | None]
    ) -> None:
        super().__init__(function, function)
        self.pack = pack


def register_batch_form[Function](batch_form: Callable[..., Any]) -> Callable[[Function], Function]:
    """Declare that `batch_form` does an operator's work for many individuals."""
    return cast(Any, partial(BatchOperator, batch_form=batch_form))


def accept_packed[Function: Callable[..., Any]](function: Function) -> Function:
    """Declare that an operator on populations takes packed ones too, and then returns one."""
    return register_batch_form(function)(function)


def register_packer[Function](
    pack: Callable[..., PackedPopulation | None],
) -> Callable[[Function], Function]:
    """Declare that a `vary` takes the packed populations that `pack` makes."""
    return cast(Any, partial(PackingVariation, pack=pack))
