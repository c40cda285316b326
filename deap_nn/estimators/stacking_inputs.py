"""Converting columns of other models' predictions into the members of a pool.

Each member is a linear `Network` on the encoded columns, so it can be saved and exported.
"""

from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from deap_nn.inputs import with_label_effects
from deap_nn.networks import Architecture, Features, Network, Scaling, Targets, train
from deap_nn.networks.kernels.forward import CENTER, HIGH, LOW, OFFSET, SCALE, USE_ASINH
from deap_nn.networks.targets import compute_weighted_moments
from deap_nn.support.deadline import Deadline

# asinh(p * _LOG_SCALE) is log p plus a constant, but stays finite at p = 0.
_LOG_SCALE = 1e3
# If the classes' log frequencies differ by more than this, a constant member supplies them.
_MAX_LOG_FREQUENCY_SPREAD = np.log(1.2)


class NamedMember(NamedTuple):
    name: str
    network: Network


def read_members(features: Features, targets: Targets, deadline: Deadline) -> list[NamedMember]:
    """Find the models in the table's columns, as scikit-learn's stacking lays them out.

    A model has a column for each output or class, or one for two classes: predictions,
    probabilities or decision values. If there are other columns, such as passed-through inputs, a
    linear model on all columns joins the members. After `deadline`, decision values are calibrated
    by a linear discriminant.
    """
    X, names, is_code = np.asfortranarray(features.X), features.names, features.roles == "code"
    n_outputs, n_columns = targets.n_outputs, X.shape[1]
    widths = [n_outputs, 1] if targets.loss.exclusive and n_outputs == 2 else [n_outputs]
    read_model = (
        _read_predictions
        if targets.loss.numeric
        else partial(_read_class_scores, deadline=deadline)
    )
    members, column, are_all_predictions = [], 0, True
    while column < n_columns:
        for columns in (
            np.arange(column, column + width)
            for width in widths
            if column + width <= n_columns and not is_code[column : column + width].any()
        ):
            if network := read_model(X, columns, targets):
                name = names[column] + (f"..{names[columns[-1]]}" if len(columns) > 1 else "")
                members.append(NamedMember(name, network))
                column += len(columns)
                break
        else:
            column, are_all_predictions = column + 1, False
    if not are_all_predictions:
        features = with_label_effects(features, targets)
        linear = _fit_linear(features.matrix(), np.arange(len(features.usable)), targets)
        members.append(NamedMember("linear(all columns)", linear.reading(features)))
    if np.ptp(targets.base_scores) > _MAX_LOG_FREQUENCY_SPREAD:
        # One formula applies to all classes, so its constants cannot favor the frequent ones.
        inputs, weights = (
            Scaling.identity(n_columns).only(np.array([0])),
            np.outer(targets.base_scores, [0, 1]),
        )
        network = Network(
            Architecture(1, (), n_outputs), weights.ravel(), inputs, None, targets.link
        )
        members.append(NamedMember("class shares", network))
    return members


def _read_predictions(X: np.ndarray, columns: np.ndarray, targets: Targets) -> Network | None:
    """Return a network that outputs `columns`, or None unless they are on the target's scale."""
    mean, deviation = compute_weighted_moments(targets.values, targets.weights)
    standardized = (X[:, columns] - mean) / deviation
    varies = (standardized.std(axis=0) > 1e-4) | (np.ptp(standardized, axis=0) == 0)
    if not (varies.all() and (np.median(np.abs(standardized), axis=0) < 5).all()):
        return None
    inputs = _create_column_selector(columns, X)
    if targets.loss.multiplicative:
        if (X[:, columns] < 0).mean() > 0.1:
            return None
        inputs.table[:, [LOW, USE_ASINH]] = 0, 1
        inputs.table[:, SCALE], inputs.table[:, OFFSET] = (
            _LOG_SCALE / mean,
            np.log(mean / (2 * _LOG_SCALE)),
        )
    return _create_identity_network(inputs, targets)


def _read_class_scores(
    X: np.ndarray, columns: np.ndarray, targets: Targets, deadline: Deadline
) -> Network | None:
    """Return class scores from `columns`, or None unless each is higher in its class's rows."""
    # A row for each class, since NumPy is slow to reduce a short last axis.
    values = X.T[columns] if len(columns) > 1 else np.vstack([1 - X.T[columns], X.T[columns]])
    are_probabilities = _are_probabilities(values)
    # Decision values have an arbitrary scale, and two classes share one column.
    if not (are_probabilities or (len(columns) != 2 and values[-1].min() < 0 < values[-1].max())):
        return None
    margins = values - values.mean(axis=0)
    margins -= margins.mean(axis=1, keepdims=True)
    if (np.einsum("kr,rk->k", margins, targets.values) < 0).any():
        return None
    if not are_probabilities:
        return (_fit_discriminant if deadline.passed else _fit_linear)(X, columns, targets)
    inputs = _create_column_selector(np.resize(columns, len(values)), X)
    inputs.table[:, [LOW, HIGH, SCALE, USE_ASINH]] = 0, 1, _LOG_SCALE, 1
    if len(columns) == 1:
        inputs.table[0, [CENTER, SCALE]] = 1, -_LOG_SCALE
    return _create_identity_network(inputs, targets)


def _create_column_selector(columns: np.ndarray, X: np.ndarray) -> Scaling:
    return Scaling.identity(len(columns)).reading(columns, X.shape[1], ())


def _fit_linear(X: np.ndarray, columns: np.ndarray, targets: Targets) -> Network:
    shape, values = Architecture(len(columns), (), targets.n_outputs), X[:, columns]
    scalings = Scaling.standard(values), Scaling.of_targets(targets)
    untrained = Network(shape, np.zeros(shape.n_weights), *scalings, targets.link)
    trained = train(untrained, values, targets, random_state=0)
    return replace(trained, inputs=trained.inputs.reading(columns, X.shape[1], ()))


def _fit_discriminant(X: np.ndarray, columns: np.ndarray, targets: Targets) -> Network:
    """Return a linear discriminant: less accurate than `_fit_linear`, but in closed form."""
    values, class_weights = (
        X.T[columns],
        np.multiply(targets.values.T, targets.weights.T, order="C"),
    )
    totals = class_weights.sum(axis=1) + 1e-9
    means = values @ class_weights.T / totals
    residuals = values - means @ targets.values.T
    covariance = (residuals * targets.weights[:, 0]) @ residuals.T / totals.sum()
    # Columns that separate the classes perfectly do not vary within them.
    covariance += np.diag(1e-3 * values.var(axis=1))
    coefficients = np.linalg.lstsq(covariance, means)[0]
    biases = np.log(totals) - (means * coefficients).sum(axis=0) / 2
    shape, weights = (
        Architecture(len(columns), (), len(biases)),
        np.vstack([coefficients, biases]).T,
    )
    return Network(shape, weights.ravel(), _create_column_selector(columns, X), None, targets.link)


def _are_probabilities(values: np.ndarray) -> bool:
    """Return whether the (classes, rows) `values` are probabilities."""
    return bool(
        values.min() > -1e-9
        and np.abs(values.sum(axis=0) - 1).max() <= 1.01e-3
        and not 0 < np.ptp(values, axis=1).max() < 1e-4
    )


def _create_identity_network(inputs: Scaling, targets: Targets) -> Network:
    """Return the network whose outputs are its scaled inputs."""
    size = len(inputs)
    return Network(
        Architecture(size, (), size), np.eye(size, size + 1).ravel(), inputs, None, targets.link
    )
