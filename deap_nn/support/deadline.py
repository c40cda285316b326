"""A clock that excludes Numba's compilation time, so that a first run gets its full `max_time`."""

import math
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self

from numba.core import event
from tqdm.auto import tqdm


class _CompilationListener(event.Listener):
    """Measures compilation time. Numba compiles under one lock, so its calls never overlap."""

    def __init__(self) -> None:
        self.depth = 0
        self.compilation_seconds = 0.0
        self.paused_at: float | None = None
        self.verbose_caller_count = 0
        self.has_announced = False

    def on_start(self, event: Any) -> None:
        if not self.depth:
            self.paused_at = read_clock()
        self.depth += 1
        if self.verbose_caller_count and not self.has_announced:
            self.has_announced = True
            tqdm.write("Compiling kernels: up to 30 s, on first use only.", file=sys.stderr)

    def on_end(self, event: Any) -> None:
        self.depth -= 1
        if not self.depth and self.paused_at is not None:
            self.compilation_seconds, self.paused_at = time.monotonic() - self.paused_at, None


_LISTENER = _CompilationListener()
event.register("numba:compile", _LISTENER)


def read_clock() -> float:
    """Return monotonic seconds, excluding compilation."""
    paused_at = _LISTENER.paused_at
    return time.monotonic() - _LISTENER.compilation_seconds if paused_at is None else paused_at


@contextmanager
def report_compilation(verbose: object) -> Iterator[None]:
    """If `verbose`, print a message when a kernel is first compiled in this context."""
    _LISTENER.verbose_caller_count += bool(verbose)
    try:
        yield
    finally:
        _LISTENER.verbose_caller_count -= bool(verbose)


class Deadline:
    """The time at which a long computation must end. `seconds=None` sets no limit."""

    def __init__(self, seconds: float | None = None) -> None:
        self._end = math.inf if seconds is None else read_clock() + seconds

    def __getstate__(self) -> tuple[float]:
        # Another process has another clock, so a deadline is pickled as wall time.
        return (self._end - read_clock() + time.time(),)

    def __setstate__(self, state: tuple[float]) -> None:
        self._end = state[0] - time.time() + read_clock()

    @property
    def remaining_seconds(self) -> float:
        return max(self._end - read_clock(), 0.0)

    @property
    def passed(self) -> bool:
        return read_clock() >= self._end

    def allocate_seconds(self, fraction: float) -> float | None:
        """Return `fraction` of the remaining seconds, or None if there is no limit."""
        return None if self._end == math.inf else fraction * self.remaining_seconds

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        """Expire immediately, which stops the threads that are still training after Ctrl-C."""
        self._end = -math.inf
