"""`out = a * b + c`, streamed through every core a block at a time."""

import numpy as np

import corelane as cl


@cl.kernel(grid=(4, 4))
def multiply_add(a, b, c, out, block=(32, 32)):
    assert a.shape == b.shape == c.shape == out.shape
    xs, ys, zs = (cl.CircularBuffer(block, tensor.dtype) for tensor in (a, b, c))
    results = cl.CircularBuffer(block, out.dtype)
    my_blocks = cl.distribute(out, block)

    @cl.datamovement
    def read():
        for i, j in my_blocks:
            with xs.reserve() as x, ys.reserve() as y, zs.reserve() as z:
                copies = [cl.copy(tensor.block(i, j), slot) for tensor, slot in ((a, x), (b, y), (c, z))]
                for copy in copies:
                    copy.wait()

    @cl.compute
    def combine():
        for _ in my_blocks:
            with xs.wait() as x, ys.wait() as y, zs.wait() as z, results.reserve() as result:
                result.store(x * y + z)

    @cl.datamovement
    def write():
        for i, j in my_blocks:
            with results.wait() as result:
                cl.copy(result, out.block(i, j)).wait()


if __name__ == "__main__":
    a, b, c = np.random.default_rng(0).standard_normal((3, 150, 100), np.float32)
    out = np.full_like(a, np.nan)
    multiply_add(a, b, c, out)
    np.testing.assert_allclose(out, a * b + c, rtol=1e-5, atol=1e-5)
    print("Passed")
