"""Unsupervised derived inputs: rank transforms and PCA whitening."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from scipy import linalg

from deap_nn.networks.features import DerivedInput
from deap_nn.networks.kernels.blas import single_threaded_blas
from deap_nn.networks.kernels.forward import CENTER, HIGH, LOW, SCALE
from deap_nn.networks.scaling import Scaling, subsample_rows
from deap_nn.support.array_functions import interpolate

_RANK_LEVELS = np.linspace(0, 1, 33)
_MAX_COMPONENTS = 32
# Singular values below this fraction of the largest one are rounding error.
_MIN_SINGULAR_VALUE_RATIO = 1e-5
_NOISE_MARGIN = 1.8


def _fit_quantile_curves(
    X: np.ndarray, levels: np.ndarray, heights: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return knots and heights for `interpolate`, which map each column's quantiles to `heights`.

    Quantiles that are equal up to rounding get the mean of their heights.
    """
    knots = np.quantile(subsample_rows(X), levels, axis=0, method="nearest").T
    iqr = np.diff(np.quantile(knots, [0.25, 0.75], axis=1), axis=0).T
    starts = np.diff(knots, axis=1, prepend=-np.inf) > 1e-9 * iqr
    ties = starts.ravel().cumsum() - 1
    means = np.bincount(ties, np.tile(heights, len(knots))) / np.bincount(ties)
    return knots[starts][ties].reshape(knots.shape), means[ties].reshape(knots.shape)


@dataclass(frozen=True, eq=False)
class Ranks(DerivedInput):
    """Each column's approximate rank among the training rows, from 0 to 1.

    Attributes
    ----------
    read : ndarray of int, shape (width,)
        The indices of the input columns.
    knots, heights : ndarray of shape (width, knots)
        As for `interpolate`.
    """

    elementwise = True
    read: np.ndarray
    knots: np.ndarray
    heights: np.ndarray

    @classmethod
    def fit(cls, X: np.ndarray, columns: np.ndarray) -> Self:
        sample = subsample_rows(X)[:, columns]
        return cls(columns, *_fit_quantile_curves(sample, _RANK_LEVELS, _RANK_LEVELS))

    @property
    def width(self) -> int:
        return len(self.read)

    @property
    def columns(self) -> tuple[int, ...]:
        return tuple(self.read.tolist())

    def compute(self, X: Any) -> Any:
        return interpolate(X[:, self.read], self.knots, self.heights)

    def describe(self, names: Sequence[str]) -> str:
        return f"ranks of {self.width} columns"

    def column_names(self, names: Sequence[str]) -> list[str]:
        return [f"rank({names[j]})" for j in self.read]


@dataclass(frozen=True, eq=False)
class Whitening(DerivedInput):
    """The leading principal components of some columns, each with unit variance.

    In collinear columns, such as spectra, the signal often lies in low-variance directions.
    Gradient descent converges slowly in those, and weight decay suppresses them.

    Attributes
    ----------
    read : ndarray of int, shape (columns,)
    low, high, center : ndarray of shape (columns,)
        Each column is clipped to `low` and `high`, and `center` is subtracted.
    matrix : ndarray of shape (columns, width)
    """

    read: np.ndarray
    low: np.ndarray
    high: np.ndarray
    center: np.ndarray
    matrix: np.ndarray

    @classmethod
    def fit(cls, X: np.ndarray, columns: np.ndarray) -> Self:
        sample = subsample_rows(X, 1024)[:, columns]
        scaling = Scaling.standard(sample)
        with single_threaded_blas:
            _, singular_values, directions = linalg.svd(
                scaling.transform(sample), full_matrices=False
            )
        max_count = min(_MAX_COMPONENTS, len(sample) // 4)
        # Measurement noise produces a long tail of nearly equal singular values.
        noise_floor = (
            _NOISE_MARGIN * singular_values[max_count] if max_count < len(singular_values) else 0.0
        )
        threshold = max(noise_floor, _MIN_SINGULAR_VALUE_RATIO * singular_values[0])
        count = max(np.count_nonzero(singular_values > threshold), 1)
        low, high, center, scale = scaling.table[:, [LOW, HIGH, CENTER, SCALE]].T
        matrix = (
            directions[:count].T * len(sample) ** 0.5 / np.maximum(singular_values[:count], 1e-300)
        )
        return cls(columns, low.copy(), high.copy(), center.copy(), scale[:, None] * matrix)

    @property
    def width(self) -> int:
        return int(self.matrix.shape[1])

    @property
    def columns(self) -> tuple[int, ...]:
        return tuple(self.read.tolist())

    def compute(self, X: Any) -> Any:
        with single_threaded_blas:
            return (np.clip(X[:, self.read], self.low, self.high) - self.center) @ self.matrix

    def describe(self, names: Sequence[str]) -> str:
        return f"principal components of {len(self.read)} columns"

    def column_names(self, names: Sequence[str]) -> list[str]:
        return [f"component {k + 1}" for k in range(self.width)]
