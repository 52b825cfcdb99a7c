"""Explicit kernels on the host, beside torch with the same number of threads.

python benchmarks/host.py [matmul] [memory] [latency] [scaling]
"""

import json
import os
import subprocess
import sys
import tempfile
import time
import timeit
from functools import partial
from pathlib import Path

import torch
from timing import compare

ROOT = Path(__file__).parent.parent
sys.path.insert(0, str(ROOT))

from examples import elementwise, matmul, matmul_semaphores, softmax  # noqa: E402

THREADS = torch.get_num_threads()


def checked(kernel, inputs, expected, *blocks, tolerance=1e-5):
    """A function that launches the kernel, once its result has been compared with `expected`."""
    out = torch.full_like(expected, float("nan"))
    kernel(*inputs, out, *blocks)
    error = (out.double() - expected.double()).norm() / expected.double().norm()
    assert error < tolerance, error
    return partial(kernel, *inputs, out, *blocks)


def matmuls():
    channels = matmul.matmul.using(threads=THREADS)
    semaphores = matmul_semaphores.matmul.using(threads=THREADS, grid=(4, 4))
    for m, k, n in ((2048, 2048, 2048), (4096, 1024, 3072)):
        a, b = torch.randn(m, k), torch.randn(k, n)
        narrow, want = (a.bfloat16(), b.bfloat16()), a @ b
        seconds = compare(
            {
                "torch.mm": partial(torch.mm, a, b, out=torch.empty(m, n)),
                "channels": checked(channels, (a, b), want),
                "semaphores": checked(semaphores, (a, b), want, 256, 256, 256),
                "bfloat16": checked(channels, narrow, want.bfloat16(), tolerance=1e-2),
                "one thread": checked(channels.using(threads=1), (a, b), want),
            }
        )
        print(f"matmul {m} x {k} x {n}:", {name: f"{2e-9 * m * n * k / t:.0f} GFLOP/s" for name, t in seconds.items()})
        for ours, peer in (
            ("channels", "torch.mm"),
            ("semaphores", "torch.mm"),
            ("bfloat16", "channels"),
            ("channels", "one thread"),
        ):
            print(f"  {ours}: {seconds[peer] / seconds[ours]:.2f}x {peer}")


def memory():
    a, b, c, out = (torch.randn(4096, 4096) for _ in range(4))
    cases = {
        "a * b + c": (
            checked(elementwise.multiply_add.using(threads=THREADS, grid=(16, 1)), (a, b, c), a * b + c, (16, 4096)),
            partial(torch.addcmul, c, a, b, out=out),
        ),
        "softmax": (
            checked(softmax.softmax.using(threads=THREADS), (a,), a.softmax(1), 1),
            partial(torch.softmax, a, 1, out=out),
        ),
    }
    for name, (ours, theirs) in cases.items():
        seconds = compare({"ours": ours, "torch": theirs}, rounds=21)
        print(f"{name} on 4096 x 4096: {1e3 * seconds['ours']:.1f} ms, {seconds['torch'] / seconds['ours']:.2f}x torch")


# A new process. The launch is put off, so that the time of a call is all that comes before it.
CHILD = """
import json, re, sys, time
# Unlike getrusage's, this peak is not inherited from the parent.
peak = lambda: int(re.search(r"VmHWM:\\s+(\\d+)", open("/proc/self/status").read())[1])
start = time.perf_counter()
import corelane
imported = time.perf_counter()
import numpy as np
from examples.matmul import matmul
size, side, block = map(int, sys.argv[1:])
a, b, out = np.random.default_rng(0).random((3, size, size), np.float32)
before = peak()
from corelane.runtime.targets.host import HOST as host
load, host.load = host.load, lambda *job: (run := load(*job)) and (lambda *args: launched.append((run, args)))
launched, begun = [], time.perf_counter()
matmul.using(grid=(side, side))(a, b, out, block, block, 128)
first = time.perf_counter() - begun
matmul.using(grid=(side, side))(a, b, out, block, block, 128)
second = time.perf_counter() - begun - first
launched[0][0](*launched[0][1])
assert np.allclose(out[-1], np.einsum("k,kj->j", a[-1], b), rtol=1e-3)
grown = (peak() - before) / 1024
print(json.dumps({"import": imported - start, "first": first, "second": second, "grown": grown}))
"""


def in_new_process(cache, size=2048, side=4, block=256):
    command = [sys.executable, "-W", "ignore", "-c", CHILD, str(size), str(side), str(block)]
    environment = os.environ | {"CORELANE_CACHE_DIR": cache, "PYTHONDONTWRITEBYTECODE": ""}  # as when installed
    return json.loads(subprocess.run(command, cwd=ROOT, env=environment, stdout=subprocess.PIPE, check=True).stdout)


def latency():
    runs = []
    for _ in range(5):
        with tempfile.TemporaryDirectory() as cache:
            runs.append((in_new_process(cache), in_new_process(cache)))

    def median(which, figure):
        return 1e3 * sorted(run[which][figure] for run in runs)[2]

    print(f"import corelane: {median(1, 'import'):.0f} ms")
    print(f"matmul, cold, with the proof and an empty cache: {median(0, 'first'):.0f} ms")
    print(f"matmul from disk: {median(1, 'second'):.0f} ms; {median(1, 'first'):.0f} ms as a process's first kernel")
    tensors = [torch.randn(32, 32) for _ in range(4)]
    tiny = elementwise.multiply_add.using(grid=(1, 1))
    for name, arguments in (("torch", tensors), ("NumPy", [tensor.numpy() for tensor in tensors])):
        tiny(*arguments)
        assert torch.allclose(tensors[3], tensors[0] * tensors[1] + tensors[2], atol=1e-5)
        each = (
            sorted(timeit.repeat(partial(tiny, *arguments), number=2000, repeat=9, timer=time.perf_counter))[4] / 2000
        )
        print(f"a cached launch on four {name} tensors: {1e6 * each:.1f} us")


def scaling():
    for size, side, block in ((512, 4, 128), (2048, 4, 128), (8192, 4, 128), (2048, 16, 128), (2048, 64, 32)):
        with tempfile.TemporaryDirectory() as cache:
            run = in_new_process(cache, size, side, block)
        declared = side * side * 4 * (4 * block * 128 + 2 * block * block) / 2**20
        print(
            f"{size}^3 on {side} x {side}: cold compile {1e3 * run['first']:.0f} ms; "
            f"{run['grown']:.0f} MiB beyond the tensors, with {declared:.0f} MiB of buffers declared"
        )


if __name__ == "__main__":
    parts = {"matmul": matmuls, "memory": memory, "latency": latency, "scaling": scaling}
    print(f"{THREADS} threads")
    for name in sys.argv[1:] or parts:
        parts[name]()
