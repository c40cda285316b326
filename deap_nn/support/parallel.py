"""Execution of tasks on joblib's workers."""

import random
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from multiprocessing import current_process
from typing import Any, Literal

import numpy as np
from joblib import Parallel, delayed, effective_n_jobs
from joblib.parallel import MultiprocessingBackend, get_active_backend


def get_global_rng_states() -> dict[str, Any]:
    """Return the states of the two global generators, which DEAP's operators draw from."""
    return {"random": random.getstate(), "numpy": np.random.get_state(legacy=False)}  # noqa: NPY002


def set_global_rng_states(states: dict[str, Any]) -> None:
    """Restore the global generators that `states` contains."""
    if "random" in states:
        version, words, gauss_next = states["random"]
        random.setstate((version, tuple(words), gauss_next))
    if "numpy" in states:
        np.random.set_state(states["numpy"])  # noqa: NPY002


def count_workers(n_jobs: int | None) -> int:
    """Resolve `n_jobs` as joblib does, except that a negative value means 1 inside a worker."""
    backend = get_active_backend()[0]
    # The workers of `multiprocessing.Pool` and of Dask are daemons.
    if n_jobs is not None and n_jobs < 0 and (backend.nesting_level or current_process().daemon):
        return 1
    with _preserve_random_state(backend):
        return int(effective_n_jobs(n_jobs))


def run_tasks[Result](
    function: Callable[..., Result],
    tasks: Sequence[tuple[Any, ...]],
    n_jobs: int | None,
    prefer: Literal["threads", "processes"] = "threads",
    shared: object = None,
) -> list[Result]:
    """Return `function(*task)` for each task, in order. `joblib.parallel_config` is honoured.

    If given, `shared` goes before each task's arguments. It must never change, because each worker
    of a Dask cluster gets it once, however many calls use it.
    """
    if len(tasks) < 2 or (worker_count := count_workers(n_jobs)) == 1:
        prefix = () if shared is None else (shared,)
        return [function(*prefix, *task) for task in tasks]
    backend = get_active_backend()[0]
    with _preserve_random_state(backend):
        if shared is not None and hasattr(backend, "client"):
            from deap_nn.support.cluster import bind_on_workers

            function = bind_on_workers(function, shared, backend.client)
        elif shared is not None:
            function = partial(function, shared)
        parallel = Parallel(
            worker_count,
            # A multiprocessing pool waits forever if a worker dies or cannot unpickle a task.
            backend="loky" if isinstance(backend, MultiprocessingBackend) else None,
            prefer=prefer,
            # Tasks for threads are already large, so batching them would leave workers idle.
            batch_size=1 if prefer == "threads" else "auto",
        )
        # joblib scatters a large argument to one Dask worker, and loses it if that worker dies.
        # It does not scatter the arguments of a partial.
        return list(parallel(delayed(partial(function, *task))() for task in tasks))


@contextmanager
def _preserve_random_state(backend: Any) -> Iterator[None]:
    """Undo the draws of Dask's client and scheduler from `random`, which DEAP's operators use."""
    state = random.getstate() if hasattr(backend, "client") else None
    try:
        yield
    finally:
        if state is not None:
            random.setstate(state)
