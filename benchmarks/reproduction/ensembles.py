"""Paper 2: experiments and report on the structure searches, and on all combiners per pool."""

import time
from functools import partial
from typing import Any

import numpy as np
from deap import base
from scipy.stats import gmean

from deap_nn import (
    BlendRegressor,
    EvolvedEnsembleRegressor,
    FormulaRegressor,
    Run,
    compare,
    structure,
)
from deap_nn.comparison import markdown_table, repeat
from deap_nn.networks import Adam
from reproduction.plan import Plan
from reproduction.samples import Sample, Source, draw_sample, load_paper_problems
from reproduction.verdicts import (
    ERROR_FLOOR,
    Results,
    compute_error_ratio,
    concatenate_column,
    filter_complete,
    format_estimate,
    format_verdict,
)

BLENDS = {
    "mean": "mean",
    "weighted mean": "weighted_mean",
    "GASEN": "gasen",
    "GA-based 1": "ga1",
    "GA-based 2": "ga2",
    "greedy": "greedy",
    "NNLS": "nnls",
}
FORMULAS = {"paper GP": "paper", "tuned GP": "tuned"}

# Adam steps that leave a pool's networks near the published error of a single network. They were
# chosen on seeds from 1000, using only that error.
WEAK_STEPS = {"1": 100, "2": 400, "3": 120, "4": 50, "5": 120}

# The paper preset's 20 strings and 10 steps.
EVALUATIONS, _QUICK_EVALUATIONS = 220, 40
# With the full trainer, a search that yields no pool uses only this fraction of the runs.
_BASELINE_RUN_FRACTION = 0.4
_SMALL_FORMULA_MEMBERS = 5


def _create_search_toolbox(
    source: Source, steps: int | None, search: str, seed: int
) -> base.Toolbox:
    sample = draw_sample(source, seed)
    trainer = None if steps is None else Adam(steps, batch_size=32)
    return structure.toolbox(
        sample.X, sample.y, preset="paper", search=search, trainer=trainer, random_state=seed
    )


def _measure_best_network(source: Source, toolbox: Any, run: Run, seed: int) -> dict[str, float]:
    sample = draw_sample(source, seed)
    return {"network test": sample.compute_error(toolbox.decode(run.best).predict(sample.X_test))}


def _measure_combiners(source: Source, toolbox: Any, run: Run, seed: int) -> dict[str, float]:
    sample, pool = draw_sample(source, seed), structure.pool(toolbox, run)
    # As in the paper, combiners learn from the networks' outputs for their own training rows.
    outputs = pool.predict(sample.X)
    fitted = {name: _fit_combiner(name, outputs, sample.y, seed) for name in BLENDS | FORMULAS}
    return _measure_best_network(source, toolbox, run, seed) | _measure_pool(
        sample, pool, outputs, fitted
    )


def _fit_combiner(name: str, outputs: np.ndarray, y: np.ndarray, seed: int) -> Any:
    model = (
        BlendRegressor(BLENDS[name]) if name in BLENDS else FormulaRegressor(preset=FORMULAS[name])
    )
    return model.set_params(n_jobs=1, random_state=seed).fit(outputs, y)


def _measure_pool(
    sample: Sample, pool: structure.Pool, fit_outputs: np.ndarray, fitted: dict[str, Any]
) -> dict[str, float]:
    """Return the errors and sizes of a pool, and of combiners fitted to `fit_outputs`."""
    train, test = pool.predict(sample.X), pool.predict(sample.X_test)
    neurons = np.array([network.n_neurons for network in pool])
    ranking = np.argsort([sample.compute_error(column, test=False) for column in fit_outputs.T])
    metrics = {
        "pool size": len(pool),
        "pool neurons": neurons.mean(),
        "pool member train": np.mean(
            [sample.compute_error(column, test=False) for column in train.T]
        ),
        "pool member test": np.mean([sample.compute_error(column) for column in test.T]),
    }
    formulas = {name: model.formula_ for name, model in fitted.items()}
    formulas["five networks"] = [
        f for f in fitted["tuned GP"].front_ if len(f.members) <= _SMALL_FORMULA_MEMBERS
    ][-1]
    for name, formula in formulas.items():
        members = list(formula.members)
        metrics[f"{name} train"] = sample.compute_error(formula.predict(train), test=False)
        metrics[f"{name} test"] = sample.compute_error(formula.predict(test))
        metrics[f"{name} members"] = len(members)
        if name in FORMULAS and members:
            metrics[f"{name} nodes"] = formula.size
            metrics[f"{name} neurons"] = neurons[members].mean()
            metrics[f"{name} took the best"] = set(members) == set(ranking[: len(members)])
    return metrics


def _run_searches(plan: Plan, experiment: str, steps: dict[str, int], run_fraction: float) -> None:
    budget = {"max_evaluations": _QUICK_EVALUATIONS if plan.quick else EVALUATIONS}
    for key, source in load_paper_problems(plan.data).items():
        create_toolbox = partial(_create_search_toolbox, source, steps.get(key))
        compare(
            {"probabilistic": partial(create_toolbox, "probabilistic")},
            measure=partial(_measure_combiners, source),
            **plan.get_options(experiment, key) | budget,
        )
        compare(
            {search: partial(create_toolbox, search) for search in ("ga", "random")},
            measure=partial(_measure_best_network, source),
            **plan.get_options(experiment, key, run_fraction) | budget,
        )


def run_weak(plan: Plan) -> None:
    """The paper preset, with a trainer about as weak as the paper's."""
    _run_searches(plan, "weak", WEAK_STEPS, 1.0)


def run_paper(plan: Plan) -> None:
    """The paper preset, with our trainer."""
    _run_searches(plan, "paper", {}, _BASELINE_RUN_FRACTION)


def _measure_default_fit(source: Source, seed: int) -> dict[str, float]:
    sample, started = draw_sample(source, seed), time.process_time()
    model = EvolvedEnsembleRegressor(n_jobs=1, random_state=seed).fit(sample.X, sample.y)
    metrics = {
        "cpu_seconds": time.process_time() - started,
        "default test": sample.compute_error(model.predict(sample.X_test)),
        "network test": sample.compute_error(model.pool_[0].predict(sample.X_test)),
    }
    # The baselines get the same out-of-fold outputs as the estimator's formula.
    outputs = model.pool_.outputs
    fitted = {name: _fit_combiner(name, outputs, sample.y, seed) for name in [*BLENDS, "paper GP"]}
    return metrics | _measure_pool(sample, model.pool_, outputs, fitted | {"tuned GP": model})


def run_tuned(plan: Plan) -> None:
    """`EvolvedEnsembleRegressor` with default parameters, and the other combiners on its pool."""
    for key, source in load_paper_problems(plan.data).items():
        repeat({"default": partial(_measure_default_fit, source)}, **plan.get_options("tuned", key))


def _index_by_problem(*errors: float) -> dict[str, float]:
    return {str(number): error for number, error in enumerate(errors, 1)}


# The second paper's test errors, in percent.
PUBLISHED_NETWORKS = {
    "probabilistic": _index_by_problem(1.880, 4.355, 0.736, 6.750),
    "ga": _index_by_problem(1.857, 4.428, 0.780, 6.643),
}
PUBLISHED_BASELINES = {
    "GASEN": _index_by_problem(1.444, 3.79, 1.679, 6.192, 4.119),
    "GA-based 1": _index_by_problem(1.335, 3.486, 1.651, 6.147, 4.113),
    "GA-based 2": _index_by_problem(1.302, 3.482, 1.639, 6.100, 4.012),
}
PUBLISHED_GP = _index_by_problem(0.855, 3.037, 1.389, 5.036, 3.521)
PUBLISHED_GP_VARIANCE = _index_by_problem(0.065, 0.003, 0.035, 0.115, 0.028)

PUBLISHED_MARGIN = 1.25
"""The best baseline's error over GP's, on average."""


Pools = dict[str, Results]

# For each kind of pool, the name of the runs that made it, and its title.
RUN_NAMES = {"weak": "probabilistic", "paper": "probabilistic", "tuned": "default"}
TITLES = {"weak": "weak pools", "paper": "paper preset's pools", "tuned": "tuned preset's pools"}
_SEARCHES = {"probabilistic": "probabilistic GA", "ga": "ordinary GA", "random": "random search"}

Line = tuple[str, dict[str, float] | dict[str, str]]


def _format_problem_table(title: str, lines: list[Line]) -> str:
    keys = sorted({key for _, values_by_problem in lines for key in values_by_problem})
    rows = [
        [label, *(_format_value(values_by_problem.get(key, "-")) for key in keys)]
        for label, values_by_problem in lines
    ]
    return markdown_table([title, *keys], rows)


def _format_value(value: float | str) -> str:
    return value if isinstance(value, str) else f"{value:.4g}" if value >= 1 else f"{value:.3g}"


def compute_means(
    pools: Pools, kind: str, metric: str, name: str | None = None
) -> dict[str, float]:
    name = name or RUN_NAMES[kind]
    return {
        key: result.mean(name, metric).value
        for key, result in filter_complete(pools[kind], name).items()
    }


def _format_errors(pools: Pools) -> list[str]:
    tuned = {key: result.mean("default", "default test") for key, result in pools["tuned"].items()}
    lines: list[Line] = [
        ("published GP", PUBLISHED_GP),
        ("paper preset, weak trainer", compute_means(pools, "weak", "paper GP test")),
        ("paper preset", compute_means(pools, "paper", "paper GP test")),
        ("tuned default", {key: f"{error:.2g}" for key, error in tuned.items()}),
    ]
    variances = {
        key: float(np.nanvar(result.values("probabilistic", "paper GP test")))
        for key, result in pools["weak"].items()
    }
    lines += [("variance, published", PUBLISHED_GP_VARIANCE), ("variance, weak trainer", variances)]
    return [_format_problem_table("Test error, %", lines)]


def _format_searches(pools: Pools) -> list[str]:
    lines: list[Line] = [
        (f"published, {_SEARCHES[name]}", errors) for name, errors in PUBLISHED_NETWORKS.items()
    ]
    checks: dict[str, dict[str, bool]] = {"ga": {}, "random": {}}
    for kind, trainer in (("weak", "weak trainer"), ("paper", "our trainer")):
        for name, label in _SEARCHES.items():
            lines.append((f"{trainer}, {label}", compute_means(pools, kind, "network test", name)))
            if name in checks and (results := filter_complete(pools[kind], name)):
                ratio = compute_error_ratio(
                    results, ("probabilistic", "network test"), (name, "network test")
                )
                evidence = f"{trainer}, its error over the {label}'s is {format_estimate(ratio)}"
                checks[name][evidence] = not ratio.low > 1 if name == "ga" else ratio.high < 1
    lines.append(("tuned preset", compute_means(pools, "tuned", "network test")))
    claims = {
        "ga": "The probabilistic GA is as accurate as the ordinary GA.",
        "random": "It also beats random search at equal evaluations.",
    }
    verdicts = [
        format_verdict(claims[name], evidence) for name, evidence in checks.items() if evidence
    ]
    return [_format_problem_table("Best network's test error, %", lines), *verdicts]


def _format_combiners(pools: Pools, kind: str) -> str:
    results, run_name, rows = pools[kind], RUN_NAMES[kind], []
    for name in ["pool member", *BLENDS, *FORMULAS, "five networks"]:
        train, test = (compute_means(pools, kind, f"{name} {part}") for part in ("train", "test"))
        ratio = compute_error_ratio(
            results, (run_name, f"{name} test"), (run_name, "tuned GP test")
        )
        member_counts = (
            1
            if name == "pool member"
            else concatenate_column(results.values(), (run_name, f"{name} members"))
        )
        errors = [f"{train[key]:.3g} / {test[key]:.3g}" for key in results]
        versus = "1" if name == "tuned GP" else f"{ratio:.2f}"
        rows.append([name, *errors, f"{np.mean(member_counts):.1f}", versus])
    return markdown_table(["Training / test, %", *results, "Networks", "Over tuned GP"], rows)


def _compute_margins(pools: Pools, kind: str, formula: str) -> dict[str, float]:
    """Return, by problem, the best baseline's mean test error over the formula's."""
    baselines = [compute_means(pools, kind, f"{name} test") for name in PUBLISHED_BASELINES]
    return {
        key: max(min(errors[key] for errors in baselines), ERROR_FLOOR) / max(error, ERROR_FLOOR)
        for key, error in compute_means(pools, kind, f"{formula} test").items()
    }


def _format_margins(pools: Pools) -> list[str]:
    published_margins = {
        key: min(errors[key] for errors in PUBLISHED_BASELINES.values()) / error
        for key, error in PUBLISHED_GP.items()
    }
    measured_margins = {
        (kind, formula): _compute_margins(pools, kind, formula)
        for kind in pools
        for formula in FORMULAS
        if pools[kind]
    }
    lines: list[Line] = []
    for label, margins in [("published", published_margins)] + [
        (f"{TITLES[kind]}, {formula}", margins)
        for (kind, formula), margins in measured_margins.items()
    ]:
        values = list(margins.values())
        values_by_problem = margins | {"mean": np.mean(values), "mean, geometric": gmean(values)}
        lines.append((label, {key: f"{value:.2f}" for key, value in values_by_problem.items()}))
    averages = {
        kind: gmean(list(measured_margins[kind, "paper GP"].values()))
        for kind in ("weak", "paper")
        if pools[kind]
    }
    checks = {
        f"{TITLES[kind]}, a geometric mean of {value:.2f}": value >= PUBLISHED_MARGIN
        for kind, value in averages.items()
    }
    claim = "The best baseline's error averages 1.25 times GP's."
    table = _format_problem_table("Best baseline over GP", lines)
    return [table, *([format_verdict(claim, checks)] if checks else [])]


def _format_blend_verdict(results: Results) -> str:
    checks = {}
    for name in ("greedy", "NNLS"):
        ratio = compute_error_ratio(
            results, ("default", "tuned GP test"), ("default", f"{name} test")
        )
        checks[f"its error over that of {name} is {format_estimate(ratio, '.3f')}"] = (
            ratio.value <= 1
        )
    small_ratio = compute_error_ratio(
        results, ("default", "five networks test"), ("default", "tuned GP test")
    )
    checks[f"five networks or fewer have {small_ratio:.3f} times its error"] = (
        small_ratio.value <= 1.02
    )
    return format_verdict(
        "The default's formula matches greedy selection and NNLS, and a formula of at most five "
        "networks comes within 2 % of it.",
        checks,
    )


def _format_sizes(pools: Pools) -> list[str]:
    rows, checks = [], {}
    for kind, results in pools.items():
        for formula in FORMULAS if results else ():
            metrics = [
                f"{formula} {name}" for name in ("members", "neurons", "nodes", "took the best")
            ]
            *sizes, best = (
                np.nanmean(concatenate_column(results.values(), (RUN_NAMES[kind], metric)))
                for metric in ["pool size", "pool neurons", *metrics]
            )
            rows.append([TITLES[kind], formula, *(f"{size:.1f}" for size in sizes), f"{best:.0%}"])
            if formula == "paper GP" and kind != "tuned":
                checks[f"{TITLES[kind]}, they are the best in {best:.0%} of runs"] = best < 0.5
    header = ["Pools", "Formula", "Pool size", "Neurons", "Members", "Their neurons", "Nodes"]
    claim = "The chosen networks are not just the individually best."
    table = markdown_table([*header, "Just the best"], rows)
    return [table, *([format_verdict(claim, checks)] if checks else [])]


def format_ensemble_section(pools: Pools) -> list[str]:
    parts = [
        "## Paper 2: errors",
        *_format_errors(pools),
        "## Paper 2: searches",
        *_format_searches(pools),
    ]
    for kind in filter(pools.get, pools):
        parts += [f"## Paper 2: combiners on the {TITLES[kind]}", _format_combiners(pools, kind)]
    parts += [_format_blend_verdict(pools["tuned"])] if pools["tuned"] else []
    return [
        *parts,
        "## Paper 2: margins",
        *_format_margins(pools),
        "## Paper 2: sizes",
        *_format_sizes(pools),
    ]
