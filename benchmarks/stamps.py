"""What time stamps cost: a measured matmul beside the same kernel as users run it.

python benchmarks/stamps.py [host] [wormhole] [gpu]

Ordinary calls and measured runs take turns, and the quickest of each is kept, so a busy machine slows both alike.
"""

import os
import sys
import time
from functools import partial
from pathlib import Path
from unittest import mock

import ml_dtypes
import numpy as np

sys.path.insert(0, str(Path(__file__).parent.parent))

import corelane.tile as T
from corelane.inspection.checking import first_launch
from corelane.runtime.driver.measurement import measure
from corelane.runtime.targets.tensix import launcher
from examples.matmul import matmul
from examples.tile_gemm import gemm

ROUNDS = 5
rng = np.random.default_rng(0)


def report(name, stamped, plain, unit, recording):
    count = sum(len(log.marks) + log.lost.sum() for launch in recording.launches for log in launch.logs)
    print(f"{name}: {stamped:,.0f} {unit} with {count:,} stamps, and {plain:,.0f} without: {stamped / plain:.3f}x")


def check(out, a, b, tolerance):
    want = a.astype(np.float64) @ b.astype(np.float64)
    assert np.linalg.norm(out - want) < tolerance * np.linalg.norm(want)


def host():
    """The time that the page shows, against an ordinary call's. Then both on one thread, by that thread's CPU time."""
    for size, blocks in ((2048, (256, 256, 128)), (1024, (256, 256, 128)), (512, (64, 64, 64)), (512, (32, 32, 32))):
        a, b = rng.standard_normal((2, size, size), np.float32)
        out = np.full((size, size), np.nan, np.float32)
        matmul(a, b, out, *blocks)
        check(out, a, b, 1e-5)
        name = f"host, {size}^3 in blocks of {blocks}"
        runs = [measure(matmul.lower(a, b, out, *blocks)) for _ in range(ROUNDS)]
        report(name, min(run.length for run in runs) / 1e3, min(run.seconds[1] for run in runs) * 1e6, "µs", runs[0])
        with mock.patch("time.perf_counter", time.thread_time):
            runs = [measure(matmul.using(threads=1).lower(a, b, out, *blocks)) for _ in range(ROUNDS)]
        report("  on one thread", *np.min([run.seconds for run in runs], axis=0) * 1e6, "µs of CPU time", runs[0])


def wormhole():
    """Cycles of wolfpine's cost model. An ordinary launch's are counted from outside, to the next 50."""
    os.environ.update(CORELANE_WORMHOLE="wolfpine", TT_SIM_COST_MODEL="1")
    kernel = matmul.using(target="wormhole", grid=(2, 2))
    for size, blocks in ((256, (128, 128, 64)), (128, (64, 64, 64)), (128, (32, 32, 32))):
        a, b = rng.standard_normal((2, size, size)).astype(ml_dtypes.bfloat16)
        out = np.full((size, size), np.nan, np.float32)
        kernel(a, b, out, *blocks)
        check(out, a, b, 1e-3)
        plain, run = sum(launcher.last_clocks), measure(kernel.lower(a, b, out, *blocks))
        report(f"wormhole, {size}^3 in blocks of {blocks}", run.length, plain, "cycles", run)


def gpu():
    """Both are timed by CUDA's events, and the stamps' own span is given beside them."""
    import torch

    for size in (4096, 8192):
        a, b = torch.randn(2, size, size, device="cuda", dtype=torch.bfloat16)
        call = partial(gemm, a, b, 128, 256, 64, dtype=T.bfloat16)
        want = a.float() @ b.float()
        assert (call().float() - want).norm() < 6e-3 * want.norm()
        runs = [measure(first_launch(call)) for _ in range(ROUNDS)]
        report(f"GPU, {size}^3", *np.min([run.seconds for run in runs], axis=0) * 1e6, "µs", runs[0])
        print(f"  from the first stamp to the last: {min(run.length for run in runs) / 1e3:,.0f} µs")


if __name__ == "__main__":
    for name in sys.argv[1:] or ("host", "wormhole"):
        {"host": host, "wormhole": wormhole, "gpu": gpu}[name]()
