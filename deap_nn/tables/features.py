"""The inputs of the networks, each computed from one entry (column) of `TableEncoder.read`.

`compute` uses only arithmetic, comparisons, and NumPy's `where`, `isnan`, `sin` and `floor`, so
that exports can trace it.
"""

import math
from dataclasses import dataclass
from typing import Any, ClassVar, Literal

import numpy as np

DAY = 86_400.0
WEEK = 7 * DAY
YEAR = 365.2425 * DAY


@dataclass(frozen=True)
class Feature:
    """One column of the matrix of `TableEncoder.transform`."""

    role: ClassVar[Literal["number", "flag", "label", "code", "cycle"]]
    name: str
    entry: int
    """The column index in the matrix of `TableEncoder.read`."""

    def compute(self, values: Any) -> Any:
        """Return the finite feature for the entry's `values`."""
        return values


class OneHotFeature(Feature):
    """1 in the rows of one category."""

    role = "label"


class CodeFeature(Feature):
    """The index of the label in the column's categories, or -1 for an unseen label."""

    role = "code"


class MissingIndicator(Feature):
    """1 where the value is missing."""

    role = "flag"

    def compute(self, values: Any) -> Any:
        return np.where(np.isnan(values), 1.0, 0.0)


@dataclass(frozen=True)
class ImputedFeature(Feature):
    """The value itself, or `fill` if it is missing."""

    role = "number"
    fill: float

    def compute(self, values: Any) -> Any:
        return np.where(np.isnan(values), self.fill, values)


@dataclass(frozen=True)
class PeriodicFeature(Feature):
    """A function of a date with a period of `period` seconds. It is 0 for a missing date."""

    role = "cycle"
    period: float
    start: float
    """The start of one period, in seconds since 1970."""

    def compute_phase(self, values: Any) -> Any:
        """Return the seconds since the start of the current period."""
        seconds = values - self.start
        return seconds - self.period * np.floor(seconds / self.period)


class SineFeature(PeriodicFeature):
    """The sine of the phase."""

    def compute(self, values: Any) -> Any:
        angle = self.compute_phase(values) * (math.tau / self.period)
        return np.where(np.isnan(values), 0.0, np.sin(angle))


class WeekdayFeature(PeriodicFeature):
    """1 on the first day of the period."""

    def compute(self, values: Any) -> Any:
        return np.where(self.compute_phase(values) < DAY, 1.0, 0.0)
