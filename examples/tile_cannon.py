"""Cannon's product, with no communication in its source: each block only starts its walk over k at another place.

The compiler finds that a block then wants the tiles that its neighbours had one step earlier. So each core reads one
tile of A and one of B, and all the others are shifted to it along its row and its column.
"""

import numpy as np

import corelane.tile as T


@T.jit(mesh="n150", mapping={"rows": [1], "columns": [0], "exchange": True})
def cannon(a, b, tile=32, dtype=T.float32):
    size = T.const("size")
    a: T.Tensor((size, size), dtype)
    b: T.Tensor((size, size), dtype)
    out = T.empty((size, size), dtype)
    steps = T.ceildiv(size, tile)

    with T.Kernel(steps, steps) as (column, row):
        left = T.alloc_shared((tile, tile), dtype)
        top = T.alloc_shared((tile, tile), dtype)
        acc = T.alloc_fragment((tile, tile), T.float32)
        T.clear(acc)
        for step in T.Pipelined(steps, num_stages=2):
            k = (row + column + step) % steps
            T.copy(a[row * tile, k * tile], left)
            T.copy(b[k * tile, column * tile], top)
            T.gemm(left, top, acc)
        T.copy(acc, out[row * tile, column * tile])
    return out


if __name__ == "__main__":
    a, b = np.random.default_rng(0).standard_normal((2, 96, 96), np.float32)
    want = a @ b
    error = np.linalg.norm(cannon(a, b) - want) / np.linalg.norm(want)
    assert error < 5e-3, error
    print(f"Passed: 96 x 96 x 96 matmul on 3 x 3 cores, relative error {error:.1e}")
