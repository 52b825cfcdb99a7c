"""Kernels whose cores talk, on a GPU, beside torch. Every result is checked first.

python benchmarks/gpu_talking.py [NAME ...]

With CORELANE_SHARED, three of its programs are timed too.
"""

import math
import os
import re
import runpy
import statistics
import sys
import tempfile
from functools import partial
from pathlib import Path

ROOT = Path(__file__).parent.parent
sys.path.insert(0, str(ROOT))

import torch  # noqa: E402
import torch.nn.functional as F  # noqa: E402

from benchmarks import talking_kernels as kernels  # noqa: E402
from benchmarks.gpu import burst, checked, random  # noqa: E402
from examples import matmul_semaphores  # noqa: E402


def product(kernel, grid, sizes, *blocks):
    m, n, k = sizes
    a, b, out = random(m, k), random(k, n), random(m, n)
    ours = checked(partial(kernel.using(grid=grid, check=False), a, b, out, *blocks), a @ b, out)
    return f"{m} x {n} x {k} beside cuBLAS", ours, partial(torch.matmul, a, b, out=out)


def readme():
    source = re.search(r"```python\n(.*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "first.py").write_text(source)
        return product(runpy.run_path(f"{folder}/first.py")["matmul"], None, (4096,) * 3)


def layers():
    x, weights, out = random(33 * 8192, 128), random(4, 128, 128) / 8, random(33 * 8192, 128)

    def eager():
        h = x
        for w in weights:
            h = (h @ w).relu_()
        return h

    ours = partial(kernels.layers.using(grid=(33, 4), check=False), x, weights, out, 128)
    return "four layers of 128 on 270,336 rows beside eager torch", checked(ours, eager(), out), eager


def smooth():
    x, out = (random(132 * 32, 512, dtype=torch.float32) for _ in range(2))

    def eager():
        h = x
        for _ in range(50):
            padded = torch.cat([h[-1:], h, h[:1]])
            h = torch.lerp(padded[:-2], padded[2:], 0.5)
        return h

    ours = partial(kernels.smooth.using(grid=(1, 132), check=False), x, out, 50)
    return "50 sweeps of 4224 x 512 beside eager torch", checked(ours, eager(), out), eager


def shared(file, name):
    folder = Path(os.environ["CORELANE_SHARED"], "programs", "mesh")
    sys.path.append(str(folder))
    return runpy.run_path(str(folder / f"{file}.py"))[name]


def layer_pipeline():
    x, out, w1, w2 = random(360448, 128), random(360448, 128), random(128, 128) / 8, random(128, 128) / 8
    ours = partial(shared("layer_pipeline", "mlp").using(grid=(44, 3), check=False), x, w1, w2, out, 64)

    def eager():
        return F.gelu(x @ w1) @ w2

    return "360,448 x 128 beside eager torch", checked(ours, eager(), out), eager


def flash_decode():
    q, out, (k, v) = random(64, 128), random(64, 128), random(2, 262144, 128)
    want = (q.float() @ k.float().T / math.sqrt(128)).softmax(1) @ v.float()
    ours = partial(
        shared("flash_decode", "flash_decode").using(grid=(1, 128), check=False), q, k, v, out, len(k) - 1, 128
    )
    return "262,144 keys beside a copy that moves as many bytes", checked(ours, want, out), partial(k.clone().copy_, k)


CASES = {
    "readme": readme,
    "semaphores": lambda: product(matmul_semaphores.matmul, (8, 16), (4096,) * 3, 128, 256, 64),
    "summa": lambda: product(kernels.summa, (16, 8), (4096, 6144, 2048), 128, 256, 64),
    "systolic": lambda: product(kernels.systolic, (11, 12), (4224, 3072, 5120), 128, 256, 64),
    "split_sum": lambda: product(kernels.split_sum, (64, 2), (1024, 1024, 16384), 128, 128, 64),
    "split_sum_4": lambda: product(kernels.split_sum, (32, 4), (512, 1024, 32768), 128, 128, 64),
    "layers": layers,
    "smooth": smooth,
}
if "CORELANE_SHARED" in os.environ:
    CASES["cannon"] = lambda: product(shared("cannon", "cannon"), (11, 11), (1408, 2816, 704))
    CASES |= {"layer_pipeline": layer_pipeline, "flash_decode": flash_decode}

if __name__ == "__main__":
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    torch.manual_seed(0)
    ratios = []
    for name in sys.argv[1:] or CASES:
        title, *functions = CASES[name]()
        rounds = [[burst(function) for function in functions] for _ in range(3)]
        ours, theirs = (statistics.median(seconds) * 1e6 for seconds in zip(*rounds, strict=True))
        ratios.append(theirs / ours)
        print(f"{name}, {title}: {ours:.1f} us and {theirs:.1f} us, {ratios[-1]:.2f}x", flush=True)
    print(f"geometric mean {statistics.geometric_mean(ratios):.2f}x, worst {min(ratios):.2f}x")
