import json
import os
import subprocess
import sys
from dataclasses import fields, is_dataclass, replace

import numpy as np
import pytest
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import Ridge
from sklearn.model_selection import KFold

import deap_nn
from deap_nn import Network, export, load, problems, save
from deap_nn.control import Policy
from deap_nn.estimators.sklearn_combiner import SklearnCombiner
from deap_nn.networks import Activation, Adam, Architecture, Loss, as_loss
from deap_nn.structure import Space
from deap_nn.support.json_envelope import read_document, write_document
from deap_nn.trees.programs import UserFunction

SMALL_BUDGET = {"population_size": 3, "generations": 0, "random_state": 0}


def test_loaded_model_predicts_exports_and_saves_identically(kind, samples, path):
    model, X = samples.fit_model(kind)
    save(model, path)
    text, loaded = path.read_text(), load(path)
    assert type(loaded) is type(model)
    assert samples.compute_results(loaded, X) == samples.compute_results(model, X)
    assert export.to_python(loaded) == export.to_python(model)
    assert repr(loaded) == repr(model)
    json.loads(text, parse_constant=pytest.fail)
    save(loaded, path)
    assert path.read_text() == text


def test_format_1_file_predicts_as_released(kind, samples):
    file, X, expected = samples.read_fixture(kind)
    actual = samples.compute_results(load(file), X)
    assert actual.keys() == expected.keys()
    for name, values in expected.items():
        if np.asarray(values).dtype.kind == "f":
            np.testing.assert_allclose(actual[name], values, rtol=1e-9, atol=1e-12)
        else:
            assert actual[name] == values


def assert_same(actual, expected):
    """Compare field by field, so that a field missing from the format is detected."""
    assert type(actual) is type(expected)
    if is_dataclass(expected):
        for field in fields(expected):
            assert_same(getattr(actual, field.name), getattr(expected, field.name))
    elif isinstance(expected, dict):
        assert_same(tuple(actual.items()), tuple(expected.items()))
    elif isinstance(expected, tuple):
        for pair in zip(actual, expected, strict=True):
            assert_same(*pair)
    else:
        np.testing.assert_equal(actual, expected)


def test_round_trip_preserves_every_component_and_shared_derived_inputs(samples, path):
    estimator, X = samples.create_complete_model()
    save(estimator, path)
    assert samples.compute_results(load(path), X) == samples.compute_results(estimator, X)
    save(estimator.model_, path)
    assert_same(model := load(path), estimator.model_)
    assert model.networks[0].inputs.derived[0] is model.networks[1].inputs.derived[0]
    assert model.assessment.pool[1] is model.networks[1]
    assert model.combiner is model.front[-1]
    assert len(read_document(path, "model")["derived"]) == 4
    for network in model.networks:
        save(network, path)
        assert_same(load(path), network)


def test_loaded_policy_returns_same_actions(samples, path):
    policy, observations = samples.create_policy()
    save(policy, path)
    np.testing.assert_equal(list(map(load(path), observations)), list(map(policy, observations)))
    save(Policy(Network(Architecture(1, [], 2), [-1, 0, 1, 0]), "discrete", 3, 4), path)
    assert [load(path)([x]) for x in (-1, 1)] == [3, 4]


@pytest.mark.parametrize(
    "parameters",
    [{"loss": "quantile", "quantile": 0.9}, {"loss": "absolute_error"}, {"loss": as_loss("gamma")}],
    ids=str,
)
def test_round_trip_preserves_loss_in_model_and_parameters(parameters, path, rng):
    X = 1 + rng.random((20, 2))
    save(model := deap_nn.BlendRegressor("mean", **parameters).fit(X, X.mean(axis=1)), path)
    loaded = load(path)
    assert loaded.get_params() == model.get_params()
    assert loaded.model_.loss.name == model.model_.loss.name
    assert loaded.model_.loss.quantile == model.model_.loss.quantile


def test_format_1_marks_ramps_by_row_order_and_has_symmetric_intervals(samples, path):
    record = read_document(samples.read_fixture("Network")[0], "model")
    record["inputs"]["table"][:, 0] = 0, 0, 2
    write_document(path, "model", record)
    assert load(path).inputs.is_ramp.tolist() == [False, True, False]
    file, X, _ = samples.read_fixture("EvolvedEnsembleRegressor")
    model = load(file)
    np.testing.assert_allclose(model.predict_interval(X).mean(axis=1), model.predict(X))
    assert model.model_.legacy is None
    assert model.oof_metrics_ == {"r2": read_document(file, "model")["assessment"]["oof_score"]}


@pytest.mark.parametrize(
    "labels",
    [
        [False, True],
        [-3, 2**60],
        [1.0, 2.0],
        ["a", "é\n"],
        np.uint8([0, 9]),
        np.array([0, 5], "M8[D]"),
    ],
    ids=str,
)
def test_round_trip_preserves_types_of_labels_and_class_weights(labels, path, rng):
    y = np.array(labels)[np.arange(20) % 2]
    weights = None if y.dtype.kind == "M" else dict(zip(np.array(labels), [1, 2.5], strict=True))
    model = deap_nn.HybridGAClassifier(2, decay=1, class_weight=weights, **SMALL_BUDGET)
    save(model.fit(rng.random((20, 2)), y), path)
    loaded = load(path)
    assert loaded.classes_.dtype == model.classes_.dtype
    assert loaded.classes_.tolist() == model.classes_.tolist()
    assert loaded.class_weight == weights


@pytest.mark.parametrize("bounds", [(1, 2), (1, None), (-np.inf, 2)], ids=str)
def test_loaded_model_and_export_clip_to_target_bounds(bounds, path, rng):
    X, namespace = 1 + rng.random((20, 2)), {}
    save(deap_nn.BlendRegressor("mean", target_bounds=bounds).fit(X, X.mean(axis=1)), path)
    loaded, X_new = load(path), 10 * X - 14
    expected = np.clip(X_new.mean(axis=1), *bounds)
    exec(export.to_python(loaded), namespace)
    np.testing.assert_allclose(loaded.predict(X_new), expected)
    np.testing.assert_allclose(namespace["predict"](X_new), expected)
    np.testing.assert_allclose(clone(loaded).fit(X, X.mean(axis=1)).predict(X_new), expected)


def test_round_trip_preserves_multilabel_predictions(path):
    X, y = problems.adder(1)
    save(model := deap_nn.HybridGAClassifier(3, **SMALL_BUDGET).fit(X, y), path)
    assert np.array_equal(load(path).predict_proba(X), model.predict_proba(X))


def test_formula_selected_from_front_is_saved(samples, path):
    model, X = samples.fit_model("FormulaRegressor")
    model.formula_ = model.front_[0]
    save(model, path)
    assert np.array_equal(load(path).predict(X), model.predict(X))
    assert list(map(str, load(path).front_)) == list(map(str, model.front_))


def test_only_plain_parameters_are_saved_and_loaded_estimator_can_refit(path, rng):
    X, y = rng.random((30, 2)), rng.random(30)
    model = deap_nn.EvolvedEnsembleRegressor(
        combiner=deap_nn.FormulaRegressor(functions=["add"], generations=1),
        pool_size=2,
        max_neurons=2,
        effort=0.1,
        space=Space(1, 2, ["tanh"]),
        trainer=Adam(),
        cv=KFold(2),
        configure=id,
        checkpoint=str(path.with_name("run.json")),
        **SMALL_BUDGET,
    )
    save(model.fit(X, y), path)
    loaded = load(path)
    assert {loaded.cv, loaded.configure, loaded.checkpoint, loaded.space, loaded.trainer} == {None}
    assert loaded.combiner.functions == ["add"]
    assert clone(loaded).fit(X, y).predict(X).shape == (30,)
    with pytest.raises(ValueError, match="loaded model"):
        loaded.set_params(warm_start=True).fit(X, y)


def test_weights_are_exact_and_stored_as_float32_when_lossless(path, rng):
    network = Network.untrained(rng.random((9, 30)), rng.random(9), 50, random_state=0)
    sizes = []
    for variant in (network, network.with_weights(network.weights.astype(np.float32))):
        save(variant, path)
        assert np.array_equal(load(path).weights, variant.weights)
        sizes.append(path.stat().st_size)
    assert sizes[1] < 0.6 * sizes[0]


def test_save_names_unsupported_component_and_keeps_existing_file(samples, path):
    class CustomRegressor(deap_nn.FormulaRegressor): ...

    path.write_text("previous content")
    model, network = samples.create_complete_model()[0].model_, samples.fit_model("Network")[0]
    primitives = {"cube": UserFunction(lambda a: a**3, 1)}
    cubic = replace(model.formula, tokens=("cube", 0), own=primitives)
    loss = Loss("custom", lambda s, y: (s - y) ** 2, lambda s, y: 2 * (s - y))
    soft = Network.untrained([[0], [1]], [0, 1], 2, activation=Activation("soft", np.arctan))
    for unsupported, error, cause in [
        (replace(model, combiner=cubic), ValueError, "primitive 'cube'"),
        (replace(model, combiner=SklearnCombiner(Ridge(), (0,), "log")), ValueError, "Ridge"),
        (replace(model, loss=loss), ValueError, "loss 'custom'"),
        (soft, ValueError, "activation 'soft'"),
        (CustomRegressor().adopt(model), TypeError, "got CustomRegressor"),
        (deap_nn.FormulaRegressor(), NotFittedError, "not fitted"),
        (Ridge(), TypeError, "got Ridge"),
        (network.with_weights(network.weights * np.nan), ValueError, "weights"),
    ]:
        with pytest.raises(error, match=cause):
            save(unsupported, path)
    assert path.read_text() == "previous content"


def test_failed_write_keeps_existing_file_and_leaves_no_temporary_file(samples, path, monkeypatch):
    def raise_disk_full(descriptor):
        raise OSError("No space left on device")

    path.write_text("previous content")
    monkeypatch.setattr(os, "fsync", raise_disk_full)
    with pytest.raises(OSError, match="No space"):
        save(samples.fit_model("Network")[0], path)
    assert [file.read_text() for file in path.parent.iterdir()] == ["previous content"]


def test_invalid_path_raises_descriptive_error(samples, tmp_path):
    network = samples.fit_model("Network")[0]
    with pytest.raises(FileNotFoundError, match="nowhere"):
        save(network, tmp_path / "nowhere" / "model.json")
    with pytest.raises(ValueError, match="regular file"):
        save(network, tmp_path)
    with pytest.raises(TypeError, match="path"):
        load(3)


PREDICTION_SCRIPT = """
import json, sys
import numba.core.caching
numba.core.caching.CacheImpl._locator_classes = []  # Simulates a read-only installation.
from numba.core import event
import deap_nn
from deap_nn.support.deadline import report_compilation
with event.install_recorder("numba:compile") as compiled, report_compilation(True):
    predictions = deap_nn.load(sys.argv[1]).predict(json.loads(sys.argv[2]))
modules = {record.data["dispatcher"].py_func.__module__ for _, record in compiled.buffer}
print(json.dumps([predictions.tolist(), [name for name in modules if "deap_nn" in name]]))
"""


def test_without_cache_loaded_model_compiles_only_prediction_kernels(samples):
    file, X, expected = samples.read_fixture("FormulaRegressor")
    command = [sys.executable, "-c", PREDICTION_SCRIPT, file, json.dumps(X.tolist())]
    process = subprocess.run(command, capture_output=True, text=True, check=True)
    predictions, modules = json.loads(process.stdout)
    np.testing.assert_allclose(predictions, expected["predict"], rtol=1e-9)
    assert {name.split(".")[-1] for name in modules} == {"activations", "forward", "interpreter"}
    assert process.stderr.count("Compiling kernels") == 1
