"""The pool members that no genome describes: radial-basis networks and linear models."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import ClassVar, Protocol

import numpy as np

from deap_nn.data.folds import Fold
from deap_nn.networks import (
    Architecture,
    Network,
    Predictor,
    RadialNetwork,
    Scaling,
    Targets,
    TrainingSet,
    as_loss,
)
from deap_nn.networks.additive import Newton
from deap_nn.networks.kernels.forward import CENTER, HIGH, LOW, OFFSET, SCALE, USE_ASINH
from deap_nn.networks.radial import RadialRegression, average_neighbors, padded
from deap_nn.networks.scaling import EXPONENTIAL_SHIFT, subsample_rows
from deap_nn.networks.training_set import scale_targets
from deap_nn.structure.evidence import Evidence
from deap_nn.structure.training import FoldTrainer
from deap_nn.support.rows import group_equal_rows

# With more than _MAX_ROWS_PER_CENTER rows per center, a radial basis adds nothing to perceptrons.
_MAX_ROWS_PER_CENTER = 8
_MIN_RADIAL_ROWS = 20
_MAX_CENTER_ELEMENTS = 1_000_000
_TUNING_BLOCK_ROWS = 512
_MAX_LINEAR_FEATURES = 300
_MAX_LINEAR_ROWS = 10_000
# A linear model continues for this many times a column's range, or under a link with exponential
# effects for _EXPONENTIAL_MARGIN times. That bounds the effect of a sentinel such as -9999.
_LINEAR_MARGIN = 10.0
_EXPONENTIAL_MARGIN = 0.5


class Member(Protocol):
    """A kind of model that can join a pool beside the evolved perceptrons."""

    @property
    def columns(self) -> str:
        """Whether it reads "all" columns, or those of the "evolved" scales."""

    def is_applicable(self, trainer: FoldTrainer) -> bool:
        """Return whether it suits the table and the loss of `trainer`."""

    def fit(
        self, trainer: FoldTrainer, folds: Sequence[Fold]
    ) -> tuple[Predictor, list[np.ndarray]]:
        """Return the network for all rows, and the validation scores of each of `folds`."""


@dataclass(frozen=True)
class RadialMember:
    """A radial-basis network. `columns` and `target` are as the genes of those names."""

    kernel: str
    columns: str
    target: str = "plain"

    def is_applicable(self, trainer: FoldTrainer) -> bool:
        targets, max_rows = (
            trainer.targets,
            _MAX_ROWS_PER_CENTER * trainer.budget.max_radial_centers,
        )
        suits_least_squares = targets.loss.quadratic or not targets.loss.numeric
        has_row_weights = not np.ptp(targets.weights, axis=1).any()
        return (
            suits_least_squares
            and has_row_weights
            and _MIN_RADIAL_ROWS <= len(targets) <= max_rows
            and group_equal_rows(trainer.X).max() >= _MIN_RADIAL_ROWS
        )

    def fit(
        self, trainer: FoldTrainer, folds: Sequence[Fold]
    ) -> tuple[Predictor, list[np.ndarray]]:
        transforms, budget = trainer.transforms, trainer.budget
        outputs, scales = trainer.target_scalings[self.target], trainer.get_scales(self.columns)
        targets = scale_targets(trainer.targets, outputs)
        evidence = Evidence(
            transforms, targets, budget.radial_tuning_rows, trainer.seed, _TUNING_BLOCK_ROWS
        )
        scales = np.ones(len(transforms.features.usable)) if scales is None else scales
        shape = evidence.tune_shape(self.kernel, scales)
        inputs = evidence.create_scaling(shape)
        points = padded(inputs.transform(trainer.X, transforms.compute_derived(inputs)))

        groups = transforms.get_duplicate_groups(targets)
        distinct = np.unique(group_equal_rows(trainer.X) if groups is None else groups, True)[1]
        distinct = np.random.default_rng(trainer.seed).permutation(distinct)
        max_centers = min(budget.max_radial_centers, _MAX_CENTER_ELEMENTS // len(inputs))
        centers = average_neighbors(self.kernel, points[distinct], max(max_centers, 1))
        regression = RadialRegression(
            self.kernel, points, centers, targets.values, targets.weights[:, 0], shape.ridge
        )
        weights = regression.solve_all()
        network = RadialNetwork(
            self.kernel,
            centers[:, : len(inputs)],
            weights,
            inputs,
            outputs,
            targets.link,
            targets.flat,
        )
        fold_outputs = [regression.predict_fold(*fold) for fold in folds]
        if targets.loss.numeric:
            return network, list(map(network.scores_of, fold_outputs))
        # Least squares estimates probabilities. Near the class frequencies these are proportional
        # to the scores, and calibration then fits the factor.
        frequencies = np.average(targets.values, axis=0, weights=targets.weights[:, 0])
        factor = 1 / max(float((frequencies * (1 - frequencies)).sum()), 1e-3)
        offsets = targets.base_scores - factor * frequencies
        fold_scores = [factor * probabilities + offsets for probabilities in fold_outputs]
        return network.rescaled(factor, offsets), fold_scores


@dataclass(frozen=True)
class LinearMember:
    """A generalized linear model. Unlike the other members, it extrapolates.

    It has the link of the loss. With `log_link`, a model under squared error is log-linear instead.
    """

    log_link: bool = False
    columns: ClassVar[str] = "all"

    def is_applicable(self, trainer: FoldTrainer) -> bool:
        targets = trainer.targets
        is_nonnegative = (targets.values >= 0).all() and targets.values.any(axis=0).all()
        suits_link = not self.log_link or (targets.loss.quadratic and is_nonnegative)
        return bool(suits_link and len(trainer.transforms.features.usable) <= _MAX_LINEAR_FEATURES)

    def fit(
        self, trainer: FoldTrainer, folds: Sequence[Fold]
    ) -> tuple[Predictor, list[np.ndarray]]:
        transforms, targets = trainer.transforms, trainer.targets
        if self.log_link:
            # The Poisson deviance estimates the mean, as squared error does.
            center, spread = np.log(targets.center), np.ones(targets.n_outputs)
            targets = replace(targets, loss=as_loss("poisson"), center=center, spread=spread)
        network = _create_linear_network(transforms.get_scaling("plain"), targets)
        newton = Newton(transforms.get_column_groups(network.inputs))

        def fit_rows(rows: np.ndarray) -> tuple[Network, np.ndarray]:
            derived = transforms.compute_derived(network.inputs, rows)
            data = TrainingSet(network, trainer.X, targets, derived=derived)
            weights = newton.fit(data.take(subsample_rows(rows, _MAX_LINEAR_ROWS)), network.weights)
            if len(rows) == len(targets) > _MAX_LINEAR_ROWS:
                weights = newton.refit(data, weights)
            fitted = network.with_weights(weights)
            return _absorb_log_link(fitted) if self.log_link else fitted, derived

        fold_scores = []
        for train_indices, validation_indices in folds:
            fold_network, derived = fit_rows(train_indices)
            fold_scores.append(fold_network.scores(trainer.X, validation_indices, derived))
        return fit_rows(np.arange(len(targets)))[0], fold_scores


def _create_linear_network(inputs: Scaling, targets: Targets) -> Network:
    """Return a linear network with zero weights, and with wider clipping limits than `inputs`."""
    inputs, outputs = replace(inputs), Scaling.of_targets(targets)
    margin = _EXPONENTIAL_MARGIN
    if targets.loss.additive and outputs is not None:
        margin, outputs.table[:, [LOW, HIGH]] = _LINEAR_MARGIN, (-np.inf, np.inf)
    margins = margin * (inputs.table[:, HIGH] - inputs.table[:, LOW])
    inputs.table[:, LOW] -= margins
    inputs.table[:, HIGH] += margins
    architecture = Architecture(len(inputs), (), targets.n_outputs)
    weights = np.zeros(architecture.n_weights)
    return Network(architecture, weights, inputs, outputs, targets.link, targets.flat)


def _absorb_log_link(network: Network) -> Network:
    """Return `network` with the identity link, and the exponential in its output scaling."""
    assert network.outputs is not None
    log_low, log_high, log_mean = network.outputs.table[:, [LOW, HIGH, CENTER]].T
    outputs = Scaling.identity(network.n_outputs)
    outputs.table[:, [LOW, HIGH]] = np.exp([log_low, log_high]).T
    outputs.table[:, [USE_ASINH, OFFSET]] = 1, -EXPONENTIAL_SHIFT
    outputs.table[:, SCALE] = np.exp(EXPONENTIAL_SHIFT - log_mean) / 2
    return replace(network, outputs=outputs, link="identity")
