"""The toolbox of the structure search."""

from dataclasses import replace
from typing import Any

import moocore
import numpy as np
from deap import tools
from numpy.typing import ArrayLike

from deap_nn.data.dependence import split_rows
from deap_nn.evolution import FitnessErrorSize, Toolbox
from deap_nn.evolution.individuals import Individual
from deap_nn.evolution.selection import survive_by
from deap_nn.networks import Features, Loss, Targets, Trainer
from deap_nn.networks.targets import Task
from deap_nn.structure.fitness import StructureFitness
from deap_nn.structure.input_transforms import InputTransformCache
from deap_nn.structure.operators import SEARCHES, register_search
from deap_nn.structure.pools import PoolBuilder
from deap_nn.structure.presets import BASELINE_COUNT, PAPER_FOLD_COUNT, PRESETS
from deap_nn.structure.space import Space
from deap_nn.structure.training import FoldTrainer
from deap_nn.support.budget import Budget
from deap_nn.support.checks import Seed, as_floats, as_generator, check_choice

# These transforms expand or mix the columns, so their networks have no short equation.
_EXPANDING_TRANSFORMS = ("ramps", "steep ramps", "ranks", "whitened")


def toolbox(
    X: ArrayLike | Features,
    y: ArrayLike | Targets,
    *,
    task: Task = "regression",
    loss: str | Loss | None = None,
    preset: str = "tuned",
    search: str = "probabilistic",
    space: Space | None = None,
    radial: bool = False,
    scales: ArrayLike | None = None,
    max_neurons: int | None = None,
    with_size: bool = False,
    trainer: Trainer | None = None,
    effort: float = 1.0,
    cv: Any = None,
    groups: ArrayLike | None = None,
    sample_weight: ArrayLike | None = None,
    random_state: Seed = None,
) -> Toolbox:
    """Return a toolbox that searches for the structure of a network.

    An individual is a list of integers, as `Space` describes. Its fitness is the validation error
    of its trained network: RMSE over the target's standard deviation, or the mean of another loss.

    Parameters
    ----------
    X : array-like of shape (rows, columns)
        Raw, finite numbers.
    y : array-like of shape (rows,) or (rows, outputs)
    task : {"regression", "classification", "multilabel"}
    loss : str or Loss, optional
        For numbers: one of `networks.LOSSES`, or a record. By default squared error.
    preset : {"tuned", "paper"}
    search : {"probabilistic", "ga", "random"}
        What `vary` does. "ga" (uniform crossover) and "random" are the baselines.
    space : Space, optional
        Replaces the preset's space.
    radial : bool
        Whether `structure.pool` may add radial-basis networks, as in the ensembles. It requires the
        tuned preset, and neither `space` nor `max_neurons`.
    scales : array-like of shape (columns,), optional
        Column scales from `column_toolbox`, which the gene `columns` can then choose.
    max_neurons : int, optional
        A limit on hidden neurons. Inputs then get no piecewise-linear encoding, so that the
        network can be written as an equation.
    with_size : bool
        Make the number of hidden neurons a second objective, and let `selNSGA2` choose survivors.
    trainer : Trainer, optional
        By default each network gets the trainer that suits its size.
    effort : float
        Scales the cost of the search and of its pool.
    cv : int, splitter or list of splits, optional
        The folds: by default 5, or 3 below an effort of 0.5, and 4 in the paper preset. Fitness
        uses the first few, and a pool all.
    groups : array-like of shape (rows,), optional
        Rows of one group are held out together. By default, so are duplicates and near-duplicates.
    sample_weight : array-like of shape (rows,), optional
    random_state : int, Generator or None

    Returns
    -------
    Toolbox
        Besides the standard aliases it has `estimate`, `sample`, `generate` and `update`, and the
        attributes `space` and `probabilities` (one table for each generation so far).

    Examples
    --------
    >>> from deap_nn import evolve, problems
    >>> X, y = problems.surface(1, random_state=0)
    >>> structures = toolbox(X, y, preset="paper", random_state=0)
    >>> run = evolve(structures, population_size=6, generations=2)
    >>> problems.percent_error(y, structures.decode(run.best).predict(X)) < 0.1
    True
    """
    check_choice("preset", preset, PRESETS)
    check_choice("search", search, SEARCHES)
    check_components(space, trainer)
    budget, features, rng = Budget.from_effort(effort), Features.of(X), as_generator(random_state)
    targets = Targets.of(y, len(features), task, sample_weight, loss)
    cv = get_default_fold_count(preset, budget) if cv is None else cv
    fold_trainer = FoldTrainer(
        InputTransformCache(features),
        targets,
        split_rows(features, targets, cv, groups, rng)[0],
        int(rng.integers(2**32)),
        budget,
        trainer,
        _check_scales(scales, len(features.usable)),
    )
    return create_toolbox(fold_trainer, rng, preset, space, radial, max_neurons, search, with_size)


def create_toolbox(
    trainer: FoldTrainer,
    seed: Seed,
    preset: str,
    space: Space | None,
    radial: bool,
    max_neurons: int | None,
    search: str = "probabilistic",
    with_size: bool = False,
) -> Toolbox:
    """Return the toolbox of `structure.toolbox` for validated arguments."""
    # Equal scales are equivalent to none.
    scales = None if trainer.scales is None or not np.ptp(trainer.scales) else trainer.scales
    trainer = replace(trainer, scales=scales, genes=tuple(space.genes) if space else ())
    values = PRESETS[preset](trainer, radial and space is None and max_neurons is None)
    space = _limit_space(space or values.space, max_neurons)
    genomes = [space.encode(turn=i, **spec) for i, spec in enumerate(values.initial_structures)]
    fitness = StructureFitness(
        space,
        trainer,
        values.scored_fold_count,
        values.flop_budget,
        with_size,
        genomes[:BASELINE_COUNT],
    )
    toolbox = Toolbox(seed, values.defaults)
    toolbox.fitness, toolbox.pool_builder = fitness, PoolBuilder(fitness, values.pool)
    toolbox.register("evaluate", fitness)
    toolbox.register("decode", fitness.decode)
    register_search(toolbox, space, genomes, search, values.smoothing)
    if with_size:
        toolbox.register("sample", toolbox.sample, fitness=FitnessErrorSize)
        toolbox.register("select", _select_by_pareto_rank, rng=toolbox.rng)
        toolbox.register("survive", survive_by, select=tools.selNSGA2)
    return toolbox


def get_default_fold_count(preset: str, budget: Budget) -> int:
    return {"paper": PAPER_FOLD_COUNT, "tuned": budget.fold_count}[preset]


def check_components(space: Any, trainer: Any) -> None:
    if not isinstance(space, Space | None):
        raise ValueError(f"space must be None or a structure.Space; got {space!r}.")
    if not isinstance(trainer, Trainer | None):
        raise ValueError(f"trainer must be None or a networks.Trainer; got {trainer!r}.")


def _select_by_pareto_rank(
    individuals: list[Individual], k: int, rng: np.random.Generator, tournsize: int = 3
) -> list[Individual]:
    """Return the winners of `k` tournaments by Pareto rank. Ties go to a random contestant."""
    values = np.array([individual.fitness.wvalues for individual in individuals])
    contestants = rng.integers(len(individuals), size=(k, tournsize))
    winners = moocore.pareto_rank(-values)[contestants].argmin(axis=1)
    return [individuals[index] for index in contestants[np.arange(k), winners]]


def _check_scales(scales: ArrayLike | None, column_count: int) -> np.ndarray | None:
    if scales is None:
        return None
    values = as_floats("scales", scales)
    is_valid = values.any() and ((values >= 0) & (values < np.inf)).all()
    if values.shape != (column_count,) or not is_valid:
        raise ValueError(f"scales must be {column_count} numbers of at least 0, not all of them 0.")
    return values


def _limit_space(space: Space, max_neurons: int | None) -> Space:
    if max_neurons is None:
        return space
    options = dict(space.options)
    if "inputs" in options:
        transforms = [name for name in options["inputs"] if name not in _EXPANDING_TRANSFORMS]
        options["inputs"] = transforms or ["plain"]
    return replace(space, options=options, max_neurons=max_neurons)
