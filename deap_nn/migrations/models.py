"""Conversion of a model record from any earlier format to format 3."""

from collections.abc import Mapping
from typing import Any

from deap_nn.migrations.columns import migrate_columns_from_format_2
from deap_nn.migrations.format1 import migrate_from_format_1


def migrate_model(record: Mapping[str, Any], version: int) -> Mapping[str, Any]:
    """Return a `record` of format `version` in format 3. The reader of format 3 validates it."""
    if version == 1:
        record = migrate_from_format_1(record)
    return _migrate_from_format_2(record) if version <= 2 else record


def _migrate_from_format_2(record: Mapping[str, Any]) -> dict[str, Any]:
    if "columns" not in record:
        return dict(record)
    legacy = {name: record[name] for name in ("trend", "memory", "floor")}
    if (assessment := record["assessment"]) is not None:
        renamed = {"uncertainty": None, "legacy_uncertainty": assessment["uncertainty"]}
        assessment = {**assessment, **renamed}
    return {
        **record,
        **migrate_columns_from_format_2(record),
        "assessment": assessment,
        "target_bounds": None,
        "legacy": None if all(value is None for value in legacy.values()) else legacy,
    }
