"""The sizes of all searches and trainings, as functions of the `effort` parameter."""

from dataclasses import dataclass
from typing import Any, Self

from deap_nn.support.checks import check_real


@dataclass(frozen=True)
class Budget:
    """Every quantity that depends on `effort`. No other module rescales that parameter."""

    fold_count: int
    feature_round_count: int
    """The maximum number of alternations between the column search and the input search."""
    input_run_count: int
    input_population_factor: float
    input_generation_factor: float
    input_pair_factor: float
    column_generations: int
    column_stall: int
    column_sample_rows: int
    population_fraction: float
    """The fraction of a preset's initial structures that the structure search evaluates."""
    min_validation_rows: float
    """A structure is scored on as many folds as it takes to validate this many rows."""
    search_flop_factor: float
    pool_flop_factor: float
    pool_size: int
    max_radial_centers: int
    radial_tuning_rows: int
    has_gaussian_member: bool
    formula_generations: int

    @classmethod
    def from_effort(cls, effort: Any) -> Self:
        """Validate `effort`, and return its budget."""
        effort = check_real("effort", effort, 0.01, 1000)
        reduction = min(effort, 1)
        return cls(
            fold_count=5 if effort >= 0.5 else 3,
            feature_round_count=max(round(3 * effort**0.25), 1),
            input_run_count=max(round(2 * effort**0.5), 1),
            input_population_factor=effort**0.25,
            input_generation_factor=reduction**0.25,
            input_pair_factor=effort**0.5,
            column_generations=max(round(12 * effort**0.5), 1),
            column_stall=max(round(4 * effort**0.5), 2),
            column_sample_rows=max(int(1024 * min(effort, effort**0.5)), 256),
            population_fraction=reduction**0.5,
            min_validation_rows=240 * max(effort, 1),
            search_flop_factor=effort ** (1 / 3),
            pool_flop_factor=reduction**0.5,
            pool_size=max(round(8 * effort**0.4), 2),
            max_radial_centers=min(int(1500 * effort ** (1 / 3)), 3000),
            radial_tuning_rows=max(int(2048 * reduction), 512),
            has_gaussian_member=effort >= 1,
            formula_generations=round(4 * effort**0.5),
        )
