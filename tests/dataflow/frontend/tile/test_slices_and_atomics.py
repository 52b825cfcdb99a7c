"""Reductions and scans of slices whose lengths come at run time, and atomics at special values, against NumPy."""

import ml_dtypes
import numpy as np
import pytest

import corelane as cl
import corelane.tile as T

LENGTHS = np.int32([0, 1, 17, 40])


def whole_numbers(*shape, dtype=np.float32):
    return np.random.default_rng(0).integers(-9, 0, shape).astype(dtype)


@pytest.mark.parametrize("dtype", ["float16", "int32"])
def test_reductions_of_part_of_a_buffer(dtype, target):
    @T.jit(target=target)
    def parts(lengths, x, out):
        lengths: T.Tensor((4,), "int32")
        x: T.Tensor((40, 40), dtype)
        out: T.Tensor((4, 5, 40), dtype)
        with T.Kernel(4) as b:
            tile, results, n = T.alloc_shared((40, 40), dtype), T.alloc_shared((5, 40), dtype), lengths[b]
            T.copy(x, tile)
            T.fill(results, 5)
            T.reduce_sum(tile[:, 0:n], results[0, :], dim=1)
            T.reduce_max(tile[40 - n : 40, :], results[1, :], dim=0)
            T.reduce_min(tile[0:n, 0:3], results[2, 40 - n : 40], dim=1)
            T.reduce_abssum(tile[0:n, 0:n:2], results[3, 0:n], dim=1, clear=False)
            T.reduce_sum(tile[0:n, 0:n], tile[1, 0:n], dim=1)
            T.copy(tile[1, :], results[4, :])
            T.copy(results, out[b, :, :])

    x, out = whole_numbers(40, 40, dtype=dtype), np.full((4, 5, 40), 111, dtype)
    parts(LENGTHS, x, out)
    for n, got in zip(LENGTHS, out, strict=True):
        want = np.full((5, 40), 5, dtype)
        want[0], want[4] = x[:, :n].sum(1), x[1]
        want[1] = x[40 - n :].max(0, initial=-np.inf if dtype == "float16" else -(2**31))
        want[2, 40 - n :], want[4, :n] = x[:n, :3].min(1), x[:n, :n].sum(1)
        want[3, :n] += abs(x[:n, :n:2]).sum(1)
        np.testing.assert_array_equal(got, want)


def test_scans_of_part_of_a_buffer(target):
    @T.jit(target=target)
    def parts(lengths, x, out):
        lengths: T.Tensor((4,), "int32")
        x: T.Tensor((40, 40))
        out: T.Tensor((4, 40, 40))
        with T.Kernel(4) as b:
            tile, n = T.alloc_shared((40, 40), "float32"), lengths[b]
            T.copy(x, tile)
            T.cumsum(tile[0:3, 0:n], dim=1, reverse=True)
            T.cummax(tile[0:n, 3:5], tile[40 - n : 40, 4:6], dim=0)
            T.copy(tile, out[b, :, :])

    x, out = whole_numbers(40, 40), np.full((4, 40, 40), np.nan, np.float32)
    parts(LENGTHS, x, out)
    for n, got in zip(LENGTHS, out, strict=True):
        want = x.copy()
        want[:3, :n] = x[:3, :n][:, ::-1].cumsum(1)[:, ::-1]
        want[40 - n :, 4:6] = np.maximum.accumulate(want[:n, 3:5])
        np.testing.assert_array_equal(got, want)


def test_tensors_of_any_size_are_reduced_and_scanned_in_pieces(target):
    @T.jit(target=target)
    def rows(x, total, running):
        m, n = T.dynamic("m, n")
        x: T.Tensor((m, n))
        total: T.Tensor((m,))
        running: T.Tensor((m, n))
        with T.Kernel(1):
            T.reduce_sum(x, total)
            T.cumsum(x, running, dim=1, reverse=True)

    for x in (whole_numbers(3, 9001), whole_numbers(2, 5)):
        total, running = np.full_like(x[:, 0], np.nan), np.full_like(x, np.nan)
        rows(x, total, running)
        np.testing.assert_array_equal(total, x.sum(1))
        np.testing.assert_array_equal(running, x[:, ::-1].cumsum(1)[:, ::-1])


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (lambda x, tile, n: T.cumsum(tile[0 : n + 5]), "outside"),
        (lambda x, tile, n: T.cumsum(tile[0:n], x[0 : 2 * n]), "must be as long, not 4 and 8"),
        (lambda x, tile, n: T.cumsum(x[0:n], x[1 : n + 1]), "may not overlap"),
    ],
)
def test_lengths_that_cannot_be_are_an_error_at_their_line(body, message, jit):
    @jit
    def wrong(x, n: T.int32):
        x: T.Tensor((8,))
        with T.Kernel(1):
            tile = T.alloc_shared((8,), "float32")
            T.copy(x, tile)
            body(x, tile, n)
            T.copy(tile, x)

    with pytest.raises(cl.BoundsError, match=rf"test_slices_and_atomics.py:\d+: .*{message}"):
        wrong(whole_numbers(8), 4)


@pytest.mark.parametrize("name", ["float64", "float32", "bfloat16", "float8_e5m2"])
def test_nan_loses_in_atomic_extremes(name, target):
    @T.jit(target=target)
    def extremes(x, most, least):
        x: T.Tensor((36,), name)
        most: T.Tensor((36,), name)
        least: T.Tensor((36,), name)
        with T.Kernel(1):
            T.atomic_max(most, x)
            for i in T.Parallel(36):
                T.atomic_min(least[i], x[i])

    values = [np.nan, -np.inf, -3, -0.0, 2, np.inf]
    old, new = (grid.ravel() for grid in np.meshgrid(values, values))
    x, most, least = (each.astype(getattr(ml_dtypes, name, name)) for each in (new, old, old))
    extremes(x, most, least)
    np.testing.assert_array_equal(np.float64([most, least]), [np.fmax(old, new), np.fmin(old, new)])


def test_a_vector_atomic_gives_the_old_values(target):
    @T.jit(target=target)
    def add(x, old):
        x: T.Tensor((8,))
        old: T.Tensor((2,))
        with T.Kernel(1):
            old[0], old[1] = T.atomic_addx2(x[2:4], x[1], return_prev=True)

    x, old = np.arange(8, dtype=np.float32), np.full(2, np.nan, np.float32)
    add(x, old)
    assert (x.tolist(), old.tolist()) == ([0, 1, 3, 5, 4, 5, 6, 7], [2, 3])


def test_parallel_updates_at_indices_that_wrap_onto_each_other_all_count(target):
    @T.jit(target=target)
    def count(x):
        x: T.Tensor((4,), "int32")
        with T.Kernel(1):
            for i in T.Parallel(64):
                x[i * 2**60] += 1

    count(x := np.zeros(4, np.int32))
    assert x.tolist() == [4, 0, 0, 0]


def test_scalar_functions_at_the_ends_of_their_types(jit):
    @jit
    def ends(x, out):
        x: T.Tensor((2,), "int32")
        out: T.Tensor((7,), "float64")
        with T.Kernel(1):
            out[0], out[1], out[2] = T.truncdiv(x[0], 3), T.truncmod(x[0], 3), T.ceildiv(x[0], 2)
            out[3], out[4], out[5] = T.max(np.nan, 1.0), T.copysign(1.0, T.ceil(-0.5)), T.exp10(x[1])
            T.atomic_min(x[1], 2**32)
            out[6] = x[1]

    ends(np.int32([-(2**31), 3]), out := np.full(7, np.nan))
    np.testing.assert_allclose(out, [-715827882, -2, -(2**30), 1, -1, 1000, 3], rtol=1e-15)
