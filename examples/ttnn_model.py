"""A ttnn model in which our kernels alternate with its matmuls. No tensor leaves the device until the end.

It needs the real ttnn, and a card or a simulator: see docs/ttnn.md.
"""

import argparse

import torch
import ttnn

import corelane as cl
import corelane.tile as T

TILE = 32


@cl.kernel(grid=(2, 2))
def gated(x, weights, out):
    """silu(x @ weights) * x"""
    rows, columns = cl.CircularBuffer((TILE, x.shape[1]), x.dtype), cl.CircularBuffer((x.shape[1], TILE), weights.dtype)
    own, done = cl.CircularBuffer((TILE, TILE), x.dtype), cl.CircularBuffer((TILE, TILE), out.dtype)
    tiles = cl.distribute(out, (TILE, TILE))

    @cl.datamovement
    def read():
        for i, j in tiles:
            with rows.reserve() as left, columns.reserve() as right, own.reserve() as tile:
                cl.shared_load(x.block(i, 0), left, across="row")
                cl.shared_load(weights.block(0, j), right, across="column")
                cl.copy(x.block(i, j), tile).wait()

    @cl.compute
    def gate():
        for _ in tiles:
            with rows.wait() as left, columns.wait() as right, own.wait() as tile, done.reserve() as result:
                product = left @ right
                result.store(product * cl.math.sigmoid(product) * tile)

    @cl.datamovement
    def write():
        for i, j in tiles:
            with done.wait() as result:
                cl.copy(result, out.block(i, j)).wait()


@T.jit
def rms_norm(x):
    rows, features = T.const("rows, features")
    x: T.Tensor((rows, features), "bfloat16")
    out = T.empty((rows, features), "bfloat16")
    with T.Kernel(T.ceildiv(rows, TILE)) as block:
        values, squares = (T.alloc_fragment((TILE, features), "float32") for _ in range(2))
        totals = T.alloc_fragment(TILE, "float32")
        T.copy(x[block * TILE, 0], values)
        for i, j in T.Parallel(TILE, features):
            squares[i, j] = values[i, j] * values[i, j]
        T.reduce_sum(squares, totals)
        for i, j in T.Parallel(TILE, features):
            values[i, j] *= T.rsqrt(totals[i] / features + 1e-6)
        T.copy(values, out[block * TILE, 0])
    return out


def model(x, first, gate, second, memory):
    """`memory` says where the input lies, and the intermediates too."""
    gated(x, gate, out := ttnn.allocate_tensor_on_device(x.spec, x.device()))
    hidden = ttnn.matmul(out, first, memory_config=memory)
    return ttnn.matmul(rms_norm(hidden), second)


def reference(x, first, gate, second):
    hidden = (torch.nn.functional.silu(x @ gate) * x) @ first
    return torch.nn.functional.rms_norm(hidden, hidden.shape[1:], eps=1e-6) @ second


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sharded", action="store_true", help="shard the input in L1, by height")
    parser.add_argument("--weights", choices=["bfloat16", "bfloat8_b"], default="bfloat16")
    options, rows, features = parser.parse_args(), 128, 128

    device = ttnn.open_device(device_id=0)
    memory = ttnn.DRAM_MEMORY_CONFIG
    if options.sharded:
        memory = ttnn.create_sharded_memory_config((rows, features), ttnn.CoreGrid(y=1, x=2), ttnn.ShardStrategy.HEIGHT)

    def on_device(values, dtype, memory):
        return ttnn.to_device(ttnn.from_torch(values, dtype, layout=ttnn.TILE_LAYOUT), device, memory)

    torch.manual_seed(0)
    x = on_device(torch.randn(rows, features), ttnn.bfloat16, memory)
    kind = getattr(ttnn, options.weights)
    weights = [
        on_device(torch.randn(features, features) / features**0.5, kind, ttnn.DRAM_MEMORY_CONFIG) for _ in range(3)
    ]
    want = reference(*(ttnn.to_torch(tensor).double() for tensor in (x, *weights)))
    for _ in range(2):
        with cl.device_traffic() as traffic:
            result = model(x, *weights, memory)
        error = torch.dist(ttnn.to_torch(result).double(), want) / want.norm()
        assert error < 3e-2, error
    assert (traffic.to_device, traffic.from_device, traffic.code) == (0, 0, 0)
    ttnn.close_device(device)
    print(f"Passed: the model is within {error:.1e} of torch. Its second run: {traffic}")


if __name__ == "__main__":
    main()
