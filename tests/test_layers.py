"""All imports, including those in functions, target lower layers and form no cycle."""

import ast
import subprocess
import sys
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
# A subpackage may import only those in earlier layers, so those within a layer are independent.
LAYERS = [
    {"support", "migrations"},
    {"problems", "tables"},
    {"networks", "evolution"},
    {"trees", "data"},
    {"hybrid", "structure", "ensemble", "inputs", "control"},
    {"model"},
    {"estimators"},
    {"plot", "storage", "comparison"},
    {"display"},
    {"export"},
]
MODULE_PATHS = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in ROOT.glob("deap_nn/*/**/*.py")
}


def list_imports(module):
    for node in ast.walk(ast.parse(MODULE_PATHS[module].read_text(encoding="utf-8"))):
        if isinstance(node, ast.ImportFrom):
            for alias in node.names:
                submodule = f"{node.module}.{alias.name}"
                yield submodule if submodule in MODULE_PATHS else node.module
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


def get_layer_index(module):
    subpackage = [*module.split("."), None][1]
    return next((i for i, layer in enumerate(LAYERS) if subpackage in layer), len(LAYERS))


@pytest.mark.parametrize("subpackage", sorted({module.split(".")[1] for module in MODULE_PATHS}))
def test_subpackage_imports_only_lower_layers(subpackage):
    package = f"deap_nn.{subpackage}"
    assert get_layer_index(package) < len(LAYERS)
    upward_imports = [
        (module, imported)
        for module in MODULE_PATHS
        if module.split(".")[1] == subpackage
        for imported in list_imports(module)
        if imported.split(".")[0] == "deap_nn" and imported.split(".")[1:2] != [subpackage]
        if get_layer_index(imported) >= get_layer_index(package)
    ]
    assert not upward_imports


def test_modules_have_no_import_cycle():
    graph = {module: set(list_imports(module)) & MODULE_PATHS.keys() for module in MODULE_PATHS}
    assert len(list(TopologicalSorter(graph).static_order())) == len(MODULE_PATHS)


def test_importing_package_loads_no_optional_dependency():
    optional = {"matplotlib", "sympy", "dask", "onnx", "gymnasium"}
    program = f"import sys, deap_nn; print({optional} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "set()"
