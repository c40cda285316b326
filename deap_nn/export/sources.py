"""Extraction of function source code, so that an exported file runs the package's tested code."""

import ast
import builtins
import importlib
import inspect
import math
import operator
import textwrap
from collections.abc import Callable, Iterable
from functools import cache
from typing import Any

import numpy as np

from deap_nn.export.graph import CustomFunction


@cache
def build_standalone_source(*functions: tuple[str, str]) -> str:
    """Return code that defines each (module, name) and its dependencies, without deap_nn."""
    imports: set[str] = set()
    definitions: dict[str, None] = {}
    for module, name in functions:
        _collect_statements(module, [name], imports, definitions)
    import_lines = sorted(
        imports, key=lambda line: ("numpy" in line, line.startswith("from"), line)
    )
    return "\n\n\n".join(["\n".join(import_lines), *definitions])


def _collect_statements(
    module: str, names: Iterable[str], imports: set[str], definitions: dict[str, None]
) -> None:
    """Add the statements that bind `names` to `imports` and `definitions`, dependencies first."""
    lines, bindings = _parse_bindings(module)
    for name in filter(bindings.__contains__, names):
        node = bindings[name]
        if isinstance(node, ast.Import):
            imports.add(ast.unparse(node))
        elif isinstance(node, ast.ImportFrom) and (node.module or "").startswith("deap_nn."):
            _collect_statements(str(node.module), [name], imports, definitions)
        elif isinstance(node, ast.ImportFrom):
            imports.add(f"from {node.module} import {name}")
        elif (text := "\n".join(lines[node.lineno - 1 : node.end_lineno])) not in definitions:
            used_names = [child.id for child in ast.walk(node) if isinstance(child, ast.Name)]
            _collect_statements(
                module, [other for other in used_names if other != name], imports, definitions
            )
            definitions[text] = None


@cache
def _parse_bindings(module: str) -> tuple[list[str], dict[str, ast.stmt]]:
    """Return a module's lines, and the top-level statement that binds each of its names."""
    source = inspect.getsource(importlib.import_module(module))
    bindings: dict[str, ast.stmt] = {}
    for node in ast.parse(source).body:
        if isinstance(node, ast.Import | ast.ImportFrom):
            bindings |= {alias.asname or alias.name: node for alias in node.names}
        elif isinstance(node, ast.FunctionDef | ast.ClassDef):
            bindings[node.name] = node
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            target = node.targets[0] if isinstance(node, ast.Assign) else node.target
            bindings[ast.unparse(target)] = node
    return source.split("\n"), bindings


def build_factory_source(factory_name: str, custom: CustomFunction) -> str:
    """Return a function `factory_name` that defines and returns `custom` in a local scope."""
    function = custom.function
    function_name = getattr(function, "__name__", "")
    for module in (np, math, operator, builtins):
        if getattr(module, function_name, None) is function:
            body = f"from {module.__name__} import {function_name}\n"
            break
    else:
        body = _extract_definition(function)
    if not body:
        raise ValueError(
            f"model calls your {custom}, which cannot be copied. It must be a function "
            "of numpy, math or operator, or an undecorated def in a file or notebook that uses "
            "no global or nonlocal names other than those modules and numbers."
        )
    return f"def {factory_name}():\n" + textwrap.indent(f"{body}return {function_name}", "    ")


def _extract_definition(function: Callable[..., Any]) -> str:
    """Return a `def` preceded by the modules and numbers it uses; "" for other dependencies."""
    try:
        node = ast.parse(textwrap.dedent(inspect.getsource(function))).body[0]
    except OSError, SyntaxError, TypeError:
        return ""
    if not inspect.isfunction(function) or not isinstance(node, ast.FunctionDef):
        return ""
    if node.decorator_list or node.name != function.__name__:
        return ""
    scope = function.__globals__ | dict(inspect.getclosurevars(function).nonlocals)
    used_names = {child.id for child in ast.walk(node) if isinstance(child, ast.Name)}
    lines = []
    for name in sorted((used_names & scope.keys()) - {*function.__code__.co_varnames, node.name}):
        value = scope[name]
        if inspect.ismodule(value) and value.__name__ in ("numpy", "math", "operator"):
            lines.append(f"import {value.__name__} as {name}")
        elif isinstance(value, int | float):
            lines.append(f"{name} = {float(value) if isinstance(value, float) else value}")
        else:
            return ""
    return "\n".join([*lines, ast.unparse(node), ""])
