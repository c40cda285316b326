"""The speed of fitting, prediction, weight evolution and storage, against peers, on one core.

Every peer gets standardised inputs and, for regression, standardised targets.
"""

import itertools
import os
import subprocess
import sys
import tempfile
import time
import warnings
from functools import partial
from pathlib import Path

import joblib
import numpy as np
import pandas as pd
import pygad
from measuring import (
    call_isolated_peer,
    format_duration,
    make_friedman_data,
    measure_min_seconds,
    print_heading,
    print_row,
    run_sections,
    time_call,
)
from sklearn.compose import TransformedTargetRegressor
from sklearn.exceptions import ConvergenceWarning
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler, scale
from threadpoolctl import threadpool_limits

import deap_nn
from deap_nn import Network, evolve, hybrid

FAMILIES = ("EvolvedEnsemble", "EvolvedNetwork", "HybridGA")
HIDDEN, POPULATION = 8, 32
MAX_TIME = 2
CLASS_THRESHOLD = 14  # About the median of Friedman's target.
DEPENDENCIES = "deap.gp, deap.tools, joblib, narwhals, numba, sklearn.base, threadpoolctl, tqdm"


def list_table_shapes(options):
    if options.quick:
        return [(100, 5)]
    return [(100, 5), (10_000, 5), (100_000, 5), (100, 500), (10_000, 500)]


def format_shape(rows, columns):
    return f"{rows:,} x {columns}"


def make_scaled_mlp(kind, **settings):
    if kind == "Classifier":
        return make_pipeline(StandardScaler(), MLPClassifier(random_state=0, **settings))
    pipeline = make_pipeline(StandardScaler(), MLPRegressor(random_state=0, **settings))
    return TransformedTargetRegressor(pipeline, transformer=StandardScaler())


def make_estimator(name, **settings):
    return getattr(deap_nn, name)(n_jobs=1, random_state=0, **settings)


def benchmark_fits(options):
    names = [f"`{family}…`" for family in FAMILIES]
    print_heading(f"Score and seconds with `max_time={MAX_TIME}`", "Task", "Table", *names, "MLP")
    for kind, task in (("Regressor", "numbers"), ("Classifier", "classes")):
        for shape in list_table_shapes(options)[: None if kind == "Regressor" else 2]:
            (X, y), (X_test, y_test) = (
                make_friedman_data(*shape),
                make_friedman_data(2000, shape[1], seed=1),
            )
            y, y_test = (
                values > CLASS_THRESHOLD if kind == "Classifier" else values
                for values in (y, y_test)
            )
            # Give MLPRegressor about as many operations as fit into MAX_TIME.
            epochs = int(np.clip(3e8 / (len(X) * (shape[1] + 150)), 1, 2000))
            models = [make_estimator(family + kind, max_time=MAX_TIME) for family in FAMILIES]
            if shape in ((100, 5), (10_000, 5)):
                for family in FAMILIES:
                    make_estimator(family + kind, max_time=1).fit(X, y)  # Loads the kernels.
            results = []
            for model in (*models, make_scaled_mlp(kind, max_iter=epochs)):
                seconds, _ = time_call(model.fit, X, y)
                results.append(f"{model.score(X_test, y_test):.3f} in {seconds:.2f} s")
            print_row(task, format_shape(*shape), *results)


def benchmark_predictions(options):
    X, y = make_friedman_data(100 if options.quick else 500, 20)
    large_X = make_friedman_data(1000 if options.quick else 100_000, 20, seed=1)[0]
    frame = pd.DataFrame(X).add_prefix("x")
    print_heading(
        "An estimator's `predict`", "Model", "1 row", "1 row of pandas", f"{len(large_X):,} rows"
    )
    factories = {
        f"`{family}Regressor`": partial(make_estimator, f"{family}Regressor") for family in FAMILIES
    }
    factories["`MLPRegressor` and its scalers"] = partial(make_scaled_mlp, "Regressor")
    for name, make in factories.items():
        array_model, frame_model = make().fit(X, y), make().fit(frame, y)
        calls = (
            (array_model.predict, X[:1]),
            (frame_model.predict, frame[:1]),
            (array_model.predict, large_X),
        )
        print_row(
            name, *(format_duration(measure_min_seconds(*call, timeout=0.3)) for call in calls)
        )


def benchmark_network(options):
    large_X = scale(make_friedman_data(10_000 if options.quick else 1_000_000, 20)[0])
    X, y = large_X[:200], large_X[:200, 0]
    print_heading("`Network.predict`", "Shape", "Rows", "deap_nn", "`MLPRegressor`", "Ratio")
    for hidden, activation in [((10,), "tanh"), ((32, 32), "tanh"), ((100,), "relu")]:
        network = Network.untrained(X, y, hidden, activation=activation, random_state=0)
        peer = MLPRegressor(hidden_layer_sizes=hidden, activation=activation, max_iter=1).fit(X, y)
        network.predict(X)
        for rows in (large_X[:1], large_X):
            our_seconds, peer_seconds = (
                measure_min_seconds(model.predict, rows, timeout=0.7) for model in (network, peer)
            )
            results = (
                f"{len(rows):,}",
                format_duration(our_seconds),
                format_duration(peer_seconds),
                f"{peer_seconds / our_seconds:.1f}x",
            )
            print_row(f"{network.architecture} {activation}", *results)


def measure_throughput(run, timeout=0.5):
    """Return the evaluations per second of `run`, which returns its evaluation count."""
    start_time, count = time.perf_counter(), 0
    while not count or time.perf_counter() - start_time < timeout:
        count += run()
    return count / (time.perf_counter() - start_time)


def run_standard_ga(X, y, generations):
    toolbox = hybrid.standard_toolbox(X, y, HIDDEN, random_state=0)
    return evolve(toolbox, POPULATION, generations).evaluations


def run_pygad(X, y, generations):
    """Evolve all weights as real genes, maximizing the number of correct predictions."""
    split_index, calls = (X.shape[1] + 1) * HIDDEN, itertools.count()

    def count_correct(ga, genes, index):
        next(calls)
        first, second = genes[:split_index].reshape(-1, HIDDEN), genes[split_index:]
        return int(((np.tanh(X @ first[:-1] + first[-1]) @ second[:-1] > -second[-1]) == y).sum())

    settings = {
        "sol_per_pop": POPULATION,
        "num_genes": split_index + HIDDEN + 1,
        "suppress_warnings": True,
    }
    pygad.GA(generations, POPULATION // 2, count_correct, random_seed=0, **settings).run()
    return next(calls)


def benchmark_weights(options):
    cases = [(*shape, 10 if np.prod(shape) < 10**5 else 2) for shape in list_table_shapes(options)]
    isolated_rates = {}
    if options.peers:
        settings = {"cases": cases, "hidden": HIDDEN, "population": POPULATION}
        isolated_rates["thefittest"] = call_isolated_peer(
            options.peers, "measure_thefittest", **settings
        )
    print_heading(
        "Evolving all weights: networks a second", "Table", "deap_nn", "PyGAD", *isolated_rates
    )
    run_standard_ga(np.eye(2), [0, 1], 1)  # Loads the kernels.
    for index, (*shape, generations) in enumerate(cases):
        X, y = make_friedman_data(*shape)
        table = scale(X), y > CLASS_THRESHOLD
        rates = [
            measure_throughput(partial(run, *table, generations))
            for run in (run_standard_ga, run_pygad)
        ]
        rates += [peer_rates[index] for peer_rates in isolated_rates.values()]
        print_row(format_shape(*shape), *(f"{rate:,.0f}" for rate in rates))


def measure_in_subprocess(setup, code, **variables):
    """Return the CPU seconds that `code` takes after `setup`, with these environment variables."""
    clock = "time.process_time()"
    program = f"import time; {setup}; start = {clock}; {code}; print({clock} - start)"
    return float(
        subprocess.check_output([sys.executable, "-c", program], env=os.environ | variables)
    )


def benchmark_files(options):
    model = make_estimator("EvolvedEnsembleRegressor").fit(
        *make_friedman_data(100 if options.quick else 1000, 20)
    )
    with tempfile.TemporaryDirectory() as directory:
        json_path, pickle_path = Path(directory, "model.json"), Path(directory, "model.pickle")
        print_heading("A default ensemble's file", "Format", "Save", "Load", "Size")
        formats = {
            "`deap_nn.save`": (deap_nn.save, deap_nn.load, json_path),
            "joblib": (joblib.dump, joblib.load, pickle_path),
        }
        for name, (save, load, path) in formats.items():
            times = measure_min_seconds(save, model, path), measure_min_seconds(load, path)
            print_row(name, *map(format_duration, times), f"{path.stat().st_size / 1e3:,.0f} kB")
        report_startup(json_path, directory)


def report_startup(model_file, empty_directory):
    # An installed package has its bytecode cached, so let each step's first run write it.
    bytecode = {"PYTHONPYCACHEPREFIX": empty_directory, "PYTHONDONTWRITEBYTECODE": ""}
    seconds = partial(measure_in_subprocess, **bytecode)
    predict = f"deap_nn.load({str(model_file)!r}).predict([[0.5] * 20])"
    steps = {
        "Import the dependencies": ("pass", f"import {DEPENDENCIES}"),
        "Then `import deap_nn`": (f"import {DEPENDENCIES}", "import deap_nn"),
        "Then load and predict": ("import deap_nn", predict),
    }
    print_heading("A new process", "Step", "Time")
    for name, step in steps.items():
        print_row(name, format_duration(min(seconds(*step) for _ in range(3))))
    compile_seconds = seconds("import deap_nn", predict, NUMBA_CACHE_DIR=empty_directory)
    print_row("The same, with no compiled kernels yet", format_duration(compile_seconds))


if __name__ == "__main__":
    warnings.simplefilter("ignore", ConvergenceWarning)
    sections = (
        benchmark_fits,
        benchmark_predictions,
        benchmark_network,
        benchmark_weights,
        benchmark_files,
    )
    with threadpool_limits(1):
        run_sections(
            __doc__, {section.__name__.removeprefix("benchmark_"): section for section in sections}
        )
