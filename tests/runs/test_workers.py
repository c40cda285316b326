import os
import pickle
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import joblib
import numpy as np
import pytest
from deap import creator, tools
from joblib.externals.loky import ProcessPoolExecutor
from sklearn.model_selection import GridSearchCV
from threadpoolctl import threadpool_info, threadpool_limits

from deap_nn import ensemble, evolve
from deap_nn.ensemble import fitness
from deap_nn.networks.kernels.blas import single_threaded_blas
from deap_nn.support import parallel


def test_model_is_independent_of_n_jobs_and_concurrent_fits(estimator_case, X, predict_rows):
    make_estimator, y = estimator_case
    with ThreadPoolExecutor(3) as threads:
        models = list(threads.map(lambda n: make_estimator(n_jobs=n).fit(X, y), [1, 2, 3]))
    assert list(map(predict_rows, models)) == [predict_rows(make_estimator().fit(X, y))] * 3


def test_blas_limit_applies_in_any_thread_and_is_restored():
    def get_thread_counts():
        return {pool["num_threads"] for pool in threadpool_info() if pool["user_api"] == "blas"}

    def get_limited_thread_counts():
        with single_threaded_blas:
            return get_thread_counts()

    with threadpool_limits(2, "blas"), ThreadPoolExecutor(1) as other:
        expected = get_thread_counts()
        assert (
            get_limited_thread_counts() == other.submit(get_limited_thread_counts).result() == {1}
        )
        assert get_thread_counts() == expected


def test_fit_does_not_change_global_generators_or_creator(estimator_case, X, path):
    def get_global_state():
        return random.getstate(), pickle.dumps(np.random.get_state()), dict(vars(creator))  # noqa: NPY002

    make_estimator, y = estimator_case
    make_estimator(random_state=None, checkpoint=path).fit(X, y)
    random.random()
    expected = get_global_state()
    make_estimator(random_state=None, checkpoint=path, generations=2).fit(X, y)
    assert get_global_state() == expected


def test_single_precision_scores_match_double_for_any_thread_count(rng, monkeypatch):
    X = rng.standard_normal((30_000, 3))
    for y, task, outputs in (
        (X[:, 0] * X[:, 1], "regression", X),
        (X[:, 0] > 0, "classification", np.stack([-X, X], axis=2)),
    ):
        single = ensemble.toolbox(outputs, y, task=task, random_state=0)
        with monkeypatch.context() as patch:
            patch.setattr(fitness, "_MIN_FLOAT32_ROWS", np.inf)
            double = ensemble.toolbox(outputs, y, task=task, random_state=0)
        trees = [single.individual() for _ in range(200)]
        scores = single.map(single.evaluate, trees)
        assert single.map(single.evaluate, trees, n_jobs=2) == scores
        np.testing.assert_allclose(scores, double.map(double.evaluate, trees), rtol=2e-3)


SUBPROCESS_CODE = """
import pickle, sys
import deap_nn
X, fitted, toolboxes = pickle.load(sys.stdin.buffer)
predict_rows = lambda model: getattr(model, "predict_proba", model.predict)(X).tolist()
results = [(predict_rows(model), predict_rows(model.fit(X, y))) for model, y in fitted]
pickle.dump((results, [deap_nn.evolve(toolbox, 4, 2) for toolbox in toolboxes]), sys.stdout.buffer)
"""


def test_results_are_equal_in_process_with_other_hash_seed(
    estimator_cases, toolboxes, X, predict_rows, summarize_run
):
    fitted = [(make_estimator().fit(X, y), y) for make_estimator, y in estimator_cases.values()]
    toolbox_list = list(toolboxes.values())
    other = "2" if os.environ.get("PYTHONHASHSEED") == "1" else "1"
    process = subprocess.run(
        [sys.executable, "-c", SUBPROCESS_CODE],
        input=pickle.dumps((X, fitted, toolbox_list)),
        env=os.environ | {"PYTHONHASHSEED": other},
        stdout=subprocess.PIPE,
        check=True,
    )
    results, runs = pickle.loads(process.stdout)
    assert results == [(predict_rows(model), predict_rows(model)) for model, _ in fitted]
    assert list(map(summarize_run, runs)) == [
        summarize_run(evolve(toolbox, 4, 2)) for toolbox in toolbox_list
    ]


@pytest.fixture(scope="module")
def processes():
    with ProcessPoolExecutor(1) as pool:
        yield pool


def test_spawned_islands_in_process_pool_differ_and_migrate(make_toolbox, processes, summarize_run):
    toolbox = make_toolbox()
    islands = [evolve(toolbox, 6, 0).population] * 2
    for _ in range(2):
        futures = [
            processes.submit(evolve, child, generations=2, population=island)
            for child, island in zip(toolbox.spawn(2), islands, strict=True)
        ]
        runs = [future.result() for future in futures]
        assert summarize_run(runs[0]) != summarize_run(runs[1])
        islands = [run.population for run in runs]
        migrant = tools.selBest(islands[0], 1)[0]
        tools.migRing(islands, 1, tools.selBest)
        assert migrant in islands[1]


def test_loky_backend_gives_serial_model(estimator_cases, X, predict_rows):
    make_estimator, y = estimator_cases["EvolvedEnsembleRegressor"]
    with joblib.parallel_config(backend="loky", max_nbytes=0):
        model = make_estimator(n_jobs=2).fit(X, y)
    assert predict_rows(model) == predict_rows(make_estimator().fit(X, y))


def test_negative_n_jobs_is_one_inside_parallel_search(estimator_cases, X, monkeypatch):
    make_estimator, y = estimator_cases["EvolvedNetworkRegressor"]
    monkeypatch.setattr(joblib._parallel_backends, "cpu_count", lambda: 8)
    monkeypatch.setattr(parallel, "Parallel", pytest.fail)
    search = GridSearchCV(
        make_estimator(n_jobs=-1), {"max_neurons": [1, 2]}, cv=2, n_jobs=2, refit=False
    )
    with joblib.parallel_config(backend="threading"):
        assert np.isfinite(search.fit(X, y).best_score_)


def test_negative_n_jobs_respects_cpu_limit(monkeypatch):
    monkeypatch.setenv("LOKY_MAX_CPU_COUNT", "1")
    assert parallel.count_workers(-1) == 1


def test_multiprocessing_backend_runs_function_that_workers_cannot_import():
    with joblib.parallel_config(backend="multiprocessing"):
        assert parallel.run_tasks(lambda value: 2 * value, [(1,), (2,)], 2, "processes") == [2, 4]
