"""Self-configuring operators against the standard GA's tuned preset, at equal evaluations.

python benchmarks/self_configuring.py
"""

from functools import partial

from deap_nn import compare, hybrid, problems
from deap_nn.evolution import self_configure

TASKS = {
    "parity 4": (problems.parity(4), 6),
    "parity 5": (problems.parity(5), 8),
    "adder 2": (problems.adder(2), 8),
}


def make_tuned_toolbox(task, seed):
    data, hidden = TASKS[task]
    return hybrid.standard_toolbox(*data, hidden, random_state=seed)


def make_self_configuring_toolbox(task, seed):
    toolbox = make_tuned_toolbox(task, seed)
    flips = {f"{rate}": partial(toolbox.mutate, indpb=rate) for rate in (0.003, 0.01, 0.03)}
    self_configure(toolbox, "mutate", flips)
    return toolbox


if __name__ == "__main__":
    for task in TASKS:
        algorithms = {
            "tuned": partial(make_tuned_toolbox, task),
            "self-configuring": partial(make_self_configuring_toolbox, task),
        }
        result = compare(algorithms, 20, max_evaluations=15_000)
        print(f"\n{task}", result.table("best"), result.table("evaluations"), sep="\n\n")
