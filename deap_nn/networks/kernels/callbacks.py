"""Callbacks from kernels to user-defined NumPy functions, once per block of rows.

User-defined activations and losses therefore need no Numba support, and cause no recompilation.
"""

import ctypes
import threading
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

_SIGNATURE = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 3, ctypes.POINTER(ctypes.c_void_p))
_FLOAT_TYPES = {32: ctypes.c_float, 64: ctypes.c_double}


class _PendingError(threading.local):
    error: BaseException | None = None


_PENDING = _PendingError()


class Callback:
    """A Python function of equal-length vectors, which `invoke_callback` calls via `address`."""

    def __init__(self, function: Callable[..., None]) -> None:
        def invoke(count: int, length: int, bits: int, pointers: Any) -> None:
            if _PENDING.error is not None:
                return
            try:
                vector_type = _FLOAT_TYPES[bits] * length
                with np.errstate(all="ignore"):
                    function(
                        *(np.asarray(vector_type.from_address(pointers[i])) for i in range(count))
                    )
            except BaseException as error:  # Exceptions cannot propagate through compiled code.
                _PENDING.error = error

        self._c_function = _SIGNATURE(invoke)
        self.address = int(ctypes.cast(self._c_function, ctypes.c_void_p).value or 0)


def raise_callback_error() -> None:
    """Raise the exception, if any, that a callback raised during this thread's last kernel call."""
    error, _PENDING.error = _PENDING.error, None
    if error is not None:
        raise error


@intrinsic
def invoke_callback(typing_context: Any, address: Any, vectors: Any) -> Any:
    """Call the `Callback` at `address` with a tuple of contiguous vectors of equal length."""

    def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        arrays = [
            context.make_array(numba_type)(context, builder, value)
            for numba_type, value in zip(
                vectors, cgutils.unpack_tuple(builder, values[1]), strict=True
            )
        ]
        pointers = cgutils.alloca_once(builder, cgutils.voidptr_t, len(arrays))
        for i, array in enumerate(arrays):
            slot = builder.gep(pointers, [cgutils.int32_t(i)])
            builder.store(builder.bitcast(array.data, cgutils.voidptr_t), slot)
        integer = ir.IntType(64)
        prototype = ir.FunctionType(ir.VoidType(), [integer] * 3 + [pointers.type])
        sizes = [integer(len(arrays)), arrays[0].nitems, integer(vectors[0].dtype.bitwidth)]
        builder.call(builder.inttoptr(values[0], prototype.as_pointer()), [*sizes, pointers])
        return context.get_dummy_value()

    return types.void(types.int64, vectors), generate
