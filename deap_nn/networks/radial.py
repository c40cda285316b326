"""Radial-basis networks: neurons that respond to a distance, and a least-squares output layer."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import ArrayLike, DTypeLike
from scipy.linalg import blas, lapack, solve_triangular

from deap_nn.networks.kernels import radial as codes
from deap_nn.networks.kernels.blas import single_threaded_blas
from deap_nn.networks.links import Link
from deap_nn.networks.predictor import Predictor
from deap_nn.networks.scaling import Scaling
from deap_nn.support.checks import as_floats, check_choice
from deap_nn.support.rows import find_first_occurrences

# Responses are computed for about this many pairs of a row and a neuron at a time.
_BLOCK_PAIRS = 2**18
_BLOCK_ROWS = 8192
_NEIGHBOR_COUNT = 3
# The parameter of power expectation propagation: 0 is plain Nyström regression, and 1 is FITC.
_RESIDUAL_FRACTION = 0.5
# Added to the diagonal of the centers' kernel matrix, which is nearly singular in float32.
_CENTER_JITTER = 3e-5


class RadialKernel(NamedTuple):
    """A neuron's output is `exp(-sum(abs(x - center) ** power) ** root)`."""

    power: int
    root: float
    code: int


KERNELS = {
    "city-block": RadialKernel(1, 1.0, codes.CITY_BLOCK),
    "laplace": RadialKernel(2, 0.5, codes.LAPLACE),
    "gaussian": RadialKernel(2, 1.0, codes.GAUSSIAN),
}


@dataclass(frozen=True, eq=False, repr=False)
class RadialNetwork(Predictor):
    """A network whose hidden neurons respond to a row's distance from their centres.

    Parameters
    ----------
    kernel : {"city-block", "laplace", "gaussian"}
        A neuron gives exp(-d), where d is the city-block distance, the Euclidean one or its square.
    centers : array-like of shape (neurons, features)
        In the units of `inputs`, whose scales set the neurons' width.
    weights : array-like of shape (outputs, neurons + 1)
        Each output's bias comes last.
    inputs, outputs, link, flat
        As for `Network`.

    Examples
    --------
    >>> bump = RadialNetwork("gaussian", [[0.0]], [[2.0, 1.0]], Scaling.identity(1), flat=True)
    >>> bump.predict([[0.0], [9.0]])
    array([3., 1.])
    """

    kernel: str
    centers: np.ndarray
    weights: np.ndarray
    inputs: Scaling
    outputs: Scaling | None = None
    link: Link = "identity"
    flat: bool = False

    def __post_init__(self) -> None:
        check_choice("kernel", self.kernel, KERNELS)
        for name in ("centers", "weights"):
            object.__setattr__(self, name, as_floats(name, getattr(self, name)))
        if (
            self.centers.ndim != 2
            or self.centers.shape[1] != len(self.inputs)
            or not self.n_neurons
        ):
            raise ValueError(
                f"centers must have shape (neurons, {len(self.inputs)}); got {self.centers.shape}."
            )
        if self.weights.shape[1:] != (self.n_neurons + 1,) or not self.weights.size:
            raise ValueError(
                f"weights must have shape (outputs, {self.n_neurons + 1}); "
                f"got {self.weights.shape}."
            )
        self._check_outputs()

    def __repr__(self) -> str:
        return f"RadialNetwork({self.shape}, {self.kernel})"

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_padded_centers"}

    @property
    def shape(self) -> str:
        return f"{len(self.inputs)}:{self.n_neurons}:{self.n_outputs}"

    @property
    def n_outputs(self) -> int:
        return len(self.weights)

    @property
    def n_neurons(self) -> int:
        return len(self.centers)

    @property
    def row_work(self) -> float:
        return float(self.n_neurons * (len(self.inputs) + 15 + self.n_outputs))

    def rescaled(self, factors: ArrayLike, offsets: ArrayLike = 0.0) -> Self:
        weights = self.weights * np.reshape(factors, (-1, 1))
        weights[:, -1] += offsets
        return self.with_weights(weights)

    def _project_outputs(self, spreading: np.ndarray, outputs: Scaling) -> Self:
        return replace(self, weights=spreading @ self.weights, outputs=outputs, flat=False)

    def feature_strengths(self) -> np.ndarray:
        return self.centers.var(axis=0)

    @cached_property
    def _padded_centers(self) -> np.ndarray:
        return np.ascontiguousarray(padded(self.centers, np.float64).T)

    def _compute_output_activations(
        self, X: np.ndarray, derived: np.ndarray, rows: np.ndarray
    ) -> np.ndarray:
        parts = np.array_split(rows, 1 + len(rows) // _BLOCK_ROWS)
        points = (
            padded(self.inputs.transform(X[part], derived[part]), np.float64) for part in parts
        )
        weights, bias = self.weights[:, :-1].T, self.weights[:, -1]
        sums = [
            weighted_responses(self.kernel, block, self._padded_centers, weights)
            for block in points
        ]
        return np.vstack(sums) + bias


def padded(points: np.ndarray, dtype: DTypeLike = np.float32) -> np.ndarray:
    """Return a copy with zeros added to make the features a multiple of four, as kernels need."""
    result = np.zeros((len(points), -(-points.shape[1] // 4) * 4), dtype)
    result[:, : points.shape[1]] = points
    return result


def weighted_responses(
    kernel: str, points: np.ndarray, centers: np.ndarray, weights: np.ndarray
) -> np.ndarray:
    """Return (points, outputs) for (features, neurons) centres and (neurons, outputs) weights."""
    stride = max(_BLOCK_PAIRS // centers.shape[1], 1)
    block = np.empty((min(stride, len(points)), centers.shape[1]), points.dtype)
    sums = np.empty((len(points), weights.shape[1]))
    with single_threaded_blas:
        for start in range(0, len(points), stride):
            part = points[start : start + stride]
            codes.fill_responses(KERNELS[kernel].code, part, centers, False, block[: len(part)])
            sums[start : start + stride] = block[: len(part)] @ weights
    return sums


def compute_responses(kernel: str, points: np.ndarray, centers: np.ndarray) -> np.ndarray:
    """Return the (points, centers) kernel matrix of two `padded` arrays."""
    responses = np.empty((len(points), len(centers)), points.dtype)
    codes.fill_responses(
        KERNELS[kernel].code, points, np.ascontiguousarray(centers.T), False, responses
    )
    return responses


def average_neighbors(kernel: str, points: np.ndarray, max_count: int) -> np.ndarray:
    """Return up to `max_count` centers, from which the rows of `points` cannot be recovered.

    Each is the mean of the `_NEIGHBOR_COUNT` points nearest to one of the first points. There are
    at most half as many centers as points, so the means cannot be solved for the points.
    """
    distinct = points[find_first_occurrences(points.astype(np.float64))]
    # If one column identifies most distinct points, equal points are one subject, whose mean would
    # reveal it. Otherwise they are a pattern of discrete values that many subjects share.
    value_counts = 1 + np.count_nonzero(np.diff(np.sort(distinct, axis=0), axis=0), axis=0)
    points = distinct if value_counts.max() > len(distinct) / 2 else points
    seeds = distinct[: min(max_count, max(len(points) // 2, 1))]
    count = min(_NEIGHBOR_COUNT, len(points))
    responses = compute_responses(kernel, seeds, points)
    neighbors = np.argpartition(responses, -count, axis=1)[:, -count:]
    return np.unique(points[np.sort(neighbors)].mean(axis=1), axis=0)


class RadialRegression:
    """Kernel ridge regression on fixed `centers` (the Nyström method), for any subset of rows.

    The features of all `points` and their normal equations are computed once. The solution for a
    fold subtracts the rows that it does not train on.
    """

    def __init__(
        self,
        kernel: str,
        points: np.ndarray,
        centers: np.ndarray,
        targets: np.ndarray,
        weights: np.ndarray,
        ridge: float,
    ) -> None:
        self.ridge = ridge
        self.features = np.ones((len(points), len(centers) + 1), np.float32)
        with single_threaded_blas:
            self.factor = _factorize(compute_responses(kernel, centers, centers), _CENTER_JITTER)
            responses = compute_responses(kernel, points, centers).T
            whitened = blas.strsm(1, self.factor, responses, lower=True, overwrite_b=True).T
            # The variance that the centers cannot represent acts as noise. Without it, a small
            # `ridge` would make the solution oscillate between the centers.
            residual_variances = np.maximum(1 - np.einsum("ij,ij->i", whitened, whitened), 0)
            weights = weights / (1 + _RESIDUAL_FRACTION * residual_variances * weights / ridge)
            self.root_weights = np.sqrt(weights, dtype=np.float32)[:, None]
            self.targets = self.root_weights * targets.astype(np.float32)
            # Centering removes the dominant eigenvalue, whose rounding error would exceed `ridge`.
            self.means = whitened.mean(axis=0)
            np.subtract(whitened, self.means, out=self.features[:, :-1])
            self.features *= self.root_weights
            self.gram = self.features.T @ self.features
            self.moments = self.features.T @ self.targets

    def solve_all(self) -> np.ndarray:
        """Return the `weights` of the `RadialNetwork` that is fitted to all rows."""
        with single_threaded_blas:
            solution = self._solve(self.gram, self.moments).astype(np.float64)
            weights = solve_triangular(self.factor, solution[:-1], trans="T", lower=True)
            return np.column_stack([weights.T, solution[-1] - self.means @ solution[:-1]])

    def predict_fold(self, train_indices: np.ndarray, validation_indices: np.ndarray) -> np.ndarray:
        """Return the outputs for `validation_indices` of the solution for `train_indices`."""
        excluded = np.setdiff1d(np.arange(len(self.features)), train_indices)
        features, targets = self.features[excluded], self.targets[excluded]
        with single_threaded_blas:
            solution = self._solve(
                self.gram - features.T @ features, self.moments - features.T @ targets
            )
            outputs = self.features[validation_indices] @ solution
        return outputs.astype(np.float64) / self.root_weights[validation_indices]

    def _solve(self, gram: np.ndarray, moments: np.ndarray) -> np.ndarray:
        # The last feature is the bias, which has next to no penalty.
        ridges = np.append(np.full(len(gram) - 1, self.ridge), 1e-6)
        return lapack.spotrs(_factorize(gram, ridges), moments, lower=True)[0]


def _factorize(matrix: np.ndarray, ridges: np.ndarray | float) -> np.ndarray:
    """Return the lower Cholesky factor of `matrix` plus `ridges`, increased until it exists."""
    while True:
        regularized = matrix.copy()
        regularized.flat[:: len(matrix) + 1] += ridges
        factor, status = lapack.spotrf(regularized.T, lower=True, overwrite_a=True)
        if not status:
            return factor
        ridges = 10 * ridges
