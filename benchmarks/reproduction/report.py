"""Writing the report and the figures from the CSV files of a reproduction."""

from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

from deap_nn.plot.style import COLORS, DARK_GREY, GREY, MARKERS
from reproduction.ensembles import (
    PUBLISHED_GP,
    RUN_NAMES,
    Pools,
    compute_means,
    format_ensemble_section,
)
from reproduction.plan import read_results
from reproduction.searches import BASELINE_LABELS, compare_with_baseline, format_search_section
from reproduction.training import ALGORITHMS, CASES, format_hybrid_section, format_operator_section
from reproduction.verdicts import ERROR_FLOOR, Results


def _create_figure(size: tuple[float, float], columns: int = 1) -> Figure:
    figure = Figure(size, layout="constrained")
    for ax in figure.subplots(1, columns, sharey=True, squeeze=False)[0]:
        ax.spines[["top", "right"]].set_visible(False)
    return figure


def plot_success(results: Results) -> Figure:
    """Plot the percentage of solved runs by generation."""
    keys = [key for key in CASES if key in results and (key != "xor" or len(results) == 1)]
    figure, lines = _create_figure((10, 3), len(keys)), {}
    for ax, key in zip(figure.axes, keys, strict=True):
        result = results[key]
        for color, (name, label) in zip(COLORS, ALGORITHMS.items(), strict=False):
            if name not in result.names:
                continue
            generations, solved = (
                result.values(name, metric) for metric in ("generations", "solved")
            )
            ends = np.sort(generations[solved == 1]) + 1
            last = max(row["generations"] for row in result.rows) + 1
            percentages = 100 * np.arange(len(ends) + 1) / np.isfinite(solved).sum()
            [lines[label]] = ax.step(
                [1, *ends, last], [*percentages, percentages[-1]], where="post", color=color
            )
        ax.set(xscale="log", title=CASES[key].title, xlabel="generations, counted from 1")
    figure.axes[0].set(ylabel="runs solved, %", ylim=(-3, 103))
    figure.legend(lines.values(), lines, loc="outside lower center", ncols=4, frameon=False)
    return figure


def plot_errors(pools: Pools) -> Figure:
    """Plot the ensembles' mean test errors and the published ones."""
    series = {
        "published GP": PUBLISHED_GP,
        "paper preset, weak trainer": compute_means(pools, "weak", "paper GP test"),
        "paper preset": compute_means(pools, "paper", "paper GP test"),
        "tuned default": compute_means(pools, "tuned", "default test"),
    }
    figure = _create_figure((7.5, 3.4))
    [ax] = figure.axes
    for i, (label, values) in enumerate(series.items()):
        positions = np.array(list(values), float) + 0.12 * (i - 1.5)
        heights = np.maximum(list(values.values()), ERROR_FLOOR)
        ax.plot(positions, heights, MARKERS[i], color=(DARK_GREY, *COLORS)[i], label=label)
    ax.set(yscale="log", xlabel="problem", ylabel=f"test error, % (floor {ERROR_FLOOR})")
    ax.set_xticks(np.array(list(PUBLISHED_GP), float))
    figure.legend(loc="outside right center", frameon=False)
    return figure


def plot_search(problems: Results, tables: Results) -> Figure:
    """Plot evolution's test error over each baseline's, with 95 % intervals."""
    groups = [
        (title, results)
        for title, results in (("problems", problems), ("tables", tables))
        if results
    ]
    figure = _create_figure((9, 3.2), len(groups))
    for ax, (title, results) in zip(figure.axes, groups, strict=True):
        value, low, high = np.array(
            [compare_with_baseline(results, baseline)[:3] for baseline in BASELINE_LABELS]
        ).T
        ax.axvline(1, color=GREY)
        ax.errorbar(
            value, list(BASELINE_LABELS.values()), xerr=[value - low, high - value], fmt="o"
        )
        ax.set(title=title, xlabel="evolution's error over the baseline's")
    figure.axes[0].invert_yaxis()
    return figure


_PREFACE = (
    "Brackets hold 95 % confidence intervals, ratios are geometric means of runs paired by seed, "
    "and p is from Wilcoxon's signed-rank test. A verdict from few runs means little."
)


def write_report(output_directory: Path) -> str:
    """Write report.md and the figures for the results in `output_directory`; return the text."""
    parts, figures = [], {}
    if results := read_results(output_directory, "hybrid"):
        parts += format_hybrid_section(results)
        figures["success"] = plot_success(results)
    if results := read_results(output_directory, "operators"):
        parts += format_operator_section(results)
    pools = {kind: read_results(output_directory, kind) for kind in RUN_NAMES}
    if any(pools.values()):
        parts += format_ensemble_section(pools)
        figures["errors"] = plot_errors(pools)
    searches = (
        read_results(output_directory, "search-problems"),
        read_results(output_directory, "search-tables"),
    )
    if any(searches):
        parts += format_search_section(*searches)
        figures["search"] = plot_search(*searches)
    if not parts:
        raise SystemExit(
            f"--out must contain results to report on, but {output_directory} has none."
        )
    for name, figure in figures.items():
        figure.savefig(output_directory / f"papers_{name}.png", dpi=110)
    text = "\n\n".join(["# Reproduction", _PREFACE, *parts])
    (output_directory / "report.md").write_text(text + "\n", encoding="utf-8")
    return text
