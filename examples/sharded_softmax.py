"""Softmax on a Sunmmio mesh, with each row spread over a row of cores, in the tile and the explicit language."""

import math

import numpy as np

import corelane as cl
import corelane.tile as T

BLOCKED = cl.placement.full_shard(0, 1)


def tiled(m, n, rows=8):
    @T.prim_func
    def softmax(X: T.MeshTensor((m, n), BLOCKED), Y: T.MeshTensor((m, n), BLOCKED)):
        with T.Kernel():
            height, width = X.local_shape
            x = T.alloc_shared((rows, width), "float32")
            own, combined = T.alloc_shared(rows, "float32"), T.alloc_shared(rows, "float32")
            for block in T.serial(T.ceildiv(height, rows)):
                T.copy(X[block * rows, 0], x)
                for i, j in T.Tiles(x, parallel=True):  # the last cores' shards end in padding
                    x[i, j] = T.if_then_else(j < X.get_local_extent()[1], x[i, j], -T.infinity("float32"))
                T.reduce_max(x, own)
                T.comm.all_reduce(own, combined, "max", "horizontal")
                for i, j in T.Tiles(x, parallel=True):
                    x[i, j] = T.exp(x[i, j] - combined[i])
                T.reduce_sum(x, own)
                T.comm.all_reduce(own, combined, "sum", "horizontal")
                for i, j in T.Tiles(x, parallel=True):
                    x[i, j] /= combined[i]
                T.copy(x, Y[block * rows, 0])

    return softmax


@cl.kernel(grid=(4, 4), mesh="sunmmio")
def explicit(x: cl.Tensor(placement=BLOCKED), y: cl.Tensor(placement=BLOCKED), rows=8):
    shape, blocks = (rows, x.shape[1]), cl.cdiv(x.shape[0], rows)
    loaded, done = cl.CircularBuffer(shape, x.dtype), cl.CircularBuffer(shape, y.dtype)
    peak, total = cl.AllReduce("max", rows, cl.float32, "row"), cl.AllReduce("add", rows, cl.float32, "row")

    @cl.datamovement
    def read():
        for block in range(blocks):
            with loaded.reserve() as slot:
                cl.copy(x.block(block, 0), slot).wait()

    @cl.compute
    def normalize():
        for _ in range(blocks):
            with loaded.wait() as slot:
                values = cl.where(cl.iota(shape) < x.extent[1], slot, -math.inf)
            powers = cl.math.exp(values - peak(values.max(1))[:, None])
            with done.reserve() as result:
                result.store(powers / total(powers.sum(1))[:, None])

    @cl.datamovement
    def write():
        for block in range(blocks):
            peak.exchange()
            total.exchange()
            with done.wait() as result:
                cl.copy(result, y.block(block, 0)).wait()


if __name__ == "__main__":
    x = np.random.default_rng(0).standard_normal((70, 101), np.float32)
    want = np.exp(x) / np.exp(x).sum(1, keepdims=True)
    for name, kernel in {"tile": T.compile(tiled(*x.shape), target="sunmmio"), "explicit": explicit}.items():
        y = np.full_like(x, np.nan)
        kernel(x, y)
        np.testing.assert_allclose(y, want, rtol=1e-4)
        print(f"Passed: 70 x 101 softmax on 4 x 4 cores, in the {name} language")
