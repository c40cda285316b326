"""The papers' test problems."""

from deap_nn.problems.logic import adder, parity, two_spirals, xor
from deap_nn.problems.slump import SLUMP_INPUTS, concrete_slump
from deap_nn.problems.surfaces import percent_error, surface

__all__ = [
    "SLUMP_INPUTS",
    "adder",
    "concrete_slump",
    "parity",
    "percent_error",
    "surface",
    "two_spirals",
    "xor",
]
