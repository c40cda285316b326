"""Several operators under one alias, chosen with probabilities that follow their success.

The idea is that of Semenkin and Semenkina's self-configuring GA (SelfCGA, 2012).
"""

import random
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import numpy as np
from deap import base

from deap_nn.evolution.individuals import Individual, is_individual
from deap_nn.evolution.run import Run
from deap_nn.evolution.toolbox import get_rng
from deap_nn.support.checks import check_real

Operators = Mapping[str, Callable[..., Any]]
Origin = dict[str, tuple[str, tuple[float, ...]]]
"""For each alias that made a child: the operator's name, and the parent's weighted fitness."""

COLUMN_SEPARATOR = ": "
"""Between the alias and the operator's name, in the name of a logbook's column."""

# A child carries its origin as an attribute, which survives cloning, until `pop_origins`.
_ORIGIN = "_operator_origin"
# The counts of uses and successes are multiplied by this factor in each generation.
_COUNT_DECAY = 0.8


def self_configure(
    toolbox: base.Toolbox, alias: str, operators: Operators, floor: float = 0.2
) -> None:
    """Register several operators under one alias. `evolve` favours those whose children succeed.

    A child succeeds if it is better than its parent and is no worse than the population's median.

    Parameters
    ----------
    toolbox : deap.base.Toolbox
    alias : str
        "select", or the name of operators that return changed individuals, such as "mate".
    operators : dict from name to function
        Bind their settings with `functools.partial`.
    floor : float
        The fraction of the probability that is divided evenly, so that every operator stays in use.

    Examples
    --------
    >>> from functools import partial
    >>> from deap import base, tools
    >>> toolbox = base.Toolbox()
    >>> flips = {f"{rate}": partial(tools.mutFlipBit, indpb=rate) for rate in (0.01, 0.1)}
    >>> self_configure(toolbox, "mutate", flips)
    >>> operator_probabilities(toolbox)
    {'mutate: 0.01': 0.5, 'mutate: 0.1': 0.5}
    """
    named = isinstance(operators, Mapping) and all(isinstance(name, str) for name in operators)
    if not named or not operators or not all(map(callable, operators.values())):
        raise ValueError(f"operators must be a dict from names to functions; got {operators!r}.")
    # Plain data on the toolbox, so that checkpoints save it.
    record = _create_record(operators, check_real("floor", floor, 0, 1))
    vars(toolbox).setdefault("operator_records", {})[alias] = record
    choose = _select_with_all if alias == "select" else _vary_with_one
    # Bound by keyword, since decorators such as `gp.staticLimit` take all others for individuals.
    toolbox.register(alias, choose, toolbox=toolbox, role=alias, operators=dict(operators))


def _create_record(operators: Collection[str], floor: float) -> dict[str, Any]:
    return {
        "floor": floor,
        "uses": dict.fromkeys(operators, 0.0),
        "successes": dict.fromkeys(operators, 0.0),
        "probabilities": dict.fromkeys(operators, 1 / len(operators)),
    }


def reset_probabilities(toolbox: base.Toolbox) -> None:
    """Make the probabilities uniform, so that a new run is independent of the previous one."""
    for record in _get_records(toolbox).values():
        record.update(_create_record(record["uses"], record["floor"]))


def _get_records(toolbox: base.Toolbox) -> dict[str, Any]:
    return vars(toolbox).get("operator_records", {})


def _vary_with_one(
    *parents: Individual, toolbox: base.Toolbox, role: str, operators: Operators
) -> Any:
    probabilities = _get_records(toolbox)[role]["probabilities"]
    draw = getattr(toolbox, "rng", random).random()
    name = next((key for key, p in probabilities.items() if (draw := draw - p) < 0), None)
    name = name or next(iter(operators))
    best_parent = max(parent.fitness.wvalues for parent in parents)
    parent_origins = [vars(parent).get(_ORIGIN, {}) for parent in parents]
    children = operators[name](*parents)
    for child, origin in zip(children, parent_origins, strict=False):
        if is_individual(child):
            vars(child)[_ORIGIN] = origin | {role: (name, best_parent)}
    return children


def _select_with_all(
    individuals: Sequence[Individual],
    k: int,
    *,
    toolbox: base.Toolbox,
    role: str,
    operators: Operators,
) -> list[Individual]:
    """Divide `k` among the operators. Return copies, since each one stores its origin."""
    rng, probabilities = get_rng(toolbox), _get_records(toolbox)[role]["probabilities"]
    selected = []
    for name, count in zip(
        probabilities, rng.multinomial(k, list(probabilities.values())).tolist(), strict=True
    ):
        for copy in map(toolbox.clone, operators[name](individuals, count) if count else []):
            # Offspring rarely exceed good parents, so a selection is compared only with the median.
            vars(copy)[_ORIGIN] = {role: (name, ())}
            selected.append(copy)
    return [selected[index] for index in rng.permutation(len(selected))]


def pop_origins(toolbox: base.Toolbox, children: Sequence[Individual]) -> list[Origin]:
    """Remove each child's origin and return it. That of an unchanged copy is empty."""
    if not _get_records(toolbox):
        return []
    origins = [child.__dict__.pop(_ORIGIN, {}) for child in children]
    return [
        {} if child.fitness.wvalues else origin
        for child, origin in zip(children, origins, strict=True)
    ]


def update_probabilities(
    toolbox: base.Toolbox, run: Run, origins: list[Origin], children: list[Individual | None]
) -> None:
    """Update the probabilities from the children, of which those not evaluated are None."""
    if not origins or not run.population:
        return
    median = np.median(list(map(run.rank_key, run.population)), axis=0).tolist()
    for alias, record in _get_records(toolbox).items():
        uses, successes = record["uses"], record["successes"]
        for name in uses:
            uses[name] *= _COUNT_DECAY
            successes[name] *= _COUNT_DECAY
        for origin, child in zip(origins, children, strict=True):
            if alias in origin and child is not None:
                name, parent = origin[alias]
                key = run.rank_key(child)
                threshold = run.key_of(parent) if parent else median
                uses[name] += 1
                successes[name] += _is_dominant(key, threshold) and not _is_dominant(median, key)
        _match_probabilities(record)


def _is_dominant(first: Sequence[float], second: Sequence[float]) -> bool:
    pairs = list(zip(first, second, strict=True))
    return all(a >= b for a, b in pairs) and any(a > b for a, b in pairs)


@np.errstate(under="ignore")
def _match_probabilities(record: dict[str, Any]) -> None:
    """Make each probability above the floor proportional to the operator's success rate."""
    uses, successes = (np.array(list(record[name].values())) for name in ("uses", "successes"))
    if successes.sum() > 0:
        # A pseudocount of one use at the overall rate stabilizes a rarely used operator's rate.
        rates = (successes + successes.sum() / uses.sum()) / (uses + 1)
        fractions = record["floor"] / len(rates) + (1 - record["floor"]) * rates / rates.sum()
        record["probabilities"] = dict(zip(record["uses"], fractions.tolist(), strict=True))


def operator_probabilities(toolbox: base.Toolbox) -> dict[str, float]:
    """Return the current probability of each operator, under names such as "mutate: swap"."""
    return {
        f"{alias}{COLUMN_SEPARATOR}{name}": probability
        for alias, record in _get_records(toolbox).items()
        for name, probability in record["probabilities"].items()
    }
