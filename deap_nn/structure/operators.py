"""The operators of the probabilistic GA, and the generation that is composed of them."""

from collections.abc import Sequence

import numpy as np
from deap import base

from deap_nn.evolution import Toolbox, sel_tournament, survive_best, vary_selected
from deap_nn.evolution.individuals import FitnessMin, Genome, Individual, stack_genes, write_genes
from deap_nn.evolution.toolbox import create_population, resolve_rng
from deap_nn.evolution.variation import apply_operator, apply_to_rows, cx_uniform, register_row_form
from deap_nn.structure.space import GeneSpace
from deap_nn.support.checks import as_floats, check_int, check_real

SEARCHES = ("probabilistic", "ga", "random")


def estimate_probabilities(
    parents: Sequence[Individual], space: GeneSpace, smoothing: float = 0.0
) -> np.ndarray:
    """Return the frequency of each value in each group, pooled over its positions and `parents`.

    Parameters
    ----------
    parents : list of genomes
    space : Space
    smoothing : float
        The weight of `space.prior` in the result, which keeps every probability positive.

    Returns
    -------
    ndarray of shape (groups, values)

    Examples
    --------
    >>> from deap_nn.structure import Space
    >>> space = Space(n_layers=1, layer_size=2, activations=["tanh", "relu"])
    >>> estimate_probabilities([[0, 1], [1, 1]], space)
    array([[0.25, 0.75, 0.  ]])
    """
    check_real("smoothing", smoothing, 0, 1)
    counts = np.zeros_like(space.prior)
    np.add.at(counts, (space.groups, space.stack_genomes(parents)), 1)
    return (1 - smoothing) * counts / counts.sum(axis=1, keepdims=True) + smoothing * space.prior


def sample_structures(
    probabilities: np.ndarray,
    n: int,
    space: GeneSpace,
    *,
    fitness: type[base.Fitness] = FitnessMin,
    rng: np.random.Generator | None = None,
) -> list[Genome]:
    """Draw `n` new genomes, each gene from its group's row of `probabilities`."""
    table = as_floats("probabilities", probabilities)
    if (
        table.shape != space.prior.shape
        or (table < 0).any()
        or not np.allclose(table.sum(axis=1), 1)
    ):
        raise ValueError(
            f"probabilities must have shape {space.prior.shape}, with rows that sum to 1."
        )
    genes = _sample_genes(table, check_int("n", n, 0), space, resolve_rng(rng))
    return [Genome(row, fitness) for row in genes]


def _sample_genes(
    probabilities: np.ndarray, n: int, space: GeneSpace, rng: np.random.Generator
) -> np.ndarray:
    bounds = probabilities.cumsum(axis=1)[space.groups]
    draws = rng.random((n, len(bounds), 1))
    return np.minimum((draws >= bounds).sum(axis=2), space.n_values - 1)


def _resample_rows(
    genes: np.ndarray,
    space: GeneSpace,
    indpb: float | None = None,
    rng: np.random.Generator | None = None,
) -> None:
    rng = resolve_rng(rng)
    indpb = 1 / len(space.groups) if indpb is None else check_real("indpb", indpb, 0, 1)
    if not indpb:
        return
    resampled = _sample_genes(space.prior, len(space.stack_genomes(list(genes))), space, rng)
    np.copyto(genes, resampled, where=rng.random(genes.shape) < indpb)


@register_row_form(_resample_rows)
def mut_redraw(
    individual: Individual,
    space: GeneSpace,
    indpb: float | None = None,
    rng: np.random.Generator | None = None,
) -> tuple[Individual]:
    """Redraw each gene from the prior, in place, with probability `indpb` (default 1 / length)."""
    apply_to_rows(_resample_rows, [individual], space=space, indpb=indpb, rng=rng)
    return (individual,)


class Sampler:
    """Makes each generation with the toolbox's `select`, `estimate`, `sample` and `mutate`.

    Attributes
    ----------
    history : list of ndarray
        The (groups, values) probabilities that each generation was drawn from, the prior first.
    survivors : list
        The population that `update` stores for `generate`.
    """

    def __init__(
        self, toolbox: Toolbox, space: GeneSpace, initial_genomes: Sequence[np.ndarray]
    ) -> None:
        self.toolbox, self.space, self.initial_genomes = toolbox, space, initial_genomes
        self.history: list[np.ndarray] = []
        self.survivors: list[Individual] = []

    def sample_individual(self) -> Individual:
        """Return a genome drawn from the prior."""
        return self.toolbox.sample(self.space.prior, 1)[0]

    def create_population(self, n: int) -> list[Individual]:
        """Start a search with `n` individuals, of which the first are `initial_genomes`."""
        self.history[:] = [self.space.prior]
        population = create_population(self.toolbox, n)
        for individual, genome in zip(population, self.initial_genomes, strict=False):
            individual[:] = genome.tolist()
        return population

    def vary(self, population: Sequence[Individual], parent_share: float = 0.5) -> list[Individual]:
        """Select parents, estimate their probabilities, then sample and mutate a new generation."""
        toolbox = self.toolbox
        parents = toolbox.select(population, max(round(parent_share * len(population)), 1))
        self.history.append(toolbox.estimate(parents))
        # Clones receive the new genes, so that the offspring have the user's individual class.
        offspring = list(map(toolbox.clone, population))
        write_genes(offspring, stack_genes(toolbox.sample(self.history[-1], len(offspring))))
        apply_operator(toolbox.mutate, offspring)
        for child in offspring:
            del child.fitness.values
        return offspring

    def sample_independently(self, population: Sequence[Individual]) -> list[Individual]:
        """Return as many random individuals as `population` has: the `vary` of random search."""
        return create_population(self.toolbox, len(population))

    def generate(self, n: int) -> list[Individual]:
        """Return the next generation for `eaGenerateUpdate`."""
        return self.toolbox.vary(self.survivors) if self.survivors else self.toolbox.population(n=n)

    def update(self, evaluated: Sequence[Individual]) -> None:
        """Select the survivors of a generation that `eaGenerateUpdate` has evaluated."""
        offspring = list(map(self.toolbox.clone, evaluated))
        self.survivors = (
            self.toolbox.survive(self.survivors, offspring) if self.survivors else offspring
        )

    def report(self) -> dict[str, np.ndarray]:
        """Return the latest probabilities, for the logbook of `evolve`."""
        return {"probabilities": self.history[-1] if self.history else self.space.prior}


def register_search(
    toolbox: Toolbox,
    space: GeneSpace,
    initial_genomes: Sequence[np.ndarray],
    search: str,
    smoothing: float = 0.0,
) -> None:
    """Register the operators and the generation of `search`, which is one of `SEARCHES`."""
    sampler, rng = Sampler(toolbox, space, initial_genomes), toolbox.rng
    toolbox.space, toolbox.probabilities = space, sampler.history
    toolbox.register("estimate", estimate_probabilities, space=space, smoothing=smoothing)
    toolbox.register("sample", sample_structures, space=space, fitness=FitnessMin, rng=rng)
    toolbox.register("mate", cx_uniform, rng=rng)
    toolbox.register("mutate", mut_redraw, space=space, rng=rng)
    toolbox.register("select", sel_tournament, tournsize=3, rng=rng)
    toolbox.register("survive", survive_best)
    toolbox.register("individual", sampler.sample_individual)
    toolbox.register("population", sampler.create_population)
    toolbox.register("vary", sampler.vary)
    toolbox.register("update", sampler.update)
    toolbox.register("generate", sampler.generate, n=toolbox.defaults.population_size)
    if search == "probabilistic":
        toolbox.register("report", sampler.report)
    elif search == "ga":
        toolbox.register("vary", vary_selected, toolbox=toolbox, cxpb=1.0, rng=rng)
    else:
        toolbox.register("vary", sampler.sample_independently)
    toolbox.generate_mirrors_vary = True
