"""The paper preset: its success rate, and its speed relative to a plain DEAP implementation."""

import argparse
import random
import time
from collections.abc import Callable

import numpy as np
from deap import algorithms, base, creator, tools

from deap_nn import evolve, hybrid, problems

ADDER = {"rate": 0.5, "indpb": 0.005}
PROBLEMS = {
    "XOR 2:2:1": (problems.xor(), 2, {}),
    "parity 4:6:1": (problems.parity(4), 6, {}),
    "adder 4:6:3": (problems.adder(2), 6, ADDER),
}
X, Y = problems.parity(4)
HIDDEN, POPULATION_SIZE, BITS = 6, 100, 16
INPUTS, BIT_VALUES = np.column_stack([X, np.ones(len(X))]), 2 ** np.arange(BITS)[::-1]


def report_success(trial_count: int) -> None:
    print("| Problem | Solved | Generations: least, median, most | Mean ms |\n|---|---|---|---|")
    for name, (data, hidden, settings) in PROBLEMS.items():
        runs = [
            evolve(hybrid.toolbox(*data, hidden, preset="paper", random_state=seed, **settings))
            for seed in range(trial_count)
        ]
        solved_count = sum(run.stop_reason == "target" for run in runs)
        percentiles = np.percentile([run.generation for run in runs], [0, 50, 100])
        seconds = np.mean([run.logbook[-1]["seconds"] for run in runs])
        generations = ", ".join(f"{value:g}" for value in percentiles)
        print(
            f"| {name} | {solved_count}/{trial_count} | {generations} | {seconds * 1e3:.1f} |",
            flush=True,
        )


def evaluate_baseline(individual: list[int]) -> tuple[int]:
    weights = np.reshape(individual, (HIDDEN, -1, BITS)) @ BIT_VALUES * (60 / (2**BITS - 1)) - 30
    activations = np.column_stack([1 / (1 + np.exp(-INPUTS @ weights.T)), np.ones(len(X))])
    outputs, targets = np.zeros((1, HIDDEN + 1)), Y[:, None]
    for _ in range(30):
        for activation, target in zip(activations, targets, strict=True):
            out = 1 / (1 + np.exp(-outputs @ activation))
            outputs += np.outer((target - out) * out * (1 - out), activation)
    return (int((np.abs(1 / (1 + np.exp(-activations @ outputs.T)) - targets) < 0.5).sum()),)


def mate_baseline(first: list[int], second: list[int]) -> None:
    for start in range(0, len(first), BITS):
        code = slice(start, start + BITS)
        pair = tools.cxTwoPoint(first[code], second[code])
        first[code], second[code] = pair if random.random() < 0.5 else pair[::-1]


def run_baseline(generations: int) -> int:
    """Run the same algorithm on DEAP lists, and return the number of evaluations."""
    clone, length = base.Toolbox().clone, HIDDEN * INPUTS.shape[1] * BITS
    population = [creator.Bits(random.choices((0, 1), k=length)) for _ in range(POPULATION_SIZE)]
    for individual in population:
        individual.fitness.values = evaluate_baseline(individual)
    weights = 0.99 ** np.arange(1, 2 * POPULATION_SIZE)
    rng = np.random.default_rng(0)
    for _ in range(generations):
        children = list(map(clone, random.sample(population, POPULATION_SIZE)))
        for pair in zip(children[::2], children[1::2], strict=True):
            if random.random() < 0.7:
                mate_baseline(*pair)
        for child in children:
            tools.mutFlipBit(child, 0.001)
            child.fitness.values = evaluate_baseline(child)
        best, *rest = tools.selBest(children + population, 2 * POPULATION_SIZE)
        ranks = rng.choice(len(rest), POPULATION_SIZE - 1, replace=False, p=weights / weights.sum())
        population = [best, *(rest[rank] for rank in ranks)]
    return POPULATION_SIZE * (generations + 1)


def run_evolve(trial_count: int) -> int:
    toolboxes = (
        hybrid.toolbox(X, Y, HIDDEN, preset="paper", random_state=s) for s in range(trial_count)
    )
    return sum(evolve(toolbox, POPULATION_SIZE).evaluations for toolbox in toolboxes)


def run_deap_loop(trial_count: int) -> int:
    total = 0
    for seed in range(trial_count):
        toolbox = hybrid.toolbox(X, Y, HIDDEN, preset="paper", random_state=seed)
        _, logbook = algorithms.eaMuPlusLambda(
            toolbox.population(n=POPULATION_SIZE),
            toolbox,
            POPULATION_SIZE,
            POPULATION_SIZE,
            0.7,
            0.3,
            50,
            verbose=False,
        )
        total += sum(logbook.select("nevals"))
    return total


def measure_evaluation_rate(run: Callable[[int], int], run_length: int) -> float:
    start_time = time.perf_counter()
    return run(run_length) / (time.perf_counter() - start_time)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true")
    quick = parser.parse_args().quick
    random.seed(0)
    creator.create("Answers", base.Fitness, weights=(1.0,))
    creator.create("Bits", list, fitness=creator.Answers)
    run_evolve(1)  # Excludes compilation from the measurements.
    report_success(3 if quick else 50)
    baseline_rate = measure_evaluation_rate(run_baseline, 1 if quick else 20)
    print("\n| Loop | Evaluations a second | Against the usual way |\n|---|---|---|")
    print(f"| DEAP lists, NumPy per individual | {baseline_rate:,.0f} | 1x |")
    for name, run in (("evolve", run_evolve), ("eaMuPlusLambda", run_deap_loop)):
        evaluation_rate = measure_evaluation_rate(run, 3 if quick else 50)
        print(f"| `{name}` | {evaluation_rate:,.0f} | {evaluation_rate / baseline_rate:.0f}x |")


if __name__ == "__main__":
    main()
