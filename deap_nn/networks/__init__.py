"""Networks and their trainers. They operate on arrays and do not depend on DEAP."""

from deap_nn.networks.activations import ACTIVATIONS, Activation
from deap_nn.networks.architecture import Architecture
from deap_nn.networks.features import Features
from deap_nn.networks.losses import LOSSES, Loss, as_loss
from deap_nn.networks.network import Network
from deap_nn.networks.predictor import Predictor
from deap_nn.networks.radial import RadialNetwork
from deap_nn.networks.scaling import Scaling
from deap_nn.networks.targets import Targets
from deap_nn.networks.trainers import Adam, LevenbergMarquardt, Trainer, train
from deap_nn.networks.training_set import TrainingSet

__all__ = [
    "ACTIVATIONS",
    "LOSSES",
    "Activation",
    "Adam",
    "Architecture",
    "Features",
    "LevenbergMarquardt",
    "Loss",
    "Network",
    "Predictor",
    "RadialNetwork",
    "Scaling",
    "Targets",
    "Trainer",
    "TrainingSet",
    "as_loss",
    "train",
]
