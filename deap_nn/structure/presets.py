"""The values that define the paper's structure search, and the tuned one."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from deap_nn.evolution import Defaults
from deap_nn.networks.kernels.forward import USE_ASINH
from deap_nn.structure.members import Member, RadialMember
from deap_nn.structure.pools import PoolConfig
from deap_nn.structure.space import OPTIONS, Space
from deap_nn.structure.training import FoldTrainer

type StructureSpec = dict[str, Any]
"""The arguments of `Space.encode`."""


@dataclass(frozen=True)
class Preset:
    space: Space
    defaults: Defaults
    scored_fold_count: int
    flop_budget: float
    pool: PoolConfig
    smoothing: float = 0.0
    initial_structures: tuple[StructureSpec, ...] = ()
    """The first `BASELINE_COUNT` of them are the baselines of `StructureFitness`."""


BASELINE_COUNT = 3
PAPER_FOLD_COUNT = 4

_MIN_FLOPS = 7e8
_MAX_SEARCH_FLOPS = 1.5e9
_MAX_POOL_FLOPS = 1e11
# A target whose skewness exceeds _MIN_SKEWNESS also gets structures that learn its logarithm.
_MIN_SKEWNESS = 1.0
# If the scales include less than _SPARSE_FRACTION of the columns, most structures use them.
_SPARSE_FRACTION = 0.25
# With at most _MAX_UNSCALED_COLUMNS columns, no perceptron starts with the scales.
_MAX_UNSCALED_COLUMNS = 16

_PRIOR_WEIGHTS: dict[Any, float] = {
    "silu": 4, "tanh": 2, "sine": 1.5, "sigmoid": 0.3, "linear": 0.3,
    ("width", 2): 0.5, ("width", 16): 2, ("skip", True): 0.5,
    ("target", "logs"): 0.3, ("inputs", "logs"): 0.5, ("inputs", "whitened"): 0.3,
}  # fmt: skip

_SILU, _SINE, _TANH, _RELU = ["silu"] * 2, ["sine"] * 2, ["tanh"] * 3, ["relu"] * 2
_GAUSSIAN, _MIXED = ["gaussian"] * 2, ["tanh", "silu", "sine", "gaussian"]


def _define(
    hidden: list[list[str]], width: int, inputs: str, training: str, **options: Any
) -> StructureSpec:
    return {"hidden": hidden, "width": width, "inputs": inputs, "training": training} | options


# Structures for smooth, stepped, noisy and nearly linear tables, in order of priority.
_STRUCTURES = (
    _define([_SILU, _SILU], 16, "ramps", "long"),
    _define([], 1, "ramps", "decay"),
    _define([_TANH], 2, "plain", "sparse", columns="evolved"),
    _define([_SILU, _SILU + _RELU[:1]], 16, "curved", "brief"),
    _define([_SILU + _RELU[:1], _RELU], 16, "plain", "dropout"),
    _define([_SILU, _SILU], 16, "ranks", "noise"),
    _define([_SINE, _SINE], 16, "steep ramps", "long"),
    _define([_SILU, _SILU], 16, "ramps", "sparse"),
    _define([_SILU, _SILU], 16, "ranks", "sparse"),
    _define([_SILU, _SILU, _SILU], 16, "plain", "long", columns="evolved"),
    _define([_GAUSSIAN, _GAUSSIAN], 16, "ranks", "long", columns="evolved"),
    _define([_MIXED], 2, "logs", "decay", target="logs", skip=True),
    _define([_SILU, _SILU], 16, "ramps", "brief"),
    _define([_SINE + _SILU, _SINE[:1] + _SILU[:1]], 2, "plain", "decay", columns="evolved"),
)
_COLLINEAR_STRUCTURES = (
    _define([], 1, "whitened", "decay"),
    _define([_MIXED], 1, "whitened", "sparse", skip=True),
    _define([_SILU], 1, "whitened", "sparse"),
)
_LOG_ADDITIVE_STRUCTURE = _define([], 1, "ramps", "decay", target="logs")
_SKEWED_STRUCTURE = _define([_SILU, _SILU], 16, "curved", "sparse", target="logs")
_LINEAR_STRUCTURE = _define([], 1, "plain", "long")


def _compute_flop_budgets(trainer: FoldTrainer) -> tuple[float, float]:
    """Return the multiply-adds of a training in the search, and the multiple of that in a pool.

    At an effort of 1, both take about 15 ms on the smallest tables, and grow to 35 ms and 2.5 s.
    """
    row_count, budget = len(trainer.X), trainer.budget
    search = np.clip(_MIN_FLOPS * (row_count / 1000) ** 0.9, _MIN_FLOPS, _MAX_SEARCH_FLOPS)
    pool = np.clip(_MIN_FLOPS * (row_count / 64) ** 0.55, _MIN_FLOPS, _MAX_POOL_FLOPS)
    multiplier = max(pool / search * budget.pool_flop_factor, 1)
    return float(search * budget.search_flop_factor), float(multiplier)


def create_paper_preset(trainer: FoldTrainer, radial: bool) -> Preset:
    flop_budget, multiplier = _compute_flop_budgets(trainer)
    pool = PoolConfig(
        20, multiplier, is_complementary=False, fold_networks="first", reports_out_of_fold=False
    )
    return Preset(Space(), Defaults(20, 10, hall_size=100), 1, flop_budget, pool)


def create_tuned_preset(trainer: FoldTrainer, radial: bool) -> Preset:
    budget, targets, options = trainer.budget, trainer.targets, dict(OPTIONS)
    log_scaling = trainer.target_scalings["logs"]
    if log_scaling is None or not log_scaling.table[:, USE_ASINH].any():
        del options["target"]
    if trainer.scales is None:
        del options["columns"]
    skewness = np.abs((targets.standard_values**3).mean(axis=0)).max()
    is_skewed = "target" in options and skewness > _MIN_SKEWNESS

    structures = list(_STRUCTURES)
    if targets.loss.numeric and not targets.loss.quadratic:
        structures.insert(BASELINE_COUNT, _LINEAR_STRUCTURE)
    structures += _COLLINEAR_STRUCTURES if trainer.transforms.is_collinear else ()
    structures += [_LOG_ADDITIVE_STRUCTURE] if "target" in options else []
    structures += [_SKEWED_STRUCTURE] if is_skewed else []

    members: list[Member] = [
        RadialMember("city-block", "evolved"),
        RadialMember("laplace", "evolved"),
        *([RadialMember("gaussian", "all")] if budget.has_gaussian_member else []),
        *([RadialMember("city-block", "evolved", "logs")] if is_skewed else []),
    ]
    members = [member for member in members if radial and member.is_applicable(trainer)]

    validation_counts = np.cumsum([len(rows) for _, rows in trainer.folds])
    scored_fold_count = int(np.searchsorted(validation_counts, budget.min_validation_rows)) + 1
    flop_budget, multiplier = _compute_flop_budgets(trainer)
    return Preset(
        Space(options=options, odds=_PRIOR_WEIGHTS),
        Defaults(max(round(len(structures) * budget.population_fraction), 3), 1, hall_size=60),
        min(scored_fold_count, len(trainer.folds)),
        flop_budget,
        PoolConfig(
            budget.pool_size,
            multiplier,
            is_complementary=True,
            fold_networks="mean",
            reports_out_of_fold=True,
            baseline_members=tuple(members[:2]),
            other_members=tuple(members[2:]),
        ),
        smoothing=0.15,
        initial_structures=tuple(_assign_columns(structures, trainer.scales)),
    )


def _assign_columns(
    structures: list[StructureSpec], scales: np.ndarray | None
) -> list[StructureSpec]:
    """Return `structures` with the values of the `columns` gene that suit `scales`."""
    if scales is None:
        return structures
    if scales.astype(bool).mean() < _SPARSE_FRACTION:
        # The excluded columns would dominate the inputs, so only every fourth structure reads them.
        return [
            spec | {"columns": "all" if i % 4 == 1 or spec in _COLLINEAR_STRUCTURES else "evolved"}
            for i, spec in enumerate(structures)
        ]
    if len(scales) <= _MAX_UNSCALED_COLUMNS:
        # A perceptron can weight a few columns itself, and learns weak effects that scales hide.
        return [spec | {"columns": "all"} for spec in structures]
    return structures


PRESETS = {"paper": create_paper_preset, "tuned": create_tuned_preset}
