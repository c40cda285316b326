"""Conversion of a column's values to numbers, in the format that the column's record specifies.

Each value is parsed independently of the other rows. `export.to_python` embeds `read_entries` and
its dependencies, so this module imports only NumPy and the standard library, and takes plain data.
"""

import contextlib
import datetime
import functools
import re
import unicodedata
import zoneinfo
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from numbers import Real
from typing import Any, NoReturn

import numpy as np

ColumnRecord = Mapping[str, Any]

MISSING_LABEL = ""
MISSING_TEXTS = frozenset(
    (
        *("", "?", "-", "\u2013", "\u2014", "na", "n/a", "n.a.", "nan", "nat", "<na>", "null"),
        *("none", "#n/a", "#div/0!", "#num!", "#ref!", "#value!"),
    )
)
DTYPE_KINDS = dict.fromkeys("fiu", "number") | {"b": "boolean", "M": "date", "m": "duration"}
# Longer text is not matched against the patterns, which bounds their backtracking.
MAX_TEXT_LENGTH = 64

_BOOLEAN_TEXTS = {"true": 1, "false": 0, "yes": 1, "no": 0}
_EPOCH = np.datetime64(0, "s")
_SECOND = np.timedelta64(1, "s")


def read_entries(
    column: ColumnRecord, values: np.ndarray, time_zone: str | None = None
) -> np.ndarray:
    """Return the (rows, entries) matrix of a column, with NaN for missing values.

    `column` is a `Column.record`. `time_zone` is that of the data frame's datetime dtype, "" if
    the dtype is naive, and None for any other container.
    """
    kind = column["kind"]
    if kind == "ignored":
        return np.empty((len(values), 0))
    if kind == "date":
        return _read_date_entries(column, values, time_zone)
    if kind in ("label", "code"):
        codes = _encode_labels(values, column["categories"], column["exact"])[:, None]
        entries = codes if kind == "code" else codes == np.arange(len(column["categories"]))
        return entries.astype(np.float64)
    numbers = parse_numbers(column, values)
    if (is_infinite := np.isinf(numbers)).any():
        raise ValueError(
            f"Column {column['name']!r} holds infinity in row {is_infinite.argmax()}; "
            "use NaN for a missing value."
        )
    return numbers[:, None]


def is_missing(value: Any) -> bool:
    """Return whether `value` is None, NaN, NaT or pandas' NA."""
    # Comparing pandas' NA with itself does not give a Boolean.
    if value is None or type(value).__name__ == "NAType":
        return True
    return not isinstance(value, np.ndarray) and bool(value != value)


def get_value_kind(value: Any) -> str:
    """Return the column kind that matches a value that is neither text nor missing."""
    # pandas' Period is identified by name, since pandas is not a dependency.
    if isinstance(value, datetime.date | np.datetime64) or type(value).__name__ == "Period":
        return "date"
    if isinstance(value, datetime.timedelta | np.timedelta64 | datetime.time):
        return "duration"
    return "boolean" if isinstance(value, bool | np.bool_) else "number"


def convert_to_array(values: Any) -> np.ndarray:
    """Convert a list, array or series, keeping masks, mixed types and 64-bit integers intact."""
    if isinstance(values, np.ma.MaskedArray):
        return np.ma.filled(values.astype(object), np.nan)
    # Without the object dtype, NumPy converts the numbers of a list that contains text to text.
    if isinstance(values, list | tuple):
        return np.array(values, dtype=object)
    if not hasattr(values, "to_list"):
        return np.asarray(values)
    # A series converts integers to floats if one is missing, which rounds those above 2**53.
    array = values.to_numpy()
    if array.dtype == np.float64 and np.isnan(array).any() and (np.abs(array) >= 2**53).any():
        return np.array(values.to_list(), dtype=object)
    return np.asarray(array)


def reject_value(
    column: ColumnRecord, row: int, value: Any, reason: object, error: type[Exception] = ValueError
) -> NoReturn:
    raise error(
        f"Column {column['name']!r} must hold {column['kind']}s, but row {row} has {value!r:.80} "
        f"({reason})."
    ) from None


def _parse_values(
    column: ColumnRecord, values: np.ndarray, parse: Callable[[Any], Any], missing: Any
) -> np.ndarray:
    """Apply `parse` to each value that is not missing, and only once to equal texts."""
    results, parsed_texts = [], {}
    for row, value in enumerate(values if values.dtype.kind in "Mm" else values.tolist()):
        try:
            if isinstance(value, str):
                if value not in parsed_texts:
                    text = value.strip()
                    parsed_texts[value] = missing if text.lower() in MISSING_TEXTS else parse(text)
                results.append(parsed_texts[value])
            elif is_missing(value):
                results.append(missing)
            elif _is_compatible(get_value_kind(value), column["kind"]):
                results.append(parse(value))
            else:
                raise ValueError(f"not a {column['kind']}")
        except TypeError as error:
            reject_value(column, row, value, error, TypeError)
        except (ValueError, OverflowError) as error:
            reject_value(column, row, value, error)
    return np.array(results, dtype=np.float64)


def _is_compatible(value_kind: str | None, column_kind: str) -> bool:
    return value_kind == column_kind or {value_kind, column_kind} == {"number", "boolean"}


# Numbers: `1,234.5`, `1.234,5 €`, `(USD 20)`, `12 kg`.

CURRENCY = re.compile(
    r"(?:[A-Z]{0,2}[$€£¥₹₩₽₺₪₫฿]|USD|EUR|GBP|JPY|CHF|CAD|AUD|NZD|CNY|RMB|INR|BRL|MXN|SEK|NOK|DKK"
    r"|PLN|CZK|HUF|RUB|ZAR|SGD|HKD|KRW|TRY|AED|Rs\.?|kr\.?)"
)
_NUMERAL = re.compile(
    rf"(?P<sign>[-+]?)\s*(?P<currency>{CURRENCY.pattern}?)\s*(?P<inner_sign>[-+]?)"
    r"(?P<digits>[.,]?\d(?:[\d.,'\s]*\d)?)(?P<exponent>[eE][-+]?\d+)?"
    # The suffixes of labels such as 1st and 12B are not units.
    r"(?!(?:st|nd|rd|th|[A-F])$)\s*(?P<unit>(?:[^\W\d_]|[%‰°$€£¥₹₩₽₺₪₫฿/])"
    r"(?:[^\W\d_]|[/.°%]| (?=\w))*(?:(?<=m)[23])?)?"
)
_DIGITS_BY_DECIMAL_MARK = {
    mark: re.compile(
        rf"(\d*|[1-9]\d{{0,2}}([{separator}'\s])(?:\d{{2,3}}\2)*\d{{3}})(?:[{mark}](\d+))?"
    )
    for mark, separator in (".,", ",.")
}
_ASCII_PUNCTUATION = str.maketrans("\u2212\u2013\u2010\u2011\u2019", "----'")
# In a column with one of these units, a bare number is ambiguous: 5 may be 5 % or 500 %.
_MULTIPLIER = re.compile(
    r"(\S* )?(%|‰|k|K|M|B|mn|bn|(percent|thousand|million|billion|lakh|crore)s?)|\S+ m"
)


def parse_numbers(column: ColumnRecord, values: np.ndarray) -> np.ndarray:
    """Return the values of a number, Boolean or duration column as floats; durations in seconds."""
    kind, unit = column["kind"], column.get("unit", "")
    has_multiplier = bool(unit and _MULTIPLIER.fullmatch(unit))
    if _is_compatible(DTYPE_KINDS.get(values.dtype.kind), kind) and not has_multiplier:
        return values / _SECOND if kind == "duration" else values.astype(np.float64, copy=False)

    def parse_value(value: Any) -> float:
        if kind == "duration":
            return parse_duration(value, column["rejected_formats"])
        if not isinstance(value, str):
            if has_multiplier and value:
                raise ValueError(f"the column's unit is {unit!r}")
            return float(value)
        if kind == "boolean" and value.lower() in _BOOLEAN_TEXTS:
            return _BOOLEAN_TEXTS[value.lower()]
        return parse_numeral(value, column.get("decimal", ""), unit)

    return _parse_values(column, values, parse_value, np.nan)


def split_numeral(text: str) -> tuple[float, str, str] | None:
    """Return a numeral's factor (its sign and exponent), digits and unit; None for other text."""
    text = text.translate(_ASCII_PUNCTUATION)
    is_bracketed = text.startswith("(") and text.endswith(")")  # Negative, in accounting.
    match = len(text) <= MAX_TEXT_LENGTH and _NUMERAL.fullmatch(
        text[1:-1] if is_bracketed else text
    )
    if not match or len(sign := "-" * is_bracketed + match["sign"] + match["inner_sign"]) > 1:
        return None
    unit = f"{match['currency']} {match['unit'] or ''}".strip()
    # Singular and plural are one unit, but short symbols such as m and ms are distinct.
    unit = unit.lower().removesuffix("s") if len(unit) > 3 and unit.isalpha() else unit
    unit = {"lbs": "lb", "hrs": "hr", "yrs": "yr", "Day": "day"}.get(unit, unit)
    return float(f"{sign}1{match['exponent'] or ''}"), match["digits"], unit


def interpret_digits(digits: str) -> dict[str, float]:
    """Return the value of `digits` under each decimal mark, "." or ",", for which it is valid."""
    return {
        mark: float(f"0{''.join(filter(str.isdigit, match[1]))}.{match[3] or 0}")
        for mark, pattern in _DIGITS_BY_DECIMAL_MARK.items()
        if (match := pattern.fullmatch(digits))
    }


def parse_numeral(text: str, decimal: str, unit: str) -> float:
    """Return the number in `text`. `NumberColumn` describes `decimal` and `unit`."""
    if not unit and (decimal in ("", ".") or "." not in text):
        with contextlib.suppress(ValueError):
            return float(text)
    factor, digits, text_unit = split_numeral(text) or (1.0, "?", unit)
    if not (candidates := interpret_digits(digits)):
        raise ValueError("not a number")
    if decimal in (".", ","):
        if decimal not in candidates:
            raise ValueError("its decimal mark differs from the column's")
    elif len(set(candidates.values())) > 1 and (decimal or "," in digits):
        raise ValueError("its separator may mark thousands or decimals")
    value = factor * candidates.get(decimal, next(iter(candidates.values())))
    if text_unit != unit and (text_unit or (value and _MULTIPLIER.fullmatch(unit))):
        raise ValueError(f"the column's unit is {unit!r}" if unit else "the column has no unit")
    return value


# Durations: `2 days 03:00:00`, `1h 30m`, `PT1H30M`, `8:30 PM`.

DURATION_FORMATS = {
    "h:mm": (re.compile(r"^[-+]?\d+:\d\d$"), "it may be hours and minutes, or minutes and seconds"),
    "h:mm:ss": (re.compile(r":\d\d:"), "the training values may have been minutes and seconds"),
    "m": (re.compile(r"^-?[\d.]+ ?m$"), "it may be minutes or months"),
    "M": (re.compile(r"^-?[\d.]+ ?M$"), "it may be minutes or months"),
}
_UNIT_SECONDS = {
    **dict.fromkeys(("w", "week", "weeks"), 604_800),
    **dict.fromkeys(("d", "day", "days"), 86_400),
    **dict.fromkeys(("h", "hr", "hrs", "hour", "hours"), 3600),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60),
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1),
}
_AMOUNT = r"(\d+(?:\.\d+)?) ?([a-z]+)[, ]*"
_DURATION = re.compile(
    rf"(?P<sign>-?)(?P<amounts>(?:{_AMOUNT})*)"
    r"(?:\+?(?P<hour>\d+):(?P<minute>[0-5]\d)(?::(?P<second>[0-5]\d(?:\.\d+)?))?"
    r" ?(?:(?P<meridiem>[ap])\.?m\.?)?)?"
)


def parse_duration(value: Any, rejected_formats: Sequence[str] = ()) -> float:
    """Return a duration, or the time since midnight, in seconds."""
    if isinstance(value, datetime.time):
        return 3600 * value.hour + 60 * value.minute + value.second + value.microsecond / 1e6
    if not isinstance(value, str):
        is_numpy = isinstance(value, np.timedelta64)
        return float(value / _SECOND) if is_numpy else value.total_seconds()
    text = re.sub(r"^p(\d+[dw])?(t(?=\d)|$)", r"\1", value.lower())  # Strips ISO 8601's P and T.
    match = 0 < len(text) <= MAX_TEXT_LENGTH and _DURATION.fullmatch(text)
    amounts = re.findall(_AMOUNT, match["amounts"]) if match else []
    has_known_units = all(unit in _UNIT_SECONDS for _, unit in amounts)
    if not match or not (amounts or match["hour"]) or not has_known_units:
        raise ValueError("not a duration")
    for pattern, reason in map(DURATION_FORMATS.__getitem__, rejected_formats):
        if pattern.search(value):
            raise ValueError(reason)
    seconds = sum(float(amount) * _UNIT_SECONDS[unit] for amount, unit in amounts)
    clock = 3600 * _get_hour(match) + 60 * int(match["minute"] or 0) + float(match["second"] or 0)
    if not match["sign"]:
        return seconds + clock
    # The sign applies to the days only: Python and pandas format -1 hour as "-1 day, 23:00:00".
    return clock - seconds if amounts else -clock


def _get_hour(clock: re.Match[str]) -> int:
    hour = int(clock["hour"] or 0)
    return hour % 12 + 12 * (clock["meridiem"] in "Pp") if clock["meridiem"] else hour


# Dates: `5 Jan 2020`, `31/01/20 8:30 PM EST`, `2020Q1`. The patterns only locate the fields;
# `datetime` and `zoneinfo` interpret and validate them.

DATE_ORDERS = ("dmy", "mdy", "ymd")
NAIVE_ZONE = ""
OFFSET_ZONE = "offset"

# Listed here because the %b and %B directives of strptime depend on the locale.
_MONTH_NAMES = (
    *("january", "february", "march", "april", "may", "june"),
    *("july", "august", "september", "october", "november", "december"),
)
_MONTHS = {name[:end]: n for n, name in enumerate(_MONTH_NAMES, 1) for end in (3, 4, None)}
# UTC offsets in hours. CST, IST and BST are omitted, since each denotes several zones.
_ZONE_ABBREVIATIONS = {
    **{"WET": 0, "WEST": 1, "CET": 1, "CEST": 2, "EET": 2, "EEST": 3, "MSK": 3, "HKT": 8},
    **{"SGT": 8, "JST": 9, "KST": 9, "AEST": 10, "AEDT": 11, "NZST": 12, "NZDT": 13, "EST": -5},
    **{"EDT": -4, "CDT": -5, "MST": -7, "MDT": -6, "PST": -8, "PDT": -7},
    **dict.fromkeys(("Z", "UT", "UTC", "GMT"), 0),
}
_ISO_DATE = re.compile(r"\d{4}-(\d\d-|W\d\d).*|\d{8}(T.*)?")
_TIME_OF_DAY = re.compile(
    r"(?:(?<=\d)T|(?:\bat )?(?<![\d:]))(?P<hour>\d\d?)(?P<minutes>:\d\d(?::\d\d(?:\.\d+)?)?)"
    r"\s*(?:(?P<meridiem>[AaPp])\.?[Mm]\b\.?)?"
    r"\s*(?P<zone>[A-Z]\w+/[\w/-]+|[A-Z]{1,4}\b)?\s*(?P<offset>[-+]\d\d?(?::?\d\d)?)?"
    r"(?: (?:[A-Z]{3,4}$|\(.*\)))?"
)
_IGNORED_WORDS = re.compile(
    r"^(mon|tues?|wed(nes)?|thu(rs?)?|fri|sat(ur)?|sun)(day)?\b|(?<=\d)(st|nd|rd|th)\b|\bof\b"
)
_NUMERIC_DATE = re.compile(r"(\d\d?|\d{4})([-/.])\s?(\d\d?)\2\s?(\d\d?|\d{4})")
_PERIODS = (
    re.compile(r"(?P<year>(19|20)\d\d)([-/m](?P<month>\d\d)|[- ]?q(?P<quarter>[1-4]))"),
    re.compile(r"((?P<month>\d\d?)[-/]|q(?P<quarter>[1-4])[- /])(?P<year>(19|20)\d\d)"),
)


def _read_date_entries(column: ColumnRecord, values: np.ndarray, zone: str | None) -> np.ndarray:
    """Return UTC seconds, and local seconds if `DateColumn.has_local_time`."""
    seconds, offsets = parse_timestamps(column, values, zone)
    column_zone, is_present = column["time_zone"], ~np.isnan(seconds)

    def reject_rows(mask: np.ndarray, reason: str) -> None:
        if (mask := mask & is_present).any():
            raise ValueError(f"Column {column['name']!r} {reason} (row {mask.argmax()}).")

    if column_zone == NAIVE_ZONE:
        advice = "Convert it to the local time of the training data, and remove the zone"
        reject_rows(np.abs(offsets) > 0, f"had no time zone in fit, but now has one. {advice}")
    elif column_zone != "UTC" or (column["utc_offset"] and zone == NAIVE_ZONE):
        advice = "Add the zone, for example with pandas' tz_localize"
        reject_rows(np.isnan(offsets), f"had a time zone in fit, but a date has none. {advice}")
    if column_zone in (NAIVE_ZONE, "UTC") or not column["cycles"]:
        return seconds[:, None]
    if column_zone != OFFSET_ZONE:
        offsets = offsets if zone == column_zone else _compute_utc_offsets(seconds, column_zone)
        return np.column_stack([seconds, seconds + offsets])
    # An offset within an hour of the training offsets is local time, with or without daylight
    # saving. Any other one, and UTC, denotes an instant that must be converted to local time.
    low, high = column["offset_range"]
    margin = np.where(offsets == 0, 0, 3600)
    is_local = (low - margin <= offsets) & (offsets <= high + margin)
    if low < high:
        advice = "Pass local times, or fit with a named zone, for example with pandas' tz_convert"
        reject_rows(~is_local, f"had other UTC offsets in fit, so local time is unknown. {advice}")
    return np.column_stack([seconds, seconds + np.where(is_local, offsets, low)])


def parse_timestamps(
    column: ColumnRecord, values: np.ndarray, time_zone: str | None
) -> tuple[np.ndarray, np.ndarray]:
    """Return the seconds since 1970 and the UTC offsets. A naive date has a NaN offset."""
    if values.dtype.kind == "M":
        seconds = (values - _EPOCH) / _SECOND
        return seconds, _compute_utc_offsets(seconds, time_zone) if time_zone else seconds * np.nan

    def parse_value(value: Any) -> tuple[float, float]:
        if isinstance(value, str):
            value = parse_date(value, column["order"])
        value = getattr(value, "start_time", value)  # A pandas Period.
        if not isinstance(value, datetime.datetime):
            return float((np.datetime64(value) - _EPOCH) / _SECOND), np.nan
        if (offset := value.utcoffset()) is None:
            return value.replace(tzinfo=datetime.UTC).timestamp(), np.nan
        return value.timestamp(), offset.total_seconds()

    pairs = _parse_values(column, values, parse_value, (np.nan, np.nan)).reshape(-1, 2)
    return pairs[:, 0], pairs[:, 1]


def _compute_utc_offsets(seconds: np.ndarray, time_zone: str) -> np.ndarray:
    """Return the UTC offset of an IANA `time_zone` at each instant."""
    if time_zone == "UTC":
        return np.zeros(len(seconds))
    epoch, zone = datetime.datetime(1970, 1, 1, tzinfo=datetime.UTC), zoneinfo.ZoneInfo(time_zone)

    def query_zone(instants: np.ndarray) -> np.ndarray:
        dates = ((epoch + datetime.timedelta(0, t)).astimezone(zone) for t in instants.tolist())
        return np.array(
            [(date.utcoffset() or datetime.timedelta()).total_seconds() for date in dates]
        )

    # The bounds keep instants within the range of `datetime`, and replace NaN.
    seconds = np.fmin(np.fmax(seconds, -6e10), 2.5e11)
    # The zone is queried per week, and per row only in a week in which its offset changes.
    week = _UNIT_SECONDS["week"]
    week_starts, indices = np.unique(seconds // week * week, return_inverse=True)
    start_offsets = query_zone(week_starts)
    has_transition = (start_offsets != query_zone(week_starts + week))[indices]
    offsets = start_offsets[indices]
    offsets[has_transition] = query_zone(seconds[has_transition])
    return offsets


def parse_date(text: str, order: str) -> datetime.datetime:
    """Return the date in `text`. Without an `order`, all of `DATE_ORDERS` must agree on it."""
    if _ISO_DATE.fullmatch(text):
        with contextlib.suppress(ValueError):
            return datetime.datetime.fromisoformat(text)
    if len(text) > MAX_TEXT_LENGTH:
        raise ValueError("not a date")
    day_text, clock = _split_time_of_day(text)
    day = _parse_day(day_text, order)
    if clock is None:
        return day
    iso_text = f"{day.date()}T{_get_hour(clock):02}{clock['minutes']}"
    if offset := clock["offset"]:
        digits = offset[1:].replace(":", "")
        iso_text += offset[0] + "0" * (len(digits) % 2) + digits
    elif clock["zone"] in _ZONE_ABBREVIATIONS:
        iso_text += f"{_ZONE_ABBREVIATIONS[clock['zone']]:+03}"
    elif name := clock["zone"]:
        try:
            zone = zoneinfo.ZoneInfo(name)
        except (zoneinfo.ZoneInfoNotFoundError, OSError) as error:
            raise ValueError(f"its time zone {name} is unknown or ambiguous") from error
        return datetime.datetime.fromisoformat(iso_text).replace(tzinfo=zone)
    return datetime.datetime.fromisoformat(iso_text)


def has_date_syntax(text: str) -> bool:
    """Return whether `text` has the syntax of a date, even of an invalid or ambiguous one."""
    if len(text) > MAX_TEXT_LENGTH or not re.search(r"\d", text):
        return False
    day_text = _split_time_of_day(text)[0]
    is_numeric = any(pattern.fullmatch(day_text) for pattern in (_NUMERIC_DATE, *_PERIODS))
    return bool(is_numeric or _ISO_DATE.fullmatch(text) or _find_month(day_text))


def _split_time_of_day(text: str) -> tuple[str, re.Match[str] | None]:
    clock = _TIME_OF_DAY.search(text)
    day_text = text.replace(clock[0], " ") if clock else text
    return _IGNORED_WORDS.sub("", day_text.lower()).strip(" ,."), clock


def _find_month(text: str) -> int | None:
    """Return the number of the month whose name is the only word in `text`."""
    return _MONTHS.get(" ".join(re.findall(r"[^\d\s,./'-]+", text)))


def _parse_day(text: str, order: str) -> datetime.datetime:
    if match := _NUMERIC_DATE.fullmatch(text):
        first, _, second, third = match.groups()
        fields = {
            "dmy": (third, second, first),
            "mdy": (third, first, second),
            "ymd": (first, second, third),
        }
        if len(first) == 4:
            return _make_day(*fields["ymd"])
        if order and (order != "ymd" or len(third) <= 2):
            return _make_day(*fields[order])
        days = set()
        for year_month_day in fields.values():
            with contextlib.suppress(ValueError):
                days.add(_make_day(*year_month_day))
        if len(days) > 1:
            raise ValueError("the order of its day, month and year is ambiguous")
        return days.pop() if days else _make_day(*fields["dmy"])
    for pattern in _PERIODS:
        if match := pattern.fullmatch(text):
            return _make_day(match["year"], match["month"] or 3 * int(match["quarter"]) - 2, "1")
    if (month := _find_month(text)) is None:
        raise ValueError("not a date")
    match re.findall(r"\d+", text):
        case [year] if len(year) == 4:
            return _make_day(year, month, "1")
        case [first, second]:
            year, day = (first, second) if len(first) == 4 else (second, first)
            return _make_day(year, month, day)
    raise ValueError("its year is ambiguous")


def _make_day(year: str, month: str | int, day: str) -> datetime.datetime:
    # Outside this range of years, three separated numbers are more likely a code than a date.
    if len(year) != 2 and not 1500 <= int(year) < 2300:
        raise ValueError("not a date")
    year_number = _expand_year(year) if len(year) == 2 else int(year)
    return datetime.datetime(year_number, int(month), int(day))


_expand_year = functools.cache(lambda year: datetime.datetime.strptime(year, "%y").year)


# Labels.

_WHOLE_DECIMAL = re.compile(r"(-?[0-9]+)\.0+")
_PLAIN_NUMBER = re.compile(r"[-+]?[0-9]{1,30}(\.[0-9]+)?")


def format_labels(values: np.ndarray, exact: bool = False) -> list[str]:
    """Return the values as text, such that 1, 1.0, "1.0" and " 1" are the same label."""
    if values.dtype.kind in "Mm" and not exact:
        # With nanosecond resolution, `tolist` returns integers.
        values = values.astype(f"{values.dtype.kind}8[us]")
    return [_format_label(value) for value in values.tolist()]


def _format_label(value: Any) -> str:
    if isinstance(value, str):
        text = value.strip()
        if match := _WHOLE_DECIMAL.fullmatch(text):
            return match[1]
        return MISSING_LABEL if text == "?" else text
    if is_missing(value):
        return MISSING_LABEL
    # np.timedelta64 is a subclass of np.integer.
    is_number = isinstance(value, Real) and not isinstance(value, bool | np.timedelta64)
    is_whole = is_number and (isinstance(value, int) or float(value).is_integer())
    return str(int(value) if is_whole else value)


def _encode_labels(values: np.ndarray, categories: Sequence[str], exact: bool) -> np.ndarray:
    """Return the index of each value in `categories`, or -1.

    Unless `exact`, an unmatched label takes the only category with the same normalized form.
    """
    labels = format_labels(values, exact)
    codes = dict(zip(categories, range(len(categories)), strict=True))
    if not exact and (unmatched := {label for label in labels if label not in codes}):
        normalized_codes = _get_normalized_codes(tuple(categories))
        codes |= {label: normalized_codes.get(_normalize_label(label), -1) for label in unmatched}
    return np.array([codes.get(label, -1) for label in labels])


def _compute_normalized_codes(categories: tuple[str, ...]) -> dict[object, int]:
    keys = list(map(_normalize_label, categories))
    counts = Counter(keys)
    return {key: code for code, key in enumerate(keys) if counts[key] == 1}


# Without the cache, each one-row prediction with an unseen label would normalize all categories.
_get_normalized_codes = functools.lru_cache(maxsize=32)(_compute_normalized_codes)


def _normalize_label(label: str) -> object:
    """Return a key that is independent of the label's case, spacing, Unicode form and type."""
    text = " ".join(unicodedata.normalize("NFKC", label).split())
    folded = text.casefold()
    if folded in MISSING_TEXTS:
        return MISSING_LABEL
    if folded in _BOOLEAN_TEXTS:
        return _BOOLEAN_TEXTS[folded]
    if match := _PLAIN_NUMBER.fullmatch(text):
        # At 7 significant digits, a float32 equals the float64 from which it was rounded.
        return float(f"{float(text):.7g}") if match[1] else int(text)
    if text[:4].isdigit():
        with contextlib.suppress(ValueError, OverflowError):
            date = parse_date(text, "")
            return date.replace(tzinfo=date.tzinfo or datetime.UTC)
    if ":" in text:
        with contextlib.suppress(ValueError, OverflowError):
            return datetime.timedelta(seconds=parse_duration(text))
    return folded
