"""Copies, views, products, reductions, scans and atomics, against NumPy."""

import ml_dtypes
import numpy as np
import pytest

import corelane as cl
import corelane.tile as T
from corelane.dataflow import ir
from corelane.dataflow.ir import tile, walk


def normal(*shape):
    return np.random.default_rng(sum(shape)).standard_normal(shape, np.float32)


def test_the_ir_is_whole_buffer_statements_on_int64_indices():
    @T.prim_func
    def kernel(a: T.Tensor((64, 64), T.float16), starts: T.Tensor((2,), T.int32), c: T.Tensor((64, 64), T.float16)):
        with T.Kernel(2) as bx:
            tile, acc = T.alloc_shared((32, 32), T.float16), T.alloc_fragment((32, 32), T.float32)
            start = starts[bx] * 32
            end = start + 32
            for k in T.Pipelined(2, num_stages=3):
                T.copy(a[start:end, k * 32 : (k + 1) * 32], tile)
                T.gemm(tile, tile, acc, transpose_B=True, clear_accum=True)
            T.copy(acc, c[bx * 32, 0])

    *_, loop, convert, store = kernel.kernel.launches[0].body
    assert isinstance(loop, tile.Pipelined) and loop.stages == 3
    load, product = loop.body
    assert isinstance(load, ir.Copy) and load.dst.is_whole and load.src.shape == (32, 32)
    assert (product.b.axes, product.accumulate) == ((1, 0), False)
    assert isinstance(convert, ir.Map) and isinstance(store, ir.Copy) and not walk.find(store, ir.Cast)


def test_reads_outside_a_tensor_are_padded_and_writes_are_dropped(jit):
    @jit
    def kernel(a: T.Tensor((5,)), b: T.Tensor((5,)), short: T.Tensor((3,))):
        out = T.empty((4, 8))
        with T.Kernel(1) as bx:
            tile = T.alloc_shared((8,), T.float32)
            T.annotate_safe_value({b: -T.infinity(T.float32)})
            T.copy(a[bx - 1], tile)
            T.copy(tile, out[0, :])
            T.copy(b[0], tile)
            T.copy(tile, out[1, :])
            T.copy(tile, short[0])
            for i in T.Parallel(8):
                out[2, i], out[3, i] = b[i - 1], a[-1]
        return out

    a, short, low = np.arange(1, 6, dtype=np.float32), np.zeros(8, np.float32), -np.inf
    wanted = [[0, *a, 0, 0], [*a, low, low, low], [low, *a, low, low], [5] * 8]
    np.testing.assert_array_equal(kernel(a, a, short[:3]), wanted)
    assert short.tolist() == [1, 2, 3, 0, 0, 0, 0, 0]


@pytest.mark.parametrize("dtype", ["float16", "bfloat16", "float8_e4m3fn", "float8_e5m2", "int8"])
def test_a_copy_converts_and_skips_dimensions_of_size_one(jit, dtype):
    @jit
    def kernel(a: T.Tensor((3, 10, 2, 8))):
        narrow, wide = T.empty((3, 10, 8), dtype), T.empty((3, 10, 8))
        with T.Kernel(3) as n:
            tile, small = T.alloc_shared((10, 1, 8), T.float32), T.alloc_fragment((1, 10, 8), dtype)
            T.copy(a[n, :, 1, :], tile)
            T.copy(tile, narrow[n, :, :])
            T.copy(a[n : n + 1, :, 1:2, :], small)
            T.copy(small, wide[n, 0, 0])
        return narrow, wide

    a = normal(3, 10, 2, 8) * 9
    wanted = a[:, :, 1].astype(getattr(ml_dtypes, dtype, dtype)).astype(np.float32)
    for found in kernel(a):
        np.testing.assert_array_equal(found.astype(np.float32), wanted)


def test_the_side_nearer_the_core_sets_a_copys_range(plainly):
    @plainly
    def kernel(a: T.Tensor((32,))):
        out = T.empty((16,))
        with T.Kernel(1):
            local = T.alloc_local((16,), T.float32)
            T.copy(a[0:4], local)
            T.copy(local, out)
        return out

    with pytest.warns(cl.KernelWarning, match=r"moves \(16\) elements"):
        assert kernel(np.arange(32, dtype=np.float32)).tolist() == list(range(16))


def test_regions_of_run_time_length_and_overlapping_copies(jit):
    @jit
    def kernel(a: T.Tensor((300,)), out: T.Tensor((2, 300)), start: T.int32, stop: T.int32):
        with T.Kernel(1):
            tile = T.alloc_shared((300,), T.float32)
            T.fill(tile, -1)
            T.copy(a[start:stop], tile[start:stop])
            T.copy(tile[0:299], tile[1:300])
            T.copy(tile, out[0, :])
            T.copy(a, out[1, :])
            T.fill(out[1, start:stop], 9)

    a, out, at = normal(300), np.empty((2, 300), np.float32), np.arange(300)
    for start, stop in ((3, 290), (7, 7), (9, 2)):
        kernel(a, out, start, stop)
        inside = (start <= at) & (at < stop)
        np.testing.assert_array_equal(out, [[-1, *np.where(inside, a, -1)[:-1]], np.where(inside, 9, a)])


@pytest.mark.parametrize(("flip_a", "flip_b"), [(False, False), (True, True)])
def test_gemm_on_slices_and_transposes(jit, flip_a, flip_b):
    @jit
    def kernel(a: T.Tensor((2, 16, 32)), b: T.Tensor((16, 16))):
        out = T.empty((16, 16))
        with T.Kernel(1):
            left, acc = T.alloc_shared((2, 16, 32), T.float32), T.alloc_fragment((16, 16), T.float32)
            T.copy(a, left)
            for k in T.serial(2):
                T.gemm(left[k, :, 16:], b, acc, flip_a, flip_b, clear_accum=k == 0)
            T.gemm(acc, left[1:2, :, :16], acc)
            T.copy(acc, out)
        return out

    a, b = normal(2, 16, 32), normal(16, 16)
    first = sum((x.T if flip_a else x) @ (b.T if flip_b else b) for x in a[..., 16:])
    np.testing.assert_allclose(kernel(a, b), first + first @ a[1, :, :16], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("dtype", ["float32", "int32"])
def test_reductions(jit, dtype):
    references = {
        **{"sum": np.sum, "max": np.max, "min": np.min},
        **{"abssum": lambda x, axis: abs(x).sum(axis), "absmax": lambda x, axis: abs(x).max(axis)},
        **{f"bit{op}": getattr(np, f"bitwise_{op}").reduce for op in ("and", "or", "xor") if dtype == "int32"},
    }

    @jit
    def kernel(a: T.Tensor((6, 6), dtype)):
        out = T.empty((len(references), 2, 6), dtype)
        with T.Kernel(1):
            tile = T.alloc_shared((6, 6), dtype)
            row, column = T.alloc_fragment((6,), dtype), T.alloc_fragment((6, 1), dtype)
            T.copy(a, tile)
            for n, name in enumerate(list(references)):
                getattr(T, f"reduce_{name}")(tile, row, dim=0)
                getattr(T, f"reduce_{name}")(tile, column)
                T.copy(row, out[n, 0, :])
                T.copy(column, out[n, 1, :])
        return out

    a = (normal(6, 6) * 50).round().astype(dtype)
    np.testing.assert_array_equal(kernel(a), [[f(a, axis) for axis in (0, 1)] for f in references.values()])


def test_scans_transposes_and_truth_tests(jit):
    @jit
    def kernel(a: T.Tensor((8, 8))):
        out, flags = T.empty((3, 8, 8)), T.empty((4,), T.bool)
        with T.Kernel(1):
            tile, other = T.alloc_shared((8, 8), T.float32), T.alloc_shared((8, 8), T.float32)
            T.copy(a, tile)
            flags[0], flags[1], flags[2], flags[3] = (
                T.any_of(tile),
                T.all_of(tile),
                T.all_of(a[0, :]),
                T.any_of(a[7, :]),
            )
            T.cummax(tile, other, dim=-1, reverse=True)
            T.copy(other, out[0, :, :])
            T.cumsum(tile[2:6, :])
            T.copy(tile, out[1, :, :])
            T.transpose(tile, tile)
            T.copy(tile, out[2, :, :])
        return out, flags

    a = np.arange(1, 65, dtype=np.float32).reshape(8, 8) * 37 % 67
    a[7] = 0
    summed = np.concatenate([a[:2], a[2:6].cumsum(0), a[6:]])
    out, flags = kernel(a)
    np.testing.assert_array_equal(out, [np.maximum.accumulate(a[:, ::-1], 1)[:, ::-1], summed, summed.T])
    assert flags.tolist() == [True, False, True, False]


def test_atomics(jit):
    @jit
    def kernel(a: T.Tensor((6, 8)), sums: T.Tensor((12,)), peaks: T.Tensor((2,)), count: T.Tensor((1,), T.int32)):
        tickets = T.empty((6,), T.int32)
        with T.Kernel(6) as n:
            row = T.alloc_fragment((8,), T.float32)
            T.copy(a[n, :], row)
            T.atomic_add(sums[0], row)
            T.atomic_addx4(sums[10], row[4])
            for i in T.Parallel(8):
                T.atomic_max(peaks[0], row[i])
                T.atomic_min(peaks[1], row[i])
            tickets[n] = T.atomic_add(count[0], 1, return_prev=True)
        return tickets

    a, sums, peaks = (normal(6, 8) * 9).round(), np.zeros(12, np.float32), np.zeros(2, np.float32)
    assert sorted(kernel(a, sums, peaks, np.zeros(1, np.int32))) == list(range(6))
    assert sums.tolist() == [*a.sum(0), 0, 0, *a.sum(0)[4:6]] and peaks.tolist() == [a.max(), a.min()]


def test_views_of_buffers(jit):
    @jit
    def kernel(a: T.Tensor((4, 16))):
        peaks, bits, halves = T.empty((4, 2)), T.empty((64,), T.int32), T.empty((4, 32), T.uint16)
        back = T.empty((4, 16))
        with T.Kernel(1):
            tile, best = T.alloc_shared((4, 16), T.float32), T.alloc_fragment((4, 2), T.float32)
            octets = T.alloc_shared((4, 64), T.uint8)
            T.copy(a, tile)
            T.reduce_max(T.reshape(tile, (4, 2, 8)), best)
            T.copy(best, peaks)
            T.copy(T.view(tile, (64,), T.int32), bits)
            T.copy(T.view(tile, (4, 32), T.uint16), halves)
            words = T.view(octets, (4, 16), T.float32)
            T.copy(tile, words)
            T.copy(words, back)
        return peaks, bits, halves, back

    a = normal(4, 16)
    wanted = a.reshape(4, 2, 8).max(-1), a.view(np.int32).ravel(), a.view(np.uint16), a
    for found, want in zip(kernel(a), wanted, strict=True):
        np.testing.assert_array_equal(found, want)


def test_views_of_tensors(jit):
    n = T.dynamic("n")

    @jit
    def kernel(a: T.Tensor((n, 2, 8)), raw: T.ptr):
        out = T.empty((n, 2, 8))
        with T.Kernel(2 * n) as row:
            flat, words = T.reshape(a, (2 * n, 8)), T.make_tensor(raw, (8,), T.int32)
            result = T.Tensor((2 * n, 8), T.float32, out.data)
            for j in T.Parallel(8):
                result[row, j] = flat[row, j] + words[j]
        return out

    a, words = normal(3, 2, 8), np.arange(8, dtype=np.int32)
    np.testing.assert_array_equal(kernel(a, words.view(np.uint8)), a + words.astype(np.float32))
    with pytest.raises(cl.ArgumentError, match="it has 16 bytes"):
        kernel(a, words[:4])


@pytest.mark.parametrize(("stride", "dilation", "pad"), [(1, 1, 1), (2, 2, 0)])
def test_im2col(plainly, stride, dilation, pad):
    x = normal(2, 9, 7, 4)
    reach, padded = 2 * dilation + 1, np.pad(x, ((0, 0), (pad, pad), (pad, pad), (0, 0)))
    windows = np.lib.stride_tricks.sliding_window_view(padded, (reach, reach), (1, 2))
    wanted = windows[:, ::stride, ::stride, :, ::dilation, ::dilation].transpose(0, 1, 2, 4, 5, 3).reshape(-1, 36)
    rows = T.align_up(len(wanted), 16)

    @plainly
    def kernel(image: T.Tensor((2, 9, 7, 4))):
        out = T.empty((rows, 48))
        with T.Kernel(rows // 16, 3) as (by, k):
            tile = T.alloc_shared((16, 16), T.float32)
            T.im2col(image, tile, by, k, 3, stride, dilation, pad)
            T.copy(tile, out[by * 16, k * 16])
        return out

    np.testing.assert_array_equal(kernel(x), np.pad(wanted, ((0, rows - len(wanted)), (0, 12))))


def test_launches_pass_data_through_a_workspace(jit):
    @jit
    def kernel(a: T.Tensor((4, 8))):
        doubled, out = T.alloc_global((4, 8), T.float32), T.empty((4, 8))
        with T.Kernel(4) as (row,):
            for j in T.Parallel(8):
                doubled[row, j] = a[row, j] * 2
        with T.Kernel(4) as row:
            T.copy(doubled[3 - row, :], out[row, :])
        return out

    a = normal(4, 8)
    np.testing.assert_array_equal(kernel(a), 2 * a[::-1])


def test_a_copy_or_fill_reads_all_that_it_needs_before_it_writes(jit):
    @jit
    def kernel(a: T.Tensor((3, 40), T.int32), n: T.int32):
        with T.Kernel(1):
            rows = T.alloc_shared((2, 40), T.int32)
            T.copy(a[0, :], rows[1, :])
            T.copy(rows[1, 0:n], rows[1, 1 : n + 1])
            T.clear(rows[0, :])
            T.fill(rows[rows[0, 0], :], 1)
            T.copy(rows, a[1, 0])
            T.copy(a[0, 0:37], a[0, 3:40])

    a = np.tile(np.arange(40, dtype=np.int32), (3, 1))
    kernel(a, 39)
    assert a.tolist() == [[0, 1, 2, *range(37)], [1] * 40, [0, *range(39)]]


def test_a_parallel_loop_that_reads_its_buffer_keeps_the_order_of_colliding_stores(target):
    @T.jit(target=target)
    def overwritten(x):
        x: T.Tensor((64,), "int32")
        out = T.empty((64,), "int32")
        with T.Kernel(1):
            rows = T.alloc_shared((2, 64), "int32")
            T.copy(x, rows[0, 0])
            for i in T.Parallel(63):
                rows[1, i] = -rows[0, i]
                rows[1, i + 1] = rows[0, i]
            T.copy(rows[1, 0], out)
        return out

    x = np.arange(1, 65, dtype="i4")
    np.testing.assert_array_equal(overwritten(x), [*-x[:63], 63])
