"""One step of heat diffusion, with no communication in its source: each block reads its patch and the rim around it.

The compiler finds that neighbouring windows overlap. Each cell is then read from DRAM by one core, which passes it to
the neighbours that need it too. examples/stencil.py does that by hand.
"""

import numpy as np

import corelane.tile as T

RATE = 0.2


@T.jit(mesh="n150", mapping={"exchange": True})
def diffuse(plate, tile=32, dtype=T.float32):
    height, width = T.const("height, width")
    plate: T.Tensor((height, width), dtype)
    out = T.empty((height, width), dtype)

    with T.Kernel(T.ceildiv(width, tile), T.ceildiv(height, tile)) as (column, row):
        u = T.alloc_shared((tile + 2, tile + 2), dtype)
        updated = T.alloc_fragment((tile, tile), dtype)
        T.copy(plate[row * tile - 1, column * tile - 1], u)  # beyond the plate, it reads zeros
        for i, j in T.Parallel(tile, tile):
            around = u[i, j + 1] + u[i + 2, j + 1] + u[i + 1, j] + u[i + 1, j + 2]
            updated[i, j] = u[i + 1, j + 1] * (1 - 4 * RATE) + around * RATE
        T.copy(updated, out[row * tile, column * tile])
    return out


if __name__ == "__main__":
    plate = np.random.default_rng(0).random((60, 50), np.float32)
    u = np.pad(plate, 1)
    want = plate * (1 - 4 * RATE) + (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:]) * RATE
    np.testing.assert_allclose(diffuse(plate), want, rtol=1e-5)
    print("Passed")
