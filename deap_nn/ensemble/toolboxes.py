"""The toolbox that evolves an ensemble's formula."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from deap_nn.ensemble.fitness import FormulaFitness
from deap_nn.ensemble.formula import Formula, build_blend_tokens
from deap_nn.ensemble.selection import FormulaSelector
from deap_nn.ensemble.table import PoolTable
from deap_nn.ensemble.tuning import tune_constants
from deap_nn.evolution import Defaults, FitnessErrorSize, FitnessMin, Run, Toolbox, sel_tournament
from deap_nn.evolution.individuals import Individual
from deap_nn.evolution.toolbox import create_population
from deap_nn.networks.losses import Loss
from deap_nn.networks.targets import Targets, Task
from deap_nn.support.checks import PRESETS, Seed, check_choice, check_int, check_real
from deap_nn.support.deadline import Deadline
from deap_nn.trees import operators
from deap_nn.trees.breeding import survive_elite, survive_fronts, vary_trees
from deap_nn.trees.functions import FUNCTIONS
from deap_nn.trees.nodes import MAX_TREE_SIZE, Limits, PrimitiveTable, primitive_set


@dataclass(frozen=True)
class FormulaPreset:
    """The values and operators that distinguish one preset from another."""

    defaults: Defaults
    functions: tuple[str, ...]
    fitness_class: type
    """With two objectives, the second is the node count."""
    uses_percent_error: bool
    max_height: int | None
    compute_max_size: Callable[[int], int | None]
    """Returns the default `max_size` for a network count."""
    cxpb: float
    mutpb: float
    register_operators: Callable[[Toolbox, FormulaSelector, dict[str, Any]], None]
    """Registers `population`, `mutate`, `survive` and any `improve`."""


def _register_tuned_operators(
    toolbox: Toolbox, selector: FormulaSelector, options: dict[str, Any]
) -> None:
    pset, table = toolbox.pset, selector.training_table
    toolbox.register("population", _create_seeded_population, toolbox, selector)
    toolbox.register("mutate", operators.mut_mixed, pset=pset, **options)
    toolbox.register("improve", tune_constants, pset=pset, table=table, n=8, steps=1)
    toolbox.register("survive", survive_fronts)


def _register_paper_operators(
    toolbox: Toolbox, selector: FormulaSelector, options: dict[str, Any]
) -> None:
    toolbox.register("population", create_population, toolbox)
    toolbox.register("mutate", operators.mut_subtree, pset=toolbox.pset, **options)
    toolbox.register("survive", survive_elite)


FORMULA_PRESETS = {
    "tuned": FormulaPreset(
        defaults=Defaults(1000, 40),
        functions=tuple(name for name in FUNCTIONS if name != "div"),
        fitness_class=FitnessErrorSize,
        uses_percent_error=False,
        max_height=None,
        compute_max_size=lambda network_count: min(max(4 * network_count + 20, 80), MAX_TREE_SIZE),
        cxpb=0.5,
        mutpb=0.5,
        register_operators=_register_tuned_operators,
    ),
    "paper": FormulaPreset(
        defaults=Defaults(200, 50),
        functions=tuple(name for name in FUNCTIONS if name != "ratio"),
        fitness_class=FitnessMin,
        uses_percent_error=True,
        max_height=8,
        compute_max_size=lambda network_count: None,
        cxpb=0.8,
        mutpb=0.15,
        register_operators=_register_paper_operators,
    ),
}


@np.errstate(under="ignore")
def toolbox(
    outputs: ArrayLike,
    y: ArrayLike | Targets,
    *,
    task: Task = "regression",
    loss: str | Loss | None = None,
    preset: str = "tuned",
    functions: Sequence[str] | None = None,
    max_size: int | None = None,
    validation: float = 0.0,
    groups: ArrayLike | None = None,
    max_time: float | None = None,
    sample_weight: ArrayLike | None = None,
    random_state: Seed = None,
) -> Toolbox:
    """Return a toolbox that evolves a formula over the outputs of a pool of networks.

    Individuals are `gp.PrimitiveTree`s. The tuned fitness is (error, nodes), the error being RMSE
    over the target's standard deviation; the paper's is its percent error. Classes use log loss.

    Parameters
    ----------
    outputs : array-like of shape (rows, networks) or (rows, networks, outputs)
        Predictions, or for classes scores such as log probabilities. Out-of-fold ones are best.
    y : array-like of shape (rows,) or (rows, outputs)
    task : {"regression", "classification"}
    loss : str or Loss, optional
        For numbers: one of `networks.LOSSES`, or a record. Under a log link, `outputs` are the
        logarithms of predictions.
    preset : {"tuned", "paper"}
    functions : sequence of str, optional
        Some of `FUNCTIONS`. By default all, but the paper has `div` where tuned has `ratio`.
        The tuned preset's blends use `add` and `mul` in any case.
    max_size : int, optional
        The maximum node count of a tree, up to 100,000. The tuned default fits a blend of every
        network, and is at least 80. The paper's preset limits only the height, to 8.
    validation : float
        The fraction of rows that is excluded from fitness, and used by `front` and `choose`.
    groups : array-like of shape (rows,), optional
        Rows of one group are held out together, and count as one observation.
    max_time : float, optional
        Seconds from now in which the run and `front` should end. If that is too little to blend
        hundreds of networks, blends use the best of them. Give `evolve` its own limit.
    sample_weight : array-like of shape (rows,), optional
    random_state : int, Generator or None

    Returns
    -------
    Toolbox
        Additional aliases: `pset`, `expr`, `compile`, `front(run)` and `choose(run)`.

    Examples
    --------
    >>> from deap_nn import evolve
    >>> y = np.linspace(0, 10, 50)
    >>> outputs = np.column_stack([y + np.sin(y), y - np.sin(y), np.cos(y)])
    >>> formulas = toolbox(outputs, y, validation=0.3, random_state=0)
    >>> formulas.choose(evolve(formulas, generations=5)).members
    (0, 1)
    """
    settings = FORMULA_PRESETS[check_choice("preset", preset, PRESETS)]
    check_real("validation", validation, 0, 0.9)
    deadline = Deadline(None if max_time is None else check_real("max_time", max_time, 0))
    table = PoolTable.from_outputs(outputs, y, task, sample_weight, loss=loss, groups=groups)
    if max_size is not None:
        max_size = check_int("max_size", max_size, 1, MAX_TREE_SIZE)
    else:
        max_size = settings.compute_max_size(table.network_count)

    toolbox = Toolbox(random_state, settings.defaults)
    selector = FormulaSelector(table, validation, max_size, toolbox.rng, deadline)
    functions = settings.functions if functions is None else functions
    toolbox.pset = pset = primitive_set(table.network_count, functions)
    pset.fitness = settings.fitness_class
    fitness = FormulaFitness(
        pset,
        selector.training_table,
        selector.validation_mask,
        with_size=len(pset.fitness.weights) == 2,
        uses_percent_error=settings.uses_percent_error,
    )
    options = {"limits": Limits(max_size, settings.max_height), "rng": toolbox.rng}
    toolbox.register("expr", operators.gen_ramped, pset=pset, min_=2, max_=4, **options)
    toolbox.register("individual", operators.create_random_tree, toolbox)
    toolbox.register("evaluate", fitness)
    toolbox.register("decode", fitness.decode)
    toolbox.register("compile", _compile_tree, fitness)
    toolbox.register("front", selector.select_front, fitness=fitness, toolbox=toolbox)
    toolbox.register("choose", _choose_formula, toolbox)
    toolbox.register("select", sel_tournament, tournsize=3, rng=toolbox.rng)
    toolbox.register("mate", operators.cx_subtree, **options)
    toolbox.register(
        "vary", vary_trees, toolbox=toolbox, cxpb=settings.cxpb, mutpb=settings.mutpb, **options
    )
    settings.register_operators(toolbox, selector, options)
    return toolbox


def _create_seeded_population(
    toolbox: Toolbox, selector: FormulaSelector, n: int
) -> list[Individual]:
    """Return `n` trees: the regularized blend, the mean, sparser blends; at least half random."""
    members = selector.blender.members
    default, *sparser = selector.training_blends
    seeds = [default, build_blend_tokens(np.bincount(members) / len(members)), *reversed(sparser)]
    seeds = [tokens for tokens in seeds if len(tokens) <= (selector.max_size or len(tokens))]
    population, primitives = create_population(toolbox, n), PrimitiveTable.from_pset(toolbox.pset)
    for tree, tokens in zip(population[: (n + 1) // 2], seeds, strict=False):
        tree[0 : len(tree)] = primitives.to_nodes(tokens)
    return population


def _compile_tree(fitness: FormulaFitness, expr: Individual) -> Formula:
    return fitness.decode(expr)


def _choose_formula(toolbox: Toolbox, run: Run | Sequence[Individual]) -> Any:
    return toolbox.front(run)[-1]
