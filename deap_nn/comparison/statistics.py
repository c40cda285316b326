"""Confidence intervals of means, differences and ratios, and the paired significance test."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import stats

from deap_nn.support.checks import check_real

# The exact null distribution of the signed-rank statistic takes cubic time in the pair count.
_MAX_EXACT_PAIR_COUNT = 200


class Estimate(NamedTuple):
    """A point estimate and its confidence interval.

    Attributes
    ----------
    value, low, high : float
        The bounds are NaN if there is only one run.
    n : int
        The number of runs, or of pairs of runs.
    p : float
        For a difference or a ratio, the two-sided p-value of Wilcoxon's signed-rank test; otherwise
        NaN. A `Comparison` corrects it for the number of algorithms.
    """

    value: float
    low: float
    high: float
    n: int
    p: float = math.nan

    def __format__(self, spec: str) -> str:
        value, low, high = (format(number, spec or ".4g") for number in self[:3])
        return value if math.isnan(self.low) else f"{value} [{low}, {high}]"

    def __str__(self) -> str:
        return format(self)


def estimate_mean(
    values: np.ndarray, confidence: float = 0.95, is_binary: bool = False
) -> Estimate:
    """Return the mean of the non-NaN `values`, with Student's interval, or Wilson's if binary."""
    if not 0 < check_real("confidence", confidence) < 1:
        raise ValueError(f"confidence must lie between 0 and 1, such as 0.95; got {confidence!r}.")
    values = values[~np.isnan(values)]
    n = len(values)
    if n < 2 or np.isinf(values).any():
        return Estimate(sum(values.tolist()) / n if n else math.nan, math.nan, math.nan, n)
    mean = float(values.mean())
    if is_binary:
        low, high = stats.binomtest(int(values.sum()), n).proportion_ci(confidence, "wilson")
        return Estimate(mean, float(low), float(high), n)
    margin = float(stats.t.ppf((1 + confidence) / 2, n - 1) * values.std(ddof=1) / math.sqrt(n))
    return Estimate(mean, mean - margin, mean + margin, n)


def estimate_difference(
    first: np.ndarray, second: np.ndarray, confidence: float = 0.95, is_binary: bool = False
) -> Estimate:
    """Return the mean of `first - second` over the pairs in which neither value is NaN.

    The interval is Student's, or Bonett and Price's for paired proportions if `is_binary`.
    """
    with np.errstate(invalid="ignore"):
        differences = np.where(first == second, 0.0, first - second)
    differences = differences[~np.isnan(differences)]
    estimate = estimate_mean(differences, confidence)
    if is_binary and estimate.n > 1:
        # Wald's interval, after adding one discordant pair of each sign.
        padded = np.append(differences, [-1, 1])
        margin = stats.norm.ppf((1 + confidence) / 2) * padded.std() / math.sqrt(len(padded))
        low, high = np.clip(padded.mean() + np.array([-margin, margin]), -1, 1).tolist()
        estimate = estimate._replace(low=min(low, estimate.value), high=max(high, estimate.value))
    return estimate._replace(p=_compute_signed_rank_p(differences) if estimate.n else math.nan)


def _compute_signed_rank_p(differences: np.ndarray) -> float:
    """Return the two-sided p-value of Wilcoxon's test, which discards zero differences.

    SciPy's exact method assumes that no ranks are tied, and counts and success flags often are.
    """
    differences = differences[differences != 0]
    if len(differences) > _MAX_EXACT_PAIR_COUNT:
        return float(stats.wilcoxon(differences).pvalue)
    # Tied differences share their mean rank, which is an integer when doubled.
    ranks = (2 * stats.rankdata(np.abs(differences))).astype(int)
    statistic = min(ranks[differences > 0].sum(), ranks[differences < 0].sum())
    # The null distribution of the rank sum from 0 to `statistic`: each rank has probability 1/2.
    probabilities = np.zeros(statistic + 1)
    probabilities[0] = 1
    for rank in ranks:
        probabilities[rank:] += probabilities[:-rank]
        probabilities /= 2
    return min(2 * float(probabilities.sum()), 1.0)


def estimate_ratio(first: np.ndarray, second: np.ndarray, confidence: float = 0.95) -> Estimate:
    """Return the geometric mean of `first / second`. All values must be positive."""
    if (first <= 0).any() or (second <= 0).any():
        raise ValueError("metric must be positive in every run for a ratio; use a difference.")
    log_ratio = estimate_difference(np.log(first), np.log(second), confidence)
    with np.errstate(over="ignore"):
        value, low, high = np.exp(log_ratio[:3]).tolist()
    return Estimate(value, low, high, log_ratio.n, log_ratio.p)


def apply_holm_correction(p: float, other_p_values: Sequence[float]) -> float:
    """Return `p` after Holm's correction for the tests with the p-values `other_p_values`.

    >>> apply_holm_correction(0.01, [0.04, 0.5]), apply_holm_correction(0.04, [0.01, 0.5])
    (0.03, 0.08)
    """
    if math.isnan(p):
        return p
    p_values = sorted(value for value in [p, *other_p_values] if not math.isnan(value))
    adjusted = [(len(p_values) - i) * value for i, value in enumerate(p_values) if value <= p]
    return min(max(adjusted), 1.0)
