"""SUMMA on a Sunmmio mesh, where each core has its own DRAM: written by hand, and derived from a plain matmul."""

import numpy as np

import corelane.tile as T

BLOCKED = T.placement.full_shard(0, 1)


def by_hand(m, n, k, bm, bn, bk, dtype="float32"):
    """Each tile's owner broadcasts it: those of A along its row, and those of B down its column."""

    @T.prim_func
    def summa(
        A: T.MeshTensor((m, k), BLOCKED, dtype),
        B: T.MeshTensor((k, n), BLOCKED, dtype),
        C: T.MeshTensor((m, n), BLOCKED, dtype),
    ):
        with T.Kernel() as core:
            row, column = core // T.mesh_ncols(), core % T.mesh_ncols()
            left = T.alloc_shared((bm, bk), dtype)
            top = T.alloc_shared((bk, bn), dtype)
            acc = T.alloc_shared((bm, bn), "float32")
            wide, high = A.local_shape[1], B.local_shape[0]
            # A step must not cross the edge of a shard, in either tensor.
            assert wide == high or wide % bk == high % bk == 0
            steps = T.ceildiv(wide, bk), T.ceildiv(high, bk)
            for i, j in T.grid(T.ceildiv(C.local_shape[0], bm), T.ceildiv(C.local_shape[1], bn)):
                T.clear(acc)
                for step in T.Pipelined(min(steps[0] * T.mesh_ncols(), steps[1] * T.mesh_nrows()), num_stages=2):
                    T.comm.broadcast(A[i * bm, step % steps[0] * bk], left, (row, step // steps[0]), "h")
                    T.comm.broadcast(B[step % steps[1] * bk, j * bn], top, (step // steps[1], column), "v")
                    T.gemm(left, top, acc)
                T.copy(acc, C[i * bm, j * bn])

    return summa


def by_gathering(m, n, k, bm, bn, bk, dtype="float32"):
    """On a square mesh, each step can gather one tile from every core of the row, and of the column."""

    @T.prim_func
    def summa(
        A: T.MeshTensor((m, k), BLOCKED, dtype),
        B: T.MeshTensor((k, n), BLOCKED, dtype),
        C: T.MeshTensor((m, n), BLOCKED, dtype),
    ):
        with T.Kernel():
            left = T.alloc_shared((bm, bk * T.mesh_ncols()), dtype)
            top = T.alloc_shared((bk * T.mesh_nrows(), bn), dtype)
            acc = T.alloc_shared((bm, bn), "float32")
            for i, j in T.grid(T.ceildiv(C.local_shape[0], bm), T.ceildiv(C.local_shape[1], bn)):
                T.clear(acc)
                for step in T.Pipelined(T.ceildiv(A.local_shape[1], bk), num_stages=2):
                    rows, depth, columns = (
                        slice(at * size, (at + 1) * size) for at, size in ((i, bm), (step, bk), (j, bn))
                    )
                    T.comm.all_gather(A[rows, depth], left, "horizontal", axis=-1)
                    T.comm.all_gather(B[depth, columns], top, "vertical", axis=0)
                    T.gemm(left, top, acc)
                T.copy(acc, C[i * bm, j * bn])

    return summa


def plain(m, n, k, bm, bn, bk, dtype="float32"):
    """It says nothing of cores. With a placement for each tensor, the compiler derives the same broadcasts."""

    @T.prim_func
    def matmul(A: T.Tensor((m, k), dtype), B: T.Tensor((k, n), dtype), C: T.Tensor((m, n), dtype)):
        with T.Kernel(T.ceildiv(n, bn), T.ceildiv(m, bm)) as (j, i):
            left = T.alloc_shared((bm, bk), dtype)
            top = T.alloc_shared((bk, bn), dtype)
            acc = T.alloc_fragment((bm, bn), "float32")
            T.clear(acc)
            for step in T.Pipelined(T.ceildiv(k, bk), num_stages=2):
                T.copy(A[i * bm, step * bk], left)
                T.copy(B[step * bk, j * bn], top)
                T.gemm(left, top, acc)
            T.copy(acc, C[i * bm, j * bn])

    return matmul


if __name__ == "__main__":
    sizes, rng = (256, 128, 256, 32, 32, 32), np.random.default_rng(0)
    a, b = rng.standard_normal((256, 256), np.float32), rng.standard_normal((256, 128), np.float32)
    # Only Wormhole reads `fidelity`. Without it, products there would be TF32.
    settings = {"out_idx": 2, "target": "sunmmio", "fidelity": "float32"}
    kernels = {
        "hand-written": T.compile(by_hand(*sizes), **settings),
        "gathering": T.compile(by_gathering(*sizes), **settings),
        "derived": T.compile(plain(*sizes), **settings, placements=dict.fromkeys("ABC", BLOCKED)),
    }
    for name, kernel in kernels.items():
        np.testing.assert_allclose(kernel(a, b), a @ b, rtol=1e-3, atol=1e-3)
        print(f"Passed: {name} SUMMA on 4 x 4 cores")
