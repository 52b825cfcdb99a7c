"""Products of a vector and packed weights, beside torch's in bfloat16. Every result is checked first.

python benchmarks/formats.py    # on the GPU if there is one, and else on the host
"""

import statistics
import sys
import time
from functools import partial
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parent.parent))

import torch

import corelane as cl
from examples.quantised_gemv import gemv, scaled_gemv

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
SHAPES = (1, 8192, 8192), (1, 14336, 4096), (1, 4096, 14336), (16, 8192, 8192)  # m, n and k
BYTES_IN_TURN = 256 << 20  # of different weights, so that no cache holds them


def seconds(calls):
    """Of one call, as the median of passes over them all. On a GPU a pass is a CUDA graph, which hides launching."""
    run = lambda: [call() for call in calls]  # noqa: E731
    run()
    if DEVICE == "cuda":
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            for _ in range(10):
                run()
        run = lambda: (graph.replay(), torch.cuda.synchronize())  # noqa: E731
    times = []
    for _ in range(9):
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return statistics.median(times) / len(calls) / (10 if DEVICE == "cuda" else 1)


def random_weights(n, k, stored):
    """Random bytes, with moderate scales."""
    codes = torch.randint(256, (n, k * stored.bits // 8), dtype=torch.uint8, device=DEVICE)
    codes = codes & 0xF7 if stored is cl.mxfp8 else codes  # no NaN
    scales = torch.randint(124, 130, (n, k // stored.group), dtype=torch.uint8, device=DEVICE)
    return cl.Packed.from_bytes(stored, codes, scales if stored.is_scaled else None)


def packed_calls(x, n, stored, group=None, **tiles):
    k = x.shape[1]
    weights = [random_weights(n, k, stored) for _ in range(-(-BYTES_IN_TURN // stored.nbytes(n * k)))]
    scales = group and torch.rand(n, k // group, device=DEVICE).bfloat16()
    kernel, left, rest = (scaled_gemv, x[0], scales) if group else (gemv, x, stored.name)
    calls = [partial(kernel, left, each, rest, **tiles) for each in weights]
    want = x.float() @ (weights[0].unpack().float() * (scales.repeat_interleave(group, 1) if group else 1)).T
    torch.full(want.shape, torch.nan, dtype=x.dtype, device=DEVICE)  # the output is allocated in its place
    assert (calls[0]() - want).norm() < 4e-3 * want.norm()
    return calls


def main():
    kinds = {"int4": (cl.int4,), "int4 with a scale for 128": (cl.int4, 128)}
    kinds |= {each.name: (each,) for each in (cl.mxfp4, cl.bfloat4_b, cl.mxfp8, cl.bfloat8_b)}
    ratios = {name: [] for name in kinds}
    for m, n, k in SHAPES:
        x = torch.randn(m, k, device=DEVICE).bfloat16()
        full = [torch.randn(n, k, device=DEVICE).bfloat16() for _ in range(-(-BYTES_IN_TURN // (2 * n * k)))]
        peers = [partial(torch.nn.functional.linear, x, w) for w in full], [partial(torch.mv, w, x[0]) for w in full]
        peer = min(map(seconds, peers[: 1 + (m == 1)]))
        print(f"{m} x {n} x {k}: torch {peer * 1e6:.1f} us", end="")
        for name, kind in kinds.items():
            if m > 1 and len(kind) > 1:
                continue
            ours = seconds(packed_calls(x, n, *kind, depth=2048 if m == 1 and kind[0].bits == 4 else 1024))
            ratios[name].append(peer / ours)
            print(f"; {name} {ours * 1e6:.1f} us ({peer / ours:.2f}x)", end="", flush=True)
        print()
    for name, each in ratios.items():
        print(f"{name}: geometric mean {statistics.geometric_mean(each):.2f}x, worst {min(each):.2f}x")


if __name__ == "__main__":
    print(torch.cuda.get_device_name() if DEVICE == "cuda" else f"host, {torch.get_num_threads()} threads")
    torch.manual_seed(0)
    main()
