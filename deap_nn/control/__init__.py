"""Policy search for Gymnasium environments and compiled environments."""

from deap_nn.control.compiled import CompiledEnvironment, double_pole
from deap_nn.control.policy import Policy
from deap_nn.control.toolboxes import play, toolbox

__all__ = ["CompiledEnvironment", "Policy", "double_pole", "play", "toolbox"]
