"""Blocks that do go from core to core: clusters, mirrors, staged pipes, and the general path behind them."""

import numpy as np
import pytest
from blockwise import poisoned
from gpu import cases, needs_gpu

import corelane as cl
from benchmarks.talking_kernels import layers, smooth, split_sum

rng = np.random.default_rng(0)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("grid", "cluster"), cases([((6, 2), True), ((1, 9), False)], ((5, 3), True), ((32, 4), False))
)
def test_remote_copies_land_in_shared_memory(gpu, grid, cluster):
    a, b = rng.integers(-2, 3, (700, 1000)).astype("f2"), rng.integers(-2, 3, (1000, 200)).astype("f2")
    split_sum.using(grid=grid)(a, b, out := poisoned((700, 200), "f4"))
    np.testing.assert_array_equal(out, a.astype("f4") @ b.astype("f4"))
    clustered = cluster and gpu.hopper
    assert (f"each 1 x {grid[1]} cores are a cluster" in gpu.notes) == clustered != ("through a mirror" in gpu.notes)
    assert "global memory" not in gpu.notes


@pytest.mark.parametrize("grid", cases([(2, 3)], (1, 12), (44, 3), (150, 2)))
def test_products_read_what_a_pipe_brings(gpu, grid):
    x = rng.integers(-3, 4, (64 * grid[0] * 9 - 5, 64)).astype("f2")
    weights = np.stack([np.eye(64, dtype="f2")[rng.permutation(64)] for _ in range(grid[1])])
    layers.using(grid=grid)(x, weights, out := poisoned(x.shape, "f2"))
    for w in weights:
        x = np.maximum(x[:, w.argmax(0)], 0)
    np.testing.assert_array_equal(out, x)
    is_direct = gpu.hopper and grid[1] in (2, 3) and grid != (44, 3)  # 44 clusters of three do not fit at once
    assert f"is {'direct' if is_direct else 'staged'}" in gpu.notes and "global memory" not in gpu.notes
    assert ("uses wgmma" in gpu.notes) == gpu.hopper


@pytest.mark.parametrize(("count", "width"), cases([(3, 24)], (2, 5), (1, 16), (100, 256)))
def test_parts_of_blocks_are_swapped(gpu, count, width):
    x = rng.integers(0, 8, (4 * count, width)).astype("f4")
    smooth.using(grid=(1, count))(x, out := poisoned(x.shape, "f4"), 9)
    for _ in range(9):
        x = (np.roll(x, 1, 0) + np.roll(x, -1, 0)) / 2
    np.testing.assert_array_equal(out, x)
    assert "global memory" not in gpu.notes


def exchange(x, out, style):
    """Every core sends a block to every other, with the order of its waits as `style` says."""
    (_, count), (_, me), pipe = cl.grid_shape(), cl.core(), cl.Pipe()

    @cl.datamovement
    def move():
        mine, theirs, last = cl.empty((16,), x.dtype), cl.empty((count, 16), x.dtype), cl.empty((16,), x.dtype)
        cl.copy(x[me], mine).wait()
        mine[0] = me
        moves = cl.Transfers()
        for shift in range(count):
            if style == "all at once":
                moves.add(pipe.send(mine, to=(0, (me + shift) % count)))
                moves.add(pipe.receive(theirs[(me - shift) % count], sender=(0, (me - shift) % count)))
            elif style == "sends first":
                pipe.send(mine, to=(0, (me + shift) % count)).wait()
                pipe.receive(last, sender=(0, (me - shift) % count)).wait()
            else:  # a send must end while its receiver is still waiting for its own
                got = pipe.receive(last, sender=(0, (me - shift) % count))
                pipe.send(mine, to=(0, (me + shift) % count)).wait()
                got.wait()
                cl.copy(last, theirs[(me - shift) % count]).wait()
        moves.wait()
        cl.copy(theirs, out[me]).wait()


@pytest.mark.slow
@pytest.mark.parametrize("count", cases([5], 40))
@pytest.mark.parametrize("style", ["all at once", "receives first"])
def test_a_message_moves_once_both_ends_have_started(gpu, style, count):
    x, out = rng.integers(0, 99, (count, 16)).astype("i4"), poisoned((count, count, 16), "i4")
    cl.kernel(exchange, grid=(1, count))(x, out, style)
    x[:, 0] = range(count)
    np.testing.assert_array_equal(out, np.broadcast_to(x, out.shape))
    assert ("is not awaited in the iteration" in gpu.notes) == (style == "all at once") != ("is staged" in gpu.notes)


@pytest.mark.slow
@pytest.mark.parametrize("rows", cases([3], 12))
def test_cores_of_a_column_gather_into_parts_of_a_slot(gpu, rows):
    @cl.kernel(grid=(rows, 4))
    def gather(x, out):
        (row, column), ring = cl.core(), cl.CircularBuffer((rows, 8), x.dtype)
        room, arrived = cl.Semaphore(), cl.Semaphore()

        @cl.datamovement
        def collect():
            for t in range(7):
                with ring.reserve() as slot:
                    cl.copy(x[t, column, row], slot[row]).wait()
                    if row == 0:
                        room.set(t + 1, to=(slice(1, None), column))
                        arrived.wait(rows - 1, reset=0)
                    else:
                        room.wait(t + 1)
                        cl.copy(slot[row], slot[row], to=(0, column)).wait()
                        arrived.increment(to=(0, column))

        @cl.datamovement
        def write():
            for t in range(7):
                with ring.wait() as slot:
                    if row == 0:
                        cl.copy(slot, out[t, column]).wait()

    x = rng.standard_normal((7, 4, rows, 8))
    gather(x, out := poisoned(x.shape, "f8"))
    np.testing.assert_array_equal(out, x)
    assert (f"each {rows} x 1 cores are a cluster" in gpu.notes) == (gpu.hopper and rows <= 8)


def fan_in(x, out, width, missing=0):
    """Cores send short and long messages by turns to the first, which is slow to take them."""
    (_, count), (_, me), pipe = cl.grid_shape(), cl.core(), cl.Pipe()

    @cl.datamovement
    def move():
        short, long = cl.empty((width,), x.dtype), cl.empty((1024,), x.dtype)
        for t in range(11):
            if me > 0:
                cl.copy(x[me, t], long).wait()
                long[0] = t
                pipe.send(long[:width], to=(0, 0)).wait()
                pipe.send(long, to=(0, 0)).wait()
        if me == 0:
            for other in range(1, count):
                for t in range(11 - missing):
                    pipe.receive(short, sender=(0, other)).wait()
                    pipe.receive(long, sender=(0, other)).wait()
                    cl.copy(long, out[other - 1, t, :1024]).wait()
                    cl.copy(short, out[other - 1, t, 1024:]).wait()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("count", "width", "dtype"), cases([(3, 40, "i2")], (30, 1, "u1"), (9, 512, "f4"), (4, 8, "i8"))
)
def test_senders_may_run_ahead_of_their_receiver(gpu, count, width, dtype):
    x, out = rng.integers(0, 99, (count, 11, 1024)).astype(dtype), poisoned((count - 1, 11, 1024 + width), dtype)
    cl.kernel(fan_in, grid=(1, count))(x, out, width)
    x[..., 0] = range(11)
    np.testing.assert_array_equal(out, np.concatenate([x, x[..., :width]], 2)[1:])
    assert "staged in 4 slots, and its sends are eager" in gpu.notes


@needs_gpu
def test_a_send_that_nobody_receives_ends_in_an_error(gpu):
    x, out = np.zeros((2, 11, 1024), "f4"), poisoned((1, 11, 1032), "f4")
    with pytest.raises(cl.DeadlockError, match="the other end of a pipe"):
        cl.kernel(fan_in, grid=(1, 2), check=False, timeout=0.2)(x, out, 8, 1)


@needs_gpu
def test_sends_that_wait_for_each_other_end_in_an_error(gpu):
    x, out = np.zeros((3, 16), "i4"), poisoned((3, 3, 16), "i4")
    with pytest.raises(cl.DeadlockError, match="the other end of a pipe"):
        cl.kernel(exchange, grid=(1, 3), check=False, timeout=0.2)(x, out, "sends first")
    assert f"is {'direct' if gpu.hopper else 'staged'}" in gpu.notes


def gossip(out, width, rounds, missing=0):
    """In turn, each core of a row writes to the tensor and tells the first, which adds both up and answers."""
    (_, count), (row, me), pipe, answers = cl.grid_shape(), cl.core(), cl.Pipe(), cl.Pipe()

    @cl.datamovement
    def move():
        block = cl.empty((width,), out.dtype)
        for i in range(width):
            block[i] = i
        for t in range(rounds):
            if me > 0:
                out[row, me, 0] = t + me
                block[width - 1] += 1
                pipe.send(block, to=(row, 0)).wait()
                answers.receive(block, sender=(row, 0)).wait()
            for other in range(1, count - missing if me == 0 else 0):
                pipe.receive(block, sender=(row, other)).wait()
                block[0] += out[row, other, 0]
                answers.send(block, to=(row, other)).wait()
        cl.copy(block, out[row, me]).wait()


@pytest.mark.slow
@pytest.mark.parametrize(("grid", "width"), cases([((2, 3), 5)], ((66, 2), 2), ((1, 8), 3000), ((40, 7), 64)))
def test_a_direct_message_orders_other_data_too(gpu, grid, width):
    cl.kernel(gossip, grid=grid)(out := poisoned((*grid, width), "i4"), width, 20)
    want = np.tile(np.arange(width), (grid[1], 1))
    want[:, -1] += 20
    want[:, 0] += 190 + 20 * np.array([grid[1] - 1, *range(1, grid[1])])
    np.testing.assert_array_equal(out, np.broadcast_to(want, out.shape))
    assert gpu.notes.count("is direct") == 2 * gpu.hopper


@needs_gpu
def test_a_direct_message_that_nobody_takes_ends_in_an_error(gpu):
    with pytest.raises(cl.DeadlockError, match="the other end of a pipe"):
        cl.kernel(gossip, grid=(5, 4), check=False, timeout=0.2)(np.zeros((5, 4, 9), "i4"), 9, 3, 1)


def rounds_of_sums(out, waiting):
    """All cores write, and count that on a rectangle. Its cores add the values up, and then let all go on."""
    (rows, columns), (row, column) = cl.grid_shape(), cl.core()
    written, read = cl.Semaphore(5, name="written"), cl.Semaphore()

    @cl.datamovement
    def move():
        total = 0
        for t in range(6):
            out[0, row, column] = t * row + column
            written.increment(to=(slice(1, 3), slice(2, None)))
            if 1 <= row <= waiting and column >= 2:
                written.wait_at_least(5 + (t + 1) * rows * columns)
                for n in range(rows * columns):
                    total += out[0, n // columns, n % columns]
                read.increment(to=(slice(None), slice(None)))
            read.wait_at_least((t + 1) * 2 * (columns - 2))
        out[1, row, column] = total


@pytest.mark.slow
@pytest.mark.parametrize("grid", cases([(4, 5)], (11, 12)))
def test_cores_that_get_the_same_signals_share_a_counter(gpu, grid):
    cl.kernel(rounds_of_sums, grid=grid)(out := poisoned((2, *grid), "i8"), 2)
    want, (row, column) = np.zeros(grid), np.indices(grid)
    want[1:3, 2:] = (15 * row + 6 * column).sum()
    np.testing.assert_array_equal(out[1], want)
    assert "`written` is one counter for 2 x" in gpu.notes


@needs_gpu
def test_a_core_outside_a_counters_rectangle_sees_none_of_its_signals(gpu):
    with pytest.raises(cl.DeadlockError, match=r"`written`|`read`"):  # whichever wait gives up first
        cl.kernel(rounds_of_sums, grid=(4, 5), check=False, timeout=0.2)(np.zeros((2, 4, 5), "i8"), 3)


@needs_gpu
@pytest.mark.parametrize("columns", [2, 11])
def test_a_block_that_never_comes_ends_in_an_error(gpu, columns):
    @cl.kernel(grid=(3, columns), check=False, timeout=0.2)
    def forgetful(x):
        (row, column), ring, arrived = cl.core(), cl.CircularBuffer((64, 64), x.dtype), cl.Semaphore(name="arrived")

        @cl.datamovement
        def move():
            for t in range(4):
                with ring.reserve() as slot:
                    cl.copy(slot, slot, to=(row, (column + 1) % columns)).wait()
                    if t < 2:
                        arrived.increment(to=(row, (column + 1) % columns))
                    arrived.wait_at_least(t + 1)
                with ring.wait() as slot:
                    cl.copy(slot, x).wait()

    with pytest.raises(cl.DeadlockError, match="`arrived`"):
        forgetful(np.zeros((64, 64), "f4"))
