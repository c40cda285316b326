"""Plots of runs and models. Each function draws on `ax` or a new figure, and returns the axes."""

from deap_nn.plot.classes import decision_boundary, hidden_layer
from deap_nn.plot.diagnostics import importance, predictions
from deap_nn.plot.formulas import formula
from deap_nn.plot.networks import network
from deap_nn.plot.pools import correlations, front, pool
from deap_nn.plot.runs import convergence, probabilities

__all__ = [
    "convergence",
    "correlations",
    "decision_boundary",
    "formula",
    "front",
    "hidden_layer",
    "importance",
    "network",
    "pool",
    "predictions",
    "probabilities",
]
