"""Copies, rings, semaphores, pipes, atomics and prints."""

import re

import numpy as np
import pytest
from blockwise import poisoned
from gpu import cases
from ml_dtypes import bfloat16

import corelane as cl


def numbered(*shape, dtype=np.float32):
    return np.arange(1, np.prod(shape) + 1).reshape(shape).astype(dtype)


def mover(block, shift=(0, 0), pad=None):
    @cl.kernel(grid=(2, 3))
    def move(x: cl.Tensor(("m", "n")), out: cl.Tensor(("m", "n"))):
        ring, blocks = cl.CircularBuffer(block, x.dtype), cl.distribute(out, block)

        @cl.datamovement
        def read():
            for i, j in blocks:
                with ring.reserve() as slot:
                    row, column = i * block[0] + shift[0], j * block[1] + shift[1]
                    cl.copy(x[row : row + block[0], column : column + block[1]], slot, pad=pad).wait()

        @cl.datamovement
        def write():
            for i, j in blocks:
                with ring.wait() as slot:
                    cl.copy(slot, out.block(i, j)).wait()

    return move


@pytest.mark.parametrize(
    ("block", "shift", "pad", "dtype"),
    cases(
        [((16, 32), (-3, 8), None, "f4"), ((8, 64), (1, -1), 7, "i2")],
        *[((512, 16), (0, 0), None, "f4"), ((2, 1024), (0, 0), None, "f2"), ((5, 3), (0, 0), None, "i1")],
        *[((1, 512), (0, -16), None, "i8"), ((32, 48), (2, 16), None, "u1"), ((16, 16), (0, 4), -1, "f8")],
    ),
)
def test_one_kernel_copies_tensors_of_any_size_and_alignment(gpu, block, shift, pad, dtype):
    kernel = mover(block, shift, pad)
    for m, n in [(70, 2048), (33, 100), (600, 37), (1, 16), (0, 16)]:
        x, out = numbered(m, n, dtype="i1").astype(dtype), poisoned((m, n), dtype)
        kernel(x, out)
        padded = np.pad(x, 16, constant_values=pad or 0)
        np.testing.assert_array_equal(out, padded[16 + shift[0] :, 16 + shift[1] :][:m, :n])


def test_a_store_may_start_before_its_tensor_and_repeat_itself(gpu):
    @cl.kernel(grid=(1, 1))
    def scatter(x, out, start: cl.int64):
        ring = cl.CircularBuffer((8, 32), x.dtype)

        @cl.datamovement
        def read():
            for n in range(6):
                with ring.reserve() as slot:
                    cl.copy(x.block(n, 0), slot).wait()

        @cl.datamovement
        def write():
            for n in range(6):
                with ring.wait() as slot:
                    cl.copy(slot, out[start + 2 * n : start + 2 * n + 8, :]).wait()

    x, out, want = numbered(48, 32), np.zeros((12, 32), "f4"), np.zeros((20, 32), "f4")
    scatter(x, out, -3)
    for n in range(6):
        want[2 * n : 2 * n + 8] = x[8 * n : 8 * n + 8]
    np.testing.assert_array_equal(out, want[3:15])


def test_rows_are_gathered_into_one_slot(gpu):
    @cl.kernel(grid=(1, 2))
    def gather(table, rows, out):
        ring, column = cl.CircularBuffer((8, 64), table.dtype), cl.core()[1]

        @cl.datamovement
        def read():
            with ring.reserve() as slot:
                for n in range(8):
                    cl.copy(table[rows[column * 8 + n]], slot[n]).wait()

        @cl.datamovement
        def write():
            with ring.wait() as slot:
                cl.copy(slot, out.block(column, 0)).wait()

    table, rows, out = numbered(50, 64), np.random.default_rng(0).integers(0, 50, 16), poisoned((16, 64), "f4")
    gather(table, rows, out)
    np.testing.assert_array_equal(out, table[rows])


def test_a_kernel_may_work_in_place(gpu):
    from examples.elementwise import multiply_add

    a, b = numbered(100, 96) % 7, numbered(100, 96) % 5
    want = a * b + a
    multiply_add.using()(a, b, a, a)
    np.testing.assert_array_equal(a, want)


@pytest.mark.parametrize("grid", cases([(2, 2)], (8, 8), (11, 12)))
def test_a_block_goes_round_all_cores_through_a_pipe(gpu, grid):
    cores = grid[0] * grid[1]

    @cl.kernel(grid=grid)
    def relay(x, out):
        row, column = cl.core()
        me, pipe = row * grid[1] + column, cl.Pipe()
        before, after = (me + cores - 1) % cores, (me + 1) % cores

        @cl.datamovement
        def move():
            mine, theirs = cl.empty((4, 50), x.dtype), cl.empty((4, 60), x.dtype)
            cl.copy(x.block(me, 0), mine).wait()
            for _ in range(70):
                sent = pipe.send(mine, to=(after // grid[1], after % grid[1]))
                received = pipe.receive(theirs[:, 10:], sender=(before // grid[1], before % grid[1]))
                sent.wait()
                received.wait()
                cl.copy(theirs[:, 10:], mine).wait()
            cl.copy(mine, out.block(me, 0)).wait()

    x, out = numbered(4 * cores, 50), poisoned((4 * cores, 50), "f4")
    relay(x, out)
    np.testing.assert_array_equal(out, np.roll(x, 4 * 70, axis=0))


@pytest.mark.parametrize(("grid", "dtype"), cases([((2, 3), "f2"), ((3, 3), "f4")], ((2, 4), "f4"), ((11, 12), "f2")))
def test_a_multicast_with_semaphores(gpu, grid, dtype):
    from examples.matmul_semaphores import matmul

    a, b = numbered(400, 330, dtype="i4") % 3 - 1, numbered(330, 500, dtype="i4") % 5 - 2
    out = poisoned((400, 500), "f4")
    matmul.using(grid=grid)(a.astype(dtype), b.astype(dtype), out, 64)
    np.testing.assert_array_equal(out, a @ b)
    assert gpu.notes.count("loaded by each core for itself") == 2 and "global memory" not in gpu.notes


@pytest.mark.parametrize("dtype", cases(["i4"], "f4", "f2", "u1", "i8"))
def test_atomics_from_all_cores(gpu, dtype):
    @cl.kernel(grid=(4, 4))
    def histogram(x, counts, tickets, counter):
        me = cl.core()[0] * 4 + cl.core()[1]

        @cl.compute
        def count():
            for i in cl.parallel(100):
                cl.atomic("add", counts, x[me * 100 + i], 1)
            tickets[me] = cl.atomic("add", counter, 0, 1)

    x, counts, tickets = np.random.default_rng(0).integers(0, 15, 1600), np.zeros(15, dtype), poisoned(16, "i4")
    histogram(x, counts, tickets, np.zeros(1, "i4"))
    np.testing.assert_array_equal(counts, np.bincount(x))
    assert sorted(tickets) == list(range(16))


@pytest.mark.parametrize(("dtype", "width"), cases([("f4", 64)], ("f4", 61), ("f2", 64), ("f2", 62), (bfloat16, 64)))
def test_atomic_sums_go_as_vectors(gpu, dtype, width):
    @cl.kernel(grid=(2, 3))
    def add(x, total):
        @cl.compute
        def compute():
            for i, j in cl.parallel(16, 64):
                cl.atomic("add", total, (i + cl.core()[0], j), x[i, j])

    x, total = (numbered(16, 64) % 7).astype(dtype), np.ones((16, width), dtype)
    add(x, total)
    want = 1 + 3 * (x.astype("f4") + np.pad(x.astype("f4"), ((1, 0), (0, 0)))[:16])
    np.testing.assert_array_equal(total.astype("f4"), want[:, :width])
    assert bool(re.search(rb"red\.\S*\.v4\.", gpu.last.files["ptx"])) == (gpu.hopper and width == 64)


def test_prints_come_out_core_by_core(gpu, capsys):
    @cl.kernel(grid=(1, 1))
    def talk(x, scale: cl.float32):
        @cl.compute
        def compute():
            block = cl.iota((2, 2)) * 3
            print("x", x[1] * scale, block)

    talk(numbered(3), 0.25)
    assert capsys.readouterr().out == "x 0.5 [[0 3]\n [0 3]]\n"


@pytest.mark.parametrize("in_order", [True, False])
def test_a_ring_that_does_not_fit_loses_slots_only_if_that_cannot_hang(gpu, in_order):
    @cl.kernel(grid=(1, 1), timeout=1)
    def add_up(x, out):
        blocks, first = cl.CircularBuffer((64, 128), x.dtype, depth=8), cl.CircularBuffer((1, 128), x.dtype, depth=1)

        def send_first():
            with first.reserve() as slot:
                cl.copy(x.block(0, 0), slot).wait()

        @cl.datamovement
        def read():
            if in_order:
                send_first()
            for n in range(8):
                with blocks.reserve() as slot:
                    cl.copy(x.block(n, 0), slot).wait()
            if not in_order:  # all eight must be in the ring before the first is taken
                send_first()

        @cl.compute
        def compute():
            with first.wait() as row:
                total = cl.zeros((64, 128)) + row
            for _ in range(8):
                with blocks.wait() as block:
                    total += block
            for i, j in cl.parallel(64, 128):
                out[i, j] = total[i, j]

    x, out = numbered(512, 128), poisoned((64, 128), "f4")
    add_up(x, out)
    np.testing.assert_array_equal(out, x.reshape(8, 64, 128).sum(0) + x[0])
    assert ("slots instead of 8" in gpu.notes) == in_order != ("global memory" in gpu.notes)
