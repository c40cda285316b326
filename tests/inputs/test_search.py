"""The input toolbox, `inputs.search`, and their use by the estimators."""

import pickle

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from deap import algorithms, tools

from deap_nn import EvolvedEnsembleClassifier, EvolvedEnsembleRegressor, evolve, inputs, structure
from deap_nn.inputs.feature_search import _prune_tree
from deap_nn.inputs.kernels import score_agreement, score_bins
from deap_nn.networks import Features
from deap_nn.networks.features import list_column_names
from deap_nn.trees.nodes import Tree

SMALL_BUDGET = {"effort": 0.3, "population_size": 4, "pool_size": 3, "n_jobs": 1, "random_state": 0}


def make_ratio_data(rng, row_count, column_count=8):
    X = rng.uniform(1, 9, (row_count, column_count))
    return X, np.sin(3 * np.log(X[:, 1] / X[:, 4])) + 0.1 * rng.normal(size=row_count)


def make_label_pair_data(rng, row_count):
    codes = rng.integers(8, size=(row_count, 5))
    return codes, rng.normal(size=(8, 8))[codes[:, 1], codes[:, 3]] + 0.3 * rng.normal(
        size=row_count
    )


def test_score_bins_matches_numpy_chi_square(rng):
    values, gradients, variances = (
        rng.normal(size=(3, 200)),
        rng.normal(size=(200, 2)),
        rng.random((200, 2)),
    )
    values[2] = values[2] > 0
    gradients[:, 0] += values[1]
    edges, scores = np.quantile(values, np.arange(1, 16) / 16, axis=1).T.copy(), np.empty(3)
    score_bins(values, edges, np.hstack([gradients, variances]), np.empty(200, np.int32), scores)

    def compute_expected_score(bins):
        groups = [bins == index for index in np.unique(bins)]
        squares = sum((gradients[g].sum(0) ** 2 / variances[g].sum(0)).sum() for g in groups)
        return squares - 4 * (len(groups) - 1)

    bins = list(map(np.searchsorted, edges, values, strict=True))
    np.testing.assert_allclose(
        scores, [max(compute_expected_score(row), compute_expected_score(row // 4)) for row in bins]
    )


def test_score_agreement_equals_sum_over_row_pairs(rng):
    codes, gradients, variances = rng.integers(9, size=60), rng.normal(size=60), rng.random(60)
    sums = np.zeros((60, 5))
    z = score_agreement(codes, np.c_[gradients, variances], 3.0, sums, np.empty(60, np.int64))
    weights = (codes[:, None] == codes) * (1 - np.eye(60)) / (np.bincount(codes)[codes] + 3)
    assert z == pytest.approx(
        gradients @ weights @ gradients / np.sqrt(2 * variances @ weights**2 @ variances)
    )
    assert not sums.any()


def test_toolbox_finds_ratio_and_describes_it_with_column_names(rng):
    X, y = make_ratio_data(rng, 400)
    toolbox = inputs.toolbox(pd.DataFrame(X, columns=["a", "b c", *"defghi"]), y, random_state=0)
    best = evolve(toolbox).best
    assert toolbox.describe(best) in ("`b c` / f", "f / `b c`")
    assert abs(toolbox.decode(best).compute(X).std() - 1) < 0.1
    assert pickle.loads(pickle.dumps(toolbox)).evaluate(best) == best.fitness.values


@pytest.mark.parametrize(
    ("kind", "make_data"), [("expressions", make_ratio_data), ("lookups", make_label_pair_data)]
)
def test_toolbox_finds_planted_columns_in_deap_loop(rng, kind, make_data):
    toolbox, hall_of_fame = (
        inputs.toolbox(*make_data(rng, 500), kind=kind, random_state=0),
        tools.HallOfFame(1),
    )
    algorithms.eaMuPlusLambda(
        toolbox.population(n=80), toolbox, 80, 80, 0.2, 0.8, 6, None, hall_of_fame, False
    )
    assert toolbox.decode(hall_of_fame[0]).columns == ((1, 4) if kind == "expressions" else (1, 3))


def test_search_ignores_effect_that_scores_already_explain(rng):
    X, y = make_ratio_data(rng, 500)
    assert inputs.search(X, y, random_state=0).inputs
    assert not inputs.search(X, y, np.sin(3 * np.log(X[:, 1] / X[:, 4])), random_state=0).inputs


@pytest.mark.parametrize("task", ["regression", "classification"])
def test_search_finds_no_input_in_heavy_tailed_or_imbalanced_noise(rng, task):
    for seed in range(4):
        X = np.c_[rng.lognormal(size=(400, 5)), rng.integers(6, size=(400, 4))]
        y = (
            rng.standard_t(2, 400) * X[:, 0] / X[:, 1]
            if task == "regression"
            else rng.random(400) < 0.06
        )
        assert not inputs.search(X, y, task=task, effort=0.3, random_state=seed).describe()


def test_cross_fitted_lookup_value_does_not_depend_on_target_of_its_row(rng):
    codes, y = make_label_pair_data(rng, 600)
    train_indices, result = np.arange(500), inputs.search(codes, y, random_state=0)
    assert result.describe() == ["effect(x1, x3)"]
    changed = np.where(np.arange(600) == 7, y + 1, y)
    before, after = (
        inputs.search(codes, target, random_state=0).derivations[0].values(result.X, train_indices)
        for target in (y, changed)
    )
    has_same_key = (codes[:, [1, 3]] == codes[7, [1, 3]]).all(axis=1)
    assert (
        np.abs(after - before)[has_same_key].max() > 0.03 > 0.003 > np.abs(after - before)[7].max()
    )


def test_lookup_matches_float32_rounded_keys_and_no_other_values(rng):
    X = rng.choice(rng.normal(size=30), (600, 1))
    features = inputs.search(X, np.sin(500 * X[:, 0]), random_state=0)
    [lookup] = features.inputs
    np.testing.assert_array_equal(
        lookup.compute(X.astype(np.float32).astype(float)), lookup.compute(X)
    )
    assert not lookup.compute(X + 1e-4).any()


def test_regressor_reports_lookup_and_importance_of_its_column(rng):
    codes = rng.integers(110, size=1600)
    X = pd.DataFrame(
        {"noise": rng.normal(size=1600), "shop number": codes, "price": rng.normal(size=1600)}
    )
    y = rng.normal(size=110)[codes] + np.sin(2 * X.price) + 0.3 * rng.normal(size=1600)
    model = EvolvedEnsembleRegressor(**SMALL_BUDGET).fit(X[:900], y[:900])
    assert model.inputs_ == ["effect(`shop number`)"]
    assert (
        model.feature_importances_["shop number"] > 0.5 > 0.01 > model.feature_importances_["noise"]
    )
    assert np.std(model.predict(X[900:]) - y[900:]) < model.oof_error_ < 0.55


def test_classifier_finds_no_input_and_reports_chance_loss_on_random_labels(rng):
    X = np.c_[rng.normal(size=(300, 150)), rng.integers(5, size=(300, 6))]
    model = EvolvedEnsembleClassifier(**SMALL_BUDGET).fit(X, rng.random(300) < 0.5)
    assert model.inputs_ == []
    assert model.oof_metrics_["log_loss"] > 0.675


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"kind": "trees"}, "kind must be one of"),
        ({"kind": "lookups"}, "values that recur"),
        ({"scores": [1, 2]}, "scores must have shape"),
        ({"groups": [1]}, "groups must have shape"),
        ({"functions": ["cos"]}, "functions must"),
    ],
)
def test_invalid_toolbox_argument_is_rejected_by_name(rng, settings, message):
    X, y = make_ratio_data(rng, 50)
    with pytest.raises(ValueError, match=message):
        inputs.toolbox(Features.of(X), y, **settings)


@pytest.mark.parametrize("seed", range(3))
def test_search_finds_three_column_ratio_among_forty_columns(seed):
    rng = np.random.default_rng(seed)
    X = rng.lognormal(size=(800, 40))
    y = np.sin(3 * np.log(X[:, 30] / (X[:, 5] + X[:, 17]))) + 0.1 * rng.normal(size=800)
    assert inputs.search(X, y, random_state=seed).inputs[0].columns == (5, 17, 30)


def test_regressor_selects_dominant_ratio_but_no_univariate_expression(rng):
    X, y = make_ratio_data(rng, 400, 5)
    [result] = EvolvedEnsembleRegressor(**SMALL_BUDGET).fit(X, y).inputs_
    assert "x1" in result
    assert "x4" in result
    univariate_y = np.sin(X[:, 1]) + 0.1 * rng.normal(size=400)
    assert not EvolvedEnsembleRegressor(**SMALL_BUDGET).fit(X, univariate_y).inputs_


def test_search_drops_expression_with_rank_order_of_existing_input(rng):
    X, y = make_ratio_data(rng, 400)
    first = inputs.search(X, y, random_state=0)
    # Without `scores`, the second search finds the same ratio.
    second = inputs.search(first, y, random_state=1)
    ranks = second.derive(X)
    assert first.inputs[0].columns == (1, 4)
    assert np.abs(np.corrcoef(ranks.T) - np.eye(ranks.shape[1])).max() < 0.999


def test_frequent_zero_difference_is_separated_from_small_differences(rng):
    b = rng.uniform(1, 2, 1000)
    X = np.column_stack([b + (rng.random(1000) < 0.4) * rng.normal(size=1000), b])
    below, equal, above = inputs.Expression.fit(["sub", 0, 1], X).compute(
        np.array([[0.99, 1], [1, 1], [1.01, 1]])
    )
    assert equal - below > 0.5 < above - equal
    toolbox = inputs.toolbox(X, 1.0 * (X[:, 0] == X[:, 1]), random_state=0)
    difference = Tree.from_string("sub(x0, x1)", toolbox.pset)
    remaining = toolbox.fitness.residuals.apply_steps(toolbox.fitness.compute_steps(difference))
    assert np.abs(remaining.negative_gradients).max() < 0.5


@pytest.mark.parametrize("divisor", ["add(sub(x1, x0), x2)", "sub(x1, sub(x0, x2))"])
def test_prune_tree_removes_redundant_subtree(rng, divisor):
    X = rng.lognormal(size=(800, 3))
    toolbox = inputs.toolbox(X, np.sin(3 * np.log(X[:, 0] / (X[:, 1] + X[:, 2]))), random_state=0)
    tree = Tree.from_string(f"div(x0, {divisor})", toolbox.pset)
    assert (
        toolbox.describe(_prune_tree(tree, toolbox.evaluate(tree)[0], toolbox.fitness))
        == "x0 / (x1 + x2)"
    )


@pytest.fixture
def shop_data(rng):
    frame = pd.DataFrame(rng.uniform(1, 9, (400, 3)), columns=["price", "area", "noise"])
    frame["town"] = rng.choice(list("abcde"), 400)
    frame.loc[::9, "noise"] = np.nan
    return frame, np.sin(3 * np.log(frame.price / frame.area)), (frame.town == "b") * 1.0


@pytest.mark.parametrize("convert_frame", [pd.DataFrame, pl.from_pandas, pa.table])
def test_toolbox_accepts_frames_with_text_and_missing_values(shop_data, convert_frame):
    frame, _, town_target = shop_data
    toolbox = inputs.toolbox(convert_frame(frame), town_target, kind="lookups", random_state=0)
    best = evolve(toolbox, 10, 1).best
    assert toolbox.describe(best) == "effect(town)"
    assert (
        np.corrcoef(toolbox.derive(best, convert_frame(frame[:50]))[:, 0], town_target[:50])[0, 1]
        > 0.99
    )


def test_derive_reproduces_training_values_of_expression(shop_data):
    frame, ratio_target, _ = shop_data
    result = inputs.search(frame, ratio_target, effort=0.3, random_state=0)
    assert result.describe()[0] in ("price / area", "area / price")
    np.testing.assert_allclose(
        result.derive(frame[:5])[:, 0], result.matrix()[:5, result.X.shape[1]]
    )


def test_structure_toolbox_accepts_features_and_scales_of_column_toolbox(shop_data):
    frame, _, town_target = shop_data
    toolbox = structure.column_toolbox(frame, town_target, effort=0.1, random_state=0)
    best = evolve(toolbox).best
    search = structure.toolbox(
        toolbox.features, town_target, scales=toolbox.decode(best).scales, effort=0.02
    )
    network = search.decode(evolve(search, 3, 0).best)
    assert np.corrcoef(network.predict(toolbox.features.encode(frame)), town_target)[0, 1] > 0.9
    best[-1] = -1
    with pytest.raises(ValueError, match="must be an integer from 0 to 7"):
        toolbox.decode(best)


def test_search_with_groups_ignores_group_noise_and_finds_ratio(rng):
    groups = np.repeat(np.arange(60), rng.integers(3, 15, 60))
    X = rng.normal(size=(60, 10))[groups] + 0.05 * rng.normal(size=(len(groups), 10))
    y = rng.normal(size=60)[groups]
    assert not inputs.search(X, y, groups=groups, effort=0.3, random_state=0).inputs
    X[:, :2] = rng.uniform(1, 9, (len(X), 2))
    y = np.sin(3 * np.log(X[:, 0] / X[:, 1])) + 0.3 * y
    assert inputs.search(X, y, groups=groups, effort=0.3, random_state=0).inputs[0].columns == (
        0,
        1,
    )


def test_binary_search_accepts_vector_of_log_odds_as_scores(shop_data, rng):
    frame, ratio_target, _ = shop_data
    odds = 5 * ratio_target
    y = rng.logistic(size=400) < odds
    assert inputs.search(frame, y, task="classification", effort=0.3, random_state=0).inputs
    assert not inputs.search(frame, y, odds, task="classification", random_state=0).inputs


def test_toolbox_rejects_invalid_scores_and_single_column(rng):
    X = rng.random((60, 2))
    with pytest.raises(ValueError, match=r"shape \(60, 2\); got \(2, 60\)"):
        inputs.toolbox(X, X, X.T)
    with pytest.raises(ValueError, match="scores must be finite"):
        inputs.toolbox(X, X, X * np.nan)
    with pytest.raises(ValueError, match="two columns"):
        inputs.toolbox(X[:, :1], X)


def test_lookup_column_names_use_given_names_and_are_unique(rng):
    X = rng.integers(6, size=(200, 1))
    [lookup] = inputs.search(Features.of(X), np.sin(9 * X[:, 0]), random_state=0).inputs
    names = list_column_names([lookup, lookup], ["site"])
    assert names[1::2] == ["effect(site)[0]", "effect(site)[0]'"]
