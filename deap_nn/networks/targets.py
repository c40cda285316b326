"""Training targets with their weights and loss, and the errors of scores against them."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, Self

import numpy as np
from numpy.typing import ArrayLike
from scipy import optimize

from deap_nn.networks.kernels.blas import single_threaded_blas
from deap_nn.networks.links import Link, apply_link, ignore_underflow, invert_link
from deap_nn.networks.losses import BINARY_LOG_LOSS, LOG_LOSS, SQUARED_ERROR, Loss, as_loss
from deap_nn.support.checks import as_floats, check_choice, check_finite

Task = Literal["regression", "classification", "multilabel"]

TASK_LOSSES: dict[Task, Loss] = {
    "regression": SQUARED_ERROR,
    "multilabel": BINARY_LOG_LOSS,
    "classification": LOG_LOSS,
}

# `best_offsets` bisects the interval of ±_MAX_OFFSET standardized units, _BISECTIONS times.
_MAX_OFFSET, _BISECTIONS = 8.0, 24
# An outlier lies more than this many median absolute deviations from the median.
_OUTLIER_DISTANCE = 8.0


@dataclass(frozen=True, eq=False)
class Targets:
    """A table's targets, in the form that all fitness functions and trainers read.

    *Scores* are a model's outputs before the link function. Standardized scores are `(scores -
    center) / spread`.

    Attributes
    ----------
    values : ndarray of shape (rows, outputs)
        Raw numbers, or 0 and 1 for each class or label. Missing values equal the column's mean.
    weights : ndarray of shape (rows, outputs)
        Each value's weight: 0 if it is missing, and 1 on average over the observed values.
    loss : Loss
    center, spread : ndarray of shape (outputs,)
        The weighted mean and standard deviation of numbers (1 if constant); outliers are clipped
        first, except under squared error. Under the log link, the mean's logarithm and 1. For
        classes, 0 and 1.
    flat : bool
        Whether `y` was a numeric or binary vector, in which case predictions are a vector too.
    """

    values: np.ndarray
    weights: np.ndarray
    loss: Loss
    center: np.ndarray
    spread: np.ndarray
    flat: bool

    @classmethod
    @ignore_underflow
    def of(
        cls,
        y: ArrayLike | Targets,
        n_rows: int,
        task: Task = "regression",
        sample_weight: ArrayLike | None = None,
        loss: str | Loss | None = None,
    ) -> Targets:
        """Validate and convert `y`. A `Targets` is returned unchanged.

        Classes may be any labels, and get one output each, in sorted order. In a numeric matrix,
        NaN marks a missing value.
        """
        if isinstance(y, Targets):
            _check_shape(y.values, n_rows, 2)
            return y
        default_loss = TASK_LOSSES[check_choice("task", task, TASK_LOSSES)]
        loss = default_loss if loss is None else as_loss(loss)
        if loss.numeric and not default_loss.numeric:
            raise ValueError(f"loss={loss.name!r} is for regression, not for task={task!r}.")
        values = _encode_one_hot(y, n_rows) if loss.exclusive else as_floats("y", y)
        _check_shape(values, n_rows, 2)
        flat = values.ndim == 1
        values = values.reshape(n_rows, -1)
        is_observed = ~np.isnan(values) | np.isnan(values).all(axis=1, keepdims=True)
        values = np.where(is_observed, values, 0.0)
        check_finite("y", values[:, 0] if flat else values)
        weights = is_observed * check_sample_weight(sample_weight, n_rows)[:, None]
        if not weights.any(axis=0).all():
            raise ValueError(f"y has no observed value in column {weights.any(axis=0).argmin()}.")
        for column, has_weight in zip(values.T, weights.T > 0, strict=True):
            loss.check_targets(column[has_weight])
        weights /= weights[weights > 0].mean()
        is_robust = loss.additive and not loss.quadratic
        clipped = _clip_outliers(values, weights) if is_robust else values
        mean, std = compute_weighted_moments(clipped, weights)
        values = np.where(is_observed, values, mean)
        center = invert_link(mean, loss.link) if loss.numeric else np.zeros_like(mean)
        spread = std if loss.additive else np.ones_like(mean)
        return cls(values, weights, loss, center, spread, flat)

    def __len__(self) -> int:
        return len(self.values)

    @property
    def link(self) -> Link:
        return self.loss.link

    @property
    def n_outputs(self) -> int:
        return int(self.values.shape[1])

    @property
    def total_weight(self) -> float:
        """The divisor that turns the summed loss into a mean. A one-hot row counts once."""
        return max(
            float(self.weights.sum()) / (self.n_outputs if self.loss.exclusive else 1), 1e-300
        )

    @property
    def deviations(self) -> np.ndarray:
        """The standard deviation of each output's values, under any link."""
        if self.loss.additive:
            return self.spread
        return compute_weighted_moments(self.values, self.weights + 1e-300)[1]

    @cached_property
    def standard_values(self) -> np.ndarray:
        """`values` in the standardized units that the loss expects."""
        if self.loss.multiplicative:
            return self.values * np.exp(-self.center)
        return self.standardize_scores(self.values)

    def standardize_scores(self, scores: np.ndarray) -> np.ndarray:
        return (scores.reshape(self.values.shape) - self.center) / self.spread

    def standardised(self) -> Self:
        """Return these targets for scores that are already standardized."""
        zeros = np.zeros_like(self.center)
        return replace(self, values=self.standard_values, center=zeros, spread=zeros + 1)

    def take(self, rows: np.ndarray) -> Self:
        """Select `rows`. `center` and `spread` are unchanged, so errors remain comparable."""
        if len(rows) == len(self) and np.array_equal(rows, np.arange(len(self))):
            return self
        return replace(self, values=self.values[rows], weights=self.weights[rows])

    def output(self, index: int) -> Self:
        """Return the targets of the regression output `index`."""
        fields = {
            name: getattr(self, name)[..., [index]]
            for name in ("values", "weights", "center", "spread")
        }
        fields["weights"] /= fields["weights"][fields["weights"] > 0].mean()
        return replace(self, flat=True, **fields)

    @property
    def base_scores(self) -> np.ndarray:
        """The (outputs,) scores that predict the class or label frequencies; 0 for regression."""
        counts, totals = (self.values * self.weights).sum(axis=0), self.weights.sum(axis=0)
        if self.loss.numeric:
            return np.zeros_like(counts)
        scores = invert_link((counts + 0.5) / (totals + 1), self.link)
        return scores - scores.mean() if self.loss.exclusive else scores

    @ignore_underflow
    def row_losses(self, scores: np.ndarray) -> np.ndarray:
        """Return each row's weighted loss, summed over the outputs."""
        losses = self.loss.excess(self.standardize_scores(scores), self.standard_values)
        return np.einsum("rk,rk->r", losses, self.weights)

    def error(self, scores: np.ndarray) -> float:
        """Return the mean loss; for squared error, the RMSE over the standard deviation."""
        return float(self.loss.error(self.row_losses(scores).sum() / self.total_weight))

    @ignore_underflow
    def derivatives(self, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the weighted elementwise gradient and curvature; see `Loss.derivatives`."""
        scores = self.standardize_scores(scores)
        gradients, curvatures = self.loss.derivatives(scores, self.standard_values)
        return self.weights * gradients, self.weights * curvatures

    @ignore_underflow
    def normal_equations(
        self, jacobian: np.ndarray, scores: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the Gauss-Newton matrix and the gradient of the summed loss.

        `jacobian` is the (parameters, rows, outputs) derivative of the standardized scores.
        """
        gradients, curvatures = self.derivatives(scores)
        with single_threaded_blas:
            gradient = jacobian.reshape(len(jacobian), -1) @ gradients.ravel()
            if self.loss.exclusive:
                probabilities = curvatures / np.maximum(
                    curvatures.sum(axis=1, keepdims=True), 1e-300
                )
                jacobian = jacobian - np.einsum("prk,rk->pr", jacobian, probabilities)[:, :, None]
            scaled = (jacobian * np.sqrt(curvatures)).reshape(len(jacobian), -1)
            return scaled @ scaled.T, gradient

    def calibration(self, scores: np.ndarray) -> tuple[float, np.ndarray]:
        """Return the factor and offsets that calibrate class scores; 1 and 0 for regression.

        This is temperature scaling around `base_scores`, so uninformative scores are mapped to the
        class frequencies.
        """
        base = self.base_scores
        factor = self.best_sharpness(scores - base, base)
        return factor, (1 - factor) * base

    def best_sharpness(self, scores: np.ndarray, base: np.ndarray | float = 0.0) -> float:
        """Return the inverse temperature that best calibrates class scores; 1 for regression."""
        if self.loss.numeric or not np.isfinite(scores).all():
            return 1.0

        def compute_objective(log_factor: float) -> float:
            # The penalty keeps the factor finite when all rows are classified correctly.
            penalty = max(log_factor, 0) ** 2 / len(self)
            return self.error(base + scores * np.exp(log_factor)) + penalty

        search = optimize.minimize_scalar(
            compute_objective, bounds=(-6, 2), options={"xatol": 0.02}
        )
        return float(np.exp(search.x))

    @ignore_underflow
    def class_offsets(self, scores: np.ndarray) -> np.ndarray:
        """Return score offsets that match mean probabilities to the weighted class frequencies."""
        offsets = np.zeros(self.n_outputs)
        for _ in range(_BISECTIONS):
            predicted = replace(self, values=apply_link(scores + offsets, self.link))
            offsets += self.base_scores - predicted.base_scores
        return offsets

    def best_offsets(self, compute_scores: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        """Return, for each numeric output, the offset at which the loss's gradients sum to zero.

        `compute_scores(offsets)` must increase with the offsets. For squared error, the resulting
        predictions sum to the observed total.
        """
        offsets, step = np.zeros(self.n_outputs), _MAX_OFFSET
        for _ in range(_BISECTIONS):
            step /= 2
            offsets -= step * np.sign(self.derivatives(compute_scores(offsets))[0].sum(axis=0))
        return offsets


def compute_weighted_moments(
    values: np.ndarray, weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return each column's weighted mean and standard deviation, which is 1 if it is constant."""
    fractions = weights / weights.sum(axis=0)
    has_weight = np.broadcast_to(weights > 0, values.shape)
    low = values.min(axis=0, where=has_weight, initial=np.inf)
    span = values.max(axis=0, where=has_weight, initial=-np.inf) - low
    # Dividing by `span` prevents overflow and underflow of the squares.
    normalized = np.where(has_weight, values - low, 0.0) / np.where(span > 0, span, 1.0)
    mean = (fractions * normalized).sum(axis=0)
    std = span * np.sqrt((fractions * (normalized - mean) ** 2).sum(axis=0))
    return low + span * mean, np.where(std > 0, std, 1.0)


def _clip_outliers(values: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return `values` with outliers clipped, so that they do not dominate the variance."""
    clipped = values.copy()
    for column, has_weight in zip(clipped.T, weights.T > 0, strict=True):
        median = np.median(column[has_weight])
        distances = np.abs(column[has_weight] - median)
        if distances.any():
            # Exclude ties at the median, which would give a deviation of 0 for zero-inflated
            # counts.
            max_distance = _OUTLIER_DISTANCE * np.median(distances[distances > 0])
            np.clip(column, median - max_distance, median + max_distance, out=column)
    return clipped


def check_sample_weight(sample_weight: ArrayLike | None, n_rows: int) -> np.ndarray:
    """Validate `sample_weight`, and return it as a vector. None gives ones."""
    if sample_weight is None:
        return np.ones(n_rows)
    weights = as_floats("sample_weight", sample_weight)
    if weights.ndim == 0:
        weights = np.full(n_rows, weights)
    if weights.shape != (n_rows,):
        raise ValueError(f"sample_weight must have shape ({n_rows},); got {weights.shape}.")
    check_finite("sample_weight", weights)
    if (weights < 0).any() or not weights.any():
        raise ValueError("sample_weight must not be negative, and not all weights may be zero.")
    return weights


def _encode_one_hot(y: ArrayLike, n_rows: int) -> np.ndarray:
    labels = np.asarray(y)
    _check_shape(labels, n_rows, 1)
    if labels.dtype.kind == "f":
        check_finite("y", labels)
    classes, codes = np.unique(labels, return_inverse=True)
    return (codes[:, None] == np.arange(len(classes))).astype(np.float64)


def _check_shape(y: np.ndarray, n_rows: int, max_ndim: int) -> None:
    if not 1 <= y.ndim <= max_ndim or len(y) != n_rows or y.size == 0:
        allowed = f"({n_rows},)" + (f" or ({n_rows}, outputs)" if max_ndim > 1 else "")
        raise ValueError(f"y must have shape {allowed}, to match the inputs; got {y.shape}.")
