"""The search for relevant columns. Each column has a gene, which is its scale or excludes it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy import special

from deap_nn.evolution import BatchEvaluator, Defaults, Toolbox
from deap_nn.evolution.individuals import Individual
from deap_nn.networks import Architecture, Features, Loss, Network, Scaling, Targets, TrainingSet
from deap_nn.networks.additive import MAX_NEWTON_FEATURES, Newton
from deap_nn.networks.kernels.blas import single_threaded_blas
from deap_nn.networks.radial import KERNELS
from deap_nn.networks.scaling import subsample_rows
from deap_nn.networks.targets import Task
from deap_nn.structure.evidence import NOISES, WIDTHS, Evidence, RadialShape
from deap_nn.structure.input_transforms import InputTransformCache
from deap_nn.structure.operators import SEARCHES, estimate_probabilities, register_search
from deap_nn.structure.space import GeneSpace
from deap_nn.support.budget import Budget
from deap_nn.support.checks import Seed, check_choice

SCALES = (0.0, 0.125, 0.25, 0.5, 1.0, 2.0, 4.0, 8.0)
"""The values of a column's gene: factors on the scale that its main effect suggests."""

# A genome starts with the genes for the kernel, its width and the noise level.
_KERNEL_GENE_COUNT = 3
_UNIT_SCALE_INDEX = SCALES.index(1.0)
# A gene that is k steps from _UNIT_SCALE_INDEX costs _SCALE_COST * k ** 2 of log evidence.
_SCALE_COST = 1.5
# The prior expectation of the number of relevant columns.
_EXPECTED_COLUMN_COUNT = 10
_MAX_INITIAL_COLUMNS = 400
# In each generation, at most _MAX_REINSTATED_COLUMNS excluded columns can be sampled again.
_MAX_REINSTATED_COLUMNS = 8
_MAX_MAIN_EFFECT_ROWS = 6000
# By chance alone, a main effect has _CHANCE_VARIANCE_FACTOR / rows of the noise variance. That is
# added to every effect, so that all columns get equal scales on pure noise.
_CHANCE_VARIANCE_FACTOR = 3.0
_MIN_RELATIVE_EFFECT = 0.1


@dataclass(frozen=True, eq=False)
class ColumnSpace(GeneSpace):
    """Genomes of a kernel, a width and a noise level, followed by a gene for each column."""

    names: tuple[str, ...]
    initial_probabilities: np.ndarray | None = None

    @cached_property
    def groups(self) -> np.ndarray:
        return np.arange(_KERNEL_GENE_COUNT + len(self.names))

    @property
    def group_values(self) -> dict[str, tuple[Any, ...]]:
        kernel_genes = {"kernel": tuple(KERNELS), "width": WIDTHS, "noise": NOISES}
        return kernel_genes | {f"{i}: {name}": SCALES for i, name in enumerate(self.names)}

    @property
    def prior(self) -> np.ndarray:
        assert self.initial_probabilities is not None
        return self.initial_probabilities


class ColumnFitness(BatchEvaluator):
    """The negative log evidence of a genome's kernel, plus the genome's description length.

    Among thousands of columns, some appear relevant by chance. The description length, which is the
    logarithm of the number of such subsets, is the gain that they need to be selected.
    """

    def __init__(self, evidence: Evidence, targets: Targets) -> None:
        features = evidence.transforms.features
        self.evidence, self.groups = evidence, features.groups
        self.group_count = int(self.groups.max()) + 1
        self.space = ColumnSpace(features.group_names)
        self._costs: dict[bytes, float] = {}
        # The evidence is computed in small blocks of rows, in which weak effects are invisible.
        self.base_scales = np.ones(self.group_count)
        if 2 * self.group_count <= len(targets):
            self.base_scales = _estimate_main_effects(evidence.transforms, targets)

    def identity(self) -> object:
        evidence = self.evidence
        return evidence.transforms.features, evidence.rows, evidence.targets, evidence.row_weights

    def decode(self, individual: Individual) -> RadialShape:
        """Return the shape of a genome. One that excludes every column includes them all."""
        genes = self.space.stack_genomes([individual])[0]
        factors = np.take(SCALES, genes[_KERNEL_GENE_COUNT:])
        scales = (self.base_scales * (factors + (not factors.any())))[self.groups]
        return RadialShape(list(KERNELS)[genes[0]], WIDTHS[genes[1]], NOISES[genes[2]], scales)

    def create_genome(self, kernel: str, is_included: np.ndarray) -> np.ndarray:
        """Return the genome with the `is_included` columns, and their best width and noise."""
        shape = self.evidence.tune_shape(kernel, (is_included * self.base_scales)[self.groups])
        genes = list(KERNELS).index(kernel), WIDTHS.index(shape.width), NOISES.index(shape.noise)
        return np.append(genes, is_included * _UNIT_SCALE_INDEX)

    def evaluate_batch(self, individuals: Sequence[Individual]) -> list[float]:
        return [self._compute_cost(np.asarray(individual)) for individual in individuals]

    def compute_bayes_factors(self, residuals: np.ndarray) -> np.ndarray:
        """Return each gene's log Bayes factor for a smooth effect of its column on `residuals`."""
        with single_threaded_blas:
            standardized = _normalize_columns(residuals) * len(residuals) ** 0.5
            squares = np.array([((basis.T @ standardized) ** 2).mean(1) for basis in self._bases])
        log_factors = self.evidence.free_output_count * (0.45 * squares - 1.2)
        by_column = np.logaddexp.reduce(log_factors) - np.log(2)
        by_group = np.full(self.group_count, -np.inf)
        np.maximum.at(by_group, self.groups, by_column)
        return by_group - np.log(np.bincount(self.groups))

    def compute_relevance(self, residuals: np.ndarray) -> np.ndarray:
        """Return the posterior probability that each column has an effect on `residuals`."""
        prior = min(_EXPECTED_COLUMN_COUNT / self.group_count, 0.5)
        return special.expit(self.compute_bayes_factors(residuals) + special.logit(prior))

    def _compute_cost(self, genes: np.ndarray) -> float:
        key = genes.astype(np.uint8).tobytes()
        if key not in self._costs:
            included = genes[_KERNEL_GENE_COUNT:][genes[_KERNEL_GENE_COUNT:] != 0]
            subset_cost = -special.betaln(len(included) + 1, self.group_count - len(included) + 1)
            scale_cost = _SCALE_COST * ((included - _UNIT_SCALE_INDEX) ** 2).sum()
            evidence_cost = self.evidence.compute_cost(self.decode(genes))
            self._costs[key] = evidence_cost + subset_cost + scale_cost
        return self._costs[key]

    @cached_property
    def _bases(self) -> list[np.ndarray]:
        """The orthonormal linear and quadratic polynomials of each column's ranks."""
        linear = _normalize_columns(self.evidence.get_points("city-block")[0])
        square = _normalize_columns(linear * linear)
        return [linear, _normalize_columns(square - linear * (linear * square).sum(axis=0))]


def _normalize_columns(matrix: np.ndarray) -> np.ndarray:
    centered = matrix - matrix.mean(axis=0)
    return centered / np.maximum(np.linalg.norm(centered, axis=0), 1e-4)


def _mark_largest(values: np.ndarray, count: int) -> np.ndarray:
    """Return a Boolean mask of the `count` largest `values`."""
    return np.argsort(np.argsort(-values, kind="stable")) < count


def _estimate_main_effects(transforms: InputTransformCache, targets: Targets) -> np.ndarray:
    """Return the relative standard deviation of each column group's term in an additive model."""
    X, inputs = transforms.features.X, transforms.get_scaling("ramps")
    if len(inputs) > MAX_NEWTON_FEATURES:
        return np.ones(transforms.features.groups.max() + 1)
    architecture = Architecture(len(inputs), (), targets.n_outputs)
    weights, outputs = np.zeros(architecture.n_weights), Scaling.of_targets(targets)
    network = Network(architecture, weights, inputs, outputs, targets.link)
    rows = subsample_rows(np.arange(len(X)), _MAX_MAIN_EFFECT_ROWS)
    groups, derived = transforms.get_column_groups(inputs), transforms.compute_derived(inputs)
    data = TrainingSet(network, X, targets, derived=derived).take(rows)
    network = network.with_weights(Newton(2 * groups + inputs.is_ramp).fit(data, weights))

    gradients, curvatures = targets.take(rows).derivatives(network.scores(X, rows, derived))
    if targets.loss.exclusive:
        curvatures = curvatures * (1 - curvatures / (targets.weights[rows] + 1e-300))
    noise_variance = (gradients**2).mean() / (curvatures.mean() ** 2 + 1e-300)
    sample = subsample_rows(rows, 1000)
    scaled_inputs = inputs.transform(X[sample], derived[sample])
    coefficients = architecture.matrices(network.weights)[0][:, :-1]
    variances = np.zeros(groups.max() + 1)
    for group in np.unique(groups):
        in_group = groups == group
        effects = np.einsum("rf,kf->rk", scaled_inputs[:, in_group], coefficients[:, in_group])
        variances[group] = effects.var(axis=0).mean()
    deviations = np.sqrt(variances + _CHANCE_VARIANCE_FACTOR * noise_variance / len(rows) + 1e-30)
    return deviations / deviations.mean() + _MIN_RELATIVE_EFFECT


def estimate_scales(
    parents: Sequence[Individual], space: ColumnSpace, fitness: ColumnFitness, spread: float = 0.1
) -> np.ndarray:
    """Return the result of `estimate_probabilities`, smoothed so that the search keeps exploring.

    Each scale passes the fraction `spread` of its probability to each neighboring scale. An
    excluded column gets some probability if it correlates with the best parent's residuals.
    """
    table = estimate_probabilities(parents, space)
    column_table = table[_KERNEL_GENE_COUNT:]
    exclusion, included_count = column_table[:, 0].copy(), float((1 - column_table[:, 0]).sum())
    column_table[:, 0] = 0
    # With many included columns, few may change at once, or no child would resemble its parents.
    fractions = np.full((len(table), 1), min(spread, 2 / max(included_count, 1)))
    fractions[:_KERNEL_GENE_COUNT] = [[0], [spread], [spread]]
    moved = fractions * table
    table -= 2 * moved
    table[:, :-1] += moved[:, 1:]
    table[:, 1:] += moved[:, :-1]
    table *= np.arange(table.shape[1]) < space.n_values[:, None]
    residuals = np.zeros_like(fitness.evidence.targets)
    best = max(parents, key=lambda parent: parent.fitness.wvalues)
    fitness.evidence.compute_cost(fitness.decode(best), residuals)
    is_excluded = np.asarray(best)[_KERNEL_GENE_COUNT:] == 0
    reinstated = exclusion * fitness.compute_relevance(residuals) / 2 * is_excluded
    # Thousands of small probabilities would together add irrelevant columns to nearly every child.
    reinstated *= _mark_largest(reinstated, _MAX_REINSTATED_COLUMNS)
    reinstated *= min(1, 2 / max(reinstated.sum(), 1e-300))
    column_table[:, 0] += exclusion - reinstated
    column_table[:, _UNIT_SCALE_INDEX - 1 : _UNIT_SCALE_INDEX + 1] += reinstated[:, None] / 2
    return table / table.sum(axis=1, keepdims=True)


def _create_initial_genomes(fitness: ColumnFitness) -> list[np.ndarray]:
    """Return a genome with all columns for each kernel, and several with only the most relevant."""
    targets = fitness.evidence.targets
    bayes_factors = fitness.compute_bayes_factors(targets)
    is_included = _mark_largest(bayes_factors, _MAX_INITIAL_COLUMNS)
    genomes = [fitness.create_genome(kernel, is_included) for kernel in KERNELS]
    best_kernel = list(KERNELS)[int(np.argmin(fitness.evaluate_batch(genomes)))]
    relevant_count = int((fitness.compute_relevance(targets) > 0.5).sum())
    counts = [int(np.clip(relevant_count, 1, _MAX_INITIAL_COLUMNS))]
    counts += [count for count in (3, 6, 12) if 2 * count <= fitness.group_count]
    ranking = fitness.base_scales if np.ptp(fitness.base_scales) else bayes_factors
    return genomes + [
        fitness.create_genome(best_kernel, _mark_largest(ranking, count))
        for count in dict.fromkeys(counts)
    ]


def _compute_initial_probabilities(genome: np.ndarray, space: ColumnSpace) -> np.ndarray:
    """Return probabilities that decay with the distance from the genes of `genome`."""
    values = np.arange(len(NOISES))
    table = 0.25 ** np.abs(values - genome[:, None]).astype(float)
    is_excluded = genome[_KERNEL_GENE_COUNT:] == 0
    table[_KERNEL_GENE_COUNT:, 1:][is_excluded] *= 1 / max((genome == 0).sum(), 1)
    table *= values < space.n_values[:, None]
    return table / table.sum(axis=1, keepdims=True)


def column_toolbox(
    X: Any,
    y: ArrayLike | Targets,
    *,
    task: Task = "regression",
    loss: str | Loss | None = None,
    search: str = "probabilistic",
    effort: float = 1.0,
    sample_weight: ArrayLike | None = None,
    random_state: Seed = None,
) -> Toolbox:
    """Return a toolbox that evolves a scale for each column, or excludes it.

    An individual is a list of integers: a radial-basis kernel, its width and noise level, and an
    index into `SCALES` for each column. Its fitness, which is minimized, is the negative log
    marginal likelihood of that kernel, plus a cost for choosing among many columns.

    Parameters
    ----------
    X : array, list of rows, Features, or pandas, polars or Arrow table
        It may contain text, missing values and dates. The 0/1 columns of one label share a gene.
    y, task, loss, search, effort, sample_weight, random_state
        As for `structure.toolbox`.

    Returns
    -------
    Toolbox
        With the aliases of `structure.toolbox`. `decode` returns a `RadialShape`, whose `scales`
        that toolbox accepts, together with the encoded table, `features`.

    Examples
    --------
    >>> from sklearn.datasets import make_friedman1
    >>> from deap_nn import evolve
    >>> X, y = make_friedman1(200, 500, noise=0.5, random_state=0)
    >>> toolbox = column_toolbox(X, y, random_state=0)
    >>> toolbox.decode(evolve(toolbox).best).scales.nonzero()[0]
    array([0, 1, 2, 3, 4])
    """
    check_choice("search", search, SEARCHES)
    budget, features = Budget.from_effort(effort), Features.of_table(X)
    targets = Targets.of(y, len(features), task, sample_weight, loss)
    transforms = InputTransformCache(features)
    return create_column_toolbox(transforms, targets, search, budget, random_state)


def create_column_toolbox(
    transforms: InputTransformCache, targets: Targets, search: str, budget: Budget, seed: Seed
) -> Toolbox:
    """Return the toolbox of `column_toolbox` for validated arguments."""
    toolbox = Toolbox(seed, Defaults(20, budget.column_generations, stall=budget.column_stall))
    sample_seed = int(toolbox.rng.integers(2**32))
    evidence = Evidence(
        transforms, targets, budget.column_sample_rows, sample_seed, balance_classes=True
    )
    fitness = ColumnFitness(evidence, targets)
    genomes = _create_initial_genomes(fitness)
    best_genome = genomes[int(np.argmin(fitness.evaluate_batch(genomes)))]
    probabilities = _compute_initial_probabilities(best_genome, fitness.space)
    space = replace(fitness.space, initial_probabilities=probabilities)
    toolbox.register("evaluate", fitness)
    toolbox.register("decode", fitness.decode)
    register_search(toolbox, space, genomes, search)
    toolbox.register("estimate", estimate_scales, space=space, fitness=fitness)
    if search == "probabilistic":
        # The smoothing in `estimate_scales` replaces mutation.
        toolbox.register("mutate", toolbox.mutate, indpb=0.0)
    toolbox.features = transforms.features
    return toolbox
