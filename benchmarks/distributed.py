"""Distributed memory: SUMMA on the Sunmmio mesh beside torch.mm, and two ranks beside one.

python benchmarks/distributed.py [summa] [ranks]
"""

import multiprocessing
import os
import runpy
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
from corelane import distributed, ops


def summa(size=2048, tiles=(256, 256, 256)):
    example = runpy.run_path(str(Path(__file__).parents[1] / "examples/summa.py"))
    placements = dict.fromkeys("ABC", example["BLOCKED"])
    a, b, expected = torch.randn(size, size), torch.randn(size, size), torch.empty(size, size)
    runs, results = {"torch.mm": partial(torch.mm, a, b, out=expected)}, []
    for name, settings in {"by_hand": {}, "by_gathering": {}, "plain": {"placements": placements}}.items():
        results.append(torch.full_like(a, torch.nan))
        kernel = T.compile(example[name](size, size, size, *tiles), target="sunmmio", **settings)
        runs[name] = partial(kernel, a, b, results[-1])
    times = compare(runs)
    for result in results:
        torch.testing.assert_close(result, expected, rtol=1e-3, atol=1e-3)
    for name, seconds in times.items():
        print(f"{name} at {size}: {2e-9 * size**3 / seconds:.0f} GFLOP/s, {times['torch.mm'] / seconds:.2f}x torch.mm")


def rank_main(rank, store, size=4096, rounds=4):
    """The lone run is rank 0's, while rank 1 sleeps in a barrier."""
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
    mesh = distributed.init(device="cpu")
    torch.manual_seed(0)
    a, b = torch.randn(size, size), torch.randn(size, size)

    def split(function, *dims):
        parts = (
            distribute_tensor(x, mesh, [Shard(dim)], src_data_rank=None) for x, dim in zip((a, b), dims, strict=True)
        )
        return partial(function, *parts)

    runs = {
        "one rank": lambda: ops.matmul(a, b) if rank == 0 else None,
        "all_gather_matmul": split(distributed.all_gather_matmul, 0, 1),
        "matmul_reduce_scatter": split(distributed.matmul_reduce_scatter, 1, 0),
    }
    times, probe = {name: [] for name in runs}, torch.randn(size, 8)
    for turn in range(rounds + 1):
        for name, run in runs.items():
            dist.barrier()
            start = time.perf_counter()
            result = run()
            dist.barrier()
            times[name].append(time.perf_counter() - start)
            if turn == 0 and result is not None:
                whole = result.full_tensor() if hasattr(result, "full_tensor") else result
                torch.testing.assert_close(whole @ probe, a @ (b @ probe), rtol=1e-3, atol=0.1)
    best = {name: min(taken[1:]) for name, taken in times.items()}
    for name, seconds in best.items() if rank == 0 else ():
        print(f"{name} at {size}: {seconds * 1e3:.0f} ms, {best['one rank'] / seconds:.2f}x one rank")
    dist.destroy_process_group()


def ranks():
    os.environ.update(CORELANE_NUM_THREADS="1", GLOO_SOCKET_IFNAME="lo0" if sys.platform == "darwin" else "lo")
    with tempfile.TemporaryDirectory() as folder:
        context = multiprocessing.get_context("spawn")
        processes = [context.Process(target=rank_main, args=(rank, f"{folder}/store")) for rank in range(2)]
        for process in processes:
            process.start()
        for process in processes:
            process.join()
    assert [process.exitcode for process in processes] == [0, 0]


if __name__ == "__main__":
    for part in sys.argv[1:] or ["summa", "ranks"]:
        {"summa": summa, "ranks": ranks}[part]()
