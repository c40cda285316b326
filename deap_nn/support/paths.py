"""Validation of paths, and atomic replacement of files."""

import os
import stat
import uuid
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

FilePath = str | os.PathLike[str]

PACKAGE_PREFIXES = (f"{Path(__file__).parents[1]}{os.sep}",)
"""The `skip_file_prefixes` that attribute a warning to the first caller outside this package."""


def to_path(name: str, path: Any) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"{name} must be the path of a file; got {type(path).__name__}.")
    return Path(path).expanduser()


def check_path(name: str, path: Any) -> Path:
    """Return the resolved path of a writable file, so that no long run ends in a failed write."""
    file = to_path(name, path).resolve()
    if file.exists() and not file.is_file():
        raise ValueError(f"{name} must be the path of a regular file, but {file} is not one.")
    if not file.parent.is_dir():
        raise FileNotFoundError(f"{name} must be in an existing directory; got {file.parent}.")
    if not os.access(file.parent, os.W_OK):
        raise PermissionError(f"{name} must be in a writable directory; got {file.parent}.")
    return file


def replace_file(
    path: Path, parts: Iterable[bytes], precondition: Callable[[Path], None] | None = None
) -> None:
    """Write the file atomically: a killed process leaves either the old or the new content.

    `precondition(path)` is called immediately before the replacement, and cancels it by raising.
    """
    temporary_path = path.with_name(f".deap_nn-{uuid.uuid4().hex}.tmp")
    try:
        mode = stat.S_IMODE(path.stat().st_mode) if path.exists() else None
        # The temporary file is never more accessible than the file that it replaces.
        opener = partial(os.open, mode=0o666 if mode is None else mode)
        with open(temporary_path, "xb", opener=opener) as file:
            if mode is not None:
                temporary_path.chmod(mode)  # Restores the bits that the umask has cleared.
            file.writelines(parts)
            file.flush()
            os.fsync(file.fileno())
        if precondition is not None:
            precondition(path)
        temporary_path.replace(path)
    except OSError as error:
        # ENOSPC names no file, and other errors name `temporary_path`, which the user never saw.
        raise OSError(error.errno, error.strerror or str(error), str(path)) from error
    finally:
        temporary_path.unlink(missing_ok=True)
