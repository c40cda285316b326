"""The C and ONNX exports, whose inputs are rows of unscaled numbers."""

import json
import re
import shutil
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from deap_nn import export
from deap_nn.networks import Architecture, Network, RadialNetwork, Scaling


def test_compiled_export_matches_estimator(estimator, table, run_compiled):
    result = run_compiled(estimator, estimator.encoder_.read(table))
    assert_allclose(result, estimator.model_.predict(table), rtol=1e-9, atol=1e-9, strict=True)


def test_compiled_export_matches_network(network_and_rows, run_compiled):
    network, X = network_and_rows
    assert_allclose(run_compiled(network, X), network.predict(X), rtol=1e-9, atol=1e-9)


def test_compiled_export_matches_composite_model(composite_model_and_rows, run_compiled):
    model, rows = composite_model_and_rows
    assert_allclose(run_compiled(model, model.encoder.read(rows)), model.predict(rows), atol=1e-9)


def test_compiled_primitives_match_formula_on_edge_cases(formulas_and_rows, run_compiled):
    formulas, X = formulas_and_rows
    for name, formula in formulas.items():
        assert_allclose(run_compiled(formula, X)[:, 0], formula.predict(X), atol=1e-9, err_msg=name)


def test_compiled_constant_formula_returns_one_result_per_row(formulas_and_rows, run_compiled):
    formulas, X = formulas_and_rows
    formula = replace(formulas["add"], tokens=("div", 2.0, 8.0))
    assert_array_equal(run_compiled(formula, X), np.full((len(X), 1), 0.25), strict=True)


def test_compiled_network_returns_nan_for_nonfinite_input(run_compiled):
    X = np.random.default_rng(0).normal(size=(9, 2))
    network = Network.untrained(X, X[:, 0], 2, activation="relu", random_state=0)
    result = run_compiled(network, [[np.nan, 0], [0, np.inf], [0, 0]])
    assert_allclose(result[:, 0], [np.nan, np.nan, *network.predict([[0, 0]])])


def test_compiled_model_returns_nan_for_nan_category_code(composite_model_and_rows, run_compiled):
    model, rows = composite_model_and_rows
    inputs = model.encoder.read(rows[:2])
    inputs[0, model.encoder.input_names.index("town")] = np.nan
    assert np.isnan(run_compiled(model, inputs)).tolist() == [[True, True], [False, False]]


def test_c_function_length_is_independent_of_weight_count():
    sources = [
        export.to_c(Network.untrained(np.eye(3), np.arange(3), width, random_state=0))
        for width in (10, 99)
    ]
    small, large = (code[code.index("void predict(") :] for code in sources)
    assert len(small) == len(large)


def test_c_comment_lists_input_names(regressor):
    assert '// x[0]: "a b"\n' in export.to_c(regressor)


def test_onnx_last_output_matches_predict(estimator, table, run_onnx):
    last, expected = run_onnx(estimator, estimator.encoder_.read(table))[-1], estimator.predict
    if estimator.model_.classes is None:
        assert last.shape == expected(table).shape
    else:
        assert last.tolist() == expected(table).tolist()


@pytest.mark.parametrize("n_rows", [0, 1, 131])
def test_onnx_block_scan_accepts_any_row_count(n_rows, run_onnx):
    rng = np.random.default_rng(0)
    centers = rng.normal(size=(2000, 9))
    network = RadialNetwork("laplace", centers, rng.normal(size=(1, 2001)), Scaling.identity(9))
    expected = network.predict(centers[:131])[:n_rows]
    assert_allclose(run_onnx(network, centers[:n_rows])[0], expected, atol=1e-9, strict=True)


def test_onnx_metadata_lists_input_names(tmp_path):
    onnx = pytest.importorskip("onnx")
    export.to_onnx(Network(Architecture(1, [], 1), [2, 1]), tmp_path / "m.onnx", names=["age"])
    metadata = {entry.key: entry.value for entry in onnx.load(tmp_path / "m.onnx").metadata_props}
    assert json.loads(metadata["inputs"]) == ["age"]


def test_missing_onnx_error_gives_install_command(regressor, monkeypatch):
    monkeypatch.setitem(sys.modules, "onnx", None)
    with pytest.raises(ImportError, match="pip install onnx"):
        export.to_onnx(regressor)


@pytest.mark.parametrize("function", ["u", "h", "x", "i", "u1", "total", "strength", "_model"])
def test_c_function_may_be_named_like_its_variables(function, rng, run_c):
    X = rng.normal(size=(9, 2))
    network = Network.untrained(X, X[:, 0], 2, random_state=0)
    assert_allclose(run_c(network, X, function=function)[:, 0], network.predict(X))


@pytest.mark.parametrize(
    "function",
    ["a b", "f\n", "", None, "double", "bool", "main", "gamma", "y1", "sinf", "exit", "__FILE__"],
)
def test_to_c_rejects_invalid_or_reserved_function_name(function):
    with pytest.raises(ValueError, match="function must be a C identifier"):
        export.to_c(Network(Architecture(1, [], 1), [2, 1]), function=function)


@pytest.mark.skipif(not shutil.which("cc"), reason="requires a C compiler")
def test_to_c_rejects_every_function_declared_in_math_h():
    command = ["cc", "-std=c99", "-E", "-P", "-"]
    header = subprocess.check_output(command, input="#include <math.h>\n", text=True)
    names = set(re.findall(r"\b([a-z]\w*) ?\(", header))
    assert "tanh" in names
    for name in names:
        with pytest.raises(ValueError, match="function must be"):
            export.to_c(Network(Architecture(1, [], 1), [2, 1]), function=name)
