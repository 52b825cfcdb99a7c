"""Tile programs on the host, beside torch and TileLang's own CPU target, and how long they take to compile.

    python benchmarks/tile.py [gemm] [attention] [norm] [compile] [--tilelang PYTHON]

PYTHON is an interpreter with the real TileLang and torch. It runs tilelang_cpu.py, in a process of its own.
"""

import argparse
import os
import runpy
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

from timing import compare

import corelane.tile as T

HERE = Path(__file__).parent
GEMMS = ((2048, 2048, 2048), (1999, 2113, 1777))
GEMM_TILES = ((128, 128, 64), (64, 64, 32))


def example(name):
    return runpy.run_path(str(HERE.parent / "examples" / f"tile_{name}.py"))[name]


def report(title, ours, peer, theirs, tilelang, rounds=9):
    """One row of the table. `tilelang` is the command that prints TileLang's seconds, if there is one."""
    times = compare({"ours": ours, "theirs": theirs}, rounds)
    elements = [title, f"{times['ours'] * 1e3:.1f} ms", peer, f"{times['theirs'] / times['ours']:.2f}x", ""]
    if tilelang:
        seconds = float(subprocess.run(tilelang, capture_output=True, text=True, check=True).stdout.split()[-1])
        elements[-1] = f"{seconds * 1e3:.0f} ms, {seconds / times['ours']:.1f}x"
    print(f"| {' | '.join(elements)} |", flush=True)


def gemm(torch, tilelang):
    kernel = example("gemm")
    for m, k, n in GEMMS:
        a, b = torch.randn(m, k), torch.randn(k, n)
        for tiles in GEMM_TILES:
            ours = partial(kernel, a, b, *tiles)
            torch.testing.assert_close(ours(), a @ b, rtol=1e-3, atol=2e-3)
            peer = tilelang and tiles == GEMM_TILES[0] and [*tilelang, "gemm", *map(str, (m, k, n))]
            title = f"GEMM {m} x {k} x {n}, tiles {' x '.join(map(str, tiles))}"
            report(title, ours, "`torch.mm`", partial(torch.mm, a, b), peer, 7)


def attention(torch, tilelang):
    q, k, v = torch.randn(3, 1, 8, 2048, 64)
    ours = partial(example("attention"), q, k, v)
    theirs = partial(torch.nn.functional.scaled_dot_product_attention, q, k, v, is_causal=True)
    torch.testing.assert_close(ours(), theirs(), rtol=1e-3, atol=1e-4)
    report("causal attention, 8 heads of 2048 x 64", ours, "SDPA", theirs, tilelang and [*tilelang, "attention"])


def rms_norm_into(m, n, rows=4):
    """Like `copy_`, it writes to memory that exists: faulting in 64 MiB of new pages takes longer than either."""

    @T.prim_func
    def rms_norm(x: T.Tensor((m, n), T.float32), weight: T.Tensor((n,), T.float32), out: T.Tensor((m, n), T.float32)):
        with T.Kernel(T.ceildiv(m, rows)) as block:
            tile, gain = T.alloc_shared((rows, n), T.float32), T.alloc_shared((n,), T.float32)
            work, scale = T.alloc_fragment((rows, n), T.float32), T.alloc_fragment((rows,), T.float32)
            T.copy(x[block * rows, 0], tile)
            T.copy(weight, gain)
            for i, j in T.Parallel(rows, n):
                work[i, j] = tile[i, j] * tile[i, j]
            T.reduce_sum(work, scale)
            for i in T.Parallel(rows):
                scale[i] = T.rsqrt(scale[i] / n + 1e-6)
            for i, j in T.Parallel(rows, n):
                work[i, j] = tile[i, j] * scale[i] * gain[j]
            T.copy(work, out[block * rows, 0])

    return T.compile(rms_norm)


def norm(torch, tilelang):
    x, weight, out = torch.randn(4096, 4096), torch.randn(4096), torch.full((4096, 4096), torch.nan)
    ours = partial(rms_norm_into(*x.shape), x, weight, out)
    ours()
    torch.testing.assert_close(out, torch.nn.functional.rms_norm(x, (4096,), weight, 1e-6), rtol=1e-4, atol=1e-5)
    report("RMS norm, 4096 x 4096", ours, "`copy_`", partial(out.copy_, x), tilelang and [*tilelang, "norm"], 15)


SIZES = {
    "gemm": ({"m": 256, "n": 256, "k": 256}, {"m": 4096, "n": 4096, "k": 4096}, dict.fromkeys("mnk", 1 << 20)),
    "attention": tuple(
        {"batch": batch, "heads": heads, "kv_heads": 8, "length": length, "dim": 64}
        for batch, heads, length in ((1, 8, 2048), (64, 64, 1 << 17))
    ),
    "rms_norm": ({"n": 4096},),
}


def stage_seconds():
    """The polyhedral stage alone, with nothing remembered and islpy imported."""
    import islpy  # noqa: F401

    from corelane.dataflow.machine.mesh import find_mesh
    from corelane.polyhedral import derive

    print("\n| polyhedral stage | sizes | generic | n150 | h100 |\n" + "| --- " * 5 + "|")
    for name, cases in SIZES.items():
        for sizes in cases:
            tiled = example(name).get_tir(**sizes).kernel
            meshes = {mesh: partial(derive, tiled, find_mesh(mesh)) for mesh in ("generic", "n150", "h100")}
            elements = [f"{seconds:.3f} s" for seconds in compare(meshes, 3, 0).values()]
            print(f"| {name} | {', '.join(map(str, sizes.values()))} | {' | '.join(elements)} |", flush=True)


def first_call(name):
    """Print what the first call takes beyond the second, in a new process that has imported corelane.tile."""
    import numpy as np

    shapes = {"gemm": [(2048, 2048)] * 2, "attention": [(1, 8, 2048, 64)] * 3, "rms_norm": [(4096, 4096), (4096,)]}
    call, times = partial(example(name), *(np.ones(shape, np.float32) for shape in shapes[name])), []
    for _ in range(2):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    print(times[0] - times[1])


def compile_seconds():
    stage_seconds()
    print("\n| first call, less its run | cold | from the disk cache |\n" + "| --- " * 3 + "|")
    for name in SIZES:
        with tempfile.TemporaryDirectory() as folder:
            command, settings = [sys.executable, __file__, "--first-call", name], {"CORELANE_CACHE_DIR": folder}
            runs = [subprocess.check_output(command, env=os.environ | settings) for _ in range(2)]
        print(f"| {name} | {float(runs[0]):.2f} s | {float(runs[1]):.2f} s |", flush=True)


def main():
    kernels = {"gemm": gemm, "attention": attention, "norm": norm}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", default=[*kernels, "compile"])
    parser.add_argument("--tilelang", metavar="PYTHON")
    parser.add_argument("--first-call", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if unknown := set(options.parts) - {*kernels, "compile"}:
        parser.error(f"there is no benchmark {unknown.pop()!r}")
    if options.first_call:
        return first_call(options.first_call)
    if chosen := [kernels[part] for part in options.parts if part in kernels]:
        import torch

        torch.manual_seed(0)
        print("| float32 | Corelane | peer | speed against it | TileLang's CPU target |\n" + "| --- " * 5 + "|")
        for benchmark in chosen:
            benchmark(torch, options.tilelang and [options.tilelang, str(HERE / "tilelang_cpu.py")])
    if "compile" in options.parts:
        compile_seconds()


if __name__ == "__main__":
    main()
