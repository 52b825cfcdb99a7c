"""The address slice of decoupled access and execute: what a data-movement program can work out for itself.

It can repeat integer arithmetic on indices, on scalars and on tensors that the launch only reads, also where that
passes through small buffers. Everything else is known only to the compute program.
"""

from __future__ import annotations

import math
from collections.abc import Collection

from corelane.dataflow import ir
from corelane.dataflow.analysis import effects
from corelane.dataflow.analysis.slices import backward_slice
from corelane.dataflow.ir import walk

_LARGEST_TABLE = 1024  # elements of a buffer that each data-movement program may keep its own copy of


def _far_end(copy: ir.Copy) -> ir.Region:
    return copy.src if isinstance(copy.src.memory, ir.Tensor) else copy.dst


class AddressSlice:
    """Sorts a block's statements into the slice, and the `execute_only` ones, which stay in the compute program."""

    def __init__(self, body: ir.Body, changing: Collection[ir.Tensor]) -> None:
        self.execute_only: set[ir.Stmt] = set()
        self._private: set[object] = set(changing)
        self._facts = {s: (effects.inputs(s), effects.results(s)) for s in walk.statements(body)}
        while True:
            before = len(self._private), len(self.execute_only)
            self._visit(body, False)
            if before == (len(self._private), len(self.execute_only)):
                break

    def sees(self, node: object) -> bool:
        """Whether a data-movement program can evaluate these expressions."""
        return not any(map(self._is_private, _inputs(node)))

    def _visit(self, body: ir.Body, execute_only: bool) -> None:
        for s in body:
            inputs, products = self._facts[s]
            reads_private = any(map(self._is_private, inputs))
            # A copy's place can be foreseen even where its data cannot.
            blind = execute_only or (not self.sees(_far_end(s).origin) if isinstance(s, ir.Copy) else reads_private)
            blind = blind or (isinstance(s, ir.For | ir.While) and self._jumps_blindly(s.body))
            if blind:
                self.execute_only.add(s)
            if blind or reads_private or isinstance(s, ir.Matmul | ir.Reduce | ir.Scan | ir.Atomic):
                self._private |= products
            self._private |= {b for b in products if isinstance(b, ir.Buffer) and math.prod(b.shape) > _LARGEST_TABLE}
            for inner in walk.bodies(s):
                self._visit(inner, blind)

    def _is_private(self, thing: object) -> bool:
        return thing in self._private or thing.dtype.is_float  # type: ignore[attr-defined]

    def _jumps_blindly(self, body: ir.Body) -> bool:
        return any(
            (s in self.execute_only and walk.escapes([s]))
            or (isinstance(s, ir.If) and self._jumps_blindly(s.then + s.otherwise))
            for s in body
        )


def place_inputs(copy: ir.Copy | ir.SharedLoad) -> set[object]:
    """What a program needs to know where a copy's two ends are."""
    return _inputs((*copy.src.origin, *copy.dst.origin))


def _inputs(node: object) -> set[object]:
    return {*walk.find(node, ir.Var), *(load.memory for load in walk.find(node, ir.Load))}


def tables(body: ir.Body, execute_only: Collection[ir.Stmt]) -> set[ir.Stmt]:
    """The loads whose data decides where or whether other copies happen."""
    copies = [s for s in walk.statements(body) if isinstance(s, ir.Copy) and s not in execute_only]
    candidates = {copy for copy in copies if not copy.dst.dtype.is_float and isinstance(copy.dst.memory, ir.Buffer)}
    if not candidates:
        return set()
    found: set[ir.Stmt] = set()

    def wanted(s: ir.Stmt) -> set[object] | None:
        if not isinstance(s, ir.Copy) or s not in copies:
            return None
        return place_inputs(s) if s in found else _inputs(_far_end(s).origin)

    while True:
        read = {load.memory for load in walk.find(backward_slice(body, wanted), ir.Load)}
        if not (more := {copy for copy in candidates - found if copy.dst.memory in read}):
            return found
        found |= more


def serial(body: ir.Body) -> ir.Body:
    """The body with ordinary loops in place of its Maps, which a data-movement program cannot run."""
    result: list[ir.Stmt] = []
    for s in body:
        s = walk.with_bodies(s, serial)
        result += walk.as_loops(s) if isinstance(s, ir.Map) else [s]
    return tuple(result)
