"""Tile programs of different kinds, none with any communication in it, for benchmarks/mapping.py."""

import corelane.tile as T

HALF = T.bfloat16


def product(m, n, k, bm, bn, bk, batch=1, dtype=HALF):
    @T.prim_func
    def product(
        a: T.Tensor((batch, m, k), dtype), b: T.Tensor((batch, k, n), dtype), out: T.Tensor((batch, m, n), dtype)
    ):
        with T.Kernel(T.ceildiv(n, bn), T.ceildiv(m, bm), batch) as (column, row, item):
            left, top = T.alloc_shared((bm, bk), dtype), T.alloc_shared((bk, bn), dtype)
            acc = T.alloc_fragment((bm, bn), T.float32)
            T.clear(acc)
            for step in T.Pipelined(T.ceildiv(k, bk), num_stages=2):
                T.copy(a[item, row * bm, step * bk], left)
                T.copy(b[item, step * bk, column * bn], top)
                T.gemm(left, top, acc)
            T.copy(acc, out[item, row * bm, column * bn])

    return product


def decode(heads, dim, length, chunk):
    """The query heads of one token attend to one head of keys and values."""
    rows, cache = T.Tensor((heads, dim), HALF), T.Tensor((length, dim), HALF)

    @T.prim_func
    def decode(q: rows, k: cache, v: cache, out: rows):
        with T.Kernel(1):
            queries = T.alloc_shared((heads, dim), HALF)
            keys = T.alloc_shared((chunk, dim), HALF)
            values = T.alloc_shared((chunk, dim), HALF)
            scores, weights = T.alloc_fragment((heads, chunk), T.float32), T.alloc_fragment((heads, chunk), HALF)
            acc = T.alloc_fragment((heads, dim), T.float32)
            peak, fade, total = (T.alloc_fragment(heads, T.float32) for _ in range(3))
            T.copy(q, queries)
            T.clear(acc)
            T.clear(total)
            T.fill(peak, -T.infinity(T.float32))
            for step in T.Pipelined(length // chunk, num_stages=2):
                T.copy(k[step * chunk, 0], keys)
                T.copy(v[step * chunk, 0], values)
                T.gemm(queries, keys, scores, transpose_B=True, clear_accum=True)
                T.copy(peak, fade)
                T.reduce_max(scores, peak, clear=False)
                for i in T.Parallel(heads):
                    fade[i] = T.exp((fade[i] - peak[i]) * dim**-0.5)
                    total[i] *= fade[i]
                for i, j in T.Parallel(heads, chunk):
                    scores[i, j] = T.exp((scores[i, j] - peak[i]) * dim**-0.5)
                T.reduce_sum(scores, total, clear=False)
                for i, j in T.Parallel(heads, dim):
                    acc[i, j] *= fade[i]
                T.copy(scores, weights)
                T.gemm(weights, values, acc)
            for i, j in T.Parallel(heads, dim):
                acc[i, j] /= total[i]
            T.copy(acc, out)

    return decode


def convolution(height, width, channels, filters, run):
    """3 x 3, channels last, with a ReLU. A block is a `run` of pixels in one row, and loads a tile for each tap."""

    @T.prim_func
    def convolution(
        x: T.Tensor((height, width, channels), HALF),
        w: T.Tensor((3, 3, channels, filters), HALF),
        out: T.Tensor((height, width, filters), HALF),
    ):
        with T.Kernel(T.ceildiv(width, run), height) as (piece, row):
            pixels, weights = T.alloc_shared((run, channels), HALF), T.alloc_shared((channels, filters), HALF)
            acc = T.alloc_fragment((run, filters), T.float32)
            T.clear(acc)
            for down in T.serial(3):
                for across in T.serial(3):
                    T.copy(x[row + down - 1, piece * run + across - 1, 0], pixels)
                    T.copy(w[down, across, 0, 0], weights)
                    T.gemm(pixels, weights, acc)
            for i, j in T.Parallel(run, filters):
                acc[i, j] = T.max(acc[i, j], 0)
            T.copy(acc, out[row, piece * run, 0])

    return convolution


def stencil(size, tile, reach=1):
    """A cross, written element by element."""
    plate = T.Tensor((size, size), T.float32)

    @T.prim_func
    def stencil(u: plate, out: plate):
        with T.Kernel(T.ceildiv(size, tile), T.ceildiv(size, tile)) as (column, row):
            for i, j in T.Parallel(tile, tile):
                y, x = row * tile + i, column * tile + j
                out[y, x] = u[y, x] + 0.2 * (u[y - reach, x] + u[y + reach, x] + u[y, x - reach] + u[y, x + reach])

    return stencil


def scaled_sum(height, width, tile):
    matrix = T.Tensor((height, width), HALF)

    @T.prim_func
    def scaled_sum(x: matrix, y: matrix, gain: T.Tensor((width,), HALF), out: matrix):
        with T.Kernel(width // tile, height // tile) as (column, row):
            for i, j in T.Parallel(tile, tile):
                r, c = row * tile + i, column * tile + j
                out[r, c] = x[r, c] * gain[c] + y[r, c]

    return scaled_sum


def transpose(height, width, tile):
    @T.prim_func
    def transpose(x: T.Tensor((height, width), HALF), out: T.Tensor((width, height), HALF)):
        with T.Kernel(width // tile, height // tile) as (column, row):
            for i, j in T.Parallel(tile, tile):
                out[column * tile + j, row * tile + i] = x[row * tile + i, column * tile + j]

    return transpose


def column_sums(height, width, tile):
    @T.prim_func
    def column_sums(x: T.Tensor((height, width), T.float32), out: T.Tensor((width,), T.float32)):
        with T.Kernel(width // tile) as column:
            part, total = T.alloc_shared((tile, tile), T.float32), T.alloc_fragment(tile, T.float32)
            T.clear(total)
            for step in T.Pipelined(height // tile, num_stages=2):
                T.copy(x[step * tile, column * tile], part)
                T.reduce_sum(part, total, dim=0, clear=False)
            T.copy(total, out[column * tile])

    return column_sums


def two_pass_norm(height, width, rows, tile):
    """It reads its rows once for their norms, and again to scale them."""
    matrix = T.Tensor((height, width), HALF)

    @T.prim_func
    def two_pass_norm(x: matrix, out: matrix):
        with T.Kernel(height // rows) as block:
            part, squares = T.alloc_shared((rows, tile), HALF), T.alloc_fragment((rows, tile), T.float32)
            scaled, total = T.alloc_fragment((rows, tile), HALF), T.alloc_fragment(rows, T.float32)
            T.clear(squares)
            for step in T.Pipelined(width // tile, num_stages=2):
                T.copy(x[block * rows, step * tile], part)
                for i, j in T.Parallel(rows, tile):
                    squares[i, j] += part[i, j] * part[i, j]
            T.reduce_sum(squares, total)
            for i in T.Parallel(rows):
                total[i] = T.rsqrt(total[i] / width)
            for step in T.Pipelined(width // tile, num_stages=2):
                T.copy(x[block * rows, step * tile], part)
                for i, j in T.Parallel(rows, tile):
                    scaled[i, j] = part[i, j] * total[i]
                T.copy(scaled, out[block * rows, step * tile])

    return two_pass_norm


def gated_products(m, n, k, tile):
    """Two products with the same left operand, as in a gated feed-forward layer."""
    weights = T.Tensor((k, n), HALF)

    @T.prim_func
    def gated_products(x: T.Tensor((m, k), HALF), gate: weights, up: weights, out: T.Tensor((m, n), HALF)):
        with T.Kernel(n // tile, m // tile) as (column, row):
            left, first, second = (T.alloc_shared((tile, tile), HALF) for _ in range(3))
            gates, values = (T.alloc_fragment((tile, tile), T.float32) for _ in range(2))
            T.clear(gates)
            T.clear(values)
            for step in T.Pipelined(k // tile, num_stages=2):
                T.copy(x[row * tile, step * tile], left)
                T.copy(gate[step * tile, column * tile], first)
                T.copy(up[step * tile, column * tile], second)
                T.gemm(left, first, gates)
                T.gemm(left, second, values)
            for i, j in T.Parallel(tile, tile):
                values[i, j] *= T.max(gates[i, j], 0)
            T.copy(values, out[row * tile, column * tile])

    return gated_products


def row_maxima(height, width, rows, tile):
    @T.prim_func
    def row_maxima(x: T.Tensor((height, width), HALF), out: T.Tensor((height,), T.float32)):
        with T.Kernel(height // rows) as block:
            part, peak = T.alloc_shared((rows, tile), HALF), T.alloc_fragment(rows, T.float32)
            T.fill(peak, -T.infinity(T.float32))
            for step in T.Pipelined(width // tile, num_stages=2):
                T.copy(x[block * rows, step * tile], part)
                T.reduce_max(part, peak, clear=False)
            T.copy(peak, out[block * rows])

    return row_maxima


def outer_sum(height, width, tile):
    @T.prim_func
    def outer_sum(x: T.Tensor((height,), HALF), y: T.Tensor((width,), HALF), out: T.Tensor((height, width), HALF)):
        with T.Kernel(width // tile, height // tile) as (column, row):
            for i, j in T.Parallel(tile, tile):
                out[row * tile + i, column * tile + j] = x[row * tile + i] + y[column * tile + j]

    return outer_sum


def triangular_product(m, n, tile):
    """It skips the tiles of `a` above the diagonal."""

    @T.prim_func
    def triangular_product(a: T.Tensor((m, m), HALF), b: T.Tensor((m, n), HALF), out: T.Tensor((m, n), HALF)):
        with T.Kernel(n // tile, m // tile) as (column, row):
            left, top = (T.alloc_shared((tile, tile), HALF) for _ in range(2))
            acc = T.alloc_fragment((tile, tile), T.float32)
            T.clear(acc)
            for step in T.Pipelined(row + 1, num_stages=2):
                T.copy(a[row * tile, step * tile], left)
                T.copy(b[step * tile, column * tile], top)
                T.gemm(left, top, acc)
            T.copy(acc, out[row * tile, column * tile])

    return triangular_product
