"""Small models of every type, and access to the files in format_1/ that release 0.1.0 wrote.

Never regenerate those files: they represent the files that users have.
"""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd

import deap_nn
from deap_nn import Network
from deap_nn.control import Policy
from deap_nn.ensemble import Formula
from deap_nn.inputs import Expression, Lookup
from deap_nn.inputs.lookups import Key
from deap_nn.migrations.legacy_corrections import LegacyCorrections
from deap_nn.model import Assessment, Model
from deap_nn.model.distance import Box, TrainingRegion
from deap_nn.model.importance import Importances
from deap_nn.model.intervals import ErrorDistribution, ErrorScale, IntervalModel
from deap_nn.model.noise import SOURCES, NoiseTerm
from deap_nn.networks import ACTIVATIONS, Architecture, RadialNetwork, Scaling, as_loss
from deap_nn.networks.transforms import Ranks, Whitening
from deap_nn.structure import Pool
from deap_nn.tables import TableEncoder

FIXTURE_DIRECTORY = Path(__file__).parent / "format_1"
ESTIMATORS = sorted(deap_nn.estimators.__all__)
KINDS = [*ESTIMATORS, "Network"]
COLUMN_KINDS = ["number", "date", "duration", "boolean", "label"]


def fit_model(kind):
    """Return a small fitted model, and its training table."""
    rng = np.random.default_rng(0)
    X = rng.random((40, 3)).round(2)
    y = np.sin(3 * X[:, 0]) + X[:, 1] * X[:, 2]
    if kind == "Network":
        hidden = [list(ACTIVATIONS), 2]
        return Network.untrained(X, np.c_[y, -y], hidden, skip=True, random_state=0), X
    parameters = {"population_size": 3, "generations": 0, "random_state": 0}
    target = np.array(["low", "mid", "top"])[np.digitize(y, [0.7, 1.1])]
    if kind.startswith(("Blend", "Formula")):
        X, target = 1 / (1 + np.exp(1 - y[:, None] + X - 0.5)), y > 1
    else:
        X = pd.DataFrame({"a b": X[:, 0], "é": np.exp(5 * X[:, 1]), "kind": list("uv") * 20})
        X.loc[::7, "a b"] = np.nan
        parameters |= {"hidden": 2} if kind.startswith("Hybrid") else {"effort": 0.1, "cv": 2}
    if kind.endswith("Regressor"):
        target = np.c_[y, y**2] if kind.startswith("EvolvedNetwork") else y
    parameters |= {"pool_size": 2} if kind.startswith("EvolvedEnsemble") else {}
    parameters |= {"method": "weighted_vote"} if kind == "BlendClassifier" else {}
    return getattr(deap_nn, kind)(**parameters).fit(X, target), X


def create_complete_model():
    """Return a regressor with every component that a model can have, and an input table."""
    rng = np.random.default_rng(0)
    X = np.c_[rng.random((30, 2)), np.arange(30) % 3]
    key = Key("x2", (2,), np.arange(3.0))
    derived = (
        Expression.fit(("div", 0, 1), X),
        Lookup((key,), np.arange(1.0, 4), rng.random((3, 2))),
        Ranks.fit(X, np.arange(2)),
        Whitening.fit(X, np.arange(3)),
    )
    extended = np.hstack([X, *(item.compute(X) for item in derived)])
    standard_scaling = Scaling.standard(extended).reading(np.arange(extended.shape[1]), 3, derived)
    ramps = Scaling.standard(extended[:, :4]).with_ramps(extended, 3, 1.0)
    ramps = replace(ramps, n_columns=3, derived=derived[:1])
    shape = Architecture(len(ramps), [["tanh", "relu"]], 1)
    networks = (
        Network(shape, rng.normal(size=(2, shape.n_weights)), ramps, None, "log", True),
        RadialNetwork(
            "laplace",
            standard_scaling.transform(X[:5]),
            rng.random((1, 6)),
            standard_scaling,
            None,
            "log",
            True,
        ),
    )
    formula = Formula(("add", 0, 1), ("n0", "n1"), np.zeros(1), np.ones(1), (-3.0, 3.0), "log")
    terms = tuple(NoiseTerm(source, (0,), np.arange(3.0), rng.random(3)) for source in SOURCES)
    errors = ErrorDistribution(
        *(ErrorScale(True, 0.5, 0.1), terms, 0.2, 0.4, 0.5, 1.5, 1.0, 1.2),
        *(np.array([0.05, 0.5]), np.array([2.0, 0.7])),
    )
    low, high, box = X.min(axis=0), X.max(axis=0), Box(np.eye(2), np.zeros(2), np.ones(2) / 2)
    region = TrainingRegion(low, high, -X[:2], np.ones(3), np.arange(2), (box,), np.zeros(3))
    assessment = Assessment(
        Pool(networks, np.empty((0, 2)), np.array([0.5, np.nan])),
        np.array([0.3]),
        {"r2": 0.8, "d2": 0.7},
        Importances([0.5, 0.3, 0.2], ["x0", "x1", "x2"]),
        IntervalModel((errors,), {2: (errors,)}, np.ones(3), region, np.ones(1)),
    )
    high = np.array([0.8, np.inf, np.inf])
    keys = np.sort(X[:4] @ np.ones(3))
    trend = {"columns": [0], "low": np.full(3, -np.inf), "high": high, "reach": np.ones(1)}
    trend["slopes"] = np.ones((1, 1))
    memory = {"center": np.zeros(3), "direction": np.ones(3), "keys": keys}
    memory["effects"] = rng.random((4, 1))
    model = Model(
        *(TableEncoder.learn(X), networks, formula, as_loss("poisson"), True, ("y",)),
        front=(replace(formula, tokens=(1,)), formula),
        target_bounds=(0.5, np.inf),
        legacy=LegacyCorrections(trend, memory, np.zeros(1)),
        assessment=assessment,
    )
    return deap_nn.EvolvedEnsembleRegressor(loss="poisson").adopt(model), X


def create_policy():
    """Return a controller with a memory, and observations for it."""
    shape = Architecture(5, [["tanh"] * 2], 3, skip=True)
    network = Network(shape, np.random.default_rng(0).normal(size=shape.n_weights))
    parts = [(("speed",), 2, None), (("gear", np.int64(0)), 2, 1)]
    observations = [{"speed": [0.1 * i, -0.3], "gear": (1 + i % 2,)} for i in range(4)]
    return Policy(network, "continuous", [-1, -np.inf], [1, 2], 1, parts), observations


def compute_results(model, X):
    """Return the result of each prediction method of `model` for `X`, and its importances."""
    methods = ("predict", "predict_proba", "predict_interval")
    results = {name: getattr(model, name)(X).tolist() for name in methods if hasattr(model, name)}
    if hasattr(model, "feature_importances_"):
        results["importances"] = model.feature_importances_.tolist()
    return results


def read_fixture(kind):
    """Return a format 1 file's path, its input table, and the results that release 0.1.0 gave."""
    record = json.loads((FIXTURE_DIRECTORY / f"{kind}.answers.json").read_text())
    X = pd.DataFrame(record["X"]) if isinstance(record["X"], dict) else np.array(record["X"])
    return FIXTURE_DIRECTORY / f"{kind}.json", X, record["answers"]
