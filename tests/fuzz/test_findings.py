"""Faults that the fuzzer found, each as the smallest program that shows it."""

import numpy as np

import corelane as cl


def test_a_mover_may_reuse_a_name_for_another_ring_in_a_loop(target):
    @cl.kernel(grid=(1, 1), target=target)
    def scaled(x, out):
        first, rest, results = (cl.CircularBuffer(4, x.dtype) for _ in range(3))

        @cl.datamovement
        def move():
            with first.reserve() as slot:
                cl.copy(x.block(0), slot).wait()
            for i in range(3):
                with rest.reserve() as slot:
                    cl.copy(x.block(i), slot).wait()
                with results.wait() as slot:
                    cl.copy(slot, out.block(i)).wait()

        @cl.compute
        def scale():
            with first.wait() as factor:
                for _ in range(3):
                    with rest.wait() as block, results.reserve() as result:
                        result.store(block * factor)

    x, out = np.arange(12, dtype=np.float32), np.full(12, np.nan, np.float32)
    scaled(x, out)
    np.testing.assert_array_equal(out, x * np.tile(x[:4], 3))


def test_pads_that_round_to_one_float_stay_apart(target):
    @cl.kernel(grid=(1, 1), target=target)
    def padded(x, out):
        ring = cl.CircularBuffer(4, x.dtype)

        @cl.datamovement
        def read():
            for step in (0, 1):
                with ring.reserve() as slot:
                    cl.copy(x.block(0), slot, pad=2**60 + step).wait()

        @cl.datamovement
        def write():
            for i in range(2):
                with ring.wait() as slot:
                    cl.copy(slot, out.block(i)).wait()

    out = np.zeros(8, np.int64)
    padded(np.arange(3), out)
    assert out.tolist() == [0, 1, 2, 2**60, 0, 1, 2, 2**60 + 1]
