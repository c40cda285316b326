"""Resuming from the checkpoints of formats 1 and 2 that earlier releases wrote."""

import json
import shutil
from pathlib import Path
from runpy import run_path

import numpy as np
import pytest

from deap_nn import evolve, structure
from deap_nn.support.json_envelope import CHECKPOINT_VERSION, read_document

STORAGE_DIRECTORY = Path(__file__).parents[1] / "storage"
CASES = {version: run_path(STORAGE_DIRECTORY / f"format_{version}_runs.py") for version in (1, 2)}
RUNS = {
    version: cases["TOOLBOX_RUNS"] | cases["ESTIMATOR_RUNS"] for version, cases in CASES.items()
}
EXPECTED_RUNS = json.loads((STORAGE_DIRECTORY / "format_2/checkpoints/expected.json").read_text())
SAVED_GENERATIONS = 2


def copy_fixture(version, name, path):
    """Copy a checkpoint to `path`, and return the state of its first run."""
    shutil.copy(STORAGE_DIRECTORY / f"format_{version}" / "checkpoints" / f"{name}.json", path)
    stages = read_document(path, "checkpoint")["stages"].values()
    return next(stage["state"] for stage in stages if "identity" in stage)


def assert_population_matches(population, records):
    for individual, record in zip(population, records, strict=True):
        genes = record["genes"]
        if isinstance(genes[0], list):
            assert [node.name for node in individual] == [name for name, *_ in genes]
        else:
            # A structure string keeps its neuron genes, but its option genes may have changed.
            gene_count = len(genes) if len(genes) == len(individual) else 15
            assert list(individual)[:gene_count] == list(genes)[:gene_count]


@pytest.mark.parametrize(
    ("version", "name"), [(version, name) for version, runs in RUNS.items() for name in runs]
)
def test_run_resumes_with_saved_population_and_logbook(version, name, tmp_path):
    state = copy_fixture(version, name, path := tmp_path / "run.json")
    original_content = path.read_bytes()
    with pytest.warns(UserWarning, match=f"format {version}"):
        run = RUNS[version][name](SAVED_GENERATIONS, path)
    assert_population_matches(run.population, state["population"])
    assert [backup.read_bytes() for backup in tmp_path.glob("*.bak")] == [original_content]
    assert read_document(path, "checkpoint").version == CHECKPOINT_VERSION

    run = RUNS[version][name](SAVED_GENERATIONS + 1, path)
    assert run.generation == SAVED_GENERATIONS + 1
    # The elapsed times can only come from the file.
    expected_seconds = [row["seconds"] for row in state["logbook"]["records"]]
    assert run.logbook.select("seconds")[:-1] == expected_seconds
    if version == 2:
        assert expected_seconds[:-1] == EXPECTED_RUNS[name]["seconds"][:-1]


@pytest.mark.parametrize("version", CASES)
def test_pool_is_trained_again(version, tmp_path):
    copy_fixture(version, "pool", path := tmp_path / "pool.json")
    with pytest.warns(UserWarning, match="cannot be verified"):
        pool = CASES[version]["train_pool"](path)
    np.testing.assert_array_equal(pool.outputs, CASES[version]["train_pool"](None).outputs)


@pytest.mark.filterwarnings("ignore:.*cannot be verified")
def test_individuals_are_evaluated_on_current_data(tmp_path):
    copy_fixture(1, "structure_tuned", path := tmp_path / "run.json")
    toolbox = structure.toolbox(CASES[1]["X"][::-1], CASES[1]["Y"], cv=2, random_state=0)
    run = evolve(toolbox, 4, SAVED_GENERATIONS, checkpoint=path)
    for individual in (run.best, *run.population, *run.halloffame):
        assert toolbox.evaluate(individual) == individual.fitness.values
    tables = np.array(run.logbook.select("probabilities"))
    np.testing.assert_array_equal(tables, toolbox.probabilities)
    np.testing.assert_allclose(tables.sum(axis=2), 1)


@pytest.mark.filterwarnings("ignore:.*cannot be verified")
@pytest.mark.parametrize(
    ("name", "message"), [("cma", "does not match"), ("BlendRegressor", "other data")]
)
def test_checkpoint_of_another_job_is_rejected_and_unchanged(name, message, tmp_path):
    copy_fixture(2, name, path := tmp_path / "run.json")
    original_content = path.read_bytes()
    with pytest.raises(ValueError, match=message):
        RUNS[2]["bits"](3, path)
    assert path.read_bytes() == original_content


@pytest.mark.filterwarnings("ignore:.*cannot be verified")
def test_estimator_restarts_search_whose_genomes_have_another_length(tmp_path):
    copy_fixture(2, "HybridGARegressor", path := tmp_path / "run.json")
    X, y, fit_estimator = (CASES[2][name] for name in ("X", "Y", "fit_estimator"))
    with pytest.warns(UserWarning, match="restarts"):
        assert fit_estimator("HybridGARegressor", {"hidden": 5}, X, y, 1, path).generation == 1
