"""Layers of a recurrent network, as one launch each. None can use more than a row of a Wormhole's cores.

The compiler gives each layer cores of its own, and streams the states from one layer to the next, step by step.
"""

import ml_dtypes
import numpy as np

import corelane as cl
import corelane.tile as T

ROWS = 32


def recurrent_layer(x, w):
    """The state after each step is `tanh(x @ w[0] + state @ w[1])`."""
    steps, batch, width = x.shape
    states = T.alloc_global(x.shape, T.bfloat16)
    with T.Kernel(T.ceildiv(batch, ROWS)) as block:
        given, state = (T.alloc_shared((ROWS, width), T.bfloat16) for _ in range(2))
        inward, around = (T.alloc_shared((width, width), T.bfloat16) for _ in range(2))
        total = T.alloc_fragment((ROWS, width), T.float32)
        T.copy(w[0, 0, 0], inward)
        T.copy(w[1, 0, 0], around)
        T.clear(state)
        for step in T.Pipelined(steps, num_stages=2):
            T.copy(x[step, block * ROWS, 0], given)
            T.gemm(given, inward, total, clear_accum=True)
            T.gemm(state, around, total)
            for i, j in T.Parallel(ROWS, width):
                state[i, j] = T.tanh(total[i, j])
            T.copy(state, states[step, block * ROWS, 0])
    return states


@T.jit(mesh="wormhole")
def recurrent_layers(x, w):
    layers, steps, batch, width = T.const("layers, steps, batch, width")
    x: T.Tensor((steps, batch, width), T.bfloat16)
    w: T.Tensor((layers, 2, width, width), T.bfloat16)
    for layer in range(layers):
        x = recurrent_layer(x, w[layer])
    return x


def reference(x, w):
    x = x.astype(np.float32)
    for inward, around in w.astype(np.float32):
        state = np.zeros_like(x[0])
        x = np.stack([state := np.tanh(given @ inward + state @ around) for given in x])
    return x


if __name__ == "__main__":
    rng = np.random.default_rng(0)
    x = rng.standard_normal((16, 128, 64)).astype(ml_dtypes.bfloat16)
    w = (rng.standard_normal((3, 2, 64, 64)) / 12).astype(ml_dtypes.bfloat16)
    np.testing.assert_allclose(recurrent_layers(x, w).astype(np.float32), reference(x, w), atol=0.05)
    chosen, in_turn = (cl.view(recurrent_layers.using(mapping={"fuse": fuse}), x, w).cycles for fuse in (None, "time"))
    print(f"Passed. It is predicted to be {in_turn / chosen:.1f} times as fast as with the layers in turn.")
