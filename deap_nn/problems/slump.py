"""UCI's Concrete Slump Test (I-Cheng Yeh 2007, Cement and Concrete Composites 29(6), 474-480)."""

import csv
import re
from os import PathLike
from pathlib import Path

import numpy as np
from sklearn.datasets import fetch_file, get_data_home

from deap_nn.support.checks import check_choice

SLUMP_URL = (
    "https://archive.ics.uci.edu/ml/machine-learning-databases/concrete/slump/slump_test.data"
)
SLUMP_INPUTS = (
    "cement",
    "slag",
    "fly_ash",
    "water",
    "superplasticizer",
    "coarse_aggregate",
    "fine_aggregate",
)
"""The column names of the `X` that `concrete_slump` returns."""

_FILE_NAME = "slump_test.data"
# The prefixes of the column names in UCI's header: the inputs, followed by the measurements.
_HEADER_PREFIXES = (
    *("cement", "slag", "fly ash", "water", "sp", "coarse aggr", "fine aggr"),
    *("slump", "flow", "compressive strength"),
)
_TARGET_COLUMNS: dict[str, int | slice] = {
    "strength": 9,
    "slump": 7,
    "flow": 8,
    "all": slice(7, 10),
}


def concrete_slump(
    path: str | PathLike[str] | None = None, *, target: str = "strength", url: str = SLUMP_URL
) -> tuple[np.ndarray, np.ndarray]:
    """Return the 103 concrete mixes, with the columns `SLUMP_INPUTS`, and their measurements.

    Parameters
    ----------
    path : path, optional
        UCI's `slump_test.data`, or a directory, to which the file is downloaded if it is absent.
        The default is the directory `deap_nn` in scikit-learn's data home (`SCIKIT_LEARN_DATA`).
        Columns are matched by their header, in any order.
    target : {"strength", "slump", "flow", "all"}
        "all" gives three columns: slump, flow and 28-day compressive strength.
    url : str
        The download URL.
    """
    columns = _TARGET_COLUMNS[check_choice("target", target, _TARGET_COLUMNS)]
    if path is None:
        path = Path(get_data_home()) / "deap_nn"
        path.mkdir(exist_ok=True)
    file = Path(path).expanduser()
    if not file.exists():
        raise FileNotFoundError(f"path must be an existing file or directory; got {str(path)!r}.")
    file = file / _FILE_NAME if file.is_dir() else file
    table = _read_table(file) if file.exists() else _download_table(url, file)
    return table[:, : len(SLUMP_INPUTS)].copy(), table[:, columns].copy()


def _download_table(url: str, file: Path) -> np.ndarray:
    try:
        fetch_file(url, folder=file.parent, local_filename=file.name, n_retries=0)
    except OSError as error:
        raise OSError(
            f"Could not download {url} ({error}). Save it as {file}, or pass path."
        ) from error
    try:
        return _read_table(file)
    except ValueError:
        file.unlink()  # Otherwise a downloaded error page would remain as the cached data.
        raise


def _read_table(file: Path) -> np.ndarray:
    """Return the columns in the order of `_HEADER_PREFIXES`."""
    message = f"{file} is not UCI's {_FILE_NAME}, a CSV file with a header and 103 rows"
    lines = file.read_text(encoding="utf-8-sig", errors="replace").splitlines()
    try:
        header, *rows = [row for row in csv.reader(lines) if "".join(row).strip()] or [[]]
        indices = [_find_column(header, prefix) for prefix in _HEADER_PREFIXES]
        if len(rows) != 103 or any(len(row) != len(header) for row in rows):
            raise ValueError(f"it has {len(rows)} rows, which must each have {len(header)} fields")
        return np.array([[float(row[index]) for index in indices] for row in rows])
    except (ValueError, csv.Error) as error:
        raise ValueError(f"{message}: {error}.") from error


def _find_column(header: list[str], prefix: str) -> int:
    names = [" ".join(re.findall("[a-z]+", name.lower())) for name in header]
    indices = [index for index, name in enumerate(names) if name.startswith(prefix)]
    if len(indices) != 1:
        raise ValueError(f"its header has {len(indices)} columns called {prefix!r}")
    return indices[0]
