"""Batch evaluation, the `map` that supports it, and inspection of toolbox aliases."""

import array
import inspect
import io
import math
import os
import pickle
from annotationlib import Format
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextvars import ContextVar
from functools import lru_cache, partial
from numbers import Real
from typing import Any, cast

import cloudpickle
import numpy as np
from deap import creator
from numpy.typing import ArrayLike

from deap_nn.evolution.individuals import (
    PENALTY,
    Individual,
    is_individual,
    replace_contents,
    stack_genes,
)
from deap_nn.evolution.packing import BatchOperator, PackedPopulation
from deap_nn.support.checks import check_int
from deap_nn.support.parallel import count_workers, run_tasks

# Passes the `n_jobs` of `evolve` to `batch_map`, without changing the user's toolbox.
CURRENT_N_JOBS: ContextVar[int | None] = ContextVar("n_jobs", default=None)


class BatchEvaluator:
    """A fitness function that `batch_map` calls once for many individuals.

    Subclasses define `evaluate_batch`. Calling an instance is its one-row case.
    """

    batch_size: int | None = None
    """The number of individuals in one task of a worker. None means a whole generation."""

    takes_packed = False
    """Whether `evaluate_batch` may be given a `PackedPopulation` in place of a list."""

    def evaluate_batch(self, individuals: Sequence[Individual]) -> ArrayLike:
        """Return fitness values of shape (individuals,) or (individuals, objectives)."""
        raise NotImplementedError

    def identity(self) -> object:
        """Return the data and settings that fitness depends on, for a checkpoint to compare."""
        return None

    @property
    def pure(self) -> bool:
        """Whether one genome always gets one value, so that `evolve` need not monitor for noise.

        An evaluator declares this by returning all of its inputs from `identity`.
        """
        return self.identity() is not None

    @property
    def batch_function(self) -> Callable[..., ArrayLike]:
        """The function whose parameters determine whether this fitness takes `seeds`."""
        return self.evaluate_batch

    def __call__(self, individual: Individual, *args: Any, **kwargs: Any) -> tuple[float, ...]:
        if "seed" in kwargs and "seeds" in _get_parameters(self.batch_function):
            kwargs["seeds"] = [kwargs.pop("seed")]
        return evaluate_alias_batch(self, [individual], *args, **kwargs)[0]


class _Vectorized(BatchEvaluator):
    def __init__(self, function: Callable[..., ArrayLike], batch_size: int | None) -> None:
        self.function = function
        self.batch_size = batch_size

    def evaluate_batch(
        self, individuals: Sequence[Individual], *args: Any, **kwargs: Any
    ) -> ArrayLike:
        return self.function(*args, stack_genes(individuals), **kwargs)

    def identity(self) -> object:
        return self.function

    @property
    def pure(self) -> bool:
        return False

    @property
    def batch_function(self) -> Callable[..., ArrayLike]:
        return self.function

    def __call__(self, *args: Any, **kwargs: Any) -> tuple[float, ...]:
        # `Toolbox.register` binds positional arguments in front of the individual.
        return super().__call__(args[-1], *args[:-1], **kwargs)


def vectorized(function: Callable[..., ArrayLike], batch_size: int | None = None) -> BatchEvaluator:
    """Wrap a fitness function of a matrix of genomes, so that `batch_map` calls it once.

    Parameters
    ----------
    function : callable
        Takes an array (individuals, genes); returns (individuals,) or (individuals, objectives).
    batch_size : int, optional
        Split a generation into calls of this many rows, which `n_jobs` distributes over threads.

    Examples
    --------
    >>> sphere = vectorized(lambda genomes: (genomes**2).sum(axis=1))
    >>> sphere([3, 4])
    (25.0,)
    >>> batch_map(sphere, [[3, 4], [1, 0]])
    [(25.0,), (1.0,)]
    """
    if not callable(function):
        raise TypeError(f"function must be callable; got {function!r}.")
    return _Vectorized(
        function, None if batch_size is None else check_int("batch_size", batch_size)
    )


def batch_map(
    function: Callable[..., Any],
    items: Iterable[Any],
    *more: Iterable[Any],
    n_jobs: int | None = None,
) -> list[Any]:
    """A `toolbox.map` that gives a `BatchEvaluator` all individuals at once.

    Any other function, a decorated evaluator included, is called item by item. If an unevaluated
    individual gets values that are not finite, they are replaced with the worst possible fitness.
    With `n_jobs`, batches go to threads and other functions to processes, unless
    `joblib.parallel_config` names a backend.
    """
    individuals = items if isinstance(items, PackedPopulation) else list(items)
    n_jobs = CURRENT_N_JOBS.get() if n_jobs is None else n_jobs
    evaluator = unwrap_alias(function)[0]
    if more or not isinstance(evaluator, BatchEvaluator):
        results = _map_items(function, list(zip(individuals, *more)), n_jobs)  # noqa: B905
        return [
            replace_nonfinite(item, result) if _is_fitness_result(item, result) else result
            for item, result in zip(individuals, results, strict=False)
        ]
    size = evaluator.batch_size or len(individuals) or 1
    tasks = [(individuals[start : start + size],) for start in range(0, len(individuals), size)]
    # An evaluator that takes the whole generation reads this variable to start its workers.
    with CURRENT_N_JOBS.set(n_jobs):
        batches = run_tasks(evaluate_alias_batch, tasks, n_jobs, shared=function)
    return [values for batch in batches for values in batch]


def _map_items(
    function: Callable[..., Any], rows: list[tuple[Any, ...]], n_jobs: int | None
) -> list[Any]:
    """Return `function(*row)` for each row, with any changes that workers make to individuals."""
    if len(rows) < 2 or count_workers(n_jobs) == 1:
        return [function(*row) for row in rows]
    if not all(is_individual(row[0]) for row in rows):
        return run_tasks(function, rows, n_jobs, "processes")
    tasks = [((os.getpid(), id(row[0])), *row) for row in rows]
    # Bound arguments are data, which a cluster should receive once.
    if any(unwrap_alias(function)[1:]):
        outcomes = run_tasks(_call_in_worker, tasks, n_jobs, "processes", shared=function)
    else:
        outcomes = run_tasks(partial(_call_in_worker, function), tasks, n_jobs, "processes")
    for (item, *_), (_, changed_pickle) in zip(rows, outcomes, strict=True):
        if changed_pickle is not None:
            _copy_changes(_IndividualUnpickler(io.BytesIO(changed_pickle)).load(), item)
    return [result for result, _ in outcomes]


class _IndividualPickler(cloudpickle.Pickler):
    """Pickles a `creator` class by name. DEAP's unpickling would replace the caller's class."""

    def persistent_id(self, value: Any) -> str | None:
        return value.__name__ if isinstance(value, creator.MetaCreator) else None


class _IndividualUnpickler(pickle.Unpickler):
    def persistent_load(self, name: str) -> Any:
        return getattr(creator, name)


def _pickle_individual(item: Any) -> bytes:
    _IndividualPickler(buffer := io.BytesIO()).dump(item)
    return buffer.getvalue()


def _call_in_worker(
    function: Callable[..., Any], caller_address: tuple[int, int], item: Any, *args: Any
) -> tuple[Any, bytes | None]:
    """Return the result, and a pickle of `item` if it is a copy that `function` has changed."""
    if (os.getpid(), id(item)) == caller_address:  # A thread has the original.
        return function(item, *args), None
    original_pickle = _pickle_individual(item)
    result = function(item, *args)
    final_pickle = _pickle_individual(item)
    return result, None if final_pickle == original_pickle else final_pickle


def _copy_changes(source: Any, target: Any) -> None:
    # The individual of a noise sample is one of its fields.
    source, target = (item[0] if isinstance(item, tuple) else item for item in (source, target))
    if isinstance(target, np.ndarray | list | array.array | dict | set):
        replace_contents(target, source)
    vars(target.fitness).update(vars(source.fitness))
    vars(target).update(vars(source), fitness=target.fitness)


def _is_fitness_result(item: Any, result: Any) -> bool:
    """Return whether `item` is unevaluated, and `result` has a number for each objective."""
    return (
        is_individual(item)
        and not item.fitness.valid
        and (type(result) in (tuple, list) or (type(result) is np.ndarray and result.ndim == 1))
        and len(result) == len(item.fitness.weights)
        and all(isinstance(value, Real) for value in result)
    )


def unwrap_alias(
    alias: Callable[..., Any],
) -> tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]:
    """Return the function behind a toolbox alias, and the arguments that are bound to it."""
    if not isinstance(alias, partial):
        return alias, (), {}
    function, args, kwargs = unwrap_alias(alias.func)
    return function, args + alias.args, kwargs | alias.keywords


def _unwrap_decorated(alias: Callable[..., Any]) -> tuple[Callable[..., Any], int, set[str]]:
    """As `unwrap_alias`, also through decorators. Return the bound argument count and keywords."""
    function = inspect.unwrap(alias, stop=lambda wrapper: isinstance(wrapper, partial))
    if not isinstance(function, partial):
        return function, 0, set()
    innermost, count, keywords = _unwrap_decorated(function.func)
    return innermost, count + len(function.args), keywords | function.keywords.keys()


def get_innermost_function(alias: Callable[..., Any]) -> Callable[..., Any]:
    """Return the function behind an alias and its decorators."""
    return _unwrap_decorated(alias)[0]


def find_unbound_parameter(
    alias: Callable[..., Any], name: str, argument_count: int = 0
) -> inspect.Parameter | None:
    """Return the parameter `name` of an alias, if it exists and is not bound.

    `argument_count` is the number of positional arguments that the caller passes.
    """
    function, bound_count, bound_keywords = _unwrap_decorated(alias)
    if isinstance(function, BatchEvaluator):
        function = function.batch_function
    # Reading a signature is slow, and `survive` may do so in every generation.
    read = _get_cached_parameters if inspect.isfunction(function) else _get_parameters
    parameters = read(function)
    if name in bound_keywords or (parameter := parameters.get(name)) is None:
        return None
    is_taken = list(parameters).index(name) < bound_count + argument_count
    return None if is_taken and parameter.kind is not parameter.KEYWORD_ONLY else parameter


def _get_parameters(function: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    try:
        # Annotations may name types that are imported only under TYPE_CHECKING.
        return inspect.signature(function, annotation_format=Format.FORWARDREF).parameters
    except ValueError:  # A compiled function may have no signature.
        return {}


_get_cached_parameters = lru_cache(maxsize=8)(_get_parameters)


def is_packed_alias(alias: Any) -> bool:
    """Return whether an alias accepts a `PackedPopulation`."""
    function, args, _ = unwrap_alias(alias)
    if isinstance(function, BatchEvaluator):
        return function.takes_packed
    return isinstance(function, BatchOperator) and not args


def replace_nonfinite(individual: Individual, values: Sequence[float]) -> Sequence[float]:
    """Return `values`, or the worst fitness that `individual` can have if any is not finite."""
    try:
        if all(map(math.isfinite, values)):
            return values
    except TypeError as error:
        raise TypeError(
            f"evaluate must return a tuple of numbers, such as (error,); got {values!r}."
        ) from error
    weights = individual.fitness.weights if hasattr(individual, "fitness") else [-1] * len(values)
    return tuple(-math.copysign(PENALTY, weight) for weight in weights)


def evaluate_alias_batch(
    alias: Callable[..., Any], individuals: Sequence[Individual], /, *args: Any, **kwargs: Any
) -> list[tuple[float, ...]]:
    """Return finite values from the `BatchEvaluator` behind `alias`, with its bound arguments."""
    evaluator, bound_args, bound_kwargs = unwrap_alias(alias)
    evaluate_batch = cast(BatchEvaluator, evaluator).evaluate_batch
    scores = evaluate_batch(individuals, *bound_args, *args, **(bound_kwargs | kwargs))
    scores = np.asarray(scores, dtype=np.float64)
    if scores.ndim not in (1, 2) or len(scores) != len(individuals):
        raise ValueError(
            f"A vectorised fitness must return one value or row for each of its {len(individuals)} "
            f"individuals; got shape {scores.shape}."
        )
    values = list(zip(*scores.reshape(len(scores), -1).T.tolist(), strict=True))
    if np.isfinite(scores).all():
        return values
    return [tuple(replace_nonfinite(*pair)) for pair in zip(individuals, values, strict=True)]
