"""Neural networks for DEAP: hybrid GA training, structure search and GP ensembles."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from deap_nn import control, display, ensemble, hybrid, inputs, networks, structure  # noqa: F401
from deap_nn.estimators import (
    BlendClassifier,
    BlendRegressor,
    EvolvedEnsembleClassifier,
    EvolvedEnsembleRegressor,
    EvolvedNetworkClassifier,
    EvolvedNetworkRegressor,
    FormulaClassifier,
    FormulaRegressor,
    HybridGAClassifier,
    HybridGARegressor,
)
from deap_nn.evolution import Run, batch_map, evolve, vectorized
from deap_nn.networks import Network

if TYPE_CHECKING:
    from deap_nn import export, plot, problems
    from deap_nn.comparison import Comparison, compare
    from deap_nn.storage import load, save

__version__ = "0.3.0"

__all__ = [
    "BlendClassifier",
    "BlendRegressor",
    "Comparison",
    "EvolvedEnsembleClassifier",
    "EvolvedEnsembleRegressor",
    "EvolvedNetworkClassifier",
    "EvolvedNetworkRegressor",
    "FormulaClassifier",
    "FormulaRegressor",
    "HybridGAClassifier",
    "HybridGARegressor",
    "Network",
    "Run",
    "batch_map",
    "compare",
    "control",
    "ensemble",
    "evolve",
    "export",
    "hybrid",
    "inputs",
    "load",
    "networks",
    "plot",
    "problems",
    "save",
    "structure",
    "vectorized",
]

# Imported on first access, because fitting and predicting need neither them nor matplotlib.
_LAZY_MODULES = ("comparison", "export", "plot", "problems", "storage")
_LAZY_NAMES = {
    "Comparison": "comparison",
    "compare": "comparison",
    "load": "storage",
    "save": "storage",
}


def __getattr__(name: str) -> Any:
    if name in _LAZY_MODULES:
        return import_module(f"{__name__}.{name}")
    if name in _LAZY_NAMES:
        return getattr(import_module(f"{__name__}.{_LAZY_NAMES[name]}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__, *_LAZY_MODULES})
