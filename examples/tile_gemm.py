"""A matrix product as one tile program. The compiler finds that rows of blocks share A's tiles, and columns B's."""

import numpy as np

import corelane.tile as T


@T.jit
def gemm(a, b, bm=128, bn=128, bk=64, dtype=T.float32, stages=3):
    m, n, k = T.const("m, n, k")
    a: T.Tensor((m, k), dtype)
    b: T.Tensor((k, n), dtype)
    out = T.empty((m, n), dtype)

    with T.Kernel(T.ceildiv(n, bn), T.ceildiv(m, bm)) as (column, row):
        left = T.alloc_shared((bm, bk), dtype)
        top = T.alloc_shared((bk, bn), dtype)
        acc = T.alloc_fragment((bm, bn), T.float32)
        T.clear(acc)
        for step in T.Pipelined(T.ceildiv(k, bk), num_stages=stages):
            T.copy(a[row * bm, step * bk], left)
            T.copy(b[step * bk, column * bn], top)
            T.gemm(left, top, acc)
        T.copy(acc, out[row * bm, column * bn])
    return out


if __name__ == "__main__":
    rng = np.random.default_rng(0)
    a, b = rng.standard_normal((200, 96), np.float32), rng.standard_normal((96, 150), np.float32)
    want = a @ b
    error = np.linalg.norm(gemm(a, b, 64, 64, 32) - want) / np.linalg.norm(want)
    assert error < 5e-3, error
    print(f"Passed: 200 x 96 x 150 matmul, relative error {error:.1e}")
