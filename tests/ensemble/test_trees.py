import math
import pickle
import random

import numpy as np
import pytest
from deap import algorithms, gp, tools
from scipy import special

from deap_nn import ensemble, evolve, problems
from deap_nn.ensemble import FUNCTIONS, Tree
from deap_nn.evolution import FitnessErrorSize
from deap_nn.trees.functions import ARITIES
from deap_nn.trees.nodes import PrimitiveTable
from deap_nn.trees.programs import run_tokens

RNG = np.random.default_rng(0)
Y = RNG.normal(50, 10, size=300)
OUTPUTS = Y[:, None] + RNG.normal(0, 3, size=(300, 4))


def create_toolbox(outputs=OUTPUTS, y=Y, **settings):
    return ensemble.toolbox(outputs, y, random_state=0, **settings)


def create_tree(toolbox, *tokens):
    return Tree(PrimitiveTable(toolbox.pset).to_nodes(tokens), FitnessErrorSize)


def predict_with_deap(toolbox, tree, outputs=OUTPUTS):
    """Return the predictions of `tree` as `gp.compile` evaluates it with the NumPy functions."""
    standardized = gp.compile(tree, toolbox.pset)(*((outputs - Y.mean()) / Y.std()).T)
    if toolbox.decode(tree).blend_weights() is not None:
        return Y.mean() + Y.std() * standardized
    return np.clip(
        Y.mean() + Y.std() * standardized, Y.min() - 2 * np.ptp(Y), Y.max() + 2 * np.ptp(Y)
    )


@pytest.mark.parametrize("name", FUNCTIONS)
def test_compiled_function_matches_numpy_on_extreme_values(name):
    extremes = [0, 1e-7, -1e-6, 0.5, -1, 3, -40, 800, -2e6, 1e30, -1e30]
    arguments = np.array(np.meshgrid(*[extremes] * ARITIES[name])).reshape(ARITIES[name], -1)
    values = run_tokens([name, *range(len(arguments))], {}, arguments.T[:, :, None]).ravel()
    assert np.isfinite(values).all()
    np.testing.assert_allclose(values, FUNCTIONS[name](*arguments), rtol=1e-12, atol=1e-12)


@pytest.mark.parametrize("preset", ["tuned", "paper"])
def test_predictions_and_fitness_of_random_trees_match_gp_compile(preset):
    toolbox = create_toolbox(preset=preset, functions=list(FUNCTIONS))
    trees = toolbox.population(n=200)
    for tree, fitness in zip(trees, toolbox.map(toolbox.evaluate, trees), strict=True):
        expected = predict_with_deap(toolbox, tree) + np.zeros(len(Y))
        np.testing.assert_allclose(toolbox.compile(tree)(*OUTPUTS.T), expected, rtol=1e-6)
        if preset == "paper":
            assert fitness == pytest.approx((problems.percent_error(Y, expected),))
        else:
            assert fitness == pytest.approx(
                (np.sqrt(np.mean((expected - Y) ** 2)) / Y.std(), len(tree))
            )


def test_classification_fitness_is_log_loss(rng):
    labels, scores = rng.integers(3, size=200), rng.normal(size=(200, 2, 3))
    toolbox = create_toolbox(scores, labels, task="classification")
    tree = create_tree(toolbox, "add", 0, "mul", 2.0, "tanh", 1)
    expected = special.softmax(scores[:, 0] + 2 * np.tanh(scores[:, 1]), axis=1)
    np.testing.assert_allclose(toolbox.decode(tree).predict(scores), expected)
    assert toolbox.evaluate(tree)[0] == pytest.approx(
        -np.log(expected[np.arange(200), labels]).mean()
    )


def test_zero_denominator_gives_bounded_prediction():
    toolbox = create_toolbox(preset="paper")
    outputs = np.tile(Y.mean() + np.array([[0.0], [1e-4], [-1e-4]]), 4) + np.array([9, 0, 0, 0])
    predictions = toolbox.decode(create_tree(toolbox, "div", 0, 1)).predict(outputs)
    assert np.abs(predictions - Y.mean()).max() <= 3 * np.ptp(Y)


@pytest.mark.parametrize("function", [np.cos, math.cos])
def test_user_defined_primitives_and_terminals_are_evaluated_and_evolved(function):
    toolbox = create_toolbox()
    toolbox.pset.addPrimitive(function, 1, name="cosine")
    toolbox.pset.addTerminal(math.pi, "pi")
    toolbox.pset.renameArguments(n0="first")
    tree = gp.PrimitiveTree.from_string("add(first, cosine(mul(pi, n1)))", toolbox.pset)
    standardized = (OUTPUTS - Y.mean()) / Y.std()
    expected = OUTPUTS[:, 0] + Y.std() * np.cos(np.pi * standardized[:, 1])
    np.testing.assert_allclose(toolbox.decode(tree).predict(OUTPUTS), expected)
    assert toolbox.evaluate(tree)[0] == pytest.approx(
        np.sqrt(np.mean((expected - Y) ** 2)) / Y.std()
    )
    assert "z(first) + cosine(3.142 * z(n1))" in str(toolbox.decode(tree))
    assert any("cosine" in str(candidate) for candidate in evolve(toolbox, 40, 1).population)


@pytest.mark.parametrize("function", [np.log, math.log])
def test_user_primitive_outside_its_domain_gives_finite_predictions(function):
    toolbox = create_toolbox()
    toolbox.pset.addPrimitive(function, 1, name="ln")
    assert np.isfinite(toolbox.decode(create_tree(toolbox, "ln", 0)).predict(OUTPUTS)).all()


def halve_negative_values(a, b, c):
    a[a < 0] /= 2
    return a


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda a, b, c: np.median([a, b, c]), lambda z: np.median(z, axis=1)),
        (lambda a, b, c: np.sort([a, b, c])[1], lambda z: np.median(z, axis=1)),
        (lambda *values: sorted(values)[1], lambda z: np.median(z, axis=1)),
        (lambda *values: np.column_stack(values).max(axis=1), lambda z: z.max(axis=1)),
        (lambda a, b, c: a - np.mean([b, c]), lambda z: z @ [1, -0.5, -0.5]),
        (
            lambda a, b, c: np.minimum(a, np.max([b, c])),
            lambda z: z[:, 1:].max(1).clip(None, z[:, 0]),
        ),
        (lambda a, b, c: 1, lambda z: np.ones(len(z))),
        (halve_negative_values, lambda z: np.maximum(z[:, 0], z[:, 0] / 2)),
    ],
)
def test_user_primitive_is_applied_to_each_row(function, expected):
    toolbox = create_toolbox()
    toolbox.pset.addPrimitive(function, 3, name="custom")
    tree = create_tree(toolbox, "custom", 0, 1, 2)
    predictions = Y.mean() + Y.std() * expected((OUTPUTS[:, :3] - Y.mean()) / Y.std())
    np.testing.assert_allclose(toolbox.decode(tree).predict(OUTPUTS), predictions)
    assert toolbox.evaluate(tree)[0] == pytest.approx(
        np.mean((predictions - Y) ** 2) ** 0.5 / Y.std()
    )


def test_size_limit_bounds_growth_of_deep_trees(rng):
    pset = ensemble.primitive_set(2, ["add"])
    assert len(ensemble.gen_ramped(pset, 60, 60, limits=ensemble.Limits(50), rng=rng)) <= 50


@pytest.mark.parametrize("settings", [{"max_size": 15}, {"preset": "paper"}])
def test_repeated_mutation_respects_size_and_height_limits(settings):
    toolbox = create_toolbox(**settings)
    trees = toolbox.population(n=10)
    for _ in range(500):
        trees = [toolbox.mutate(tree)[0] for tree in trees]
        assert all(
            len(tree) <= 15 if "max_size" in settings else tree.height <= 8 for tree in trees
        )


def test_max_size_is_enforced_for_deap_operators():
    random.seed(0)
    toolbox = create_toolbox(max_size=15)
    toolbox.register("mate", gp.cxOnePoint)
    toolbox.register("mutate", gp.mutUniform, expr=toolbox.expr, pset=toolbox.pset)
    assert max(map(len, evolve(toolbox, 30, 15).population)) <= 15


def test_crossover_of_clones_conserves_nodes_and_leaves_parents_unchanged(rng):
    toolbox = create_toolbox()
    for _ in range(50):
        parents = [toolbox.individual(), toolbox.individual()]
        before = list(map(str, parents))
        children = ensemble.cx_subtree(*map(toolbox.clone, parents), rng=rng)
        assert sorted(map(id, children[0] + children[1])) == sorted(
            map(id, parents[0] + parents[1])
        )
        assert all(child.searchSubtree(0).stop == len(child) for child in children)
        assert list(map(str, parents)) == before


def test_unpickled_toolbox_runs_in_ea_simple():
    random.seed(0)
    toolbox, hall = pickle.loads(pickle.dumps(create_toolbox(preset="paper"))), tools.HallOfFame(3)
    start = toolbox.population(n=60)
    first_best = min(toolbox.map(toolbox.evaluate, start))
    algorithms.eaSimple(start, toolbox, 0.8, 0.2, 15, halloffame=hall, verbose=False)
    assert hall[0].fitness.values < first_best
    assert len(set(map(str, hall))) == 3
    assert toolbox.evaluate(pickle.loads(pickle.dumps(hall[0]))) == hall[0].fitness.values


def test_improve_fits_optimal_blend_weights():
    toolbox = create_toolbox(np.column_stack([Y + 4 * np.sin(Y), Y - 12 * np.sin(Y)]))
    [tree] = toolbox.improve([create_tree(toolbox, "add", "mul", 0.1, 0, "mul", 0.1, 1)])
    assert str(toolbox.decode(tree)).startswith("0.75 * n0 + 0.25 * n1")


def test_survive_fronts_keeps_first_pareto_front():
    toolbox = create_toolbox()
    trees = [toolbox.individual() for _ in range(120)]
    for tree, values in zip(trees, toolbox.map(toolbox.evaluate, trees), strict=True):
        tree.fitness.values = values
    first_front = {candidate.fitness.values for candidate in tools.sortNondominated(trees, 1)[0]}
    survivors = ensemble.survive_fronts(
        trees[: len(first_front)], trees[len(first_front) :], parsimony=0
    )
    assert {candidate.fitness.values for candidate in survivors} == first_front


@pytest.mark.parametrize(
    ("tokens", "text"),
    [
        (("add", "mul", 0.25, 0, "mul", 0.75, 2), "0.75 * n2 + 0.25 * n0"),
        (("sub", "mul", 2.0, 0, 1), "2 * n0 - 1 * n1"),
        (
            ("mul", "add", 0, 1, "sub", 2, "sub", 3, -1.5),
            "(z(n0) + z(n1)) * (z(n2) - (z(n3) + 1.5))",
        ),
        (("if_else", 0, 1, "sqrt", 2), "(z(n1) if z(n0) > 0 else sqrt(|z(n2)|))"),
    ],
)
def test_formula_prints_in_infix_notation(tokens, text):
    toolbox = create_toolbox()
    assert text in str(toolbox.decode(create_tree(toolbox, *tokens)))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: create_toolbox(Y), "outputs must have a non-empty shape"),
        (lambda: create_toolbox(OUTPUTS * np.nan), "outputs must be finite"),
        (lambda: create_toolbox(y=Y[1:]), "y must have shape"),
        (lambda: create_toolbox(y=Y > 50, task="classification"), "a score for each class"),
        (lambda: create_toolbox(functions=["cos"]), "functions must be one of"),
        (lambda: create_toolbox(max_size=0), "max_size must"),
        (lambda: create_toolbox(max_size=10**30), "max_size must be an integer from 1 to 100000"),
        (lambda: create_toolbox().expr(max_=10**9), "max_ must be an integer from 2 to 200"),
        (
            lambda: create_toolbox().expr(min_=60, max_=60, limits=ensemble.Limits()),
            "lower max_=60",
        ),
        (lambda: create_toolbox().population(n=10**12), "(population|n must)"),
        (
            lambda: create_toolbox().evaluate(create_tree(create_toolbox(), "add", 0)),
            "one whole expression",
        ),
        (
            lambda: create_toolbox().decode(create_tree(create_toolbox(), 0, 1)),
            "one whole expression",
        ),
        (
            lambda: (
                create_toolbox().decode(create_tree(create_toolbox(), 0)).predict(OUTPUTS[:, :2])
            ),
            "4 networks",
        ),
    ],
)
def test_invalid_input_raises_value_error_naming_the_cause(call, message):
    with pytest.raises(ValueError, match=message):
        call()
