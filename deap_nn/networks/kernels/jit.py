"""The Numba decorators and options for all kernels of the package."""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba
import numpy as np

# float32 constants keep the other operand's precision. A Python float would promote float32.
ZERO, HALF, ONE, TWO = np.float32(0), np.float32(0.5), np.float32(1), np.float32(2)

# The flags `nnan` and `ninf` are omitted, because they would optimize away checks for NaN.
_OPTIONS: dict[str, Any] = {
    "nogil": True,
    "no_cfunc_wrapper": True,
    "error_model": "numpy",
    "fastmath": {"reassoc", "contract", "arcp", "nsz"},
}

# Numba invalidates a cached kernel only if the file that defines it changes. Any kernel may call
# functions from this directory, so the directory's digest is part of every cache name.
_SOURCES = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
_DIGEST = hashlib.sha256(_SOURCES).hexdigest()[:8]


def kernel(function: Callable[..., Any]) -> Any:
    """Compile a function that Python calls: on first use, without the GIL, cached on disk."""
    function.__qualname__ += "_" + _DIGEST
    try:
        return numba.njit(cache=True, **_OPTIONS)(function)
    except RuntimeError:  # No cache directory is writable, as in a read-only installation.
        return numba.njit(**_OPTIONS)(function)


def helper(function: Callable[..., Any]) -> Any:
    """Compile a function that only kernels call, and that neither allocates nor returns arrays.

    It has no Python wrapper, which shortens compilation, and no reference counting, whose atomic
    updates cause contention between threads that use the same array.
    """
    helper_options: dict[str, Any] = {"no_cpython_wrapper": True, "_nrt": False}
    return numba.njit(**helper_options, **_OPTIONS)(function)
