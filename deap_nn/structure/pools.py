"""Selecting the members of a pool from a finished search, and training them on every fold."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice, zip_longest
from typing import Any, Literal

import numpy as np
from tqdm.auto import tqdm

from deap_nn.data.selection import select_greedily
from deap_nn.evolution import Run
from deap_nn.evolution.checkpoint import CheckpointSection
from deap_nn.evolution.fingerprint import compute_fingerprint
from deap_nn.evolution.individuals import PENALTY, Individual
from deap_nn.evolution.selection import sort_by_fitness
from deap_nn.networks import Predictor
from deap_nn.networks.predictor import stack_scores
from deap_nn.networks.scaling import subsample_rows
from deap_nn.structure.fitness import StructureFitness, is_much_worse
from deap_nn.structure.members import Member
from deap_nn.structure.space import Design
from deap_nn.structure.training import FittedMember, FoldResult, FoldTrainer, list_scores
from deap_nn.support.checks import as_matrix, check_int, check_n_jobs, check_real
from deap_nn.support.deadline import Deadline
from deap_nn.support.json_envelope import wrap_parse_errors
from deap_nn.support.parallel import count_workers, run_tasks
from deap_nn.support.paths import FilePath
from deap_nn.support.rich_output import render_rich_output

type Candidate = Design | Member

# A pool of n members is selected from the best _CANDIDATES_PER_MEMBER * n designs, in at most
# _ROUNDS_PER_MEMBER * n greedy rounds.
_CANDIDATES_PER_MEMBER = 4
_ROUNDS_PER_MEMBER = 3
# A baseline joins the pool unless its error is significantly above this multiple of the lowest.
_MAX_BASELINE_ERROR_RATIO = 1.1
# Longer training is tried on _TRIAL_FOLD_COUNT folds first, since it overfits a noisy table.
_TRIAL_FOLD_COUNT = 2


@dataclass(frozen=True, repr=False, eq=False)
class Pool(Sequence[Predictor]):
    """Trained networks of distinct structures: a sequence of `Network` and `RadialNetwork`.

    Attributes
    ----------
    networks : tuple
    outputs : ndarray of shape (rows, networks) or (rows, networks, outputs)
        Each row's scores from the copies that were trained without it, or NaN if `cv` never
        validates the row. The third axis exists for classes and for a matrix of targets.
        Under the paper's preset, `structure.pool` gives the networks' own scores instead.
    errors : ndarray of shape (networks,)
        Each network's out-of-fold error, as `Targets.error` measures it.
    """

    networks: tuple[Predictor, ...]
    outputs: np.ndarray
    errors: np.ndarray

    def __len__(self) -> int:
        return len(self.networks)

    def __getitem__(self, index: Any) -> Any:
        return self.networks[index]

    def __iter__(self) -> Iterator[Predictor]:
        return iter(self.networks)

    def __repr__(self) -> str:
        return (
            f"Pool({len(self)} networks, errors {self.errors.min():.4g} to {self.errors.max():.4g})"
        )

    def _repr_html_(self) -> str | None:
        return render_rich_output(self)

    def predict(self, X: Any) -> np.ndarray:
        """Return every network's scores for the rows of `X`, in the layout of `outputs`."""
        scores = stack_scores(self, as_matrix("X", X))
        return scores[:, :, 0] if self[0].flat else scores


def create_pool(members: Sequence[FittedMember]) -> Pool:
    networks, outputs, errors = zip(*members, strict=True)
    stacked = np.stack(outputs, axis=1)
    return Pool(networks, stacked[:, :, 0] if networks[0].flat else stacked, np.array(errors))


def list_members(pool: Pool) -> list[FittedMember]:
    outputs = pool.outputs.reshape(len(pool.outputs), len(pool), -1).transpose(1, 0, 2)
    return list(map(FittedMember, pool, outputs, pool.errors, strict=True))


@dataclass(frozen=True)
class PoolConfig:
    """A preset's values for making a pool."""

    size: int
    flop_multiplier: float
    """A member's training may spend this multiple of the budget that it had in the search."""
    is_complementary: bool
    """Whether to select the members that are best together, or else those best individually."""
    fold_networks: Literal["mean", "typical", "first"]
    """Whether a member is the mean of all folds' networks, the one nearest to it, or the first."""
    reports_out_of_fold: bool
    """Whether `Pool.outputs` are out of fold, or else the final networks' own outputs."""
    baseline_members: tuple[Member, ...] = ()
    other_members: tuple[Member, ...] = ()
    fold_scales: tuple[np.ndarray, ...] = ()
    """For each fold, column scales that were evolved without its validation rows.

    If given, the out-of-fold outputs come from additional networks that have these scales.
    """


class PoolBuilder:
    """Selects and trains the members of a pool, and caches those that are not perceptrons."""

    def __init__(self, fitness: StructureFitness, config: PoolConfig) -> None:
        self.fitness, self.trainer, self.config = fitness, fitness.fold_trainer, config
        self._results: dict[Member, tuple[Predictor, list[np.ndarray]]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.fitness, self.config)

    def compute_baseline_outputs(self, n_jobs: int | None) -> np.ndarray:
        """Return the out-of-fold (rows, networks, outputs) of the briefly trained baselines."""
        members = self.config.baseline_members
        self._fit_members(members, n_jobs)
        fold_scores = [
            *map(list_scores, self.fitness.train_baselines(n_jobs)),
            *(self._results[member][1] for member in members),
        ]
        outputs = np.stack(list(map(self.trainer.merge_fold_scores, fold_scores)), axis=1)
        rows = np.flatnonzero(np.isfinite(outputs[:, -1, 0]))
        for scores in outputs.transpose(1, 0, 2):
            factor, offsets = self.trainer.targets.take(rows).calibration(scores[rows])
            scores[:] = factor * scores + offsets
        return outputs

    def select(
        self, individuals: Sequence[Individual], size: int, deadline: Deadline, n_jobs: int | None
    ) -> tuple[list[Candidate], list[Candidate]]:
        """Return up to `size` candidates, and the remaining ones, which would add nothing to them.

        A user-defined `evaluate` acts through the fitness values of `individuals`. Designs whose
        fitness differs from their error, as under a penalty, are excluded. If that applies to all
        of them, their fitness alone decides.
        """
        fitness, config = self.fitness, self.config
        values: dict[Design, float] = {}
        for individual in sort_by_fitness(individuals):
            values.setdefault(fitness.get_design(individual), individual.fitness.values[0])
        designs = list(values)[: size * (_CANDIDATES_PER_MEMBER if config.is_complementary else 1)]
        trials = dict(zip(designs, fitness.run_trials(designs, n_jobs), strict=True))
        unpenalized = [design for design in designs if trials[design].error == values[design]]
        scores: dict[Candidate, np.ndarray] = {
            design: fitness.calibrate_scores(list_scores(trials[design].folds))
            for design in unpenalized
            if len(trials[design].folds) == fitness.fold_count
        }
        if not (config.is_complementary and scores):
            return [*(unpenalized or designs)[:size]], []
        if not deadline.passed:
            self._fit_members([*config.baseline_members, *config.other_members], n_jobs)
        for member, (_, fold_scores) in self._results.items():
            scores[member] = fitness.calibrate_scores(fold_scores[: fitness.fold_count])
        selected = self._select_complementary(scores, size)
        remainder = dict.fromkeys([*scores, *unpenalized])
        return selected, [candidate for candidate in remainder if candidate not in selected]

    def train(
        self, candidates: Sequence[Candidate], deadline: Deadline, n_jobs: int | None
    ) -> list[FittedMember]:
        """Train `candidates` on every fold, and then on all rows."""
        designs = [candidate for candidate in candidates if isinstance(candidate, Design)]
        perceptrons = dict(
            zip(designs, self._train_designs(designs, deadline, n_jobs), strict=True)
        )
        return [
            perceptrons[candidate] if isinstance(candidate, Design) else self._finish(candidate)
            for candidate in candidates
        ]

    def _fit_members(self, members: Sequence[Member], n_jobs: int | None) -> None:
        missing = [member for member in members if member not in self._results]
        tasks = [(member,) for member in missing]
        results = run_tasks(_fit_member, tasks, n_jobs, shared=self.trainer)
        self._results.update(zip(missing, results, strict=True))

    def _finish(self, member: Member) -> FittedMember:
        trainer, (network, fold_scores) = self.trainer, self._results[member]
        if self.config.fold_scales and member.columns == "evolved":
            fold_scores = [
                member.fit(replace(trainer, scales=scales), [fold])[1][0]
                for scales, fold in zip(self.config.fold_scales, trainer.folds, strict=True)
            ]
        return trainer.create_member(network, fold_scores)

    def _select_complementary(
        self, scores: dict[Candidate, np.ndarray], size: int
    ) -> list[Candidate]:
        """Return the best candidate, the competitive baselines, and greedy additions to their mean.

        A candidate can be added repeatedly, so one that would get no weight in a blend is omitted.
        """
        targets = self.fitness.get_validation_targets(self.fitness.fold_count)
        candidates = sorted(scores, key=lambda candidate: targets.error(scores[candidate]))
        arrays = [scores[candidate] for candidate in candidates]
        baselines = [*self.fitness.baselines, *self.config.baseline_members]
        indices = [0] + [
            index
            for index in range(1, len(candidates))
            if candidates[index] in baselines
            and not is_much_worse(arrays[index], arrays[0], targets, _MAX_BASELINE_ERROR_RATIO)
        ]
        del indices[max(3 * size // 4, 1) :]
        additions = select_greedily(arrays, targets.error, tuple(indices), -(-size // 2))
        for index, _ in islice(additions, _ROUNDS_PER_MEMBER * size - len(indices) - 1):
            if len(indices) >= min(size, len(candidates)):
                break
            if index not in indices:
                indices.append(index)
        return [candidates[index] for index in indices]

    def _train_designs(
        self, designs: list[Design], deadline: Deadline, n_jobs: int | None
    ) -> list[FittedMember]:
        trainer, fold_count = self.trainer, len(self.trainer.folds)
        choices = self._choose_multipliers(designs, deadline, n_jobs)
        flop_budget, fold_scales = self.fitness.flop_budget, self.config.fold_scales
        tasks = [
            (design, index, flop_budget, multiplier, previous, fold_scales, deadline)
            for design, (multiplier, reusable) in zip(designs, choices, strict=True)
            for index, previous in zip_longest(range(fold_count), reusable)
        ]
        results = iter(run_tasks(_train_fold, tasks, n_jobs, shared=trainer))
        members = []
        for design in designs:
            weights, fold_scores = zip(*islice(results, fold_count), strict=True)
            network: Predictor = trainer.create_plan(design).network.with_weights(np.array(weights))
            if self.config.fold_networks == "typical":
                network = _select_typical_copy(network, subsample_rows(trainer.X, 2000))
            elif self.config.fold_networks == "first":
                network = network.copies()[0]
            members.append(trainer.create_member(network, fold_scores))
        return members

    def _choose_multipliers(
        self, designs: list[Design], deadline: Deadline, n_jobs: int | None
    ) -> list[tuple[float, list[FoldResult]]]:
        """Return each design's better multiple of the search's budget, and reusable results."""
        fitness, multiplier = self.fitness, self.config.flop_multiplier
        trials = fitness.run_trials(designs, n_jobs)
        tasks = [
            (design, index, fitness.flop_budget, multiplier, previous, deadline)
            for design, trial in zip(designs, trials, strict=True)
            for index, previous in enumerate(trial.folds[:_TRIAL_FOLD_COUNT])
        ]
        results = iter(run_tasks(FoldTrainer.train, tasks, n_jobs, shared=self.trainer))
        choices = []
        for design, trial in zip(designs, trials, strict=True):
            shorter = trial.folds[:_TRIAL_FOLD_COUNT]
            longer = list(islice(results, len(shorter)))
            if fitness.compute_error(longer) < fitness.compute_error(shorter):
                choices.append((multiplier, [*longer, *trial.folds[_TRIAL_FOLD_COUNT:]]))
            else:
                choices.append((1.0, fitness.get_cached_results(design)))
        return choices


def _fit_member(trainer: FoldTrainer, member: Member) -> tuple[Predictor, list[np.ndarray]]:
    return member.fit(trainer, trainer.folds)


def _train_fold(
    trainer: FoldTrainer,
    design: Design,
    fold_index: int,
    flop_budget: float,
    multiplier: float,
    previous: FoldResult | None,
    fold_scales: tuple[np.ndarray, ...],
    deadline: Deadline,
) -> tuple[np.ndarray, np.ndarray]:
    """Return a fold's weights after refitting on all rows, and its validation scores."""
    arguments = design, fold_index, flop_budget, multiplier
    result = validated = trainer.train(*arguments, previous, deadline)
    if fold_scales and design.columns == "evolved":
        validated = replace(trainer, scales=fold_scales[fold_index]).train(
            *arguments, None, deadline
        )
    return trainer.refit(design, result, deadline), validated.scores


def _select_typical_copy(network: Predictor, X: np.ndarray) -> Predictor:
    """Return the copy of `network` whose predictions for `X` are nearest to the mean of all."""
    copies = network.copies()
    predictions = np.array([copy.predict(X) for copy in copies]).reshape(len(copies), -1)
    return copies[int(np.abs(predictions - predictions.mean(axis=0)).sum(axis=1).argmin())]


def pool(
    toolbox: Any,
    run: Run | Sequence[Individual],
    size: int | None = None,
    *,
    max_time: float | None = None,
    checkpoint: FilePath | CheckpointSection | None = None,
    n_jobs: int | None = None,
    verbose: bool = False,
) -> Pool:
    """Train the best distinct structures of a search on every fold.

    Each fold's copy is scored on its validation rows, and then briefly trained on all rows.

    Parameters
    ----------
    toolbox : Toolbox
        From `structure.toolbox`.
    run : Run, or evaluated individuals such as a `HallOfFame`
    size : int, optional
        The maximum number of networks. By default it is the preset's, and networks that add nothing
        to the others are omitted.
    max_time : float, optional
        Seconds. The pool may then be smaller and less trained, but has at least one network.
    checkpoint : str or path, optional
        A file, other than that of the search, which stores finished networks for a later call.
    n_jobs : int, optional
    verbose : bool

    Returns
    -------
    Pool
    """
    if not hasattr(toolbox, "pool_builder"):
        raise TypeError(f"toolbox must come from structure.toolbox; got {toolbox!r}.")
    builder: PoolBuilder = toolbox.pool_builder
    max_size = builder.config.size if size is None else check_int("size", size)
    deadline = Deadline(None if max_time is None else check_real("max_time", max_time, 0))
    check_n_jobs(n_jobs)
    if isinstance(run, Run):
        run = [*(run.halloffame or []), *run.population, run.best]
    individuals = [
        individual
        for individual in run
        if individual.fitness.valid and abs(individual.fitness.values[0]) < PENALTY
    ]
    if not individuals:
        raise ValueError("run must contain at least one individual with a finite fitness.")
    candidates, remainder = builder.select(individuals, max_size, deadline, n_jobs)
    candidates = candidates if size is None else [*candidates, *remainder][:size]

    fingerprint = compute_fingerprint(builder.fitness, builder.config)
    section = CheckpointSection.open(checkpoint, fingerprint, "pool")
    members = _load_members(section, fingerprint, builder.trainer, candidates)
    pending = [candidate for candidate in candidates if candidate not in members]
    # One batch keeps the workers busiest, but a progress bar, deadline or file needs several.
    is_monitored = verbose or max_time is not None or section.store.path is not None
    batch_size = -(-count_workers(n_jobs) // 2) if is_monitored else len(candidates)
    progress_bar = tqdm(None, "pool", len(candidates), unit="net", disable=not verbose)
    with deadline, progress_bar:
        progress_bar.update(len(members))
        for start in range(0, len(pending), batch_size):
            batch = pending[start : start + batch_size]
            trained = dict(zip(batch, builder.train(batch, deadline, n_jobs), strict=True))
            if deadline.passed:  # The training of this batch may be truncated.
                members = members or trained
                break
            members |= trained
            _save_members(section, fingerprint, members)
            progress_bar.update(len(batch))
    result = create_pool([members[candidate] for candidate in candidates if candidate in members])
    if builder.config.reports_out_of_fold:
        return result
    return replace(result, outputs=result.predict(builder.trainer.X))


def _save_members(
    section: CheckpointSection, fingerprint: str, members: dict[Candidate, FittedMember]
) -> None:
    state = {
        compute_fingerprint(candidate): [network.weights, outputs, error]
        for candidate, (network, outputs, error) in members.items()
        if isinstance(candidate, Design)
    }
    section.save_state(fingerprint, state)


def _load_members(
    section: CheckpointSection, fingerprint: str, trainer: FoldTrainer, candidates: list[Candidate]
) -> dict[Candidate, FittedMember]:
    state = section.load_state(fingerprint) or {}
    members: dict[Candidate, FittedMember] = {}
    with wrap_parse_errors(section.store.path):
        for candidate in candidates:
            if isinstance(candidate, Design) and (
                record := state.get(compute_fingerprint(candidate))
            ):
                weights, outputs, error = record
                network = trainer.create_plan(candidate).network.with_weights(weights)
                outputs = outputs.reshape(trainer.targets.values.shape)
                members[candidate] = FittedMember(network, outputs, float(error))
    return members
