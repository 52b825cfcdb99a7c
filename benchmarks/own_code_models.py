"""Parts of real models at small sizes, for benchmarks/own_code.py. Most have several phases, and ragged edges."""

from dataclasses import replace
from functools import partial

import numpy as np

import corelane as cl
import corelane.tile as T
from benchmarks import fusion, mapping_kernels
from benchmarks.own_code_kernels import FULL, integers, normal, on_grid, streamed
from corelane import ops
from corelane.runtime.driver.session import Settings
from examples import matmul, quantised_gemv, tile_split_k

SMALL_LLAMA = {"width": 64, "hidden": 64, "heads": 2, "groups": 1, "dim": 32}


def on_corner(function, grid, *tensors, **settings):
    mesh = replace(Settings().resolved().mesh_for(None), grid=grid)
    T.jit(function, mesh=mesh, **settings)(*tensors)


def filled(made, grid, **settings):
    """One of benchmarks/fusion.py's programs, with values in its tensors."""
    function, tensors = made
    on_corner(function, grid, *(normal(*x.shape, dtype=x.dtype) for x in tensors), **settings)


def of_rows(operation, rows, width):
    def rowwise(x, gain):
        x: T.Tensor((rows, width), T.bfloat16)
        gain: T.Tensor((width,), T.bfloat16)
        return operation(x, gain)

    on_corner(rowwise, (1, 2), normal(rows, width), normal(width))


def embedding(count, width):
    def look_up(ids, table):
        ids: T.Tensor((count,), T.int32)
        table: T.Tensor((50, width), T.bfloat16)
        return ops.embedding(ids, table)

    on_corner(look_up, (1, 2), integers(50, count), normal(50, width))


def depthwise(length, channels, taps):
    @T.prim_func
    def causal(
        x: T.Tensor((length, channels), T.bfloat16),
        w: T.Tensor((taps, channels), T.bfloat16),
        out: T.Tensor((length, channels), T.bfloat16),
    ):
        with T.Kernel(length // 32) as block:
            for i, j in T.Parallel(32, channels):
                row = block * 32 + i
                out[row, j] = sum(T.float32(x[row - tap, j]) * w[tap, j] for tap in range(taps))

    on_grid(causal, (1, 2), normal(length, channels), normal(taps, channels), normal(length, channels))


def strided(size, channels):
    """2 x 2 with a stride of 2, channels last."""

    @T.prim_func
    def patches(
        x: T.Tensor((2, 2 * size, channels), T.bfloat16),
        w: T.Tensor((2, 2, channels, 32), T.bfloat16),
        out: T.Tensor((size, 32), T.bfloat16),
    ):
        with T.Kernel(size // 16) as block:
            pixels, weights = T.alloc_shared((16, channels), T.bfloat16), T.alloc_shared((channels, 32), T.bfloat16)
            acc = T.alloc_fragment((16, 32), T.float32)
            T.clear(acc)
            for down, across in T.grid(2, 2):
                for i, j in T.Parallel(16, channels):
                    pixels[i, j] = x[down, 2 * (block * 16 + i) + across, j]
                T.copy(w[down, across, 0, 0], weights)
                T.gemm(pixels, weights, acc)
            T.copy(acc, out[block * 16, 0])

    on_grid(patches, (1, 2), normal(2, 2 * size, channels), normal(2, 2, channels, 32), normal(size, 32))


def block_float_product(stored, size, block):
    a, b = (cl.Packed(normal(size, size, dtype=FULL), stored) for _ in "ab")
    matmul.matmul.using(grid=(1, 2), fidelity=1)(a, b, normal(size, size), block, block, block)


@cl.kernel(grid=(1, 1))
def quantise(x, out):
    blocks, results = cl.CircularBuffer((64, 64), x.dtype), cl.CircularBuffer((64, 64), out.dtype)

    @cl.datamovement
    def move():
        for n in range(x.shape[0] // 64):
            with blocks.reserve() as block:
                cl.copy(x.block(n, 0), block).wait()
            with results.wait() as result:
                cl.copy(result, out.block(n, 0)).wait()

    @cl.compute
    def pack():
        for _ in range(x.shape[0] // 64):
            with blocks.wait() as block, results.reserve() as result:
                result.store(block * 2)


def scaled_gemv():
    weights = cl.Packed(normal(32, 256, dtype=FULL), cl.int4)
    quantised_gemv.scaled_gemv(normal(256), weights, normal(32, 2), 128, 32, 256)


MODELS = {
    "decoder layer, fused": lambda: filled(fusion.one_layer(SMALL_LLAMA, 20), (1, 2), mapping={"fuse": True}),
    "MLP": lambda: filled(fusion.on_matrices(fusion.mlp, 64, 64, 128), (1, 2)),
    "MLP, apart": lambda: filled(fusion.on_matrices(fusion.mlp, 40, 64, 96), (1, 2), mapping={"fuse": False}),
    "decode attention": lambda: on_grid(
        mapping_kernels.decode(8, 32, 128, 32), (1, 2), normal(8, 32), normal(128, 32), normal(128, 32), normal(8, 32)
    ),
    "`ops.layer_norm`": partial(of_rows, lambda x, gain: ops.layer_norm(x, gain, gain), 8, 96),
    "`ops.softmax`": partial(of_rows, lambda x, _: ops.softmax(x), 8, 100),
    "`ops.embedding`": partial(embedding, 6, 64),
    "depthwise convolution": partial(depthwise, 64, 32, 3),
    "strided convolution": partial(strided, 32, 32),
    "derived stencil": lambda: on_grid(
        mapping_kernels.stencil(32, 16), (1, 2), *(normal(32, 32, dtype=FULL) for _ in "ab")
    ),
    "two-pass norm": lambda: on_grid(mapping_kernels.two_pass_norm(64, 96, 32, 32), (1, 2), *(normal(64, 96),) * 2),
    "Gram matrix, summed up a tree": lambda: on_corner(tile_split_k.gram.func, (1, 3), normal(384, 32), 32, T.bfloat16),
    "row argmax": partial(
        streamed,
        lambda x: cl.where(x == x.max(1, keepdims=True), cl.iota(x.shape), 99).min(1, keepdims=True),
        (32, 64),
        (32, 1),
        count=2,
    ),
    "sums over a first axis": partial(streamed, lambda x: x.sum(0), (6, 32, 32), (32, 32), count=2),
    "bfloat8_b matmul": partial(block_float_product, cl.bfloat8_b, 128, 64),
    "bfloat4_b matmul": partial(block_float_product, cl.bfloat4_b, 128, 32),
    "packing bfloat8_b": lambda: quantise(normal(192, 64), cl.Packed(np.zeros((192, 64), FULL), cl.bfloat8_b)),
    "packing mxfp4": lambda: quantise(normal(64, 64), cl.Packed(np.zeros((64, 64), FULL), cl.mxfp4)),
    "int4 weights with scales": scaled_gemv,
    "float8 activations": partial(
        streamed, lambda x: x.astype(cl.float32) * 2, (32, 32), dtype=cl.float8_e4m3fn.numpy, count=2
    ),
}
