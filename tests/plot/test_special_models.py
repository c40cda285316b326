"""Plots of directly constructed models with RBF networks, links, quantiles or memory."""

import re
from dataclasses import replace
from xml.etree import ElementTree

import numpy as np
from matplotlib.figure import Figure
from numpy.testing import assert_allclose

from deap_nn import evolve, plot, structure
from deap_nn.control import Policy
from deap_nn.ensemble import Formula
from deap_nn.inputs import Expression
from deap_nn.model import Assessment, Model, OneNetwork
from deap_nn.model.importance import Importances
from deap_nn.networks import Activation, Architecture, Network, RadialNetwork, Scaling, as_loss
from deap_nn.structure import Pool
from deap_nn.tables import TableEncoder

X = np.random.default_rng(0).uniform(1, 2, (20, 2))


def list_texts(ax):
    return [text.get_text() for text in (*ax.texts, *ax.get_legend().get_texts())]


def make_model(pool, combiner, loss, names=("y",)):
    assessment = Assessment(pool, np.ones(1), {"r2": 0.0}, Importances([1, 0], ["x0", "x1"]))
    encoder = TableEncoder.learn(X)
    return Model(encoder, pool.networks, combiner, loss, False, names, assessment=assessment)


def make_radial_network(link="identity"):
    inputs = Scaling.identity(3).reading(np.arange(3), 2, (Expression.fit(("div", 0, 1), X),))
    weights = [[1, -2, 0], [0, 1, 0]][: 1 + (link == "softmax")]
    return RadialNetwork("laplace", inputs.transform(X[:2]), weights, inputs, link=link)


def test_radial_network_diagram_shows_kernel_and_derived_inputs(ax):
    plot.network(make_radial_network(), names=["a", "b"], ax=ax)
    assert {"a", "b", "a / b", "laplace"} <= set(list_texts(ax))
    assert ax.get_title().startswith("3:2:1 radial basis")
    pool = Pool((make_radial_network(),), np.empty((0, 1)), np.ones(1))
    assert "|laplace radial basis|3|" in re.sub("(<[^>]*>)+", "|", pool._repr_html_())
    assert "laplace" in make_radial_network()._repr_svg_()


def test_hidden_layer_plots_radial_activations(ax):
    network = make_radial_network("softmax")
    plot.hidden_layer(network, X, np.zeros(20), ax=ax)
    distances = np.linalg.norm(network.inputs.transform(X)[:, None] - network.centers, axis=2)
    assert_allclose(ax.collections[0].get_offsets(), np.exp(-distances), rtol=1e-6)
    assert plot.decision_boundary(network, X, np.zeros(20), ax=ax).get_ylabel() == "x1"


def test_custom_activation_is_drawn_with_its_curve_and_name(ax):
    decreasing = Activation("$down$", lambda z: -z)
    plot.network(Network.untrained(X, X[:, 0], 1, activation=decreasing), ax=ax)
    assert r"\$down\$" in list_texts(ax)
    assert (np.diff(ax.lines[1].get_marker().vertices[:, 1]) < 0).all()


def test_single_output_members_are_labelled_and_correlated_on_their_output(ax, rng):
    single = Network.untrained(X, X[:, 0], 2)
    networks = Network.untrained(X, X, 2), *(single.as_output(k, np.ones(2)) for k in range(2))
    outputs = rng.random((20, 3, 2))
    outputs[:, 1, 1] = outputs[:, 2, 0] = 1
    pool = Pool(networks, outputs, np.ones(3))
    model = make_model(pool, OneNetwork(0), as_loss("squared_error"), ("flow", "slump"))
    assert {"flow", "slump"} & set(list_texts(plot.network(model, member=2, ax=ax))) == {"slump"}
    assert plot.pool(model, ax=ax).get_yticklabels()[1].get_text().endswith("for flow")
    matrix = plot.correlations(model, X, ax=ax).images[0].get_array()
    assert matrix.mask[1, 2]
    assert_allclose(matrix[0, 1], np.corrcoef(outputs[:, :2, 0].T - X[:, 0])[0, 1])


def test_plots_show_log_link_and_loss_name(ax, rng):
    pool = Pool((make_radial_network("log"),) * 2, rng.random((20, 2)), np.ones(2))
    formula = Formula((0,), ("n0", "n1"), np.zeros(1), np.ones(1), (-9, 9), "log", error=1.0)
    model = make_model(pool, formula, as_loss("poisson"))
    assert [text.get_text() for text in plot.formula(model, ax=ax).texts] == ["n0", "exp"]
    plot.formula(replace(formula, tokens=("tanh", 0)), ax=ax)
    assert ax.texts[-1].get_text().startswith("prediction = exp(0 + 1")
    assert plot.pool(model, ax=ax).get_xlabel() == "out-of-fold poisson loss"
    assert plot.front(model, ax=ax).get_ylabel() == "poisson loss"
    matrix = plot.correlations(model, X[:, 0], ax=ax).images[0].get_array()
    assert_allclose(matrix, np.corrcoef(np.exp(pool.outputs.T) - X[:, 0]))


def test_quantile_legend_reports_fraction_below_prediction(ax):
    pool = Pool((make_radial_network(),), np.empty((0, 1)), np.ones(1))
    model = make_model(pool, OneNetwork(0), as_loss("quantile", 0.9))
    plot.predictions(model, X, model.predict(X)[:, 0] + np.arange(20) - 14.5, coverage=None, ax=ax)
    assert list_texts(ax) == ["75% are below their 0.9 quantile"]


def test_policy_diagram_labels_observations_actions_and_memory(ax):
    architecture, parts = Architecture(5, [], 3), [(["<v>"], 2, None), (["gear"], 2, 1)]
    policy = Policy(
        Network(architecture, np.ones(architecture.n_weights)), "discrete", 3, 4, 1, parts
    )
    labels = {text.text for text in ElementTree.fromstring(policy._repr_svg_()).iter()}
    assert {"<v>[1]", "gear=2", "memory", "action 3", "action 4", "next memory"} <= labels
    assert list_texts(plot.network(policy, names=list("abcd"), ax=ax))[:5] == [*"abcd", "memory"]


def test_column_search_plot_lists_most_probable_columns_first(rng):
    table = rng.random((60, 35))
    toolbox = structure.column_toolbox(table, table[:, 33], effort=0.1, random_state=0)
    run = evolve(toolbox, 10, 2)
    for source, space in (toolbox, None), (run, toolbox.space):
        ax = plot.probabilities(source, space=space, ax=Figure().subplots())
        assert ax.get_ylabel() == "30 of 35 columns"
        assert ax.get_yticklabels()[0].get_text() == "x33"
        assert_allclose(ax.images[0].get_array()[0], 1 - np.array(toolbox.probabilities)[:, -2, 0])
