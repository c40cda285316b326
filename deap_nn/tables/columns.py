"""Immutable descriptions of a table's columns, with one class for each kind of column."""

from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from deap_nn.tables.features import (
    DAY,
    WEEK,
    YEAR,
    CodeFeature,
    Feature,
    ImputedFeature,
    MissingIndicator,
    OneHotFeature,
    SineFeature,
    WeekdayFeature,
)
from deap_nn.tables.parsing import NAIVE_ZONE

CYCLE_PERIODS = {"season": YEAR, "weekday": WEEK, "time of day": DAY}

_WEEKDAYS = ("Monday", "Tuesday", "Wednesday", "Thursday", "Friday", "Saturday", "Sunday")
_FIRST_MONDAY = 4 * DAY


@dataclass(frozen=True)
class Column:
    """A table column. It is parsed into *entries*, from which features are computed."""

    kind: ClassVar[str]
    name: str

    @cached_property
    def record(self) -> dict[str, Any]:
        """The column as plain data, for `read_entries`, model files and exports."""
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        return {"kind": self.kind} | values

    @property
    def input_names(self) -> list[str]:
        """The name of each entry."""
        return [self.name]

    def create_features(self, entry: int) -> list[Feature]:
        """Return the features, given the index of the column's first entry."""
        return []

    def find_unseen(self, entries: np.ndarray) -> np.ndarray:
        """Return the mask of rows with an unseen label, or an unflagged missing value."""
        return np.zeros(len(entries), dtype=bool)


class IgnoredColumn(Column):
    """Only missing values, or labels that never repeat, such as identifiers."""

    kind = "ignored"

    @property
    def input_names(self) -> list[str]:
        return []


@dataclass(frozen=True)
class QuantityColumn(Column):
    """Quantities. A missing one becomes `fill`, and `flags_missing` adds an indicator feature."""

    fill: float = 0.0
    flags_missing: bool = False

    def create_features(self, entry: int) -> list[Feature]:
        indicators = [MissingIndicator(f"{self.name}=missing", entry)] * self.flags_missing
        return [ImputedFeature(self.name, entry, self.fill), *indicators]

    def find_unseen(self, entries: np.ndarray) -> np.ndarray:
        return np.isnan(entries[:, 0]) & (not self.flags_missing)


@dataclass(frozen=True)
class NumberColumn(QuantityColumn):
    """Numbers. As text, they may include the `unit`."""

    kind = "number"
    decimal: str = ""
    """The decimal mark of text: "." or ",". Otherwise, text such as 1,250 is rejected as ambiguous:
    with "" if its separator is a comma, and with "none" (for integers) also if it is a point."""
    unit: str = ""


class BooleanColumn(QuantityColumn):
    """True and false, as 1 and 0."""

    kind = "boolean"


@dataclass(frozen=True)
class DurationColumn(QuantityColumn):
    """Durations or times of day, in seconds."""

    kind = "duration"
    rejected_formats: tuple[str, ...] = ()
    """The keys of `DURATION_FORMATS` that are ambiguous in this column."""


@dataclass(frozen=True)
class DateColumn(QuantityColumn):
    """Dates and times, in seconds since 1970, with features for each of `cycles`."""

    kind = "date"
    cycles: tuple[str, ...] = ()
    utc_offset: float = 0.0
    """A constant shift of the cycles, in seconds."""
    order: str = ""
    """The order of day, month and year in text, such as "dmy"; "" if the training data had none."""
    time_zone: str = "UTC"
    """The zone of the cycles: an IANA name, `NAIVE_ZONE`, or `OFFSET_ZONE` for dates that have only
    a UTC offset. Only "UTC" accepts both naive and aware dates."""
    offset_range: tuple[float, float] = (0.0, 0.0)
    """For `OFFSET_ZONE`, the minimum and maximum UTC offset of the training dates, in seconds."""

    @property
    def has_local_time(self) -> bool:
        """Whether the cycles are computed from a second entry, the local time in seconds."""
        return bool(self.cycles) and self.time_zone not in (NAIVE_ZONE, "UTC")

    @property
    def input_names(self) -> list[str]:
        return [self.name, f"{self.name} local"] if self.has_local_time else [self.name]

    def create_features(self, entry: int) -> list[Feature]:
        features = super().create_features(entry)
        entry, start = entry + self.has_local_time, -self.utc_offset
        for cycle in self.cycles:
            period = CYCLE_PERIODS[cycle]
            if cycle == "weekday":
                features += [
                    WeekdayFeature(
                        f"{self.name}={day}", entry, period, start + _FIRST_MONDAY + k * DAY
                    )
                    for k, day in enumerate(_WEEKDAYS)
                ]
            else:
                features += [
                    SineFeature(f"{self.name} {cycle} sine", entry, period, start),
                    SineFeature(f"{self.name} {cycle} cosine", entry, period, start - period / 4),
                ]
        return features


@dataclass(frozen=True)
class CategoricalColumn(Column):
    """Labels. The empty string in `categories` denotes a missing value."""

    categories: tuple[str, ...]
    rare_share: float = 0.0
    """The fraction of training rows with a unique label: the expected rate of unseen labels."""
    exact: bool = False
    """Whether a label that differs from a category only in case, spacing or type is unseen."""


class LabelColumn(CategoricalColumn):
    """Labels with one-hot encoding: one entry for each category."""

    kind = "label"

    @property
    def input_names(self) -> list[str]:
        return [f"{self.name}={label or 'missing'}" for label in self.categories]

    def create_features(self, entry: int) -> list[Feature]:
        return [OneHotFeature(name, index) for index, name in enumerate(self.input_names, entry)]

    def find_unseen(self, entries: np.ndarray) -> np.ndarray:
        return np.logical_not(entries.any(axis=1))


class CodedColumn(CategoricalColumn):
    """Labels with ordinal encoding: one entry, the index in `categories` or -1 if unseen."""

    kind = "code"

    def create_features(self, entry: int) -> list[Feature]:
        return [CodeFeature(self.name, entry)]

    def find_unseen(self, entries: np.ndarray) -> np.ndarray:
        return entries[:, 0] < 0


COLUMN_TYPES: dict[str, type[Column]] = {
    column_type.kind: column_type
    for column_type in (
        *(NumberColumn, BooleanColumn, DurationColumn, DateColumn),
        *(LabelColumn, CodedColumn, IgnoredColumn),
    )
}
