"""The residuals of a model under any loss, against which candidate inputs are scored."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from deap_nn.networks import Targets

_PRIOR_ROW_COUNTS = (0.1, 0.5, 2.0, 6.0, 20.0)


@dataclass(frozen=True, eq=False)
class Residuals:
    """The weighted derivatives of the loss at a model's out-of-fold scores.

    Attributes
    ----------
    negative_gradients : ndarray of shape (rows, outputs)
        For squared error, the ordinary residuals. Two exclusive classes have one column.
    curvatures : ndarray of shape (rows, outputs)
        The Newton step of a set of rows is its summed negative gradient over its summed curvature.
    """

    negative_gradients: np.ndarray
    curvatures: np.ndarray

    @classmethod
    def from_scores(cls, targets: Targets, scores: np.ndarray | None = None) -> Self:
        """Return centered residuals at `scores`, by default the best constant. NaN has weight 0."""
        constant = np.broadcast_to(targets.center + targets.base_scores, targets.values.shape)
        scores = constant if scores is None else scores.reshape(constant.shape)
        is_finite = np.isfinite(scores)
        gradients, curvatures = targets.derivatives(np.where(is_finite, scores, constant))
        if targets.loss.exclusive:
            curvatures = curvatures * (1 - curvatures / np.maximum(targets.weights, 1e-300))
        elif not targets.loss.predicts_mean:
            # The surrogate curvature of a nonsmooth loss can be huge for individual rows.
            curvatures = targets.weights
        outputs = slice(int(targets.loss.exclusive and targets.n_outputs == 2), None)
        gradients, curvatures = (
            array[:, outputs] for array in (gradients * is_finite, curvatures * is_finite)
        )
        mean_step = -gradients.sum(axis=0) / (curvatures.sum(axis=0) + 1e-300)
        return cls(-gradients, curvatures).apply_steps(mean_step)

    def __len__(self) -> int:
        return len(self.curvatures)

    def take(self, rows: np.ndarray) -> Self:
        return type(self)(self.negative_gradients[rows], self.curvatures[rows])

    def apply_steps(self, steps: np.ndarray) -> Self:
        """Return the residuals, to first order, after `steps` are added to the scores."""
        return replace(self, negative_gradients=self.negative_gradients - self.curvatures * steps)

    @cached_property
    def sum_of_squares(self) -> float:
        return float((self.negative_gradients**2).sum())

    @cached_property
    def moments(self) -> np.ndarray:
        """The (rows, 2 * outputs) negative gradients, followed by estimates of their variances.

        A variance is the mean of two estimates. The one from the curvature is not robust to
        outliers, and the squared gradient understates strong effects.
        """
        squares = self.negative_gradients**2
        dispersion = squares.sum(axis=0) / (self.curvatures.sum(axis=0) + 1e-300)
        return np.hstack([self.negative_gradients, (dispersion * self.curvatures + squares) / 2])

    def compute_prior_curvature(self, row_count: float) -> np.ndarray:
        """Return the total curvature of `row_count` average rows, for each output."""
        return row_count * self.curvatures.mean(axis=0) + 1e-300

    def compute_steps(self, codes: np.ndarray, prior_row_count: float) -> np.ndarray:
        """Return for each row the regularized Newton step of all rows with equal `codes`."""
        curvatures = sum_by(codes, self.curvatures) + self.compute_prior_curvature(prior_row_count)
        return (sum_by(codes, self.negative_gradients) / curvatures)[codes]

    def compute_leave_one_out_steps(self, codes: np.ndarray, prior_row_count: float) -> np.ndarray:
        """Return `compute_steps` with each row excluded from the estimate of its step."""
        gradient_sums = sum_by(codes, self.negative_gradients)[codes] - self.negative_gradients
        curvatures = np.maximum(sum_by(codes, self.curvatures)[codes] - self.curvatures, 0)
        return gradient_sums / (curvatures + self.compute_prior_curvature(prior_row_count))

    def select_prior_row_count(self, codes: np.ndarray) -> float:
        """Return the one of `_PRIOR_ROW_COUNTS` with the lowest leave-one-out loss."""

        def compute_loss(prior_row_count: float) -> float:
            steps = self.compute_leave_one_out_steps(codes, prior_row_count)
            return float((steps * (self.curvatures * steps / 2 - self.negative_gradients)).sum())

        return min(_PRIOR_ROW_COUNTS, key=compute_loss)


def sum_by(codes: np.ndarray, values: np.ndarray, min_length: int = 0) -> np.ndarray:
    """Return `np.bincount(codes, column, min_length)` for each column of `values`."""
    return np.column_stack([np.bincount(codes, column, min_length) for column in values.T])
