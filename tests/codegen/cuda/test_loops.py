"""Short loops and guards in maps, and long serial loops in which few iterations do anything."""

import numpy as np
import pytest
from blockwise import poisoned
from gpu import cases

import corelane as cl
from corelane.compat import tilelang
from corelane.compat.tilelang import language as T

rng = np.random.default_rng(0)


@pytest.mark.parametrize("taps", cases([3], 1, 8, 40))
def test_a_short_loop_in_a_map_is_unrolled_into_vectors(gpu, taps):
    @cl.kernel(grid=(1, 1))
    def mix(weights, x, out):
        @cl.compute
        def compute():
            for i, j in cl.parallel(4, 512):
                total = x[0, j] * 0
                for n in range(taps):
                    total = total * 2 + weights[n, i] * x[n, j]
                out[i, j] = total

    weights, x = rng.integers(-3, 4, (taps, 4)), rng.integers(-3, 4, (taps, 512))
    mix(weights.astype("i8"), x.astype("i8"), out := poisoned((4, 512), "i8"))
    np.testing.assert_array_equal(out, (weights.T << np.arange(taps)[::-1]) @ x)
    assert (b"ld.global.v2.b64" in gpu.last.files["ptx"]) or taps == 40


@pytest.mark.parametrize("steps", cases([(0, 24, 1), (30, 0, -5)], (3, 10, 1), (1, 33, 2)))
def test_a_loop_around_a_small_map_keeps_its_order(gpu, steps):
    @tilelang.jit
    def horner(x):
        x: T.Tensor((33, 40), "int64")
        out = T.empty((40,), "int64")
        with T.Kernel(1):
            total = T.alloc_fragment(40, "int64")
            T.clear(total)
            for n in T.serial(*steps):
                for j in T.Parallel(40):
                    total[j] = total[j] * 3 + x[n, j]
            T.copy(total, out)
        return out

    x = rng.integers(-9, 9, (33, 40))
    rows = x[list(range(*steps))]
    np.testing.assert_array_equal(horner(x), 3 ** np.arange(len(rows))[::-1] @ rows)


@pytest.mark.parametrize(("rows", "columns"), cases([(5, 83)], (8, 128), (0, 3)))
def test_guarded_accesses_are_vectors_where_a_whole_run_passes(gpu, rows, columns):
    @tilelang.jit
    def corner(x, out, rows: T.int32, columns: T.int32):
        x: T.Tensor((8, 128), "float32")
        out: T.Tensor((8, 128), "float32")
        with T.Kernel(1):
            for i, j in T.Parallel(8, 128):
                if i < rows:
                    if j < columns:
                        out[i, j] += x[i, j]
                    else:
                        out[i, j] = -1

    x, out = rng.integers(0, 99, (2, 8, 128)).astype("f4")
    want = out.copy()
    want[:rows] = np.where(np.arange(128) < columns, out + x, -1)[:rows]
    corner(x, out, rows, columns)
    np.testing.assert_array_equal(out, want)
    assert b"st.global.v4" in gpu.last.files["ptx"]


@pytest.mark.parametrize(("rows", "left"), cases([(16, 8)], (64, 0), (24, 30)))
def test_slices_of_an_accumulator_are_read_from_its_registers(gpu, rows, left):
    @tilelang.jit
    def sliced(a, b):
        a: T.Tensor((64, 128), "float16")
        b: T.Tensor((128, 64), "float16")
        out = T.empty((64 // rows, rows, 32), "float32")
        with T.Kernel(1):
            p, q = T.alloc_shared((64, 32), "float16"), T.alloc_shared((32, 64), "float16")
            total, part = T.alloc_fragment((64, 64), "float32"), T.alloc_shared((rows, 32), "float32")
            T.clear(total)
            for k in T.serial(4):
                T.copy(a[0, k * 32], p)
                T.copy(b[k * 32, 0], q)
                T.gemm(p, q, total)
            for n in T.serial(64 // rows):
                for i, j in T.Parallel(rows, 32):
                    part[i, j] = total[n * rows + i, left + j] + i
                T.copy(part, out[n, 0, 0])
        return out

    a, b = rng.integers(-2, 3, (64, 128)).astype("f2"), rng.integers(-2, 3, (128, 64)).astype("f2")
    want = (a.astype("f4") @ b)[: 64 // rows * rows, left : left + 32].reshape(-1, rows, 32)
    np.testing.assert_array_equal(sliced(a, b), want + np.arange(rows)[:, None])
    assert "in registers: `total`" in gpu.notes and "from a copy" not in gpu.notes


@pytest.mark.parametrize("style", ["choice", "else", "two stores"])
def test_a_shifted_read_of_an_accumulator_keeps_the_elements_that_do_not_read_it(gpu, style):
    @tilelang.jit
    def shifted(a, b):
        a: T.Tensor((64, 64), "float16")
        b: T.Tensor((64, 64), "float16")
        out = T.empty((64, 64), "float32")
        with T.Kernel(1):
            p, q = T.alloc_shared((64, 32), "float16"), T.alloc_shared((32, 64), "float16")
            total, moved = T.alloc_fragment((64, 64), "float32"), T.alloc_shared((64, 64), "float32")
            T.clear(total)
            for k in T.serial(2):
                T.copy(a[0, k * 32], p)
                T.copy(b[k * 32, 0], q)
                T.gemm(p, q, total)
            for i, j in T.Parallel(64, 64):
                if style == "choice":
                    moved[i, j] = total[i - 1, j] if i > 0 else 7
                elif style == "else":
                    if i > 0:
                        moved[i, j] = total[i - 1, j]
                    else:
                        moved[i, j] = 7
                else:
                    moved[i, j] = 7
                    if i > 0:
                        moved[i, j] = total[i - 1, j]
            T.copy(moved, out)
        return out

    a, b = rng.integers(-2, 3, (2, 64, 64)).astype("f2")
    np.testing.assert_array_equal(shifted(a, b), np.vstack([np.full(64, 7), (a.astype("f4") @ b)[:-1]]))
    assert "from a copy" in gpu.notes


@pytest.mark.parametrize(("start", "stop"), cases([(3, 200)], (0, 64), (31, 1000)))
@pytest.mark.parametrize("is_steady", [True, False])
def test_a_search_visits_what_it_finds_in_order(gpu, start, stop, is_steady):
    """Unless it `is_steady`, each find raises the bar for the next, so no later iteration can be tried early."""

    @tilelang.jit
    def found(x):
        x: T.Tensor((2, 1000), "int32")
        out = T.empty((2, 1000), "int32")
        with T.Kernel(2) as me:
            held, count, bar = T.alloc_shared(1000, "int32"), T.alloc_var("int32"), T.alloc_var("int32", 50)
            T.copy(x[me, 0], held)
            for i in T.Parallel(1000):
                out[me, i] = -1
            for i in T.serial(start, stop):
                if held[i] > (50 if is_steady else bar):
                    if i % 3 != 0:
                        out[me, count] = i
                        count += 1
                        bar = held[i]
        return out

    out = found(x := rng.integers(0, 60, (2, 1000)).astype("i4"))
    for row, got in zip(x, out, strict=True):
        want = []
        for i in range(start, stop):
            if row[i] > (row[want[-1]] if want and not is_steady else 50) and i % 3:
                want.append(i)
        assert got.tolist() == want + [-1] * (1000 - len(want))
    assert (b"ballot" in gpu.last.files["ptx"]) == is_steady


def test_a_branch_on_a_threads_number_keeps_no_mask(gpu):
    @tilelang.jit
    def halves(x):
        x: T.Tensor((3, 96), "float32")
        out = T.empty((3, 3, 96), "float32")
        with T.Kernel(3, threads=96) as block:
            thread, row = T.get_thread_binding(), T.alloc_shared(96, "float32")
            T.copy(x[block, 0], row)
            T.fill(out[block, :, :], 0)
            if thread < 32:
                T.copy(row, out[block, 0, 0])
                if thread >= 40:
                    T.copy(row, out[block, 1, 0])
            elif row[thread] > 4:
                T.copy(row, out[block, 2, 0])
        return out

    x = rng.integers(1, 5, (3, 96)).astype("f4")
    x[0, 5] = x[1, 95] = 9
    np.testing.assert_array_equal(halves(x), np.stack([x, 0 * x, x * [[0], [1], [0]]], 1))
    assert "active_2" not in halves.get_kernel_source(x)


@pytest.mark.parametrize(
    ("width", "dtype"), cases([(128, "float16")], (68, "float32"), (130, "float16"), (256, "int8"))
)
def test_gathered_rows_go_straight_to_shared_memory(gpu, width, dtype):
    @tilelang.jit
    def gather(table, picks):
        table: T.Tensor((50, width + 16), dtype)
        picks: T.Tensor((3, 64), "int32")
        out = T.empty((3, 64, width), dtype)
        with T.Kernel(1):
            rows, others = T.alloc_shared((64, width), dtype), T.alloc_shared((64, width), dtype)
            for n in T.serial(3):
                for i, j in T.Parallel(64, width):
                    rows[i, j] = table[picks[n, i], j]
                for i, j in T.Parallel(64, width):
                    others[i, j] = table[picks[n, i] // 2, j + 32]
                for i, j in T.Parallel(64, width):
                    out[n, i, j] = rows[63 - i, j] - others[63 - i, width - 1 - j]
        return out

    table, picks = rng.integers(0, 99, (50, width + 16)).astype(dtype), rng.integers(0, 60, (3, 64)).astype("i4")
    padded, backwards = np.pad(table, (0, 32)), picks[:, ::-1]
    want = padded[backwards, :width] - padded[backwards // 2, 32 : 32 + width][..., ::-1]
    np.testing.assert_array_equal(gather(table, picks), want)
    assert b"cp.async.c" in gpu.last.files["ptx"]


@pytest.mark.parametrize(("rows", "columns"), cases([(37, 128)], (64, 100), (0, 128)))
def test_some_rows_of_a_product_are_stored_as_vectors(gpu, rows, columns):
    @tilelang.jit
    def top(a, b, out, starts):
        a: T.Tensor((64, 32), "float16")
        b: T.Tensor((32, 128), "float16")
        out: T.Tensor((80, 128), "float16")
        starts: T.Tensor((2,), "int32")
        with T.Kernel(1):
            p, q = T.alloc_shared((64, 32), "float16"), T.alloc_shared((32, 128), "float16")
            total = T.alloc_fragment((64, 128), "float32")
            T.copy(a, p)
            T.copy(b, q)
            T.gemm(p, q, total, clear_accum=True)
            for i, j in T.Parallel(64, 128):
                if i < starts[1] - starts[0] and (columns == 128 or j < columns):
                    out[starts[0] + i, j] = total[i, j] + j

    a, b = rng.integers(-2, 3, (64, 32)).astype("f2"), rng.integers(-2, 3, (32, 128)).astype("f2")
    top(a, b, out := poisoned((80, 128), "f2"), np.array([5, 5 + rows], "i4"))
    want = poisoned((80, 128), "f2")
    want[5 : 5 + rows, :columns] = (a @ b + np.arange(128))[:rows, :columns]
    np.testing.assert_array_equal(out, want)
    assert (b"shfl.sync.bfly" in gpu.last.files["ptx"]) == (columns == 128)


def test_threads_fill_one_half_of_a_buffer_from_the_other_at_once(gpu):
    @tilelang.jit
    def rotated(x):
        x: T.Tensor((128,), "int32")
        out = T.empty((128,), "int32")
        with T.Kernel(1, threads=128):
            me, halves = T.get_thread_binding(), T.alloc_shared((2, 128), "int32")
            halves[0, me] = x[me]
            for n in T.serial(4):
                turn = n % 2
                halves[turn ^ 1, (me + 5) % 128] = halves[turn, me] + 1
            out[me] = halves[0, me]
        return out

    np.testing.assert_array_equal(rotated(x := rng.integers(0, 99, 128).astype("i4")), np.roll(x, 20) + 4)
    assert "in range(128)" not in rotated.get_kernel_source(x)


@pytest.mark.parametrize("size", cases([64], 8, 1024))
@pytest.mark.parametrize("guarded", [True, False])
def test_a_butterfly_runs_at_once_only_if_its_pairs_are_apart(gpu, size, guarded):
    """Without the guard, both ends of a pair update it, one after the other."""

    @tilelang.jit
    def butterflies(x):
        x: T.Tensor((size,), "int32")
        out = T.empty((size,), "int32")
        with T.Kernel(1):
            held = T.alloc_shared(size, "int32")
            T.copy(x, held)
            for level in T.serial(size.bit_length() - 1):
                for i in T.Parallel(size):
                    j = i ^ (1 << level)
                    if (not guarded or i < j) and held[i] != held[j]:
                        low = held[i]
                        held[i] = (low + held[j]) % 1000
                        held[j] = low
            T.copy(held, out)
        return out

    want = (x := rng.integers(0, 5, size).astype("i4")).copy()
    for level, i in np.ndindex(size.bit_length() - 1, size):
        if (not guarded or i < i ^ 1 << level) and want[i] != want[j := i ^ 1 << level]:
            want[[i, j]] = (want[i] + want[j]) % 1000, want[i]
    np.testing.assert_array_equal(butterflies(x), want)
    assert (f"in range({size})" in butterflies.get_kernel_source(x)) != guarded


def test_a_parallel_loop_that_runs_serially_draws_a_warning(gpu):
    @tilelang.jit
    def histogram(x):
        x: T.Tensor((256,), "int32")
        out = T.empty((8,), "int32")
        with T.Kernel(1):
            counts = T.alloc_shared(8, "int32")
            T.clear(counts)
            for i in T.Parallel(256):
                counts[x[i]] += 1
            T.copy(counts, out)
        return out

    np.testing.assert_array_equal(histogram(x := rng.integers(0, 8, 256).astype("i4")), np.bincount(x))
    assert any("one iteration at a time" in text for _, text in gpu.last.facts["launches"][0]["slow"])


@pytest.mark.parametrize("from_a_slot", [False, True])
def test_only_data_from_a_slot_makes_threads_vote_at_their_waits(gpu, from_a_slot):
    @cl.kernel(grid=(1, 1))
    def scaled(counts, x, out):
        ring = cl.CircularBuffer((128,), x.dtype)

        @cl.datamovement
        def load():
            with ring.reserve() as slot:
                cl.copy(x, slot).wait()

        @cl.compute
        def compute():
            with ring.wait() as block:
                total, first = cl.zeros((16, 128), cl.int32), block[0]
                for _ in range(first if from_a_slot else counts[0]):
                    total = total + block + first
                for i, j in cl.parallel(16, 128):
                    out[i, j] = total[i, j]

    scaled(np.array([3], "i4"), x := np.arange(3, 131, dtype="i4"), out := poisoned((16, 128), "i4"))
    np.testing.assert_array_equal(out, [3 * (x + 3)] * 16)
    assert (b"barrier.red.or" in gpu.last.files["ptx"]) == from_a_slot
