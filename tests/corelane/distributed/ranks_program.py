"""Runs each scenario on its ranks, over loopback, and prints what every rank found as JSON.

The ranks are forked, so that torch is imported once and most kernels are compiled once.
"""

import json
import multiprocessing
import os
import signal
import sys
import time

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

import corelane as cl
from corelane import distributed, ops
from corelane.runtime.driver.session import PROCESS, Settings
from examples.matmul import matmul

TIMEOUT = 2.0


def spread(tensor, mesh, *placements):
    return distribute_tensor(tensor, mesh, placements, src_data_rank=None)


def results(mesh):
    """The largest error of each operation, against torch on whole tensors."""
    torch.manual_seed(0)
    errors, attend = {}, torch.nn.functional.scaled_dot_product_attention

    def note(name, found, expected, *placements):
        assert found.placements == placements and found.shape == expected.shape, name
        errors[name] = (found.full_tensor() - expected).abs().max().item()

    for m, k, n in [(27, 15, 13), (3, 3, 3)][: 1 + (mesh.size() == 4)]:  # the second leaves one rank nothing
        a, b = torch.randn(m, k), torch.randn(k, n)
        found = distributed.all_gather_matmul(spread(a, mesh, Shard(0)), spread(b, mesh, Shard(1)))
        note(f"gather {m}", found, a @ b, Shard(1))
        found = distributed.matmul_reduce_scatter(spread(a, mesh, Shard(1)), spread(b, mesh, Replicate()))
        note(f"scatter {m}", found, a @ b, Shard(0))
    q, (k, v) = torch.randn(2, 4, 27, 8), torch.randn(2, 2, 2, 27, 8)
    for causal in (False, True):
        found = distributed.ring_attention(*(spread(x, mesh, Shard(2)) for x in (q, k, v)), causal=causal)
        note(f"attention {causal}", found, attend(q, k, v, is_causal=causal, enable_gqa=True), Shard(2))

    a, b = torch.randn(27, 15), torch.randn(15, 13)
    out = spread(torch.full((27, 13), torch.nan), mesh, Shard(0))
    distributed.on_shards(matmul, inputs=[Shard(0), Replicate()])(
        *(spread(x, mesh, Replicate()) for x in (a, b)), out, 8, 8, 8
    )
    note("written", out, a @ b, Shard(0))
    partial = distributed.on_shards(ops.matmul, outputs=[Partial()])
    note("partial", partial(spread(a, mesh, Shard(1)), spread(b, mesh, Shard(0))), a @ b, Partial())
    if mesh.size() == 4:
        square = distributed.init((2, 2), device="cpu")
        blocked = distributed.on_shards(ops.matmul, outputs=[(Shard(0), Shard(1))])
        found = blocked(spread(a, square, Shard(0), Replicate()), spread(b, square, Replicate(), Shard(1)))
        note("square", found, a @ b, Shard(0), Shard(1))
    return errors


def failure(call):
    start = time.monotonic()
    try:
        call()
    except cl.Error as error:
        return {"error": type(error).__name__, "message": str(error), "seconds": time.monotonic() - start}
    return {"error": None}


def multiply(mesh, rows=8):
    a, b = spread(torch.ones(rows, 4), mesh, Shard(0)), spread(torch.ones(4, 4), mesh, Shard(1))
    return distributed.all_gather_matmul(a, b)


def misuse(mesh):
    rank = mesh.get_rank()
    lopsided = DTensor.from_local(torch.ones(3 + 2 * rank, 4), mesh, [Shard(0)], shape=(8, 4), stride=(4, 1))
    whole = spread(torch.ones(4, 4), mesh, Replicate())
    rows, queries = spread(torch.ones(4, 4), mesh, Shard(0)), spread(torch.ones(1, 1, 4, 4), mesh, Shard(2))
    on_shards, turned = distributed.on_shards, spread(torch.ones(4, 4), mesh, Shard(1)).T

    def clear(x):
        x.zero_()

    on_shards(clear, inputs=[Shard(0)])(turned)
    return {
        "written in place": turned.full_tensor().sum().item(),
        "transposed": on_shards(torch.t, outputs=[Replicate()])(whole).view(16).to_local().sum().item(),
        "refused": [
            failure(call)["error"]
            for call in (
                lambda: on_shards(clear, inputs=[Shard(0)])(x=whole),
                lambda: on_shards(clear, inputs=[Shard(0)])(whole),
                lambda: on_shards(clear, inputs=[Shard(2)])(whole),
                lambda: on_shards(clear, inputs=[Partial()])(rows),
                lambda: on_shards(torch.relu, outputs=[Shard(2)])(rows),
                lambda: on_shards(torch.relu, outputs=[None]),
                lambda: on_shards(lambda x: x[..., None] if rank else x, outputs=[Shard(0)])(rows),
                lambda: on_shards(lambda x: x.double() if rank else x, outputs=[Shard(0)])(rows),
                lambda: on_shards(lambda *_: None)(*[rows] * 40, rows if rank else whole),
                lambda: distributed.ring_attention(queries, queries, queries, scale=1 + rank),
            )
        ],
        "shapes": failure(lambda: multiply(mesh, 8 + 2 * rank)),
        "shards": failure(lambda: distributed.all_gather_matmul(lopsided, whole)),
        "unwrapped": failure(lambda: matmul(whole, whole, whole)),
        "names": failure(lambda: distributed.init(2, ("rows", "columns"), device="cpu")),
        "afterwards": multiply(mesh).full_tensor().sum().item(),
    }


def killed(mesh):
    """Rank 1 dies inside the operation, after the ranks have agreed on it."""
    if mesh.get_rank() == 1:
        dist.batch_isend_irecv = lambda _: os.kill(os.getpid(), signal.SIGKILL)
    return failure(lambda: multiply(mesh))


def absent(mesh):
    dist.barrier()
    mesh = distributed.init(device="cpu", timeout=TIMEOUT)
    return failure(lambda: multiply(mesh)) if mesh.get_rank() == 0 else time.sleep(2 * TIMEOUT)


def rank_main(scenario, rank, size, store, pipe):
    signal.alarm(380)
    if size > 2:  # the kernels are the same as on two ranks, and each rank would compile its own
        PROCESS.defaults = Settings("interpreter", check=False)
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=size)
    pipe.send(scenario(distributed.init(device="cpu", timeout=300)))


def run(scenario, size, folder):
    context, ends = multiprocessing.get_context("fork"), []
    for rank in range(size):
        ours, theirs = context.Pipe(duplex=False)
        process = context.Process(
            target=rank_main, args=(scenario, rank, size, f"{folder}/{scenario.__name__}{size}", theirs)
        )
        process.start()
        theirs.close()
        ends.append((process, ours))
    found = []
    for process, pipe in ends:
        try:
            found.append(pipe.recv())
        except EOFError:
            found.append("died")
        process.join()
    return found


if __name__ == "__main__":
    os.environ |= {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo", "CORELANE_NUM_THREADS": "1"}
    torch.set_num_threads(1)
    results(distributed.init(device="cpu"))  # on one rank, whose compiled kernels the others then inherit
    dist.destroy_process_group()
    plan = [(results, 2), (results, 4), (misuse, 2), (killed, 2), (absent, 2)]
    print(json.dumps({f"{scenario.__name__} {size}": run(scenario, size, sys.argv[1]) for scenario, size in plan}))
