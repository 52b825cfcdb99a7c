"""A summary must never prove what stepping every event does not."""

import random
from collections import Counter
from itertools import count

import numpy as np
import pytest
from handmade import COLUMN, ROW, box, cores, fill, kernel, loop, multicast_matmul, tensor
from interleavings import repeated
from mutants import mutants

from corelane.dataflow import ir
from corelane.dataflow.checker import recurrence
from corelane.dataflow.checker.boxes import collide, first_gap
from corelane.dataflow.checker.budget import Budget
from corelane.dataflow.checker.proof import check
from corelane.dataflow.errors import DeadlockError
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir.dtypes import float32, int64
from corelane.runtime.driver.verdicts import BUDGET

GRID = 2, 3


class Pipeline:
    """A reader, a compute program and a writer with the same random loops and branches, unless one slips."""

    def __init__(self, seed):
        rng = self.rng = random.Random(seed)
        self.names = count()
        self.x, self.out = tensor("x", (64,)), tensor("out", (8, 6, 4000))
        self.rings = [ir.Ring(f"ring{n}", float32, (1,), rng.randint(1, 3)) for n in range(3)]
        self.leaves = rng.choice([[], [], [ROW], [COLUMN], [ROW, COLUMN]])
        self.writes = count()
        self.kernel = kernel((self.x, self.out), *self.region([]), grid=GRID)
        if rng.random() < 0.3 and (broken := list(mutants(self.kernel))):
            self.kernel = rng.choice(broken)[2]

    def slips(self):
        return self.rng.random() < 0.02

    def number(self, counters):
        value = self.rng.choice([*counters, *self.leaves, ex.ZERO, ex.ONE])
        return ex.add(ex.mod(value, 3), self.rng.randint(0, 3))

    def region(self, counters):
        rng, bodies = self.rng, [[], [], []]
        for _ in range(rng.randint(1, 2)):
            kind = rng.choice(["loop", "loop", "branch", "load", "store"] if len(counters) < 3 else ["load", "store"])
            if kind == "loop":
                var, stop = ir.Var(f"i{next(self.names)}"), self.number(counters)
                inner = self.region([*counters, var])
                parts = [[loop(var, ex.add(stop, self.slips()), *body)] * bool(body) for body in inner]
            elif kind == "branch":
                value, sides = self.number(counters), [self.region([*counters, ex.ZERO]) for _ in range(2)]
                parts = [
                    [ir.If(ex.lt(value, 3 + self.slips()), tuple(a), tuple(b))] * bool(a or b)
                    for a, b in zip(*sides, strict=True)
                ]
            else:
                parts = self.load(counters) if kind == "load" else self.store(counters)
            for body, part in zip(bodies, parts, strict=True):
                body += part
        return bodies

    def handles(self, ring):
        return (ir.Slot(f"slot{next(self.names)}", ring) for _ in range(2))

    def load(self, counters):
        rng = self.rng
        ring, handle = rng.choice(self.rings[:2]), ir.Transfer(f"copy{next(self.names)}")
        (filled, used), source = self.handles(ring), box(self.x, (self.number(counters),), (1,))
        group = rng.choice([None, None, cores(ROW, 0, 1, GRID[1]), cores(0, COLUMN, GRID[0], 1)])
        fetch = [ir.Copy(source, ex.whole(filled), handle), ir.Await(handle)]
        if group:
            fetch = [ir.SharedLoad(source, ex.whole(filled), group)]
        use = ir.Assign(ir.Var("value", float32), ex.load(used, (ex.ZERO,)))
        return [ir.Wait(used), use, ir.Pop(ring)], [ir.Reserve(filled), *fetch, ir.Push(ring)], []

    def store(self, counters):
        ring, handle = self.rings[2], ir.Transfer(f"copy{next(self.names)}")
        (filled, used), at = self.handles(ring), ex.ZERO
        for counter in counters:
            at = ex.add(ex.mul(at, 8), counter)
        core = ex.add(ex.mul(ROW, GRID[1] - self.slips()), COLUMN)
        write = ir.Copy(
            ex.whole(used), ex.squeezed(box(self.out, (next(self.writes) % 8, core, at), (1, 1, 1))), handle
        )
        return (
            [ir.Reserve(filled), fill(filled, 1), ir.Push(ring)],
            [],
            [ir.Wait(used), write, ir.Await(handle), ir.Pop(ring)],
        )


def compare(make, seeds):
    outcomes = Counter()
    for seed in seeds:
        case = make(seed)
        full, summary = check(case), check(case, long=0)
        # Only stepping every iteration shows that a block's one write lies in a loop or branch that is passed by.
        unwritten = full.error is not None and "written" in full.error.message.partition("\n")[0]
        assert summary.status == full.status or (unwritten and summary.summarised), (seed, str(full), str(summary))
        outcomes[full.status, summary.summarised] += 1
    return outcomes


def test_pipelines_in_lockstep():
    outcomes = compare(lambda seed: Pipeline(seed).kernel, range(50))
    assert outcomes["proved", True] > 15 and outcomes["faulty", False] > 10


def test_random_protocols_in_loops(monkeypatch):
    machines, analyse = [], recurrence.SkippingMachine.analyse
    monkeypatch.setattr(recurrence.SkippingMachine, "analyse", lambda m, f: (analyse(m, f), machines.append(m)))
    skipping = 0
    for seed in range(200):
        machines.clear()
        if compare(repeated, [seed])["proved", True] and machines[-1].launch.grid != (1, 1):
            assert machines[-1].count + machines[-1].skipped == check(repeated(seed)).events, seed
            skipping += machines[-1].skipped > 0
    assert skipping > 5


@pytest.mark.parametrize("by", ["channels", "semaphores"])
def test_the_default_budget_proves_a_large_matmul(by):
    verdict = check(multicast_matmul(4096, 4096, 4096, 128, (8, 8), by), budget=BUDGET)
    assert verdict.status == "proved" and verdict.summarised and not verdict.warnings


def test_a_miscount_at_the_far_end_of_a_long_loop_is_found_within_the_budget():
    ring, i = ir.Ring("ring", float32, (1,), 2), ir.Var("i")
    a, b = ir.Slot("a", ring), ir.Slot("b", ring)
    producer, consumer = (ir.Reserve(a), fill(a, 0), ir.Push(ring)), (ir.Wait(b), ir.Pop(ring))
    verdict = check(kernel((), [loop(i, 10**12, *producer)], [loop(i, 10**12 + 1, *consumer)]), budget=2000)
    assert isinstance(verdict.error, DeadlockError) and "skipping loop iterations" in str(verdict)


def test_a_collision_among_many_blocks_is_not_proved_away():
    out, i = tensor("out", (100_000,)), ir.Var("i")

    def status(stride):
        store = ir.Store(out, (ex.add(ex.mul(COLUMN, stride), i),), ex.const(1, float32))
        return check(kernel((out,), [loop(i, 50_000, store)], grid=(1, 2)), budget=10_000).status

    assert (status(50_000), status(49_999)) == ("proved", "not proved")


def test_a_branch_on_data_is_proved_if_both_sides_leave_the_rings_alike():
    x, ring, handle = tensor("x", (8,), int64), ir.Ring("ring", int64, (1,), 1), ir.Transfer("copy")
    a, b, i = ir.Slot("a", ring), ir.Slot("b", ring), ir.Var("i")
    fetch, wanted = (ir.Copy(box(x, (i,), (1,)), ex.whole(a), handle), ir.Await(handle)), ex.lt(0, ex.load(x, (i,)))
    consumer = [loop(i, 8, ir.Wait(b), ir.Pop(ring))]
    always = [loop(i, 8, ir.Reserve(a), ir.If(wanted, fetch), ir.Push(ring))]
    sometimes = [loop(i, 8, ir.If(wanted, (ir.Reserve(a), *fetch, ir.Push(ring))))]
    assert check(kernel((x,), consumer, always)).status == "proved"
    assert "depends on data" in check(kernel((x,), consumer, sometimes)).reason


def test_groups_that_wait_for_each_other_in_a_cycle():
    x, ring = tensor("x", (8,)), ir.Ring("ring", float32, (1,), 2)
    a, b = ir.Slot("a", ring), ir.Slot("b", ring)
    across, down = (
        (ir.Reserve(a), ir.SharedLoad(box(x, (0,), (1,)), ex.whole(a), group), ir.Push(ring), ir.Wait(b), ir.Pop(ring))
        for group in (cores(ROW, 0, 1, 2), cores(0, COLUMN, 2, 1))
    )
    crossed = kernel((x,), [ir.If(ex.eq(ROW, COLUMN), across + down, down + across)], grid=(2, 2))
    assert isinstance(check(crossed, long=0).error, DeadlockError)


def test_boxes_against_painting_them():
    rng = np.random.default_rng(0)
    for _ in range(200):
        low = rng.integers(0, 5, (rng.integers(1, 5), 2))
        corners = np.stack([low, np.minimum(low + rng.integers(1, 7, low.shape), 6)], axis=1)
        owners, modes = rng.integers(0, 3, (2, len(low)))
        painted = np.zeros((len(low), 6, 6), bool)
        for layer, (first, last) in zip(painted, corners, strict=True):
            layer[tuple(map(slice, first, last))] = True
        bare = np.argwhere(~painted.any(axis=0))
        assert first_gap(corners, (6, 6)) == ((tuple(bare[0]), len(bare)) if len(bare) else None)
        pairs = [(m, n) for m in range(len(low)) for n in range(m) if (painted[m] & painted[n]).any()]
        conflict = any(owners[m] != owners[n] and not modes[m] == modes[n] != 1 for m, n in pairs)
        assert collide(corners, (6, 6), owners, modes, Budget(None)) >= conflict
        assert pairs or not collide(corners, (6, 6), owners, modes, Budget(None))
