"""The checker against a search of all interleavings and against mutants, and the edges of its rules."""

from pathlib import Path

import numpy as np
import pytest
from handmade import COLUMN, box, cores, fill, kernel, loop, multicast_matmul, tensor
from interleavings import compare
from mutants import judge, launches_of
from ttl_harness import run_edited

from corelane.dataflow import ir
from corelane.dataflow.checker.proof import check, check_run
from corelane.dataflow.errors import BoundsError, DeadlockError, ProtocolError, RaceError
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir.dtypes import float32, int64
from corelane.runtime.targets.interpreter import record

EXAMPLES = Path(__file__).parents[3] / "examples"
ONE = ex.const(1, float32)
i = ir.Var("i")

# Faulty programs that pass as proved if one rule is taken out: that later signals can refute a claim, that they can
# overtake a wait, that a multicast lands core by core, and that sets must be ordered.
SUBTLE = [42, 1053, 7068, 7527, 60, 129, 363, 948, 1386, 1464, 57, 102]


def test_no_faulty_program_is_proved():
    outcomes = compare([*range(200), *SUBTLE], most_states=1500)
    assert not [key for key in outcomes if key[1] == "proved" and key[0] not in ("sound", "too large")]
    sound = {said: len(seeds) for (truth, said), seeds in outcomes.items() if truth == "sound"}
    assert sound.keys() <= {"proved", "not proved", "RaceError on a semaphore"}
    assert sound["proved"] > 0.8 * sum(sound.values()) > 50
    assert not any(
        set(seeds) & set(SUBTLE) for (truth, _), seeds in outcomes.items() if truth in ("sound", "too large")
    )


@pytest.mark.parametrize(("name", "every"), [("matmul_semaphores", 3), ("stencil", 7), ("matmul", 7)])
def test_mutants_of_the_examples(name, every):
    (launch,) = launches_of(EXAMPLES / f"{name}.py")
    counts, survivors = judge(*launch, every)
    assert not survivors and sum(n for (_, outcome), n in counts.items() if outcome != "harmless") > counts.total() / 2


def test_mutants_of_the_reference_matmul(shared):
    (launch,) = launches_of(shared / "programs/custom_dm_matmul.py")
    counts, survivors = judge(*launch, 3)
    assert not survivors and counts.total() > 40


def test_the_reference_matmul_is_refused_at_its_wrong_count_on_a_larger_grid(shared, tmp_path):
    source = shared / "programs/custom_dm_matmul.py"
    with pytest.raises(DeadlockError, match="waits for 1 on `lhs_receiver_ready`, but can miss that value") as caught:
        run_edited(source, tmp_path, {r"grid=\(2, 2\)": "grid=(3, 3)", "128, 128": "192, 192"}, "interpreter")
    assert "wait(GK - 1" in source.read_text().splitlines()[caught.value.span.line - 1]


@pytest.mark.parametrize("by", ["channels", "semaphores"])
def test_a_checked_run_agrees_with_the_proof(by):
    matmul, arrays = multicast_matmul(8, 12, 12, 4, (2, 3), by), [np.ones((n, 12), np.float32) for n in (8, 12, 8)]
    assert check_run(record(matmul, arrays)) == check(matmul)
    # In place, the handshake has a row's reads over before any of its cores can write. A shared load does not.
    in_place = check_run(record(matmul, arrays), aliases={"a": (0, 0), "out": (0, 0)})
    assert in_place.status == ("proved" if by == "semaphores" else "faulty")


def error_of(*bodies, tensors=(), grid=(1, 1)):
    return check(kernel(tensors, *bodies, grid=grid)).error


RING = ir.Ring("ring", float32, (2,), 2)
MINE, THEIRS = ir.Slot("mine", RING), ir.Slot("theirs", RING)
X, HANDLE = tensor("x", (8,)), ir.Transfer("handle")
PRODUCE = [ir.Reserve(MINE), fill(MINE, 0), ir.Push(RING)]
BUFFER = ir.Buffer("buffer", float32, (4,))
MASKED = ex.where(ex.lt(i, 1), ex.load(MINE, (i,)), ONE)
OUT = ir.Copy(ex.whole(THEIRS), box(X, (0,), (2,)), HANDLE)


@pytest.mark.parametrize(
    ("body", "error", "message"),
    [
        ([*PRODUCE, fill(MINE, 1)], ProtocolError, "used after its push"),
        ([*PRODUCE, ir.Wait(THEIRS), ir.Pop(RING), OUT], ProtocolError, "used after its pop"),
        ([*PRODUCE, ir.Map((i,), (2,), (ir.Store(X, (i,), MASKED),))], ProtocolError, "used after its push"),
        ([OUT], ProtocolError, "used before it is reserved or waited for"),
        ([ir.Reserve(MINE), ir.Push(RING)], ProtocolError, "nothing has written it"),
        ([ir.Push(RING)], ProtocolError, "pushed with no block reserved"),
        ([*PRODUCE, ir.Pop(RING)], ProtocolError, "popped with no block waited for"),
        ([*PRODUCE, ir.Wait(THEIRS), OUT], ProtocolError, "never waited for"),
        ([*PRODUCE, ir.Wait(THEIRS), OUT, ir.Pop(RING)], RaceError, "pops a block that a transfer may still be using"),
        ([*PRODUCE, ir.Wait(THEIRS), OUT, fill(THEIRS, 0)], RaceError, "has not been waited for"),
        ([ir.Copy(box(BUFFER, (0,), (3,)), box(BUFFER, (1,), (3,)))], RaceError, "must not overlap"),
        ([loop(i, 4, ir.Copy(box(X, (0,), (2,)), box(BUFFER, (i,), (2,))))], BoundsError, r"[3:5] leaves `buffer`"),
        ([ir.Signal(ir.Semaphore("s"), "add", ex.ONE, cores(0, 0, 1, 2))], BoundsError, "outside the 1 x 1 grid"),
    ],
)
def test_faults_of_one_program(body, error, message):
    found = error_of(body, tensors=(X,))
    assert isinstance(found, error) and message in str(found), found


def test_the_two_ends_of_a_pipe_must_match():
    pipe, here = ir.Pipe("pipe"), cores(0, 0)
    sender = [fill(BUFFER, 0), ir.Send(pipe, ex.whole(BUFFER), here)]
    receiver = [ir.Receive(pipe, ex.whole(ir.Buffer("small", float32, (2,))), here)]
    assert "receives float32[2] through `pipe`, but" in str(error_of(sender, receiver))


def test_a_source_may_be_pushed_before_its_copy_ends_but_not_be_written_again():
    send, consume = ir.Copy(ex.whole(MINE), box(X, (i,), (2,)), HANDLE), [ir.Wait(THEIRS), ir.Pop(RING)]
    produce = [*PRODUCE[:2], send, ir.Push(RING)]
    assert error_of([loop(i, 3, *produce, ir.Await(HANDLE))], [loop(i, 3, *consume)], tensors=(X,)) is None
    late = [*produce, *PRODUCE, *PRODUCE, ir.Await(HANDLE)]
    assert isinstance(error_of(late, [loop(i, 3, *consume)], tensors=(X,)), RaceError)


def test_a_shared_load_orders_nothing():
    y, load = tensor("y", (1,)), ir.SharedLoad(box(X, (0,), (2,)), ex.whole(MINE), cores(0, 0, 1, 2))
    write, read = ir.Store(y, (ex.ZERO,), ONE), ir.Assign(ir.Var("seen", float32), ex.load(y, (ex.ZERO,)))
    body = [ir.If(ex.eq(COLUMN, 0), (write,)), ir.Reserve(MINE), load, ir.Push(RING), ir.If(ex.eq(COLUMN, 1), (read,))]
    assert isinstance(error_of(body, tensors=(X, y), grid=(1, 2)), RaceError)


def test_atomics_and_overlapping_tensors_are_no_race():
    flagged = tensor("flagged", (1,), overlapping=True)
    body = [ir.Atomic("add", X, (ex.ZERO,), ONE), ir.Store(flagged, (ex.ZERO,), ONE)]
    verdict = check(kernel((X, flagged), body, grid=(2, 2)))
    assert verdict.status == "proved" and verdict.overlapping == ("flagged",) and "`flagged`" in str(verdict)
    assert isinstance(error_of([*body, ir.Store(X, (ex.ZERO,), ONE)], tensors=(X, flagged), grid=(2, 2)), RaceError)


def test_launches_order_each_other():
    stores = [kernel((X,), [ir.Store(X, (ex.sub(n, COLUMN),), ONE)], grid=(1, 8)) for n in (7, 8)]
    assert check(ir.Kernel("two", (X,), (), stores[0].launches + stores[1].launches)).status == "proved"


def test_a_scatter_is_not_proved_but_each_run_of_it_can_be_checked():
    where, y = tensor("where", (2, 4), int64), tensor("y", (8,))
    store = ir.Store(y, (ex.load(where, (COLUMN, i)),), ONE, guarded=True)
    scatter = kernel((where, y), [ir.Map((i,), (4,), (store,))], grid=(1, 2))
    assert "depends on data" in check(scatter).reason

    def run(places):
        return check_run(record(scatter, [np.array(places), np.zeros(8, np.float32)]))

    assert run([[0, 2, 4, 6], [1, 3, 5, 7]]).status == "proved"
    assert isinstance(run([[0, 2, 4, 6], [1, 3, 4, 7]]).error, RaceError)


@pytest.mark.parametrize(("stride", "status"), [(3, "proved"), (2, "faulty")])
def test_interleaved_stores_are_compared_element_by_element(stride, status):
    y = tensor("y", (12,))
    store = ir.Store(y, (ex.add(ex.mul(i, stride), COLUMN),), ONE)
    assert check(kernel((y,), [ir.Map((i,), (4,), (store,))], grid=(1, 3))).status == status


def test_a_rising_barrier_orders_each_round():
    y, arrived, everyone = tensor("y", (6,)), ir.Semaphore("arrived"), cores(0, 0, 1, 6)

    def meet(iteration):
        return ir.Signal(arrived, "add", ex.ONE, everyone), ir.SemaphoreWait(arrived, "ge", ex.mul(iteration, 6))

    def status(*second):
        write = ir.Store(y, (ex.mod(ex.add(COLUMN, i), 6),), ONE)
        return check(kernel((y,), [loop(i, 5, write, *second)], grid=(1, 6))).status

    assert (status(*meet(ex.add(i, 1))), status(*meet(i))) == ("proved", "faulty")
