"""The components of all methods: individuals, the batching map, selection and the loop."""

from deap_nn.evolution.batching import BatchEvaluator, batch_map, vectorized
from deap_nn.evolution.individuals import (
    PENALTY,
    Fitness,
    FitnessErrorSize,
    FitnessMax,
    FitnessMin,
    Genome,
    clone,
    fitness_class,
)
from deap_nn.evolution.islands import Islands
from deap_nn.evolution.loop import evolve
from deap_nn.evolution.noise import Noise
from deap_nn.evolution.pareto import survive_pareto
from deap_nn.evolution.run import Run
from deap_nn.evolution.selection import sel_tournament, survive_best, survive_by
from deap_nn.evolution.self_configuring import operator_probabilities, self_configure
from deap_nn.evolution.toolbox import Defaults, Toolbox
from deap_nn.evolution.variation import breed, vary_selected

__all__ = [
    "PENALTY",
    "BatchEvaluator",
    "Defaults",
    "Fitness",
    "FitnessErrorSize",
    "FitnessMax",
    "FitnessMin",
    "Genome",
    "Islands",
    "Noise",
    "Run",
    "Toolbox",
    "batch_map",
    "breed",
    "clone",
    "evolve",
    "fitness_class",
    "operator_probabilities",
    "sel_tournament",
    "self_configure",
    "survive_best",
    "survive_by",
    "survive_pareto",
    "vary_selected",
    "vectorized",
]
