"""The results of a comparison, and their tables."""

import math
import re
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from os import PathLike
from typing import Self

import numpy as np
from deap import tools
from numpy.typing import ArrayLike

from deap_nn.comparison.run_log import (
    KEY_COLUMNS,
    TRACE_COLUMN,
    Row,
    check_csv_path,
    compute_hypervolumes,
    list_columns,
    read_rows,
    write_rows,
)
from deap_nn.comparison.statistics import (
    Estimate,
    apply_holm_correction,
    estimate_difference,
    estimate_mean,
    estimate_ratio,
)
from deap_nn.support.checks import check_choice

RUN_METRICS = ("best", "solved", "generations", "evaluations", "cpu_seconds")

# Characters that can start inline Markdown, HTML or TeX, or end a table cell. Those that are inert
# in their context, as in "cpu_seconds" and "[1, 2]", do not match, so plain text stays readable.
_MARKUP_PATTERN = re.compile(
    r"""[\\`*|$~\r\n\t] | <(?!\ ) | &(?=[#\w]) | (?<=\])[(\[] | (?<![^\W_])_ | _(?![^\W_])
    | ^\ | \ \Z""",
    re.VERBOSE,
)


def _escape_markup(match: re.Match[str]) -> str:
    # Markdown dialects agree on backslash escapes for only some characters.
    character = match[0]
    if character in "\\`*|([_":
        return "\\" + character
    return {"<": "&lt;", "&": "&amp;"}.get(character, f"&#{ord(character)};")


def markdown_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Return a Markdown table with aligned columns. Markup in the text is escaped."""
    lines = [[_MARKUP_PATTERN.sub(_escape_markup, text) for text in row] for row in [header, *rows]]
    widths = [max(3, *map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join(
        "| " + " | ".join(map(str.ljust, line, widths, strict=True)) + " |" for line in lines
    )


class Comparison:
    """The runs of `compare` or `repeat`. It prints as tables, with the first name as baseline.

    Parameters
    ----------
    rows : iterable of dict
    reference : array-like, optional
        The reference point of the metric `hypervolume`, with a value for each objective. By default
        it lies 10 % of the range beyond the worst value on any run's front.

    Attributes
    ----------
    rows : list of dict
        One for each run: `name`, `seed`, `budget` and its metrics. `pandas.DataFrame` takes them.
    names : list of str
    seeds : list of int
    metrics : list of str
    """

    def __init__(self, rows: Iterable[Row], reference: ArrayLike | None = None) -> None:
        self._rows_with_traces = list(rows)
        self.rows = [
            {key: row[key] for key in row if key != TRACE_COLUMN} for row in self._rows_with_traces
        ]
        if not self.rows:
            raise ValueError("rows must contain at least one run.")
        self.names = list(dict.fromkeys(row["name"] for row in self.rows))
        self.seeds = sorted({row["seed"] for row in self.rows})
        trace_indices = [i for i, row in enumerate(self._rows_with_traces) if TRACE_COLUMN in row]
        volumes = compute_hypervolumes(
            [self._rows_with_traces[i][TRACE_COLUMN] for i in trace_indices], reference
        )
        for i, volume in zip(trace_indices, volumes, strict=False):
            self.rows[i].setdefault("hypervolume", volume)
        self.metrics = list_columns(self.rows)[len(KEY_COLUMNS) :]

    @classmethod
    def read(cls, path: str | PathLike[str], reference: ArrayLike | None = None) -> Self:
        """Return the runs in a CSV file, which may be that of an unfinished comparison."""
        return cls(read_rows(check_csv_path(path))[0], reference)

    def write(self, path: str | PathLike[str]) -> None:
        """Write the runs to a CSV file. An existing file is replaced, unless it is a checkpoint."""
        write_rows(check_csv_path(path), self._rows_with_traces)

    def logbooks(self) -> dict[str, list[tools.Logbook]]:
        """Return each name's convergence curves, which `plot.convergence` draws.

        A logbook has the generations in which the best changed (at most 200), and the last one.
        """
        logbooks: dict[str, list[tools.Logbook]] = {}
        for row in self._rows_with_traces:
            if TRACE_COLUMN in row:
                logbooks.setdefault(row["name"], []).append(row[TRACE_COLUMN].to_logbook())
        if not logbooks:
            raise ValueError("This comparison has no curves: only runs of compare record them.")
        return logbooks

    def values(self, name: str, metric: str = "best") -> np.ndarray:
        """Return the metric for each of `seeds`; NaN where the run or its value is missing."""
        check_choice("name", name, self.names)
        check_choice("metric", metric, self.metrics)
        by_seed = {
            row["seed"]: row.get(metric, math.nan) for row in self.rows if row["name"] == name
        }
        return np.array([by_seed.get(seed, math.nan) for seed in self.seeds], dtype=float)

    def mean(self, name: str, metric: str = "best", confidence: float = 0.95) -> Estimate:
        """Return the metric's mean over seeds, with Student's confidence interval.

        A metric that is 0 or 1 in every run is a proportion, and gets Wilson's interval.
        """
        return estimate_mean(self.values(name, metric), confidence, self._is_binary(metric))

    def _is_binary(self, metric: str) -> bool:
        values = np.array([row.get(metric, math.nan) for row in self.rows], dtype=float)
        return bool(np.isin(values[~np.isnan(values)], (0, 1)).all())

    def difference(
        self,
        name: str,
        baseline: str,
        metric: str = "best",
        confidence: float = 0.95,
        corrected: bool = True,
    ) -> Estimate:
        """Return the mean of `name` minus `baseline`, paired by seed, with Wilcoxon's `p`.

        If `corrected`, `p` has Holm's correction for testing all other names against `baseline`.
        """
        test = partial(estimate_difference, is_binary=self._is_binary(metric))
        return self._test_against_baseline(test, name, baseline, metric, confidence, corrected)

    def ratio(
        self,
        name: str,
        baseline: str,
        metric: str = "best",
        confidence: float = 0.95,
        corrected: bool = True,
    ) -> Estimate:
        """Return the geometric mean of `name` over `baseline`, with `p` as in `difference`.

        It suits positive metrics that span orders of magnitude, such as errors and times.
        """
        return self._test_against_baseline(
            estimate_ratio, name, baseline, metric, confidence, corrected
        )

    def _test_against_baseline(
        self,
        test: Callable[..., Estimate],
        name: str,
        baseline: str,
        metric: str,
        confidence: float,
        corrected: bool,
    ) -> Estimate:
        baseline_values = self.values(check_choice("baseline", baseline, self.names), metric)
        estimate, other_p_values = test(self.values(name, metric), baseline_values, confidence), []
        for other_name in self.names if corrected else []:
            if other_name not in (name, baseline):
                # An algorithm with a nonpositive value has no ratio, and so no test.
                with suppress(ValueError):
                    other_p_values.append(test(self.values(other_name, metric), baseline_values).p)
        return estimate._replace(p=apply_holm_correction(estimate.p, other_p_values))

    def table(
        self, metric: str | None = None, baseline: str | None = None, confidence: float = 0.95
    ) -> str:
        """Return a Markdown table of one metric: each name's mean and paired difference.

        Parameters
        ----------
        metric : str, optional
            One of `metrics`; by default the first.
        baseline : str, optional
            The name that the others are tested against; by default the first.
        confidence : float
        """
        metric = self.metrics[0] if metric is None else metric
        baseline = self.names[0] if baseline is None else baseline
        rows = []
        for name in self.names:
            mean, values = self.mean(name, metric, confidence), self.values(name, metric)
            median = f"{np.nanmedian(values):.4g}" if mean.n else "nan"
            difference = self.difference(name, baseline, metric, confidence)
            test_columns = (
                ["", ""] if name == baseline else [f"{difference:+.3g}", f"{difference.p:.2g}"]
            )
            rows.append([name, str(mean.n), str(mean), median, *test_columns])
        header = [metric, "runs", f"mean [{100 * confidence:g} % interval]", "median"]
        p_label = "p (Holm)" if len(self.names) > 2 else "p"
        return markdown_table([*header, f"minus {baseline}", p_label], rows)

    def __repr__(self) -> str:
        detailed = [name for name in self.metrics if name == "best" or name not in RUN_METRICS]
        summarized = [name for name in self.metrics if name not in detailed]
        # Runs that stop at a target end with similar fitness, so their evaluations are compared.
        detailed += ["evaluations"] if {"solved", "evaluations"} <= set(summarized) else []
        tables = list(map(self.table, detailed))
        if summarized:
            rows = [
                [name, *(f"{self.mean(name, metric).value:.5g}" for metric in summarized)]
                for name in self.names
            ]
            tables.append(markdown_table(["mean", *summarized], rows))
        return "\n\n".join(tables)

    def _repr_markdown_(self) -> str:
        return repr(self)
