"""Kernels in TT-Lang's current dialect. Run by Tenstorrent's simulator or by us, it saves their results."""

import sys

import numpy as np
import torch
import ttl
import ttnn

RESULTS = {}


def put(*shape, layout=ttnn.TILE_LAYOUT):
    return ttnn.from_torch(torch.randn(shape), dtype=ttnn.float32, layout=layout)


def poison(*shape, layout=ttnn.TILE_LAYOUT):
    return ttnn.from_torch(torch.full(shape, -777.0), dtype=ttnn.float32, layout=layout)


def record(name, operation, *tensors):
    operation(*tensors)
    RESULTS[name] = ttnn.to_torch(tensors[-1]).numpy().copy()


def multicast_matmul(first):
    """With `first` = 0, each sender is among its own receivers."""

    @ttl.operation(grid=(3, 2))
    def operation(a, b, out):
        width, height = ttl.grid_size(dims=2)
        steps = a.shape[1] // 32
        left = ttl.make_dataflow_buffer_like(a, shape=(2, 1))
        top = ttl.make_dataflow_buffer_like(b, shape=(1, 1))
        done = ttl.make_dataflow_buffer_like(out, shape=(2, 1))
        rows = ttl.PipeNet([ttl.Pipe((0, y), (slice(first, width), y)) for y in range(height)])
        columns = ttl.PipeNet([ttl.Pipe((x, 0), (x, slice(first, height))) for x in range(width)])

        @ttl.datamovement()
        def read():
            x, y = ttl.node(dims=2)
            for k in range(steps):
                with left.reserve() as p, top.reserve() as q:

                    def send_left(pipe):
                        ttl.copy(a[2 * y : 2 * y + 2, k], p).wait()  # noqa: B023
                        ttl.copy(p, pipe).wait()

                    def send_top(pipe):
                        ttl.copy(b[k, x], q).wait()  # noqa: B023
                        ttl.copy(q, pipe).wait()

                    def take_left(pipe):
                        ttl.copy(pipe, p).wait()

                    def take_top(pipe):
                        ttl.copy(pipe, q).wait()

                    rows.if_src(send_left)
                    rows.if_dst(take_left)
                    columns.if_src(send_top)
                    columns.if_dst(take_top)

        @ttl.compute()
        def multiply():
            with done.reserve() as result:
                total = ttl.block.fill(0, shape=result.shape)
                for _ in range(steps):
                    with left.wait() as p, top.wait() as q:
                        total += p @ q
                result.store(total)

        @ttl.datamovement()
        def write():
            x, y = ttl.node(dims=2)
            with done.wait() as result:
                ttl.copy(result, out[2 * y : 2 * y + 2, x]).wait()

    return operation


@ttl.operation(grid=(3, 2))
def rotate(a, out):
    """Each node passes its tile to the next, counting nodes as one line."""
    count = ttl.grid_size(dims=1)
    mine, theirs = (ttl.make_dataflow_buffer_like(a, shape=(1, 1)) for _ in range(2))
    done = ttl.make_dataflow_buffer_like(out, shape=(1, 1))
    ring = ttl.PipeNet([ttl.Pipe(divmod(n, 2), divmod((n + 1) % count, 2)) for n in range(count)])

    @ttl.datamovement()
    def read():
        with mine.reserve() as block:
            ttl.copy(a[0, ttl.node(dims=1)], block).wait()

            def send(pipe):
                ttl.copy(block, pipe).wait()

            ring.if_src(send)

    @ttl.compute()
    def subtract():
        with mine.wait() as p, theirs.wait() as q, done.reserve() as result:
            result.store(p - q * q)

    @ttl.datamovement()
    def write():
        x, y = ttl.node(dims=2)

        def take(pipe):
            with theirs.reserve() as block:
                ttl.copy(pipe, block).wait()

        ring.if_dst(take)
        with done.wait() as result:
            ttl.copy(result, out[y, x]).wait()


@ttl.operation(grid=(4, 2))
def gather(a, out):
    """Three nodes send to a fourth, which files each tile under its sender. The other row has no pipes, and idles."""
    sent, received = ttl.make_dataflow_buffer_like(a, shape=(1, 1)), ttl.make_dataflow_buffer_like(a, shape=(1, 1))
    net = ttl.PipeNet([ttl.Pipe((x, 0), (1, 0)) for x in (3, 0, 2)])

    @ttl.datamovement()
    def read():
        x, y = ttl.node(dims=2)
        with sent.reserve() as block:
            ttl.copy(a[y, x], block).wait()

        def take(pipe):
            with received.reserve() as block:
                ttl.copy(pipe, block).wait()

        net.if_dst(take)

    @ttl.compute()
    def idle():
        pass

    @ttl.datamovement()
    def write():
        x, y = ttl.node(dims=2)
        with sent.wait() as block:

            def send(pipe):
                ttl.copy(block, pipe).wait()

            net.if_src(send)
            if not net.is_src():
                ttl.copy(block, out[y, x]).wait()

        def file(pipe):
            with received.wait() as block:
                ttl.copy(block, out[1, pipe.src[0]]).wait()

        net.if_dst(file)


def mapping(functions, shape, result_shape):
    """Apply each function to two blocks, and stack the results. No block is pushed or popped by hand."""

    @ttl.operation(grid=(1, 1))
    def operation(a, b, out):
        first, second = ttl.make_dataflow_buffer_like(a, shape=shape), ttl.make_dataflow_buffer_like(b, shape=shape)
        done = ttl.make_dataflow_buffer_like(out, shape=result_shape)
        whole, rest = (tuple(slice(0, size) for size in sizes) for sizes in (shape, result_shape[1:]))

        @ttl.datamovement()
        def read():
            p = first.reserve()
            ttl.copy(a[whole], p).wait()
            q = second.reserve()
            ttl.copy(b[whole], q).wait()

        @ttl.compute()
        def apply():
            p = first.wait()
            q = second.wait()
            for function in functions:
                result = done.reserve()
                result.store(function(p, q))

        @ttl.datamovement()
        def write():
            for n in range(len(functions)):
                result = done.wait()
                ttl.copy(result, out[(slice(n * result_shape[0], (n + 1) * result_shape[0]), *rest)]).wait()

    return operation


def record_mapping(name, functions, shape, result_shape, layout=ttnn.TILE_LAYOUT):
    def sizes(counts):
        return [*counts[:-2], *(n * (32 if layout == ttnn.TILE_LAYOUT else 1) for n in counts[-2:])]

    out = poison(*sizes((len(functions) * result_shape[0], *result_shape[1:])), layout=layout)
    operands = [put(*sizes(shape), layout=layout) for _ in range(2)]
    record(name, mapping(functions, shape, result_shape), *operands, out)


M, B = ttl.math, ttl.block
UNARY = """abs neg exp exp2 expm1 log logp1 sqrt rsqrt square recip sin cos tan tanh asin acos atan asinh acosh atanh
relu selu gelu silu sigmoid hardsigmoid softsign floor ceil round trunc frac sign signbit""".split()  # noqa: SIM905
ELEMENTWISE = [
    *(lambda p, q, f=f: f(p * q) for f in [getattr(M, name) for name in UNARY]),
    *(lambda p, q, f=f: f(M.floor(p), M.floor(q)) for f in (M.max, M.min, M.eq, M.ne, M.lt, M.gt)),
    *(lambda p, q, f=f: f(p - q, 2) for f in (M.rsub, M.relu_max, M.relu_min, M.leaky_relu, M.elu, M.prelu, M.round)),
    *(lambda p, q, f=f: f(p + q, 1, 2) for f in (M.celu, M.hardtanh, M.clamp, M.threshold)),
    lambda p, q: M.softplus(p + q, 2, 0.5, 3),
    lambda p, q: abs(p) ** q - p / q,
    lambda p, q: -(p // q) + p % q,
    lambda p, q: B.mask(p, M.floor(q)),
    lambda p, q: B.mask_posinf(p, M.floor(q)),
    lambda p, q: B.where(M.floor(p), p, q),
]
SHAPING = [
    lambda p, q: B.broadcast(M.reduce_sum(p, dims=[1], shape=(2, 1)), dims=[1], shape=(2, 3)) * q,
    lambda p, q: B.broadcast(M.reduce_max(p, dims=[-2], shape=(1, 3)), dims=[0], shape=q.shape) - q,
    lambda p, q: B.broadcast(M.reduce_sum(p * q, dims=[0, 1], shape=(1, 1)), dims=[0, 1], shape=(2, 3)),
    lambda p, q: (p @ B.transpose(q)) @ p,
    lambda p, q: B.squeeze(B.unsqueeze(p + q, dims=[0]), dims=[0]),
    lambda p, q: B.squeeze(B.unsqueeze(p + q, dims=[-1]), dims=[2]),
]


def main(path):
    torch.manual_seed(0)
    record("multicast", multicast_matmul(1), put(128, 96), put(96, 96), poison(128, 96))
    record("loopback", multicast_matmul(0), put(128, 96), put(96, 96), poison(128, 96))
    record("rotate", rotate, put(32, 192), poison(64, 96))
    record("gather", gather, put(64, 128), poison(64, 128))
    record_mapping("elementwise", ELEMENTWISE, (1, 1), (1, 1))
    record_mapping("shaping", SHAPING, (2, 3), (2, 3))
    record_mapping("reduced", [lambda p, q: M.reduce_max(p + q, dims=[1], shape=(2, 1))], (2, 3), (2, 1))
    record_mapping("regrouped", [lambda p, q: B.unsqueeze(p + q, dims=[-1])], (2, 3), (2, 3, 1))
    record_mapping("batched", [lambda p, q: p @ q], (3, 2, 2), (3, 2, 2))
    record_mapping("row_major", [lambda p, q: p * q, lambda p, q: M.exp(p)], (3, 5), (3, 5), ttnn.ROW_MAJOR_LAYOUT)
    np.savez(path, **RESULTS)


if __name__ == "__main__":
    main(sys.argv[-1])
