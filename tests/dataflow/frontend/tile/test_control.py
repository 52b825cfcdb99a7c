"""Loops, variables, macros and scalar arithmetic."""

import math

import numpy as np
import pytest

import corelane as cl
import corelane.tile as T
from corelane.dataflow import ir
from corelane.dataflow.ir import walk


def test_every_kind_of_loop_visits_what_range_does(jit):
    @jit
    def kernel(hits: T.Tensor((8, 20), T.int32), n: T.int32):
        with T.Kernel(1):
            for i in T.serial(3, n, 2):
                hits[0, i] += 1
            for i in T.unroll(10, 2, -3, explicit=True):
                hits[1, i] += 1
            for i in T.vectorized(4):
                hits[2, i] += 1
            for i in T.Pipelined(2, n, num_stages=2):
                hits[3, i] += 1
            for i in T.Parallel(n):
                hits[4, i] += 1
            for i, j in T.grid(2, 3):
                hits[5, i * 10 + j] += 1
            for i in range(n):
                if i % 3 == 0:
                    continue
                hits[6, i] += 1
            at = T.alloc_var(T.int32, 1)
            while True:
                if at[0] > n:
                    T.loop_break()
                hits[7, at] += 1
                at *= 2

    hits = np.zeros((8, 20), np.int32)
    kernel(hits, 9)
    wanted = [[3, 5, 7], [4, 7, 10], range(4), range(2, 9), range(9), [0, 1, 2, 10, 11, 12], [1, 2, 4, 5, 7, 8]]
    assert hits.tolist() == [[int(i in row) for i in range(20)] for row in [*wanted, [1, 2, 4, 8]]]


@pytest.mark.parametrize("domain", [(5,), (3, 11), (2, 3, 4)])
def test_persistent_workers_share_every_tile_once(plainly, domain):
    @plainly
    def kernel(hits: T.Tensor(tuple(size + 9 for size in domain), T.int32)):
        with T.Kernel(7) as worker:
            for tile in T.Persistent(domain, 7, worker):
                T.atomic_add(hits[tile], 1)

    hits = np.zeros([size + 9 for size in domain], np.int32)
    kernel(hits)
    np.testing.assert_array_equal(hits, np.pad(np.ones(domain), (0, 9)))


def test_a_variable_changes_and_a_name_does_not(jit):
    @jit
    def kernel(a: T.Tensor((4,))):
        out = T.empty((9,))
        with T.Kernel(1):
            total, other = T.alloc_var(T.float32), T.alloc_var(T.float32, init=5)
            before, first, plain = total, a[0], 100.0
            for i in T.serial(4):
                total += a[i]
                plain = plain + a[i]
                out[5 + i] = plain
            a[0] = -1
            total, other = other, total
            if a[1] > 0:
                total[0] = total + 1
            out[0], out[1], out[2], out[3] = before, first, total, other
            element = T.alloc_local((1,), T.int32)
            element[0] = 2.9
            out[4] = element[0]
        return out

    with pytest.warns(cl.KernelWarning, match="`plain` is a plain name"):
        result = kernel(np.array([1, 2, 3, 4], np.float32))
    assert result.tolist() == [0, 1, 6, 10, 2, 101, 102, 103, 104]


def test_parallel_loops_that_are_not_independent_give_the_serial_result(jit):
    @jit
    def kernel(a: T.Tensor((6, 10))):
        sums, peaks, total, doubled = T.empty((6,)), T.empty((10,)), T.empty((1,)), T.empty((6, 10))
        with T.Kernel(1):
            rows, running = T.alloc_fragment((6,), T.float32), T.alloc_var(T.float32)
            best = T.alloc_reducer((10,), T.float32, op="max")
            T.clear(rows)
            T.reducer_init(best)
            for i, j in T.Parallel(6, 10):
                rows[i] += a[i, j]
            for i, j in T.Parallel(6, 10):
                T.reducer_update(best[j], a[i, j])
            for i in T.Parallel(6):
                running += rows[i]
            for i in T.Parallel(6):
                pair = T.alloc_local((2,), T.float32)
                for j in T.serial(5):
                    T.copy(a[i, 2 * j], pair)
                    doubled[i, 2 * j], doubled[i, 2 * j + 1] = 2 * pair[0], 2 * pair[1]
            T.copy(rows, sums)
            T.finalize_reducer(best, peaks)
            total[0] = running
        return sums, peaks, total, doubled

    a = np.random.default_rng(0).integers(-99, -1, (6, 10)).astype(np.float32)
    for found, wanted in zip(kernel(a), (a.sum(1), a.max(0), [a.sum()], 2 * a), strict=True):
        np.testing.assert_array_equal(found, wanted)


def test_updates_that_collide_lose_nothing(jit):
    @jit
    def kernel(a: T.Tensor((4, 16), T.int32), out: T.Tensor((4, 20), T.int32)):
        with T.Kernel(1):
            for j in T.Parallel(16):
                out[0, j // 4] += a[0, j]
            for j in T.Parallel(16):
                out[1, a[1, j]] += 1
            for i, j in T.Parallel(4, 16):
                out[2, i + j] += a[i, j]
            for i in T.Parallel(4):
                total = T.alloc_var(T.int32)
                for j in T.Parallel(16):
                    total += a[i, j]
                out[3, i] = total

    a, out = np.random.default_rng(0).integers(0, 5, (4, 16), np.int32), np.zeros((4, 20), np.int32)
    kernel(a, out)
    diagonals = sum(np.pad(row, (i, 4 - i)) for i, row in enumerate(a))
    wanted = [a[0].reshape(4, 4).sum(1), np.bincount(a[1]), diagonals, a.sum(1)]
    np.testing.assert_array_equal(out, [np.pad(row, (0, 20 - len(row))) for row in wanted])


def test_independent_loops_stay_one_map():
    @T.prim_func
    def kernel(a: T.Tensor((6, 10))):
        with T.Kernel(1):
            temporary = T.alloc_var(T.float32)
            for i in T.Parallel(6):
                row = 5 - i
                for j in T.Parallel(10):
                    temporary = a[row, j] * 2
                    a[row, j] = temporary

    body = kernel.kernel.launches[0].body
    assert [loop.shape for loop in walk.find(body, ir.Map)] == [(6, 10)] and not walk.find(body, ir.For)


def test_macros_and_helpers(jit):
    @T.macro
    def bump(place: T.Ref, by):
        place += by

    @T.macro
    def stop_above(value, limit):
        if value > limit:
            T.loop_break()

    def horner(x, coefficients):
        result = 0.0
        for n in range(len(coefficients)):
            result = result * x + coefficients[n]
        return result

    def fetch(corner, tile):
        T.copy(corner, tile)

    @jit
    def kernel(a: T.Tensor((8,))):
        out = T.empty((3,))
        with T.Kernel(1):
            tile, count = T.alloc_shared((4,), T.float32), T.alloc_var(T.int32)
            fetch(a[4], tile)
            for i in T.serial(8):
                stop_above(a[i], 2.5)
                bump(count, 1)
                bump(tile[1], a[i])
            out[0], out[1], out[2] = count, tile[1], horner(tile[0], [1, 2, 3])
        return out

    assert kernel(np.arange(8, dtype=np.float32)).tolist() == [3, 8, 27]


def test_result_types_are_tilelangs():
    @T.prim_func
    def kernel(f16: T.float16, bf16: T.bfloat16, i8: T.int8, i32: T.int32, u32: T.uint32, i64: T.int64):
        with T.Kernel(4) as index:
            assert (i64 + f16).dtype == (f16 + bf16).dtype == (bf16 + f16).dtype == (f16 * 2).dtype == "float16"
            assert (f16 * 2.0).dtype == (bf16 * 2.0).dtype == (i32 * 0.5).dtype == "float32"
            assert (i32 + u32).dtype == (u32 * index).dtype == (u32 + 1).dtype == "uint32"
            assert (i8 + i8).dtype == "int8" and (i8 + 1).dtype == "int32"
            assert (u32 + i64).dtype == (u32 + T.int64(index)).dtype == (i32 * 2**40).dtype == "int64"
            assert T.exp(f16).dtype == T.max(f16, 1).dtype == T.if_then_else(i8 > 0, f16, 0).dtype == "float16"

    assert len(kernel.kernel.scalars) == 6


def test_scalar_functions(jit):
    floats = {
        **{name: getattr(np, name) for name in ("exp", "exp2", "sin", "cos", "tanh", "floor", "ceil", "abs", "round")},
        **{"sigmoid": lambda x: 1 / (1 + np.exp(-x)), "exp10": lambda x: 10**x, "isfinite": np.isfinite},
    }
    positive = {"log": np.log, "log2": np.log2, "log10": np.log10, "sqrt": np.sqrt, "rsqrt": lambda x: x**-0.5}

    @jit
    def kernel(a: T.Tensor((8,)), n: T.Tensor((8,), T.int32)):
        real, whole = T.empty((len(floats) + len(positive) + 4, 8)), T.empty((7, 8), T.int32)
        with T.Kernel(1):
            for i in T.Parallel(8):
                x, k = a[i], n[i]
                results = [getattr(T, name)(x) for name in floats] + [getattr(T, name)(abs(x)) for name in positive]
                results += [T.clamp(x, -1, 1), T.fmod(x, 2.0), T.max(x, math.nan), T.round(x, "ties-away-from-zero")]
                for row, value in enumerate(results):
                    real[row, i] = value
                integers = k // 3, k % 3, T.truncdiv(k, 3), T.truncmod(k, -3), T.Cast("int", x), T.reinterpret(x, "int")
                for row, value in enumerate((*integers, (T.uint32(k) * 1103515245 + i) >> 16)):
                    whole[row, i] = value
        return real, whole

    a, n = np.array([-2.5, -1.7, -0.5, 0.25, 0.5, 1.5, 2.5, 3.9], np.float32), np.arange(-7, 8, 2, dtype=np.int32)
    real, whole = kernel(a, n)
    rest = [a.clip(-1, 1), np.fmod(a, 2), a, [-3, -2, -1, 0, 1, 2, 3, 4]]
    np.testing.assert_allclose(
        real, [f(a) for f in floats.values()] + [f(abs(a)) for f in positive.values()] + rest, 1e-5
    )
    hashed = (n.astype(np.uint32) * np.uint32(1103515245) + np.arange(8, dtype=np.uint32)) >> 16
    wanted = [n // 3, n % 3, np.trunc(n / 3), np.fmod(n, -3), np.trunc(a), a.view(np.int32), hashed]
    np.testing.assert_array_equal(whole, wanted)


def test_logic_bits_and_the_grids_own_indices(plainly):
    @plainly
    def kernel(x: T.Tensor((4,), T.int32), flags: T.Tensor((1,), T.int32), sums: T.Tensor((4,), T.int32)):
        out = T.empty((4, 7), T.int32)
        with T.Kernel(4, 1):
            i, value = T.get_block_binding(0), x[T.get_block_bindings()[0]]
            T.assume(i >= 0)
            out[i, 0] = T.Select(T.Or(T.And(value > 0, value < 5), T.Not(value)), 1, 0)
            out[i, 1], out[i, 2] = T.shift_left(value, 2), T.shift_right(value, 1)
            out[i, 3], out[i, 4] = T.bitwise_not(value), T.floormod(value, 3)
            out[i, 5] = T.get_block_extent(0) * 10 + T.get_block_extents()[1]
            out[i, 6] = T.nearbyint(value * 0.5) + T.max_value(T.int8)
            T.atomic_or(flags[0], T.shift_left(1, i))
            T.atomic_addx2(sums[1], x[2])
        return out

    x, flags, sums = np.array([-7, 0, 3, 5], np.int32), np.zeros(1, np.int32), np.zeros(4, np.int32)
    wanted = [[0, 1, 1, 0], x << 2, x >> 1, ~x, x % 3, [41] * 4, np.rint(x * 0.5) + 127]
    np.testing.assert_array_equal(kernel(x, flags, sums).T, wanted)
    assert flags.tolist() == [15] and sums.tolist() == [0, 12, 20, 0]


def test_python_outside_a_kernel_runs_as_python(plainly, capsys):
    @plainly
    def kernel(a, out):
        import math as m

        n = T.const("n")
        a: T.Tensor((n,), a.dtype)
        out: T.Tensor((n,), a.dtype)
        block = 1
        while block * block < n:
            block *= 2
        print("block", block)
        for iteration in range(2):
            with T.Kernel(T.ceildiv(n, block)) as bx:
                for i in T.Parallel(block):
                    out[bx * block + i] += a[bx * block + i] * m.pow(10, iteration)

    for dtype in (np.float32, np.float64):
        a, out = np.arange(10, dtype=dtype), np.zeros(10, dtype)
        kernel(a, out)
        np.testing.assert_array_equal(out, 11 * a)
    assert capsys.readouterr().out == "block 4\n" * 2


def test_print_and_assert_act_when_the_kernel_runs(plainly, capsys):
    @plainly
    def kernel(a: T.Tensor((2,), T.int32)):
        with T.Kernel(2) as bx:
            T.device_assert(a[bx] > 0, "needs {positive} values")
            T.print(a[bx], "value")

    kernel(np.array([3, 4], np.int32))
    assert capsys.readouterr().out == "value 3\nvalue 4\n"
    with pytest.raises(cl.DeviceError, match=r"needs \{positive} values"):
        kernel(np.array([3, 0], np.int32))


def test_updates_through_two_stores_are_not_lost(jit):
    @jit
    def kernel(out: T.Tensor((2, 32), T.int32)):
        with T.Kernel(1):
            counts = T.alloc_shared((2, 32), T.int32)
            T.clear(counts)
            for i in T.Parallel(31):
                counts[0, i], counts[0, i + 1] = counts[0, i] + 1, counts[0, i + 1] + 1
            for i in T.Parallel(16):
                counts[1, i], counts[1, i + 16] = counts[1, i + 16] + 1, counts[1, i] + 2
            T.copy(counts, out)

    out = np.full((2, 32), -1, np.int32)
    kernel(out)
    assert out.tolist() == [[1, *[2] * 30, 1], [1] * 16 + [2] * 16]
    assert "in (16,):" in str(kernel.get_tir(out)), "halves that cannot collide stay parallel"


def test_division_of_integers_that_no_float_holds(target):
    @T.jit(target=target)
    def divide(a, rests, quotients):
        a: T.Tensor((4,), "int64")
        rests: T.Tensor((4,), "float32")
        quotients: T.Tensor((4,), "int64")
        with T.Kernel(1):
            for i in T.Parallel(4):
                rests[i] = T.fmod(a[i], 10)
                quotients[i] = T.ceildiv(a[i], 4)

    values = [2**63 - 1, -(2**63), 2**24 + 1, -(2**24) - 3]
    rests, quotients = np.full(4, np.nan, np.float32), np.full(4, 99)
    divide(np.array(values), rests, quotients)
    assert rests.tolist() == [7, -8, 7, -9] and quotients.tolist() == [-(-n // 4) for n in values]
