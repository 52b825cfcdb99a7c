"""A data mover that fills blocks, for the tests of every target."""

import numpy as np

import corelane as cl


@cl.kernel(grid=(1, 2))
def framed(x, out, value: cl.int32):
    ring = cl.CircularBuffer(out.shape[1:], out.dtype)

    @cl.datamovement
    def fill():
        for turn in range(cl.core()[1], out.shape[0], 2):
            with ring.reserve() as slot:
                slot.store(value + turn)
                slot[turn : turn + 2, 32:] = 1 - x[0, turn]
                cl.copy(x, slot[8 : 8 + x.shape[0], : x.shape[1]]).wait()
                slot[9] = cl.zeros(slot.shape[1], slot.dtype)

    @cl.datamovement
    def store():
        for turn in range(cl.core()[1], out.shape[0], 2):
            with ring.wait() as slot:
                cl.copy(slot, out[turn]).wait()


def check_filling(dtype, **settings):
    x, want = np.full((16, 32), 2.0), np.broadcast_to(np.arange(1.0, 7)[:, None, None], (6, 40, 64)).copy()
    for turn, block in enumerate(want):
        block[turn : turn + 2, 32:], block[8:24, :32] = -1, x
    want[:, 9] = 0
    make = (lambda a: cl.Packed(a, dtype)) if dtype.is_packed else (lambda a: a.astype(dtype.numpy))
    out = make(np.full(want.shape, -3.0))
    framed.using(**settings)(make(x), out, 1)
    np.testing.assert_array_equal(out.unpack() if dtype.is_packed else out.astype(float), want)
