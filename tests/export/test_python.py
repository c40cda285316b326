import datetime
import subprocess
import sys
from dataclasses import replace

import numpy as np
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy import sparse
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import Ridge

import deap_nn
from deap_nn import export
from deap_nn.estimators.sklearn_combiner import SklearnCombiner
from deap_nn.networks import Architecture, Network
from deap_nn.support.json_envelope import write_document


def test_python_export_matches_estimator(estimator, table, load_python):
    module = load_python(estimator)
    if hasattr(estimator, "classes_"):
        assert_array_equal(module["predict"](table), estimator.predict(table))
        assert_allclose(module["predict_proba"](table), estimator.predict_proba(table), atol=1e-9)
    else:
        assert_allclose(module["predict"](table), estimator.predict(table), atol=1e-9, strict=True)


def test_python_export_matches_network(network_and_rows, load_python):
    network, X = network_and_rows
    assert_allclose(load_python(network)["predict"](X), network.predict(X), atol=1e-9, strict=True)
    with pytest.raises(ValueError, match="'b' contains nan in row 0"):
        load_python(network, names=["a", "b"])["predict"]([[1, None]])


def test_python_export_matches_composite_model(composite_model_and_rows, load_python):
    model, rows = composite_model_and_rows
    assert_allclose(
        load_python(model)["predict"](rows), model.predict(rows), atol=1e-9, strict=True
    )


def test_python_primitives_match_formula_on_edge_cases(formulas_and_rows, load_python):
    (formulas, X), y = formulas_and_rows, np.linspace(0, 1, 9)
    model = deap_nn.BlendRegressor("mean").fit(np.column_stack([y, y, y]), y)
    for name, model.formula_ in formulas.items():
        assert_allclose(load_python(model)["predict"](X), model.predict(X), atol=1e-9, err_msg=name)


def test_python_export_of_wide_blend_accepts_sparse_matrix(load_python):
    X = np.random.default_rng(0).normal(size=(20, 250))
    model = deap_nn.BlendRegressor("mean").fit(X, X.mean(axis=1) + X[:, 0])
    assert_allclose(load_python(model)["predict"](sparse.csr_array(X)), model.predict(X))


def test_python_export_accepts_every_table_type(regressor, table, load_python):
    predict, expected = load_python(regressor)["predict"], regressor.predict(table)
    values = table.astype(object).where(table.notna(), None)
    columns = values.to_dict("list")
    frames = table.iloc[:, ::-1], pl.DataFrame(columns), pa.table(columns)
    for X in *frames, values.to_numpy().tolist(), columns:
        assert_allclose(predict(X), expected, atol=1e-9)
    assert_allclose(predict(values.iloc[3].to_dict()), expected[3:4], atol=1e-9)


def test_python_export_parses_dates(load_python):
    X = [[datetime.date(2020, 1, day)] for day in range(1, 20)]
    model = deap_nn.BlendRegressor("mean").fit(X, np.arange(19.0))
    assert_allclose(load_python(model)["predict"](X), model.predict(X), atol=1e-9)


def test_python_export_reports_invalid_table(regressor, table, load_python):
    predict = load_python(regressor)["predict"]
    with pytest.raises(ValueError, match=r"lacks the columns \['lambda'\]"):
        predict(table.drop(columns="lambda"))
    with pytest.raises(ValueError, match=r"shape \(rows, 7\)"):
        predict([[1, 2]])
    with pytest.raises(ValueError, match="'lambda' holds inf"):
        predict(table.assign(**{"lambda": np.inf}))


def test_python_export_imports_only_numpy(regressor, table, tmp_path):
    export.to_python(regressor, tmp_path / "model.py")
    row = table.iloc[[3]].astype(object).where(table.notna(), None).to_numpy().tolist()
    script = (
        "import sys; sys.modules.update(deap_nn=None, scipy=None, sklearn=None, pandas=None); "
        f"import model; print(model.predict({row!r})[0])"
    )
    output = subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path)
    assert float(output) == pytest.approx(regressor.predict(table)[3])


def test_python_export_omits_unused_networks(regressor, table, load_python):
    constant = replace(regressor.formula_, tokens=(0.25,))
    model = replace(regressor.model_, combiner=constant)
    assert " @ " not in export.to_python(model)
    assert_allclose(load_python(model)["predict"](table), model.predict(table)[:, 0])


@pytest.mark.parametrize("function", [export.to_python, export.to_c, export.to_onnx])
def test_export_refuses_to_overwrite_checkpoint(function, regressor, tmp_path):
    write_document(file := tmp_path / "run.json", "checkpoint", {})
    before = file.read_bytes()
    with pytest.raises(ValueError, match="is a checkpoint"):
        function(regressor, file)
    assert file.read_bytes() == before


@pytest.mark.parametrize("function", [getattr(export, name) for name in export.__all__])
def test_export_rejects_unsupported_model_or_names(function, regressor):
    sklearn_model = replace(regressor.model_, combiner=SklearnCombiner(Ridge(), (0, 1), "identity"))
    with pytest.raises(ValueError, match="combiner is a Ridge"):
        function(sklearn_model)
    with pytest.raises(NotFittedError):
        function(deap_nn.EvolvedNetworkRegressor())
    with pytest.raises(TypeError, match="model must be"):
        function(Ridge())
    with pytest.raises(ValueError, match="names must be a list of"):
        function(regressor, names=["one"])


@pytest.mark.parametrize("function", [getattr(export, name) for name in export.__all__])
def test_export_ignores_callers_floating_point_error_state(function):
    # These weights underflow in float32, and the Gaussian underflows in float64.
    network = Network(Architecture(1, [["gaussian"]], 1), [1e3, 1e-300, 1e-300, 1], flat=True)
    expected = function(network)
    with np.errstate(all="raise"):
        assert function(network) == expected


def test_python_export_predicts_when_floating_point_errors_raise(network_and_rows, load_python):
    network, X = network_and_rows
    expected = network.predict(X)
    with np.errstate(all="raise"):
        actual = load_python(network)["predict"](X)
    assert_allclose(actual, expected, atol=1e-9)
