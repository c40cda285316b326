"""Serialization of a `TableEncoder`."""

from collections.abc import Callable, Collection
from dataclasses import fields
from typing import Any

from deap_nn.storage.fields import Record, read_field, read_number, read_strings
from deap_nn.support.checks import check_choice
from deap_nn.support.json_envelope import check_condition
from deap_nn.tables import Column, TableEncoder
from deap_nn.tables.columns import COLUMN_TYPES, CYCLE_PERIODS
from deap_nn.tables.frames import is_time_zone
from deap_nn.tables.parsing import DATE_ORDERS, DURATION_FORMATS, NAIVE_ZONE, OFFSET_ZONE


def write_encoder(encoder: TableEncoder) -> dict[str, Any]:
    """Return the keys "columns", "named" and "headers"."""
    columns = [
        {key: list(value) if isinstance(value, tuple) else value for key, value in record.items()}
        for record in (column.record for column in encoder.columns)
    ]
    headers = None if encoder.headers is None else list(encoder.headers)
    return {"columns": columns, "named": encoder.named, "headers": headers}


def read_encoder(record: Record) -> TableEncoder:
    """Return the encoder from a record with the keys of `write_encoder`, ignoring other keys."""
    columns = tuple(map(_read_column, read_field(record, "columns", list)))
    check_condition(any(column.input_names for column in columns), "all columns are ignored")
    headers = None if record["headers"] is None else read_strings(record, "headers", len(columns))
    return TableEncoder(columns, read_field(record, "named", bool), headers)


def _read_column(record: Record) -> Column:
    column_type = COLUMN_TYPES[check_choice("kind", record["kind"], COLUMN_TYPES)]
    keys = [column_field.name for column_field in fields(column_type)]
    return column_type(**{key: _FIELD_READERS[key](record, key) for key in keys})


def _read_categories(record: Record, key: str) -> tuple[str, ...]:
    categories = read_strings(record, key)
    check_condition(
        0 < len(set(categories)) == len(categories), f"{key} must be distinct and not empty"
    )
    return categories


def _read_choices(record: Record, key: str, choices: Collection[str]) -> tuple[str, ...]:
    return tuple(check_choice(key, value, choices) for value in read_strings(record, key))


def _read_time_zone(record: Record, key: str) -> str:
    name = read_field(record, key, str)
    is_valid = name in (NAIVE_ZONE, OFFSET_ZONE, "UTC") or is_time_zone(name)
    check_condition(is_valid, f"{key} {name!r:.80} is not in the time zone database")
    return name


def _read_range(record: Record, key: str) -> tuple[float, ...]:
    bounds = [read_number(bound, key) for bound in read_field(record, key, list)]
    check_condition(
        len(bounds) == 2 and bounds[0] <= bounds[1], f"{key} must be a minimum and a maximum"
    )
    return tuple(bounds)


_FIELD_READERS: dict[str, Callable[[Record, str], Any]] = {
    **dict.fromkeys(("name", "unit"), lambda record, key: read_field(record, key, str)),
    **dict.fromkeys(("flags_missing", "exact"), lambda record, key: read_field(record, key, bool)),
    **dict.fromkeys(
        ("fill", "utc_offset", "rare_share"), lambda record, key: read_number(record[key], key)
    ),
    "decimal": lambda record, key: check_choice(key, record[key], ("", ".", ",", "none")),
    "order": lambda record, key: check_choice(key, record[key], ("", *DATE_ORDERS)),
    "cycles": lambda record, key: _read_choices(record, key, CYCLE_PERIODS),
    "rejected_formats": lambda record, key: _read_choices(record, key, DURATION_FORMATS),
    "categories": _read_categories,
    "time_zone": _read_time_zone,
    "offset_range": _read_range,
}
