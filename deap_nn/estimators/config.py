"""The resolved parameters of a fit, and the seed, deadline and checkpoint of each of its stages."""

import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
from deap import base

from deap_nn.evolution import Run, evolve
from deap_nn.evolution.checkpoint import CheckpointSection, CheckpointStore
from deap_nn.networks import Trainer
from deap_nn.structure import Space
from deap_nn.support.budget import Budget
from deap_nn.support.deadline import Deadline


@dataclass(frozen=True)
class FitConfig:
    """An estimator's validated parameters, with the values of its preset filled in.

    The fields from `budget` on apply only to the estimators that search for structures.
    """

    preset: str
    population_size: int | None
    generations: int | None
    configure: Callable[[base.Toolbox], object] | None
    n_jobs: int | None
    verbose: bool
    fingerprint: str
    """Of the parameters that must be unchanged for a fit to resume."""
    budget: Budget = Budget.from_effort(1)  # noqa: RUF009
    cv: Any = None
    space: Space | None = None
    trainer: Trainer | None = None
    max_neurons: int | None = None
    column_search: str | None = None
    """One of `structure.operators.SEARCHES`, or None for no column scales."""
    input_search: str | None = None
    """One of the searches of `inputs.search`, or None for no evolved inputs."""
    radial: bool = False
    pool_size: int | None = None
    pool_overrides: Mapping[str, Any] = field(default_factory=dict)
    """Values that replace those of the preset's `PoolConfig`."""
    selects_out_of_fold: bool = False
    """Whether out-of-fold outputs determine the model, or else those for the training rows."""
    balances_outputs: bool = False
    """Whether several numeric outputs are weighted by the inverse of their noise."""
    max_separate_outputs: int = 0
    """With up to this many outputs, each gets a pool in addition to the shared one."""
    has_linear_baseline: bool = False
    """Whether a generalized linear model replaces a pool that does not validate better."""


@dataclass(frozen=True)
class Stage:
    """The seed, deadline and checkpoint section of one part of a fit."""

    seed: np.random.SeedSequence
    deadline: Deadline
    store: CheckpointStore
    name: str = ""

    def spawn(self, name: str, time_fraction: float = 1.0) -> Self:
        """Return a child stage that gets `time_fraction` of the remaining time.

        Its seed depends only on `name`, so a resumed fit that skips a stage changes no later one.
        """
        spawn_key = (*self.seed.spawn_key, zlib.crc32(name.encode()))
        seed = np.random.SeedSequence(self.seed.entropy, spawn_key=spawn_key)
        deadline = Deadline(self.deadline.allocate_seconds(time_fraction))
        return replace(self, seed=seed, deadline=deadline, name=name)

    def create_rng(self) -> np.random.Generator:
        return np.random.default_rng(self.seed)

    def get_or_compute(self, compute: Callable[[], Any]) -> Any:
        """Return this stage's saved result, or else call `compute` and save its result.

        A result that depends on the clock could differ on resuming, and later stages depend on it.
        """
        section = CheckpointSection(self.store, self.name)
        if (state := section.load_state(self.store.fingerprint)) is None:
            section.save_state(self.store.fingerprint, state := [compute()], write=False)
        return state[0]


def run_search(
    toolbox: base.Toolbox, config: FitConfig, stage: Stage, is_first_search: bool = True
) -> Run:
    """Evolve `toolbox` as `config` specifies, and resume from the section of `stage`.

    A later search restarts if its fitness has changed. For the first one, that is an error.
    """
    if config.configure is not None:
        config.configure(toolbox)
    return evolve(
        toolbox,
        config.population_size,
        toolbox.defaults.generations if config.generations is None else config.generations,
        max_time=stage.deadline.allocate_seconds(1),
        checkpoint=CheckpointSection(stage.store, stage.name, is_first_search, config.fingerprint),
        n_jobs=config.n_jobs,
        verbose=stage.name if config.verbose else False,
    )
