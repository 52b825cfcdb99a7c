"""Memory over many launches and many compilations, and whole passes over tensors of more than 2**31 elements.

Each part runs in a fresh process. It exits with 1 if memory is still growing at the end of a run.
"""

import argparse
import functools
import gc
import itertools
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import corelane as cl
import corelane.tile as T

ALLOWED_MIB = 8  # of growth in the last three tenths, by when every cache has filled


def resident_mib():
    gc.collect()
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 2**20


@cl.kernel(grid=(1, 2))
def explicit_add(x: cl.Tensor(("m", "n")), out: cl.Tensor(("m", "n")), amount, block=(1, 16)):
    blocks, results = cl.CircularBuffer(block, x.dtype), cl.CircularBuffer(block, x.dtype)
    mine = cl.distribute(out, block)

    @cl.datamovement
    def move():
        for i, j in mine:
            with blocks.reserve() as slot:
                cl.copy(x.block(i, j), slot).wait()
            with results.wait() as slot:
                cl.copy(slot, out.block(i, j)).wait()

    @cl.compute
    def add():
        for _ in mine:
            with blocks.wait() as slot, results.reserve() as result:
                result.store(slot + amount)


@T.jit
def tile_add(x, out, amount, block=(1, 16), dtype=T.int32):
    m, n = T.dynamic("m, n")
    x: T.Tensor((m, n), dtype)
    out: T.Tensor((m, n), dtype)
    with T.Kernel(T.ceildiv(n, block[1]), T.ceildiv(m, block[0])) as (bx, by):
        for i, j in T.Parallel(*block):
            out[by * block[0] + i, bx * block[1] + j] = x[by * block[0] + i, bx * block[1] + j] + amount


KERNELS = explicit_add, tile_add


def watch(what, count, step):
    """Report memory at each tenth of a run, and say whether it has settled."""
    sizes = []
    print(f"MiB in use after each tenth of {count:,} {what}:", end="")
    for tenth in range(10):
        for number in range(tenth * count // 10, (tenth + 1) * count // 10):
            step(number)
        sizes.append(resident_mib())
        print(f" {sizes[-1]:.1f}", end="", flush=True)
    print()
    return sizes[9] - sizes[6] < ALLOWED_MIB


def checked(kernel, size, amount):
    x = np.arange(size, dtype=np.int32).reshape(1, size)
    out = np.full_like(x, -1)
    kernel(x, out, amount)
    assert (out == x + amount).all()


def launches():
    """Fresh tensors every time, in 101 sizes. The languages take turns."""
    return watch("launches", 100_000, lambda n: checked(KERNELS[n % 2], 1 + n % 101, 1))


def compiles():
    """Each amount is another constant, so nothing comes from a cache."""
    return watch("compiles", 1_000, lambda n: checked(KERNELS[n % 2], 20, n + 1))


def huge():
    size = 2**31 + 2**20 + 7
    pattern = np.random.default_rng(0).integers(0, 100, 1_000_003, np.int8)  # a wrapped index meets another value
    memory = np.empty(size, np.int8)
    pieces = [memory[start : start + len(pattern)] for start in range(0, size, len(pattern))]
    for piece in pieces:
        piece[:] = pattern[: len(piece)]
    kernels = {"explicit": explicit_add, "tile": functools.partial(tile_add, dtype=T.int8)}
    layouts = [(1, (1, 1 << 15)), (46_349, (64, 512))]
    for iteration, (language, (rows, block)) in enumerate(itertools.product(kernels, layouts), 1):
        x = memory[: size // rows * rows].reshape(rows, -1)
        kernels[language](x, x, 1, block)
        memory[x.size :] += 1
        assert x.size > 2**31 and all(np.array_equal(piece, pattern[: len(piece)] + iteration) for piece in pieces)
        print(f"{language}: all {x.size:,} elements of a {x.shape} tensor are right, in place", flush=True)
    return True


PARTS = {"launches": launches, "compiles": compiles, "huge": huge}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", nargs="?", choices=PARTS)
    if part := parser.parse_args().part:
        with tempfile.TemporaryDirectory() as os.environ["CORELANE_CACHE_DIR"]:
            return int(not PARTS[part]())
    return max(abs(subprocess.run([sys.executable, __file__, part]).returncode) for part in PARTS)


if __name__ == "__main__":
    sys.exit(main())
