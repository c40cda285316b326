"""`evolve`, and the loop over generations."""

import math
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import Any

from deap import base, tools
from tqdm.auto import tqdm

from deap_nn.evolution import self_configuring
from deap_nn.evolution.batching import CURRENT_N_JOBS, get_innermost_function
from deap_nn.evolution.checkpoint import CheckpointSection, RunCheckpoint
from deap_nn.evolution.evaluation import Evaluator
from deap_nn.evolution.individuals import PENALTY, Individual, is_individual, split_population
from deap_nn.evolution.islands import Islands
from deap_nn.evolution.noise import Noise, NoisyEvaluator, find_seed_parameter
from deap_nn.evolution.packing import PackedPopulation
from deap_nn.evolution.run import UNLIMITED, Run, StopRules
from deap_nn.evolution.schemes import PopulationScheme, Scheme, StrategyScheme, is_strategy_toolbox
from deap_nn.evolution.toolbox import Toolbox, get_defaults, get_rng
from deap_nn.support.checks import check_n_jobs
from deap_nn.support.deadline import report_compilation
from deap_nn.support.paths import FilePath

Callback = Callable[[Run], bool | None]

_LEXICASE_OPERATORS = (
    tools.selLexicase,
    tools.selEpsilonLexicase,
    tools.selAutomaticEpsilonLexicase,
)
# A run without a generation limit ends after this many generations without an evaluation, since
# it would never reach `max_evaluations`.
_MAX_IDLE_GENERATIONS = 1000


def evolve(
    toolbox: base.Toolbox,
    population_size: int | None = None,
    generations: int | None = None,
    *,
    population: Sequence[Individual] | None = None,
    cxpb: float | None = None,
    mutpb: float | None = None,
    offspring: int | None = None,
    survival: str | None = None,
    islands: int | Islands | None = None,
    rank_by: str | None = None,
    noise: Noise | bool | None = None,
    max_evaluations: int | None = None,
    target: float | None = None,
    stall: int | None = None,
    max_time: float | None = None,
    stats: tools.Statistics | None = None,
    halloffame: tools.HallOfFame | None = None,
    callbacks: Callback | Iterable[Callback] = (),
    checkpoint: FilePath | CheckpointSection | None = None,
    n_jobs: int | None = None,
    verbose: bool | str = False,
) -> Run:
    """Run a toolbox until a stop rule is met.

    A generation is `children = vary(population)`, the optional `improve(children)`, evaluation of
    those with no fitness through `map`, and `survive(population, children)`. A plain DEAP toolbox
    works too: without `vary` it is run as a GA on `select`, `mate` and `mutate`, or, if it has
    `generate` and `update`, on those. Omitted settings come from `toolbox.defaults`.

    Parameters
    ----------
    toolbox : deap.base.Toolbox
        Aliases are looked up in every generation. An optional `loss(individual)` defines the
        logbook's `loss`, and an optional `report()` returns a dict of further columns.
    population_size : int, optional
        By default the `n` that `population` was registered with, or 100; at most 1,000,000 on all
        islands together. It is passed to a `generate` that has a parameter of this name.
    generations : int, optional
        By default 50, or unlimited if `max_evaluations` or `max_time` is given.
    population : list, optional
        Start from copies of these individuals. Valid fitnesses are kept.
    cxpb, mutpb : float, optional
        Without `vary`: the probability that a pair is crossed (0.7, or 0.9 with `selNSGA2` and
        similar operators), and that a child mutates (1).
    offspring : int, optional
        Without `vary`: the number of children in a generation; by default that of the parents.
    survival : {"plus", "comma"}, optional
        Without `survive`: whether survivors come from parents and children, or only from children.
    islands : int or Islands, optional
        The number of populations of `population_size`, with migration in a ring.
    rank_by : {"first", "total"}, optional
        What `run.best`, `target` and the logbook compare: the first objective, or the weighted
        total. The default is "first", or "total" if `select` is one of DEAP's lexicase operators.
    noise : Noise or bool, optional
        How to treat a fitness that returns different values for one genome; True means `Noise()`,
        which is the default if `evaluate` requires a `seed`. False also disables the noise warning.
    max_evaluations : int, optional
        Never exceeded: the last generation is truncated.
    target : float, optional
        Stop once the best is at least this good.
    stall : int, optional
        Stop after this many generations in which neither the best nor the front has improved.
    max_time : float, optional
        Seconds. At least one individual is evaluated.
    stats : deap.tools.Statistics or MultiStatistics, optional
    halloffame : deap.tools.HallOfFame or ParetoFront, optional
        Updated with every evaluated individual.
    callbacks : callable or list of callables
        Each gets the `Run` after every generation, and stops it by returning True.
    checkpoint : str or path, optional
        A file that the run is saved to. If it exists, the run resumes, with the result of an
        uninterrupted run. Rebuild the toolbox with the same data and seed; the budget may grow.
        `generations` and `max_evaluations` count the whole run, `max_time` this call.
    n_jobs : int, optional
        The number of workers, unless you register a `map`; -1 uses all cores.
    verbose : bool or str
        Show a progress bar; a string labels it.

    Returns
    -------
    Run

    Raises
    ------
    KeyboardInterrupt
        Raised again after Ctrl-C. Like any exception from your code, it gets the partial run as its
        attribute `run`.
    FloatingPointError
        If no fitness in the whole run was finite.
    """
    if not isinstance(toolbox, base.Toolbox):
        raise TypeError(f"toolbox must be a deap.base.Toolbox; got {toolbox!r}.")
    check_n_jobs(n_jobs)
    callback_list = list(callbacks) if isinstance(callbacks, Iterable) else [callbacks]
    if not all(map(callable, callback_list)):
        raise TypeError(f"callbacks must be a function or a list of functions; got {callbacks!r}.")
    arguments: dict[str, Any] = {
        "population_size": population_size,
        "generations": generations,
        "target": target,
        "stall": stall,
        "cxpb": cxpb,
        "mutpb": mutpb,
        "offspring": offspring,
        "survival": survival,
        "islands": islands,
        "rank_by": rank_by,
    }
    arguments = {name: value for name, value in arguments.items() if value is not None}
    settings = replace(get_defaults(toolbox), **arguments)
    has_budget = max_evaluations is not None or max_time not in (None, math.inf)
    if generations is None:
        generations = UNLIMITED if has_budget and settings.open_ended else settings.generations
    rules = StopRules(generations, max_evaluations, settings.target, settings.stall, max_time)

    if halloffame is None and settings.hall_size:
        halloffame = tools.HallOfFame(settings.hall_size)
    is_lexicase = get_innermost_function(getattr(toolbox, "select", map)) in _LEXICASE_OPERATORS
    run = Run(
        halloffame=halloffame, rank_by=settings.rank_by or ("total" if is_lexicase else "first")
    )
    scheme_class = StrategyScheme if is_strategy_toolbox(toolbox) else PopulationScheme
    scheme = scheme_class(toolbox, settings, run, population_size)
    scheme.check_toolbox(needs_population=population is None)
    evaluator = _create_evaluator(toolbox, run, rules, noise)
    initial_islands = _create_islands(scheme, population)
    loop = _Loop(toolbox, run, scheme, evaluator, initial_islands, stats, callback_list)
    if checkpoint is not None:
        if scheme_class is StrategyScheme and not hasattr(toolbox, "checkpointed"):
            raise ValueError(
                "checkpoint requires the state behind generate and update. Declare it: "
                "toolbox.strategy = strategy; toolbox.checkpointed = ['strategy']."
            )
        loop.checkpoint = RunCheckpoint(checkpoint, toolbox, run, initial_islands)

    try:
        with CURRENT_N_JOBS.set(n_jobs), report_compilation(verbose):
            loop.run_generations(verbose)
    except BaseException as error:
        is_interrupt = isinstance(error, KeyboardInterrupt)
        run.stop_reason = "interrupted" if is_interrupt else "error"
        if is_interrupt or run.best is not None:
            with suppress(AttributeError):  # The exception is a frozen dataclass.
                error.run = run  # type: ignore[attr-defined]
                error.add_note("The partial run is this exception's `run`: sys.last_value.run.")
        raise
    if all(abs(member.fitness.values[0]) >= PENALTY for member in [run.best, *run.population]):
        raise FloatingPointError(
            f"None of the {run.evaluations} evaluations gave a finite fitness."
        )
    return run


def _create_evaluator(toolbox: base.Toolbox, run: Run, rules: StopRules, noise: Any) -> Evaluator:
    if not isinstance(noise, Noise | bool | None):
        raise ValueError(f"noise must be None, True, False or a Noise; got {noise!r}.")
    default_noise = get_defaults(toolbox).noise
    if noise is None:
        seed = find_seed_parameter(toolbox.evaluate)
        if not (default_noise or (seed and seed.default is seed.empty)):
            return Evaluator(toolbox, run, rules, warn_on_noise=True)
    if noise is False:
        return Evaluator(toolbox, run, rules)
    noise = noise if isinstance(noise, Noise) else default_noise or Noise()
    return NoisyEvaluator(toolbox, run, rules, noise, partial(get_rng, toolbox))


def _create_islands(
    scheme: Scheme, population: Sequence[Individual] | None
) -> list[list[Individual]]:
    """Return the initial population of each island. A run without islands has one."""
    toolbox, settings = scheme.toolbox, scheme.settings
    count = settings.island_model.count
    if population is None:
        self_configuring.reset_probabilities(toolbox)
        islands = [scheme.create_population() for _ in range(count)]
    else:
        _check_individuals(population)
        size = scheme.requested_size or max(len(population) // count, 1)
        if size * count != len(population):
            shape = f"population_size is {size}" + (f" on {count} islands" if count > 1 else "")
            raise ValueError(f"population has {len(population)} individuals, but {shape}.")
        islands = split_population(list(map(toolbox.clone, population)), [size] * count)
    for island in islands:
        _check_individuals(island)
        if isinstance(toolbox, Toolbox):
            toolbox.apply_objectives(island)
    if settings.survival == "comma" and (settings.offspring or math.inf) < len(islands[0]):
        raise ValueError(
            f"offspring must be at least the population size, {len(islands[0])}, under "
            f"survival='comma'; got {settings.offspring}."
        )
    return islands


def _check_individuals(population: Sequence[Individual]) -> None:
    if not len(population) or not all(map(is_individual, population)):
        raise ValueError("population must be a non-empty list of individuals that have a fitness.")


@dataclass
class _Loop:
    """The state of one call of `evolve`.

    Attributes
    ----------
    previous_seconds : float
        The duration of the run before it was resumed from `checkpoint`.
    idle_generations : int
        The number of consecutive generations without an evaluation.
    """

    toolbox: base.Toolbox
    run: Run
    scheme: Scheme
    evaluator: Evaluator
    initial_islands: list[list[Individual]]
    stats: tools.Statistics | None
    callbacks: list[Callback]
    checkpoint: RunCheckpoint | None = None
    previous_seconds: float = 0.0
    idle_generations: int = 0

    def run_generations(self, verbose: bool | str) -> None:
        """Resume from `checkpoint`, if any, and run generations until a stop rule is met."""
        run, generations = self.run, self.evaluator.rules.generations
        total = None if generations == UNLIMITED else generations
        label = verbose if isinstance(verbose, str) else "evolve"
        stats_columns = self.stats.fields if self.stats else []
        columns = ["gen", "nevals", "best", "loss", "seconds", *stats_columns]
        run.logbook.header = list(dict.fromkeys(columns))
        progress_bar = tqdm(total=total, desc=label, unit="gen", disable=not verbose or total == 0)
        try:
            self._resume()
            while run.stop_reason is None:
                start_count = run.evaluations
                if not self._advance_population():
                    run.stop_reason = "degenerate"
                    break
                self.evaluator.confirm_target()
                run.generation += 1
                self._log_generation(run.evaluations - start_count)
                if not progress_bar.disable:
                    progress_bar.set_postfix(loss=f"{run.logbook[-1]['loss']:.4g}", refresh=False)
                    progress_bar.update(run.generation - progress_bar.n)
                self._finalize_generation(self.callbacks)
        finally:
            progress_bar.close()
            self._unpack_population()
            if self.checkpoint is not None:
                self.checkpoint.flush()
        # The checkpoint excludes the final test, so that a resumed run equals an uninterrupted one.
        start_count = run.evaluations
        self.evaluator.finalize()
        if test_count := run.evaluations - start_count:
            row = run.logbook[-1]
            changes = self._measure_progress() | {"nevals": row["nevals"] + test_count}
            run.logbook[-1] = row | {k: v for k, v in changes.items() if k not in stats_columns}

    def _resume(self) -> None:
        if self.checkpoint is None:
            return
        noise_state, callbacks_pending = self.checkpoint.restore()
        if not self.run.population:
            return
        self.previous_seconds = self.run.logbook[-1]["seconds"]
        if noise_state is not None:
            self.evaluator.set_state(noise_state)
        if self.checkpoint.is_migrated:
            self.evaluator.reevaluate_run()
        self._evaluate_changed()
        if callbacks_pending or self.checkpoint.is_migrated:
            self._finalize_generation(self.callbacks if callbacks_pending else [])
        else:
            self.run.stop_reason = self._get_stop_reason()

    def _advance_population(self) -> bool:
        """Replace the population with the next one. Return False if there are no offspring."""
        run, scheme, toolbox, evaluator = self.run, self.scheme, self.toolbox, self.evaluator
        can_pack = len(run.island_sizes) == 1 and not isinstance(evaluator, NoisyEvaluator)
        if can_pack and run.population and (packed := scheme.pack(run.population)) is not None:
            children = evaluator.evaluate_packed(toolbox.vary(packed))
            population: Any = toolbox.survive(packed, children) if children else packed
            run.population, run.island_sizes = population, [len(population)]
            return True

        self._unpack_population()
        parent_groups = run.islands if run.population else [[] for _ in self.initial_islands]
        groups = list(map(scheme.vary, parent_groups)) if run.population else self.initial_islands
        if scheme.is_degenerate:
            return False
        offspring = list(chain.from_iterable(groups))
        origins = self_configuring.pop_origins(toolbox, offspring)
        # All islands are evaluated together, so that they share one batch and one budget.
        competing_parents = run.population if scheme.parents_compete else []
        results = evaluator.evaluate_offspring(offspring, competing_parents)
        self_configuring.update_probabilities(toolbox, run, origins, results)
        islands, groups = [], split_population(results, list(map(len, groups)))
        for parents, group in zip(parent_groups, groups, strict=True):
            evaluated = [child for child in group if child is not None]
            if survivors := scheme.survive(parents, evaluated, evaluator.is_truncated):
                islands.append(survivors)
        if not islands:
            raise ValueError("The population is empty: check population, generate and survive.")
        generation, island_model = run.generation + 1, scheme.settings.island_model
        if len(islands) > 1 and generation and generation % island_model.interval == 0:
            island_model.migrate(islands, toolbox, scheme.sort_individuals)
        run.population = list(chain.from_iterable(islands))
        run.island_sizes = list(map(len, islands))
        return True

    def _finalize_generation(self, callbacks: list[Callback]) -> None:
        """Apply the stop rules and `callbacks` to a logged generation, and checkpoint it."""
        run = self.run
        run.stop_reason = self._get_stop_reason()
        if callbacks:
            self._unpack_population()
            # If a callback raises, a resumed run repeats the callbacks but not the generation.
            self._take_snapshot(callbacks_pending=True)
            stop_requests = [callback(run) for callback in callbacks]
            if self._evaluate_changed():
                run.stop_reason = run.stop_reason or self._get_stop_reason()
            if any(stop_requests):
                run.stop_reason = run.stop_reason or "callback"
        self._take_snapshot()

    def _evaluate_changed(self) -> bool:
        """Evaluate individuals whose fitness a callback has deleted. Return whether any exist."""
        run, start_count = self.run, self.run.evaluations
        if all(individual.fitness.valid for individual in run.population):
            return False
        was_truncated = self.evaluator.is_truncated
        results = self.evaluator.evaluate_offspring(run.population, [])
        self.evaluator.is_truncated |= was_truncated
        pairs = zip(run.population, results, strict=True)
        run.population = [original if result is None else result for original, result in pairs]
        run.logbook[-1]["nevals"] += run.evaluations - start_count
        return True

    def _get_stop_reason(self) -> str | None:
        if reason := self.evaluator.get_stop_reason():
            return reason
        if self.scheme.is_degenerate:
            return "degenerate"
        is_unlimited = self.evaluator.rules.generations == UNLIMITED
        return "stall" if is_unlimited and self.idle_generations >= _MAX_IDLE_GENERATIONS else None

    def _take_snapshot(self, callbacks_pending: bool = False) -> None:
        """Checkpoint a complete generation. A resumed run repeats an incomplete one."""
        if self.checkpoint is None or self.evaluator.is_truncated or self.scheme.is_degenerate:
            return
        rules = self.evaluator.rules
        has_budget = rules.max_time is not None or rules.max_evaluations is not None
        # A store in memory needs only the last complete generation, for `warm_start`.
        if self.checkpoint.store.path or has_budget or self.run.stop_reason:
            self.checkpoint.take_snapshot(self.evaluator.get_state(), callbacks_pending)

    def _unpack_population(self) -> None:
        """Convert a packed population to the list that user code expects."""
        if isinstance(self.run.population, PackedPopulation):
            self.run.population = list(self.run.population)

    def _measure_progress(self) -> dict[str, float]:
        best, toolbox = self.run.best, self.toolbox
        score = self.run.score(best)
        default_loss = score if best.fitness.weights[0] < 0 else -score
        return {
            "best": score,
            "loss": toolbox.loss(best) if hasattr(toolbox, "loss") else default_loss,
            "seconds": self.previous_seconds + self.evaluator.elapsed_seconds,
        }

    def _log_generation(self, evaluation_count: int) -> None:
        self.idle_generations = 0 if evaluation_count else self.idle_generations + 1
        row = {"gen": self.run.generation, "nevals": evaluation_count} | self._measure_progress()
        row |= self_configuring.operator_probabilities(self.toolbox)
        if hasattr(self.toolbox, "report"):
            row |= self.toolbox.report()
        if self.stats:
            self._unpack_population()
            row |= self.stats.compile(self.run.population)
        self.run.logbook.record(**row)
