"""Paper 1: experiments and report on the hybrid GA, its variants, and the standard GA."""

import random
from collections.abc import Callable
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
from deap import base, tools

from deap_nn import Comparison, Run, compare, evolve, hybrid, problems
from deap_nn.comparison import markdown_table
from deap_nn.comparison.statistics import estimate_difference, estimate_ratio
from reproduction.plan import Plan
from reproduction.verdicts import (
    Results,
    concatenate_column,
    filter_complete,
    format_estimate,
    format_verdict,
)


class Case(NamedTuple):
    title: str
    data: Callable[[], tuple[np.ndarray, np.ndarray]]
    hidden: int
    rate: float = 1.0
    indpb: float = 0.001
    run_fraction: float = 1.0
    """The fraction of `Plan.runs` to use. On narrow shapes, many runs take all generations."""


_PARITY, _ADDER = partial(problems.parity, 4), partial(problems.adder, 2)
CASES = {
    "xor": Case("XOR 2:2:1", problems.xor, 2),
    "parity": Case("parity 4:6:1", _PARITY, 6),
    "adder": Case("adder 4:6:3", _ADDER, 6, 0.5, 0.005),
    "parity-narrow": Case("parity 4:4:1", _PARITY, 4, run_fraction=0.2),
    "adder-narrow": Case("adder 4:4:3", _ADDER, 4, 0.5, 0.005, run_fraction=0.2),
}
GENERATIONS, VARIANT_GENERATIONS, _QUICK_GENERATIONS = 5000, 500, 60


def _sel_roulette(individuals: list[Any], k: int) -> list[Any]:
    """Draw as `tools.selRoulette` does, which would take most of a generation's time."""
    return random.choices(
        individuals, [individual.fitness.values[0] for individual in individuals], k=k
    )


VARIANTS = {
    "two-point crossover": ("mate", tools.cxTwoPoint),
    "tournament of 2": ("select", partial(tools.selTournament, tournsize=2)),
    "roulette": ("select", _sel_roulette),
}


@cache
def _load_kernels() -> None:
    """Compile the kernels, so that the time of a process's first run excludes compilation."""
    for create_toolbox in (hybrid.toolbox, hybrid.standard_toolbox):
        for preset in ("paper", "tuned"):
            evolve(create_toolbox(*_PARITY(), 2, preset=preset, random_state=0), 4, 2)


def _create_paper_toolbox(case: Case, seed: int, signal: str = "difference") -> base.Toolbox:
    _load_kernels()
    settings = {"rate": case.rate, "indpb": case.indpb, "signal": signal}
    return hybrid.toolbox(*case.data(), case.hidden, preset="paper", random_state=seed, **settings)


def _create_standard_toolbox(case: Case, seed: int) -> base.Toolbox:
    _load_kernels()
    return hybrid.standard_toolbox(
        *case.data(), case.hidden, preset="paper", indpb=case.indpb, random_state=seed
    )


def _create_tuned_toolbox(case: Case, seed: int) -> base.Toolbox:
    _load_kernels()
    return hybrid.toolbox(*case.data(), case.hidden, random_state=seed)


def _create_variant_toolbox(case: Case, name: str, seed: int) -> base.Toolbox:
    toolbox = _create_paper_toolbox(case, seed)
    toolbox.register(*VARIANTS[name])
    return toolbox


def _measure_finish(case: Case, toolbox: base.Toolbox, run: Run, seed: int) -> dict[str, float]:
    """Count backpropagation's passes from the evolved network, and from random weights."""
    finish = toolbox.finish(run.best)
    baseline = hybrid.backprop(*case.data(), case.hidden, rate=case.rate, random_state=seed)
    return {
        "finish passes": finish.generation,
        "finish reached": finish.stop_reason == "target",
        "backprop passes": baseline.generation,
        "backprop reached": baseline.stop_reason == "target",
    }


def run_hybrid(plan: Plan) -> None:
    """Run the experiments for claims 1 to 4."""
    generations = _QUICK_GENERATIONS if plan.quick else GENERATIONS
    for key, case in CASES.items():
        options = plan.get_options("hybrid", key, case.run_fraction) | {"generations": generations}
        compare(
            {"hybrid": partial(_create_paper_toolbox, case)},
            measure=partial(_measure_finish, case),
            **options,
        )
        algorithms = {
            "standard": partial(_create_standard_toolbox, case),
            "tuned": partial(_create_tuned_toolbox, case),
        }
        if key == "adder":
            algorithms["atanh"] = partial(_create_paper_toolbox, case, signal="atanh")
        compare(algorithms, **options)


def run_operators(plan: Plan) -> None:
    """Test claim 5, on a smaller budget since DEAP's operators run one individual at a time."""
    generations = _QUICK_GENERATIONS if plan.quick else VARIANT_GENERATIONS
    for key in ("parity", "adder"):
        algorithms = {"paper": partial(_create_paper_toolbox, CASES[key])}
        algorithms |= {
            name: partial(_create_variant_toolbox, CASES[key], name) for name in VARIANTS
        }
        compare(algorithms, generations=generations, **plan.get_options("operators", key))


ALGORITHMS = {
    "standard": "standard GA",
    "hybrid": "hybrid, paper",
    "atanh": "hybrid, paper, atanh",
    "tuned": "hybrid, tuned",
}
# Thresholds for the paper's phrases "almost ten times", "a few hundred" and "far fewer".
_MIN_GENERATION_RATIO, _MAX_FINISH_PASSES, _MIN_PASS_RATIO = 8, 1000, 3


def _format_success_count(result: Comparison, name: str, metric: str = "solved") -> str:
    values = result.values(name, metric)
    return f"{np.nansum(values):.0f}/{np.isfinite(values).sum()}"


def _format_row(result: Comparison, name: str) -> list[str]:
    generations = result.values(name, "generations")[result.values(name, "solved") == 1]
    summary = (
        f"{generations.min():.0f}, {generations.mean():.1f}, {generations.max():.0f}"
        if len(generations)
        else "-"
    )
    return [
        _format_success_count(result, name),
        summary,
        f"{1e3 * result.mean(name, 'cpu_seconds').value:.1f}",
    ]


def _format_success_table(results: Results, labels: dict[str, str]) -> str:
    rows = [
        [case.title, label, *_format_row(results[key], name)]
        for key, case in CASES.items()
        for name, label in labels.items()
        if key in filter_complete(results, name)
    ]
    header = [
        "FeatureSearchData",
        "Algorithm",
        "Solved",
        "Generations: least, mean, most",
        "Mean CPU ms",
    ]
    return markdown_table(header, rows)


def _check_generations_claim(results: Results) -> str:
    # Evaluations are proportional to generations counted from 1, so none is zero.
    ratio = results["parity"].ratio("standard", "hybrid", "evaluations")
    gain = estimate_difference(
        *(concatenate_column(results.values(), (n, "solved")) for n in ("hybrid", "standard")),
        is_binary=True,
    )
    return format_verdict(
        "1. The hybrid takes almost ten times fewer generations on parity, and succeeds more.",
        {
            f"the standard GA takes {ratio:.1f} times as many on 4:6:1": ratio.value
            >= _MIN_GENERATION_RATIO,
            f"overall success differs by {format_estimate(gain, '+.2f')}": gain.low > 0,
        },
    )


def _check_adder_claim(result: Comparison) -> str:
    hybrid_rate, standard_rate = (
        result.mean(name, "solved").value for name in ("hybrid", "standard")
    )
    return format_verdict(
        "2. On the adder the hybrid succeeds, and the standard GA never does.",
        {
            f"the hybrid solved {_format_success_count(result, 'hybrid')} on 4:6:3": hybrid_rate
            > 0,
            f"the standard GA solved {_format_success_count(result, 'standard')}": standard_rate
            == 0,
        },
    )


def _check_finish_claim(results: Results) -> str:
    checks = {}
    for key in ("xor", "parity", "adder"):
        result, title = results[key], CASES[key].title
        solved = result.values("hybrid", "solved") == 1
        if not solved.any():
            continue
        finish, baseline, finished, converged = (
            result.values("hybrid", f"{method} {metric}")[solved]
            for metric in ("passes", "reached")
            for method in ("finish", "backprop")
        )
        ratio, n = estimate_ratio(baseline + 1, finish + 1), solved.sum()
        checks[
            f"{title}, a median of {np.median(finish):,.0f} passes "
            f"({finished.sum():.0f}/{n} reach 0.001)"
        ] = np.median(finish) < _MAX_FINISH_PASSES
        checks[
            f"{title}, random weights take {ratio:.1f} times as many "
            f"(median {np.median(baseline):,.0f}; {converged.sum():.0f}/{n} reach it)"
        ] = ratio.value >= _MIN_PASS_RATIO
    return format_verdict(
        "3. The finish takes a few hundred passes, far fewer than from random weights.", checks
    )


def _check_atanh_claim(result: Comparison) -> str:
    ratio = result.ratio("hybrid", "atanh", "evaluations")
    evidence = f"the plain signal's generations over atanh's are {format_estimate(ratio)}"
    return format_verdict(
        "4. With the atanh signal the hybrid learns the adder twice as fast.",
        {evidence: ratio.low > 1 and ratio.high >= 2},
    )


def _check_operators_claim(results: Results) -> str:
    checks = {}
    for name in VARIANTS:
        for key, result in results.items():
            ratio = result.ratio(name, "paper", "evaluations")
            evidence = f"{name} on {CASES[key].title}, generation ratio {format_estimate(ratio)}"
            checks[evidence] = ratio.low > 1
    return format_verdict(
        "5. Per-weight crossover and rank selection beat the alternatives.", checks
    )


def format_hybrid_section(results: Results) -> list[str]:
    parts = ["## Paper 1: the hybrid GA", _format_success_table(results, ALGORITHMS)]
    results = filter_complete(results, "hybrid", "standard")
    if "adder" in filter_complete(results, "atanh"):
        adder = results["adder"]
        parts += [
            _check_generations_claim(results),
            _check_adder_claim(adder),
            _check_finish_claim(results),
            _check_atanh_claim(adder),
        ]
    return parts


def format_operator_section(results: Results) -> list[str]:
    labels = {name: name for name in ("paper", *VARIANTS)}
    parts = ["## Paper 1: other operators", _format_success_table(results, labels)]
    complete = filter_complete(results, *labels)
    return [*parts, _check_operators_claim(complete)] if complete else parts
