"""Kernels whose workers each write a part of a block that core (0, 0) holds."""

import numpy as np

import corelane as cl

ROOT = 0, 0


def parts(rounds=5):
    x = np.random.default_rng(0).random((rounds, 4, 32), np.float32)
    return x, np.full_like(x, np.nan)


@cl.kernel(grid=(2, 2))
def gather(x, out, ahead=0, patient=True):
    row, column = cl.core()
    me = 2 * row + column
    ring, free, filled = cl.CircularBuffer((4, 32), x.dtype, 3), cl.Semaphore(), cl.Semaphore()

    @cl.datamovement
    def work():
        mine = cl.empty((32,), x.dtype)
        for n in range(x.shape[0]):
            cl.copy(x[n, me], mine).wait()
            if patient:
                free.wait_at_least(n + 1)
            cl.copy(mine, ring.remote(n + ahead)[me], to=ROOT).wait()
            filled.increment(to=ROOT)

    @cl.datamovement
    def collect():
        if me == 0:
            for n in range(x.shape[0]):
                with ring.reserve():
                    free.increment(to=(range(2), range(2)))
                    filled.wait_at_least(4 * (n + 1))
                with ring.wait() as block:
                    cl.copy(block, out[n]).wait()


@cl.kernel(grid=(1, 4))
def gather_through_own_slots(x, out, everyone_reads=False):
    """Each worker steps its own ring along with the root's, and puts nothing in it."""
    _, me = cl.core()
    ring, free, filled = cl.CircularBuffer((4, 32), x.dtype), cl.Semaphore(), cl.Semaphore()

    @cl.datamovement
    def move():
        mine = cl.empty((32,), x.dtype)
        for n in range(x.shape[0]):
            cl.copy(x[n, me], mine).wait()
            with ring.reserve() as block:
                if me == 0:
                    free.set(1, to=(0, range(4)))
                free.wait(1, reset=0)
                cl.copy(mine, block[me], to=ROOT).wait()
                filled.increment(to=ROOT)
                if me == 0:
                    filled.wait(4, reset=0)
            with ring.wait() as block:
                if me == 0:
                    cl.copy(block, out[n]).wait()
                elif everyone_reads:
                    cl.copy(block[0], mine).wait()
