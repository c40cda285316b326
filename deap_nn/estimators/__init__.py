"""scikit-learn estimators over the toolboxes."""

from deap_nn.estimators.combining import (
    BlendClassifier,
    BlendRegressor,
    FormulaClassifier,
    FormulaRegressor,
)
from deap_nn.estimators.ensemble import EvolvedEnsembleClassifier, EvolvedEnsembleRegressor
from deap_nn.estimators.hybrid import HybridGAClassifier, HybridGARegressor
from deap_nn.estimators.network import EvolvedNetworkClassifier, EvolvedNetworkRegressor

__all__ = [
    "BlendClassifier",
    "BlendRegressor",
    "EvolvedEnsembleClassifier",
    "EvolvedEnsembleRegressor",
    "EvolvedNetworkClassifier",
    "EvolvedNetworkRegressor",
    "FormulaClassifier",
    "FormulaRegressor",
    "HybridGAClassifier",
    "HybridGARegressor",
]
