"""The command-line options of a reproduction, and the paths of its results."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from deap_nn import Comparison


@dataclass(frozen=True)
class Plan:
    runs: int
    quick: bool
    jobs: int
    data: Path | None
    output_directory: Path

    def get_options(self, experiment: str, case: str, run_fraction: float = 1.0) -> dict[str, Any]:
        """Return keywords for `compare` and `repeat`. A case uses `run_fraction` of `runs`."""
        return {
            "seeds": max(round(run_fraction * self.runs), min(self.runs, 2)),
            "path": self.output_directory / experiment / f"{case}.csv",
            "n_jobs": self.jobs,
            "verbose": f"{experiment}/{case}",
        }


def read_results(output_directory: Path, experiment: str) -> dict[str, Comparison]:
    """Return, by case, the results that `experiment` has written so far."""
    return {
        path.stem: Comparison.read(path)
        for path in sorted((output_directory / experiment).glob("*.csv"))
    }
