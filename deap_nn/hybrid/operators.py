"""Crossover, mutation and selection for weight genomes. Variation operators work in place.

If `rng` is None, an operator is seeded from the `random` module, as DEAP's operators are.
"""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from functools import lru_cache
from itertools import combinations, pairwise

import numpy as np
from deap import base
from scipy.optimize import linear_sum_assignment

from deap_nn.evolution import breed
from deap_nn.evolution.individuals import Individual, write_genes
from deap_nn.evolution.selection import rank_by_fitness
from deap_nn.evolution.toolbox import resolve_rng
from deap_nn.evolution.variation import apply_to_rows, register_row_form
from deap_nn.hybrid.genome import MAX_BITS, Layout
from deap_nn.networks.activations import as_activation
from deap_nn.support.checks import check_int, check_real

Rng = np.random.Generator | None
Pair = tuple[Individual, Individual]

# True while `survive_selected` calls `toolbox.select`. Unlike a keyword argument, it reaches
# `sel_rank` through any decorator, and DEAP's selection operators need not accept it.
_IS_SELECTING_SURVIVORS = ContextVar("is_selecting_survivors", default=False)


@lru_cache
def _make_exchange_masks(bits: int) -> np.ndarray:
    """Return one row per outcome of crossing two codes, with 1 for each exchanged gene."""
    check_int("bits", bits, 1, MAX_BITS)
    indices = np.arange(bits)
    cut_points = list(combinations(range(1, bits + 1), 2)) or [(0, 0)]
    is_between = np.array([(start <= indices) & (indices < stop) for start, stop in cut_points])
    # Crossing two codes and then swapping them exchanges the genes outside the cut points.
    return np.vstack([is_between, ~is_between]).astype(np.uint8)


def _cross_codes(first: np.ndarray, second: np.ndarray, bits: int = 16, rng: Rng = None) -> None:
    masks = _make_exchange_masks(bits)
    if first.shape[1] % bits:
        raise ValueError(f"A genome's length must be a multiple of {bits=}; got {first.shape[1]}.")
    outcomes = (resolve_rng(rng).random(first.size // bits) * len(masks)).astype(np.intp)
    is_exchanged = masks.take(outcomes, axis=0).reshape(first.shape)
    if first.dtype == second.dtype == np.uint8:
        is_exchanged *= first ^ second
        first ^= is_exchanged
        second ^= is_exchanged
    else:
        first[:], second[:] = (
            np.where(is_exchanged, second, first),
            np.where(is_exchanged, first, second),
        )


@register_row_form(_cross_codes)
def cx_per_weight(ind1: Individual, ind2: Individual, bits: int = 16, rng: Rng = None) -> Pair:
    """Cross each pair of corresponding codes at two points, and exchange half of the pairs.

    Parameters
    ----------
    ind1, ind2 : mutable sequences of one length
    bits : int
        Genes per weight. With 1, as for real genes, this is uniform crossover.
    rng : numpy.random.Generator, optional

    Examples
    --------
    >>> a, b = cx_per_weight([0] * 32, [1] * 32)
    >>> sum(a) + sum(b)
    32
    """
    apply_to_rows(_cross_codes, [ind1], [ind2], bits=bits, rng=rng)
    return ind1, ind2


def _sample_gene_indices(genes: np.ndarray, indpb: float, rng: np.random.Generator) -> np.ndarray:
    """Select each flat index of `genes` with probability `indpb`, in time linear in the result."""
    count = rng.binomial(genes.size, check_real("indpb", indpb, 0, 1))
    return rng.choice(genes.size, count, replace=False) if count else np.empty(0, np.intp)


def _mutate_bits(genes: np.ndarray, indpb: float = 0.001, rng: Rng = None) -> None:
    indices = _sample_gene_indices(genes, indpb, resolve_rng(rng))
    genes.put(indices, genes.take(indices) == 0)


@register_row_form(_mutate_bits)
def mut_flip_bits(
    individual: Individual, indpb: float = 0.001, rng: Rng = None
) -> tuple[Individual]:
    """Flip each bit with probability `indpb`: DEAP's `mutFlipBit`, batched and seedable."""
    apply_to_rows(_mutate_bits, [individual], indpb=indpb, rng=rng)
    return (individual,)


def _add_gaussian_noise(
    genes: np.ndarray, sigma: float = 1.0, indpb: float = 0.1, rng: Rng = None
) -> None:
    if genes.dtype.kind != "f":
        raise ValueError("mut_gaussian requires floating-point genes; pass code='real'.")
    rng = resolve_rng(rng)
    indices = _sample_gene_indices(genes, indpb, rng)
    genes.put(indices, rng.normal(genes.take(indices), check_real("sigma", sigma, 0)))


@register_row_form(_add_gaussian_noise)
def mut_gaussian(
    individual: Individual, sigma: float = 1.0, indpb: float = 0.1, rng: Rng = None
) -> tuple[Individual]:
    """Add normal noise to each gene with probability `indpb`: a seedable `mutGaussian`."""
    apply_to_rows(_add_gaussian_noise, [individual], sigma=sigma, indpb=indpb, rng=rng)
    return (individual,)


def _replace_neurons(
    genes: np.ndarray,
    layout: Layout,
    indpb: float = 0.0,
    clonepb: float = 0.5,
    rng: Rng = None,
    shrink: float | None = None,
) -> None:
    if not layout.widths:
        raise ValueError("mut_neuron requires a hidden layer; pass mutation='genes'.")
    check_real("clonepb", clonepb, 0, 1)
    check_real("indpb", indpb, 0, 1)
    rng, n = resolve_rng(rng), len(genes)
    weights = layout.decode(genes)
    if shrink is not None:
        weights *= rng.uniform(0, check_real("shrink", shrink, 0, 1), (n, 1))
    layers, random_layers = layout.split(weights), layout.split(layout.random_weights(n, rng))
    replacements, selections = [], []
    for neurons, random_neurons in zip(layers[:-1], random_layers, strict=False):
        shape = neurons.shape[:2]
        clones = neurons[np.arange(n)[:, None], rng.integers(shape[1], size=shape)]
        # A clone gets a random bias, because an exact duplicate adds no information.
        clones[..., -1] = np.linalg.norm(clones[..., :-1], axis=-1) * rng.standard_normal(shape)
        replacements.append(
            np.where(rng.random(shape)[..., None] < clonepb, clones, random_neurons)
        )
        selections.append(rng.random(shape) < indpb)
    is_replaced = np.hstack(selections)
    is_replaced[np.arange(n), rng.integers(sum(layout.widths), size=n)] = True
    masks = np.hsplit(is_replaced, np.cumsum(layout.widths)[:-1])
    for neurons, replacement, mask in zip(layers, replacements, masks, strict=False):
        neurons[mask] = replacement[mask]
    genes[:] = layout.coding.encode(weights)


@register_row_form(_replace_neurons)
def mut_neuron(
    individual: Individual,
    layout: Layout,
    indpb: float = 0.0,
    clonepb: float = 0.5,
    rng: Rng = None,
    shrink: float | None = None,
) -> tuple[Individual]:
    """Replace one random hidden neuron, and each other hidden neuron with probability `indpb`.

    With probability `clonepb`, the replacement copies the weights of a neuron of the same layer,
    with a random bias. Otherwise it has random weights.

    If `shrink` is given, all weights are first multiplied by one random factor from 0 to `shrink`.
    This preserves the directions of saturated neurons and restores their gradients.
    """
    parameters = {"indpb": indpb, "clonepb": clonepb, "shrink": shrink}
    apply_to_rows(_replace_neurons, [individual], layout=layout, rng=rng, **parameters)
    return (individual,)


def align_neurons(ind1: Individual, ind2: Individual, layout: Layout) -> Pair:
    """Permute the hidden neurons of `ind2` to match the most similar neurons of `ind1`.

    The matching maximizes the summed cosine similarity of the weight vectors. Outgoing weights in
    the genome are permuted too. If the genome has none, a neuron with a symmetric activation may
    also be negated, because training the output layer compensates for that.
    """
    weights = layout.weights([ind1, ind2])
    symmetric = as_activation(layout.activation).symmetric
    for neurons, next_layer in pairwise(layout.split(weights)):
        directions = neurons / (np.linalg.norm(neurons, axis=2, keepdims=True) + 1e-300)
        cosines = directions[0] @ directions[1].T
        signs = np.where((cosines < 0) & (symmetric and not next_layer.size), -1.0, 1.0)
        indices, order = linear_sum_assignment(signs * cosines, maximize=True)
        neurons[1] = signs[indices, order, None] * neurons[1, order]
        next_layer[1, :, :-1] = next_layer[1][:, order]
    write_genes([ind2], layout.coding.encode(weights[1:]))
    return ind1, ind2


def cx_aligned(
    ind1: Individual, ind2: Individual, layout: Layout, crossover: Callable[..., Pair]
) -> Pair:
    """Apply `crossover(ind1, ind2)` after `align_neurons`."""
    return crossover(*align_neurons(ind1, ind2, layout))


def sel_rank(
    individuals: Sequence[Individual],
    k: int,
    p: float = 0.99,
    replace: bool | None = None,
    rng: np.random.Generator | None = None,
) -> list[Individual]:
    """Draw `k` individuals, with weight `p ** r` for rank r, where the best has rank 0.

    Parameters
    ----------
    individuals : list
        Ties are ranked in list order.
    k : int
    p : float
        From 0 to 1. A smaller value gives a higher selection pressure.
    replace : bool, optional
        If False, no individual is drawn twice, and the best is always drawn. By default False
        inside `survive_selected`, and True elsewhere.
    rng : numpy.random.Generator, optional

    Returns
    -------
    list
        The individuals themselves, not copies.
    """
    sorted_indices, rng = rank_by_fitness(individuals), resolve_rng(rng)
    replace = not _IS_SELECTING_SURVIVORS.get() if replace is None else replace
    check_int("k", k, 0, np.inf if replace and len(sorted_indices) else len(sorted_indices))
    log_weights = np.log(max(check_real("p", p, 0, 1), 1e-300)) * np.arange(len(sorted_indices))
    if not k:
        return []
    if replace:
        cumulative_weights = np.exp(log_weights).cumsum()
        ranks = cumulative_weights.searchsorted(rng.random(k) * cumulative_weights[-1])
    else:
        # Adding Gumbel noise to the log weights and taking the k largest is the same as drawing
        # k times without replacement.
        keys = log_weights + rng.gumbel(size=len(sorted_indices))
        keys[0] = np.inf
        ranks = np.argsort(-keys)[:k]
    return [individuals[index] for index in sorted_indices[ranks].tolist()]


def vary_pairs(
    population: Sequence[Individual],
    toolbox: base.Toolbox,
    cxpb: float = 0.7,
    rng: np.random.Generator | None = None,
) -> list[Individual]:
    """Split the population into random pairs, and return two mutated children of each.

    A pair is crossed with probability `cxpb`. An unpaired individual has one mutated child.
    """
    order = resolve_rng(rng).permutation(len(population)).tolist()
    return breed([population[i] for i in order], toolbox, check_real("cxpb", cxpb, 0, 1), rng)


def survive_selected(
    parents: Sequence[Individual], children: Sequence[Individual], toolbox: base.Toolbox
) -> list[Individual]:
    """Return `len(parents)` survivors that `toolbox.select` draws from parents and children.

    `sel_rank` draws without replacement here.
    Children rank above parents of equal fitness, so the population drifts on a fitness plateau.
    """
    with _IS_SELECTING_SURVIVORS.set(True):
        return toolbox.select([*children, *parents], len(parents))
