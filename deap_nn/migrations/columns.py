"""Conversion of the records that describe a table's columns."""

from collections.abc import Mapping
from typing import Any

type _Record = Mapping[str, Any]

# With these values, a column of format 2 parses its input as release 0.1.0 did.
_FORMAT_2_DEFAULTS = {
    "decimal": "",
    "unit": "",
    "cycles": [],
    "utc_offset": 0.0,
    "order": "",
    "rare_share": 0.0,
    "exact": True,
}
# In format 2, naive dates are in UTC, cycles follow the constant `utc_offset`, and no format of
# durations is rejected.
_FORMAT_3_DEFAULTS = {"time_zone": "UTC", "offset_range": [0.0, 0.0], "rejected_formats": []}


def migrate_column_from_format_1(column: _Record) -> dict[str, Any]:
    """Return a column record of format 1 in format 2."""
    is_ignored = column["kind"] == "label" and column["categories"] == []
    return {**column, **_FORMAT_2_DEFAULTS, "kind": "ignored" if is_ignored else column["kind"]}


def migrate_columns_from_format_2(record: _Record) -> dict[str, Any]:
    """Return the format 3 values of the encoder's keys, given a model `record` of format 2."""
    columns = [{**column, **_FORMAT_3_DEFAULTS} for column in record["columns"]]
    for column in columns:
        # Release 0.2.0 derived the decimal mark from these currencies in `predict`.
        if column.get("unit") in ("$", "£") and column["decimal"] == "":
            column["decimal"] = "."
    return {"columns": columns, "named": record["named"], "headers": record["headers"]}
