"""The built-in losses, against scikit-learn's metrics and finite differences."""

from functools import partial

import numpy as np
import pytest
from sklearn import metrics

from deap_nn import ensemble
from deap_nn.networks import as_loss
from deap_nn.networks.links import apply_link
from deap_nn.networks.losses import BINARY_LOG_LOSS

# Each loss, its metric, and the factor between them.
METRICS = [
    (as_loss("squared_error"), metrics.mean_squared_error, 0.5),
    (as_loss("absolute_error"), metrics.mean_absolute_error, 1),
    (as_loss("quantile", 0.9), partial(metrics.mean_pinball_loss, alpha=0.9), 2),
    (as_loss("poisson"), metrics.mean_poisson_deviance, 0.5),
    (as_loss("gamma"), metrics.mean_gamma_deviance, 0.5),
]


@pytest.mark.parametrize(("loss", "metric", "factor"), METRICS)
def test_loss_is_proportional_to_sklearn_metric(rng, loss, metric, factor):
    scores, y = rng.normal(size=50), rng.gamma(2, size=50)
    expected = factor * metric(y, apply_link(scores, loss.link))
    assert loss.value(scores, y).mean() == pytest.approx(expected)


@pytest.mark.parametrize("loss", [as_loss("squared_error"), as_loss("poisson"), BINARY_LOG_LOSS])
def test_curvature_matches_finite_differences_of_gradient(rng, loss):
    scores, y = rng.normal(size=50), rng.random(50)
    expected = (loss.gradient(scores + 1e-6, y) - loss.gradient(scores - 1e-6, y)) / 2e-6
    np.testing.assert_allclose(loss.derivatives(scores, y)[1], expected, rtol=1e-6)


@pytest.mark.parametrize("loss", [case[0] for case in METRICS])
def test_compiled_formula_fitness_matches_numpy_error(rng, loss):
    y, outputs = rng.gamma(2, size=70), rng.normal(1, 0.5, size=(70, 3))
    toolbox = ensemble.toolbox(outputs, y, loss=loss, sample_weight=rng.random(70), random_state=0)
    for tree in toolbox.population(n=8):
        assert toolbox.evaluate(tree)[0] == pytest.approx(toolbox.decode(tree).error, rel=1e-6)
