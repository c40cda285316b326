"""The two matrix products of a small network's layer, on blocks of (units, lanes).

BLAS first packs both matrices, which at these sizes takes as long as multiplying them. These
functions accumulate a tile of the result in vector registers, directly from the blocks. The lane
count must be a multiple of `LANES`.
"""

import itertools
import math
from typing import Any

import numpy as np
from llvmlite import binding, ir
from numba import config, types
from numba.core import cgutils
from numba.extending import intrinsic
from numpy import ndarray as Array
from numpy.typing import DTypeLike

from deap_nn.networks.kernels.blas import emit_address

LANES = 16
_CACHE_LINE_BYTES = 64
_FEATURES = config.CPU_FEATURES  # type: ignore[attr-defined]
_HAS_AVX512 = "+avx512f" in (
    binding.get_host_cpu_features().flatten() if _FEATURES is None else _FEATURES
)
# A tile's accumulators must fit in the vector registers. AVX-512 has more and wider ones.
_TILE_UNITS, _REGISTER_BYTES = (8, 64) if _HAS_AVX512 else (4, 32)
# Most networks have one or two outputs, for which most of a full tile would be unused.
_SMALL_TILE_UNITS = 2
_TILE_SOURCES = 4
_INDEX, _LANE_INDEX = ir.IntType(64), ir.IntType(32)


def allocate_aligned(shape: tuple[int, ...], dtype: DTypeLike) -> Array:
    """Return an uninitialized array aligned to a cache line, for fast vector loads."""
    buffer = np.empty(math.prod(shape) * np.dtype(dtype).itemsize + _CACHE_LINE_BYTES, np.uint8)
    return np.ndarray(shape, dtype, buffer, -buffer.ctypes.data % _CACHE_LINE_BYTES)


def allocate_aligned_full(shape: tuple[int, ...], fill: float, dtype: DTypeLike) -> Array:
    """Return an array that is aligned to a cache line and filled with `fill`."""
    array = allocate_aligned(shape, dtype)
    array.fill(fill)
    return array


class _VectorEmitter:
    """Emits LLVM arithmetic on vectors of `n_bytes` bytes."""

    def __init__(self, builder: ir.IRBuilder, float_type: ir.Type, n_bytes: int) -> None:
        self.builder, self.item_bytes = builder, 4 if isinstance(float_type, ir.FloatType) else 8
        self.lanes = n_bytes // self.item_bytes
        self.type = ir.VectorType(float_type, self.lanes)

    def emit_loop(self, stop: ir.Value, step: int) -> Any:
        return cgutils.for_range_slice(self.builder, _INDEX(0), stop, _INDEX(step))

    def get_rows(self, start: Any, first: Any, count: int, end: Any, stride: Any) -> list[ir.Value]:
        """Return pointers to `count` rows from `first`, with indices clamped to `end - 1`."""
        builder, last = self.builder, self.builder.sub(end, _INDEX(1))
        indices = [builder.add(first, _INDEX(i)) for i in range(count)]
        clamped = [builder.select(builder.icmp_signed("<", i, last), i, last) for i in indices]
        return [builder.gep(start, [builder.mul(i, stride)]) for i in clamped]

    def get_pointer(self, row: ir.Value, index: ir.Value) -> ir.Value:
        return self.builder.bitcast(self.builder.gep(row, [index]), self.type.as_pointer())

    def load(self, row: ir.Value, index: ir.Value) -> ir.Value:
        return self.builder.load(self.get_pointer(row, index), align=self.item_bytes)

    def broadcast(self, number: ir.Value) -> ir.Value:
        first = self.builder.insert_element(self.type(ir.Undefined), number, _LANE_INDEX(0))
        return self.shuffle(first, first, [0] * self.lanes)

    def shuffle(self, a: ir.Value, b: ir.Value, lanes: Any) -> ir.Value:
        return self.builder.shuffle_vector(a, b, ir.VectorType(_LANE_INDEX, len(lanes))(lanes))

    def allocate_sums(self, count: int) -> list[ir.Value]:
        return [cgutils.alloca_once_value(self.builder, self.type(None)) for _ in range(count)]

    def add_product(self, total: ir.Value, a: ir.Value, b: ir.Value) -> None:
        builder, fused = self.builder, ("contract",)
        product = builder.fmul(a, b, flags=fused)
        builder.store(builder.fadd(builder.load(total), product, flags=fused), total)

    def sum_lanes(self, sums: list[ir.Value]) -> ir.Value:
        """Return a vector whose lane i is the horizontal sum of the accumulator `sums[i]`."""
        vectors = [self.builder.load(total) for total in sums]
        halves = [list(range(first, 2 * self.lanes, 2)) for first in (0, 1)]
        while len(vectors) > 1:
            vectors = [
                self.builder.fadd(*(self.shuffle(a, b, half) for half in halves))
                for a, b in zip(vectors[::2], vectors[1::2], strict=True)
            ]
        return vectors[0]


def _define_product(emit: Any) -> Any:
    """Turn `emit(builder, three pointers, *integers, flag)` into an intrinsic of one tuple.

    A pointer argument is an array, or `(array, i)` for the element at flat index `i`.
    """

    def define(typing_context: Any, arguments: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            pairs = list(zip(cgutils.unpack_tuple(builder, values[0]), arguments, strict=True))
            pointers = [emit_address(context, builder, type_, value) for value, type_ in pairs[:3]]
            sizes = [context.cast(builder, *pair, types.int64) for pair in pairs[3:-1]]
            emit(builder, *pointers, *sizes, context.cast(builder, *pairs[-1], types.boolean))
            return context.get_dummy_value()

        return types.void(arguments), generate

    define.__name__ = define.__qualname__ = emit.__name__
    define.__doc__ = emit.__doc__
    return intrinsic(define)


@_define_product
def compute_weighted_sums(builder: Any, out: Any, weights: Any, inputs: Any, *sizes: Any) -> None:
    """Set `out` to the matrix product `weights @ inputs`.

    `sizes` is (rows of `out`, rows of `inputs`, lanes, row stride of `weights`, column stride of
    `weights`, whether to add to `out`).
    """
    n_out, n_in, lanes, row_stride, column_stride, accumulate = sizes
    simd = _VectorEmitter(builder, out.type.pointee, _CACHE_LINE_BYTES)

    def fill_rows(first: ir.Value, height: int) -> None:
        out_rows = simd.get_rows(out, first, height, n_out, lanes)
        weight_rows = simd.get_rows(weights, first, height, n_out, row_stride)
        with simd.emit_loop(lanes, simd.lanes) as (lane, _):
            sums = simd.allocate_sums(height)
            with builder.if_then(accumulate):
                for total, row in zip(sums, out_rows, strict=True):
                    builder.store(simd.load(row, lane), total)
            with simd.emit_loop(n_in, 1) as (j, _):
                input_vector = simd.load(inputs, builder.add(builder.mul(j, lanes), lane))
                for total, row in zip(sums, weight_rows, strict=True):
                    weight = builder.load(builder.gep(row, [builder.mul(j, column_stride)]))
                    simd.add_product(total, simd.broadcast(weight), input_vector)
            for total, row in zip(sums, out_rows, strict=True):
                builder.store(
                    builder.load(total), simd.get_pointer(row, lane), align=simd.item_bytes
                )

    with simd.emit_loop(n_out, _TILE_UNITS) as (first, _):
        fits_small_tile = builder.icmp_signed(
            "<=", builder.sub(n_out, first), _INDEX(_SMALL_TILE_UNITS)
        )
        with builder.if_else(fits_small_tile) as (small_tile, full_tile):
            with small_tile:
                fill_rows(first, _SMALL_TILE_UNITS)
            with full_tile:
                fill_rows(first, _TILE_UNITS)


@_define_product
def compute_inner_products(builder: Any, out: Any, left: Any, right: Any, *sizes: Any) -> None:
    """Set `out[i, j]` to the sum over the lanes of `left[i, lane] * right[j, lane]`.

    `sizes` is (rows of `left`, rows of `right`, lanes, row stride of `out`, whether to add to it).
    """
    n_left, n_right, lanes, stride, accumulate = sizes
    simd = _VectorEmitter(builder, out.type.pointee, _REGISTER_BYTES)
    height = simd.lanes // _TILE_SOURCES
    with simd.emit_loop(n_left, height) as (i, _):
        left_rows = simd.get_rows(left, i, height, n_left, lanes)
        out_rows = simd.get_rows(out, i, height, n_left, stride)
        with simd.emit_loop(n_right, _TILE_SOURCES) as (j, _):
            right_rows = simd.get_rows(right, j, _TILE_SOURCES, n_right, lanes)
            sums = simd.allocate_sums(simd.lanes)
            with simd.emit_loop(lanes, simd.lanes) as (lane, _):
                a, b = ([simd.load(row, lane) for row in rows] for rows in (left_rows, right_rows))
                for total, pair in zip(sums, itertools.product(a, b), strict=True):
                    simd.add_product(total, *pair)
            tile = simd.sum_lanes(sums)
            with builder.if_else(
                builder.icmp_signed("<=", builder.add(j, _INDEX(_TILE_SOURCES)), n_right), True
            ) as (full_tile, partial_tile):
                with full_tile:
                    row_emitter = _VectorEmitter(
                        builder, out.type.pointee, simd.item_bytes * _TILE_SOURCES
                    )
                    parts = np.arange(simd.lanes).reshape(height, -1).tolist()
                    values = [simd.shuffle(tile, tile, part) for part in parts]
                    pointers = [row_emitter.get_pointer(row, j) for row in out_rows]
                    _store_values(simd, values, pointers, accumulate)
                with partial_tile:
                    pointers = [
                        simd.get_rows(row, j, _TILE_SOURCES, n_right, _INDEX(1)) for row in out_rows
                    ]
                    values = [
                        builder.extract_element(tile, _LANE_INDEX(k)) for k in range(simd.lanes)
                    ]
                    _store_values(simd, values, list(itertools.chain(*pointers)), accumulate)


def _store_values(
    simd: _VectorEmitter, values: list[ir.Value], pointers: list[ir.Value], accumulate: ir.Value
) -> None:
    """Store or add `values`. All loads precede the stores, because `pointers` may repeat."""
    builder = simd.builder
    sums = [
        builder.select(
            accumulate, builder.fadd(builder.load(pointer, align=simd.item_bytes), value), value
        )
        for value, pointer in zip(values, pointers, strict=True)
    ]
    for total, pointer in zip(sums, pointers, strict=True):
        builder.store(total, pointer, align=simd.item_bytes)
