"""Reductions and scans."""

from __future__ import annotations

import math
from collections.abc import Sequence

from corelane.codegen.cuda import layouts, ptx, sweeps
from corelane.codegen.cuda.access import Cell, MemoryEmitter, region_element
from corelane.codegen.cuda.arithmetic import Index
from corelane.codegen.cuda.layouts import LANE_DIGITS, LayoutAxis
from corelane.codegen.cuda.sweeps import Run, ThreadShare
from corelane.codegen.llvm.builder import Value, register_type
from corelane.dataflow import ir
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir.operations import identity


def read_run(team: MemoryEmitter, region: ir.Region, origin: Sequence[Index], run: Run) -> list[Value]:
    if region.memory in team.registers:
        return [team.get(region.memory, region_element(region, cell)) for cell in run.cells()]
    axis = None if run.dimension is None else region.axes[run.dimension]
    pad = ex.const(0, region.dtype) if run.doubts else None
    return team.read(region.memory, team.within(region, origin, run.at), axis, run.length, pad)


def write_run(
    team: MemoryEmitter, region: ir.Region, origin: Sequence[Index], run: Run, values: list[Value], mine: Value | None
) -> None:
    """`mine` says whether this thread is the one that writes these elements to memory."""
    if region.memory in team.registers:
        team.put(region.memory, {region_element(region, c): v for c, v in zip(run.cells(), values, strict=True)})
        return
    axis = None if run.dimension is None else region.axes[run.dimension]
    with team.only(mine):
        team.write(region.memory, team.within(region, origin, run.at), values, axis)


class _Combiner:
    def __init__(self, team: MemoryEmitter, statement: ir.Reduce | ir.Scan) -> None:
        self.team, self.op, self.dtype = team, statement.op, statement.dst.dtype.widened
        self.type = register_type(self.dtype)
        self.identity = team.constant(ex.const(identity(self.op, self.dtype), self.dtype))

    def __call__(self, *values: Value) -> Value:
        """As a tree, whose branches can run at once."""
        if len(values) == 1:
            return values[0]
        halves = [self(*values[: len(values) // 2]), self(*values[len(values) // 2 :])]
        return self.team.operation(self.op, self.dtype, halves)


def reduce(team: MemoryEmitter, statement: ir.Reduce) -> None:
    """First within each thread, then across lanes, then across warps through shared memory."""
    f, src, dst, axis = team.f, statement.src, statement.dst, statement.axis
    layout, combine = team.role.fragments.layouts[statement], _Combiner(team, statement)
    rest = layout[:axis] + layout[axis + 1 :]
    in_memory = src.memory not in team.registers
    source, target = team.origin(src), team.origin(dst)
    first = team.is_first(layouts.spare_digits(rest, team.threads))
    loose = range(len(rest)) if in_memory and dst.memory not in team.registers else ()
    with sweeps.sweep(team, rest, loose, 4) as outer:
        cells = layouts.cells(outer.layout)
        most = max(sweeps.BATCH // len(cells), 1)
        looped = in_memory and layouts.count(layout[axis : axis + 1]) > max(most, layout[axis].run)
        sums = {cell: f.variable(combine.type, combine.identity) for cell in cells} if looped else {}
        with sweeps.sweep(team, layout[axis : axis + 1], [0] if looped else [], most) as inner:
            share = ThreadShare(
                outer.layout[:axis] + inner.layout + outer.layout[axis:],
                outer.starts[:axis] + inner.starts + outer.starts[axis:],
            )
            parts: dict[Cell, list[Value]] = {cell: [] for cell in cells}
            for run in share.runs():
                exists = share.exists(team, run)
                for cell, value in zip(run.cells(), read_run(team, src, source, run), strict=True):
                    value = team.cast(value, src.dtype, combine.dtype)
                    value = f.select(exists, value, combine.identity) if exists else value
                    parts[cell[:axis] + cell[axis + 1 :]].append(value)
            totals = {cell: combine(*values) for cell, values in parts.items()}
            for cell, place in sums.items():
                f.store(combine(f.load(combine.type, place), totals[cell]), place)
        totals |= {cell: f.load(combine.type, place) for cell, place in sums.items()}
        for digit in layouts.used_digits([layout[axis]]):
            if digit < LANE_DIGITS:
                totals = {c: combine(v, ptx.shuffle(f, "bfly", v, 1 << digit)) for c, v in totals.items()}
        totals = _across_warps(team, combine, layout[axis], totals)
        for run in outer.runs():
            values = [totals[cell] for cell in run.cells()]
            if statement.accumulate:
                olds = [team.cast(old, dst.dtype, combine.dtype) for old in read_run(team, dst, target, run)]
                values = [combine(old, value) for old, value in zip(olds, values, strict=True)]
            values = [team.cast(value, combine.dtype, dst.dtype) for value in values]
            write_run(team, dst, target, run, values, team.both(first, outer.exists(team, run)))


def _across_warps(
    team: MemoryEmitter, combine: _Combiner, axis: LayoutAxis, totals: dict[Cell, Value]
) -> dict[Cell, Value]:
    f, bases, digits = team.f, layouts.radices(team.threads), layouts.used_digits([axis])
    lanes, warps = [d for d in digits if d < LANE_DIGITS], [d for d in digits if d >= LANE_DIGITS]
    if not warps:
        return totals
    # Each value gets a word for every combination of digits. Those that a warp reads at once are next to each other.
    order, word = [d for d in range(len(bases)) if d not in digits] + warps, max(combine.dtype.itemsize, 4)
    strides = {d: word * math.prod(bases[e] for e in order[:n]) for n, d in enumerate(order)}
    size, apart = word * math.prod(bases[d] for d in order), strides[warps[0]]
    scratch = f.offset(team.frame.shared, team.plan.exchange_offset)
    mine, group = (
        f.offset(scratch, team.whole(team.digits([0 if d in skip else strides[d] for d in range(len(bases))]), "i32"))
        for skip in (lanes, digits)
    )
    result, cells, each = {}, list(totals), team.plan.exchange_bytes // size
    for start in range(0, len(cells), each):
        bits = {cell: ptx.to_bits(f, totals[cell]) for cell in cells[start : start + each]}
        with team.only(team.is_first(lanes)):
            for n, value in enumerate(bits.values()):
                f.store(value, f.offset(mine, n * size))
        team.barrier()
        for n, (cell, value) in enumerate(bits.items()):
            parts = [f.load(value.type, f.offset(group, n * size + at)) for at in range(0, size, apart)]
            result[cell] = combine(*(ptx.from_bits(f, part, combine.type) for part in parts))
        team.barrier()
    return result


def scan(team: MemoryEmitter, statement: ir.Scan) -> None:
    """A thread takes each line, or a warp does if the line's elements are neighbours."""
    f, src, dst, axis = team.f, statement.src, statement.dst, statement.axis
    combine, length = _Combiner(team, statement), src.shape[axis]
    lanes = 32 if length > 8 and src.axes[axis] == team.storage(src.memory).column_axis else 1
    lines, source, target = math.prod(src.shape) // length, team.origin(src), team.origin(dst)
    with f.loop(team.warp if lanes > 1 else team.thread, lines, team.threads // lanes, "i32") as line:
        at = team.unravel(line, [1 if d == axis else size for d, size in enumerate(src.shape)])
        carry = f.variable(combine.type, combine.identity)
        with f.loop(0, length, lanes, "i32") as start:
            step = f.add(start, team.lane) if lanes > 1 else start
            exists = f.compare("ult", step, length)
            step = f.select(exists, step, 0)
            at[axis] = Index(f.binary("sub", length - 1, step) if statement.reverse else step, 0, 0, length - 1, 1)
            value = team.cast(team.read(src.memory, team.within(src, source, at))[0], src.dtype, combine.dtype)
            for distance in (1, 2, 4, 8, 16) if lanes > 1 else ():
                joined = combine(ptx.shuffle(f, "up", value, distance), value)
                value = f.select(f.compare("uge", team.lane, distance), joined, value)
            value = combine(f.load(combine.type, carry), value)
            f.store(ptx.shuffle(f, "idx", value, 31) if lanes > 1 else value, carry)
            with f.when(exists):
                team.write(dst.memory, team.within(dst, target, at), [team.cast(value, combine.dtype, dst.dtype)])
