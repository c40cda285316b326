"""The time our trainer takes to reach MLPRegressor's final training loss, at equal architecture.

    python benchmarks/trainer.py DIRECTORY

For each table, architecture and seed, MLPRegressor runs with Adam and with L-BFGS, and the lower
final loss is the target. Our trainer is the default of `train`, with MLPRegressor's weight decay.
Its step count grows by 20 % until it reaches the target, and the time is that of the last fit,
including set-up. If it is slower than MLPRegressor, the speed-up counts as 0. Fits use one core.
"""

import argparse
import time
import warnings
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd
from datasets import format_markdown, read_tables
from scipy.stats import gmean
from sklearn.neural_network import MLPRegressor
from sklearn.preprocessing import scale
from threadpoolctl import threadpool_limits

from deap_nn.networks import LevenbergMarquardt, Network, train
from deap_nn.networks.trainers import create_default_trainer

ARCHITECTURES = [((10,), "tanh"), ((5, 5, 5), "tanh"), ((32, 16), "tanh"), ((100,), "relu")]


def measure_fit(fit, X, y):
    start_time = time.perf_counter()
    model = fit()
    seconds = time.perf_counter() - start_time
    return np.mean((model.predict(X) - y) ** 2), seconds


def measure_peer(X, y, hidden, activation, seed, max_iter):
    settings = {
        "hidden_layer_sizes": hidden,
        "activation": activation,
        "max_iter": max_iter,
        "random_state": seed,
    }
    fits = [
        partial(MLPRegressor(solver=solver, **settings).fit, X, y) for solver in ("adam", "lbfgs")
    ]
    with warnings.catch_warnings(action="ignore"):
        return min(measure_fit(fit, X, y) for fit in fits)


def measure_time_to_loss(X, y, hidden, activation, seed, target_loss, max_seconds):
    def fit():
        network = Network.untrained(X, y, hidden, activation=activation, random_state=seed)
        trainer = create_default_trainer(network, len(X))
        if isinstance(trainer, LevenbergMarquardt):
            trainer = replace(trainer, steps=steps, decay=1e-4, automatic=False)
        else:
            trainer = replace(trainer, steps=50 * steps, decay=0)
        return train(network, X, y, trainer=trainer, random_state=seed)

    steps, seconds = 1, 0
    while seconds < max_seconds and steps < 10**5:
        loss, seconds = measure_fit(fit, X, y)
        if loss <= target_loss:
            return seconds
        steps += 1 + steps // 5
    return np.inf


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("directory")
    parser.add_argument("--only", nargs="+", default=["yacht", "concrete", "airfoil"])
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--max-iter", type=int, default=200, help="max_iter of MLPRegressor")
    options = parser.parse_args()
    rows = {}
    for table in read_tables(options.directory, options.only):
        X, y = scale(table.X.to_numpy(float)), scale(table.y)
        for hidden, activation in ARCHITECTURES:
            measure_time_to_loss(
                X, y, hidden, activation, 0, np.inf, 1
            )  # Compile the kernels before timing.
            runs = []
            for seed in range(options.seeds):
                target_loss, peer_seconds = measure_peer(
                    X, y, hidden, activation, seed, options.max_iter
                )
                our_seconds = measure_time_to_loss(
                    X, y, hidden, activation, seed, target_loss, peer_seconds
                )
                runs.append(
                    [target_loss**0.5, peer_seconds, our_seconds, peer_seconds / our_seconds]
                )
            rows[f"{table.name}, {hidden} {activation}"] = np.median(runs, axis=0)
    columns = ["training RMSE / sd", "MLPRegressor, s", "deap_nn, s", "speed-up"]
    results = pd.DataFrame.from_dict(rows, orient="index", columns=columns)
    print(format_markdown(results, 4))
    print(f"\nGeometric mean speed-up: {gmean(results['speed-up']):.1f}")


if __name__ == "__main__":
    with threadpool_limits(1):
        main()
