"""Conversion of a policy search in a checkpoint of format 2.

A recurrent genome of that format has one network output for each observation component, which
copies the component to the memory. The kernel now makes that copy, so those weights are removed.
"""

from itertools import pairwise
from typing import Any

import numpy as np


def convert_policy_run(state: dict[str, Any]) -> dict[str, Any]:
    """Return a run's format 2 `state` with format 3 policy genes. Other runs are unchanged."""
    tagged_search = state.get("attributes", {}).get("search")
    search = tagged_search.get("data") if isinstance(tagged_search, dict) else None
    if not isinstance(search, dict) or not search.keys() >= {"genome", "families", "scaler"}:
        return state
    gene_mask = _compute_gene_mask(search["genome"]["data"])

    def convert_individuals(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(convert_individuals, value))
        if not isinstance(value, dict):
            return value
        if value.keys() >= {"genes", "fitness"}:
            return value | {"genes": value["genes"][gene_mask]}
        return {key: convert_individuals(item) for key, item in value.items()}

    # The resuming toolbox rebuilds `genome` and `families`, which a run does not change.
    search = {key: value for key, value in search.items() if key not in ("genome", "families")}
    search["earlier"] = [(reward, genes[gene_mask]) for reward, genes in search["earlier"]]
    attributes = state["attributes"] | {"search": state["attributes"]["search"] | {"data": search}}
    return convert_individuals(state) | {"attributes": attributes}


def _compute_gene_mask(genome: dict[str, Any]) -> np.ndarray:
    """Return a mask that is False for the weights of the outputs that copy the observation."""
    architecture = genome["architecture"]["data"]
    input_count, output_count = architecture["n_inputs"], architecture["n_outputs"]
    copied_count = len(genome["spaces"]["data"]["limits"]) if genome["recurrent"] else 0
    end = output_count - genome["n_free"]
    widths = input_count, *genome["hidden"], output_count
    masks = [np.ones((width, fan_in + 1), dtype=bool) for fan_in, width in pairwise(widths)]
    if genome["hidden"]:
        masks.append(np.ones((output_count, input_count), dtype=bool))
    for mask in masks[len(genome["hidden"]) :]:
        mask[end - copied_count : end] = False
    return np.concatenate([*masks, np.ones(2 * input_count, dtype=bool)], axis=None)
