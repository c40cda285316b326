"""Regression of the size of out-of-fold errors on features, predictions and pool disagreement.

The logarithm of the mean absolute error is a sum of one-dimensional curves. Each curve has a
Gaussian prior, and is included only if it increases the marginal likelihood, so homoscedastic
errors give a constant.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse, stats

from deap_nn.inputs.lookups import compute_key_values
from deap_nn.model.distance import MIN_AVERAGED_ROWS
from deap_nn.networks import Features

type NoiseInputs = Mapping[str, np.ndarray]
"""A matrix for each of `SOURCES` but the last. Only "features" has several columns."""

SOURCES = ("features", "prediction", "disagreement", "preceding_terms")

_MAX_CANDIDATE_FEATURES = 32
_MAX_TERMS = 8
_MAX_BINS = 32
_ROWS_PER_BIN = 10
_PRIOR_VARIANCES = np.array([0.01, 0.04, 0.16, 0.64, 2.56])
# An error counts as at most this many times its expected size, which bounds an outlier's influence.
_MAX_ERROR_RATIO = 5.0
_BACKFITTING_SWEEPS = 5
# Above this mean leverage, the sum of the terms reflects each row's own error, so that a curve of
# the sum would overfit.
_MAX_LEVERAGE = 0.08


class NoiseTerm(NamedTuple):
    """A factor of the noise, whose square is linear between `knots`.

    Its argument is one column of `source`, or the index, from 1, of a one-hot encoded label.
    """

    source: str
    columns: tuple[int, ...]
    knots: np.ndarray
    heights: np.ndarray
    """The logarithm of the factor at each knot."""

    def evaluate(self, inputs: NoiseInputs) -> np.ndarray:
        """Return the logarithm of the factor for each row."""
        values = compute_key_values(self.columns, inputs[self.source])
        return np.log(np.interp(values, self.knots, np.exp(2 * self.heights))) / 2


@dataclass(frozen=True, eq=False)
class _Candidate:
    """A term before fitting. Its heights are `basis @ coefficients`, with independent priors."""

    source: str
    columns: tuple[int, ...]
    knots: np.ndarray
    bins: np.ndarray
    """The index of each row's knot."""
    basis: Any
    """Its columns are orthogonal under the row weights."""
    information: np.ndarray
    """The weighted sum of squares of each column of `basis`, over the rows."""
    log_prior_odds: float

    def project(self, values: np.ndarray) -> np.ndarray:
        return self.basis.T @ np.bincount(self.bins, values, len(self.knots))


def _create_candidates(
    inputs: NoiseInputs, features: Features, errors: np.ndarray, weights: np.ndarray
) -> list[_Candidate]:
    """Return a candidate for the prediction, the disagreement, each label and the best numbers."""
    X, roles = inputs["features"], features.roles
    is_one_hot = roles == "label"
    labels: list[tuple[int, ...]] = [
        (column,) for column in np.flatnonzero(roles == "code").tolist()
    ]
    for source in np.unique(features.sources[is_one_hot]):
        labels.append(tuple(np.flatnonzero(is_one_hot & (features.sources == source)).tolist()))
    numbers = np.flatnonzero(~is_one_hot & (roles != "code"))
    log_prior_odds = -float(np.log(1 + len(labels) + len(numbers)))
    if len(numbers) > _MAX_CANDIDATE_FEATURES:
        numbers = numbers[_screen_columns(X[:, numbers], errors)]
    return [
        *(_create_curve(source, 0, inputs, weights, 0.0) for source in SOURCES[1:3]),
        *(_create_curve("features", j, inputs, weights, log_prior_odds) for j in numbers.tolist()),
        *(_create_label_effects(columns, X, weights, log_prior_odds) for columns in labels),
    ]


def sum_noise_terms(terms: Sequence[NoiseTerm], inputs: NoiseInputs) -> np.ndarray:
    """Return the logarithm of each row's noise, up to a constant."""
    total = np.zeros(len(inputs["features"]))
    for term in terms:
        total = total + term.evaluate({**inputs, "preceding_terms": total[:, None]})
    return total


def fit_noise_terms(
    inputs: NoiseInputs,
    features: Features,
    errors: np.ndarray,
    weights: np.ndarray,
    design_effects: np.ndarray,
) -> tuple[tuple[NoiseTerm, ...], np.ndarray]:
    """Select and fit terms. Also return each row's approximate sum, had it been left out.

    `design_effects` is the factor by which the row's correlated neighbors add to its influence.
    """
    candidates = _create_candidates(inputs, features, errors, weights)
    terms, total, leverage = _fit_additive_terms(
        candidates, inputs, errors, weights, design_effects
    )
    if len(terms) < 2 or leverage > _MAX_LEVERAGE:
        return terms, total
    # A curve of the sum captures noise that is high only where several conditions coincide.
    inputs = {"preceding_terms": sum_noise_terms(terms, inputs)[:, None]}
    candidates = [_create_curve("preceding_terms", 0, inputs, weights, 0.0)]
    last_terms, change, _ = _fit_additive_terms(
        candidates, inputs, errors / np.exp(total), weights, design_effects
    )
    return terms + last_terms, total + change


def _fit_additive_terms(
    candidates: Sequence[_Candidate],
    inputs: NoiseInputs,
    errors: np.ndarray,
    weights: np.ndarray,
    design_effects: np.ndarray,
) -> tuple[tuple[NoiseTerm, ...], np.ndarray, float]:
    """Run forward selection and backfitting. The third result is the rows' mean leverage."""
    sizes = np.abs(errors) / (np.average(np.abs(errors), weights=weights) or 1.0) + 1e-6
    log_scales = np.zeros(len(sizes))
    selected: dict[_Candidate, tuple[np.ndarray, float]] = {}

    def update_intercept() -> np.ndarray:
        """Center the working residuals of the gamma regression, and return them."""
        ratios = np.minimum(sizes * np.exp(-log_scales), _MAX_ERROR_RATIO)
        mean = ratios @ weights / weights.sum()
        log_scales[:] += np.log(mean)
        return ratios / mean - 1

    update_intercept()
    while len(selected) < min(_MAX_TERMS, len(candidates)):
        residuals = update_intercept()
        dispersion = np.average(residuals**2, weights=weights) + 1e-6
        evidence = {
            candidate: _compute_evidence(candidate, weights * residuals, dispersion)
            for candidate in candidates
            if candidate not in selected
        }
        best = max(evidence, key=lambda candidate: evidence[candidate].max())
        if evidence[best].max() <= 0:
            break
        penalty = dispersion / _PRIOR_VARIANCES[evidence[best].argmax()]
        selected[best] = np.zeros(len(best.information)), penalty
        for candidate in [*selected] * _BACKFITTING_SWEEPS:
            (coefficients, penalty), residuals = selected[candidate], update_intercept()
            gradient = candidate.project(weights * residuals) - penalty * coefficients
            step = gradient / (candidate.information + penalty)
            change = candidate.basis @ step
            damping = max(np.abs(change).max(), 1.0)
            log_scales += change[candidate.bins] / damping
            coefficients = coefficients + step / damping
            # MacKay's update of the prior variance. Selection underestimates a large one.
            freedom = (candidate.information / (candidate.information + penalty)).sum()
            dispersion = np.average(residuals**2, weights=weights) + 1e-6
            updated = dispersion * freedom / (coefficients @ coefficients + 1e-12)
            selected[candidate] = coefficients, min(penalty, updated)

    terms, leverages = [], np.zeros(len(sizes))
    for candidate, (coefficients, penalty) in selected.items():
        heights = candidate.basis @ coefficients
        terms.append(NoiseTerm(candidate.source, candidate.columns, candidate.knots, heights))
        variances = candidate.basis**2 @ (1 / (candidate.information + penalty))
        leverages += design_effects * weights * variances[candidate.bins]
    fitted = sum(term.evaluate(inputs) for term in terms)
    left_out = fitted - np.minimum(leverages, 0.5) * update_intercept()
    return tuple(terms), left_out, float(leverages.mean())


def _compute_evidence(
    candidate: _Candidate, residuals: np.ndarray, dispersion: float
) -> np.ndarray:
    """Return the log posterior odds of including `candidate`, for each of `_PRIOR_VARIANCES`."""
    scores, variances = candidate.project(residuals) / dispersion, _PRIOR_VARIANCES[:, None]
    shrinkage = 1 + variances * candidate.information / dispersion
    gains = (variances * scores**2 / shrinkage - np.log(shrinkage)) / 2
    return gains.sum(axis=1) + candidate.log_prior_odds


def _screen_columns(X: np.ndarray, errors: np.ndarray) -> np.ndarray:
    """Return the columns whose value or absolute deviation correlates most with the error size."""
    ranks = stats.rankdata(np.abs(errors))
    scaled = (X - X.mean(axis=0)) / np.maximum(np.ptp(X, axis=0), 1e-300)
    correlations = [
        np.abs((ranks - ranks.mean()) @ values) / (values.std(axis=0) + 1e-12)
        for values in (scaled, np.abs(scaled))
    ]
    return np.argsort(-np.maximum(*correlations), kind="stable")[:_MAX_CANDIDATE_FEATURES]


def _create_curve(
    source: str, column: int, inputs: NoiseInputs, weights: np.ndarray, log_prior_odds: float
) -> _Candidate:
    """Return a candidate with a knot at the mean of each quantile bin, and a random walk prior."""
    values = inputs[source][:, column]
    _, indices, counts = np.unique(values, return_inverse=True, return_counts=True)
    bin_count = int(np.clip(len(values) // _ROWS_PER_BIN, 1, _MAX_BINS))
    bins = ((np.cumsum(counts) - counts / 2) * bin_count // len(values)).astype(np.intp)
    # A bin of too few rows is merged into the previous bin, or else the next.
    is_large = np.bincount(bins, counts) >= MIN_AVERAGED_ROWS
    bins = np.maximum(np.cumsum(is_large) - 1, 0)[bins[indices]]
    knots = np.maximum.accumulate(np.bincount(bins, values) / np.bincount(bins))
    totals = np.bincount(bins, weights)
    steps = np.tri(len(knots)) / np.sqrt(max(len(knots) - 1, 1))
    steps -= totals @ steps / totals.sum()
    information, rotation = np.linalg.eigh(steps.T * totals @ steps)
    information = np.maximum(information, 0)
    return _Candidate(source, (column,), knots, bins, steps @ rotation, information, log_prior_odds)


def _create_label_effects(
    columns: tuple[int, ...], X: np.ndarray, weights: np.ndarray, log_prior_odds: float
) -> _Candidate:
    """Return a candidate with an independent effect for each label that has enough rows."""
    bins = compute_key_values(columns, X).astype(np.intp) + 1
    knots = np.arange(-1.0, bins.max() + 1)
    is_large = np.bincount(bins, minlength=len(knots)) >= MIN_AVERAGED_ROWS
    basis = sparse.diags_array(is_large.astype(np.float64), format="csr")
    information = is_large * np.bincount(bins, weights, len(knots))
    return _Candidate("features", columns, knots, bins, basis, information, log_prior_odds)
