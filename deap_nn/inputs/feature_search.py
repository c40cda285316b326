"""The search for derived inputs: several evolution runs, followed by a permutation test."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from deap import gp
from numpy.typing import ArrayLike

from deap_nn.evolution import Toolbox, evolve
from deap_nn.evolution.individuals import FitnessMax, Individual
from deap_nn.evolution.selection import sort_by_fitness
from deap_nn.inputs.expressions import Expression
from deap_nn.inputs.fitness import InputFitness
from deap_nn.inputs.residuals import Residuals
from deap_nn.inputs.toolboxes import KINDS, SEARCHES, FeatureSearchData, make_toolbox
from deap_nn.networks import Features, Loss, Targets
from deap_nn.networks.targets import Task
from deap_nn.support.budget import Budget
from deap_nn.support.checks import Seed, as_generator, check_choice
from deap_nn.support.deadline import Deadline
from deap_nn.trees.nodes import Tree

type FeatureSpec = tuple[str, list[Any]]
"""A derived input as JSON-compatible data: its kind, and the result of `InputFitness.to_spec`."""

_MIN_ROW_COUNT = 50
_MAX_INPUT_COUNT = 4
_MAX_ROUND_COUNT = 3
_FINALIST_COUNT = 15
_POPULATION_PER_TERMINAL = 7
_POPULATION_SIZE_RANGE = 20, 450
# A focused run uses only the best _WIDE_FOCUS or _NARROW_FOCUS columns.
_WIDE_FOCUS, _NARROW_FOCUS = 7, 4
_FOCUSED_POPULATION_SIZE = 120
# Pruning stops before a tree's score falls below _MIN_PRUNED_SCORE_FRACTION of the original.
_MIN_PRUNED_SCORE_FRACTION = 0.93
# An expression is a duplicate if its correlation with an earlier one exceeds _MAX_CORRELATION.
_MAX_CORRELATION = 0.998
# In fractions of the total sum of squares: a dominant expression leaves at most _MAX_EXCESS_ERROR
# more than the model, and _MIN_INTERACTION_GAIN less than any of its columns. A model that leaves
# less than _MIN_MODEL_ERROR is nearly exact, so an approximate expression cannot improve it.
_MAX_EXCESS_ERROR = 0.15
_MIN_INTERACTION_GAIN = 0.3
_MIN_MODEL_ERROR = 0.02
_INVERSE_FUNCTIONS = {"sub": "add", "div": "mul"}


class _InputSearch:
    """The search for derived inputs of one `kind`, a key of `KINDS`."""

    def __init__(
        self,
        data: FeatureSearchData,
        kind: str,
        search: str,
        budget: Budget,
        rng: np.random.Generator,
        deadline: Deadline,
    ) -> None:
        self.data, self.kind, self.search = data, kind, search
        self.rng, self.deadline = rng, deadline
        # A population converges to one family of expressions, so several short runs find more.
        self.run_count = budget.input_run_count if kind == "expressions" else 1
        size = np.clip(
            _POPULATION_PER_TERMINAL * data.count_terminals(kind), *_POPULATION_SIZE_RANGE
        )
        self.population_size = max(int(size * budget.input_population_factor), 10)
        self.generations = max(round(KINDS[kind].generations * budget.input_generation_factor), 2)
        self.max_pair_count = int(KINDS[kind].max_pair_count * budget.input_pair_factor)
        self.constant_residuals = Residuals.from_scores(data.targets).take(data.get_sample(kind))
        self.threshold: float | None = None

    def select_inputs(self, residuals: Residuals) -> tuple[list[list[Any]], Residuals]:
        """Greedily select significant inputs. Return their specs and the remaining residuals."""
        trees = self._find_finalists(residuals, self.constant_residuals)
        if dominant_spec := self._find_dominant_expression(trees, residuals):
            return [dominant_spec], residuals
        specs: list[list[Any]] = []
        round_count, has_new_input = 1, False
        while len(specs) < _MAX_INPUT_COUNT:
            fitness = self._make_fitness(residuals)
            scores = fitness.evaluate_batch(trees)
            ranking = np.argsort(-scores, kind="stable")
            index = next((i for i in ranking if fitness.to_spec(trees[i]) not in specs), None)
            if index is not None and self._is_significant(scores[index], fitness):
                tree, has_new_input = trees[index], True
                if self.kind == "expressions":
                    tree = _prune_tree(tree, scores[index], fitness)
                specs.append(fitness.to_spec(tree))
                residuals = residuals.apply_steps(fitness.compute_steps(tree))
            elif has_new_input and round_count < _MAX_ROUND_COUNT:
                trees = self._find_finalists(residuals, self.constant_residuals)
                round_count, has_new_input = round_count + 1, False
            else:
                break
        return specs, residuals

    def _find_finalists(
        self, residuals: Residuals, constant_residuals: Residuals
    ) -> list[Individual]:
        """Return the best trees of several runs.

        Focused runs on the most promising columns find the exact form of an expression. Some use
        `constant_residuals`, because a partially learned effect is distorted in `residuals`.
        """
        trees = [tree for _ in range(self.run_count) for tree in self._evolve_trees(residuals)]
        trees += self._score_pairs(residuals)
        if self.kind != "expressions":
            return trees
        trees += self._evolve_trees(residuals, _rank_terminals(trees)[:_WIDE_FOCUS], units="raw")
        constant_trees = self._evolve_trees(
            constant_residuals, _rank_terminals(trees)[:_WIDE_FOCUS]
        )
        columns = list(self.data.numeric_columns)
        important = [f"x{columns.index(j)}" for j in self.data.important_columns if j in columns]
        for terminals in important, _rank_terminals(constant_trees):
            if len(terminals) > 1:
                trees += self._evolve_trees(constant_residuals, terminals[:_NARROW_FOCUS])
        return trees + constant_trees

    def _score_pairs(self, residuals: Residuals) -> list[Individual]:
        """Return the best of up to `max_pair_count` trees that each join two terminals.

        An interaction without main effects gives evolution no gradient toward its columns.
        """
        toolbox = self._make_toolbox(residuals, "raw")
        terminals = toolbox.pset.terminals[toolbox.pset.ret]
        pair_count = len(terminals) * (len(terminals) - 1) // 2
        if not pair_count:
            return []
        # Pairs are numbered by the cyclic distance between their terminals, then by the first one.
        indices = self.rng.choice(pair_count, min(pair_count, self.max_pair_count), replace=False)
        offsets, starts = divmod(indices, len(terminals))
        pairs = np.column_stack([starts, (starts + offsets + 1) % len(terminals)])
        if self.search == "random":
            trees = toolbox.population(len(pairs))
        else:
            root = toolbox.pset.mapping[KINDS[self.kind].pair_function]
            trees = [Tree([root, terminals[i], terminals[j]], FitnessMax) for i, j in pairs]
        for tree, score in zip(trees, toolbox.fitness.evaluate_batch(trees), strict=True):
            tree.fitness.values = (score,)
        return sort_by_fitness(trees)[:_FINALIST_COUNT]

    def _evolve_trees(
        self, residuals: Residuals, terminals: list[str] | None = None, units: str = "normalized"
    ) -> list[Individual]:
        """Return the best trees of one run, which is restricted to `terminals` if they are given.

        Sums of normalized columns do not depend on the scales of the columns. Sums of raw columns
        are exact if the columns have the same unit. Finalists are scored in both `units`.
        """
        toolbox, size = self._make_toolbox(residuals, units), self.population_size
        if terminals is not None:
            size = min(size, _FOCUSED_POPULATION_SIZE)
        if terminals and self.search == "genetic":
            pset = toolbox.pset
            pset.terminals[pset.ret] = [pset.mapping[name] for name in terminals]
        run = evolve(toolbox, size, self.generations, max_time=self.deadline.allocate_seconds(1))
        return run.population[:_FINALIST_COUNT]

    def _make_toolbox(self, residuals: Residuals, units: str) -> Toolbox:
        return make_toolbox(self.data, self.kind, residuals, self.search, self.rng, units=[units])

    def _make_fitness(self, residuals: Residuals) -> InputFitness:
        return self.data.make_fitness(self.kind, residuals, units=["raw", "normalized"])

    def _is_significant(self, score: float, fitness: InputFitness) -> bool:
        """Return whether `score` exceeds the threshold from a search on permuted residuals."""
        if score < fitness.min_score:
            return False
        if self.threshold is None:
            permutation = self.data.permute_groups(len(fitness.residuals), self.rng)
            permuted = fitness.residuals.take(permutation)
            trees = self._find_finalists(permuted, self.constant_residuals.take(permutation))
            null_score = self._make_fitness(permuted).evaluate_batch(trees).max()
            self.threshold = fitness.compute_threshold(null_score)
        # If the deadline truncated the permuted search, the threshold is too low.
        return score > self.threshold and not self.deadline.passed

    def _find_dominant_expression(self, trees: list[Individual], residuals: Residuals) -> list[Any]:
        """Return the spec of an expression that explains about as much as the model, or [].

        Preliminary networks approximate such an expression, so their residuals contain only a
        distorted form of it. The final networks are much more accurate with it as an input.
        """
        has_expression = any(isinstance(input_, Expression) for input_ in self.data.features.inputs)
        if self.kind != "expressions" or has_expression or not self.data.is_preliminary:
            return []
        constant = self.constant_residuals
        fitness, total = self._make_fitness(constant), constant.sum_of_squares + 1e-300
        scores = fitness.evaluate_batch(trees)
        # The model's residuals distinguish a ratio from a similar difference; binning does not.
        index = np.argmax(scores + self._make_fitness(residuals).evaluate_batch(trees))
        best_tree = _prune_tree(trees[index], scores[index], fitness)
        error, *column_errors = (
            constant.apply_steps(fitness.compute_steps(tree)).sum_of_squares / total
            for tree in [best_tree, *(Tree([node]) for node in best_tree if not node.arity)]
        )
        model_error = residuals.sum_of_squares / total
        max_error = min(model_error + _MAX_EXCESS_ERROR, min(column_errors) - _MIN_INTERACTION_GAIN)
        is_dominant = model_error > _MIN_MODEL_ERROR and error < max_error
        is_selected = is_dominant and self._is_significant(scores[index], fitness)
        return fitness.to_spec(best_tree) if is_selected else []


def _rank_terminals(trees: list[Individual]) -> list[str]:
    """Return the names of the terminals in `trees`, ordered by the best tree that uses each."""
    leaves = (node for tree in sort_by_fitness(trees) for node in tree if not node.arity)
    return list(dict.fromkeys(node.name for node in leaves))


def _generate_pruned_trees(tree: Individual, pset: gp.PrimitiveSet) -> Iterator[Individual]:
    """Yield each tree in which one function of `tree` is replaced by one of its arguments.

    Removing `b` from `a - (b - c)` changes a sign, so each tree is also yielded with one of the
    preceding functions replaced by its inverse.
    """
    for index, node in enumerate(tree):
        subtree, start = tree.searchSubtree(index), index + 1
        for _ in range(node.arity):
            argument = tree.searchSubtree(start)
            nodes = tree[:index] + tree[argument] + tree[subtree.stop :]
            yield Tree(nodes, FitnessMax)
            for i in range(index):
                if nodes[i].name == node.name and node.name in _INVERSE_FUNCTIONS:
                    inverse = pset.mapping[_INVERSE_FUNCTIONS[node.name]]
                    yield Tree([*nodes[:i], inverse, *nodes[i + 1 :]], FitnessMax)
            start = argument.stop


def _prune_tree(tree: Individual, score: float, fitness: InputFitness) -> Individual:
    """Prune `tree` greedily while it retains `_MIN_PRUNED_SCORE_FRACTION` of `score`.

    Binning makes scores noisy, so a redundant subtree can win, such as the last `a` in
    `a / (b - a)`. Its pole would add a discontinuity that the networks must learn.
    """
    while candidates := list(_generate_pruned_trees(tree, fitness.pset)):
        scores = fitness.evaluate_batch(candidates)
        if scores.max() < _MIN_PRUNED_SCORE_FRACTION * score:
            break
        tree = candidates[scores.argmax()]
    return tree


def find_feature_specs(
    data: FeatureSearchData,
    search: str,
    budget: Budget,
    rng: np.random.Generator,
    deadline: Deadline,
) -> list[FeatureSpec]:
    """Return the inputs of both kinds that pass the permutation test.

    Lookups are searched first, because many poor expressions can each explain part of one lookup.
    """
    specs: list[FeatureSpec] = []
    residuals = data.residuals.take(data.get_sample("lookups"))
    for kind in "lookups", "expressions":
        has_data = len(data.rows) >= _MIN_ROW_COUNT and data.has_terminals(kind)
        if has_data and not deadline.passed:
            residuals = residuals.take(np.arange(len(data.get_sample(kind))))
            kind_search = _InputSearch(data, kind, search, budget, rng, deadline)
            selected, residuals = kind_search.select_inputs(residuals)
            specs += [(kind, spec) for spec in selected]
    return list(_deduplicate_expressions(data, specs))


def _deduplicate_expressions(
    data: FeatureSearchData, specs: list[FeatureSpec]
) -> Iterator[FeatureSpec]:
    """Yield `specs`, except expressions that rank the rows as an earlier expression does."""
    X, inputs = data.features.X[data.get_sample("expressions")], data.features.inputs
    previous = [input_.compute(X) for input_ in inputs if isinstance(input_, Expression)]
    for kind, spec in specs:
        if kind == "expressions":
            values = Expression.fit(spec, X).compute(X)
            if any(
                abs(np.corrcoef(values.T, other.T)[0, 1]) > _MAX_CORRELATION for other in previous
            ):
                continue
            previous.append(values)
        yield kind, spec


def search(
    X: Any,
    y: ArrayLike | Targets,
    scores: ArrayLike | None = None,
    *,
    task: Task = "regression",
    loss: str | Loss | None = None,
    search: str = "genetic",
    effort: float = 1.0,
    groups: ArrayLike | None = None,
    sample_weight: ArrayLike | None = None,
    random_state: Seed = None,
) -> Features:
    """Evolve inputs of both kinds, and return those that pass a permutation test.

    Parameters
    ----------
    X, y, scores, task, loss, search, groups, sample_weight, random_state
        As for `inputs.toolbox`.
    effort : float
        Scales the number of trees that are evaluated.

    Returns
    -------
    Features
        `X` with the new inputs, for `structure.toolbox`. `describe()` lists them, and
        `derive(table)` computes them for new rows.

    Examples
    --------
    >>> rng = np.random.default_rng(0)
    >>> X = rng.uniform(1, 9, (500, 6))
    >>> search(X, np.sin(3 * np.log(X[:, 1] / X[:, 4])), random_state=0).inputs[0].columns
    (1, 4)
    >>> search(X, rng.normal(size=500), random_state=0).describe()
    []
    """
    check_choice("search", search, SEARCHES)
    features, rng = Features.of_table(X), as_generator(random_state)
    targets = Targets.of(y, len(features), task, sample_weight, loss)
    data = FeatureSearchData.from_arguments(features, targets, scores, groups, None, rng)
    specs = find_feature_specs(data, search, Budget.from_effort(effort), rng, Deadline())
    return features.with_derived([data.fit_derivation(*spec) for spec in specs])
