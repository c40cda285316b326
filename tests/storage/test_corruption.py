"""A corrupt model file raises ValueError, or else loads as a model that can predict."""

import copy
import pickle
from functools import reduce
from operator import getitem

import numpy as np
import pytest

from deap_nn import load, save
from deap_nn.support import json_envelope
from deap_nn.support.json_envelope import read_document, write_document

REPLACEMENT_VALUES = [
    None,
    True,
    -1,
    0,
    1,
    3,
    2**70,
    0.5,
    1e308,
    float("nan"),
    "",
    "add",
    "softmax",
    [],
    {},
]


def iterate_entries(node):
    """Yield (container, key) for every value in a record."""
    for key in list(node) if isinstance(node, dict) else range(len(node)):
        yield node, key
        if isinstance(node[key], dict | list):
            yield from iterate_entries(node[key])


def corrupt_record(record, rng):
    """Delete or replace one value, or change an array's shape or one of its elements."""
    entries = list(iterate_entries(record))
    (parent, key), (donor, name) = (entries[i] for i in rng.integers(len(entries), size=2))
    value, choice = parent[key], rng.integers(4)
    if isinstance(value, np.ndarray) and value.dtype.kind == "f" and choice < 2:
        value.flat[rng.integers(value.size)] = rng.choice([np.nan, np.inf, -1, 0, 0.5, 99])
    elif isinstance(value, np.ndarray) and choice == 2:
        parent[key] = [value[1:], value[None], value.T, value[:0], value > 0][rng.integers(5)]
    elif choice == 0:
        del parent[key]
    elif choice == 1:
        parent[key] = copy.deepcopy(donor[name])
    else:
        parent[key] = REPLACEMENT_VALUES[rng.integers(len(REPLACEMENT_VALUES))]


def load_corrupt_copies(file, count, rng):
    """Write `count` corrupt copies of `file` with valid checksums, and yield those that load."""
    original, path, error_messages = (
        read_document(file, "model"),
        file.with_name("corrupt.json"),
        [],
    )
    for _ in range(count):
        corrupt_record(record := copy.deepcopy(original), rng)
        write_document(path, "model", record)
        try:
            model = load(path)
        except ValueError as error:
            error_messages.append(str(error))
        else:
            yield model
    assert len(error_messages) > count / 2
    assert all(str(path) in message for message in error_messages)


def assert_rejected_or_predicts(file, X, count, samples, rng):
    for model in load_corrupt_copies(file, count, rng):
        try:
            results = samples.compute_results(model, X)
        except ValueError as error:  # The corruption renamed or added a column.
            assert "feature" in str(error) or "olumn" in str(error)  # noqa: PT017
            continue
        assert len(results["predict"]) == len(X)


@pytest.mark.filterwarnings("ignore")
def test_corrupt_format_1_record_is_rejected_or_predicts(kind, samples, path, rng):
    file, X, _ = samples.read_fixture(kind)
    path.write_bytes(file.read_bytes())
    assert_rejected_or_predicts(path, X, 60, samples, rng)


@pytest.mark.filterwarnings("ignore")
def test_corrupt_record_of_any_component_is_rejected_or_predicts(samples, path, rng):
    model, X = samples.create_complete_model()
    save(model, path)
    assert_rejected_or_predicts(path, X, 300, samples, rng)


@pytest.mark.filterwarnings("ignore")
def test_corrupt_policy_record_is_rejected_or_has_consistent_sizes(samples, path, rng):
    save(samples.create_policy()[0], path)
    for policy in load_corrupt_copies(path, 100, rng):
        assert len(policy.parameters) == policy.network.architecture.n_weights + 2 * 5
        assert policy.n_scores == policy.low.size


@pytest.mark.parametrize(
    ("keys", "value", "cause"),
    [
        (("derived", 0, "tokens"), [{"column": 3}], "column that does not exist"),
        (("derived", 1, "combinations"), np.array([3.0, 2, 1]), "ascending"),
        (("derived", 1, "effects"), np.ones((2, 2)), "effects must have shape"),
        (("networks", 0, "inputs", "derived"), [], "must have column indices"),
        (("networks", 1, "centers"), np.ones((5, 2)), "centers must have shape"),
        (("legacy", "trend", "columns"), [1], "finite bound"),
        (("legacy", "memory", "keys"), np.empty(0), "keys must have shape"),
        (("target_bounds",), np.array([2.0, 1.0]), "target_bounds"),
        (("assessment", "uncertainty", "region", "joint_features"), [0, 7], "joint_features"),
        (("type",), "EvolvedEnsembleClassifier", "not that of a"),
    ],
    ids=range(10),
)
def test_load_validates_sizes_that_kernels_and_lookups_rely_on(keys, value, cause, samples, path):
    save(samples.create_complete_model()[0], path)
    record = read_document(path, "model")
    reduce(getitem, keys[:-1], record)[keys[-1]] = value
    write_document(path, "model", record)
    with pytest.raises(ValueError, match=cause):
        load(path)


def test_truncated_file_is_rejected_and_bit_flip_never_changes_predictions(
    kind, samples, path, rng
):
    file, X, _ = samples.read_fixture(kind)
    data, expected = file.read_bytes().strip(), samples.compute_results(load(file), X)
    for offset in rng.integers(len(data), size=40):
        path.write_bytes(data[:offset])
        with pytest.raises(ValueError, match=r"truncated|not a deap_nn"):
            load(path)
        path.write_bytes(
            data[:offset] + bytes([data[offset] ^ 1 << rng.integers(8)]) + data[offset + 1 :]
        )
        try:
            model = load(path)
        except ValueError:
            continue
        assert samples.compute_results(model, X) == expected


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "not a deap_nn model"),
        (b'{"weights": [1, 2]}', "not a deap_nn model"),
        (pickle.dumps([1, 2]), "not a deap_nn model"),
        (b'{"format": "deap_nn checkpoint", "version": 1, "content": {}}', "is a deap_nn checkp"),
        (b'{"format": "deap_nn model", "version":99, "new": 0}', "version 99.*upgrade"),
        (b'{"format": "deap_nn model", "version": 1, "content": ' + b"[" * 10**6, "nest at most"),
        (b'{"format": "deap_nn model", "version": 1, "' + b'\\"' * 10**6, "truncated"),
    ],
    ids=range(7),
)
def test_load_distinguishes_other_formats_newer_versions_and_excess_nesting(data, cause, path):
    path.write_bytes(data)
    with pytest.raises(ValueError, match=cause):
        load(path)


def test_file_above_size_limit_is_rejected(samples, monkeypatch):
    monkeypatch.setattr(json_envelope, "MAX_BYTES", 500)
    with pytest.raises(ValueError, match="larger than the limit"):
        load(samples.read_fixture("Network")[0])


@pytest.mark.parametrize(
    ("tokens", "cause"),
    [
        (["sin"] * 300 + [1.0], "levels high"),
        ([1.0] * 30_000, "nodes"),
        (["add", 1.0], "lacks arguments"),
        ([1.0, 1.0], "left over"),
        ([{"network": 99}], "network"),
        (["eval", 1.0], "function"),
    ],
    ids=range(6),
)
def test_malformed_formula_is_rejected(tokens, cause, samples, path):
    record = read_document(samples.read_fixture("FormulaRegressor")[0], "model")
    record["formulas"][0]["tokens"] = tokens
    write_document(path, "model", record)
    with pytest.raises(ValueError, match=cause):
        load(path)
