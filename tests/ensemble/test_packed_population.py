"""A packed population evolves exactly as a list of trees, and user code receives only lists."""

import random
from collections import Counter
from functools import wraps
from itertools import pairwise

import numpy as np
import pytest
from deap import gp, tools

from deap_nn import ensemble, evolve, inputs
from deap_nn.ensemble import Limits, Tree
from deap_nn.trees.packed_population import PackedTreePopulation

RNG = np.random.default_rng(0)
X = RNG.uniform(1, 9, (120, 4))
Y = X[:, 0] * X[:, 1] / X[:, 2]
TOOLBOXES = {
    "paper": lambda: ensemble.toolbox(X, Y, preset="paper", random_state=0),
    "tuned": lambda: ensemble.toolbox(X, Y, random_state=0),
    "inputs": lambda: inputs.toolbox(X, Y, random_state=0),
}


def summarize_run(run):
    trees = [run.best, *run.front, *run.population, *(run.halloffame or [])]
    assert type(run.population) is list
    assert all(isinstance(tree, gp.PrimitiveTree) for tree in trees)
    return [(str(x), x.fitness.values) for x in trees], run.logbook.select("nevals", "best")


def record_argument_types(argument_types):
    def decorator(function):
        @wraps(function)
        def wrapper(*args, **kwargs):
            argument_types.update(map(type, args))
            return function(*args, **kwargs)

        return wrapper

    return decorator


@pytest.mark.parametrize("name", TOOLBOXES)
@pytest.mark.parametrize("settings", [{}, {"max_evaluations": 150}, {"hall": 3}])
def test_packed_population_gives_same_run_as_list(name, settings, monkeypatch):
    def run_toolbox(toolbox):
        hall = tools.HallOfFame(settings["hall"]) if "hall" in settings else None
        limit = settings.get("max_evaluations")
        return summarize_run(evolve(toolbox, 31, 8, halloffame=hall, max_evaluations=limit))

    pack_calls, pack = [], PackedTreePopulation.from_trees
    monkeypatch.setattr(
        PackedTreePopulation, "from_trees", lambda *args: pack_calls.append(1) or pack(*args)
    )
    decorated, argument_types = TOOLBOXES[name](), set()
    decorated.decorate("survive", record_argument_types(argument_types))
    assert run_toolbox(decorated) == run_toolbox(TOOLBOXES[name]())
    assert (argument_types, len(pack_calls)) == ({list}, 1)


@pytest.mark.parametrize("alias", ["select", "mate", "mutate", "clone", "improve", "evaluate"])
def test_decorated_alias_receives_unpacked_trees(alias):
    toolbox, argument_types = TOOLBOXES["tuned"](), set()
    toolbox.decorate(alias, record_argument_types(argument_types))
    evolve(
        toolbox,
        20,
        3,
        callbacks=lambda run: argument_types.clear() if run.generation == 2 else None,
    )
    assert argument_types - {int} in ({list}, {Tree})


def test_attribute_set_by_callback_is_inherited():
    def add_attribute(run):
        if run.generation == 2:
            for tree in run.population:
                tree.family = "old"

    run = evolve(TOOLBOXES["paper"](), 20, 5, callbacks=add_attribute)
    assert all(tree.family == "old" for tree in run.population)


def test_primitive_added_during_run_is_used():
    toolbox = TOOLBOXES["paper"]()

    def add_primitive(run):
        if run.generation == 1:
            toolbox.pset.primitives[object].clear()
            toolbox.pset.addPrimitive(np.hypot, 2)

    toolbox.register("vary", toolbox.vary, cxpb=0, mutpb=1)
    run = evolve(toolbox, 30, 4, callbacks=add_primitive)
    assert any("hypot" in str(tree) for tree in run.population)
    assert [x.fitness.values for x in run.population] == toolbox.map(
        toolbox.evaluate, run.population
    )


def test_vary_enforces_limits_for_unlimited_operator():
    toolbox = ensemble.toolbox(X, Y, preset="paper", max_size=20, random_state=0)
    toolbox.register("mate", ensemble.cx_subtree, rng=toolbox.rng)
    toolbox.register("vary", toolbox.vary, limits=Limits(20, 4))
    trees = evolve(toolbox, 50, 15).population
    assert max(map(len, trees)) <= 20
    assert max(tree.height for tree in trees) == 4


def _draw_integer():
    return random.randint(1, 6)


def test_operators_accept_user_defined_primitive_set(rng):
    random.seed(0)
    pset = gp.PrimitiveSet("custom", 2)
    pset.addPrimitive(max, 5)
    pset.addPrimitive(abs, 1)
    pset.addEphemeralConstant("integer", _draw_integer)
    trees = [gp.PrimitiveTree(ensemble.gen_ramped(pset, 0, 5, rng=rng)) for _ in range(30)]
    assert max(map(len, trees)) > 128
    for first, second in pairwise(trees):
        for mutate in ensemble.mut_subtree, ensemble.mut_point, ensemble.mut_prune:
            mutate(ensemble.cx_subtree(first, second, rng=rng)[0], pset, rng=rng)
        assert first.searchSubtree(0).stop == len(first)
        assert gp.compile(first, pset)(-7, 8) in {-7, *range(1, 9)}


def test_gen_ramped_heights_match_half_and_half_distribution(rng):
    pset = ensemble.primitive_set(3, ["sin"])
    trees = [Tree(ensemble.gen_ramped(pset, 2, 4, rng=rng)) for _ in range(2000)]
    counts = Counter(tree.height for tree in trees)
    # Half use the full method. The grow method ends with probability 0.3 at each depth from 2.
    expected = {2: 1 + 0.15 + 0.15, 3: 0.85 + 0.105, 4: 0.5 + 0.245}
    assert counts == pytest.approx({h: 2000 / 3 * p for h, p in expected.items()}, rel=0.12)


@pytest.mark.parametrize(("name", "printed_name"), [("hypot", "hypot"), ("ratio", "own_ratio")])
def test_inputs_toolbox_uses_user_defined_primitive(name, printed_name):
    distance = np.hypot(X[:, 0], X[:, 3])
    toolbox = inputs.toolbox(X, np.sin(distance), functions=["sub"], random_state=0)
    toolbox.pset.addPrimitive(np.hypot, 2, name=name)
    best = evolve(toolbox).best
    assert toolbox.describe(best) in (f"{printed_name}(x0, x3)", f"{printed_name}(x3, x0)")
    assert np.array_equal(toolbox.derive(best, X)[:, 0].argsort(), distance.argsort())


def test_tree_inserted_by_callback_is_evaluated():
    toolbox = TOOLBOXES["tuned"]()

    def replace_first_tree(run):
        run.population[0] = Tree.from_string("mul(n0, n1)", toolbox.pset)

    run = evolve(toolbox, 20, 2, callbacks=replace_first_tree)
    assert run.population[0].fitness.values == toolbox.evaluate(run.population[0])
    assert sum(run.logbook.select("nevals")) == run.evaluations == 63
    assert (
        evolve(toolbox, 20, 9, callbacks=replace_first_tree, max_evaluations=41).evaluations == 41
    )


def test_unknown_nodes_and_unevaluated_trees_raise_value_error():
    toolbox, wider = TOOLBOXES["tuned"](), ensemble.primitive_set(9)
    wider.addPrimitive(np.hypot, 2)
    for text, name in [("add(n0, n8)", "n8"), ("hypot(n0, n1)", "hypot")]:
        with pytest.raises(ValueError, match=f"'{name}', which is not in"):
            toolbox.evaluate(Tree.from_string(text, wider))
    with pytest.raises(ValueError, match="must be evaluated"):
        toolbox.survive(toolbox.population(3), toolbox.population(3))
