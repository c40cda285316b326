"""A checkpoint restores individuals exactly, and reading one runs no code."""

import array
import enum
import operator
import pickle
import threading
from collections import Counter, defaultdict, deque
from dataclasses import dataclass
from decimal import Decimal
from fractions import Fraction
from typing import NamedTuple

import numpy as np
import pytest
from deap import base, gp

from deap_nn import evolve
from deap_nn.evolution import FitnessMax, FitnessMin, Genome
from deap_nn.support.json_envelope import read_document, write_document


class Color(enum.Enum):
    RED = 1


class Pair(NamedTuple):
    first: int
    second: float


@dataclass(frozen=True, slots=True)
class Layer:
    width: int


class Neuron:
    def __init__(self, bias):
        self.bias = bias

    def __repr__(self):
        return f"Neuron({self.bias})"


class ListIndividual(list):
    def __init__(self, genes):
        super().__init__(genes)
        self.fitness = FitnessMin()


class Condition:
    """The Boolean type of a typed primitive set."""


@pytest.fixture
def restore_population(tmp_path):
    """Return a function that saves a population, and loads it into a run of `initial` ones."""

    def restore(population, initial=None, pset=None, edit_record=None):
        toolbox, path = base.Toolbox(), tmp_path / "run.json"
        toolbox.register("evaluate", lambda individual: (0.0,))
        toolbox.register("vary", list)
        if pset is not None:
            toolbox.pset = pset
        evolve(toolbox, generations=0, population=population, checkpoint=path)
        if edit_record:
            content = read_document(path, "checkpoint")
            edit_record(content["sections"]["run"]["state"]["population"][0])
            write_document(path, "checkpoint", content)
        options = {"population": initial or population, "checkpoint": path}
        return evolve(toolbox, generations=0, **options).population

    return restore


GENES = [
    *(None, True, 2**70, float("inf"), "text", b"\x00\xff", bytearray(b"a"), 1 + 2j),
    *(Fraction(1, 3), Decimal("0.10"), np.float32(0.1), np.int8(3), np.str_("a"), Color.RED),
    *(Pair(1, 2.0), Layer(3), Neuron(0.5), (1, [2, (3,)])),
    *({3: "a", (4, 5): None}, {"deap_nn kind": "set"}),
    *({1}, frozenset({2}), deque([1], 3), Counter("aab"), defaultdict(list, a=[1]), range(1, 9, 2)),
    *(array.array("f", [0.5]), np.array([1j]), np.array(["ab"]), np.array([None, (1,)], object)),
    *(np.zeros((0, 2)), np.array(["2020-01-01"], "M8[D]"), np.ones(2, "i2,f4"), np.ones(1, ">f8")),
    [np.float64(0.1), np.float64(2)],
    {"dtype": 1, "stored": 2, "shape": 3, "base64": 4},
]


@pytest.mark.parametrize("gene", GENES, ids=lambda gene: type(gene).__name__)
def test_gene_is_restored_with_its_type(gene, restore_population):
    [[actual]] = restore_population([ListIndividual([gene])], [ListIndividual([0])])
    assert (type(actual), repr(actual)) == (type(gene), repr(gene))


def test_mixed_classes_dtypes_and_lengths_are_restored(restore_population, create_individual_class):
    array_class = create_individual_class(np.ndarray, (-1.0,))
    population = [
        *(array_class([0, 0]), array_class([0.5, 1.5, 2.5]), Genome(np.ones(4, np.uint8))),
        *(Genome([0.25], FitnessMax), ListIndividual([1, 2.0, operator.add])),
    ]
    for actual, expected in zip(restore_population(population), population, strict=True):
        assert (type(actual), type(actual.fitness)) == (type(expected), type(expected.fitness))
        assert pickle.dumps(list(actual)) == pickle.dumps(list(expected))


@pytest.fixture
def pset():
    pset = gp.PrimitiveSetTyped("main", [float], float)
    pset.addPrimitive(max, [float, float], float)
    pset.addPrimitive(max, [Condition, Condition], Condition)
    pset.addPrimitive(operator.mul, [Condition, float], float)
    pset.addTerminal(1, Condition)
    pset.addTerminal(1, float)
    return pset


def test_typed_tree_with_overloads_and_new_constants_is_restored(
    pset, restore_population, create_individual_class
):
    [max_float, multiply], [max_condition] = pset.primitives[float], pset.primitives[Condition]
    [one_condition], [_, one_float] = pset.terminals[Condition], pset.terminals[float]
    nodes = [multiply, max_condition, one_condition, one_condition, max_float, one_float]
    tree = create_individual_class(gp.PrimitiveTree, (-1.0,))(nodes)
    tree.append(gp.Terminal(Fraction(1, 4), False, float))
    assert restore_population([tree], pset=pset) == [tree]


def test_node_name_from_file_is_never_compiled(pset, restore_population, create_individual_class):
    def replace_root_name(record):
        record["genes"][0][0] = "print"

    tree = create_individual_class(gp.PrimitiveTree, (-1.0,))(gp.genFull(pset, 1, 1))
    with pytest.raises(ValueError, match="pset lacks 'print'"):
        restore_population([tree], pset=pset, edit_record=replace_root_name)


@pytest.mark.parametrize(
    ("kind", "data"),
    [
        ("instance", {"class": "threading:Event", "attributes": {}}),
        ("reference", "print"),
    ],
)
def test_file_cannot_select_arbitrary_class_or_function(kind, data, restore_population):
    def append_gene(record):
        record["genes"].append({"deap_nn kind": kind, "data": data})

    with pytest.raises(ValueError, match="toolbox"):
        restore_population([ListIndividual([])], edit_record=append_gene)


def test_unsupported_gene_raises_before_evaluation(tmp_path):
    toolbox = base.Toolbox()
    toolbox.register("population", lambda n: [ListIndividual([threading.Lock()])])
    toolbox.register("evaluate", pytest.fail)
    toolbox.register("vary", list)
    with pytest.raises(TypeError, match="checkpoint cannot store a lock"):
        evolve(toolbox, checkpoint=tmp_path / "run.json")
