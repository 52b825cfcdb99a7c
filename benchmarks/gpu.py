"""Kernels on a GPU, beside torch and Triton. Every result is checked first.

python benchmarks/gpu.py [gemm] [multicast] [attention] [memory] [latency]
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
import timeit
from functools import partial
from itertools import count, cycle
from pathlib import Path
from unittest import mock

ROOT = Path(__file__).parent.parent
sys.path.insert(0, str(ROOT))

import torch  # noqa: E402
import torch.nn.functional as F  # noqa: E402
from torch.nn.attention import SDPBackend, sdpa_kernel  # noqa: E402

import corelane as cl  # noqa: E402
import corelane.tile as T  # noqa: E402
from benchmarks import gpu_kernels as kernels  # noqa: E402
from benchmarks.gpu_peers import triton_add, triton_gemms  # noqa: E402
from corelane import ops  # noqa: E402
from examples.elementwise import multiply_add  # noqa: E402
from examples.matmul import matmul  # noqa: E402
from examples.softmax import softmax  # noqa: E402
from examples.tile_attention import attention  # noqa: E402
from examples.tile_gemm import gemm  # noqa: E402
from examples.tile_rms_norm import rms_norm  # noqa: E402

random = partial(torch.randn, device="cuda", dtype=torch.bfloat16)


def burst(function, repeats=11, lead=0):
    """The median seconds of single launches on a rested card, with its cache flushed before each."""
    flush = torch.empty(512 << 20, dtype=torch.uint8, device="cuda")
    torch.cuda.synchronize()
    time.sleep(0.1)
    events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(repeats)]
    for start, end in events:
        if lead:
            torch.cuda._sleep(lead)
        flush.zero_()  # it also keeps the host ahead, so that launching stays out of the time
        start.record()
        function()
        end.record()
    cl.synchronize()
    torch.cuda.synchronize()
    return statistics.median(start.elapsed_time(end) for start, end in events) / 1e3


def compare(title, work, unit, candidates, rounds=3):
    """Print each one's rate in 1e12 a second, and its ratio to the first one's."""
    times = {name: [] for name in candidates}
    for _ in range(rounds):
        for name, function in candidates.items():
            times[name].append(burst(function))
    rates = {name: work / statistics.median(seconds) / 1e12 for name, seconds in times.items()}
    first = next(iter(rates.values()))
    print(f"{title}, {unit}: " + "; ".join(f"{n} {r:.4g} ({r / first:.3f}x)" for n, r in rates.items()), flush=True)


def checked(function, want, out=None, tolerance=6e-3):
    """The function, once what it returns or writes to `out` has been compared with `want`."""
    stale = torch.full_like(want, float("nan")) if out is None else out.fill_(float("nan"))
    del stale  # an output that is allocated next takes its place
    result = function()
    got = (result if out is None else out).float()
    error = (got - want.float()).norm() / want.float().norm()
    assert error < tolerance, error
    return function


def gemms():
    explicit = matmul.using(grid=(8, 16), check=False)
    for m, n, k in ((4096, 4096, 4096), (8192, 8192, 8192)):
        a, b, out = random(m, k), random(k, n), random(m, n)
        want, tile = a @ b, partial(gemm, a, b, 128, 256, 64, dtype=T.bfloat16)
        candidates = {
            "torch.matmul": partial(torch.matmul, a, b, out=out),
            "tile": checked(tile, want),
            "explicit": checked(partial(explicit, a, b, out, 128, 256, 64), want, out),
            "Triton": min((checked(each, want, out) for each in triton_gemms(a, b, out)), key=burst),
            "tile, sm_80 path": checked(partial(portable(gemm), a, b, 256, 128, 64, T.bfloat16, stages=2), want),
        }
        compare(f"GEMM {m} x {n} x {k}", 2 * m * n * k, "TFLOP/s", candidates)
    others = {(64, 8192, 8192): (64, 64, 128), (5000, 3008, 2560): (128, 192, 64), (5000, 3000, 2504): (128, 256, 64)}
    for (m, n, k), blocks in others.items():
        a, b = random(m, k), random(k, n)
        tile = checked(partial(gemm, a, b, *blocks, dtype=T.bfloat16), a @ b)
        compare(
            f"GEMM {m} x {n} x {k}", 2 * m * n * k, "TFLOP/s", {"torch.matmul": lambda a=a, b=b: a @ b, "tile": tile}
        )
    a, b = (random(8192, 8192).to(torch.float8_e4m3fn) for _ in range(2))
    one, want = torch.ones((), device="cuda"), a.bfloat16() @ b.bfloat16().T
    candidates = {
        "torch._scaled_mm": checked(partial(torch._scaled_mm, a, b.T, one, one, out_dtype=torch.bfloat16), want),
        "explicit": checked(partial(explicit, a, b.T, out, 128, 256, 128), want, out),
    }
    compare("float8 GEMM 8192 x 8192 x 8192", 2 * 8192**3, "TFLOP/s", candidates)
    x, weight, bias = random(4096, 4096), random(4096, 4096) / 64, random(4096)
    want = F.gelu(F.linear(x.float(), weight.float(), bias.float()))
    candidates = {
        "torch linear, gelu": lambda: F.gelu(F.linear(x, weight, bias)),
        "tile": checked(partial(kernels.linear_gelu, x, weight, bias), want),
    }
    compare("GEMM + bias + GELU 4096 x 4096 x 4096", 2 * 4096**3, "TFLOP/s", candidates)


def multicasts():
    """The evidence for the compiler's rule, which is overruled here both ways."""
    for m, n, k in (
        (2048,) * 3,
        (8192,) * 3,
        (64, 8192, 8192),
        (4096, 4096, 4104),
        (4096, 4104, 4096),
        (5000, 3000, 2504),
    ):
        a, b, blocks = random(m, k), random(k, n), (64, 64, 128) if m == 64 else (128, 256, 64)
        candidates = {}
        for name, wanted in (("unshared", False), ("multicast", True)):
            with (
                tempfile.TemporaryDirectory() as folder,
                mock.patch.dict(os.environ, CORELANE_CACHE_DIR=folder),
                mock.patch("corelane.codegen.cuda.pairs.gains", return_value=wanted),
            ):
                candidates[name] = checked(partial(T.jit(gemm.func), a, b, *blocks, dtype=T.bfloat16), a @ b)
        compare(f"GEMM {m} x {n} x {k}", 2 * m * n * k, "TFLOP/s", candidates)


def portable(kernel):
    return T.jit(kernel.func, gpu="sm_80")


def attentions():
    q, k, v = (random(4, 32, 4096, 128) for _ in range(3))

    def theirs(backend, causal):
        with sdpa_kernel(backend):
            return F.scaled_dot_product_attention(q, k, v, is_causal=causal)

    for causal in (False, True):
        flash, cudnn = (partial(theirs, b, causal) for b in (SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION))
        want, settings = flash(), {"causal": causal, "dtype": T.bfloat16}
        candidates = {
            "torch flash": flash,
            "cuDNN": checked(cudnn, want),
            "tile": checked(partial(attention, q, k, v, **settings), want),
            "tile, sm_80 path": checked(partial(portable(attention), q, k, v, bn=64, **settings), want),
        }
        work = 4 * q.numel() * 4096 / (2 if causal else 1)
        compare(f"attention 4 x 32 x 4096 x 128{', causal' * causal}", work, "TFLOP/s", candidates)


def streams():
    for dtype in ("bfloat16", "float32"):
        x, y, z, out = (random(32768, 4096, dtype=getattr(torch, dtype)) for _ in range(4))
        weight, size, kind = y[0].clone(), x.numel() * x.itemsize, getattr(T, dtype)
        rows, grid = 8 // x.itemsize, (132, 1)
        normed, soft = F.rms_norm(x, (4096,), weight, 1e-6), x.softmax(1)
        candidates = {
            "copy": partial(out.copy_, x),
            "tile softmax": checked(partial(kernels.softmax, x, rows, dtype=kind), soft),
            "explicit softmax": checked(partial(softmax.using(grid=grid, check=False), x, out, rows), soft, out),
            "torch softmax": partial(x.softmax, 1),
            "tile RMS norm": checked(partial(rms_norm, x, weight, rows, dtype=kind), normed),
            "torch RMS norm": partial(F.rms_norm, x, (4096,), weight, 1e-6),
        }
        compare(f"{dtype} 32768 x 4096", 2 * size, "TB/s", candidates)
        want, explicit = x.float() * y + z, multiply_add.using(grid=grid, check=False)
        candidates = {
            "copy": lambda x=x, out=out, y=y: (out.copy_(x), out.copy_(y)),
            "tile a * b + c": checked(partial(kernels.multiply_add, x, y, z, dtype=kind), want),
            "explicit a * b + c": checked(partial(explicit, x, y, z, out, (rows // 2, 4096)), want, out),
            "torch.addcmul": partial(torch.addcmul, z, x, y, out=out),
        }
        compare(f"{dtype} 32768 x 4096", 4 * size, "TB/s", candidates)


_FIRST_CALL = """
import time, torch
import corelane.tile as T
from examples.tile_gemm import gemm
a = torch.randn(4096, 4096, device="cuda", dtype=torch.bfloat16)
torch.cuda.synchronize()
start = time.perf_counter()
out = gemm(a, a, 128, 256, 64, dtype=T.bfloat16)
torch.cuda.synchronize()
print(time.perf_counter() - start)
assert (out - a @ a).float().norm() < 1e-2 * out.float().norm()
"""


def latencies():
    with tempfile.TemporaryDirectory() as folder:
        environment = {**os.environ, "CORELANE_CACHE_DIR": folder, "CUDA_CACHE_DISABLE": "1"}
        run = partial(subprocess.check_output, [sys.executable, "-c", _FIRST_CALL], cwd=ROOT, env=environment)
        print(f"first GEMM of a process: {float(run()):.2f} s with no cache, {float(run()):.2f} s with one")
    a, b, c, out = (random(256, 256) for _ in range(4))
    explicit, tile = matmul.using(grid=(2, 2)), T.compile(kernels.multiply_add_into(256, 256))
    candidates = {
        "explicit GEMM": checked(partial(explicit, a, b, out, 128, 128, 64), a @ b, out),
        "compiled tile a * b + c": checked(partial(tile, a, b, c, out), a.float() * b + c, out),
        "jit tile GEMM, allocating": checked(partial(gemm, a, b, 128, 128, 64, T.bfloat16), a @ b),
        "Triton add": checked(partial(triton_add, a, b, out), a + b, out),
        "torch.add": partial(torch.add, a, b, out=out),
    }
    # Those calls repeat exactly. These do not, or go through the operations' choice of a kernel.
    pairs = (a, out), (a[:128], out[:128])
    shapes = cycle([checked(partial(explicit, x, b, y, 128, 128, 64), x @ b, y) for x, y in pairs])
    checked(partial(kernels.scale, a, 3, out), a * 3, out)
    factors = count()
    candidates |= {
        "explicit GEMM, two shapes in turn": lambda: next(shapes)(),
        "a tile program with a new scalar each time": lambda: kernels.scale(a, next(factors), out),
        "ops.linear": checked(partial(ops.linear, a, b), a @ b.T),
        "F.linear": partial(F.linear, a, b),
    }
    for name, function in candidates.items():
        best = min(timeit.repeat(function, torch.cuda.synchronize, number=200, repeat=25)) / 200
        print(f"launch of {name}: {best * 1e6:.1f} us")


if __name__ == "__main__":
    parts = {"gemm": gemms, "multicast": multicasts, "attention": attentions, "memory": streams, "latency": latencies}
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    torch.manual_seed(0)
    for name in sys.argv[1:] or parts:
        parts[name]()
