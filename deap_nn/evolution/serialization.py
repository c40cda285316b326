"""Conversion of individuals and other values to the plain data of a checkpoint, and back.

Decoding imports nothing and calls no constructor that a file names. A class or function name is
resolved among the values that the resuming program has already built.
"""

import array
import copy
import sys
from collections import OrderedDict, defaultdict, deque
from collections.abc import Iterable
from dataclasses import is_dataclass
from datetime import date, datetime
from decimal import Decimal
from enum import Enum
from fractions import Fraction
from functools import reduce
from itertools import chain
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
from deap import base, gp, tools

from deap_nn.evolution.batching import get_innermost_function
from deap_nn.evolution.individuals import Genome, Individual, is_individual, replace_contents
from deap_nn.support.json_envelope import check_condition

_KIND, _TUPLE, _PAIRS = "deap_nn kind", "deap_nn tuple", "deap_nn pairs"
# A dict with such a key would be read as a tuple, a list of pairs or an array.
_RESERVED_KEYS = (_TUPLE, _PAIRS, "base64")
_JSON_SCALARS = frozenset({type(None), bool, int, float, str})
# For each type that is stored as text: its kind, its formatter and its parser.
_TEXT_CODECS: dict[type, tuple[str, Any, Any]] = {
    bytes: ("bytes", bytes.hex, bytes.fromhex),
    complex: ("complex", str, complex),
    Fraction: ("fraction", str, Fraction),
    Decimal: ("decimal", str, Decimal),
    type(Path()): ("path", str, Path),
    date: ("date", date.isoformat, date.fromisoformat),
    datetime: ("datetime", datetime.isoformat, datetime.fromisoformat),
}
_TEXT_PARSERS = {kind: parse for kind, _, parse in _TEXT_CODECS.values()}
# The types whose subclasses are rebuilt from their contents. A subclass precedes its base class.
_BASE_TYPES: tuple[type, ...] = (
    *(gp.PrimitiveTree, Genome, np.ndarray, array.array, deque, defaultdict, OrderedDict),
    *(dict, list, set, bytearray, tuple, frozenset, str, int, float),
)
# The attribute that the constructor of such a type needs besides the contents.
_CONSTRUCTOR_OPTIONS: dict[type, str] = {
    array.array: "typecode",
    deque: "maxlen",
    defaultdict: "default_factory",
}
PLAIN_TYPES = (*_BASE_TYPES, *_TEXT_CODECS, np.generic, type(None))
"""The types of the toolbox attributes that a checkpoint saves without `toolbox.checkpointed`."""


def pack_containers(value: Any) -> Any:
    """Return `value` with its tuples and non-string dict keys in a form that JSON preserves."""
    if isinstance(value, list | tuple):
        items = value if _are_json_scalars(value) else list(map(pack_containers, value))
        return items if isinstance(value, list) else {_TUPLE: list(items)}
    if not isinstance(value, dict):
        return value
    if all(type(key) is str for key in value) and value.keys().isdisjoint(_RESERVED_KEYS):
        return {key: pack_containers(item) for key, item in value.items()}
    return {_PAIRS: [[pack_containers(key), pack_containers(item)] for key, item in value.items()]}


def unpack_containers(value: Any) -> Any:
    """Invert `pack_containers`."""
    if isinstance(value, list):
        return value if _are_json_scalars(value) else list(map(unpack_containers, value))
    if not isinstance(value, dict):
        return value
    if _TUPLE in value:
        return tuple(unpack_containers(value[_TUPLE]))
    if _PAIRS in value:
        return dict(unpack_containers(value[_PAIRS]))
    return {key: unpack_containers(item) for key, item in value.items()}


class Encoder:
    """Copies values to plain data: scalars, lists, tuples, dicts and numeric arrays.

    Attributes
    ----------
    prototypes : dict
        The first encoded instance of each class, by class name.
    references : dict
        The encoded functions, classes and other references, by name. None marks an ambiguous name.
    """

    def __init__(self, toolbox: base.Toolbox, allow_objects: bool = True) -> None:
        self.toolbox, self.allow_objects = toolbox, allow_objects
        self.prototypes: dict[str, Any] = {}
        self.references: dict[str, Any] = {cls.__name__: cls for cls in _BASE_TYPES}
        self._ancestor_ids: set[int] = set()

    def encode(self, value: Any, is_stateful: bool = False) -> Any:
        """Return `value` as plain data, or raise TypeError if it has no such form.

        Only the name of a callable object is stored, unless `is_stateful`.
        """
        cls = type(value)
        if cls in _JSON_SCALARS:
            return value
        if cls is list and value and all(type(item) is np.float64 for item in value):
            return _add_tag("scalars", np.array(value))  # The genes that `deap.cma` generates.
        if cls in (list, tuple):
            return cls(value if _are_json_scalars(value) else map(self.encode, value))
        if cls is dict:
            if _KIND not in value and _are_json_scalars(value):
                return {key: self.encode(item) for key, item in value.items()}
            return _add_tag("dict", self.encode(list(value.items())))
        if cls is np.ndarray:
            return self._encode_array(value)
        if isinstance(value, np.generic):
            return _add_tag("scalar", self._encode_array(np.asarray(value)))
        if cls is range:
            return _add_tag("range", [value.start, value.stop, value.step])
        if cls in _TEXT_CODECS:
            kind, format_text, _ = _TEXT_CODECS[cls]
            return _add_tag(kind, format_text(value))
        if isinstance(value, np.random.Generator):
            return _add_tag("generator", value.bit_generator.state)
        if isinstance(value, Enum):
            record = {"class": self._register_class(value), "value": self.encode(value.value)}
            return _add_tag("enum", record)
        if not (self.allow_objects or isinstance(value, PLAIN_TYPES) or is_individual(value)):
            raise TypeError(f"A {cls.__name__} is not plain data.")
        if (_is_reference(value) and not is_stateful) or id(value) in self._ancestor_ids:
            name = _get_name(value)
            if self.references.setdefault(name, value) is not value:
                self.references[name] = None
            return _add_tag("reference", name)
        self._ancestor_ids.add(id(value))
        try:
            if is_individual(value):
                return _add_tag("individual", self.encode_individual(value))
            return _add_tag("instance", self._encode_record(value, "contents"))
        finally:
            self._ancestor_ids.discard(id(value))

    def encode_individual(self, individual: Individual) -> dict[str, Any]:
        return self._encode_record(individual, "genes") | {
            "fitness_class": self._register_class(individual.fitness),
            "fitness": self.encode(vars(individual.fitness)),
        }

    def encode_logbook(self, logbook: tools.Logbook, row_count: int) -> dict[str, Any]:
        """Return the first `row_count` rows of `logbook` and of its chapters."""
        chapters = logbook.chapters.items()
        return {
            "records": [self.encode(dict(row)) for row in logbook[:row_count]],
            "chapters": {name: self.encode_logbook(rows, row_count) for name, rows in chapters},
        }

    def _register_class(self, value: Any) -> str:
        name = f"{type(value).__module__}:{type(value).__qualname__}"
        self.prototypes.setdefault(name, value)
        return name

    def _encode_record(self, value: Any, contents_key: str) -> dict[str, Any]:
        record: dict[str, Any] = {"class": self._register_class(value)}
        if base_type := _get_base_type(type(value)):
            record[contents_key] = self._encode_contents(value, base_type)
            if option := _CONSTRUCTOR_OPTIONS.get(base_type):
                record["option"] = self.encode(getattr(value, option))
            state = getattr(value, "__dict__", {})
        else:
            try:
                value.__reduce_ex__(4)  # Raises for an object whose state is in native code.
            except TypeError as error:
                raise TypeError(
                    f"A checkpoint cannot store a {type(value).__name__}: {value!r:.80}. Define "
                    "__getstate__ and __setstate__ on the object that contains it."
                ) from error
            state = value.__getstate__() or {}
            if isinstance(state, tuple) and not hasattr(value, "__setstate__"):
                state = (state[0] or {}) | state[1]  # The `__dict__` and the `__slots__`.
            if not (state or hasattr(value, "__dict__")):
                raise TypeError(f"A checkpoint cannot store a {type(value).__name__}: {value!r}.")
        if isinstance(state, dict):
            excluded = ["genes"] if base_type is Genome else []
            excluded += ["fitness"] if contents_key == "genes" else []
            state = {name: item for name, item in state.items() if name not in excluded}
        return record | {"attributes": self.encode(state)}

    def _encode_contents(self, value: Any, base_type: Any) -> Any:
        if base_type is gp.PrimitiveTree:
            if not hasattr(self.toolbox, "pset"):
                raise ValueError("A checkpoint of trees requires toolbox.pset = pset.")
            return list(map(self._encode_node, value))
        if base_type in (Genome, np.ndarray):
            return self._encode_array(np.asarray(value.genes if base_type is Genome else value))
        if issubclass(base_type, dict):
            return self.encode(dict(value))
        return base_type(value) if base_type in _JSON_SCALARS else self.encode(list(value))

    def _encode_array(self, values: np.ndarray) -> Any:
        dtype = values.dtype
        if dtype.kind in "biuf" and dtype.itemsize <= 8 and dtype.isnative:
            return values.copy()
        if dtype.hasobject or dtype.kind == "T":
            elements = self.encode(values.ravel().tolist())
        else:
            elements = np.frombuffer(values.tobytes(), np.uint8)
        descriptor = "T" if dtype.kind == "T" else np.lib.format.dtype_to_descr(dtype)
        return _add_tag("array", {"dtype": descriptor, "shape": values.shape, "elements": elements})

    def _encode_node(self, node: Any) -> list[Any]:
        value = None if isinstance(node, gp.Primitive) else self.encode(node.value)
        return [node.name, node.arity, value, _format_signature(node)]


class Decoder:
    """Rebuilds the values that an `Encoder` has copied.

    Parameters
    ----------
    encoder : Encoder
        One that has encoded the resuming program's initial population and toolbox state.
    template : individual
        It supplies the class of an individual whose record names none that can be resolved.
    infer_classes : bool
        Whether a plain list, dict or array takes the class of the value that it replaces.
    """

    def __init__(self, encoder: Encoder, template: Individual, infer_classes: bool = False) -> None:
        self.template, self.infer_classes = template, infer_classes
        self.prototypes, self.references = encoder.prototypes, encoder.references
        evaluate = get_innermost_function(encoder.toolbox.evaluate)
        self.user_modules = {"__main__", getattr(evaluate, "__module__", None)}
        psets = getattr(encoder.toolbox, "pset", [])
        self.psets = list(psets) if isinstance(psets, Iterable) else [psets]
        self.nodes: dict[tuple[str, str | None], list[Any]] = defaultdict(list)
        self.node_types: dict[str, type] = {"object": object}
        for pset in self.psets:
            for node in chain(*pset.primitives.values(), *pset.terminals.values()):
                self.nodes[node.name, _format_signature(node)].append(node)
            self.nodes |= {(node.name, None): [node] for node in pset.mapping.values()}
            self.node_types |= {cls.__qualname__: cls for cls in pset.terminals}

    def decode(self, data: Any, current: Any = None, in_place: bool = False) -> Any:
        """Return the value of `data`, which replaces `current`.

        With `in_place`, objects in `current` are updated, since registered methods refer to them.
        """
        if isinstance(data, dict) and _KIND in data:
            return self._decode_tagged(data[_KIND], data["data"], current, in_place)
        if isinstance(data, list | tuple):
            value: Any = type(data)(self._decode_items(data, current, in_place))
        elif isinstance(data, dict):
            items = current if isinstance(current, dict) else {}
            value = {key: self.decode(item, items.get(key), in_place) for key, item in data.items()}
        elif isinstance(data, np.ndarray):
            value = data.copy()
        else:
            return data
        is_same_kind = isinstance(current, np.ndarray) == isinstance(value, np.ndarray)
        if self.infer_classes and is_same_kind and _is_container(current):
            return _create_container(type(current), value, _get_option(current))
        return value

    def decode_individual(self, record: dict[str, Any]) -> Individual:
        individual = self._decode_record(record, "genes", self.template, in_place=False)
        fitness_class = self._resolve_class(record.get("fitness_class"), self.template.fitness)
        check_condition(issubclass(fitness_class, base.Fitness), "a fitness has an invalid class")
        individual.fitness = fitness = object.__new__(fitness_class)
        vars(fitness).update(self.decode(record["fitness"]))
        check_condition(
            len(fitness.wvalues) in (0, len(fitness.weights)), "a fitness has a wrong length"
        )
        return individual

    def decode_logbook(self, record: dict[str, Any]) -> tools.Logbook:
        logbook = tools.Logbook()
        logbook.extend(dict(self.decode(row)) for row in record["records"])
        for name, chapter in record["chapters"].items():
            logbook.chapters[name] = self.decode_logbook(chapter)
        return logbook

    def _decode_items(self, data: Any, current: Any, in_place: bool) -> list[Any]:
        if _are_json_scalars(data):
            return list(data)
        items = list(current) if isinstance(current, list | tuple | deque) else []
        extra_items = [copy.deepcopy(items[0]) if items else None for _ in data[len(items) :]]
        pairs = zip(data, items + extra_items, strict=False)
        return [self.decode(item, counterpart, in_place) for item, counterpart in pairs]

    def _decode_tagged(self, kind: str, data: Any, current: Any, in_place: bool) -> Any:
        match kind:
            case "individual":
                return self.decode_individual(data)
            case "instance":
                return self._decode_record(data, "contents", current, in_place)
            case "dict":
                items = list(current.items()) if isinstance(current, dict) else None
                return dict(self._decode_items(data, items, in_place))
            case "range":
                return range(*data)
            case "scalars":
                return list(data)
            case "scalar":
                return self.decode(data)[()]
            case "array":
                dtype, elements = np.lib.format.descr_to_dtype(data["dtype"]), data["elements"]
                if isinstance(elements, np.ndarray):
                    return np.frombuffer(bytearray(elements), dtype).reshape(data["shape"])
                values = np.empty(len(elements), dtype)
                for index, element in enumerate(elements):
                    values[index] = self.decode(element)
                return values.reshape(data["shape"])
            case "enum":
                cls = self._resolve_class(data["class"], current)
                check_condition(issubclass(cls, Enum), f"{data['class']} is not an Enum")
                return cls(self.decode(data["value"]))
            case "generator":
                if not (in_place and isinstance(current, np.random.Generator)):
                    cls = getattr(np.random, data["bit_generator"])
                    check_condition(
                        issubclass(cls, np.random.BitGenerator), "a generator is invalid"
                    )
                    current = np.random.Generator(cls())
                current.bit_generator.state = data
                return current
            case "reference":
                if in_place and current is not None and _get_name(current) == data:
                    return current
                reference = self.references.get(data)
                check_condition(
                    reference is not None, f"{data!r} names no unique value of the toolbox"
                )
                return reference
        return _TEXT_PARSERS[kind](data)

    def _resolve_class(self, name: str | None, current: Any) -> Any:
        """Return the class called `name`, or else that of `current`, as after a renaming."""
        if name in self.prototypes:
            return type(self.prototypes[name])
        module_name, _, class_name = (name or "").partition(":")
        # `vars` avoids a module's `__getattr__`, which may import.
        cls: Any = reduce(
            lambda scope, key: getattr(scope, "__dict__", {}).get(key),
            class_name.split("."),
            sys.modules.get(module_name),
        )
        # A file may select only a class of the user's program or a data class, without a finalizer.
        if isinstance(cls, type) and not hasattr(cls, "__del__"):
            is_data = is_dataclass(cls) or issubclass(cls, (*_BASE_TYPES, base.Fitness, Enum))
            if is_data or module_name in self.user_modules:
                return cls
        check_condition(current is not None, f"the toolbox creates no instance of the class {name}")
        return type(current)

    def _decode_record(self, record: Any, contents_key: str, current: Any, in_place: bool) -> Any:
        cls = self._resolve_class(record.get("class"), current)
        if type(current) is not cls:
            current, in_place = self.prototypes.get(record.get("class")), False
        if base_type := _get_base_type(cls):
            contents = record[contents_key]
            if base_type is gp.PrimitiveTree:
                contents = self._decode_nodes(contents)
            else:
                contents = self.decode(contents, current, in_place)
            option = _get_option(current)
            option = self.decode(record["option"], option, True) if "option" in record else option
            value = _create_container(cls, contents, option)
            attributes = getattr(current, "__dict__", {})
            for name in filter(lambda name: _is_reference(attributes[name]), attributes):
                setattr(value, name, attributes[name])
        else:
            value = current if in_place else copy.deepcopy(current)
            # The nested objects of a copy belong to that copy, so they are updated in place.
            attributes, in_place = value.__getstate__(), True
            value = object.__new__(cls) if value is None else value
        state = self.decode(record["attributes"], attributes, in_place)
        if not base_type and hasattr(value, "__setstate__"):
            value.__setstate__(state)
        else:
            for name, item in state.items():
                object.__setattr__(value, name, item)
        if not base_type and contents_key in record:
            replace_contents(value, self.decode(record[contents_key]))
        return value

    def _decode_nodes(self, records: list[Any]) -> list[Any]:
        nodes = [self._decode_node(*record) for record in records]
        missing_counts = 1 + np.cumsum([node.arity - 1 for node in nodes])
        is_complete = nodes and missing_counts[:-1].all() and not missing_counts[-1]
        check_condition(is_complete, "a tree has missing or surplus nodes")
        return nodes

    def _decode_node(self, name: str, arity: int, data: Any, signature: str | None = None) -> Any:
        value = self.decode(data)
        for node in self.nodes.get((name, signature), []):
            if isinstance(node, gp.MetaEphemeral):
                constant = object.__new__(node)
                constant.value = value
                return constant
            if arity or not signature or _is_same_constant(node.value, value):
                return node
        type_names = signature.split(",") if signature else ["object"] * (arity + 1)
        return_type, *argument_types = (self.node_types[name] for name in type_names)
        # `gp.compile` evaluates a primitive's name, so a file must not supply an arbitrary one.
        if arity or not signature:
            is_defined = arity and any(name in pset.context for pset in self.psets)
            check_condition(is_defined, f"toolbox.pset lacks {name!r}")
            return gp.Primitive(name, argument_types, return_type)
        terminal = gp.Terminal(value, False, return_type)
        terminal.name = name
        return terminal


def _create_container(cls: type, contents: Any, option: Any) -> Any:
    """Return an instance of `cls` without calling its constructor, whose signature is unknown."""
    base_type: Any = _get_base_type(cls)
    if base_type is np.ndarray:
        return np.asarray(contents).view(cls)
    if base_type is array.array:
        return base_type.__new__(cls, option, list(contents))
    if base_type in (tuple, frozenset, str, int, float):
        return base_type.__new__(cls, contents)
    container = base_type.__new__(cls)
    if base_type is Genome:
        container.genes = np.asarray(contents)
    elif base_type is deque:
        base_type.__init__(container, contents, option)
    elif base_type is defaultdict:
        base_type.__init__(container, option, contents)
    else:
        base_type.__init__(container, contents)
    return container


def _add_tag(kind: str, data: Any) -> dict[str, Any]:
    return {_KIND: kind, "data": data}


def _are_json_scalars(items: Iterable[Any]) -> bool:
    return _JSON_SCALARS.issuperset(map(type, items))


def _get_base_type(cls: type) -> type | None:
    return next((base_type for base_type in _BASE_TYPES if issubclass(cls, base_type)), None)


def _get_option(container: Any) -> Any:
    name = _CONSTRUCTOR_OPTIONS.get(_get_base_type(type(container)) or object)
    return getattr(container, name) if name else None


def _is_container(value: Any) -> bool:
    is_scalar_or_genome = isinstance(value, str | int | float | Genome)
    return isinstance(value, _BASE_TYPES) and not (is_scalar_or_genome or is_individual(value))


def _is_reference(value: Any) -> bool:
    """Return whether `value` is code, which the resuming program rebuilds."""
    is_code = callable(value) or isinstance(value, base.Toolbox | gp.PrimitiveSetTyped | ModuleType)
    return is_code and not is_individual(value)


def _is_same_constant(first: Any, second: Any) -> bool:
    return type(first) is type(second) and repr(first) == repr(second)


def _get_name(value: Any) -> str:
    return getattr(value, "__qualname__", None) or getattr(value, "__name__", type(value).__name__)


def _format_signature(node: Any) -> str:
    """Return the names of a node's return and argument types, which distinguish overloads."""
    return ",".join(cls.__qualname__ for cls in (node.ret, *getattr(node, "args", ())))
