"""Detection of duplicated rows, and folds that respect duplicates and dates."""

import numpy as np
import pandas as pd
import pytest
from sklearn.model_selection import KFold

from deap_nn.data.dependence import group_duplicates, split_rows
from deap_nn.networks import Features, Targets

# The index of the original record of each of 240 rows.
RECORDS = np.random.default_rng(1).permutation(240) // 3


def encode_table(X, y, task="regression"):
    return Features.of_table(X), Targets.of(y, len(y), task)


def make_duplicated_table(rng, jitter=0.0, records=RECORDS, column_count=5):
    X = rng.normal(size=(records.max() + 1, column_count))[records]
    return X + jitter * rng.normal(size=X.shape), rng.normal(size=records.max() + 1)[records]


def make_dated_table(rng):
    days = np.arange(120)
    dates = pd.Timestamp("2020-01-01") + pd.to_timedelta(days, "D")
    return pd.DataFrame({"x": rng.normal(size=120), "date": dates}), days


def assert_same_partition(actual, expected):
    np.testing.assert_array_equal(actual[:, None] == actual, expected[:, None] == expected)


@pytest.mark.parametrize("column_count", [5, 100])
@pytest.mark.parametrize("jitter", [0, 1e-6, 1e-2])
def test_exact_and_near_duplicates_are_grouped(rng, jitter, column_count):
    X, y = make_duplicated_table(rng, jitter, column_count=column_count)
    assert_same_partition(group_duplicates(*encode_table(X, y)), RECORDS)


def test_duplicates_are_grouped_despite_row_number_column(rng):
    X, y = make_duplicated_table(rng)
    assert_same_partition(group_duplicates(*encode_table(np.c_[np.arange(240), X], y)), RECORDS)


def test_duplicates_are_grouped_in_table_of_several_blocks(rng):
    X, y = make_duplicated_table(rng, 1e-6, rng.permutation(2400) // 2)
    assert group_duplicates(*encode_table(X, y)).max() + 1 == pytest.approx(1200, abs=5)


@pytest.mark.parametrize("column_count", [1, 2, 20])
def test_independent_rows_are_not_grouped(rng, column_count):
    X = rng.normal(size=(300, column_count))
    assert group_duplicates(*encode_table(X, X[:, 0])) is None


def test_equal_rows_are_not_grouped_if_columns_allow_few_patterns(rng):
    X = rng.integers(2, size=(300, 5))
    assert group_duplicates(*encode_table(X, X.sum(axis=1))) is None


def test_equal_rows_are_not_grouped_if_a_label_identifies_them(rng):
    X, y = make_duplicated_table(rng, records=np.arange(240) // 8)
    table = pd.DataFrame(X).add_prefix("x").assign(store=[f"s{row // 8}" for row in range(240)])
    assert group_duplicates(*encode_table(X, y)) is not None
    assert group_duplicates(*encode_table(table, y)) is None


def test_equal_rows_are_not_grouped_if_their_classes_conflict(rng):
    X, y = make_duplicated_table(rng)
    assert group_duplicates(*encode_table(X, y > 0, "classification")) is not None
    assert group_duplicates(*encode_table(X, rng.random(240) < 0.5, "classification")) is None


@pytest.mark.parametrize("groups", [None, np.arange(240) // 10], ids=["no groups", "groups"])
def test_no_fold_trains_on_duplicate_of_validation_row(rng, groups):
    folds, _ = split_rows(*encode_table(*make_duplicated_table(rng, 1e-4)), 4, groups, rng)
    assert sorted(np.concatenate([validation for _, validation in folds])) == list(range(240))
    for train, validation in folds:
        assert len(train) > 60
        assert set(RECORDS[train]).isdisjoint(RECORDS[validation])
        assert groups is None or set(groups[train]).isdisjoint(groups[validation])


def test_folds_of_dated_numeric_target_are_consecutive_periods(rng):
    X, days = make_dated_table(rng)
    folds, _ = split_rows(*encode_table(X, X.x), 4, None, rng)
    periods = sorted(sorted(days[validation]) for _, validation in folds)
    np.testing.assert_array_equal(periods, np.arange(120).reshape(4, 30))


def test_folds_of_table_with_unordered_dates_are_random(rng):
    X, days = make_dated_table(rng)
    order = rng.permutation(120)
    folds, _ = split_rows(*encode_table(X.iloc[order], X.x.iloc[order]), 4, None, rng)
    assert min(np.ptp(days[order][validation]) for _, validation in folds) > 60


@pytest.mark.parametrize("column", ["replicate", "measurement"])
def test_copies_that_differ_in_one_column_share_a_fold(rng, column):
    records = np.repeat(np.arange(80), 4)
    extra = np.tile(np.arange(4), 80) if column == "replicate" else rng.normal(size=320)
    X, y = np.c_[rng.normal(size=(80, 5))[records], extra], rng.normal(size=80)[records]
    folds, _ = split_rows(*encode_table(X, y), 4, None, rng)
    assert all(set(records[train]).isdisjoint(records[validation]) for train, validation in folds)


def test_rows_whose_varying_column_changes_the_target_are_independent(rng):
    ages = np.tile(np.arange(4), 80)
    X = np.c_[np.repeat(rng.normal(size=(80, 5)), 4, axis=0), ages]
    assert split_rows(*encode_table(X, X[:, 0] + ages), 4, None, rng)[1] is None


def test_groups_take_precedence_over_periods(rng):
    X, days = make_dated_table(rng)
    folds, _ = split_rows(*encode_table(X, X.x), 4, days % 4, rng)
    assert [len(set(days[validation] % 4)) for _, validation in folds] == [1] * 4


def test_splitter_takes_precedence_over_duplicates_and_periods(rng):
    table = make_dated_table(rng)[0]
    for X, y in [(table, table.x), make_duplicated_table(rng)]:
        folds, _ = split_rows(*encode_table(X, y), KFold(4), None, rng)
        np.testing.assert_equal(folds, list(KFold(4).split(X)))
