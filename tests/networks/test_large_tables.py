"""The chunked code path that `Network.predict` uses for large inputs."""

import numpy as np
import pytest

from deap_nn import Network


@pytest.mark.parametrize("task", ["regression", "classification"])
def test_predict_on_large_input_matches_small_batches_and_validates_values(task):
    X = np.random.default_rng(0).normal(size=(40_001, 3))
    network = Network.untrained(X[:50], X[:50].argmax(axis=1), 4, task=task, random_state=0)
    expected = np.concatenate([network.predict(batch) for batch in np.array_split(X, 9)])
    np.testing.assert_allclose(network.predict(np.asfortranarray(X)), expected, rtol=1e-12)
    with pytest.raises(ValueError, match="must have 3 columns"):
        network.predict(X[:, :2])
    X[-1, 2] = np.inf
    with pytest.raises(ValueError, match="infinity in row 40000, column 2"):
        network.predict(X)
