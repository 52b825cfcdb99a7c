"""Kernels that use channels in every way that we know. Each takes `x` and `out`, with a block for each core."""

import numpy as np

import corelane as cl

SIDE = 8


def exchanging(grid, swap, slots=1, semaphores=0):
    """`swap(pipe, mine, inbox, *semaphores)` runs twice on each core, and `out` gets the sum of the inbox."""

    @cl.kernel(grid=grid)
    def exchange(x, out):
        row, column = cl.core()
        inboxes = cl.CircularBuffer((slots, SIDE, SIDE), x.dtype)
        totals = cl.CircularBuffer((SIDE, SIDE), x.dtype)
        pipe, extra = cl.Pipe(), [cl.Semaphore() for _ in range(semaphores)]

        @cl.datamovement
        def move():
            mine = cl.empty((SIDE, SIDE), x.dtype)
            cl.copy(x.block(row, column), mine).wait()
            for _ in range(2):
                with inboxes.reserve() as inbox:
                    swap(pipe, mine, inbox, *extra)
                with totals.wait() as total:
                    cl.copy(total, mine).wait()
            cl.copy(mine, out.block(row, column)).wait()

        @cl.compute
        def add():
            for _ in range(2):
                with inboxes.wait() as inbox, totals.reserve() as total:
                    total.store((inbox * (cl.iota(inbox.shape, 0) + 1)).sum(axis=0))

    return exchange, grid


def neighbour(down, right):
    (rows, columns), (row, column) = cl.grid_shape(), cl.core()
    return (row + down) % rows, (column + right) % columns


def shift_awaiting_the_send_first(pipe, mine, inbox):
    sent, received = pipe.send(mine, to=neighbour(0, 1)), pipe.receive(inbox[0], sender=neighbour(0, -1))
    sent.wait()
    received.wait()


def shift_awaiting_the_receive_first(pipe, mine, inbox):
    sent, received = pipe.send(mine, to=neighbour(1, 1)), pipe.receive(inbox[0], sender=neighbour(-1, -1))
    received.wait()
    sent.wait()


def four_neighbours(pipe, mine, inbox):
    transfers = cl.Transfers()
    for n, (down, right) in enumerate([(1, 0), (-1, 0), (0, 1), (0, -1)]):
        transfers.add(pipe.send(mine, to=neighbour(down, right)))
        transfers.add(pipe.receive(inbox[n], sender=neighbour(-down, -right)))
    transfers.wait()


def two_halves_to_one_core(pipe, mine, inbox):
    sends = [pipe.send(half, to=neighbour(0, 1)) for half in (mine[:4], mine[4:])]
    receives = [pipe.receive(half, sender=neighbour(0, -1)) for half in (inbox[0, 4:], inbox[0, :4])]
    for transfer in receives + sends:
        transfer.wait()


def all_to_all_in_loops(pipe, mine, inbox):
    transfers, row = cl.Transfers(), cl.core()[0]
    for column in range(cl.grid_shape()[1]):
        transfers.add(pipe.send(mine, to=(row, column)))
    for column in range(cl.grid_shape()[1]):
        transfers.add(pipe.receive(inbox[column], sender=(row, column)))
    transfers.wait()


def each_broadcasts_in_turn(pipe, mine, inbox):
    row, column = cl.core()
    for iteration in range(cl.grid_shape()[1]):
        received = pipe.receive(inbox[iteration], sender=(row, iteration))
        if column == iteration:
            pipe.send(mine, to=(row, slice(None))).wait()
        received.wait()


def gather_at_the_corner(pipe, mine, inbox):
    row, column = cl.core()
    for n in range(4):
        if (row == 0) & (column == 0) & (n > 0):
            pipe.receive(inbox[n], sender=(n // 2, n % 2)).wait()
        else:
            cl.copy(mine, inbox[n]).wait()
    if row + column > 0:
        pipe.send(mine, to=(0, 0)).wait()


def signal_between_send_and_receive(pipe, mine, inbox, go):
    """Each core passes a wait with its send unfinished, and only then lets its neighbour receive."""
    sent = pipe.send(mine, to=neighbour(0, 1))
    go.increment(to=neighbour(0, 1))
    go.wait(1, reset=0)
    pipe.receive(inbox[0], sender=neighbour(0, -1)).wait()
    sent.wait()


def sends_in_a_loop_before_any_receive(pipe, mine, inbox):
    transfers = cl.Transfers()
    for n in range(4):
        transfers.add(pipe.send(mine[2 * n : 2 * n + 2], to=neighbour(0, 1)))
    for n in range(4):
        pipe.receive(inbox[0, 6 - 2 * n : 8 - 2 * n], sender=neighbour(0, -1)).wait()
    transfers.wait()


def receives_in_a_loop_before_any_send(pipe, mine, inbox):
    transfers = cl.Transfers()
    for n in range(4):
        transfers.add(pipe.receive(inbox[0, 6 - 2 * n : 8 - 2 * n], sender=neighbour(0, -1)))
    for n in range(4):
        pipe.send(mine[2 * n : 2 * n + 2], to=neighbour(0, 1)).wait()
    transfers.wait()


def the_later_send_is_wanted_first(pipe, mine, inbox):
    sends = [pipe.send(mine, to=neighbour(0, right)) for right in (1, 2)]
    for right in (2, 1):
        pipe.receive(inbox[right - 1], sender=neighbour(0, -right)).wait()
    for transfer in sends:
        transfer.wait()


def one_receiver_waits_for_another(pipe, mine, inbox):
    """The third core joins a broadcast only when the second has its block."""
    column = cl.core()[1]
    cl.copy(mine, inbox[1]).wait()
    if column == 0:
        cl.copy(mine, inbox[0]).wait()
        pipe.send(mine, to=(0, range(1, 3))).wait()
    else:
        if column == 2:
            pipe.receive(inbox[1], sender=(0, 1)).wait()
        pipe.receive(inbox[0], sender=(0, 0)).wait()
        if column == 1:
            pipe.send(mine, to=(0, 2)).wait()


def broadcast_to_different_places(pipe, mine, inbox):
    column = cl.core()[1]
    cl.copy(mine, inbox[1 - column % 2]).wait()
    received = pipe.receive(inbox[column % 2], sender=(0, 0))
    if column == 0:
        pipe.send(mine, to=(0, slice(None))).wait()
    received.wait()


def sharing(grid, load):
    """`load(x, slot, iteration)` fills a slot three times on each core, and `out` gets the sum."""

    @cl.kernel(grid=grid)
    def share(x, out):
        row, column = cl.core()
        blocks, totals = (cl.CircularBuffer((SIDE, SIDE), x.dtype) for _ in range(2))

        @cl.datamovement
        def read():
            for iteration in range(3):
                with blocks.reserve() as slot:
                    load(x, slot, iteration)
            with totals.wait() as total:
                cl.copy(total, out.block(row, column)).wait()

        @cl.compute
        def add():
            total = cl.zeros((SIDE, SIDE))
            for _ in range(3):
                with blocks.wait() as block:
                    total += block + total
            with totals.reserve() as result:
                result.store(total)

    return share, grid


def along_rows(x, slot, iteration):
    cl.shared_load(x.block(cl.core()[0], iteration), slot, across="row")


def from_a_moving_sender(x, slot, iteration):
    cl.shared_load(x.block(iteration, iteration), slot, across="all", sender=(iteration, 1))


def rows_then_columns(x, slot, iteration):
    if iteration == 1:
        cl.shared_load(x.block(iteration, cl.core()[1]), slot, across="column")
    else:
        along_rows(x, slot, iteration)


PIPING = {
    "send first": exchanging((1, 3), shift_awaiting_the_send_first),
    "receive first": exchanging((2, 2), shift_awaiting_the_receive_first),
    "to itself": exchanging((1, 1), shift_awaiting_the_send_first),
    "four neighbours": exchanging((4, 3), four_neighbours, 4),
    "neighbours twice over": exchanging((2, 2), four_neighbours, 4),
    "two in flight": exchanging((1, 2), two_halves_to_one_core),
    "all to all": exchanging((2, 4), all_to_all_in_loops, 4),
    "broadcasts": exchanging((2, 3), each_broadcasts_in_turn, 3),
    "gather": exchanging((2, 2), gather_at_the_corner, 4),
    "signal between sends": exchanging((1, 2), signal_between_send_and_receive, semaphores=1),
    "sends ahead": exchanging((1, 2), sends_in_a_loop_before_any_receive),
    "receives ahead": exchanging((1, 2), receives_in_a_loop_before_any_send),
    "later send first": exchanging((1, 3), the_later_send_is_wanted_first, 2),
    "relayed broadcast": exchanging((1, 3), one_receiver_waits_for_another, 2),
    "broadcast to different places": exchanging((1, 3), broadcast_to_different_places, 2),
}
SHARING = {
    "shared rows": sharing((2, 3), along_rows),
    "shared by one": sharing((2, 1), along_rows),
    "moving sender": sharing((3, 3), from_a_moving_sender),
    "changing group": sharing((2, 2), rows_then_columns),
}


CASES = PIPING | SHARING


def arguments(grid):
    x = np.random.default_rng(0).integers(-99, 99, (grid[0] * SIDE, grid[1] * SIDE)).astype(np.float32)
    return x, np.full_like(x, np.nan)
