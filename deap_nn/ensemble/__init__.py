"""Method 3: genetic programming that combines a pool of networks into a formula."""

from deap_nn.ensemble.baselines import blend_toolbox, mut_jitter
from deap_nn.ensemble.combiners import METHODS, blend
from deap_nn.ensemble.formula import Formula
from deap_nn.ensemble.toolboxes import toolbox
from deap_nn.ensemble.tuning import tune_constants
from deap_nn.trees.breeding import survive_elite, survive_fronts, vary_trees
from deap_nn.trees.functions import FUNCTIONS
from deap_nn.trees.nodes import Limits, Tree, primitive_set
from deap_nn.trees.operators import (
    cx_subtree,
    gen_ramped,
    mut_add_term,
    mut_mixed,
    mut_point,
    mut_prune,
    mut_subtree,
)

__all__ = [
    "FUNCTIONS",
    "METHODS",
    "Formula",
    "Limits",
    "Tree",
    "blend",
    "blend_toolbox",
    "cx_subtree",
    "gen_ramped",
    "mut_add_term",
    "mut_jitter",
    "mut_mixed",
    "mut_point",
    "mut_prune",
    "mut_subtree",
    "primitive_set",
    "survive_elite",
    "survive_fronts",
    "toolbox",
    "tune_constants",
    "vary_trees",
]
