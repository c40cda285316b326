"""The variation and survival steps of a generation, for populations and for strategies."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from deap import base

from deap_nn.evolution.batching import (
    batch_map,
    find_unbound_parameter,
    is_packed_alias,
    unwrap_alias,
)
from deap_nn.evolution.individuals import Individual, is_individual
from deap_nn.evolution.packing import PackedPopulation, PackingVariation
from deap_nn.evolution.pareto import assign_crowding, has_front, sort_by_pareto_rank
from deap_nn.evolution.run import Run, check_population_size
from deap_nn.evolution.toolbox import Defaults, get_rng
from deap_nn.evolution.variation import breed, select_parents

_DEFAULT_CXPB, _DEFAULT_MUTPB = 0.7, 1.0
_NSGA_CXPB = 0.9
# In a smaller population, a tournament often returns every individual by chance.
_MIN_PERMUTATION_SIZE = 4


def is_strategy_toolbox(toolbox: base.Toolbox) -> bool:
    """Return whether `evolve` runs the toolbox's `generate` and `update`, which have state."""
    return hasattr(toolbox, "generate") and not hasattr(toolbox, "vary")


class Scheme:
    """The steps of a generation other than evaluation. A subclass validates its settings.

    Attributes
    ----------
    requested_size : int or None
        The `population_size` argument of `evolve`.
    is_degenerate : bool
        Whether a numerical failure prevents further generations.
    """

    is_degenerate = False

    def __init__(
        self, toolbox: base.Toolbox, settings: Defaults, run: Run, requested_size: int | None
    ) -> None:
        self.toolbox, self.settings, self.run = toolbox, settings, run
        self.requested_size = requested_size

    @property
    def parents_compete(self) -> bool:
        """Whether parents may survive the current generation."""
        return False

    def check_toolbox(self, needs_population: bool) -> None:
        """Raise ValueError if an alias is missing, or overrides a setting."""
        raise NotImplementedError

    def create_population(self) -> list[Individual]:
        raise NotImplementedError

    def pack(self, parents: Sequence[Individual]) -> PackedPopulation | None:
        """Return `parents` as arrays, if every alias of a generation accepts that form."""
        return None

    def vary(self, parents: list[Individual]) -> list[Individual]:
        raise NotImplementedError

    def survive(
        self, parents: list[Individual], offspring: list[Individual], is_truncated: bool
    ) -> list[Individual]:
        """Return the next population. `is_truncated` means that some offspring are missing."""
        raise NotImplementedError

    def sort_individuals(self, individuals: Sequence[Individual]) -> list[Individual]:
        """Return `individuals` from best to worst: by Pareto rank if there is a front."""
        if has_front(individuals[0]):
            return sort_by_pareto_rank(individuals)
        return sorted(individuals, key=self.run.get_sort_key(individuals[0]), reverse=True)

    def _check_aliases(self, aliases: list[str]) -> None:
        if missing := [alias for alias in aliases if not hasattr(self.toolbox, alias)]:
            raise ValueError(f"toolbox lacks {', '.join(missing)}: add with toolbox.register.")

    def _reject_overridden(self, alias: str, names: list[str]) -> None:
        for name in names:
            if hasattr(self.toolbox, alias) and getattr(self.settings, name) is not None:
                raise ValueError(
                    f"{name} would have no effect, because the toolbox registers {alias}. Set it "
                    f"where that alias is registered, or call toolbox.unregister({alias!r})."
                )


class StrategyScheme(Scheme):
    """Runs `generate` and `update` of a strategy that maintains a distribution, such as CMA-ES."""

    def check_toolbox(self, needs_population: bool) -> None:
        self._reject_overridden("generate", ["cxpb", "mutpb", "offspring", "survival", "islands"])
        self._check_aliases(["evaluate", "update"])

    def create_population(self) -> list[Individual]:
        population, size = self.vary([]), self.requested_size
        if size not in (None, len(population)) and not self._get_size_argument():
            raise ValueError(
                f"population_size={size} would have no effect, because the toolbox's generate "
                f"returns {len(population)} individuals. Omit it, and set the size in the "
                f"strategy, as in cma.Strategy(..., lambda_={size})."
            )
        return population

    def vary(self, parents: list[Individual]) -> list[Individual]:
        offspring = list(self._call_strategy(self.toolbox.generate, **self._get_size_argument()))
        if parents and offspring and all(map(_has_nonfinite_genes, offspring)):
            self.is_degenerate = True
        # As in `eaGenerateUpdate`, all are evaluated: a changed copy may have its parent's values.
        for child in filter(is_individual, offspring):
            if child.fitness.wvalues:
                del child.fitness.values
        return offspring

    def survive(
        self, parents: list[Individual], offspring: list[Individual], is_truncated: bool
    ) -> list[Individual]:
        # A strategy may require a complete generation.
        if offspring and not is_truncated:
            self._call_strategy(self.toolbox.update, offspring)
        return offspring or parents

    def _call_strategy(self, alias: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        try:
            # After convergence, rounding makes a covariance matrix indefinite, and then NaN.
            with np.errstate(all="ignore"):
                return alias(*args, **kwargs)
        except np.linalg.LinAlgError, OverflowError:
            if self.run.generation < 0:  # A failure before any update is an error in the strategy.
                raise
            self.is_degenerate = True
            return []

    def _get_size_argument(self) -> dict[str, int]:
        if self.requested_size and find_unbound_parameter(self.toolbox.generate, "population_size"):
            return {"population_size": self.requested_size}
        return {}


class PopulationScheme(Scheme):
    """Runs the toolbox's `vary` and `survive`, or in their absence those of a standard GA.

    Attributes
    ----------
    select_chooses_survivors : bool
        Whether `select(population, len(population))` returns every individual, as `selNSGA2`,
        `selNSGA3` and `selSPEA2` do. Such an operator cannot prefer a parent.
    """

    select_chooses_survivors = False
    # The last `select` that omitted a parent. If it later returns all of them, that is chance.
    _resampling_select: Callable[..., Any] | None = None

    @property
    def parents_compete(self) -> bool:
        if hasattr(self.toolbox, "survive"):
            return True
        if self.settings.survival is not None:
            return self.settings.survival == "plus"
        # Lexicase selection depends on specialists, which survival by total error would remove.
        return self.run.rank_by != "total" or self.select_chooses_survivors

    def check_toolbox(self, needs_population: bool) -> None:
        toolbox = self.toolbox
        self._reject_overridden("vary", ["cxpb", "mutpb", "offspring"])
        self._reject_overridden("survive", ["survival"])
        has_strategy = hasattr(toolbox, "generate") and hasattr(toolbox, "update")
        if has_strategy and not getattr(toolbox, "generate_mirrors_vary", False):
            raise ValueError(
                "generate and update would have no effect, because the toolbox registers vary. "
                "Call toolbox.unregister('vary') to run them, or toolbox.unregister('generate') "
                "to run vary. If they implement one algorithm, set toolbox.generate_mirrors_vary."
            )
        aliases = ["evaluate", "population"] if needs_population else ["evaluate"]
        if not hasattr(toolbox, "vary"):
            rates = {"select": 1, "mate": self.settings.cxpb, "mutate": self.settings.mutpb}
            aliases += [alias for alias, rate in rates.items() if rate != 0]
        self._check_aliases(aliases)

    def create_population(self) -> list[Individual]:
        registered_size = unwrap_alias(self.toolbox.population)[2].get(
            "n", self.settings.population_size
        )
        size = self.requested_size or registered_size
        check_population_size("population_size", size, self.settings.island_model.count)
        return list(self.toolbox.population(n=size))

    def pack(self, parents: Sequence[Individual]) -> PackedPopulation | None:
        aliases = vars(self.toolbox)
        vary, args, kwargs = unwrap_alias(aliases.get("vary", map))
        if (
            not isinstance(vary, PackingVariation)
            or unwrap_alias(self.toolbox.map)[0] is not batch_map
        ):
            return None
        names = ["evaluate", "survive", *(["improve"] if "improve" in aliases else [])]
        if args or not all(is_packed_alias(aliases.get(name)) for name in names):
            return None
        return vary.pack(parents, **kwargs)

    def vary(self, parents: list[Individual]) -> list[Individual]:
        toolbox = self.toolbox
        has_both_steps = hasattr(toolbox, "vary") and hasattr(toolbox, "survive")
        # `survive` assigns NSGA-II's distances, but the initial population has not been through it.
        may_lack_distances = has_front(parents[0]) and not (has_both_steps and self.run.generation)
        if may_lack_distances and not all("crowding_dist" in vars(p.fitness) for p in parents):
            assign_crowding(parents)
        if not hasattr(toolbox, "vary"):
            return self._create_offspring(parents)
        is_multiobjective = len(parents[0].fitness.weights) > 1
        if is_multiobjective and not has_both_steps and hasattr(toolbox, "select"):
            self._select(parents)  # Sets `select_chooses_survivors`.
        return list(toolbox.vary(parents))

    def survive(
        self, parents: list[Individual], offspring: list[Individual], is_truncated: bool
    ) -> list[Individual]:
        if not parents or not offspring:
            return parents or offspring
        if hasattr(self.toolbox, "survive"):
            return list(self.toolbox.survive(parents, offspring))
        size = len(parents)
        candidates = [*offspring, *parents] if self.parents_compete else offspring
        if len(candidates) < size:
            return [*candidates, *self.sort_individuals(parents)][:size]
        if self.select_chooses_survivors:
            return list(self.toolbox.select(candidates, size))
        return candidates if len(candidates) == size else self.sort_individuals(candidates)[:size]

    def _select(self, parents: list[Individual]) -> list[Individual]:
        selected = select_parents(self.toolbox, parents)
        if not selected:
            raise ValueError(f"select must return individuals; it returned 0 of {len(parents)}.")
        is_multiobjective = len(parents[0].fitness.weights) > 1
        if is_multiobjective and sorted(map(id, selected)) != sorted(map(id, parents)):
            self._resampling_select = self.toolbox.select
        self.select_chooses_survivors = (
            is_multiobjective
            and len(parents) >= _MIN_PERMUTATION_SIZE
            and self._resampling_select is not self.toolbox.select
        )
        has_surplus = len(selected) > (self.settings.offspring or len(selected))
        if self.select_chooses_survivors or has_surplus:
            # In sorted order, similar individuals would mate, and only the best would be used.
            return [selected[index] for index in get_rng(self.toolbox).permutation(len(selected))]
        return selected

    def _create_offspring(self, parents: list[Individual]) -> list[Individual]:
        toolbox, settings = self.toolbox, self.settings
        offspring_count, selected = settings.offspring or len(parents), self._select(parents)
        # Crossover needs pairs, so an odd `offspring` takes one more parent.
        parent_count = offspring_count + (settings.offspring or 0) % 2
        while len(selected) < parent_count:
            selected += self._select(parents)
        default_cxpb = _NSGA_CXPB if self.select_chooses_survivors else _DEFAULT_CXPB
        cxpb = default_cxpb if settings.cxpb is None else settings.cxpb
        mutpb = _DEFAULT_MUTPB if settings.mutpb is None else settings.mutpb
        offspring = breed(selected[:parent_count], toolbox, cxpb, get_rng(toolbox), mutpb)
        del offspring[offspring_count:]
        if self.parents_compete and not hasattr(toolbox, "survive"):
            # An unchanged copy would duplicate its parent in the next population.
            return [child for child in offspring if not child.fitness.wvalues]
        return offspring


def _has_nonfinite_genes(individual: Individual) -> bool:
    try:
        return not np.isfinite(np.asarray(individual)).all()
    except TypeError, ValueError:  # The genes are not an array of numbers.
        return False
