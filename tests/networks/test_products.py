"""The SIMD matrix products against NumPy, for both tile sizes and for partial tiles."""

from itertools import product

import numba
import numpy as np
import pytest

from deap_nn.networks.kernels import products
from deap_nn.networks.kernels.products import (
    allocate_aligned_full,
    compute_inner_products,
    compute_weighted_sums,
)

SHAPES = list(product([1, 3, 8, 10, 13], [1, 4, 7], [16, 48], [False, True]))
GUARD = 7.0


@pytest.fixture(params=[(8, 64), (4, 32)], ids=["wide", "narrow"], autouse=True)
def tile_size(request, monkeypatch):
    monkeypatch.setattr(products, "_TILE_UNITS", request.param[0])
    monkeypatch.setattr(products, "_REGISTER_BYTES", request.param[1])


def add_guards(matrix):
    """Flatten `matrix` and add a GUARD value at both ends, to detect out-of-bounds writes."""
    return np.concatenate([[GUARD], matrix.ravel(), [GUARD]], dtype=matrix.dtype)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_weighted_sums_match_numpy_matmul(rng, dtype):
    run = numba.njit(
        lambda out, w, inputs, sizes: compute_weighted_sums(((out, 1), w, inputs, *sizes))
    )
    for n_out, n_in, lanes, accumulate in SHAPES:
        shapes = (n_out, lanes), (n_out, n_in), (n_in, lanes)
        initial, weights, inputs = (rng.normal(size=shape).astype(dtype) for shape in shapes)
        for stored, strides in (weights, (n_in, 1)), (weights.T.copy(), (1, n_out)):
            out = add_guards(initial)
            run(out, stored, inputs, (n_out, n_in, lanes, *strides, accumulate))
            np.testing.assert_allclose(
                out, add_guards(accumulate * initial + weights @ inputs), atol=1e-5
            )


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_inner_products_match_numpy_matmul(rng, dtype):
    run = numba.njit(lambda out, a, b, sizes: compute_inner_products(((out, 1), a, b, *sizes)))
    for n_left, n_right, lanes, accumulate in SHAPES:
        shapes = (n_left, n_right + 2), (n_left, lanes), (n_right, lanes)
        expected, left, right = (rng.normal(size=shape).astype(dtype) for shape in shapes)
        out = add_guards(expected)
        run(out, left, right, (n_left, n_right, lanes, n_right + 2, accumulate))
        expected[:, :n_right] = accumulate * expected[:, :n_right] + left @ right.T
        np.testing.assert_allclose(out, add_guards(expected), atol=1e-4)


def test_aligned_arrays_start_on_a_cache_line():
    arrays = [allocate_aligned_full((3, size), 2.0, "float32") for size in range(1, 9)]
    assert all(array.ctypes.data % 64 == 0 and (array == 2).all() for array in arrays)
