"""Errors and warnings for an invalid `Space`, `Gene`, activation or trainer."""

from dataclasses import replace

import numpy as np
import pytest

from deap_nn import evolve, structure
from deap_nn.evolution.individuals import PENALTY
from deap_nn.networks import Activation, Trainer


@pytest.mark.parametrize(
    ("name", "values", "message"),
    [
        ("layer 1", [1, 2], "name must"),
        ("learning rate", {1, 2}, "values must"),
        ("learning rate", {"slow": 1}, "values must"),
    ],
)
def test_gene_rejects_reserved_name_and_unordered_values(name, values, message):
    with pytest.raises(ValueError, match=message):
        structure.Gene(name, values, lambda plan, value: plan)


def test_plan_rejects_trainer_of_wrong_type(rng):
    gene = structure.Gene("method", ["adam"], lambda plan, name: replace(plan, trainer=name))
    X = rng.random((30, 2))
    with pytest.raises(TypeError, match="a Network and a Trainer"):
        evolve(structure.toolbox(X, X[:, 0], space=structure.Space(genes=[gene])), 2, 0)


def test_warning_names_diverging_trainer(rng):
    class DivergingTrainer(Trainer):
        def fit(self, data, weights, deadline=None):
            return weights * np.nan

    X = rng.random((40, 2))
    toolbox = structure.toolbox(X, X[:, 0], trainer=DivergingTrainer(), random_state=0)
    with pytest.warns(UserWarning, match="diverged under DivergingTrainer"):
        assert toolbox.evaluate(toolbox.individual()) == (PENALTY,)


def test_space_rejects_distinct_activations_with_equal_names():
    activations = [Activation("wave", np.sin, np.cos), Activation("wave", np.sinh, np.cosh)]
    with pytest.raises(ValueError, match="distinct names"):
        structure.Space(activations=activations)


@pytest.mark.parametrize(
    ("parameters", "message"),
    [
        ({"n_layers": 65}, "n_layers must"),
        ({"n_layers": 10**9}, "n_layers must"),
        ({"layer_size": 2049}, "layer_size must"),
        ({"layer_size": 8, "options": {"width": [1, 257]}}, "width must"),
        ({"activations": ["step"]}, "activations must"),
        ({"options": {"kind": ["laplace"]}}, "options must"),
    ],
)
def test_space_rejects_invalid_or_oversized_parameter_by_name(parameters, message):
    with pytest.raises(ValueError, match=message):
        structure.Space(**parameters)


def test_space_accepts_its_maximum_depth_and_width():
    space = structure.Space(64, 8, options={"width": [256]})
    assert list(map(len, space.design([1] * 512 + [0]).hidden)) == [2048] * 64
