"""Habits from NumPy and Python, in tile programs."""

import itertools
import warnings

import numpy as np
import pytest

import corelane as cl
import corelane.tile as T

X = np.random.default_rng(0).standard_normal(8)
COEFFICIENTS = (0.1, 0.2, 0.3, 0.7)


def test_constants_keep_float64_exact(plainly):
    @plainly
    def kernel(x: T.Tensor((8,), T.float64)):
        with T.Kernel(8) as i:
            total = T.alloc_var(T.float64)
            for k in T.unroll(4):
                total = total * x[i] + COEFFICIENTS[k]
            total *= 1.0 / (i + 3) * T.sqrt(i + 2)
            x[i] = total * T.rsqrt(3.0) * T.log10(7.0) * T.exp10(0.3) * T.sigmoid(0.3) * T.fmod(1.0, 0.3)

    kernel(x := X.copy())
    factor = 3**-0.5 * np.log10(7) * 10**0.3 / (1 + np.exp(-0.3)) * np.fmod(1, 0.3)
    np.testing.assert_allclose(
        x, np.polyval(COEFFICIENTS, X) * factor / np.arange(3, 11) * np.arange(2, 10) ** 0.5, rtol=1e-13
    )


def test_a_type_equals_its_other_spellings():
    for same in (np.float16, np.dtype("f2"), "half", "float16", cl.float16):
        for kind, equal in ((T.float16, True), (T.float32, False)):
            assert (kind == same) is equal and (kind != same) is not equal


def test_a_list_of_variables(plainly):
    @plainly
    def kernel(x: T.Tensor((8,), T.float64), n: T.int32):
        with T.Kernel(1):
            sums, total = [T.alloc_var(T.float64) for _ in range(2)], T.alloc_var(T.float64)
            for i in T.serial(n):
                sums[1] += x[i]
            for each in sums:
                total += each
            x[0], x[1], x[2] = sums[0], sums[1], total

    kernel(x := X.copy(), 5)
    np.testing.assert_allclose(x[:3], [0, X[:5].sum(), X[:5].sum()])


def test_a_function_reads_an_element_when_it_is_called(plainly):
    def exchange(x, first, second, place):
        x[0] = second
        x[1] = first
        T.atomic_add(place, first)

    def guarded(condition, value):
        return T.if_then_else(condition, value, 0)

    @plainly
    def kernel(x: T.Tensor((8,), T.float64)):
        with T.Kernel(1) as block:
            exchange(x, x[0], x[1], x[2])
            x[3] = guarded(block > 0, T.alloc_local((2,), T.float64)[block - 1])

    kernel(x := X.copy())
    assert x[:4].tolist() == [X[1], X[0], X[2] + X[0], 0]


@pytest.mark.parametrize("kind", ["swapped", "kept by a branch", "assigned first", "never assigned"])
def test_a_name_that_seems_to_be_carried_draws_a_warning(kind):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")

        @T.prim_func
        def kernel(x: T.Tensor((8,)), y: T.Tensor((8,))):
            with T.Kernel(1):
                last = 0
                for i in T.serial(8):
                    if kind == "swapped":
                        x, y = y, x
                    elif kind == "assigned first":
                        last = 0
                        last += x[i]
                    elif kind == "kept by a branch" and x[i] > 0:
                        last = x[i]
                    y[i] = last

    assert any("plain name" in str(each.message) for each in caught) == (kind in ("swapped", "kept by a branch"))


def test_the_magnitude_of_the_least_integer_fits_a_wider_result(plainly):
    @plainly
    def kernel(x: T.Tensor((1, 2), T.int8), out: T.Tensor((1,), T.int32)):
        with T.Kernel(1):
            T.reduce_absmax(x, out)

    kernel(np.array([[5, -128]], np.int8), out := np.zeros(1, np.int32))
    assert out[0] == 128


def test_a_copy_of_run_time_size_may_overlap_itself(jit):
    @jit
    def kernel(x: T.Tensor((6, 9), T.int64), row: T.int32, column: T.int32, n: T.int32):
        with T.Kernel(1):
            T.copy(x[1:3, 2 : 2 + n], x[row : row + 2, column : column + n])

    for row, column in itertools.product(range(4), (0, 2, 3)):
        x, wanted = np.arange(54).reshape(6, 9), np.arange(54).reshape(6, 9)
        wanted[row : row + 2, column : column + 5] = wanted[1:3, 2:7]
        kernel(x, row, column, 5)
        np.testing.assert_array_equal(x, wanted)


def test_an_overlap_with_other_steps_is_an_error(plainly):
    @plainly
    def kernel(x: T.Tensor((12,), T.int64), start: T.int32, n: T.int32):
        with T.Kernel(1):
            T.copy(x[0:n], x[start : start + 2 * n : 2])

    kernel(x := np.arange(12), 3, 3)
    assert x[3:9:2].tolist() == [0, 1, 2]
    with pytest.raises(cl.BoundsError, match="overlaps itself"):
        kernel(x, 1, 3)
