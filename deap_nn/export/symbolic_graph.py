"""A model's graph in the form that the SymPy and LaTeX exports print."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, override

import numpy as np

from deap_nn.ensemble import Formula
from deap_nn.ensemble.formula import reduce_pairwise
from deap_nn.export.export_source import list_input_names, list_output_names, resolve_export_source
from deap_nn.export.graph import CustomFunction, sort_topologically
from deap_nn.export.lowering import Lowering, mark_variable
from deap_nn.export.tracing import TracedArray, trace_elementwise
from deap_nn.model import Model
from deap_nn.model.names import resolve_names
from deap_nn.networks import Predictor, Scaling
from deap_nn.networks.kernels.forward import CENTER, HIGH, LOW, SCALE
from deap_nn.networks.links import Link, apply_link
from deap_nn.support.checks import check_choice

# A column or target has a large offset if its center is at least _LARGE_OFFSET standard deviations
# from zero.
_LARGE_OFFSET = 10
# Blend weights that sum to 1 in exact arithmetic do so to _WEIGHT_SUM_DECIMALS decimals in float64.
_WEIGHT_SUM_DECIMALS = 14


class SymbolicGraph(Lowering):
    """The graph from a model's encoded features to its predictions, optionally without clipping.

    Parameters
    ----------
    model, names, clip
        As for `to_sympy`.
    is_vectorized : bool
        Whether the graph is printed in matrix notation rather than as scalar equations.

    Attributes
    ----------
    source : Model, Network, RadialNetwork, Formula or Policy
    nodes : list of Node
        In topological order, with the predictions last.
    input_names, output_names : list of str
    has_large_offset : bool
        Whether any column or target is far from zero, as a year is.
    """

    def __init__(
        self, model: Any, names: Iterable[str] | None, clip: bool, is_vectorized: bool = False
    ) -> None:
        super().__init__()
        self.source = source = resolve_export_source(model)
        self._clip = self.graph.records_clip = check_choice("clip", clip, (True, False))
        self._is_vectorized, self.has_large_offset = is_vectorized, False
        self.output_names = list_output_names(source)
        if isinstance(source, Model):
            self.input_names = resolve_names(names, source.encoder.feature_names)
            if not clip and source.legacy is not None:
                source = replace(source, legacy=source.legacy.drop_extrapolation())
        else:
            self.input_names = list_input_names(source, names)
        result = self.trace_predictions(source, self.create_input(len(self.input_names)))
        output = result.node if isinstance(result, TracedArray) else self.graph.add_constant(result)
        self.nodes = sort_topologically(output)

    def _record_offsets(self, centers: np.ndarray, scales: np.ndarray) -> None:
        self.has_large_offset |= bool((np.abs(centers * scales) >= _LARGE_OFFSET).any())

    @override
    def trace_scores(self, network: Predictor, X: TracedArray) -> Any:
        for scaling in filter(None, (network.inputs, network.outputs)):
            self._record_offsets(scaling.table[:, CENTER], scaling.table[:, SCALE])
        return super().trace_scores(network, X)

    @override
    def trace_scaling(self, scaling: Scaling, X: TracedArray) -> Any:
        if not self._clip:
            table = scaling.table.copy()
            table[~scaling.is_ramp, LOW], table[~scaling.is_ramp, HIGH] = -np.inf, np.inf
            scaling = replace(scaling, table=table)
        return super().trace_scaling(scaling, X)

    @override
    def trace_formula(self, formula: Formula, members: Mapping[int, TracedArray]) -> Any:
        self._record_offsets(formula.center, 1 / formula.spread)
        weights = formula.blend_weights()
        if weights is None or formula.votes:
            return super().trace_formula(formula, members)
        # A blend is most readable as one weighted sum of the unstandardized scores.
        center_weight = round(1 - weights[:-1].sum(), _WEIGHT_SUM_DECIMALS)
        intercept = formula.center * center_weight + formula.spread * weights[-1]
        terms = [*(weights[i] * scores for i, scores in members.items()), intercept]
        return np.clip(reduce_pairwise(np.add, terms), *map(formula.scores_of, formula.limits))

    @override
    def trace_custom_function(self, custom: CustomFunction, *values: Any) -> TracedArray:
        # SymPy equations write np.where as a sum of products, in which an overflow in the unused
        # branch would give NaN. So a function that uses np.where remains an opaque call.
        result = super().trace_custom_function(custom, *values)
        new_nodes = set(sort_topologically(result.node)).difference(
            *(sort_topologically(x.node) for x in values)
        )
        has_where = any(node.operation == "where" for node in new_nodes)
        return trace_elementwise("call", *values, data=(custom,)) if has_where else result

    @override
    def trace_primitive(self, custom: CustomFunction, *values: Any) -> Any:
        # SymPy cannot express "0 where the result is undefined", so this remains an opaque call.
        return trace_elementwise("call", *values, data=(custom,))

    @override
    def trace_link(self, scores: Any, link: Link) -> Any:
        n_classes = scores.shape[-1]
        is_scalar_softmax = link == "softmax" and n_classes > 1 and not self._is_vectorized
        if not is_scalar_softmax or not isinstance(scores, TracedArray):
            return super().trace_link(scores, link)
        # The form 1 / (1 + sum(exp(s_j - s_k))) repeats the scores less often than softmax does.
        mark_variable("s", scores)
        classes = np.arange(n_classes)
        differences = [scores[:, classes != k] - scores[:, [k]] for k in classes]
        odds = [np.sum(apply_link(row, "log"), axis=1, keepdims=True) for row in differences]
        return np.hstack([1 / (1 + class_odds) for class_odds in odds])
