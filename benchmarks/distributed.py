"""Distributed memory: SUMMA on the Sunmmio mesh beside torch.mm, and two ranks beside one.

python benchmarks/distributed.py [ranks] [summa]
"""

import multiprocessing
import os
import runpy
import statistics
import sys
import tempfile
import time
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from timing import compare
from torch.distributed.tensor import Shard, distribute_tensor

import corelane.tile as T
from corelane import distributed


def summa(size=2048, tiles=(256, 256, 256)):
    example = runpy.run_path(str(Path(__file__).parents[1] / "examples/summa.py"))
    placements = dict.fromkeys("ABC", example["BLOCKED"])
    a, b, expected = torch.randn(size, size), torch.randn(size, size), torch.empty(size, size)
    runs, results = {"torch.mm": partial(torch.mm, a, b, out=expected)}, []
    for name, settings in {"by_hand": {}, "by_gathering": {}, "plain": {"placements": placements}}.items():
        results.append(torch.full_like(a, torch.nan))
        kernel = T.compile(example[name](size, size, size, *tiles), target="sunmmio", **settings)
        runs[name] = partial(kernel, a, b, results[-1])
    times = compare(runs, rounds=7)
    for result in results:
        torch.testing.assert_close(result, expected, rtol=1e-3, atol=1e-3)
    for name, seconds in times.items():
        print(f"{name} at {size}: {2e-9 * size**3 / seconds:.0f} GFLOP/s, {times['torch.mm'] / seconds:.2f}x torch.mm")


def rank_main(rank, store, size=4096, rounds=5):
    """The lone run is rank 0's, while rank 1 sleeps in a barrier."""
    os.environ.update(CORELANE_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo0" if sys.platform == "darwin" else "lo")
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
    mesh = distributed.init((2, 1), ("pair", "alone"), device="cpu")
    torch.manual_seed(0)
    a, b = torch.randn(size, size), torch.randn(size, size)

    def split(function, over, *dims):
        pairs = zip((a, b), dims, strict=True)
        return partial(function, *(distribute_tensor(x, over, [Shard(dim)], src_data_rank=None) for x, dim in pairs))

    lone = split(distributed.all_gather_matmul, mesh["alone"], 0, 1)
    runs = {
        "one rank": lambda: lone() if rank == 0 else None,
        "all_gather_matmul": split(distributed.all_gather_matmul, mesh["pair"], 0, 1),
        "matmul_reduce_scatter": split(distributed.matmul_reduce_scatter, mesh["pair"], 1, 0),
    }
    times, probe = {name: [] for name in runs}, torch.randn(size, 8)
    for iteration in range(rounds + 1):
        for name, run in runs.items():
            dist.barrier()
            start = time.perf_counter()
            result = run()
            dist.barrier()
            times[name].append(time.perf_counter() - start)
            if iteration == 0 and result is not None:
                torch.testing.assert_close(result.full_tensor() @ probe, a @ (b @ probe), rtol=1e-3, atol=0.1)
    for name, taken in times.items() if rank == 0 else ():
        ratios = sorted(one / ours for one, ours in zip(times["one rank"][1:], taken[1:], strict=True))
        spread = f"{statistics.median(ratios):.2f}x one rank ({ratios[0]:.2f} to {ratios[-1]:.2f} by round)"
        print(f"{name} at {size}: {statistics.median(taken[1:]) * 1e3:.0f} ms, {spread}")
    dist.destroy_process_group()


def ranks():
    with tempfile.TemporaryDirectory() as folder:
        context = multiprocessing.get_context("fork")
        processes = [context.Process(target=rank_main, args=(rank, f"{folder}/store")) for rank in range(2)]
        for process in processes:
            process.start()
        for process in processes:
            process.join()
    assert [process.exitcode for process in processes] == [0, 0]


if __name__ == "__main__":
    for part in (ranks, summa):  # the ranks are forked, so they come before torch starts any threads
        if part.__name__ in sys.argv or len(sys.argv) == 1:
            part()
