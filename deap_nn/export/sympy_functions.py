"""SymPy objects that keep a model's expression fast to substitute, differentiate and compile.

SymPy's built-in functions try to prove the sign of their argument, and to split it into real and
imaginary parts, on every substitution and so in `lambdify`. That takes minutes for a network with
two hidden layers. The subclasses here evaluate only numeric arguments, and their derivatives
consist of the same subclasses. They keep their base classes' names, by which printers find them.
"""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
import sympy
from sympy import Expr


class _Unevaluated:
    """Mixin for a real, finite function that answers no other assumption query."""

    is_number = False
    args: tuple[Expr, ...]

    def __new__(cls, *arguments: Any, **options: Any) -> Any:
        if all(sympy.sympify(argument).is_number for argument in arguments):
            with sympy.evaluate(True):
                return cls.__bases__[-1](*arguments)
        return super().__new__(cls, *arguments, **options | {"evaluate": False})

    def fdiff(self, argindex: int = 1) -> Expr:
        others = list(self.args)
        argument = others.pop(argindex - 1)
        return sympy.sympify(_DERIVATIVES[type(self)](argument, *others))

    def _eval_derivative(self, symbol: sympy.Symbol) -> Expr:
        derivatives = enumerate((argument.diff(symbol) for argument in self.args), 1)
        return sympy.Add(*(self.fdiff(i) * inner for i, inner in derivatives if inner != 0))

    def _return_true(self) -> bool:
        return True

    def _return_none(self) -> None:
        return None

    _eval_is_real = _eval_is_extended_real = _eval_is_finite = _eval_is_complex = _return_true
    _eval_is_zero = _eval_is_positive = _eval_is_negative = _eval_is_nonzero = _return_none
    _eval_is_extended_positive = _eval_is_extended_negative = _return_none
    _eval_is_nonnegative = _eval_is_nonpositive = _eval_is_imaginary = _return_none
    _eval_is_extended_nonnegative = _eval_is_extended_nonpositive = _return_none
    _eval_is_extended_nonzero = _eval_is_integer = _eval_is_even = _eval_is_odd = _return_none
    _eval_is_rational = _eval_is_irrational = _eval_is_algebraic = _eval_is_prime = _return_none
    _eval_is_composite = _eval_is_noninteger = _eval_is_transcendental = _return_none


# fmt: off
class Abs(_Unevaluated, sympy.Abs): ...
class Max(_Unevaluated, sympy.Max): ...
class Min(_Unevaluated, sympy.Min): ...
class asinh(_Unevaluated, sympy.asinh): ...
class atan(_Unevaluated, sympy.atan): ...
class cos(_Unevaluated, sympy.cos): ...
class erf(_Unevaluated, sympy.erf): ...
class floor(_Unevaluated, sympy.floor): ...
class log(_Unevaluated, sympy.log): ...
class sign(_Unevaluated, sympy.sign): ...
class sin(_Unevaluated, sympy.sin): ...
class sinh(_Unevaluated, sympy.sinh): ...
class tanh(_Unevaluated, sympy.tanh): ...
# fmt: on


def _build_step(x: Expr) -> Expr:
    return (1 + sign(x)) / 2


# Maps each function to its partial derivative with respect to `x`. A jump has the derivative 0
# rather than a DiracDelta, which `lambdify` cannot compile.
_DERIVATIVES: dict[type, Callable[..., Any]] = {
    Abs: sign,
    Max: lambda x, *others: _build_step(x - Max(*others)),
    Min: lambda x, *others: _build_step(Min(*others) - x),
    asinh: lambda x: sympy.Pow(1 + x**2, -sympy.S.Half, evaluate=False),
    atan: lambda x: 1 / (1 + x**2),
    cos: lambda x: -sin(x),
    erf: lambda x: 2 / math.sqrt(math.pi) * sympy.exp(-(x**2), evaluate=False),
    floor: lambda x: 0,
    log: lambda x: 1 / x,
    sign: lambda x: 0,
    sin: cos,
    sinh: lambda x: sympy.Pow(1 + sinh(x) ** 2, sympy.S.Half, evaluate=False),
    tanh: lambda x: 1 - tanh(x) ** 2,
}


class RoundedFloat(sympy.Float):
    """A rounded number that prints without trailing zeros, but computes in double precision.

    A `Float` with few digits would also round the results of `subs`, `diff` and `lambdify`.
    """

    __slots__ = ()

    def _sympystr(self, printer: Any) -> str:
        return repr(float(self))


def define_numeric_function(
    name: str, function: Callable[..., Any], derivative: Any = None, latex_name: str = ""
) -> Any:
    """Return a SymPy function called `name`, which `lambdify` and `evalf` evaluate by `function`.

    `derivative` maps the argument to a SymPy expression. `latex_name` overrides `name` in LaTeX.
    """

    def evaluate(*arguments: Any) -> Any:
        arrays = np.broadcast_arrays(*(np.asarray(value, dtype=np.float64) for value in arguments))
        return np.reshape(function(*(array.flatten() for array in arrays)), arrays[0].shape)[()]

    def format_latex(call: Expr, printer: Any, exp: str | None = None) -> str:
        arguments = ", ".join(map(printer._print, call.args))
        return rf"{latex_name}\left({arguments}\right)" + (f"^{{{exp}}}" if exp else "")

    methods: dict[str, Any] = {"_imp_": staticmethod(evaluate)}
    if derivative:
        methods["fdiff"] = lambda call, argindex=1: sympy.sympify(derivative(*call.args))
    if latex_name:
        methods["_latex"] = format_latex
    return sympy.Function(name, **methods)
