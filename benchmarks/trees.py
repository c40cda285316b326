"""Tree GP against pyoperon and gplearn: complete runs, and interpreters only, on one core.

python benchmarks/trees.py
"""

import time
from typing import NamedTuple

import numpy as np
import pyoperon
from gplearn.genetic import SymbolicRegressor as GplearnRegressor
from measuring import make_friedman_data, print_heading, print_row, run_sections
from pyoperon.sklearn import SymbolicRegressor as OperonRegressor
from threadpoolctl import threadpool_limits

from deap_nn import ensemble, evolve

# The functions that all three libraries have, by their names in deap_nn, pyoperon and gplearn.
FUNCTIONS = [
    ("add", "add", "add"),
    ("sub", "sub", "sub"),
    ("mul", "mul", "mul"),
    ("div", "div", "div"),
    ("minimum", "fmin", "min"),
    ("maximum", "fmax", "max"),
    ("sqrt", "sqrtabs", "sqrt"),
    ("log", "logabs", "log"),
    ("sin", "sin", "sin"),
]
DEAP_NN_FUNCTIONS, OPERON_FUNCTIONS, GPLEARN_FUNCTIONS = zip(*FUNCTIONS, strict=True)
# The default population size and generations of each preset, and those of `FormulaRegressor`.
RUNS = [("paper", 200, 50), ("tuned", 1000, 40), ("tuned", 100, 20)]
# On a large table, generations are reduced until trees x rows is about MAX_ROW_EVALUATIONS.
MAX_ROW_EVALUATIONS = 2.2e8
SECONDS_PER_MEASUREMENT, MAX_SEEDS = 0.4, 10
INFIX_OPERATORS = {"add": "+", "sub": "-", "mul": "*", "div": "/"}


class Result(NamedTuple):
    seconds: float
    trees: float
    nodes: float
    """The mean tree size in the last population."""


def measure_cpu_time(function, *args):
    started = time.process_time()
    result = function(*args)
    return time.process_time() - started, result


def run_deap_nn(X, y, preset, size, generations, seed):
    def run_evolution():
        toolbox = ensemble.toolbox(
            X, y, preset=preset, functions=DEAP_NN_FUNCTIONS, random_state=seed
        )
        return evolve(toolbox, size, generations)

    seconds, run = measure_cpu_time(run_evolution)
    return Result(seconds, run.evaluations, np.mean(list(map(len, run.population))))


def run_operon(X, y, preset, size, generations, seed):
    """The paper's preset has one objective. The tuned one adds size, and tunes eight trees.

    pyoperon keeps its default limit of 50 nodes: under ours, its trees grow several times as large.
    """
    paper = {"objectives": ["mae"]}
    tuned = {
        "objectives": ["mse", "length"],
        "optimizer_iterations": 1,
        "local_search_probability": 8 / size,
    }
    model = OperonRegressor(
        allowed_symbols=",".join([*OPERON_FUNCTIONS, "constant", "variable"]),
        population_size=size,
        generations=generations,
        max_evaluations=10**9,
        tournament_size=3,
        random_state=seed,
        **(paper if preset == "paper" else tuned),
    )
    seconds = measure_cpu_time(model.fit, X, y)[0]
    # pyoperon evaluates every child, but its evaluation_count is 0 with two objectives.
    trees = model.stats_["evaluation_count"] or size * (model.stats_["generations"] + 1)
    return Result(seconds, trees, np.mean([x.Genotype.Length for x in model.individuals_[:size]]))


def run_gplearn(X, y, seed):
    size, generations = 100, 2 if len(X) > 10_000 else 5
    model = GplearnRegressor(
        population_size=size,
        generations=generations,
        tournament_size=3,
        init_depth=(2, 4),
        function_set=GPLEARN_FUNCTIONS,
        random_state=seed,
    )
    seconds = measure_cpu_time(model.fit, X, y)[0]
    return Result(seconds, size * generations, model.run_details_["average_length"][-1])


def measure_throughput(run, *arguments):
    """Return trees per second and mean size, over the seeds that fit SECONDS_PER_MEASUREMENT."""
    results = []
    while len(results) < MAX_SEEDS and sum(x.seconds for x in results) < SECONDS_PER_MEASUREMENT:
        results.append(run(*arguments, len(results)))
    seconds, trees, nodes = np.mean(results, axis=0)
    return trees / seconds, nodes


def benchmark_runs(options):
    for rows in (100, 10_000):  # Loads the kernels.
        for preset in ("paper", "tuned"):
            for run in (run_deap_nn, run_operon):
                run(*make_friedman_data(rows, 5), preset, 20, 2, 0)
    columns = "Table", "Preset", "Trees x generations", "deap_nn", "pyoperon", "Ratio"
    print_heading("Whole runs: trees a second (mean nodes)", *columns, "Ratio to gplearn")
    for n_columns in (5,) if options.quick else (5, 500):
        for rows in (100,) if options.quick else (100, 1000, 10_000, 100_000):
            X, y = make_friedman_data(rows, n_columns)
            gplearn_rate = measure_throughput(run_gplearn, X, y)[0]
            for preset, size, generations in RUNS:
                generations = min(generations, max(int(MAX_ROW_EVALUATIONS / (rows * size)), 4))
                results = [
                    measure_throughput(run, X, y, preset, size, generations)
                    for run in (run_deap_nn, run_operon)
                ]
                rate_texts = [
                    f"{float(f'{rate:.2g}'):,.0f} ({nodes:.0f})" for rate, nodes in results
                ]
                ratios = (
                    f"{results[0][0] / results[1][0]:.2f}",
                    f"{results[0][0] / gplearn_rate:.1f}",
                )
                print_row(
                    f"{rows:,} x {n_columns}",
                    preset,
                    f"{size:,} x {generations}",
                    *rate_texts,
                    *ratios,
                )


def format_infix(tokens):
    """Return a formula as pyoperon parses it."""
    stack = []
    for token in reversed(tokens):
        if token in INFIX_OPERATORS:
            stack.append(f"({stack.pop()} {INFIX_OPERATORS[token]} {stack.pop()})")
        elif isinstance(token, str):
            stack.append(f"{token}({stack.pop()})")
        else:
            stack.append(f"X{token + 1}" if isinstance(token, int) else f"({token:.6f})")
    return stack[0]


def time_operon_evaluation(X, y, formulas):
    """Return the time to score these formulas, by the evaluator that pyoperon's GP uses."""
    data = pyoperon.Dataset(np.asfortranarray(np.column_stack([X, y]), np.float32))
    hashes = {variable.Name: variable.Hash for variable in data.Variables}
    problem, table, metric = pyoperon.Problem(data), pyoperon.DispatchTable(), pyoperon.MSE()
    problem.TrainingRange = pyoperon.Range(0, len(X))
    problem.Target = max(data.Variables, key=lambda variable: variable.Index)
    evaluator, rng = pyoperon.Evaluator(problem, table, metric, False), pyoperon.RandomGenerator(0)
    individuals = [pyoperon.Individual() for _ in formulas]
    for individual, formula in zip(individuals, formulas, strict=True):
        individual.Genotype = pyoperon.InfixParser.Parse(formula, hashes)
    return min(
        measure_cpu_time(lambda: [evaluator(rng, x) for x in individuals])[0] for _ in range(3)
    )


def benchmark_interpreters(options):
    rows, size = (10_000, 100) if options.quick else (100_000, 500)
    X, y = make_friedman_data(rows, 20)
    title = f"The same {size} random trees on {rows:,} x 20: billion nodes a second"
    print_heading(title, "Functions", "Mean nodes", "deap_nn", "pyoperon", "Ratio")
    for functions in [
        list(INFIX_OPERATORS),
        [*INFIX_OPERATORS, "exp", "log", "sqrt", "sin", "tanh"],
    ]:
        toolbox = ensemble.toolbox(X, y, functions=functions, random_state=0)
        trees = [toolbox.individual() for _ in range(size)]
        nodes = sum(map(len, trees))
        deap_nn_seconds = min(
            measure_cpu_time(toolbox.map, toolbox.evaluate, trees)[0] for _ in range(3)
        )
        operon_seconds = time_operon_evaluation(
            X, y, [format_infix(toolbox.decode(x).tokens) for x in trees]
        )
        rates = [
            f"{nodes * rows / 1e9 / seconds:.1f}" for seconds in (deap_nn_seconds, operon_seconds)
        ]
        print_row(
            ", ".join(functions),
            f"{nodes / size:.1f}",
            *rates,
            f"{operon_seconds / deap_nn_seconds:.1f}",
        )


if __name__ == "__main__":
    with threadpool_limits(1):
        run_sections(__doc__, {"runs": benchmark_runs, "interpreters": benchmark_interpreters})
