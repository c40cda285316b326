"""Genetic programming of derived inputs that explain a model's residuals."""

from deap_nn.inputs.expressions import Expression
from deap_nn.inputs.feature_search import search
from deap_nn.inputs.lookups import Lookup, with_label_effects
from deap_nn.inputs.toolboxes import toolbox

__all__ = ["Expression", "Lookup", "search", "toolbox", "with_label_effects"]
