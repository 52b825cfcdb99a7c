import random

import numpy as np
import pytest
from handmade import box, kernel, loop, multicast_matmul, tensor

from corelane.dataflow import ir, stepping
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir.dtypes import float32, int8, int64
from corelane.dataflow.stepping.events import DependsOnData, TooManyEvents
from corelane.dataflow.stepping.lanes import probed_elements
from corelane.dataflow.stepping.machine import threads_of
from corelane.dataflow.stepping.wording import name_cores
from corelane.runtime.targets.interpreter import record

i, j, n = ir.Var("i"), ir.Var("j"), ir.Var("n")


@pytest.mark.parametrize("by", ["channels", "semaphores"])
def test_the_trace_is_the_same_with_and_without_data(by):
    matmul = multicast_matmul(20, 24, 12, 4, (2, 3), by)
    arrays = [np.ones(shape, np.float32) for shape in ((20, 12), (12, 24), (20, 24))]

    def outline(trace):
        return [(e.thread.number, e.kind, e.statement, e.value, e.cores, list(e.after), e.traffic()) for e in trace]

    assert outline(stepping.trace(matmul)) == outline(record(matmul, arrays))


def test_each_wait_is_paired_with_what_ended_it():
    (events,) = stepping.trace(multicast_matmul(8, 12, 12, 4, (2, 3), "semaphores")).launches
    assert [event.index for event in events] == list(range(len(events)))
    for event in events:
        causes = [events[index] for index in event.after]
        assert all(cause.index < event.index for cause in causes)
        if event.kind == "wait":
            assert [(cause.kind, cause.value, cause.core) for cause in causes] == [("push", event.value, event.core)]
        if event.kind == "semaphore_wait":
            remote = [cause for cause in causes if cause.core != event.core]
            assert sum(cause.value for cause in remote) == event.value


def test_control_by_data_stops_the_trace_only_if_it_synchronises():
    x, flag, buffer = tensor("x", (4,), int64), ir.Semaphore("flag"), ir.Buffer("buffer", int64, (2,))
    count = ir.Assign(n, ex.load(x, (ex.ZERO,)))
    gather = ir.Copy(box(x, (i,), (2,)), ex.whole(buffer))
    trace = stepping.trace(kernel((x,), [count, loop(i, n, gather)]))
    assert [(a.mode, a.extents, a.exact) for e in trace for a in e.accesses] == [
        ("read", (1,), True),
        ("read", (4,), False),
        ("write", (2,), False),
    ]
    with pytest.raises(DependsOnData):
        stepping.trace(kernel((x,), [count, loop(i, n, ir.Signal(flag, "add", ex.ONE))]))
    leave = ir.If(ex.eq(n, 0), (ir.Break(),))
    with pytest.raises(DependsOnData):
        stepping.trace(kernel((x,), [count, loop(i, 3, leave, ir.Signal(flag, "add", ex.ONE))]))


def test_an_endless_loop_without_events_meets_the_limit():
    with pytest.raises(TooManyEvents):
        stepping.trace(kernel((), [ir.While(ex.TRUE, ())]), limit=1000)


def random_index(rng, depth):
    if depth == 0:
        return rng.choice([i, j, n, ex.index(rng.randint(-3, 9))])
    a = random_index(rng, depth - 1)
    match rng.choice(["add", "add", "sub", "mul", "floordiv", "mod", "narrow"]):
        case "add" | "sub" as name:
            return ex.op(name, a, random_index(rng, depth - 1))
        case "narrow":
            return ex.cast(ex.op("add", ex.cast(a, int8), ex.const(rng.choice([1, 125]), int8)), int64)
        case name:
            return ex.op(name, a, ex.index(rng.randint(1, 4)))


def elements_of(trace):
    touched = np.zeros((24, 24), bool)
    for access in (access for event in trace for access in event.accesses):
        if access.elements is not None:
            touched.flat[access.elements] = True
        else:
            touched[tuple(slice(a, max(a, b)) for a, b in zip(*access.box(), strict=True))] = True
    return touched


def test_footprints_found_without_data_cover_those_of_a_run():
    rng, y, exact = random.Random(0), tensor("y", (24, 24)), 0
    for _ in range(400):
        indices = tuple(random_index(rng, rng.randint(0, 3)) for _ in range(2))
        store = ir.Store(y, indices, ex.const(1, float32), guarded=True)
        case, scalars = kernel((y,), [ir.Map((i, j), (3, 4), (store,))], scalars=(n,)), {"n": rng.randint(-2, 9)}
        out = np.zeros((24, 24), np.float32)
        assert (elements_of(record(case, [out], scalars)) == (out == 1)).all()
        trace = stepping.trace(case, scalars)
        assert (elements_of(trace) >= (out == 1)).all()
        (stream,) = stepping.streams(case, threads_of(case.launches[0]), scalars, tensors=frozenset([y]))
        for access in next(stream).accesses:
            assert access.exact or probed_elements(access).tolist() == np.flatnonzero(out).tolist()
        if all(access.exact for event in trace for access in event.accesses):
            assert (elements_of(trace) == (out == 1)).all()
            exact += 1
    assert exact > 100


def test_cores_are_named_as_ranges():
    assert name_cores([(1, 2)]) == "core (1, 2)"
    assert name_cores([(r, c) for r in range(3) for c in range(3) if r or c]) == "cores (0, 1:3), (1:3, 0:3)"
