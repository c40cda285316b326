"""Pareto fronts, and the crowding distance of NSGA-II (Deb et al. 2002)."""

from collections.abc import Sequence

import moocore
import numpy as np
from deap import base

from deap_nn.evolution.individuals import Individual
from deap_nn.evolution.packing import stack_weighted_values

MAX_OBJECTIVES = 20
"""With more objectives, almost no individual dominates another, so no front is maintained."""


def find_nondominated(costs: np.ndarray) -> np.ndarray:
    """Return the indices of the nondominated rows of `costs`, whose columns are minimized.

    The indices are in lexicographic order of the rows. Of equal rows, only the first is included.

    >>> find_nondominated(np.array([[2, 1], [2, 2], [1, 3], [2, 1]])).tolist()
    [2, 0]
    """
    return _sort_distinct(costs, np.flatnonzero(moocore.is_nondominated(costs, keep_weakly=True)))


def select_nondominated(individuals: Sequence[Individual]) -> list[Individual]:
    """Apply `find_nondominated` to the fitness values, honoring an overridden `dominates`."""
    costs = -stack_weighted_values(individuals)
    if has_custom_dominance(individuals[0]):
        indices = _sort_distinct(costs, np.flatnonzero(_compute_ranks(individuals, costs) == 0))
    else:
        indices = find_nondominated(costs)
    return [individuals[index] for index in indices.tolist()]


def find_improving_rows(wvalues: np.ndarray, front: Sequence[Individual]) -> np.ndarray:
    """Return the indices of the `wvalues` that exceed every member of `front` in some objective."""
    candidates, members = wvalues.T[:, None, :], stack_weighted_values(front).T[:, :, None]
    return np.greater(candidates, members, order="C").any(axis=0).all(axis=0).nonzero()[0]


def has_front(individual: Individual) -> bool:
    """Return whether a run maintains a Pareto front for this individual's objective count."""
    return 1 < len(individual.fitness.weights) <= MAX_OBJECTIVES


def has_custom_dominance(individual: Individual) -> bool:
    return type(individual.fitness).dominates is not base.Fitness.dominates


def sort_by_pareto_rank(individuals: Sequence[Individual]) -> list[Individual]:
    """Sort by front, and then by descending crowding distance. Duplicate fitnesses come last."""
    costs = -stack_weighted_values(individuals)
    distinct = np.sort(np.unique(costs, axis=0, return_index=True)[1])
    ranks, distances = np.full(len(costs), np.inf), np.zeros(len(costs))
    ranks[distinct] = _compute_ranks([individuals[i] for i in distinct.tolist()], costs[distinct])
    distances[distinct] = _compute_crowding(costs[distinct], ranks[distinct])
    return [individuals[index] for index in np.lexsort((-distances, ranks)).tolist()]


def survive_pareto(
    parents: Sequence[Individual], children: Sequence[Individual]
) -> list[Individual]:
    """Return `len(parents)` individuals from the leading fronts of `parents` and `children`.

    This is NSGA-II's survival, except that an individual with a duplicate fitness ranks last.
    """
    return sort_by_pareto_rank([*children, *parents])[: len(parents)]


def assign_crowding(individuals: Sequence[Individual]) -> None:
    """Set each fitness's `crowding_dist`, which `tools.selTournamentDCD` reads."""
    costs = -stack_weighted_values(individuals)
    distances = _compute_crowding(costs, _compute_ranks(individuals, costs))
    for individual, distance in zip(individuals, distances.tolist(), strict=True):
        individual.fitness.crowding_dist = distance


def _sort_distinct(costs: np.ndarray, indices: np.ndarray) -> np.ndarray:
    indices = indices[np.lexsort(costs[indices].T[::-1])]
    is_first = np.ones(len(indices), bool)
    is_first[1:] = (costs[indices[1:]] != costs[indices[:-1]]).any(axis=1)
    return indices[is_first]


def _compute_ranks(individuals: Sequence[Individual], costs: np.ndarray) -> np.ndarray:
    """Return the index of each individual's front, starting from 0."""
    if not has_custom_dominance(individuals[0]):
        return moocore.pareto_rank(costs)
    fitnesses = [individual.fitness for individual in individuals]
    dominates = np.array([[a.dominates(b) for b in fitnesses] for a in fitnesses], dtype=bool)
    ranks, is_unranked = np.zeros(len(costs), int), np.ones(len(costs), bool)
    # The loop also ends if only cycles of dominance remain.
    while ((is_dominated := is_unranked & dominates[is_unranked].any(axis=0)) != is_unranked).any():
        ranks += is_dominated
        is_unranked = is_dominated
    return ranks


@np.errstate(under="ignore")
def _compute_crowding(costs: np.ndarray, ranks: np.ndarray) -> np.ndarray:
    distances = np.zeros(len(costs))
    for column in costs.T:
        order = np.lexsort((column, ranks))
        values, starts = column[order], np.flatnonzero(np.diff(ranks[order], prepend=-1))
        ends = np.append(starts[1:], len(order)) - 1
        spans = np.repeat(values[ends] - values[starts], ends - starts + 1)
        differences = np.roll(values, -1) - np.roll(values, 1)
        differences[starts] = differences[ends] = 0
        differences /= np.where(spans > 0, spans, np.inf)
        differences[starts] = differences[ends] = np.inf
        distances[order] += differences
    return distances
