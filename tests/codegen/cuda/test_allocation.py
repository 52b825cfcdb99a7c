"""Shared memory by lifetime, and several blocks on a multiprocessor."""

import numpy as np
import pytest
from blockwise import poisoned
from gpu import cases, needs_gpu

import corelane as cl
import corelane.tile as T
from corelane.codegen.cuda.allocation import first_fit
from corelane.codegen.cuda.storage import plain
from corelane.dataflow import ir
from corelane.dataflow.analysis.liveness import live_ranges
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir.dtypes import float32
from examples.matmul import matmul
from examples.tile_gemm import gemm

rng = np.random.default_rng(0)


def small(*shape):
    return rng.integers(-2, 3, shape).astype("f2")


@pytest.mark.parametrize("seed", range(10))
def test_only_memories_that_may_share_bytes_overlap(seed):
    draw = np.random.default_rng(seed)
    buffers = [ir.Buffer(str(n), float32, (8 * int(draw.integers(1, 9)), 8 << int(draw.integers(3)))) for n in range(9)]
    homes = {b: plain(b).with_swizzle() if draw.random() < 0.5 else plain(b) for b in buffers}
    allowed = {frozenset((a, b)) for a in buffers for b in buffers if draw.random() < 0.3}
    places = first_fit(homes, lambda a, b: frozenset((a, b)) in allowed)
    overlapping = {
        frozenset((a, b)) for a in buffers for b in buffers if a is not b and set(places[a]) & set(places[b])
    }
    assert overlapping and overlapping <= allowed
    assert all(places[b].start % homes[b].align == 0 and len(places[b]) == homes[b].nbytes for b in buffers)


@pytest.mark.parametrize("carried", [False, True])
def test_a_buffer_that_an_iteration_leaves_to_the_next_lives_through_the_loop(carried):
    a, b, i = ir.Buffer("a", float32, (4,)), ir.Buffer("b", float32, (4,)), ir.Var("i")
    out = ir.Tensor("out", float32, (ex.index(4),), (ex.ONE,))

    def fill(memory, source=None):
        return ir.Map((i,), (4,), (ir.Store(memory, (i,), ex.load(source, (i,)) if source else ex.const(1, float32)),))

    first = ir.If(ex.eq(ir.Var("t"), 0), (fill(a),)) if carried else fill(a)
    ranges = live_ranges(
        (ir.For(ir.Var("t"), ex.ZERO, ex.index(9), ex.ONE, (first, fill(out, a), fill(b), fill(out, b))),)
    )
    assert bool(set(ranges[a]) & set(ranges[b])) == carried


@T.jit
def project_twice(x, keys, width: int):
    """A resident tile, a stream of wide tiles that two products use, and a result as large as the first."""
    rows, length = T.const("rows, length")
    x: T.Tensor((rows, width), "float16")
    keys: T.Tensor((length, width), "float16")
    out = T.empty((rows, width), "float16")
    with T.Kernel(T.ceildiv(rows, 64)) as block:
        mine, theirs = T.alloc_shared((64, width), "float16"), T.alloc_shared((64, width), "float16")
        scores, weights = T.alloc_fragment((64, 64), "float32"), T.alloc_shared((64, 64), "float16")
        total = T.alloc_fragment((64, width), "float32")
        T.copy(x[block * 64, 0], mine)
        T.clear(total)
        for step in T.Pipelined(length // 64, num_stages=2):
            T.copy(keys[step * 64, 0], theirs)
            T.gemm(mine, theirs, scores, transpose_B=True, clear_accum=True)
            for i, j in T.Parallel(64, 64):
                weights[i, j] = T.max(T.min(scores[i, j], 1), -1)
            T.gemm(weights, theirs, total)
        T.copy(total, out[block * 64, 0])
    return out


@pytest.mark.slow
@pytest.mark.parametrize("rows", cases([64], 64 * 400))
def test_a_result_takes_the_place_of_an_operand(gpu, rows):
    width = 512 if gpu.path == "native" else 384
    x, keys = small(rows, width), small(320, width)
    want = np.clip(x.astype("f4") @ keys.T.astype("f4"), -1, 1) @ keys.astype("f4")
    np.testing.assert_array_equal(project_twice(x, keys, width), want)
    assert "share memory" in gpu.notes and "global memory" not in gpu.notes and "1 slots" not in gpu.notes


@pytest.mark.slow
@pytest.mark.parametrize("rows", cases([256], 256 * 150))
def test_a_result_takes_the_place_of_a_stream_of_operands(gpu, rows):
    a, b, depth = small(rows, 640), small(640, 256), 128 if gpu.path == "native" else 96
    np.testing.assert_array_equal(gemm(a, b, 256, 128, depth, "float16", stages=2), a.astype("f4") @ b.astype("f4"))
    assert "share memory" in gpu.notes and "global memory" not in gpu.notes and "1 slots" not in gpu.notes


@T.jit
def project_halves(x, keys, counts, width: int):
    """The resident tile is loaded and used in two pieces, and a tensor says how many tiles stream past it."""
    rows, length = T.const("rows, length")
    x: T.Tensor((rows, width + 64), "float16")
    keys: T.Tensor((length, width), "float16")
    counts: T.Tensor((rows // 64,), "int32")
    out = T.empty((rows, width), "float16")
    with T.Kernel(rows // 64) as block:
        mine, theirs = T.alloc_shared((64, width + 64), "float16"), T.alloc_shared((64, width), "float16")
        scores, weights = T.alloc_fragment((64, 64), "float32"), T.alloc_shared((64, 64), "float16")
        total = T.alloc_fragment((64, width), "float32")
        T.copy(x[block * 64 : block * 64 + 64, :width], mine[:, :width])
        T.copy(x[block * 64 : block * 64 + 64, width:], mine[:, width:])
        T.clear(total)
        for step in T.Pipelined(counts[block], num_stages=2):
            T.copy(keys[step * 64, 0], theirs)
            T.gemm(mine[:, :width], theirs, scores, transpose_B=True, clear_accum=True)
            T.gemm(mine[:, width:], theirs[:, :64], scores, transpose_B=True)
            for i, j in T.Parallel(64, 64):
                weights[i, j] = T.max(T.min(scores[i, j], 1), -1)
            T.gemm(weights, theirs, total)
        T.copy(total, out[block * 64, 0])
    return out


@pytest.mark.slow
@pytest.mark.parametrize("blocks", cases([3], 400))
def test_pieces_and_loaded_trip_counts_cost_no_room(gpu, blocks):
    width = 512 if gpu.path == "native" else 384
    x, keys, counts = small(64 * blocks, width + 64), small(320, width), np.arange(blocks, dtype="i4") * 2 % 6
    scores = x.astype("f4") @ np.concatenate([keys, keys[:, :64]], 1).T.astype("f4")
    seen = np.arange(320) // 64 < counts.repeat(64)[:, None]
    np.testing.assert_array_equal(project_halves(x, keys, counts, width), np.clip(scores, -1, 1) * seen @ keys)
    assert "share memory" in gpu.notes and "global memory" not in gpu.notes


@pytest.mark.slow
@pytest.mark.parametrize("in_order", [True, False])
def test_a_ring_of_results_keeps_one_slot_if_it_is_drained_in_order(gpu, in_order):
    @cl.kernel(grid=(1, 2))
    def two_results(out):
        first, second = (cl.CircularBuffer((128, 128), cl.float32, 2) for _ in range(2))
        me, run = cl.core()[1], (0,) if in_order else (0, 1)

        @cl.compute
        def compute():
            for t in range(6):
                with first.reserve() as slot:
                    slot.store(t)
                with second.reserve() as slot:
                    slot.store(t + 10)

        @cl.datamovement
        def write():
            for t in range(0, 6, len(run)):
                for side, ring in ((0, first), (1, second)):
                    for n in run:
                        with ring.wait() as slot:
                            cl.copy(slot, out[me, side, t + n]).wait()

    two_results(out := poisoned((2, 2, 6, 128, 128), "f4"))
    assert (out == np.add.outer([0, 10], range(6))[..., None, None]).all()
    assert ("1 slots" in gpu.notes) == in_order != ("global memory" in gpu.notes)


@pytest.mark.slow
def test_buffers_take_turns(gpu):
    @cl.kernel(grid=(1, 3))
    def twice(x, out):
        @cl.compute
        def compute():
            me = cl.core()[1]
            for t in range(3):
                first, second = cl.empty((256, 128)), cl.empty((256, 128))
                for i, j in cl.parallel(256, 128):
                    first[i, j] = x[i, j] + t
                for i, j in cl.parallel(256, 128):
                    out[me, t, 0, i, j] = first[255 - i, 127 - j]
                for i, j in cl.parallel(256, 128):
                    second[i, j] = x[i, j] * 2
                for i, j in cl.parallel(256, 128):
                    out[me, t, 1, i, j] = second[255 - i, j]

    x, out = rng.integers(0, 999, (256, 128)).astype("f4"), poisoned((3, 3, 2, 256, 128), "f4")
    twice(x, out)
    want = np.stack([np.stack([x[::-1, ::-1] + t, 2 * x[::-1]]) for t in range(3)])
    np.testing.assert_array_equal(out, np.broadcast_to(want, out.shape))
    assert "share memory" in gpu.notes and "global memory" not in gpu.notes


@pytest.mark.slow
def test_a_ring_keeps_one_slot_before_it_leaves_shared_memory(gpu):
    a, b, out = small(130, 1100), small(1100, 200), poisoned((130, 200), "f4")
    matmul.using(grid=(2, 2))(a, b, out, 64, 64, 512)
    np.testing.assert_array_equal(out, a.astype("f4") @ b.astype("f4"))
    assert "has 1 slots instead of 2" in gpu.notes and "global memory" not in gpu.notes


@pytest.mark.slow
@pytest.mark.parametrize(("blocks", "width"), cases([(3, 64)], (2, 128), (6, 32)))
def test_small_products_share_a_multiprocessor(gpu, blocks, width):
    a, b, out = small(132 * 64, 96), small(96, blocks * width), poisoned((132 * 64, blocks * width), "f2")
    matmul.using(grid=(132, blocks), check=False)(a, b, out, 64, width, 32)
    np.testing.assert_array_equal(out, a.astype("f4") @ b.astype("f4"))
    assert "to a multiprocessor" in gpu.notes


@needs_gpu
def test_a_slot_is_not_refilled_while_loads_from_it_are_queued(gpu):
    """Other blocks' products keep shared memory busy, and the values are first needed after the pop."""

    @cl.kernel(grid=(132, 3), check=False)
    def busy(x, w, out):
        blocks, weights = cl.CircularBuffer((64, 64), x.dtype), cl.CircularBuffer((64, 64), w.dtype, 1)
        row, column = cl.core()

        @cl.datamovement
        def read():
            with weights.reserve() as slot:
                cl.copy(w, slot).wait()
            for t in range(2000):
                with blocks.reserve() as slot:
                    cl.copy(x.block(t % 5, 0), slot).wait()

        @cl.compute
        def compute():
            total = cl.zeros((64, 64))
            with weights.wait() as matrix:
                for _ in range(2000):
                    with blocks.wait() as slot:
                        held = slot.astype(x.dtype)
                    total += held @ matrix
            for i, j in cl.parallel(64, 64):
                out[row, column, i, j] = total[i, j]

    x, w, out = small(320, 64), small(64, 64), poisoned((132, 3, 64, 64), "f4")
    busy(x, w, out)
    want = 400 * x.reshape(5, 64, 64).astype("f4").sum(0) @ w.astype("f4")
    np.testing.assert_array_equal(out, np.broadcast_to(want, out.shape))


@pytest.mark.slow
@pytest.mark.parametrize("width", [64, 512])
def test_a_tile_program_gets_two_cores_a_multiprocessor_if_they_fit(gpu, width):
    x, keys = small(64 * 264, width), small(64, width)
    want = np.clip(x.astype("f4") @ keys.T.astype("f4"), -1, 1) @ keys.astype("f4")
    np.testing.assert_array_equal(project_twice(x, keys, width), want)
    assert ("2 to a multiprocessor" in gpu.notes) == (width == 64)


def test_a_buffer_that_slices_of_an_accumulator_fill_takes_a_dead_operands_bytes(gpu):
    @T.jit
    def halves(a, table, picks, out):
        a: T.Tensor((64, 256), "float16")
        table: T.Tensor((300, 384), "float16")
        picks: T.Tensor((2, 256), "int32")
        out: T.Tensor((64, 384), "float32")
        with T.Kernel(1):
            p, rows = T.alloc_shared((64, 256), "float16"), T.alloc_shared((256, 384), "float16")
            total, part = T.alloc_fragment((64, 384), "float32"), T.alloc_shared((32, 384), "float32")
            T.copy(a, p)
            for n in T.serial(2):
                for i, j in T.Parallel(256, 384):
                    rows[i, j] = table[picks[n, i], j]
                T.gemm(p, rows, total, clear_accum=True)
                for half in T.serial(2):
                    for i, j in T.Parallel(64, 384):
                        if i < 32:
                            part[i, j] = total[i + 32 * half, j]
                    for i, j in T.Parallel(32, 384):
                        T.atomic_add(out[32 * half + 31 - i, j], part[31 - i, j])

    rng = np.random.default_rng(0)
    a, table = (rng.integers(-2, 3, shape).astype("f2") for shape in ((64, 256), (300, 384)))
    halves(a, table, picks := rng.integers(0, 300, (2, 256)).astype("i4"), out := np.zeros((64, 384), "f4"))
    np.testing.assert_array_equal(out, (a.astype("f4") @ table[picks]).sum(0))
    assert not gpu.hopper or "`part` and `rows` share memory" in gpu.notes
