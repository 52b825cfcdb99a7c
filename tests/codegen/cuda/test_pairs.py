"""Loads that pairs of cores share by multicast."""

import numpy as np
import pytest
from blockwise import poisoned
from gpu import cases, needs_gpu, on_gpu

import corelane as cl
import corelane.tile as T
from corelane.codegen.cuda.architecture import SM_90A
from corelane.codegen.cuda.compiler import generate
from corelane.codegen.cuda.plan import Context
from examples.tile_gemm import gemm

ROWS = 90_000  # only large tensors are worth it


def whole_numbers(*shape):
    return np.random.default_rng(0).choice(np.arange(-3, 4, dtype=np.float16), shape)


def summing(grid, iterations, block_of):
    """Each core adds up the squares of the blocks that it picks."""

    @cl.kernel(grid=grid, check=False, timeout=0.2)
    def add_up(x, out, shortfall: cl.int64):
        ring, (row, column) = cl.CircularBuffer((16, 16), x.dtype), cl.core()
        me = row * grid[1] + column

        @cl.datamovement
        def read():
            for n in range(*iterations(me)):
                with ring.reserve() as slot:
                    cl.copy(x.block(block_of(n, row, column), 0), slot).wait()

        @cl.compute
        def compute():
            total = cl.zeros((16, 16))
            start, stop, step = iterations(me)
            for _ in range(start, stop - me * shortfall, step):
                with ring.wait() as block:
                    total += block @ block
            for i, j in cl.parallel(16, 16):
                out[me, i, j] = total[i, j]

    return add_up


def thirty(me):
    return 0, 30, 1


CASES = {
    "along rows": (True, (3, 2), thirty, lambda n, row, column: n + row),
    "down columns": (True, (4, 3), thirty, lambda n, row, column: n + column + row // 2),
    "in bands": (True, (1, 4), lambda me: (me, 90, 4), lambda n, row, column: n % 24 // 4),
    "in odd bands": (False, (1, 4), lambda me: (me, 90, 4), lambda n, row, column: n % 9 // 4),
    "one has an iteration more": (False, (1, 4), lambda me: (me, 89, 4), lambda n, row, column: n // 4),
    "by odd steps": (False, (1, 2), lambda me: (me, 90, 3), lambda n, row, column: n // 4),
    "out of step": (False, (1, 4), thirty, lambda n, row, column: (n + column) // 2),
    "one is left over": (False, (3, 3), thirty, lambda n, row, column: n),
}


@pytest.mark.parametrize("name", CASES)
def test_cores_pair_up_only_if_they_load_the_same_blocks(name):
    paired, grid, iterations, block_of = CASES[name]
    x, out = whole_numbers(ROWS, 24), poisoned((grid[0] * grid[1], 16, 16), "f4")
    with on_gpu() as gpu:
        summing(grid, iterations, block_of)(x, out, 0)
    blocks = x[:640, :16].astype("f4").reshape(-1, 16, 16)
    for me, got in enumerate(out):
        picked = blocks[[block_of(n, *divmod(me, grid[1])) for n in range(*iterations(me))]]
        np.testing.assert_array_equal(got, (picked @ picked).sum(0))
    assert ("by multicast" in gpu.notes) == (paired and gpu.hopper)


@pytest.mark.parametrize(("m", "n", "k"), cases([(128, 4104, 512)], (512, 4104, 520), (512, 4112, 512)))
def test_a_tile_program_uses_multicast_where_pitches_straddle_sectors(m, n, k):
    a, b = whole_numbers(m, k), whole_numbers(k, n)
    with on_gpu() as gpu:
        got = T.jit(gemm.func, mapping={"rows": [0, 1], "columns": [0, 1]})(a, b, 64, 64, 32, dtype=T.float16)
    np.testing.assert_array_equal(got, a.astype("f4") @ b.astype("f4"))
    assert ("by multicast" in gpu.notes) == (n % 16 != 0 and gpu.hopper)


@needs_gpu
def test_a_pair_drains_when_one_of_its_cores_stops_taking_blocks():
    kernel = summing((1, 2), thirty, lambda n, row, column: n)
    x, out = np.ones((ROWS, 24), np.float16), poisoned((2, 16, 16), "f4")
    with on_gpu():
        with pytest.raises(cl.DeadlockError, match="`ring`"):
            kernel(x, out, 20)
        kernel(x, out, 0)
    assert (out == 16 * 30).all()


@pytest.mark.parametrize(("m", "n", "k"), [(5000, 3000, 2504), (3000, 5000, 2504), (4096, 4104, 4096)])
def test_the_mapping_pairs_the_larger_misaligned_tile(m, n, k):
    a, b = np.empty((m, k), np.float16), np.empty((k, n), np.float16)
    compiled = gemm.using(target="cuda", gpu="native").lower(a, b, 128, 256, 64, T.float16).compiled
    notes = generate(Context(compiled.job().kernel, SM_90A)).notes
    assert "pairs of cores fill `top_ring` by multicast" in notes
