"""Evaluation of individuals within a run's limits, and tracking of the best ones."""

import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from itertools import chain, zip_longest
from typing import Any

import numpy as np
from deap import base

from deap_nn.evolution.batching import (
    CURRENT_N_JOBS,
    BatchEvaluator,
    batch_map,
    replace_nonfinite,
    unwrap_alias,
)
from deap_nn.evolution.individuals import Genome, Individual
from deap_nn.evolution.packing import PackedPopulation
from deap_nn.evolution.pareto import (
    find_improving_rows,
    has_custom_dominance,
    has_front,
    select_nondominated,
    sort_by_pareto_rank,
)
from deap_nn.evolution.run import Run, StopRules
from deap_nn.support import deadline
from deap_nn.support.parallel import count_workers
from deap_nn.support.paths import PACKAGE_PREFIXES

# Under `max_time`, batches are sized so that the clock is read at about this interval.
_BATCH_SECONDS = 0.25
# The maximum size of `run.front` is the larger of _FRONT_SIZE and the population size.
_FRONT_SIZE = 200


class Evaluator:
    """Evaluates each new individual of a run once, and updates `best`, `front` and `halloffame`.

    Attributes
    ----------
    rules : StopRules
        The limits of the whole run.
    warn_on_noise : bool
        Whether to warn if a copy of the best genome gets other fitness values.
    is_truncated : bool
        Whether a limit has left part of the latest generation unevaluated.
    seconds_per_evaluation : float
        Measured on the latest batch.
    """

    def __init__(
        self, toolbox: base.Toolbox, run: Run, rules: StopRules, warn_on_noise: bool = False
    ) -> None:
        self.toolbox, self.run, self.rules = toolbox, run, rules
        function = unwrap_alias(toolbox.evaluate)[0]
        is_pure = isinstance(function, BatchEvaluator) and function.pure
        self.warn_on_noise = warn_on_noise and not is_pure
        self.is_truncated = False
        self.seconds_per_evaluation = 0.0
        self._start_time = deadline.read_clock()
        self._batch_size = 1

    @property
    def elapsed_seconds(self) -> float:
        return deadline.read_clock() - self._start_time

    @property
    def search_rules(self) -> StopRules:
        """The stop rules, minus the evaluations and time that are reserved for `finalize`."""
        return self.rules

    def evaluate_offspring(
        self, offspring: list[Individual], competing_parents: list[Individual]
    ) -> list[Individual | None]:
        """Return `offspring` in order, with a fitness, or None for each one beyond the budget."""
        pending = [child for child in offspring if not child.fitness.wvalues]
        if len(pending) < len(offspring):
            self.update_best([child for child in offspring if child.fitness.wvalues])
        evaluated: list[Individual | None] = []
        for batch in self.iter_batches(pending, self.rules):
            improved = self.improve(batch)
            for individual, values in zip(improved, self.map_fitness(improved), strict=True):
                individual.fitness.values = values
            if self.warn_on_noise and self.run.best is not None:
                self._check_repeatability(improved)
            self.update_best(improved)
            evaluated += improved
        self.is_truncated = len(evaluated) < len(pending)
        if len(evaluated) == len(offspring):
            return evaluated
        results = dict(zip_longest(map(id, pending), evaluated))
        return [results.get(id(child), child) for child in offspring]

    def evaluate_packed(self, offspring: PackedPopulation) -> PackedPopulation:
        """Return the evaluated `offspring`, in which those without a fitness must come first."""
        pending_count = int(np.count_nonzero(np.isnan(offspring.wvalues[:, 0])))
        evaluated, unchanged = offspring[:0], offspring[pending_count:]
        self._update_best_packed(unchanged)
        for batch in self.iter_batches(offspring[:pending_count], self.rules):
            improved = self.improve(batch)
            improved = improved.with_fitness_values(self.map_fitness(improved))
            self._update_best_packed(improved)
            evaluated += improved
        self.is_truncated = len(evaluated) < pending_count
        return evaluated + unchanged

    def reevaluate_run(self) -> None:
        """Replace the unverified fitness values of a migrated run, without counting evaluations."""
        run = self.run
        counters = run.evaluations, run.improved_at
        individuals = [run.best, *run.population, *run.front, *(run.halloffame or [])]
        for individual, values in zip(individuals, self.compute_fitness(individuals), strict=True):
            individual.fitness.values = values
        run.best, run.front = None, []
        if run.halloffame is not None:
            run.halloffame.clear()
        self.update_best(individuals)
        run.evaluations, run.improved_at = counters

    def compute_fitness(self, individuals: list[Individual]) -> list[Sequence[float]]:
        """Evaluate under identical conditions, ignoring `max_evaluations` and `max_time`."""
        return self.map_fitness(individuals)

    def iter_batches(self, items: Sequence[Any], rules: StopRules, cost: int = 1) -> Iterator[Any]:
        """Yield the items that `rules` allow, in batches that the caller must evaluate.

        An item takes `cost` evaluations. The last one may exceed `max_evaluations` by fewer.
        """
        if rules.max_evaluations is not None:
            remaining_evaluations = max(rules.max_evaluations - self.run.evaluations, 0)
            items = items[: math.ceil(remaining_evaluations / cost)]
        if rules.max_time is None:
            yield from [items] if items else []
            return
        while items and (self.run.best is None or self.elapsed_seconds < rules.max_time):
            size = max(self._batch_size, count_workers(CURRENT_N_JOBS.get()), cost) // cost
            batch, items = items[:size], items[size:]
            start_time = deadline.read_clock()
            yield batch
            count = len(batch) * cost
            affordable_count = (
                count * _BATCH_SECONDS / max(deadline.read_clock() - start_time, 1e-9)
            )
            self._batch_size = int(min(affordable_count, max(4 * count, self._batch_size)))

    def improve(self, individuals: Sequence[Individual]) -> Any:
        """Return `individuals` after the toolbox's local search, if it has one."""
        if not (individuals and hasattr(self.toolbox, "improve")):
            return individuals
        improved = self.toolbox.improve(individuals)
        return improved if isinstance(improved, PackedPopulation) else list(improved)

    def map_fitness(
        self, items: Sequence[Any], function: Callable[..., Any] | None = None
    ) -> list[Sequence[float]]:
        """Return finite fitness values from `toolbox.map` of `function`, by default `evaluate`."""
        toolbox, start_time = self.toolbox, deadline.read_clock()
        # DEAP's default `map` is the builtin, which would ignore `n_jobs`.
        use_workers = CURRENT_N_JOBS.get() not in (None, 1) and unwrap_alias(toolbox.map)[0] is map
        apply_map = batch_map if use_workers else toolbox.map
        results = list(apply_map(function or toolbox.evaluate, items))
        if len(results) != len(items):
            raise ValueError(f"map returned {len(results)} results for {len(items)} individuals.")
        self.run.evaluations += len(items)
        self.seconds_per_evaluation = (deadline.read_clock() - start_time) / len(items)
        if not _are_finite(results):
            results = list(map(replace_nonfinite, items, results, strict=True))
        weights = (items if isinstance(items, PackedPopulation) else items[0]).fitness.weights
        if len(results[0]) != len(weights):
            raise ValueError(
                f"evaluate returns {len(results[0])} objective(s), but the individuals' fitness "
                f"has the weights {weights}. On a deap_nn toolbox, call toolbox.set_objectives "
                "with 'min' or 'max' for each objective."
            )
        return results

    def update_best(self, individuals: list[Individual]) -> None:
        """Update `run.best`, `run.front` and `run.halloffame` with evaluated individuals."""
        if not individuals:
            return
        run = self.run
        key = run.get_sort_key(individuals[0])
        best = max(individuals, key=key)
        if has_front(best):
            if self.update_front(individuals):
                run.improved_at = run.generation + 1
            if has_custom_dominance(best):  # Under constraints, a dominated best is infeasible.
                best = run.best = max(run.front, key=key)
        if run.best is None or key(best) > key(run.best):
            run.best, run.improved_at = self.toolbox.clone(best), run.generation + 1
        if not has_front(best):
            run.front = [run.best]
        if run.halloffame is not None:
            run.halloffame.update(individuals)

    def update_front(self, individuals: list[Individual]) -> bool:
        """Update `run.front`, and return whether it grew or a member became dominated."""
        run = self.run
        previous_ids = set(map(id, run.front))
        front = select_nondominated([*run.front, *individuals])
        has_lost_member = not previous_ids <= set(map(id, front))
        if len(front) > (max_size := max(_FRONT_SIZE, len(run.population))):
            front = select_nondominated(sort_by_pareto_rank(front)[:max_size])
        run.front = [
            member if id(member) in previous_ids else self.toolbox.clone(member) for member in front
        ]
        return has_lost_member or len(front) > len(previous_ids)

    def _update_best_packed(self, individuals: PackedPopulation) -> None:
        # Unpacking is slow, and without a hall of fame only a candidate for the front matters.
        if individuals and self.run.halloffame is None:
            individuals = individuals.take(find_improving_rows(individuals.wvalues, self.run.front))
        if individuals:
            self.update_best(list(individuals))

    def _check_repeatability(self, individuals: list[Individual]) -> None:
        best = self.run.best
        for individual in individuals:
            # The tolerance allows for rounding that depends on the batch.
            if _has_equal_genes(individual, best) and not all(
                math.isclose(*pair, rel_tol=1e-6, abs_tol=1e-12)
                for pair in zip(individual.fitness.wvalues, best.fitness.wvalues, strict=True)
            ):
                self.warn_on_noise = False
                warnings.warn(
                    f"The fitness is noisy: evaluate returned {best.fitness.values} and "
                    f"{individual.fitness.values} for one genome, so run.best's fitness is biased. "
                    "Pass noise=True to average it over new evaluations, or noise=False to "
                    "silence this warning.",
                    skip_file_prefixes=PACKAGE_PREFIXES,
                )
                return

    def confirm_target(self) -> None:
        """Test after a generation whether `target` is met. An exact fitness needs no test."""

    def get_stop_reason(self) -> str | None:
        return self.rules.get_stop_reason(self.run, self.elapsed_seconds)

    def finalize(self) -> None:
        """Remove the selection bias from the fitness of `run.best`. An exact fitness has none."""

    def get_state(self) -> dict[str, Any] | None:
        """Return the state that a checkpoint must save."""
        return None

    def set_state(self, state: dict[str, Any]) -> None:
        """Restore the result of `get_state`."""


def _are_finite(results: list[Any]) -> bool:
    try:
        return all(map(math.isfinite, chain.from_iterable(results)))
    except TypeError:  # `replace_nonfinite` reports the invalid result.
        return False


def _has_equal_genes(first: Individual, second: Individual) -> bool:
    if type(first) is not type(second):
        return False
    if isinstance(first, Genome):
        first, second = first.genes, second.genes
    if isinstance(first, np.ndarray):
        return first.tobytes() == second.tobytes()
    try:
        return bool(first == second)
    except ValueError:  # Genes that are arrays do not compare to one Boolean.
        return False
