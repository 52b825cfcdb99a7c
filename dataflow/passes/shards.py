"""Shards for a target that keeps them in main memory: what a statement takes in place goes through a buffer.

                                            map (i, j): w_block[i, j] = w[core.row, core.column, i, j]
matmul acc = x @ w[core.row, core.column]   ->   matmul acc = x @ w_block
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from itertools import count

from corelane.dataflow import ir
from corelane.dataflow.errors import Span
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir import walk
from corelane.dataflow.ir.sharding import in_place, is_local
from corelane.dataflow.passes.unpacking import TargetContext


def element_copy(src: ir.Region, dst: ir.Region, fresh: Callable[[str], ir.Var], span: Span) -> ir.Stmt:
    """A copy between regions of one shape, as the compute program makes it."""
    at = tuple(fresh("i") for _ in src.shape)
    store = ir.Store(dst.memory, ex.element(dst, at), ir.Load(src.memory, ex.element(src, at)), span=span)
    return ir.Map(at, src.shape, (store,), span=span) if at else store


def stage_shards(kernel: ir.Kernel, context: TargetContext) -> ir.Kernel | None:
    """After this, arithmetic on regions is on local ones, and a copy has at most one end in a tensor."""
    if context.has_shards or not any(map(is_local, kernel.tensors)):
        return None
    numbers = count()

    def fresh(stem: str) -> ir.Var:
        return ir.Var(f"{stem}.shard{next(numbers)}")

    def staged(body: ir.Body) -> ir.Body:
        return tuple(new for s in body for new in _staged(walk.with_bodies(s, staged), fresh))

    return walk.with_programs(kernel, lambda _, program: staged(program.body))


def _upright(region: ir.Region) -> ir.Region:
    """A matmul's operand may be turned."""
    axes = tuple(sorted(region.axes))
    return replace(region, shape=tuple(region.extents[axis] for axis in axes), axes=axes)


def _staged(s: ir.Stmt, fresh: Callable[[str], ir.Var]) -> ir.Body:
    stages: dict[ir.Region, ir.Region] = {}
    ends = [(region, mode) for region, mode in walk.regions(s) if in_place(s, region)]
    for region, _ in ends:
        order, shape = sorted(region.axes), _upright(region).shape
        buffer = ir.Buffer(fresh(region.memory.name).name, region.dtype, shape, span=s.span)
        stages[region] = replace(ex.whole(buffer), shape=region.shape, axes=tuple(map(order.index, region.axes)))
    if not ends:
        return (s,)
    if isinstance(s, ir.Copy):  # it may happen at any time before its await, and so at once
        (stage,) = stages.values()
        return replace(s, dst=stage, transfer=None), ir.Copy(stage, s.dst, span=s.span)

    def moved(src: ir.Region, dst: ir.Region) -> ir.Stmt:
        return element_copy(_upright(src), _upright(dst), fresh, s.span)

    if isinstance(s, ir.Print):  # which a data mover may do too
        loops = (moved(region, stage) for region, stage in stages.items())
        before = [each for loop in loops for each in (walk.as_loops(loop) if isinstance(loop, ir.Map) else [loop])]
    else:
        before = [moved(region, stages[region]) for region in dict.fromkeys(r for r, mode in ends if mode == "read")]
    after = [moved(stages[region], region) for region, mode in ends if mode == "write"]
    inner = walk.rewrite(s, lambda node: stages.get(node) if isinstance(node, ir.Region) else None)
    return (*before, inner, *after)
