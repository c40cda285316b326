"""The stages of a fit that searches for structures, after `training_data` has encoded the table.

`fit_pool_model` runs them in sequence: search features, search structures, train the pool, and fit
the combiner.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from deap_nn import structure
from deap_nn.data.selection import is_significantly_better
from deap_nn.ensemble import Formula
from deap_nn.estimators.config import FitConfig, Stage, run_search
from deap_nn.estimators.diagnostics import add_assessment, select_out_of_fold
from deap_nn.estimators.feature_search import FeatureSearch
from deap_nn.estimators.output_weights import apply_output_weights
from deap_nn.estimators.training_data import TrainingData
from deap_nn.evolution import Run, Toolbox
from deap_nn.evolution.checkpoint import CheckpointSection
from deap_nn.model import Model, OneNetwork
from deap_nn.networks import Targets
from deap_nn.structure import Pool
from deap_nn.structure.input_transforms import InputTransformCache
from deap_nn.structure.members import LinearMember
from deap_nn.structure.pools import create_pool, list_members
from deap_nn.structure.toolboxes import create_toolbox
from deap_nn.structure.training import FittedMember, FoldTrainer

# A model beats a baseline if its mean loss is lower by _BASELINE_STANDARD_ERRORS standard errors,
# or is below _BASELINE_LOSS_RATIO times the baseline's. The ratio detects gains on a few rows.
_BASELINE_STANDARD_ERRORS = 2.0
_BASELINE_LOSS_RATIO = 0.75


class Combination(NamedTuple):
    """A model without its assessment, and the data, pool and out-of-fold scores to assess it by."""

    model: Model
    data: TrainingData
    pool: Pool
    scores: np.ndarray


type Combine = Callable[[TrainingData, Pool, FitConfig, Stage], Combination]


def fit_pool_model(
    data: TrainingData,
    config: FitConfig,
    stage: Stage,
    combine: Combine,
    report_search: Callable[[Toolbox, Run], None],
) -> Model:
    """Return the assessed model. `report_search` receives the first structure search."""
    members: list[FittedMember] = []
    subproblems = _list_subproblems(data, config)
    for index, (output, subset) in enumerate(subproblems):
        suffix = "" if output is None else f" {output}"
        parent = stage.spawn(f"outputs{suffix}", 0.9 / (len(subproblems) - index))
        toolbox = search_features(subset, config, parent.spawn(f"features{suffix}", 0.6))
        run = search_structures(toolbox, config, parent.spawn(f"structures{suffix}", 0.4))
        if output is None:
            report_search(toolbox, run)
            trainer = toolbox.fitness.fold_trainer
        pool = train_pool(toolbox, run, config, parent.spawn(f"pool{suffix}", 0.8))
        members += [_embed_output(member, output, data) for member in list_members(pool)]
    return fit_combiner(data, create_pool(members), trainer, combine, config, stage)


def search_features(data: TrainingData, config: FitConfig, stage: Stage) -> Toolbox:
    """Evolve column scales and new inputs, and return the structure toolbox that reads them."""
    training_seed = int(stage.spawn("training").seed.generate_state(1)[0])

    def create_structure_toolbox(
        transforms: InputTransformCache, scales: np.ndarray | None
    ) -> Toolbox:
        trainer = FoldTrainer(
            transforms,
            data.targets,
            data.folds,
            training_seed,
            config.budget,
            config.trainer,
            scales,
        )
        seed = stage.spawn("operators").seed
        return create_toolbox(
            trainer, seed, config.preset, config.space, config.radial, config.max_neurons
        )

    search = FeatureSearch(data, config, create_structure_toolbox)
    return search.build_toolbox(stage.get_or_compute(lambda: search.run(stage)))


def search_structures(toolbox: Toolbox, config: FitConfig, stage: Stage) -> Run:
    """Evaluate the preset's initial structures, and evolve them for `config.generations`."""
    return run_search(toolbox, config, stage)


def train_pool(toolbox: Toolbox, run: Run, config: FitConfig, stage: Stage) -> Pool:
    """Train the selected structures and the other members on every fold."""
    builder = toolbox.pool_builder
    builder.config = replace(builder.config, reports_out_of_fold=True, **config.pool_overrides)
    return structure.pool(
        toolbox,
        run,
        config.pool_size,
        max_time=stage.deadline.allocate_seconds(1),
        checkpoint=CheckpointSection(stage.store, stage.name),
        n_jobs=config.n_jobs,
        verbose=config.verbose,
    )


def fit_combiner(
    data: TrainingData,
    pool: Pool,
    trainer: FoldTrainer,
    combine: Combine,
    config: FitConfig,
    stage: Stage,
) -> Model:
    """Combine the pool, compare the result with the linear baseline, and assess the winner."""
    combination = combine(data, pool, config, stage)
    if config.has_linear_baseline and not stage.deadline.passed:
        combination = _prefer_linear_baseline(combination, trainer)
    model, data, pool, scores = combination
    return add_assessment(model, data, pool, scores, stage.spawn("assessment").create_rng())


def _list_subproblems(
    data: TrainingData, config: FitConfig
) -> list[tuple[int | None, TrainingData]]:
    """Return the data of each pool, after the index of its one output or None for all outputs."""
    targets = data.targets
    if targets.loss.numeric and 1 < targets.n_outputs <= config.max_separate_outputs:
        outputs = range(targets.n_outputs)
        return [(None, data), *((k, replace(data, targets=targets.output(k))) for k in outputs)]
    if config.balances_outputs:
        data = replace(data, targets=apply_output_weights(data.features, targets))
    return [(None, data)]


def _embed_output(member: FittedMember, output: int | None, data: TrainingData) -> FittedMember:
    """Return the member for one `output` as one that predicts the means of the other outputs."""
    if output is None:
        return member
    means = data.targets.center
    outputs = np.where(np.arange(len(means)) == output, member.outputs, means)
    return FittedMember(member.network.as_output(output, means), outputs, member.error)


def _prefer_linear_baseline(combination: Combination, trainer: FoldTrainer) -> Combination:
    """Return a generalized linear model, unless `combination` validates significantly better.

    For numbers it must beat that model on at least one output, since only a linear model
    extrapolates. For classes it must beat the class frequencies, since otherwise its scores reflect
    only selection bias.
    """
    model, data, pool, scores = combination
    rows, _, targets = select_out_of_fold(pool, data.targets)
    groups = None if data.groups is None else data.groups[rows]
    base_scores = np.tile(targets.base_scores, (len(rows), 1))
    if not targets.loss.numeric and _beats_baseline(scores, base_scores, targets, groups):
        return combination
    baseline = None
    for member in (LinearMember(), LinearMember(log_link=True)):
        if member.is_applicable(trainer):
            fitted = trainer.create_member(*member.fit(trainer, trainer.folds))
            if baseline is None or _beats_baseline(
                fitted.outputs[rows], baseline.outputs[rows], targets, groups
            ):
                baseline = fitted
    if baseline is None:
        return combination
    if targets.loss.numeric and any(
        _beats_baseline(scores[:, [k]], baseline.outputs[rows, k, None], targets.output(k), groups)
        for k in range(targets.n_outputs)
    ):
        return combination
    pool = create_pool([baseline, *list_members(pool)[:-1]])
    model = replace(model, networks=pool.networks, combiner=OneNetwork(0))
    if isinstance(combination.model.combiner, Formula):
        formula = Formula.for_targets(data.targets, len(pool))
        formula = replace(formula, limits=(-np.inf, np.inf), error=baseline.error)
        model = replace(model, combiner=formula, front=(formula,))
    return Combination(model, data, pool, baseline.outputs[rows])


def _beats_baseline(
    scores: np.ndarray, baseline_scores: np.ndarray, targets: Targets, groups: np.ndarray | None
) -> bool:
    losses = np.abs([targets.row_losses(scores), targets.row_losses(baseline_scores)])
    # Square roots keep a few large errors from dominating the standard error.
    terms = np.sqrt(losses) if targets.loss.numeric else losses
    return not losses[0].sum() >= _BASELINE_LOSS_RATIO * losses[1].sum() or (
        is_significantly_better(terms[0], terms[1], _BASELINE_STANDARD_ERRORS, groups)
    )
