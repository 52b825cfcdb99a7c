"""A matmul on a 4 x 4 grid. Each block of `a` is read once for a row of cores, and each block of `b` for a column."""

import sys
import time

import numpy as np

import corelane as cl


@cl.kernel(grid=(4, 4))
def matmul(a, b, out, bm=256, bn=256, bk=128):
    assert a.shape[1] == b.shape[0] and out.shape == (a.shape[0], b.shape[1])
    steps = cl.cdiv(a.shape[1], bk)
    left, top = cl.CircularBuffer((bm, bk), a.dtype), cl.CircularBuffer((bk, bn), b.dtype)
    done = cl.CircularBuffer((bm, bn), out.dtype, depth=1)
    my_blocks = cl.distribute(out, (bm, bn))

    @cl.datamovement
    def read():
        for i, j in my_blocks:
            for k in range(steps):
                with left.reserve() as p, top.reserve() as q:
                    cl.shared_load(a.block(i, k), p, across="row")
                    cl.shared_load(b.block(k, j), q, across="column")

    @cl.compute
    def multiply():
        for _ in my_blocks:
            acc = cl.zeros((bm, bn))
            for _ in range(steps):
                with left.wait() as p, top.wait() as q:
                    acc += p @ q
            with done.reserve() as result:
                result.store(acc)

    @cl.datamovement
    def write():
        for i, j in my_blocks:
            with done.wait() as result:
                cl.copy(result, out.block(i, j)).wait()


def best_seconds(function, *args):
    time.sleep(0.3)  # lets the BLAS's threads stop spinning
    times = []
    for _ in range(5):
        start = time.perf_counter()
        function(*args)
        times.append(time.perf_counter() - start)
    return min(times)


if __name__ == "__main__":
    timed = "--time" in sys.argv
    m, k, n = (2048, 2048, 2048) if timed else (200, 96, 150)
    blocks = () if timed else (32, 32, 32)
    rng = np.random.default_rng(0)
    a, b = rng.standard_normal((m, k), np.float32), rng.standard_normal((k, n), np.float32)
    out = np.full((m, n), np.nan, np.float32)
    matmul(a, b, out, *blocks)
    assert np.linalg.norm(out - a @ b) < 5e-3 * np.linalg.norm(a @ b)  # loose enough for Wormhole's matrix unit
    print(f"Passed: {m} x {k} x {n} matmul")
    if timed:
        ours, blas = best_seconds(matmul, a, b, out), best_seconds(np.matmul, a, b, out)
        gigaflops = 2 * m * n * k / 1e9
        print(f"Corelane {gigaflops / ours:.0f} GFLOP/s, NumPy's BLAS {gigaflops / blas:.0f}: {blas / ours:.2f}x")
