"""TT-Lang kernels on the host: a multicast matmul beside torch.mm, and two tutorials beside Tenstorrent's simulator.

python benchmarks/ttlang.py [matmul] [tutorials]
"""

import importlib.metadata
import runpy
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

if "ttl" not in sys.modules:  # the simulator has put its own there
    from corelane import compat

    compat.install()

import ttl
import ttnn

TUTORIALS = {"step_4_multinode_grid_full.py": 2048, "step_1_single_node_single_tile_block.py": 512}


@ttl.operation(grid=(4, 4))
def matmul(a, b, out, bm=8, bn=8, bk=8):
    """The first node of each row reads `a` for its row, and the first of each column reads `b`. Sizes count tiles."""
    width, height = ttl.grid_size(dims=2)
    down, across = out.shape[0] // (32 * bm * height), out.shape[1] // (32 * bn * width)
    steps = a.shape[1] // (32 * bk)
    left, top = ttl.make_dataflow_buffer_like(a, shape=(bm, bk)), ttl.make_dataflow_buffer_like(b, shape=(bk, bn))
    done = ttl.make_dataflow_buffer_like(out, shape=(bm, bn), block_count=1)
    rows = ttl.PipeNet([ttl.Pipe((0, y), (slice(1, width), y)) for y in range(height)])
    columns = ttl.PipeNet([ttl.Pipe((x, 0), (x, slice(1, height))) for x in range(width)])

    def share(net, source, buffer):
        with buffer.reserve() as block:

            def send(pipe):
                ttl.copy(source, block).wait()
                ttl.copy(block, pipe).wait()

            net.if_src(send)
            net.if_dst(lambda pipe: ttl.copy(pipe, block).wait())

    def corner(iteration):
        x, y = ttl.node(dims=2)
        return (iteration // across * height + y) * bm, (iteration % across * width + x) * bn

    @ttl.datamovement()
    def read():
        for iteration in range(down * across):
            i, j = corner(iteration)
            for k in range(0, steps * bk, bk):
                share(rows, a[i : i + bm, k : k + bk], left)
                share(columns, b[k : k + bk, j : j + bn], top)

    @ttl.compute()
    def multiply():
        for _ in range(down * across):
            with done.reserve() as total:
                total.store(ttl.block.fill(0, shape=total.shape))
                for _ in range(steps):
                    with left.wait() as p, top.wait() as q:
                        total += p @ q

    @ttl.datamovement()
    def write():
        for iteration in range(down * across):
            i, j = corner(iteration)
            with done.wait() as total:
                ttl.copy(total, out[i : i + bm, j : j + bn]).wait()


def seconds(function, *args):
    start = time.perf_counter()
    function(*args)
    return time.perf_counter() - start


def beside_torch(m, k, n):
    from timing import compare  # the simulator does not put this folder on the path

    a, b, expected = torch.randn(m, k), torch.randn(k, n), torch.empty(m, n)
    tensors = [ttnn.from_torch(tensor) for tensor in (a, b, torch.full((m, n), torch.nan))]
    times = compare({"ours": lambda: matmul(*tensors), "torch": lambda: torch.mm(a, b, out=expected)})
    torch.testing.assert_close(ttnn.to_torch(tensors[2]), expected, rtol=1e-3, atol=1e-3)
    ours, theirs = (2e-9 * m * k * n / taken for taken in times.values())
    print(f"matmul {m} x {k} x {n}: {ours:.0f} GFLOP/s, torch.mm {theirs:.0f}: {ours / theirs:.2f}x")


def tutorial_seconds(name, repeats):
    """The best time of the tutorial's operation alone. The script is run once, shrunk, to define it."""
    source = Path(importlib.metadata.distribution("tt-lang-sim").locate_file(f"ttl/tutorials/matmul/{name}"))
    size = TUTORIALS[name]
    with tempfile.TemporaryDirectory() as folder:
        script = Path(folder, name)
        script.write_text(source.read_text().replace("8192", "128").replace("print(", "str("))
        operation = runpy.run_path(str(script))["__tutorial_operation"]
        a, b, c = (torch.randn(size, size).bfloat16() for _ in range(3))
        tensors = [ttnn.from_torch(x, dtype=ttnn.bfloat16) for x in (a, b, c, torch.full((size, size), torch.nan))]
        best = min(seconds(operation, *tensors) for _ in range(repeats))
    expected = torch.relu(a.float() @ b.float() + c.float())
    assert (ttnn.to_torch(tensors[3]).float() - expected).norm() < 0.02 * expected.norm()
    return best


def beside_simulator(name):
    command = [sys.executable, "-P", "-c", "from ttl.sim.ttlang_sim import main; main()", __file__, "simulated", name]
    theirs = float(subprocess.run(command, check=True, stdout=subprocess.PIPE, timeout=300).stdout.split()[-1])
    ours = tutorial_seconds(name, 9)
    print(f"{name} at {TUTORIALS[name]}: {ours * 1e3:.1f} ms, tt-lang-sim {theirs * 1e3:.0f}: {theirs / ours:.0f}x")


if __name__ == "__main__":
    chosen = sys.argv[1:] or ["matmul", "tutorials"]
    if "simulated" in chosen:
        print(tutorial_seconds(chosen[-1], 2))
    if "matmul" in chosen:
        beside_torch(2048, 2048, 2048)
        beside_torch(4096, 768, 3072)
    if "tutorials" in chosen:
        for tutorial in TUTORIALS:
            beside_simulator(tutorial)
