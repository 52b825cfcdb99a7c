"""Reduction recognition: a loop whose iterations pass nothing to each other but accumulators, and so can be split."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

from corelane.dataflow import ir
from corelane.dataflow.analysis import effects
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir import walk
from corelane.dataflow.ir.operations import COMBINERS
from corelane.polyhedral.model.accesses import BlockProgram, NestLoop
from corelane.polyhedral.model.liveness import Uses
from corelane.polyhedral.model.rescaling import Rescaling, find_rescaling

_MOST_LOOPS = 4  # each takes a pass over the whole block


@dataclass(frozen=True)
class Reduction:
    position: int  # of the loop in the block's body
    loop: NestLoop
    combiners: dict[ir.Buffer, str]  # each accumulator, with the operation that combines two partial results
    rescaling: Rescaling | None = None  # some of the sums are scaled by a running maximum

    @property
    def iterations(self) -> ir.Expr:
        return ex.maximum(ex.cdiv(ex.sub(self.loop.stop, self.loop.start), self.loop.step), 0)


def find_reductions(block: BlockProgram) -> Iterator[tuple[NestLoop, Reduction | str]]:
    """A block's longest outermost loops, each with its reduction or the reason why it is none."""
    loops = {position: block.loop(s) for position, s in enumerate(block.launch.body) if isinstance(s, ir.For)}
    lengths = {position: math.inf if loop.values is None else len(loop.values) for position, loop in loops.items()}
    for position in sorted(sorted(loops, key=lambda position: -lengths[position])[:_MOST_LOOPS]):
        yield loops[position], _reduction(block, position, loops[position])


def _reduction(block: BlockProgram, position: int, loop: NestLoop) -> Reduction | str:
    body = block.launch.body
    inner, until, after = loop.statement.body, body[: position + 1], body[position + 1 :]
    if loop.jumps or (ex.constant(loop.step) or 0) < 1 or not block.is_known((loop.start, loop.stop), ()):
        return "it does not count up between bounds that indices decide"
    if effects.tensors(effects.written(until)) or walk.find(until, ir.Print):
        return "the block writes a tensor, or prints, before the loop ends"
    exposed = (*walk.read_unassigned(inner, [loop.var]), *walk.read_unassigned(after))
    if carried := [var for var in exposed if var in walk.assigned([loop.statement])]:
        return f"it passes on the variable `{carried[0].name}`"
    changed = [buffer for buffer in walk.find(inner, ir.Buffer) if buffer in effects.written(inner)]
    first_use = Uses().first_use
    kept = [buffer for buffer in changed if "needs" in (first_use(inner, buffer), first_use(after, buffer))]
    if not kept:
        return "it accumulates nothing"
    if narrow := [buffer for buffer in kept if buffer.dtype.bits < 32]:
        return f"`{narrow[0].name}` is narrower than float32"
    combiners = {buffer: op for buffer in kept if (op := _combiner(inner, buffer))}
    if not (others := [buffer for buffer in kept if buffer not in combiners]):
        return Reduction(position, loop, combiners)
    if rescaling := find_rescaling(inner, others, combiners):
        combiners |= dict.fromkeys(others, "add") | {rescaling.peak: rescaling.op}
        return Reduction(position, loop, combiners, rescaling)
    return f"it does more with `{others[0].name}` than accumulate"


def _combiner(body: ir.Body, buffer: ir.Buffer) -> str | None:
    """The one operation by which a body accumulates into a buffer, if it does nothing else with it."""
    users = (s for s in walk.statements(body) if buffer in walk.find(s, ir.Buffer, nested=False))
    found = {_update(s, buffer) for s in users}
    return found.pop() if len(found) == 1 else None


def _update(s: ir.Stmt, buffer: ir.Buffer) -> str | None:
    def apart(*nodes: object) -> bool:
        return buffer not in walk.find(nodes, ir.Buffer)

    def chain(value: ir.Expr, own: tuple[ir.Expr, ...]) -> set[str | None]:
        """The operations between a value and the one load of the old element in it."""
        match value:
            case ir.Load() if value.memory is buffer and value.indices == own:
                return set()
            case ir.Where() if apart(value.condition):
                return chain(value.then, own) | chain(value.otherwise, own)
            case ir.Op(name="sub", args=(a, b)) if apart(b):
                return {"add"} | chain(a, own)
            case ir.Op(args=(a, b)) if value.name in COMBINERS and apart(a) != apart(b):
                return {value.name} | chain(b if apart(a) else a, own)
        return {None}

    match s:
        case ir.Matmul(accumulate=True) if apart(s.a, s.b, s.dst.origin):
            return "add"
        case ir.Reduce(accumulate=True) if apart(s.src, s.dst.origin):
            return s.op
        case ir.Atomic(old=None) if s.op in COMBINERS and apart(s.indices, s.value):
            return s.op
        case ir.Store() if s.memory is buffer and apart(s.indices) and len(found := chain(s.value, s.indices)) == 1:
            return found.pop()
    return None
