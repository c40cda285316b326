"""The hybrid GA: evolution searches for a hidden layer, and gradients train the output layer.

After a paper in the journal *Software & Systems* on a combined genetic and gradient algorithm that
trains a two-layer perceptron.
"""

from deap_nn.hybrid.backpropagation import TrainingRun, backprop
from deap_nn.hybrid.fitness import CountedAnswers, FitnessAnswersLoss, SolvedOutputs
from deap_nn.hybrid.genome import Coding, Layout
from deap_nn.hybrid.operators import (
    align_neurons,
    cx_aligned,
    cx_per_weight,
    mut_flip_bits,
    mut_gaussian,
    mut_neuron,
    sel_rank,
    survive_selected,
    vary_pairs,
)
from deap_nn.hybrid.toolboxes import Settings, standard_toolbox, toolbox

__all__ = [
    "Coding",
    "CountedAnswers",
    "FitnessAnswersLoss",
    "Layout",
    "Settings",
    "SolvedOutputs",
    "TrainingRun",
    "align_neurons",
    "backprop",
    "cx_aligned",
    "cx_per_weight",
    "mut_flip_bits",
    "mut_gaussian",
    "mut_neuron",
    "sel_rank",
    "standard_toolbox",
    "survive_selected",
    "toolbox",
    "vary_pairs",
]
