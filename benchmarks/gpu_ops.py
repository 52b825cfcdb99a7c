"""`corelane.ops` on a GPU in the shapes of models, beside torch. Every result is checked first.

python benchmarks/gpu_ops.py [linear] [decode] [matmul]   with the tiles that the operations choose
python benchmarks/gpu_ops.py rivals                       `linear` with the next best tiles too, and their predictions
"""

import statistics
import sys
from functools import partial
from itertools import product
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.gpu import burst, checked, random
from corelane import ops
from corelane.ops import gpu_tiles
from corelane.ops.operands import tiling_for
from corelane.ops.products import product_kernel

ROWS, WEIGHTS = (1, 16, 128, 512, 1536, 8192), ((4096, 4096), (14336, 4096), (4096, 14336), (1024, 8192))
CACHES = (1, 2048), (1, 32768), (8, 8192), (64, 2048)  # the batch, and the keys of each


def ratio(title, ours, *peers):
    """Our speed over the quickest peer's."""
    rounds = [(burst(ours), min(map(burst, peers))) for _ in range(3)]
    own, peer = map(statistics.median, zip(*rounds, strict=True))
    print(f"{title}: {own * 1e6:.1f} us, and the peer {peer * 1e6:.1f}: {peer / own:.2f}x", flush=True)
    return peer / own


def summarise(ratios):
    print(f"geometric mean {statistics.geometric_mean(ratios):.2f}x, worst {min(ratios):.2f}x")


def linear(rivals=0):
    ratios = []
    for (n, k), m in product(WEIGHTS, ROWS):
        x, weight = random(m, k), random(n, k)
        peer, tiling = partial(F.linear, x, weight), tiling_for(x)
        ratios.append(ratio(f"linear {m} x {n} x {k}", checked(partial(ops.linear, x, weight), peer()), peer))
        for predicted, tiles, parts in gpu_tiles.ranked(tiling, "bfloat16", 1, m, n, k)[:rivals]:
            kernel = gpu_tiles.split(product_kernel, parts, tiling.cores)
            taken = burst(checked(partial(kernel, x, weight, None, None, "", "bfloat16", True, True, tiles), peer()))
            print(f"    {tiles} in {parts}: {taken * 1e6:.1f} us, predicted {predicted / 1e3:.1f}", flush=True)
    summarise(ratios)


def decode():
    """32 heads over 8, of 128 features."""

    def attend(backend, *tensors):
        with sdpa_kernel(backend):
            return F.scaled_dot_product_attention(*tensors, enable_gqa=True)

    ratios = []
    for batch, keys in CACHES:
        tensors = random(batch, 32, 1, 128), random(batch, 8, keys, 128), random(batch, 8, keys, 128)
        peers = [partial(attend, each, *tensors) for each in (SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION)]
        ours = checked(partial(ops.attention, *tensors), peers[0](), tolerance=1e-2)
        ratios.append(ratio(f"decoding {batch} x {keys}", ours, *peers))
    summarise(ratios)


def matmul():
    cases = {
        "a.T @ b, with 8192 rows of 4096": (random(8192, 4096).T, random(8192, 4096)),
        "float32 4096^3": random(2, 4096, 4096, dtype=torch.float32),
    }
    for title, (a, b) in cases.items():
        ratio(title, checked(partial(ops.matmul, a, b), a @ b), partial(torch.matmul, a, b))


if __name__ == "__main__":
    parts = {"linear": linear, "decode": decode, "matmul": matmul, "rivals": partial(linear, 4)}
    for name in sys.argv[1:] or ["linear", "decode", "matmul"]:
        parts[name]()
