"""Applying a toolbox's `mate` and `mutate` to a population, in batches where possible.

An operator on array genomes is written once, as a function that changes rows of a matrix in place.
Its public DEAP form is the one-row case, and `register_row_form` links the two.
"""

import weakref
from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any

import numpy as np
from deap import base

from deap_nn.evolution.batching import unwrap_alias
from deap_nn.evolution.individuals import Genome, Individual, stack_genes, write_genes
from deap_nn.evolution.packing import BatchOperator, register_batch_form
from deap_nn.evolution.toolbox import get_rng, resolve_rng

RowForm = Callable[..., None]


def register_row_form[Function](row_form: RowForm) -> Callable[[Function], Function]:
    """Declare that `row_form`, given the same keywords, does the operator's work on matrices."""
    return register_batch_form(partial(apply_to_rows, row_form))


def apply_to_rows(
    row_form: RowForm, *groups: Sequence[Individual], **settings: Any
) -> tuple[Sequence[Individual], ...]:
    """Stack each group's genes, let `row_form` change the matrices, and write them back."""
    if not len(groups[0]):
        return groups
    # DEAP's loops call operators on one individual at a time, whose genes need no copying.
    in_place = len(groups[0]) == 1 and all(isinstance(group[0], Genome) for group in groups)
    matrices = [group[0].genes[None] if in_place else stack_genes(group) for group in groups]
    if len({matrix.shape for matrix in matrices}) > 1:
        lengths = [matrix.shape[1] for matrix in matrices]
        raise ValueError(f"Genomes must have one length to be crossed; got {lengths}.")
    row_form(*matrices, **settings)
    if not in_place:
        for group, matrix in zip(groups, matrices, strict=True):
            write_genes(group, matrix)
    return groups


def _swap_rows(
    first: np.ndarray, second: np.ndarray, rng: np.random.Generator | None = None
) -> None:
    swapped = resolve_rng(rng).random(first.shape) < 0.5
    first[swapped], second[swapped] = second[swapped], first[swapped]


@register_row_form(_swap_rows)
def cx_uniform(
    first: Individual, second: Individual, rng: np.random.Generator | None = None
) -> tuple[Individual, Individual]:
    """Exchange each gene with probability 0.5, in place: `tools.cxUniform` with a generator."""
    apply_to_rows(_swap_rows, [first], [second], rng=rng)
    return first, second


def apply_operator(alias: Callable[..., Any], *groups: list[Individual]) -> tuple[Any, ...]:
    """Apply `mutate` to one population, or `mate` across two. The lists are updated in place."""
    operator, args, settings = unwrap_alias(alias)
    if isinstance(operator, BatchOperator) and not args:
        return operator.batch_form(*groups, **settings)
    for index, operands in enumerate(zip(*groups, strict=True)):
        is_array_pair = len(operands) == 2 and isinstance(operands[0], np.ndarray)
        results = _mate_arrays(alias, operands) if is_array_pair else alias(*operands)
        if not isinstance(results, tuple | list) or len(results) != len(groups):
            name = getattr(alias, "__name__", "An operator")
            raise TypeError(f"{name} must return a tuple of {len(groups)} individual(s).")
        for group, result in zip(groups, results, strict=True):
            group[index] = result
    return groups


def _mate_arrays(mate: Callable[..., Any], parents: Sequence[Individual]) -> Any:
    """Call `mate` on ndarray individuals so that `a[i:j], b[i:j] = b[i:j], a[i:j]` swaps genes."""
    results = mate(*(_view_arrays(parent, _create_swappable_class) for parent in parents))
    if not isinstance(results, tuple | list):
        return results
    return [_view_arrays(result, lambda cls: getattr(cls, "original", cls)) for result in results]


def _view_arrays(value: Any, convert_class: Callable[[type], type]) -> Any:
    """Return a view with the converted class, and likewise for attributes such as `strategy`."""
    if not isinstance(value, np.ndarray):
        return value
    view: np.ndarray = value.view(convert_class(type(value)))
    for name, attribute in getattr(value, "__dict__", {}).items():
        setattr(view, name, _view_arrays(attribute, convert_class))
    return view


@cache
def _create_swappable_class(cls: Any) -> type:
    """Return a subclass of the ndarray class `cls` whose slices remain views, but can be swapped.

    In a swap, the first assignment overwrites the source of the second. So an assignment first
    saves the values of the array's latest view, and assigning that view uses the saved values.
    """

    def get_item(self: Any, index: Any) -> Any:
        item = cls.__getitem__(self, index)
        if type(item) is type(self):
            self.latest_view = weakref.ref(item)
        return item

    def set_item(self: Any, index: Any, value: Any) -> None:
        reference = getattr(self, "latest_view", None)
        if reference and (view := reference()) is not None:
            view.saved_values, self.latest_view = np.array(view), None
        cls.__setitem__(self, index, getattr(value, "saved_values", value))

    slots = ("latest_view", "saved_values")
    members = {
        "__slots__": slots,
        "__getitem__": get_item,
        "__setitem__": set_item,
        "original": cls,
    }
    # This bypasses the metaclass of `deap.creator`, which has another signature.
    return type.__new__(type(cls), cls.__name__, (cls,), members)


def select_parents(toolbox: base.Toolbox, population: Sequence[Individual]) -> list[Individual]:
    """Return `toolbox.select(population, len(population))`."""
    size = len(population)
    try:
        return list(toolbox.select(population, size))
    except ValueError as error:
        if "selTournamentDCD" not in str(error):
            raise
    # That operator requires a multiple of four, so random individuals compete twice.
    indices = get_rng(toolbox).choice(size, -size % 4, replace=size < 3)
    padded = [*population, *(population[index] for index in indices)]
    return list(toolbox.select(padded, len(padded)))[:size]


def breed(
    parents: Sequence[Individual],
    toolbox: base.Toolbox,
    cxpb: float,
    rng: np.random.Generator | None = None,
    mutpb: float = 1.0,
) -> list[Individual]:
    """Clone the parents, cross neighbours with probability `cxpb`, and mutate with `mutpb`.

    The last of an odd number of parents is not crossed. Only unchanged children have a fitness.
    """
    rng, children = resolve_rng(rng), list(map(toolbox.clone, parents))
    crossed = (2 * np.flatnonzero(rng.random(len(children) // 2) < cxpb)).tolist()
    firsts, seconds = [children[i] for i in crossed], [children[i + 1] for i in crossed]
    if crossed:
        apply_operator(toolbox.mate, firsts, seconds)
    for index, first, second in zip(crossed, firsts, seconds, strict=True):
        # `gp.staticLimit` can return one object twice.
        children[index : index + 2] = (
            first,
            toolbox.clone(second) if second is first else second,
        )
    if mutpb == 1:
        apply_operator(toolbox.mutate, children)
        changed = children
    else:
        mutated = np.flatnonzero(rng.random(len(children)) < mutpb).tolist()
        mutants = [children[i] for i in mutated]
        if mutants:
            apply_operator(toolbox.mutate, mutants)
        for index, mutant in zip(mutated, mutants, strict=True):
            children[index] = mutant
        changed = [*mutants, *(children[i + side] for i in crossed for side in (0, 1))]
    for child in changed:
        del child.fitness.values
    return children


def vary_selected(
    population: Sequence[Individual],
    toolbox: base.Toolbox,
    cxpb: float = 0.7,
    rng: np.random.Generator | None = None,
    mutpb: float = 1.0,
) -> list[Individual]:
    """The standard GA's `vary`: `select` as many parents as there are individuals, and breed."""
    return breed(select_parents(toolbox, population), toolbox, cxpb, rng, mutpb)
