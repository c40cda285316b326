"""Text columns are parsed as quantities, read as labels, or rejected with row and value."""

import datetime
import decimal

import numpy as np
import pandas as pd
import pytest

from deap_nn.export.sources import build_standalone_source
from deap_nn.storage.columns import read_encoder, write_encoder
from deap_nn.tables import TableEncoder
from deap_nn.tables.type_inference import parse_targets

pytestmark = pytest.mark.filterwarnings("error")

INDICES = np.arange(60)
AMOUNTS = (INDICES - 20) * 123.25
DAYS = pd.date_range("2019-01-03", periods=60, freq="11D")
TIMESTAMPS = DAYS + pd.to_timedelta(INDICES * 1380, "s")
MONTHS = pd.date_range("2015-01", periods=60, freq="MS")
QUARTERS = pd.period_range("2000", periods=60, freq="Q")
DURATIONS = pd.to_timedelta(INDICES * 4980, "s")
TIMES = pd.to_timedelta(INDICES * 1380, "s")
GERMAN = str.maketrans(",.", ".,")


def make_frame(values):
    return pd.DataFrame({"dose": list(values)})


def format_dates(pattern, timestamps=DAYS):
    return timestamps.strftime(pattern), timestamps


def format_aware_dates(pattern, zone):
    return format_dates(pattern, TIMESTAMPS.tz_localize("UTC").tz_convert(zone))


SUPPORTED_FORMATS = {
    "thousands": ([f"{x:,.2f}" for x in AMOUNTS], AMOUNTS),
    "whole thousands": ([f"{k * 97:,}" for k in INDICES], INDICES * 97),
    "dollars": ([f"${(k + 20) * 97:,}" for k in INDICES], (INDICES + 20) * 97),
    "lakhs": ([f"{k + 1},23,456" for k in INDICES], (INDICES + 1) * 100_000 + 23_456),
    "decimal comma": ([f"{x:,.2f} €".translate(GERMAN) for x in AMOUNTS], AMOUNTS),
    "spaces": ([f"{x:,.2f}".replace(",", "\u202f").replace(".", ",") for x in AMOUNTS], AMOUNTS),
    "apostrophes": ([f"CHF {x:,.2f}".replace(",", "\u2019") for x in AMOUNTS], AMOUNTS),
    "brackets": ([f"(${-x:,.2f})" if x < 0 else f"${x:,.2f}" for x in AMOUNTS], AMOUNTS),
    "typeset minus": ([str(x).replace("-", "\u2212") for x in AMOUNTS], AMOUNTS),
    "exponents": ([f"{k},5E\u221203" for k in INDICES], [float(f"{k}.5e-3") for k in INDICES]),
    "plurals": ([f"{k} month{'s' * (k != 1)}" for k in INDICES.tolist()], INDICES),
    "units": ([f"{k}.5kg" for k in INDICES], INDICES + 0.5),
    "areas": ([f"{k} m²" for k in INDICES], INDICES),
    "two words": ([f"{k} sq. ft" for k in INDICES], INDICES),
    "degrees": ([f"{k - 9}°C" for k in INDICES], INDICES - 9),
    "percent": ([f"{k}%" for k in INDICES], INDICES),
    "few prices": (["$5", "$10", "7"] * 20, [5, 10, 7] * 20),
    "spreadsheet errors": (
        ["#DIV/0!", "—", *map(str, INDICES[2:])],
        [np.nan, np.nan, *INDICES[2:]],
    ),
    "decimals": ([decimal.Decimal(int(k)) / 4 for k in INDICES], INDICES / 4),
    **{
        pattern: format_dates(pattern)
        for pattern in (
            *("%d-%b-%Y", "%d-%b-%y", "%B %d, %Y", "%A, %dth of %B %Y", "%d%b%Y", "%Y-%b-%d"),
            "%d %b '%y",
            *("%d-%m-%Y", "%m/%d/%Y", "%d.%m.%y", "%m/%d/%y", "%Y/%m/%d"),
        )
    },
    **{
        pattern: format_dates(pattern, TIMESTAMPS)
        for pattern in (
            *("%Y-%m-%d %H:%M:%S UTC", "%m/%d/%Y %I:%M %p", "%a %b %d %H:%M:%S %Y"),
            *("%a, %d %b %Y %H:%M:%S GMT", "%Y%m%dT%H%M%SZ", "%b %d, %Y at %I:%M%p"),
        )
    },
    **{pattern: format_dates(pattern, MONTHS) for pattern in ("%Y-%m", "%b %Y", "%m/%Y", "%YM%m")},
    "zone names": format_aware_dates("%Y-%m-%d %H:%M %Z", "America/New_York"),
    "offsets": format_aware_dates("%d/%m/%Y %H:%M:%S %z", "Asia/Kolkata"),
    "offsets and names": format_aware_dates("%Y-%m-%d %H:%M:%S %z %Z", "America/Chicago"),
    "regions": format_aware_dates("%Y-%m-%d %H:%M Europe/Berlin", "Europe/Berlin"),
    "quarters": (QUARTERS.astype(str), QUARTERS.start_time),
    "periods": (QUARTERS, QUARTERS.start_time),
    "dates and text": ([*DAYS[:30].date, *DAYS[30:].strftime("%d/%m/%Y")], DAYS),
    "pandas durations": ((DURATIONS - DURATIONS[9]).astype(str), DURATIONS - DURATIONS[9]),
    "Python durations": (map(str, DURATIONS.to_pytimedelta()), DURATIONS),
    "ISO durations": ([duration.isoformat() for duration in DURATIONS], DURATIONS),
    "hours and minutes": ([f"{k * 83 // 60}h {k * 83 % 60}m" for k in INDICES], DURATIONS),
    "clock times": (TIMESTAMPS.strftime("%I:%M %p"), TIMES),
    "times": (TIMESTAMPS.time, TIMES),
}


@pytest.fixture(scope="module")
def exported_read_entries():
    namespace = {}
    exec(build_standalone_source(("deap_nn.tables.parsing", "read_entries")), namespace)
    return namespace["read_entries"]


@pytest.mark.parametrize("text_format", SUPPORTED_FORMATS)
def test_text_format_gives_same_features_as_typed_values(text_format, exported_read_entries):
    table, typed_table = map(make_frame, SUPPORTED_FORMATS[text_format])
    encoder, expected = TableEncoder.learn(table), TableEncoder.learn(typed_table)
    np.testing.assert_allclose(
        encoder.transform(table), expected.transform(typed_table), rtol=1e-15
    )
    assert read_encoder(write_encoder(encoder)) == encoder
    # Each row is parsed separately, so the format must come from the column's record.
    values = table.dose.to_numpy()
    row_entries = [
        exported_read_entries(encoder.columns[0].record, values[[row]])[0] for row in INDICES
    ]
    np.testing.assert_array_equal(row_entries, encoder.read(table))


def replace_row_7(values, value):
    return [*values[:7], value, *values[8:]]


REJECTED_COLUMNS = {
    "invalid text among date texts": (
        replace_row_7(DAYS.strftime("%Y-%m-%d"), "unknown"),
        7,
        "not a date",
    ),
    "invalid text among dates": (replace_row_7(DAYS, "unknown"), 7, "not a date"),
    "an impossible date": (
        replace_row_7(DAYS.strftime("%d/%m/%Y"), "31/02/2020"),
        7,
        "in range 1..29",
    ),
    "mixed orders": (replace_row_7(DAYS.strftime("%d/%m/%Y"), "02/28/2020"), 7, "month"),
    "an ambiguous order": (MONTHS.strftime("%d/%m/%Y"), 1, "order"),
    "short years first": (DAYS.strftime("%y-%m-%d"), 0, "order"),
    "an ambiguous century": ([f"15-Jan-{k + 35}" for k in INDICES], 0, "century"),
    "no year": (MONTHS.strftime("%b-%y"), 0, "year is ambiguous"),
    "an ambiguous zone": (TIMESTAMPS.strftime("%Y-%m-%d %H:%M IST"), 0, "time zone IST"),
    "foreign months": ([f"{1 + k % 28} janv. {2000 + k}" for k in INDICES], 0, "not a number"),
    "another unit": (replace_row_7([f"{k} kg" for k in INDICES], "7 lb"), 7, "unit is 'kg'"),
    "another currency": (replace_row_7([f"${k}" for k in INDICES], "€7"), 7, "unit"),
    "a missing unit": (replace_row_7([f"{k} kg" for k in INDICES], "7"), 7, "unit 'kg'"),
    "a multiplier": (replace_row_7([f"${k}" for k in INDICES], "$7k"), 7, "unit"),
    "a fraction among percents": (replace_row_7([f"{k}%" for k in INDICES], 0.07), 7, "unit"),
    "an ambiguous comma": ([f"{k + 1},250" for k in INDICES], 0, "thousands or decimals"),
    "an ambiguous point": (
        [f"{k * 97:,}".translate(GERMAN) for k in INDICES],
        11,
        "thousands or decimals",
    ),
    "one ambiguous point": (
        replace_row_7(list(map(str, INDICES)), "1.250"),
        7,
        "thousands or decimals",
    ),
    "mixed marks": (replace_row_7([f"{k},5" for k in INDICES], "7.5"), 7, "decimal mark"),
    "a limit": (replace_row_7([f"{k}.5" for k in INDICES], "<0.1"), 7, "not a number"),
    "many invalid texts": (
        [f"{k}.5" if k % 2 else "not taken" for k in INDICES],
        0,
        "not a number",
    ),
    "feet and inches": ([f"{k // 12} ft {k % 12} in" for k in INDICES], 0, "not a number"),
    "an unsupported unit": ([f"{k} L/100km" for k in INDICES], 0, "not a number"),
    "footnotes": ([f"{k}.5*" for k in INDICES], 0, "not a number"),
    "mixed clocks": (
        replace_row_7([f"1:{k:02}:00" for k in INDICES], "59:30"),
        7,
        "minutes and seconds",
    ),
    "infinity": (replace_row_7(list(map(str, INDICES)), "inf"), 7, "infinity"),
}


@pytest.mark.parametrize("case", REJECTED_COLUMNS)
def test_ambiguous_or_invalid_quantity_is_rejected(case):
    values, row, reason = REJECTED_COLUMNS[case]
    with pytest.raises(ValueError, match=f"Column 'dose'.* row {row}\\b") as error_info:
        TableEncoder.learn(make_frame(values))
    assert reason in str(error_info.value)
    assert str(values[row]) in str(error_info.value)


@pytest.mark.parametrize(
    "labels",
    [
        ["studio", *(f"{k} rooms" for k in range(1, 8))],
        [f"{letter}{k}" for letter in "AB" for k in range(1, 20)],
        [f"{k}{letter}" for letter in "ABCDEFGH" for k in range(1, 9)],
        [f"A0{k // 10}.{k % 10}" for k in range(40)],
        [f"Store {k}" for k in range(40)],
        [f"{k}-{k + 4}" for k in range(0, 150, 5)],
        [f"{k} {street} Road" for k in (1, 2, 3) for street in "ABCDEFGHIJKL"],
        [f"{k + 100}-45-{k + 1980}" for k in range(40)],
        ["4th", "5th", "6th"],
        ["1_1", "1_2", "11_1"],
        ["1.2.10", "1.2.11", "1.3.10"],
        ["2", "4", "more"],
        ["January", "May", "Sat"],
        ["01/02/2020", "03/04/2020"],
        ["10k", "900", "2M"],
        ["1D", "1W", "1M", "3M"],
        ["1d", "1w", "1m", "3m"],
    ],
    ids=lambda labels: labels[0],
)
def test_labels_that_contain_digits_are_not_parsed(labels):
    assert TableEncoder.learn(make_frame(labels * 4)).columns[0].categories == tuple(sorted(labels))


@pytest.mark.parametrize(
    ("training_values", "test_values", "value"),
    [
        (SUPPORTED_FORMATS["plurals"][0], [7.0], 7),
        (INDICES / 2, ["1,234.5"], 1234.5),
        (SUPPORTED_FORMATS["%d-%m-%Y"][0], ["01/02/1970"], 31 * 86_400),
        (SUPPORTED_FORMATS["%m/%d/%Y"][0], ["01/02/1970"], 86_400),
        (SUPPORTED_FORMATS["%m/%d/%Y"][0], [datetime.date(1970, 1, 3)], 2 * 86_400),
        (DAYS, ["13/02/1970"], 43 * 86_400),
        (INDICES / 2, ["1,5"], 1.5),
        (list(map(str, INDICES)), ["1.25"], 1.25),
        (["$5", "$980"], ["$1,250"], 1250),
        (["30m", "1h", "1h 30m"], ["2m"], 120),
        (["13/01/2020", "25/03/2021"], ["01/02/1970"], 31 * 86_400),
        (INDICES > 9, ["Yes"], 1),
    ],
)
def test_read_accepts_unambiguous_value_in_other_format(training_values, test_values, value):
    assert (
        TableEncoder.learn(make_frame(training_values)).read(make_frame(test_values))[0, 0] == value
    )


@pytest.mark.parametrize(
    ("training_values", "value"),
    [
        (SUPPORTED_FORMATS["units"][0], "3 g"),
        (SUPPORTED_FORMATS["percent"][0], 0.5),
        (SUPPORTED_FORMATS["decimal comma"][0], "1.5"),
        (INDICES, "1,250"),
        (INDICES, "$5"),
        (DAYS, "01/02/2020"),
        (DAYS, 20200201),
        (DAYS, "15/03/20"),
        (list(map(str, INDICES)), "1.250"),
        (["23:45", "18:02"], "1:02:00"),
        (["1:02:00", "0:58:10"], "59:00"),
        (["1d", "2w"], "1m"),
        (DURATIONS, "1M"),
    ],
)
def test_read_rejects_ambiguous_value_whatever_other_rows_contain(training_values, value):
    encoder = TableEncoder.learn(make_frame(training_values))
    for other_rows in [], ["950"], ["1,5", "2,5"], ["13/02/2020"]:
        with pytest.raises(ValueError, match=r"'dose' must hold .* row 0 has"):
            encoder.read(make_frame([value, *other_rows]))


def test_targets_are_parsed_like_columns_but_never_as_labels():
    assert parse_targets("y", np.array(["$1,250", "$980"])).tolist() == [1250, 980]
    with pytest.raises(ValueError, match="thousands or decimals"):
        parse_targets("y", np.array(["1.250", "2.100", "1.075", "950", "800", "720"]))
    assert parse_targets("y", np.array(["1,250.5", "\u22123"])).tolist() == [1250.5, -3]
    with pytest.raises(ValueError, match="'y' must hold numbers, but row 1 has 'red'"):
        parse_targets("y", np.array(["1", "red"]))


def test_month_and_year_with_point_is_rejected_as_ambiguous():
    with pytest.raises(ValueError, match=r"'dose' .* a month and a year"):
        TableEncoder.learn(make_frame(MONTHS.strftime("%m.%Y")))


def test_mostly_constant_label_with_some_dates_is_read_as_labels_with_warning():
    with pytest.warns(UserWarning, match="'dose' is read as labels, although 60 of 260 rows"):
        encoder = TableEncoder.learn(make_frame(["vacant"] * 200 + list(DAYS.astype(str))))
    assert encoder.columns[0].categories == ("vacant",)
