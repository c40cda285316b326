"""The genes of a policy, and the policy families that map search points to its weights."""

import math
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np
from numpy.typing import ArrayLike

from deap_nn.control.environments import Spaces
from deap_nn.control.kernels import COPY_GAIN
from deap_nn.control.observations import ObservationScaler
from deap_nn.control.policy import Policy, PolicyLayout
from deap_nn.networks import Architecture, Network, Scaling
from deap_nn.networks.architecture import expand_hidden_layers

MAX_GENE_COUNT = 1_000_000
# A decoded recurrent policy is a dense network, with about 2 n² weights for n components.
MAX_RECURRENT_OBSERVATION_SIZE = 2_000

_DEFAULT_WIDTH = 8
_FREE_MEMORY_SIZE = 2
# Below _MIN_LINEAR_INPUT_COUNT inputs, the quadratic family is small enough to be searched first.
_MIN_LINEAR_INPUT_COUNT = 4
# Above _MAX_QUADRATIC_INPUT_COUNT inputs, there are too many products to search.
_MAX_QUADRATIC_INPUT_COUNT = 8

# The standard deviations of the initial weights, before division by the square root of the fan-in.
_OUTPUT_STD, _SKIP_STD, _HIDDEN_STD = 2.0, 0.6, 1.0
_HIDDEN_BIAS_STD = 0.5
# Biases and squares have the same sign in all states, so their initial weights are reduced.
_BIAS_FRACTION, _SQUARE_FRACTION = 0.1, 0.3

# The value of tanh at its extreme second derivative, where it is locally closest to a parabola.
_PARABOLA_TANH = 3**-0.5
# The input weight of a squaring neuron, small enough to stay within that neighborhood.
_PARABOLA_GAIN = 0.1

# Environments write "unbounded" as a limit of float32, which exceeds _MAX_FINITE_ACTION_BOUND.
_MAX_FINITE_ACTION_BOUND = 1e30


@dataclass(frozen=True, eq=False)
class PolicyGenome:
    """The layout of a policy's genes: the weights, then the input centers, then the input scales.

    An individual includes its scaling, so it always decodes to the policy that was evaluated.

    The inputs are the observation, a recurrent policy's copy of the previous observation, and its
    `n_free` entries of free memory. The outputs are the action's scores and the next free memory.
    """

    spaces: Spaces
    hidden: tuple[int, ...]
    recurrent: bool
    n_free: int

    def __post_init__(self) -> None:
        # Validate by arithmetic only, before anything of these sizes is allocated.
        if self.copied_count > MAX_RECURRENT_OBSERVATION_SIZE:
            raise ValueError(
                f"recurrent=True supports at most {MAX_RECURRENT_OBSERVATION_SIZE:,} observation "
                f"components; environment has {self.observation_size:,}."
            )
        if self.gene_count > MAX_GENE_COUNT:
            raise ValueError(
                f"A policy may have at most {MAX_GENE_COUNT:,} parameters, but hidden="
                f"{list(self.hidden)!s:.60} gives {self.gene_count:,} for environment's "
                f"{self.observation_size:,} observation components and {self.spaces.n_scores:,} "
                "action scores."
            )

    @property
    def observation_size(self) -> int:
        return len(self.spaces.limits)

    @property
    def copied_count(self) -> int:
        return self.observation_size if self.recurrent else 0

    @property
    def widths(self) -> tuple[int, ...]:
        input_count = self.observation_size + self.copied_count + self.n_free
        return input_count, *self.hidden, self.spaces.n_scores + self.n_free

    @cached_property
    def gene_count(self) -> int:
        widths = self.widths
        layer_weight_count = sum((fan_in + 1) * width for fan_in, width in pairwise(widths))
        skip_weight_count = widths[0] * widths[-1] if self.hidden else 0
        return layer_weight_count + skip_weight_count + 2 * widths[0]

    @cached_property
    def architecture(self) -> Architecture:
        return Architecture(
            self.widths[0], expand_hidden_layers(self.hidden), self.widths[-1], skip=True
        )

    def create_layout(self) -> PolicyLayout:
        """Return the layout with which kernels run undecoded genes."""
        spaces = self.spaces
        return PolicyLayout(
            self.widths,
            bool(self.hidden),
            spaces.action_kind,
            spaces.low,
            spaces.high,
            self.copied_count + self.n_free,
            spaces.observation_parts,
            self.copied_count,
        )

    def copy_genes(self, individual: ArrayLike) -> np.ndarray:
        """Return an individual's genes as a new float vector, after checking its length."""
        genes = np.array(individual, dtype=float)
        if genes.shape != (self.gene_count,):
            raise ValueError(f"individual must have {self.gene_count} genes; got {genes.shape}.")
        return genes

    def get_direct_weights(self, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return views of the (outputs, inputs) direct weights and of the output biases."""
        output, *skip = self.architecture.matrices(weights)[len(self.hidden) :]
        return skip[0] if skip else output[:, :-1], output[:, -1]

    @cached_property
    def action_ranges(self) -> np.ndarray:
        """The (ranges, 2, components) candidate centers and half widths of a continuous action.

        The first range spans the bounds. Bounds can be far wider than any useful action, so further
        ranges shrink geometrically toward the admissible action nearest to zero. The last half
        width is that action's magnitude, and at least 1, as for an unbounded component. The search
        itself adapts to a factor of 10, so a smaller reduction gives no further range.
        """
        low, high = self.spaces.low.ravel(), self.spaces.high.ravel()
        is_bounded = np.maximum(-low, high) < _MAX_FINITE_ACTION_BOUND
        origin = np.clip(0, low, high)
        low, high = np.where(is_bounded, low, origin - 1), np.where(is_bounded, high, origin + 1)
        half_widths = (high - low) / 2
        ratios = np.maximum(half_widths / np.maximum(np.abs(origin), 1), 1)
        ranges = [((low + high) / 2, half_widths)]
        if self.spaces.action_kind == "continuous" and ratios.max() > 10:
            for exponent in np.linspace(0, 1, 1 + math.ceil(math.log10(ratios.max())))[1:]:
                narrowed = half_widths / ratios**exponent
                ranges.append((np.clip(origin, low + narrowed, high - narrowed), narrowed))
        return np.array(ranges)

    def encode(
        self, weights: np.ndarray, scaler: ObservationScaler, action_range_index: int
    ) -> np.ndarray:
        """Return the genes for `weights` in the search's parameterization, which it modifies.

        In that parameterization, the previous observation's weights apply to the scaled change
        since that step, and scores of -1 and 1 are the ends of `action_ranges[action_range_index]`.
        """
        size, score_count = self.observation_size, self.spaces.n_scores
        matrices, depth = self.architecture.matrices(weights), len(self.hidden)
        direct, bias = self.get_direct_weights(weights)
        if self.recurrent:
            for matrix in [matrices[0], direct] if depth else [direct]:
                matrix[:, size : 2 * size] *= -scaler.change_gain
                matrix[:, :size] -= matrix[:, size : 2 * size]
        if self.spaces.action_kind == "continuous":
            center, half_width = self.action_ranges[action_range_index]
            for matrix in matrices[depth:]:
                matrix[:score_count] *= half_width[:, None]
            bias[:score_count] += center
        centers = scaler.center, np.zeros(self.copied_count + self.n_free)
        scales = scaler.scale, np.full(self.copied_count, 1 / COPY_GAIN), np.ones(self.n_free)
        return np.concatenate([weights, *centers, *scales])

    def decode(self, individual: ArrayLike) -> Policy:
        """Return an individual's policy, without unused neurons and unused free memory."""
        weights, scaling = np.split(self.copy_genes(individual), [self.architecture.n_weights])
        *layers, output, direct = self._prune_matrices(weights)
        input_count, spaces = direct.shape[1], self.spaces
        # The network gets explicit outputs for the copy of the observation.
        copy_rows = [spaces.n_scores] * self.copied_count
        output = np.insert(output, copy_rows, 0, axis=0)
        copy_weights = COPY_GAIN * np.eye(self.copied_count, input_count)
        direct = np.insert(direct, copy_rows, copy_weights, axis=0)
        matrices = [*layers, output, direct] if layers else [np.hstack([direct, output])]
        hidden = expand_hidden_layers([len(layer) for layer in layers])
        table = Scaling.identity(input_count).table
        _, _, _, center, scale, *_ = table.T
        center[:], scale[:] = scaling.reshape(2, -1)[:, :input_count]
        network = Network(
            Architecture(input_count, hidden, len(output), skip=True),
            np.concatenate(matrices, axis=None),
            Scaling(table, input_count),
        )
        n_memory = input_count - self.observation_size
        return Policy(
            network, spaces.action_kind, spaces.low, spaces.high, n_memory, spaces.observation_parts
        )

    def _prune_matrices(self, weights: np.ndarray) -> list[np.ndarray]:
        """Return the used part of each layer's matrix, with biases, and of the direct weights."""
        matrices = self.architecture.matrices(weights)[: len(self.hidden) + 1]
        direct, bias = self.get_direct_weights(weights)
        output_count, input_count = direct.shape
        free = slice(input_count - self.n_free, input_count)
        if not (matrices[0][:, free].any() or direct[:, free].any()):
            input_count, output_count = input_count - self.n_free, output_count - self.n_free
        direct = direct[:output_count, :input_count]
        # Backward from the outputs, a neuron is retained if a retained neuron has a weight for it.
        retained = [np.arange(output_count)]
        for matrix in matrices[:0:-1]:
            retained.insert(0, np.flatnonzero(matrix[retained[0], :-1].any(axis=0)))
        if not any(map(len, retained[:-1])):
            return [bias[:output_count, None], direct]
        if not all(map(len, retained)):
            # A layer of constants still affects the outputs, and no layer may be empty.
            retained[:-1] = map(np.arange, self.hidden)
        layers = zip(matrices, pairwise([np.arange(input_count), *retained]), strict=True)
        return [
            *(matrix[rows][:, np.r_[columns, -1]] for matrix, (columns, rows) in layers),
            direct,
        ]


class LinearFamily:
    """Linear policies, and the base class of the other families.

    Attributes
    ----------
    weight_stds : ndarray of shape (weights,)
        Each weight's standard deviation at step size 1, or 0 if the weight is not searched.
    step_size_floor : float
        The `floor` of the family's `MirroredStrategy`.
    """

    name, step_size_floor = "linear", 0.4

    def __init__(self, genome: PolicyGenome) -> None:
        self.genome = genome
        self.weight_stds = np.zeros(genome.architecture.n_weights)
        self._initialize_direct_stds(_OUTPUT_STD, free_count=0)

    def compute_weights(self, point: np.ndarray) -> np.ndarray:
        """Return the weights at `point`, which has one coordinate for each searched weight."""
        weights = self.weight_stds.copy()
        weights[weights > 0] *= point
        return weights

    def _initialize_direct_stds(self, std: float, free_count: int) -> None:
        genome = self.genome
        self.input_count = genome.observation_size + genome.copied_count + free_count
        self.output_count = genome.spaces.n_scores + free_count
        # Only one input of a one-hot encoded category is nonzero.
        categories = [part for part in genome.spaces.observation_parts if part.first is not None]
        zero_count = (1 + genome.recurrent) * sum(part.size - 1 for part in categories)
        self.fan_in = self.input_count - zero_count
        direct, bias = genome.get_direct_weights(self.weight_stds)
        direct[: self.output_count, : self.input_count] = std / np.sqrt(self.fan_in)
        bias[: self.output_count] = _BIAS_FRACTION * std


class QuadraticFamily(LinearFamily):
    """Policies that also have a weight for the product of each pair of inputs.

    A product lets one input set the gain of another, and is far easier to search than a hidden
    layer. The policy is still an ordinary network: a tanh neuron near `_PARABOLA_TANH` computes a
    square, and three squares give a product.
    """

    name = "quadratic"

    def __init__(self, genome: PolicyGenome) -> None:
        super().__init__(genome)
        first, second = np.triu_indices(self.input_count)
        squares, products = np.flatnonzero(first == second), np.flatnonzero(first != second)
        # Each neuron squares one input, or the sum of two: 2 x y = (x + y)² - x² - y².
        identity = np.eye(self.input_count)
        self.input_mask = np.maximum(identity[first], identity[second])
        self.products_to_squares = np.eye(len(first))
        self.products_to_squares[products, products] = 0.5
        for inputs in (first, second):
            self.products_to_squares[products, squares[inputs[products]]] = -0.5
        fractions = np.where(first == second, _SQUARE_FRACTION, 1) / np.sqrt(len(first))
        _, output, _ = genome.architecture.matrices(self.weight_stds)
        output[: self.output_count, : len(first)] = _OUTPUT_STD * fractions

    def compute_weights(self, point: np.ndarray) -> np.ndarray:
        weights = super().compute_weights(point)
        neuron_count, input_count = self.input_mask.shape
        hidden, output, direct = self.genome.architecture.matrices(weights)
        hidden[:neuron_count, :input_count] = _PARABOLA_GAIN * self.input_mask
        hidden[:neuron_count, -1] = np.arctanh(_PARABOLA_TANH)
        # For the input sum u, a neuron outputs about _PARABOLA_TANH + linear u + quadratic u². The
        # output bias and the direct weights cancel the first two terms.
        linear = _PARABOLA_GAIN * (1 - _PARABOLA_TANH**2)
        quadratic = -_PARABOLA_GAIN * _PARABOLA_TANH * linear
        gains = np.einsum("op,pn->on", output[:, :neuron_count], self.products_to_squares)
        gains /= quadratic
        output[:, :neuron_count] = gains
        output[:, -1] -= _PARABOLA_TANH * gains.sum(axis=1)
        direct[:, :input_count] -= linear * np.einsum("on,ni->oi", gains, self.input_mask)
        return weights


class NetworkFamily(LinearFamily):
    """Policies with free memory and hidden layers of the given `widths`."""

    name, step_size_floor = "network", 0.2

    def __init__(self, genome: PolicyGenome, widths: tuple[int, ...]) -> None:
        super().__init__(genome)
        self._initialize_direct_stds(_SKIP_STD if widths else _OUTPUT_STD, genome.n_free)
        if not widths:
            return
        *layers, output, _ = genome.architecture.matrices(self.weight_stds)
        fan_in = self.fan_in
        for layer, width in zip(layers, widths, strict=True):
            layer[:width, :-1] = _HIDDEN_STD / np.sqrt(fan_in)
            layer[:width, -1] = _HIDDEN_BIAS_STD
            fan_in = width
        output[:, :fan_in] = _OUTPUT_STD / np.sqrt(fan_in)


def create_families(
    spaces: Spaces, hidden: tuple[int, ...] | None, recurrent: bool
) -> list[LinearFamily]:
    """Return the families to search, simplest first. They share one `genome`."""
    free_count, input_count = _FREE_MEMORY_SIZE * recurrent, len(spaces.limits) * (1 + recurrent)
    if hidden is not None:
        return [NetworkFamily(PolicyGenome(spaces, hidden, recurrent, free_count), hidden)]
    has_products = input_count <= _MAX_QUADRATIC_INPUT_COUNT
    product_count = input_count * (input_count + 1) // 2 if has_products else 0
    genome = PolicyGenome(spaces, (max(_DEFAULT_WIDTH, product_count),), recurrent, free_count)
    families = [LinearFamily(genome)] if input_count >= _MIN_LINEAR_INPUT_COUNT else []
    families += [QuadraticFamily(genome)] if has_products else []
    return [*families, NetworkFamily(genome, (_DEFAULT_WIDTH,))]
