"""The envelope of models and checkpoints: versioned JSON with a checksum, written atomically."""

import base64
import hashlib
import json
import math
import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from deap_nn.support.paths import FilePath, check_path, replace_file

MODEL_VERSION = 3
CHECKPOINT_VERSION = 3
MAX_BYTES = 2**30

_VERSIONS = {"model": MODEL_VERSION, "checkpoint": CHECKPOINT_VERSION}
_DTYPES = {
    name: np.dtype(name).newbyteorder("<")
    for name in (
        *("bool", "float16", "float32", "float64"),
        *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)),
    )
}
# Editors on Windows prepend a byte-order mark, which `json.loads` also skips.
_HEADER_PATTERN = re.compile(
    rb'(?:\xef\xbb\xbf)?\s*\{\s*"format"\s*:\s*"deap_nn (\w+)"\s*,\s*"version"\s*:\s*(\d+)\s*,'
)


class NeedsNewerReleaseError(ValueError):
    """A valid file refers to a feature that this release lacks."""


class Document(dict[str, Any]):
    """The content of a file, with the `version` of its format."""

    def __init__(self, content: dict[str, Any], version: int) -> None:
        super().__init__(content)
        self.version = version


def write_export(path: FilePath, content: bytes) -> None:
    """Replace the file at `path` atomically, unless it is a checkpoint."""
    replace_file(check_output_path(path), [content])


def check_output_path(path: FilePath) -> Path:
    """Return the path of a file that can be written without destroying a checkpoint."""
    file = check_path("path", path)
    if _read_kind(file) == "checkpoint":
        raise ValueError(f"{file} is a checkpoint, which would be destroyed. Choose another path.")
    return file


def write_document(
    path: Path,
    kind: str,
    content: dict[str, Any],
    precondition: Callable[[Path], None] | None = None,
) -> str:
    """Call `replace_file`, and return the checksum. A `Document` keeps its version."""
    version = content.version if isinstance(content, Document) else _VERSIONS[kind]
    body = json.dumps(content, separators=(",", ":"), default=_encode_numpy).encode()
    check_condition(len(body) < MAX_BYTES - 256, f"A file may have at most {MAX_BYTES} bytes.")
    release = sys.modules["deap_nn"].__version__
    checksum = _compute_checksum(body, kind)
    header = (
        f'{{"format":"deap_nn {kind}","version":{version},'
        f'"written_by":"deap_nn {release}","sha256":"{checksum}"'
    )
    replace_file(path, [header.encode(), b',"content":', body, b"}\n"], precondition)
    return checksum


def read_checksum(path: Path) -> str | None:
    """Return the checksum that the file's header states, without reading its content."""
    with path.open("rb") as file:
        match = re.search(rb'"sha256"\s*:\s*"(\w+)"', file.read(512))
    return match[1].decode() if match else None


def _read_kind(path: Path) -> str | None:
    """Return "model" or "checkpoint" if the file exists and has that header."""
    try:
        with path.open("rb") as file:
            header = _HEADER_PATTERN.match(file.read(256))
    except OSError:
        return None
    return header[1].decode() if header else None


def read_document(path: Path, kind: str) -> Document:
    """Return the `content` of `write_document`, or raise a ValueError that names the cause."""
    with open(path, "rb") as file:
        header = _HEADER_PATTERN.match(file.read(256))
        if header is None:
            raise ValueError(f"{path} is not a deap_nn {kind} file.")
        if header[1].decode() != kind:
            raise ValueError(f"{path} is a deap_nn {header[1].decode()}, not a {kind}.")
        if (version := int(header[2])) > _VERSIONS[kind]:
            raise ValueError(
                f"{path} has format version {version}, but this deap_nn reads up to "
                f"{_VERSIONS[kind]}: upgrade deap_nn to open it."
            )
        if os.fstat(file.fileno()).st_size > MAX_BYTES:
            raise ValueError(f"{path} is larger than the limit of {MAX_BYTES} bytes.")
        file.seek(0)
        text = file.read()
    with wrap_parse_errors(path):
        check_condition(version >= 1, "there is no version 0")
        document = json.loads(text)
        body = json.dumps(document["content"], separators=(",", ":")).encode()
        check_condition(
            _compute_checksum(body, kind) == document["sha256"], "its checksum does not match"
        )
        return Document(json.loads(body, object_hook=_decode_array), version)


@contextmanager
def wrap_parse_errors(path: object) -> Iterator[None]:
    """Convert the errors that invalid content causes to a ValueError that names `path`."""
    try:
        yield
    except NeedsNewerReleaseError as error:
        raise ValueError(f"{path} needs a newer release of deap_nn: {error}.") from error
    except RecursionError as error:
        raise ValueError(
            f"{path} is corrupt: JSON may nest at most as deep as Python's recursion limit."
        ) from error
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error).rstrip(".")
        raise ValueError(f"{path} is corrupt or truncated: {cause[:300]}.") from error


def check_condition(condition: object, message: str) -> None:
    if not condition:
        raise ValueError(message)


def _compute_checksum(body: bytes, kind: str) -> str:
    # Other JSON tools read every number as a double. A model's checksum tolerates that. A
    # checkpoint's must not, since its generator states have 128-bit integers.
    if kind == "model":
        content = json.loads(body, parse_int=_parse_double, parse_float=_parse_double)
        body = json.dumps(content, separators=(",", ":"), sort_keys=True).encode()
    return hashlib.sha256(body).hexdigest()


def _parse_double(text: str) -> float:
    return float(text) or 0.0  # Normalizes -0.0.


def to_builtin(value: Any) -> Any:
    return value.item() if isinstance(value, np.generic) else value


def _encode_numpy(value: Any) -> Any:
    if isinstance(value, np.generic):
        return value.item()
    if not isinstance(value, np.ndarray) or value.dtype.name not in _DTYPES:
        raise TypeError(
            "A file can store only numbers, text, lists, dicts and numeric arrays; "
            f"got a {type(value).__name__}: {value!r:.80}."
        )
    stored = value.dtype.name
    with np.errstate(all="ignore"):
        # Training is in float32, so most weights can be stored in it without loss.
        if stored == "float64" and (value.astype(np.float32) == value).all():
            stored = "float32"
    data = base64.b64encode(value.astype(_DTYPES[stored]).tobytes()).decode()
    return {"dtype": value.dtype.name, "stored": stored, "shape": value.shape, "base64": data}


def _decode_array(record: dict[str, Any]) -> Any:
    if not record.keys() >= {"dtype", "stored", "shape", "base64"}:
        return record
    dtypes, shape = (record["stored"], record["dtype"]), record["shape"]
    check_condition(
        dtypes[0] == dtypes[1] or dtypes == ("float32", "float64"), "an array has a wrong type"
    )
    values = np.frombuffer(base64.b64decode(record["base64"], validate=True), _DTYPES[dtypes[0]])
    check_condition(
        all(type(n) is int and n >= 0 for n in shape) and math.prod(shape) == len(values),
        "an array does not have its stated shape",
    )
    with np.errstate(invalid="ignore"):
        return values.astype(dtypes[1]).reshape(shape)
