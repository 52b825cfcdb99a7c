import math

import numpy as np
import pytest
from handmade import COLUMN, box, cores, fill, kernel, loop, multicast_matmul, tensor

from corelane.dataflow import ir
from corelane.dataflow.errors import BoundsError, DeadlockError, DeviceError, Span
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir.dtypes import DTYPES, bfloat16, float32, float64, int8, int32, int64, uint8
from corelane.dataflow.ir.operations import OPERATIONS
from corelane.runtime.targets.interpreter import interpret, record

i, j, v = ir.Var("i"), ir.Var("j"), ir.Var("v")


@pytest.mark.parametrize("by", ["channels", "semaphores"])
def test_multicast_matmul_with_overhang(by):
    rng = np.random.default_rng(0)
    a, b = rng.standard_normal((37, 29), np.float32), rng.standard_normal((29, 50), np.float32)
    out = np.full((37, 50), np.nan, np.float32)
    trace = record(multicast_matmul(37, 50, 29, 8, (2, 3), by), [a, b, out])
    np.testing.assert_allclose(out, a @ b, atol=1e-5)
    assert trace.traffic() == (3 * a.nbytes + 3 * b.nbytes, out.nbytes)


def test_pipes_pass_blocks_round_a_ring_of_cores():
    x, y = tensor("x", (8,)), tensor("y", (8,))
    mine, theirs = (ex.whole(ir.Buffer(name, float32, (2,))) for name in ("mine", "theirs"))
    pipe, both, at = ir.Pipe("pipe"), ir.Transfer("both"), (ex.mul(COLUMN, 2),)
    body = [
        ir.Copy(box(x, at, (2,)), mine),
        ir.Send(pipe, mine, cores(0, ex.mod(ex.add(COLUMN, 1), 4)), both),
        ir.Receive(pipe, theirs, cores(0, ex.mod(ex.sub(COLUMN, 1), 4)), both),
        ir.Await(both),
        ir.Copy(theirs, box(y, at, (2,))),
    ]
    data, out = np.arange(8, dtype=np.float32), np.zeros(8, np.float32)
    interpret(kernel((x, y), body, grid=(1, 4)), [data, out])
    np.testing.assert_array_equal(out, np.roll(data, 2))


def test_a_copy_that_is_not_awaited_leaves_poison():
    x, y, buffer = tensor("x", (2,)), tensor("y", (2,)), ex.whole(ir.Buffer("buffer", float32, (2,)))
    late = ir.Transfer("late")
    body = [ir.Copy(box(x, (0,), (2,)), buffer, late), ir.Copy(buffer, box(y, (0,), (2,))), ir.Await(late)]
    out = np.zeros(2, np.float32)
    interpret(kernel((x, y), body), [np.ones(2, np.float32), out])
    assert np.isnan(out).all()


def test_overhang_on_both_sides_reads_the_pad():
    x, y, buffer = tensor("x", (2,)), tensor("y", (5,)), ex.whole(ir.Buffer("buffer", float32, (5,)))
    body = [ir.Copy(box(x, (-1,), (5,)), buffer, pad=ex.const(9, float32)), ir.Copy(buffer, box(y, (0,), (5,)))]
    out = np.zeros(5, np.float32)
    interpret(kernel((x, y), body), [np.array([1, 2], np.float32), out])
    assert out.tolist() == [9, 1, 2, 9, 9]


def test_lanes_of_a_map_leave_loops_on_their_own():
    x, y = tensor("x", (30,), int64), tensor("y", (30,), int64)
    iteration = (
        ir.If(ex.eq(v, 1), (ir.Break(),)),
        ir.Assign(j, ex.add(j, 1)),
        ir.If(ex.eq(ex.mod(v, 2), 0), (ir.Assign(v, ex.floordiv(v, 2)), ir.Continue())),
        ir.Assign(v, ex.add(ex.mul(v, 3), 1)),
    )
    body = (ir.Assign(v, ex.load(x, (i,))), ir.Assign(j, ex.ZERO), ir.While(ex.TRUE, iteration), ir.Store(y, (i,), j))
    out = np.zeros(30, np.int64)
    interpret(kernel((x, y), [ir.Map((i,), (30,), body)]), [np.arange(1, 31), out])

    def collatz(n):
        return 0 if n == 1 else 1 + collatz(3 * n + 1 if n % 2 else n // 2)

    assert out.tolist() == [collatz(n) for n in range(1, 31)]


def test_a_bad_index_counts_only_on_the_chosen_side():
    y, buffer = tensor("y", (6,)), ir.Buffer("buffer", float32, (4,))

    def run(bound):
        value = ex.where(ex.lt(i, bound), ex.load(buffer, (i,)), ex.const(-1, float32))
        out = np.zeros(6, np.float32)
        interpret(kernel((y,), [fill(buffer, 2), ir.Map((i,), (6,), (ir.Store(y, (i,), value),))]), [out])
        return out.tolist()

    assert run(4) == [2, 2, 2, 2, -1, -1]
    with pytest.raises(BoundsError, match=r"index \[4\] is outside `buffer`"):
        run(5)


def test_atomics_count_every_lane_and_give_old_values():
    total, tickets = tensor("total", (2,), int64), tensor("tickets", (2, 5), int64)
    body = (
        ir.Atomic("add", total, (ex.ZERO,), i),
        ir.Atomic("add", total, (ex.index(7),), i),
        ir.Atomic("add", total, (ex.ONE,), ex.ONE, v),
        ir.Store(tickets, (COLUMN, i), v),
    )
    last = ir.Atomic("max", total, (ex.ZERO,), ex.ZERO, j)
    sums, out = np.zeros(2, np.int64), np.zeros((2, 5), np.int64)
    interpret(kernel((total, tickets), [ir.Map((i,), (5,), body), last], grid=(1, 2)), [sums, out])
    assert sums.tolist() == [20, 10] and sorted(out.ravel()) == list(range(10))


def test_reduce_scan_and_transposed_matmul():
    x = np.random.default_rng(1).integers(-4, 5, (3, 4)).astype(bfloat16.numpy)
    wide = x.astype(np.float32)
    source = ex.whole(ir.Buffer("source", bfloat16, (3, 4)))
    flipped = ir.Region(source.memory, source.origin, (4, 3), (1, 0))
    cases = [
        (lambda dst: ir.Reduce("max", dst, source, 1), wide.max(1)),
        (lambda dst: ir.Reduce("add", dst, source, 0, accumulate=True), wide.sum(0) + 1),
        (lambda dst: ir.Scan("add", dst, source, 1, reverse=True), wide[:, ::-1].cumsum(1)[:, ::-1]),
        (lambda dst: ir.Matmul(dst, flipped, source, accumulate=False), wide.T @ wide),
    ]
    for make, expected in cases:
        a, y = tensor("a", (3, 4), bfloat16), tensor("y", expected.shape)
        dst = ex.whole(ir.Buffer("dst", float32, expected.shape))
        body = [ir.Copy(box(a, (0, 0), (3, 4)), source), fill(dst.memory, 1), make(dst)]
        out = np.zeros(expected.shape, np.float32)
        interpret(kernel((a, y), [*body, ir.Copy(dst, box(y, dst.origin, dst.shape))]), [x, out])
        np.testing.assert_array_equal(out, expected)


def both_ways(build, dtype, pairs):
    """An expression's values when the stream computes it from variables, and when lanes compute it from loads."""
    a, b = ir.Var("a", dtype), ir.Var("b", dtype)
    result = build(a, b).dtype
    x, y = tensor("x", (len(pairs), 2), dtype), tensor("y", (2, len(pairs)), result)
    first, second = (ex.load(x, (i, ex.index(n))) for n in range(2))
    r = ir.Var("r", result)
    stream = [ir.Assign(a, first), ir.Assign(b, second), ir.Assign(r, build(a, b)), ir.Store(y, (ex.ZERO, i), r)]
    lanes = ir.Map((i,), (len(pairs),), (ir.Store(y, (ex.ONE, i), build(first, second)),))
    out = np.zeros((2, len(pairs)), result.numpy)
    interpret(kernel((x, y), [loop(i, len(pairs), *stream), lanes]), [np.array(pairs, dtype.numpy), out])
    np.testing.assert_array_equal(out[0], out[1])
    return out[0].tolist()


@pytest.mark.parametrize("name", ["bool", "int8", "uint16", "int64", "uint64", "float32"])
def test_streams_and_lanes_agree_on_every_operation(name):
    dtype = DTYPES[name]
    if dtype.is_float:
        values = [math.nan, -math.inf, -2.5, 0.0, 0.75]
    else:
        low, high = dtype.limits
        values = sorted({min(max(n, low), high) for n in (low, -1, 0, 3, dtype.bits, high)})
    pairs = [(a, b) for a in values for b in values]
    for row in OPERATIONS.values():
        if row.accepts(dtype) and row.takes != "mx":
            both_ways(lambda *args, row=row: ex.op(row.name, *args[: row.arity]), dtype, pairs)


def test_edge_values_of_operations_and_casts():
    def op(name):
        return lambda a, b: ex.op(name, a, b)

    def cast(dtype, source, values):
        return both_ways(lambda a, _: ex.cast(a, dtype), source, [(value, 0) for value in values])

    assert both_ways(op("floordiv"), int8, [(-7, 2), (5, 0), (-128, -1)]) == [-4, 0, -128]
    assert both_ways(op("shr"), int8, [(-8, 1), (-8, 8), (8, -1)]) == [-4, -1, 0]
    assert both_ways(op("mul"), int64, [(1 << 62, 6)]) == [-(1 << 63)]
    assert cast(int64, float64, [math.nan, 1e30, -1e30, -2.9]) == [0, (1 << 63) - 1, -(1 << 63), -2]
    assert cast(uint8, float32, [-3.0, 255.9, 300.0]) == [0, 255, 255]
    assert cast(int8, int32, [200]) == [-56]
    assert cast(bfloat16, float64, [1 + 2**-8 + 2**-40]) == [1.0]  # through float32, the tie goes to even


def test_a_deadlock_lists_each_blocked_program_with_its_line():
    ring, flag = ir.Ring("ring", float32, (1,), 1), ir.Semaphore("flag")
    waits = [ir.Wait(ir.Slot("slot", ring), span=Span("k.py", 3))]
    polls = [ir.SemaphoreWait(flag, "ge", ex.ONE, span=Span("k.py", 7))]
    with pytest.raises(DeadlockError) as caught:
        interpret(kernel((), waits, polls, grid=(2, 2)), [])
    assert "k.py:7: deadlock: `program1` on cores (0:2, 0:2) waits for at least 1 on `flag`" in str(caught.value)
    assert "k.py:3: `program0` on cores (0:2, 0:2) waits for 1 block of `ring`" in str(caught.value)


def test_a_core_that_spins_on_memory_lets_the_others_run():
    flag = tensor("flag", (1,), int64)
    spin = ir.While(ex.eq(v, 0), (ir.Atomic("or", flag, (ex.ZERO,), ex.ZERO, v),))
    out = np.zeros(1, np.int64)
    interpret(kernel((flag,), [spin], [ir.Atomic("add", flag, (ex.ZERO,), ex.index(5))]), [out])
    assert out[0] == 5


def test_a_failed_assert_names_its_values():
    check = ir.Check(ex.lt(i, 2), "assert", "i is {}", (i,))
    for statement in (loop(i, 3, check), ir.Map((i,), (3,), (check,))):
        with pytest.raises(DeviceError, match="i is 2"):
            interpret(kernel((), [statement]), [])
