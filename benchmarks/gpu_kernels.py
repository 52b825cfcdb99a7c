"""The tile programs that the GPU benchmarks need besides the examples."""

import math

import corelane.tile as T


@T.jit
def linear_gelu(x, weight, bias, bm=128, bn=256, bk=64, dtype=T.bfloat16):
    m, n, k = T.const("m, n, k")
    x: T.Tensor((m, k), dtype)
    weight: T.Tensor((n, k), dtype)
    bias: T.Tensor((n,), dtype)
    out = T.empty((m, n), dtype)

    with T.Kernel(T.ceildiv(n, bn), T.ceildiv(m, bm)) as (column, row):
        left, right = T.alloc_shared((bm, bk), dtype), T.alloc_shared((bn, bk), dtype)
        acc = T.alloc_fragment((bm, bn), T.float32)
        T.clear(acc)
        for step in T.Pipelined(T.ceildiv(k, bk), num_stages=3):
            T.copy(x[row * bm, step * bk], left)
            T.copy(weight[column * bn, step * bk], right)
            T.gemm(left, right, acc, transpose_B=True)
        for i, j in T.Parallel(bm, bn):
            value = acc[i, j] + bias[column * bn + j]
            acc[i, j] = 0.5 * value * (1 + T.erf(value * math.sqrt(0.5)))
        T.copy(acc, out[row * bm, column * bn])
    return out


@T.jit
def softmax(x, rows=4, dtype=T.bfloat16):
    m, n = T.const("m, n")
    x: T.Tensor((m, n), dtype)
    out = T.empty((m, n), dtype)

    with T.Kernel(T.ceildiv(m, rows)) as block:
        work = T.alloc_fragment((rows, n), T.float32)
        peak, total = T.alloc_fragment(rows, T.float32), T.alloc_fragment(rows, T.float32)
        T.copy(x[block * rows, 0], work)
        T.reduce_max(work, peak)
        for i, j in T.Parallel(rows, n):
            work[i, j] = T.exp(work[i, j] - peak[i])
        T.reduce_sum(work, total)
        for i in T.Parallel(rows):
            total[i] = 1 / total[i]
        for i, j in T.Parallel(rows, n):
            out[block * rows + i, j] = work[i, j] * total[i]
    return out


@T.jit
def multiply_add(a, b, c, bm=16, bn=256, dtype=T.bfloat16):
    m, n = T.const("m, n")
    a: T.Tensor((m, n), dtype)
    b: T.Tensor((m, n), dtype)
    c: T.Tensor((m, n), dtype)
    out = T.empty((m, n), dtype)

    with T.Kernel(T.ceildiv(n, bn), T.ceildiv(m, bm)) as (x, y):
        for i, j in T.Parallel(bm, bn):
            row, column = y * bm + i, x * bn + j
            out[row, column] = a[row, column] * b[row, column] + c[row, column]
    return out


def multiply_add_into(m, n, bm=16, bn=256):
    matrix = T.Tensor((m, n), T.bfloat16)

    @T.prim_func
    def kernel(a: matrix, b: matrix, c: matrix, out: matrix):
        with T.Kernel(T.ceildiv(n, bn), T.ceildiv(m, bm)) as (x, y):
            for i, j in T.Parallel(bm, bn):
                row, column = y * bm + i, x * bn + j
                out[row, column] = a[row, column] * b[row, column] + c[row, column]

    return kernel


@T.jit
def scale(x, factor: T.float32, out):
    m, n = T.const("m, n")
    x: T.Tensor((m, n), T.bfloat16)
    out: T.Tensor((m, n), T.bfloat16)
    with T.Kernel(m) as row:
        for j in T.Parallel(n):
            out[row, j] = x[row, j] * factor
