"""Inference of a column's kind and format from its training values."""

import contextlib
import datetime
import re
import warnings
from collections import Counter
from collections.abc import Callable, Hashable, Mapping
from numbers import Number
from typing import Any

import numpy as np

from deap_nn.support.paths import PACKAGE_PREFIXES
from deap_nn.tables import parsing
from deap_nn.tables.columns import COLUMN_TYPES, CodedColumn, Column, IgnoredColumn, LabelColumn
from deap_nn.tables.features import DAY, YEAR
from deap_nn.tables.frames import Table
from deap_nn.tables.parsing import DTYPE_KINDS, ColumnRecord

MAX_ONE_HOT_CATEGORIES = 100

_KIND_SAMPLE_SIZE = 100
_MAX_UNIT_COUNT = 5
# A column with more distinct numbers or dates than this is not a set of labels such as 2, 4, more.
_MAX_NUMERIC_LABELS = 20
# A date over this many interquartile ranges from the median, such as 9999-12-31, is a sentinel.
_SENTINEL_DISTANCE = 20
# Quantities in formats that are not parsed. They are recognized in order to reject them.
_UNSUPPORTED_QUANTITY = re.compile(
    r"""
      [-+<>=≤≥~($€£\s]* \d [\d.,'"/:±°\s]* (e[-+]?\d+)?    # <0.1, 120/80, 5'11", 3 ± 1
        ([%)$€£\s]* | (\s|\.\d+) [a-zµ°/]{1,5} \d?)
    | (\d+ ([.,]\d+)? \s? [^\W\d]{1,7} ,? \s){1,2} \d+ ([.,]\d+)? \s? [^\W\d]{1,7}    # 6 ft 2 in
    | [^\W\d]{1,8} [.:]? \s -? \d+ [.,] [\d.,]+    # about 5.3
    | \d\d? \W{1,2} (de\s)? [^\W\d]{3,10} \W{1,2} (de\s)? (19|20)\d\d \b .*    # 5 janv. 2020
    | (19|20)\d\d [年년] .*
    | (19|20)\d\d _ \d\d _ \d\d
    | \d{1,4} [-/.] \d\d? [-/.] \d{1,4} \W+ \d\d? : \d\d .*    # 31-01-2020 10:00:00,123
    """,
    re.IGNORECASE | re.VERBOSE,
)
_LEADING_NUMBER = re.compile(r"""[-+'="\ufeff]*\d[\d.,]*""")
_MONTH_AND_YEAR = re.compile(r"(0?[1-9]|1[0-2])\.(19|20)\d\d")
_ORDER_DEPENDENT_DATE = re.compile(r"(?<!\d)\d\d?[-/.]\s?\d\d?[-/.]")
_WHOLE_DAYS = re.compile(r"-?[\d.]+ ?(d|w|days?|weeks?)", re.IGNORECASE)


def infer_column(table: Table, index: int, rows: np.ndarray | slice) -> Column:
    """Return the description of column `index`, from its values in `rows`."""
    name, values = table.names[index], table.columns[index]
    if table.is_categorical(index):
        return _infer_labels(name, Counter(parsing.format_labels(values[rows])))
    try:
        return _infer_quantities(name, _mask_rows(values, rows), rows, table.get_time_zone(index))
    except TypeError:
        # Objects such as UUIDs, intervals and enumeration members are labels, but lists are not.
        if not all(map(_is_valid_label, values[rows])):
            raise
        return _infer_labels(name, Counter(parsing.format_labels(values[rows])))
    except ValueError as error:
        if values.dtype.kind in DTYPE_KINDS:
            raise
        counts = Counter(parsing.format_labels(values[rows]))
        _check_not_quantities(name, counts, error)
        return _infer_labels(name, counts)


def parse_targets(name: str, values: np.ndarray) -> np.ndarray:
    """Return regression targets as floats or NaN, parsed like a column that cannot be labels."""
    column = _infer_format(name, values)
    if column["kind"] != "date":
        return parsing.parse_numbers(column, values)
    return _parse_training_dates(column, values, None)[0]


def _is_valid_label(value: Any) -> bool:
    is_hashable_object = isinstance(value, Hashable) and not isinstance(value, Number)
    return is_hashable_object or parsing.is_missing(value)


def _mask_rows(values: np.ndarray, rows: np.ndarray | slice) -> np.ndarray:
    """Make the values outside `rows` missing, so that errors report the caller's row indices."""
    if isinstance(rows, slice) or values.dtype.kind in "iubMm":
        return values
    missing: Any = np.nan if values.dtype.kind == "f" else None
    return np.where(rows, values, missing)


def _infer_labels(name: str, counts: Counter[str]) -> Column:
    # A label that occurs once may identify a person, so it is encoded as unseen and never stored.
    categories = tuple(sorted(label for label, count in counts.items() if count > 1))
    if not categories:
        return IgnoredColumn(name)
    column_type = LabelColumn if len(categories) <= MAX_ONE_HOT_CATEGORIES else CodedColumn
    return column_type(name, categories, (len(counts) - len(categories)) / counts.total())


def _infer_quantities(
    name: str, values: np.ndarray, rows: np.ndarray | slice, time_zone: str | None
) -> Column:
    """Return a number, Boolean, duration or date column, or raise if a value is not parsable."""
    column = _infer_format(name, values)
    if column["kind"] == "date":
        numbers, offsets = _parse_training_dates(column, values, time_zone)
        is_present = ~np.isnan(numbers[rows])
        seconds, offsets = numbers[rows][is_present], offsets[rows][is_present]
        if is_present.any():
            column |= _infer_time_zone(column, values, offsets, time_zone)
            column["cycles"] = _select_cycles(seconds + np.nan_to_num(offsets))
    else:
        numbers = parsing.read_entries(column, values)[:, 0]
    numbers = numbers[rows]
    present = numbers[~np.isnan(numbers)]
    if not len(present):
        return IgnoredColumn(name)
    unit = column.get("unit")
    if unit and not parsing.CURRENCY.fullmatch(unit) and _count_unit(values, unit) == 1:
        return _infer_labels(name, Counter(parsing.format_labels(values[rows])))
    column |= {"fill": float(np.median(present)), "flags_missing": len(present) < len(numbers)}
    return COLUMN_TYPES[column.pop("kind")](**column)


def _count_unit(values: np.ndarray, unit: str) -> int:
    """Count up to 2 rows with `unit`. In a single row it may be private, as in 12 Baker Street."""
    numerals = (parsing.split_numeral(str(value).strip()) for value in values)
    matches = (1 for numeral in numerals if numeral and numeral[2] == unit)
    return next(matches, 0) + next(matches, 0)


def _get_distinct_texts(values: np.ndarray) -> list[str]:
    """Return the stripped texts among `values` that do not denote a missing value."""
    if values.dtype.kind in DTYPE_KINDS:
        return []
    texts = dict.fromkeys(value.strip() for value in values.tolist() if isinstance(value, str))
    return [text for text in texts if text.lower() not in parsing.MISSING_TEXTS]


def _count_parsable(texts: list[str], parse: Callable[..., Any], *arguments: Any) -> int:
    count = 0
    for text in texts:
        with contextlib.suppress(ValueError, OverflowError):
            parse(text, *arguments)
            count += 1
    return count


def _reject_texts(column: ColumnRecord, values: np.ndarray, texts: list[str], reason: str) -> None:
    """Raise for the first of the ambiguous `texts`, if there is one."""
    if texts:
        row = next(row for row, value in enumerate(values) if str(value).strip() == texts[0])
        parsing.reject_value(column, row, texts[0], reason)


def _infer_format(name: str, values: np.ndarray) -> dict[str, Any]:
    """Return a partial `Column.record`: the kind that most values have, and their text format."""
    texts = _get_distinct_texts(values)
    kind = DTYPE_KINDS.get(values.dtype.kind)
    if kind is None:
        objects = (value for value in values.tolist() if not isinstance(value, str))
        kinds = {
            parsing.get_value_kind(value) for value in objects if not parsing.is_missing(value)
        }
        sample = texts[:: 1 + len(texts) // _KIND_SAMPLE_SIZE]
        counts = {
            "number": _count_parsable(sample, parsing.parse_numeral, *_infer_numerals(sample)[:2]),
            "date": sum(map(parsing.has_date_syntax, sample)),
            "duration": _count_parsable(sample, parsing.parse_duration),
        }
        kind = min(kinds & {"date", "duration"}, default=max(counts, key=counts.__getitem__))
        kind = "boolean" if kinds == {"boolean"} and not texts else kind
        # If no sampled text is parsable, parsing will fail, so the other texts are not scanned.
        texts = texts if counts.get(kind) else sample
    column: dict[str, Any] = {"name": name, "kind": kind}
    if kind == "date":
        column["order"] = _infer_date_order(texts)
    elif kind == "duration":
        column["rejected_formats"] = _infer_rejected_formats(texts)
    elif kind == "number" and texts:
        column["decimal"], column["unit"], ambiguities = _infer_numerals(texts)
        for reason, ambiguous_texts in ambiguities.items():
            _reject_texts(column, values, ambiguous_texts, reason)
    return column


def _infer_numerals(texts: list[str]) -> tuple[str, str, dict[str, list[str]]]:
    """Return the decimal mark, the unit, and for each kind of ambiguity the texts that have it."""
    numerals = {text: parts[1:] for text in texts if (parts := parsing.split_numeral(text))}
    # Zero is the same in every unit and format.
    numerals = {text: parts for text, parts in numerals.items() if parts != ("0", "")}
    units = Counter(unit for _, unit in numerals.values())
    # A currency takes precedence, since amounts are often typed without it.
    currencies = [unit for unit in units if parsing.CURRENCY.fullmatch(unit)]
    unit = max(currencies or units, key=units.__getitem__, default="")
    all_digits = [digits for digits, _ in numerals.values()]
    votes = Counter("".join(parsing.interpret_digits(digits)) for digits in all_digits)
    has_integer = any(digits.isdigit() and digits != "0" for digits in all_digits)
    has_comma, has_point = (any(mark in digits for digits in all_digits) for mark in ",.")
    # Next to an integer such as 950, 1,250 is a thousand or more, whereas 1.250 is ambiguous.
    implies_point = has_integer if has_comma else has_point and not has_integer
    # A single 1,5 is more likely a typing error than the column's format.
    if votes[","] > max(votes["."], 1):
        decimal = ","
    elif votes["."] or votes[","] or implies_point or unit in ("$", "£"):
        decimal = "."
    else:
        decimal = "none"
    ambiguities = {"not a number": [text for text in texts if "_" in text]}
    if all(map(_MONTH_AND_YEAR.fullmatch, texts)):
        ambiguities["it may be a month and a year"] = texts
    if unit and not currencies:
        bare_texts = [text for text, (_, text_unit) in numerals.items() if not text_unit]
        ambiguities[f"other values have the unit {unit!r}"] = bare_texts
    return decimal, unit, ambiguities


def _infer_rejected_formats(texts: list[str]) -> tuple[str, ...]:
    """Return the `DURATION_FORMATS` that are ambiguous next to these training texts."""
    rejected = ["M", "m"] if any(map(_WHOLE_DAYS.fullmatch, texts)) else ["M"]
    for used, conflicting in (("h:mm:ss", "h:mm"), ("h:mm", "h:mm:ss")):
        if any(map(parsing.DURATION_FORMATS[used][0].search, texts)):
            return (*rejected, conflicting)
    return tuple(rejected)


def _infer_date_order(texts: list[str]) -> str:
    """Return the one of `DATE_ORDERS` that parses the most texts, or "" in a tie."""
    days: dict[str, list[int]] = {order: [] for order in parsing.DATE_ORDERS}
    for text in filter(_ORDER_DEPENDENT_DATE.search, texts):
        for order, ordinals in days.items():
            with contextlib.suppress(ValueError, OverflowError):
                ordinals.append(parsing.parse_date(text, order).toordinal())
    max_count = max(map(len, days.values()))
    best = [order for order, ordinals in days.items() if len(ordinals) == max_count]
    # 15/03/20 may start with the year, but days that are misread as years span decades.
    if max_count and "ymd" in best[1:] and np.ptp(days["ymd"]) >= np.ptp(days[best[0]]):
        best.remove("ymd")
    return best[0] if len(best) == 1 else ""


def _parse_training_dates(
    column: ColumnRecord, values: np.ndarray, time_zone: str | None
) -> tuple[np.ndarray, np.ndarray]:
    """Return `parse_timestamps`, after rejecting dates that other rows make ambiguous."""
    seconds, offsets = parsing.parse_timestamps(column, values, time_zone)
    is_present = ~np.isnan(seconds)
    if (np.abs(offsets) > 0).any() and (is_naive := is_present & np.isnan(offsets)).any():
        row = int(is_naive.argmax())
        parsing.reject_value(column, row, values[row], "other dates have a time zone")
    # Two-digit years wrap from 2068 to 1969, so dates near both ends cannot all be correct.
    if is_present.any() and np.ptp(seconds[is_present]) > 80 * YEAR:
        texts = [text for text in _get_distinct_texts(values) if not re.search(r"\d{4}", text)]
        _reject_texts(column, values, texts, "its century is ambiguous")
    return seconds, offsets


def _infer_time_zone(
    column: ColumnRecord, values: np.ndarray, offsets: np.ndarray, dtype_zone: str | None
) -> dict[str, Any]:
    """Return the `time_zone` and `offset_range` of a `DateColumn`."""
    if dtype_zone or np.isnan(offsets).all():
        return {"time_zone": dtype_zone or parsing.NAIVE_ZONE}
    dates = [value for value in values.tolist() if isinstance(value, datetime.datetime)]
    dates += [parsing.parse_date(text, column["order"]) for text in _get_distinct_texts(values)]
    zones = {getattr(date.tzinfo, "key", None) for date in dates if not parsing.is_missing(date)}
    if len(zones) == 1 and None not in zones:
        return {"time_zone": zones.pop()}
    if not np.nan_to_num(offsets).any():
        return {"time_zone": "UTC"}
    offset_range = float(offsets.min()), float(offsets.max())
    return {"time_zone": parsing.OFFSET_ZONE, "offset_range": offset_range}


def _select_cycles(local_seconds: np.ndarray) -> tuple[str, ...]:
    """Return the cycles that the dates cover and vary in. A partial cycle would mimic a trend."""
    seconds = np.unique(local_seconds)
    lower, median, upper = np.quantile(seconds, [0.25, 0.5, 0.75])
    seconds = seconds[np.abs(seconds - median) <= _SENTINEL_DISTANCE * (upper - lower)]
    span = np.ptp(seconds)
    days = (seconds // DAY).astype(np.int64).astype("datetime64[D]")
    months = days.astype("datetime64[M]")
    # Monthly dates also fall on every weekday, but only on a few days of the month.
    is_daily = len(np.unique(days - months)) > 7
    is_covered = {
        "season": span >= 0.9 * YEAR and np.ptp(months.astype(np.int64) % 12) > 0,
        "weekday": span >= 13 * DAY and is_daily and np.ptp(seconds // DAY % 7) > 0,
        # In UTC, daylight saving time shifts a fixed local time by 3600 seconds.
        "time of day": span >= 1.5 * DAY and np.ptp(seconds % DAY) > 3600,
    }
    return tuple(cycle for cycle in is_covered if is_covered[cycle])


def _check_not_quantities(name: str, counts: Mapping[str, int], error: ValueError) -> None:
    """Raise the parsing `error` if reading the column as labels would discard its quantities."""
    counts = {text: n for text, n in counts.items() if text.lower() not in parsing.MISSING_TEXTS}
    quantities = _select_quantities(list(counts))
    row_count, quantity_rows = sum(counts.values()), sum(counts[text] for text in quantities)
    if len(quantities) > min(_MAX_NUMERIC_LABELS, row_count / 2):
        is_numeric = quantity_rows > 0.8 * row_count or len(quantities) > 0.8 * len(counts)
    else:
        # A few distinct plain numbers with a rare exception, such as a typing error.
        plain_rows = sum(counts[text] for text in quantities if re.fullmatch(r"-?\d*\.?\d*", text))
        is_numeric = len(quantities) > 4 and row_count - plain_rows <= max(1, 0.02 * row_count)
    if is_numeric and 2 * quantity_rows >= row_count:
        raise ValueError(
            f"{error} Convert such values, or give the column a categorical dtype if it contains "
            "labels."
        ) from None
    if is_numeric:
        warnings.warn(
            f"Column {name!r} is read as labels, although {quantity_rows} of {row_count} rows are "
            "numbers or dates. To use their order, move them to a separate column.",
            skip_file_prefixes=PACKAGE_PREFIXES,
        )


def _select_quantities(texts: list[str]) -> list[str]:
    """Return the texts that denote a number, date or duration, in a supported format or not."""
    texts = [t for t in texts if len(t) <= parsing.MAX_TEXT_LENGTH and re.search(r"\d", t)]
    units = {text: parts[2] for text in texts if (parts := parsing.split_numeral(text))}
    # Street addresses also start with a number, but have many distinct suffixes.
    frequent_units = dict(Counter(units.values()).most_common(_MAX_UNIT_COUNT))
    # The most frequent suffix of a number counts as a unit, whatever its characters.
    suffixes = {text: text[head.end() :] for text in texts if (head := _LEADING_NUMBER.match(text))}
    frequent_suffix = dict(Counter(suffixes.values()).most_common(1))
    return [
        text
        for text in texts
        if units.get(text) in frequent_units
        or suffixes.get(text) in frequent_suffix
        or _UNSUPPORTED_QUANTITY.fullmatch(text)
        or parsing.has_date_syntax(text)
        or _count_parsable([text], parsing.parse_duration)
    ]
