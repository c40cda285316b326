"""Helpers for the speed benchmarks: options, timers, Markdown tables and subprocess calls."""

import argparse
import json
import subprocess
import sys
import time
from pathlib import Path

from sklearn.datasets import make_friedman1


def run_sections(description, sections):
    """Run the sections that `--only` names, or all. Each takes the parsed options."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--quick", action="store_true", help="small sizes, for a smoke test")
    parser.add_argument("--only", nargs="+", choices=sections, default=list(sections))
    parser.add_argument("--peers", help="a Python interpreter with pyoperon and thefittest")
    options = parser.parse_args()
    for name in options.only:
        sections[name](options)


def make_friedman_data(rows, columns, seed=0):
    return make_friedman1(rows, columns, noise=1.0, random_state=seed)


def time_call(function, *args, **kwargs):
    """Return the duration of one call in seconds, and its result."""
    start_time = time.perf_counter()
    result = function(*args, **kwargs)
    return time.perf_counter() - start_time, result


def measure_min_seconds(function, *args, timeout=0.15):
    """Call `function` repeatedly for `timeout` seconds, and return the shortest duration."""
    deadline = time.perf_counter() + timeout
    times = [time_call(function, *args)[0]]
    while time.perf_counter() < deadline:
        times.append(time_call(function, *args)[0])
    return min(times)


def format_duration(seconds):
    unit, scale = ("s", 1) if seconds >= 1 else ("ms", 1e3) if seconds >= 1e-3 else ("µs", 1e6)
    return f"{seconds * scale:.3g} {unit}"


def print_heading(title, *columns):
    print(f"\n### {title}\n")
    print_row(*columns)
    print_row(*["---"] * len(columns))


def print_row(*values):
    print("| " + " | ".join(map(str, values)) + " |", flush=True)


def call_isolated_peer(python, name, **arguments):
    """Call a function of isolated_peers.py under the interpreter `python`."""
    command = [python, Path(__file__).with_name("isolated_peers.py"), name]
    result = subprocess.run(command, input=json.dumps(arguments), capture_output=True, text=True)
    if result.returncode:
        sys.exit(result.stderr)
    return json.loads(result.stdout.splitlines()[-1])
