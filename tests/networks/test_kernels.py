"""The compiled kernels against plain NumPy and finite differences."""

import numpy as np
import pytest
from scipy import special

from deap_nn.networks import (
    ACTIVATIONS,
    LOSSES,
    Architecture,
    LevenbergMarquardt,
    Loss,
    Network,
    Scaling,
    Targets,
    TrainingSet,
    as_loss,
)
from deap_nn.networks.kernels import elementary
from deap_nn.networks.kernels.jit import kernel
from deap_nn.networks.kernels.levenberg import run_levenberg_steps

REFERENCE = {
    "sigmoid": special.expit,
    "tanh": np.tanh,
    "gaussian": lambda z: np.exp(-(z**2)),
    "sine": np.sin,
    "relu": lambda z: np.maximum(z, 0),
    "silu": lambda z: z * special.expit(z),
    "linear": lambda z: z,
}
HUBER = Loss(
    "huber",
    lambda s, y: special.huber(0.5, s - y),
    lambda s, y: np.clip(s - y, -0.5, 0.5),
    lambda s, y: 0.5 / np.maximum(np.abs(s - y), 0.5),
)
NUMERIC_LOSSES = {name: as_loss(name, 0.8 if name == "quantile" else None) for name in LOSSES}
NUMERIC_LOSSES["huber"] = HUBER
TASKS = [*NUMERIC_LOSSES, "classification", "multilabel"]


def compute_reference_outputs(network, weights, X):
    shape = network.architecture
    matrices = shape.matrices(weights)
    layer = features = network.inputs.transform(X)
    for matrix, names in zip(matrices, shape.hidden, strict=False):
        sums = layer @ matrix[:, :-1].T + matrix[:, -1]
        layer = np.column_stack([REFERENCE[name](sums[:, j]) for j, name in enumerate(names)])
    last = matrices[len(shape.hidden)]
    return layer @ last[:, :-1].T + last[:, -1] + (features @ matrices[-1].T if shape.skip else 0)


def make_problem(rng, task, n_rows=150):
    X = rng.lognormal(size=(n_rows, 2))
    if task in NUMERIC_LOSSES:
        y = rng.gamma(2, size=(n_rows, 3)) // 1 + (task == "gamma")
        y[rng.random(y.shape) < [0, 0.2, 0.2]] = np.nan
        targets = Targets.of(y, n_rows, "regression", rng.random(n_rows), NUMERIC_LOSSES[task])
        targets = targets.standardised()
    else:
        y = rng.integers(3, size=n_rows) if task == "classification" else rng.random((n_rows, 3))
        targets = Targets.of(y.round(), n_rows, task, rng.random(n_rows))
    inputs = Scaling.standard(X).curved(X).with_ramps(X, 2, 1.0)
    shape = Architecture(len(inputs), [ACTIVATIONS, ["tanh", "silu"]], 3, skip=True)
    return (
        X,
        targets,
        Network(shape, 0.3 * rng.normal(size=shape.n_weights), inputs, link=targets.link),
    )


@kernel
def evaluate_elementary(x, out):
    for i in range(len(x)):
        out[0, i] = elementary.exp(x[i])
        out[1, i] = elementary.sin(x[i])
        out[2, i] = elementary.log(abs(x[i]))


@pytest.mark.parametrize(("dtype", "tolerance"), [(np.float32, 1e-6), (np.float64, 1e-14)])
def test_exp_sin_and_log_intrinsics_match_numpy(dtype, tolerance):
    x = np.linspace(-29, 29, 1000).astype(dtype)
    out = np.empty((3, len(x)), dtype)
    evaluate_elementary(x, out)
    x = x.astype(float)
    np.testing.assert_allclose(out[0], np.exp(x), rtol=tolerance)
    np.testing.assert_allclose(out[1:], [np.sin(x), np.log(abs(x))], atol=tolerance)


@pytest.mark.parametrize("n_rows", [1, 64, 150])
def test_prediction_matches_numpy_forward_pass(rng, n_rows):
    X, _, network = make_problem(rng, "squared_error")
    expected = compute_reference_outputs(network, network.weights, X[:n_rows])
    np.testing.assert_allclose(network.predict(X[:n_rows]), expected, atol=1e-12)


def test_prediction_is_mean_over_weight_copies(rng):
    X, _, network = make_problem(rng, "squared_error")
    copies = rng.normal(size=(3, network.weights.size))
    expected = np.mean(
        [compute_reference_outputs(network, weights, X) for weights in copies], axis=0
    )
    np.testing.assert_allclose(network.with_weights(copies).predict(X), expected, atol=1e-12)


@pytest.mark.parametrize("task", TASKS)
def test_loss_and_gradient_match_finite_differences(rng, task):
    X, targets, network = make_problem(rng, task)

    def compute_loss(weights):
        return targets.row_losses(compute_reference_outputs(network, weights, X)).sum()

    value, gradient = TrainingSet(network, X, targets).loss_and_gradient(network.weights)
    perturbations = 1e-6 * np.eye(len(gradient))
    expected = [
        (compute_loss(network.weights + delta) - compute_loss(network.weights - delta)) / 2e-6
        for delta in perturbations
    ]
    assert value == pytest.approx(compute_loss(network.weights), rel=1e-5)
    np.testing.assert_allclose(gradient, expected, atol=1e-5 * np.abs(expected).max())


@pytest.mark.parametrize("task", TASKS)
def test_levenberg_curvature_matches_gauss_newton_matrix(rng, task):
    X, targets, network = make_problem(rng, task, n_rows=300)
    weights, data = network.weights, TrainingSet(network, X, targets)
    perturbations = 1e-6 * np.eye(len(weights))
    jacobian = (
        np.array(
            [
                compute_reference_outputs(network, weights + d, X)
                - compute_reference_outputs(network, weights - d, X)
                for d in perturbations
            ]
        )
        / 2e-6
    )
    p = targets.loss.derivatives(compute_reference_outputs(network, weights, X), targets.values)[1][
        :, :, None
    ]
    hessians = np.eye(3) * p - targets.loss.exclusive * p * p.transpose(0, 2, 1)
    hessians *= targets.weights[:, :, None]
    expected = np.einsum("ark,rkl,brl->ab", jacobian, hessians, jacobian, optimize=True)

    workspace = data.create_workspace(256)
    solver = LevenbergMarquardt()._create_solver(data, len(workspace.column_buffer))
    run_levenberg_steps(workspace, solver, data.copy_weights(weights), np.array([False]), 1.0, 1.0)
    np.testing.assert_allclose(
        np.triu(solver.curvature), np.triu(expected), atol=1e-4 * expected.max()
    )
