"""The shape of a network, and the layout of its weights."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, groupby
from numbers import Integral
from typing import Any

import numpy as np

from deap_nn.networks.activations import Activation, as_activation
from deap_nn.support.checks import check_int

Hidden = int | Sequence[int | Sequence[str | Activation]]
Layers = tuple[tuple[str | Activation, ...], ...]

MAX_HIDDEN_NEURONS = 2**20
# Applies where weights are allocated. A stored network, which brings its weights, may exceed it.
MAX_WEIGHTS = 50_000_000


def expand_hidden_layers(hidden: Any, activation: str | Activation = "tanh") -> Layers:
    """Return each neuron's activation, for layers given as widths or lists of activations.

    >>> expand_hidden_layers([2, ["sine", "relu"]])
    (('tanh', 'tanh'), ('sine', 'relu'))
    """
    layers, neuron_count = [], 0
    for layer in hidden if isinstance(hidden, Iterable) else [hidden]:
        if isinstance(layer, Integral):
            layer = [activation] * check_int("hidden", layer, 1, MAX_HIDDEN_NEURONS)
        if isinstance(layer, str) or not isinstance(layer, Sequence) or not layer:
            raise ValueError(
                "hidden must be a width, or a list of layers, each a width or a non-empty list of "
                f"activations; got {hidden!r}."
            )
        neuron_count += len(layer)
        if neuron_count > MAX_HIDDEN_NEURONS:
            raise ValueError(f"hidden must have at most {MAX_HIDDEN_NEURONS:,} neurons in total.")
        for name in dict.fromkeys(layer):
            as_activation(name)
        layers.append(tuple(layer))
    return tuple(layers)


@dataclass(frozen=True)
class Architecture:
    """Fully connected layers with an activation per hidden neuron, and linear output units.

    Weights are one flat vector, ordered by layer and then by neuron: a neuron's incoming weights,
    followed by its bias. With `skip`, the (outputs, inputs) skip-connection weights come last.

    Parameters
    ----------
    n_inputs : int
    hidden : tuple of tuples
        Each hidden layer's activations: names from `ACTIVATIONS`, or `Activation` objects. Empty
        for a linear model. At most 1,048,576 neurons in total.
    n_outputs : int
    skip : bool
        Whether the inputs also feed the outputs directly.
    """

    n_inputs: int
    hidden: Layers
    n_outputs: int
    skip: bool = False

    def __post_init__(self) -> None:
        check_int("n_inputs", self.n_inputs, 1, MAX_WEIGHTS)
        check_int("n_outputs", self.n_outputs, 1, MAX_WEIGHTS)
        object.__setattr__(self, "hidden", expand_hidden_layers(self.hidden))
        object.__setattr__(self, "skip", bool(self.skip and self.hidden))

    def __str__(self) -> str:
        return ":".join(map(str, self.widths)) + (" with skip" if self.skip else "")

    def __reduce__(self) -> tuple[Any, ...]:
        # Cached arrays are omitted: joblib may unpickle them read-only, which makes Numba
        # recompile.
        return type(self), (self.n_inputs, self.hidden, self.n_outputs, self.skip)

    @property
    def widths(self) -> tuple[int, ...]:
        return self.n_inputs, *map(len, self.hidden), self.n_outputs

    @property
    def n_neurons(self) -> int:
        """The number of hidden neurons."""
        return sum(map(len, self.hidden))

    @cached_property
    def activations(self) -> tuple[Activation, ...]:
        """The distinct activations, in order of first occurrence."""
        return tuple(map(as_activation, dict.fromkeys(chain.from_iterable(self.hidden))))

    @cached_property
    def n_weights(self) -> int:
        return int(self.links[:, 1] @ self.links[:, 3])

    @cached_property
    def first_units(self) -> tuple[int, ...]:
        """The index of each layer's first unit in the kernels, counting one bias unit per layer."""
        return 0, *np.cumsum(np.add(self.widths[:-1], 1)).tolist()

    @property
    def n_units(self) -> int:
        return self.first_units[-1] + self.n_outputs

    @cached_property
    def links(self) -> np.ndarray:
        """The kernels' `connections`: one row per weight matrix (see `kernels.forward`)."""
        first, widths = self.first_units, self.widths
        rows = [
            (first[i], widths[i] + 1, first[i + 1], widths[i + 1]) for i in range(len(first) - 1)
        ]
        rows += [(0, self.n_inputs, first[-1], self.n_outputs)] if self.skip else []
        sizes = [row[1] * row[3] for row in rows]
        return np.column_stack([rows, np.cumsum(sizes) - sizes]).astype(np.int64)

    @cached_property
    def runs(self) -> np.ndarray:
        """The kernels' `activation_runs`: one row per run of neurons with equal activation."""
        rows = []
        for link, layer in enumerate(self.hidden):
            unit = self.first_units[link + 1]
            for name, run in groupby(layer):
                end = unit + len(list(run))
                rows.append((link, unit, end, as_activation(name).code))
                unit = end
        return np.array(rows, dtype=np.int64).reshape(-1, 4)

    def matrices(self, weights: np.ndarray) -> list[np.ndarray]:
        """Return views of `weights`: (neurons, inputs + 1) per layer, then the skip matrix."""
        return [
            weights[offset : offset + sources * destinations].reshape(destinations, sources)
            for _, sources, _, destinations, offset in self.links.tolist()
        ]

    def random_weights(self, rng: np.random.Generator) -> np.ndarray:
        """Draw initial weights that give pre-activations of unit scale, and small outputs."""
        if self.n_weights > MAX_WEIGHTS:
            raise ValueError(
                f"A network can have at most {MAX_WEIGHTS:,} weights; got {self.n_weights:,} for "
                f"layer widths {self}. Reduce hidden, or the number of inputs or outputs."
            )
        weights = rng.standard_normal(self.n_weights)
        for layer, matrix in enumerate(self.matrices(weights)):
            if layer < len(self.hidden):
                matrix[:, :-1] /= np.sqrt(matrix.shape[1] - 1)
                matrix[:, -1] *= 0.5
            else:
                matrix *= 0.1 / np.sqrt(matrix.shape[1])
        return weights
