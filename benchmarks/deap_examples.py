"""Toolboxes modeled on DEAP's examples, under `evolve` and under DEAP's matching loop.

    python benchmarks/deap_examples.py [--seeds 20] [name ...]

DEAP's loop runs first, and `evolve` gets as many evaluations as it used: with all of the example's
settings, with its cxpb and mutpb alone, and with none. The score is the best fitness ever seen, or
the hypervolume of the last population.
"""

import argparse
import array
import math
import operator
import random
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import moocore
import numpy as np
from deap import algorithms, base, benchmarks, cma, creator, gp, tools

from deap_nn import evolve
from deap_nn.comparison import markdown_table, repeat


def get_individual_class(name, container, weights, **attributes):
    if not hasattr(creator, name):
        creator.create(f"{name}Fitness", base.Fitness, weights=weights)
        creator.create(name, container, fitness=getattr(creator, f"{name}Fitness"), **attributes)
    return getattr(creator, name)


def make_toolbox(individual, **aliases):
    toolbox = base.Toolbox()
    toolbox.register("population", tools.initRepeat, list, individual)
    for alias, function in aliases.items():
        toolbox.register(alias, function)
    return toolbox


def make_onemax_toolbox():
    bits = get_individual_class("Bits", array.array, (1.0,), typecode="b")
    return make_toolbox(
        lambda: bits(random.choices((0, 1), k=100)),
        evaluate=lambda individual: (sum(individual),),
        mate=tools.cxTwoPoint,
        mutate=partial(tools.mutFlipBit, indpb=0.05),
        select=partial(tools.selTournament, tournsize=3),
    )


def make_knapsack_toolbox():
    set_class = get_individual_class("Bag", set, (-1.0, 1.0))
    items = [(random.randint(1, 10), random.uniform(0, 100)) for _ in range(40)]

    def evaluate(item_indices):
        weight, value = (sum(items[i][column] for i in item_indices) for column in (0, 1))
        return (10_000, 0) if weight > 50 else (weight, value)

    def mate(first, second):
        shared = first & second
        second ^= first
        first &= shared
        return first, second

    def mutate(item_indices):
        if item_indices and random.random() < 0.5:
            item_indices.remove(random.choice(sorted(item_indices)))
        else:
            item_indices.add(random.randrange(len(items)))
        return (item_indices,)

    return make_toolbox(
        lambda: set_class(random.sample(range(len(items)), 5)),
        evaluate=evaluate,
        mate=mate,
        mutate=mutate,
        select=tools.selNSGA2,
    )


def make_multiobjective_toolbox(evaluate, n_genes, n_objectives, select, **aliases):
    point = get_individual_class(
        f"Point{n_objectives}", array.array, (-1.0,) * n_objectives, typecode="d"
    )
    bounds = {"low": 0.0, "up": 1.0, "eta": 20.0}
    return make_toolbox(
        lambda: point(random.random() for _ in range(n_genes)),
        evaluate=evaluate,
        mate=partial(tools.cxSimulatedBinaryBounded, **bounds),
        mutate=partial(tools.mutPolynomialBounded, indpb=1 / n_genes, **bounds),
        select=select,
        **aliases,
    )


def make_nsga3_toolbox():
    select = partial(tools.selNSGA3, ref_points=tools.uniform_reference_points(3, 7))
    return make_multiobjective_toolbox(partial(benchmarks.dtlz2, obj=3), 12, 3, select)


def make_es_toolbox():
    point = get_individual_class("Stepped", array.array, (-1.0,), typecode="d", strategy=None)

    def create_individual():
        result = point(random.uniform(4, 5) for _ in range(30))
        result.strategy = array.array("d", (random.uniform(0.5, 3) for _ in range(30)))
        return result

    return make_toolbox(
        create_individual,
        evaluate=benchmarks.sphere,
        mate=partial(tools.cxESBlend, alpha=0.1),
        mutate=partial(tools.mutESLogNormal, c=1.0, indpb=0.3),
        select=partial(tools.selTournament, tournsize=3),
    )


def make_cma_toolbox():
    strategy, toolbox = cma.Strategy([5.0] * 10, 2.0, lambda_=20), base.Toolbox()
    toolbox.register("generate", strategy.generate, get_individual_class("Vector", list, (-1.0,)))
    toolbox.register("update", strategy.update)
    toolbox.register("evaluate", benchmarks.rosenbrock)
    return toolbox


def make_regression_toolbox(by_case=False):
    pset, x = gp.PrimitiveSet("main", 1), np.linspace(-1, 1, 20)
    for function, arity in [(operator.add, 2), (operator.sub, 2), (operator.mul, 2), (np.sin, 1)]:
        pset.addPrimitive(function, arity)
    pset.addTerminal(1.0)
    weights = (-1.0,) * (len(x) if by_case else 1)
    tree = get_individual_class(f"Tree{len(weights)}", gp.PrimitiveTree, weights)

    def evaluate(individual):
        squares = (gp.compile(individual, pset)(x) - (x**5 - 2 * x**3 + x + np.cos(3 * x))) ** 2
        return tuple(squares.tolist()) if by_case else (squares.sum(),)

    toolbox = make_toolbox(
        lambda: tree(gp.genHalfAndHalf(pset, 1, 3)),
        evaluate=evaluate,
        mate=gp.cxOnePoint,
        mutate=partial(gp.mutUniform, expr=partial(gp.genFull, min_=0, max_=2), pset=pset),
        select=tools.selLexicase if by_case else partial(tools.selTournament, tournsize=3),
    )
    # Nodes never change, so a copy may share them. DEAP's deep copy would take most of the time.
    toolbox.register("clone", lambda original: copy_tree(tree, original))
    for alias in ("mate", "mutate"):
        toolbox.decorate(alias, gp.staticLimit(len, 60))
    return toolbox


def copy_tree(tree, original):
    result = tree(original)
    result.fitness.wvalues = original.fitness.wvalues
    return result


def run_ea_simple(toolbox, size, generations, cxpb, mutpb, survival):
    population = toolbox.population(size)
    return algorithms.eaSimple(population, toolbox, cxpb, mutpb, generations, verbose=False)[0]


def run_ea_mu_lambda(toolbox, size, generations, cxpb, mutpb, offspring, survival):
    loop = algorithms.eaMuPlusLambda if survival == "plus" else algorithms.eaMuCommaLambda
    population = toolbox.population(size)
    return loop(population, toolbox, size, offspring, cxpb, mutpb, generations, verbose=False)[0]


def run_ea_generate_update(toolbox, size, generations):
    return algorithms.eaGenerateUpdate(toolbox, generations, verbose=False)[0]


def run_nsga(select_parents, toolbox, size, generations, cxpb, mutpb):
    """DEAP has no loop for NSGA-II or NSGA-III, so its examples implement this one."""
    population, children = [], toolbox.population(size)
    for _ in range(generations + 1):
        for child in children:
            child.fitness.values = toolbox.evaluate(child)
        population = toolbox.select(population + children, size)
        children = algorithms.varAnd(select_parents(population, size), toolbox, cxpb, mutpb)
    return population


@dataclass
class Example:
    make: Callable
    loop: Callable
    size: int
    generations: int
    rates: dict = field(default_factory=dict)
    reference: tuple | None = None
    """The reference point of the hypervolume, in negated weighted values."""


def _bind_zdt1(select):
    return partial(make_multiobjective_toolbox, benchmarks.zdt1, 15, 2, select)


COLUMNS = ("same settings", "same rates only", "no settings")
_GA = {"cxpb": 0.5, "mutpb": 0.2, "survival": "comma"}
_PLUS = {"cxpb": 0.7, "mutpb": 0.2, "offspring": 60, "survival": "plus"}
_COMMA = {"cxpb": 0.6, "mutpb": 0.3, "offspring": 100, "survival": "comma"}
_NSGA = {"cxpb": 0.9, "mutpb": 1.0}
EXAMPLES = {
    "one-max": Example(make_onemax_toolbox, run_ea_simple, 300, 30, _GA),
    "knapsack": Example(make_knapsack_toolbox, run_ea_mu_lambda, 30, 40, _PLUS, (51, 0)),
    "NSGA-II": Example(
        _bind_zdt1(tools.selNSGA2),
        partial(run_nsga, tools.selTournamentDCD),
        40,
        80,
        _NSGA,
        (1.1, 1.1),
    ),
    "NSGA-III": Example(
        make_nsga3_toolbox, partial(run_nsga, random.sample), 36, 60, _NSGA, (1.5,) * 3
    ),
    "SPEA2": Example(
        _bind_zdt1(tools.selSPEA2), run_ea_mu_lambda, 20, 30, _PLUS | {"offspring": 30}, (2, 5)
    ),
    "evolution strategy": Example(make_es_toolbox, run_ea_mu_lambda, 10, 60, _COMMA),
    "CMA-ES": Example(make_cma_toolbox, run_ea_generate_update, 20, 150),
    "symbolic regression": Example(make_regression_toolbox, run_ea_simple, 200, 25, _GA),
    "lexicase": Example(
        partial(make_regression_toolbox, by_case=True), run_ea_simple, 100, 25, _GA
    ),
}


def run_trial(example, seed):
    """Return the score under DEAP's loop and under `evolve`, from one first population."""
    scores, budget = {}, None
    only_rates = {key: value for key, value in example.rates.items() if key.endswith("pb")}
    for name, rates in zip(["DEAP", *COLUMNS], [None, example.rates, only_rates, {}], strict=True):
        random.seed(seed)
        np.random.seed(seed)  # noqa: NPY002
        toolbox, fitness_values = example.make(), []
        evaluate = toolbox.evaluate
        toolbox.register(
            "evaluate", lambda x, f=evaluate, s=fitness_values: s.append(f(x)) or s[-1]
        )
        if rates is None:
            population = example.loop(toolbox, example.size, example.generations, **example.rates)
            budget = len(fitness_values)
        else:
            population = evolve(
                toolbox, example.size, 10**6, max_evaluations=budget, **rates
            ).population
        if example.reference:
            costs = -np.array([individual.fitness.wvalues for individual in population])
            scores[name] = moocore.hypervolume(costs, ref=example.reference)
        else:
            scores[name] = (max if population[0].fitness.weights[0] > 0 else min)(
                map(math.fsum, fitness_values)
            )
    return scores | {"evaluations": budget}


def compute_table_row(name, seeds):
    example = EXAMPLES[name]
    result = repeat({name: partial(run_trial, example)}, seeds)
    is_maximized = example.reference or name == "one-max"
    deap_scores = result.values(name, "DEAP")
    row = [name, "hypervolume" if example.reference else "fitness" if is_maximized else "error"]
    row += [f"{result.mean(name, 'evaluations').value:.0f}", f"{np.median(deap_scores):.4g}"]
    for column in COLUMNS:
        evolve_scores = result.values(name, column)
        gains = (evolve_scores - deap_scores) * (1 if is_maximized else -1)
        row.append(f"{np.median(evolve_scores):.4g} ({(gains > 0).sum()}:{(gains < 0).sum()})")
    return row


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(EXAMPLES))
    parser.add_argument("--seeds", type=int, default=20)
    arguments = parser.parse_args()
    header = ["example", "score", "evaluations", "DEAP", *COLUMNS]
    print("Medians, and in brackets the seeds that evolve won and lost.\n")
    print(
        markdown_table(
            header, [compute_table_row(name, arguments.seeds) for name in arguments.names]
        )
    )
