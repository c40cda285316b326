"""The fitness of a structure: the validation error of its trained network."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from deap_nn.data.selection import is_significantly_better
from deap_nn.evolution.batching import CURRENT_N_JOBS, BatchEvaluator
from deap_nn.evolution.individuals import Individual
from deap_nn.networks import Predictor, Targets
from deap_nn.structure.space import Design, Space
from deap_nn.structure.training import FoldResult, FoldTrainer, list_scores
from deap_nn.support.deadline import Deadline
from deap_nn.support.parallel import run_tasks

# The trainings of the best _CACHE_SIZE designs are cached, so that a pool need not repeat them.
_CACHE_SIZE = 64
# Prune a design whose validation error on the first _PRUNING_FOLD_COUNT folds exceeds
# _PRUNING_ERROR_RATIO times the baseline's error, by at least _STANDARD_ERRORS.
_PRUNING_FOLD_COUNT = 2
_PRUNING_ERROR_RATIO = 1.5
_STANDARD_ERRORS = 2.5


class Trial(NamedTuple):
    """A design's error, and its result on each fold that it was scored on."""

    error: float
    folds: list[FoldResult]


class StructureFitness(BatchEvaluator):
    """Trains each design on the first `fold_count` folds, and measures its validation error.

    Class scores get their best temperature first, as in a pool. A design that is much worse than
    the first of `baseline_genomes` is pruned: its error on the remaining folds is estimated from
    its ratio to that baseline's. So a fitness does not depend on which other designs were tried.
    """

    def __init__(
        self,
        space: Space,
        fold_trainer: FoldTrainer,
        fold_count: int,
        flop_budget: float,
        with_size: bool,
        baseline_genomes: Sequence[Individual],
    ) -> None:
        self.space, self.fold_trainer, self.with_size = space, fold_trainer, with_size
        self.fold_count, self.flop_budget = fold_count, flop_budget
        self._baseline_genomes = baseline_genomes
        self._trials: dict[Design, Trial] = {}
        self._complete_results: dict[Design, list[FoldResult]] = {}

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_trials": {}, "_complete_results": {}}

    def identity(self) -> object:
        trainer = self.fold_trainer
        data = trainer.transforms.features, trainer.targets, trainer.folds, trainer.scales
        return *data, trainer.seed, trainer.trainer, self.space, self.fold_count, self.flop_budget

    @property
    def baselines(self) -> list[Design]:
        """The designs that give a first, quick estimate of what networks can learn."""
        return list(dict.fromkeys(map(self.get_design, self._baseline_genomes)))

    def get_design(self, individual: Individual) -> Design:
        """Return the design of a genome. Genomes of equal networks have equal designs."""
        return self.fold_trainer.normalize(self.space.design(individual), self.flop_budget)

    def get_validation_targets(self, fold_count: int) -> Targets:
        """Return the targets of the validation rows of the first `fold_count` folds."""
        folds = self.fold_trainer.folds[:fold_count]
        return self.fold_trainer.targets.take(np.concatenate([rows for _, rows in folds]))

    def get_cached_results(self, design: Design) -> list[FoldResult]:
        """Return the cached results of `design` on the first folds, which may be none."""
        return self._complete_results.get(design) or self._trials.get(design, Trial(0, [])).folds

    def evaluate_batch(self, individuals: Sequence[Individual]) -> np.ndarray:
        designs = list(map(self.get_design, individuals))
        errors = [trial.error for trial in self.run_trials(designs, CURRENT_N_JOBS.get())]
        if not self.with_size:
            return np.array(errors)
        return np.column_stack([errors, [sum(map(len, design.hidden)) for design in designs]])

    def decode(self, individual: Individual) -> Predictor:
        """Return the genome's network of the first fold, after brief training on all rows."""
        design, trainer = self.get_design(individual), self.fold_trainer
        [(_, results)] = self.run_trials([design], None)
        network = trainer.create_plan(design).network.with_weights(
            trainer.refit(design, results[0])
        )
        scores = np.vstack(list_scores(results))
        return trainer.calibrate(network, scores, self.get_validation_targets(len(results)))[0]

    def run_trials(self, designs: Sequence[Design], n_jobs: int | None) -> list[Trial]:
        """Return the trial of each design, and train those that are not cached."""
        trials = dict(self._trials)
        baselines = self.baselines[: self.fold_count > _PRUNING_FOLD_COUNT]
        new = [design for design in dict.fromkeys([*baselines, *designs]) if design not in trials]
        initial_count = _PRUNING_FOLD_COUNT if baselines else self.fold_count
        trials |= self._extend_trials({design: [] for design in new}, initial_count, n_jobs)
        if baselines:
            baseline_results = trials[baselines[0]].folds[:initial_count]
            baseline_scores = self.calibrate_scores(list_scores(baseline_results))
            targets = self.get_validation_targets(initial_count)
            unpruned = {
                design: trials[design].folds
                for design in new
                if not is_much_worse(
                    self.calibrate_scores(list_scores(trials[design].folds)),
                    baseline_scores,
                    targets,
                    _PRUNING_ERROR_RATIO,
                )
            }
            trials |= self._extend_trials(unpruned, self.fold_count, n_jobs)
            initial_error = targets.error(baseline_scores)
            ratio = trials[baselines[0]].error / initial_error if 0 < initial_error < np.inf else 1
            for design in set(new) - set(unpruned):
                trials[design] = trials[design]._replace(error=trials[design].error * ratio)
        best_designs = sorted(trials, key=lambda design: trials[design].error)[:_CACHE_SIZE]
        self._trials = {design: trials[design] for design in [*best_designs, *baselines]}
        return [trials[design] for design in designs]

    def train_baselines(self, n_jobs: int | None) -> list[list[FoldResult]]:
        """Return the results of `baselines` on all folds. A later search and pool reuse them."""
        empty: dict[Design, list[FoldResult]] = {design: [] for design in self.baselines}
        trials = self._extend_trials(empty, len(self.fold_trainer.folds), n_jobs)
        self._complete_results |= {design: trial.folds for design, trial in trials.items()}
        return [trial.folds for trial in trials.values()]

    def compute_error(self, results: Sequence[FoldResult]) -> float:
        scores = self.calibrate_scores(list_scores(results))
        error = self.get_validation_targets(len(results)).error(scores)
        return error if np.isfinite(error) else np.inf

    def calibrate_scores(self, fold_scores: Sequence[np.ndarray]) -> np.ndarray:
        """Return the concatenated scores of the first folds, at their best temperature."""
        scores = np.vstack(fold_scores)
        factor, offsets = self.get_validation_targets(len(fold_scores)).calibration(scores)
        return factor * scores + offsets

    def _extend_trials(
        self, partial_results: dict[Design, list[FoldResult]], fold_count: int, n_jobs: int | None
    ) -> dict[Design, Trial]:
        """Train each design on those of the first `fold_count` folds that it has no result for."""
        results = {
            design: self._complete_results.get(design, folds)[:fold_count]
            for design, folds in partial_results.items()
        }
        tasks = [
            (design, fold_index, self.flop_budget)
            for design, folds in results.items()
            for fold_index in range(len(folds), fold_count)
        ]
        with Deadline() as interrupt:
            train = partial(FoldTrainer.train, deadline=interrupt)
            new_results = run_tasks(train, tasks, n_jobs, shared=self.fold_trainer)
        for (design, *_), result in zip(tasks, new_results, strict=True):
            results[design].append(result)
        return {
            design: Trial(self.compute_error(folds), folds) for design, folds in results.items()
        }


def is_much_worse(
    scores: np.ndarray, baseline_scores: np.ndarray, targets: Targets, error_ratio: float
) -> bool:
    """Return whether `scores` have `error_ratio` times the baseline's error, significantly."""
    error = targets.error(scores)
    if not np.isfinite(error):
        return bool(np.isfinite(baseline_scores).all())
    return error > error_ratio * targets.error(baseline_scores) and is_significantly_better(
        targets.row_losses(baseline_scores), targets.row_losses(scores), _STANDARD_ERRORS
    )
