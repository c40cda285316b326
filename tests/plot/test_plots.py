import copy
import io
from dataclasses import replace
from xml.etree import ElementTree

import numpy as np
import pandas as pd
import pytest
from deap import tools
from matplotlib import pyplot, rc_context
from matplotlib.figure import Figure
from numpy.testing import assert_allclose
from sklearn.base import clone
from sklearn.exceptions import NotFittedError

import deap_nn
from deap_nn import plot, problems, structure
from deap_nn.ensemble.formula import build_blend_tokens
from deap_nn.model import OneNetwork
from deap_nn.networks import ACTIVATIONS, Architecture, Network

MODEL_PLOT_NAMES = [
    "convergence",
    "probabilities",
    "network",
    "formula",
    "front",
    "pool",
    "correlations",
]


@pytest.fixture(scope="module")
def xor_case():
    X, y = problems.xor()
    labels = np.array(["$no$", "_yes"])[y]
    return deap_nn.HybridGAClassifier(4, n_jobs=1, random_state=0).fit(X, labels), X, labels


def render_texts(ax):
    """Return the rendered strings. Text parsed as mathtext appears as separate characters."""
    buffer = io.StringIO()
    with rc_context({"svg.fonttype": "none"}):
        ax.figure.savefig(buffer, format="svg")
    texts = ElementTree.fromstring(buffer.getvalue()).findall(".//{*}text")
    return {(text.text or "").strip() for text in texts}


def make_logbook(losses):
    logbook = tools.Logbook()
    for gen, loss in enumerate(losses):
        logbook.record(gen=gen, nevals=10, loss=loss)
    return logbook


@pytest.mark.parametrize("name", [*MODEL_PLOT_NAMES, "importance"])
def test_plot_uses_given_axes_or_new_figure_and_never_calls_show(name, model, ax, monkeypatch):
    monkeypatch.setattr(pyplot, "show", lambda: pytest.fail("show was called"))
    pyplot.close("all")
    assert getattr(plot, name)(model, ax=ax) is ax
    assert not pyplot.get_fignums()
    assert render_texts(getattr(plot, name)(model))
    assert len(pyplot.get_fignums()) == 1
    pyplot.close("all")


@pytest.mark.parametrize("name", MODEL_PLOT_NAMES)
def test_plot_rejects_invalid_model_or_axes(name, model):
    function = getattr(plot, name)
    with pytest.raises((TypeError, ValueError), match=r"(model|runs) must be"):
        function("text")
    with pytest.raises(NotFittedError):
        function(deap_nn.EvolvedEnsembleRegressor())
    with pytest.raises(TypeError, match="ax must be"):
        function(model, ax=Figure())


@pytest.mark.parametrize("draw", [plot.network, plot.importance])
def test_column_names_are_rendered_literally(draw, model, data, ax):
    # The fitted networks omit irrelevant columns, so use an untrained one.
    model = replace(model.model_, networks=(Network.untrained(*data, 2),), combiner=OneNetwork(0))
    assert {"a b", "N", "lambda", "$x$", "<b>", "$\\oops{$ '"} <= render_texts(draw(model, ax=ax))


def test_convergence_plots_median_and_extends_finished_runs(ax):
    runs = {
        "$a$": [make_logbook([9, 1]), make_logbook([8, 4, 2]), make_logbook([7, 6, 5])],
        "b": make_logbook([1]),
    }
    plot.convergence(runs, x="evaluations", ax=ax)
    assert ax.lines[0].get_xydata().tolist() == [[10, 8], [20, 4], [30, 2]]
    assert len(ax.collections) == 1
    assert "$a$" in render_texts(ax)
    with pytest.raises(ValueError, match="y must be one of 'gen', 'nevals', 'loss'"):
        plot.convergence(runs, y="min")
    with pytest.raises(ValueError, match="at least one run"):
        plot.convergence([])


def test_probabilities_image_matches_toolbox(ax):
    space = structure.Space(1, 2, ["sine", "relu"])
    toolbox = structure.toolbox(*problems.surface(1, 30, 0), space=space, random_state=0)
    run = deap_nn.evolve(toolbox, 4, 2)
    plot.probabilities(toolbox, ax=ax)
    assert_allclose(ax.images[0].get_array(), np.array(toolbox.probabilities)[:, 0].T)
    assert {"absent", "sine", "relu", "layer 1"} <= render_texts(ax)
    with pytest.raises(ValueError, match="space must be"):
        plot.probabilities(run)


def test_estimator_probabilities_are_labelled_with_its_search_space(data, ax):
    toolboxes = []
    model = deap_nn.EvolvedNetworkRegressor(
        population_size=1, generations=0, configure=toolboxes.append, random_state=0
    ).fit(data[0][:12], data[1][:12])
    labels = [label.get_text() for label in plot.probabilities(model, ax=ax).get_yticklabels()]
    assert labels == [str(v) for values in toolboxes[0].space.group_values.values() for v in values]


def test_edge_color_and_width_encode_weight_sign_and_magnitude(ax):
    plot.network(Network(Architecture(3, [], 1), [-4, 1, 0, 9]), ax=ax)
    [lines] = ax.collections
    weak, strong = lines.get_colors()
    assert weak[2] > weak[0]
    assert strong[0] > strong[2]
    assert np.diff(lines.get_linewidths()) > 0


def test_large_network_is_truncated_with_unit_counts(ax):
    X = np.random.default_rng(0).normal(size=(5, 100))
    network = Network.untrained(X, X[:, :20], [ACTIVATIONS, 80], skip=True, random_state=0)
    texts = render_texts(plot.network(network, ax=ax))
    assert {"12 of 100", "12 of 80", "12 of 20", "direct", *ACTIVATIONS} <= texts


def test_member_selects_network_from_pool(model, ax):
    assert plot.network(model.pool_, member=2, ax=ax).get_title().startswith("n2")
    with pytest.raises(ValueError, match="member must be an integer from 0 to 2"):
        plot.network(model, member=3)


def test_formula_tree_preserves_argument_order_and_escapes_names(model, ax):
    tokens = ("sub", "mul", 0.5, 0, "tanh", 1)
    plot.formula(replace(model.formula_, tokens=tokens, names=("a", "$x$")), ax=ax)
    leaves = [text for text in ax.texts if text.get_horizontalalignment() == "left"]
    assert [(leaf.get_text()[:3], leaf.get_position()[1]) for leaf in leaves] == [
        ("0.5", 0),
        ("z(\\", 1),
    ]
    assert "z($x$)" in render_texts(ax)


def test_large_formula_tree_is_collapsed_with_node_counts(model, ax):
    tokens = build_blend_tokens(np.linspace(0.1, 0.9, 100))
    wide = replace(model.formula_, tokens=tokens, names=("n",) * 100)
    assert "77 more terms" in render_texts(plot.formula(wide, ax=ax))
    deep = replace(model.formula_, tokens=("sin",) * 399 + (0,))
    assert "sin (390 nodes)" in render_texts(plot.formula(deep, ax=ax))


def test_front_connects_only_nondominated_points(model, ax):
    points = [(1, 0.5), (2, 0.6), (3, 0.2), (3, 0.3)]
    plot.front([replace(model.formula_, tokens=(0,) * n, error=e) for n, e in points], ax=ax)
    assert ax.lines[0].get_xydata().tolist() == [[1, 0.5], [3, 0.2]]


def test_pool_plot_marks_used_members(model, ax):
    model = copy.copy(model)
    model.formula_ = replace(model.formula_, tokens=(1,))
    used, unused = plot.pool(model, ax=ax).lines
    assert used.get_xydata().tolist() == [[model.pool_.errors[1], 1]]
    assert unused.get_ydata().tolist() == [0, 2]


def test_correlations_with_targets_match_error_correlations(model, data, ax):
    errors = model.pool_.outputs - data[1].to_numpy()[:, None]
    plot.correlations(model, data[1], ax=ax)
    assert_allclose(ax.images[0].get_array(), np.corrcoef(errors.T))


def test_predictions_plot_shows_intervals_and_omits_missing_targets(model, data, ax):
    X, y = data
    plot.predictions(model, X, y.where(y.index > 0), coverage=0.8, ax=ax)
    assert_allclose(ax.lines[1].get_xydata(), np.column_stack([y, model.predict(X)])[1:])
    bounds = np.array(ax.collections[0].get_segments())[:, :, 1]
    assert_allclose(bounds, model.predict_interval(X, 0.8)[1:])
    assert "measured $y$" in render_texts(ax)
    with pytest.raises(ValueError, match="y must have shape"):
        plot.predictions(model, X, y[:3])


def test_importance_bars_are_in_descending_order(model, ax):
    plot.importance(model, top=2, ax=ax)
    widths = [bar.get_width() for bar in ax.patches]
    assert widths == list(model.feature_importances_.to_dict().values())[:2]


def test_hidden_layer_separates_xor(xor_case, ax):
    no, yes = (
        collection.get_offsets()[:, 0]
        for collection in plot.hidden_layer(*xor_case, ax=ax).collections
    )
    assert no.max() < 0 < yes.min()
    assert {"$no$", "_yes"} <= render_texts(ax)


def test_decision_region_color_matches_class_color(xor_case, ax):
    image = plot.decision_boundary(*xor_case, ax=ax).images[0].get_array()
    no, yes = (collection.get_facecolor()[0, :3] for collection in ax.collections[-2:])
    assert_allclose(image[14, 14, :3], no)
    assert_allclose(image[14, -14, :3], yes)


def test_decision_boundary_requires_two_columns_and_classifier(model, data):
    with pytest.raises(ValueError, match="X must have 2 numeric columns"):
        plot.decision_boundary(model, *data)
    with pytest.raises(ValueError, match="one class"):
        plot.decision_boundary(Network(Architecture(2, [], 1), [1, 1, 0]), *problems.xor())


def test_formula_tree_shows_printed_constants_and_link(model, ax):
    def plot_labels(**changes):
        ax.clear()
        formula = replace(model.formula_, center=np.array([100.0]), spread=np.array([10.0]))
        return [text.get_text() for text in plot.formula(replace(formula, **changes), ax=ax).texts]

    assert "70" in plot_labels(tokens=("add", "mul", 0.5, 0, 2.0))
    assert "z(n) = (n - 100) / 10" in plot_labels(tokens=("tanh", 0))[-1]
    *nodes, caption = plot_labels(tokens=(0,), link="softmax", votes=True)
    assert nodes == ["n0", "softmax"]
    assert "votes" in caption


def test_error_correlations_omit_zero_weight_rows(model, data, ax):
    X, y = data
    fitted = clone(model).fit(X, y, sample_weight=np.arange(len(y)) > 0)
    assert np.isfinite(plot.correlations(fitted, y, ax=ax).images[0].get_array()).all()


def test_decision_boundary_supports_many_classes_and_missing_values(ax, rng):
    y = np.arange(60) % 12
    X = np.c_[y % 4, y // 4] + rng.normal(0, 0.1, (60, 2))
    X[0, 0] = np.nan
    model = deap_nn.HybridGAClassifier(3, decay=1, generations=0, random_state=0).fit(X, y)
    assert plot.decision_boundary(model, X, y, ax=ax).get_ylabel() == "x1"
    assert len({tuple(collection.get_facecolor()[0]) for collection in ax.collections[-12:]}) == 12


def test_convergence_rejects_loaded_model_without_run(model, tmp_path):
    deap_nn.save(model, tmp_path / "model.json")
    with pytest.raises(ValueError, match="no run"):
        plot.convergence(deap_nn.load(tmp_path / "model.json"))


def test_legend_does_not_round_coverage(model, data, ax):
    assert "99.5% intervals" in " ".join(
        render_texts(plot.predictions(model, *data, coverage=0.995, ax=ax))
    )


def test_convergence_skips_records_without_the_statistic(ax):
    logbook = tools.Logbook()
    logbook.extend([{"gen": 0}, {"gen": 1, "min": np.array([2.0])}, {"gen": 2, "min": 1.0}])
    assert plot.convergence(logbook, y="min", ax=ax).lines[0].get_ydata()[1:].tolist() == [2, 1]


@pytest.mark.parametrize("generations", [0, 1])
def test_title_reports_run_with_zero_generations(data, generations):
    toolbox = structure.toolbox(*data, preset="paper", max_neurons=2, random_state=0)
    run = deap_nn.evolve(toolbox, population_size=4, generations=generations)
    for ax in (
        plot.convergence(run, ax=Figure().subplots()),
        plot.probabilities(run, space=toolbox.space, ax=Figure().subplots()),
    ):
        assert ("first population" in ax.get_title()) == (generations == 0)


@pytest.mark.parametrize(
    ("name", "expected"),
    [("*/", "*/"), ("a\\", "a\\"), ("a\\$b$", "a\\$b$"), ("_a", "_a"), ("a\x00\r\nb", "a b")],
)
def test_class_label_is_rendered_literally(name, expected, ax):
    network = Network(Architecture(2, [], 1), [1, 1, -1], link="sigmoid")
    plot.decision_boundary(network, np.eye(2), np.array([name, "other"], object), ax=ax)
    assert expected in render_texts(ax)


def test_blend_weights_keep_digits_for_offset_target(model, ax):
    tokens = build_blend_tokens(np.array([1 / 3, 2 / 3]))
    blend = replace(model.formula_, tokens=tokens, center=np.array([1e4]), spread=np.ones(1))
    assert "0.33333333" in " ".join(render_texts(plot.formula(blend, ax=ax)))


def test_plots_ignore_callers_floating_point_error_state(model, data):
    # The Gaussian activations, and the squares of the relative weights, underflow.
    weights = [1e3, 1e-200, 0, 1e3, 1e3, 0, 1e3, 1, 0]
    network = Network(Architecture(2, [["gaussian"] * 2], 1), weights, link="sigmoid")
    calls = [(getattr(plot, name), model) for name in [*MODEL_PLOT_NAMES, "importance"]]
    calls += [(plot.predictions, model, *data), (plot.network, network)]
    calls += [(plot.hidden_layer, network, *problems.xor())]
    calls += [(plot.decision_boundary, network, *problems.xor())]
    with np.errstate(all="raise"):
        for function, *arguments in calls:
            ax = Figure().subplots()
            assert function(*arguments, ax=ax) is ax
        assert "<svg" in network._repr_svg_()
        assert "<table" in model._repr_html_()


def test_decision_boundary_supports_date_column_with_time_zone(ax, rng):
    days = pd.date_range("2020-01-01", periods=60, freq="175h", tz="Asia/Tokyo")
    X = pd.DataFrame({"day": days, "load": rng.normal(size=60)})
    y = X["load"] > 0
    model = deap_nn.HybridGAClassifier(2, decay=1, generations=0, random_state=0).fit(X, y)
    assert len(model.encoder_.input_names) == 3
    plot.decision_boundary(model, X, y, ax=ax)
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("day", "load")
