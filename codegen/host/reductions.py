"""Reductions and scans. Only a reduction along adjacent elements needs code of its own; the rest become maps."""

from __future__ import annotations

from corelane.codegen.host.boxes import nest
from corelane.codegen.host.core import Core
from corelane.codegen.host.layout import LaunchLayout
from corelane.codegen.host.maps import MapCode
from corelane.codegen.llvm.builder import Value
from corelane.dataflow import ir
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir.dtypes import DType
from corelane.dataflow.ir.operations import identity

_SUMS = 4  # independent vectors, to hide each operation's latency


def reduction_code(layout: LaunchLayout, name: str, s: ir.Reduce | ir.Scan) -> Core:
    memory, axis = s.src.memory, s.src.axes[s.axis]
    adjacent = all(size == 1 for size in memory.shape[axis + 1 :])
    if isinstance(s, ir.Scan) or not adjacent or s.src.shape[s.axis] < 8:
        return MapCode(layout, name, _as_map(s))
    core = Core(layout, name)
    _reduce_rows(core, s)
    core.f.emit("ret i1 0")
    return core


def _as_map(s: ir.Reduce | ir.Scan) -> ir.Map:
    dtype, length = s.dst.dtype.widened, s.src.shape[s.axis]
    shape = s.src.shape[: s.axis] + s.src.shape[s.axis + 1 :]
    others, k, total = tuple(ir.Var(f".i{n}") for n in range(len(shape))), ir.Var(".k"), ir.Var(".total", dtype)
    along = ex.sub(length - 1, k) if isinstance(s, ir.Scan) and s.reverse else k
    indices = (*others[: s.axis], along, *others[s.axis :])
    cell = ex.element(s.dst, indices if isinstance(s, ir.Scan) else others)
    start: ir.Expr = ex.const(identity(s.op, dtype), dtype)
    if isinstance(s, ir.Reduce) and s.accumulate:
        start = ex.cast(ir.Load(s.dst.memory, cell), dtype)
    step = ir.Assign(total, ex.op(s.op, total, ex.cast(ir.Load(s.src.memory, ex.element(s.src, indices)), dtype)))
    store = ir.Store(s.dst.memory, cell, ex.cast(total, s.dst.dtype))
    loop = ir.For(k, ex.ZERO, ex.index(length), ex.ONE, (step, store) if isinstance(s, ir.Scan) else (step,))
    body = (ir.Assign(total, start), loop) if isinstance(s, ir.Scan) else (ir.Assign(total, start), loop, store)
    return ir.Map(others, shape, body, span=s.span)


def across_lanes(core: Core, op: str, dtype: DType, value: Value) -> Value:
    """Combine a vector's lanes, whose number is a power of two."""
    while value.lanes > 1:
        half = value.lanes // 2
        value = core.operation(op, dtype, [core.f.shuffle(value, None, range(n, n + half)) for n in (0, half)])
    return core.f.op(value.element, f"extractelement {value}, i32 0")


def _reduce_rows(core: Core, s: ir.Reduce) -> None:
    f, dtype, length = core.f, s.dst.dtype.widened, s.src.shape[s.axis]
    lanes = min(core.cpu.lanes(max(dtype.itemsize, 4)), 1 << length.bit_length() - 1)
    neutral = core.constant(ex.const(identity(s.op, dtype), dtype))
    source, result = core.region_place(s.src), core.region_place(s.dst)

    def combine(a: Value, b: Value) -> Value:
        return core.operation(s.op, dtype, [a, b])

    with nest(core, s.dst.shape) as at:
        row = core.moved(source, [*at[: s.axis], 0, *at[s.axis :]]).along([s.axis])._replace(strides=(1,))

        def piece(pointer: Value, start: int, count: int = lanes) -> Value:
            value = core.read(core.address(row._replace(pointer=pointer), [start]), source.dtype, count)
            value = core.cast(value, source.dtype, dtype)
            if count == lanes:
                return value
            return f.shuffle(value, f.splat(neutral, count), [min(n, count) for n in range(lanes)])

        group = lanes * min(_SUMS, length // lanes)
        whole = length - length % group
        sums = [piece(row.pointer, start) for start in range(0, group, lanes)]
        if whole > group:
            cells = [f.variable(value.type, value) for value in sums]
            with f.loop(group, whole, group) as start:
                here = core.address(row, [start])
                for n, cell in enumerate(cells):
                    f.store(combine(f.load(sums[0].type, cell), piece(here, n * lanes)), cell)
            sums = [f.load(sums[0].type, cell) for cell in cells]
        sums += [piece(row.pointer, start, min(lanes, length - start)) for start in range(whole, length, lanes)]
        while len(sums) > 1:
            sums = [*sums[2:], combine(*sums[:2])]
        total, pointer = across_lanes(core, s.op, dtype, sums[0]), core.address(result, at)
        if s.accumulate:
            total = combine(core.cast(core.read(pointer, result.dtype), result.dtype, dtype), total)
        core.write(core.cast(total, dtype, result.dtype), pointer, result.dtype)
