"""Benchmarks of thefittest, which needs an older NumPy and so runs in a separate environment."""

import json
import sys

from measuring import make_friedman_data, time_call
from sklearn.preprocessing import scale
from thefittest.regressors import MLPEARegressor


def measure_thefittest(cases, hidden, population):
    """Return differential evolution's evaluations per second for each (rows, columns, gens)."""
    rates = []
    for rows, columns, generations in [cases[0], *cases]:  # The extra first case is a warm-up.
        model = MLPEARegressor(
            n_iter=generations + 1, pop_size=population, hidden_layers=(hidden,), random_state=0
        )
        data = list(map(scale, make_friedman_data(rows, columns)))
        seconds, _ = time_call(model.fit, *data)
        rates.append(population * (generations + 1) / seconds)
    return rates[1:]


if __name__ == "__main__":
    peers = {"measure_thefittest": measure_thefittest}
    print(json.dumps(peers[sys.argv[1]](**json.load(sys.stdin))))
