"""The integer genomes of the probabilistic GA, and the perceptrons that they describe."""

import re
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from deap_nn.evolution.individuals import Individual, stack_genes
from deap_nn.networks import ACTIVATIONS, Activation, Network, Trainer
from deap_nn.networks.activations import as_activation
from deap_nn.networks.architecture import Layers
from deap_nn.networks.training_set import check_differentiable
from deap_nn.support.checks import check_choice, check_int

OPTIONS: dict[str, tuple[Any, ...]] = {
    "width": (1, 2, 8, 16),
    "inputs": ("plain", "curved", "logs", "ramps", "steep ramps", "ranks", "whitened"),
    "training": ("long", "decay", "dropout", "brief", "sparse", "noise"),
    "skip": (False, True),
    "target": ("plain", "logs"),
    "columns": ("all", "evolved"),
}
"""The optional genes of a structure, and their values. `width` is the neurons per position."""

_MAX_LAYERS = 64
_MAX_LAYER_WIDTH = 2048


class Design(NamedTuple):
    """The perceptron that a genome describes. The order of the neurons in a layer is ignored."""

    hidden: Layers
    inputs: str = "plain"
    training: str = "long"
    skip: bool = False
    target: str = "plain"
    columns: str = "all"
    own: tuple[int, ...] = ()
    """For each user-defined `Gene` of the space, the index of its value."""


@dataclass(frozen=True)
class Plan:
    """An untrained perceptron and its trainer. The initial weights are drawn afterwards."""

    network: Network
    trainer: Trainer

    def __post_init__(self) -> None:
        if not isinstance(self.network, Network) or not isinstance(self.trainer, Trainer):
            raise TypeError(
                f"Plan requires a Network and a Trainer; got {self.network!r} and {self.trainer!r}."
            )


@dataclass(frozen=True)
class Gene:
    """A user-defined gene of the structure genome, such as a learning rate.

    Parameters
    ----------
    name : str
    values : sequence
        The values that the gene can take.
    apply : callable
        `apply(plan, value)` receives the default `Plan`, and returns the one for this value.

    Examples
    --------
    >>> from dataclasses import replace
    >>> from deap_nn.networks import Adam
    >>> rate = Gene("rate", [0.003, 0.03], lambda plan, lr: replace(plan, trainer=Adam(500, lr)))
    """

    name: str
    values: Sequence[Any]
    apply: Callable[[Plan, Any], Plan]

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or self.name in OPTIONS:
            raise ValueError(f"name must be text, and none of {tuple(OPTIONS)}; got {self.name!r}.")
        if re.fullmatch(r"layer \d+", self.name):
            raise ValueError(f"name must not be that of a layer's genes; got {self.name!r}.")
        is_ordered = isinstance(self.values, Sequence | np.ndarray)
        if not is_ordered or isinstance(self.values, str) or not len(self.values):
            raise ValueError(f"values must be a non-empty list; got {self.values!r}.")
        if not callable(self.apply):
            raise ValueError(f"apply must be a function of (plan, value); got {self.apply!r}.")


class GeneSpace:
    """Integer genomes whose genes form groups. Each group has one row of probabilities."""

    @property
    def groups(self) -> np.ndarray:
        """The group index of each gene."""
        raise NotImplementedError

    @property
    def group_values(self) -> dict[str, tuple[Any, ...]]:
        """For each group's name, the meanings of the gene values 0, 1, ..."""
        raise NotImplementedError

    @property
    def prior(self) -> np.ndarray:
        """The (groups, values) probabilities of the first generation."""
        raise NotImplementedError

    @cached_property
    def n_values(self) -> np.ndarray:
        """The number of values that each gene can take."""
        return np.array(list(map(len, self.group_values.values())))[self.groups]

    def stack_genomes(self, individuals: Sequence[Individual]) -> np.ndarray:
        """Validate `individuals`, and return their (individuals, genes) matrix."""
        genes = stack_genes(individuals)
        if genes.shape[1:] != self.groups.shape:
            raise ValueError(
                f"A structure must have {len(self.groups)} genes; got shape {genes.shape}."
            )
        is_invalid = (genes < 0) | (genes >= self.n_values) | (genes % 1 != 0)
        if is_invalid.any():
            row, gene = np.argwhere(is_invalid)[0]
            raise ValueError(
                f"Gene {gene} of a structure must be an integer "
                f"from 0 to {self.n_values[gene] - 1}; got {genes[row, gene]}."
            )
        return genes.astype(np.int64)


@dataclass(frozen=True, eq=False)
class Space(GeneSpace):
    """Genomes of `n_layers * layer_size` positions, then a gene for each of `options` and `genes`.

    A position is 0 for no neuron, or k for a neuron with `activations[k - 1]`. An option's gene is
    an index into its values. Each layer, and each option, is a *group* with one row of
    probabilities.

    Parameters
    ----------
    n_layers : int
        At most 64.
    layer_size : int
        The positions in each layer. Multiplied by the `width` option, it is at most 2,048.
    activations : sequence of str or Activation
    options : mapping, optional
        Some of `OPTIONS`, each with the values to choose from.
    max_neurons : int, optional
        A larger network gets a smaller `width`, and then loses its last neurons, until it fits.
    odds : mapping, optional
        Prior weights of activations, by name, and of option values, by (option, value). Default 1.
    genes : sequence of Gene, optional
        User-defined genes.
    """

    n_layers: int = 3
    layer_size: int = 5
    activations: Sequence[str | Activation] = ACTIVATIONS
    options: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    max_neurons: int | None = None
    odds: Mapping[Any, float] = field(default_factory=dict)
    genes: Sequence[Gene] = ()

    def __post_init__(self) -> None:
        check_int("n_layers", self.n_layers, 1, _MAX_LAYERS)
        check_int("layer_size", self.layer_size, 1, _MAX_LAYER_WIDTH)
        if isinstance(self.activations, str) or not len(self.activations):
            raise ValueError(
                f"activations must list some of {ACTIVATIONS}; got {self.activations!r}."
            )
        activations = [as_activation(value, "each of activations") for value in self.activations]
        check_differentiable(activations)
        if len(set(map(str, self.activations))) < len(set(activations)):
            raise ValueError("activations that differ must have distinct names.")
        if not isinstance(self.genes, Sequence) or not all(
            isinstance(gene, Gene) for gene in self.genes
        ):
            raise ValueError(f"genes must be a list of structure.Gene; got {self.genes!r}.")
        if len({gene.name for gene in self.genes}) < len(self.genes):
            raise ValueError("genes must have distinct names.")
        for name, values in self.options.items():
            check_choice("each of options", name, OPTIONS)
            if isinstance(values, str) or not len(values):
                raise ValueError(f"options[{name!r}] must be a non-empty list; got {values!r}.")
            for value in values:
                if name == "width":
                    check_int(name, value, 1, _MAX_LAYER_WIDTH // self.layer_size)
                else:
                    check_choice(name, value, OPTIONS[name])
        if self.max_neurons is not None:
            check_int("max_neurons", self.max_neurons, 0)

    @cached_property
    def _option_values(self) -> dict[str, tuple[Any, ...]]:
        user_defined = {gene.name: gene.values for gene in self.genes}
        return {name: tuple(values) for name, values in {**self.options, **user_defined}.items()}

    @cached_property
    def groups(self) -> np.ndarray:
        sizes = [self.layer_size] * self.n_layers + [1] * len(self._option_values)
        return np.repeat(np.arange(len(sizes)), sizes)

    @property
    def group_values(self) -> dict[str, tuple[Any, ...]]:
        neurons = ("absent", *map(str, self.activations))
        return {f"layer {i + 1}": neurons for i in range(self.n_layers)} | self._option_values

    @cached_property
    def prior(self) -> np.ndarray:
        """The (groups, values) probabilities of the first generation: half the positions empty."""
        table = np.zeros((self.groups[-1] + 1, self.n_values.max()))
        weights = [self.odds.get(str(activation), 1.0) for activation in self.activations]
        table[: self.n_layers, : len(weights) + 1] = sum(weights), *weights
        option_rows = table[self.n_layers :]
        for row, (name, values) in zip(option_rows, self._option_values.items(), strict=True):
            row[: len(values)] = [
                self.odds.get((name, value), 1.0) if isinstance(value, Hashable) else 1.0
                for value in values
            ]
        return table / table.sum(axis=1, keepdims=True)

    def design(self, individual: Individual) -> Design:
        """Decode a genome. Empty layers are skipped, so an empty genome is a linear model."""
        genes = self.stack_genomes([individual])[0]
        positions, option_genes = np.split(genes, [self.n_layers * self.layer_size])
        options = {
            name: values[gene]
            for (name, values), gene in zip(self.options.items(), option_genes, strict=False)
        }
        width = options.pop("width", 1)
        layers = np.sort(positions.reshape(self.n_layers, -1), axis=1)
        if self.max_neurons is not None:
            width = max(min(width, self.max_neurons // max(int(np.count_nonzero(layers)), 1)), 1)
            layers.flat[np.flatnonzero(layers)[self.max_neurons :]] = 0
        hidden = [
            tuple(self.activations[code - 1] for code in layer if code for _ in range(width))
            for layer in layers.tolist()
        ]
        user_genes = tuple(option_genes[len(self.options) :].tolist())
        return Design(tuple(filter(None, hidden)), own=user_genes, **options)

    def encode(self, hidden: Sequence[Sequence[str]], turn: int = 0, **options: Any) -> np.ndarray:
        """Return the genome nearest to the layers `hidden` and `options`.

        `turn` cycles through the substitutes for an activation that the space lacks, and through
        the values of user-defined genes.
        """
        layers = np.zeros((self.n_layers, self.layer_size), dtype=np.int64)
        substitute = turn % len(self.activations)
        for layer, names in zip(layers, hidden, strict=False):
            layer[: len(names)] = [
                1 + (self.activations.index(name) if name in self.activations else substitute)
                for name in names[: self.layer_size]
            ]
        option_genes = [
            values.index(options[name]) if options.get(name) in values else 0
            for name, values in self.options.items()
        ]
        option_genes += [turn % len(gene.values) for gene in self.genes]
        return np.append(layers, np.array(option_genes, dtype=np.int64))
