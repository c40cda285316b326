"""The duration and size of each export of a default ensemble, and its deviation from `predict`.

python benchmarks/exports.py
"""

import ctypes
import importlib
import runpy
import subprocess
import tempfile
from pathlib import Path

import numpy as np
import onnxruntime
from measuring import (
    format_duration,
    make_friedman_data,
    print_heading,
    print_row,
    run_sections,
    time_call,
)
from sklearn import datasets

from deap_nn import EvolvedEnsembleClassifier, EvolvedEnsembleRegressor, export
from deap_nn.export.graph import count_weights, sort_topologically
from deap_nn.export.lowering import lower_to_graph


def iter_cases(quick):
    yield "iris", EvolvedEnsembleClassifier, datasets.load_iris(return_X_y=True)
    yield "Friedman, 100 x 5", EvolvedEnsembleRegressor, make_friedman_data(100, 5)
    if not quick:
        yield "diabetes", EvolvedEnsembleRegressor, datasets.load_diabetes(return_X_y=True)
        yield "Friedman, 3,000 x 20", EvolvedEnsembleRegressor, make_friedman_data(3000, 20)
        yield "digits", EvolvedEnsembleClassifier, datasets.load_digits(return_X_y=True)


def load_python(file):
    module = runpy.run_path(str(file))
    return module.get("predict_proba", module["predict"])


def load_c(file):
    library, n_outputs = file.with_suffix(".so"), file.read_text().count("\n// y[")
    flags = ["-std=c99", "-pedantic", "-O2", "-shared", "-fPIC"]
    subprocess.run(["cc", *flags, file, "-o", library, "-lm"], check=True)
    function = ctypes.CDLL(str(library)).predict

    def predict(X):
        results = np.empty((len(X), n_outputs))
        for x, y in zip(X, results, strict=True):
            function(x.ctypes, y.ctypes)
        return results

    return predict


def load_onnx(file):
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(file, options)
    return lambda X: session.run(None, {"X": X})[0]


FILE_FORMATS = {
    export.to_python: ("model.py", load_python),
    export.to_c: ("model.c", load_c),
    export.to_onnx: ("model.onnx", load_onnx),
}


def report_files(model, X, directory):
    expected = model.model_.predict(X)
    for write, (name, load) in FILE_FORMATS.items():
        write_seconds, _ = time_call(write, model, file := directory / name)
        load_seconds, predict = time_call(load, file)
        predict_seconds, result = time_call(predict, np.ascontiguousarray(X))
        error = np.abs(result.reshape(expected.shape) - expected).max()
        size = f"{file.stat().st_size / 1e6:.2f} MB"
        times = format_duration(load_seconds), format_duration(predict_seconds / len(X))
        print_row(write.__name__, format_duration(write_seconds), size, *times, f"{error:.0e}")


def try_to_sympy(model):
    try:
        export.to_sympy(model)
    except ValueError:
        return "to_sympy (refused)"
    return "to_sympy"


def report_symbolic(model, options):
    empty_columns = [""] * 3
    seconds, latex = time_call(export.to_latex, model)
    print_row("to_latex", format_duration(seconds), f"{len(latex) / 1e6:.2f} MB", *empty_columns)
    seconds, title = time_call(try_to_sympy, model)
    print_row(title, format_duration(seconds), "", *empty_columns)
    seconds, equations = time_call(export.to_equations, model)
    print_row(
        "to_equations", format_duration(seconds), f"{len(equations):,} equations", *empty_columns
    )
    if not options.quick:
        print_row(
            "reading all equations",
            format_duration(time_call(list, equations)[0]),
            "",
            *empty_columns,
        )


def benchmark_exports(options):
    print_heading("Imports, which the first export of a kind adds", "Package", "Time")
    for package in "onnx", "sympy":
        print_row(package, format_duration(time_call(importlib.import_module, package)[0]))
    for name, estimator, (X, y) in iter_cases(options.quick):
        model = estimator(random_state=0).fit(X, y)
        weights = count_weights(sort_topologically(lower_to_graph(model.model_, X.shape[1])))
        columns = "Export", "Time", "Size", "Import or compile", "A row", "Largest error"
        print_heading(f"{name}: {weights:,} weights", *columns)
        with tempfile.TemporaryDirectory() as directory:
            report_files(model, X, Path(directory))
        report_symbolic(model, options)


if __name__ == "__main__":
    run_sections(__doc__, {"exports": benchmark_exports})
