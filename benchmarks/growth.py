"""How compile time grows with a program: CPU seconds from the call to the result, on the host, with an empty cache.

python benchmarks/growth.py
"""

import os
import tempfile
import time

import numpy as np

import corelane as cl


def block_updates(n):
    @cl.kernel(grid=(1, 1))
    def kernel(x, o):
        @cl.compute
        def compute():
            block = cl.full((8,), x[0])
            for _ in cl.unroll(range(n)):
                block = block * block + 1
            o[0] = block.sum()

    return kernel


def terms_of_a_sum(n):
    @cl.kernel(grid=(1, 1))
    def kernel(x, o):
        @cl.compute
        def compute():
            o[0] = sum([x[i] for i in range(n)])

    return kernel


def rounds_of_a_hash(n):
    @cl.kernel(grid=(1, 1))
    def kernel(x, o):
        state = cl.core()[0] + x[1]
        for _ in range(n):
            state = state ^ (state >> 3)

        @cl.compute
        def compute():
            o[0] = state

    return kernel


def seconds(kernel):
    start = time.process_time()
    kernel(np.arange(4096), np.zeros(1, np.int64))
    return time.process_time() - start


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as os.environ["CORELANE_CACHE_DIR"]:
        seconds(block_updates(2))  # imports, and the scheduler
        for make, sizes in (
            (block_updates, (40, 400, 4000)),
            (terms_of_a_sum, (300, 3000)),
            (rounds_of_a_hash, (24, 240)),
        ):
            for n in sizes:
                print(f"{n:5} {make.__name__.replace('_', ' '):17} {seconds(make(n)):6.2f} s", flush=True)
