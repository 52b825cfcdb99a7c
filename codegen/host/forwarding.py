"""Finding the rings whose blocks can be computed straight into the tensor that they are bound for.

While the consumer waits for a block whose copy is its next step, it says where that copy will go. If the producer
reserves the block only then, it gets the tensor's own memory for a slot, and the copy has nothing left to do. Nobody
can tell, as long as the launch never reads that tensor and one program does all the writing.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from corelane.dataflow import ir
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


def find_forwarded_outputs(launch: ir.Launch, aliased: frozenset[str]) -> dict[ir.Ring, ForwardedOutput]:
    statements = list(walk.launch_statements(launch))
    if any(map(walk.communicates, statements)):
        return {}
    read = {memory for s in statements for memory in walk.reads(s)}
    forwarded_outputs = {}
    for program in launch.programs:
        own = set(walk.statements(program.body))
        others_write = {memory for s in statements if s not in own for memory in walk.writes(s)}
        for forwarded in _candidates(program.body):
            tensor, axes, ring = (
                forwarded.destination.memory,
                ex.squeezed(forwarded.destination).axes,
                forwarded.wait.slot.ring,
            )
            if not isinstance(tensor, ir.Tensor) or tensor.overlapping or tensor.name in aliased:
                continue
            dense = axes and tensor.strides[axes[-1]] == ex.ONE and forwarded.copy.src.is_whole
            fixed = not walk.find(forwarded.destination, ir.Load) and not walk.find(
                forwarded.destination, ir.SlotNumber
            )
            if dense and fixed and tensor not in read | others_write and _only_stored(ring, forwarded, statements):
                forwarded_outputs[ring] = forwarded
    return forwarded_outputs


def _only_stored(ring: ir.Ring, forwarded: ForwardedOutput, statements: list[ir.Stmt]) -> bool:
    """Whether, apart from the forwarded copy, the ring's slots see only a store between reserve and push."""
    reserved = {s.slot for s in statements if isinstance(s, ir.Reserve)}
    for s in statements:
        slots = [slot for slot in walk.find(s, ir.Slot, nested=False) if slot.ring is ring]
        if slots and s not in (forwarded.wait, forwarded.copy) and not isinstance(s, ir.Reserve):
            if (
                not isinstance(s, ir.Store)
                or not reserved.issuperset(slots)
                or not set(slots).isdisjoint(walk.reads(s))
            ):
                return False
    return True
