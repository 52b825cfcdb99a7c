"""The iterations of a parallel loop must not depend on each other."""

import random
import warnings
from collections import Counter

import numpy as np
import pytest

import corelane as cl
from corelane.dataflow import ir
from corelane.dataflow.checker.proof import check
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir.dtypes import float32


def kernel_of(body, **settings):
    @cl.kernel(grid=(1, 1), target="interpreter", **settings)
    def looping(x, y, n=0):
        @cl.compute
        def work():
            body(x, y, n)

    return looping


def shifts(x, y, n):
    for i in cl.parallel(15):
        x[i + 1] = x[i]


def sums_into_one_element(x, y, n):
    total = cl.zeros((1,))
    for i in cl.parallel(16):
        total[0] += x[i]
    x[0] = total[0]


def reads_what_is_updated(x, y, n):
    for i in cl.parallel(16):
        cl.atomic("add", x, (0,), x[i])


def goes_wrong_in_a_late_iteration(x, y, n):
    for step in range(8, 2, -1):
        for i in cl.parallel(4):
            x[i] += x[i + step]


def halves(x, y, n):
    step = 8
    while step > 0:
        for i in cl.parallel(8):
            if i < step:
                x[i] += x[i + step]
        step //= 2


def swaps_at_a_loaded_place(x, y, n):
    base = y[0]
    for i in cl.parallel(4):
        at = base + 2 * i
        x[at], x[at + 1] = x[at + 1], x[at]


def lets_one_iteration_write(x, y, n):
    for i, j in cl.parallel(16, 4):
        if j == 0 and y[i] > 0:
            x[i] = 1


def is_never_reached(x, y, n):
    if n > 0:
        shifts(x, y, n)


def is_reached_by_data(x, y, n):
    if y[0] > 0:
        shifts(x, y, n)


def overwrites(x, y, n):
    for i in cl.parallel(16):
        x[i // 2] = i


def scatters(x, y, n):
    for i in cl.parallel(16):
        x[y[i]] = i


def moves(x, y, n):
    for i in cl.parallel(4):
        x[i] = y[i + n]


@pytest.mark.parametrize(
    ("body", "status", "words"),
    [
        (shifts, "faulty", "iteration 1 reads x[1], and iteration 0 writes x[1]"),
        (sums_into_one_element, "faulty", "race on `total`"),
        (reads_what_is_updated, "faulty", "iteration 0 reads x[0], and iteration 1 atomically updates x[0]"),
        (goes_wrong_in_a_late_iteration, "faulty", "iteration 0 reads x[3], and iteration 3 writes x[3]"),
        (halves, "proved", ""),
        (swaps_at_a_loaded_place, "proved", ""),
        (lets_one_iteration_write, "proved", ""),
        (is_never_reached, "proved", ""),
        (is_reached_by_data, "not proved", "depends on data"),
        (overwrites, "not proved", "write x[0], and any may win"),
        (scatters, "not proved", "depends on data"),
    ],
)
def test_the_verdict(body, status, words):
    verdict = cl.check(kernel_of(body), np.zeros(16, np.float32), np.arange(16))
    assert verdict.status == status and words in str(verdict), verdict


def test_a_scalar_that_decides_it_gets_a_verdict_of_its_own():
    def body(x, y, n):
        block = cl.zeros((16,))
        for i in cl.parallel(4):
            if i < n:
                block[0] += 1
        x[0] = block[0]

    kernel, x = kernel_of(body), np.zeros(1, np.float32)
    kernel(x, np.zeros(1), 1)
    with pytest.raises(cl.RaceError):
        kernel(x, np.zeros(1), 2)
    assert x[0] == 1


def test_iterations_meet_through_arguments_that_share_memory():
    kernel, memory = kernel_of(moves), np.zeros(16, np.float32)
    for x, y, n in ((memory, memory, 0), (memory, memory, 4), (memory[1:], memory, 1), (memory[::2], memory[1::2], 0)):
        assert cl.check(kernel, x, y, n).status == "proved"
    for x, y, n in ((memory, memory, 3), (memory[1:], memory, 0), (memory, memory.view(np.int16), 0)):
        assert "race on `y` and `x`" in str(cl.check(kernel, x, y, n).error)


def test_a_checked_run_follows_the_iterations():
    x = np.zeros(16, np.float32)
    with warnings.catch_warnings(action="error"):
        kernel_of(scatters, check="run")(x, np.arange(16))
        kernel_of(is_reached_by_data, check="run")(x, np.zeros(1))
    with pytest.warns(cl.KernelWarning, match=r"write x\[0\], and any may win"):
        kernel_of(scatters, check="run")(x[:8], np.arange(16) // 2)
    with pytest.raises(cl.RaceError, match="in a parallel loop"):
        kernel_of(is_reached_by_data, check="run")(x, np.ones(1))


def random_loop(rng):
    """A kernel, and its verdict from following every iteration in plain Python."""
    i, j, k, outer, at = map(ir.Var, ("i", "j", "k", "outer", "at"))
    size, shape = 40, (rng.randint(1, 4), rng.randint(1, 3))
    x = ir.Tensor("x", float32, (ex.index(size),), (ex.ONE,))
    inner, limit, skipped = rng.randint(1, 2), rng.randint(0, 4), rng.random() < 0.3

    def formula():
        return (
            [rng.choice((0, 1, 1, 3, -3, 4, 8, 12)) for _ in range(4)],
            rng.choice((0, 0, 1, 20)),
            rng.choice((7, 0, 0)),
        )

    def expression(weights, offset, modulus):
        total = ex.index(offset)
        for weight, var in zip(weights, (i, j, k, outer), strict=True):
            total = ex.add(total, ex.mul(var, weight))
        return ex.mod(total, modulus) if modulus else total

    def element(weights, offset, modulus, *values):
        total = offset + sum(weight * value for weight, value in zip(weights, values, strict=True))
        return total % modulus if modulus else total

    written = formula()
    read = rng.choice((written, written, formula(), (written[0], written[1] + rng.randint(1, 9), written[2])))
    value = ir.Load(x, (expression(*read),), ex.const(0, float32))
    body = (ir.Assign(at, expression(*written)), ir.Store(x, (at,), value, guarded=True))
    if skipped:
        body = (ir.If(ex.lt(ex.add(i, outer), limit), body),)
    loop = ir.Map((i, j), shape, (ir.For(k, ex.ZERO, ex.index(inner), ex.ONE, body),))
    program = ir.Program("work", "compute", (ir.For(outer, ex.ZERO, ex.index(2), ex.ONE, (loop,)),))
    kernel, status = ir.Kernel("random", (x,), (), (ir.Launch((1, 1), (program,)),)), "proved"
    for n in range(2):
        steps = [step for step in np.ndindex(*shape, inner) if not skipped or step[0] + n < limit]
        for a, b in ((a, b) for a in steps for b in steps if a[:2] != b[:2] and 0 <= element(*written, *a, n) < size):
            if element(*written, *a, n) == element(*read, *b, n):
                return kernel, "faulty"
            if element(*written, *a, n) == element(*written, *b, n):
                status = "not proved"
    return kernel, status


def test_random_loops_get_the_verdict_of_a_plain_enumeration():
    seen = Counter()
    for seed in range(100):
        kernel, status = random_loop(random.Random(seed))
        assert check(kernel).status == status, seed
        seen[status] += 1
    assert len(seen) == 3
