"""The semantics of format 1: how values are parsed, and what each primitive computes."""

import datetime
import json
import math

import numpy as np
import pandas as pd
import pytest

from deap_nn import HybridGARegressor, export, load, save
from deap_nn.ensemble import FUNCTIONS
from deap_nn.support.json_envelope import read_document, write_document

DAY = 1581724800  # 2020-02-15, UTC.
ROW = [1.0, "2020-02-15", datetime.timedelta(1), True, "a"]
# A column index, an input value and the expected features. Column 4 has the labels "", 2 and a.
PARSING_CASES = [
    (0, " 2.5 ", [2.5, 0]),
    *[
        (0, missing, [3, 1])
        for missing in (None, np.nan, "", "?", "-", "NA", "n/a", "null", "#N/A")
    ],
    *[(1, day, [DAY]) for day in ("2020-02-15", "20200215", "2020-02-15T01:00+01:00")],
    (1, np.datetime64("2020-02-15", "ns"), [DAY]),
    (1, datetime.date(2020, 2, 15), [DAY]),
    (2, np.timedelta64(2 * 10**9, "ns"), [2]),
    (2, datetime.timedelta(minutes=1), [60]),
    *[
        (3, raw_value, [value])
        for raw_value, value in [("True", 1), ("false", 0), (1, 1), (False, 0)]
    ],
    *[(4, two, [0, 1, 0]) for two in (2, 2.0, "2.0", " 2")],
    *[(4, missing, [1, 0, 0]) for missing in (None, "?", " ")],
    *[(4, new, [0, 0, 0]) for new in ("A", "NA", "02")],
]
# The arguments and the expected result of each primitive, including its edge cases.
PRIMITIVE_CASES = {
    "add": [(2, 3, 5)],
    "sub": [(2, 3, -1)],
    "mul": [(2, 3, 6), (1e20, -1e20, -1e30)],
    "div": [(3, 2, 1.5), (3, 9e-7, 1), (3, -1e-6, -3e6), (1e29, 1e-3, 1e30)],
    "ratio": [(5, 0.75, 4)],
    "minimum": [(2, 3, 2)],
    "maximum": [(2, 3, 3)],
    "gt": [(2, 2, 0), (3, 2, 1)],
    "and_": [(1, 0, 0), (0.1, 2, 1)],
    "or_": [(-1, 0, 0), (-1, 0.1, 1)],
    "not_": [(0, 1), (0.1, 0)],
    "sqrt": [(-4, 2)],
    "exp": [(1, math.e), (99, math.exp(30)), (-99, math.exp(-30))],
    "log": [(-3, math.log(4))],
    "sin": [(1, math.sin(1)), (1e9, math.sin(1e6))],
    "tanh": [(1, math.tanh(1))],
    "if_else": [(0, 2, 3, 3), (0.1, 2, 3, 2)],
}


def test_model_and_export_parse_values_as_format_1_defines(samples):
    model, module = load(samples.FIXTURE_DIRECTORY / "cells.json"), {}
    assert [column.kind for column in model.encoder_.columns] == samples.COLUMN_KINDS
    exec(export.to_python(model), module)
    for column, raw_value, features in PARSING_CASES:
        rows = [[*ROW[:column], raw_value, *ROW[column + 1 :]]]
        assert (
            model.encode(rows)[0, model.encoder_.source_indices == column].tolist() == features
        ), raw_value
        np.testing.assert_allclose(module["predict"](rows), model.predict(rows))
    for column, raw_value in [(1, 20200215), (1, "1581724800"), (2, 60), (0, "2020-02-15")]:
        for predict in (model.predict, module["predict"]):
            with pytest.raises(ValueError, match=f"'x{column}' must hold"):
                predict([[*ROW[:column], raw_value, *ROW[column + 1 :]]])


def test_model_of_dates_rejects_numeric_array():
    X = np.arange(12).astype("M8[D]")[:, None]
    model = HybridGARegressor(1, decay=1, generations=0, random_state=0).fit(X, np.arange(12))
    assert np.array_equal(model.encode(pd.DataFrame(X)), model.encode(X))
    with pytest.raises(ValueError, match="must hold dates"):
        model.predict(np.ones((2, 1)))


@pytest.mark.parametrize("name", FUNCTIONS)
def test_primitives_compute_what_format_1_defines(name, samples, path):
    file, X, _ = samples.read_fixture("FormulaRegressor")
    record = read_document(file, "model")
    units = {"center": np.zeros(1), "spread": np.ones(1), "limits": np.array([-1e99, 1e99])}
    for *arguments, result in PRIMITIVE_CASES[name]:
        record["formulas"][record["formula"]] |= units | {"tokens": [name, *arguments]}
        write_document(path, "model", record)
        np.testing.assert_allclose(load(path).predict(X), result, rtol=1e-8)


def test_file_loads_after_another_json_tool_rewrote_it(kind, samples, path):
    def parse_as_javascript(text):
        return int(float(text)) if float(text).is_integer() else float(text)

    file, X, _ = samples.read_fixture(kind)
    document = json.loads(file.read_text(), parse_float=parse_as_javascript)
    document["content"] = dict(sorted(document["content"].items()))
    path.write_text(json.dumps(document, indent=2))
    assert samples.compute_results(load(path), X) == samples.compute_results(load(file), X)


def test_unknown_key_is_ignored_and_unknown_type_requires_newer_release(samples, path):
    save(samples.fit_model("Network")[0], path)
    record = json.loads(path.read_text())["content"]
    record["weights"]["unit"] = "none"
    write_document(path, "model", record)
    assert load(path).weights.size
    write_document(path, "model", {"type": "FutureRegressor"})
    with pytest.raises(ValueError, match=r"newer release.*FutureRegressor"):
        load(path)


def test_paths_expand_home_directory_and_save_never_overwrites_checkpoint(
    samples, path, monkeypatch
):
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(path.parent))
    save(samples.fit_model("Network")[0], "~/network.json")
    export.to_python(network := load("~/network.json"), "~/network.py")
    assert (path.parent / "network.py").exists()
    write_document(path, "checkpoint", {})
    with pytest.raises(ValueError, match="is a checkpoint"):
        save(network, path)
    assert read_document(path, "checkpoint") == {}
