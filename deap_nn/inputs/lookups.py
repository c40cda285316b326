"""Lookups: target encodings of one column, or of a combination of columns."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from scipy import linalg

from deap_nn.data.folds import assign_folds
from deap_nn.inputs.residuals import Residuals, sum_by
from deap_nn.networks import Features, Scaling, Targets
from deap_nn.networks.features import Derivation, DerivedInput
from deap_nn.networks.kernels.blas import single_threaded_blas
from deap_nn.support.array_functions import look_up
from deap_nn.trees.printing import quote_name

_CROSS_FITTING_FOLDS = 10
# A value or effect that occurs in fewer groups of rows would disclose that group's data.
_MIN_GROUP_COUNT = 2
# A value that was rounded to float32 still matches its key.
_RELATIVE_TOLERANCE = 1e-6
_BACKFITTING_ROUNDS = 4
_MAX_LINEAR_COLUMNS = 500


@dataclass(frozen=True, eq=False)
class Key:
    """The values of one source column that a lookup distinguishes.

    Attributes
    ----------
    name : str
    columns : tuple of int
        One numeric column, or the one-hot columns of a label, whose value is the 1-based index.
    values : ndarray
        The training values, in ascending order.
    """

    name: str
    columns: tuple[int, ...]
    values: np.ndarray

    @classmethod
    def fit(cls, features: Features, columns: Sequence[int]) -> Self:
        first = columns[0]
        is_label = features.roles[first] == "label"
        name = features.source_names[features.sources[first]] if is_label else features.names[first]
        return cls(name, tuple(columns), np.unique(compute_key_values(columns, features.X)))

    def encode(self, X: Any) -> Any:
        """Return each row's 1-based index in `values`, or 0 for an unseen value."""
        max_tolerance = np.diff(self.values).min(initial=np.inf) / 4
        tolerance = float(min(_RELATIVE_TOLERANCE * np.abs(self.values).max(), max_tolerance))
        codes = np.arange(1.0, len(self.values) + 1)[:, None]
        return look_up(compute_key_values(self.columns, X), self.values, codes, tolerance)[:, 0]


def compute_key_values(columns: Sequence[int], X: Any) -> Any:
    if len(columns) == 1:
        return X[:, columns[0]]
    return np.sum(X[:, list(columns)] * np.arange(1.0, len(columns) + 1), axis=-1)


def encode_combinations(keys: Sequence[Key], X: Any) -> Any:
    """Return for each row an integer that identifies its combination of codes under `keys`."""
    codes = keys[0].encode(X)
    for key in keys[1:]:
        codes = codes * (len(key.values) + 1) + key.encode(X)
    return codes


@dataclass(frozen=True, eq=False)
class Lookup(DerivedInput):
    """A table of effects for combinations of values. An unseen combination gives zeros.

    Attributes
    ----------
    keys : tuple of Key
    combinations : ndarray
        The `encode_combinations` that occur in at least two training groups, in ascending order.
    effects : ndarray of shape (combinations, width)
        For each output, the regularized mean residual of a model, followed by the same for a
        constant model.
    """

    keys: tuple[Key, ...]
    combinations: np.ndarray
    effects: np.ndarray

    @property
    def width(self) -> int:
        return int(self.effects.shape[1])

    @property
    def columns(self) -> tuple[int, ...]:
        return tuple(sorted({column for key in self.keys for column in key.columns}))

    def compute(self, X: Any) -> Any:
        return look_up(encode_combinations(self.keys, X), self.combinations, self.effects)

    def describe(self, names: Sequence[str]) -> str:
        # `names` has the one-hot columns of a label, but not its source column.
        keys = [names[key.columns[0]] if len(key.columns) == 1 else key.name for key in self.keys]
        return f"effect({', '.join(map(quote_name, keys))})"


@dataclass(frozen=True, eq=False)
class _EffectEstimator:
    """Estimates the effects of each combination from any subset of the training rows.

    Attributes
    ----------
    codes : ndarray of shape (rows,)
        The index of each row's combination.
    pairs : ndarray of shape (rows,)
        An index for each distinct pair of a combination and a group.
    negative_gradients, curvatures : ndarray of shape (rows, width)
        Zero in rows that have an unseen value.
    prior_curvatures : ndarray of shape (width,)
    fold_indices : ndarray of shape (rows,)
    """

    codes: np.ndarray
    pairs: np.ndarray
    negative_gradients: np.ndarray
    curvatures: np.ndarray
    prior_curvatures: np.ndarray
    fold_indices: np.ndarray

    def estimate_effects(self, rows: np.ndarray) -> np.ndarray:
        """Return the (combinations, width) effects; 0 where `rows` have too few groups."""
        codes, size, curvatures = self.codes[rows], self.codes.max() + 1, self.curvatures[rows]
        pair_codes = np.zeros(self.pairs.max() + 1, np.intp)
        pair_codes[self.pairs] = self.codes
        is_observed = sum_by(self.pairs[rows], curvatures, len(pair_codes)) > 0
        is_supported = sum_by(pair_codes, is_observed, size) >= _MIN_GROUP_COUNT
        effects = sum_by(codes, self.negative_gradients[rows], size) / (
            sum_by(codes, curvatures, size) + self.prior_curvatures
        )
        return np.where(is_supported, effects, 0.0)

    def cross_fit(self, train_indices: np.ndarray) -> np.ndarray:
        """Return each row's effects, from the rows of `train_indices` outside its fold."""
        values = self.estimate_effects(train_indices)[self.codes]
        for fold in range(_CROSS_FITTING_FOLDS):
            is_in_fold = self.fold_indices[train_indices] == fold
            rows = train_indices[is_in_fold]
            values[rows] = self.estimate_effects(train_indices[~is_in_fold])[self.codes[rows]]
        return values


def fit_lookup(
    keys: Sequence[Key], X: np.ndarray, residuals: Sequence[Residuals], groups: np.ndarray
) -> Derivation:
    """Return the lookup of `residuals`, with training values that are cross-fitted by `groups`.

    A value or combination that occurs in only one group is not stored, and counts as unseen.
    """
    keys = [_drop_rare_values(key, X, groups) for key in keys]
    combinations, codes = np.unique(encode_combinations(keys, X), return_inverse=True)
    is_seen = np.all([key.encode(X) > 0 for key in keys], axis=0)[:, None]
    first_rows = np.unique(groups, return_index=True)[1]
    first_rows = first_rows[is_seen[first_rows, 0]] if is_seen[first_rows].any() else first_rows
    priors = [
        component.compute_prior_curvature(
            component.take(first_rows).select_prior_row_count(codes[first_rows])
        )
        for component in residuals
    ]
    estimator = _EffectEstimator(
        codes,
        np.unique(codes * (groups.max() + 1) + groups, return_inverse=True)[1],
        np.hstack([component.negative_gradients for component in residuals]) * is_seen,
        np.hstack([component.curvatures for component in residuals]) * is_seen,
        np.hstack(priors),
        assign_folds(_CROSS_FITTING_FOLDS, groups, np.random.default_rng(0)),
    )
    effects = estimator.estimate_effects(np.arange(len(X))).astype(np.float32).astype(np.float64)
    is_stored = effects.any(axis=1)
    # A table needs one row. Combination 0 is that of unseen values, so it discloses nothing.
    table = (
        (combinations[is_stored], effects[is_stored])
        if is_stored.any()
        else (np.zeros(1), effects[:1])
    )
    return Derivation(Lookup(tuple(keys), *table), estimator.cross_fit)


def _drop_rare_values(key: Key, X: np.ndarray, groups: np.ndarray) -> Key:
    """Return `key` with the values that occur in at least `_MIN_GROUP_COUNT` groups, or else 0."""
    values, codes = np.unique(compute_key_values(key.columns, X), return_inverse=True)
    group_count = groups.max() + 1
    counts = np.bincount(np.unique(codes * group_count + groups) // group_count)
    values = values[counts >= _MIN_GROUP_COUNT]
    return replace(key, values=values if len(values) else np.zeros(1))


def find_recurring_keys(features: Features, columns: np.ndarray) -> list[Key]:
    """Return a key for each source column in `columns` whose values recur."""
    is_label = features.roles == "label"
    column_sets = [[column] for column in columns[~is_label[columns]].tolist()]
    for source in np.unique(features.sources[columns[is_label[columns]]]):
        column_sets.append(np.flatnonzero((features.sources == source) & is_label).tolist())
    keys = [Key.fit(features, column_set) for column_set in sorted(column_sets)]
    return [key for key in keys if 1 < len(key.values) <= len(features) / 2]


def with_label_effects(
    features: Features, targets: Targets, groups: np.ndarray | None = None
) -> Features:
    """Return `features` with a lookup for each column that has too many labels to one-hot encode.

    A label's effect is estimated jointly with a linear model of the other columns and effects, so
    that it does not absorb their variation. Training values are cross-fitted by `groups`.
    """
    keys = [Key.fit(features, [j]) for j in np.flatnonzero(features.roles == "code").tolist()]
    if not keys:
        return features
    X = features.X
    groups = np.arange(len(X)) if groups is None else groups
    codes = [key.encode(X).astype(np.intp) for key in keys]
    other_columns = X[:, features.roles != "code"][:, :_MAX_LINEAR_COLUMNS]
    scaled_inputs = other_columns
    if other_columns.size:
        scaled_inputs = Scaling.standard(other_columns).transform(other_columns)
    constant = Residuals.from_scores(targets)
    # Backfit the quadratic approximation of the loss at the best constant: fit each component in
    # turn to the residuals of the others.
    components = np.zeros((1 + len(keys), *constant.negative_gradients.shape))
    with single_threaded_blas:
        weighted = scaled_inputs * constant.curvatures.mean(axis=1, keepdims=True)
        ridge = constant.compute_prior_curvature(10).mean() * np.eye(scaled_inputs.shape[1])
        gram = weighted.T @ scaled_inputs + ridge
        for _ in range(_BACKFITTING_ROUNDS):
            remaining = constant.apply_steps(components[1:].sum(axis=0))
            steps = remaining.negative_gradients / np.maximum(remaining.curvatures, 1e-300)
            components[0] = scaled_inputs @ linalg.solve(gram, weighted.T @ steps, assume_a="pos")
            for component, key_codes in zip(components[1:], codes, strict=True):
                remaining = constant.apply_steps(components.sum(axis=0) - component)
                component[:] = remaining.compute_leave_one_out_steps(
                    key_codes, remaining.select_prior_row_count(key_codes)
                )
    total = components.sum(axis=0)
    derivations = [
        fit_lookup([key], X, [constant.apply_steps(total - component), constant], groups)
        for key, component in zip(keys, components[1:], strict=True)
    ]
    # A lookup is empty if each label occurs in one group only. Drop it unless no input remains.
    nonempty = [derivation for derivation in derivations if derivation.input.compute(X).any()]
    return features.with_derived(nonempty if len(features.usable) else nonempty or derivations)
