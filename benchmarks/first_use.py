"""The compilation time of a first fit, and the compilation count of a second process.

python benchmarks/first_use.py
"""

import os
import subprocess
import sys
import tempfile

PROGRAM = """
import sys, time
from numba.core import event
import deap_nn
X, y = deap_nn.problems.surface(2, random_state=0)
name = sys.argv[1]
started = time.perf_counter()
with event.install_recorder("numba:compile") as compiled:
    getattr(deap_nn, name)(random_state=0).fit(X, y > 0 if "Classifier" in name else y).predict(X)
print(f"{time.perf_counter() - started:.1f} s, {len(compiled.buffer) // 2} compilations")
"""


def main():
    print("| fit and predict | first process | second process |\n| --- | --- | --- |")
    for name in ("EvolvedEnsembleRegressor", "HybridGAClassifier"):
        with tempfile.TemporaryDirectory() as cache:
            environment = os.environ | {"NUMBA_CACHE_DIR": cache}
            command = [sys.executable, "-c", PROGRAM, name]
            outputs = [
                subprocess.check_output(command, env=environment, text=True).strip()
                for _ in range(2)
            ]
        print(f"| {name} | {outputs[0]} | {outputs[1]} |", flush=True)


if __name__ == "__main__":
    main()
