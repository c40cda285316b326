import array
import operator
import pickle
import random
import signal
import subprocess
import sys

import numpy as np
import pytest
from deap import base, gp, tools
from sklearn.model_selection import KFold

from deap_nn import FormulaRegressor, evolve, hybrid, problems
from deap_nn.evolution import FitnessMax
from deap_nn.structure.training import FoldTrainer
from deap_nn.support import deadline
from deap_nn.trees.nodes import Tree


def test_resumed_run_equals_uninterrupted_run(make_toolbox, summarize_run, path):
    def run_evolution(generations, **options):
        toolbox, stats = (
            make_toolbox(),
            tools.Statistics(lambda individual: individual.fitness.values[0]),
        )
        stats.register("mean", np.mean)
        extras = {"stats": tools.MultiStatistics(first=stats), "halloffame": tools.HallOfFame(4)}
        return toolbox, evolve(toolbox, 6, generations, **extras, **options)

    run_evolution(5, checkpoint=path)
    generations_seen = []
    toolbox, resumed = run_evolution(
        10, checkpoint=path, callbacks=lambda run: generations_seen.append(run.generation)
    )
    expected_toolbox, expected = run_evolution(10)
    assert generations_seen == [6, 7, 8, 9, 10]
    assert summarize_run(resumed) == summarize_run(expected)
    assert resumed.logbook.chapters["first"].select("mean") == (
        expected.logbook.chapters["first"].select("mean")
    )
    assert np.array_equal(
        getattr(toolbox, "probabilities", 0), getattr(expected_toolbox, "probabilities", 0)
    )
    assert summarize_run(
        run_evolution(10, checkpoint=path, callbacks=pytest.fail)[1]
    ) == summarize_run(expected)


def test_truncated_generation_is_repeated_on_resume(make_toolbox, summarize_run, path):
    for limit in ({"max_time": 0}, {"max_evaluations": 3}, {"max_evaluations": 15}):
        evolve(make_toolbox(), 6, 5, checkpoint=path, **limit)
    resumed = evolve(make_toolbox(), 6, 5, checkpoint=path)
    assert summarize_run(resumed) == summarize_run(evolve(make_toolbox(), 6, 5))


def test_changed_data_or_size_is_rejected_and_file_is_unchanged(make_toolbox, X, path):
    evolve(make_toolbox(), 6, 1, checkpoint=path)
    original_content, other = path.read_bytes(), X.copy()
    other[5, 1] += 0.01
    for toolbox, size in ((make_toolbox(other), 6), (make_toolbox(), 8)):
        with pytest.raises(ValueError, match="other data, settings"):
            evolve(toolbox, size, 2, checkpoint=path)
    assert path.read_bytes() == original_content


@pytest.mark.parametrize("length", [0, 10, -10])
def test_truncated_file_is_rejected_and_unchanged(length, toolboxes, path):
    evolve(toolboxes["blend"], 4, 1, checkpoint=path)
    path.write_bytes(original_content := path.read_bytes()[:length])
    with pytest.raises(ValueError, match=r"not a deap_nn checkpoint|truncated"):
        evolve(toolboxes["blend"], 4, 2, checkpoint=path)
    assert path.read_bytes() == original_content


class Bits(list):
    pass


class PackedBits(array.array):
    def __deepcopy__(self, memo):
        return attach_fitness(PackedBits("b", self), self.fitness.values)


def attach_fitness(individual, values=()):
    individual.fitness = FitnessMax(values)
    return individual


def sum_weighted_bits(individual, weights):
    return (float(np.dot(individual, weights)),)


def make_plain_toolbox(container=Bits, weights=range(30)):
    def create_individual():
        return attach_fitness(container([random.randint(0, 1) for _ in range(30)]))

    toolbox = base.Toolbox()
    toolbox.register("population", tools.initRepeat, list, create_individual)
    toolbox.register("evaluate", sum_weighted_bits, weights=np.array(weights))
    toolbox.register("select", tools.selTournament, tournsize=2)
    toolbox.register("mate", tools.cxTwoPoint)
    toolbox.register("mutate", tools.mutFlipBit, indpb=0.05)
    return toolbox


@pytest.mark.parametrize("container", [Bits, lambda bits: PackedBits("b", bits)])
def test_plain_toolbox_resumes_with_global_generator_state(container, summarize_run, path):
    random.seed(1)
    expected = evolve(make_plain_toolbox(container), 8, 6)
    random.seed(1)
    evolve(make_plain_toolbox(container), 8, 3, checkpoint=path)
    random.seed(2)
    assert summarize_run(
        evolve(make_plain_toolbox(container), 8, 6, checkpoint=path)
    ) == summarize_run(expected)
    with pytest.raises(ValueError, match="other data"):
        evolve(make_plain_toolbox(container, range(1, 31)), 8, 6, checkpoint=path)


def test_custom_primitive_is_saved_by_name(X, target, summarize_run, path):
    def run_evolution(generations, **options):
        model = FormulaRegressor(functions=["add"], population_size=30, random_state=0, **options)
        model.configure = lambda toolbox: toolbox.pset.addPrimitive(operator.neg, 1)
        return model.set_params(generations=generations).fit(X, target).run_

    run_evolution(2, checkpoint=path)
    assert '"neg"' in path.read_text()
    assert summarize_run(run_evolution(4, checkpoint=path)) == summarize_run(run_evolution(4))


def test_unsupported_checkpoint_setup_raises_before_run(path):
    toolbox, pset = make_plain_toolbox(), gp.PrimitiveSet("main", 1)
    with pytest.raises(FileNotFoundError, match="nowhere"):
        evolve(toolbox, 4, 1, checkpoint=path.parent / "nowhere" / "run.json")
    with pytest.raises(ValueError, match=r"toolbox\.pset"):
        evolve(toolbox, population=[Tree([pset.mapping["ARG0"]])], checkpoint=path)
    toolbox.register("generate", toolbox.population, n=4)
    toolbox.register("update", pytest.fail)
    with pytest.raises(ValueError, match="generate and update"):
        evolve(toolbox, checkpoint=path)


KILL_DURING_WRITE_CODE = """
import os, signal, sys
from deap_nn import evolve, hybrid, problems
from deap_nn.evolution import checkpoint
checkpoint._WRITE_INTERVAL_RATIO = 0
def install_kill(run):
    if run.generation == 6:
        os.fsync = lambda file: (os.ftruncate(file, 99), os.kill(os.getpid(), signal.SIGKILL))
toolbox = hybrid.toolbox(*problems.parity(5), 2, preset="paper", random_state=0)
evolve(toolbox, 6, 10, checkpoint=sys.argv[1], callbacks=install_kill)
"""


def test_kill_during_write_preserves_previous_checkpoint(summarize_run, path):
    def run_evolution(**options):
        toolbox = hybrid.toolbox(*problems.parity(5), 2, preset="paper", random_state=0)
        return evolve(toolbox, 6, 10, **options)

    process = subprocess.run([sys.executable, "-c", KILL_DURING_WRITE_CODE, path])
    assert process.returncode == -signal.SIGKILL
    generations_seen = []
    resumed = run_evolution(
        checkpoint=path, callbacks=lambda run: generations_seen.append(run.generation)
    )
    assert generations_seen == [6, 7, 8, 9, 10]
    assert summarize_run(resumed) == summarize_run(run_evolution())


def test_resumed_fit_equals_fit_with_larger_budget(estimator_case, X, predict_rows, path):
    make_estimator, y = estimator_case
    expected = make_estimator(generations=3).fit(X, y)
    first = make_estimator(checkpoint=path).fit(X, y)
    warm_model = pickle.loads(pickle.dumps(make_estimator().fit(X, y)))
    for model, previous_run in [
        (make_estimator(checkpoint=path, generations=3), first.run_),
        (warm_model.set_params(warm_start=True, generations=3), warm_model.run_),
    ]:
        assert predict_rows(model.fit(X, y)) == predict_rows(expected)
        assert model.run_.logbook.select("seconds")[:2] == previous_run.logbook.select("seconds")
        with pytest.raises(ValueError, match=r"other data|data and settings of the last fit"):
            model.fit(X[::-1], y)
        assert predict_rows(model) == predict_rows(expected)


def test_unseeded_fit_resumes_with_saved_seed(estimator_cases, X, predict_rows, path):
    make_estimator, y = estimator_cases["EvolvedEnsembleRegressor"]
    first, second = (make_estimator(random_state=None, checkpoint=path).fit(X, y) for _ in range(2))
    assert predict_rows(first) == predict_rows(second)


def test_interrupted_pool_keeps_finished_networks(
    estimator_cases, X, predict_rows, path, monkeypatch
):
    make_estimator, y = estimator_cases["EvolvedEnsembleRegressor"]
    expected, refit, calls = predict_rows(make_estimator().fit(X, y)), FoldTrainer.refit, []

    def fail_on_third_call(*arguments):
        calls.append(1)
        if len(calls) == 3:
            raise KeyboardInterrupt
        return refit(*arguments)

    monkeypatch.setattr(FoldTrainer, "refit", fail_on_third_call)
    with pytest.raises(KeyboardInterrupt) as interrupt:
        make_estimator(checkpoint=path).fit(X, y)
    assert interrupt.value.run.stop_reason == "generations"
    assert predict_rows(make_estimator(checkpoint=path).fit(X, y)) == expected
    assert len(calls) == 5  # Two folds of the first network, the failure, two of the second.


def test_warm_start_accepts_other_pool_size_and_combiner(estimator_cases, X, predict_rows):
    make_estimator, y = estimator_cases["EvolvedEnsembleRegressor"]
    model = make_estimator(warm_start=True).fit(X, y)
    for change in ({"pool_size": 3}, {"pool_size": 3, "combiner": FormulaRegressor(max_size=3)}):
        assert predict_rows(model.set_params(**change).fit(X, y)) == predict_rows(
            make_estimator(**change).fit(X, y)
        )


def test_changed_cv_is_rejected_and_file_is_unchanged(estimator_cases, X, path):
    make_estimator, y = estimator_cases["EvolvedNetworkRegressor"]
    make_estimator(cv=KFold(2), checkpoint=path).fit(X, y)
    original_content = path.read_bytes()
    with pytest.raises(ValueError, match="other data"):
        make_estimator(cv=KFold(3), checkpoint=path).fit(X, y)
    assert path.read_bytes() == original_content


def test_hybrid_fit_reuses_saved_decay(estimator_cases, X, predict_rows, path, monkeypatch):
    make_estimator, y = estimator_cases["HybridGARegressor"]
    expected = predict_rows(make_estimator(generations=2).fit(X, y))
    make_estimator(checkpoint=path).fit(X, y)
    monkeypatch.setattr("deap_nn.estimators.hybrid.cross_validate_decay", pytest.fail)
    assert predict_rows(make_estimator(checkpoint=path, generations=2).fit(X, y)) == expected


def test_warm_start_resumes_from_last_complete_generation_before_timeout(
    estimator_cases, X, predict_rows, monkeypatch
):
    def advance_clock(toolbox):
        toolbox.register("report", lambda: reports.append(1) or {})

    make_estimator, y = estimator_cases["FormulaRegressor"]
    reports = []
    with monkeypatch.context() as patch:
        patch.setattr(deadline, "read_clock", lambda: 100.0 * (len(reports) > 2))
        model = make_estimator(warm_start=True, generations=5, max_time=10, configure=advance_clock)
        assert model.fit(X, y).run_.stop_reason == "max_time"
    seconds = model.run_.logbook.select("seconds")
    model.set_params(max_time=None).fit(X, y)
    assert model.run_.logbook.select("seconds")[:3] == seconds[:3]
    assert predict_rows(model) == predict_rows(make_estimator(generations=5).fit(X, y))
