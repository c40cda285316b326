"""`exp`, `log` and `sin` for use inside kernels, in float32 and float64.

LLVM leaves the C library's versions as scalar calls. These are straight-line arithmetic, so a loop
over them is vectorised. They are emitted as LLVM instructions, which keeps the argument's precision
(a Python literal would promote float32) and keeps fast-math from reordering the range reductions.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic


class _Emitter:
    """Emits LLVM arithmetic in one floating-point type."""

    def __init__(self, builder: ir.IRBuilder, float_type: ir.Type) -> None:
        self.builder, self.float_type = builder, float_type
        self.is_float32 = isinstance(float_type, ir.FloatType)
        self.integer = ir.IntType(32 if self.is_float32 else 64)
        self.mantissa_bits = 23 if self.is_float32 else 52

    def multiply_add(self, a: Any, b: Any, c: Any) -> ir.Value:
        operands = [v if isinstance(v, ir.Value) else self.float_type(v) for v in (a, b, c)]
        signature = ir.FunctionType(self.float_type, [self.float_type] * 3)
        function = self.builder.module.declare_intrinsic(
            "llvm.fmuladd", [self.float_type], signature
        )
        return self.builder.call(function, operands)

    def evaluate_polynomial(self, x: ir.Value, coefficients: Sequence[float]) -> ir.Value:
        total: Any = coefficients[-1]
        for coefficient in reversed(coefficients[:-1]):
            total = self.multiply_add(total, x, coefficient)
        return total

    def clamp(self, x: ir.Value, limit: float) -> ir.Value:
        for comparison, bound in ((">", self.float_type(limit)), ("<", self.float_type(-limit))):
            x = self.builder.select(self.builder.fcmp_ordered(comparison, x, bound), bound, x)
        return x

    def reduce_range(
        self, x: ir.Value, period: float, correction: float
    ) -> tuple[ir.Value, ir.Value]:
        """Return `x - n * (period + correction)` for the nearest integer n, and n in low bits."""
        # Adding `shifter` moves the fractional bits out of the mantissa, which rounds to an
        # integer.
        shifter = 1.5 * 2.0**self.mantissa_bits
        shifted = self.multiply_add(x, 1 / (period + correction), shifter)
        # Numba adds fast-math flags to instructions that have none. Without fused multiply-add,
        # those would cancel this subtraction against the addition, and undo the rounding.
        count = self.builder.fsub(shifted, self.float_type(shifter), flags=("contract",))
        remainder = self.multiply_add(count, -correction, self.multiply_add(count, -period, x))
        return remainder, self.builder.bitcast(shifted, self.integer)


def _define_intrinsic(emit: Callable[[_Emitter, ir.Value], ir.Value]) -> Any:
    def define(typing_context: Any, x: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            return emit(_Emitter(builder, arguments[0].type), arguments[0])

        return (x(x), generate) if isinstance(x, types.Float) else None

    define.__name__ = define.__qualname__ = emit.__name__
    define.__doc__ = emit.__doc__
    return intrinsic(define)


@_define_intrinsic
def exp(emitter: _Emitter, x: ir.Value) -> ir.Value:
    """Exponential. |x| is clamped to 700, or to 30 in float32 to avoid slow subnormals."""
    builder = emitter.builder
    x = emitter.clamp(x, 30.0 if emitter.is_float32 else 700.0)
    remainder, bits = emitter.reduce_range(x, 0.693359375, -2.1219444005469057e-4)
    series = [1 / math.factorial(power) for power in range(7 if emitter.is_float32 else 13)]
    exponent = builder.add(bits, emitter.integer(127 if emitter.is_float32 else 1023))
    two_to_n = builder.bitcast(
        builder.shl(exponent, emitter.integer(emitter.mantissa_bits)), emitter.float_type
    )
    return builder.fmul(emitter.evaluate_polynomial(remainder, series), two_to_n)


@_define_intrinsic
def sin(emitter: _Emitter, x: ir.Value) -> ir.Value:
    """Sine. |x| is clamped to 1e6 in float32 and to 1e12 in float64."""
    builder = emitter.builder
    x = emitter.clamp(x, 1e6 if emitter.is_float32 else 1e12)
    remainder, bits = emitter.reduce_range(x, 3.140625, 9.676535897932384e-4)
    series = [(-1) ** k / math.factorial(2 * k + 1) for k in range(6 if emitter.is_float32 else 11)]
    value = builder.fmul(
        remainder, emitter.evaluate_polynomial(builder.fmul(remainder, remainder), series)
    )
    sign = builder.shl(bits, emitter.integer(emitter.integer.width - 1))
    return builder.bitcast(
        builder.xor(builder.bitcast(value, emitter.integer), sign), emitter.float_type
    )


@_define_intrinsic
def log(emitter: _Emitter, x: ir.Value) -> ir.Value:
    """Natural logarithm of a positive, normal number."""
    builder, shift = emitter.builder, emitter.integer(emitter.mantissa_bits)
    # x = m * 2^n with m between sqrt(1/2) and sqrt(2), and log m = 2 atanh((m - 1) / (m + 1)).
    bits = builder.bitcast(x, emitter.integer)
    n = builder.ashr(
        builder.sub(bits, builder.bitcast(emitter.float_type(0.5**0.5), emitter.integer)), shift
    )
    m = builder.bitcast(builder.sub(bits, builder.shl(n, shift)), emitter.float_type)
    ratio = builder.fdiv(
        builder.fsub(m, emitter.float_type(1)), builder.fadd(m, emitter.float_type(1))
    )
    series = [2 / (2 * k + 1) for k in range(5 if emitter.is_float32 else 10)]
    log_m = builder.fmul(ratio, emitter.evaluate_polynomial(builder.fmul(ratio, ratio), series))
    return emitter.multiply_add(builder.sitofp(n, emitter.float_type), math.log(2), log_m)
