"""Models that release 0.2.0 saved. Never regenerate them: they represent the files that users have.

`NAME.expected.json` contains a table and the results of each prediction method for it.
"""

import io
import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import deap_nn
from deap_nn import export

FIXTURE_DIRECTORY = Path(__file__).with_name("format_2")
MODEL_NAMES = sorted(path.name.split(".")[0] for path in FIXTURE_DIRECTORY.glob("*.expected.json"))


def read_fixture(name):
    """Return the loaded model, its input table, and the expected result of each method."""
    record = json.loads((FIXTURE_DIRECTORY / f"{name}.expected.json").read_text())
    X = record["X"]
    X = pd.read_json(io.StringIO(X), orient="table") if isinstance(X, str) else np.array(X)
    return deap_nn.load(FIXTURE_DIRECTORY / f"{name}.json"), X, record["results"]


def compute_result(model, method, X):
    match method:
        case "actions":
            model.reset()
            return np.array([model(observation) for observation in X])
        case "std":
            return model.predict(X, return_std=True)[1]
        case "feature_importances_" | "oof_score_" | "oof_error_" | "inputs_":
            return getattr(model, method)
    return getattr(model, method)(X)


def assert_results_match(model, X, expected_results):
    for method, expected in expected_results.items():
        actual = np.asarray(compute_result(model, method, X))
        if actual.dtype.kind == "f":
            np.testing.assert_allclose(actual, expected, rtol=1e-5, atol=1e-6, err_msg=method)
        else:
            assert actual.tolist() == expected, method


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("name", MODEL_NAMES)
def test_model_predicts_as_released_before_and_after_saving_again(name, tmp_path):
    model, X, expected_results = read_fixture(name)
    assert_results_match(model, X, expected_results)
    deap_nn.save(model, tmp_path / "model.json")
    assert_results_match(deap_nn.load(tmp_path / "model.json"), X, expected_results)


@pytest.mark.parametrize("name", ["trend", "row_memory", "all_components"])
def test_python_export_of_model_with_corrections_predicts_as_released(name):
    model, X, expected_results = read_fixture(name)
    namespace = {}
    exec(export.to_python(model), namespace)
    actual = namespace["predict"](X)
    np.testing.assert_allclose(actual, expected_results["predict"], rtol=1e-4, atol=1e-5)
