"""The work of compiling grows about linearly with the traced program. It is counted in calls, and not timed."""

import sys
import tracemalloc

import numpy as np
import pytest
from like_python import INPUT, explicitly, in_python, in_tiles

import corelane as cl
import corelane.tile as T
from corelane.dataflow.frontend.engine import builder

pytestmark = pytest.mark.filterwarnings("ignore:overflow encountered", "ignore:`o` is written only in part")


def calls(action, most=10**8):
    """How many functions of Python it enters. Past `most` it is stopped."""
    count = 0

    def note(frame, event, argument):
        nonlocal count
        count += 1
        if count > most:
            pytest.fail(f"more than {most} calls")

    before = sys.gettrace()
    sys.settrace(note)
    try:
        action()
    finally:
        sys.settrace(before)
    return count


def block_updates(n, x, o, full):
    block = full((4,), x[0])
    for _ in tuple(range(n)):
        block = block * block + 1
    o[0] = block.sum()


def sum_of_blocks(n, x, o, full):
    block = full((4,), x[0])
    o[0] = sum([block * i for i in range(n)])[1]


def branches(n, x, o, full):
    value = x[0]
    for i in tuple(range(n)):
        if value % 3 == i % 3:
            value = value * 5 + i
    o[0] = value


@pytest.mark.parametrize("program", [block_updates, sum_of_blocks, branches])
def test_three_times_the_program_is_about_three_times_the_work(program, monkeypatch):
    def run(n):
        wanted = in_python(lambda x, o: program(n, x, o, np.full))
        assert explicitly(lambda x, o: program(n, x, o, cl.full), "host") == wanted

    monkeypatch.delenv("CORELANE_VERIFY")
    run(1)  # imports
    small = calls(lambda: run(50))  # past the length at which expressions are split
    assert calls(lambda: run(150)) < 3.5 * small


def hashed(value, rounds):
    for _ in tuple(range(rounds)):
        value = value ^ (value >> 3) + 1
    return value


def test_a_long_formula_of_the_outer_function():
    @cl.kernel(grid=(2, 1), target="interpreter")
    def kernel(x, o):
        row, _ = cl.core()
        formula = hashed(row + 77, 300) + sum(x[i % 8] for i in range(300))

        @cl.compute
        def compute():
            o[row] = formula

    o = np.full(2, -1)
    calls(lambda: kernel(INPUT, o), most=2_000_000)
    assert o.tolist() == [hashed(row + 77, 300) + sum(INPUT[i % 8] for i in range(300)) for row in (0, 1)]


def test_a_hash_before_a_tile_kernel_and_a_chain_of_indices_inside_one():
    @T.jit(target="interpreter")
    def kernel(o: T.Tensor((4,), T.int32), seed: T.int32):
        key = hashed(seed, 40)
        with T.Kernel(1):
            for i in T.Parallel(4):
                at = i
                for _ in tuple(range(40)):
                    at = at + at - i
                o[at] += key + i

    o = np.zeros(4, np.int32)
    calls(lambda: kernel(o, 77), most=3_000_000)
    assert o.tolist() == [hashed(77, 40) + i for i in range(4)]


@pytest.mark.parametrize("run", [explicitly, in_tiles])
def test_expressions_that_are_long_or_share_their_parts(run):
    def function(x, o):
        o[0] = sum([x[i % 8] for i in range(300)])
        o[3] = max(x[i % 8] * i for i in range(100))
        o[1] = x[1] ** (2**31 - 1)
        o[2] = x[0] in tuple(range(-250, 6))

    assert run(function) == in_python(function)


def test_a_split_expression_is_still_guarded():
    def function(x, o):
        block = cl.iota(8) + 0
        for i in range(x[0] + 2, x[0] + 5):
            o[i - 7] = cl.where(i < 8, sum((block[i],) * 100), -1)

    assert explicitly(function)[:3] == [700, -1, -1]


def test_a_slice_after_a_long_chain_has_its_length():
    def function(x, o):
        block, a, b = cl.iota(8) + 0, x[3], x[3]
        for _ in tuple(range(200)):
            a, b = b, a + b
        end = a + 4
        o[0] = block[a:end].sum()

    assert explicitly(function)[0] == 6


def nested(depth, x):
    total = 0
    for _ in range(x[5]):
        total += nested(depth - 1, x) if depth else 0.5
    return total


def test_nested_loops_are_not_traced_exponentially_often():
    def function(x, o):
        o[0] = 2 * nested(15, x)

    calls(lambda: np.testing.assert_equal(explicitly(function), in_python(function)), most=2_000_000)


def a_huge_comprehension(x, o):
    o[0] = len([i for i in range(10**9)])  # noqa: C416


def a_huge_nest(x, o):
    for _ in cl.unroll(range(4096)):
        for _ in cl.unroll(range(4096)):
            o[0] += 1


def a_huge_unroll(x, o):
    for _ in cl.unroll(range(10**8)):
        pass


@pytest.mark.parametrize("function", [a_huge_comprehension, a_huge_nest, a_huge_unroll])
def test_a_huge_program_is_refused_at_once(function):
    def refused():
        with pytest.raises(cl.CompileError, match="exceeds 500,000 steps") as caught:
            explicitly(function)
        assert caught.value.span.file == __file__

    tracemalloc.start()
    try:
        calls(refused, most=100_000)
        assert tracemalloc.get_traced_memory()[1] < 50 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("limit", ["STEP_LIMIT", "STATEMENT_LIMIT"])
def test_a_recursion_that_branches_meets_a_limit(limit, monkeypatch):
    def fibonacci(value, n):
        return value if n < 2 else fibonacci(value, n - 1) + fibonacci(value, n - 2)

    def function(x, o):
        o[0] = fibonacci(x[0], 35)

    monkeypatch.setattr(builder, limit, 500)
    with pytest.raises(cl.CompileError, match="this program exceeds"):
        explicitly(function)
