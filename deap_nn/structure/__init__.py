"""Method 2: a probabilistic GA that designs the structure of a network."""

from deap_nn.evolution.variation import cx_uniform
from deap_nn.structure.column_search import SCALES, column_toolbox
from deap_nn.structure.evidence import RadialShape
from deap_nn.structure.operators import estimate_probabilities, mut_redraw, sample_structures
from deap_nn.structure.pools import Pool, pool
from deap_nn.structure.space import OPTIONS, Design, Gene, Plan, Space
from deap_nn.structure.toolboxes import toolbox

__all__ = [
    "OPTIONS",
    "SCALES",
    "Design",
    "Gene",
    "Plan",
    "Pool",
    "RadialShape",
    "Space",
    "column_toolbox",
    "cx_uniform",
    "estimate_probabilities",
    "mut_redraw",
    "pool",
    "sample_structures",
    "toolbox",
]
