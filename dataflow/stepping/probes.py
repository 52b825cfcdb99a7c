"""The very elements of a tensor that a Map touches, where its footprint is only a bound but no data decides them."""

from __future__ import annotations

from dataclasses import replace

from corelane.dataflow import ir
from corelane.dataflow.analysis.dependence import Dependence
from corelane.dataflow.analysis.slices import control_slice
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir import walk
from corelane.dataflow.ir.walk import Mode


def probe(s: ir.Map, tensor: ir.Tensor, mode: Mode, outside: Dependence) -> ir.Map | None:
    """A Map without loads that stores to the elements that `s` touches in this mode. None if there is no such Map."""
    marks: set[ir.Stmt] = set()

    def marked(body: ir.Body) -> ir.Body:
        result: list[ir.Stmt] = []
        for each in body:
            places = [load.indices for load in walk.find(each, ir.Load, nested=False) if load.memory is tensor]
            if mode != "read":
                kind = ir.Store if mode == "write" else ir.Atomic
                places = [each.indices] if isinstance(each, kind) and each.memory is tensor else []
            stores = [ir.Store(tensor, indices, ex.const(0, tensor.dtype.computed), guarded=True) for indices in places]
            marks.update(stores)
            result += [*stores, walk.with_bodies(each, marked)]
        return tuple(result)

    # A load in a While's condition, or on one side of a Where, does not happen once wherever its statement does.
    guarded = [*walk.find(s, ir.Where), *(loop.condition for loop in walk.find(s, ir.While))]
    if mode == "read" and any(load.memory is tensor for load in walk.find(guarded, ir.Load)):
        return None
    body = control_slice(marked(s.body), marks.__contains__)
    if walk.find(body, (ir.Load, ir.Atomic, ir.While)):
        return None
    return None if outside.on_data(*walk.find(body, ir.Var)) else replace(s, body=body)
