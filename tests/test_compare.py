import csv
import html
import random
import re
import sys
import time
from dataclasses import replace
from functools import partial
from itertools import product

import numpy as np
import pytest
from deap import base, tools
from joblib import parallel_config
from scipy import stats

from deap_nn import Comparison, compare, evolve, hybrid, problems
from deap_nn.comparison import markdown_table, repeat
from deap_nn.evolution import Defaults, FitnessMax, Genome, Toolbox


def make_onemax_toolbox(seed, indpb=0.05, size=10):
    """Return a OneMax toolbox with DEAP's operators, which draw from `random`."""
    toolbox = Toolbox(seed, Defaults(size, generations=2))
    toolbox.register(
        "population", lambda n: [Genome(random.choices((0, 1), k=40), FitnessMax) for _ in range(n)]
    )
    toolbox.register("evaluate", lambda genome: (sum(genome),))
    toolbox.register("mate", tools.cxTwoPoint)
    toolbox.register("mutate", tools.mutFlipBit, indpb=indpb)
    toolbox.register("select", tools.selTournament, tournsize=3)
    return toolbox


ALGORITHMS = {
    "low_rate": make_onemax_toolbox,
    "high_rate": partial(make_onemax_toolbox, indpb=0.5, size=7),
}


def get_rows_without_time(result):
    return [{key: row[key] for key in row if key != "cpu_seconds"} for row in result.rows]


def make_comparison(**columns):
    return Comparison(
        {"name": name, "seed": seed, "budget": "", "best": value}
        for name, values in columns.items()
        for seed, value in enumerate(values)
    )


def test_max_evaluations_overrides_default_generations_of_each_algorithm():
    result = compare(ALGORITHMS, 8, max_evaluations=205)
    assert {row["evaluations"] for row in result.rows} == {205}
    difference = result.difference("high_rate", "low_rate")
    assert difference.high < 0
    assert difference.p < 0.05


def test_compare_metrics_equal_those_of_evolve():
    make = partial(hybrid.toolbox, *problems.parity(4), 6, preset="paper")
    result = compare({"hybrid": make}, [3, 1], generations=30, population_size=40)
    for row in result.rows:
        run = evolve(make(random_state=row["seed"]), 40, 30)
        assert (row["best"], row["generations"]) == (run.best.fitness.values[0], run.generation)
        assert row["solved"] == (run.stop_reason == "target")


def test_global_generators_are_seeded_and_restored():
    random.seed(5)
    state = random.getstate()
    first = compare(ALGORITHMS, 3, generations=3)
    assert random.getstate() == state
    random.seed(6)
    assert get_rows_without_time(compare(ALGORITHMS, 3, generations=3)) == get_rows_without_time(
        first
    )


def test_worker_processes_give_same_rows():
    trials = {"draw": lambda seed: {"value": random.random()}}
    assert repeat(trials, 4, n_jobs=2).rows == repeat(trials, 4).rows


def test_printed_tables_include_measured_metrics_and_evaluations():
    result = compare(
        ALGORITHMS,
        3,
        max_evaluations=100,
        target=28,
        measure=lambda toolbox, run, seed: {"shifted": sum(run.best) + seed},
    )
    assert np.array_equal(
        result.values("high_rate", "shifted"), result.values("high_rate") + np.arange(3)
    )
    assert np.array_equal(result.values("high_rate", "solved"), result.values("high_rate") >= 28)
    for metric in ("best", "shifted", "evaluations"):
        assert result.table(metric) in str(result)


def test_failed_comparison_resumes_without_repeating_runs(tmp_path):
    path, created_seeds = tmp_path / "new" / "runs.csv", []

    def make_recorded_toolbox(seed, failing_seed=None):
        if seed == failing_seed:
            raise RuntimeError("broken")
        created_seeds.append(seed)
        return make_onemax_toolbox(seed)

    with pytest.raises(RuntimeError, match="'a, b' with seed 2"):
        compare(
            {"a, b": partial(make_recorded_toolbox, failing_seed=2)}, 4, generations=2, path=path
        )
    with path.open("a") as file:
        file.write('"a, b",2,generations=2,3')
    result = compare({"a, b": make_recorded_toolbox}, 4, generations=2, path=path)
    assert created_seeds == [0, 1, 2, 3]
    assert Comparison.read(path).rows == result.rows
    assert get_rows_without_time(result) == get_rows_without_time(
        compare({"a, b": make_onemax_toolbox}, 4, generations=2)
    )


def test_csv_accepts_new_algorithms_and_metrics(tmp_path):
    path = tmp_path / "runs.csv"
    repeat({"old": lambda seed: {"x": seed}}, 3, path=path)
    assert repeat({"new": lambda seed: {"x": 5, "y": 1}}, 2, path=path).names == ["new"]
    both = Comparison.read(path)
    assert both.mean("old", "y").n == 0
    assert both.difference("new", "old", "x").value == 4.5


def test_csv_with_other_budget_or_header_is_refused_and_unchanged(tmp_path):
    path = tmp_path / "runs.csv"
    compare(ALGORITHMS, 1, generations=1, path=path)
    with pytest.raises(ValueError, match="budget 'generations=1', not 'generations=2'"):
        compare(ALGORITHMS, 1, generations=2, path=path)
    path.write_text("height,width")
    with pytest.raises(ValueError, match="path must be a CSV file that compare wrote"):
        compare(ALGORITHMS, 1, generations=1, path=path)
    assert path.read_text() == "height,width"


def test_estimates_match_scipy(rng):
    a, b = rng.lognormal(size=(2, 15))
    result = make_comparison(a=a, b=b)
    assert result.mean("a")[1:3] == pytest.approx(stats.ttest_1samp(a, 0).confidence_interval())
    difference = result.difference("a", "b", confidence=0.9)
    assert difference[1:3] == pytest.approx(stats.ttest_rel(a, b).confidence_interval(0.9))
    assert difference.p == pytest.approx(stats.wilcoxon(a, b).pvalue)
    assert result.ratio("a", "b").value == pytest.approx(stats.gmean(a / b))


def test_equal_values_and_single_runs_have_p_of_one():
    assert make_comparison(a=[1, 2], b=[1, 2]).difference("a", "b") == (0, 0, 0, 2, 1)
    single = make_comparison(a=[1], b=[3]).difference("b", "a")
    assert (str(single), single.p) == ("2", 1)
    with pytest.raises(ValueError, match="metric must be positive"):
        make_comparison(a=[0], b=[3]).ratio("a", "b")
    with pytest.raises(ValueError, match="baseline must be one of 'a'"):
        make_comparison(a=[0]).table(baseline="b")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"toolboxes": {}}, "toolboxes must be a dict"),
        ({"toolboxes": {"instance": base.Toolbox()}}, "functions of a seed"),
        ({"toolboxes": {"none": lambda seed: None}}, "must return a deap.base.Toolbox"),
        ({"generations": None}, "requires a budget"),
        ({"max_evaluations": 0}, "max_evaluations must be"),
        ({"seeds": 0}, "seeds must be"),
        ({"seeds": [1, 1]}, "distinct seeds"),
        ({"n_jobs": 0}, "n_jobs must be"),
        ({"path": 3}, "path must name"),
        ({"measure": 3}, "measure must be"),
        ({"measure": lambda *_: 0.5}, "measure must return a dict"),
        ({"measure": lambda *_: {"best": 0}}, "measure must not return 'best'"),
    ],
)
def test_invalid_arguments_are_named_in_errors(changes, message):
    with pytest.raises((TypeError, ValueError), match=message):
        compare(**{"toolboxes": ALGORITHMS, "seeds": 1, "generations": 1} | changes)


def test_stalled_unsolved_run_is_charged_full_budget():
    def make_stalling_toolbox(seed):
        toolbox = hybrid.toolbox(*problems.parity(5), 1, preset="paper", random_state=seed)
        toolbox.defaults = replace(toolbox.defaults, stall=1)
        return toolbox

    result = compare({"stalls": make_stalling_toolbox}, 2, max_evaluations=5000, population_size=4)
    assert result.values("stalls", "evaluations").tolist() == [5000, 5000]


def test_table_defaults_to_first_metric():
    result = repeat({"square": lambda seed: {"area": seed**2}}, seeds=3)
    assert result.table() == result.table("area")


def test_p_has_holm_correction_for_all_tests_against_baseline(rng):
    a = rng.normal(size=12)
    result = make_comparison(a=a, b=a + rng.normal(2, 1, 12), c=a + rng.normal(1, 1, 12), d=a)
    uncorrected = sorted(result.difference(name, "a", corrected=False).p for name in "bcd")
    expected = np.minimum(np.maximum.accumulate(np.array(uncorrected) * [3, 2, 1]), 1)
    assert sorted(result.difference(name, "a").p for name in "bcd") == pytest.approx(expected)
    assert f"{expected[0]:.2g}" in result.table()


def make_fixed_front_toolbox(points, seed):
    toolbox = make_onemax_toolbox(seed)
    toolbox.set_objectives("min", "max")
    toolbox.register("population", lambda n: [Genome(point) for point in points])
    toolbox.register("evaluate", tuple)
    return toolbox


def test_hypervolume_and_curves_round_trip_through_csv(tmp_path):
    algorithms = {
        "two": partial(make_fixed_front_toolbox, [(1, 2), (2, 4), (3, 1)]),
        "one": partial(make_fixed_front_toolbox, [(2, 3)]),
    }
    path = tmp_path / "runs.csv"
    result = compare(algorithms, 1, generations=0, reference=(5, 0), path=path)
    assert [row["hypervolume"] for row in result.rows] == [14, 9]
    assert "hypervolume" in str(result)
    assert Comparison.read(path, reference=(5, 0)).rows == result.rows
    assert Comparison.read(path).logbooks() == result.logbooks()
    assert Comparison.read(path).values("one", "hypervolume") == pytest.approx(0.1 * 1.2)
    with pytest.raises(ValueError, match="reference must"):
        compare(algorithms, 1, generations=0, reference=[1])


def test_evolve_settings_apply_to_every_algorithm():
    result = compare(ALGORITHMS, 1, generations=3, cxpb=0, mutpb=0, noise=False)
    assert [row["evaluations"] for row in result.rows] == [10, 7]
    with pytest.raises(TypeError, match="cxbp is not a setting"):
        compare(ALGORITHMS, 1, generations=3, cxbp=0)


def sample_with_delay(seed):
    first = random.random()
    time.sleep(0.002)  # Allows another thread to draw between the samples.
    return {"sum": first + random.random() + np.random.random()}  # noqa: NPY002


@pytest.mark.parametrize("backend", ["threading", "multiprocessing"])
def test_rows_are_independent_of_backend_and_global_bit_generator(backend):
    expected, original = repeat({"a": sample_with_delay}, 10).rows, np.random.get_bit_generator()
    np.random.set_bit_generator(replacement := np.random.PCG64(0))
    try:
        with parallel_config(backend=backend):
            assert repeat({"a": sample_with_delay}, 10, n_jobs=2).rows == expected
        assert np.random.get_bit_generator() is replacement
    finally:
        np.random.set_bit_generator(original)


MARKUP_NAMES = [
    "<img src=x>",
    "[a](b)",
    "*a* _b_ __c__ `d`",
    "a|b\\|c\\",
    "two\nlines",
    "&lt; $x$ ~~y~~",
    " padded ",
]
FORMULA_NAMES = ["=1+1", "+1", "-x", "@a", "\t=1", " =1", "'=1", "''-", "'a", 'a\r\n"b",\rc', "é"]


def compute_score(seed):
    return {"score": seed + 0.25}


@pytest.mark.parametrize("text", MARKUP_NAMES)
def test_markdown_table_escapes_markup_reversibly(text):
    (line,) = markdown_table([text], []).split("\n")[:-1]
    escaped = line[1:-1].strip()
    assert not re.search(r"[<`*|$~_]|\]\(", re.sub(r"\\.", "#", escaped))
    assert html.unescape(re.sub(r"\\(.)", r"\1", escaped)) == text


def test_markdown_table_leaves_inert_characters_unescaped():
    assert "| cpu_seconds [1, 2] a < b & c |" in markdown_table(
        ["cpu_seconds [1, 2] a < b & c"], []
    )


def test_csv_escapes_formulas_in_names_and_metrics_and_reads_them_back(tmp_path):
    path = tmp_path / "runs.csv"
    trials = dict.fromkeys(FORMULA_NAMES, lambda seed: dict.fromkeys(FORMULA_NAMES, seed))
    result = repeat(trials, 2, path=path)
    with path.open(newline="", encoding="utf-8") as file:
        fields = [field for record in csv.reader(file) for field in record]
    assert not any(field.lstrip().startswith(tuple("=+-@")) for field in fields)
    restored = Comparison.read(path)
    assert (restored.names, restored.metrics) == (FORMULA_NAMES, FORMULA_NAMES)
    assert repeat(dict.fromkeys(FORMULA_NAMES, pytest.fail), 2, path=path).rows == result.rows


@pytest.mark.parametrize(
    "convert",
    [
        lambda text: "\ufeff" + text,
        lambda text: text.replace("\n", "\r"),
        lambda text: text.replace("\n", "\r\n").rstrip(),
        lambda text: text.replace("\n", ",,\n") + ",,,,,\n\n",
        lambda text: re.sub(r"([^,\n]+)", r'"\1"', text),
        lambda text: re.sub(r"(?m)^(.*),(.*)$", r"\2,\1", text),
    ],
    ids=["bom", "cr", "crlf_unterminated", "empty_padding", "quoted", "reordered"],
)
def test_csv_saved_by_spreadsheet_is_read_and_resumed(convert, tmp_path):
    path = tmp_path / "runs.csv"
    expected = repeat({"é": compute_score}, 3, path=path).rows
    path.write_bytes(convert(path.read_text("utf-8")).encode())
    assert Comparison.read(path).rows == expected
    assert repeat({"é": compute_score}, 5, path=path).rows == Comparison.read(path).rows


@pytest.mark.parametrize(
    ("convert", "message"),
    [
        (lambda text: text.encode("cp1252"), "UTF-8"),
        (lambda text: text.encode("utf-16"), "UTF-8"),
        (lambda text: text.replace(",", ";").encode(), "comma as the delimiter"),
        (lambda text: text.replace("0.25", '"0,25"').encode(), "line 2: column 'score'"),
        (lambda text: text.replace("0.25", "0,25").encode(), "line 2: it has 5 fields"),
        (lambda text: text.replace("é,1", "é,0").encode(), "two runs of 'é' with seed 0"),
    ],
)
def test_unreadable_csv_is_refused_with_cause(convert, message, tmp_path):
    path = tmp_path / "runs.csv"
    repeat({"é": compute_score}, 3, path=path)
    path.write_bytes(convert(path.read_text("utf-8")))
    with pytest.raises(ValueError, match=message):
        Comparison.read(path)


def test_csv_truncated_at_any_byte_of_last_row_resumes_exactly(tmp_path):
    path = tmp_path / "runs.csv"
    expected = repeat({"é, b": compute_score}, 2, path=path).rows
    content = path.read_bytes()
    for size in range(content.rindex('"é'.encode()), len(content)):
        path.write_bytes(content[:size])
        assert repeat({"é, b": compute_score}, 2, path=path).rows == expected
        assert path.read_bytes() == content


def test_write_refuses_to_replace_checkpoint(tmp_path):
    path = tmp_path / "run.json"
    evolve(make_onemax_toolbox(0), checkpoint=path)
    content = path.read_bytes()
    with pytest.raises(ValueError, match="is a checkpoint"):
        make_comparison(a=[1]).write(path)
    assert path.read_bytes() == content


@pytest.mark.parametrize("success_count", [0, 1, 9, 10])
def test_intervals_of_proportions_are_nondegenerate_and_in_range(success_count):
    result = make_comparison(a=np.arange(10) < success_count, b=np.zeros(10))
    mean, difference = result.mean("a"), result.difference("a", "b")
    assert 0 <= mean.low <= mean.value <= mean.high <= 1
    assert -1 <= difference.low <= difference.value <= difference.high <= 1
    assert min(mean.high - mean.low, difference.high - difference.low) > 0.25


def test_signed_rank_p_with_ties_equals_enumeration_of_signs(rng):
    differences = rng.choice([-1, 1, 2, -2, 2, 3, np.inf], 14)
    ranks = stats.rankdata(abs(differences))
    sums = np.array(list(product((-1, 1), repeat=14))) @ ranks
    expected = np.mean(abs(sums) >= abs(np.sign(differences) @ ranks))
    result = make_comparison(a=[*differences, 0], b=np.zeros(15))
    assert result.difference("a", "b").p == pytest.approx(expected)


@pytest.mark.parametrize("backend", ["loky", "multiprocessing"])
def test_workers_seed_bound_methods_in_function_that_they_cannot_import(backend, monkeypatch):
    methods = [random.random, partial(random.gauss, 0, 1), np.random.uniform, stats.norm().rvs]

    def sample(seed):
        return {str(index): method() for index, method in enumerate(methods)}

    # A function of a notebook is an attribute of `__main__`, but not in worker processes.
    sample.__module__, sample.__qualname__ = "__main__", "sample"
    monkeypatch.setattr(sys.modules["__main__"], "sample", sample, raising=False)
    with parallel_config(backend=backend):
        actual = repeat({"a": sample}, 4, n_jobs=2).rows
    assert actual == repeat({"a": sample}, 4).rows


def test_background_threads_of_dask_do_not_change_seeded_runs():
    distributed = pytest.importorskip("distributed")

    def sample_slowly(seed):
        return {str(index): sample_with_delay(seed)["sum"] for index in range(10)}

    expected = repeat({"a": sample_slowly}, 6).rows
    options = {"n_workers": 2, "threads_per_worker": 1, "dashboard_address": "127.0.0.1:0"}
    with distributed.Client(processes=False, **options), parallel_config(backend="dask"):
        assert repeat({"a": sample_slowly}, 6, n_jobs=2).rows == expected
