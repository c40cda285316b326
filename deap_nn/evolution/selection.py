"""Selection that draws from a given generator, which DEAP's operators cannot."""

from collections.abc import Callable, Sequence

import numpy as np

from deap_nn.evolution.individuals import Individual
from deap_nn.evolution.packing import (
    PackedPopulation,
    accept_packed,
    concatenate_populations,
    take_individuals,
)
from deap_nn.evolution.toolbox import resolve_rng
from deap_nn.support.checks import check_int


def rank_by_fitness(individuals: Sequence[Individual]) -> np.ndarray:
    """Return the individuals' indices, the fittest first. The sort is stable."""
    if isinstance(individuals, PackedPopulation):
        return np.lexsort(-individuals.wvalues.T[::-1])
    keys = [individual.fitness.wvalues for individual in individuals]
    return np.array(sorted(range(len(keys)), key=keys.__getitem__, reverse=True), np.int64)


def sort_by_fitness(individuals: Sequence[Individual]) -> list[Individual]:
    """Return the individuals sorted by fitness. The sort is stable."""
    return take_individuals(individuals, rank_by_fitness(individuals))


@accept_packed
def sel_tournament(
    individuals: Sequence[Individual],
    k: int,
    tournsize: int = 3,
    *,
    rng: np.random.Generator | None = None,
) -> list[Individual]:
    """Return the winners of `k` tournaments, drawn with replacement. They are not copies."""
    shape = (check_int("k", k, 0), check_int("tournsize", tournsize))
    if not len(individuals):
        raise ValueError("A tournament needs at least one individual to select from.")
    winners = resolve_rng(rng).integers(len(individuals), size=shape).T.copy().min(axis=0)
    return take_individuals(individuals, rank_by_fitness(individuals)[winners])


@accept_packed
def survive_best(parents: Sequence[Individual], children: Sequence[Individual]) -> list[Individual]:
    """Return the best `len(parents)` of `parents` and `children`. Children win ties."""
    return sort_by_fitness(concatenate_populations(children, parents))[: len(parents)]


def survive_by(
    parents: Sequence[Individual],
    children: Sequence[Individual],
    select: Callable[[list[Individual], int], list[Individual]],
) -> list[Individual]:
    """Return the `parents` and `children` that `select`, such as `tools.selNSGA2`, chooses."""
    return select([*parents, *children], len(parents))
