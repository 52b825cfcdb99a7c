"""The Wormhole target: the time to compile the matmul, and cycles under wolfpine's cost model.

python benchmarks/wormhole.py [compile] [cycles] [products]
"""

import itertools
import os
import runpy
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import ml_dtypes
import numpy as np

import corelane as cl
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


@cl.kernel(grid=(1, 1))
def repeated_product(a, b, out, steps=1):
    """A matmul's loop over K with the reads left out: every step is handed the same two blocks."""
    left, right = cl.CircularBuffer(a.shape, a.dtype), cl.CircularBuffer(b.shape, b.dtype)
    done = cl.CircularBuffer(out.shape, out.dtype, depth=1)

    @cl.datamovement
    def move():
        for step in range(steps):
            with left.reserve() as p, right.reserve() as q:
                if step < 2:
                    cl.copy(a, p).wait()
                    cl.copy(b, q).wait()
        with done.wait() as result:
            cl.copy(result, out).wait()

    @cl.compute
    def multiply():
        total = cl.zeros(out.shape)
        for _ in range(steps):
            with left.wait() as p, right.wait() as q:
                total += p @ q
        with done.reserve() as result:
            result.store(total)


def products(target="wormhole", blocks=((128, 128, 128), (64, 128, 128))):
    """Cycles for one 32 x 32 x 32 product: what two more steps of K cost, over the products in them."""
    os.environ.update({f"CORELANE_{target.upper()}": "wolfpine", "TT_SIM_COST_MODEL": "1"})
    for (rows, inner, columns), phases in itertools.product(blocks, (4, 1)):
        a, b, out = operands(128)
        a, b, clocks = a[:rows, :inner], b[:inner, :columns], []
        kernel = repeated_product.using(target=target, fidelity=phases, check=False)
        for steps in (3, 5):
            out = np.full((rows, columns), np.nan, np.float32)
            kernel(a, b, out, steps)
            want = steps * (a.astype(np.float64) @ b.astype(np.float64))
            error = np.linalg.norm(out - want) / np.linalg.norm(want)
            assert error < (1e-3 if phases == 4 else 5e-2), error
            clocks += launcher.last_clocks
        each = (clocks[1] - clocks[0]) / (2 * rows * inner * columns / 32**3)
        print(f"{target}, blocks {rows} x {inner} x {columns}, fidelity {phases}: {each:.1f} cycles, error {error:.1e}")


if __name__ == "__main__":
    for name in sys.argv[1:] or ("compile", "cycles", "products"):
        {"compile": compile_time, "cycles": cycles, "products": products, "once": compile_once}[name]()
