"""Experiments and report on the tuned structure search versus random search.

Its first generation is a fixed set of initial structures, which random search would not find
quickly. So there are two baselines: draws from the prior, with and without those structures.
"""

from functools import partial

from deap_nn import ensemble, evolve, structure
from deap_nn.comparison import Estimate, markdown_table, repeat
from reproduction.plan import Plan
from reproduction.samples import Source, draw_sample, load_paper_problems, load_regression_tables
from reproduction.verdicts import Results, compute_error_ratio, format_estimate, format_verdict

_PROBLEM_RUN_FRACTION, _TABLE_RUN_FRACTION = 0.2, 0.06
_POOLED = ("evolution", "random, twice", "starts and random, twice")


def _run_trial(source: Source, seed: int) -> dict[str, float]:
    """Evaluate each structure once, and derive every baseline from the same evaluations."""
    sample = draw_sample(source, seed)
    toolbox = structure.toolbox(sample.X, sample.y, random_state=seed)
    generations = []
    run = evolve(toolbox, callbacks=lambda run: generations.append(list(run.population)))
    initial, n = generations[0], run.evaluations
    random_structures = [toolbox.individual() for _ in range(2 * n)]
    draws = evolve(toolbox, generations=0, population=random_structures).population
    searches = {
        "evolution": list(run.halloffame),
        "starts": initial,
        "random, equal": draws[:n],
        "random, twice": draws,
        "starts and random, equal": (initial + draws)[:n],
        "starts and random, twice": (initial + draws)[: 2 * n],
    }
    metrics = {"evaluations": n, "starting structures": len(initial)}
    for name, structures in searches.items():
        best = toolbox.decode(max(structures, key=lambda individual: individual.fitness))
        metrics[f"{name}: network"] = sample.compute_error(best.predict(sample.X_test))
    for name in _POOLED:
        pool = structure.pool(toolbox, searches[name])
        blend = ensemble.blend(pool.outputs, sample.y, "nnls")
        metrics[f"{name}: pool"] = sample.compute_error(blend.predict(pool.predict(sample.X_test)))
    return metrics


def run_search(plan: Plan) -> None:
    groups = [
        ("search-problems", load_paper_problems(plan.data), _PROBLEM_RUN_FRACTION),
        ("search-tables", load_regression_tables(plan.data), _TABLE_RUN_FRACTION),
    ]
    for experiment, sources, run_fraction in groups:
        for key, source in list(sources.items())[: 1 if plan.quick else None]:
            repeat(
                {"tuned": partial(_run_trial, source)},
                **plan.get_options(experiment, key, run_fraction),
            )


BASELINE_LABELS = {
    "random, equal: network": "random search, equal evaluations",
    "random, twice: network": "random search, twice the evaluations",
    "starts: network": "the starts alone",
    "starts and random, equal: network": "starts, then random, equal",
    "starts and random, twice: network": "starts, then random, twice",
    "random, twice: pool": "pools: random search, twice",
    "starts and random, twice: pool": "pools: starts, then random, twice",
}


def compare_with_baseline(results: Results, baseline: str) -> Estimate:
    """Return evolution's test error over that of `baseline`."""
    evolution_metric = "evolution: " + baseline.split(": ")[1]
    return compute_error_ratio(results, ("tuned", evolution_metric), ("tuned", baseline))


def format_search_section(problems: Results, tables: Results) -> list[str]:
    groups = {"Problems": problems, "Tables": tables, "All": problems | tables}
    groups = {title: results for title, results in groups.items() if results}
    rows = [
        [label, *(f"{compare_with_baseline(results, baseline):.3f}" for results in groups.values())]
        for baseline, label in BASELINE_LABELS.items()
    ]
    header = [
        f"{title} ({sum(len(result.rows) for result in results.values())} runs)"
        for title, results in groups.items()
    ]
    parts = ["## The tuned search", markdown_table(["Evolution's error over", *header], rows)]
    for start, baseline in (
        ("random", "random search"),
        ("starts and random", "random search from its starts"),
    ):
        ratios = {
            kind: compare_with_baseline(groups["All"], f"{start}, twice: {kind}")
            for kind in ("network", "pool")
        }
        checks = {
            f"its {kind} error ratio is {format_estimate(ratio, '.3f')}": ratio.value <= 1
            for kind, ratio in ratios.items()
        }
        parts.append(format_verdict(f"With half the evaluations, it matches {baseline}.", checks))
    return parts
