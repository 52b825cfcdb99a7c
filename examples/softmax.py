"""Softmax along rows. A block is a few whole rows, padded with minus infinity so that its overhang adds nothing."""

import math

import numpy as np

import corelane as cl


@cl.kernel(grid=(4, 4))
def softmax(x, out, rows=32):
    assert x.shape == out.shape
    block = (rows, cl.cdiv(x.shape[1], 32) * 32)
    inputs, results = cl.CircularBuffer(block, x.dtype), cl.CircularBuffer(block, out.dtype)
    my_blocks = cl.distribute(x.shape[0], rows)

    @cl.datamovement
    def read():
        for i in my_blocks:
            with inputs.reserve() as scores:
                cl.copy(x.block(i, 0), scores, pad=-math.inf).wait()

    @cl.compute
    def normalise():
        for _ in my_blocks:
            with inputs.wait() as scores:
                weights = cl.math.exp(scores - scores.max(axis=1, keepdims=True))
            scale = 1 / weights.sum(axis=1, keepdims=True)
            with results.reserve() as result:
                result.store(weights * scale)

    @cl.datamovement
    def write():
        for i in my_blocks:
            with results.wait() as result:
                cl.copy(result, out.block(i, 0)).wait()


if __name__ == "__main__":
    x = np.random.default_rng(0).standard_normal((70, 100), np.float32)
    out = np.full_like(x, np.nan)
    softmax(x, out)
    weights = np.exp(x - x.max(axis=1, keepdims=True))
    np.testing.assert_allclose(out, weights / weights.sum(axis=1, keepdims=True), rtol=5e-3)
    print("Passed")
