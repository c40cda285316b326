"""Size limits, NumPy error settings and fingerprints of networks and trainers."""

import itertools
import pickle

import numpy as np
import pytest

from deap_nn.evolution.fingerprint import compute_fingerprint
from deap_nn.networks import (
    Adam,
    Architecture,
    LevenbergMarquardt,
    Network,
    Scaling,
    Targets,
    train,
)
from deap_nn.networks.links import LINKS, apply_link
from deap_nn.networks.losses import DEFAULT_LOSSES


@pytest.mark.parametrize("hidden", [10**12, [2**20, 1], [10**5, 10**5], itertools.repeat(1000)])
def test_oversized_network_raises_error_that_names_hidden(hidden):
    with pytest.raises(ValueError, match="hidden"):
        Network.untrained(np.eye(2), [0, 1], hidden)


def test_architecture_accepts_maximum_neuron_count():
    assert Architecture(1, [2**20], 1).n_neurons == 2**20


@pytest.mark.parametrize(
    ("trainer_class", "parameter"),
    [
        (Adam, "steps"),
        (Adam, "batch_size"),
        (LevenbergMarquardt, "steps"),
        (LevenbergMarquardt, "head_start"),
    ],
)
def test_oversized_trainer_parameter_raises_error_that_names_it(trainer_class, parameter):
    with pytest.raises(ValueError, match=f"{parameter} must be an integer from"):
        trainer_class(**{parameter: 10**12})


def test_batch_too_large_for_network_raises_error_that_names_batch_size(rng):
    X, y = rng.normal(size=(20_000, 1)), rng.normal(size=20_000)
    network = Network.untrained(X, y, 10_000, random_state=0)
    with pytest.raises(ValueError, match="batch_size must be at most 13416"):
        train(network, X, y, trainer=Adam(batch_size=20_000))


@pytest.mark.parametrize("link", LINKS)
def test_links_and_losses_ignore_underflow_under_errstate_raise(link):
    scores, y = np.array([[-800, 800], [1e-200, -720]]), np.array([[0.0, 1], [0, 1]])
    loss = DEFAULT_LOSSES[link]
    with np.errstate(all="raise"):
        results = [apply_link(scores, link), loss.value(scores, y), *loss.derivatives(scores, y)]
    assert np.isfinite(results).all()


@pytest.mark.parametrize("trainer", [Adam(50, sparse=True), LevenbergMarquardt(10)])
@pytest.mark.parametrize("task", ["regression", "classification", "multilabel"])
def test_training_and_prediction_do_not_depend_on_errstate(rng, task, trainer):
    X = rng.normal(size=(60, 2)) * [1, 1e-300]
    y, sample_weight = X[:, 0] > 0, np.geomspace(1e-300, 1, 60)

    def fit_predict():
        network = Network.untrained(X, y, 3, task=task, random_state=0)
        network = train(network, X, y, sample_weight=sample_weight, trainer=trainer, random_state=0)
        return network.with_weights(1000 * network.weights).predict(X)

    expected = fit_predict()
    with np.errstate(all="raise"):
        np.testing.assert_array_equal(fit_predict(), expected)


def test_non_negative_targets_do_not_clip_predictions_at_zero():
    X = np.linspace(0, 1, 20)[:, None]
    network = train(Network.untrained(X, X[:, 0], [], random_state=0), X, X[:, 0])
    assert network.predict([[-0.3]]) == pytest.approx([-0.3], abs=0.01)


def test_fingerprint_survives_pickling_and_distinguishes_parameters():
    values = [Adam(), Adam(noise=0.1), Scaling.identity(1), Scaling.identity(2)]
    values += [Targets.of([1, 2], 2, loss=loss) for loss in ("absolute_error", "poisson", None)]
    fingerprints = list(map(compute_fingerprint, values))
    assert list(map(compute_fingerprint, pickle.loads(pickle.dumps(values)))) == fingerprints
    assert len(set(fingerprints)) == len(values)
