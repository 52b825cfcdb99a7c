"""Proofs for every value of the data: what they cover, and that none is given where some data goes wrong."""

from dataclasses import replace

import numpy as np
import pytest
from counted_kernels import KERNELS, arguments, drain, fetch, hear, rings, tell
from counted_programs import SLIPS, compare
from interleavings import Program, repeated
from mutants import mutants

import corelane as cl
from corelane.dataflow import ir
from corelane.dataflow.checker.budget import Budget
from corelane.dataflow.checker.findings import Inconclusive
from corelane.dataflow.checker.proof import check
from corelane.dataflow.checker.symbolic.attempts import Attempts
from corelane.dataflow.checker.tensors import layout
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir import walk
from corelane.runtime.driver.verdicts import BUDGET, Arguments, checked_run


@pytest.mark.parametrize("name", KERNELS)
def test_the_default_check_proves_kernels_with_loaded_counts(name):
    verdict = check(KERNELS[name].lower(*arguments()).compiled.kernel, budget=BUDGET)
    assert verdict.status == "proved" and not verdict.warnings, verdict


def miscounted_loops(kernel):
    for loop in (s for s in walk.launch_statements(kernel.launches[0]) if isinstance(s, ir.For)):
        longer = replace(loop, stop=ex.add(loop.stop, 1))
        yield walk.with_programs(kernel, lambda _, p: walk.rewrite(p.body, lambda s: longer if s is loop else None))  # noqa: B023


@pytest.mark.slow
@pytest.mark.parametrize("name", KERNELS)
def test_a_mutant_that_is_proved_has_no_fault_with_any_data_that_is_tried(name):
    kernel = KERNELS[name].lower(*arguments()).compiled.kernel
    changed = [*miscounted_loops(kernel), *(mutant for _, _, mutant in mutants(kernel))][::7]
    proved = [mutant for mutant in changed if check(mutant, budget=BUDGET // 10).status == "proved"]
    assert len(proved) < len(changed)
    for mutant in proved:
        for seed in range(3):
            verdict = checked_run(mutant, Arguments((0, 0, 0), (), arguments(seed), frozenset()))[0]
            assert verdict.status == "proved" or "written" in verdict.error.message.partition("\n")[0], verdict


@pytest.mark.slow
def test_no_faulty_program_with_loaded_counts_is_proved():
    outcomes = compare(range(36), most_states=400)
    proved = {key: seeds for key, seeds in outcomes.items() if key[2] == "proved"}
    assert not {key: seeds for key, seeds in proved.items() if key[1] not in ("sound", "too large") or key[0] in SLIPS}
    assert {kind for kind, truth, _ in outcomes if truth in ("deadlock", "race")} >= set(SLIPS)
    assert sum(len(seeds) for (_, truth, said), seeds in outcomes.items() if (truth, said) == ("sound", "proved")) > 2


@pytest.mark.slow
def test_symbols_prove_nothing_that_stepping_does_not():
    proved = 0
    for kernel in (*(Program(seed).kernel() for seed in range(250)), *map(repeated, range(40))):
        layouts = {tensor: layout(tensor, {}, {}) for tensor in kernel.tensors}
        try:
            Attempts(kernel, kernel.launches[0], {}, layouts, Budget(None)).prove()
        except Inconclusive:
            continue
        proved += 1
        assert check(kernel).status == "proved"
    assert proved > 50


@cl.kernel(grid=(1, 1))
def two_sides(counts, others, x, out, ours, theirs, a: cl.int32 = 0, b: cl.int32 = 0):
    (loaded,), control = rings(1), cl.CircularBuffer((1,), cl.int32)

    @cl.datamovement
    def read():
        for i in range(ours(counts, others, control, a)):
            fetch(loaded, x[i])

    @cl.datamovement
    def write():
        for i in range(theirs(counts, others, control, b)):
            drain(loaded, out[i])


def loaded(counts, *_):
    return counts[0]


def told(counts, others, control, _):
    tell(control, counts[0])
    return counts[0]


def heard(counts, others, control, _):
    return hear(control)


def overwritten(counts, others, control, _):
    n = counts[0]
    others[0] = n + 1
    tell(control, 0)
    return n


def loaded_later(counts, others, control, _):
    hear(control)
    return counts[0]


def changed_in_the_slot(counts, others, control, _):
    with control.wait() as slot:
        slot[counts[1] % 2] = 3
        return slot[0]


def told_narrowly(counts, others, control, _):
    tell(control, cl.cast(counts[0], cl.int8))
    return counts[0]


def at_the_scalar(counts, others, control, at):
    return counts[at]


def sides(ours, theirs, aliased=False, **scalars):
    counts, x = np.ones(4, np.int32), np.ones((4, 4), np.float32)
    return two_sides, counts, counts if aliased else counts.copy(), x, x.copy(), ours, theirs, *scalars.values()


@pytest.mark.parametrize(
    ("ours", "theirs", "status"),
    [
        (loaded, loaded, "proved"),
        (told, heard, "proved"),
        (overwritten, loaded_later, "proved"),
        (loaded, lambda counts, *_: counts[0] + 1, "not proved"),
        (loaded, lambda counts, *_: counts[0] - 1, "not proved"),
        (loaded, lambda counts, *_: counts[1], "not proved"),
        (loaded, lambda counts, others, *_: others[0], "not proved"),
        (loaded, lambda counts, *_: min(counts[0], 100), "not proved"),
        (loaded, lambda counts, *_: counts[0] * 2 // 2, "not proved"),
        (lambda counts, *_: counts[counts[1]], lambda counts, *_: counts.get(counts[1], pad=1), "not proved"),
        (told, lambda *given: heard(*given) + 1, "not proved"),
        (told, changed_in_the_slot, "not proved"),
        (told_narrowly, heard, "not proved"),
    ],
)
def test_the_sides_must_agree(ours, theirs, status):
    verdict = cl.check(*sides(ours, theirs))
    assert verdict.status == status and (status == "proved" or "depends on data, and " in verdict.reason)


def test_a_count_may_change_through_another_argument():
    assert cl.check(*sides(overwritten, loaded_later, aliased=True)).status == "not proved"


def test_a_verdict_is_not_kept_for_scalars_that_it_relied_on():
    same, other = (two_sides.lower(*sides(at_the_scalar, at_the_scalar, a=1, b=b)[1:]) for b in (1, 2))
    checker = same.compiled.checker
    assert checker.check_fully(other).status == "not proved"
    assert checker.check_fully(same).status == "not proved" or checker.key(same) != checker.key(other)


def clamped(value, size):
    if value < 0:
        value = 0
    if value >= size:
        value = size - 1
    return value


BOUNDED = {
    "remainder": lambda value, size: value % size,
    "mask": lambda value, size: value & (size - 1),
    "min and max": lambda value, size: min(max(value, 0), size - 1),
    "clamp": lambda value, size: cl.math.clamp(value, 0, size - 1),
    "branches": clamped,
    "choice": lambda value, size: value if 0 <= value < size else 0,
    "shift": lambda value, size: cl.cast(value, cl.uint8) // (256 // size),
    "two digits": lambda value, size: value % 4 + 4 * (value // 7 % (size // 4)),
}


def status_of(body, cores=4):
    @cl.kernel(grid=(1, cores))
    def kernel(x, out):
        @cl.compute
        def compute():
            body(x, out, cl.core()[1])

    return cl.check(kernel, np.zeros(64, np.int64), np.zeros(1024, np.int64)).status


@pytest.mark.parametrize("name", BOUNDED)
@pytest.mark.parametrize(("size", "status"), [(16, "proved"), (32, "not proved")])
def test_bounded_indices_keep_to_their_own_cells(name, size, status):
    def by_core(x, out, core):
        for i in range(64):
            cell = BOUNDED[name](x[i], size)
            out[core * 16 + cell] += 1

    def by_iteration(x, out, core):
        for i in cl.parallel(8):
            out[core * 256 + i * 16 + BOUNDED[name](x[i], size)] += 1

    assert status_of(by_core) == status_of(by_iteration) == status


@pytest.mark.parametrize(("size", "status"), [(4, "proved"), (5, "not proved")])
def test_guarded_and_interleaved_indices(size, status):
    def guarded(x, out, core):
        for i in range(64):
            if 0 <= x[i] < size:
                out[core * 4 + x[i]] = 1

    def interleaved(x, out, core):
        for i in range(64):
            out[x[i] % 50 * 16 + core * 4 + x[0] % size] = 1

    def counted(x, out, core):
        for i in cl.parallel(8):
            for j in range(x[i] % (size + 1)):
                out[core * 64 + i * 4 + j] = 1

    assert [status_of(body) for body in (guarded, interleaved, counted)] == [status] * 3


def test_triangular_loops_in_a_parallel_loop():
    def packed(x, out, core, step=1):
        for i in cl.parallel(8):
            for j in range(i):
                out[core * 64 + i * (i - step) // 2 + j] = 1

    def mirrored(x, out, core, extra=0):
        for i in cl.parallel(8):
            for j in range(i + extra):
                out[core * 128 + i * 10 + j] = out[core * 128 + j * 10 + i]

    assert (status_of(packed), status_of(mirrored)) == ("proved", "proved")
    assert status_of(lambda *given: packed(*given, step=3), 1) == "not proved"
    assert status_of(lambda *given: mirrored(*given, extra=2)) == "faulty"
