"""The immutable result of a fit, which prediction, storage, export and plots read."""

from deap_nn.model.metrics import Assessment
from deap_nn.model.model import Combiner, Model, OneNetwork

__all__ = ["Assessment", "Combiner", "Model", "OneNetwork"]
