"""Target encoding: cross-fitting, and what a lookup stores."""

import numpy as np
import pandas as pd
import pytest

from deap_nn import inputs
from deap_nn.networks import Features, Targets
from deap_nn.trees.nodes import Tree


def decode_lookup(X, y, tree="x0", **arguments):
    toolbox = inputs.toolbox(X, y, kind="lookups", random_state=0, **arguments)
    return toolbox.decode(Tree.from_string(tree, toolbox.pset))


def test_lookup_stores_no_value_of_single_row(rng):
    X = np.r_[np.repeat(np.arange(10.0), 8), 100 + np.arange(20)][:, None]
    lookup = decode_lookup(X, rng.normal(size=100))
    assert lookup.keys[0].values.tolist() == list(range(10))
    assert lookup.compute(X)[:80].all()
    assert not lookup.compute(X)[80:].any()


def test_lookup_stores_no_combination_of_single_row(rng):
    X = 1.0 * rng.integers(8, size=(80, 2))
    lookup = decode_lookup(X, rng.normal(size=80), "cross(x0, x1)")
    _, indices, counts = np.unique(X, axis=0, return_inverse=True, return_counts=True)
    assert len(lookup.combinations) == (counts > 1).sum()
    np.testing.assert_array_equal(lookup.compute(X).any(axis=1), counts[indices] > 1)


@pytest.mark.parametrize("value_count", [1, 20])
def test_lookup_stores_no_value_of_single_group(value_count, rng):
    """The first `value_count` of 20 values each occur in one group only."""
    values = np.repeat(np.arange(20), 6)
    groups = np.where(values < value_count, values, 20 + np.arange(120))
    lookup = decode_lookup(values[:, None] + 7.0, rng.normal(size=120), groups=groups)
    assert not np.isin(np.arange(value_count) + 7, lookup.keys[0].values).any()
    assert not lookup.compute(values[:, None] + 7.0)[values < value_count].any()


def test_lookup_stores_no_effect_of_single_observed_target(rng):
    X, y = np.repeat(np.arange(10.0), 4)[:, None], rng.normal(size=(40, 2))
    y[1:4, 1] = np.nan
    assert (decode_lookup(X, y).compute(X[:1])[0] != 0).tolist() == [True, False, True, False]


def test_cross_fitted_values_treat_value_of_single_training_row_as_unseen(rng):
    X = np.r_[np.repeat(np.arange(20.0), 10), 50, 50][:, None]
    features = inputs.search(X, np.sin(9 * X[:, 0]) + 0.1 * rng.normal(size=202), random_state=0)
    assert features.derive(X)[-1].all()
    assert not features.derivations[0].values(X, np.arange(201))[-2:].any()


def test_label_effects_omit_column_whose_labels_each_occur_in_one_group(rng):
    groups = np.repeat(np.arange(120), 3)
    frame = pd.DataFrame({"subject": [f"s{group}" for group in groups], "x": rng.normal(size=360)})
    features, targets = Features.of_table(frame), Targets.of(rng.normal(size=360), 360)
    assert inputs.with_label_effects(features, targets).describe() == ["effect(subject)"]
    assert inputs.with_label_effects(features, targets, groups).describe() == []
