from functools import partial

import numpy as np
import pytest
from deap import base
from matplotlib.figure import Figure

from deap_nn import compare, evolve, hybrid, plot, problems
from deap_nn.comparison import repeat
from deap_nn.evolution import Genome, self_configure

make_standard_toolbox = partial(hybrid.standard_toolbox, *problems.parity(5), 3)


def test_convergence_of_comparison_draws_median_loss():
    ax = Figure().subplots()
    result = compare({"a": make_standard_toolbox}, 3, generations=20, population_size=8)
    plot.convergence(result, x="evaluations", ax=ax)
    runs = [evolve(make_standard_toolbox(random_state=seed), 8, 20) for seed in range(3)]
    medians = np.median([run.logbook.select("loss") for run in runs], axis=0)
    evaluations, actual = ax.lines[0].get_data()
    assert actual.tolist() == medians[evaluations.astype(int) // 8 - 1].tolist()
    assert evaluations[-1] == 168
    assert [text.get_text() for text in ax.get_legend().get_texts()] == ["a"]
    with pytest.raises(ValueError, match="no curves"):
        plot.convergence(repeat({"a": lambda seed: {"x": 1}}, 1))


def test_probabilities_draws_line_for_each_operator_of_alias():
    ax = Figure().subplots()
    toolbox = make_standard_toolbox(random_state=0)
    self_configure(
        toolbox, "mutate", {"$a$": toolbox.mutate, "b": partial(toolbox.mutate, indpb=0.4)}
    )
    self_configure(toolbox, "mate", {"c": toolbox.mate})
    run = evolve(toolbox, 10, 5)
    plot.probabilities(run, alias="mutate", ax=ax)
    assert [list(line.get_ydata()) for line in ax.lines] == [
        run.logbook.select(column) for column in ("mutate: $a$", "mutate: b")
    ]
    assert ax.get_legend().get_texts()[0].get_text() == r"mutate: \$a\$"


def test_convergence_draws_plateau_after_many_improvements_at_its_level():
    def make_toolbox(seed):
        toolbox = base.Toolbox()
        toolbox.register("population", lambda n: [Genome([0])])
        toolbox.register("vary", lambda parents: [Genome([parents[0][0] + 1])])
        toolbox.register("survive", lambda parents, offspring: offspring)
        toolbox.register("evaluate", lambda genome: (losses[genome[0]] + seed,))
        return toolbox

    losses = [*range(900, 600, -1), *[100] * 100, *range(99, 0, -1)]
    result = compare({"a": make_toolbox}, 3, generations=len(losses) - 1, noise=False)
    ax = plot.convergence(result, ax=Figure().subplots())
    assert np.interp([310, 399], *ax.lines[0].get_path().vertices.T).tolist() == [101, 101]
    band = ax.collections[0].get_paths()[0]
    assert band.contains_point((399, 101))
