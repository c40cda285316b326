"""A fingerprint changes with the caller's data and seed, and with nothing else."""

import os
import subprocess
import sys
import threading
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from deap import tools
from scipy import sparse

from deap_nn import evolve, hybrid, problems
from deap_nn.evolution.fingerprint import compute_fingerprint


class Problem:
    def __init__(self, value):
        self.value, self.lock, self.cycle = value, threading.Lock(), self
        self.call_count = 0

    def evaluate(self, individual):
        self.call_count += 1
        return (sum(individual),)


def make_closure(value):
    data = np.full(3, value)
    return lambda individual: data @ individual


FACTORIES = {
    "path": lambda value: Path(f"{value}.csv"),
    "set": lambda value: {"a", frozenset({value, "b"})},
    "object": lambda value: SimpleNamespace(value=value),
    "bound method": lambda value: Problem(value).evaluate,
    "closure": make_closure,
    "decorated closure": lambda value: tools.DeltaPenalty(bool, 0)(make_closure(value)),
    "default argument": lambda value: lambda individual, value=value: value,
    "generator": np.random.default_rng,
    "masked array": lambda value: np.ma.masked_equal([1, 2], value),
    "sparse matrix": lambda value: sparse.csr_array([[value, 0]]),
    "pandas value": lambda value: pd.DataFrame({"a": ["x"], "b": [value]}),
    "pandas column name": lambda value: pd.DataFrame({f"a{value}": [0]}),
    "pandas index": lambda value: pd.Series([0], index=[value]),
    "polars": lambda value: pl.DataFrame({"a": ["x"], "b": [value]}),
    "arrow": lambda value: pa.table({"a": ["x"], "b": [value]}),
    "timestamp": lambda value: pd.Timestamp(2020, 1, value),
}


@pytest.mark.parametrize("kind", FACTORIES)
def test_fingerprint_changes_only_with_value(kind):
    first, duplicate, second = (compute_fingerprint(FACTORIES[kind](value)) for value in (1, 1, 2))
    assert first == duplicate != second


def test_unseeded_generators_have_equal_fingerprints():
    assert len({compute_fingerprint(np.random.default_rng()) for _ in range(2)}) == 1


def test_fingerprint_is_independent_of_hash_seed():
    expression = "compute_fingerprint(set('abcdefg'), {'key': frozenset('xyz')})"
    code = f"from deap_nn.evolution.fingerprint import compute_fingerprint; print({expression})"
    hash_seed = "2" if os.environ.get("PYTHONHASHSEED") == "1" else "1"
    environment = os.environ | {"PYTHONHASHSEED": hash_seed}
    output = subprocess.check_output([sys.executable, "-c", code], env=environment, text=True)
    assert output.strip() == compute_fingerprint(set("abcdefg"), {"key": frozenset("xyz")})


def test_stateful_evaluate_resumes_in_its_initial_or_final_state(make_onemax_toolbox, tmp_path):
    def run_evolution(problem, generations):
        toolbox = make_onemax_toolbox()
        toolbox.register("evaluate", problem.evaluate)
        return evolve(toolbox, 4, generations, checkpoint=tmp_path / "run.json")

    problem = Problem(1)
    for generations, candidate in enumerate([problem, problem, Problem(1)], start=1):
        assert run_evolution(candidate, generations).generation == generations
    with pytest.raises(ValueError, match="other data"):
        run_evolution(Problem(2), 4)


def test_checkpoint_rejects_changed_random_state(tmp_path):
    make_toolbox = partial(hybrid.toolbox, *problems.xor(), preset="paper")
    evolve(make_toolbox(random_state=0), 4, 0, checkpoint=tmp_path / "run.json")
    with pytest.raises(ValueError, match="random_state"):
        evolve(make_toolbox(random_state=1), 4, 0, checkpoint=tmp_path / "run.json")
