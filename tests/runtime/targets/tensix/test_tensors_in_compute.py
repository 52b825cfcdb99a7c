"""A compute program's tensors, atomics on tensors, and more movers than a core has processors for."""

import numpy as np
import pytest
from blockwise import poisoned
from routed_kernels import CASES, computing, numbers
from wormhole_harness import HAS_LIBTTSIM, TARGET

import corelane as cl

pytestmark = pytest.mark.slow
GRID = (3, 4) if HAS_LIBTTSIM else (1, 2)
CORES = GRID[0] * GRID[1]


@pytest.mark.parametrize("name", CASES)
def test_reads_and_writes(name):
    kernel, arguments, want = CASES[name](target=TARGET)
    kernel(*arguments)
    np.testing.assert_array_equal(arguments[0], want)


@pytest.mark.parametrize("role", [cl.compute, cl.datamovement])
def test_every_core_draws_other_tickets(role):
    @cl.kernel(grid=GRID, target=TARGET)
    def draw(drawn, counter):
        @role
        def program():
            for turn in range(3):
                drawn[*cl.core(), turn] = cl.atomic("add", counter, 1, 1)

    drawn, counter = poisoned((*GRID, 3), np.int32), np.zeros(2, np.int32)
    draw(drawn, counter)
    assert sorted(drawn.ravel()) == list(range(3 * CORES)) and counter.tolist() == [0, 3 * CORES]


@pytest.mark.parametrize(("op", "combine"), [("add", np.add), ("max", np.maximum)])
def test_rows_that_collide(op, combine):
    def program(out, x, table):
        row, column = cl.core()
        for i, j in cl.parallel(4, 24):
            cl.atomic(op, out, (table[i], j), x[i, j] + row - column)

    out, x, table = numbers(3, 20), numbers(4, 24), np.int32([2, 0, 2, 5])
    want = out.copy()
    for row, column in np.ndindex(GRID):
        combine.at(want, table[:3], x[:3, :20] + row - column)
    computing(program, {"target": TARGET}, GRID)(out, x, table)
    np.testing.assert_array_equal(out, want)


def test_a_block_of_atomics_is_added_by_the_vector_unit():
    def program(out, x, table):
        for i, j in cl.parallel(32, 32):
            if i < table[0]:
                cl.atomic("add", out, (i, j), x[i, j])

    for rows in (32, 3):
        out, x = np.ones((32, 32), np.float32), numbers(32, 32)
        computing(program, {"target": TARGET}, GRID)(out, x, np.int32([rows]))
        np.testing.assert_array_equal(out, 1 + CORES * x * (np.arange(32) < rows)[:, None])


def relay(stages, last_waits_for=1):
    @cl.kernel(grid=(1, 1), target=TARGET, check=False)
    def chain(out):
        turns = [cl.Semaphore() for _ in range(stages + 1)]
        for n in range(stages):

            def stage(n=n):
                for lap in range(2):
                    if n or lap:
                        turns[n].wait(last_waits_for if n == stages - 1 else 1, reset=0)
                    out[0] = out[0] * 10 + n + 1
                    turns[(n + 1) % stages].increment()

            cl.datamovement(stage)

    out = np.zeros(1, np.int64)
    chain(out)
    return out[0]


@pytest.mark.parametrize(("stages", "digits"), [(3, 123123), (5, 1234512345)])
def test_movers_that_share_a_processor_take_turns(stages, digits):
    assert relay(stages) == digits


def test_a_hang_among_them_is_reported():
    with pytest.raises(cl.DeadlockError, match=r"test_tensors_in_compute.py:\d+: `stage.*waits for semaphore"):
        relay(5, last_waits_for=7)
