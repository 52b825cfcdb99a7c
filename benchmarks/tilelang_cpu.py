"""The kernels of tile.py on the real TileLang's CPU target. It prints the seconds of one, after checking its result.

    python benchmarks/tilelang_cpu.py gemm M K N | attention | norm

That target takes only `alloc_local` buffers and serial reductions, and uses one thread. g++ gets its best flags.
"""

import math
import sys
import time

import tilelang
import tilelang.language as T
import torch

F32 = "float32"


def compiled(program):
    flags = ["-O3", "-march=native", "-ffast-math"]
    return tilelang.compile(program, target="c", execution_backend="cython", compile_flags=flags)


def gemm(m, k, n, bm=64, bn=64, bk=32):
    @T.prim_func
    def main(a: T.Tensor((m, k), F32), b: T.Tensor((k, n), F32), out: T.Tensor((m, n), F32)):
        with T.Kernel(T.ceildiv(n, bn), T.ceildiv(m, bm)) as (column, row):
            left, top, acc = T.alloc_local((bm, bk), F32), T.alloc_local((bk, bn), F32), T.alloc_local((bm, bn), F32)
            T.clear(acc)
            for step in T.serial(T.ceildiv(k, bk)):
                T.copy(a[row * bm, step * bk], left)
                T.copy(b[step * bk, column * bn], top)
                T.gemm(left, top, acc)
            T.copy(acc, out[row * bm, column * bn])

    a, b = torch.randn(m, k), torch.randn(k, n)
    return main, (a, b), a @ b


def attention(heads=8, length=2048, dim=64, size=64):
    shape, scale = (heads, length, dim), 1 / math.sqrt(dim)

    @T.prim_func
    def main(q: T.Tensor(shape, F32), k: T.Tensor(shape, F32), v: T.Tensor(shape, F32), out: T.Tensor(shape, F32)):
        with T.Kernel(length // size, heads) as (block, head):
            queries, values = T.alloc_local((size, dim), F32), T.alloc_local((size, dim), F32)
            keys, scores = T.alloc_local((dim, size), F32), T.alloc_local((size, size), F32)
            acc, fade = T.alloc_local((size, dim), F32), T.alloc_local((size,), F32)
            peak, total = T.alloc_local((size,), F32), T.alloc_local((size,), F32)
            T.copy(q[head, block * size, 0], queries)
            T.clear(acc)
            T.clear(total)
            T.fill(peak, -1e30)
            for step in T.serial(block + 1):
                for j, d in T.grid(size, dim):
                    keys[d, j] = k[head, step * size + j, d]
                T.copy(v[head, step * size, 0], values)
                for i, j in T.grid(size, size):
                    scores[i, j] = T.if_then_else(step * size + j <= block * size + i, 0.0, -1e30)
                T.gemm(queries, keys, scores)
                for i in T.serial(size):
                    fade[i] = peak[i]
                    for j in T.serial(size):
                        peak[i] = T.max(peak[i], scores[i, j])
                    fade[i] = T.exp((fade[i] - peak[i]) * scale)
                    total[i] *= fade[i]
                    for j in T.serial(size):
                        scores[i, j] = T.exp((scores[i, j] - peak[i]) * scale)
                        total[i] += scores[i, j]
                    for d in T.serial(dim):
                        acc[i, d] *= fade[i]
                T.gemm(scores, values, acc)
            for i, d in T.grid(size, dim):
                out[head, block * size + i, d] = acc[i, d] / total[i]

    q, k, v = torch.randn(3, *shape)
    return main, (q, k, v), torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True)


def norm(m=4096, n=4096):
    @T.prim_func
    def main(x: T.Tensor((m, n), F32), weight: T.Tensor((n,), F32), out: T.Tensor((m, n), F32)):
        with T.Kernel(m) as row:
            total = T.alloc_local((1,), F32)
            total[0] = 0.0
            for j in T.serial(n):
                total[0] += x[row, j] * x[row, j]
            total[0] = 1.0 / T.sqrt(total[0] / n + 1e-6)
            for j in T.serial(n):
                out[row, j] = x[row, j] * total[0] * weight[j]

    x, weight = torch.randn(m, n), torch.randn(n)
    return main, (x, weight), torch.nn.functional.rms_norm(x, (n,), weight, 1e-6)


if __name__ == "__main__":
    program, inputs, want = {"gemm": gemm, "attention": attention, "norm": norm}[sys.argv[1]](*map(int, sys.argv[2:]))
    kernel, out, times = compiled(program), torch.full_like(want, torch.nan), []
    for _ in range(3):
        start = time.perf_counter()
        kernel(*inputs, out)
        times.append(time.perf_counter() - start)
    torch.testing.assert_close(out, want, rtol=1e-3, atol=2e-3)
    print(min(times))
