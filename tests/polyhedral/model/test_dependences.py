"""What may run ahead of the compute program or behind it, and what must stay in it."""

from dataclasses import replace

import numpy as np
import pytest
import tile_kernels as tk
from tile_kernels import at, buffer, bx, by, kernel, load, loop, put, store, tensor, verified

from corelane.dataflow import ir
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir import walk
from corelane.dataflow.ir.dtypes import float32, int32
from corelane.dataflow.machine.mesh import generic_mesh
from corelane.polyhedral import derive
from corelane.runtime.targets.interpreter import interpret

ONE = ex.const(1, float32)
LINKED = replace(generic_mesh((2, 2)), private_caches=False)


def touched_by(derivation, role):
    """The names of the tensors that programs of one role read, and of those that they write."""
    programs = [p for p in derivation.kernel.launches[0].programs if p.role == role]
    statements = [s for p in programs for s in walk.statements(p.body)]
    return tuple(
        "".join(sorted({m.name for s in statements for m in uses(s) if isinstance(m, ir.Tensor)}))
        for uses in (walk.reads, walk.writes)
    )


def increment(tile):
    return tk.fill(tile, lambda *i: tk.plus(at(tile, *i), ONE))


def recurrence(distance):
    """Each iteration reads a row, and writes the one that is `distance` further on."""
    x, tile = tensor("x", 3, 9, 4), buffer("tile", 4)
    steps = loop(
        2, 7, lambda k: [load(x, (bx, k, 0), tile), increment(tile), store(tile, x, (bx, ex.add(k, distance), 0))], 3
    )
    return kernel((x,), [3], [steps])


@pytest.mark.parametrize("distance", [0, -1, -2, 5])
def test_a_load_runs_ahead_of_writes_that_it_does_not_read(distance):
    assert touched_by(verified(recurrence(distance)), "compute") == ("", "")


@pytest.mark.parametrize("distance", [1, 2, 4])
def test_a_load_stays_behind_the_write_that_it_reads(distance):
    derivation = verified(recurrence(distance))
    assert touched_by(derivation, "compute") == ("x", "x")
    assert "must keep its order" in derivation.account


def test_a_pipelined_load_sees_an_earlier_atomic():
    x, out, tile = tensor("x", 2, 4), tensor("y", 2, 5, 4), buffer("tile", 4)

    def step(k):
        return [ir.Atomic("add", x, (bx, ex.ONE), ONE), load(x, (bx, 0), tile), store(tile, out, (bx, k, 0))]

    derivation = verified(kernel((x, out), [2], [loop(0, 5, step, 3)]), regular=False)
    assert touched_by(derivation, "datamovement") == ("", "y")


def test_tensors_that_share_memory_keep_their_order():
    x, y, tile = tensor("x", 6, 4), tensor("y", 6, 4), buffer("tile", 4)
    tiled = kernel(
        (x, y),
        [1],
        [loop(0, 5, lambda k: [load(x, (k, 0), tile), increment(tile), store(tile, y, (ex.add(k, 1), 0))], 3)],
    )
    both = np.zeros((6, 4), np.float32)
    interpret(derive(tiled, generic_mesh(), aliased=frozenset("xy")).kernel, [both, both])
    assert both[:, 0].tolist() == [0, 1, 2, 3, 4, 5]


@pytest.mark.parametrize("through_buffer", [False, True])
def test_the_reader_follows_a_table_of_integers(through_buffer):
    table, x, out = tensor("t", 4, 3, dtype=int32), tensor("x", 4, 8), tensor("y", 4, 3, 8)
    tile, picks = buffer("tile", 8), buffer("picks", 3, dtype=int32)

    def step(k):
        pick = ex.index(at(picks, k) if through_buffer else at(table, bx, k))
        return [ir.If(ex.lt(0, pick), (load(x, (pick, 0), tile), increment(tile), store(tile, out, (bx, k, 0))))]

    body = [load(table, (bx, 0), picks)] * through_buffer + [loop(0, 3, step, 2)]
    derivation = verified(kernel((table, x, out), [4], body), regular=False)
    assert touched_by(derivation, "datamovement") == ("tx", "y")
    assert not walk.find([p.body for p in derivation.kernel.launches[0].programs], ir.SharedLoad)


def test_a_computed_address_keeps_its_load_in_the_compute_program():
    x, z, out, tile = tensor("x", 4, 8), tensor("z", 4, 8), tensor("y", 4, 8), buffer("tile", 8)
    body = [load(x, (bx, 0), tile), load(z, (ex.cast(at(tile, 0), int32), 0), tile), store(tile, out, (bx, 0))]
    derivation = verified(kernel((x, z, out), [4], body), regular=False)
    assert touched_by(derivation, "compute") == ("z", "") and touched_by(derivation, "datamovement") == ("x", "y")


def test_a_branch_may_reload_a_tile_that_the_other_branch_reads():
    x, out, tile, acc = tensor("x", 8, 4), tensor("y", 4, 4), buffer("tile", 4), buffer("acc", 4)
    keep = [tk.fill(acc, lambda i: tk.plus(at(tile, i), ONE)) for _ in range(2)]
    branch = ir.If(ex.lt(bx, 2), (load(x, (ex.add(bx, 4), 0), tile), keep[0]), (keep[1],))
    verified(kernel((x, out), [4], [load(x, (bx, 0), tile), branch, store(acc, out, (bx, 0))]))


def test_a_tile_that_is_only_passed_on_needs_no_compute_program():
    x, out, tile = tensor("x", 30), tensor("y", 30), buffer("tile", 8)
    derivation = verified(kernel((x, out), [4], [load(x, [ex.mul(bx, 8)], tile), store(tile, out, [ex.mul(bx, 8)])]))
    assert [program.role for program in derivation.kernel.launches[0].programs] == ["datamovement"] * 2


def test_a_tile_is_read_before_the_compute_program_overwrites_it():
    x, out, tile = tensor("x", 4, 8), tensor("y", 4, 8), buffer("tile", 8)
    body = [load(x, (bx, 0), tile), store(tile, out, (bx, 0)), put(x, (bx, 3), ONE)]
    verified(kernel((x, out), [4], body))


def test_variables_start_at_zero_in_every_block():
    out, count = tensor("y", 9), ir.Var("count", float32)
    body = [loop(0, bx, lambda _: [ir.Assign(count, tk.plus(count, ONE))]), put(out, [bx], count)]
    arrays = [np.full(9, np.nan, np.float32)]
    verified(kernel((out,), [9], body), generic_mesh((1, 2)), arrays=arrays)
    assert arrays[0].tolist() == list(range(9))


@pytest.mark.parametrize(("limit", "staged"), [(30, True), (29, False)])
def test_a_store_whose_condition_only_tests_its_bounds_is_staged(limit, staged):
    x, out = tensor("x", 30), tensor("y", 30)

    def element(i):
        place = ex.add(ex.mul(bx, 8), i)
        return [ir.If(ex.lt(place, limit), (put(out, [place], at(x, place)),))]

    derivation = verified(kernel((x, out), [4], [tk.parallel([8], element)]), regular=staged)
    assert touched_by(derivation, "compute") == ("", "" if staged else "y")


def test_single_elements_are_staged_only_for_a_machine_without_caches():
    x, out = tensor("x", 5), tensor("y", 5)
    tiled = kernel((x, out), [5], [put(out, [bx], tk.plus(at(x, bx), ONE))])
    assert touched_by(verified(tiled, LINKED), "compute") == ("", "")
    assert touched_by(verified(tiled), "compute") == ("x", "y")


def test_an_index_that_wraps_around_in_int32_is_not_taken_for_affine():
    x, out = tensor("x", 16, 8), tensor("y", 8, 8)
    hashed = ex.op("mul", ex.cast(bx, int32), ex.const(1103515245, int32))
    row = ex.index(ex.op("mod", hashed, ex.const(13, int32)))
    verified(kernel((x, out), [8], [tk.parallel([8], lambda i: [put(out, (bx, i), at(x, row, i))])]))


def writing(place):
    out, tile = tensor("y", 16, 16), buffer("tile", 4)
    return kernel((out,), (4, 2), [tk.clear(tile), store(tile, out, place)])


def test_blocks_that_write_the_same_elements_get_a_warning_and_a_flag():
    for place in ((bx, 0), (by, ex.mul(bx, 3))):
        derivation = verified(writing(place))
        assert derivation.kernel.tensors[0].overlapping
        assert len(derivation.warnings) == 1 and "the same elements of `y`" in derivation.warnings[0]
    apart = verified(writing((by, ex.mul(bx, 4))))
    assert not apart.kernel.tensors[0].overlapping and not apart.warnings


def test_a_scatter_gets_the_flag_without_the_warning():
    table, out, tile = tensor("t", 4, dtype=int32), tensor("y", 4, 4), buffer("tile", 4)
    derivation = verified(
        kernel((table, out), [4], [tk.clear(tile), store(tile, out, (at(table, bx), 0))]), regular=False
    )
    assert derivation.kernel.tensors[1].overlapping and not derivation.warnings


def test_an_index_with_many_choices_does_not_hold_isl_up():
    row = ex.ZERO
    for limit in range(14):
        row = ex.add(row, ex.minimum(ex.add(bx, by), limit))
    derivation = verified(writing((row, 0)), reprint=False)
    assert derivation.kernel.tensors[0].overlapping


def test_atomics_do_not_overlap():
    out = tensor("y", 1)
    derivation = verified(kernel((out,), [7], [ir.Atomic("add", out, (ex.ZERO,), ONE)]))
    assert not derivation.kernel.tensors[0].overlapping
