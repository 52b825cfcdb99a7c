"""The Gram matrix of a tall matrix: one block, with one long loop, and no communication in its source.

The compiler finds that the loop only accumulates, shares its iterations out among the cores, and adds their partial
results up a tree. It also sees that both operands are the same tile, and reads that once.
"""

import numpy as np

import corelane.tile as T


@T.jit(mesh="n150")
def gram(x, rows=32, dtype=T.float32):
    length, width = T.const("length, width")
    x: T.Tensor((length, width), dtype)
    out = T.empty((width, width), T.float32)

    with T.Kernel(1):
        left = T.alloc_shared((rows, width), dtype)
        top = T.alloc_shared((rows, width), dtype)
        acc = T.alloc_fragment((width, width), T.float32)
        T.clear(acc)
        for step in T.Pipelined(T.ceildiv(length, rows), num_stages=2):
            T.copy(x[step * rows, 0], left)
            T.copy(x[step * rows, 0], top)
            T.gemm(left, top, acc, transpose_A=True)
        T.copy(acc, out)
    return out


if __name__ == "__main__":
    x = np.random.default_rng(0).standard_normal((500, 32), np.float32)
    want = x.T @ x
    error = np.linalg.norm(gram(x) - want) / np.linalg.norm(want)
    assert error < 5e-3, error
    print(f"Passed: the Gram matrix of 500 x 32, relative error {error:.1e}")
