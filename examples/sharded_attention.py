"""Attention on a Sunmmio mesh. The sequence is spread over the cores, which broadcast their keys in turn."""

import math

import numpy as np

import corelane.tile as T


def attention(heads, length, dim, bm=32, bn=32, causal=True):
    Sequence = T.MeshTensor((heads, length, dim), T.placement.mesh_as_line(1))

    @T.prim_func
    def attend(Q: Sequence, K: Sequence, V: Sequence, Out: Sequence):
        with T.Kernel() as core:
            share = Q.local_shape[1]
            queries, acc = T.alloc_shared((bm, dim), "float32"), T.alloc_shared((bm, dim), "float32")
            keys = T.alloc_shared((bn, dim), "float32")
            values = T.alloc_shared((bn, dim), "float32")
            scores = T.alloc_shared((bm, bn), "float32")
            peak, fade, total = (T.alloc_shared(bm, "float32") for _ in range(3))
            for head, block in T.grid(heads, T.ceildiv(share, bm)):
                T.copy(Q[head, block * bm, 0], queries)
                T.clear(acc)
                T.clear(total)
                T.fill(peak, -T.infinity("float32"))
                for owner, step in T.grid(T.mesh_ncores(), T.ceildiv(share, bn)):
                    T.comm.broadcast(K[head, step * bn, 0], keys, owner)
                    T.comm.broadcast(V[head, step * bn, 0], values, owner)
                    if owner <= core or not causal:
                        T.gemm(queries, keys, scores, transpose_B=True, clear_accum=True)
                        for i, j in T.Tiles(scores, parallel=True):
                            real = step * bn + j < K.get_local_extent(owner)[1]
                            earlier = owner < core or step * bn + j <= block * bm + i or not causal
                            score = scores[i, j] / math.sqrt(dim)
                            scores[i, j] = T.if_then_else(real and earlier, score, -T.infinity("float32"))
                        T.copy(peak, fade)
                        T.reduce_max(scores, peak, clear=False)
                        for i in T.Tiles(peak, parallel=True):
                            fade[i] = T.exp(fade[i] - peak[i])
                            total[i] *= fade[i]
                        for i, j in T.Tiles(scores, parallel=True):
                            scores[i, j] = T.exp(scores[i, j] - peak[i])
                        T.reduce_sum(scores, total, clear=False)
                        for i, j in T.Tiles(acc, parallel=True):
                            acc[i, j] *= fade[i]
                        T.gemm(scores, values, acc)
                for i, j in T.Tiles(acc, parallel=True):
                    acc[i, j] /= total[i]
                T.copy(acc, Out[head, block * bm, 0])

    return attend


if __name__ == "__main__":
    q, k, v = np.random.default_rng(0).standard_normal((3, 1, 300, 32), np.float32)
    weights = np.exp(q @ k.swapaxes(1, 2) / math.sqrt(32)) * np.tri(300)
    # Only Wormhole reads `fidelity`. Without it, products there would be TF32.
    out = T.compile(attention(1, 300, 32), out_idx=3, target="sunmmio", fidelity="float32")(q, k, v)
    np.testing.assert_allclose(out, weights / weights.sum(2, keepdims=True) @ v, rtol=1e-3, atol=1e-4)
    print("Passed: causal attention over 300 positions on 4 x 4 cores")
