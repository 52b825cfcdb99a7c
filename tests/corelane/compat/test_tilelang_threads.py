"""Kernels that are written thread by thread, and barriers across the grid."""

import numpy as np
import pytest

import corelane as cl
from corelane.compat import tilelang
from corelane.compat.tilelang import language as T

RNG = np.random.default_rng(0)
TARGETS = pytest.mark.parametrize("target", ["interpreter", pytest.param("host", marks=pytest.mark.slow)])


def run(program, target, *inputs, shape, dtype=np.float32):
    out = np.full(shape, -77, dtype)
    tilelang.compile(program, target=target)(*inputs, out)
    return out


@TARGETS
def test_threads_keep_their_own_values_over_barriers_and_masks(target):
    @T.prim_func
    def scan(x: T.Tensor((2, 16)), y: T.Tensor((2, 16))):
        with T.Kernel(2, threads=16) as b:
            t, sums, own = T.get_thread_binding(), T.alloc_shared(16, "float32"), T.alloc_var("float32")
            sums[t] = x[b, t]
            if t > 0:
                for step in T.serial(4):
                    T.sync_threads()
                    if t >= 1 << step:
                        own = sums[t] + sums[t - (1 << step)]
                    T.sync_threads()
                    if t >= 1 << step:
                        sums[t] = own
            y[b, 15 - t] = sums[t]

    x = RNG.integers(-9, 9, (2, 16)).astype(np.float32)
    assert np.array_equal(run(scan, target, x, shape=(2, 16)), x.cumsum(1)[:, ::-1])


@TARGETS
def test_threads_leave_loops_at_their_own_times_and_each_makes_its_atomic(target):
    @T.prim_func
    def first_zeros(x: T.Tensor((8, 6), "int32"), y: T.Tensor((10,), "int32")):
        with T.Kernel(1, threads=(4, 2)):
            t, seen = T.get_thread_binding(1) * 4 + T.get_thread_binding(0), T.alloc_local(1, "int32")
            T.clear(seen)
            for k in T.serial(6):
                if x[t, k] == 0:
                    break
                seen[0] += 1
            y[t] = seen[0]
            y[8], y[9] = 0, 0
            T.atomic_add(y[8], 1)
            for _ in T.serial(t):
                T.atomic_add(y[9], 1)

    x = RNG.integers(0, 3, (8, 6), np.int32)
    wanted = [*(x != 0).cumprod(1).sum(1), 8, 28]
    assert run(first_zeros, target, x, shape=10, dtype=np.int32).tolist() == wanted


@TARGETS
def test_a_branch_of_some_threads_does_the_blocks_work_once(target):
    @T.prim_func
    def halves(x: T.Tensor((3, 8)), y: T.Tensor((3, 8))):
        with T.Kernel(1, threads=64):
            t, tile, own = T.get_thread_binding(), T.alloc_fragment((3, 8), "float32"), T.alloc_local(2, "float32")
            T.copy(x, tile)
            if t < 32:
                for i in T.Parallel(8):
                    tile[0, i] += 1
            else:
                tile[1, 0] += 1
            if t > 64:
                T.clear(tile)
            T.copy(tile, y)
            if t < 4:
                T.copy(x[2, 2 * t : 2 * t + 2], own)
                T.copy(own, y[2, 6 - 2 * t : 8 - 2 * t])

    x = RNG.standard_normal((3, 8), np.float32)
    wanted = [x[0] + 1, x[1] + (np.arange(8) == 0), x[2].reshape(4, 2)[::-1].ravel()]
    assert np.array_equal(run(halves, target, x, shape=(3, 8)), wanted)


@TARGETS
def test_threads_combine_their_values_along_one_index(target):
    @T.prim_func
    def maxima(x: T.Tensor((3, 4)), y: T.Tensor((4,))):
        with T.Kernel(1, threads=(4, 3)):
            for j in T.thread_binding(4, thread="threadIdx.x"):
                i, most = T.thread_binding(0, 3, thread="threadIdx.y"), T.alloc_local(1, "float32")
                reducer = T.comm_reducer(lambda a, b: T.max(a, b), [-T.infinity("float32")])
                with T.attr(reducer, "reduce_scope", T.reinterpret(T.uint64(0), dtype="handle")):
                    T.evaluate(T.tvm_thread_allreduce(T.uint32(1), x[i, j], True, most[0], i, dtype="handle"))
                if i == 2:
                    y[j] = most[0]

    x = RNG.standard_normal((3, 4), np.float32)
    assert np.array_equal(run(maxima, target, x, shape=4), x.max(0))


@TARGETS
def test_a_block_keeps_its_memory_over_barriers_of_the_grid(target):
    n = T.dynamic("n")

    @T.prim_func
    def rotations(x: T.Tensor((n, 4)), passed: T.Tensor((2, n)), y: T.Tensor((n, 4))):
        with T.Kernel(n) as b:
            after, tile, total = (b + 1) % n, T.alloc_shared(4, "float32"), T.alloc_var("float32", x[b, 0])
            T.copy(x[b, :], tile)
            for turn in range(2):
                passed[turn, b] = total
                T.sync_grid()
                total += passed[turn, after]
            for i in T.parallel(4):
                y[b, i] = tile[i] + total

    x = RNG.integers(-9, 9, (5, 4)).astype(np.float32)
    totals = x[:, 0] + 2 * np.roll(x[:, 0], -1) + np.roll(x[:, 0], -2)
    assert np.array_equal(run(rotations, target, x, np.empty((2, 5), np.float32), shape=(5, 4)), x + totals[:, None])


def parallel_by_thread(x):
    t = T.get_thread_binding()
    for i in T.Parallel(8):
        x[i] = t


def divergent_barrier(x):
    for _ in T.serial(T.get_thread_binding()):
        T.sync_threads()


def conditional_grid_barrier(x):
    if x[0] > 0:
        T.sync_grid()


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (parallel_by_thread, "whole block's work"),
        (divergent_barrier, "leave at different times"),
        (conditional_grid_barrier, "under no run-time `if`"),
        (lambda x: T.thread_binding(0, 64, thread="threadIdx.x"), "has 128 threads along threadIdx.x, not 64"),
        (lambda x: T.shfl_xor(x[0], 1), "thread-level operation"),
        (lambda x: T.reduce_summ(x, x), "The nearest is `T.reduce_sum`"),
    ],
)
def test_what_threads_cannot_do_is_refused_at_its_line(body, words):
    def program(x: T.Tensor((8,))):
        with T.Kernel(1):
            body(x)

    with pytest.raises(cl.CompileError, match=words) as caught:
        T.prim_func(program)
    assert caught.value.span.file == __file__


@TARGETS
def test_threads_and_blocks_that_return_do_nothing_more(target):
    @T.prim_func
    def counting(x: T.Tensor((3, 16)), y: T.Tensor((3, 16))):
        with T.Kernel(3, threads=(4, 4)) as b:
            t = T.get_warp_idx(8) * 8 + T.get_lane_idx(8)
            if b == 1 or t >= 13:
                T.thread_return()
            T.sync_warp()
            for step in T.serial(4):
                if x[b, t] < step:
                    T.thread_return()
                y[b, t] = step
            y[b, t] = 9

    x = RNG.integers(-1, 5, (3, 16)).astype(np.float32)
    wanted = np.where(x < 0, -77, np.where(x < 3, x, 9))
    wanted[1], wanted[:, 13:] = -77, -77
    assert np.array_equal(run(counting, target, x, shape=(3, 16)), wanted)
