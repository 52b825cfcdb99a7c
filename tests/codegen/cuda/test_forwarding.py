"""Load forwarding. The checker must prove what it leaves, and the interpreter get the same results from it."""

from dataclasses import replace

import numpy as np
import pytest
from blockwise import poisoned
from fuzz import movement
from gpu import cases

import corelane as cl
from benchmarks.talking_kernels import summa, systolic
from corelane.codegen.cuda.fitting import fit
from corelane.codegen.cuda.forwarding import forwarded
from corelane.dataflow import ir
from corelane.dataflow.checker.proof import check
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir import walk
from corelane.dataflow.ir.verify import verify
from corelane.dataflow.stepping import named_scalars
from corelane.runtime.driver.session import session
from corelane.runtime.driver.verdicts import aliases_of, copies
from corelane.runtime.targets.interpreter import record
from examples.matmul_semaphores import matmul


class Confirmer:
    """Watches launches, and counts those that talk no more."""

    def __init__(self):
        self.notes, self.changed, self.silent = [], 0, 0

    def __call__(self, launch):
        before = launch.compiled.job(launch.aliased).kernel
        launches = tuple(forwarded(before, each, launch.aliased, self.notes.append) for each in before.launches)
        if launches == before.launches:
            return
        verify(after := replace(before, launches=launches))
        scalars, aliases = named_scalars(before, launch.scalars), aliases_of(before, launch)
        assert check(after, scalars, aliases).status == "proved"
        results = [copies(before, launch.tensors, aliases) for _ in range(2)]
        for kernel, arrays in zip((before, after), results, strict=True):
            record(kernel, arrays, scalars)
        assert [x.tobytes() for x in results[0]] == [x.tobytes() for x in results[1]]
        self.changed += 1
        self.silent += not any(walk.communicates(s) for each in launches for s in walk.launch_statements(each))


@pytest.fixture
def confirmer():
    with session(observers=[watcher := Confirmer()]):
        yield watcher


def operands(m, n, k, dtype="f2"):
    rng = np.random.default_rng(0)
    return rng.integers(-2, 3, (m, k)).astype(dtype), rng.integers(-2, 3, (k, n)).astype(dtype), poisoned((m, n), "f4")


@pytest.mark.parametrize("kernel", [matmul, summa, systolic])
def test_operands_that_are_only_passed_on_are_loaded_instead(confirmer, kernel):
    a, b, out = operands(30, 40, 27)
    kernel.using(grid=(2, 3), target="interpreter")(a, b, out, 8, 8, 4)
    np.testing.assert_array_equal(out, a @ b)
    assert confirmer.silent == 1


@pytest.mark.slow
@pytest.mark.parametrize(("kernel", "grid"), cases([(summa, (2, 2))], (summa, (5, 7)), (systolic, (4, 3))))
def test_forwarded_products_on_the_gpu(gpu, kernel, grid):
    a, b, out = operands(400, 520, 296)
    kernel.using(grid=grid)(a, b, out)
    np.testing.assert_array_equal(out, a.astype("f4") @ b)
    assert gpu.notes.count("loaded by each core for itself") == 2


def carousel(x, out, twist=None):
    """Blocks go round a ring of cores, and each core writes out all that it sees."""
    (_, count), (_, me) = cl.grid_shape(), cl.core()
    blocks, room, arrived = cl.CircularBuffer((2, 8), x.dtype), cl.Semaphore(), cl.Semaphore()

    @cl.datamovement
    def turn():
        now = blocks.reserve()
        cl.copy(x.block(me, 0), now).wait()
        if twist == "patched":
            now[0, 0] = 7
        for step in range(count - 1):
            following = blocks.reserve()
            room.increment(to=(0, (me + 1) % count))
            room.wait_at_least(step + 1 + (twist == "stuck"))
            cl.copy(now, following, to=(0, (me - 1) % count)).wait()
            arrived.increment(to=(0, (me - 1) % count))
            blocks.push()
            arrived.wait_at_least(step + 1)
            now = following
        blocks.push()

    @cl.datamovement
    def write():
        for step in range(count):
            with blocks.wait() as block:
                cl.copy(block, out.block(me, step)).wait()


@pytest.mark.parametrize(("twist", "reason"), [(None, "by each core"), ("patched", "computes them")])
def test_a_block_is_traced_through_any_number_of_cores(confirmer, twist, reason):
    x, out = np.arange(80, dtype="f4").reshape(10, 8), poisoned((10, 40), "f4")
    cl.kernel(carousel, grid=(1, 5), target="interpreter")(x, out, twist)
    x[::2, 0] = 7 if twist else x[::2, 0]
    np.testing.assert_array_equal(out, np.hstack([np.roll(x, -2 * step, 0) for step in range(5)]))
    assert reason in confirmer.notes[0] and confirmer.silent == (twist is None)


def test_a_handshake_that_hangs_is_kept(confirmer):
    x, out = np.zeros((10, 8), "f4"), poisoned((10, 40), "f4")
    with pytest.raises(cl.DeadlockError):
        cl.kernel(carousel, grid=(1, 5), target="interpreter", check=False)(x, out, "stuck")
    assert "do not all arrive" in confirmer.notes[0] and not confirmer.changed


def hand_over(x, table, out, rounds, also=None):
    """Core 0 gathers rows for core 1. The message may also tell core 1 that core 0 has written something."""
    rows, pipe, me = cl.CircularBuffer((8,), x.dtype), cl.Pipe(), cl.core()[1]

    @cl.datamovement
    def move():
        for t in range(rounds):
            with rows.reserve() as slot:
                if me == 0:
                    if also == "tells":
                        out[t, 1, 0] = 5
                    cl.copy(x[table[t]], slot).wait()
                    pipe.send(slot, to=(0, 1)).wait()
                else:
                    pipe.receive(slot, sender=(0, 0)).wait()
            with rows.wait() as slot:
                cl.copy(slot, out[t, me]).wait()


def test_gathers_and_loops_whose_length_comes_at_launch(confirmer):
    @cl.kernel(grid=(1, 2), target="interpreter")
    def gather(x, table: cl.Tensor(("n",)), out: cl.Tensor(("n", 2, 8))):
        hand_over(x, table, out, out.shape[0])

    x, table, out = np.arange(80, dtype="f4").reshape(10, 8), np.array([7, 0, 3]), poisoned((3, 2, 8), "f4")
    gather(x, table, out)
    np.testing.assert_array_equal(out, np.stack([x[table]] * 2, 1))
    assert confirmer.silent == 1


def test_a_message_that_also_orders_writes_is_kept(confirmer):
    x, table, out = np.arange(80, dtype="f4").reshape(10, 8), np.array([7, 0, 3]), poisoned((3, 2, 8), "f4")
    cl.kernel(hand_over, grid=(1, 2), target="interpreter")(x, table, out, 3, "tells")
    assert "may order other accesses" in confirmer.notes[0] and not confirmer.changed


def test_a_tensor_that_the_launch_may_write_is_not_loaded_again(confirmer):
    a = np.zeros((8, 8), "f4")
    matmul.using(grid=(1, 2), target="interpreter", check=False)(a, a, a, 8, 8, 8)
    assert "may write `a`" in confirmer.notes[0] and not confirmer.changed


@pytest.mark.parametrize("seeds", [range(12), pytest.param(range(12, 300), marks=pytest.mark.slow)])
def test_random_movement(confirmer, seeds):
    for case in map(movement.random_case, seeds):
        if "to=" in case.source or "Pipe" in case.source:
            case.check(target="interpreter")
    assert confirmer.changed


@pytest.mark.parametrize("seed", range(20))
def test_a_formula_is_found_for_any_sum_modulo_a_constant(seed):
    rng, variables = np.random.default_rng(seed), [ir.Var("a"), ir.Var("b")]
    a, b = (points := np.argwhere(np.ones((12, 7)))).T
    x, y, z, start = rng.integers(-3, 4, 4)
    values = a // 4 * x + a % 4 * y + b * z + start
    values = (values + b * (z == 0)) % 7 * 3 + 1 if seed % 2 else values
    formula = fit(variables, points, values)
    filled = [
        walk.substitute(formula, dict(zip(variables, map(ex.index, row), strict=True))) for row in points.tolist()
    ]
    assert list(map(ex.constant, filled)) == list(values)
    assert fit(variables, points, rng.integers(0, 50, len(points))) is None
