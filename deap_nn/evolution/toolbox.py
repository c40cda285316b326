"""The toolbox class of all methods, and its default settings."""

import copy
import random
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from deap import base

from deap_nn.evolution.batching import batch_map, unwrap_alias
from deap_nn.evolution.individuals import Fitness, Individual, clone, fitness_class, is_individual
from deap_nn.evolution.islands import Islands
from deap_nn.evolution.noise import Noise
from deap_nn.evolution.packing import BatchOperator
from deap_nn.evolution.pareto import MAX_OBJECTIVES, survive_pareto
from deap_nn.evolution.run import check_population_size
from deap_nn.support.checks import Seed, as_generator, check_choice, check_int, check_real
from deap_nn.support.paths import PACKAGE_PREFIXES

_DIRECTIONS = {"min": -1.0, "max": 1.0}
# The aliases that create individuals. All other aliases copy their arguments.
_FACTORY_ALIASES = ("individual", "population", "generate", "sample", "encode")


@dataclass(frozen=True)
class Defaults:
    """The values of the arguments that a call of `evolve` omits. `evolve` documents them."""

    population_size: int = 100
    generations: int = 50
    target: float | None = None
    stall: int | None = None
    hall_size: int = 0
    """Size of the hall of fame that a run keeps; 0 keeps none."""
    noise: Noise | None = None
    cxpb: float | None = None
    mutpb: float | None = None
    offspring: int | None = None
    survival: str | None = None
    islands: int | Islands | None = None
    rank_by: str | None = None
    open_ended: bool = True
    """Whether a caller's `max_time` or `max_evaluations` replaces `generations`."""

    def __post_init__(self) -> None:
        if not isinstance(self.islands, Islands | None):
            check_int("islands", self.islands)
        island_count = self.island_model.count
        check_population_size("population_size", self.population_size)
        for name in ("cxpb", "mutpb"):
            if getattr(self, name) is not None:
                check_real(name, getattr(self, name), 0, 1)
        if self.offspring is not None:
            check_population_size("offspring", self.offspring, island_count)
        check_choice("survival", self.survival, (None, "plus", "comma"))
        check_choice("rank_by", self.rank_by, (None, "first", "total"))

    @property
    def island_model(self) -> Islands:
        """`islands` as an `Islands` record, whose `count` is 1 if `islands` is None."""
        return self.islands if isinstance(self.islands, Islands) else Islands(self.islands or 1)


class Toolbox(base.Toolbox):
    """A DEAP toolbox with a random generator, a batching `map` and a fast `clone`.

    Attributes
    ----------
    rng : numpy.random.Generator
        The generator of this package's operators. Register an operator with `rng=toolbox.rng`.
    defaults : Defaults
    objective_weights : tuple of float or None
        The weights from `set_objectives`.
    generate_mirrors_vary : bool
        Whether `generate` and `update` implement the same algorithm as `vary`, so that `evolve` may
        ignore them. Registering `update` resets it to False.
    """

    objective_weights: tuple[float, ...] | None = None
    generate_mirrors_vary = False
    _needs_objectives = False

    def __init__(self, random_state: Seed = None, defaults: Defaults | None = None) -> None:
        super().__init__()
        self.rng = as_generator(random_state)
        self.defaults = defaults or Defaults()
        self.register("map", batch_map)
        self.register("clone", clone)

    def register(self, alias: str, function: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        """As in DEAP. Replacing `evaluate` removes the `target` and `loss` of the old fitness."""
        if alias == "evaluate" and hasattr(self, alias):
            self.defaults = replace(self.defaults, target=None)
            self.__dict__.pop("loss", None)
            self._needs_objectives = True
            self._wrap_factories()
        if alias == "update":
            self.generate_mirrors_vary = False
        super().register(alias, function, *args, **kwargs)

    def decorate(self, alias: str, *decorators: Callable[..., Any]) -> None:
        """As in DEAP. A decorated `evaluate` keeps its `target`, `loss` and objectives."""
        decorated = base.Toolbox()
        setattr(decorated, alias, getattr(self, alias))
        decorated.decorate(alias, *decorators)
        setattr(self, alias, getattr(decorated, alias))

    def set_objectives(self, *directions: str | float, tie_break: bool = False) -> None:
        """Choose the number and direction of objectives, for a custom `evaluate`.

        Parameters
        ----------
        *directions : "min", "max" or float
            One for each value that `evaluate` returns. A number is a weight, as in DEAP.
        tie_break : bool
            If true, later objectives only break ties. Otherwise, several objectives are a
            trade-off, and `survive` becomes `survive_pareto`.

        Examples
        --------
        >>> from deap_nn import hybrid, problems
        >>> toolbox = hybrid.toolbox(*problems.xor(), preset="paper")
        >>> toolbox.set_objectives("min", "max")
        >>> toolbox.individual().fitness.weights
        (-1.0, 1.0)
        """
        if not directions:
            raise ValueError("directions must contain 'min', 'max' or a weight for each objective.")
        weights = tuple(
            _DIRECTIONS[check_choice("direction", direction, _DIRECTIONS)]
            if isinstance(direction, str)
            else check_real("direction", direction)
            for direction in directions
        )
        self.objective_weights = fitness_class(weights).weights
        self._wrap_factories()
        if 1 < len(weights) <= MAX_OBJECTIVES and not tie_break:
            self.register("survive", survive_pareto)

    def apply_objectives(self, individuals: Sequence[Individual]) -> None:
        """Give new individuals the objectives of `set_objectives`, or warn if it is needed."""
        if self.objective_weights is not None:
            for individual in individuals:
                if tuple(individual.fitness.weights) != self.objective_weights:
                    individual.fitness = fitness_class(self.objective_weights)()
        # A fitness class from `creator` already states the user's objectives.
        elif self._needs_objectives and any(isinstance(i.fitness, Fitness) for i in individuals):
            self._needs_objectives = False
            directions = ["max" if w > 0 else "min" for w in individuals[0].fitness.weights]
            warnings.warn(
                f"evaluate was replaced, and is {directions[0]}imised as the previous one was. "
                "State 'min' or 'max' for each objective. To keep the current directions, call "
                f"toolbox.set_objectives({', '.join(map(repr, directions))}).",
                skip_file_prefixes=PACKAGE_PREFIXES,
            )

    def _wrap_factories(self) -> None:
        """Pass new individuals to `apply_objectives`, so that it also applies in DEAP's loops."""
        for alias in _FACTORY_ALIASES:
            if alias in vars(self) and unwrap_alias(vars(self)[alias])[0] is not _call_factory:
                super().register(alias, _call_factory, self, vars(self)[alias])

    def spawn(self, n: int) -> list[Self]:
        """Return `n` toolboxes with the same fitness and independent random streams, for islands.

        A pickled copy repeats its original's stream, so spawn again for each batch of tasks.
        """
        evaluator = unwrap_alias(self.evaluate)[0] if hasattr(self, "evaluate") else None
        children = []
        for _ in range(check_int("n", n)):
            # The evaluator contains the data and never changes, so it is shared, not copied.
            replacements: dict[int, Any] = {
                id(self.rng): as_generator(self.rng),
                id(evaluator): evaluator,
            }
            children.append(copy.deepcopy(self, replacements))
        return children


def _call_factory(
    toolbox: Toolbox, factory: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    result = factory(*args, **kwargs)
    is_population = isinstance(result, list | tuple) and not is_individual(result)
    toolbox.apply_objectives(list(filter(is_individual, result if is_population else [result])))
    return result


def create_population(toolbox: base.Toolbox, n: int) -> list[Individual]:
    """Return `n` results of the currently registered `individual`."""
    return call_repeatedly(toolbox.individual, check_int("n", n, 0))


def call_repeatedly(alias: Callable[..., Any], n: int) -> list[Any]:
    """Return `n` results of an alias that takes no further argument, in one batch if possible."""
    factory, args, kwargs = unwrap_alias(alias)
    if isinstance(factory, BatchOperator):
        return factory.batch_form(n, *args, **kwargs)
    return [alias() for _ in range(n)]


def resolve_rng(rng: np.random.Generator | None) -> np.random.Generator:
    """Return `rng`, or else a generator that follows `random.seed`, as DEAP's operators do."""
    return np.random.default_rng(random.getrandbits(64)) if rng is None else rng


def get_rng(toolbox: base.Toolbox) -> np.random.Generator:
    """Return the toolbox's `rng`, or for a plain toolbox one that follows `random.seed`."""
    return resolve_rng(getattr(toolbox, "rng", None))


def get_defaults(toolbox: base.Toolbox) -> Defaults:
    """Return the toolbox's `defaults`, which a plain toolbox may have too."""
    defaults = getattr(toolbox, "defaults", Defaults())
    if not isinstance(defaults, Defaults):
        raise TypeError(f"toolbox.defaults must be a deap_nn.evolution.Defaults; got {defaults!r}.")
    return defaults
