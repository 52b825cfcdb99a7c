"""Shards in L1, computed on where they lie: a core's own becomes a ring of one slot at the tensor's address.

matmul acc = x[core.row, core.column, ..] @ w[..]   ->   x = rebind x_shard to 0
                                                         matmul acc = x @ w

Another core's shard stays a tensor, whose pages a data mover reaches through the network.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, replace

from corelane.codegen.tensix.steps import Fence
from corelane.dataflow import ir
from corelane.dataflow.analysis.facts import Facts
from corelane.dataflow.errors import CompileError
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir import walk
from corelane.dataflow.ir.sharding import ShardRing, in_place, is_local, is_own, shard_shape
from corelane.dataflow.passes.shards import element_copy


def with_own_shards(kernel: ir.Kernel, aliased: Collection[str]) -> ir.Kernel | None:
    slots = {}
    for tensor in filter(is_local, kernel.tensors):
        ring = ShardRing(f"{tensor.name}.shard", tensor.dtype, shard_shape(tensor), 1, tensor=tensor, span=tensor.span)
        slots[tensor] = ir.Slot(tensor.name, ring, span=tensor.span)
    if not slots:
        return None

    def bound(launch: ir.Launch, program: ir.Program) -> ir.Body:
        binder = _Binder(slots, aliased, program.role == "compute", Facts.throughout(kernel, launch.grid, program.body))
        _check_atomics(launch, program)
        body = binder.body(program.body)
        used = [slot for slot in walk.find(body, ir.Slot) if isinstance(slot.ring, ShardRing)]
        return (*(ir.Rebind(slot, ex.ZERO, span=program.span) for slot in used), *body)

    rings, kernel = tuple(slot.ring for slot in slots.values()), walk.with_programs(kernel, bound)
    return replace(kernel, launches=tuple(replace(each, rings=(*each.rings, *rings)) for each in kernel.launches))


def _check_atomics(launch: ir.Launch, program: ir.Program) -> None:
    others = [each.body for each in launch.programs if each is not program]
    shared = {s.memory for s in walk.find(others, ir.Atomic) if is_local(s.memory)}
    for s in walk.find(program.body, ir.Atomic) if program.role == "compute" else ():
        if s.memory in shared:
            message = f"on the chip, the compute program's atomics on `{s.memory.name}` cannot meet a data mover's"
            raise CompileError(message, s.span, "Leave them all to one kind of program.")


@dataclass
class _Binder:
    slots: dict[ir.Tensor, ir.Slot]
    aliased: Collection[str]
    computes: bool
    facts: Facts

    def body(self, body: ir.Body) -> ir.Body:
        return tuple(new for s in body for new in self.statement(walk.with_bodies(s, self.body)))

    def statement(self, s: ir.Stmt) -> ir.Body:
        if isinstance(s, ir.Copy):
            # The general copy knows a tensor's edges, and one between blocks is quicker.
            ends = [self.block(end) if in_place(s, end) or self.is_inside(end) else end for end in (s.src, s.dst)]
            s = replace(s, src=ends[0], dst=ends[1])
        elif isinstance(s, ir.Matmul | ir.Reduce | ir.Scan) and self.may_overlap(s):
            return self.through_scratch(s)
        elif self.computes or isinstance(s, ir.Print):
            s = walk.rewrite(s, self.own, nested=False)
        return (s,)

    def is_inside(self, region: ir.Region) -> bool:
        return is_own(region) and self.facts.inside(region.origin, region.memory.shape, region.extents) == ex.TRUE

    def block(self, region: ir.Region) -> ir.Region:
        assert isinstance(region.memory, ir.Tensor)
        return ir.Region(self.slots[region.memory], region.origin[2:], region.shape, tuple(a - 2 for a in region.axes))

    def own(self, node: object) -> object:
        match node:
            case ir.Region() if is_local(node.memory):
                return self.block(node)
            case ir.Load(memory=ir.Tensor() as tensor) if self.computes and is_local(tensor):
                return replace(node, memory=self.slots[tensor], indices=node.indices[2:])
            case ir.Store(memory=ir.Tensor() as tensor) | ir.Atomic(memory=ir.Tensor() as tensor) if is_local(tensor):
                return replace(node, memory=self.slots[tensor], indices=node.indices[2:])
        return None

    def may_overlap(self, s: ir.Matmul | ir.Reduce | ir.Scan) -> bool:
        """Whether the result may be an operand, under another parameter's name."""
        shared = {region.memory for region, _ in walk.regions(s) if region.memory.name in self.aliased}
        return s.dst.memory in shared and len(shared) > 1

    def through_scratch(self, s: ir.Matmul | ir.Reduce | ir.Scan) -> ir.Body:
        name = self.facts.fresh(s.dst.memory.name).name
        held = ex.whole(ir.Buffer(name, s.dst.dtype, s.dst.shape, span=s.span))
        before = (
            [element_copy(s.dst, held, self.facts.fresh, s.span)] if not isinstance(s, ir.Scan) and s.accumulate else []
        )
        return self.body((*before, replace(s, dst=held), element_copy(held, s.dst, self.facts.fresh, s.span)))


def with_shard_fences(body: ir.Body, written: Collection[ir.Memory], aliased: Collection[str]) -> ir.Body:
    """For planned steps. A pop may tell a data mover that a shard is ready, and two parameters may be one shard."""
    shards = tuple(slot for slot in written if isinstance(slot, ir.Slot) and isinstance(slot.ring, ShardRing))
    twins = tuple(slot for slot in shards if slot.name in aliased)

    def fenced(inner: ir.Body) -> ir.Body:
        result: list[ir.Stmt] = []
        for s in inner:
            if isinstance(s, ir.Pop):
                result.append(Fence(shards, span=s.span))
            elif isinstance(s, Fence) and any(memory.name in aliased for memory in s.memories):
                s = replace(s, memories=(*s.memories, *twins))
            result.append(walk.with_bodies(s, fenced))
        return tuple(result)

    return fenced(body) if shards else body
