"""SIGKILL during a checkpointed fit, Ctrl-C, `max_time`, and the overhead of checkpoints."""

import multiprocessing
import os
import signal
import tempfile
import threading
import time
from pathlib import Path

import numpy as np
from measuring import (
    format_duration,
    make_friedman_data,
    print_heading,
    print_row,
    run_sections,
    time_call,
)

import deap_nn

X, Y = make_friedman_data(400, 8)
FAMILIES = ("EvolvedEnsemble", "EvolvedNetwork", "HybridGA", "Formula")


def fit_ensemble(checkpoint):
    """Fit a search, a pool and a formula, all of comparable duration."""
    combiner = deap_nn.FormulaRegressor(generations=60)
    model = deap_nn.EvolvedEnsembleRegressor(
        combiner=combiner, generations=2, checkpoint=checkpoint, n_jobs=1, random_state=0
    )
    model.fit(X, Y)
    logs = [run.logbook.select("nevals", "best") for run in (model.run_, model.combiner_.run_)]
    return model.predict(X).tolist(), logs


def measure_kills(options):
    fit_ensemble(None)  # Loads the kernels, which the forked children inherit.
    plain_seconds, expected = time_call(fit_ensemble, None)
    rng, kill_count, sections, match_count = (
        np.random.default_rng(0),
        2 if options.quick else 12,
        [],
        0,
    )
    with tempfile.TemporaryDirectory() as directory:
        checkpoint_seconds, _ = time_call(fit_ensemble, Path(directory, "whole.json"))
        while len(sections) < kill_count:
            path = Path(tempfile.mkdtemp(dir=directory), "run.json")
            child = multiprocessing.get_context("fork").Process(target=fit_ensemble, args=(path,))
            child.start()
            child.join(rng.uniform(0, checkpoint_seconds))
            child.kill()
            child.join()
            if child.exitcode == -signal.SIGKILL:
                sections.append(find_last_section(path))
                match_count += fit_ensemble(path) == expected
    print_heading(
        "SIGKILL at random moments", "Resumed to the same result", "Last section in the file"
    )
    counts = zip(*np.unique(sections, return_counts=True), strict=True)
    print_row(
        f"{match_count} of {kill_count}",
        ", ".join(f"{section}: {count}" for section, count in counts),
    )
    print_heading("The cost of checkpoints", "Without", "With")
    print_row(format_duration(plain_seconds), format_duration(checkpoint_seconds))
    if match_count < kill_count:
        raise SystemExit("A resumed fit differed.")


def find_last_section(path):
    text = path.read_text() if path.exists() else ""
    return next(
        (name for name in ("formula", "pool", "structures") if f'"{name}":{{' in text), "none"
    )


def measure_interrupt_delay(model, table, delay):
    timer = threading.Timer(delay, os.kill, (os.getpid(), signal.SIGINT))
    start_time = time.perf_counter()
    timer.start()
    try:
        model.fit(*table)
    except KeyboardInterrupt:
        return time.perf_counter() - start_time - delay
    raise SystemExit("The fit ended before Ctrl-C.")


def measure_stopping(options):
    limit = 1 if options.quick else 2
    columns = "Estimator", "Table", f"Fit with `max_time={limit}`", "Ctrl-C acts after"
    print_heading("Stopping an endless fit", *columns)
    for family in FAMILIES:
        estimator_class = getattr(deap_nn, f"{family}Regressor")
        for rows in (1000,) if options.quick else (1000, 100_000):
            table = make_friedman_data(rows, 20)
            estimator_class(generations=0, max_time=0.1).fit(*table)
            seconds, _ = time_call(estimator_class(generations=10**6, max_time=limit).fit, *table)
            delay = measure_interrupt_delay(estimator_class(generations=10**6), table, limit / 3)
            print_row(
                f"`{estimator_class.__name__}`",
                f"{rows:,} x 20",
                format_duration(seconds),
                format_duration(delay),
            )


if __name__ == "__main__":
    # A shell starts background jobs with SIGINT ignored, so an unlimited fit would never stop.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    run_sections(__doc__, {"kills": measure_kills, "stopping": measure_stopping})
