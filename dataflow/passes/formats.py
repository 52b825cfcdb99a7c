"""Legality of storage formats: a packed memory is copied and written in whole groups. Any element may be read.

copy w[k, n +: 64] -> slot      ->      check bounds (n % 16) == 0
                                        copy w[k, n +: 64] -> slot
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from corelane.dataflow import ir
from corelane.dataflow.analysis.accesses import stored_box
from corelane.dataflow.analysis.definitions import Definitions
from corelane.dataflow.analysis.facts import Facts
from corelane.dataflow.errors import CompileError, Span
from corelane.dataflow.ir import affine, formats, walk
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir.dtypes import Format
from corelane.dataflow.passes.manager import PassContext


def check_formats(kernel: ir.Kernel, context: PassContext) -> ir.Kernel | None:
    """After this, `stored_box` finds the box of every store to a packed memory."""
    memories = formats.packed_memories(kernel)
    for memory in memories:
        assert isinstance(memory.dtype, Format)
        length = ex.constant(ex.index(memory.shape[-1])) if memory.shape else 1
        if (length or 0) % memory.dtype.group:
            raise CompileError(f"{_rule(memory)}, and it has {length}", memory.span, "Pad that axis.")

    def checked(launch: ir.Launch, program: ir.Program) -> ir.Body:
        return _checked(program.body, Facts.at_start(kernel, launch.grid, program.body))

    return walk.with_programs(kernel, checked) if memories else None


def _rule(memory: ir.Memory | ir.Ring) -> str:
    assert isinstance(memory.dtype, Format)
    name = (memory.ring if isinstance(memory, ir.Slot) else memory).name
    return f"`{name}` holds {memory.dtype}, in groups of {memory.dtype.group} along its last axis"


def _checked(body: ir.Body, facts: Facts) -> ir.Body:
    result: list[ir.Stmt] = []
    for s in body:
        if isinstance(s, ir.Map):
            s, boxes = _with_plain_stores(s)
            s = replace(s, body=tuple(_keeping_scales(each, s, facts) for each in s.body)) if boxes else s
        else:
            boxes = list(_moved(s))
            s = facts.with_bodies(s, lambda inner: _checked(inner, facts))
        result += [*(check for box, span in boxes for check in _alignment(box, facts, span)), s]
        facts.passed(s)
    return tuple(result)


def _moved(s: ir.Stmt) -> Iterator[tuple[ir.Region, Span]]:
    """The packed ends of a transfer. No other statement outside a Map may write to such a memory."""
    if isinstance(s, ir.Copy | ir.SharedLoad | ir.Send | ir.Receive):
        ends = [region for region, _ in walk.regions(s) if region.dtype.is_packed]
        if ends and isinstance(s, ir.Copy | ir.SharedLoad) and s.pad and s.pad.value != 0:
            raise CompileError(f"a copy of {ends[0].dtype} pads with zero, and not with {s.pad.value}", s.span)
        yield from ((region, s.span) for region in ends)
    elif packed := [memory for memory in walk.writes(s) if memory.dtype.is_packed]:
        raise _partial(packed[0], s)


def _partial(memory: ir.Memory, s: ir.Stmt) -> CompileError:
    hint = f"Compute in a block of {memory.dtype.computed}, and then store or copy all of that block."
    return CompileError(f"{_rule(memory)}, so it is written in whole groups at once", s.span, hint)


def _with_plain_stores(loop: ir.Map) -> tuple[ir.Map, list[tuple[ir.Region, Span]]]:
    """The Map with each packed store's indices spelled out, and the boxes of those stores."""
    body, boxes = list(loop.body), []
    for s in walk.statements(loop.body):
        for memory in (memory for memory in walk.writes(s) if memory.dtype.is_packed):
            if not isinstance(s, ir.Store) or s not in loop.body:
                raise _partial(memory, s)
            at = loop.body.index(s)
            body[at] = plain = replace(s, indices=Definitions(loop.body).expanded(s.indices))
            found = stored_box(loop, plain)
            others = walk.statements(loop.body[:at] + loop.body[at + 1 :])
            written = [each for other in others for each in walk.writes(other)]
            later = [each for other in walk.statements(loop.body[at + 1 :]) for each in walk.reads(other)]
            steering = {load.memory for load in walk.find(plain.indices, ir.Load)}
            if not found or walk.storage(memory) in map(walk.storage, written + later) or steering & {memory, *written}:
                raise _partial(memory, s)
            boxes.append((found[0], s.span))
    return replace(loop, body=tuple(body)) if boxes else loop, boxes


def _keeping_scales(s: ir.Stmt, loop: ir.Map, facts: Facts) -> ir.Stmt:
    """A copy of whole groups between memories of one MX format does not round again."""
    if not isinstance(s, ir.Store) or not isinstance(load := s.value, ir.Load) or (load.pad and load.pad.value != 0):
        return s
    dtype = s.memory.dtype
    if load.memory.dtype is not dtype or not isinstance(dtype, Format) or not (dtype.is_scaled and dtype.element):
        return s
    *row, column = Definitions(loop.body).expanded(load.indices)
    shift = affine.linear(ex.sub(column, s.indices[-1]))
    along, inner = walk.variables(s.indices[-1]).intersection(loop.indices), set(walk.assigned([loop]))
    if shift.offset % dtype.group or along & walk.variables(tuple(row)) or inner & walk.variables(tuple(shift.terms)):
        return s
    if any(facts.is_multiple(ex.mul(term, n), dtype.group) != ex.TRUE for term, n in shift.terms.items()):
        return s
    return replace(s, value=ex.op("under_scale", load, ex.op("scale_of", load)))


def _alignment(box: ir.Region, facts: Facts, span: Span) -> Iterator[ir.Check]:
    assert isinstance(box.dtype, Format)
    group, start, length = box.dtype.group, box.origin[-1], box.extents[-1]
    aligned = facts.is_multiple(start, group)
    if length % group or aligned == ex.FALSE:
        first = "" if ex.constant(start) is None else f" from {ex.constant(start)}"
        hint = "Copy and store whole groups. Any part of a block may be read."
        raise CompileError(f"{_rule(box.memory)}, and this takes {length}{first}", span, hint)
    if aligned != ex.TRUE:
        yield ir.Check(aligned, "bounds", f"{_rule(box.memory)}, and this starts at {{}}", (start,), span=span)
