"""The HTML, SVG and LaTeX that a notebook displays."""

import subprocess
import sys
from dataclasses import replace
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
from IPython.core.formatters import DisplayFormatter
from matplotlib import pyplot
from sklearn import config_context
from sklearn.base import clone
from sklearn.pipeline import make_pipeline

import deap_nn
from deap_nn import Network, Run
from deap_nn.inputs import Expression
from deap_nn.model import OneNetwork
from deap_nn.networks import Architecture, Scaling


def parse_table(html):
    rows = ElementTree.fromstring(f"<div>{html}</div>").iter("tr")
    return [[element.text for element in row] for row in rows]


def test_network_svg_has_labels_and_leaves_no_open_figure(data):
    pyplot.close("all")
    texts = ElementTree.fromstring(Network.untrained(*data, 2)._repr_svg_()).findall(".//{*}text")
    assert {"x0", "x5", "y"} <= {text.text for text in texts}
    assert not pyplot.get_fignums()


def test_formula_latex_escapes_member_names(model):
    tokens = ("if_else", 0, "mul", 2e-7, 1, "tanh", 2)
    latex = replace(model.formula_, tokens=tokens, names=("n0", "$x$_1", "<b> @0"))._repr_latex_()
    for part in "n_{0}", r"2 \cdot 10^{-7}", r"\$\text{x}\$\_\text{1}", r"{<}\text{b}{>}\text{ @0}":
        assert part in latex
    assert latex.replace(r"\$", "").count("$") == 4


def test_run_table_spans_first_to_last_generation():
    run = Run(stop_reason="<b>")
    assert len(parse_table(run._repr_html_())) == 1
    for gen in range(1000):
        run.logbook.record(gen=gen, loss=1 / (gen + 1))
    _, first, *middle, last = parse_table(run._repr_html_())
    assert (first[0], len(middle), last[0], last[3]) == ("0", 4, "999", "0.001")


def test_pool_table_lists_members(model):
    _, *rows = parse_table(model.pool_._repr_html_())
    assert [row[1] for row in rows] == [network.shape for network in model.pool_]


def test_reprs_are_single_lines(model):
    for part in model.run_, model.pool_, model.pool_[0], model.formula_:
        assert "\n" not in repr(part)


def test_matplotlib_and_sympy_are_imported_lazily():
    script = (
        "import sys, deap_nn; deap_nn.export.to_python; "
        "print('matplotlib' in sys.modules, 'sympy' in sys.modules, callable(deap_nn.plot.pool))"
    )
    assert subprocess.check_output([sys.executable, "-c", script]).split() == [
        b"False",
        b"False",
        b"True",
    ]


def format_mime_bundle(value):
    return DisplayFormatter().format(value)[0]


def parse_summary(value):
    page = ElementTree.fromstring(f"<div>{format_mime_bundle(value)['text/html']}</div>")
    assert all("mathjax_ignore" in part.get("class") for part in page)
    return {row[0].text: [element.text for element in row[1:]] for row in page.iter("tr")}


def test_regressor_summary_lists_formula_scores_and_escaped_names(model, data, tmp_path):
    rows = parse_summary(model)
    assert rows["predicts"] == ["$y$"]
    assert rows["formula"] == [str(model.formula_)]
    assert float(*rows["out-of-fold R²"]) == pytest.approx(model.oof_metrics_["r2"], rel=1e-3)
    assert list(rows)[-data[0].shape[1] :] == list(model.feature_importances_.to_dict())
    deap_nn.save(model, tmp_path / "model.json")
    assert (
        parse_summary(deap_nn.load(tmp_path / "model.json")) == parse_summary(model.model_) == rows
    )


def test_classifier_summary_lists_evolved_inputs_and_column_encodings(rng):
    table = pd.DataFrame({name: rng.choice(list("abcdef"), 400) for name in ("<i>", "site")})
    y = rng.permutation(36).reshape(6, 6)[tuple(table.map("abcdef".index).T.to_numpy())] < 18
    table["price"] = [None, *(f"{weight} kg" for weight in range(399))]
    table["sold"] = pd.date_range("2020-01-01", periods=400)
    model = deap_nn.EvolvedNetworkClassifier(effort=0.1, cv=2, random_state=0).fit(table, y)
    features = model.encode(table)
    product = Expression.fit(("mul", 0, 1), features)
    inputs = Scaling.identity(1).reading(
        np.array([features.shape[1]]), features.shape[1], (product,)
    )
    network = Network(Architecture(1, [], 1), [1, 0], inputs)
    rows = parse_summary(replace(model.model_, networks=(network,), combiner=OneNetwork(0)))
    assert rows["evolved input"] == ["`<i>=a` * `<i>=b`"]
    assert {"network", "out-of-fold log loss", "out-of-fold ROC AUC"} <= rows.keys()
    assert rows["<i>"][:2] == ["label", "a, b, c, d, e and 1 more"]
    assert rows["price"][:2] == ["number", "in kg; missing values are filled and flagged"]
    assert rows["sold"][:2] == ["date", "with season, weekday"]


def test_summary_without_importances_lists_first_columns(rng):
    X = rng.normal(size=(40, 30))
    rows = parse_summary(deap_nn.BlendRegressor("mean").fit(X, np.mean(X, axis=1)))
    assert list(rows)[-1] == "x19"
    assert not [name for name in rows if "out-of-fold" in name]


def test_unfitted_estimator_and_pipeline_use_sklearn_diagram(model):
    for value in clone(model), make_pipeline(model):
        assert "sk-top-container" in format_mime_bundle(value)["text/html"]
    with config_context(display="text"):
        assert format_mime_bundle(model) == {"text/plain": repr(model)}
