"""Heat diffusion. Each core keeps one patch of the plate, and swaps its edges with its neighbours at every step."""

import numpy as np

import corelane as cl

RATE = 0.2


@cl.kernel(grid=(3, 2))
def diffuse(plate, out, steps: cl.int32):
    (rows, columns), (row, column) = cl.grid_shape(), cl.core()
    assert plate.shape[0] % rows == 0 and plate.shape[1] % columns == 0
    height, width = plate.shape[0] // rows, plate.shape[1] // columns
    framed = cl.CircularBuffer((height + 2, width + 2), plate.dtype)  # a patch inside its halo
    patches = cl.CircularBuffer((height, width), plate.dtype)
    edges = cl.Pipe()

    def swap_edges(patch, frame):
        sides = [
            ((row - 1, column), patch[0], frame[0, 1:-1]),
            ((row + 1, column), patch[-1], frame[-1, 1:-1]),
            ((row, column - 1), patch[:, 0], frame[1:-1, 0]),
            ((row, column + 1), patch[:, -1], frame[1:-1, -1]),
        ]
        transfers = cl.Transfers()
        transfers.add(cl.copy(patch, frame[1:-1, 1:-1]))
        for (r, c), edge, halo in sides:
            if 0 <= r < rows and 0 <= c < columns:
                transfers.add(edges.send(edge, to=(r, c)))
                transfers.add(edges.receive(halo, sender=(r, c)))
            else:
                transfers.add(cl.copy(edge, halo))  # no heat crosses the plate's rim
        transfers.wait()

    @cl.datamovement
    def exchange():
        patch = cl.empty((height, width), plate.dtype)
        cl.copy(plate.block(row, column), patch).wait()
        for _ in range(steps):
            with framed.reserve() as frame:
                swap_edges(patch, frame)
            with patches.wait() as updated:
                cl.copy(updated, patch).wait()
        cl.copy(patch, out.block(row, column)).wait()

    @cl.compute
    def update():
        for _ in range(steps):
            with framed.wait() as u, patches.reserve() as updated:
                around = u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:]
                updated.store(u[1:-1, 1:-1] * (1 - 4 * RATE) + around * RATE)


if __name__ == "__main__":
    plate = np.random.default_rng(0).random((60, 50), np.float32)
    out = np.full_like(plate, np.nan)
    diffuse(plate, out, 10)
    for _ in range(10):
        u = np.pad(plate, 1, mode="edge")
        plate = plate * (1 - 4 * RATE) + (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:]) * RATE
    np.testing.assert_allclose(out, plate, rtol=1e-5)
    print("Passed")
