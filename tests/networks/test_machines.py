"""Portability of the kernels to other CPUs and BLAS builds."""

import ctypes
import json
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest

from deap_nn.networks.kernels import blas, elementary, jit

# The modules are run from their files, since importing the whole package takes seconds.
PROGRAM = """
import json, runpy, sys
import numpy as np
functions, kernel = runpy.run_path(sys.argv[1]), runpy.run_path(sys.argv[2])["kernel"]
exp, sin, log = (functions[name] for name in ("exp", "sin", "log"))

@kernel
def apply(x, out):
    for i in range(len(x)):
        out[0, i], out[1, i], out[2, i] = exp(x[i]), sin(x[i]), log(abs(x[i]))

results = [np.empty((3, 64), dtype) for dtype in ("float32", "float64")]
for out in results:
    apply(np.linspace(-15.75, 15.75, 64, dtype=out.dtype), out)
print(json.dumps([out.tolist() for out in results]))
"""


def test_exp_sin_and_log_are_accurate_without_fused_multiply_add(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    command = [sys.executable, tmp_path / "program.py", elementary.__file__, jit.__file__]
    generic = os.environ | {"NUMBA_CPU_NAME": "generic", "NUMBA_CACHE_DIR": str(tmp_path)}
    single, double = json.loads(subprocess.check_output(command, env=generic))
    x = np.linspace(-15.75, 15.75, 64)
    expected = [np.exp(x), np.sin(x), np.log(abs(x))]
    np.testing.assert_allclose(single, expected, rtol=2e-5)
    np.testing.assert_allclose(double, expected, rtol=1e-13)


class FakeBlas:
    """A BLAS controller with a default of four threads, which stores its limit in `state`."""

    def __init__(self, state):
        self.state = state

    def get_num_threads(self):
        return getattr(self.state, "count", 4)

    def set_num_threads(self, count):
        self.state.count = count

    def info(self, debugging_info):
        is_local = isinstance(self.state, threading.local)
        return {"thread_limit_scope": "current_thread" if is_local else "process"}


@pytest.mark.parametrize("scope", [threading.local, SimpleNamespace])
@pytest.mark.parametrize("first_to_exit", [0, 1])
def test_blas_limit_lasts_until_each_thread_exits_and_is_then_restored(
    scope, first_to_exit, monkeypatch
):
    library, limit = FakeBlas(scope()), blas.single_threaded_blas
    monkeypatch.setattr(blas, "_find_libraries", lambda: [library])
    with ThreadPoolExecutor(1) as one, ThreadPoolExecutor(1) as two:
        threads = [one, two]

        def get_thread_counts():
            return [thread.submit(library.get_num_threads).result() for thread in threads]

        for thread in (one, two, two):
            thread.submit(limit.__enter__).result()
        two.submit(limit.__exit__).result()
        assert get_thread_counts() == [1, 1]
        threads[first_to_exit].submit(limit.__exit__).result()
        assert get_thread_counts()[1 - first_to_exit] == 1
        threads[1 - first_to_exit].submit(limit.__exit__).result()
        assert get_thread_counts() == [4, 4]


def test_blas_with_64_bit_integers_raises_import_error():
    def create_fake_ddot(integer):
        prototype = ctypes.CFUNCTYPE(
            ctypes.c_double, ctypes.POINTER(integer), *[ctypes.c_void_p] * 4
        )
        callbacks.append(prototype(lambda length, *vectors: max(length[0], 0)))
        return ctypes.cast(callbacks[-1], ctypes.c_void_p).value

    callbacks = []
    blas._check_32_bit_integers(create_fake_ddot(ctypes.c_int32))
    with pytest.raises(ImportError, match="64-bit integers"):
        blas._check_32_bit_integers(create_fake_ddot(ctypes.c_int64))
