import contextlib
import gc
import os
import random
import signal
import warnings

import numpy as np
import pytest
from deap import algorithms, base, tools
from joblib import parallel_config

from deap_nn import ensemble, evolve, hybrid, vectorized
from deap_nn.evolution import Genome
from deap_nn.hybrid import local_search
from deap_nn.structure.training import FoldTrainer
from deap_nn.support import parallel

distributed = pytest.importorskip("distributed")


@pytest.fixture(scope="module")
def client():
    with (
        distributed.LocalCluster(
            n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None
        ) as cluster,
        distributed.Client(cluster, set_as_default=False) as client,
    ):
        yield client


@pytest.fixture
def use_dask(client):
    client.wait_for_workers(2)
    return lambda: parallel_config(backend="dask", client=client)


def list_data_plugins(client):
    gc.collect()
    names = client.run_on_scheduler(lambda dask_scheduler: list(dask_scheduler.worker_plugins))
    return [name for name in names if name.startswith("deap_nn")]


def test_fit_on_cluster_equals_serial_fit_and_sends_data_once(
    use_dask, estimator_cases, X, predict_rows, monkeypatch
):
    make_estimator, y = estimator_cases["EvolvedEnsembleRegressor"]
    expected, pickle_calls = predict_rows(make_estimator().fit(X, y)), []
    monkeypatch.setattr(
        FoldTrainer, "__getstate__", lambda self: pickle_calls.append(1) or vars(self), False
    )
    with use_dask():
        assert predict_rows(make_estimator(n_jobs=-1).fit(X, y)) == expected
    assert pickle_calls == [1]


def test_hybrid_fit_and_tree_run_equal_serial_results(
    use_dask, estimator_cases, X, predict_rows, summarize_run, monkeypatch
):
    def evolve_trees():
        toolbox = ensemble.toolbox(X, y, random_state=0)
        toolbox.evaluate.func.batch_size = 4
        return summarize_run(evolve(toolbox, 8, 2))

    make_estimator, y = estimator_cases["HybridGARegressor"]
    monkeypatch.setattr(local_search, "_MIN_FLOPS_FOR_THREADS", 0)
    expected = predict_rows(make_estimator().fit(X, y)), evolve_trees()
    with use_dask():
        assert (predict_rows(make_estimator(n_jobs=-1).fit(X, y)), evolve_trees()) == expected


def test_deap_loop_evaluates_batches_on_workers(use_dask, X):
    caller_pid = os.getpid()

    def get_remote_batch_size(genomes):
        return np.full(len(genomes), len(genomes) * (os.getpid() != caller_pid))

    toolbox = hybrid.toolbox(X, X[:, 0] > 0.5, 2, preset="paper", random_state=0)
    toolbox.register("evaluate", vectorized(get_remote_batch_size, batch_size=4))
    toolbox.set_objectives("max")
    random.seed(0)
    with use_dask():
        population, _ = algorithms.eaSimple(
            toolbox.population(n=8), toolbox, 1, 1, 2, verbose=False
        )
    assert {individual.fitness.values for individual in population} == {(4.0,)}


def test_negative_n_jobs_is_one_inside_worker(client):
    def count_all_workers():
        with warnings.catch_warnings(action="error"):
            return parallel.count_workers(-1)

    assert client.submit(count_all_workers).result() == 1


def test_workers_release_data_of_collected_toolbox(use_dask, client, toolboxes):
    initial_names = set(list_data_plugins(client))
    with use_dask():
        evolve(toolboxes["structure"], 4, 0)
    [name] = set(list_data_plugins(client)) - initial_names
    toolboxes.clear()
    assert any(name not in list_data_plugins(client) for _ in range(100))


def test_killed_worker_does_not_change_model(
    use_dask, client, estimator_cases, X, predict_rows, tmp_path
):
    def kill_at_first_training():
        from deap_nn.structure.training import FoldTrainer

        def kill_worker(*args, **kwargs):
            (tmp_path / "killed").touch()
            os.kill(os.getpid(), signal.SIGKILL)

        FoldTrainer.train = kill_worker

    make_estimator, y = estimator_cases["EvolvedEnsembleRegressor"]
    client.run(kill_at_first_training, workers=list(client.nthreads())[:1])
    with use_dask():
        model = make_estimator(n_jobs=-1).fit(X, y)
    assert (tmp_path / "killed").exists()
    assert predict_rows(model) == predict_rows(make_estimator().fit(X, y))


def test_killed_worker_does_not_change_seeded_run_with_large_individuals(use_dask, tmp_path):
    def evaluate(individual):
        with contextlib.suppress(FileNotFoundError):
            (tmp_path / "kill").unlink()
            os.kill(os.getpid(), signal.SIGKILL)
        return (sum(individual),)

    def evolve_population(n_jobs):
        random.seed(0)
        toolbox = base.Toolbox()
        toolbox.register("population", lambda n: [Genome([0.0] * 500) for _ in range(n)])
        toolbox.register("evaluate", evaluate)
        toolbox.register("select", tools.selRandom)
        toolbox.register("mutate", tools.mutGaussian, mu=0, sigma=1, indpb=0.1)
        return evolve(toolbox, 6, 2, cxpb=0, n_jobs=n_jobs).population

    expected = evolve_population(n_jobs=1)
    (tmp_path / "kill").touch()
    with use_dask():
        assert evolve_population(n_jobs=2) == expected
    assert not (tmp_path / "kill").exists()
