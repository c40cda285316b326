"""Building the perceptron of a `Design`, and training it on the folds of one table."""

import copy
import warnings
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from deap_nn.data.folds import Fold
from deap_nn.networks import (
    Adam,
    Architecture,
    LevenbergMarquardt,
    Network,
    Predictor,
    Scaling,
    Targets,
    Trainer,
    TrainingSet,
)
from deap_nn.networks.additive import MAX_NEWTON_FEATURES, Newton
from deap_nn.networks.kernels.forward import USE_ASINH
from deap_nn.networks.scaling import subsample_rows
from deap_nn.networks.trainers import (
    choose_trainer,
    estimate_adam_row_flops,
    estimate_levenberg_step_flops,
    run_trainer,
)
from deap_nn.structure.input_transforms import InputTransformCache
from deap_nn.structure.space import Design, Gene, Plan
from deap_nn.support.budget import Budget
from deap_nn.support.deadline import Deadline
from deap_nn.support.paths import PACKAGE_PREFIXES

# For each value of the `training` gene: the maximum number of epochs, and Adam's other settings.
_ADAM_CONFIGS = {
    "long": (1000, Adam(rate=0.02, decay=0.05)),
    "decay": (300, Adam(rate=0.02, decay=0.4)),
    "dropout": (200, Adam(rate=0.02, decay=0.15, dropout=0.15)),
    "brief": (35, Adam(rate=0.02, decay=0.1, dropout=0.1)),
    "sparse": (250, Adam(rate=0.02, decay=0.5, sparse=True)),
    "noise": (100, Adam(rate=0.02, decay=0.05, noise=0.3)),
}
# Beyond _SUFFICIENT_ADAM_STEPS steps, larger batches gain more than further steps do.
_SUFFICIENT_ADAM_STEPS = 5000
_MIN_BATCH_SIZE = 64
_MAX_BATCH_FACTOR = 8
_MAX_LEVENBERG_STEPS = 300
# The final network is trained on more rows than the fold networks that determine its temperature.
_FINAL_INVERSE_TEMPERATURE = 1.07
_MAX_BIAS_CORRECTION_ROWS = 50_000


class FoldResult(NamedTuple):
    """A perceptron that is trained on one fold."""

    weights: np.ndarray
    trainer: Trainer
    """Contains the state that `refit` continues from."""
    scores: np.ndarray
    """For the fold's validation rows."""
    budget_key: str
    """Equal for two trainings of one design on one fold only if they are equally long."""


def list_scores(results: Sequence[FoldResult]) -> list[np.ndarray]:
    return [result.scores for result in results]


class FittedMember(NamedTuple):
    """A member of a pool, with its (rows, outputs) out-of-fold scores and their error."""

    network: Predictor
    outputs: np.ndarray
    error: float


@dataclass(frozen=True, eq=False)
class FoldTrainer:
    """A table, its folds and a seed, which determine the networks of every design.

    Training is limited by a count of multiply-adds, so that results do not depend on the clock.
    """

    transforms: InputTransformCache
    targets: Targets
    folds: list[Fold]
    seed: int
    budget: Budget
    trainer: Trainer | None = None
    """If given, it trains every perceptron."""
    scales: np.ndarray | None = None
    """The scale of each usable column under the gene `columns="evolved"`."""
    genes: tuple[Gene, ...] = ()

    @property
    def X(self) -> np.ndarray:
        return self.transforms.features.X

    @cached_property
    def target_scalings(self) -> dict[str, Scaling | None]:
        """The output scaling for each value of the `target` gene."""
        plain = Scaling.of_targets(self.targets)
        if plain is None or not self.targets.loss.additive:
            return {"plain": plain, "logs": plain}
        return {"plain": plain, "logs": plain.curved(self.targets.values, logarithms=True)}

    def get_scales(self, columns: str) -> np.ndarray | None:
        """Return the normalized column scales for a value of the `columns` gene."""
        if columns == "all" or self.scales is None:
            return None
        return self.scales / np.sqrt((self.scales[self.scales > 0] ** 2).mean())

    def normalize(self, design: Design, flop_budget: float) -> Design:
        """Return `design` with default values for the genes that do not affect its network."""
        design = design if self.scales is not None else design._replace(columns="all")
        plan = self.create_plan(design, len(self.folds[0][0]), flop_budget)
        uses_training_gene = self.trainer is None and isinstance(plan.trainer, Adam)
        return design if uses_training_gene else design._replace(training="long")

    def create_plan(
        self, design: Design, row_count: int = 1, flop_budget: float = 0.0, multiplier: float = 1.0
    ) -> Plan:
        """Return the network of `design` with zero weights, and a trainer for `row_count` rows."""
        targets = self.targets
        inputs = self.transforms.get_scaling(design.inputs, self.get_scales(design.columns))
        architecture = Architecture(len(inputs), design.hidden, targets.n_outputs, design.skip)
        weights, outputs = np.zeros(architecture.n_weights), self.target_scalings[design.target]
        network = Network(architecture, weights, inputs, outputs, targets.link, targets.flat)
        trainer = self._create_trainer(design, network, row_count, flop_budget, multiplier)
        plan = Plan(network, trainer)
        for gene, index in zip(self.genes, design.own, strict=True):
            plan = gene.apply(plan, gene.values[index])
            if not isinstance(plan, Plan):
                raise TypeError(
                    f"apply of the gene {gene.name!r} must return a Plan; got {plan!r}."
                )
        return plan

    def train(
        self,
        design: Design,
        fold_index: int,
        flop_budget: float,
        multiplier: float = 1.0,
        previous: FoldResult | None = None,
        deadline: Deadline | None = None,
    ) -> FoldResult:
        """Train `design` from random weights on a fold, and score that fold's validation rows.

        `flop_budget` selects the trainer, which may then spend `multiplier` times that budget. The
        `previous` result for this fold is returned if its training was equally long.
        """
        train_indices, validation_indices = self.folds[fold_index]
        limits = len(train_indices), flop_budget, multiplier
        plan = self.create_plan(design, *limits)
        network, budget_key = (
            plan.network,
            repr(self._create_trainer(design, plan.network, *limits)),
        )
        if previous is not None and previous.budget_key == budget_key:
            return previous
        rng = np.random.default_rng([self.seed, fold_index, zlib.crc32(repr(design).encode())])
        trainer = plan.trainer.seeded(rng)
        derived = self.transforms.compute_derived(network.inputs, train_indices)
        data = TrainingSet(network, self.X, self.targets, derived=derived).take(train_indices)
        weights = network.architecture.random_weights(rng)
        if isinstance(trainer, Adam) and trainer.sparse:
            # Sparse decay favors the largest input weights, so these must not be large by chance.
            network.architecture.matrices(weights)[0][:, :-1] *= 0.1
        weights = run_trainer(trainer, data, weights, deadline)
        if self.trainer is not None and not np.isfinite(weights).all():
            message = f"Training diverged under {type(trainer).__name__}; such networks are unused."
            warnings.warn(message, skip_file_prefixes=PACKAGE_PREFIXES)
        scores = network.with_weights(weights).scores(self.X, validation_indices, derived)
        return FoldResult(weights, trainer, scores, budget_key)

    def refit(
        self, design: Design, result: FoldResult, deadline: Deadline | None = None
    ) -> np.ndarray:
        """Return the weights of `result` after brief further training on all rows."""
        network = self.create_plan(design).network
        derived = self.transforms.compute_derived(network.inputs)
        data = TrainingSet(network, self.X, self.targets, derived=derived)
        return copy.deepcopy(result.trainer).refit(data, result.weights, deadline)

    def merge_fold_scores(self, fold_scores: Sequence[np.ndarray]) -> np.ndarray:
        """Return each row's mean score over the folds that validate it, or NaN if none does."""
        sums = np.zeros_like(self.targets.values)
        counts = np.zeros((len(sums), 1))
        for (_, validation_indices), scores in zip(self.folds, fold_scores, strict=True):
            sums[validation_indices] += scores
            counts[validation_indices] += 1
        return np.divide(sums, counts, out=np.full_like(sums, np.nan), where=counts > 0)

    def create_member(self, network: Predictor, fold_scores: Sequence[np.ndarray]) -> FittedMember:
        """Return the calibrated pool member of `network`, given the scores of each fold."""
        outputs = self.merge_fold_scores(fold_scores)
        rows = np.unique(np.concatenate([validation for _, validation in self.folds]))
        targets = self.targets.take(rows)
        network, outputs[rows] = self.calibrate(network, outputs[rows], targets)
        return FittedMember(network, outputs, targets.error(outputs[rows]))

    def calibrate(
        self, network: Predictor, scores: np.ndarray, targets: Targets
    ) -> tuple[Predictor, np.ndarray]:
        """Return `network` and its validation `scores` for `targets`, with their bias removed.

        Classes get the best temperature. Numbers get an offset, which a nonlinear output scaling
        or a loss other than squared error requires.
        """
        if network.outputs is None:
            factor, offsets = targets.calibration(scores)
            final_factor = factor * _FINAL_INVERSE_TEMPERATURE
            network = network.rescaled(final_factor, (1 - final_factor) * targets.base_scores)
            return network, factor * scores + offsets
        activations = validation_activations = network.outputs.transform(scores)
        if targets.loss.quadratic:
            if not network.outputs.table[:, USE_ASINH].any():
                return network, scores
            # With this offset, the predictions for the training rows sum to their targets.
            rows = subsample_rows(np.arange(len(self.X)), _MAX_BIAS_CORRECTION_ROWS)
            derived = self.transforms.compute_derived(network.inputs)
            activations, targets = (
                network.output_units(self.X, rows, derived),
                self.targets.take(rows),
            )
        offsets = targets.best_offsets(lambda offsets: network.scores_of(activations + offsets))
        return network.rescaled(1.0, offsets), network.scores_of(validation_activations + offsets)

    def _create_trainer(
        self,
        design: Design,
        network: Network,
        row_count: int,
        flop_budget: float,
        multiplier: float,
    ) -> Trainer:
        if self.trainer is not None:
            return self.trainer
        architecture, inputs = network.architecture, network.inputs
        if not architecture.hidden and inputs.is_ramp.any() and len(inputs) <= MAX_NEWTON_FEATURES:
            return Newton(2 * self.transforms.get_column_groups(inputs) + inputs.is_ramp)
        if choose_trainer(architecture, row_count, flop_budget) is LevenbergMarquardt:
            step_count = (
                multiplier * flop_budget / estimate_levenberg_step_flops(architecture, row_count)
            )
            return LevenbergMarquardt(min(int(step_count), _MAX_LEVENBERG_STEPS))
        max_epochs, adam = _ADAM_CONFIGS[design.training]
        sample_count = min(
            multiplier * flop_budget / estimate_adam_row_flops(architecture),
            max_epochs * max(row_count, 2 * _MIN_BATCH_SIZE),
        )
        batch_factor = sample_count // (_MIN_BATCH_SIZE * _SUFFICIENT_ADAM_STEPS)
        batch_size = _MIN_BATCH_SIZE * int(np.clip(batch_factor, 1, _MAX_BATCH_FACTOR))
        step_count = max(int(sample_count / batch_size), 20)
        return replace(adam, steps=step_count, batch_size=batch_size, random_state=0)
