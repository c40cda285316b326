"""Conversion of a model, a network, a formula or a policy to a computation graph.

Most operations are recorded by running the NumPy code that predicts on a `TracedArray`. Only the
forward passes of networks are repeated here, because prediction uses compiled kernels for them.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import fields
from functools import partial
from typing import Any

import numpy as np

from deap_nn.control import Policy
from deap_nn.ensemble import Formula
from deap_nn.ensemble.formula import reduce_pairwise
from deap_nn.export.graph import CustomFunction, Graph, Node
from deap_nn.export.tracing import TracedArray, trace_elementwise
from deap_nn.model.model import Model
from deap_nn.networks import Activation, Network, Predictor, Scaling
from deap_nn.networks.activations import as_activation
from deap_nn.networks.links import Link, apply_link
from deap_nn.networks.radial import KERNELS, RadialNetwork
from deap_nn.tables.features import Feature
from deap_nn.trees.functions import ARITIES, FUNCTIONS, MAX_MAGNITUDE
from deap_nn.trees.programs import UserFunction, evaluate_tokens

type ExportSource = Model | Predictor | Formula | Policy


def lower_to_graph(source: ExportSource, n_inputs: int) -> Node:
    """Return the last node of the graph that converts rows of raw numbers to predictions.

    A `Model` reads the matrix of `encoder.read`. A `Formula` reads its networks' concatenated
    outputs. A `Policy` maps an observation and its memory to an action and the next memory.
    A row that `predict` would reject, for infinity or a NaN without a fill value, gives NaN.
    """
    lowering = Lowering()
    X = lowering.create_input(n_inputs)
    if isinstance(source, Model):
        X = _lower_features(source.encoder.features, X)
    # A finite number minus itself is 0, and any other gives NaN.
    return (lowering.trace_predictions(source, X) + np.sum(X - X, axis=1, keepdims=True)).node


class Lowering:
    """Records the operations from finite features to predictions in one graph."""

    def __init__(self) -> None:
        self.graph = Graph()

    def create_input(self, width: int) -> TracedArray:
        return TracedArray(self.graph, self.graph.add_node("input", (), width))

    @contextmanager
    def set_clip_recording(self, is_enabled: bool) -> Iterator[None]:
        """Record `np.clip` within this block only if `is_enabled`."""
        previous, self.graph.records_clip = self.graph.records_clip, is_enabled
        try:
            yield
        finally:
            self.graph.records_clip = previous

    def trace_predictions(self, source: ExportSource, X: TracedArray) -> Any:
        """Return a traced matrix, or a row of numbers if the predictions are constant."""
        if isinstance(source, Model):
            scores = source.scores_with(partial(self._lower_combiner, source), X)
            return source.clip_to_bounds(self.trace_link(scores, source.loss.link))
        if isinstance(source, Policy):
            return self._lower_policy(source, X)
        if isinstance(source, Predictor):
            return self.trace_link(self.trace_scores(source, X), source.link)
        n = len(source.center)
        members = {i: X[:, i * n : (i + 1) * n] for i in source.members}
        return self.trace_link(self.trace_formula(source, members), source.link)

    def trace_link(self, scores: Any, link: Link) -> Any:
        return apply_link(scores, link)

    def _lower_combiner(self, model: Model, features: TracedArray) -> Any:
        if model.formula is None:
            return self.trace_scores(model.used[0], features)
        members = {i: self.trace_scores(model.networks[i], features) for i in model.formula.members}
        for i, scores in members.items():
            scores.node.name = f"n{i}"
        return self.trace_formula(model.formula, members)

    def _lower_policy(self, policy: Policy, X: TracedArray) -> Any:
        units = mark_variable("s", self.trace_scores(policy.network, X))
        scores, (low, high) = units[:, : policy.n_scores], policy.layout.bounds.T
        if policy.action_kind != "continuous":
            ends = np.cumsum(high - low + 1).astype(int).tolist()
            groups = [scores[:, start:end] for start, end in zip([0, *ends], ends, strict=False)]
            action = low + np.hstack([np.argmax(group, axis=1, keepdims=True) for group in groups])
        else:
            action = np.minimum(np.maximum(scores, low), high)
        memory = [np.tanh(units[:, policy.n_scores :])] if policy.n_memory else []
        return np.hstack([action, *memory])

    def trace_scores(self, network: Predictor, X: TracedArray) -> Any:
        inputs = mark_variable("u", self.trace_scaling(network.inputs, X))
        if isinstance(network, Network):
            copies = [self._lower_perceptron(copy, inputs) for copy in network.copies()]
            return network.scores_of(reduce_pairwise(np.add, copies) / len(copies))
        if isinstance(network, RadialNetwork):
            power, root, _ = KERNELS[network.kernel]
            distances = inputs.apply_operation(
                "distances", network.n_neurons, network.centers, power
            )
            responses = mark_variable("h", np.exp(-(distances**root)))
            return network.scores_of(_lower_output_layer(network, responses, network.weights))
        raise TypeError(f"A {type(network).__name__} is not a network type that can be exported.")

    def trace_scaling(self, scaling: Scaling, X: TracedArray) -> Any:
        with self.set_clip_recording(True):
            derived = [mark_variable("e", item.compute(X)) for item in scaling.derived]
            return scaling.transform(X, np.hstack(derived) if derived else None)

    def _lower_perceptron(self, network: Network, inputs: TracedArray) -> TracedArray:
        architecture = network.architecture
        matrices = architecture.matrices(network.weights)
        units: Any = inputs
        # Neurons are grouped by activation, and the next layer's weights follow their new order.
        order = np.arange(architecture.n_inputs)
        for layer, matrix in zip(architecture.hidden, matrices, strict=False):
            groups, parts = _group_indices(list(map(as_activation, layer))), []
            for activation, neurons in groups.items():
                sums = units.apply_affine(matrix[neurons][:, order], matrix[neurons, -1])
                parts.append(mark_variable("h", self._trace_activation(activation, sums)))
            units, order = np.hstack(parts), np.concatenate(list(groups.values()))
        last, *skip = matrices[len(architecture.hidden) :]
        weights = np.hstack([last[:, order], *skip, last[:, -1:]])
        return _lower_output_layer(network, np.hstack([units, inputs]) if skip else units, weights)

    def _trace_activation(self, activation: Activation, sums: TracedArray) -> Any:
        if activation.built_in:
            return activation.function(sums)
        custom = CustomFunction(
            "activation", activation.name, activation.function, activation.slope
        )
        return self.trace_custom_function(custom, sums)

    def trace_custom_function(self, custom: CustomFunction, *values: Any) -> TracedArray:
        """Record the operations of a custom function, or a call to it if it cannot be traced."""
        try:
            with self.set_clip_recording(True):
                result = custom.function(*values)
        except Exception:  # It works on arrays, so any error means that it cannot be traced.
            result = None
        if isinstance(result, TracedArray):
            return result
        return trace_elementwise("call", *values, data=(custom,))

    def trace_primitive(self, custom: CustomFunction, *values: Any) -> Any:
        """Record what `UserFunction` computes."""
        result = self.trace_custom_function(custom, *values)
        return np.clip(np.where(np.isnan(result), 0.0, result), -MAX_MAGNITUDE, MAX_MAGNITUDE)

    def trace_formula(self, formula: Formula, members: Mapping[int, TracedArray]) -> Any:
        """Return the scores of a formula, given those of its members."""
        units = {
            i: mark_variable("z", formula.standardise(scores)) for i, scores in members.items()
        }
        functions = {name: (FUNCTIONS[name], arity) for name, arity in ARITIES.items()}
        for name, custom in formula.own.items():
            functions[name] = partial(self._apply_custom, name, custom), custom.arity
        primitives = {name: _TracedPrimitive(*entry) for name, entry in functions.items()}
        with np.errstate(all="ignore"):
            values = evaluate_tokens(formula.tokens, units.__getitem__, primitives)
            return formula.scores_of(values, units)

    def _apply_custom(self, name: str, custom: UserFunction, *values: Any) -> Any:
        if not any(isinstance(value, TracedArray) for value in values):
            return custom(*values)
        return self.trace_primitive(CustomFunction("primitive", name, custom.function), *values)


class _TracedPrimitive(UserFunction):
    """A function of a formula, whose result is assigned to a variable in exports."""

    def __call__(self, *arguments: Any) -> Any:
        return mark_variable("t", self.function(*arguments))


def mark_variable(letter: str, value: Any) -> Any:
    """Assign `value` to a variable named after `letter` in exports, unless it is a selection."""
    if isinstance(value, TracedArray) and value.node.operation not in ("input", "take"):
        value.node.variable_prefix = value.node.variable_prefix or letter
    return value


def _group_indices(keys: Sequence[Any]) -> dict[Any, list[int]]:
    indices: dict[Any, list[int]] = {}
    for index, key in enumerate(keys):
        indices.setdefault(key, []).append(index)
    return indices


def _lower_output_layer(network: Predictor, units: Any, weights: np.ndarray) -> Any:
    # Class scores sum to zero if their weights do.
    weights = weights - weights.mean(axis=0) if network.link == "softmax" else weights
    return units.apply_affine(weights[:, :-1], weights[:, -1])


def _lower_features(features: Sequence[Feature], entries: TracedArray) -> Any:
    """Record `TableEncoder.compute_features`. Features of one type are computed as one vector."""
    groups: dict[Callable[..., Feature], list[int]] = _group_indices(list(map(type, features)))
    parts = []
    for feature_type, indices in groups.items():
        names = [field.name for field in fields(features[indices[0]])]
        joint = feature_type(
            **{n: np.array([getattr(features[j], n) for j in indices]) for n in names}
        )
        parts.append(joint.compute(entries[:, joint.entry]))
    return np.hstack(parts)[:, np.argsort(np.concatenate(list(groups.values())))]
