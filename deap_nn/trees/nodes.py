"""Trees and their primitive set."""

import random
import re
import sys
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import Any, Self
from weakref import WeakKeyDictionary

import numpy as np
from deap import base, gp

from deap_nn.evolution.individuals import FitnessMin, copy_attributes
from deap_nn.support.checks import check_choice, check_int
from deap_nn.trees.functions import ARITIES, FUNCTIONS
from deap_nn.trees.interpreter import CONSTANT, FIRST_INPUT
from deap_nn.trees.programs import CODES, Programs, Token, UserFunction
from deap_nn.trees.variation_kernels import Grammar

Node = Any

# The interpreter reserves 4 KB for each node of the largest tree.
MAX_TREE_SIZE = 100_000
# `gp.compile`, printing and export recurse through a tree.
MAX_TREE_HEIGHT = 200

# DEAP draws terminals uniformly, so in a large pool constants would be rare.
_CONSTANT_PROBABILITY = 0.2


class Tree(gp.PrimitiveTree):
    """A `gp.PrimitiveTree` with a fitness, which pickles and copies quickly."""

    def __init__(self, content: Iterable[Node], fitness: type[base.Fitness] = FitnessMin) -> None:
        super().__init__(content)
        self.fitness = fitness()

    @classmethod
    def from_string(cls, string: str, pset: gp.PrimitiveSet) -> Self:
        """Return the tree that `str(tree)` wrote, with the fitness of the set's toolbox.

        Unlike DEAP's method, this evaluates no text, and its constants can mutate.
        """
        return cls(parse_tree(string, pset), getattr(pset, "fitness", FitnessMin))

    def __deepcopy__(self, memo: dict[int, Any] | None) -> Self:
        copy = list.__new__(type(self))
        copy.extend(self)
        copy.fitness = self.fitness.__deepcopy__(memo)
        if len(self.__dict__) > 1:
            copy_attributes(self, copy, memo)
        return copy


def _draw_global_constant() -> float:
    """Draw a constant for DEAP's operators. This package's operators use the toolbox's `rng`."""
    return random.uniform(-1, 1)


# One class for all sets, since DEAP never releases an ephemeral class.
Constant = gp.MetaEphemeral("constant", _draw_global_constant)


def create_constant(value: float) -> Node:
    node = object.__new__(Constant)
    node.value = float(value)
    return node


def primitive_set(n_networks: int, functions: Sequence[str] = tuple(FUNCTIONS)) -> gp.PrimitiveSet:
    """Return a set with the terminals n0, n1, ..., an ephemeral constant, and `functions`."""
    pset = create_function_set(check_int("n_networks", n_networks), functions, "n")
    pset.mapping[Constant.name] = Constant
    pset.addEphemeralConstant(Constant.name, _draw_global_constant)
    # Blends need add and mul, even if `functions` excludes them from evolution.
    pset.context = {"add": FUNCTIONS["add"], "mul": FUNCTIONS["mul"]} | pset.context
    return pset


def create_function_set(n_inputs: int, functions: Sequence[str], prefix: str) -> gp.PrimitiveSet:
    """Return a primitive set with the named `functions` and `n_inputs` numbered terminals."""
    if isinstance(functions, str) or not len(functions):
        raise ValueError(f"functions must list some of {tuple(FUNCTIONS)}; got {functions!r}.")
    pset = gp.PrimitiveSet("formula", n_inputs, prefix=prefix)
    for name in dict.fromkeys(functions):
        pset.addPrimitive(
            FUNCTIONS[check_choice("each of functions", name, FUNCTIONS)], ARITIES[name]
        )
    return pset


@dataclass(frozen=True)
class Limits:
    """The largest trees allowed: `size` nodes, and `height` levels below the root."""

    size: int | None = None
    height: int | None = None

    @cached_property
    def bounds(self) -> tuple[int, int]:
        """The size and the height, with `sys.maxsize` in place of None."""
        size, height = (sys.maxsize if x is None else int(x) for x in (self.size, self.height))
        return size, height

    def allow(self, tree: gp.PrimitiveTree) -> bool:
        if self.size is not None and len(tree) > self.size:
            return False
        return self.height is None or len(tree) <= self.height or tree.height <= self.height


class PrimitiveTable:
    """A snapshot of a primitive set, which converts between nodes, tokens and arrays."""

    def __init__(self, pset: gp.PrimitiveSet) -> None:
        self._state = [collection.copy() for collection in _get_state(pset)]
        self._functions, self._terminals, self._context = self._state
        self._mapping = pset.mapping
        # `renameArguments` changes a terminal's value, but not its name.
        self.inputs = [pset.mapping[argument] for argument in pset.arguments]
        self.indices = {node.name: index for index, node in enumerate(self.inputs)}
        self.user_functions = {
            node.name: UserFunction(pset.context[node.name], node.arity)
            for node in self._functions
            if pset.context[node.name] is not FUNCTIONS.get(node.name)
        }

    @staticmethod
    def from_pset(pset: gp.PrimitiveSet) -> PrimitiveTable:
        """Return the cached snapshot of `pset`, which is rebuilt whenever `pset` has changed."""
        cached = _TABLES_BY_PSET.get(pset)
        if cached is None or cached._state != _get_state(pset):
            cached = _TABLES_BY_PSET[pset] = PrimitiveTable(pset)
        return cached

    def to_tokens(self, tree: Sequence[Node]) -> tuple[Token, ...]:
        return tuple(
            self._to_function_token(node) if node.arity else self._to_leaf_token(node)
            for node in tree
        )

    def _to_function_token(self, node: Node) -> Token:
        if node.name not in FUNCTIONS and node.name not in self.user_functions:
            raise _create_unknown_node_error(node.name)
        return node.name

    def _to_leaf_token(self, node: Node) -> Token:
        if node.name in self.indices:
            return self.indices[node.name]
        if isinstance(node.value, str) and node.value not in self._context:
            raise _create_unknown_node_error(node.value)
        return float(self._context[node.value] if isinstance(node.value, str) else node.value)

    def to_nodes(self, tokens: Sequence[Token]) -> list[Node]:
        return [self._to_node(token) for token in tokens]

    def _to_node(self, token: Token) -> Node:
        if isinstance(token, str):
            return self._mapping.get(token) or gp.Primitive(
                token, [object] * ARITIES[token], object
            )
        return create_constant(token) if isinstance(token, float) else self.inputs[token]

    @cached_property
    def user_terminals(self) -> list[Node]:
        """The terminals that the user has added. An ephemeral one is a class."""
        # Compare names, since DEAP recreates `Constant` when it unpickles a primitive set.
        return [
            x for x in self._terminals if x.name not in self.indices and x.name != Constant.name
        ]

    @cached_property
    def symbols(self) -> list[Node]:
        """The node for each code."""
        built_in = self.to_nodes(list(FUNCTIONS))
        user_defined = self.to_nodes(list(self.user_functions))
        return [*built_in, Constant, *self.inputs, *user_defined, *self.user_terminals]

    @cached_property
    def _codes(self) -> dict[str, int]:
        """The codes of all nodes except `user_terminals`, by name."""
        names = [*self.indices, *self.user_functions]
        return CODES | {Constant.name: CONSTANT} | {x: FIRST_INPUT + i for i, x in enumerate(names)}

    @cached_property
    def grammar(self) -> Grammar:
        """The distribution of new nodes."""
        if not (self._functions and self._terminals):
            raise ValueError("pset must have at least one primitive and one terminal.")
        first_terminal_code = len(self.symbols) - len(self.user_terminals)
        codes = self._codes | {
            x.name: first_terminal_code + i for i, x in enumerate(self.user_terminals)
        }
        arities = np.zeros(len(self.symbols), np.int64)
        arities[:CONSTANT] = list(ARITIES.values())
        arities[first_terminal_code - len(self.user_functions) : first_terminal_code] = [
            function.arity for function in self.user_functions.values()
        ]
        return Grammar(
            arities,
            np.array([codes[node.name] for node in self._functions], np.int64),
            np.array([codes[node.name] for node in self._terminals], np.int64),
            _CONSTANT_PROBABILITY if Constant.name in self._mapping else 0.0,
            codes["add"],
            codes["mul"],
            CONSTANT,
        )

    @cached_property
    def max_arity(self) -> int:
        return int(self.grammar.arities.max())

    def has_same_codes(self, other: PrimitiveTable) -> bool:
        """Return whether `other` assigns the same codes, as a worker's copy does."""
        return self is other or self._codes == other._codes

    def encode(self, trees: Sequence[Sequence[Node]]) -> Programs | None:
        """Return `trees` as arrays, or None if one has a user-defined terminal."""
        nodes, codes_by_name = list(chain.from_iterable(trees)), self._codes
        try:
            codes = np.fromiter([codes_by_name[node.name] for node in nodes], np.int64, len(nodes))
        except KeyError:
            return None
        values, indices = np.zeros(len(nodes)), (codes == CONSTANT).nonzero()[0]
        values[indices] = [nodes[index].value for index in indices.tolist()]
        programs = Programs.from_sizes(codes, values, list(map(len, trees)))
        programs.check_syntax(len(self.inputs), self.user_functions)
        return programs

    def decode(self, programs: Programs, opaque_nodes: Sequence[Node] = ()) -> list[list[Node]]:
        """Return each tree's nodes. With a negative code, the value indexes `opaque_nodes`."""
        symbols = self.symbols
        nodes = [
            opaque_nodes[int(value)]
            if code < 0
            else create_constant(value)
            if code == CONSTANT
            else symbols[code]
            for code, value in zip(programs.codes.tolist(), programs.values.tolist(), strict=True)
        ]
        if self.user_terminals:
            nodes = [node() if isinstance(node, gp.MetaEphemeral) else node for node in nodes]
        return [nodes[start:stop] for start, stop in programs.spans.tolist()]


_TABLES_BY_PSET: WeakKeyDictionary[gp.PrimitiveSet, PrimitiveTable] = WeakKeyDictionary()


def _create_unknown_node_error(name: str) -> ValueError:
    return ValueError(f"A tree contains {name!r}, which is not in the toolbox's pset.")


def _get_state(pset: gp.PrimitiveSet) -> list[Any]:
    return [pset.primitives[pset.ret], pset.terminals[pset.ret], pset.context]


def parse_tree(text: str, pset: gp.PrimitiveSet) -> list[Node]:
    """Return the nodes of a tree that is written as calls, such as "mul(0.5, add(n0, n1))"."""
    arities = {name: ARITIES[name] for name in ("add", "mul") if name in pset.context}
    blend_nodes = {name: gp.Primitive(name, [object] * n, object) for name, n in arities.items()}
    nodes_by_name = blend_nodes | {
        name: node for name, node in pset.mapping.items() if name != Constant.name
    }
    nodes = [
        _parse_node(name.strip(), nodes_by_name)
        for name in re.split(r"[(),]", text)
        if name.strip()
    ]
    missing_counts = 1 + np.cumsum([node.arity - 1 for node in nodes])
    is_complete = nodes and not missing_counts[-1] and missing_counts[:-1].all()
    punctuation = _find_punctuation(text)
    if not is_complete or _find_punctuation(str(gp.PrimitiveTree(nodes))) != punctuation:
        raise ValueError(f"A tree must give each function all its arguments; got {text!r}.")
    return nodes


def _parse_node(name: str, nodes_by_name: dict[str, Node]) -> Node:
    if name in nodes_by_name:
        return nodes_by_name[name]
    if not re.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d{1,2})?", name):
        raise ValueError(
            f"A tree may contain numbers and {', '.join(nodes_by_name)}; got {name!r}."
        )
    return create_constant(float(name))


def _find_punctuation(text: str) -> list[str]:
    return re.findall(r"[(),]", text)
