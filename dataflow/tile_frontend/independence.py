"""Making traced statements keep the IR's promises, which the tile language does not make.

A `T.Parallel` may nest, hold whole-region operations, or update one cell from many indices. A Map may do none of that,
so the indices that are not independent become serial loops.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from corelane.dataflow import expressions as ex
from corelane.dataflow import ir, walk
from corelane.dataflow.frontend.builder import Names

_SCALAR = (ir.Assign, ir.Store, ir.Atomic, ir.Check, ir.If, ir.For, ir.While, ir.Break, ir.Continue)


def legalized(body: ir.Body, names: Names) -> ir.Body:
    body = _with_variables(body)
    return _Maps(body, names).within(body)


def _with_variables(body: ir.Body) -> ir.Body:
    """Turn buffers of one element into variables, so that control flow that reads them needs no memory."""
    boxed = {region.memory for region in walk.find(body, ir.Region)} | {a.memory for a in walk.find(body, ir.Atomic)}
    boxed |= {store.memory for each in walk.find(body, ir.Map) for store in walk.find(each, ir.Store)}
    accesses: list[ir.Load | ir.Store] = [*walk.find(body, ir.Load), *walk.find(body, ir.Store)]
    boxed |= {access.memory for access in accesses if any(at != ex.ZERO for at in access.indices)}
    single = [buffer for buffer in walk.find(body, ir.Buffer) if math.prod(buffer.shape) == 1 and buffer not in boxed]
    variables: dict[ir.Memory, ir.Var] = {buffer: ir.Var(buffer.name, buffer.dtype) for buffer in single}

    def change(node: object) -> object:
        if not isinstance(node, ir.Load | ir.Store) or node.memory not in variables:
            return None
        var = variables[node.memory]
        return var if isinstance(node, ir.Load) else ir.Assign(var, node.value, span=node.span)

    return walk.rewrite(body, change) if variables else body


def _inherited(body: ir.Body, defined: frozenset[ir.Var] = frozenset()) -> set[ir.Var]:
    """The variables that a body may read before it has assigned them."""
    found: set[ir.Var] = set()
    for statement in body:
        product = statement.var if isinstance(statement, ir.Assign) else getattr(statement, "old", None)
        operands = walk.operands(walk.with_bodies(statement, lambda _: ()))
        own = frozenset(walk.assigned([walk.with_bodies(statement, lambda _: ())]))
        for var in own:
            operands.remove(var)
        found |= set(walk.find(operands, ir.Var)) - defined
        for inner in walk.bodies(statement):
            found |= _inherited(inner, defined | own)
        if isinstance(statement, ir.If):
            defined |= _certainly_assigned(statement.then) & _certainly_assigned(statement.otherwise)
        elif product:
            defined |= {product}
    return found


def _certainly_assigned(body: ir.Body) -> set[ir.Var]:
    found = {statement.var for statement in body if isinstance(statement, ir.Assign)}
    for statement in body:
        if isinstance(statement, ir.If):
            found |= _certainly_assigned(statement.then) & _certainly_assigned(statement.otherwise)
    return found


def _serially(loops: Sequence[tuple[ir.Var, int]], body: ir.Body, like: ir.Stmt) -> ir.Body:
    for var, size in reversed(loops):
        body = (ir.For(var, ex.ZERO, ex.index(size), ex.ONE, body, span=like.span),)
    return body


class _Maps:
    def __init__(self, body: ir.Body, names: Names) -> None:
        self.names = names
        self.assignments = Counter(walk.assigned(body))
        # A value can leave a Map only through a variable that is read outside Maps, or that another Map inherits.
        self.read_elsewhere = _read_outside_maps(body)

    def within(self, body: ir.Body) -> ir.Body:
        result: list[ir.Stmt] = []
        for statement in body:
            result += (
                self._map(statement) if isinstance(statement, ir.Map) else [walk.with_bodies(statement, self.within)]
            )
        return tuple(result)

    def _map(self, loop: ir.Map) -> ir.Body:
        while loop.body and isinstance(inner := loop.body[-1], ir.Map):
            bindings = loop.body[:-1]
            if not all(isinstance(s, ir.Assign) and not walk.find(s, ir.Load) for s in bindings):
                break
            if any(self.assignments[var] > 1 for var in walk.assigned(bindings)):
                break
            loop = ir.Map(loop.indices + inner.indices, loop.shape + inner.shape, bindings + inner.body, span=loop.span)
        ranges = list(zip(loop.indices, loop.shape, strict=True))
        assigned = Counter(walk.assigned(loop.body))
        escapes = not self.read_elsewhere.isdisjoint(assigned)
        if escapes or not all(isinstance(s, _SCALAR) for s in walk.statements(loop.body)):
            return _serially(ranges, self.within(loop.body), loop)
        shared = [var for var, count in assigned.items() if count < self.assignments[var]]
        private = {var: ir.Var(self.names.fresh(var.name), var.dtype) for var in shared}
        body = walk.substitute(loop.body, private) if private else loop.body
        apart = _separating(loop.indices, body)
        ordered = [(var, size) for var, size in ranges if size > 1 and var not in apart]
        free = {var: size for var, size in ranges if (var, size) not in ordered}
        body = _serially(ordered, body, loop)
        return (replace(loop, indices=tuple(free), shape=tuple(free.values()), body=body),) if free else body


def _read_outside_maps(body: ir.Body) -> set[ir.Var]:
    found: set[ir.Var] = set()
    for statement in body:
        if isinstance(statement, ir.Map):
            found |= _inherited((statement,))
            continue
        found |= _inherited((walk.with_bodies(statement, lambda _: ()),))
        for inner in walk.bodies(statement):
            found |= _read_outside_maps(inner)
    return found


def _separating(indices: Sequence[ir.Var], body: ir.Body) -> set[ir.Var]:
    """The indices that every store's place depends on. Turns that differ only in another write the same cells."""
    inputs: dict[ir.Var, set[ir.Var]] = {}
    for statement in walk.statements(body):
        head = walk.with_bodies(statement, lambda _: ())
        for var in walk.assigned([head]):
            # An atomic's old value differs from turn to turn, whatever its operands.
            inputs.setdefault(var, set()).update(indices if isinstance(head, ir.Atomic) else walk.find(head, ir.Var))
    result = set(indices)
    for store in walk.find(body, ir.Store):
        reached = walk.find(store.indices, ir.Var)
        for var in reached:  # grows as it goes
            reached += [each for each in inputs.get(var, ()) if each not in reached]
        result &= set(reached)
    return result
