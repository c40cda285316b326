"""The state of a run, and its stop rules."""

import sys
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from operator import attrgetter
from typing import Any

from deap import base, tools

from deap_nn.evolution.individuals import Individual, split_population
from deap_nn.support.checks import check_int, check_real
from deap_nn.support.rich_output import render_rich_output

UNLIMITED = sys.maxsize
"""The `generations` of a run that another limit ends."""

MAX_POPULATION_SIZE = 1_000_000
"""The limit on `population_size` and on `offspring`, each multiplied by the number of islands."""

_FITNESS, _WEIGHTED_VALUES = attrgetter("fitness"), attrgetter("fitness.wvalues")


def _sum_weighted_values(individual: Individual) -> tuple[float]:
    return (sum(individual.fitness.wvalues),)


@dataclass(repr=False, eq=False)
class Run:
    """The state of a run: what `evolve` returns, and what its callbacks see.

    Attributes
    ----------
    best : individual
        A copy of the best individual ever evaluated. Under noise, it is the winner of the final
        test, and its fitness is its mean on new seeds; until then, the latest generation's best.
    standard_error : float or None
        Of that mean. None if there was no final test.
    front : list
        With 2 to 20 objectives, copies of the individuals that no other has dominated, limited to
        200 or the population's size. They are sorted by the first objective. Otherwise `[best]`.
    population : list
    islands : list of lists
        The population, island by island.
    rank_by : {"first", "total"}
        Whether `best` is the best in the first objective, or in the weighted total of all.
    logbook : deap.tools.Logbook
        One record per generation: `gen`, `nevals`, `best` (the `score` of the best so
        far), `loss` (the same, as a decreasing value), `seconds` since the start, and your stats.
    halloffame : deap.tools.HallOfFame or None
    generation : int
        The last generation that was logged; the first population is generation 0.
    evaluations : int
    improved_at : int
        The generation in which `best` was found, or `front` last improved.
    stop_reason : str or None
        "target", "generations", "max_evaluations", "stall", "max_time", "callback", "degenerate"
        (a strategy failed numerically, as CMA-ES does after convergence), "interrupted" or "error";
        None during the run.
    """

    best: Individual = None
    population: list[Individual] = field(default_factory=list)
    logbook: tools.Logbook = field(default_factory=tools.Logbook)
    halloffame: Any = None
    generation: int = -1
    evaluations: int = 0
    improved_at: int = 0
    stop_reason: str | None = None
    standard_error: float | None = None
    rank_by: str = "first"
    front: list[Individual] = field(default_factory=list)
    island_sizes: list[int] = field(default_factory=list)

    @property
    def islands(self) -> list[list[Individual]]:
        # A callback may have resized the population, so a single island ignores `island_sizes`.
        if len(self.island_sizes) > 1:
            return split_population(self.population, self.island_sizes)
        return [self.population]

    @property
    def rank_key(self) -> Callable[[Individual], tuple[float, ...]]:
        """The function that this run compares individuals by. Larger is better."""
        return _sum_weighted_values if self.rank_by == "total" else _WEIGHTED_VALUES

    def get_sort_key(self, individual: Individual) -> Callable[[Individual], Any]:
        """Return `rank_key`, or the fitness itself if its class overrides DEAP's comparisons."""
        cls = type(individual.fitness)
        is_standard = cls.__lt__ is base.Fitness.__lt__ and cls.__le__ is base.Fitness.__le__
        return self.rank_key if is_standard or self.rank_by == "total" else _FITNESS

    def key_of(self, wvalues: tuple[float, ...]) -> tuple[float, ...]:
        """Return the `rank_key` of an individual with these weighted values."""
        return (sum(wvalues),) if self.rank_by == "total" else wvalues

    def score(self, individual: Individual) -> float:
        """Return the number that is logged as `best`: the first objective, or the total."""
        return self.rank_key(individual)[0] / individual.fitness.weights[0]

    def reached(self, target: float | None) -> bool:
        """Return whether `best` is at least as good as `target`."""
        weight = self.best.fitness.weights[0]
        return target is not None and self.rank_key(self.best)[0] >= target * weight

    def __repr__(self) -> str:
        values = self.best.fitness.values if self.best is not None else ()
        text = ", ".join(f"{value:.6g}" for value in values)
        if values and self.rank_by == "total":
            text = f"{self.score(self.best):.6g} in total"
        error = "" if self.standard_error is None else f" ± {self.standard_error:.2g}"
        return (
            f"Run(best fitness ({text}){error}, "
            f"{self.generation} generations, {self.evaluations} evaluations, "
            f"stop_reason={self.stop_reason!r})"
        )

    def _repr_html_(self) -> str | None:
        return render_rich_output(self)


def check_population_size(name: str, size: Any, island_count: int = 1) -> None:
    if check_int(name, size, 1, MAX_POPULATION_SIZE) * island_count > MAX_POPULATION_SIZE:
        raise ValueError(
            f"{name} times islands must be at most {MAX_POPULATION_SIZE}; "
            f"got {size} times {island_count}."
        )


def check_budget(population_size: Any, generations: Any, max_time: Any) -> None:
    """Check the three settings that `evolve` and the estimators share. Each may be None."""
    if population_size is not None:
        check_population_size("population_size", population_size)
    if generations is not None:
        check_int("generations", generations, 0)
    if max_time is not None:
        check_real("max_time", max_time, 0)


@dataclass(frozen=True)
class StopRules:
    """The limits of a run. None disables a limit."""

    generations: int
    max_evaluations: int | None
    target: float | None
    stall: int | None
    max_time: float | None

    def __post_init__(self) -> None:
        check_budget(None, self.generations, self.max_time)
        for name in ("max_evaluations", "stall"):
            if getattr(self, name) is not None:
                check_int(name, getattr(self, name))
        if self.target is not None:
            check_real("target", self.target)

    def reserve_budget(self, evaluations: int, seconds: float) -> StopRules:
        """Return these rules with `evaluations` and `seconds` subtracted from the budget."""
        rules = self
        if self.max_evaluations is not None:
            rules = replace(rules, max_evaluations=max(self.max_evaluations - evaluations, 1))
        if self.max_time is not None:
            rules = replace(rules, max_time=max(self.max_time - seconds, 0))
        return rules

    def is_exhausted(self, run: Run, seconds: float) -> bool:
        """Return whether `max_time` or `max_evaluations` is reached."""
        if self.max_time is not None and seconds >= self.max_time:
            return True
        return self.max_evaluations is not None and run.evaluations >= self.max_evaluations

    def get_stop_reason(self, run: Run, seconds: float) -> str | None:
        """Return the name of the first rule that `run` has met."""
        if run.reached(self.target):
            return "target"
        if self.max_time is not None and seconds >= self.max_time:
            return "max_time"
        if run.generation >= self.generations:
            return "generations"
        if self.max_evaluations is not None and run.evaluations >= self.max_evaluations:
            return "max_evaluations"
        if self.stall is not None and run.generation - run.improved_at >= self.stall:
            return "stall"
        return None
