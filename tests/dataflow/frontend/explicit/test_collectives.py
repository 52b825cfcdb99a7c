"""Placed tensors and collectives in the explicit language."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from private_memories import foreign_accesses, proved

import corelane as cl
from examples.matmul import matmul
from examples.sharded_softmax import explicit

BLOCKED = cl.Tensor(placement=cl.placement.full_shard(0, 1))
MEMBERS = {
    "row": lambda x, r, c: x[r],
    "column": lambda x, r, c: x[:, c],
    "all": lambda x, r, c: x.reshape(-1, *x.shape[2:]),
}


def random(*shape):
    return np.random.default_rng(shape).standard_normal(shape, np.float32)


@cl.kernel(grid=(2, 3), mesh="sunmmio")
def exchange(x: BLOCKED, y: BLOCKED, across, call):
    own, result = cl.CircularBuffer(x.shape[2:], x.dtype), cl.CircularBuffer(y.shape[2:], y.dtype)
    group = cl.Group(across)

    @cl.datamovement
    def move():
        with own.reserve() as mine, result.reserve() as theirs:
            cl.copy(x[0, 0], mine).wait()
            cl.copy(y[0, 0], theirs).wait()
            group.barrier()
            call(group, x[0, 0], mine, theirs)
        with own.wait(), result.wait() as theirs:
            cl.copy(theirs, y[0, 0]).wait()


CALLS = {
    "broadcast": (lambda g, shard, a, b: g.broadcast(shard, b, 1), lambda all, rank: all[1]),
    "put": (lambda g, shard, a, b: g.put(a, b, 1, 0), lambda all, rank: all[1] * (rank == 0)),
    "stack": (lambda g, shard, a, b: g.all_gather(a, b), lambda all, rank: all),
    "stack in place": (
        lambda g, shard, a, b: (cl.copy(a, b[0]).wait(), g.all_gather(b[0], b)),
        lambda all, rank: all,
    ),
    "join": (lambda g, shard, a, b: g.all_gather(shard, b, -1), lambda all, rank: np.concatenate(all, -1)),
}


@pytest.mark.parametrize("across", MEMBERS)
@pytest.mark.parametrize("name", CALLS)
def test_collectives_of_a_group(name, across):
    (call, expected), x = CALLS[name], random(2, 3, 2, 4)
    ranks = {"row": lambda r, c: c, "column": lambda r, c: r, "all": lambda r, c: 3 * r + c}[across]
    wanted = np.array([[expected(MEMBERS[across](x, r, c), ranks(r, c)) for c in range(3)] for r in range(2)])
    y = np.zeros_like(wanted)
    with proved("host" if (across, name) == ("all", "join") else "interpreter") as launches:
        exchange.using()(x, y, across, call)
    np.testing.assert_array_equal(y, wanted)
    assert foreign_accesses(launches[0])[0] == 0


@pytest.mark.parametrize("across", MEMBERS)
def test_all_reduce(across):
    ops = {"add": np.add, "mul": np.multiply, "min": np.minimum, "max": np.maximum}
    ops |= {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}

    @cl.kernel(grid=(2, 3))
    def combine(x: BLOCKED, y: BLOCKED):
        loaded, done = cl.CircularBuffer(4, x.dtype), cl.CircularBuffer((len(ops), 4), x.dtype)
        reducers = [cl.AllReduce(op, 4, x.dtype, across) for op in ops]

        @cl.datamovement
        def move():
            with loaded.reserve() as slot:
                cl.copy(x[0, 0], slot).wait()
            for reducer in reducers:
                reducer.exchange()
            with done.wait() as slot:
                cl.copy(slot, y[0, 0]).wait()

        @cl.compute
        def work():
            with loaded.wait() as own, done.reserve() as slot:
                for n in cl.unroll(range(len(ops))):
                    slot[n] = reducers[n](own)

    x, y = (9 * random(2, 3, 4)).astype(np.int32), np.full((2, 3, len(ops), 4), -99, np.int32)
    with proved("interpreter"):
        combine(x, y)
    for core in np.ndindex(2, 3):
        np.testing.assert_array_equal(y[core], [op.reduce(MEMBERS[across](x, *core)) for op in ops.values()])


def softmax(x):
    return np.exp(x) / np.exp(x).sum(1, keepdims=True)


@pytest.mark.parametrize("shape", [(8, 12), (13, 50), (1, 2)])
def test_whole_tensors_shards_and_one_tensor_twice(shape):
    kernel, x = explicit.using(grid=(2, 3), target="interpreter"), random(*shape)
    whole, transposed, same = np.full_like(x, np.nan), np.full_like(x.T, np.nan, order="C").T, x.copy()
    given, shards = (cl.Shards(tensor, BLOCKED.placement, (2, 3)) for tensor in (x, whole))
    for pair in ((x, whole), (x, transposed), (given, shards), (same, same)):
        kernel(*pair)
    for found in (whole, transposed, shards.gather(), same):
        np.testing.assert_allclose(found, softmax(x), rtol=1e-5)


def test_arguments_that_do_not_suit_their_placement():
    kernel, x = explicit.using(grid=(2, 3), target="interpreter"), random(13, 50)
    with pytest.raises(cl.ArgumentError, match=r"must be \(13, 50\) as full_shard\(0, 1\) on 2 x 3, not .* on 4 x 4"):
        kernel(cl.Shards(x, BLOCKED.placement, (4, 4)), x)
    with pytest.raises(cl.ArgumentError, match=r"on the 2 x 3 grid, not \(2, 0\)"):
        cl.Shards(x, BLOCKED.placement, (2, 3))[2, 0]
    with pytest.raises(cl.ArgumentError, match=r"`out` must have shape \(13, 50\), not \(14, 50\)"):
        cl.Shards(x, BLOCKED.placement, (2, 3)).gather(random(14, 50))
    with pytest.raises(cl.ArgumentError, match="share memory"):
        kernel(x[:-1], x[1:])
    with pytest.raises(cl.ArgumentError, match="read-only"):
        kernel(x, np.broadcast_to(x, x.shape))
    with pytest.raises(cl.ArgumentError, match="does not place its tensors"):
        matmul.using(target="interpreter")(cl.Shards(x, BLOCKED.placement, (4, 4)), x.T, random(13, 13), 8, 8, 8)


def test_a_member_that_is_chosen_at_run_time_must_exist():
    x = random(2, 3, 4)
    with pytest.raises(cl.BoundsError, match=r"test_collectives.py:\d+: a group of 3 has no member"):
        exchange.using(target="interpreter")(x, x.copy(), "row", lambda g, _, a, b: g.put(a, b, g.rank + 3, g.rank + 3))


def test_copied_tensors_are_treated_as_those_used_in_place():
    placed = cl.Tensor(placement=cl.placement.row_shard(0))

    @cl.kernel(grid=(2, 2), target="interpreter")
    def double(x: placed, y: placed):
        @cl.datamovement
        def move():
            for i in range(x.shape[0]):
                y[i, 0] = 2 * x[i, 0]

    for rows in (4, 5):
        x = random(rows, 2)
        same, halves = x[:, :1].copy(), x.copy()
        with torch.inference_mode():
            frozen = torch.zeros(rows, 1)
        for pair in ((same, same), (halves[:, :1], halves[:, 1:]), (x[:, :1], frozen)):
            double(*pair)
            np.testing.assert_array_equal(pair[1], 2 * x[:, :1])
        with pytest.raises(cl.ArgumentError, match="whose elements share memory"):
            double(same, torch.zeros(1, 1).expand(rows, 1))
    shards = cl.Shards(x, placed.placement, (2, 2))
    np.testing.assert_array_equal(shards.gather(torch.zeros(5, 2)), x)
    with pytest.raises(cl.ArgumentError, match="writable tensor of float32"):
        shards.gather(np.zeros((5, 2), np.int8))


def test_no_core_reaches_another_cores_dram():
    @cl.kernel(grid=(2, 3))
    def peek(x: BLOCKED):
        ring = cl.CircularBuffer(x.shape, x.dtype)

        @cl.datamovement
        def read():
            with ring.reserve() as slot:
                cl.shared_load(x, slot, across="row")

    x = random(4, 6)
    with pytest.raises(cl.CompileError, match=r"test_collectives.py:\d+: a core reaches only its own shard of `x`"):
        peek(x)
    with pytest.raises(cl.CompileError, match=r"matmul.py:\d+: each core .* own DRAM, so `a` needs a placement"):
        matmul.using(mesh="sunmmio")(x, x.T, random(4, 4), 8, 8, 8)


def test_build_records_the_memory_spaces(tmp_path):
    script = tmp_path / "script.py"
    script.write_text(
        "import numpy, corelane.tile as T\nfrom examples.summa import plain\nx = numpy.ones((8, 8), 'f')\n"
        "T.compile(plain(8, 8, 8, 4, 4, 4), out_idx=2)(x, x)\n"
    )
    command = [sys.executable, "-m", "corelane", "build", "--mesh", "sunmmio", "-o", tmp_path, script]
    subprocess.run(command, check=True, cwd=Path(__file__).parents[4], timeout=300)
    listing = (tmp_path / "matmul.ll").read_text()
    assert "define " in listing and "!corelane.memories" in listing
    assert '!"left_ring", !"asram", i64 0, i64 128' in listing and '!"top_ring", !"wsram"' in listing
