"""Splitting rows into cross-validation folds."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from sklearn.model_selection import check_cv

from deap_nn.networks import Targets
from deap_nn.support.checks import check_groups, check_int
from deap_nn.support.rows import encode_groups

type Fold = tuple[np.ndarray, np.ndarray]
"""The indices of the training rows and of the validation rows."""

# Folds are merged until each validates a fraction 1 / _MAX_SMALL_FOLD_COUNT of the rows, or at
# least _MIN_VALIDATION_ROWS rows.
_MAX_SMALL_FOLD_COUNT = 10
_MIN_VALIDATION_ROWS = 50


def assign_folds(
    fold_count: int, groups: np.ndarray, rng: np.random.Generator, strata: np.ndarray | int = 0
) -> np.ndarray:
    """Return a random fold index for each row, which is equal for rows with equal `groups` indices.

    Each of the integer `strata` is spread evenly over the folds. Unlike `StratifiedKFold`, this
    accepts a stratum with fewer rows than `fold_count`.
    """
    group_strata = np.zeros(groups.max() + 1, dtype=int)
    group_strata[groups] = strata
    order = np.lexsort((rng.random(len(group_strata)), group_strata))
    return np.argsort(order)[groups] % fold_count


def make_folds(
    cv: Any, targets: Targets, groups: ArrayLike | None, rng: np.random.Generator, X: Any = None
) -> list[Fold]:
    """Return the folds of `cv`: a fold count, a scikit-learn splitter, or a list of splits.

    With a fold count, classes are stratified and each of `groups` stays in one fold. A splitter
    receives `X`.
    """
    row_count = len(targets)
    if row_count < 2:
        raise ValueError("X must have at least 2 rows, so that one can be held out; got 1 sample.")
    check_groups(groups, row_count)
    labels = targets.values.argmax(axis=1)
    if is_splitter(cv):
        y = labels if targets.loss.exclusive else targets.values[:, 0]
        folds = check_splits(cv, np.empty((row_count, 1)) if X is None else X, y, groups)
        return _merge_small_folds(folds, row_count)

    check_int("cv", cv, 2)
    group_indices = np.arange(row_count) if groups is None else encode_groups(groups)
    if not group_indices.any():
        raise ValueError("groups must name at least 2 groups, so that one can be held out.")
    fold_indices = assign_folds(cv, group_indices, rng, labels * targets.loss.exclusive)
    folds = [
        (np.flatnonzero(fold_indices != index), np.flatnonzero(fold_indices == index))
        for index in np.unique(fold_indices)
    ]
    return _merge_small_folds(folds, row_count)


def is_splitter(cv: Any) -> bool:
    """Return whether `cv` specifies the splits themselves, and not a fold count."""
    return hasattr(cv, "__iter__") or hasattr(cv, "split")


def check_splits(cv: Any, X: Any, y: Any, groups: ArrayLike | None) -> list[Fold]:
    """Return the validated folds of `cv`, which is a splitter or a list of splits."""
    if isinstance(cv, str):
        raise ValueError(
            f"cv must be a number of folds, a splitter or a list of splits; got {cv!r}."
        )
    splits, rows = list(check_cv(cv).split(X, y, groups)), np.arange(len(y))
    try:
        folds = [(rows[train], rows[validation]) for train, validation in splits]
    except IndexError as error:
        raise ValueError(f"cv must give indices of the {len(rows)} rows: {error}.") from error
    if not folds or not all(len(indices) for fold in folds for indices in fold):
        raise ValueError("cv must give at least one split, with rows on both sides of each.")
    if any(np.isin(validation, train).any() for train, validation in folds):
        raise ValueError("cv must not give a row to both sides of one split.")
    return folds


def _merge_small_folds(folds: list[Fold], row_count: int) -> list[Fold]:
    """Merge folds that have very few validation rows, such as those of leave-one-out.

    The mean target of a fold's training rows reveals that of its validation rows. With very few of
    those, a combiner can recover their targets from the scores, and appears accurate on noise.
    Splits that leave rows unused, as `TimeSeriesSplit` does, have no such leak.
    """
    validation_count = sum(len(validation) for _, validation in folds)
    min_fold_size = min(row_count / _MAX_SMALL_FOLD_COUNT, _MIN_VALIDATION_ROWS)
    fold_count = max(round(validation_count / min_fold_size), 1)
    if len(folds) <= fold_count or any(sum(map(len, fold)) < row_count for fold in folds):
        return folds
    merged = (
        np.unique(np.concatenate([validation for _, validation in folds[start::fold_count]]))
        for start in range(fold_count)
    )
    return [(np.setdiff1d(np.arange(row_count), validation), validation) for validation in merged]
