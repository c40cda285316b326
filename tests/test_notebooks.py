import re
from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

NOTEBOOKS = sorted((Path(__file__).parents[1] / "notebooks").glob("*.ipynb"))
parametrize_by_notebook = pytest.mark.parametrize("path", NOTEBOOKS, ids=lambda path: path.stem)


def list_outputs(notebook):
    return [output for cell in notebook.cells for output in cell.get("outputs", [])]


def check_outputs(notebook):
    outputs = list_outputs(notebook)
    assert any("image/png" in output.get("data", {}) for output in outputs)
    assert not [item for item in outputs if "ename" in item or item.get("name") == "stderr"]


@pytest.fixture
def execute_notebook(tmp_path, monkeypatch):
    # The kernel must select its inline backend, or it would output no images.
    monkeypatch.delenv("MPLBACKEND", raising=False)
    return lambda notebook: NotebookClient(notebook, timeout=600).execute(cwd=tmp_path)


@parametrize_by_notebook
def test_notebook_runs_without_warnings(path, execute_notebook):
    check_outputs(execute_notebook(nbformat.read(path, as_version=4)))


@parametrize_by_notebook
def test_notebook_is_stored_with_outputs_and_without_local_paths(path):
    notebook = nbformat.read(path, as_version=4)
    check_outputs(notebook)
    counts = [cell.execution_count for cell in notebook.cells if cell.cell_type == "code"]
    assert counts == list(range(1, len(counts) + 1))
    assert not re.search(r"site-packages|[\s\"'](/home|/tmp|/Users)/", path.read_text("utf-8"))


def test_progress_bar_is_widget_in_notebook(execute_notebook):
    cell = nbformat.v4.new_code_cell(
        "from deap_nn import evolve, hybrid, problems\n"
        "run = evolve(hybrid.toolbox(*problems.xor(), random_state=0), verbose=True)"
    )
    outputs = list_outputs(execute_notebook(nbformat.v4.new_notebook(cells=[cell])))
    assert any("application/vnd.jupyter.widget-view+json" in o.get("data", {}) for o in outputs)
