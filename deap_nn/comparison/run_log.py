"""The record of each finished run, and the CSV file that stores these records."""

import codecs
import csv
import io
import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from os import PathLike
from pathlib import Path
from typing import Any, Self

import moocore
import numpy as np
from deap import tools
from numpy.typing import ArrayLike

from deap_nn.evolution import PENALTY, Run
from deap_nn.support.checks import as_floats, check_finite
from deap_nn.support.json_envelope import write_export
from deap_nn.support.paths import to_path

Row = dict[str, Any]

KEY_COLUMNS = ("name", "seed", "budget")
"""The columns that identify a run. All others are numeric, except for `TRACE_COLUMN`."""

TRACE_COLUMN = "curve_and_front"
"""The column that contains a run's `Trace`, as JSON."""

# Spreadsheets evaluate text that starts with =, +, - or @, unless an apostrophe precedes it. The
# pattern also matches escaped text, so that escaping is reversible.
_FORMULA_PATTERN = re.compile(r"'*(?:\s*[=+\-@]|[\t\r\n])")

_MAX_CURVE_POINTS = 200
# The time to compute a hypervolume is exponential in the number of objectives.
_MAX_OBJECTIVE_COUNT = 6


@dataclass(frozen=True)
class Trace:
    """One run's convergence curve and Pareto front.

    Attributes
    ----------
    curve : dict from column name to list
        A subset of the logbook's records. `nevals` counts the evaluations since the previous one.
    weights : list of float
        The objectives' weights. Like `front`, it is empty unless there are 2 to 6 objectives.
    front : list of lists
        The fitness values of `run.front`.
    """

    curve: dict[str, list[float]]
    weights: list[float]
    front: list[list[float]]

    @classmethod
    def from_run(cls, run: Run) -> Self:
        columns = ("gen", "nevals", "best", "loss", "seconds")
        table = np.array(run.logbook.select(*columns), dtype=float)
        table[1], last_index = table[1].cumsum(), table.shape[1] - 1
        # The curve is a step function, so the records in which it changes describe it exactly.
        indices = np.flatnonzero((np.diff(table[2:4], prepend=np.nan) != 0).any(axis=0))
        if len(indices) > _MAX_CURVE_POINTS:
            # Half of the points are evenly spaced over the changes. The other half are evenly
            # spaced over the generations, which preserves the level of each long plateau.
            grid = np.linspace(0, 1, _MAX_CURVE_POINTS // 2)
            by_generation = indices.searchsorted(grid * last_index, side="right") - 1
            indices = indices[np.union1d((grid * (len(indices) - 1)).astype(int), by_generation)]
        table = table[:, np.union1d(indices, [last_index])]
        table[1] = np.diff(table[1], prepend=0)
        curve = dict(zip(columns, table.tolist(), strict=True))
        weights = list(map(float, run.best.fitness.weights))
        if not 1 < len(weights) <= _MAX_OBJECTIVE_COUNT:
            return cls(curve, [], [])
        front = [list(map(float, individual.fitness.values)) for individual in run.front]
        return cls(curve, weights, [values for values in front if abs(values[0]) < PENALTY])

    def __str__(self) -> str:
        return json.dumps(asdict(self), separators=(",", ":"))

    def to_logbook(self) -> tools.Logbook:
        logbook = tools.Logbook()
        for values in zip(*self.curve.values(), strict=True):
            logbook.record(**dict(zip(self.curve, values, strict=True)))
        return logbook


def compute_hypervolumes(traces: Sequence[Trace], reference: ArrayLike | None) -> list[float]:
    """Return each front's hypervolume, or an empty list if the objectives differ between traces.

    The default `reference` lies 10 % of the range beyond the worst value on any of the fronts.
    """
    directions = {tuple(np.sign(trace.weights).tolist()) for trace in traces}
    if len(directions) != 1 or not any(trace.front for trace in traces):
        if reference is not None:
            raise ValueError("reference requires algorithms with the same 2 to 6 objectives.")
        return []
    signs = -np.array(directions.pop())
    fronts = [signs * np.reshape(trace.front, (-1, len(signs))) for trace in traces]
    if reference is None:
        ranges = np.ptp(np.vstack(fronts), axis=0)
        point = np.vstack(fronts).max(axis=0) + np.where(ranges > 0, 0.1 * ranges, 1)
    else:
        point = as_floats("reference", reference)
        if point.shape != signs.shape:
            raise ValueError(
                f"reference must have a value for each of {len(signs)} objectives; "
                f"got {reference!r}."
            )
        check_finite("reference", point)
        point = signs * point
    return [float(moocore.hypervolume(front, ref=point)) if len(front) else 0.0 for front in fronts]


def check_csv_path(path: Any) -> Path:
    if not isinstance(path, str | PathLike) or (file := to_path("path", path)).is_dir():
        raise ValueError(f"path must name a CSV file; got {path!r}.")
    return file


def list_columns(rows: Sequence[Row]) -> list[str]:
    return list(dict.fromkeys([*KEY_COLUMNS, *(column for row in rows for column in row)]))


def _escape_formula(value: Any) -> Any:
    return "'" + value if isinstance(value, str) and _FORMULA_PATTERN.match(value) else value


def _unescape_formula(text: str) -> str:
    return text.removeprefix("'") if _FORMULA_PATTERN.match(text) else text


def _encode_records(records: Iterable[Iterable[Any]]) -> bytes:
    text = io.StringIO()
    csv.writer(text, lineterminator="\n").writerows(
        map(_escape_formula, record) for record in records
    )
    return text.getvalue().encode()


def write_rows(path: Path, rows: Sequence[Row]) -> None:
    """Replace the file atomically, unless it is a checkpoint."""
    path.parent.mkdir(parents=True, exist_ok=True)
    columns = list_columns(rows)
    write_export(path, _encode_records([columns, *(map(row.get, columns) for row in rows)]))


def read_rows(path: Path) -> tuple[list[Row], bool]:
    """Return the file's rows, and whether the last of them lacks a line terminator.

    An incomplete last record, as an interrupted write leaves it, is skipped.
    """
    message = f"path must be a CSV file that compare wrote, but {path}"
    try:
        # The incremental decoder tolerates a file that was truncated within a character.
        text = codecs.getincrementaldecoder("utf-8-sig")().decode(path.read_bytes())
    except UnicodeDecodeError as error:
        raise ValueError(f"{message} is not encoded in UTF-8. Save it as CSV UTF-8.") from error
    if not text:
        return [], False
    # The csv module refuses fields over 128 kB by default, and a large Pareto front exceeds that.
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    stream = io.StringIO(text, newline="")
    reader = csv.reader(stream)
    header = list(map(_unescape_formula, next(reader)))
    columns = list(filter(None, header))
    if not set(KEY_COLUMNS) <= set(columns) or len(set(columns)) < len(columns):
        raise ValueError(
            f"{message} has the header {','.join(header)!r:.100}. It must have the columns "
            f"{', '.join(KEY_COLUMNS)}, each column once, and a comma as the delimiter."
        )
    rows: dict[tuple[str, int, str], Row] = {}
    is_unterminated = False
    # Spreadsheets can append empty records.
    for record in filter(any, reader):
        is_unterminated = stream.tell() == len(text) and not text.endswith(("\n", "\r"))
        try:
            row = _parse_record(header, record)
        except (TypeError, ValueError) as error:
            if is_unterminated and len(record) <= len(header):
                return list(rows.values()), False
            raise ValueError(f"{message} is corrupt in line {reader.line_num}: {error}") from error
        if rows.setdefault((row["name"], row["seed"], row["budget"]), row) is not row:
            raise ValueError(f"{message} has two runs of {row['name']!r} with seed {row['seed']}.")
    return list(rows.values()), is_unterminated


def _parse_record(header: list[str], record: list[str]) -> Row:
    if len(record) != len(header):
        raise ValueError(f"it has {len(record)} fields, and the header has {len(header)}.")
    row: Row = dict.fromkeys(KEY_COLUMNS)
    for column, field in zip(header, record, strict=True):
        try:
            if column in ("name", "budget"):
                row[column] = _unescape_formula(field)
            elif column == "seed":
                row[column] = int(field)
            elif field and not column:
                raise ValueError("the column has no name")
            elif field:
                row[column] = Trace(**json.loads(field)) if column == TRACE_COLUMN else float(field)
        except (TypeError, ValueError) as error:
            raise ValueError(f"column {column!r} has the value {field!r:.40}: {error}.") from error
    return row


class RunLog:
    """The rows of all finished runs, mirrored in the CSV file `path` unless that is None.

    Attributes
    ----------
    rows : dict from (name, seed) to row
    unverified_key : (name, seed) or None
        The run in a last line without a terminator, whose last number may have been truncated.
    """

    def __init__(self, path: str | PathLike[str] | None, budget: str) -> None:
        self.path = None if path is None else check_csv_path(path)
        rows, is_unterminated = (
            read_rows(self.path) if self.path and self.path.exists() else ([], False)
        )
        if other_budgets := {row["budget"] for row in rows} - {budget}:
            raise ValueError(
                f"path contains runs with the budget {other_budgets.pop()!r}, not {budget!r}. "
                "Use another file."
            )
        self.rows = {(row["name"], row["seed"]): row for row in rows}
        self.unverified_key = list(self.rows)[-1] if is_unterminated else None
        # Empty, so that the first new row rewrites the file, without any incomplete record.
        self._columns: list[str] = []

    def has_run(self, name: str, seed: int) -> bool:
        return (name, seed) in self.rows and (name, seed) != self.unverified_key

    def add_row(self, row: Row) -> None:
        is_new = (row["name"], row["seed"]) not in self.rows
        self.rows[row["name"], row["seed"]] = row
        if self.path is None:
            return
        if is_new and row.keys() <= set(self._columns):
            with self.path.open("ab") as file:
                file.write(_encode_records([map(row.get, self._columns)]))
        else:
            rows = list(self.rows.values())
            write_rows(self.path, rows)
            self._columns = list_columns(rows)
