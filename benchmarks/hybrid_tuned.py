"""Time to classify all patterns correctly: the tuned hybrid GA and restarted baselines.

All use the same architecture. A time is the total CPU time divided by the number of solutions.
"""

import itertools
import time
import warnings

import numpy as np
import pygad
from measuring import format_duration, print_heading, print_row, run_sections
from sklearn import datasets
from sklearn.exceptions import ConvergenceWarning
from sklearn.neural_network import MLPClassifier
from threadpoolctl import threadpool_limits

from deap_nn import Network, evolve, hybrid, problems
from deap_nn.hybrid.local_search import minimize_loss
from deap_nn.networks import Targets, TrainingSet


def make_truth_table(bit_count, rule):
    """Return the binary digits of every `bit_count`-bit integer, and `rule` of that integer."""
    numbers = np.arange(2**bit_count)
    return (numbers[:, None] >> np.arange(bit_count)) & 1, np.array([rule(n) for n in numbers], int)


def is_prime(n):
    return n > 1 and all(n % divisor for divisor in range(2, n))


def load_one_hot(load):
    X, labels = load(return_X_y=True)
    return X, np.eye(labels.max() + 1, dtype=int)[labels]


# A case is (name, data, hidden neurons, seconds per method). The cases marked "new" were not used
# to tune any setting.
EASY = [
    ("XOR", problems.xor(), 4, 0.6),
    ("majority", make_truth_table(7, lambda n: n.bit_count() > 3), 3, 0.6),
    ("moons", datasets.make_moons(200, noise=0.1, random_state=0), 8, 0.6),
    ("wine", load_one_hot(datasets.load_wine), 5, 0.6),
    ("breast cancer", datasets.load_breast_cancer(return_X_y=True), 8, 0.6),
    ("digits", load_one_hot(datasets.load_digits), 20, 1.2),
    ("circles, new", datasets.make_circles(500, noise=0.05, factor=0.5, random_state=0), 8, 0.6),
    ("comparator, new", make_truth_table(8, lambda n: n // 16 > n % 16), 4, 0.6),
    ("iris, new", load_one_hot(datasets.load_iris), 8, 0.6),
]
HARD = [
    ("parity", problems.parity(4), 4, 1),
    ("parity", problems.parity(6), 6, 1.5),
    ("parity", problems.parity(8), 8, 3),
    ("parity", problems.parity(10), 10, 10),
    ("adder", problems.adder(2), 4, 1),
    ("adder", problems.adder(3), 8, 1),
    ("two spirals", problems.two_spirals(), 30, 2.5),
    ("parity, new", problems.parity(9), 7, 5),
    ("multiplexer, new", make_truth_table(11, lambda n: n >> (3 + n % 8) & 1), 10, 2),
    ("primes, new", make_truth_table(8, is_prime), 5, 3),
    ("multiples of 7, new", make_truth_table(9, lambda n: n % 7 == 0), 5, 3),
]


def standardize(X):
    std = X.std(axis=0)
    return (X - X.mean(axis=0)) / np.where(std > 0, std, 1)


def is_solved(network, X, y):
    return ((network.predict(X) > 0.5) == y).all()


def run_hybrid_ga(X, y, hidden, seed, is_timed_out):
    toolbox = hybrid.toolbox(X, y, hidden, random_state=seed)
    run = evolve(toolbox, callbacks=lambda run: is_timed_out())
    return is_solved(toolbox.decode(run.best), X, y)


def run_improve_only(X, y, hidden, seed, is_timed_out):
    """Apply `toolbox.improve` to random individuals until one is a solution."""
    toolbox = hybrid.toolbox(X, y, hidden, random_state=seed)
    while not is_timed_out():
        [individual] = toolbox.improve([toolbox.individual()])
        if is_solved(toolbox.decode(individual), X, y):
            return True
    return False


def run_descent(X, y, hidden, seed, is_timed_out):
    """Run up to three rounds of 40 steps from random weights, with the hybrid GA's decay."""
    targets = Targets.of(y, len(X), "multilabel")
    network = Network.untrained(X, targets, hidden, random_state=seed)
    data = TrainingSet(network, np.asarray(X, float), targets)
    for _ in range(3):
        network = network.with_weights(
            minimize_loss(data, network.weights, hybrid.Settings.decay, 40)
        )
        if is_solved(network, X, y):
            return True
    return False


def run_mlp(X, y, hidden, seed, is_timed_out):
    """Fit with the default 200 iterations, or with the 1,000 that two spirals require."""
    inputs, iterations = standardize(X), 1000 if X.shape[1] == 2 else 200
    model = MLPClassifier(
        (hidden,), activation="tanh", solver="lbfgs", max_iter=iterations, random_state=seed
    )
    return is_solved(model.fit(inputs, y), inputs, y)


def run_pygad(X, y, hidden, seed, is_timed_out):
    """Evolve all weights as real genes. Maximize correct outputs, and break ties by the error."""
    inputs, signs = standardize(X), 2.0 * y.reshape(len(y), -1) - 1
    hidden_weight_count = (X.shape[1] + 1) * hidden

    def compute_fitness(ga, genes, index):
        hidden_weights, output_weights = (
            genes[:hidden_weight_count].reshape(-1, hidden),
            genes[hidden_weight_count:].reshape(hidden + 1, -1),
        )
        out = np.tanh(
            np.tanh(inputs @ hidden_weights[:-1] + hidden_weights[-1]) @ output_weights[:-1]
            + output_weights[-1]
        )
        return float((out * signs > 0).sum() + 1 / (2 + ((out - signs) ** 2).mean()))

    def has_solution(ga):
        return ga.last_generation_fitness.max() >= signs.size

    ga = pygad.GA(
        num_generations=1000,
        num_parents_mating=10,
        sol_per_pop=50,
        num_genes=hidden_weight_count + (hidden + 1) * signs.shape[1],
        fitness_func=compute_fitness,
        on_generation=lambda ga: "stop" if has_solution(ga) or is_timed_out() else None,
        random_seed=seed,
        suppress_warnings=True,
    )
    ga.run()
    return has_solution(ga)


PEERS = {
    "`MLPClassifier`": run_mlp,
    "PyGAD": run_pygad,
    "Our trainer": run_descent,
    "No evolution": run_improve_only,
}


def repeat_trials(run_trial, data, hidden, seconds):
    """Run trials with consecutive seeds, and return the solution count and the CPU seconds."""
    solved, start_time, seeds = 0, time.process_time(), itertools.count(1000)

    def is_timed_out():
        return time.process_time() - start_time > seconds

    while not is_timed_out():
        solved += bool(run_trial(*data, hidden, next(seeds), is_timed_out))
    return solved, time.process_time() - start_time


def format_time_ratio(solved, elapsed_seconds, hybrid_seconds):
    ratio = elapsed_seconds / max(solved, 1) / hybrid_seconds
    factor = f"{ratio:,.0f}x" if ratio >= 10 else f"{ratio:.1f}x"
    return f"{factor} ({solved})" if solved else f"> {factor}"


def report(title, cases, options):
    print_heading(title, "FeatureSearchData", "Shape", "Hybrid GA", *PEERS)
    for name, (X, y), hidden, seconds in cases:
        budget = seconds / 20 if options.quick else seconds
        solved, elapsed_seconds = repeat_trials(run_hybrid_ga, (X, y), hidden, budget)
        hybrid_seconds = elapsed_seconds / max(solved, 1)
        ratios = [
            format_time_ratio(*repeat_trials(peer, (X, y), hidden, budget), hybrid_seconds)
            for peer in PEERS.values()
        ]
        shape = f"{X.shape[1]}:{hidden}:{y.size // len(y)}"
        print_row(
            name,
            shape,
            f"{format_duration(hybrid_seconds)} ({solved})" if solved else "not solved",
            *ratios,
        )


def load_kernels():
    """Use each trainer once, so that no timing includes a compilation."""
    for column_count in (2, 200):
        X, y = np.random.default_rng(0).normal(size=(100, column_count)), np.arange(100) % 2
        evolve(hybrid.toolbox(np.vstack([X, X]), np.append(y, 1 - y)), generations=0)


if __name__ == "__main__":
    warnings.simplefilter("ignore", ConvergenceWarning)
    with threadpool_limits(1):
        load_kernels()
        sections = {
            "easy": lambda options: report("Easy problems", EASY, options),
            "hard": lambda options: report("Hard problems", HARD, options),
        }
        run_sections(__doc__, sections)
