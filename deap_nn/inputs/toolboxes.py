"""The toolboxes that evolve derived inputs, and the data that they search."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
from deap import gp
from numpy.typing import ArrayLike

from deap_nn.evolution import Defaults, FitnessMax, Toolbox, sel_tournament
from deap_nn.evolution.individuals import Individual
from deap_nn.evolution.packing import (
    accept_packed,
    concatenate_populations,
    register_batch_form,
    stack_weighted_values,
    take_individuals,
)
from deap_nn.evolution.selection import sort_by_fitness
from deap_nn.evolution.toolbox import create_population, resolve_rng
from deap_nn.inputs.expressions import ARITHMETIC, Expression, compute_magnitude
from deap_nn.inputs.fitness import ExpressionFitness, InputFitness, LookupFitness
from deap_nn.inputs.lookups import Key, find_recurring_keys, fit_lookup
from deap_nn.inputs.residuals import Residuals
from deap_nn.networks import Features, Loss, Targets
from deap_nn.networks.features import Derivation, DerivedInput
from deap_nn.networks.targets import Task
from deap_nn.support.checks import Seed, as_floats, as_generator, check_choice, check_groups
from deap_nn.support.rows import encode_groups, find_first_occurrences
from deap_nn.trees import breeding, operators
from deap_nn.trees.nodes import Limits, PrimitiveTable, create_function_set
from deap_nn.trees.packed_population import get_tree_sizes
from deap_nn.trees.programs import UserFunction
from deap_nn.trees.variation_kernels import INSERT, POINT, PRUNE


class _KindConfig(NamedTuple):
    """The limits and default budgets of the search for one kind of input."""

    requirement: str
    min_terminals: int
    max_nodes: int
    max_rows: int
    generations: int
    pair_function: str
    max_pair_count: int


KINDS = {
    "expressions": _KindConfig("two columns of numbers that vary", 2, 9, 6000, 12, "div", 2500),
    "lookups": _KindConfig("values that recur", 1, 5, 20_000, 4, "cross", 500),
}
SEARCHES = ("genetic", "random")


@dataclass(frozen=True, eq=False)
class FeatureSearchData:
    """A table, and the residuals of a model on it, in which to search for derived inputs.

    Attributes
    ----------
    scores : ndarray of shape (rows, outputs) or None
        The out-of-fold scores of the model, or None for a constant.
    groups : ndarray of shape (rows,)
        The group index of each row. Rows of one group are not independent observations.
    columns : ndarray
        The indices of the columns that inputs may read.
    rows : ndarray
        The indices of the rows with positive weight, in random order and without duplicates.
    important_columns : tuple of int
        The columns that are most important to the model, if they are known.
    is_preliminary : bool
        Whether the model is preliminary, so that an input that it has learned is still useful.
    """

    features: Features
    targets: Targets
    scores: np.ndarray | None
    residuals: Residuals
    groups: np.ndarray
    columns: np.ndarray
    rows: np.ndarray
    important_columns: tuple[int, ...] = ()
    is_preliminary: bool = False

    @classmethod
    def from_arguments(
        cls,
        features: Features,
        targets: Targets,
        scores: ArrayLike | None,
        groups: ArrayLike | None,
        columns: ArrayLike | None,
        rng: np.random.Generator,
    ) -> Self:
        row_count, column_count = features.X.shape
        scores = None if scores is None else _check_scores(scores, targets)
        check_groups(groups, row_count)
        residuals = Residuals.from_scores(targets, scores)
        group_indices = np.arange(row_count) if groups is None else encode_groups(groups)
        rows = rng.permutation(np.flatnonzero(residuals.curvatures.any(axis=1)))
        if groups is not None:
            rows = rows[find_first_occurrences(group_indices[rows, None], features.X[rows])]
        columns = np.arange(column_count) if columns is None else np.asarray(columns)
        return cls(features, targets, scores, residuals, group_indices, columns, rows)

    @cached_property
    def numeric_columns(self) -> np.ndarray:
        columns = self.columns[self.features.roles[self.columns] == "number"]
        return columns[np.ptp(self.features.X[np.ix_(self.rows[:2000], columns)], axis=0) > 0]

    @cached_property
    def magnitudes(self) -> np.ndarray:
        """The typical magnitude of each of `numeric_columns`."""
        rows = self.get_sample("expressions")
        return np.array([compute_magnitude(self.features.X[rows, j]) for j in self.numeric_columns])

    @cached_property
    def keys(self) -> list[Key]:
        return find_recurring_keys(self.features, self.columns)

    @cached_property
    def key_codes(self) -> np.ndarray:
        X = self.features.X[self.get_sample("lookups")]
        return np.array([key.encode(X) for key in self.keys], dtype=np.int64)

    def get_sample(self, kind: str) -> np.ndarray:
        """Return the indices of the rows on which inputs of `kind` are scored."""
        return self.rows[: KINDS[kind].max_rows]

    def count_terminals(self, kind: str) -> int:
        return len(self.numeric_columns if kind == "expressions" else self.keys)

    def has_terminals(self, kind: str) -> bool:
        return self.count_terminals(kind) >= KINDS[kind].min_terminals

    def permute_groups(self, row_count: int, rng: np.random.Generator) -> np.ndarray:
        """Return indices that shuffle the residuals of the first `row_count` of `rows`.

        Each group receives the residuals of one other group of similar size. This preserves their
        correlation within groups, which makes spurious patterns easier to find.
        """
        _, groups, sizes = np.unique(
            self.groups[self.rows[:row_count]], return_inverse=True, return_counts=True
        )
        if len(sizes) in (1, row_count):
            return rng.permutation(row_count)
        size_order = np.lexsort((rng.random(len(sizes)), sizes))
        source_groups = np.roll(size_order, 1)[np.argsort(size_order)][groups]
        order, starts = np.argsort(groups, kind="stable"), np.cumsum(sizes) - sizes
        offsets = np.argsort(order) - starts[groups]
        return order[starts[source_groups] + offsets % sizes[source_groups]]

    def make_fitness(
        self,
        kind: str,
        residuals: Residuals,
        functions: Sequence[str] = ARITHMETIC,
        units: Sequence[str] = ("raw",),
    ) -> InputFitness:
        """Return the fitness of `kind`, with a new primitive set, for the sample's `residuals`."""
        X, targets = self.features.X, self.targets
        arguments = X, targets.values, targets.weights, targets.loss.name, self.scores, self.groups
        if kind == "lookups":
            pset = gp.PrimitiveSet("lookup", len(self.keys), prefix="x")
            pset.addPrimitive(cross, 2)
            return LookupFitness(pset, residuals, arguments, self.keys, self.key_codes)
        columns = self.numeric_columns
        pset = create_function_set(len(columns), functions, "x")
        table = X[np.ix_(self.get_sample(kind), columns)]
        magnitudes = [None if unit == "raw" else self.magnitudes for unit in units]
        return ExpressionFitness(pset, residuals, arguments, table, columns, magnitudes)

    def fit_derivation(
        self,
        kind: str,
        spec: Sequence[Any],
        user_functions: Mapping[str, UserFunction] | None = None,
    ) -> Derivation:
        """Return the input that `spec` defines, fitted to all rows."""
        X = self.features.X
        if kind == "expressions":
            return Derivation(Expression.fit(spec, X, user_functions))
        keys = [Key.fit(self.features, columns) for columns in spec]
        residuals = [self.residuals, Residuals.from_scores(self.targets)]
        return fit_lookup(keys, X, residuals, self.groups)


def cross(first: object, second: object) -> tuple[object, object]:
    """Return both arguments. This primitive combines the keys of a lookup tree."""
    return first, second


def _check_scores(scores: ArrayLike, targets: Targets) -> np.ndarray:
    array, shape = as_floats("scores", scores), targets.values.shape
    matrix = array[:, None] if array.ndim == 1 else array
    if targets.loss.exclusive and shape[1] == 2 and matrix.shape == (shape[0], 1):
        matrix = matrix * [-0.5, 0.5]
    if matrix.shape != shape:
        raise ValueError(f"scores must have shape {shape}; got {array.shape}.")
    return matrix


def toolbox(
    X: Any,
    y: ArrayLike | Targets,
    scores: ArrayLike | None = None,
    *,
    kind: str = "expressions",
    task: Task = "regression",
    loss: str | Loss | None = None,
    functions: Sequence[str] = ARITHMETIC,
    search: str = "genetic",
    groups: ArrayLike | None = None,
    sample_weight: ArrayLike | None = None,
    random_state: Seed = None,
) -> Toolbox:
    """Return a toolbox that evolves an input to explain a model's residuals.

    Individuals are `gp.PrimitiveTree`s over the columns. Their fitness is maximized. It is
    positive even for noise, so `inputs.search` adds a permutation test.

    Parameters
    ----------
    X : array, list of rows, Features, or pandas, polars or Arrow table
        It may contain text, missing values and dates. Column names are preserved.
    y : array-like of shape (rows,) or (rows, outputs)
    scores : array-like of shape (rows,) or (rows, outputs), optional
        The model's out-of-fold predictions, or its scores before a link. By default a constant.
        For two classes, a vector is the log-odds of the second. Rows of NaN are ignored.
    kind : {"expressions", "lookups"}
        Arithmetic and comparisons; or the effects of up to three columns' recurring values.
    task, loss, sample_weight, random_state
        As for `structure.toolbox`.
    functions : sequence of str
        For expressions: some of `ensemble.FUNCTIONS`. Add others with `pset.addPrimitive`.
    search : {"genetic", "random"}
        "random" replaces `vary` by random sampling, as a baseline.
    groups : array-like of shape (rows,), optional
        Lookups are cross-fitted by group and store no value of a single group. `inputs.search`
        permutes whole groups.

    Returns
    -------
    Toolbox
        `decode(tree)` gives an `Expression` or a `Lookup`, `describe(tree)` its text, and
        `derive(tree, table)` its columns for new rows. It also has `pset`, `expr` and `features`.

    Examples
    --------
    >>> from deap_nn import evolve
    >>> X = np.random.default_rng(0).uniform(1, 9, (500, 6))
    >>> gp_toolbox = toolbox(X, np.sin(3 * np.log(X[:, 1] / X[:, 4])), random_state=0)
    >>> gp_toolbox.decode(evolve(gp_toolbox).best).columns
    (1, 4)
    """
    features, rng = Features.of_table(X), as_generator(random_state)
    targets = Targets.of(y, len(features), task, sample_weight, loss)
    data = FeatureSearchData.from_arguments(features, targets, scores, groups, None, rng)
    if not len(data.rows):
        raise ValueError("scores must be finite in some row whose weight is above 0.")
    if not data.has_terminals(check_choice("kind", kind, KINDS)):
        raise ValueError(f"X must have {KINDS[kind].requirement}, for kind={kind!r}.")
    residuals = data.residuals.take(data.get_sample(kind))
    return make_toolbox(data, kind, residuals, search, rng, functions)


def make_toolbox(
    data: FeatureSearchData,
    kind: str,
    residuals: Residuals,
    search: str,
    random_state: Seed,
    functions: Sequence[str] = ARITHMETIC,
    units: Sequence[str] = ("raw",),
) -> Toolbox:
    """Return the toolbox that scores inputs of `kind` against the sample's `residuals`."""
    toolbox, limits = Toolbox(random_state, Defaults(200, 10)), Limits(KINDS[kind].max_nodes)
    toolbox.fitness = data.make_fitness(kind, residuals, functions, units)
    toolbox.features = data.features
    pset, rng = toolbox.fitness.pset, toolbox.rng
    toolbox.pset, pset.fitness = pset, FitnessMax
    min_height = KINDS[kind].min_terminals - 1
    toolbox.register(
        "expr", operators.gen_ramped, pset=pset, min_=min_height, max_=2, limits=limits, rng=rng
    )
    toolbox.register("individual", operators.create_random_tree, toolbox)
    toolbox.register("population", create_population, toolbox)
    toolbox.register("evaluate", toolbox.fitness)
    toolbox.register("decode", _decode_tree, data=data, kind=kind, fitness=toolbox.fitness)
    toolbox.register("describe", _describe_tree, toolbox=toolbox, names=data.features.names)
    toolbox.register("derive", _derive_columns, toolbox=toolbox)
    toolbox.register("select", sel_tournament, tournsize=3, rng=rng)
    toolbox.register("mate", operators.cx_subtree, limits=limits, rng=rng)
    toolbox.register("mutate", mut_extend, pset=pset, limits=limits, rng=rng)
    toolbox.register(
        "vary", breeding.vary_trees, toolbox=toolbox, cxpb=0.25, mutpb=0.75, limits=limits, rng=rng
    )
    toolbox.register("survive", survive_distinct)
    if check_choice("search", search, SEARCHES) == "random":
        toolbox.register("vary", _resample_population, toolbox=toolbox)
    return toolbox


def _extend_trees(
    trees: Sequence[Individual],
    pset: gp.PrimitiveSet,
    limits: Limits,
    rng: np.random.Generator | None = None,
) -> tuple[Sequence[Individual]]:
    rng = resolve_rng(rng)
    draws = rng.random(len(trees))
    edit_types = np.where(draws < 0.9, POINT, PRUNE)
    edit_types[(draws < 0.45) & (get_tree_sizes(trees) + 2 <= limits.bounds[0])] = INSERT
    return (operators.apply_edits(trees, edit_types, pset, limits, rng),)


@register_batch_form(_extend_trees)
def mut_extend(
    tree: Individual, pset: gp.PrimitiveSet, limits: Limits, rng: np.random.Generator | None = None
) -> tuple[Individual]:
    """Combine a random subtree with another column, or change or prune one node, in place."""
    _extend_trees([tree], pset, limits, rng)
    return (tree,)


@accept_packed
def survive_distinct(
    parents: Sequence[Individual], children: Sequence[Individual]
) -> list[Individual]:
    """Return the best of `parents` and `children`, preferring trees with distinct fitness values.

    Many trees give identical bins, and would otherwise fill the population.
    """
    ranked = sort_by_fitness(concatenate_populations(parents, children))
    values = stack_weighted_values(ranked)
    distinct_indices = np.flatnonzero(np.append(True, (values[1:] != values[:-1]).any(axis=1)))
    return take_individuals(
        ranked, np.append(distinct_indices, np.arange(len(ranked)))[: len(parents)]
    )


def _resample_population(population: Sequence[Individual], toolbox: Toolbox) -> list[Individual]:
    return create_population(toolbox, len(population))


def _decode_tree(
    tree: Individual, data: FeatureSearchData, kind: str, fitness: InputFitness
) -> DerivedInput:
    return data.fit_derivation(
        kind, fitness.to_spec(tree), PrimitiveTable.from_pset(fitness.pset).user_functions
    ).input


def _derive_columns(tree: Individual, X: Any, toolbox: Toolbox) -> np.ndarray:
    return np.asarray(toolbox.decode(tree).compute(toolbox.features.encode(X)))


def _describe_tree(tree: Individual, toolbox: Toolbox, names: Sequence[str]) -> str:
    return str(toolbox.decode(tree).describe(names))
