import numpy as np
import pytest
from deap import tools
from scipy import optimize

from deap_nn import FormulaClassifier, ensemble, evolve


def create_noisy_pool(rng, n_rows, deviations):
    y = rng.normal(size=n_rows)
    return y[:, None] + rng.normal(size=(n_rows, len(deviations))) * deviations, y


def evolve_front(outputs, y, seed=0, **settings):
    toolbox = ensemble.toolbox(outputs, y, validation=1 / 3, random_state=seed, **settings)
    return toolbox.front(evolve(toolbox, 100, 20))


def test_nonnegative_blend_is_selected_for_independent_noise(rng):
    for _ in range(3):
        outputs, y = create_noisy_pool(rng, 90, np.full(8, 0.5))
        assert evolve_front(outputs, y)[-1].blend_weights().min() >= 0


def test_nonlinear_formula_is_selected_when_it_generalizes(rng):
    y = rng.normal(size=900)
    # Each network is exact on half of the rows, and underestimates on the others.
    outputs = y[:, None] - np.eye(2)[rng.integers(2, size=900)] * rng.exponential(size=(900, 1))
    # A search of this size misses max(n0, n1) for a few seeds.
    formulas = [evolve_front(outputs[:600], y[:600], seed)[-1] for seed in range(3)]
    errors = [np.std(formula.predict(outputs[600:]) - y[600:]) for formula in formulas]
    assert np.median(errors) < 0.2 * np.std(outputs.mean(axis=1) - y)


def test_negative_weights_cancel_error_shared_by_members(rng):
    y, shared_error = rng.normal(size=(2, 200))
    outputs = np.column_stack([y + shared_error, y + 2 * shared_error])
    np.testing.assert_allclose(evolve_front(outputs, y)[-1].predict(outputs), y, atol=1e-3)


def test_front_increases_in_size_and_decreases_in_error(rng):
    front = evolve_front(*create_noisy_pool(rng, 400, np.linspace(0.4, 0.8, 8)), max_size=23)
    assert len(front[0].members) == 1
    assert len(front) > 3
    assert front[-1].size <= 23
    assert np.all(np.diff([formula.size for formula in front]) > 0)
    assert np.all(np.diff([formula.error for formula in front[:-1]]) < 0)


def test_blend_is_selected_for_separable_classes(rng):
    labels = rng.integers(3, size=150)
    scores = 4 * np.eye(3)[labels][:, None] + rng.normal(size=(150, 5, 3))
    assert evolve_front(scores, labels, task="classification")[-1].blend_weights() is not None


def test_nnls_weights_match_scipy(rng):
    outputs, y = create_noisy_pool(rng, 100, [0.3, 0.5, 3, 3, 3])
    expected = optimize.nnls(outputs - y.mean(), y - y.mean())[0]
    np.testing.assert_allclose(
        ensemble.blend(outputs, y, "nnls").blend_weights()[:-1], expected, atol=1e-8
    )


@pytest.mark.parametrize("method", ["weighted_mean", "greedy", "gasen", "ga1", "ga2"])
def test_blend_gives_most_weight_to_accurate_networks(rng, method):
    outputs, y = create_noisy_pool(rng, 300, [0.2, 0.2, 0.2, 2, 2, 2])
    if method in ensemble.METHODS:
        formula = ensemble.blend(outputs, y, method)
    else:
        toolbox = ensemble.blend_toolbox(outputs, y, method, n_members=3, random_state=0)
        formula = toolbox.decode(evolve(toolbox, 40, 20).best)
    weights = formula.blend_weights()
    assert weights.sum() == pytest.approx(1)
    assert weights[:3].sum() > 0.9
    assert formula.error < 0.5 * ensemble.blend(outputs, y, "mean").error
    if method in ("gasen", "ga1"):
        assert formula.members == (0, 1, 2)
    if method == "gasen":
        np.testing.assert_allclose(weights[:3], 1 / 3)


def test_vote_follows_majority_and_weighted_vote_follows_accuracy(rng):
    labels = rng.integers(2, size=400)
    votes = np.where(rng.random((400, 3)) < [0.97, 0.6, 0.6], labels[:, None], 1 - labels[:, None])
    scores = np.eye(2)[votes] * rng.uniform(0.1, 9, size=(400, 3, 1))
    unweighted, weighted = (
        ensemble.blend(scores, labels, method, task="classification").predict(scores).argmax(axis=1)
        for method in ("vote", "weighted_vote")
    )
    np.testing.assert_array_equal(unweighted, votes.sum(axis=1) >= 2)
    np.testing.assert_array_equal(weighted, votes[:, 0])


def test_choose_excludes_formulas_penalized_by_evaluate_decorator(rng):
    toolbox = ensemble.toolbox(
        *create_noisy_pool(rng, 90, [0.1, 0.5, 0.5]), validation=0.3, random_state=0
    )
    toolbox.decorate("evaluate", tools.DeltaPenalty(lambda tree: "n0" not in str(tree), 1e3))
    assert set(toolbox.choose(evolve(toolbox, 30, 5)).members) <= {1, 2}


def test_large_pool_of_equally_noisy_networks_matches_nnls_error(rng):
    outputs, y = create_noisy_pool(rng, 3000, np.full(120, 3.0))
    toolbox = ensemble.toolbox(outputs, y, validation=0.3, random_state=0)
    # Equal weights are optimal here, and their training error is 1.021 times that of NNLS.
    assert (
        toolbox.choose(evolve(toolbox, 4, 0)).error
        < 1.03 * ensemble.blend(outputs, y, "nnls").error
    )


def test_front_starts_with_formula_of_at_most_one_network(rng):
    for _ in range(10):
        y = rng.normal(size=60)
        outputs = y[:, None] + 0.1 * rng.standard_t(1.5, size=(60, 6))
        toolbox = ensemble.toolbox(outputs, y, validation=0.3, random_state=0)
        assert len(toolbox.front(evolve(toolbox, 4, 0))[0].members) <= 1


def test_groups_prevent_signed_blend_from_overfitting_repeated_rows(rng):
    groups = np.repeat(np.arange(12), 20)
    outputs, y = rng.normal(size=(12, 8))[groups], rng.normal(size=12)[groups]

    def compute_error(**settings):
        toolbox = ensemble.toolbox(outputs, y, validation=0.3, random_state=0, **settings)
        return toolbox.choose(evolve(toolbox, 20, 2)).error

    assert compute_error() < 0.8 * compute_error(groups=groups)
    with pytest.raises(ValueError, match="groups must have shape"):
        compute_error(groups=groups[:5])


def test_screening_selects_informative_columns_of_wide_table(rng):
    outputs = rng.normal(size=(300, 200))
    y = outputs[:, [7, 90, 150]] @ [1.0, -1.0, 0.5] + 0.3 * rng.normal(size=300)
    toolbox = ensemble.toolbox(outputs, y, validation=0.3, random_state=0)
    assert {7, 90, 150} <= set(members := toolbox.choose(evolve(toolbox, 4, 0)).members)
    assert len(members) <= 5


def test_screening_keeps_many_weakly_informative_columns(rng):
    outputs = rng.normal(size=(400, 60))
    y = outputs @ np.r_[3.0, np.full(59, 0.15)] + rng.normal(size=400)
    toolbox = ensemble.toolbox(outputs, y, validation=0.3, random_state=0)
    assert len(toolbox.choose(evolve(toolbox, 4, 0)).members) > 45


@pytest.mark.parametrize("n_classes", [2, 3])
def test_decision_values_are_calibrated_after_max_time_expires(rng, n_classes):
    y = rng.choice(n_classes, 600, p=[0.7, 0.3] if n_classes == 2 else [0.6, 0.3, 0.1])
    scores = 40 * (2 * np.eye(n_classes)[y] + rng.normal(size=(600, n_classes)))
    columns = np.diff(scores) if n_classes == 2 else scores
    time_limited, unlimited = (
        FormulaClassifier(generations=0, max_time=limit, random_state=0).fit(columns, y)
        for limit in (1e-9, None)
    )
    assert (
        np.abs(time_limited.predict_proba(columns) - unlimited.predict_proba(columns)).mean() < 0.02
    )


def test_regularized_blend_is_the_blend_of_the_tuned_toolbox(rng):
    outputs, y = create_noisy_pool(rng, 90, np.linspace(0.4, 0.8, 6))
    assert ensemble.blend(outputs, y, "regularized").tokens == evolve_front(outputs, y)[-1].tokens


def test_member_that_outperforms_the_blend_gets_most_of_the_weight(rng):
    signal, shared_error, noise = rng.normal(size=(3, 200))
    networks = signal[:, None] + 0.25 * shared_error[:, None] + rng.normal(0, 0.05, (200, 10))
    outputs, y = np.column_stack([signal, networks]), signal + noise
    y -= shared_error * (noise @ shared_error) / (shared_error @ shared_error)
    assert ensemble.blend(outputs, y, "regularized").blend_weights()[0] > 0.5


@pytest.mark.parametrize("loss", ["squared_error", "absolute_error", "poisson", None])
def test_combiners_work_when_floating_point_errors_raise(rng, loss):
    if loss is None:
        y = rng.integers(3, size=90)
        outputs = 900 * np.eye(3)[y][:, None] + 300 * rng.normal(size=(90, 3, 3))
        settings = {"task": "classification"}
    else:
        outputs, y = create_noisy_pool(rng, 90, [0.1, 0.3, 30])
        y, settings = np.exp(y) if loss == "poisson" else y, {"loss": loss}
    with np.errstate(all="raise"):
        formulas = evolve_front(outputs, y, **settings)
        if loss is None:
            formulas += [ensemble.blend(outputs, y, name, **settings) for name in ensemble.METHODS]
            toolbox = ensemble.blend_toolbox(outputs, y, "ga2", random_state=0, **settings)
            formulas.append(toolbox.decode(evolve(toolbox, 10, 2).best))
        for formula in formulas:
            assert np.isfinite(formula.predict(outputs * 1e-300)).all()
            assert np.isfinite(formula.predict(outputs)).all()


@pytest.mark.parametrize(
    "change", [{"loss": "absolute_error"}, {"validation": 0.5}, {"sample_weight": np.arange(40)}]
)
def test_checkpoint_rejects_changed_toolbox_arguments(rng, tmp_path, change):
    outputs, y = create_noisy_pool(rng, 40, [0.3, 0.5])
    path = tmp_path / "run"
    evolve(ensemble.toolbox(outputs, y, random_state=0), 10, 1, checkpoint=path)
    evolve(ensemble.toolbox(outputs.tolist(), y.tolist(), random_state=0), 10, 2, checkpoint=path)
    with pytest.raises(ValueError, match="checkpoint"):
        evolve(ensemble.toolbox(outputs, y, random_state=0, **change), 10, 3, checkpoint=path)
