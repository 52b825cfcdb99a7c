"""A multicast along a row with a handshake, and one mistake at a time."""

import numpy as np

import corelane as cl


@cl.kernel(grid=(1, 3), mesh="wormhole")
def broadcast(x, out, mistake=""):
    blocks, ready, sent = cl.CircularBuffer((32, 32), x.dtype), cl.Semaphore(), cl.Semaphore()
    _, me = cl.core()
    others = 0, range(1, {"too few": 2, "too many": 4}.get(mistake, 3))

    @cl.datamovement
    def read():
        for n in range(4):
            with blocks.reserve() as block:
                if me == 0:
                    cl.copy(x.block(n, 0), block).wait()
                    ready.wait(2, reset=0)
                    cl.copy(block, block, to=(0, range(1, 3))).wait()
                    if mistake != "no signal":
                        sent.set(1, to=others)
                else:
                    ready.increment(to=(0, 0))
                    if mistake != "no wait":
                        sent.wait(1, reset=0)

    @cl.datamovement
    def write():
        for n in range(4):
            with blocks.wait() as block:
                cl.copy(block, out.block(n, me)).wait()
            if mistake == "late use" and me == 1:
                cl.copy(block, out.block(n, me)).wait()
            if mistake == "extra pop" and me == 2:
                blocks.pop()
            if mistake == "assert":
                assert me + n < 5


def arguments(mistake=""):
    return np.zeros((128, 32), np.float32), np.zeros((128, 96), np.float32), mistake
