"""Products in every arrangement of tiles, on small integers, which the matrix unit multiplies exactly."""

import random

import numpy as np
import pytest
from blockwise import poisoned
from wormhole_harness import BF16, TARGET, large, quiet

import corelane as cl
import corelane.tile as T
from corelane.codegen.tensix.matmuls import MatmulPlanner
from corelane.codegen.tensix.steps import Sweep
from corelane.dataflow.analysis.facts import Facts
from corelane.dataflow.ir import walk
from corelane.runtime.targets.tensix import launcher

pytestmark = quiet


@cl.kernel(grid=(1, 1), target=TARGET, check=False)
def summed(a, b, start, out, steps=2, skip=0, turned=False):
    """`start` plus `steps` products, which leave out the first `skip` places of the inner axis."""
    left, right = cl.CircularBuffer(a.shape, a.dtype), cl.CircularBuffer(b.shape, b.dtype)
    first, done = cl.CircularBuffer(out.shape, out.dtype, depth=1), cl.CircularBuffer(out.shape, out.dtype, depth=1)

    @cl.datamovement
    def move():
        with first.reserve() as block:
            cl.copy(start, block).wait()
        for step in range(steps):
            with left.reserve() as p, right.reserve() as q:
                if step < 2:
                    cl.copy(a, p).wait()
                    cl.copy(b, q).wait()
        with done.wait() as result:
            cl.copy(result, out).wait()

    @cl.compute
    def multiply():
        with first.wait() as block:
            total = block * 1
        for _ in range(steps):
            with left.wait() as p, right.wait() as q:
                total += p[:, skip:] @ (q[:, skip:].T if turned else q[skip:])
        with done.reserve() as result:
            result.store(total)


def check(tiles, dtypes=(BF16, BF16), skip=0, turned=False, steps=2, rows=None, **settings):
    (m, k, n), rng = (32 * count for count in tiles), np.random.default_rng(tiles)
    m = rows or m
    a, b, start = (rng.integers(-4, 5, shape).astype(np.float32) for shape in ((m, k), (k, n), (m, n)))
    out, stored = poisoned((m, n), np.float32), np.ascontiguousarray(b.T) if turned else b
    summed.using(**settings)(a.astype(dtypes[0]), stored.astype(dtypes[1]), start, out, steps, skip, turned)
    np.testing.assert_array_equal(out, start + steps * a[:, skip:] @ b[skip:])


@pytest.mark.slow
@pytest.mark.parametrize("chip", ["wormhole", "blackhole"])
def test_the_packer_adds_to_a_block_that_is_too_large_for_dst(chip, monkeypatch):
    monkeypatch.setenv(f"CORELANE_{chip.upper()}", "wolfpine")
    check((3, 1, 3), target=chip, fidelity=1)


@pytest.mark.parametrize("seed", [large(seed) for seed in range(24)])
def test_any_arrangement(seed):
    pick = random.Random(seed).choice
    tiles, dtypes = [pick([1, 2, 3, 4, 6]) for _ in "mkn"], [pick([BF16, np.float32, np.float16]) for _ in "ab"]
    check(tiles, dtypes, 32 * pick(range(tiles[1])), pick([False, True]), fidelity=pick([1, 2, 3]))


@pytest.mark.parametrize("turned", [large(False), large(True)])
def test_operands_beyond_the_first_megabyte(turned):
    check((1, 136, 1), skip=32 * 133, turned=turned)


@pytest.mark.slow
def test_an_operand_stays_in_its_register(monkeypatch):
    """By wolfpine's count of cycles. The unpackers need 64 for a product if they fetch both its tiles."""
    monkeypatch.setenv(f"CORELANE_{TARGET.upper()}", "wolfpine")
    monkeypatch.setenv("TT_SIM_COST_MODEL", "1")
    clocks = []
    for steps in (3, 5):
        check((2, 4, 2), steps=steps, fidelity=1)
        clocks += launcher.last_clocks
    assert (clocks[1] - clocks[0]) / (2 * 16) < 45


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rows", "tiles", "dtype", "skip", "turned"),
    [
        (1, (1, 2, 1), BF16, 0, True),
        large(1, (1, 40, 2), BF16, 32, False),
        large(1, (1, 3, 2), np.float32, 16, True),
        large(1, (1, 3, 1), np.float16, 5, False),
        large(2, (1, 36, 1), np.float32, 64, True),
        large(3, (1, 48, 3), BF16, 0, False),
    ],
)
def test_a_few_rows_by_a_matrix(rows, tiles, dtype, skip, turned):
    """They are stored as lines, and a processor moves them into tiles."""
    check(tiles, (dtype, dtype), skip, turned, rows=rows)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shape", "dtype"),
    [((96, 96), BF16), large((70, 250), BF16), large((160, 128), np.float32), large((32, 352), BF16)],
)
def test_the_packer_zeroes_and_rounds_a_sum_that_is_too_large_for_dst(shape, dtype):
    (m, n), rng = shape, np.random.default_rng(shape)

    @T.prim_func
    def twice(a: T.Tensor((2, m, 64), "bfloat16"), b: T.Tensor((64, n), "bfloat16"), out: T.Tensor((2, m, n), dtype)):
        with T.Kernel(2) as item:
            left, top = T.alloc_shared((m, 32), "bfloat16"), T.alloc_shared((32, n), "bfloat16")
            total = T.alloc_fragment(shape, "float32")
            T.clear(total)
            for step in T.serial(2 - item):
                T.copy(a[item, 0, step * 32], left)
                T.copy(b[step * 32, 0], top)
                T.gemm(left, top, total)
            T.copy(total, out[item, 0, 0])

    a, b = (rng.integers(-2, 3, size).astype(np.float32) for size in ((2, m, 64), (64, n)))
    kernel = T.compile(twice, target=TARGET, mapping={"grid": (1, 1)}, fidelity=1)
    kernel(*(tensors := (a.astype(BF16), b.astype(BF16), poisoned((2, m, n), dtype))))
    np.testing.assert_array_equal(tensors[2].astype(np.float32), [a[0] @ b, a[1, :, :32] @ b[:32]])
    (launch,) = kernel.lower(*tensors).compiled.kernel.launches
    (compute,) = (program.body for program in launch.programs if program.role == "compute")
    planner = MatmulPlanner(Facts({}), compute, 1, True)
    assert not walk.find(planner.planned(compute), Sweep)
