"""Patterns that TileLang's bug reports describe, each with the right value or the right refusal."""

import numpy as np
import pytest

import corelane as cl
import corelane.tile as T

pytestmark = pytest.mark.filterwarnings("ignore::corelane.KernelWarning")


def test_a_fill_past_the_end_of_a_buffer_is_refused():
    with pytest.raises(cl.BoundsError, match=r"\[6:12\] is outside axis 0 of `shared`, of shape \(8\)") as caught:

        @T.prim_func
        def kernel(out: T.Tensor((8,))):
            with T.Kernel(1):
                shared = T.alloc_shared((8,), T.float32)
                T.fill(shared[6:12], 1)

    assert "T.fill(shared[6:12], 1)" in str(caught.value)


def test_a_fill_that_passes_the_end_at_run_time_is_stopped(jit):
    @jit
    def kernel(out: T.Tensor((8,)), start: T.int32):
        with T.Kernel(1):
            shared = T.alloc_shared((8,), T.float32)
            T.clear(shared)
            T.fill(shared[start : start + 6], 1)
            T.copy(shared, out)

    out = np.full(8, np.nan, np.float32)
    kernel(out, 2)
    assert out.tolist() == [0, 0, 1, 1, 1, 1, 1, 1]
    with pytest.raises(cl.BoundsError, match="shared"):
        kernel(out, 6)


def test_a_pipelined_read_stays_after_an_atomic_to_its_element(jit):
    @jit
    def kernel(elements: T.Tensor((6, 8))):
        out = T.empty((6, 8))
        with T.Kernel(1):
            row = T.alloc_shared((8,), T.float32)
            for k in T.Pipelined(6, num_stages=3):
                for i in T.Parallel(8):
                    T.atomic_add(elements[k, i], 10)
                T.copy(elements[k, :], row)
                T.copy(row, out[k, :])
        return out

    elements = np.arange(48, dtype=np.float32).reshape(6, 8)
    np.testing.assert_array_equal(kernel(elements.copy()), elements + 10)


def test_an_uneven_copy_through_a_buffer_is_exact(jit):
    @jit
    def kernel(a: T.Tensor((1000,)), b: T.Tensor((1000,))):
        with T.Kernel(T.ceildiv(1000, 256)) as bx:
            shared = T.alloc_shared((256,), T.float32)
            T.copy(a[bx * 256 : (bx + 1) * 256], shared)
            T.copy(shared, b[bx * 256 : (bx + 1) * 256])

    a, b = np.arange(1000, dtype=np.float32), np.full(1024, -1, np.float32)
    kernel(a, b[:1000])
    assert b.tolist() == [*range(1000), *[-1] * 24]


def test_a_vectorized_mask_applies_to_each_element(jit):
    @jit
    def kernel(a: T.Tensor((64,)), length: T.int32):
        out = T.empty((64,))
        with T.Kernel(2) as bx:
            for i in T.Parallel(4):
                for v in T.vectorized(8):
                    at = bx * 32 + i * 8 + v
                    out[at] = T.if_then_else(at < length, a[at], 0)
        return out

    a = np.arange(1, 65, dtype=np.float32)
    for length in (0, 3, 37, 64):
        np.testing.assert_array_equal(kernel(a, length), np.where(np.arange(64) < length, a, 0))


@pytest.mark.parametrize("propagate", [True, False])
def test_a_merging_reduction_keeps_a_nan_if_asked(jit, propagate):
    @jit
    def kernel(a: T.Tensor((3, 32)), peak: T.Tensor((3,))):
        with T.Kernel(1):
            tile, best = T.alloc_fragment((3, 32), T.float32), T.alloc_fragment((3,), T.float32)
            T.copy(a, tile)
            T.copy(peak, best)
            T.reduce_max(tile, best, dim=1, clear=False, nan_propagate=propagate)
            T.copy(best, peak)

    a, peak = np.ones((3, 32), np.float32), np.array([5, np.nan, 5], np.float32)
    a[0, 17] = np.nan
    kernel(a, peak)
    np.testing.assert_array_equal(peak, [np.nan, np.nan, 5] if propagate else [5, 1, 5])


@pytest.mark.parametrize("size", [1, 4])
def test_every_index_adds_its_scalar_to_a_whole_buffer(jit, size):
    @jit
    def kernel(total: T.Tensor((size,))):
        with T.Kernel(1, threads=128):
            for _ in T.Parallel(128):
                one = T.alloc_var(T.float32, init=1)
                T.atomic_add(total, one)

    total = np.zeros(size, np.float32)
    kernel(total)
    assert total.tolist() == [128] * size


def test_an_address_above_two_to_the_31_does_not_wrap(jit):
    size = 2**31 + 64

    @jit
    def kernel(big: T.Tensor((size,), T.int8), halves: T.Tensor((1,), T.int32)):
        with T.Kernel(1):
            big[2**31 + 5] = 7
            big[halves[0] * 2 + 9] = big[2**31 + 5] + 1

    big = np.zeros(size, np.int8)  # its pages are never touched
    kernel(big, np.array([2**30], np.int32))
    assert big[2**31 : 2**31 + 12].tolist() == [0, 0, 0, 0, 0, 7, 0, 0, 0, 8, 0, 0] and not big[:64].any()


def test_a_break_leaves_a_vectorized_loop(jit):
    @jit
    def kernel(a: T.Tensor((8,)), out: T.Tensor((8,))):
        with T.Kernel(1):
            for i in T.vectorized(8):
                if a[i] < 0:
                    T.loop_break()
                out[i] = a[i]

    out = np.zeros(8, np.float32)
    kernel(np.array([1, 2, 3, -1, 5, 6, 7, 8], np.float32), out)
    assert out.tolist() == [1, 2, 3, 0, 0, 0, 0, 0]


def test_a_symbolic_length_gives_what_a_static_one_does(jit):
    @jit(out_idx=[2])
    def add(n):
        @T.prim_func
        def kernel(a: T.Tensor((n,)), b: T.Tensor((n,)), c: T.Tensor((n,))):
            with T.Kernel(T.ceildiv(n, 64)) as bx:
                for i in T.Parallel(64):
                    c[bx * 64 + i] = a[bx * 64 + i] + b[bx * 64 + i]

        return kernel

    for n in (0, 1, 64, 1000):
        a, b = np.random.default_rng(n).standard_normal((2, n), np.float32)
        np.testing.assert_array_equal(add(T.symbolic("n"))(a, b), a + b)
    np.testing.assert_array_equal(add(1000)(a, b), a + b)


@pytest.mark.parametrize("k", [0, T.dynamic("k")], ids=["static", "dynamic"])
def test_a_product_over_nothing_is_zero(jit, k):
    @jit
    def kernel(a: T.Tensor((32, k)), b: T.Tensor((k, 32)), c: T.Tensor((32, 32))):
        with T.Kernel(2, 2) as (bx, by):
            left, top = T.alloc_shared((16, 16), T.float32), T.alloc_shared((16, 16), T.float32)
            acc = T.alloc_fragment((16, 16), T.float32)
            T.clear(acc)
            for step in T.Pipelined(T.ceildiv(k, 16), num_stages=2):
                T.copy(a[by * 16, step * 16], left)
                T.copy(b[step * 16, bx * 16], top)
                T.gemm(left, top, acc)
            T.copy(acc, c[by * 16, bx * 16])

    c = np.full((32, 32), np.nan, np.float32)
    kernel(np.empty((32, 0), np.float32), np.empty((0, 32), np.float32), c)
    assert (c == 0).all()


def test_a_stepped_slice_is_honoured(jit):
    @jit
    def kernel(a: T.Tensor((4, 16))):
        out = T.empty((4, 16))
        with T.Kernel(1):
            even, odd = T.alloc_shared((4, 8), T.float32), T.alloc_shared((4, 8), T.float32)
            T.copy(a[:, 0::2], even)
            T.copy(a[:, 1::2], odd)
            T.copy(even, out[:, 1::2])
            T.copy(odd, out[:, ::2])
        return out

    a = np.arange(64, dtype=np.float32).reshape(4, 16)
    np.testing.assert_array_equal(kernel(a), a.reshape(4, 8, 2)[..., ::-1].reshape(4, 16))


def test_loads_step_by_the_pitch(jit):
    @jit
    def kernel(a: T.StridedTensor((4, 3), (8, 1), T.float32)):
        by_element, by_tile = T.empty((4, 3)), T.empty((4, 3))
        with T.Kernel(4) as row:
            tile = T.alloc_shared((3,), T.float32)
            for j in T.serial(3):
                by_element[row, j] = a[row, j]
            T.copy(a[row, :], tile)
            T.copy(tile, by_tile[row, :])
        return by_element, by_tile

    a = np.arange(32, dtype=np.float32).reshape(4, 8)[:, :3]
    for found in kernel(a):
        np.testing.assert_array_equal(found, a)


def test_ceildiv_rounds_up_whatever_the_signs(jit):
    @jit
    def kernel(a: T.Tensor((8,), T.int32), b: T.Tensor((8,), T.int32)):
        out = T.empty((3, 8), T.int32)
        with T.Kernel(1):
            for i in T.Parallel(8):
                out[0, i], out[1, i], out[2, i] = T.ceildiv(a[i], b[i]), T.ceildiv(a[i], -3), T.ceildiv(i - 4, 3)
        return out

    a, b = np.array([[7, -7, 7, -7, 6, -6, 0, 1], [-3, -3, 3, 3, -3, 3, -3, -3]], np.int32)
    np.testing.assert_array_equal(kernel(a, b), np.ceil([a / b, a / -3, np.arange(-4, 4) / 3]))
    assert T.ceildiv(7, -3) == -2
