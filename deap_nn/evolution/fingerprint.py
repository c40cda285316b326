"""Hashes of data and parameters, with which a checkpoint detects that it belongs to another run."""

import dis
import hashlib
import inspect
import marshal
import random
from collections import deque
from collections.abc import Iterator, Mapping, Set
from contextlib import suppress
from dataclasses import fields, is_dataclass
from functools import cached_property, partial
from pathlib import PurePath
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
from deap import base, gp

from deap_nn.evolution.batching import BatchEvaluator
from deap_nn.evolution.individuals import is_individual

# NumPy draws 128 bits of entropy for an unseeded generator. A larger seed is taken to be such bits.
_MAX_SEED = 2**96
_SCALAR_TYPES = frozenset({type(None), bool, int, float, complex, str, bytes})
_CONTAINER_TYPES = (list, tuple, dict, set, frozenset, deque)
_ITEM_WRITE_OPCODES = frozenset({"STORE_SUBSCR", "DELETE_SUBSCR", "STORE_SLICE"})
_MUTATING_METHODS = frozenset(
    {"add", "append", "appendleft", "clear", "discard", "extend", "insert"}
    | {"pop", "popitem", "popleft", "remove", "setdefault", "update"}
)
# Later versions of `marshal` encode object identity and string interning, which vary by process.
_MARSHAL_VERSION = 2


def compute_fingerprint(*parts: Any) -> str:
    """Return a SHA-256 hash of data and parameters that is the same in every process.

    An object contributes its `fingerprint_parts()` or `identity()`, or else its pickled state. A
    function contributes its name, its default arguments and the arrays that it refers to.
    """
    return _hash_value(parts, {})


def _hash_value(value: Any, cache: dict[int, tuple[Any, str]]) -> str:
    if isinstance(value, np.generic) and value.dtype.kind in "biufSU":
        value = value.item()
    if type(value) in _SCALAR_TYPES:
        return repr(value)
    if id(value) not in cache:
        # The placeholder ends reference cycles. The stored value prevents reuse of its id.
        cache[id(value)] = value, "cycle"
        if isinstance(value, np.ndarray) and not value.dtype.hasobject and not np.ma.isMA(value):
            digest = hashlib.sha256(f"{value.dtype}{value.shape}".encode())
            digest.update(np.ascontiguousarray(value).reshape(-1).view(np.uint8).data)
        else:
            hashes = [_hash_value(part, cache) for part in _get_parts(value)]
            digest = hashlib.sha256(
                repr(sorted(hashes) if isinstance(value, Set) else hashes).encode()
            )
        cache[id(value)] = value, digest.hexdigest()
    return cache[id(value)][1]


def _get_parts(value: Any) -> Any:
    """Return the values that determine the fingerprint of `value`."""
    cls = type(value)
    # The names of this package's classes are omitted, so that renaming one invalidates no file.
    class_name = "" if cls.__module__.startswith("deap_nn.") else cls.__name__
    if isinstance(value, type | ModuleType):
        return [value.__name__]
    if hasattr(cls, "fingerprint_parts"):
        return value.fingerprint_parts()
    if isinstance(value, BatchEvaluator) and (identity := value.identity()) is not None:
        return class_name, identity
    if isinstance(value, list | tuple | Set):
        return value
    if isinstance(value, Mapping):
        return value.items()
    if isinstance(value, partial):
        return value.func, value.args, dict(sorted(value.keywords.items()))
    if inspect.ismethod(value):
        return value.__func__, value.__self__
    if inspect.isfunction(value):
        return _get_function_parts(value)
    if isinstance(value, PurePath):
        return [value.as_posix()]
    if isinstance(value, np.random.Generator):
        return _get_seed_parts(value)
    if isinstance(value, gp.PrimitiveSetTyped):
        return list(value.mapping)
    if isinstance(value, base.Toolbox | random.Random | np.random.RandomState):
        return [class_name]
    if is_dataclass(value):
        return [getattr(value, item.name, None) for item in fields(value) if item.compare]
    if callable(value) and hasattr(value, "__name__"):  # A builtin, ufunc or compiled function.
        return value.__name__, getattr(value, "__wrapped__", None)
    if isinstance(value, np.ndarray):
        return value.shape, value.tolist()
    if hasattr(value, "__array__") and not hasattr(value, "as_py"):
        # The internal layout of a data frame varies between equal frames.
        labels = getattr(value, "column_names", getattr(value, "columns", ()))
        index = getattr(value, "index", None)
        return list(labels), np.asarray(value), index if hasattr(index, "__array__") else None
    return class_name, _get_pickled_state(value)


def _get_function_parts(function: Any) -> Any:
    if str(function.__module__).startswith("deap_nn."):
        return [function.__name__]
    # Containers are left to `compute_variable_fingerprints`, since a run may mutate them.
    names = [name for code in _iter_code(function.__code__) for name in code.co_names]
    variables = {name: function.__globals__.get(name) for name in names}
    arrays = list(filter(_is_array, (variables | _get_closure_variables(function)).values()))
    wrapped = getattr(function, "__wrapped__", None)
    return function.__name__, function.__defaults__, function.__kwdefaults__, arrays, wrapped


def _get_seed_parts(rng: np.random.Generator) -> Any:
    seed = rng.bit_generator.seed_seq
    entropy = getattr(seed, "entropy", None)
    is_unseeded = entropy is None or (isinstance(entropy, int) and entropy > _MAX_SEED)
    return () if is_unseeded else (entropy, getattr(seed, "spawn_key", ()))


def _get_pickled_state(value: Any) -> Any:
    try:
        reduced = value.__reduce_ex__(4)
    except Exception:  # A lock, file or connection refuses with one of several exception types.
        return None
    if isinstance(reduced, str):
        return reduced
    arguments, state = reduced[1], reduced[2] if len(reduced) > 2 else None
    if isinstance(state, dict):
        state = {
            name: state[name]
            for name in sorted(state, key=str)
            if not isinstance(getattr(type(value), str(name), None), cached_property)
        }
    arguments = [argument for argument in arguments if argument is not type(value)]
    return arguments, state, [list(items or ()) for items in reduced[3:5]]


def compute_variable_fingerprints(evaluate: Any) -> dict[str, str]:
    """Return a hash of each container or array that `evaluate` or its helper functions read.

    A key is "function.variable". Scalars are omitted, since they are often flags or counters, and
    so are variables that the functions write to, such as caches.
    """
    variables: dict[str, Any] = {}
    written_ids: set[int] = set()
    literals: set[str] = set()
    for function in _find_functions(evaluate):
        values = _get_variables(function)
        for code in _iter_code(function.__code__):
            written_ids.update(id(values.get(name)) for name in _find_written_names(code))
            literals.update(constant for constant in code.co_consts if type(constant) is str)
        for name, value in values.items():
            key = f"{function.__name__}.{name}"
            while key in variables:  # Lambdas, and the closures of one factory, have equal names.
                key += "'"
            variables[key] = value
    cache: dict[int, tuple[Any, str]] = {}
    return {
        key: _hash_data(data, cache)
        for key, value in variables.items()
        if id(value) not in written_ids and (data := _extract_data(value, literals)) is not None
    }


def _find_functions(evaluate: Any) -> list[FunctionType]:
    """Return the Python functions that `evaluate` consists of, and their helpers, recursively."""
    visited: dict[int, Any] = {}
    functions, pending = [], [evaluate]
    while pending:
        value = pending.pop()
        if id(value) in visited or not callable(value) or isinstance(value, type):
            continue
        visited[id(value)] = value
        pending.append(inspect.getattr_static(value, "__wrapped__", None))
        if isinstance(value, partial):
            pending += [value.func, *value.args, *value.keywords.values()]
        elif inspect.ismethod(value):
            pending.append(value.__func__)
        elif not inspect.isfunction(value):
            pending += [getattr(type(value), name, None) for name in ("__call__", "evaluate_batch")]
        elif not str(value.__module__).startswith("deap_nn."):
            functions.append(value)
            pending += [
                helper
                for name, helper in _get_variables(value).items()
                if name in value.__code__.co_freevars
                or isinstance(helper, partial)
                or (callable(helper) and getattr(helper, "__module__", None) == value.__module__)
            ]
    return functions


def _get_variables(function: FunctionType) -> dict[str, Any]:
    """Return the globals, closure variables and default arguments of `function`, by name."""
    code = function.__code__
    variables = {
        instruction.argval: function.__globals__.get(instruction.argval)
        for nested in _iter_code(code)
        for instruction in dis.get_instructions(nested)
        if instruction.opname == "LOAD_GLOBAL"
    }
    parameters = reversed(code.co_varnames[: code.co_argcount])
    variables.update(zip(parameters, reversed(function.__defaults__ or ()), strict=False))
    return variables | (function.__kwdefaults__ or {}) | _get_closure_variables(function)


def _get_closure_variables(function: FunctionType) -> dict[str, Any]:
    variables = {}
    for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
        with suppress(ValueError):  # The cell is empty.
            variables[name] = cell.cell_contents
    return variables


def _iter_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for nested in filter(inspect.iscode, code.co_consts):
        yield from _iter_code(nested)


def _find_written_names(code: CodeType) -> set[str]:
    """Return the variables that `code` rebinds, assigns items of, or calls a mutating method of.

    Comparing hashes before and after a run would miss a cache that an earlier run has filled.
    """
    names: set[str] = set()
    # `cache[key]` and `cache.append` start at the same source position as the load of `cache`.
    loaded_names: dict[Any, str] = {}
    for instruction in dis.get_instructions(code):
        opcode, argument = instruction.opname, instruction.argval
        start = instruction.positions and instruction.positions[::2]
        if opcode in ("LOAD_GLOBAL", "LOAD_DEREF"):
            loaded_names[start] = argument
        elif opcode in ("STORE_GLOBAL", "STORE_DEREF"):
            names.add(argument)
        elif start in loaded_names and (
            opcode in _ITEM_WRITE_OPCODES
            or (opcode == "LOAD_ATTR" and argument in _MUTATING_METHODS)
        ):
            names.add(loaded_names[start])
    return names


def _extract_data(value: Any, literals: set[str]) -> Any:
    """Return the part of a variable's `value` to verify, or None if there is none."""
    if not isinstance(value, _CONTAINER_TYPES):
        return value if _is_array(value) else None
    if isinstance(value, dict):
        # An entry such as `options["fail_after"]` is equivalent to a scalar variable.
        entries = value.items()
        return {k: v for k, v in entries if not (k in literals and _is_scalar(v))} or None
    is_boxed_scalar = len(value) <= 1 and all(map(_is_scalar, value))
    return None if is_boxed_scalar else value


def _is_scalar(value: Any) -> bool:
    return type(value) in _SCALAR_TYPES or isinstance(value, np.generic)


def _is_array(value: Any) -> bool:
    return hasattr(type(value), "__array__") and not is_individual(value) and not np.isscalar(value)


def _hash_data(value: Any, cache: dict[int, tuple[Any, str]]) -> str:
    """Hash nested containers, arrays and dataclasses. Other objects contribute only their class.

    Those objects, such as simulators and connections, often have state that varies by process.
    """
    if _is_scalar(value) or _is_array(value):
        return _hash_value(value, cache)
    if id(value) not in cache:
        cache[id(value)] = value, "cycle"
        parts: Any
        if isinstance(value, Mapping):
            parts = sorted((_hash_data(k, cache), _hash_data(v, cache)) for k, v in value.items())
        elif isinstance(value, Set):
            parts = sorted(_hash_data(item, cache) for item in value)
        elif isinstance(value, _CONTAINER_TYPES):
            is_flat = _SCALAR_TYPES.issuperset(map(type, value))
            parts = list(value) if is_flat else [_hash_data(item, cache) for item in value]
        elif is_dataclass(type(value)):
            names = [item.name for item in fields(value) if item.compare]
            parts = [_hash_data(getattr(value, name, None), cache) for name in names]
        else:
            parts = type(value).__name__
        cache[id(value)] = value, hashlib.sha256(marshal.dumps(parts, _MARSHAL_VERSION)).hexdigest()
    return cache[id(value)][1]
