"""A fitted model, its file and its exports contain no training row and no memorized target."""

import io
import pickle
import re

import numpy as np
import pandas as pd
import pytest
from onnx import numpy_helper
from scipy.spatial.distance import cdist

import deap_nn
from deap_nn import export
from deap_nn.networks import RadialNetwork, radial
from deap_nn.support.json_envelope import read_document


@pytest.fixture(
    scope="module", params=[(1, 0), (3, 0), (3, 1e-6)], ids=["unique", "duplicated", "jittered"]
)
def table(request):
    (copy_count, jitter), rng = request.param, np.random.default_rng(0)
    X = np.repeat(rng.uniform(-1, 1, (100, 5)), copy_count, axis=0)
    y = np.cos(2 * np.linalg.norm(X, axis=1)) + np.repeat(0.05 * rng.normal(size=100), copy_count)
    return X + jitter * rng.normal(size=X.shape), y


@pytest.fixture(scope="module", params=["default", "all members"])
def model(request, table):
    """The default ensemble, or one whose exports must contain its radial-basis networks."""
    model = deap_nn.EvolvedEnsembleRegressor(effort=0.01, n_jobs=1, random_state=0)
    if request.param == "default":
        return model.fit(*table)
    model.set_params(combiner="mean", pool_size=5).fit(*table)
    assert any(isinstance(network, RadialNetwork) for network in model.model_.used)
    return model


def collect_numbers(value):
    """Return all floats in the pickle of `value`, with arrays in row and in column order."""
    arrays, scalars = [], []

    class RecordingPickler(pickle.Pickler):
        def persistent_id(self, item):
            if isinstance(item, float):
                scalars.append(item)
            elif isinstance(item, np.ndarray) and item.dtype.kind == "f":
                arrays.extend([item.ravel(), item.T.ravel()])

    RecordingPickler(io.BytesIO()).dump(value)
    return np.concatenate([scalars, *arrays])


def parse_numbers(source):
    return np.array(re.findall(r"-?\d+\.\d+(?:e[-+]?\d+)?", source), dtype=float)


def read_saved_numbers(model, path):
    deap_nn.save(model, path)
    return collect_numbers(read_document(path, "model"))


def read_python_numbers(model, path):
    source, namespace = export.to_python(model), {"__name__": __name__}
    exec(source, namespace)  # Large arrays are in base64, which the module decodes.
    arrays = [value for value in namespace.values() if isinstance(value, np.ndarray)]
    return np.append(parse_numbers(source), collect_numbers(arrays))


def iterate_initializers(graph):
    yield from map(numpy_helper.to_array, graph.initializer)
    for node in graph.node:
        for attribute in node.attribute:
            yield from iterate_initializers(attribute.g)


def read_onnx_numbers(model, path):
    return collect_numbers(list(iterate_initializers(export.to_onnx(model).graph)))


def contains_row(numbers, rows):
    """Return whether consecutive `numbers` equal one of `rows`, up to rounding and jitter."""
    windows = np.lib.stride_tricks.sliding_window_view(np.nan_to_num(numbers), rows.shape[1])
    return cdist(windows, rows, "chebyshev").min() < 1e-4 * rows.std()


NUMBER_READERS = {
    "file": read_saved_numbers,
    "pickle": lambda model, path: collect_numbers(model),
    "python": read_python_numbers,
    "c": lambda model, path: parse_numbers(export.to_c(model)),
    "onnx": read_onnx_numbers,
}


@pytest.mark.parametrize("artifact", NUMBER_READERS)
def test_artifact_contains_no_raw_or_scaled_training_row(model, table, artifact, tmp_path):
    X, y = table
    numbers = NUMBER_READERS[artifact](model, tmp_path / "model.json")
    assert not contains_row(numbers, X)
    assert not contains_row(numbers, y[None, :30])
    for network in model.model_.used:
        if isinstance(network, RadialNetwork):
            # Positive control: `contains_row` detects the centers that the artifact stores.
            assert contains_row(numbers, network.centers)
            assert not contains_row(numbers, network.inputs.transform(X))


@pytest.mark.parametrize("copy_count", [1, 4])
def test_predictions_for_training_rows_do_not_reveal_target_noise(make_estimator, rng, copy_count):
    X, noise = rng.uniform(-2, 2, (150, 2)), 0.3 * rng.normal(size=150)
    signal = 2 * np.sin(2 * X[:, 0])
    model = make_estimator("EvolvedEnsembleRegressor", combiner=None)
    model.fit(np.repeat(X, copy_count, axis=0), np.repeat(signal + noise, copy_count))
    predictions = model.predict(X)
    assert np.std(predictions - signal - noise) > 0.6 * noise.std()
    assert model.predict(X + 1e-6) == pytest.approx(predictions, abs=1e-3)


@pytest.mark.parametrize("values", [[1.0, 0.0], [np.nan, 0.0], ["b", "a"], ["c", "a", "b"]])
def test_value_that_occurs_in_one_row_does_not_reveal_its_target(make_estimator, rng, values):
    unique, *common = values
    X = pd.DataFrame({"x": rng.normal(size=120), "flag": np.resize(common, 120)})
    X.loc[7, "flag"] = unique
    y = X.x + 0.2 * rng.normal(size=120) + 3 * (X.index == 7)
    model = make_estimator("EvolvedEnsembleRegressor").fit(X, y)
    assert abs(model.predict(X)[7] - X.x[7]) < 0.7


def test_centers_exclude_continuous_records_that_repeat(rng):
    records = radial.padded(rng.normal(size=(40, 4)))
    centers = radial.average_neighbors("laplace", np.repeat(records, 4, axis=0), 100)
    assert len(centers) <= 20
    assert cdist(records, centers).min() > 0.01
