"""Assignment of rows to cross-validation folds."""

import numpy as np
import pytest
from sklearn import model_selection

from deap_nn.data.folds import assign_folds, make_folds
from deap_nn.networks import Targets

TARGETS = Targets.of(np.arange(80.0), 80)


def assert_partition_by_group(folds, groups):
    """Assert that each row is validated once, and that no fold splits a group."""
    assert sorted(np.concatenate([validation for _, validation in folds])) == list(range(80))
    for train, validation in folds:
        assert len(train) + len(validation) == 80
        assert set(groups[train]).isdisjoint(groups[validation])


@pytest.mark.parametrize("cv", [4, model_selection.GroupKFold(4)])
def test_rows_of_one_group_are_in_one_fold(rng, cv):
    groups = np.array([f"subject {row // 5}" for row in range(80)])
    folds = make_folds(cv, TARGETS, groups, rng)
    assert len(folds) == 4
    assert_partition_by_group(folds, groups)


def test_classes_are_stratified_even_with_fewer_rows_than_folds(rng):
    labels = np.repeat([0, 1, 2], [68, 10, 2])
    folds = make_folds(5, Targets.of(labels, 80, "classification"), None, rng)
    counts = np.array([np.bincount(labels[validation], minlength=3) for _, validation in folds])
    assert np.ptp(counts, axis=0).tolist() == [1, 0, 1]


def test_fold_assignment_is_balanced_and_determined_by_seed():
    first, repeated, other = (
        assign_folds(4, np.arange(80), np.random.default_rng(seed)).tolist() for seed in (0, 0, 1)
    )
    assert first == repeated != other
    assert np.bincount(first).tolist() == [20] * 4


@pytest.mark.parametrize("cv", [40, model_selection.LeaveOneGroupOut()])
def test_small_folds_are_merged_without_splitting_groups(rng, cv):
    groups = np.arange(80) // 2
    folds = make_folds(cv, TARGETS, groups, rng)
    assert len(folds) == 10
    assert_partition_by_group(folds, groups)


@pytest.mark.parametrize(
    "splitter",
    [
        model_selection.KFold(10),
        model_selection.RepeatedKFold(n_splits=4, n_repeats=5, random_state=0),
        model_selection.TimeSeriesSplit(30),
    ],
)
def test_large_folds_and_time_series_splits_are_not_merged(rng, splitter):
    expected = list(splitter.split(TARGETS.values))
    np.testing.assert_equal(make_folds(splitter, TARGETS, None, rng), expected)


@pytest.mark.parametrize(
    ("cv", "groups", "message"),
    [
        (1, None, "cv must"),
        ("five", None, "cv must be a number of folds"),
        ([], None, "at least one split"),
        ([([0, 1], [1, 2])], None, "both sides of one split"),
        ([([0], [99])], None, "indices of the 80 rows"),
        (4, [1, 2], "groups must"),
        (4, [7] * 80, "at least 2 groups"),
    ],
)
def test_invalid_cv_or_groups_is_rejected(rng, cv, groups, message):
    with pytest.raises(ValueError, match=message):
        make_folds(cv, TARGETS, groups, rng)
