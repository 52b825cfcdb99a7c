"""Copies: by TMA, by cp.async, or by the threads' own loads and stores."""

from __future__ import annotations

import math
from dataclasses import replace
from itertools import product
from typing import NamedTuple

from corelane.codegen.cuda import bulk, layouts, ptx, rings, sweeps, transfers
from corelane.codegen.cuda.access import MemoryEmitter, moved
from corelane.codegen.cuda.arithmetic import Index, fits32
from corelane.codegen.cuda.storage import owner
from corelane.codegen.cuda.transfers import Boxes, Move
from corelane.codegen.llvm.builder import Value, i32
from corelane.dataflow import ir
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir import walk

Axis = int | None  # that a vector goes along, unless the region is a single element
_STREAMED_BYTES = 16 << 20
_FAR = (1 << 31) - (1 << 19)  # a coordinate that is outside every tensor that TMA is used for


class Vector(NamedTuple):
    memory: ir.Memory
    start: list[Index]
    axis: Axis


def start(team: MemoryEmitter, statement: Move) -> None:
    """Begin a copy on this core. `finish` must follow unless it is a deferred load."""
    boxes = team.plan.boxes.get(statement)
    if boxes and transfers.is_load(statement):
        _by_tma(team, statement, boxes)
    elif boxes:
        _store_by_tma(team, statement, boxes)
    elif by_threads(team, statement) and statement in team.plan.deferred:
        ptx.asm(team.f, "cp.async.mbarrier.arrive.shared.b64 [$0];", _full_barrier(team, statement))


def finish(team: MemoryEmitter, statements: list[Move]) -> None:
    """Wait for all that these statements have started."""
    pending = [s for s in statements if s not in team.plan.deferred]
    if any(transfers.is_load(s) for s in pending):
        ptx.asm(team.f, "cp.async.wait_all;")
    if stores := [s for s in pending if s in team.plan.boxes or s in team.plan.bulk]:
        unobserved = all(s in team.plan.boxes and _is_unobserved(team, s) for s in stores)
        ptx.asm(team.f, "cp.async.bulk.wait_group.read 0;" if unobserved else bulk.STORED)
    if pending:
        team.barrier()


def _full_barrier(team: MemoryEmitter, statement: Move) -> Value:
    slot = statement.dst.memory
    assert isinstance(slot, ir.Slot)
    return rings.barrier(team, slot.ring, team.position(slot), full=True)


def _reordered(region: ir.Region, order: list[int]) -> ir.Region:
    return replace(region, shape=tuple(region.shape[d] for d in order), axes=tuple(region.axes[d] for d in order))


def by_threads(team: MemoryEmitter, statement: Move) -> bool:
    """Returns whether cp.async was used, so that the data has yet to arrive."""
    src, dst = ex.squeezed(statement.src), ex.squeezed(statement.dst)
    far = next((region for region in (src, dst) if isinstance(region.memory, ir.Tensor)), None)
    inner = transfers.contiguous_dimension(far) if far else None
    src, dst = (_reordered(region, sorted(range(len(src.shape)), key=lambda d: d == inner)) for region in (src, dst))
    source, target, itemsize = team.origin(src), team.origin(dst), src.dtype.itemsize
    layout = layouts.blocked(src.shape, team.threads, 16 // itemsize)
    zero, loads = ex.const(0, src.dtype), transfers.is_load(statement)
    along, onto = (src.axes[-1], dst.axes[-1]) if src.shape else (None, None)
    lands_later, writes = False, []
    first = team.is_first(layouts.spare_digits(layout, team.threads))
    with team.only(first), sweeps.sweep(team, layout, range(len(layout)), min(128 // itemsize, 64)) as share:
        for run in share.runs():
            here, there = team.within(src, source, run.at), team.within(dst, target, run.at)
            exists = share.exists(team, run)
            width = team.width(src.memory, here, along, run.length)
            width = min(width, team.width(dst.memory, there, onto, run.length))
            if loads and team.storage(dst.memory).shared and width * itemsize >= 4:
                lands_later = True
                with team.only(exists):
                    for n in range(0, run.length, width):
                        far_end = Vector(src.memory, moved(here, along, n), along)
                        by_cp_async(
                            team, far_end, Vector(dst.memory, moved(there, onto, n), onto), width, statement.pad
                        )
            else:
                pad = (statement.pad or zero) if loads else zero if exists else None
                writes.append((exists, there, team.read(src.memory, here, along, run.length, pad)))
        for exists, there, values in writes:  # after all the reads, so that those are in flight together
            with team.only(exists):
                team.write(dst.memory, there, values, onto, isinstance(dst.memory, ir.Tensor))
    return lands_later


def by_cp_async(team: MemoryEmitter, src: Vector, dst: Vector, width: int, pad: ir.Const | None) -> None:
    """The instruction can fill a vector with zeros, but memcheck takes a partial one for a whole read."""
    f, (tensor, here, along), (local, there, onto), itemsize = team.f, src, dst, src.memory.dtype.itemsize
    assert isinstance(tensor, ir.Tensor)
    source, size, inside = team.address(tensor, here), i32(width * itemsize), team.inside(tensor, here)
    text = f"cp.async.{'cg' if width * itemsize == 16 else 'ca'}.shared.global [$0], [$1], {width * itemsize}, $2;"
    is_simple = None
    if not transfers.is_zero(pad) or team.straddles(tensor, along, width):
        is_simple = team.inside(tensor, moved(here, along, width - 1))
        if is_simple and inside and transfers.is_zero(pad):
            is_simple = f.compare("eq", is_simple, inside)
    if inside:
        source, size = f.select(inside, source, team.frame.tensors[tensor]), f.select(inside, size, 0)
    for at_once in f.branches(is_simple) if is_simple else [True]:
        if at_once:
            ptx.asm(f, text, team.address(local, there), source, size)
            continue
        with team.count(width) as n:
            far, near = (
                [team.sum(i, n, a == axis) for a, i in enumerate(at)] for at, axis in ((here, along), (there, onto))
            )
            team.write(local, near, team.read(tensor, far, pad=pad or ex.const(0, tensor.dtype)))


def _coordinate(team: MemoryEmitter, index: Index) -> Value:
    if fits32(index.low + index.offset - 1024, index.high + index.offset + 1024):
        return team.whole(index, "i32")
    f = team.f
    return f.convert("trunc", f.intrinsic("smax", f.intrinsic("smin", team.whole(index), _FAR), -_FAR), "i32")


def _by_tma(team: MemoryEmitter, statement: Move, boxes: Boxes) -> None:
    f, (far, near), loads = team.f, map(ex.squeezed, transfers.ends(statement)), transfers.is_load(statement)
    sides = dict(zip(boxes.axes, boxes.box, strict=True))
    sides[boxes.axes[0]] *= boxes.folded or 1
    counts = [size // sides[axis] for size, axis in zip(far.shape, far.axes, strict=True)]
    outside, inside = team.origin(far), team.origin(near)
    rank = len(boxes.axes) + bool(boxes.folded)
    name, box = f"cp.async.bulk.tensor.{rank}d", f"[$1, {ptx.operands(2, rank)}]"
    load = f"{name}.shared::cluster.global.mbarrier::complete_tx::bytes"
    # ptxas knows that only one thread is elected, and so needs no loop over those that might be.
    with f.when(ptx.one(f, "i1", "elect.sync _|$0, -1;") if team.threads == 32 else team.leader):
        if loads:
            barrier = _full_barrier(team, statement)
            ptx.asm(f, f"mbarrier.expect_tx.relaxed.cta.shared::cta.b64 [$0], {near.nbytes};", barrier)
        for n, steps in enumerate(product(*map(range, counts))):
            at = [Index(offset=step * sides[axis]) for step, axis in zip(steps, far.axes, strict=True)]
            cell = team.within(far, outside, at)
            coordinates = [_coordinate(team, cell[axis]) for axis in boxes.axes]
            if boxes.folded:
                panel = f.binary("ashr", coordinates[0], boxes.box[0].bit_length() - 1)
                coordinates = [i32(0), *coordinates[1:], panel]
            args = [team.address(near.memory, team.within(near, inside, at), swizzle=False), team.frame.maps[boxes]]
            if not loads:
                ptx.asm(f, f"{name}.global.shared::cta.bulk_group {box}, [$0];", *args, *coordinates)
            elif team.plan.pairing and statement in team.plan.pairing.loads:
                text = f"@${rank + 3} {load}.multicast::cluster [$0], {box}, [${rank + 2}], 0b11;"
                ptx.asm(f, text, *args, *coordinates, barrier, _is_my_turn(team, near.memory, n))
            elif _streams(team, statement):
                policy = ptx.one(f, "i64", "createpolicy.fractional.L2::evict_first.b64 $0, 1.0;", pure=True)
                text = f"{load}.L2::cache_hint [$0], {box}, [${rank + 2}], ${rank + 3};"
                ptx.asm(f, text, *args, *coordinates, barrier, policy)
            else:
                ptx.asm(f, f"{load} [$0], {box}, [${rank + 2}];", *args, *coordinates, barrier)
        if not loads:
            ptx.asm(f, "cp.async.bulk.commit_group;")


def _streams(team: MemoryEmitter, load: Move) -> bool:
    """Whether it would push the code, counters and small tensors of cores that talk out of the L2 cache.

    The operands of products are left there, since other cores are likely to want them.
    """
    nbytes = load.src.dtype.itemsize * math.prod(ex.constant(ex.index(size)) or 1 for size in load.src.memory.shape)
    return team.plan.communicates and nbytes >= _STREAMED_BYTES and owner(load.dst.memory) not in team.plan.operands


def _is_my_turn(team: MemoryEmitter, slot: ir.Memory, box: int) -> Value:
    """The two cores of a pair take turns to fetch a box for both."""
    f = team.f
    number = f.convert("trunc", f.load("i64", team.place((slot, "number"), "i64")), "i32")
    return f.compare("eq", f.binary("and", f.add(number, box), 1), team.frame.rank)


def _is_unobserved(team: MemoryEmitter, statement: Move) -> bool:
    """Whether only this statement's own later stores could tell when a store reaches memory."""
    writers = sum(statement.dst.memory in walk.writes(s) for s in team.plan.statements)
    return (team.plan.private or not team.plan.communicates) and writers == 1


def _store_by_tma(team: MemoryEmitter, statement: Move, boxes: Boxes) -> None:
    f, origin = team.f, team.origin(statement.dst)
    signs = (f.compare("sge", team.whole(at), 0) for at in origin if at.low + at.offset < 0)
    positive = team.both(*signs)
    if _is_unobserved(team, statement):
        # Awaiting it only frees its source. The store before this one may still be on its way, but no earlier one.
        near = []
        for axis, (at, extent) in enumerate(zip(origin, statement.dst.extents, strict=True)):
            place, now = team.place((statement, axis), "i32"), _coordinate(team, at)
            near.append(f.compare("ult", f.add(f.binary("sub", now, f.load("i32", place)), extent - 1), 2 * extent - 1))
            f.store(now, place)
        overlaps = team.both(*near)
        assert overlaps is not None
        ptx.asm(f, "cp.async.bulk.wait_group 1; @$0 cp.async.bulk.wait_group 0;", overlaps)
    else:
        ptx.asm(f, bulk.FENCE_GLOBAL)  # ordinary stores to the same elements may have come first
    for by_tma in f.branches(positive) if positive else [True]:  # TMA cannot store at a negative coordinate
        if by_tma:
            _by_tma(team, statement, boxes)
        else:
            ptx.asm(f, bulk.STORED)
            team.barrier()
            _element_by_element(team, statement)
            ptx.asm(f, bulk.FENCE_GLOBAL)
            team.barrier()


def _element_by_element(team: MemoryEmitter, statement: Move) -> None:
    """A store in very little code."""
    src, dst = statement.src, statement.dst
    with team.f.loop(team.thread, math.prod(src.shape), team.threads, "i32") as number:
        at = team.unravel(number, src.shape)
        values = team.read(src.memory, team.within(src, team.origin(src), at))
        team.write(dst.memory, team.within(dst, team.origin(dst), at), values, guarded=True)
