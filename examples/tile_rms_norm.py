"""RMS norm as one tile program. The number of rows is dynamic, so one compiled kernel serves every batch."""

import numpy as np

import corelane.tile as T


@T.jit
def rms_norm(x, weight, rows=4, eps=1e-6, dtype=T.float32):
    m, n = T.dynamic("m"), T.const("n")
    x: T.Tensor((m, n), dtype)
    weight: T.Tensor((n,), dtype)
    out = T.empty((m, n), dtype)

    with T.Kernel(T.ceildiv(m, rows)) as block:
        tile = T.alloc_shared((rows, n), dtype)
        gain = T.alloc_shared((n,), dtype)
        work = T.alloc_fragment((rows, n), T.float32)
        scale = T.alloc_fragment((rows,), T.float32)
        T.copy(x[block * rows, 0], tile)
        T.copy(weight, gain)
        for i, j in T.Parallel(rows, n):
            work[i, j] = T.float32(tile[i, j]) * tile[i, j]
        T.reduce_sum(work, scale)
        for i in T.Parallel(rows):
            scale[i] = T.rsqrt(scale[i] / n + eps)
        for i, j in T.Parallel(rows, n):
            work[i, j] = tile[i, j] * scale[i] * gain[j]
        T.copy(work, out[block * rows, 0])
    return out


if __name__ == "__main__":
    rng = np.random.default_rng(0)
    weight = rng.standard_normal(256, np.float32)
    for m in (70, 33):
        x = rng.standard_normal((m, 256), np.float32)
        want = x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6) * weight
        error = np.linalg.norm(rms_norm(x, weight, 32) - want) / np.linalg.norm(want)
        assert error < 5e-3, error
        print(f"Passed: RMS norm of {m} x 256, relative error {error:.1e}")
