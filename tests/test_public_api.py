"""The `__all__` of each public module, the API reference and the manual's imports agree."""

import ast
import inspect
import json
import re
from importlib import import_module
from itertools import pairwise
from pathlib import Path

import pytest

import deap_nn

ROOT = Path(__file__).parents[1]
PUBLIC_MODULES = re.findall(r"^::: (\S+)", (ROOT / "docs/api.md").read_text("utf-8"), re.M)


def list_documented_imports():
    """Return a (module, name) pair for each `from deap_nn... import` in the docs and notebooks."""
    texts = [path.read_text("utf-8") for path in [ROOT / "README.md", *ROOT.glob("docs/**/*.md")]]
    samples = [code for text in texts for code in re.findall(r"(?ms)^```python\n(.*?)^```", text)]
    for path in ROOT.glob("notebooks/*.ipynb"):
        samples += ["".join(cell["source"]) for cell in json.loads(path.read_bytes())["cells"]]
    statements = re.findall(r"from deap_nn[\w.]* import (?:\([^)]*\)|[\w, ]+)", "\n".join(samples))
    nodes = [ast.parse(statement).body[0] for statement in statements]
    return {(node.module, alias.name) for node in nodes for alias in node.names}


def list_exports(module_name):
    module = import_module(module_name)
    return [(name, getattr(module, name)) for name in module.__all__]


@pytest.fixture(scope="module")
def documented_constants():
    """The names of the module-level variables and type aliases that a docstring follows."""
    names = set()
    for path in ROOT.glob("deap_nn/**/*.py"):
        for statement, following in pairwise(ast.parse(path.read_bytes()).body):
            match following:
                case ast.Expr(ast.Constant(str())):
                    names.add(re.match(r"(?:type )?(\w+)", ast.unparse(statement))[1])
    return names


def test_docs_import_only_exported_names_from_public_modules():
    imports = list_documented_imports()
    assert ("deap_nn", "evolve") in imports
    violations = {
        f"{module}.{name}"
        for module, name in imports
        if module not in PUBLIC_MODULES or name not in import_module(module).__all__
    }
    assert not violations


def test_every_exported_name_is_in_api_reference():
    referenced_ids = {id(value) for module in PUBLIC_MODULES for _, value in list_exports(module)}
    packages = [f"deap_nn.{path.parent.name}" for path in ROOT.glob("deap_nn/*/__init__.py")]
    violations = {
        f"{package}.{name}"
        for package in packages
        if hasattr(import_module(package), "__all__")
        for name, value in list_exports(package)
        if id(value) not in referenced_ids
    }
    assert not violations


def test_every_exported_submodule_has_section_in_api_reference():
    modules = {value.__name__ for _, value in list_exports("deap_nn") if inspect.ismodule(value)}
    assert deap_nn.export.__name__ in modules
    assert modules <= set(PUBLIC_MODULES)


@pytest.mark.parametrize("module", PUBLIC_MODULES)
def test_every_exported_name_has_docstring(module, documented_constants):
    violations = set()
    for name, value in list_exports(module):
        # An instance such as a tuple inherits its class's docstring, which does not count.
        docstring = value.__doc__ if value.__doc__ != type(value).__doc__ else None
        # A dataclass or NamedTuple without a docstring gets its signature as one.
        is_missing = not docstring or docstring.startswith(f"{name}(")
        if is_missing and name not in documented_constants:
            violations.add(f"{module}.{name}")
    assert not violations


@pytest.mark.parametrize("module", PUBLIC_MODULES)
def test_signature_of_every_public_function_can_be_inspected(module):
    """`inspect.signature` raises NameError if an annotation is imported only for type checking."""
    violations = set()
    for name, value in list_exports(module):
        functions = {name: value}
        if inspect.isclass(value):
            members = inspect.getmembers(value, callable)
            functions = {f"{name}.{key}": member for key, member in members}
        for qualified_name, function in functions.items():
            if (getattr(function, "__module__", "") or "").startswith("deap_nn"):
                try:
                    inspect.signature(function)
                except NameError:
                    violations.add(f"{module}.{qualified_name}")
    assert not violations
