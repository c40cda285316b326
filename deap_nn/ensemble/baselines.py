"""The paper's three GA combiners, as DEAP toolboxes on genomes of real numbers in [0, 1]."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from deap_nn.ensemble.blends import fit_intercept
from deap_nn.ensemble.fitness import compute_percent_weights
from deap_nn.ensemble.formula import Formula, build_blend_tokens
from deap_nn.ensemble.table import PoolTable
from deap_nn.ensemble.toolboxes import FORMULA_PRESETS
from deap_nn.evolution import (
    BatchEvaluator,
    Genome,
    Toolbox,
    sel_tournament,
    survive_best,
    vary_selected,
)
from deap_nn.evolution.individuals import Individual, stack_genes
from deap_nn.evolution.toolbox import create_population, resolve_rng
from deap_nn.evolution.variation import apply_to_rows, cx_uniform, register_row_form
from deap_nn.networks.kernels.blas import single_threaded_blas
from deap_nn.networks.targets import Targets, Task
from deap_nn.support.checks import Seed, check_choice, check_int, check_real

GA_METHODS = ("gasen", "ga1", "ga2")


class BlendFitness(BatchEvaluator):
    """The error of the blend that a genome encodes."""

    def __init__(self, table: PoolTable, method: str, n_members: int) -> None:
        self.table, self.method, self.n_members = table, method, n_members
        self.batch_size = max(2_000_000 // table.targets.values.size, 1)

    def compute_weights(self, individuals: Sequence[Individual]) -> np.ndarray:
        """Return each genome's (networks,) weights, which are non-negative and sum to 1."""
        genes, count = np.clip(stack_genes(individuals, float), 0, 1), self.table.network_count
        length = count if self.method == "gasen" else 2 * count
        if genes.shape[1:] != (length,):
            raise ValueError(
                f"A {self.method} genome must have {length} genes; got {genes.shape[1:]}."
            )
        weights, keys = genes[:, :count] + 1e-12, genes[:, count:]
        if self.method == "ga1":
            weights *= np.argsort(np.argsort(-keys, kind="stable")) < self.n_members
        elif self.method == "ga2":
            weights *= (keys > 0.5) | (keys == keys.max(axis=1, keepdims=True))
        return weights / weights.sum(axis=1, keepdims=True)

    def identity(self) -> object:
        return self.table.source_data, self.method, self.n_members

    @np.errstate(under="ignore")
    def evaluate_batch(self, individuals: Sequence[Individual]) -> np.ndarray:
        targets = self.table.targets
        with single_threaded_blas:
            scores = np.tensordot(self.compute_weights(individuals), self.table.scores, 1)
        if not targets.loss.quadratic:
            return np.array(list(map(targets.error, scores)))
        absolute_errors = np.abs(scores - targets.values)
        if self.method == "gasen":
            return np.sqrt(
                (absolute_errors**2 * targets.weights).sum(axis=(1, 2)) / targets.weights.sum()
            )
        return (absolute_errors * compute_percent_weights(targets)).sum(axis=(1, 2))

    def decode(self, individual: Individual) -> Formula:
        """Return the blend. GASEN gives equal weights to the networks with above-average genes."""
        [weights] = self.compute_weights([individual])
        if self.method == "gasen":
            is_member = (weights > 1 / len(weights)) | (weights == weights.max())
            weights = is_member / is_member.sum()
        intercept = fit_intercept(weights, self.table.scores, self.table.targets)
        return self.table.create_formula(build_blend_tokens(weights, intercept))


def _mutate_rows(
    genes: np.ndarray,
    sigma: float = 0.2,
    indpb: float = 0.1,
    rng: np.random.Generator | None = None,
) -> None:
    rng = resolve_rng(rng)
    is_mutated = rng.random(genes.shape) < check_real("indpb", indpb, 0, 1)
    np.clip(genes + is_mutated * rng.normal(0, sigma, genes.shape), 0, 1, out=genes)


@register_row_form(_mutate_rows)
def mut_jitter(
    individual: Individual,
    sigma: float = 0.2,
    indpb: float = 0.1,
    rng: np.random.Generator | None = None,
) -> tuple[Individual]:
    """Add Gaussian noise to each gene with probability `indpb`, in place, and clip to [0, 1]."""
    apply_to_rows(_mutate_rows, [individual], sigma=sigma, indpb=indpb, rng=rng)
    return (individual,)


def _create_genome(length: int, rng: np.random.Generator) -> Genome:
    return Genome(rng.random(length))


@np.errstate(under="ignore")
def blend_toolbox(
    outputs: ArrayLike,
    y: ArrayLike | Targets,
    method: str,
    *,
    n_members: int = 5,
    task: Task = "regression",
    sample_weight: ArrayLike | None = None,
    random_state: Seed = None,
) -> Toolbox:
    """Return a GA that chooses a blend of a pool's networks. `decode` gives it as a `Formula`.

    Parameters
    ----------
    outputs, y, task, sample_weight, random_state
        As for `ensemble.toolbox`.
    method : {"gasen", "ga1", "ga2"}
        GASEN (Zhou, Wu and Tang 2002) has a gene per network, its weight, and minimizes squared
        error. The others have a second, its key, and minimize the paper's error: GA-based 1 takes
        the `n_members` highest keys, GA-based 2 all keys above 0.5.
    n_members : int
    """
    check_choice("method", method, GA_METHODS)
    table = PoolTable.from_outputs(outputs, y, task, sample_weight)
    fitness = BlendFitness(table, method, check_int("n_members", n_members))
    toolbox = Toolbox(random_state, FORMULA_PRESETS["paper"].defaults)
    length = table.network_count * (1 if method == "gasen" else 2)
    toolbox.register("individual", _create_genome, length, toolbox.rng)
    toolbox.register("population", create_population, toolbox)
    toolbox.register("evaluate", fitness)
    toolbox.register("decode", fitness.decode)
    toolbox.register("mate", cx_uniform, rng=toolbox.rng)
    toolbox.register("mutate", mut_jitter, rng=toolbox.rng)
    toolbox.register("select", sel_tournament, tournsize=3, rng=toolbox.rng)
    toolbox.register("vary", vary_selected, toolbox=toolbox, cxpb=0.8, rng=toolbox.rng)
    toolbox.register("survive", survive_best)
    return toolbox
