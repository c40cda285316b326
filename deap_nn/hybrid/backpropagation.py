"""Backpropagation of both layers: the hybrid GA's finish, and its baseline."""

import time
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import ArrayLike

from deap_nn.evolution import Genome, Run
from deap_nn.evolution.run import StopRules
from deap_nn.hybrid.genome import Coding, Layout
from deap_nn.hybrid.kernels import train_layers
from deap_nn.networks import Network, Scaling, Targets
from deap_nn.networks.kernels.forward import CENTER, SCALE
from deap_nn.support.checks import (
    Seed,
    as_generator,
    as_matrix,
    check_choice,
    check_int,
    check_real,
)

_SIGNALS = ("difference", "atanh")
# Weight updates per kernel call. Ctrl-C and max_time are checked between calls.
UPDATES_PER_CALL = 20_000_000


@dataclass(repr=False, eq=False)
class TrainingRun(Run):
    """A `Run` of gradient descent: a generation is an iteration, and `best` has all weights.

    Attributes
    ----------
    network : Network
        The network after the last iteration.
    """

    network: Network = None  # type: ignore[assignment]

    def record(self, network: Network, losses: list[float], seconds: float) -> None:
        """Log one iteration for each of `losses`. The last loss is that of `network`."""
        self.logbook.header = ["gen", "nevals", "best", "loss", "seconds"]
        best = self.logbook[-1]["best"] if self.logbook else np.inf
        for loss in losses:
            self.generation += 1
            if loss < best:
                best, self.improved_at = loss, self.generation
            entry = {"gen": self.generation, "nevals": 1, "best": best, "loss": loss}
            self.logbook.append(entry | {"seconds": seconds})
        self.evaluations += len(losses)
        self.network, self.best = network, Genome(network.weights)
        self.best.fitness.values = (losses[-1],)
        self.population = [self.best]


@dataclass(frozen=True, eq=False)
class BinaryDataset:
    """Binary `targets`, and `inputs`: the columns of `X` scaled to [0, 1], then a bias column."""

    X: np.ndarray
    inputs: np.ndarray
    targets: Targets
    template: Network
    """A sigmoid network for `X`, with zero weights."""

    @classmethod
    def from_arrays(
        cls, X: ArrayLike, y: ArrayLike | Targets, hidden: int, sample_weight: ArrayLike | None
    ) -> Self:
        X = as_matrix("X", X)
        targets = convert_binary_targets(y, len(X), sample_weight)
        if targets is None:
            raise ValueError(
                "y must contain only 0 and 1 under backpropagation. One-hot encode the classes, or "
                "use hybrid.toolbox with preset='tuned', which accepts any numbers, and class "
                "labels with task='classification'."
            )
        table, span = Scaling.identity(X.shape[1]).table, np.ptp(X, axis=0)
        table[:, CENTER], table[:, SCALE] = X.min(axis=0), 1 / np.where(span > 0, span, 1)
        scaling = Scaling(table, X.shape[1])
        layout = Layout(Coding(), X.shape[1], check_int("hidden", hidden), targets.n_outputs)
        architecture = layout.architecture(targets.n_outputs)
        template = Network(
            architecture, np.zeros(architecture.n_weights), scaling, None, "sigmoid", targets.flat
        )
        return cls(X, append_bias_column(scaling.transform(X)), targets, template)


def append_bias_column(matrix: np.ndarray) -> np.ndarray:
    """Return `matrix` followed by a column of ones."""
    extended = np.ones((len(matrix), matrix.shape[1] + 1))
    extended[:, :-1] = matrix
    return extended


def convert_binary_targets(
    y: ArrayLike | Targets, row_count: int, sample_weight: ArrayLike | None
) -> Targets | None:
    """Return `y` as targets of sigmoid outputs, or None if it is not all 0 and 1."""
    if isinstance(y, Targets):
        return Targets.of(y, row_count) if y.link == "sigmoid" else None
    values = np.asarray(y)
    if values.dtype.kind not in "biufO" or not ((values == 0) | (values == 1)).all():
        return None
    return Targets.of(values, row_count, "multilabel", sample_weight)


def check_learning_parameters(rate: float, signal: str) -> None:
    check_real("rate", rate, 0, 1e6)
    check_choice("signal", signal, _SIGNALS)


def train_per_pattern(
    dataset: BinaryDataset,
    weights: np.ndarray,
    rate: float,
    signal: str,
    iterations: int,
    target: float,
    max_time: float | None,
) -> TrainingRun:
    """Train both layers from `weights` until the mean squared error is at most `target`."""
    check_learning_parameters(rate, signal)
    rules = StopRules(check_int("iterations", iterations, 0), None, target, None, max_time)
    template, weights, run = dataset.template, weights.copy(), TrainingRun()
    layers, target_weights = template.architecture.matrices(weights), dataset.targets.weights
    data = (
        dataset.inputs,
        np.array(dataset.targets.values, order="C"),
        np.array(target_weights, order="C"),
    )
    scratch = np.zeros((3, max(template.architecture.widths) + 1))
    passes_per_call = 1 + UPDATES_PER_CALL // (len(target_weights) * len(weights))
    total_weight = target_weights.sum()
    start_time = time.perf_counter()
    while run.stop_reason is None:
        errors = np.empty(1 + min(passes_per_call, iterations - max(run.generation, 0)))
        count = train_layers(
            *data, float(rate), signal == "atanh", *layers, scratch, target * total_weight, errors
        )
        # After the first call, errors[0] repeats the last error of the previous call.
        losses = (errors[int(run.generation >= 0) : count] / total_weight).tolist()
        seconds = time.perf_counter() - start_time
        run.record(template.with_weights(weights.copy()), losses, seconds)
        has_reached_target = errors[count - 1] <= target * total_weight
        run.stop_reason = "target" if has_reached_target else rules.get_stop_reason(run, seconds)
    return run


def backprop(
    X: ArrayLike,
    y: ArrayLike,
    hidden: int,
    *,
    rate: float = 1.0,
    signal: str = "difference",
    iterations: int = 20_000,
    target: float = 0.001,
    spread: float = 0.5,
    max_time: float | None = None,
    sample_weight: ArrayLike | None = None,
    random_state: Seed = None,
) -> TrainingRun:
    """Train a sigmoid network from random weights by plain backpropagation, pattern by pattern.

    Parameters
    ----------
    X : array-like of shape (rows, inputs)
    y : array-like of shape (rows,) or (rows, outputs), of 0 and 1
    hidden : int
    rate : float
        The learning rate.
    signal : {"difference", "atanh"}
        The error signal: target minus output, or the atanh of that difference.
    iterations : int
        The maximum number of passes over the patterns.
    target : float
        Stop at this squared error, averaged over patterns and outputs.
    spread : float
        Initial weights are uniform in [-spread, spread].
    max_time : float, optional
    sample_weight : array-like of shape (rows,), optional
    random_state : int, Generator or None

    Returns
    -------
    TrainingRun
        `generation` is the number of passes, and the logbook's `loss` the error after each.

    Examples
    --------
    >>> run = backprop([[0, 0], [0, 1], [1, 0], [1, 1]], [0, 1, 1, 0], hidden=4, random_state=0)
    >>> run.stop_reason, run.network.predict([[0, 1], [1, 1]]).round()
    ('target', array([1., 0.]))
    """
    dataset = BinaryDataset.from_arrays(X, y, hidden, sample_weight)
    check_real("spread", spread, 0, 1e6)
    weights = as_generator(random_state).uniform(-spread, spread, dataset.template.weights.shape)
    return train_per_pattern(dataset, weights, rate, signal, iterations, target, max_time)
