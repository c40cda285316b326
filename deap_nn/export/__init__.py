"""Models for use without this package: a NumPy file, C, ONNX, SymPy equations and LaTeX."""

from deap_nn.export.c import to_c
from deap_nn.export.onnx import to_onnx
from deap_nn.export.python import to_python
from deap_nn.export.symbolic import symbols, to_equations, to_latex, to_sympy

__all__ = ["symbols", "to_c", "to_equations", "to_latex", "to_onnx", "to_python", "to_sympy"]
