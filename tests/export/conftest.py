"""Small models of every kind with test rows, and fixtures that run each export format."""

import ctypes
import itertools
import shutil
import subprocess
from dataclasses import replace
from functools import cache

import numpy as np
import pandas as pd
import pytest
import sympy

import deap_nn
from deap_nn import export
from deap_nn.ensemble import FUNCTIONS, Formula
from deap_nn.inputs import Expression, Lookup
from deap_nn.inputs.lookups import Key, encode_combinations
from deap_nn.migrations.legacy_corrections import LegacyCorrections
from deap_nn.model import Model
from deap_nn.networks import ACTIVATIONS, Architecture, Network, RadialNetwork, Scaling, as_loss
from deap_nn.networks.radial import KERNELS
from deap_nn.networks.transforms import Ranks, Whitening
from deap_nn.tables import TableEncoder
from deap_nn.tables.columns import CodedColumn, DateColumn, LabelColumn, NumberColumn
from deap_nn.trees.functions import ARITIES

# These names contain the syntax of Python, C, LaTeX and HTML.
COLUMN_NAMES = ["a b", "N", "lambda", "$x$", "<b>", '"""\n*/ \'??/\\', "tanh"]
TARGET_NAMES = ["*/ $y$\n<b>\\", "lambda"]
FAST_SEARCH = {"generations": 0, "population_size": 2, "n_jobs": 1, "random_state": 0}
SMALL_NETWORK = FAST_SEARCH | {"max_neurons": 2, "cv": 2, "effort": 0.1}
# ctypes caches libraries by path, so each compiled library needs a new file name.
LIBRARY_IDS = itertools.count()


def make_mixed_table(seed):
    """Return a table with categories, missing values, skew and a large offset, and its target."""
    rng = np.random.default_rng(seed)
    table = pd.DataFrame(rng.normal(size=(48, len(COLUMN_NAMES))), columns=COLUMN_NAMES)
    y = np.sin(table["a b"]) + table["lambda"]
    table["N"] = rng.choice(["red", "it's", '"\n', None], 48)
    table["$x$"] = table["$x$"].where(rng.random(48) > 0.2)
    table["<b>"] = np.exp(2 * table["<b>"])
    table["tanh"] += 1e9
    return table, y.to_numpy()


def make_estimator_cases(y):
    """Map each case name to an unfitted estimator and a target derived from `y`."""
    labels = np.array(["low", "it's\n", "*/ $high$\\"])[np.digitize(y, [-0.5, 0.5])]
    two_targets = pd.DataFrame(np.column_stack([y, np.exp(2 * y)]), columns=TARGET_NAMES)
    multilabel = (two_targets.to_numpy() > 0.5).astype(int)
    small_pool = SMALL_NETWORK | {"pool_size": 2}
    tree = deap_nn.FormulaRegressor(preset="paper", max_size=15, generations=3, n_jobs=1)
    regressor, classifier = deap_nn.EvolvedEnsembleRegressor, deap_nn.EvolvedEnsembleClassifier
    network = deap_nn.EvolvedNetworkRegressor
    return {
        "ensemble": (regressor(**small_pool), y),
        "paper": (regressor(preset="paper", combiner=tree, **small_pool), y),
        "multioutput": (regressor(combiner="mean", **small_pool), two_targets),
        "multiclass": (classifier(combiner="mean", **small_pool), labels),
        "votes": (classifier(combiner="weighted_vote", **small_pool), labels),
        "gamma": (network(loss="gamma", **SMALL_NETWORK), np.exp(y)[:, None]),
        "quantile": (network(loss="quantile", quantile=0.9, **SMALL_NETWORK), y),
        "hybrid": (deap_nn.HybridGAClassifier(2, decay=1, **FAST_SEARCH), y > 0),
        "multilabel": (deap_nn.HybridGAClassifier(2, decay=1, **FAST_SEARCH), multilabel),
        "blend": (deap_nn.BlendRegressor("mean"), y),
    }


@cache
def fit_estimator(case_name):
    table, y = make_mixed_table(0)
    estimator, target = make_estimator_cases(y)[case_name]
    return estimator.fit(table, target)


@pytest.fixture(params=make_estimator_cases(np.zeros(1)))
def estimator(request):
    return fit_estimator(request.param)


@pytest.fixture
def regressor():
    return fit_estimator("ensemble")


@pytest.fixture
def table():
    """Test rows, with an unseen category, an unexpected missing value and an outlier."""
    table, _ = make_mixed_table(1)
    table.loc[0, "N"], table.loc[1, "a b"], table.loc[2, "lambda"] = "new", np.nan, 1e12
    return table


@pytest.fixture(params=["identity", "log", "sigmoid", "softmax"])
def network_and_rows(request):
    """A network with every activation, two copies, skip connections, ramps and asinh scaling."""
    rng = np.random.default_rng(0)
    X = np.exp(2 * rng.normal(size=(60, 2)))
    asinh_scaling = Scaling.standard(X).curved(X)
    inputs = asinh_scaling.with_ramps(X, 2, 1.5)
    architecture = Architecture(len(inputs), [ACTIVATIONS, ["tanh", "silu", "tanh"]], 2, skip=True)
    outputs = asinh_scaling if request.param == "identity" else None
    weights = rng.normal(size=(2, architecture.n_weights)) / 2
    rows = np.vstack([X, [[-1e15, 1e15], [0, 0]]])
    return Network(architecture, weights, inputs, outputs, request.param), rows


@pytest.fixture
def formulas_and_rows():
    """One formula for each primitive, and rows with zeros, ties, tiny divisors and huge values."""
    base = Formula((0,), ("n0", "n1", "n2"), np.zeros(1), np.ones(1), (-1e35, 1e35))
    formulas = {name: replace(base, tokens=(name, *range(ARITIES[name]))) for name in FUNCTIONS}
    formulas["constants"] = replace(base, tokens=("if_else", 2.0, "and_", 0.5, 0, "or_", 1, 0.0))
    values = [0, 5e-7, -1e-6, 1, -2.5, 1e20]
    return formulas, np.stack(np.meshgrid(values, values, [3.0]), axis=-1).reshape(-1, 3)


def make_derived_inputs(features, rng):
    keys = Key("colour", (3, 4), np.array([1.0, 2.0])), Key("town", (5,), np.arange(3.0))
    combinations = np.unique(encode_combinations(keys, features))[1:]
    return (
        Expression.fit(("div", 0, 2), features),
        Lookup(keys, combinations, rng.normal(size=(len(combinations), 2))),
        Ranks.fit(features, np.array([0, 2])),
        Whitening.fit(features, np.array([0, 2])),
    )


def make_legacy_corrections(features, rng):
    n_features = features.shape[1]
    trend = {
        "columns": [0],
        "low": np.full(n_features, -np.inf),
        "high": np.where(np.arange(n_features) == 0, 1.0, np.inf),
        "reach": np.array([5.0]),
        "slopes": np.array([[1, -2.0]]),
    }
    direction = rng.uniform(0.5, 1, n_features) / (1 + np.ptp(features, axis=0))
    keys = np.unique((features - features[0]) @ direction)
    effects = rng.normal(size=(len(keys), 2))
    memory = {"center": features[0], "direction": direction, "keys": keys, "effects": effects}
    return LegacyCorrections(trend, memory, np.array([0, -np.inf]))


@pytest.fixture
def composite_model_and_rows():
    """A model with every kind of feature, derived input and network, and legacy corrections."""
    rng = np.random.default_rng(0)
    encoder = TableEncoder(
        (
            NumberColumn("load", 0.5, flags_missing=True),
            NumberColumn("size", 1.0),
            LabelColumn("colour", ("blue", "red")),
            CodedColumn("town", ("a", "b", "c")),
            DateColumn("day", 1.6e9, cycles=("weekday", "season")),
        )
    )
    columns = [
        rng.choice([np.nan, *rng.normal(size=9)], 40),
        rng.integers(-2, 3, 40),
        rng.choice(["blue", "red", "new"], 40),
        rng.choice(["a", "b", "c", "new"], 40),
        rng.choice([None, *pd.date_range("2020-01-01", periods=20, freq="17D")], 40),
    ]
    rows = [list(row) for row in zip(*columns, strict=True)]
    features = encoder.transform(rows[:24])
    derived, n_features = make_derived_inputs(features, rng), features.shape[1]
    all_inputs = np.hstack([features, *(item.compute(features) for item in derived)])
    inputs = Scaling(Scaling.standard(all_inputs).table, n_features, derived)
    architecture = Architecture(len(inputs), [2], 2)
    networks = [Network(architecture, rng.normal(size=architecture.n_weights) / 3, inputs)]
    radial_inputs = inputs.only(np.arange(n_features, n_features + 4))
    centers = radial_inputs.transform(features[:2])
    networks += [
        RadialNetwork(kernel, centers, rng.normal(size=(2, 3)), radial_inputs) for kernel in KERNELS
    ]
    tokens = ("add", "div", 0, 1, "mul", 2, 3)
    formula = Formula(tokens, tuple("abcd"), np.array([0, 0.1]), np.ones(2), (-9, 9), flat=False)
    options = {"legacy": make_legacy_corrections(features, rng), "target_bounds": (-np.inf, 4.0)}
    model = Model(encoder, tuple(networks), formula, as_loss("squared_error"), False, **options)
    return model, [*rows, [1e12, 0, "red", "a", "1900-01-01"], [3, -1e12, None, None, None]]


@pytest.fixture
def run_c(tmp_path):
    """Return a function that compiles `to_c(model)` with `definitions`, and runs it on `X`."""
    if not shutil.which("cc"):
        pytest.skip("requires a C compiler")

    def run_c(model, X, definitions="", function="predict"):
        code, library = export.to_c(model, function=function), tmp_path / f"{next(LIBRARY_IDS)}.so"
        flags = "-std=c99 -pedantic -Wall -Wextra -Werror -shared -fPIC -x c - -lm -o"
        command = ["cc", *flags.split(), library]
        subprocess.run(command, input=(code + definitions).encode(), check=True)
        predict = ctypes.CDLL(str(library))[function]
        results = np.zeros((len(X), code.count("\n// y[")))
        for row, result in zip(np.ascontiguousarray(X, float), results, strict=True):
            predict(row.ctypes, result.ctypes)
        return results

    return run_c


@pytest.fixture
def run_onnx():
    """Return a function that runs `to_onnx(model)` on `X`, and returns the list of outputs."""
    onnx, onnxruntime = map(pytest.importorskip, ["onnx", "onnxruntime"])

    def run_onnx(model, X):
        proto, options = export.to_onnx(model), onnxruntime.SessionOptions()
        onnx.checker.check_model(proto, full_check=True)
        options.intra_op_num_threads = 1
        session = onnxruntime.InferenceSession(proto.SerializeToString(), options)
        return session.run(None, {"X": np.asarray(X, float)})

    return run_onnx


@pytest.fixture(params=["c", "onnx"])
def run_compiled(request):
    """Return a function that runs the C or ONNX export, and returns its numeric outputs."""
    run = request.getfixturevalue(f"run_{request.param}")

    def stack_onnx_outputs(model, X):
        outputs = run(model, X)
        is_policy = isinstance(model, deap_nn.control.Policy)
        return np.column_stack(outputs if is_policy else outputs[:1])

    return run if request.param == "c" else stack_onnx_outputs


@pytest.fixture
def load_python():
    """Return a function that executes `to_python(model)`, and returns the module's globals."""

    def load_python(model, **options):
        module = {}
        exec(export.to_python(model, **options), module)
        return module

    return load_python


@pytest.fixture
def run_sympy():
    """Return a function that evaluates `to_sympy(model)` on `X`."""

    def run_sympy(model, X, **options):
        inputs, expression = export.symbols(model), export.to_sympy(model, **options)
        function = sympy.lambdify(inputs, expression, dummify=True, docstring_limit=0)
        return np.transpose(function(*X.T))

    return run_sympy


@pytest.fixture
def run_equations():
    """Return a function that evaluates `to_equations(model)` on `X`, with a result per symbol."""

    def run_equations(model, X, **options):
        values = dict(zip(export.symbols(model), X.T, strict=True))
        for equation in export.to_equations(model, **options):
            inputs = list(equation.rhs.free_symbols)
            function = sympy.lambdify(inputs, equation.rhs, dummify=True, docstring_limit=0)
            values[equation.lhs] = function(*map(values.get, inputs))
        return list(values.values())

    return run_equations
