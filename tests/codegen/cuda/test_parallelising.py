"""Serial loops that become maps and reductions."""

import random
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
from blockwise import poisoned
from gpu import cases

from corelane.codegen.cuda import compiler, loops
from corelane.codegen.cuda.architecture import SM_90A
from corelane.codegen.cuda.plan import Context
from corelane.compat import tilelang
from corelane.compat.tilelang import language as T
from corelane.dataflow.passes.manager import run_passes
from corelane.runtime.targets.host import launcher

rng = np.random.default_rng(0)


@pytest.fixture(autouse=True)
def rewritten_for_the_host():
    """Where the host stands in for a GPU, it runs what these passes make."""

    def build(job, listings, plain=launcher.build):
        job = job.prepared()
        code = compiler.PtxModule(Context(job.kernel, SM_90A, job.aliased))
        kernel = run_passes(job.kernel, (compiler.parallelise_loops, loops.unroll_loops), code)
        return plain(replace(job, kernel=kernel), listings)

    with mock.patch.object(launcher, "build", build):
        yield


def is_reduced(gpu):
    return ".part" in gpu.notes


@pytest.mark.parametrize("shape", cases([(64, 128)], (3, 50), (128, 256)))
@pytest.mark.parametrize("dtype", cases(["float32"], "int32"))
def test_sums_in_a_parallel_loop_are_shared_out(gpu, shape, dtype):
    @tilelang.jit
    def totals(x, rows, columns, whole, doubled):
        x: T.Tensor(shape, dtype)
        rows: T.Tensor((2, shape[0]), dtype)
        columns: T.Tensor((shape[1],), dtype)
        whole: T.Tensor((1,), dtype)
        doubled: T.Tensor(shape, dtype)
        with T.Kernel(1):
            tile = T.alloc_shared(shape, dtype)
            sums, peaks = T.alloc_fragment(shape[0], dtype), T.alloc_fragment(shape[0], dtype)
            down, one = T.alloc_fragment(shape[1], dtype), T.alloc_fragment(1, dtype)
            T.copy(x, tile)
            for buffer in (sums, peaks, down, one):
                T.fill(buffer, -5)
            for i, j in T.Parallel(*shape):
                sums[i] += tile[i, j]
                doubled[i, j] = 2 * tile[i, j]
                if tile[i, j] < 7:
                    peaks[i] = T.max(tile[i, j], peaks[i])
            for i, j in T.Parallel(*shape):
                down[j] += tile[i, j] * tile[i, j]
            for i, j in T.Parallel(*shape):
                one[0] += tile[i, j]
            T.copy(sums, rows[0, 0])
            T.copy(peaks, rows[1, 0])
            T.copy(down, columns)
            T.copy(one, whole)

    x = rng.integers(-9, 99, shape).astype(dtype)
    x[1] = 50
    outs = [poisoned(each, dtype) for each in ((2, shape[0]), shape[1], 1, shape)]
    totals(x, *outs)
    wanted = [x.sum(1) - 5, np.where(x < 7, x, -5).max(1).clip(-5)], (x * x).sum(0) - 5, x.sum() - 5, 2 * x
    for out, want in zip(outs, wanted, strict=True):
        np.testing.assert_array_equal(out, want)
    assert ".part8`" in gpu.notes  # two for each of three sums along an axis, and three for the whole


def test_a_serial_sum_keeps_its_order(gpu):
    @tilelang.jit
    def serial(x):
        x: T.Tensor((32, 64), "float32")
        out = T.empty((32,), "float32")
        with T.Kernel(1):
            sums = T.alloc_fragment(32, "float32")
            T.clear(sums)
            for i in T.Parallel(32):
                for j in T.serial(64):
                    sums[i] += x[i, j]
            T.copy(sums, out)
        return out

    x = (rng.standard_normal((32, 64)) * 10.0 ** rng.integers(0, 6, (32, 64))).astype("f4")
    np.testing.assert_array_equal(serial(x), x.cumsum(1)[:, -1])


@pytest.mark.parametrize("style", ["running", "one place", "guarded"])
def test_a_parallel_loop_that_is_more_than_a_sum_stays_serial(gpu, style):
    @tilelang.jit
    def running(x):
        x: T.Tensor((8, 64), "int32")
        out = T.empty((8, 65), "int32")
        with T.Kernel(1):
            sums, seen = T.alloc_shared(4 if style == "guarded" else 8, "int32"), T.alloc_shared((8, 65), "int32")
            T.clear(sums)
            T.clear(seen)
            for i, j in T.Parallel(8, 64):
                if style != "guarded" or i < 4:
                    sums[i] += x[i, j]
                if style == "running":
                    seen[i, j] = sums[i]
                elif style == "one place":
                    seen[i, 0] = seen[i, 0] * 2 % 1000 + x[i, j]
            for i in T.Parallel(sums.shape[0]):
                seen[i, 64] = sums[i]
            T.copy(seen, out)
        return out

    x, want = rng.integers(0, 9, (8, 64)).astype("i4"), np.zeros((8, 65), "i4")
    want[: 4 if style == "guarded" else 8, 64] = x.sum(1)[: 4 if style == "guarded" else 8]
    for j in range(64):
        want[:, j] += x.cumsum(1)[:, j] * (style == "running")
        want[:, 0] = want[:, 0] * 2 % 1000 + x[:, j] if style == "one place" else want[:, 0]
    np.testing.assert_array_equal(running(x), want)
    assert not is_reduced(gpu)


@pytest.mark.parametrize(("threads", "each"), cases([(64, 8)], (1024, 4), (96, 3)))
def test_a_threads_own_loops_load_vectors_into_registers(gpu, threads, each):
    @tilelang.jit
    def dots(x, y):
        x: T.Tensor((4, threads * each), "float16")
        y: T.Tensor((threads * each,), "float16")
        out = T.empty((threads,), "float32")
        with T.Kernel(1, threads=threads):
            me, total = T.get_thread_binding(), T.alloc_local(1, "float32")
            a, b = T.alloc_local(each, "float16"), T.alloc_local(each, "float16")
            total[0] = 0
            for row in T.serial(4):
                for k in T.vectorized(each):
                    a[k] = x[row, me * each + k]
                    b[k] = y[me // 2 * each + k]
                for k in T.serial(each):
                    total[0] = total[0] + a[k] * b[k] * k
            out[me] = total[0]
        return out

    x, y = rng.integers(-3, 4, (4, threads, each)).astype("f2"), rng.integers(-3, 4, (threads, each)).astype("f2")
    want = (x.astype("f4") * y[np.arange(threads) // 2] * np.arange(each)).sum((0, 2))
    np.testing.assert_array_equal(dots(x.reshape(4, -1), y.ravel()), want)
    assert "`a` is not in registers" not in gpu.notes and "`b` is not in registers" not in gpu.notes


@pytest.mark.parametrize("seed", cases(range(8), *range(8, 60)))
def test_random_loops_over_rows_keep_their_dependences(gpu, seed):
    draw = random.Random(seed)
    trips, pitch, shift = draw.choice([2, 4, 8]), draw.choice([1, 4, 8, 8]), draw.choice([0, 0, 1, 8])
    starts, has_scalar = [draw.choice([0, 0, 1, 8]) for _ in range(2)], draw.random() < 0.5

    @tilelang.jit
    def steps(x):
        x: T.Tensor((3, 288), "int32")
        out = T.empty((3, 288), "int32")
        with T.Kernel(1):
            a, b, c = (T.alloc_shared(288, "int32") for _ in range(3))
            for n, buffer in enumerate((a, b, c)):
                T.copy(x[n, 0], buffer)
            for k in T.serial(trips):
                at = k + starts[0]
                if has_scalar:
                    c[k + shift] = a[at] + 1
                for i in T.Parallel(32):
                    a[i * pitch + at] = b[i * pitch + k + shift] * 3 + c[k]
                for i in T.Parallel(32):
                    b[i * pitch + k + starts[1]] += a[(31 - i) * pitch + at]
            for n, buffer in enumerate((a, b, c)):
                T.copy(buffer, out[n, 0])
        return out

    want, i = (x := rng.integers(-9, 9, (3, 288)).astype("i4")).copy(), np.arange(32) * pitch
    for k in range(trips):
        if has_scalar:
            want[2, k + shift] = want[0, k + starts[0]] + 1
        want[0, i + k + starts[0]] = want[1, i + k + shift] * 3 + want[2, k]
        want[1, i + k + starts[1]] += want[0, i[::-1] + k + starts[0]]
    np.testing.assert_array_equal(steps(x), want)
