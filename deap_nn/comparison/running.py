"""`compare` and `repeat`, which run each algorithm on each seed."""

import importlib.util
import inspect
import io
import pickle
import random
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from itertools import batched
from numbers import Real
from os import PathLike
from typing import Any
from weakref import WeakSet

import cloudpickle
import numpy as np
from deap import base
from joblib import Parallel, delayed
from joblib.parallel import MultiprocessingBackend, get_active_backend
from numpy.typing import ArrayLike
from tqdm.auto import tqdm

from deap_nn.comparison.results import RUN_METRICS, Comparison
from deap_nn.comparison.run_log import (
    KEY_COLUMNS,
    TRACE_COLUMN,
    Row,
    RunLog,
    Trace,
    compute_hypervolumes,
)
from deap_nn.evolution import Run, evolve
from deap_nn.evolution.run import UNLIMITED, StopRules, check_budget
from deap_nn.evolution.schemes import is_strategy_toolbox
from deap_nn.evolution.toolbox import get_defaults
from deap_nn.support.checks import check_int, check_n_jobs
from deap_nn.support.parallel import count_workers, get_global_rng_states, set_global_rng_states

Metrics = Mapping[str, float]
MeasureFunction = Callable[[Any, Run, int], Metrics]

# The arguments of `evolve`, other than limits, that are valid for many runs at once.
_SETTINGS = ("cxpb", "mutpb", "offspring", "survival", "islands", "rank_by", "noise", "stall")
# Threads share the global generators, so the runs within one process are serialized.
_GLOBAL_RNG_LOCK = threading.RLock()
# The toolboxes whose strategy has been updated by a run in this process.
_USED_TOOLBOXES: WeakSet[base.Toolbox] = WeakSet()


def compare(
    toolboxes: Mapping[str, Callable[..., base.Toolbox]],
    seeds: int | Iterable[int] = 20,
    *,
    max_evaluations: int | None = None,
    generations: int | None = None,
    max_time: float | None = None,
    population_size: int | None = None,
    target: float | None = None,
    reference: ArrayLike | None = None,
    measure: MeasureFunction | None = None,
    path: str | PathLike[str] | None = None,
    n_jobs: int | None = None,
    verbose: bool | str = False,
    **settings: Any,
) -> Comparison:
    """Run each toolbox through `evolve` on the same seeds, at the same budget.

    Each run also seeds `random` and `numpy.random`, which DEAP's own operators draw from, and
    restores them afterwards.

    Parameters
    ----------
    toolboxes : dict from name to function
        Each function takes a seed and returns a new toolbox. One that has a parameter
        `random_state` gets the seed there. The first name is the baseline of the printed tables.
    seeds : int or list of int
        A number n means the seeds 0 to n - 1.
    max_evaluations, generations, max_time : optional
        The budget of each run; give at least one. A toolbox's default `generations` is ignored.
    population_size, target : optional
        As for `evolve`: by default, each toolbox's default.
    reference : array-like, optional
        The reference point of the hypervolume; see `Comparison`.
    measure : callable, optional
        `measure(toolbox, run, seed)` returns a dict of further metrics, such as a test error.
    path : path, optional
        A CSV file to which each finished run is appended. Runs already in it are not repeated.
    n_jobs : int, optional
        The number of worker processes; -1 uses all cores. The results do not depend on it.
    verbose : bool or str
        Show a progress bar; a string labels it.
    **settings
        `cxpb`, `mutpb`, `offspring`, `survival`, `islands`, `rank_by`, `noise` and `stall`, for
        every call of `evolve`. To set them for one algorithm, use its `toolbox.defaults`.

    Returns
    -------
    Comparison
        With the metrics `best` (`run.score`), `generations`, `evaluations`, `cpu_seconds`
        (of `evolve` alone), `solved` (1 or 0) if there is a target, `hypervolume` if there are
        several objectives, and those of `measure`.

    Examples
    --------
    >>> from functools import partial
    >>> from deap_nn import hybrid, problems
    >>> X, y = problems.parity(4)
    >>> algorithms = {
    ...     "standard": partial(hybrid.standard_toolbox, X, y, 6, preset="paper"),
    ...     "hybrid": partial(hybrid.toolbox, X, y, 6, preset="paper"),
    ... }
    >>> result = compare(algorithms, seeds=8, max_evaluations=3000)
    >>> result.difference("hybrid", "standard").low > 0
    True
    """
    _check_functions("toolboxes", toolboxes, "a toolbox")
    if measure is not None and not callable(measure):
        raise TypeError(
            f"measure must be None or a function of (toolbox, run, seed); got {measure!r}."
        )
    if unknown := [name for name in settings if name not in _SETTINGS]:
        raise TypeError(f"{unknown[0]} is not a setting; the settings are {', '.join(_SETTINGS)}.")
    if max_evaluations is None and generations is None and max_time is None:
        raise ValueError("compare requires a budget: max_evaluations, generations or max_time.")
    check_budget(population_size, generations, max_time)
    StopRules(0, max_evaluations, target, None, max_time)  # Invalid limits fail before any run.
    limits = {
        "max_evaluations": max_evaluations,
        "generations": generations,
        "max_time": max_time,
        "population_size": population_size,
        "target": target,
    }
    limits |= sorted(settings.items())
    arguments = {key: value for key, value in limits.items() if value is not None}
    trials = {
        name: partial(_run_evolve_trial, factory, arguments, measure, reference)
        for name, factory in toolboxes.items()
    }
    budget = " ".join(
        f"{key}={value:.15g}" if isinstance(value, Real) else f"{key}={value}"
        for key, value in arguments.items()
    )
    return Comparison(_run_trials(trials, seeds, budget, path, n_jobs, verbose), reference)


def repeat(
    trials: Mapping[str, Callable[[int], Metrics]],
    seeds: int | Iterable[int] = 20,
    *,
    path: str | PathLike[str] | None = None,
    n_jobs: int | None = None,
    verbose: bool | str = False,
) -> Comparison:
    """`compare` for anything that is not one call of `evolve`, such as an estimator's fit.

    Parameters
    ----------
    trials : dict from name to function
        Each function takes a seed and returns a dict of numbers.
    seeds, path, n_jobs, verbose
        As for `compare`.

    Examples
    --------
    >>> repeat({"square": lambda seed: {"area": seed**2}}, seeds=3).values("square", "area")
    array([0., 1., 4.])
    """
    _check_functions("trials", trials, "a dict of numbers")
    checked_trials = {name: partial(_run_user_trial, trial) for name, trial in trials.items()}
    return Comparison(_run_trials(checked_trials, seeds, "", path, n_jobs, verbose))


def _check_functions(argument: str, functions: Any, result: str) -> None:
    message = f"{argument} must be a dict from names to functions of a seed that return {result}"
    if not isinstance(functions, Mapping) or not functions:
        raise ValueError(f"{message}; got {functions!r}.")
    for name, function in functions.items():
        if not isinstance(name, str) or not callable(function):
            raise TypeError(f"{message}; got {name!r}: {function!r}.")


def _check_seeds(seeds: Any) -> list[int]:
    if not isinstance(seeds, Iterable):
        return list(range(check_int("seeds", seeds)))
    seeds = [check_int("each of seeds", seed, 0, 2**32 - 1) for seed in seeds]
    if not seeds or len(set(seeds)) < len(seeds):
        raise ValueError(f"seeds must be a number or a list of distinct seeds; got {seeds}.")
    return seeds


def _check_metrics(source: str, metrics: Any, reserved_names: tuple[str, ...] = ()) -> Row:
    """Return the `metrics` that the user's function `source` returned, as floats."""
    if not isinstance(metrics, Mapping) or not all(
        isinstance(name, str) and name and isinstance(value, Real | np.bool_)
        for name, value in metrics.items()
    ):
        raise TypeError(f"{source} must return a dict from names to numbers; got {metrics!r}.")
    reserved_names = *KEY_COLUMNS, *reserved_names, TRACE_COLUMN
    if conflicts := [name for name in metrics if name in reserved_names]:
        raise ValueError(
            f"{source} must not return {conflicts[0]!r}. These names are reserved: "
            f"{', '.join(reserved_names)}."
        )
    return {name: float(value) for name, value in metrics.items()}


def _run_user_trial(trial: Callable[[int], Metrics], seed: int) -> Row:
    return _check_metrics("Each of trials", trial(seed))


def _create_toolbox(factory: Callable[..., base.Toolbox], seed: int) -> base.Toolbox:
    takes_random_state = "random_state" in inspect.signature(factory).parameters
    toolbox = factory(random_state=seed) if takes_random_state else factory(seed)
    if not isinstance(toolbox, base.Toolbox):
        raise TypeError(f"Each of toolboxes must return a deap.base.Toolbox; got {toolbox!r}.")
    if toolbox in _USED_TOOLBOXES:
        raise ValueError(
            "Each of toolboxes must make a new toolbox and strategy in each call. This toolbox "
            "was used by an earlier run, and would resume from its final state."
        )
    if is_strategy_toolbox(toolbox):
        _USED_TOOLBOXES.add(toolbox)
    return toolbox


def _run_evolve_trial(
    factory: Callable[..., base.Toolbox],
    settings: dict[str, Any],
    measure: MeasureFunction | None,
    reference: ArrayLike | None,
    seed: int,
) -> Row:
    """Return the metrics and the trace of one call of `evolve` with these `settings`."""
    toolbox = _create_toolbox(factory, seed)
    # A preset's `generations` would stop some algorithms early, so it is replaced. The new limit
    # still ends a run whose offspring never need evaluation.
    generations = settings.get("max_evaluations", UNLIMITED)
    start_time = time.process_time()
    run = evolve(toolbox, **{"generations": generations} | settings)
    metrics = {
        "best": run.score(run.best),
        "generations": run.generation,
        "evaluations": run.evaluations,
        "cpu_seconds": time.process_time() - start_time,
    }
    if settings.get("target", get_defaults(toolbox).target) is not None:
        metrics["solved"] = run.stop_reason == "target"
        if run.stop_reason == "stall":
            metrics |= _extrapolate_counts(run, settings)
    trace = Trace.from_run(run)
    if reference is not None:
        compute_hypervolumes([trace], reference)  # An invalid `reference` fails in the first run.
    if measure is not None:
        metrics |= _check_metrics("measure", measure(toolbox, run, seed), RUN_METRICS)
    return {name: float(value) for name, value in metrics.items()} | {TRACE_COLUMN: trace}


def _extrapolate_counts(run: Run, limits: dict[str, Any]) -> dict[str, float]:
    """Return a stalled run's counts, scaled to the first of `limits` that it would have reached."""
    used_fraction = max(
        run.evaluations / limits.get("max_evaluations", np.inf),
        (run.generation + 1) / (limits.get("generations", np.inf) + 1),
        run.logbook[-1]["seconds"] / (limits.get("max_time") or np.inf),
    )
    used_fraction = min(used_fraction, 1) or 1
    return {
        "generations": round((run.generation + 1) / used_fraction) - 1,
        "evaluations": round(run.evaluations / used_fraction),
    }


def _run_trials(
    trials: Mapping[str, Callable[[int], Row]],
    seeds: int | Iterable[int],
    budget: str,
    path: str | PathLike[str] | None,
    n_jobs: int | None,
    verbose: bool | str,
) -> list[Row]:
    """Return a row for each trial and seed. Only runs that are not yet in `path` are executed."""
    check_n_jobs(n_jobs)
    seeds, log = _check_seeds(seeds), RunLog(path, budget)
    # All trials run on one seed before the next seed, so an unfinished file contains paired runs.
    tasks = [
        delayed(_PortableTask(_run_seeded_trial, trial, name, seed, budget))()
        for seed in seeds
        for name, trial in trials.items()
        if not log.has_run(name, seed)
    ]
    total, label = len(seeds) * len(trials), verbose if isinstance(verbose, str) else "compare"
    with tqdm(
        total=total, initial=total - len(tasks), desc=label, unit="run", disable=not verbose
    ) as progress_bar:
        for row in _execute_tasks(tasks, count_workers(n_jobs) if len(tasks) > 1 else 1):
            log.add_row(row)
            progress_bar.update()
    return [log.rows[name, seed] for name in trials for seed in seeds]


def _execute_tasks(tasks: list[Any], worker_count: int) -> Iterator[Row]:
    """Yield each task's row as early as the active joblib backend permits."""
    backend = get_active_backend()[0]
    # `multiprocessing.Pool` waits forever for a worker that crashes or cannot import `__main__`.
    # Loky has local worker processes too, and raises an error.
    backend_name = "loky" if isinstance(backend, MultiprocessingBackend) else None
    if worker_count == 1 or backend_name or backend.supports_return_generator:
        backend_name = "sequential" if worker_count == 1 else backend_name
        yield from Parallel(worker_count, backend_name, "generator_unordered", batch_size=1)(tasks)
        return
    with Parallel(worker_count, batch_size=1) as parallel:
        for batch in batched(tasks, 4 * worker_count, strict=False):
            yield from parallel(batch)


def _run_seeded_trial(trial: Callable[[int], Row], name: str, seed: int, budget: str) -> Row:
    """Return the row of `trial(seed)`. The global generators are seeded, and then restored."""
    numpy_random: Any = np.random  # Its type stubs lack the accessors of the bit generator.
    with _GLOBAL_RNG_LOCK:
        states, bit_generator = get_global_rng_states(), numpy_random.get_bit_generator()
        random.seed(seed)
        # DEAP's CMA-ES and NSGA-III draw from NumPy's global generator. A worker process has the
        # default MT19937, so every run uses that type.
        numpy_random.set_bit_generator(np.random.MT19937())
        numpy_random.seed(seed)
        try:
            return {"name": name, "seed": seed, "budget": budget} | trial(seed)
        except Exception as error:
            error.add_note(f"This was the run of {name!r} with seed {seed}.")
            raise
        finally:
            numpy_random.set_bit_generator(bit_generator)
            set_global_rng_states(states)


def _get_global_generators() -> dict[str, Any]:
    return {"random": random._inst, "numpy": np.random.mtrand._rand}


class _PortableTask(partial[Row]):
    """A call that refers to the global generators of the process that runs it.

    `random.uniform` is a bound method, so ordinary pickling gives it a copy of the generator, which
    `random.seed` does not affect.
    """

    def __reduce__(self) -> tuple[Any, ...]:
        names = {id(generator): name for name, generator in _get_global_generators().items()}
        pickler = cloudpickle.Pickler(stream := io.BytesIO())
        pickler.persistent_id = lambda value: names.get(id(value))
        pickler.dump(partial(self.func, *self.args))
        return partial, (_run_pickled_task, stream.getvalue())


def _isolate_dask_generator() -> None:
    """Give the imported Dask modules a separate copy of `random`.

    A worker's event loop draws from `random` in a background thread, which would change the stream
    of a seeded run.
    """
    spec: Any = random.__spec__
    spec.loader.exec_module(copy := importlib.util.module_from_spec(spec))
    replacements = {id(getattr(random, name)): getattr(copy, name) for name in random.__all__}
    replacements[id(random)] = copy
    for module_name, module in list(sys.modules.items()):
        if module_name.startswith(("dask.", "distributed.", "tornado.")):
            for name, value in list(vars(module).items()):
                if id(value) in replacements and not isinstance(value, type):
                    setattr(module, name, replacements[id(value)])


def _run_pickled_task(data: bytes) -> Row:
    _isolate_dask_generator()
    unpickler: Any = pickle.Unpickler(io.BytesIO(data))
    unpickler.persistent_load = _get_global_generators().get
    return unpickler.load()()
