"""A vector times packed weights, as in a language model's decoding. All the time goes into reading the weights."""

import ml_dtypes
import numpy as np

import corelane as cl
import corelane.tile as T


@T.jit
def gemv(x, weights, scales=None, stored=T.int4, group=128, rows=32, depth=1024):
    """`x @ weights.T`. If there are `scales`, each serves `group` weights of a row, as in GPTQ and AWQ."""
    n, k = T.const("n, k")
    x: T.Tensor((1, k), T.bfloat16)
    weights: T.Tensor((n, k), stored)
    scales: T.Tensor((n, k // group), T.bfloat16)
    out = T.empty((1, n), T.bfloat16)

    with T.Kernel(T.ceildiv(n, rows)) as block:
        part, packed = T.alloc_shared((1, depth), T.bfloat16), T.alloc_shared((rows, depth), stored)
        total = T.alloc_fragment((1, rows), T.float32)
        T.clear(total)
        for step in T.Pipelined(T.ceildiv(k, depth), num_stages=4):
            T.copy(x[0, step * depth], part)
            T.copy(weights[block * rows, step * depth], packed)
            if scales is None:
                T.gemm(part, packed, total, transpose_B=True)
            else:
                factors, terms = (
                    T.alloc_shared((rows, depth // group), T.bfloat16),
                    T.alloc_fragment((rows, 256), "float"),
                )
                T.copy(scales[block * rows, step * (depth // group)], factors)
                for i, j in T.Parallel(rows, 256):
                    columns = [start + j for start in range(0, depth, 256)]
                    terms[i, j] = sum(T.float32(packed[i, c]) * part[0, c] * factors[i, c // group] for c in columns)
                T.reduce_sum(terms, total[0, :], clear=False)
        T.copy(total, out[0, block * rows])
    return out


if __name__ == "__main__":
    rng = np.random.default_rng(0)
    x, full = rng.standard_normal((1, 1024)).astype(ml_dtypes.bfloat16), rng.standard_normal((64, 1024))

    weights = cl.Packed(full, cl.mxfp4)
    want = x.astype(float) @ weights.unpack().T
    np.testing.assert_allclose(gemv(x, weights, stored=T.mxfp4).astype(float), want, rtol=1e-2, atol=0.1)

    scales = (abs(full).reshape(64, -1, 128).max(-1) / 7).astype(ml_dtypes.bfloat16)
    spread = scales.astype(float).repeat(128, 1)
    weights = cl.Packed(np.rint(full / spread), cl.int4)
    want = x.astype(float) @ (weights.unpack() * spread).T
    np.testing.assert_allclose(gemv(x, weights, scales).astype(float), want, rtol=1e-2, atol=0.1)
    print(f"{weights.nbytes + scales.nbytes:,} bytes of weights in place of {full.size * 2:,}")
