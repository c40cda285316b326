"""The policy search: an evolution strategy, with restarts over the policy families.

The attribute names of `MirroredStrategy` and `PolicySearch` are keys of checkpoint files.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from deap_nn.control.genome import LinearFamily
from deap_nn.control.kernels import MEAN
from deap_nn.control.observations import ObservationScaler
from deap_nn.evolution import PENALTY, FitnessMax, Genome
from deap_nn.support.checks import check_int

MAX_POPULATION_GENE_COUNT = 50_000_000
_MIN_POPULATION_SIZE, _MAX_POPULATION_SIZE = 4, 100_000
# Each stagnation multiplies the population size by _POPULATION_GROWTH, up to the maximum in total.
_POPULATION_GROWTH, _MAX_POPULATION_GROWTH = 1.3, 20
# A window of generations stagnates if it adds at most this fraction to the strategy's total gain.
_MIN_PROGRESS_FRACTION = 0.05
# A strategy restarts at _MAX_STEP_SIZE, which only constant rewards or saturated weights lead to.
_MAX_STEP_SIZE = 1e4
_EARLIER_FINALIST_COUNT = 2
# The averaged mean often beats every sample, so it is evaluated once in this many generations.
_MEAN_EVALUATION_INTERVAL = 4
# Each searched weight adds noise to a continuous action, while one generation's information is
# constant. So above _FULL_STEP_WEIGHT_COUNT direct weights (fan-in times action components), the
# initial step size and its floor are inversely proportional to that count. A discrete action does
# not depend on the scale of the weights.
_FULL_STEP_WEIGHT_COUNT = 16

_STEP_SIZE_DAMPING = 2
# The factor on the step size when every mirrored pair has equal rewards.
_PLATEAU_STEP_GROWTH = 1.3


class MirroredStrategy:
    """A maximizing evolution strategy with mirrored sampling and one step size, for noisy rewards.

    Recombination and step-size adaptation follow Hansen's CMA-ES. No covariance is learned: it
    gained nothing on control tasks with scaled observations, and would make the cost quadratic.

    Parameters
    ----------
    dimension_count : int
    floor : float
        The minimum step size, relative to the root mean square of `mean`. Episode noise masks
        smaller steps, and the search then converges prematurely.

    Attributes
    ----------
    mean : ndarray
        The mean of the search distribution, initially zero.
    average : ndarray
        A moving average of `mean`. Under noise, it is usually better than any sample.
    step_size : float
    age : int
        The number of updates so far.
    """

    def __init__(self, dimension_count: int, floor: float) -> None:
        self.mean, self.average, self.path = np.zeros((3, dimension_count))
        self.step_size, self.floor, self.age = 1.0, floor, 0

    def sample_mutations(self, size: int, rng: np.random.Generator) -> np.ndarray:
        """Return `size // 2` mutations, then their negations. See `compute_point`."""
        mutations = rng.standard_normal((size // 2, len(self.mean)))
        return np.vstack([mutations, -mutations])

    def compute_point(self, mutation: np.ndarray) -> np.ndarray:
        return self.mean + self.step_size * mutation

    def update(self, mutations: np.ndarray, rewards: np.ndarray) -> None:
        """Move toward the better half of `mutations`, whose second half negates the first."""
        self.age += 1
        size, dimension_count = mutations.shape
        rank_weights = np.maximum(np.log((size + 1) / 2 / np.arange(1, size + 1)), 0)
        rank_weights /= rank_weights.sum()
        weights = _assign_rank_weights(rank_weights, rewards)
        # A mirrored pair is one direction, so only the difference of its weights has an effect.
        weight_norm = np.linalg.norm(weights[: size // 2] - weights[size // 2 :])
        if weight_norm < 1e-12:
            self.step_size *= _PLATEAU_STEP_GROWTH
            return
        step = np.einsum("i,ij->j", weights, mutations)
        self.mean += self.step_size * step
        self.average += (self.mean - self.average) * min(1, 6 / self.age)
        effective_parent_count = 1 / np.sum(rank_weights**2)
        rate = (effective_parent_count + 2) / (dimension_count + effective_parent_count + 5)
        self.path = (1 - rate) * self.path + np.sqrt(rate * (2 - rate)) * step / weight_norm
        # Correlated steps make `path` longer than a random walk, which increases the step size.
        log_change = rate / 2 / _STEP_SIZE_DAMPING * (np.mean(self.path**2) - 1)
        self.step_size *= np.exp(min(log_change, 0.5))
        self.step_size = max(self.step_size, self.floor * np.sqrt(np.mean(self.mean**2)))

    def scale_step_size(self, factor: float) -> None:
        """Multiply `step_size` and `floor` by `factor`."""
        self.step_size *= factor
        self.floor *= factor


def _assign_rank_weights(rank_weights: np.ndarray, rewards: np.ndarray) -> np.ndarray:
    """Return each reward's weight. Tied rewards get the mean of their ranks' weights."""
    costs = np.sort(-rewards)
    starts, ends = costs.searchsorted(-rewards, "left"), costs.searchsorted(-rewards, "right")
    cumulative_weights = np.r_[0, np.cumsum(rank_weights)]
    return (cumulative_weights[ends] - cumulative_weights[starts]) / (ends - starts)


class Candidate(Genome):
    """An individual that was sampled from the search distribution.

    Attributes
    ----------
    mutation : ndarray
        Its displacement from the strategy's mean, in units of the step size.
    action_range_index : int
        The entry of `PolicyGenome.action_ranges` that its genes were encoded with.
    observation_statistics : list of ndarray
        One array for each episode. Evaluation appends them, and `PolicySearch.update` reads them.
    """

    def __init__(self, genes: ArrayLike, mutation: np.ndarray, action_range_index: int) -> None:
        super().__init__(genes, FitnessMax)
        self.mutation, self.action_range_index = mutation, action_range_index
        self.observation_statistics: list[np.ndarray] = []


class PolicySearch:
    """A sequence of evolution strategies, with a population that grows at each stagnation.

    When the mean reward stagnates, the step size is halved. If it stagnates in the next window too,
    the result is retained for the final test, and a new strategy starts on the next family.

    The first generation of each strategy evaluates its mutations in each of the genome's
    `action_ranges`, and the range with the best reward is retained. Ranges are comparable only on
    scaled observations, so if there are several, a warmup generation first initializes `scaler`.

    Attributes
    ----------
    earlier : list of (reward, genes)
        The best results of finished strategies.
    rewards : list of float
        The current strategy's mean reward in each generation.
    window : int
        The number of generations over which stagnation is measured.
    narrowings : int
        How often the current strategy's step size was halved.
    narrowed_at : int or None
        The length of `rewards` at the last halving.
    """

    def __init__(
        self, families: list[LinearFamily], population_size: int, rng: np.random.Generator
    ) -> None:
        self.genome, self.families, self.rng = families[0].genome, families, rng
        self.population_size = self._check_population_size(population_size)
        spaces = self.genome.spaces
        self.scaler = ObservationScaler(spaces.limits, spaces.observation_parts)
        self.requires_warmup = len(self.genome.action_ranges) > 1
        self.restarts = 0
        self.earlier: list[tuple[float, np.ndarray]] = []
        self._start_strategy()

    @property
    def family(self) -> LinearFamily:
        return self.families[self.restarts % len(self.families)]

    @property
    def max_population_size(self) -> int:
        gene_count = self.genome.gene_count * len(self.genome.action_ranges)
        return min(MAX_POPULATION_GENE_COUNT // gene_count, _MAX_POPULATION_SIZE)

    def _check_population_size(self, size: int) -> int:
        name = f"population_size, for a policy of {self.genome.gene_count:,} parameters,"
        return check_int(name, size, _MIN_POPULATION_SIZE, self.max_population_size)

    def _start_strategy(self) -> None:
        dimension_count = int(np.count_nonzero(self.family.weight_stds))
        self.strategy = MirroredStrategy(dimension_count, self.family.step_size_floor)
        if self.genome.spaces.action_kind == "continuous":
            weight_count = self.family.fan_in * self.genome.spaces.n_scores
            self.strategy.scale_step_size(min(_FULL_STEP_WEIGHT_COUNT / weight_count, 1))
        self.window = 20 + int(0.4 * dimension_count)
        self.rewards: list[float] = []
        self.narrowings = self.action_range_index = 0
        self.narrowed_at: int | None = None

    def generate(self, population_size: int | None = None) -> list[Genome]:
        """Return a new generation. `population_size` overrides the size before growth."""
        size = self.population_size
        if population_size is not None:
            size = self._check_population_size(population_size)
        exponent = min(self.restarts + self.narrowings, 99)  # Avoids float overflow.
        growth = min(_POPULATION_GROWTH**exponent, _MAX_POPULATION_GROWTH)
        size, strategy = min(round(size * growth), self.max_population_size), self.strategy
        mutations = strategy.sample_mutations(size, self.rng)
        range_indices = [*range(len(self.genome.action_ranges))]
        if strategy.age:
            range_indices = [self.action_range_index]
        elif self.requires_warmup:
            range_indices = range_indices[-1:]
        population: list[Genome] = [
            Candidate(self._encode_point(strategy.compute_point(mutation), index), mutation, index)
            for index in range_indices
            for mutation in mutations
        ]
        includes_mean = (strategy.age + 1) % _MEAN_EVALUATION_INTERVAL == 0
        return population + self.create_finalists()[:1] if includes_mean else population

    def update(self, population: Sequence[Genome]) -> None:
        """Adapt the search to the evaluated result of the last `generate`, in any order."""
        candidates = [individual for individual in population if isinstance(individual, Candidate)]
        _check_observations(candidates)
        # Ties go to the widest action range.
        best = max(candidates, key=lambda c: (c.fitness, -c.action_range_index), default=None)
        index = 0 if best is None else best.action_range_index
        candidates = self._pair_candidates([c for c in candidates if c.action_range_index == index])
        if statistics := [array for c in candidates for array in c.observation_statistics]:
            self.scaler.update(np.array(statistics), self.strategy.age)
        if self.requires_warmup:
            self.requires_warmup = False
            return
        self.action_range_index = index
        rewards = np.array([candidate.fitness.wvalues[0] for candidate in candidates])
        self.strategy.update(np.array([candidate.mutation for candidate in candidates]), rewards)
        if (finite_rewards := rewards[rewards > -PENALTY]).size:
            self.rewards.append(float(finite_rewards.mean()))
        if self.strategy.step_size > _MAX_STEP_SIZE:
            self._restart_strategy()
        elif self._is_stagnant():
            if self.narrowed_at == len(self.rewards) - self.window:
                self._restart_strategy()
            else:
                self.strategy.scale_step_size(0.5)
                self.narrowings += 1
                self.narrowed_at = len(self.rewards)

    def _pair_candidates(self, candidates: list[Candidate]) -> list[Candidate]:
        """Return `candidates` in a canonical order, in which the second half mirrors the first."""
        ordered = sorted(candidates, key=lambda candidate: candidate.mutation[0])
        pair_count = len(ordered) // 2
        first, second = ordered[:pair_count], ordered[pair_count:][::-1]
        keys = [candidate.mutation[0] for candidate in first]
        if (
            not pair_count
            or first[0].mutation.shape != self.strategy.mean.shape
            or keys != [-candidate.mutation[0] for candidate in second]
        ):
            raise ValueError(
                "update requires all individuals that generate last returned. To resume a run, "
                "pass the same toolbox to evolve again, without population."
            )
        return first + second

    def create_finalists(self) -> list[Genome]:
        """Return the averaged mean of the current strategy, then those of the best earlier ones."""
        current = self._encode_point(self.strategy.average, self.action_range_index)
        return [Genome(genes, FitnessMax) for genes in [current, *(g for _, g in self.earlier)]]

    def report_state(self) -> dict[str, Any]:
        """Return columns for the logbook."""
        step_size = float(self.strategy.step_size)
        return {"family": self.family.name, "restarts": self.restarts, "step_size": step_size}

    def _encode_point(self, point: np.ndarray, range_index: int) -> np.ndarray:
        return self.genome.encode(self.family.compute_weights(point), self.scaler, range_index)

    def _is_stagnant(self) -> bool:
        rewards, window = self.rewards, self.window
        if len(rewards) < (self.narrowed_at or window) + window:
            return False
        initial, previous, current = map(
            np.mean, (rewards[:window], rewards[-2 * window : -window], rewards[-window:])
        )
        return bool(current - previous <= _MIN_PROGRESS_FRACTION * abs(current - initial))

    def _restart_strategy(self) -> None:
        if self.rewards:
            final_reward = float(np.mean(self.rewards[-self.window :]))
            self.earlier.append((final_reward, self.create_finalists()[0].genes))
            self.earlier.sort(key=lambda result: -result[0])
            del self.earlier[_EARLIER_FINALIST_COUNT:]
        self.restarts += 1
        self._start_strategy()


def _check_observations(candidates: Sequence[Candidate]) -> None:
    """Raise if every candidate saw a non-finite observation, so that none has a reward."""
    if candidates and all(
        any(not np.isfinite(array[MEAN]).all() for array in candidate.observation_statistics)
        for candidate in candidates
    ):
        raise ValueError(
            "environment returned a NaN or infinite observation to every policy of a generation. "
            "Replace such values with a gymnasium.ObservationWrapper, or end the episode first."
        )
