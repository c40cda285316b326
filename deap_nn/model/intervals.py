"""Prediction intervals, calibrated on out-of-fold errors.

An interval's width combines the noise at the row (noise.py) with the row's distance from the
training data (distance.py). Nothing here stores the value or the error of a single row.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from scipy.special import ndtri
from scipy.stats import logistic, rankdata

from deap_nn.model.distance import MIN_AVERAGED_ROWS, TrainingRegion
from deap_nn.model.noise import NoiseInputs, NoiseTerm, fit_noise_terms, sum_noise_terms
from deap_nn.networks import Features, Predictor, Targets
from deap_nn.networks.links import apply_link

# The logarithmic scale excludes negative targets, so it must be this much more likely to be chosen.
_MIN_LOG_LIKELIHOOD_GAIN = 3.0
# The asymmetry of an interval is shrunk towards 0 by a prior with the weight of this many rows.
_SKEW_PRIOR_ROWS = 100
_MAX_SKEW = 0.8
# Each stored quantile averages this fraction of the number of larger nonconformity scores.
_QUANTILE_BIN_FRACTION = 0.3
_MAX_EXPONENT = 50.0


class Rows(NamedTuple):
    """The inputs of the interval width. The last two fields have a column for each output."""

    features: np.ndarray
    predictions: np.ndarray
    disagreement: np.ndarray

    def select_output(self, output: int, rows: np.ndarray | slice = slice(None)) -> NoiseInputs:
        return {
            "features": self.features[rows],
            "prediction": self.predictions[rows, output, None],
            "disagreement": self.disagreement[rows, output, None],
        }


class ErrorScale(NamedTuple):
    """The scale on which errors are differences: that of `y`, or that of `log(y + offset)`."""

    logarithmic: bool = False
    offset: float = 0.0
    min_prediction: float = 0.0
    """On the logarithmic scale, a lower prediction is raised to this value."""

    def transform(self, y: np.ndarray) -> np.ndarray:
        return np.log(y + self.offset) if self.logarithmic else y

    def transform_predictions(self, predictions: np.ndarray) -> np.ndarray:
        if self.logarithmic:
            return self.transform(np.maximum(predictions, self.min_prediction))
        return predictions

    def compute_unit(self, predictions: np.ndarray) -> np.ndarray | float:
        """Return the derivative of the target with respect to this scale, at `predictions`."""
        return np.exp(self.transform_predictions(predictions)) if self.logarithmic else 1.0


@dataclass(frozen=True, eq=False)
class ErrorDistribution:
    """The distribution of one output's errors.

    On `scale`, a row's noise is `noise * exp(sum of terms)`. An error of z times that noise has the
    nonconformity score `max((shift - z) / below, (z - shift) / above)`.

    Attributes
    ----------
    scale : ErrorScale
    terms : tuple of NoiseTerm
    noise, shift, below, above : float
    target_std : float
        The target's standard deviation on `scale`.
    std_factor : float
        The ratio of an error's standard deviation to the noise.
    tail_probabilities, quantiles : ndarray
        The probabilities, in ascending order, that a nonconformity score exceeds each quantile.
    """

    scale: ErrorScale
    terms: tuple[NoiseTerm, ...]
    noise: float
    shift: float
    below: float
    above: float
    target_std: float
    std_factor: float
    tail_probabilities: np.ndarray
    quantiles: np.ndarray

    @classmethod
    def fit(
        cls, rows: Rows, features: Features, targets: Targets, output: int, groups: np.ndarray
    ) -> Self:
        """Fit to the errors of `rows`, which may be correlated within `groups`."""
        is_measured = targets.weights[:, output] > 0
        if not is_measured.any():
            std, one = float(targets.deviations[output]), np.ones(1)
            return cls(ErrorScale(), (), std, 0.0, 1.0, 1.0, std, 1.0, one / 3, one)
        y, weights = targets.values[is_measured, output], targets.weights[is_measured, output]
        inputs = rows.select_output(output, is_measured)
        predictions = inputs["prediction"][:, 0]
        groups = np.unique(groups[is_measured], return_inverse=True)[1]
        design_effects = _estimate_design_effects(rankdata(np.abs(y - predictions)), groups)
        # Scaled to sum to the effective number of independent rows.
        weights = weights * weights.sum() / (weights @ weights) / design_effects
        scale = _select_scale(y, predictions, weights)
        errors = scale.transform(y) - scale.transform_predictions(predictions)
        terms, log_noise = fit_noise_terms(inputs, features, errors, weights, design_effects)
        noise = float(np.average(np.abs(errors) / np.exp(log_noise), weights=weights)) or 1e-300
        z = errors / (noise * np.exp(log_noise))

        low, median, high = _compute_quantiles(z, weights, [0.05, 0.5, 0.95])
        shift = 0.0 if targets.loss.quantile in (None, 0.5) else float(median)
        skew = (high + low - 2 * shift) / (high - low + 1e-300) / (1 + _SKEW_PRIOR_ROWS / len(z))
        below, above = (1 + np.array([-1, 1]) * np.clip(skew, -_MAX_SKEW, _MAX_SKEW)).tolist()
        scores = np.maximum((shift - z) / below, (z - shift) / above)
        relative = (y - predictions) / scale.compute_unit(predictions) / noise / np.exp(log_noise)
        values = scale.transform(y)
        target_std = _compute_rms(values - np.average(values, weights=weights), weights)
        return cls(
            *(scale, terms, noise, shift, below, above, target_std),
            _compute_rms(relative, weights),
            *_summarize_scores(scores, weights, int(groups.max()) + 1),
        )

    def compute_std(self, inputs: NoiseInputs, extra_variance: np.ndarray) -> np.ndarray:
        """Return each error's standard deviation. `extra_variance` is relative to the target's."""
        extra = self.target_std * np.sqrt(extra_variance)
        unit = self.scale.compute_unit(inputs["prediction"][:, 0])
        return unit * np.hypot(self.std_factor * self._compute_noise(inputs), extra)

    def compute_interval(
        self, inputs: NoiseInputs, extra_variance: np.ndarray, coverage: float
    ) -> np.ndarray:
        """Return the (2, rows) lower and upper ends."""
        predictions, noise = inputs["prediction"][:, 0], self._compute_noise(inputs)
        extra = -ndtri((1 - coverage) / 2) * self.target_std * np.sqrt(extra_variance)
        radii = np.outer([self.below, self.above], self._compute_quantile(1 - coverage) * noise)
        down, up = np.hypot(radii, extra)
        shift = self.shift * noise
        if not self.scale.logarithmic:
            return predictions + shift + np.array([-down, up])
        # The extra variance raises the upper end linearly. Exponential growth would be useless.
        lower = (np.maximum(predictions, 0) + self.scale.offset) * _compute_exp(shift - down)
        upper = self.scale.compute_unit(predictions) * _compute_exp(shift + radii[1])
        return np.maximum(np.array([lower, upper * (1 + up - radii[1])]) - self.scale.offset, 0)

    def _compute_noise(self, inputs: NoiseInputs) -> np.ndarray:
        return self.noise * _compute_exp(sum_noise_terms(self.terms, inputs))

    def _compute_quantile(self, tail_probability: float) -> float:
        probabilities, quantiles = np.r_[self.tail_probabilities, 1], np.r_[self.quantiles, 0]
        # Beyond the observed errors, assume the heaviest power law tail of finite variance.
        factor = np.sqrt(max(probabilities[0] / tail_probability, 1))
        return float(factor * np.interp(tail_probability, probabilities, quantiles))


@dataclass(frozen=True, eq=False)
class IntervalModel:
    """Gives the standard deviation and the interval of each prediction of a regressor.

    Attributes
    ----------
    errors : tuple of ErrorDistribution
        One for each output.
    unseen_label_errors : dict
        From the index of a label column to the distributions for rows whose label in it is unseen.
    unknown_variances : ndarray of shape (columns,)
        What an unseen label or an unexpected missing value adds, relative to the target's variance.
    region : TrainingRegion
    disagreement_unit : ndarray of shape (outputs,)
        The `unit` of `compute_disagreement`.
    """

    errors: tuple[ErrorDistribution, ...]
    unseen_label_errors: Mapping[int, tuple[ErrorDistribution, ...]]
    unknown_variances: np.ndarray
    region: TrainingRegion
    disagreement_unit: np.ndarray

    def compute_std(self, rows: Rows, is_unknown: np.ndarray) -> np.ndarray:
        """Return (rows, outputs). `is_unknown` is the mask from `TableEncoder.find_unseen`."""
        std = np.zeros(rows.predictions.shape)
        for errors, mask, output, variance in self._iterate_distributions(rows, is_unknown):
            values = errors.compute_std(rows.select_output(output, mask), variance)
            std[mask, output] = np.maximum(std[mask, output], values)
        return std

    def compute_interval(self, rows: Rows, is_unknown: np.ndarray, coverage: float) -> np.ndarray:
        """Return the (2, rows, outputs) lower and upper ends."""
        lower, upper = (np.full(rows.predictions.shape, end) for end in (np.inf, -np.inf))
        for errors, mask, output, variance in self._iterate_distributions(rows, is_unknown):
            ends = errors.compute_interval(rows.select_output(output, mask), variance, coverage)
            lower[mask, output] = np.minimum(lower[mask, output], ends[0])
            upper[mask, output] = np.maximum(upper[mask, output], ends[1])
        return np.array([lower, upper])

    def _iterate_distributions(
        self, rows: Rows, is_unknown: np.ndarray
    ) -> Iterator[tuple[ErrorDistribution, np.ndarray | slice, int, np.ndarray]]:
        """Yield each distribution, the rows that it applies to, its output and extra variance."""
        distance_variance = self.region.compute_variance(rows.features)
        cases: list[tuple[Sequence[ErrorDistribution], np.ndarray | slice, list[int]]]
        cases = [(self.errors, slice(None), list(self.unseen_label_errors))]
        cases += [(errors, is_unknown[:, j], [j]) for j, errors in self.unseen_label_errors.items()]
        for distributions, mask, modeled_columns in cases:
            variances = self.unknown_variances.copy()
            variances[modeled_columns] = 0
            extra_variance = distance_variance[mask] + is_unknown[mask] @ variances
            for output, errors in enumerate(distributions):
                yield errors, mask, output, extra_variance


def compute_disagreement(
    pool: Sequence[Predictor], scores: np.ndarray, unit: np.ndarray
) -> np.ndarray:
    """Return the (rows, outputs) variance of the pool's predictions, in multiples of `unit`."""
    predictions = apply_link(scores, pool[0].link)
    covered = np.array([network.covered_outputs for network in pool])
    with np.errstate(over="ignore"):
        differences = np.clip((predictions - predictions[:, :1]) / unit, -1e100, 1e100)
    return differences.var(axis=1, where=covered | ~covered.any(axis=0))


def _estimate_design_effects(values: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Return each row's design effect: its group's size over the effective sample size."""
    counts, centered = np.bincount(groups), values - values.mean()
    products = (np.bincount(groups, centered) ** 2).sum() - centered @ centered
    variances = (counts[groups] - 1) @ centered**2
    correlation = np.clip(products / variances, 0, 1) if variances else 0.0
    return 1 + (counts[groups] - 1) * correlation


def _select_scale(y: np.ndarray, predictions: np.ndarray, weights: np.ndarray) -> ErrorScale:
    """Return the scale on which logistic errors of constant size have the higher likelihood."""
    positive = np.sort(y[y > 0])
    if y.min() < 0 or len(positive) < MIN_AVERAGED_ROWS or not np.ptp(y):
        return ErrorScale()
    if y.min() == 0:
        offset = positive[: max(len(positive) // 2, MIN_AVERAGED_ROWS)].mean()
        logarithmic = ErrorScale(True, offset=float(offset))
    else:
        minimum = positive[: max(len(positive) // 20, MIN_AVERAGED_ROWS)].mean()
        logarithmic = ErrorScale(True, min_prediction=float(minimum))

    def compute_likelihood(errors: np.ndarray) -> float:
        deviations = np.abs(errors - _compute_quantiles(errors, weights, [0.5]))
        size = np.average(deviations, weights=weights) / np.log(4) + 1e-300
        return weights @ (logistic.logpdf(deviations / size) - np.log(size))

    log_y = logarithmic.transform(y)
    gain = compute_likelihood(log_y - logarithmic.transform_predictions(predictions))
    gain -= weights @ log_y + compute_likelihood(y - predictions)
    return logarithmic if gain > _MIN_LOG_LIKELIHOOD_GAIN else ErrorScale()


def _summarize_scores(
    scores: np.ndarray, weights: np.ndarray, sample_size: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the tail probabilities and the means of bins of the sorted nonconformity scores."""
    order, starts = np.argsort(-scores, kind="stable"), [0]
    while True:
        start = starts[-1] + max(int(_QUANTILE_BIN_FRACTION * starts[-1]), MIN_AVERAGED_ROWS)
        if start > len(scores) - MIN_AVERAGED_ROWS:
            break
        starts.append(start)
    totals = np.add.reduceat(weights[order], starts)
    means = np.add.reduceat((weights * scores)[order], starts) / totals
    fractions = (np.cumsum(totals) - totals / 2) / totals.sum()
    # A new score exceeds the k-th largest of n with probability k / (n + 1).
    return (fractions * sample_size + 0.5) / (sample_size + 1), means


def _compute_quantiles(values: np.ndarray, weights: np.ndarray, levels: list[float]) -> np.ndarray:
    return np.quantile(values, levels, weights=weights, method="inverted_cdf")


def _compute_rms(values: np.ndarray, weights: np.ndarray) -> float:
    unit = np.abs(values).max() or 1.0
    return float(unit * np.sqrt(np.average((values / unit) ** 2, weights=weights)))


def _compute_exp(values: np.ndarray) -> np.ndarray:
    return np.exp(np.clip(values, -_MAX_EXPONENT, _MAX_EXPONENT))
