"""The encoding of weights as genes, the layout of a genome, and its size limits."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import islice, pairwise
from typing import Any

import numpy as np
from deap import base
from numpy.typing import ArrayLike

from deap_nn.evolution import Genome
from deap_nn.evolution.individuals import Individual, stack_genes
from deap_nn.evolution.packing import register_batch_form
from deap_nn.evolution.toolbox import create_population
from deap_nn.networks import Activation, Architecture
from deap_nn.networks.activations import as_activation
from deap_nn.support.checks import as_floats, check_choice, check_finite, check_int, check_real

_CODES = ("binary", "gray", "real")
MAX_BITS = 32
MAX_LAYER_WIDTH = 2000
MAX_LAYER_COUNT = 100
MAX_WEIGHT_COUNT = 1_000_000
MAX_POPULATION_BYTES = 2**29


@dataclass(frozen=True)
class Coding:
    """The map between weights and genes.

    Parameters
    ----------
    code : {"binary", "gray", "real"}
        A weight is `bits` genes of 0 or 1, most significant first, or one real number.
    bits : int
    limit : float
        The codes are evenly spaced over [-limit, limit]. Real genes are not clipped to that range.

    Examples
    --------
    >>> coding = Coding("binary", bits=2, limit=3)
    >>> coding.encode([-3, 1])
    array([0, 0, 1, 0], dtype=uint8)
    >>> coding.decode([0, 1, 1, 1])
    array([-1.,  3.])
    """

    code: str = "binary"
    bits: int = 16
    limit: float = 30.0

    def __post_init__(self) -> None:
        check_choice("code", self.code, _CODES)
        check_int("bits", self.bits, 1, MAX_BITS)
        check_real("limit", self.limit, 1e-6, 1e6)

    @property
    def width(self) -> int:
        """The number of genes of one weight."""
        return 1 if self.code == "real" else self.bits

    @property
    def step(self) -> float:
        """The distance between adjacent codes."""
        return 2 * self.limit / (2 ** int(self.bits) - 1)

    @property
    def _code_dtype(self) -> np.dtype[Any]:
        """The smallest big-endian integer type for a code of `bits` bits."""
        return np.min_scalar_type(2 ** int(self.bits) - 1).newbyteorder(">")

    def encode(self, weights: ArrayLike) -> np.ndarray:
        """Quantize `weights` (..., weights), and return genes of shape (..., weights * width)."""
        values = np.atleast_1d(as_floats("weights", weights))
        check_finite("weights", values)
        if self.code == "real":
            return values.copy()
        clipped = values.clip(-self.limit, self.limit)
        levels = np.rint((clipped + self.limit) / self.step).astype(np.int64)
        if self.code == "gray":
            levels ^= levels >> 1
        unpacked = np.unpackbits(levels.astype(self._code_dtype, order="C").view(np.uint8))
        codes = unpacked.reshape(-1, 8 * self._code_dtype.itemsize)
        return np.ascontiguousarray(codes[:, -self.bits :]).reshape(*values.shape[:-1], -1)

    def decode(self, genes: ArrayLike) -> np.ndarray:
        """Return the weights, (..., weights), of an array of genes (..., weights * width)."""
        if self.code == "real":
            return as_floats("genes", genes).copy()
        bits = np.atleast_1d(genes)
        if bits.shape[-1] % self.bits:
            raise ValueError(f"genes must be a multiple of {self.bits} bits; got {bits.shape[-1]}.")
        is_set = bits == 1
        if np.count_nonzero(is_set) != np.count_nonzero(bits):
            raise ValueError("genes must be 0 or 1; for real-valued genomes pass code='real'.")
        if padding_bits := 8 * self._code_dtype.itemsize - self.bits:
            is_set = is_set.reshape(-1, self.bits)
            is_set = np.hstack([np.zeros((len(is_set), padding_bits), np.bool_), is_set])
        levels = np.packbits(is_set).view(self._code_dtype).astype(np.uint32)
        if self.code == "gray":
            for shift in (1, 2, 4, 8, 16):
                levels ^= levels >> shift
        return (levels * self.step - self.limit).reshape(*bits.shape[:-1], -1)


@dataclass(frozen=True)
class Layout:
    """The order of a genome: for each neuron, its incoming weights and then its bias.

    Parameters
    ----------
    coding : Coding
    n_inputs : int
    hidden : int or tuple of int
        The width of each hidden layer: at most 100 layers of at most 2,000 neurons.
    n_outputs : int
        The number of output neurons in the genome; 0 in the hybrid GA.
    spread : float, optional
        The standard deviation of a new neuron's weighted sum of standardized inputs. If None,
        every code is equally likely.
    activation : str or Activation
        The activation of the hidden neurons.
    """

    coding: Coding
    n_inputs: int
    hidden: Any
    n_outputs: int = 0
    spread: float | None = None
    activation: str | Activation = "sigmoid"

    def __post_init__(self) -> None:
        check_int("n_inputs", self.n_inputs)
        layer_sizes = self.hidden if isinstance(self.hidden, Iterable) else [self.hidden]
        widths = tuple(
            check_int("hidden", width, 1, MAX_LAYER_WIDTH)
            for width in islice(layer_sizes, MAX_LAYER_COUNT + 1)
        )
        if len(widths) > MAX_LAYER_COUNT:
            raise ValueError(f"hidden must list at most {MAX_LAYER_COUNT} layers.")
        object.__setattr__(self, "hidden", widths[0] if len(widths) == 1 else widths)
        check_int("n_outputs", self.n_outputs, 0)
        as_activation(self.activation)
        if self.spread is not None:
            check_real("spread", self.spread, 0, 1e6)
        check_network_size(self, self.n_outputs)

    @property
    def widths(self) -> tuple[int, ...]:
        """The width of each hidden layer."""
        return self.hidden if isinstance(self.hidden, tuple) else (self.hidden,)

    @property
    def shapes(self) -> list[tuple[int, int]]:
        """The (neurons, inputs + 1) of each hidden layer, and then of the output layer."""
        sizes = self.n_inputs, *self.widths, self.n_outputs
        return [(neurons, inputs + 1) for inputs, neurons in pairwise(sizes)]

    @property
    def n_weights(self) -> int:
        return sum(neurons * inputs for neurons, inputs in self.shapes)

    @property
    def n_genes(self) -> int:
        return self.n_weights * self.coding.width

    def architecture(self, n_outputs: int) -> Architecture:
        """Return the architecture with the hidden layers of this layout and `n_outputs` outputs."""
        layers = tuple((self.activation,) * width for width in self.widths)
        return Architecture(self.n_inputs, layers, n_outputs)

    def decode(self, genes: np.ndarray) -> np.ndarray:
        """Return the (genomes, weights) matrix that the matrix `genes` encodes."""
        if genes.ndim != 2 or genes.shape[1] != self.n_genes:
            raise ValueError(
                f"A genome must have {self.n_genes} genes ({self.n_weights} weights of "
                f"{self.coding.width} each); got {genes[0].size}. Use toolbox.individual() or "
                "toolbox.encode(weights)."
            )
        return self.coding.decode(genes)

    def weights(self, individuals: Sequence[Individual]) -> np.ndarray:
        """Return the (individuals, weights) matrix that `individuals` encode."""
        return self.decode(stack_genes(individuals))

    def split(self, weights: np.ndarray) -> tuple[np.ndarray, ...]:
        """Return a view (..., neurons, inputs + 1) of each layer, the output layer last."""
        layers, start = [], 0
        for neurons, inputs in self.shapes:
            segment = weights[..., start : start + neurons * inputs]
            layers.append(segment.reshape(*weights.shape[:-1], neurons, inputs))
            start += neurons * inputs
        return tuple(layers)

    def random_weights(self, n: int, rng: np.random.Generator) -> np.ndarray:
        """Return random initial weights of shape (n, weights)."""
        if self.spread is None:
            # Sample half a step beyond `limit`. Otherwise, rounding would make the smallest and
            # largest codes half as likely as the others.
            bound = self.coding.limit + (self.coding.code != "real") * self.coding.step / 2
            return rng.uniform(-bound, bound, (n, self.n_weights))
        weights = self.spread * rng.standard_normal((n, self.n_weights))
        for layer in self.split(weights):
            layer[..., :-1] /= np.sqrt(layer.shape[-1] - 1)
        return weights


def check_network_size(layout: Layout, output_count: int) -> None:
    """Raise ValueError if the network with `output_count` outputs exceeds `MAX_WEIGHT_COUNT`."""
    widths = layout.n_inputs, *layout.widths, output_count
    weight_count = sum((inputs + 1) * neurons for inputs, neurons in pairwise(widths))
    if weight_count > MAX_WEIGHT_COUNT:
        raise ValueError(
            f"A network may have at most {MAX_WEIGHT_COUNT:,} weights; hidden={layout.hidden} with "
            f"n_inputs={layout.n_inputs} and n_outputs={output_count} gives {weight_count:,}."
        )


def check_population_size(layout: Layout, population_size: int) -> None:
    """Raise ValueError if the genes of a population exceed `MAX_POPULATION_BYTES`."""
    # A bit takes one byte, and a decoded weight eight.
    max_size = MAX_POPULATION_BYTES // max(layout.n_genes, 8 * layout.n_weights)
    if population_size > max_size:
        raise ValueError(
            f"population_size must be at most {max_size:,} for genomes of {layout.n_genes:,} genes "
            f"(hidden={layout.hidden}); got {population_size:,}."
        )


def encode_individual(weights: ArrayLike, layout: Layout, fitness: type[base.Fitness]) -> Genome:
    """Return the individual that encodes `weights`, which are in the order of `layout`."""
    values = as_floats("weights", weights).ravel()
    if len(values) != layout.n_weights:
        raise ValueError(f"weights must contain {layout.n_weights} numbers; got {len(values)}.")
    return Genome(layout.coding.encode(values), fitness)


def _create_individuals(
    n: int, layout: Layout, fitness: type[base.Fitness], rng: np.random.Generator
) -> list[Genome]:
    return [Genome(row, fitness) for row in layout.coding.encode(layout.random_weights(n, rng))]


@register_batch_form(_create_individuals)
def create_individual(
    layout: Layout, fitness: type[base.Fitness], rng: np.random.Generator
) -> Genome:
    """Return a random individual."""
    return _create_individuals(1, layout, fitness, rng)[0]


def create_layout_population(n: int, toolbox: base.Toolbox) -> list[Individual]:
    """Return `n` results of `toolbox.individual`, if they fit in `MAX_POPULATION_BYTES`."""
    check_population_size(toolbox.layout, check_int("n", n, 0))
    return create_population(toolbox, n) if n else []
