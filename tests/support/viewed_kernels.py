"""Kernels for the viewer's tests: sound, deadlocked, racing, and with names that look like markup."""

import json
import re

import numpy as np

import corelane as cl
import corelane.tile as T
from corelane import ops
from examples.matmul import matmul
from examples.summa import by_hand
from examples.tile_attention import attention

MARKUP = '</script><img src=x onerror="window.broken=1"> <!-- \'" & \\'


def product(grid=(2, 2), mesh="generic", size=256, block=64):
    a, b, out = (np.zeros((size, size), np.float32) for _ in range(3))
    return cl.view(matmul.using(grid=grid, mesh=mesh), a, b, out, block, block, block)


def summa():
    kernel = T.compile(by_hand(256, 128, 256, 32, 32, 32), out_idx=2, target="sunmmio")
    return cl.view(kernel, np.zeros((256, 256), np.float32), np.zeros((256, 128), np.float32))


def attended(causal=True, huge=False):
    """With `huge`, the score of query 70 and key 40 overflows, in the second head."""
    q, k, v = np.random.default_rng(0).standard_normal((3, 1, 2, 96, 32), np.float32)
    if huge:
        q[0, 1, 70] = k[0, 1, 40] = 1e30
    return cl.view(T.jit(attention.func, mesh="p150"), q, k, v, causal, 32, 32)


@cl.kernel(grid=(2, 3))
def rotate(x, out):
    mine, theirs = cl.CircularBuffer((32, 32), x.dtype), cl.CircularBuffer((32, 32), x.dtype)
    ring = cl.Pipe()

    @cl.datamovement
    def exchange():
        row, column = cl.core()
        with mine.reserve() as block, theirs.reserve() as other:
            cl.copy(x.block(row, column), block).wait()
            ring.send(block, to=(row, (column + 1) % 3)).wait()
            ring.receive(other, sender=(row, (column - 1) % 3)).wait()

    @cl.datamovement
    def write():
        with mine.wait(), theirs.wait() as block:
            cl.copy(block, out.block(*cl.core())).wait()


@cl.kernel(grid=(2, 2))
def clash(x, out):
    @cl.datamovement
    def move():
        block = cl.empty((32, 32), x.dtype)
        cl.copy(x.block(*cl.core()), block).wait()
        cl.copy(block, out.block(cl.core()[0], 0)).wait()


def odd(x, out):
    blocks = cl.CircularBuffer((32, 32), x.dtype)  # </script><img src=x onerror="window.broken=1"> ]]>

    def move():
        with blocks.reserve() as block:
            cl.copy(x.block(0, 0), block).wait()
        with blocks.wait() as block:
            cl.copy(block, out.block(0, 0)).wait()

    cl.datamovement(move)


odd.__name__ = MARKUP
odd = cl.kernel(odd, grid=(1, 1))


def data_of(html):
    return json.loads(re.search(r'<script type="application/json" id="data">(.*?)</script>', html)[1])


def viewed(kernel):
    return cl.view(kernel, np.zeros((64, 96), np.float32), np.zeros((64, 96), np.float32))


def scaled(x, by):
    result = T.alloc_global(x.shape, x.dtype)
    with T.Kernel(x.shape[0] // 32, x.shape[1] // 32) as (row, column):
        tile = T.alloc_shared((32, 32), x.dtype)
        T.copy(x[row * 32, column * 32], tile)
        for i, j in T.Parallel(32, 32):
            tile[i, j] *= by
        T.copy(tile, result[row * 32, column * 32])
    return result


def layers(x, weights):
    x: T.Tensor((96, 64), T.float32)
    weights: T.Tensor((3, 64, 64), T.float32)
    x = scaled(x, 2)
    for layer in range(3):
        x = ops.linear(scaled(x, 3), weights[layer])
    return ops.rms_norm(x)


def layered(fuse=True, measure=False):
    """One stage, a loop of two, and one more."""
    kernel = T.jit(layers, mesh="n150", mapping={"fuse": fuse, "grid": (2, 2)})
    return cl.view(kernel, np.ones((96, 64), np.float32), np.ones((3, 64, 64), np.float32), measure=measure)
