"""Output forwarding: finding the rings whose blocks can be computed straight into the tensor that they are bound for.

While the consumer waits for a block whose copy is its next step, it says where that copy will go. If the producer
reserves the block only then, it gets the tensor's own memory for a slot, and the copy has nothing left to do. Nobody
can tell, as long as the launch never reads that tensor and one program does all the writing.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from corelane.dataflow import ir
from corelane.dataflow.analysis import effects
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir import walk


class ForwardedOutput(NamedTuple):
    wait: ir.Wait
    copy: ir.Copy
    destination: ir.Region  # the copy's, in terms of what is known at the wait


def _candidates(body: ir.Body) -> Iterator[ForwardedOutput]:
    for at, statement in enumerate(body):
        for inner in walk.bodies(statement):
            yield from _candidates(inner)
        if not isinstance(statement, ir.Wait):
            continue
        values: dict[ir.Var, ir.Expr] = {}
        for later in body[at + 1 :]:
            if isinstance(later, ir.Copy) and later.src.memory is statement.slot:
                yield ForwardedOutput(statement, later, walk.substitute(later.dst, values))
            if isinstance(later, ir.Assign):
                values[later.var] = walk.substitute(later.value, values)
            elif not isinstance(later, ir.Check):
                break


def find_forwarded_outputs(
    launch: ir.Launch, aliased: frozenset[str], notes: list[str]
) -> dict[ir.Ring, ForwardedOutput]:
    found = {}
    for program in launch.programs:
        for candidate in _candidates(program.body):
            ring, tensor = candidate.wait.slot.ring, candidate.destination.memory
            if not isinstance(tensor, ir.Tensor):
                continue
            if why := _obstacle(launch, program, candidate, tensor, aliased):
                notes.append(f"`{ring.name}`'s blocks are copied to `{tensor.name}`, because {why}.")
            else:
                notes.append(f"`{ring.name}`'s blocks are computed in `{tensor.name}` itself.")
                found[ring] = candidate
    return found


def _obstacle(
    launch: ir.Launch, program: ir.Program, output: ForwardedOutput, tensor: ir.Tensor, aliased: frozenset[str]
) -> str:
    statements, axes = list(walk.launch_statements(launch)), ex.squeezed(output.destination).axes
    if any(map(walk.communicates, statements)):
        return "the cores communicate"
    others = (s for other in launch.programs if other is not program for s in other.body)
    if tensor.overlapping or tensor.name in aliased or tensor in effects.written(others) | effects.read(statements):
        return "something else reads or writes that"
    if not axes or tensor.strides[axes[-1]] != ex.ONE or not output.copy.src.is_whole:
        return "they do not go there whole, in contiguous rows"
    if walk.find(output.destination, (ir.Load, ir.SlotNumber)):
        return "their place there is known too late"
    reserved = {s.slot for s in statements if isinstance(s, ir.Reserve)}
    for s in statements:
        slots = {slot for slot in walk.find(s, ir.Slot, nested=False) if slot.ring is output.wait.slot.ring}
        only_stored = isinstance(s, ir.Store) and slots <= reserved and slots.isdisjoint(walk.reads(s))
        if slots and s not in (output.wait, output.copy) and not isinstance(s, ir.Reserve) and not only_stored:
            return f"{s.span} does more than store to them"
    return ""
