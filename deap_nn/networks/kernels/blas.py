"""SciPy's LAPACK routines for use in kernels, and the limit on BLAS threads.

Numba's `np.linalg` cannot work in place, and raises if a Cholesky factorization fails.
"""

import ctypes
import threading
from functools import cache
from typing import Any, ClassVar

from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import get_cython_function_address, intrinsic
from threadpoolctl import OpenBLASController, ThreadpoolController

NON_UNIT_DIAGONAL, LOWER = ord("N"), ord("L")


def _check_32_bit_integers(ddot_address: int) -> None:
    """Raise ImportError for an ILP64 BLAS, which would misread 32-bit size arguments."""
    ddot = ctypes.CFUNCTYPE(ctypes.c_double, *[ctypes.c_void_p] * 5)(ddot_address)
    # `length` is 1 as a 32-bit integer, and negative as a 64-bit one, for which ddot returns 0.
    length = ctypes.byref(ctypes.c_int64(1 - 2**32))
    vector, stride = ctypes.byref(ctypes.c_double(1)), ctypes.byref(ctypes.c_int64(1))
    if ddot(length, vector, stride, vector, stride) != 1:
        raise ImportError(
            "deap_nn needs a SciPy whose BLAS takes 32-bit integers (LP64), as in SciPy's own "
            "wheels. This one takes 64-bit integers (ILP64)."
        )


_check_32_bit_integers(get_cython_function_address("scipy.linalg.cython_blas", "ddot"))


def _bind_routine(name: str) -> Any:
    """Return an intrinsic that calls LAPACK's `name` in the precision of its array arguments.

    The intrinsic takes one tuple. Floats are cast to that precision. An array passes a pointer to
    its first element, and `(array, i)` a pointer to its flat index `i`.
    """
    for prefix in "sd":
        function_address = get_cython_function_address("scipy.linalg.cython_lapack", prefix + name)
        binding.add_symbol(f"deap_nn_{prefix}{name}", function_address)

    def define(typing_context: Any, arguments: Any) -> Any:
        base_types = [_get_base_type(type_) for type_ in arguments]
        float_type = next(type_.dtype for type_ in base_types if isinstance(type_, types.Array))

        def generate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
            pointers = [
                builder.bitcast(
                    _emit_pointer(context, builder, type_, value, float_type), cgutils.voidptr_t
                )
                for type_, value in zip(
                    arguments, cgutils.unpack_tuple(builder, values[0]), strict=True
                )
            ]
            symbol = f"deap_nn_{'s' if float_type == types.float32 else 'd'}{name}"
            prototype = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t] * len(pointers))
            builder.call(
                cgutils.get_or_insert_function(builder.module, prototype, symbol), pointers
            )
            return context.get_dummy_value()

        return types.void(arguments), generate

    define.__name__ = define.__qualname__ = name
    return intrinsic(define)


def _get_base_type(type_: Any) -> Any:
    return getattr(type_, "types", [type_])[0]


def emit_address(context: Any, builder: Any, type_: Any, value: Any) -> Any:
    """Emit a pointer to an array's first element, or to the element `(array, flat_index)`."""
    if isinstance(type_, types.BaseTuple):
        array, offset = cgutils.unpack_tuple(builder, value)
        return builder.gep(emit_address(context, builder, _get_base_type(type_), array), [offset])
    return context.make_array(type_)(context, builder, value).data


def _emit_pointer(context: Any, builder: Any, type_: Any, value: Any, float_type: Any) -> Any:
    if isinstance(type_, types.BaseTuple | types.Array):
        return emit_address(context, builder, type_, value)
    # Character arguments are passed as int32, whose first byte is the character if little-endian.
    scalar_type = float_type if isinstance(type_, types.Float) else types.int32
    return cgutils.alloca_once_value(builder, context.cast(builder, value, type_, scalar_type))


potrf, potrs, trtri = (_bind_routine(name) for name in ("potrf", "potrs", "trtri"))


def _set_thread_count(library: Any, count: int) -> None:
    # threadpoolctl ignores changes to OpenBLAS from all threads but the first that limited it.
    OpenBLASController.clear_controlling_thread(force=True)
    library.set_num_threads(count)
    OpenBLASController.clear_controlling_thread(force=True)


@cache
def _find_libraries() -> list[Any]:
    return ThreadpoolController().select(user_api="blas").lib_controllers


@cache
def _has_thread_local_limit(library: Any) -> bool:
    return bool(library.info(debugging_info=True)["thread_limit_scope"] == "current_thread")


class _BlasThreadLimiter(threading.local):
    """Limits BLAS to one thread, for reproducible sums and to avoid oversubscription.

    `threadpool_limits` restores a process-wide limit when the first thread exits, which changes
    the results of threads that are still running. This class restores it when the last one exits.
    Every thread that calls BLAS must enter, because some libraries (MKL) have thread-local limits.
    """

    _lock = threading.Lock()
    _entry_count = 0
    _process_limits: ClassVar[dict[Any, int]] = {}

    def __init__(self) -> None:
        self._thread_limit_stack: list[dict[Any, int]] = []

    def __enter__(self) -> None:
        thread_limits: dict[Any, int] = {}
        with self._lock:
            for library in _find_libraries():
                if (count := library.get_num_threads() or 1) > 1:
                    is_local = _has_thread_local_limit(library)
                    (thread_limits if is_local else self._process_limits)[library] = count
                    _set_thread_count(library, 1)
            _BlasThreadLimiter._entry_count += 1
            self._thread_limit_stack.append(thread_limits)

    def __exit__(self, *exception: object) -> None:
        with self._lock:
            limits = self._thread_limit_stack.pop()
            _BlasThreadLimiter._entry_count -= 1
            if not self._entry_count:
                limits |= self._process_limits
                self._process_limits.clear()
            for library, count in limits.items():
                _set_thread_count(library, count)


single_threaded_blas = _BlasThreadLimiter()
