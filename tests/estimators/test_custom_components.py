"""User-defined activations, losses, trainers and genes."""

import pickle
from dataclasses import replace

import joblib
import numpy as np
import pytest
from scipy import special
from sklearn.base import clone

from deap_nn import Network, evolve, hybrid, problems, structure
from deap_nn.networks import Activation, Adam, Loss, Trainer, train

X = np.random.default_rng(0).uniform(-2, 2, (80, 2))
Y = np.sin(X[:, 0]) + X[:, 1]


def compute_elu(z):
    return np.where(z > 0, z, np.expm1(np.minimum(z, 0)))


def compute_elu_derivative(z):
    return np.exp(np.minimum(z, 0))


def compute_huber_loss(scores, y):
    return special.huber(0.2, scores - y)


def compute_huber_gradient(scores, y):
    return np.clip(scores - y, -0.2, 0.2)


def set_learning_rate(plan, learning_rate):
    return replace(plan, trainer=Adam(200, learning_rate))


class MomentumTrainer(Trainer):
    def fit(self, data, weights, deadline=None):
        velocity = 0
        for _ in range(100):
            velocity = 0.9 * velocity - 0.03 * data.loss_and_gradient(weights)[1] / len(data.rows)
            weights = weights + velocity
        return weights


ELU, STEP = Activation("elu", compute_elu, compute_elu_derivative), Activation("step", np.sign)
HUBER = Loss("huber", compute_huber_loss, compute_huber_gradient)
LEARNING_RATE_GENE = structure.Gene("learning rate", [1e-5, 0.05], set_learning_rate)
SMALL_SPACE = {"n_layers": 1, "layer_size": 4}
COMPONENTS = {
    "activation": {"space": structure.Space(**SMALL_SPACE, activations=[ELU])},
    "loss": {"loss": HUBER, "space": structure.Space(**SMALL_SPACE)},
    "gene": {"space": structure.Space(**SMALL_SPACE, genes=[LEARNING_RATE_GENE])},
    "trainer": {"trainer": MomentumTrainer(), "space": structure.Space(**SMALL_SPACE)},
}


@pytest.mark.parametrize("component", COMPONENTS)
def test_model_with_custom_component_is_independent_of_n_jobs_and_pickling(
    make_estimator, component
):
    model = make_estimator("EvolvedEnsembleRegressor", **COMPONENTS[component]).fit(X, Y)
    assert model.oof_score_ > 0.9
    threaded = pickle.loads(pickle.dumps(clone(model).set_params(n_jobs=2))).fit(X, Y)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(threaded)).predict(X), model.predict(X))


def test_custom_components_work_in_worker_processes():
    def run_search(n_jobs):
        space = structure.Space(**SMALL_SPACE, activations=[ELU], genes=[LEARNING_RATE_GENE])
        toolbox = structure.toolbox(
            X, Y, loss=HUBER, space=space, trainer=MomentumTrainer(), random_state=0
        )
        return toolbox.decode(evolve(toolbox, 4, 0, n_jobs=n_jobs).best).predict(X)

    with joblib.parallel_config(backend="multiprocessing"):
        np.testing.assert_array_equal(run_search(2), run_search(1))


def test_custom_tanh_trains_like_built_in_tanh():
    def train_network(activation):
        return train(Network.untrained(X, Y, 3, activation=activation, random_state=0), X, Y)

    custom_tanh = Activation("custom tanh", np.tanh, lambda z: 1 - np.tanh(z) ** 2)
    np.testing.assert_allclose(
        train_network(custom_tanh).predict(X), train_network("tanh").predict(X), atol=0.02
    )


def test_custom_huber_loss_is_robust_to_outliers(make_estimator, family):
    outlier_y = np.where(np.arange(len(Y)) % 16 == 0, 300, Y)
    inputs = Y[:, None] + 0.1 * X if family in ("Formula", "Blend") else X
    assert (
        make_estimator(family + "Regressor", loss=HUBER).fit(inputs, outlier_y).score(inputs, Y)
        > 0.9
    )


def test_search_selects_better_value_of_custom_gene():
    toolbox = structure.toolbox(X, Y, preset="paper", **COMPONENTS["gene"], random_state=0)
    assert LEARNING_RATE_GENE.values[evolve(toolbox, 6, 1).best[-1]] == 0.05


def test_activation_without_derivative_is_accepted_only_by_gradient_free_search():
    bits, labels = problems.xor()
    toolbox = hybrid.standard_toolbox(bits, labels, 4, activation=STEP, random_state=0)
    np.testing.assert_array_equal(
        toolbox.decode(evolve(toolbox).best).predict(bits).round(), labels
    )
    for call in (
        lambda: structure.Space(activations=[STEP]),
        lambda: hybrid.toolbox(bits, labels, activation=STEP),
        lambda: train(Network.untrained(X, Y, 2, activation=STEP), X, Y),
    ):
        with pytest.raises(ValueError, match="'step' has no slope"):
            call()


def test_hybrid_search_with_custom_loss_and_activation_resumes_from_checkpoint(tmp_path):
    def evolve_and_predict(*generation_counts, checkpoint=None):
        for generations in generation_counts:
            toolbox = hybrid.toolbox(X, outlier_y, 4, loss=HUBER, activation=ELU, random_state=0)
            run = evolve(toolbox, 4, generations, checkpoint=checkpoint)
        return toolbox.decode(run.best).predict(X)

    outlier_y = np.where(np.arange(len(Y)) < 4, 300, Y)
    expected = evolve_and_predict(2)
    assert np.median(np.abs(expected - Y)) < 0.1
    np.testing.assert_array_equal(
        evolve_and_predict(1, 2, checkpoint=tmp_path / "run.json"), expected
    )


def test_exception_in_custom_gradient_propagates_from_kernel(make_estimator):
    def raise_on_large_batch(scores, y):
        if len(scores) > 12:
            raise KeyError("custom error")
        return compute_huber_gradient(scores, y)

    model = make_estimator(
        "EvolvedNetworkRegressor",
        loss=Loss("failing", compute_huber_loss, raise_on_large_batch),
        n_jobs=2,
    )
    with pytest.raises(KeyError, match="custom error"):
        model.fit(X, Y)


class NoReturnTrainer(Trainer):
    def fit(self, data, weights, deadline=None):
        pass


@pytest.mark.parametrize(
    ("make_parameters", "message"),
    [
        (lambda: {"loss": compute_huber_loss}, "unless it is a Loss"),
        (lambda: {"loss": Loss("huber", compute_huber_loss, np.subtract)}, "gradient of 'huber'"),
        (lambda: {"loss": Loss("sum", lambda s, y: np.sum(s - y), np.subtract)}, "'sum'"),
        (lambda: {"space": structure.Space(activations=[compute_elu])}, "Activation"),
        (lambda: {"space": Activation("elu", compute_elu, np.exp)}, "slope of 'elu'"),
        (lambda: {"space": Activation("tanh", np.tanh)}, "name must"),
        (lambda: {"trainer": MomentumTrainer}, "trainer must"),
        (lambda: {"trainer": NoReturnTrainer()}, "NoReturnTrainer.fit returns must"),
        (lambda: {"space": structure.Space(genes=[structure.Gene("g", [1], print)])}, "'g'"),
    ],
)
def test_invalid_component_is_rejected_by_name(make_estimator, make_parameters, message):
    with pytest.raises((ValueError, TypeError), match=message):
        make_estimator("EvolvedNetworkRegressor", **make_parameters()).fit(X, Y)
