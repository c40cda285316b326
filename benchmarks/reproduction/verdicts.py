"""Helpers for the sections of the report: verdicts, and error ratios over several problems."""

from collections.abc import Iterable

import numpy as np

from deap_nn import Comparison
from deap_nn.comparison import Estimate
from deap_nn.comparison.statistics import estimate_ratio

Results = dict[str, Comparison]
Column = tuple[str, str]
"""A name in a comparison, and a metric."""

# Percent errors below ERROR_FLOOR are float32 rounding, whose ratios are meaningless.
ERROR_FLOOR = 0.001


def format_verdict(claim: str, checks: dict[str, bool]) -> str:
    """Return a claim with its verdict, and each piece of evidence with whether it supports it."""
    passed = sum(checks.values())
    outcome = "Holds" if passed == len(checks) else "Holds in part" if passed else "Does not hold"
    lines = [f"- {'Yes' if ok else 'No'}: {evidence}." for evidence, ok in checks.items()]
    return "\n".join([f"**{claim}** {outcome}.", "", *lines])


def format_estimate(estimate: Estimate, spec: str = ".2f") -> str:
    return f"{estimate:{spec}}, p = {estimate.p:.2g}"


def filter_complete(results: Results, *names: str) -> Results:
    """Return the cases that have runs of all `names`, which an unfinished case may lack."""
    return {
        key: comparison
        for key, comparison in results.items()
        if set(names) <= set(comparison.names)
    }


def concatenate_column(results: Iterable[Comparison], column: Column) -> np.ndarray:
    return np.concatenate([comparison.values(*column) for comparison in results])


def compute_error_ratio(results: Results, numerator: Column, denominator: Column) -> Estimate:
    """Return the geometric mean of one error over another, across all problems and seeds."""
    first, second = (
        concatenate_column(results.values(), column) for column in (numerator, denominator)
    )
    return estimate_ratio(np.maximum(first, ERROR_FLOOR), np.maximum(second, ERROR_FLOOR))
