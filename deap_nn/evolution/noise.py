"""Evaluation of a noisy fitness: shared seeds during the search, and a final test on new seeds."""

import inspect
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
from deap import base

from deap_nn.evolution.batching import (
    BatchEvaluator,
    evaluate_alias_batch,
    find_unbound_parameter,
    get_innermost_function,
    unwrap_alias,
)
from deap_nn.evolution.evaluation import Evaluator
from deap_nn.evolution.individuals import PENALTY, Individual, is_individual
from deap_nn.evolution.pareto import has_front
from deap_nn.evolution.run import Run, StopRules
from deap_nn.support.checks import check_int, check_real

# The largest fraction of `max_evaluations` or `max_time` that is reserved for the final test.
_TEST_BUDGET_FRACTION = 0.25
# The largest fraction of the evaluations that unsuccessful confirmations of `target` may take.
_CONFIRMATION_BUDGET_FRACTION = 1 / 3
# The confirmation of `target` starts with this sample count, and then doubles it.
_INITIAL_SAMPLE_COUNT = 4
# The attribute of `NoisyEvaluator` behind each key of a checkpoint.
_STATE_ATTRIBUTES = {
    "record": "best_mean_score",
    "record_holder": "best_generation_leader",
    "spent_on_target": "confirmation_evaluations",
    "confirmed": "is_target_confirmed",
}


@dataclass(frozen=True)
class Noise:
    """How `evolve` treats a fitness that returns different values for one genome.

    A sample is one evaluation of one individual. If `evaluate` has a parameter `seed`, each sample
    gets one. A batch evaluator gets `seeds` instead, one for each individual in the batch.

    Attributes
    ----------
    samples : int
        The number of seeds that a generation shares. A fitness is the mean over them.
    finalists : int
        The number of individuals of the last population that enter the final test.
    test_samples : int
        The number of new seeds behind the reported fitness. Each finalist first gets a quarter.
    margin : float
        The number of standard errors by which a candidate must exceed `target` to be tested.
    """

    samples: int = 1
    finalists: int = 4
    test_samples: int = 40
    margin: float = 2.0

    def __post_init__(self) -> None:
        check_int("samples", self.samples)
        check_int("finalists", self.finalists)
        check_int("test_samples", self.test_samples, 2)
        check_real("margin", self.margin, 0)


def find_seed_parameter(evaluate: Callable[..., Any]) -> inspect.Parameter | None:
    """Return the parameter through which `evaluate` takes its seed, unless it is already bound."""
    is_batched = isinstance(get_innermost_function(evaluate), BatchEvaluator)
    return find_unbound_parameter(evaluate, "seeds" if is_batched else "seed", argument_count=1)


class NoisyEvaluator(Evaluator):
    """Evaluates the parents and offspring of each generation on the same seeds.

    Attributes
    ----------
    best_mean_score : float or None
        The highest mean score of a generation, which is less biased than that of an individual.
    best_generation_leader : individual or None
        The best individual of that generation. It is a finalist, in case the search deteriorates.
    confirmation_evaluations : int
        The evaluations that `confirm_target` has made.
    is_target_confirmed : bool
        Whether `run.best` has met `target` on new seeds.
    """

    def __init__(
        self,
        toolbox: base.Toolbox,
        run: Run,
        rules: StopRules,
        noise: Noise,
        get_rng: Callable[[], np.random.Generator],
    ) -> None:
        super().__init__(toolbox, run, rules)
        self.noise, self.get_rng = noise, get_rng
        self.sample_count = min(noise.samples, max((rules.max_evaluations or 2**62) // 2, 1))
        self.selection_sample_count = math.ceil(noise.test_samples / 4)
        # Two finalists may come from outside the population.
        self.test_cost = (noise.finalists + 2) * self.selection_sample_count + noise.test_samples
        self.best_mean_score: float | None = None
        self.best_generation_leader: Individual = None
        self.confirmation_evaluations = 0
        self.is_target_confirmed = False
        self._alias: Callable[..., Any] | None = None
        self._sample_function: Callable[..., Any] | None = None

    @property
    def search_rules(self) -> StopRules:
        rules, cost = self.rules, self.test_cost
        evaluations = min(cost, math.ceil(_TEST_BUDGET_FRACTION * (rules.max_evaluations or 0)))
        # The factor 2 allows for good individuals that take longer, such as longer episodes.
        seconds = 2 * cost * self.seconds_per_evaluation
        seconds = min(seconds, _TEST_BUDGET_FRACTION * (rules.max_time or 0))
        return rules.reserve_budget(evaluations + self.sample_count - 1, seconds)

    def evaluate_offspring(
        self, offspring: list[Individual], competing_parents: list[Individual]
    ) -> list[Individual | None]:
        run, clone = self.run, self.toolbox.clone
        seeds, parent_ids = self._draw_seeds(self.sample_count), set(map(id, competing_parents))
        evaluated: list[Individual] = []
        samples: list[np.ndarray] = []
        for group in (competing_parents, offspring):
            for batch in self.iter_batches(group, self.search_rules, len(seeds)):
                if group is offspring:
                    # `vary` may return a parent itself, which `improve` must not change.
                    batch = [clone(child) if id(child) in parent_ids else child for child in batch]
                    batch = self.improve(batch)
                evaluated += batch
                samples += list(self._evaluate_on_seeds(batch, seeds))
                if run.best is None:
                    run.best = clone(evaluated[0])
                    run.best.fitness.values = _compute_mean_values(samples[0])
        self.is_truncated = len(evaluated) < len(competing_parents) + len(offspring)
        # Values from different seeds are not comparable, so a partial generation is discarded.
        if self.is_truncated and run.population:
            return [None] * len(offspring)
        for individual, values in zip(evaluated, samples, strict=True):
            individual.fitness.values = _compute_mean_values(values)
        self.update_best(evaluated)
        return [*evaluated[len(competing_parents) :], *[None] * len(offspring)][: len(offspring)]

    def compute_fitness(self, individuals: list[Individual]) -> list[Sequence[float]]:
        seeds = self._draw_seeds(self.sample_count)
        return list(map(_compute_mean_values, self._evaluate_on_seeds(individuals, seeds)))

    def update_best(self, individuals: list[Individual]) -> None:
        """Replace `run.best`, `run.front` and `run.halloffame`, which are from other seeds."""
        if not individuals:
            return
        run, improved_at = self.run, self.run.improved_at
        run.best, run.front, run.standard_error, self.is_target_confirmed = None, [], None, False
        if run.halloffame is not None:
            run.halloffame.clear()
        super().update_best(individuals)
        mean_score = fmean(run.rank_key(individual)[0] for individual in individuals)
        if self.best_mean_score is None or mean_score > self.best_mean_score:
            self.best_mean_score, self.best_generation_leader = mean_score, run.best
        else:
            run.improved_at = improved_at

    def confirm_target(self) -> None:
        run, target, start_count = self.run, self.rules.target, self.run.evaluations
        has_budget = self.confirmation_evaluations < _CONFIRMATION_BUDGET_FRACTION * start_count
        if target is not None and has_budget and run.reached(target):
            candidates = [*self._get_toolbox_finalists(), run.best]
            self.is_target_confirmed = self._test_target(candidates, target)
            self.confirmation_evaluations += run.evaluations - start_count
            # A `target` test that a stop rule truncated would have continued without that rule.
            self.is_truncated |= self.search_rules.is_exhausted(run, self.elapsed_seconds)

    def get_stop_reason(self) -> str | None:
        target = self.rules.target if self.is_target_confirmed else None
        return replace(self.search_rules, target=target).get_stop_reason(
            self.run, self.elapsed_seconds
        )

    def finalize(self) -> None:
        """Select a finalist on one set of new seeds, and measure it on another.

        The test shrinks to fit the remaining budget.
        """
        if self.is_target_confirmed:
            return
        run, rules = self.run, self.rules
        ranked = sorted(run.population, key=run.rank_key, reverse=True)
        finalists = [*self._get_toolbox_finalists(), *ranked[: self.noise.finalists]]
        if self.best_generation_leader is not None:
            finalists.append(self.best_generation_leader)
        sample_count = self.selection_sample_count if len(finalists) > 1 else 0
        remaining_evaluations = (rules.max_evaluations or math.inf) - run.evaluations
        if remaining_evaluations < self.test_cost:
            sample_count = min(sample_count, int(remaining_evaluations / 2 / len(finalists)))
        remaining_seconds = (rules.max_time or 0) - self.elapsed_seconds
        selection_rules = rules.reserve_budget(0, remaining_seconds / 2)
        scores = self._compute_scores(self._sample(finalists, sample_count, selection_rules))
        winner = finalists[scores.sum(axis=1).argmax()]
        samples = self._sample([winner], self.noise.test_samples, rules)[0]
        if not len(samples) and run.standard_error is None and run.evaluations > 1:
            # Exceed `max_time` by one evaluation, so that the reported fitness is unbiased.
            samples = self._sample([winner], 1, replace(rules, max_time=None))[0]
        if len(samples):
            self._set_best(winner, samples)

    def get_state(self) -> dict[str, Any]:
        state = {key: getattr(self, name) for key, name in _STATE_ATTRIBUTES.items()}
        return state | {"standard_error": self.run.standard_error}

    def set_state(self, state: dict[str, Any]) -> None:
        vars(self).update({name: state[key] for key, name in _STATE_ATTRIBUTES.items()})
        self.run.standard_error = state["standard_error"]

    def _test_target(self, candidates: list[Individual], target: float) -> bool:
        """Return whether a candidate meets `target` on new seeds. If so, it becomes `run.best`."""
        rules, test_count = self.search_rules, self.noise.test_samples
        threshold = math.copysign(1, self.run.best.fitness.weights[0]) * target
        scores = self._compute_scores(self._sample(candidates, _INITIAL_SAMPLE_COUNT, rules))
        index = scores.sum(axis=1).argmax()
        winner, scores = candidates[index], scores[index]
        while True:
            if len(scores) < 2 or fmean(scores) < threshold:
                return False
            margin = self.noise.margin * _compute_standard_error(scores)
            if len(scores) >= self.selection_sample_count and fmean(scores) - threshold >= margin:
                break
            samples = self._sample([winner], min(len(scores), test_count - len(scores)), rules)[0]
            if not len(samples):
                return False
            scores = np.append(scores, self._compute_scores(samples))
        # The samples so far are biased by the selection, so the reported fitness uses new ones.
        samples = self._sample([winner], test_count, rules)[0]
        if len(samples) < test_count or fmean(self._compute_scores(samples)) < threshold:
            return False
        self._set_best(winner, samples)
        return True

    def _set_best(self, winner: Individual, samples: np.ndarray) -> None:
        run = self.run
        run.best = self.toolbox.clone(winner)
        run.best.fitness.values = _compute_mean_values(samples)
        run.standard_error = _compute_standard_error(self._compute_scores(samples))
        if not has_front(run.best):
            run.front = [run.best]

    def _get_toolbox_finalists(self) -> list[Individual]:
        """Return copies of the result of `toolbox.finalists`, with this run's fitness class."""
        finalists = list(self.toolbox.finalists()) if hasattr(self.toolbox, "finalists") else []
        if not all(map(is_individual, finalists)):
            raise TypeError(f"finalists must return a list of individuals; got {finalists!r:.80}.")
        copies = list(map(self.toolbox.clone, finalists))
        for individual in copies:
            individual.fitness = type(self.run.best.fitness)()
        return copies

    @np.errstate(under="ignore")
    def _compute_scores(self, samples: np.ndarray) -> np.ndarray:
        """Return the `Run.score` of each sample, with the sign that makes larger values better."""
        weights = np.array(self.run.best.fitness.weights)
        weighted = samples * weights / abs(weights[0])
        return weighted.sum(axis=-1) if self.run.rank_by == "total" else weighted[..., 0]

    def _draw_seeds(self, count: int) -> list[int]:
        return self.get_rng().integers(2**31, size=count).tolist()

    def _sample(self, individuals: list[Individual], count: int, rules: StopRules) -> np.ndarray:
        """Return values of shape (individuals, seeds, objectives), for up to `count` new seeds."""
        size = len(individuals)
        if rules.max_evaluations is not None:
            count = min(count, (rules.max_evaluations - self.run.evaluations) // size)
        parts = [np.empty((size, 0, len(individuals[0].fitness.weights)))]
        for seeds in self.iter_batches(self._draw_seeds(max(count, 0)), rules, size):
            parts.append(self._evaluate_on_seeds(individuals, seeds))
        return np.concatenate(parts, axis=1)

    def _evaluate_on_seeds(self, individuals: list[Individual], seeds: list[int]) -> np.ndarray:
        if self._alias is not self.toolbox.evaluate:
            # One wrapper serves the whole run, so that a Dask cluster receives its data once.
            self._alias = alias = self.toolbox.evaluate
            self._sample_function = _wrap_for_samples(alias) if find_seed_parameter(alias) else None
        items: list[Any] = [
            Sample(individual, seed) for individual in individuals for seed in seeds
        ]
        if self._sample_function is None:
            items = [sample.individual for sample in items]
        values = self.map_fitness(items, self._sample_function)
        return np.array(values, dtype=float).reshape(len(individuals), len(seeds), -1)


class Sample(NamedTuple):
    """An item for `toolbox.map` that contains both arguments, since `Pool.map` passes only one."""

    individual: Individual
    seed: int

    @property
    def fitness(self) -> base.Fitness:
        return self.individual.fitness


class _SampleBatchEvaluator(BatchEvaluator):
    def __init__(self, evaluate: Callable[..., Any], batch_size: int | None) -> None:
        self.evaluate, self.batch_size = evaluate, batch_size

    def evaluate_batch(self, individuals: Sequence[Sample]) -> list[tuple[float, ...]]:
        genomes, seeds = map(list, zip(*individuals, strict=True))
        return evaluate_alias_batch(self.evaluate, genomes, seeds=seeds)


def _wrap_for_samples(evaluate: Callable[..., Any]) -> Callable[..., Any]:
    """Return a form of `evaluate` that takes a `Sample`, and is batched if `evaluate` is."""
    function = unwrap_alias(evaluate)[0]
    if isinstance(function, BatchEvaluator):
        return _SampleBatchEvaluator(evaluate, function.batch_size)
    return partial(_evaluate_sample, evaluate)


def _evaluate_sample(evaluate: Callable[..., Any], sample: Sample) -> Any:
    return evaluate(sample.individual, seed=sample.seed)


@np.errstate(under="ignore")
def _compute_mean_values(samples: np.ndarray) -> tuple[float, ...]:
    """Return the mean of (seeds, objectives) `samples`, or the first one that is a `PENALTY`."""
    is_penalty = (np.abs(samples) >= PENALTY).any(axis=1)
    return tuple((samples[is_penalty][0] if is_penalty.any() else samples.mean(axis=0)).tolist())


@np.errstate(under="ignore")
def _compute_standard_error(scores: np.ndarray) -> float:
    return float(scores.std(ddof=1) / math.sqrt(len(scores))) if len(scores) > 1 else math.nan
