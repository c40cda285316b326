"""Inverse-variance weights for regression outputs that share their networks."""

from dataclasses import replace

import numpy as np

from deap_nn.networks import Features, Network, Targets, train

# An output's noise is estimated on _MIN_ROWS to _MAX_ROWS rows, for up to _MAX_OUTPUTS outputs.
_MIN_ROWS = 20
_MAX_ROWS = 500
_MAX_OUTPUTS = 20
# The maximum ratio between the weights of two outputs.
_MAX_WEIGHT_RATIO = 1e3


def apply_output_weights(features: Features, targets: Targets) -> Targets:
    """Weight each output by the inverse of its noise variance, estimated with a small network.

    With equal weights, the noisiest output would determine regularization and model selection.
    """
    if not targets.loss.quadratic or not 1 < targets.n_outputs <= _MAX_OUTPUTS:
        return targets
    # The seed is fixed, so that a resumed fit computes the same weights.
    X, rng = features.matrix(), np.random.default_rng(0)
    noise = np.array([_estimate_noise(X, targets, k, rng) for k in range(targets.n_outputs)]) ** 2
    weights = targets.weights / np.maximum(noise, noise.max() / _MAX_WEIGHT_RATIO + 1e-30)
    return replace(targets, weights=weights / weights[weights > 0].mean())


def _estimate_noise(
    X: np.ndarray, targets: Targets, output: int, rng: np.random.Generator
) -> float:
    """Return the standardized validation RMSE of a network for `output`, capped at 1."""
    rows = rng.permutation(np.flatnonzero(targets.weights[:, output]))[:_MAX_ROWS]
    if len(rows) < _MIN_ROWS:
        return 1.0
    validation_rows, train_rows = np.split(rows, [len(rows) // 4])
    column = targets.output(output)
    network = Network.untrained(
        X[train_rows], column.take(train_rows), 6, activation="silu", random_state=rng
    )
    network = train(network, X[train_rows], column.take(train_rows), random_state=rng)
    return min(column.take(validation_rows).error(network.scores(X, validation_rows)), 1.0)
