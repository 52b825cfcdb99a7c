"""Kernel fission at barriers across the grid: each phase becomes a launch, which sees all that the last one wrote.

What a block keeps over a barrier is computed again if it is a formula, and else waits in a tensor.

    for b in blocks:              for b in blocks: own = x[b]; y[b] = own; saved[b] = own
        own = x[b]; y[b] = own    for b in blocks: own = saved[b]; z[b] = own + y[b + 1]
        barrier
        z[b] = own + y[b + 1]
"""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, replace

from corelane.dataflow import ir
from corelane.dataflow.frontend.tile import types
from corelane.dataflow.frontend.tile.lockstep import recomputation
from corelane.dataflow.frontend.tile.signature import TensorType
from corelane.dataflow.frontend.tile.tracing import TileBuilder
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir import walk
from corelane.dataflow.ir.dtypes import DType
from corelane.dataflow.ir.tile import TileLaunch


@dataclass(frozen=True, slots=True, eq=False)
class GridBarrier(ir.Statement):
    """Where all the blocks of a launch wait for each other. It is in no loop or branch."""


def phases(launch: TileLaunch, builder: TileBuilder) -> list[TileLaunch]:
    at = next((n for n, s in enumerate(launch.body) if isinstance(s, GridBarrier)), None)
    if at is None:
        return [launch]
    before, span, after = launch.body[:at], launch.body[at].span, launch.body[at + 1 :]
    assignments, formulas = Counter(walk.assigned(launch.body)), dict[ir.Var, ir.Assign]()
    for s in before:
        if isinstance(s, ir.Assign) and not walk.reads(s) and assignments[s.var] == 1:
            if all(var in formulas or not assignments[var] for var in walk.variables(s.value)):
                formulas[s.var] = s
    restored = list(recomputation(after, formulas))
    saved: list[ir.Stmt] = []

    def tensor(name: str, dtype: DType, shape: tuple[int, ...]) -> ir.Memory:
        sizes = (*launch.extents, *map(ex.index, shape))
        kind = TensorType(types.dtype(dtype), sizes, ex.dense_strides(sizes))
        memory: ir.Memory = builder.signature.tensor(builder.names.fresh(f"{name}_saved"), kind, "workspace").memory
        return memory

    assigned = set(walk.assigned(before)) - formulas.keys()
    for var in filter(assigned.__contains__, walk.read_unassigned(after)):
        memory = tensor(var.name, var.dtype, ())
        saved.append(ir.Store(memory, launch.blocks, var, guarded=True, span=span))
        restored.append(ir.Assign(var, ex.load(memory, launch.blocks, ex.const(0, var.dtype)), span=span))
    written = {memory for s in walk.statements(before) for memory in walk.writes(s)}
    for buffer in filter(written.__contains__, walk.find(after, ir.Buffer)):
        rank, corner = len(launch.blocks), (ex.ZERO,) * len(buffer.shape)
        whole = ir.Region(buffer, corner, buffer.shape, tuple(range(len(corner))))
        memory, axes = tensor(buffer.name, buffer.dtype, buffer.shape), tuple(rank + axis for axis in whole.axes)
        place = ir.Region(memory, (*launch.blocks, *corner), buffer.shape, axes)
        saved.append(ir.Copy(whole, place, span=span))
        restored.append(ir.Copy(place, whole, span=span))

    rest = replace(launch, body=(*restored, *after))
    own: list[ir.Var | ir.Buffer] = [*launch.blocks, *walk.assigned(rest.body), *walk.find(rest, ir.Buffer)]
    renamed = {each: replace(each, name=builder.names.fresh(each.name)) for each in dict.fromkeys(own)}
    return [replace(launch, body=(*before, *saved)), *phases(walk.substitute(rest, renamed), builder)]
