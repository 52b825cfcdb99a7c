"""The Wormhole target: the time to compile the matmul, and its cycles under wolfpine's cost model.

python benchmarks/wormhole.py [compile] [cycles]
"""

import os
import runpy
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import ml_dtypes
import numpy as np

from corelane.runtime.targets.tensix import WORMHOLE, launcher

EXAMPLES = Path(__file__).parent.parent / "examples"
# The example, the side of the grid, and the blocks.
CASES = [
    ("matmul", 1, (64, 64, 128)),
    ("matmul", 2, (64, 64, 128)),
    ("matmul", 4, (32, 32, 128)),
    ("matmul", 4, (32, 32, 32)),
    ("matmul_semaphores", 4, (32, 32, 32)),
]


def matmul(example, side):
    kernel = runpy.run_path(str(EXAMPLES / f"{example}.py"))["matmul"]
    return kernel.using(target="wormhole", grid=(side, side), fidelity=4)


def operands(size):
    a, b = np.random.default_rng(0).standard_normal((2, size, size)).astype(ml_dtypes.bfloat16)
    return a, b, np.full((size, size), np.nan, np.float32)


def compile_once():
    """From the kernel's source to five executables, in a process that has not loaded LLVM."""
    kernel, arguments = matmul("matmul", 8), (*operands(512), 64, 64, 64)
    start = time.perf_counter()
    compiled = kernel.lower(*arguments).compiled
    files = WORMHOLE.build(compiled.job(), listings=False).files
    print(f"{time.perf_counter() - start:.2f} s for {len(files)} executables, {sum(map(len, files.values())):,} bytes")


def compile_time():
    with tempfile.TemporaryDirectory() as cache:
        for _ in range(3):
            subprocess.run(
                [sys.executable, __file__, "once"], check=True, env={**os.environ, "CORELANE_CACHE_DIR": cache}
            )


def cycles():
    os.environ.update(CORELANE_WORMHOLE="wolfpine", TT_SIM_COST_MODEL="1")
    for example, side, blocks in CASES:
        a, b, out = operands(128)
        matmul(example, side)(a, b, out, *blocks)
        want = a.astype(np.float64) @ b.astype(np.float64)
        error = np.linalg.norm(out - want) / np.linalg.norm(want)
        assert error < 1e-3, error
        print(f"{example}, {side * side} cores, blocks {blocks}: {launcher.last_clocks[0]:,} cycles, error {error:.1e}")


if __name__ == "__main__":
    for name in sys.argv[1:] or ("compile", "cycles"):
        {"compile": compile_time, "cycles": cycles, "once": compile_once}[name]()
