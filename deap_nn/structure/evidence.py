"""The marginal likelihood (evidence) of a radial-basis kernel, which takes about a millisecond.

It is that of the Gaussian process with this kernel. It needs no validation rows, and is far less
noisy than their error. Blocks of rows count as independent, so the cost is linear in the rows.
"""

from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack

from deap_nn.networks import Scaling, Targets
from deap_nn.networks.kernels.blas import single_threaded_blas
from deap_nn.networks.kernels.radial import compute_block_evidence
from deap_nn.networks.radial import KERNELS, padded
from deap_nn.structure.input_transforms import InputTransformCache
from deap_nn.support.rows import find_first_occurrences

WIDTHS = tuple(2.0 ** np.arange(-4, 6))
"""The grid of kernel widths, as multiples of the mean distance between two rows."""
NOISES = tuple(2.0 ** np.arange(-12, 7))
"""The grid of ratios of the noise variance to the signal variance."""

_KERNEL_TRANSFORMS = {"city-block": "ranks", "laplace": "curved", "gaussian": "ranks"}
# A smaller ridge is indistinguishable from rounding error in float32.
_MIN_RIDGE = 3e-5
_MIN_CLASS_VARIANCE = 0.02
_MAX_STANDARDIZED_TARGET = 4.0


class RadialShape(NamedTuple):
    """The hyperparameters of a radial-basis network."""

    kernel: str
    width: float
    noise: float
    scales: np.ndarray
    """The factor for each usable column; 0 excludes it."""

    @property
    def ridge(self) -> float:
        # A wide kernel is nearly constant over the rows, so its signal has a small variance.
        return self.noise * -float(np.expm1(-1 / self.width)) + _MIN_RIDGE


class Evidence:
    """Scores a `RadialShape` on a sample of up to `max_rows` distinct rows."""

    def __init__(
        self,
        transforms: InputTransformCache,
        targets: Targets,
        max_rows: int,
        seed: int,
        block_rows: int = 256,
        balance_classes: bool = False,
    ) -> None:
        self.transforms, weights = transforms, targets.weights.mean(axis=1)
        rng = np.random.default_rng(seed)
        rows = rng.permutation(np.flatnonzero(weights))
        if balance_classes and targets.loss.exclusive and len(rows) > max_rows:
            # Sample each row in inverse proportion to the square root of its class's frequency.
            frequencies = targets.values[rows] @ targets.values[rows].mean(axis=0)
            keys = rng.exponential(np.sqrt(frequencies))
            rows = rows[keys <= np.partition(keys, max_rows)[max_rows]]
        rows = rows[: 4 * max_rows]
        # Duplicates in the sample would make the targets appear free of noise.
        groups = transforms.get_duplicate_groups(targets)
        if groups is None:
            rows = rows[find_first_occurrences(transforms.features.X[rows], targets.values[rows])]
        else:
            rows = rows[np.sort(np.unique(groups[rows], return_index=True)[1])]
        rows = rows[:max_rows]
        self.rows, self.row_weights = rows, weights[rows] / weights[rows].mean()
        self.blocks = np.array_split(np.arange(len(rows)), -(-len(rows) // block_rows))
        values = targets.standard_values[rows]
        if targets.loss.additive and not targets.loss.quadratic:
            # The evidence uses squared errors, but such a loss was chosen to be robust to outliers.
            values = np.clip(values, -_MAX_STANDARDIZED_TARGET, _MAX_STANDARDIZED_TARGET)
        values = values - np.average(values, axis=0, weights=self.row_weights)
        if not targets.loss.numeric:
            # Log loss gives a rare class more weight than its small variance would.
            values = values / np.sqrt(values.var(axis=0) + _MIN_CLASS_VARIANCE)
        # With two classes, the first indicator column is redundant.
        values = values[:, int(targets.loss.exclusive and targets.n_outputs == 2) :]
        self.targets = (values / (np.sqrt((values**2).mean()) or 1.0)).astype(np.float32)
        self.free_output_count = max(targets.n_outputs - targets.loss.exclusive, 1)
        self._points: dict[str, tuple[np.ndarray, dict[int, np.ndarray]]] = {}

    def get_points(self, kernel: str) -> tuple[np.ndarray, np.ndarray]:
        """Return the sample's (rows, usable columns), and each column's mean term in a distance."""
        transform, transforms = _KERNEL_TRANSFORMS[kernel], self.transforms
        if transform not in self._points:
            scaling = transforms.get_scaling(transform)
            derived = transforms.compute_derived(scaling)[self.rows]
            points = scaling.transform(transforms.features.X[self.rows], derived)
            points = points[:, np.argsort(transforms.get_usable_indices(transform))]
            points = points.astype(np.float32)
            differences = np.abs(np.vstack([points - np.roll(points, k, axis=0) for k in (1, 2)]))
            mean_terms = {power: (differences**power).mean(axis=0) for power in (1, 2)}
            self._points[transform] = points, mean_terms
        points, mean_terms = self._points[transform]
        return points, mean_terms[KERNELS[kernel].power]

    def create_scaling(self, shape: RadialShape) -> Scaling:
        """Return the input scaling of the network that has `shape`."""
        transform = _KERNEL_TRANSFORMS[shape.kernel]
        return self.transforms.get_scaling(transform, self._compute_factors(shape))

    def compute_cost(self, shape: RadialShape, residuals: np.ndarray | None = None) -> float:
        """Return the negative log evidence plus a constant, and fill leave-one-out `residuals`."""
        columns, code = np.flatnonzero(shape.scales), KERNELS[shape.kernel].code
        factors = self._compute_factors(shape)[columns].astype(np.float32)
        points = padded(self.get_points(shape.kernel)[0][:, columns] * factors)
        ridges = (shape.ridge / self.row_weights).astype(np.float32)
        half_log_determinant, squared_norm, status = 0.0, 1e-9, np.zeros(1, np.int32)
        with single_threaded_blas:
            for block in self.blocks:
                rows = slice(block[0], block[-1] + 1)
                targets = np.ascontiguousarray(self.targets[rows].T)
                gram, solution = np.empty((len(block),) * 2, np.float32), np.empty_like(targets)
                centers = np.ascontiguousarray(points[rows].T)
                terms = compute_block_evidence(
                    code, points[rows], centers, ridges[rows], targets, gram, solution, status
                )
                half_log_determinant += terms[0]
                squared_norm += terms[1]
                if residuals is not None and not status[0]:
                    inverse = np.tril(lapack.strtri(np.tril(gram.T), lower=True)[0])
                    residuals[rows] = solution.T / (inverse**2).sum(axis=0)[:, None]
        # The signal variance takes its maximum-likelihood value, squared_norm / row_count.
        row_count = len(self.rows)
        data_term = row_count / 2 * float(np.log(squared_norm / row_count))
        return self.free_output_count * (half_log_determinant + data_term)

    def tune_shape(self, kernel: str, scales: np.ndarray) -> RadialShape:
        """Return the shape with the best width and noise, by a pattern search on their grid."""
        costs: dict[tuple[int, int], float] = {}

        def create_shape(indices: tuple[int, int]) -> RadialShape:
            return RadialShape(kernel, WIDTHS[indices[0]], NOISES[indices[1]], scales)

        best, step = (WIDTHS.index(1.0), NOISES.index(0.25)), 2
        while step:
            moves = [(0, 0), (0, 2 * step - 1), (0, 1 - 2 * step), (step, 0), (-step, 0)]
            for indices in [(best[0] + width, best[1] + noise) for width, noise in moves]:
                is_on_grid = 0 <= indices[0] < len(WIDTHS) and 0 <= indices[1] < len(NOISES)
                if is_on_grid and indices not in costs:
                    costs[indices] = self.compute_cost(create_shape(indices))
            previous_best, best = best, min(costs, key=costs.__getitem__)
            step -= best == previous_best
        return create_shape(best)

    def _compute_factors(self, shape: RadialShape) -> np.ndarray:
        """Return `shape.scales`, normalized so that the mean distance is `1 / shape.width`."""
        power, root, _ = KERNELS[shape.kernel]
        mean_sum = float(shape.scales**power @ self.get_points(shape.kernel)[1]) or 1.0
        return shape.scales / (mean_sum * shape.width ** (1 / root)) ** (1 / power)
