"""Explicit kernels whose compute programs read, write and update tensors, each with its answer from NumPy.

A case takes a kernel's settings, and returns the kernel, its arguments, and what they should hold afterwards.
"""

from itertools import pairwise

import numpy as np

import corelane as cl

CASES = {}


def case(make):
    return CASES.setdefault(make.__name__, make)


def numbers(*shape, dtype=np.float32, seed=0, low=-9, high=10):
    return np.random.default_rng([seed, *shape]).integers(low, high, shape).astype(dtype)


def computing(function, settings, grid=(1, 1)):
    """A kernel that is one compute program."""

    @cl.kernel(grid=grid, **settings)
    def routed(out, x, table):
        @cl.compute
        def compute():
            function(out, x, table)

    return routed


@case
def index_table(**settings):
    def program(out, x, starts):
        core = cl.core()[1]
        total = cl.cast(0, cl.float32)
        for i in range(starts[core], starts[core + 1]):
            total += x[i]
        out[core] = total

    x, starts = numbers(12), np.int32([1, 4, 4, 11])
    want = [x[a:b].sum() for a, b in pairwise(starts)]
    return computing(program, settings, (1, 3)), (np.full(3, np.nan, np.float32), x, starts), want


@case
def gathered_rows(**settings):
    def program(out, x, table):
        for i, j in cl.parallel(5, 40):
            out[i, j] = x[table[i], j] * 2

    x, table = numbers(7, 40), np.int32([6, 0, -1, 3, 9])
    want = np.where((table >= 0) & (table < 7), 2, 0)[:, None] * x[table % 7]
    return computing(program, settings), (np.full((5, 40), np.nan, np.float32), x, table), want


@case
def computed_indices(**settings):
    def program(out, x, table):
        places = cl.zeros((6,), cl.int32).stored()
        for i in cl.parallel(6):
            places[i] = (table[i] * 3 + 1) % 7
        for i, j in cl.parallel(6, 8):
            if places[i] != 1:
                out[j, i] = x[places[i], j]

    x, table = numbers(7, 8), np.int32([0, 1, 2, 3, 7, 5])
    places = (table * 3 + 1) % 7
    return (
        computing(program, settings),
        (np.full((8, 6), 50, np.float32), x, table),
        np.where(places != 1, x[places].T, 50),
    )


@case
def ragged_store(**settings):
    def program(out, x, table):
        rows, columns = table[0], table[1]
        for i, j in cl.parallel(4, 20):
            if i < rows and j + i < columns:
                out[i, j] = x[i, j // 8]

    x, (i, j) = numbers(4, 3), np.indices((4, 20))
    want = np.where((i < 3) & (j + i < 21), x[i, j // 8], 50)
    return computing(program, settings), (np.full((4, 20), 50, np.float32), x, np.int64([3, 21])), want


@case
def loop_in_a_map(**settings):
    def program(out, x, table):
        for i in cl.parallel(3):
            total = cl.cast(0, cl.int32)
            for k in range(4):
                total += x[table[k], i]
            out[i] = total

    x, table = numbers(5, 3, dtype=np.int32), np.int16([4, 4, 0, 2])
    return computing(program, settings), (np.full(3, 111, np.int32), x, table), x[table].sum(0)


@case
def pointer_chasing(**settings):
    def program(out, x, links):
        for i in cl.parallel(3):
            at = cl.cast(i, cl.int32)
            while links[at] >= 0:
                at = links[at]
            out[i] = x[at]

    x = numbers(6)
    return (
        computing(program, settings),
        (np.full(3, np.nan, np.float32), x, np.int32([3, -1, 4, 5, -1, -1])),
        x[[5, 1, 4]],
    )


@case
def reading_back(**settings):
    def program(out, x, table):
        for _ in range(3):
            for j in cl.parallel(8):
                out[j] = out[j] * 2 + x[j]
            if out[0] > 20:
                break

    x = np.float32([9, 1, 2, 3, 4, 5, 6, 7])
    return computing(program, settings), (np.ones(8, np.float32), x, np.int32([0])), 4 + 3 * x


@case
def after_a_mover(**settings):
    """The rings order the mover's write before the read, and the compute program's write before the last copy."""

    @cl.kernel(grid=(1, 1), **settings)
    def relay(out, x, between):
        there, back = (cl.CircularBuffer(x.shape, x.dtype, depth=1) for _ in range(2))

        @cl.datamovement
        def first():
            with there.reserve() as block:
                cl.copy(x, block).wait()
                cl.copy(block, between).wait()

        @cl.compute
        def double():
            with there.wait(), back.reserve() as block:
                block.store(0)
                for j in cl.parallel(8):
                    between[j] = between[j] * 2

        @cl.datamovement
        def last():
            with back.wait() as block:
                cl.copy(between, block).wait()
                cl.copy(block, out).wait()

    x = numbers(8)
    return relay, (np.full(8, np.nan, np.float32), x, np.full(8, np.nan, np.float32)), 2 * x


@case
def blocked_movers(**settings):
    """Both movers wait for the compute program, on another core too, while it needs a tensor."""

    @cl.kernel(grid=(1, 2), **settings)
    def exchange(out, x, table):
        ours = cl.CircularBuffer((8,), x.dtype, depth=1)
        pipe, core = cl.Pipe(), cl.core()[1]

        @cl.compute
        def look_up():
            with ours.reserve() as block:
                for j in cl.parallel(8):
                    block[j] = x[table[core], j]

        @cl.datamovement
        def send():
            with ours.wait() as block:
                pipe.send(block, to=(0, 1 - core)).wait()

        @cl.datamovement
        def receive():
            block = cl.empty((8,))
            pipe.receive(block, (0, 1 - core)).wait()
            cl.copy(block, out[core]).wait()

    x = numbers(5, 8)
    return exchange, (np.full((2, 8), np.nan, np.float32), x, np.int32([4, 2])), x[[2, 4]]
