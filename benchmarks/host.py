"""The host target, beside the better of torch and NumPy with the same number of threads.

python benchmarks/host.py [linear] [many] [matmul] [memory] [calls] [latency] [scaling]

`many` has sizes that suit a machine with many CPUs. Leave OPENBLAS_CORETYPE unset, for OpenBLAS to choose its kernel.
"""

import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import timeit
from functools import partial
from pathlib import Path

import numpy as np
import torch
from timing import compare

ROOT = Path(__file__).parent.parent
sys.path.insert(0, str(ROOT))

import corelane as cl  # noqa: E402
import corelane.tile as T  # noqa: E402
from corelane import ops  # noqa: E402
from examples import elementwise, matmul, matmul_semaphores, softmax  # noqa: E402

THREADS = int(os.environ.get("OMP_NUM_THREADS") or len(os.sched_getaffinity(0)))
torch.set_num_threads(THREADS)
os.environ["CORELANE_NUM_THREADS"] = str(THREADS)


def checked(kernel, inputs, expected, *blocks, tolerance=1e-5):
    """A function that launches the kernel, once its result has been compared with `expected`."""
    out = torch.full_like(expected, float("nan"))
    kernel(*inputs, out, *blocks)
    error = (out.double() - expected.double()).norm() / expected.double().norm()
    assert error < tolerance, error
    return partial(kernel, *inputs, out, *blocks)


def in_runs(functions, rounds=7):
    """Like `compare`, for the seconds of one call among many in a row, as a model makes them."""
    first = next(iter(functions.values()))
    count = max(1, int(0.03 / min(timeit.repeat(first, number=1, repeat=3))))
    runs = {name: partial(timeit.timeit, function, number=count) for name, function in functions.items()}
    return {name: seconds / count for name, seconds in compare(runs, rounds, pause=0.15).items()}


def linear(m, n, k, dtype=torch.float32):
    """The speed of `ops.linear` as a multiple of the better peer's."""
    x, weight = torch.randn(m, k).to(dtype), torch.randn(n, k).to(dtype)
    functions = {"ours": partial(ops.linear, x, weight), "torch": partial(torch.nn.functional.linear, x, weight)}
    if dtype is torch.float32:
        functions["NumPy"] = partial(np.matmul, x.numpy(), weight.numpy().T)
    expected = x.float() @ weight.float().T
    for _ in range(2):  # the second call takes the shortcut
        error = (functions["ours"]().float() - expected).norm() / expected.norm()
        assert error < (1e-5 if dtype is torch.float32 else 3e-3), error
    seconds = in_runs(functions)
    ratio = min(taken for name, taken in seconds.items() if name != "ours") / seconds["ours"]
    times = ", ".join(f"{name} {1e6 * taken:,.0f} us" for name, taken in seconds.items())
    print(f"linear {m} x {n} x {k}, {dtype}: {ratio:.2f}x, {2e-9 * m * n * k / seconds['ours']:.0f} GFLOP/s; {times}")
    return ratio


def linears():
    sizes = (2048,) * 3, (512,) * 3, (128,) * 3, (1, 4096, 4096), (16, 4096, 4096), (64, 64, 65536)
    ratios = [linear(*size) for size in sizes]
    print(f"geometric mean {statistics.geometric_mean(ratios):.2f}x, worst {min(ratios):.2f}x")


def many():
    for size in ((256,) * 3, (1024,) * 3, (1, 4096, 4096)):
        linear(*size)
    linear(4096, 4096, 4096, torch.bfloat16)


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


@T.jit
def rms_norm(x, weight, out):
    m, n = T.const("m, n")
    x: T.Tensor((m, n), "float32")
    weight: T.Tensor((n,), "float32")
    out: T.Tensor((m, n), "float32")
    with T.Kernel(m) as row:
        tile, work = T.alloc_shared((1, n), "float32"), T.alloc_fragment((1, n), "float32")
        total = T.alloc_fragment((1,), "float32")
        T.copy(x[row, 0], tile)
        for i, j in T.Parallel(1, n):
            work[i, j] = tile[i, j] * tile[i, j]
        T.reduce_sum(work, total)
        for i, j in T.Parallel(1, n):
            work[i, j] = tile[i, j] * T.rsqrt(total[i] / n + 1e-6) * weight[j]
        T.copy(work, out[row, 0])


@T.jit
def multiply_add(a, b, c, out, bm, bn):
    m, n = T.const("m, n")
    a: T.Tensor((m, n), "float32")
    b: T.Tensor((m, n), "float32")
    c: T.Tensor((m, n), "float32")
    out: T.Tensor((m, n), "float32")
    with T.Kernel(T.ceildiv(n, bn), T.ceildiv(m, bm)) as (column, row):
        for i, j in T.Parallel(bm, bn):
            y, x = row * bm + i, column * bn + j
            out[y, x] = a[y, x] * b[y, x] + c[y, x]


def memory():
    a, b, c, out = (torch.randn(4096, 4096) for _ in range(4))
    normed = torch.nn.functional.rms_norm(a, (4096,), b[0], 1e-6)
    assert torch.allclose(ops.rms_norm(a, b[0]), normed, atol=1e-5)
    cases = {
        f"a * b + c in blocks of {block}": (
            checked(elementwise.multiply_add.using(grid=grid), (a, b, c), a * b + c, block),
            partial(torch.addcmul, c, a, b, out=out),
        )
        for grid, block in (((16, 1), (16, 4096)), ((8, 8), (128, 128)), ((8, 8), (32, 32)))
    }
    cases |= {
        f"the same as a tile program, in {block}": (
            checked(multiply_add, (a, b, c), a * b + c, *block),
            partial(torch.addcmul, c, a, b, out=out),
        )
        for block in ((16, 4096), (128, 128), (32, 32))
    }
    cases |= {
        "RMS norm beside copy_": (checked(rms_norm, (a, b[0]), normed), partial(out.copy_, a)),
        "ops.rms_norm beside clone": (partial(ops.rms_norm, a, b[0]), a.clone),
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


@cl.kernel(grid=(1, 1))
def scale(x, out, factor: cl.float32):
    @cl.compute
    def compute():
        for i in cl.parallel(x.shape[0]):
            out[i] = x[i] * factor


@T.jit
def scale_tiles(x, out, factor: T.float32):
    n = T.dynamic("n")
    x: T.Tensor((n,), "float32")
    out: T.Tensor((n,), "float32")
    with T.Kernel(T.ceildiv(n, 256)) as block:
        for i in T.Parallel(256):
            out[block * 256 + i] = x[block * 256 + i] * factor


def microseconds(function):
    return 1e6 * statistics.median(timeit.repeat(function, number=300, repeat=31)) / 300


def calls():
    numbers = itertools.count()
    libraries = {"torch": torch.ones, "NumPy": partial(np.ones, dtype=np.float32)}
    if torch.cuda.is_available():
        libraries["the GPU"] = partial(torch.ones, device="cuda")
    kernels = {"an explicit kernel": scale, "a tile program": scale_tiles}
    for (name, kernel), (library, make) in itertools.product(kernels.items(), libraries.items()):
        pairs = [(make(n), make(n)) for n in (256, 512)]
        kernel, (x, out), turns = kernel.using(), pairs[0], itertools.cycle(pairs)
        anew = microseconds(lambda kernel=kernel, x=x, out=out: kernel(x, out, float(next(numbers))))
        assert out[-1] == next(numbers) - 1
        in_turn = microseconds(lambda kernel=kernel, turns=turns: kernel(*next(turns), 2.0))
        assert all(out[-1] == 2 for _, out in pairs)
        print(f"{name} on {library}'s tensors: {anew:.1f} us with a new scalar, {in_turn:.1f} us on two shapes in turn")
    tensors = [torch.randn(32, 32) for _ in range(4)]
    tiny = elementwise.multiply_add.using(grid=(1, 1))
    for name, arguments in (("torch", tensors), ("NumPy", [tensor.numpy() for tensor in tensors])):
        tiny(*arguments)
        assert torch.allclose(tensors[3], tensors[0] * tensors[1] + tensors[2], atol=1e-5)
        print(f"a cached launch on four {name} tensors: {microseconds(partial(tiny, *arguments)):.1f} us")
    ours, theirs = (microseconds(partial(f, *tensors[:2])) for f in (ops.linear, torch.nn.functional.linear))
    print(f"ops.linear at 32^3: {ours:.1f} us; torch {theirs:.1f} us")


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
    parts = {"linear": linears, "many": many, "matmul": matmuls, "memory": memory, "calls": calls}
    parts |= {"latency": latency, "scaling": scaling}
    print(f"{THREADS} threads")
    for name in sys.argv[1:] or parts:
        parts[name]()
