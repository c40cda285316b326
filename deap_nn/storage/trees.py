"""The records of formulas, and of trees as lists of tokens."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from deap_nn.ensemble import Formula
from deap_nn.ensemble.formula import LINK_PATTERNS
from deap_nn.storage.fields import (
    MIN_POSITIVE,
    CustomCodeError,
    Record,
    check_bounds,
    read_array,
    read_field,
    read_finite_array,
    read_number,
    read_optional_number,
    read_sorted_array,
    read_strings,
    write_optional_number,
)
from deap_nn.support.checks import check_choice, check_int
from deap_nn.support.json_envelope import check_condition
from deap_nn.trees.functions import ARITIES
from deap_nn.trees.nodes import MAX_TREE_HEIGHT
from deap_nn.trees.programs import Token

MAX_NODES = 20_000


def write_formula(formula: Formula) -> dict[str, Any]:
    if formula.own:
        raise CustomCodeError(f"the custom primitive {', '.join(map(repr, formula.own))}")
    return {
        "tokens": write_tokens(formula.tokens, "network"),
        "names": list(formula.names),
        "center": formula.center,
        "spread": formula.spread,
        "limits": np.array(formula.limits, dtype=np.float64),
        "link": formula.link,
        "flat": bool(formula.flat),
        "votes": bool(formula.votes),
        "error": write_optional_number(formula.error),
    } | ({} if formula.member_ranges is None else {"member_ranges": formula.member_ranges})


def read_formula(record: Record, n_networks: int, n_outputs: int) -> Formula:
    low, high = read_array(record, "limits", (2,))
    check_bounds(low, high, "limits")
    has_ranges = "member_ranges" in record
    ranges = read_sorted_array(record, "member_ranges", (n_networks, 2)) if has_ranges else None
    return Formula(
        read_tokens(record, "network", n_networks),
        read_strings(record, "names", n_networks),
        read_finite_array(record, "center", (n_outputs,)),
        read_finite_array(record, "spread", (n_outputs,), minimum=MIN_POSITIVE),
        (float(low), float(high)),
        check_choice("link", record["link"], LINK_PATTERNS),
        read_field(record, "flat", bool),
        read_field(record, "votes", bool),
        error=read_optional_number(record["error"]),
        member_ranges=ranges,
    )


def write_tokens(tokens: Sequence[Token], leaf_key: str) -> list[Any]:
    """Write an index as {leaf_key: index}, since many JSON tools do not distinguish 1 from 1.0."""
    return [
        {leaf_key: token}
        if isinstance(token, int)
        else token
        if isinstance(token, str)
        else float(token)
        for token in tokens
    ]


def read_tokens(record: Record, leaf_key: str, n_leaves: int) -> tuple[Token, ...]:
    """Return a validated tree, since the interpreter does not check indices."""
    entries = read_field(record, "tokens", list)
    check_condition(len(entries) <= MAX_NODES, f"a tree may have at most {MAX_NODES} nodes")
    tokens, depths = tuple(_read_token(token, leaf_key, n_leaves) for token in entries), [0]
    for token in tokens:
        check_condition(depths, "a tree has nodes left over")
        depth = depths.pop()
        check_condition(
            depth <= MAX_TREE_HEIGHT, f"a tree may be at most {MAX_TREE_HEIGHT} levels high"
        )
        depths += [depth + 1] * (ARITIES[token] if isinstance(token, str) else 0)
    check_condition(not depths, "a tree lacks arguments")
    return tokens


def _read_token(token: Any, leaf_key: str, n_leaves: int) -> Token:
    if isinstance(token, dict):
        return check_int(f"a tree's {leaf_key}", token[leaf_key], 0, n_leaves - 1)
    if isinstance(token, str):
        return check_choice("a tree's function", token, ARITIES)
    return read_number(token, "a constant")
