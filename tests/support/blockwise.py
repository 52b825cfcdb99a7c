"""Running one function of blocks as a kernel's compute program."""

import numpy as np

import corelane as cl


def poisoned(shape, dtype):
    dtype = np.dtype(dtype)
    return np.full(shape, np.nan if dtype.kind not in "biu" else 111 if dtype.kind != "b" else True, dtype)


def blockwise(function, *inputs, shape=None, dtype=None, n=0, **settings):
    """`function(*blocks)` on one core, where each input is one block. With `n`, it also gets a run-time integer."""
    out = poisoned(inputs[0].shape if shape is None else shape, dtype or inputs[0].dtype)

    @cl.kernel(grid=(1, 1), **settings)
    def one_block(out, count: cl.int64, x=None, y=None, z=None):
        tensors = [tensor for tensor in (x, y, z) if tensor is not None]
        rings = [cl.CircularBuffer(tensor.shape, tensor.dtype, depth=1) for tensor in tensors]
        results = cl.CircularBuffer(out.shape, out.dtype, depth=1)

        @cl.datamovement
        def move():
            for tensor, ring in zip(tensors, rings, strict=True):
                with ring.reserve() as slot:
                    cl.copy(tensor, slot).wait()
            with results.wait() as result:
                cl.copy(result, out).wait()

        @cl.compute
        def compute():
            blocks = [ring.wait() for ring in rings]
            with results.reserve() as result:
                result.store(function(*blocks, count) if n else function(*blocks))
            for ring in rings:
                ring.pop()

    one_block(out, n, *inputs)
    return out


def stacked(functions, *inputs, **settings):
    """Every function in one kernel, which saves compiles."""

    def rows(*blocks):
        result = cl.empty((len(functions), inputs[0].size), inputs[0].dtype)
        for row, function in enumerate(functions):
            result[row] = function(*blocks)
        return result

    return blockwise(rows, *inputs, shape=(len(functions), inputs[0].size), **settings)
