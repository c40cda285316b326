"""Scaling with rows, columns, threads and Dask workers.

To time another release, put a checkout of it on PYTHONPATH.
"""

import multiprocessing
import threading
import warnings
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import psutil
from joblib import parallel_config
from measuring import make_friedman_data, print_heading, print_row, run_sections, time_call
from sklearn.datasets import make_friedman1
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.exceptions import ConvergenceWarning
from sklearn.metrics import root_mean_squared_error
from sklearn.neural_network import MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from deap_nn import EvolvedEnsembleRegressor

ENSEMBLE = "EvolvedEnsembleRegressor"
MODELS = {
    ENSEMBLE: lambda: EvolvedEnsembleRegressor(random_state=0),
    "MLPRegressor": lambda: make_pipeline(
        StandardScaler(), MLPRegressor(early_stopping=True, random_state=0)
    ),
    "HistGradientBoostingRegressor": lambda: HistGradientBoostingRegressor(random_state=0),
}


def warm_up():
    EvolvedEnsembleRegressor().fit(*make_friedman_data(100, 5))


def measure_peak_memory(function, *args):
    """Return the peak increase in resident memory during a call, in megabytes, and its result."""
    process, stop_event = psutil.Process(), threading.Event()
    sizes = [process.memory_info().rss]

    def sample_memory():
        while not stop_event.wait(0.01):
            sizes.append(process.memory_info().rss)

    threading.Thread(target=sample_memory, daemon=True).start()
    result = function(*args)
    stop_event.set()
    return (max(sizes) - sizes[0]) / 1e6, result


def measure_fit(name, rows, columns):
    """Return seconds, test RMSE from the noiseless function, and the fit's megabytes."""
    warnings.simplefilter("ignore", ConvergenceWarning)
    warm_up()
    memory, (seconds, model) = measure_peak_memory(
        time_call, MODELS[name]().fit, *make_friedman_data(rows, columns)
    )
    X, noiseless_y = make_friedman1(2000, columns, random_state=1)
    return seconds, root_mean_squared_error(noiseless_y, model.predict(X)), memory


def report_fits(title, cases):
    print_heading(title, "Model", "Table", "Seconds", "Error", "Added MB")
    for name, rows, columns in cases:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as executor:
            seconds, error, peak = executor.submit(measure_fit, name, rows, columns).result()
        print_row(
            f"`{name}`", f"{rows:,} x {columns:,}", f"{seconds:.1f}", f"{error:.3f}", f"{peak:.0f}"
        )


def benchmark_large(options):
    rows = 2000 if options.quick else 100_000
    report_fits("Friedman #1, noise 1", [(name, rows, 20) for name in MODELS])


def benchmark_growth(options):
    shapes = [(500, 20), (5000, 20), (50_000, 20), (5000, 200), (60, 800), (60, 8000)]
    shapes = shapes[:1] if options.quick else shapes
    report_fits("Ten times the rows or columns", [(ENSEMBLE, *shape) for shape in shapes])


def benchmark_million(options):
    report_fits("A million rows", [(ENSEMBLE, 4000 if options.quick else 1_000_000, 20)])


def benchmark_workers(options):
    from distributed import Client, LocalCluster

    X, y = make_friedman_data(3000 if options.quick else 50_000, 20)

    def time_fit(n_jobs):
        return time_call(EvolvedEnsembleRegressor(n_jobs=n_jobs, random_state=0).fit, X, y)

    def print_result(name, seconds, model):
        is_same_model = np.array_equal(model.predict(X[:1000]), expected)
        print_row(
            name,
            f"{seconds:.1f}",
            f"{serial_seconds / seconds:.2f}x",
            "yes" if is_same_model else "NO",
        )

    warm_up()
    print_heading(f"Workers, {len(X):,} x 20", "Workers", "Seconds", "Speed-up", "Same model")
    serial_seconds, model = time_fit(1)
    expected = model.predict(X[:1000])
    print_result("1 thread", serial_seconds, model)
    print_result("2 threads", *time_fit(2))
    cluster_options = {"host": "127.0.0.1", "dashboard_address": None}
    with (
        LocalCluster(n_workers=2, threads_per_worker=1, **cluster_options) as cluster,
        Client(cluster) as client,
    ):
        client.run(warm_up)
        with parallel_config(backend="dask"):
            print_result("2 Dask workers", *time_fit(-1))


if __name__ == "__main__":
    sections = benchmark_large, benchmark_growth, benchmark_million, benchmark_workers
    run_sections(
        __doc__, {section.__name__.removeprefix("benchmark_"): section for section in sections}
    )
