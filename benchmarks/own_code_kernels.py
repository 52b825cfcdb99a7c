"""Small kernels of many kinds, for benchmarks/own_code.py. Each case is a call that launches one or more."""

from dataclasses import replace
from functools import partial

import ml_dtypes
import numpy as np

import corelane as cl
import corelane.tile as T
from benchmarks import mapping_kernels, talking_kernels
from corelane.runtime.driver.session import Settings
from examples import (
    elementwise,
    matmul,
    matmul_semaphores,
    quantised_gemv,
    softmax,
    stencil,
    tile_attention,
    tile_rms_norm,
)

HALF, FULL = ml_dtypes.bfloat16, np.float32


def normal(*shape, dtype=HALF):
    return np.random.default_rng(shape).standard_normal(shape, FULL).astype(dtype)


def on_grid(program, grid, *tensors, **settings):
    """A tile program on a corner of the chip, so that the simulator has few cores to run."""
    mesh = replace(Settings().resolved().mesh_for(None), grid=grid)
    T.compile(program, mesh=mesh, **settings)(*tensors)


def streamed(formula, shape, result=None, dtype=HALF, count=4, origin=(0, 0), **settings):
    """One core reads `count` blocks, and writes the formula of each."""
    result = result or shape

    @cl.kernel(grid=(1, 1), **settings)
    def stream(x, out):
        blocks, results = cl.CircularBuffer(shape, x.dtype), cl.CircularBuffer(result, out.dtype)

        @cl.datamovement
        def read():
            for n in range(count):
                with blocks.reserve() as block:
                    cl.copy(x[n].at(*origin, *[0] * (len(shape) - 2)), block).wait()

        @cl.compute
        def apply():
            for _ in range(count):
                with blocks.wait() as block, results.reserve() as done:
                    done.store(formula(block))

        @cl.datamovement
        def write():
            for n in range(count):
                with results.wait() as done:
                    cl.copy(done, out[n]).wait()

    whole = [size + 32 * bool(at) for size, at in zip(shape, (*origin, 0), strict=False)]
    stream(normal(count, *whole, dtype=dtype), normal(count, *result, dtype=dtype))


def product(example, grid, size, *blocks, dtype=HALF, **settings):
    example.using(grid=grid, **settings)(*(normal(size, size, dtype=dtype) for _ in range(3)), *blocks)


def gathered_rows(count, width):
    @T.prim_func
    def embed(
        table: T.Tensor((64, width), T.float32),
        ids: T.Tensor((count,), T.int32),
        out: T.Tensor((count, width), T.float32),
    ):
        with T.Kernel(count // 16) as block:
            for i, j in T.Parallel(16, width):
                out[block * 16 + i, j] = table[ids[block * 16 + i], j] * 2

    ids = np.random.default_rng(0).integers(0, 64, count, np.int32)
    on_grid(embed, (1, 2), normal(64, width, dtype=FULL), ids, normal(count, width, dtype=FULL))


@cl.kernel(grid=(1, 2))
def tensors_in_compute(x, out, count):
    @cl.compute
    def scale():
        for n in range(count):
            for i, j in cl.parallel(32, 32):
                out[cl.core()[1], n, i, j] = cl.math.exp(x[cl.core()[1], n, i, j])


@cl.kernel(grid=(2, 2))
def atomic_sums(x, out, count):
    @cl.compute
    def add():
        for n in range(count):
            for i, j in cl.parallel(32, 32):
                cl.atomic("add", out, (i, j), x[n, i, j])


@cl.kernel(grid=(1, 1))
def mover_arithmetic(x, out):
    @cl.datamovement
    def move():
        block = cl.empty(x.shape, x.dtype)
        cl.copy(x, block).wait()
        for i in range(x.shape[0]):
            for j in range(x.shape[1]):
                block[i, j] = block[i, j] * 3 + 1
        cl.copy(block, out).wait()


@cl.kernel(grid=(1, 1))
def single_elements(x, out):
    @cl.datamovement
    def move():
        for n in range(x.shape[0]):
            out[n] = x[n] + n


@cl.kernel(grid=(1, 2))
def ping_pong(x):
    ball = cl.Semaphore()

    @cl.datamovement
    def play():
        me = cl.core()[1]
        for n in range(20):
            ball.wait_at_least(n + 1 - me)
            ball.increment(to=(0, 1 - me))


TUNED = {
    "one tile": partial(streamed, lambda x: x + 1, (32, 32), count=1),
    "a tile at a time": partial(streamed, lambda x: x + 1, (32, 32), count=12),
    "copy of 16 tiles": partial(streamed, lambda x: x, (128, 128), count=3),
    "scaling float32": partial(streamed, lambda x: x * 2, (64, 128), dtype=FULL),
    "exp": partial(streamed, cl.math.exp, (64, 64)),
    "sin": partial(streamed, cl.math.sin, (32, 64), dtype=FULL, count=2),
    "transpose, bfloat16": partial(streamed, lambda x: x.T, (64, 64)),
    "transpose, float32": partial(streamed, lambda x: x.T, (32, 32), dtype=FULL, count=1),
    "row sums": partial(streamed, lambda x: x.sum(1, keepdims=True), (32, 256), (32, 1)),
    "less column maxima": partial(streamed, lambda x: x - x.max(0, keepdims=True), (64, 64)),
    "reshape": partial(streamed, lambda x: x.reshape((64, 32)) * 2, (8, 8, 32), (64, 32), count=2),
    "scan": partial(streamed, lambda x: x.cumsum(1), (8, 32), dtype=FULL, count=1),
    "rows off a tile": partial(streamed, lambda x: x + 1, (32, 64), origin=(3, 0), count=2),
    "columns off a tile": partial(streamed, lambda x: x + 1, (32, 32), origin=(0, 3), count=1),
    "product in float32": partial(streamed, lambda x: x @ x, (32, 32), dtype=FULL, count=1, fidelity="float32"),
    "multiply-add": lambda: elementwise.multiply_add.using(grid=(2, 2))(
        *(normal(150, 100, dtype=FULL) for _ in "abcd")
    ),
    "softmax": lambda: softmax.softmax.using(grid=(1, 2))(normal(70, 100, dtype=FULL), normal(70, 100, dtype=FULL)),
    "matmul, 1 core": partial(product, matmul.matmul, (1, 1), 128, 64, 64, 128),
    "matmul, summed in L1": partial(product, matmul.matmul, (1, 1), 256, 128, 128, 128, fidelity=1),
    "matmul, 2 x 2": partial(product, matmul.matmul, (2, 2), 256, 128, 128, 64),
    "matmul, 4 x 4": partial(product, matmul.matmul, (4, 4), 128, 32, 32, 32),
    "matmul, semaphores": partial(product, matmul_semaphores.matmul, (2, 2), 128, 32, 32, 32),
    "systolic matmul": partial(product, talking_kernels.systolic, (2, 2), 128, 64, 64, 32),
    "halos through pipes": lambda: stencil.diffuse.using(grid=(1, 2))(*(normal(8, 32, dtype=FULL) for _ in "ab"), 2),
    "column sums": lambda: on_grid(
        mapping_kernels.column_sums(128, 64, 32), (1, 2), normal(128, 64, dtype=FULL), normal(64, dtype=FULL)
    ),
    "gathered rows": partial(gathered_rows, 64, 64),
    "tensors in compute": lambda: tensors_in_compute(*(normal(2, 6, 32, 32, dtype=FULL) for _ in "ab"), 6),
    "atomic sums": lambda: atomic_sums(normal(2, 32, 32, dtype=FULL), normal(32, 32, dtype=FULL), 2),
    "a mover's arithmetic": lambda: mover_arithmetic(normal(4, 32, dtype=FULL), normal(4, 32, dtype=FULL)),
    "single elements": lambda: single_elements(np.arange(20, dtype=np.int32), np.zeros(20, np.int32)),
    "semaphores": lambda: ping_pong(normal(1)),
}
"""The model's constants were chosen with these in view."""


def gemv(stored):
    weights = cl.Packed(normal(32, 256, dtype=FULL), stored)
    quantised_gemv.gemv(normal(1, 256), weights, stored, 32, 128)


@cl.kernel(grid=(1, 4))
def ring_all_reduce(x, out):
    """Each core adds its own block to the sum that comes round, and the last multicasts the total."""
    (_, count), (_, me) = cl.grid_shape(), cl.core()
    own, coming, going = (cl.CircularBuffer(x.shape[1:], x.dtype, depth=1) for _ in range(3))
    onward, back = cl.Pipe(), cl.Pipe()

    @cl.datamovement
    def read():
        with own.reserve() as block:
            cl.copy(x[me], block).wait()
        with coming.reserve() as block:
            if me == 0:
                cl.copy(x[0], block).wait()
            else:
                onward.receive(block, sender=(0, me - 1)).wait()

    @cl.compute
    def add():
        with own.wait() as a, coming.wait() as b, going.reserve() as result:
            result.store(a + b)

    @cl.datamovement
    def write():
        total = cl.empty(x.shape[1:], x.dtype)
        with going.wait() as block:
            if me < count - 1:
                onward.send(block, to=(0, me + 1)).wait()
                back.receive(total, sender=(0, count - 1)).wait()
                cl.copy(total, out[me]).wait()
            else:
                back.send(block, to=(0, range(count - 1))).wait()


@cl.kernel(grid=(1, 2))
def histogram(x, counts):
    @cl.compute
    def count():
        for n in range(x.shape[1]):
            cl.atomic("add", counts, (x[cl.core()[1], n],), 1)


@cl.kernel(grid=(1, 1))
def sparse_product(starts, columns, values, x, out):
    @cl.compute
    def multiply():
        for row in range(out.shape[0]):
            total = cl.cast(0, cl.float32)
            for n in range(starts[row], starts[row + 1]):
                total += values[n] * x[columns[n]]
            out[row] = total


def layer_norm(x):
    centred = x - x.mean(1, keepdims=True)
    return centred * cl.math.rsqrt((centred * centred).mean(1, keepdims=True) + 1e-5)


def integers(high, *shape):
    return np.random.default_rng(shape).integers(0, high, shape, np.int32)


UNSEEN = {
    "layer norm": partial(streamed, layer_norm, (32, 96), count=2),
    "gated activation": partial(streamed, lambda x: cl.math.sigmoid(x[:, :32]) * x[:, 32:], (32, 64), (32, 32)),
    "max pooling": partial(streamed, lambda x: cl.maximum(x[:16], x[16:]), (32, 64), (16, 64), count=2),
    "differences along rows": partial(streamed, lambda x: x[:, 1:] - x[:, :-1], (32, 33), (32, 32), FULL, 2),
    "integer division": partial(streamed, lambda x: x // (x * x + 1), (8, 32), dtype=np.int32, count=2),
    "sum of a block": partial(streamed, lambda x: x - x.sum(), (64, 32), dtype=FULL, count=2),
    "a long vector": partial(streamed, lambda x: cl.math.tanh(x), (1, 3000), dtype=FULL, count=2),
    "ragged float32 matmul": partial(product, matmul.matmul, (2, 2), 80, 40, 40, 40, dtype=FULL),
    "split sum": partial(product, talking_kernels.split_sum, (1, 3), 96, 32, 32, 32),
    "causal attention": lambda: tile_attention.attention(
        *(normal(1, 1, 64, 32) for _ in "qkv"), True, 32, 32, T.bfloat16
    ),
    "RMS norm, dynamic rows": lambda: tile_rms_norm.rms_norm(normal(40, 64, dtype=FULL), normal(64, dtype=FULL), 32),
    "derived convolution": lambda: on_grid(
        mapping_kernels.convolution(4, 32, 32, 32, 32),
        (1, 2),
        normal(4, 32, 32),
        normal(3, 3, 32, 32),
        normal(4, 32, 32),
    ),
    "derived split of K": lambda: on_grid(
        mapping_kernels.product(32, 32, 1024, 32, 32, 64),
        (2, 2),
        normal(1, 32, 1024),
        normal(1, 1024, 32),
        normal(1, 32, 32),
    ),
    "int4 weights": partial(gemv, cl.int4),
    "block-float weights": partial(gemv, cl.bfloat8_b),
    "all-reduce round a ring": lambda: ring_all_reduce(normal(4, 32, 64, dtype=FULL), normal(4, 32, 64, dtype=FULL)),
    "histogram": lambda: histogram(integers(16, 2, 6), np.zeros(16, np.int32)),
    "sparse product": lambda: sparse_product(
        np.arange(0, 25, 4, np.int32), integers(16, 24), *(normal(n, dtype=FULL) for n in (24, 16, 6))
    ),
}
"""These were written afterwards, and no constant was changed for them."""
