"""The diagram of a network."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.colors import to_rgba_array
from matplotlib.lines import Line2D
from matplotlib.path import Path

from deap_nn.control import Policy
from deap_nn.model.components import get_component, get_model
from deap_nn.model.names import get_input_names, get_output_names, get_policy_names, resolve_names
from deap_nn.networks import Network, Predictor, RadialNetwork
from deap_nn.networks.activations import as_activation
from deap_nn.networks.radial import KERNELS
from deap_nn.plot.style import (
    BLUE,
    DARK_GREY,
    LIGHT_BLUE,
    RED,
    add_legend,
    format_label,
    prepare_axes,
)
from deap_nn.support.checks import check_int

_MAX_UNITS_PER_LAYER = 12
_MAX_UNIT_SPACING = 0.25
# An activation's curve is drawn on [-limit, limit], which is wide enough to show its saturation.
_CURVE_LIMITS = {"sigmoid": 4.0, "tanh": 5.0, "gaussian": 2.5}
_DEFAULT_CURVE_LIMIT = 3.0


class _NeuronType(NamedTuple):
    name: str
    function: Callable[[np.ndarray], np.ndarray]
    curve_limit: float = _DEFAULT_CURVE_LIMIT


class Diagram:
    """A network reduced to one input per column that it reads, and to the outputs that it predicts.

    Attributes
    ----------
    columns, outputs : ndarray of int
        The indices of the raw or derived columns, and of the outputs.
    layers : list of ndarray
        The (destinations, sources) edge weights into each hidden layer, and then into the outputs.
    skip_weights : ndarray or None
        The edge weights from the inputs directly to the outputs.
    neurons : list of list
        The type of each neuron, by hidden layer.
    title_suffix : str
    """

    def __init__(self, network: Predictor) -> None:
        skip_weights = None
        if isinstance(network, Network):
            architecture = network.architecture
            matrices = architecture.matrices(network.copies()[0].weights)
            layers = [matrix[:, :-1] for matrix in matrices[: len(architecture.hidden) + 1]]
            skip_weights = matrices[-1] if architecture.skip else None
            self.neurons = [list(map(_get_neuron_type, layer)) for layer in architecture.hidden]
            n_copies = network.n_copies
            self.title_suffix = f", first of {n_copies} copies" if n_copies > 1 else ""
        elif isinstance(network, RadialNetwork):
            power, root, _ = KERNELS[network.kernel]
            neuron = _NeuronType(network.kernel, lambda z: np.exp(-(np.abs(z) ** (power * root))))
            layers = [network.centers - network.centers.mean(axis=0), network.weights[:, :-1]]
            self.neurons = [[neuron] * network.n_neurons]
            self.title_suffix = " radial basis\nlines into a neuron show its centre"
        else:
            raise TypeError(
                f"model must be a Network or a RadialNetwork; got {type(network).__name__}."
            )
        feature_columns, is_predicted = network.inputs.columns, network.covered_outputs
        self.columns = np.unique(feature_columns)
        self.outputs = np.flatnonzero(is_predicted | ~is_predicted.any())

        def merge_features(matrix: np.ndarray) -> np.ndarray:
            """Keep the weight of largest magnitude among the features of each column."""
            groups = (matrix[:, feature_columns == j] for j in self.columns)
            rows = range(len(matrix))
            return np.column_stack([group[rows, np.abs(group).argmax(axis=1)] for group in groups])

        self.layers = [merge_features(layers[0]), *layers[1:]]
        self.layers[-1] = self.layers[-1][self.outputs]
        self.skip_weights = (
            None if skip_weights is None else merge_features(skip_weights)[self.outputs]
        )

    @property
    def widths(self) -> list[int]:
        return [len(self.columns), *map(len, self.layers)]

    @property
    def figure_size(self) -> tuple[float, float]:
        """The width and height in inches."""
        unit_count = float(np.clip(max(self.widths), 4, _MAX_UNITS_PER_LAYER))
        return 4.4 + 0.9 * len(self.neurons), 1.3 + 0.26 * unit_count


def _get_neuron_type(name_or_activation: Any) -> _NeuronType:
    activation = as_activation(name_or_activation)
    limit = _CURVE_LIMITS.get(activation.name, _DEFAULT_CURVE_LIMIT)
    return _NeuronType(activation.name, activation.function, limit)


@np.errstate(all="ignore")
def network(
    model: Any,
    *,
    member: int | None = None,
    names: Iterable[str] | None = None,
    ax: Axes | None = None,
) -> Axes:
    """Draw a network: each neuron shows its activation's curve, and each edge a weight.

    An edge's width grows with its weight's magnitude. A layer of more than 12 units shows those
    with the largest outgoing weights. Of several copies, the first is drawn. A column that is split
    into ramps is drawn once, with the largest of their weights. Biases are omitted. The edges into
    a radial-basis neuron show its center's offset from the mean of all centers.

    Parameters
    ----------
    model : Network, RadialNetwork, Pool, control.Policy, Model or fitted estimator
    member : int, optional
        The index of a network in a pool or an ensemble. The default is the first one in use.
    names : list of str, optional
        Names for the raw inputs, or for a policy's observations.
    ax : matplotlib Axes, optional
    """
    predictor, title_prefix = _select_network(model, member)
    diagram = Diagram(predictor)
    input_labels, output_labels = _list_labels(model, predictor, names)
    visible = [_select_visible_sources(matrix) for matrix in diagram.layers]
    visible.append(np.arange(min(len(diagram.outputs), _MAX_UNITS_PER_LAYER)))
    ys = [_compute_unit_positions(len(units)) for units in visible]
    ax, last = prepare_axes(ax, diagram.figure_size), len(diagram.layers)
    connections = [(i, i + 1, matrix) for i, matrix in enumerate(diagram.layers)]
    if diagram.skip_weights is not None:
        connections.append((0, last, diagram.skip_weights))
    for start, end, matrix in connections:
        _draw_edges(ax, matrix[np.ix_(visible[end], visible[start])], start, end, ys)
    for i, neurons in enumerate(diagram.neurons, 1):
        _draw_neurons(ax, i, ys[i], [neurons[unit] for unit in visible[i]])
    _draw_terminals(ax, 0, ys[0], [input_labels[j] for j in diagram.columns[visible[0]]])
    _draw_terminals(ax, last, ys[-1], [output_labels[k] for k in diagram.outputs[visible[-1]]])
    _draw_annotations(ax, diagram, title_prefix, list(map(len, visible)))
    return ax


def _select_network(source: Any, member: int | None) -> tuple[Predictor, str]:
    """Return the network to draw, and the prefix of its title."""
    model = get_model(source)
    if model is not None and (member is not None or model.network is None):
        source = model.networks
        member = min(model.combiner.members, default=0) if member is None else member
    if isinstance(source, Sequence) and not isinstance(source, str):
        member = check_int("member", 0 if member is None else member, 0, len(source) - 1)
        return get_component(source[member], Predictor), f"n{member}: "
    if member is not None:
        raise ValueError(f"member must be None for a model with no pool; got {member!r}.")
    return (source.network if isinstance(source, Policy) else get_component(source, Predictor)), ""


def _list_labels(
    source: Any, predictor: Predictor, names: Iterable[str] | None
) -> tuple[list[str], list[str]]:
    """Return the names of the raw and derived columns, and those of the outputs."""
    if isinstance(source, Policy):
        return get_policy_names(source, names)
    model = get_model(source)
    raw_names = resolve_names(names, get_input_names(model, predictor.inputs.n_columns))
    return predictor.inputs.column_names(raw_names), get_output_names(model, predictor.n_outputs)


def _select_visible_sources(matrix: np.ndarray) -> np.ndarray:
    """Return the sorted indices of the columns of `matrix` with the largest absolute sums."""
    return np.sort(np.argsort(-np.abs(matrix).sum(axis=0), kind="stable")[:_MAX_UNITS_PER_LAYER])


def _compute_unit_positions(count: int) -> np.ndarray:
    return min(_MAX_UNIT_SPACING, 1 / count) * ((count - 1) / 2 - np.arange(count))


def _draw_edges(
    ax: Axes, weights: np.ndarray, start: int, end: int, unit_ys: list[np.ndarray]
) -> None:
    """Draw the nonzero `weights` from layer `start` to layer `end`, with the largest on top."""
    order = np.argsort(np.abs(weights), axis=None)[weights.size - np.count_nonzero(weights) :]
    destinations, sources = np.unravel_index(order, weights.shape)
    values = weights[destinations, sources]
    magnitudes = np.abs(values) / (np.abs(weights).max() or 1.0)
    colors = to_rgba_array([BLUE, RED])[(values < 0).astype(int)]
    colors[:, 3] = 0.12 + 0.78 * magnitudes
    # A skip connection is a parabola that passes below the hidden neurons.
    is_skip = end - start > 1
    t = np.linspace(0, 1, 20 if is_skip else 2)
    ys = np.outer(unit_ys[start][sources], 1 - t) + np.outer(unit_ys[end][destinations], t)
    ys -= 4 * t * (1 - t) * (ys.mean(axis=1, keepdims=True) + 0.56)
    xs = np.broadcast_to(start + (end - start) * t, ys.shape)
    lines = LineCollection(
        list(np.stack([xs, ys], axis=-1)),
        colors=colors,
        linewidths=0.3 + (1 if is_skip else 2) * magnitudes**2,
        linestyles="dashed" if is_skip else "solid",
        zorder=1,
    )
    ax.add_collection(lines)


def _make_marker_style(neuron: _NeuronType) -> dict[str, Any]:
    """Return the `Line2D` properties of a marker in the shape of the activation's curve."""
    z = np.linspace(-1, 1, 21)
    curve = np.broadcast_to(neuron.function(z * neuron.curve_limit), z.shape).astype(float)
    path = Path(np.column_stack([z, 1.3 * ((curve - curve.min()) / (np.ptp(curve) or 1) - 0.5)]))
    return {
        "marker": path,
        "fillstyle": "none",
        "color": DARK_GREY,
        "linestyle": "",
        "markersize": 9,
    }


def _draw_neurons(ax: Axes, layer: int, ys: np.ndarray, neurons: list[_NeuronType]) -> None:
    ax.plot([layer] * len(ys), ys, "o", markersize=15, color=DARK_GREY, markerfacecolor="white")
    for neuron_type in dict.fromkeys(neurons):
        type_ys = ys[[neuron == neuron_type for neuron in neurons]]
        ax.plot([layer] * len(type_ys), type_ys, **_make_marker_style(neuron_type))


def _draw_terminals(ax: Axes, layer: int, ys: np.ndarray, labels: list[str]) -> None:
    """Draw the labelled inputs (`layer` 0) or outputs."""
    ax.plot([layer] * len(ys), ys, "s", markersize=9, color=DARK_GREY, markerfacecolor=LIGHT_BLUE)
    offset, alignment = (9, "left") if layer else (-9, "right")
    style: dict[str, Any] = {"textcoords": "offset points", "va": "center", "fontsize": "small"}
    for y, label in zip(ys, labels, strict=True):
        ax.annotate(format_label(label), (layer, y), (offset, 0), ha=alignment, **style)


def _draw_annotations(
    ax: Axes, diagram: Diagram, title_prefix: str, visible_counts: list[int]
) -> None:
    widths, has_skip = diagram.widths, diagram.skip_weights is not None
    for layer, (count, width) in enumerate(zip(visible_counts, widths, strict=True)):
        if count < width:
            ax.text(
                layer, 0.51, f"{count} of {width}", ha="center", fontsize="x-small", color=DARK_GREY
            )
    neuron_types = dict.fromkeys(neuron for layer in diagram.neurons for neuron in layer)
    handles = [Line2D([], [], color=BLUE), Line2D([], [], color=RED)]
    handles += [Line2D([], [], **_make_marker_style(neuron)) for neuron in neuron_types]
    labels = ["positive", "negative", *(format_label(neuron.name) for neuron in neuron_types)]
    if has_skip:
        handles.append(Line2D([], [], color=DARK_GREY, linestyle="--", linewidth=1))
        labels.append("direct")
    layout = {"loc": "upper center", "bbox_to_anchor": (0.5, 0), "ncols": 5, "columnspacing": 1}
    add_legend(ax, handles, labels, handlelength=1.2, **layout)
    title = f"{title_prefix}{':'.join(map(str, widths))}{diagram.title_suffix}"
    ax.set_title(title, fontsize="medium")
    ax.set(xlim=(-0.1, len(widths) - 0.9), ylim=(-0.62 if has_skip else -0.52, 0.56))
    ax.set_axis_off()
