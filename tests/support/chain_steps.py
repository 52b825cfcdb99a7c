"""Launches of several kinds from one matrix to another, as plain functions for a tile program, and the same in NumPy.

Each result is wrapped into 0 to 15, so a chain of any length is exact in every type.
"""

import numpy as np

import corelane.tile as T
from corelane import ops


def wrapped(value):
    return value - 16 * T.floor(value * 0.0625)


def tiles(dst, tile):
    return T.ceildiv(dst.shape[1], tile[1]), T.ceildiv(dst.shape[0], tile[0])


def fresh(like):
    return T.alloc_global(like.shape, "float32")


def shift(src, other, dst, tile, by):
    with T.Kernel(*tiles(dst, tile)) as (bx, row):
        a, b = T.alloc_shared(tile, "float32"), T.alloc_shared(tile, "float32")
        c = T.alloc_fragment(tile, "float32")
        T.copy(src[row * tile[0] + by[0], bx * tile[1] + by[1]], a)
        T.copy(other[row * tile[0], bx * tile[1]], b)
        for i, j in T.Parallel(*tile):
            c[i, j] = wrapped(3 * a[i, j] + b[i, j] + 1)
        T.copy(c, dst[row * tile[0], bx * tile[1]])


def move(src, dst, tile):
    with T.Kernel(*tiles(dst, tile)) as (bx, by):
        a = T.alloc_shared(tile, "float32")
        T.copy(src[by * tile[0], bx * tile[1]], a)
        T.copy(a, dst[by * tile[0], bx * tile[1]])


def turn(src, dst, tile):
    with T.Kernel(*tiles(dst, tile)) as (bx, by):
        a, c = T.alloc_shared(tile[::-1], "float32"), T.alloc_fragment(tile, "float32")
        T.copy(src[bx * tile[1], by * tile[0]], a)
        T.transpose(a, c)
        T.copy(c, dst[by * tile[0], bx * tile[1]])


def multiply(src, w, layer, dst, tile, depth):
    with T.Kernel(*tiles(dst, tile)) as (bx, by):
        a, b = T.alloc_shared((tile[0], depth), "float32"), T.alloc_shared((depth, tile[1]), "float32")
        c = T.alloc_fragment(tile, "float32")
        T.clear(c)
        for k in T.Pipelined(T.ceildiv(src.shape[1], depth), num_stages=2):
            T.copy(src[by * tile[0], k * depth], a)
            T.copy(w[layer, k * depth, bx * tile[1]], b)
            T.gemm(a, b, c)
        for i, j in T.Parallel(*tile):
            c[i, j] = wrapped(c[i, j])
        T.copy(c, dst[by * tile[0], bx * tile[1]])


def project(src, w, layer, dst, tile):
    product = ops.linear(src, w[layer], residual=src)
    shift(product, product, dst, tile, (0, 0))


def gather(src, table, dst, tile):
    with T.Kernel(*tiles(dst, tile)) as (bx, by):
        for i, j in T.Parallel(*tile):
            dst[by * tile[0] + i, bx * tile[1] + j] = src[table[by * tile[0] + i], bx * tile[1] + j]


def patch(src, dst, tile):
    """The compute program decides, and so writes the tensor itself."""
    with T.Kernel(*tiles(dst, tile)) as (bx, by):
        for i, j in T.Parallel(*tile):
            if src[by * tile[0] + i, bx * tile[1] + j] > 7:
                dst[by * tile[0] + i, bx * tile[1] + j] = 2


def raise_top(src, dst, tile):
    with T.Kernel(*tiles(dst, tile)) as (bx, by):
        for i, j in T.Parallel(*tile):
            T.atomic_max(dst[0, bx * tile[1] + j], T.max(src[by * tile[0] + i, bx * tile[1] + j], 0))


STEPS = {f.__name__: f for f in (fresh, shift, move, turn, multiply, project, gather, patch, raise_top)}


def _window(array, shape, by=(0, 0)):
    rows, columns = (np.arange(size) + start for size, start in zip(shape, by, strict=True))
    inside = ((rows >= 0) & (rows < array.shape[0]))[:, None] & (columns >= 0) & (columns < array.shape[1])
    return np.where(inside, array[np.ix_(rows % array.shape[0], columns % array.shape[1])], 0)


def _gathered(src, table):
    return np.where(((table >= 0) & (table < len(src)))[:, None], src[table % len(src)], 0)


MODELS = {
    "fresh": lambda like: np.full(like.shape, np.nan, np.float32),
    "shift": lambda src, other, dst, tile, by: np.copyto(dst, (3 * _window(src, dst.shape, by) + other + 1) % 16),
    "move": lambda src, dst, tile: np.copyto(dst, src),
    "turn": lambda src, dst, tile: np.copyto(dst, _window(src.T, dst.shape)),
    "multiply": lambda src, w, layer, dst, tile, depth: np.copyto(dst, src @ w[layer] % 16),
    "project": lambda src, w, layer, dst, tile: np.copyto(dst, (4 * (src @ w[layer].T + src) + 1) % 16),
    "gather": lambda src, table, dst, tile: np.copyto(dst, _gathered(src, table)),
    "patch": lambda src, dst, tile: np.copyto(dst, 2, where=src > 7),
    "raise_top": lambda src, dst, tile: np.copyto(dst[0], np.maximum(dst[0], src.max(0).clip(0))),
}
