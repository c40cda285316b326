import pickle

import numpy as np
import pytest
from threadpoolctl import threadpool_info, threadpool_limits

from deap_nn.networks import (
    Adam,
    Architecture,
    LevenbergMarquardt,
    Network,
    Scaling,
    Targets,
    train,
)


def fit_network(X, y, hidden, trainer="auto", **settings):
    network = Network.untrained(X, y, hidden, random_state=0, **settings)
    return train(network, X, y, trainer=trainer, random_state=0)


@pytest.mark.parametrize(
    ("trainer", "max_error"), [(LevenbergMarquardt(), 0.01), (Adam(random_state=0), 0.1)]
)
def test_trainers_learn_a_smooth_function(rng, trainer, max_error):
    X = rng.uniform(-2, 2, (400, 2))
    y = np.sin(X[:, 0]) * X[:, 1]
    network = fit_network(X[:300], y[:300], 12, trainer)
    assert np.std(network.predict(X[300:]) - y[300:]) < max_error * y.std()


def test_large_network_trains_by_default_but_is_rejected_by_levenberg_marquardt(rng):
    X = rng.normal(size=(200, 3))
    y = np.abs(X[:, 0])
    assert np.std(fit_network(X, y, [64, 64], activation="relu").predict(X) - y) < 0.05
    with pytest.raises(ValueError, match="at most 4000 weights"):
        fit_network(X, y, [64, 64], LevenbergMarquardt())


@pytest.mark.parametrize(
    ("fixed_decay", "adaptive_decay"),
    [
        (LevenbergMarquardt(automatic=False), LevenbergMarquardt()),
        (Adam(800, decay=0.5, random_state=0), Adam(800, decay=0.5, sparse=True, random_state=0)),
    ],
)
def test_adaptive_decay_lowers_test_error_with_irrelevant_inputs(rng, fixed_decay, adaptive_decay):
    X = rng.normal(size=(1150, 12))
    signal = np.tanh(2 * X[:, 0])
    y = signal + 0.2 * rng.normal(size=len(X))
    errors = [
        np.std(fit_network(X[:150], y[:150], 4, t).predict(X[150:]) - signal[150:])
        for t in (fixed_decay, adaptive_decay)
    ]
    assert errors[1] < 0.7 * errors[0]


@pytest.mark.parametrize("regularizer", ["dropout", "noise"])
def test_dropout_and_input_noise_reduce_overfitting_of_random_targets(rng, regularizer):
    X, y = rng.normal(size=(100, 5)), rng.normal(size=100)
    errors = [
        np.std(fit_network(X, y, 40, Adam(1500, **{regularizer: d}, random_state=0)).predict(X) - y)
        for d in (0, 0.5)
    ]
    assert errors[0] < 0.5 * errors[1]


def test_classifier_predicts_normalized_accurate_probabilities(rng):
    X = rng.normal(size=(200, 2))
    y = np.array(["a", "b", "c"])[(X[:, 0] > 0).astype(int) + (X[:, 1] > 0)]
    probabilities = fit_network(X, y, 5, task="classification").predict(X)
    np.testing.assert_allclose(probabilities.sum(axis=1), 1)
    assert (np.unique(y)[probabilities.argmax(axis=1)] == y).mean() > 0.97


def test_training_ignores_rows_with_zero_sample_weight(rng):
    X = rng.normal(size=(100, 1))
    y = np.where(np.arange(100) < 50, X[:, 0], -X[:, 0])
    network = train(
        Network.untrained(X, y, 3, random_state=0), X, y, sample_weight=np.arange(100) < 50
    )
    np.testing.assert_allclose(network.predict(X[:50]), y[:50], atol=0.01)


def test_training_is_independent_of_blas_thread_count_and_restores_it(rng):
    X, y = rng.normal(size=(600, 10)), rng.normal(size=600)
    weights = []
    for threads in (1, 2):
        with threadpool_limits(threads):
            before = threadpool_info()
            weights.append(fit_network(X, y, 25, LevenbergMarquardt(4)).weights)
            assert threadpool_info() == before
    np.testing.assert_array_equal(*weights)


def test_unpickled_network_predicts_on_read_only_input(rng):
    X = rng.normal(size=(20, 2))
    network = Network.untrained(X, X[:, 0], [3, ["sine", "relu"]], skip=True, random_state=0)
    expected = network.predict(X)
    X.flags.writeable = False
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(network)).predict(X), expected)
    assert network.hidden_outputs(X, 1).shape == (20, 2)


@pytest.mark.parametrize("logarithms", [False, True])
def test_asinh_scaling_reduces_skewness_and_is_invertible(rng, logarithms):
    X = rng.lognormal(sigma=2, size=(500, 2))
    scaling = Scaling.standard(X).curved(X, logarithms)
    features = scaling.transform(X)
    assert np.abs((features**3).mean(axis=0)).max() < 0.5
    np.testing.assert_allclose(scaling.invert(features), X, rtol=1e-9)


def test_inverse_temperature_corrects_overconfident_scores(rng):
    scores = rng.normal(size=(4000, 3))
    labels = (scores + rng.gumbel(size=scores.shape)).argmax(axis=1)
    assert Targets.of(labels, 4000, "classification").best_sharpness(5 * scores) == pytest.approx(
        0.2, rel=0.1
    )


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda X, y: Network.untrained(X, y, [["step"]]), "activation must be one of"),
        (lambda X, y: Network.untrained(X, y, 0), "hidden must be"),
        (lambda X, y: Network.untrained(X, y[1:], 2), "y must have shape"),
        (lambda X, y: Network.untrained(X * np.inf, y, 2), "X must be finite.*row 0, column 0"),
        (lambda X, y: Network.untrained(X, y * np.nan, 2), "y must be finite"),
        (lambda X, y: Network.untrained(X, y, 2).predict(X[:, :1]), "X must have 2 columns"),
        (lambda X, y: Network(Architecture(2, (), 1), [1.0]), "weights must have 3"),
        (lambda X, y: fit_network(X, y, 2, "sgd"), "trainer"),
        (lambda X, y: train(Network.untrained(X, y, 2), X, y, sample_weight=-y), "sample_weight"),
        (lambda X, y: Adam(dropout=1), "dropout must be a number from 0 to 0.95"),
    ],
)
def test_invalid_argument_raises_error_that_names_it(call, message):
    with pytest.raises(ValueError, match=message):
        call(np.ones((4, 2)), np.arange(4.0))
