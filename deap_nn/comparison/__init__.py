"""Statistical comparison of algorithms over many seeds."""

from deap_nn.comparison.results import Comparison, markdown_table
from deap_nn.comparison.running import compare, repeat
from deap_nn.comparison.statistics import Estimate

__all__ = ["Comparison", "Estimate", "compare", "markdown_table", "repeat"]
