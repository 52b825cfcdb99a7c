"""A norm and then a matmul, as two kernels. The weights and the intermediate stay in the cores' local memory.

With `corelane run --target wormhole`, it also shows what the chip moved.
"""

import ml_dtypes
import numpy as np

import corelane as cl

GRID = (2, 2)
BY_HEIGHT, BY_WIDTH = (cl.placement.mesh_as_line(axis, local=True) for axis in (0, 1))
EVERYWHERE = cl.placement.replicated(local=True)


@cl.kernel(grid=GRID)
def rms_norm(x, gain: cl.Tensor(placement=EVERYWHERE), hidden: cl.Tensor(placement=BY_HEIGHT)):
    loaded = cl.CircularBuffer(hidden.shape, x.dtype, depth=1)

    @cl.datamovement
    def read():
        with loaded.reserve() as rows:
            cl.copy(x.at(hidden.start[0], 0), rows).wait()

    @cl.compute
    def normalize():
        with loaded.wait() as rows:
            values = rows.astype(cl.float32)
            scale = cl.math.rsqrt((values * values).mean(1, keepdims=True) + 1e-6)
            hidden.store(values * scale * gain)  # into this core's shard, where it stays


@cl.kernel(grid=GRID)
def project(hidden: cl.Tensor(placement=BY_HEIGHT), weights: cl.Tensor(placement=BY_WIDTH), out):
    cores = GRID[0] * GRID[1]
    fetched = cl.CircularBuffer(hidden.shape, hidden.dtype)
    done = cl.CircularBuffer((hidden.shape[0], weights.shape[1]), out.dtype)

    @cl.datamovement
    def read():
        for core in range(cores):
            with fetched.reserve() as rows:
                cl.copy(hidden.on(divmod(core, GRID[1])), rows).wait()

    @cl.compute
    def multiply():
        for _ in range(cores):
            with fetched.wait() as rows, done.reserve() as result:
                result.store(rows @ weights)  # on this core's shard, where it lies

    @cl.datamovement
    def write():
        for core in range(cores):
            with done.wait() as result:
                cl.copy(result, out.at(core * hidden.shape[0], weights.start[1])).wait()


class Layer:
    def __init__(self, rows, gain, weights, target=None):
        def resident(tensor, placement):
            return cl.to_device(cl.Shards(tensor, placement, GRID), target)

        self.gain, self.weights = resident(gain, EVERYWHERE), resident(weights, BY_WIDTH)
        self.hidden = resident(np.zeros((rows, len(gain)), ml_dtypes.bfloat16), BY_HEIGHT)

    def __call__(self, x, out):
        rms_norm(x, self.gain, self.hidden)
        project(self.hidden, self.weights, out)


def main(rows=128, features=256, outputs=256, target=None):
    rng = np.random.default_rng(0)
    gain = rng.uniform(0.5, 1.5, features).astype(np.float32)
    weights = cl.Packed(rng.standard_normal((features, outputs), np.float32) / features**0.5, cl.bfloat8_b)
    layer = Layer(rows, gain, weights, target)
    for _ in range(2):
        x = rng.standard_normal((rows, features)).astype(ml_dtypes.bfloat16)
        out = np.full((rows, outputs), np.nan, ml_dtypes.bfloat16)
        with cl.device_traffic() as traffic:
            layer(x, out)
        values = x.astype(float)
        want = (values / np.sqrt((values * values).mean(1, keepdims=True) + 1e-6) * gain) @ weights.unpack()
        assert np.linalg.norm(out.astype(float) - want) < 1e-2 * np.linalg.norm(want)
    print(f"Passed: a norm and a matmul of {rows} x {features} by {features} x {outputs} weights in bfloat8_b")
    if traffic.dram_read:
        print(f"The input has {x.nbytes:,} bytes and the output {out.nbytes:,}. The second call: {traffic}")
    return traffic, x, out


if __name__ == "__main__":
    main()
