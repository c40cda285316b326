"""The first stage of a fit: from the caller's table to features, targets and folds."""

from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from deap_nn.data.dependence import group_duplicates, split_rows
from deap_nn.data.folds import Fold, check_splits, is_splitter
from deap_nn.model import Combiner, Model
from deap_nn.networks import Features, Predictor, Targets
from deap_nn.support.checks import check_groups

# A smaller table is a truth table or a toy problem, in which one row may define a feature.
_MIN_PRIVATE_ROWS = 20


class Outputs(NamedTuple):
    """The validated `y`, with the names of numeric outputs or else the classes."""

    targets: Targets
    names: tuple[str, ...] = ()
    classes: np.ndarray | None = None
    bounds: tuple[float, float] | None = None


@dataclass(frozen=True, eq=False)
class TrainingData:
    """The encoded rows of one call to `fit`, without those of zero weight."""

    features: Features
    targets: Targets
    outputs: Outputs
    """Has all the caller's rows."""
    row_mask: np.ndarray
    """Marks the caller's rows that `features` and `targets` contain."""
    folds: list[Fold]
    """Empty for an estimator without `cv`."""
    groups: np.ndarray | None
    """An index for each row. Rows with equal indices are not independent observations."""

    def create_model(self, networks: tuple[Predictor, ...], combiner: Combiner) -> Model:
        """Return the model of `networks` and `combiner`, without an assessment."""
        assert self.features.encoder is not None
        loss, flat, (_, names, classes, bounds) = self.targets.loss, self.targets.flat, self.outputs
        return Model(
            self.features.encoder,
            networks,
            combiner,
            loss,
            flat,
            names,
            classes,
            target_bounds=bounds,
        )


def encode_rows(X: Any, outputs: Outputs) -> TrainingData:
    """Encode the rows of `X` that have a positive weight. The result has no folds or groups."""
    row_mask = np.asarray(outputs.targets.weights.any(axis=1))
    targets = outputs.targets.take(np.flatnonzero(row_mask))
    features = _erase_single_row_values(Features.of_table(X, row_mask))
    return TrainingData(features, targets, outputs, row_mask, [], None)


def _erase_single_row_values(features: Features) -> Features:
    """Make constant each feature that differs in one row only, as a flag that is set once does.

    The weight of such a feature would store that row's target. So would a label column in which a
    single row has no category; that row gets the most frequent one.
    """
    X = features.X
    if len(X) < _MIN_PRIVATE_ROWS:
        return features
    constants = np.median(X[:3], axis=0)
    columns = np.flatnonzero(np.count_nonzero(constants != X, axis=0) == 1)
    edits: list[tuple[Any, Any, Any]] = [(slice(None), j, constants[j]) for j in columns]
    for source in np.unique(features.sources[features.roles == "label"]):
        one_hot = np.flatnonzero(features.sources == source)
        if len(rows := np.flatnonzero(~X[:, one_hot].any(axis=1))) == 1:
            edits.append((rows, one_hot[X[:, one_hot].sum(axis=0).argmax()], 1.0))
    # `X` may share its memory with the caller's table.
    X = X.copy() if edits else X
    for rows, column, value in edits:
        X[rows, column] = value
    return replace(features, X=X)


def assign_rows_to_folds(
    data: TrainingData, X: Any, cv: Any, groups: ArrayLike | None, rng: np.random.Generator
) -> TrainingData:
    """Return `data` with its groups, and with the folds of `cv` unless that is None.

    A splitter receives all the caller's rows, as they were passed.
    """
    mask, (targets, _, classes, _) = data.row_mask, data.outputs
    if cv is None:
        return replace(data, groups=group_duplicates(data.features, data.targets))
    check_groups(groups, len(mask))
    if is_splitter(cv):
        y = targets.values[:, 0] if classes is None else classes[targets.values.argmax(axis=1)]
        new_indices, splits = np.cumsum(mask) - 1, check_splits(cv, X, y, groups)
        cv = [tuple(new_indices[rows[mask[rows]]] for rows in split) for split in splits]
        cv = [split for split in cv if all(map(len, split))]
    groups = None if groups is None else np.asarray(groups)[mask]
    folds, group_indices = split_rows(data.features, data.targets, cv, groups, rng)
    return replace(data, folds=folds, groups=group_indices)
