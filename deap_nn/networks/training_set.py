"""Training data in the layout that the kernels need for one network."""

import copy
from collections.abc import Iterable
from dataclasses import replace
from typing import Self

import numpy as np
from numpy.typing import DTypeLike

from deap_nn.networks.activations import Activation
from deap_nn.networks.kernels.backward import KernelWorkspace, compute_total_loss
from deap_nn.networks.kernels.blas import single_threaded_blas
from deap_nn.networks.kernels.callbacks import raise_callback_error
from deap_nn.networks.kernels.forward import CENTER
from deap_nn.networks.kernels.losses import allocate_loss_scratch
from deap_nn.networks.kernels.products import LANES, allocate_aligned_full
from deap_nn.networks.network import Network
from deap_nn.networks.predictor import as_read_only
from deap_nn.networks.scaling import Scaling
from deap_nn.networks.targets import Targets


class TrainingSet:
    """A trainer's input: a network's architecture and scalings, the data, and the training rows.

    `X` is not copied, because the kernels scale each block of rows as they read it. `derived`
    replaces the columns that the network would derive from `X`.
    """

    def __init__(
        self,
        network: Network,
        X: np.ndarray,
        targets: Targets,
        dtype: DTypeLike = np.float32,
        derived: np.ndarray | None = None,
    ) -> None:
        expected = network.inputs.n_columns, network.architecture.n_outputs, network.link
        if (X.shape[1], targets.n_outputs, targets.link) != expected or len(X) != len(targets):
            raise ValueError(
                f"X and y must have the network's {expected[0]} columns and {expected[1]} "
                f"{expected[2]} outputs; got {X.shape[1]} and {targets.n_outputs} {targets.link}."
            )
        self.network, self.X, self.dtype = network, as_read_only(X), np.dtype(dtype)
        check_differentiable(network.architecture.activations)
        self.derived = network.inputs.derive(X) if derived is None else derived
        self.loss = targets.loss
        self.targets = scale_targets(targets, network.outputs).values.astype(dtype, order="C")
        self.target_weights = targets.weights.astype(dtype, order="C")
        self.rows = np.arange(len(X))

    def take(self, rows: np.ndarray) -> Self:
        """Return a training set restricted to `rows`, which index the full table."""
        subset = copy.copy(self)
        subset.rows = np.arange(len(self.X))[rows]
        return subset

    def create_workspace(self, max_block_size: int) -> KernelWorkspace:
        """Allocate kernel arguments for equal blocks of up to about `max_block_size` rows."""
        shape, dtype = self.network.architecture, self.dtype
        block_count = -(-len(self.rows) // max_block_size)
        block_size = LANES * -(-len(self.rows) // (block_count * LANES))
        activations, derivatives, deltas = allocate_aligned_full(
            (3, shape.n_units, block_size), 0, dtype
        )
        activations.fill(1)
        targets, weights, curvatures = np.zeros((3, shape.n_outputs * block_size), dtype)
        return KernelWorkspace(
            connections=shape.links,
            activation_runs=shape.runs,
            scaling=self.network.inputs.table,
            loss=self.loss.code,
            X=as_read_only(self.X),
            derived=as_read_only(self.derived),
            targets=self.targets,
            target_weights=self.target_weights,
            rows=self.rows.copy(),
            column_buffer=np.zeros(block_size),
            activations=activations,
            flat_activations=activations.reshape(-1),
            derivatives=derivatives.reshape(-1),
            deltas=deltas.reshape(-1),
            block_targets=targets,
            block_weights=weights,
            curvatures=curvatures,
            loss_scratch=allocate_loss_scratch(self.loss.code, shape.n_outputs, block_size, dtype),
        )

    def check_weights(self, weights: np.ndarray, name: str = "weights") -> np.ndarray:
        """Return `weights` as an array, after checking that its shape matches the network."""
        size = self.network.architecture.n_weights
        if np.shape(weights) != (size,):
            raise ValueError(f"{name} must have shape ({size},); got {np.shape(weights)}.")
        return np.asarray(weights)

    def copy_weights(self, weights: np.ndarray) -> np.ndarray:
        """Return a validated, writable copy of `weights` in the training dtype."""
        return self.check_weights(weights).astype(self.dtype)

    def loss_and_gradient(self, weights: np.ndarray) -> tuple[float, np.ndarray]:
        """Return the loss, summed over the rows, and its gradient."""
        gradient = self.copy_weights(weights)
        with single_threaded_blas:
            loss = compute_total_loss(
                self.create_workspace(128), self.copy_weights(weights), gradient
            )
        raise_callback_error()
        return loss, gradient


def scale_targets(targets: Targets, scaling: Scaling | None) -> Targets:
    """Return `targets` transformed by the output `scaling`, to match the output units."""
    zeros = np.zeros(targets.n_outputs)
    if scaling is None:
        values = targets.values
    elif targets.loss.multiplicative:
        values = targets.values * np.exp(-scaling.table[:, CENTER])
    else:
        values = scaling.transform(targets.values)
    return replace(targets, values=values, center=zeros, spread=zeros + 1)


def check_differentiable(activations: Iterable[Activation]) -> None:
    for activation in activations:
        if not activation.differentiable:
            raise ValueError(
                f"The activation {activation.name!r} has no slope, which gradients require. "
                "Pass slope=, or use a gradient-free toolbox such as hybrid.standard_toolbox."
            )
