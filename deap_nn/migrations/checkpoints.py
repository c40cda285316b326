"""Conversion of the content of a checkpoint from formats 1 and 2 to format 3.

The hashes in those formats cover internal objects of their releases, so they cannot be verified.
A converted section has the fingerprint None, which makes `evolve` evaluate its individuals again.
"""

import re
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from deap_nn.migrations.control import convert_policy_run

type Record = dict[str, Any]

_KIND = "deap_nn kind"
_SETTINGS_SUFFIX = re.compile(r" [0-9a-f]{16}$")


def migrate_checkpoint(content: Mapping[str, Any]) -> Record:
    """Return the `sections` of format 3, given the `content` of a file of format 1 or 2."""
    sections = {}
    for stored_name, stage in content["stages"].items():
        name = _SETTINGS_SUFFIX.sub("", stored_name)
        if name == "seed":
            state = stage
        elif name.startswith("choice for "):
            continue
        elif name.startswith("pool"):
            state = {}  # Trained networks cannot be validated without training them again.
        else:
            state = _migrate_run(convert_policy_run(stage["state"]))
        sections[name] = {"fingerprint": None, "state": state}
    return sections


def adapt_run(state: Record, template_genes: np.ndarray, template_table: Any = None) -> Record:
    """Return a migrated run whose array genomes have the layout of `template_genes`.

    `template_table` is the prior (groups, values) probability table of a structure search.

    Raises
    ------
    ValueError
        If the genomes cannot be converted.
    """
    tables = state["attributes"].get("probabilities") if template_table is not None else None

    kind_rows = _find_kind_gene(tables[0]) if tables else []

    def adapt_individual(record: Record) -> Record:
        genes = np.asarray(record["genes"])
        if tables:  # Each option gene has one row of the table, and both are aligned at the end.
            genes = np.delete(genes, [row - len(tables[0]) for row in kind_rows])
        return record | {"genes": adapt_genome(genes, template_genes, bool(tables))}

    def adapt_table(table: np.ndarray) -> np.ndarray:
        return adapt_probabilities(np.delete(table, kind_rows, axis=0), template_table)

    state = state | {"best": adapt_individual(state["best"])}
    for key in ("population", "front", "halloffame"):
        state[key] = list(map(adapt_individual, state[key]))
    if tables:
        tables = list(map(adapt_table, tables))
        state["attributes"] = state["attributes"] | {"probabilities": tables}
        rows = [
            row | {"probabilities": adapt_table(row["probabilities"])}
            if "probabilities" in row
            else row
            for row in state["logbook"]["records"]
        ]
        state["logbook"] = state["logbook"] | {"records": rows}
    return state


def _find_kind_gene(prior: np.ndarray) -> list[int]:
    """Return the row of format 2's gene for radial-basis networks in `prior`, if it has one."""
    kind_prior = np.array([20, 1, 1, 1]) / 23
    return [i for i, row in enumerate(prior) if len(row) >= 4 and np.allclose(row[:4], kind_prior)]


def adapt_genome(genes: Any, template_genes: np.ndarray, is_structure: bool) -> np.ndarray:
    """Return stored `genes` in the layout of `template_genes`. All old genomes are adapted here.

    The last option genes of a structure depend on the release and on the evolved column scales.
    A missing one gets the value 0, which selects the old behavior, and one surplus gene is dropped.
    """
    genes = np.asarray(genes)
    if is_structure and len(genes) <= len(template_genes) + 1:
        genes = np.pad(genes, (0, len(template_genes)))[: len(template_genes)]
    if genes.shape != template_genes.shape:
        raise ValueError(f"its genomes have shape {genes.shape}, not {template_genes.shape}")
    return genes


def adapt_probabilities(table: np.ndarray, template_table: np.ndarray) -> np.ndarray:
    """Return the probability table that corresponds to the result of `adapt_genome`."""
    row_count, column_count = np.minimum(table.shape, template_table.shape)
    adapted = np.zeros_like(template_table)
    adapted[:row_count, :column_count] = table[:row_count, :column_count]
    adapted[row_count:, 0] = 1
    return adapted


def _migrate_run(state: Record) -> Record:
    if "attributes" not in state:  # Format 1 stored one toolbox attribute, under a key of its own.
        tables = state["probabilities"]
        state = {key: value for key, value in state.items() if key != "probabilities"} | {
            "attributes": {"probabilities": tables} if tables else {},
            "noise": None,
            "island_sizes": [],
            "front": [state["best"]],
        }
    return _map_tagged_values(state, _migrate_tagged_value) | {"callbacks_pending": False}


def _migrate_tagged_value(kind: str, data: Any) -> Record:
    if kind == "object":
        kind, data = "instance", {"attributes": data}
    elif kind == "set":
        kind, data = "instance", {"class": "builtins:set", "contents": data, "attributes": {}}
    return {_KIND: kind, "data": data}


def _map_tagged_values(value: Any, convert: Callable[[str, Any], Record]) -> Any:
    if isinstance(value, list | tuple):
        return type(value)(_map_tagged_values(item, convert) for item in value)
    if not isinstance(value, dict):
        return value
    value = {key: _map_tagged_values(item, convert) for key, item in value.items()}
    return convert(value[_KIND], value["data"]) if _KIND in value else value
