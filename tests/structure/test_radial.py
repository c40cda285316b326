"""Radial-basis networks: prediction, regression, evidence and pool members."""

import numpy as np
import pytest
from scipy.spatial.distance import cdist

from deap_nn import structure
from deap_nn.networks import Features, RadialNetwork, Scaling, Targets, radial
from deap_nn.structure.evidence import Evidence
from deap_nn.structure.input_transforms import InputTransformCache
from deap_nn.structure.members import RadialMember
from deap_nn.support.budget import Budget

METRICS = {"city-block": "cityblock", "laplace": "euclidean", "gaussian": "sqeuclidean"}


@pytest.fixture(params=METRICS)
def kernel(request):
    return request.param


def compute_kernel_matrix(kernel, points, centers):
    return np.exp(-cdist(points, centers, METRICS[kernel]))


def fit_member(member, X, y, **parameters):
    trainer = structure.toolbox(X, y, random_state=0, **parameters).fitness.fold_trainer
    return trainer.create_member(*member.fit(trainer, trainer.folds))


def test_prediction_matches_numpy(rng, kernel):
    X, centers, weights = (rng.normal(size=shape) for shape in [(70, 5), (37, 5), (2, 38)])
    network = RadialNetwork(kernel, centers, weights, Scaling.identity(5))
    expected = compute_kernel_matrix(kernel, X, centers) @ weights[:, :-1].T + weights[:, -1]
    np.testing.assert_allclose(network.predict(X), expected, atol=1e-12)


def test_regression_matches_numpy_for_all_rows_and_for_one_fold(rng, kernel):
    points, centers = 2 * rng.random((60, 3)), 2 * rng.random((15, 3))
    y, row_weights, ridge = 3 + rng.normal(size=(60, 2)), rng.uniform(0.2, 2, 60), 0.3
    basis = np.c_[compute_kernel_matrix(kernel, points, centers), np.ones(60)]
    penalty = ridge * np.pad(compute_kernel_matrix(kernel, centers, centers), (0, 1))
    represented = np.sum(basis[:, :-1] * np.linalg.solve(penalty[:-1, :-1], basis[:, :-1].T).T, 1)
    noise_variances = ridge / row_weights + radial._RESIDUAL_FRACTION * (1 - ridge * represented)

    def predict_with_numpy(train_indices):
        weighted = basis[train_indices].T * ridge / noise_variances[train_indices]
        gram = weighted @ basis[train_indices] + penalty
        return basis @ np.linalg.solve(gram, weighted @ y[train_indices])

    regression = radial.RadialRegression(
        kernel, radial.padded(points), radial.padded(centers), y, row_weights, ridge
    )
    # Rows 35 to 44 are on neither side of the fold.
    train_indices, validation_indices = np.arange(35), np.arange(45, 60)
    np.testing.assert_allclose(
        regression.predict_fold(train_indices, validation_indices),
        predict_with_numpy(train_indices)[validation_indices],
        atol=2e-3,
    )
    np.testing.assert_allclose(
        basis @ regression.solve_all().T, predict_with_numpy(np.arange(60)), atol=2e-3
    )


def test_evidence_and_residuals_match_gaussian_process(rng, kernel):
    X, y = rng.random((60, 3)), rng.normal(size=60)
    evidence = Evidence(InputTransformCache(Features.of(X)), Targets.of(y, 60), 100, seed=0)
    shape = structure.RadialShape(kernel, 2.0, 0.5, np.array([1.0, 0, 3]))
    points, y = evidence.create_scaling(shape).transform(X[evidence.rows]), evidence.targets[:, 0]
    covariance = compute_kernel_matrix(kernel, points, points) + 1 + shape.ridge * np.eye(60)
    precision, residuals = np.linalg.inv(covariance), np.zeros((60, 1))
    expected = np.linalg.slogdet(covariance)[1] / 2 + 30 * np.log(y @ precision @ y / 60)
    assert evidence.compute_cost(shape, residuals) == pytest.approx(expected, abs=0.01)
    np.testing.assert_allclose(residuals[:, 0], precision @ y / np.diag(precision), atol=1e-3)


@pytest.mark.parametrize(
    ("copy_count", "jitter"), [(1, 0), (4, 0), (4, 1e-5)], ids=["unique", "exact", "jittered"]
)
def test_centers_differ_from_training_rows(rng, kernel, copy_count, jitter):
    X = np.repeat(rng.random((80, 4)), copy_count, axis=0)
    y = np.sin(4 * X[:, 0]) + X[:, 1]
    X += jitter * rng.normal(size=X.shape)
    network = fit_member(RadialMember(kernel, "all"), X, y).network
    points = network.inputs.transform(X)
    assert network.n_neurons <= 40
    assert cdist(network.centers, points).min() > 0.01 * np.linalg.norm(points.std(axis=0))


def test_center_count_is_limited_by_effort(rng):
    X = rng.random((1000, 2))
    y = np.sin(4 * X[:, 0])
    network = fit_member(RadialMember("laplace", "all"), X, y, effort=0.01).network
    assert network.n_neurons <= Budget.from_effort(0.01).max_radial_centers < len(X) / 2
    assert np.std(network.predict(X) - y) < 0.05


def test_log_target_reduces_error_for_exponential_function(rng):
    X = rng.uniform(0, 3, (150, 3))
    plain_error, log_error = (
        fit_member(RadialMember("gaussian", "all", target), X, np.exp(X.sum(axis=1))).error
        for target in ("plain", "logs")
    )
    assert log_error < 0.75 * plain_error


def test_near_duplicates_give_same_accuracy_as_exact_duplicates(rng):
    X = np.repeat(rng.normal(size=(80, 4)), 3, axis=0)
    y = X[:, 0] + np.repeat(rng.normal(size=80), 3)
    exact_error, jittered_error = (
        fit_member(RadialMember("laplace", "all"), X + jitter * rng.normal(size=X.shape), y).error
        for jitter in (0, 1e-3)
    )
    assert jittered_error < 1.05 * exact_error
