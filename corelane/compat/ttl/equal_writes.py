"""Letting nodes write one tile, if they write equal values.

The operation's launch runs with its outputs exempt from the checker's rule on overlaps. A second launch then repeats
it, and compares where the first wrote. If every write equals what the tensor ends up with, their order did not matter.

    copy block -> out[0 +: 32, 0 +: 32]     ->      copy out[0 +: 32, 0 +: 32] -> written
                                                    for i, j: check written[i, j] == block[i, j]
"""

from __future__ import annotations

from dataclasses import replace

from corelane.dataflow import ir
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir import walk
from corelane.dataflow.ir.names import Names

UNEQUAL = "nodes write different values to one element"


def is_repeatable(*launches: ir.Launch) -> bool:
    """Whether running again would give the same values, and show nothing twice."""
    statements = [s for launch in launches for s in walk.launch_statements(launch)]
    read = {memory for s in statements for memory in walk.reads(s)}
    return read.isdisjoint(walk.written_tensors(*launches)) and not walk.find(statements, ir.Print)


def with_overlaps(kernel: ir.Kernel) -> ir.Kernel:
    flagged = {tensor: replace(tensor, overlapping=True) for tensor in walk.written_tensors(*kernel.launches)}
    kernel = replace(kernel, tensors=tuple(flagged.get(tensor, tensor) for tensor in kernel.tensors))
    return walk.with_programs(kernel, lambda _, program: walk.substitute(program.body, flagged))


def comparing(launch: ir.Launch, names: Names) -> ir.Launch:
    """The launch with a comparison in place of each write to a tensor."""

    def compared(body: ir.Body, scratch: dict[object, ir.Buffer]) -> ir.Body:
        result: list[ir.Stmt] = []
        for s in body:
            if not isinstance(s, ir.Copy) or not isinstance(s.dst.memory, ir.Tensor):
                result.append(walk.with_bodies(s, lambda inner: compared(inner, scratch)))
                continue
            room = ir.Buffer(names.fresh("written"), s.dst.dtype, s.dst.shape, span=s.span)
            room = scratch.setdefault((room.dtype, room.shape), room)
            result.append(replace(s, src=s.dst, dst=ex.whole(room)))
            result += [ir.Await(s.transfer, span=s.span)] if s.transfer else []
            result += _comparison(s, room, names)
        return tuple(result)

    return replace(launch, programs=tuple(replace(each, body=compared(each.body, {})) for each in launch.programs))


def _comparison(write: ir.Copy, written: ir.Buffer, names: Names) -> ir.Body:
    at = tuple(ir.Var(names.fresh("i")) for _ in written.shape)
    ours, kept = ex.load(write.src.memory, ex.element(write.src, at)), ex.load(written, at)
    both_nan = ex.op("and", ex.op("ne", ours, ours), ex.op("ne", kept, kept))
    is_padding = ex.op("not", ex.inside(ex.element(write.dst, at), write.dst.memory.shape))
    agree = ex.op("or", is_padding, ex.op("or", ex.op("eq", ours, kept), both_nan))
    check = ir.Check(agree, "assert", f"{UNEQUAL} of `{write.dst.memory.name}`", span=write.span)
    return walk.loop_nest(zip(at, written.shape, strict=True), (check,), write.span)
