"""The multicast matmul with its handshake written out, as on the chip. matmul.py leaves that to a channel."""

import numpy as np

import corelane as cl


def fetch_and_share(block, slot, ready, arrived, sender, receivers, count):
    """The sender reads a block and multicasts it once every receiver has a slot for it."""
    if cl.core() == sender:
        cl.copy(block, slot).wait()
        if count > 0:  # a multicast to nobody would hang a real chip
            ready.wait(count, reset=0)
            cl.copy(slot, slot, to=receivers).wait()
            arrived.set(1, to=receivers)
    else:
        ready.increment(to=sender)
        arrived.wait(1, reset=0)


@cl.kernel(grid=(2, 3))
def matmul(a, b, out, bm=32, bn=32, bk=32):
    assert a.shape[1] == b.shape[0] and out.shape == (a.shape[0], b.shape[1])
    (rows, columns), (row, column) = cl.grid_shape(), cl.core()
    steps = cl.cdiv(a.shape[1], bk)
    left, top = cl.CircularBuffer((bm, bk), a.dtype), cl.CircularBuffer((bk, bn), b.dtype)
    done = cl.CircularBuffer((bm, bn), out.dtype, depth=1)
    left_ready, left_arrived, top_ready, top_arrived = (cl.Semaphore() for _ in range(4))
    my_blocks = cl.distribute(out, (bm, bn))

    @cl.datamovement
    def read_left():
        for i, _ in my_blocks:
            for k in range(steps):
                with left.reserve() as p:
                    others = (row, range(1, columns))
                    fetch_and_share(a.block(i, k), p, left_ready, left_arrived, (row, 0), others, columns - 1)

    @cl.datamovement
    def read_top_and_write():
        for i, j in my_blocks:
            for k in range(steps):
                with top.reserve() as q:
                    others = (range(1, rows), column)
                    fetch_and_share(b.block(k, j), q, top_ready, top_arrived, (0, column), others, rows - 1)
            with done.wait() as result:
                cl.copy(result, out.block(i, j)).wait()

    @cl.compute
    def multiply():
        for _ in my_blocks:
            acc = cl.zeros((bm, bn))
            for _ in range(steps):
                with left.wait() as p, top.wait() as q:
                    acc += p @ q
            with done.reserve() as result:
                result.store(acc)


if __name__ == "__main__":
    rng = np.random.default_rng(0)
    a, b = rng.standard_normal((100, 96), np.float32), rng.standard_normal((96, 90), np.float32)
    out = np.full((100, 90), np.nan, np.float32)
    matmul(a, b, out)
    assert np.linalg.norm(out - a @ b) < 5e-3 * np.linalg.norm(a @ b)  # loose enough for Wormhole's matrix unit
    print("Passed")
