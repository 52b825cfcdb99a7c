"""A vector times packed weights, as in a language model's decoding. All the time goes into reading the weights."""

import ml_dtypes
import numpy as np

import corelane as cl
import corelane.tile as T


@T.jit
def gemv(x, weights, stored=T.int4, rows=32, depth=2048):
    """`x @ weights.T`, for one row of `x` or a few."""
    m, n, k = T.const("m, n, k")
    x: T.Tensor((m, k), T.bfloat16)
    weights: T.Tensor((n, k), stored)
    out = T.empty((m, n), T.bfloat16)

    with T.Kernel(T.ceildiv(n, rows)) as block:
        part, packed = T.alloc_shared((m, depth), T.bfloat16), T.alloc_shared((rows, depth), stored)
        total = T.alloc_fragment((m, rows), T.float32)
        T.clear(total)
        for step in T.Pipelined(T.ceildiv(k, depth), num_stages=2):
            T.copy(x[0, step * depth], part)
            T.copy(weights[block * rows, step * depth], packed)
            T.gemm(part, packed, total, transpose_B=True)
        T.copy(total, out[0, block * rows])
    return out


@T.jit
def scaled_gemv(x, weights, scales, group=128, rows=32, depth=2048):
    """Integer weights with a scale of any value for each `group` in a row, as GPTQ and AWQ make them."""
    n, k = T.const("n, k")
    x: T.Tensor((k,), T.bfloat16)
    weights: T.Tensor((n, k), T.int4)
    scales: T.Tensor((n, k // group), T.bfloat16)
    out = T.empty((n,), T.bfloat16)

    with T.Kernel(T.ceildiv(n, rows)) as block:
        part, packed = T.alloc_shared(depth, T.bfloat16), T.alloc_shared((rows, depth), T.int4)
        factors = T.alloc_shared((rows, depth // group), T.bfloat16)
        sums, total = T.alloc_fragment((rows, 256), T.float32), T.alloc_fragment(rows, T.float32)
        T.clear(sums)
        for step in T.Pipelined(T.ceildiv(k, depth), num_stages=2):
            T.copy(x[step * depth], part)
            T.copy(weights[block * rows, step * depth], packed)
            T.copy(scales[block * rows, step * (depth // group)], factors)
            for i, j in T.Parallel(rows, 256):
                columns = [start + j for start in range(0, depth, 256)]
                sums[i, j] += sum(T.float32(packed[i, c]) * part[c] * factors[i, c // group] for c in columns)
        T.reduce_sum(sums, total)
        T.copy(total, out[block * rows])
    return out


if __name__ == "__main__":
    rng = np.random.default_rng(0)
    x, full = rng.standard_normal((1, 2048)).astype(ml_dtypes.bfloat16), rng.standard_normal((64, 2048))

    weights = cl.Packed(full, cl.mxfp4)
    want = x.astype(float) @ weights.unpack().T
    np.testing.assert_allclose(gemv(x, weights, T.mxfp4).astype(float), want, rtol=1e-2, atol=0.1)

    scales = (abs(full).reshape(64, -1, 128).max(-1) / 7).astype(ml_dtypes.bfloat16)
    spread = scales.astype(float).repeat(128, 1)
    weights = cl.Packed(np.rint(full / spread), cl.int4)
    want = x.astype(float) @ (weights.unpack() * spread).T
    np.testing.assert_allclose(scaled_gemv(x[0], weights, scales).astype(float), want[0], rtol=1e-2, atol=0.1)
    print(f"Passed: {weights.nbytes + scales.nbytes:,} bytes of weights in place of {full.size * 2:,}")
