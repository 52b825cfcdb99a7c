"""What time stamps cost: a measured matmul beside the same kernel as users run it.

python benchmarks/stamps.py [host] [wormhole] [gpu]

Ordinary calls and measured runs take turns, and the quickest of each is kept, so a busy machine slows both alike.
"""

import sys
import time
from pathlib import Path
from unittest import mock

import numpy as np

sys.path.insert(0, str(Path(__file__).parent.parent))

from corelane.runtime.driver.measurement import measure
from examples.matmul import matmul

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


if __name__ == "__main__":
    for name in sys.argv[1:] or ("host",):
        {"host": host}[name]()
