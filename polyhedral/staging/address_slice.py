"""What a data-movement program can work out for itself, and the slice of a block's program that does so.

It can repeat integer arithmetic on indices, on scalars and on tensors that the launch only reads, also where that
passes through small buffers. Everything else is known only to the compute program.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Collection
from functools import cache

from corelane.dataflow import ir
from corelane.dataflow.ir import walk

_LARGEST_TABLE = 1024  # elements of a buffer that each data-movement program may keep its own copy of
_LOOPS = (ir.For, ir.While)


def inputs_of(statement: ir.Stmt) -> set[object]:
    """The variables and memories that a statement itself reads."""
    values = tuple(walk.operands(statement))
    if isinstance(statement, ir.Assign):
        values = (statement.value,)
    return {*walk.find(values, ir.Var), *walk.reads(statement)}


def _products(statement: ir.Stmt) -> set[object]:
    """The variables and buffers that a statement itself changes."""
    if isinstance(statement, ir.Map):
        return set(statement.indices)
    if walk.bodies(statement):
        return {statement.var} if isinstance(statement, ir.For) else set()
    own = walk.assigned([statement])
    return {*own, *(memory for memory in walk.writes(statement) if isinstance(memory, ir.Buffer))}


def _far_end(copy: ir.Copy) -> ir.Region:
    return copy.src if isinstance(copy.src.memory, ir.Tensor) else copy.dst


class AddressSlice:
    """Sorts a block's statements into those that can be foreseen and those that are `hidden` in the compute program."""

    def __init__(self, body: ir.Body, changing: Collection[ir.Tensor]) -> None:
        self.hidden: set[ir.Stmt] = set()
        self._private: set[object] = set(changing)
        self._facts = {s: (inputs_of(s), _products(s)) for s in walk.statements(body)}
        while True:
            before = len(self._private), len(self.hidden)
            self._visit(body, False)
            if before == (len(self._private), len(self.hidden)):
                break

    def sees(self, node: object) -> bool:
        """Whether a data-movement program can evaluate these expressions."""
        loads = walk.find(node, ir.Load)
        things = [*walk.find(node, ir.Var), *(load.memory for load in loads)]
        return not any(thing in self._private or thing.dtype.is_float for thing in things)

    def _visit(self, body: ir.Body, hidden: bool) -> None:
        for s in body:
            inputs, products = self._facts[s]
            if isinstance(s, ir.Copy):  # its place can be foreseen even where its data cannot
                blind = hidden or not self.sees(_far_end(s).origin)
            else:
                blind = hidden or any(self._is_private(thing) for thing in inputs)
            if isinstance(s, _LOOPS):
                blind = blind or self._jumps_blindly(s.body)
            if blind:
                self.hidden.add(s)
            arithmetic = isinstance(s, ir.Matmul | ir.Reduce | ir.Scan | ir.Atomic)
            if blind or arithmetic or any(self._is_private(thing) for thing in inputs):
                self._private |= products
            self._private |= {b for b in products if isinstance(b, ir.Buffer) and math.prod(b.shape) > _LARGEST_TABLE}
            for inner in walk.bodies(s):
                self._visit(inner, blind)

    def _is_private(self, thing: object) -> bool:
        return thing in self._private or thing.dtype.is_float  # type: ignore[attr-defined]

    def _jumps_blindly(self, body: ir.Body) -> bool:
        return any(
            (s in self.hidden and walk.escapes([s]))
            or (isinstance(s, ir.If) and self._jumps_blindly(s.then + s.otherwise))
            for s in body
        )


def sliced(body: ir.Body, wanted: Callable[[ir.Stmt], set[object] | None]) -> ir.Body:
    """The statements for which `wanted` gives the things that they need, with all that those depend on."""
    needed: set[object] = set()
    facts, inputs = {s: (wanted(s), _products(s)) for s in walk.statements(body)}, cache(inputs_of)

    def keep(statements: ir.Body, in_kept_loop: bool) -> ir.Body:
        kept: list[ir.Stmt] = []
        for s in statements:
            needs, products = facts[s]
            if needs is not None:
                needed.update(needs)
                kept.append(s)
            elif isinstance(s, ir.Break | ir.Continue):
                kept += [s] * in_kept_loop
            elif isinstance(s, ir.Map) and not any(facts[inner][1] & needed for inner in walk.statements(s.body)):
                continue
            elif walk.bodies(s):
                is_loop = isinstance(s, _LOOPS)
                stays = any(keep(inner, False) for inner in walk.bodies(s)) if is_loop else in_kept_loop
                shell = walk.with_bodies(s, lambda inner: keep(inner, stays))  # noqa: B023
                if any(walk.bodies(shell)):
                    needed.update(inputs(s))
                    kept.append(shell)
            elif products & needed:
                needed.update(inputs(s))
                kept.append(s)
        return tuple(kept)

    while True:
        before = len(needed)
        result = keep(body, False)
        if len(needed) == before:
            return result


def place_inputs(copy: ir.Copy | ir.SharedLoad) -> set[object]:
    """What a program needs to know where a copy's two ends are."""
    return _origin_inputs((*copy.src.origin, *copy.dst.origin))


def _origin_inputs(origin: tuple[ir.Expr, ...]) -> set[object]:
    return {*walk.find(origin, ir.Var), *(load.memory for load in walk.find(origin, ir.Load))}


def tables(body: ir.Body, hidden: Collection[ir.Stmt]) -> set[ir.Stmt]:
    """The loads whose data decides where or whether other copies happen."""
    copies = [s for s in walk.statements(body) if isinstance(s, ir.Copy) and s not in hidden]
    candidates = {copy for copy in copies if not copy.dst.dtype.is_float and isinstance(copy.dst.memory, ir.Buffer)}
    if not candidates:
        return set()
    found: set[ir.Stmt] = set()

    def wanted(s: ir.Stmt) -> set[object] | None:
        if not isinstance(s, ir.Copy) or s not in copies:
            return None
        return place_inputs(s) if s in found else _origin_inputs(_far_end(s).origin)

    while True:
        read = {load.memory for load in walk.find(sliced(body, wanted), ir.Load)}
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
