import gc
import itertools
import signal
import threading
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
from deap import tools

from deap_nn import evolve, structure
from deap_nn.networks import Adam, trainers
from deap_nn.support import deadline


@pytest.fixture(autouse=True)
def install_interrupt_handler():
    """Make SIGINT raise KeyboardInterrupt. A shell's background job inherits it as ignored."""
    previous_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous_handler)


def interrupt_map_call(toolbox, call_index):
    """Make the toolbox's `map` raise SIGINT in the call with index `call_index`."""
    calls, batch_map = itertools.count(), toolbox.map

    def map_with_interrupt(*arguments):
        if next(calls) == call_index:
            signal.raise_signal(signal.SIGINT)
        return batch_map(*arguments)

    toolbox.register("map", map_with_interrupt)


def test_keyboard_interrupt_has_partial_run_and_checkpoint_resumes(
    make_toolbox, summarize_run, path
):
    interrupt_map_call(toolbox := make_toolbox(), 3)
    with pytest.raises(KeyboardInterrupt) as interrupt:
        evolve(toolbox, 6, 5, checkpoint=path)
    run = interrupt.value.run
    assert (run.stop_reason, run.generation) == ("interrupted", 2)
    assert toolbox.evaluate(run.best) == pytest.approx(run.best.fitness.values)
    resumed = evolve(make_toolbox(), 6, 5, checkpoint=path)
    assert summarize_run(resumed) == summarize_run(evolve(make_toolbox(), 6, 5))


def test_keyboard_interrupt_preserves_previous_fit(estimator_case, X, predict_rows):
    make_estimator, y = estimator_case
    model = make_estimator().fit(X, y)
    expected = predict_rows(model)
    with pytest.raises(KeyboardInterrupt) as interrupt:
        model.set_params(configure=lambda toolbox: interrupt_map_call(toolbox, 1)).fit(X[::-1], y)
    assert interrupt.value.run.best.fitness.valid
    assert predict_rows(model) == expected


def test_keyboard_interrupt_stops_training_threads(X, target, monkeypatch):
    toolbox = structure.toolbox(X, target, cv=2, trainer=Adam(1000), random_state=0)
    calls, interrupted, threads = itertools.count(), threading.Event(), set()

    def run_adam_step(*arguments):
        threads.add(threading.current_thread())
        if next(calls) == 0:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        interrupted.wait()

    monkeypatch.setattr(trainers, "_FLOPS_PER_CALL", 1)
    monkeypatch.setattr(trainers, "run_adam_steps", run_adam_step)
    with pytest.raises(KeyboardInterrupt):
        evolve(toolbox, 4, 1, n_jobs=2)
    interrupted.set()
    for thread in list(threads):
        thread.join()
    assert next(calls) <= 4


@pytest.fixture
def ticks(monkeypatch):
    """A list whose length is the time of a fake clock, in seconds."""
    elapsed = []
    monkeypatch.setattr(deadline, "read_clock", lambda: float(len(elapsed)))
    return elapsed


def test_max_time_stops_run_within_one_evaluation(make_toolbox, ticks):
    toolbox = make_toolbox()
    batch_map = toolbox.map
    toolbox.register(
        "map", lambda function, batch: ticks.extend(batch) or batch_map(function, batch)
    )
    run = evolve(toolbox, 6, 1000, max_time=8.5)
    assert (run.stop_reason, run.evaluations) == ("max_time", 9)
    assert toolbox.evaluate(run.best) == pytest.approx(run.best.fitness.values)


def test_max_time_stops_long_training(X, target, ticks, monkeypatch):
    toolbox = structure.toolbox(X, target, cv=2, trainer=Adam(1000), random_state=0)
    monkeypatch.setattr(trainers, "_FLOPS_PER_CALL", 1)
    monkeypatch.setattr(trainers, "run_adam_steps", lambda *arguments: ticks.append(1))
    run, start_tick = evolve(toolbox, 1, 0), len(ticks)
    builder = toolbox.pool_builder
    builder.config = replace(builder.config, size=1, flop_multiplier=1.0, is_complementary=False)
    assert len(structure.pool(toolbox, run, max_time=10)) == 1
    assert len(ticks) - start_tick < 15


def test_zero_max_time_gives_usable_model(estimator_case, X, predict_rows):
    make_estimator, y = estimator_case
    model = make_estimator(generations=10**6, max_time=0).fit(X, y)
    assert model.run_.stop_reason == "max_time"
    assert np.isfinite(predict_rows(model)).all()


def test_memory_does_not_grow_with_generations(make_toolbox, monkeypatch):
    monkeypatch.setattr(structure.fitness, "_CACHE_SIZE", 4)
    toolbox, traced_bytes = make_toolbox(), {}

    def record_memory(run):
        run.logbook.clear()
        getattr(toolbox, "probabilities", []).clear()  # It duplicates a logbook column.
        if run.generation in (40, 100):
            gc.collect()
            traced_bytes[run.generation] = tracemalloc.get_traced_memory()[0]

    evolve(toolbox, 4, 1)  # Excludes allocations on first use from the trace.
    tracemalloc.start()
    try:
        evolve(toolbox, 4, 100, callbacks=record_memory, halloffame=tools.HallOfFame(3))
    finally:
        tracemalloc.stop()
    assert traced_bytes[100] - traced_bytes[40] < 40_000
