"""Loop distribution across processors: a mover that only loads rings becomes two, so that both NoCs carry its loads.

read: for k:                              read:   for k: p = reserve left; shared load a -> p; push left
  p, q = reserve left, reserve top   ->   read.1: for k: q = reserve top;  shared load b -> q; push top
  shared load a -> p; shared load b -> q
  push left, top

Each half waits for less than the whole did, and reads what nothing writes, so every proof stays true. A mover that
writes the results then shares the second processor.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import replace

from corelane.dataflow import ir
from corelane.dataflow.analysis import effects
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir import walk
from corelane.dataflow.passes.dead_code import without_dead_code
from corelane.dataflow.passes.tensor_routing import AliasContext

_CONTROL = (ir.Assign, ir.If, ir.For, ir.Break, ir.Continue, ir.Check)


def split_readers(kernel: ir.Kernel, context: AliasContext) -> ir.Kernel:
    """It is for shared loads, whose round trips of signals and multicasts a single mover can only make in turn."""
    launches = []
    for launch in kernel.launches:
        movers = [program for program in launch.programs if program.role == "datamovement"]
        readers = [program for program in movers if effects.tensors(effects.read(program.body))]
        if len(readers) == 1 and len(movers) <= 2 and len(shared := _innermost_shared(readers[0].body)) > 1:
            (reader,), line = readers, readers[0].span.line
            if why := _obstacle(reader, launch, context.aliased):
                context.notes.append(f"line {line}: `{reader.name}` has one NoC for all its loads, since {why}")
            else:
                launch = _split(launch, reader, shared[1::2])
                names = ", ".join(f"`{ring.name}`" for ring in shared[1::2])
                context.notes.append(f"line {line}: a second mover loads {names}, on NoC 1")
        launches.append(launch)
    return replace(kernel, launches=tuple(launches))


def _split(launch: ir.Launch, reader: ir.Program, moved: Collection[ir.Ring]) -> ir.Launch:
    rest = [ring for ring in launch.rings if ring not in moved]
    first = replace(reader, body=_loading(reader.body, rest))
    second = replace(reader, name=f"{reader.name}.1", body=_loading(reader.body, moved))
    return replace(
        launch, programs=tuple(x for p in launch.programs for x in ((first, second) if p is reader else (p,)))
    )


def _innermost_shared(body: ir.Body) -> list[ir.Ring]:
    """The rings whose shared loads, to more than one core, are in the most loops."""

    def loads(inner: ir.Body, depth: int) -> Iterator[tuple[int, ir.Ring]]:
        for s in inner:
            if isinstance(s, ir.SharedLoad) and (s.group.rows, s.group.columns) != (ex.ONE, ex.ONE):
                yield from ((depth, ring) for ring in _rings(s))
            for each in walk.bodies(s):
                yield from loads(each, depth + isinstance(s, ir.For))

    found = list(loads(body, 0))
    deepest = max((depth for depth, _ in found), default=0)
    return list(dict.fromkeys(ring for depth, ring in found if depth == deepest))


def _rings(s: ir.Stmt) -> list[ir.Ring]:
    """The one that a statement fills, if it does nothing else."""
    match s:
        case ir.Reserve():
            return [s.slot.ring]
        case ir.Push():
            return [s.ring]
        case ir.Copy(src=ir.Region(memory=ir.Tensor()), cores=None) | ir.SharedLoad() if isinstance(
            s.dst.memory, ir.Slot
        ):
            return [s.dst.memory.ring]
    return []


def _obstacle(reader: ir.Program, launch: ir.Launch, aliased: Collection[str]) -> str:
    if not all(_rings(s) or isinstance(s, (*_CONTROL, ir.Await)) for s in walk.statements(reader.body)):
        return "it does more than load rings"
    local_reads = (load for load in walk.find(reader.body, ir.Load) if not isinstance(load.memory, ir.Tensor))
    if any(local_reads) or walk.find(reader.body, ir.SlotNumber):
        return "it looks at what it has loaded"
    written = walk.written_tensors(launch)
    if any(tensor in written or tensor.name in aliased for tensor in walk.find(reader.body, ir.Tensor)):
        return "the launch may write what it reads"
    return ""


def _loading(body: ir.Body, rings: Collection[ir.Ring]) -> ir.Body:
    """The program without the loads of any other ring."""
    loads = (s for s in walk.statements(body) if isinstance(s, ir.Copy) and _rings(s)[0] in rings)
    transfers = {s.transfer for s in loads}

    def is_needed(s: ir.Stmt) -> bool:
        return s.transfer in transfers if isinstance(s, ir.Await) else all(ring in rings for ring in _rings(s))

    def kept(inner: ir.Body) -> ir.Body:
        return tuple(walk.with_bodies(s, kept) for s in inner if is_needed(s))

    return without_dead_code(kept(body))
