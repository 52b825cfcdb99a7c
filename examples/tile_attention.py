"""Flash attention as one tile program: a block of queries walks over the keys with a running softmax."""

import math

import numpy as np

import corelane.tile as T


@T.jit
def attention(q, k, v, causal=True, bm=128, bn=128, dtype=T.float32, stages=2):
    batch, heads, kv_heads, length, dim = T.const("batch, heads, kv_heads, length, dim")
    q: T.Tensor((batch, heads, length, dim), dtype)
    k: T.Tensor((batch, kv_heads, length, dim), dtype)
    v: T.Tensor((batch, kv_heads, length, dim), dtype)
    out = T.empty((batch, heads, length, dim), dtype)
    group = heads // kv_heads  # this many query heads use one head of keys and values
    scale = math.log2(math.e) / math.sqrt(dim)

    with T.Kernel(T.ceildiv(length, bm), heads, batch) as (block, head, item):
        queries = T.alloc_shared((bm, dim), dtype)
        keys = T.alloc_shared((bn, dim), dtype)
        values = T.alloc_shared((bn, dim), dtype)
        scores = T.alloc_fragment((bm, bn), T.float32)
        weights = T.alloc_fragment((bm, bn), dtype)
        acc = T.alloc_fragment((bm, dim), T.float32)
        peak = T.alloc_fragment(bm, T.float32)
        fade = T.alloc_fragment(bm, T.float32)
        total = T.alloc_fragment(bm, T.float32)

        T.copy(q[item, head, block * bm, 0], queries)
        T.clear(acc)
        T.clear(total)
        T.fill(peak, -T.infinity(T.float32))
        end = T.min((block + 1) * bm, length) if causal else length
        for step in T.Pipelined(T.ceildiv(end, bn), num_stages=stages):
            T.copy(k[item, head // group, step * bn, 0], keys)
            T.copy(v[item, head // group, step * bn, 0], values)
            T.gemm(queries, keys, scores, transpose_B=True, clear_accum=True)
            # Only a tile on the diagonal, or past the end, has keys to hide.
            if (step + 1) * bn > (block * bm + 1 if causal else length):
                for i, j in T.Parallel(bm, bn):
                    last = block * bm + i if causal else length - 1
                    scores[i, j] = T.if_then_else(step * bn + j <= last, scores[i, j], -T.infinity(T.float32))
            T.copy(peak, fade)
            T.reduce_max(scores, peak, clear=False)
            for i in T.Parallel(bm):
                fade[i] = T.exp2((fade[i] - peak[i]) * scale)
                total[i] *= fade[i]
            for i, j in T.Parallel(bm, bn):
                scores[i, j] = T.exp2((scores[i, j] - peak[i]) * scale)
            T.reduce_sum(scores, total, clear=False)
            for i, j in T.Parallel(bm, dim):
                acc[i, j] *= fade[i]
            T.copy(scores, weights)
            T.gemm(weights, values, acc)
        for i, j in T.Parallel(bm, dim):
            acc[i, j] /= total[i]
        T.copy(acc, out[item, head, block * bm, 0])
    return out


def reference(q, k, v, causal):
    k, v = (np.repeat(x, q.shape[1] // x.shape[1], axis=1) for x in (k, v))
    scores = q @ k.swapaxes(-1, -2) / math.sqrt(q.shape[-1])
    if causal:
        scores = np.where(np.tri(q.shape[2], dtype=bool), scores, -np.inf)
    weights = np.exp(scores - scores.max(-1, keepdims=True))
    return weights / weights.sum(-1, keepdims=True) @ v


if __name__ == "__main__":
    rng = np.random.default_rng(0)
    q = rng.standard_normal((1, 4, 100, 32), np.float32)
    k, v = rng.standard_normal((2, 1, 2, 100, 32), np.float32)
    for causal in (True, False):
        want = reference(q, k, v, causal)
        error = np.linalg.norm(attention(q, k, v, causal, 32, 32) - want) / np.linalg.norm(want)
        assert error < 5e-3, error
        print(f"Passed: {'causal' if causal else 'full'} attention, 4 heads of 100 x 32, relative error {error:.1e}")
