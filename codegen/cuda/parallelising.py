"""Serial loops that a GPU's threads can share: copies and other independent work, and sums in a parallel loop.

for k: map t: own[t, k] = x[8 * t + k]     ->    map (t, k): own[t, k] = x[8 * t + k]

map i: for j, unordered: y[i] += f(i, j)   ->    map (i, j): y.0[i, j] = f(i, j)
                                                 y.1 = reduce add y.0
                                                 map i: y[i] += y.1[i]
"""

from __future__ import annotations

import math
from collections.abc import Collection
from dataclasses import replace
from itertools import count

from corelane.codegen.cuda import subscripts
from corelane.codegen.cuda.sites import outside_maps
from corelane.dataflow import ir
from corelane.dataflow.analysis import effects
from corelane.dataflow.analysis.definitions import Definitions, mutable_variables
from corelane.dataflow.analysis.dependence import constant_iterations
from corelane.dataflow.ir import affine, walk
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir.operations import COMBINERS, identity

_MOST_ELEMENTS = 1 << 15  # of a map that is made here
_STEPS = (ir.Assign, ir.Store, ir.If, ir.Check)


def parallelised(program: ir.Program, aliased: Collection[str], volatile: set[ir.Tensor]) -> ir.Body:
    """Other cores may be writing the `volatile` tensors."""
    return _Paralleliser(program.body, aliased, volatile).body(program.body)


def _trips(loop: ir.Stmt) -> int | None:
    """Of a loop that counts from zero by one, so that a map can take over its variable."""
    values = constant_iterations(loop) if isinstance(loop, ir.For) else None
    return values.stop if values and (values.start, values.step) == (0, 1) else None


def _accesses(body: ir.Body, memory: ir.Memory) -> list[ir.Load | ir.Store]:
    return [a for a in walk.find(body, (ir.Load, ir.Store)) if walk.storage(a.memory) is walk.storage(memory)]


class _Paralleliser:
    def __init__(self, body: ir.Body, aliased: Collection[str], volatile: set[ir.Tensor]) -> None:
        self.mutable, self.aliased, self.volatile = mutable_variables(body), aliased, volatile
        self.numbers = count()

    def body(self, body: ir.Body) -> ir.Body:
        result: list[ir.Stmt] = []
        for s in body:
            better = self._reduced(s) if isinstance(s, ir.Map | ir.For) else None
            if better is None and not isinstance(s, ir.Map):
                s = walk.with_bodies(s, self.body)
                better = self._distributed(s) if isinstance(s, ir.For) else None
            result += better or [s]
        return tuple(result)

    def _is_plain(self, loop: ir.Stmt) -> bool:
        """Whether iterations can meet only in memory, and there only by one name."""
        touched, written = effects.touched([loop]), effects.written([loop])
        names = {tensor.name for tensor in effects.tensors(touched)}
        if any(t.name in self.aliased and len(names) > 1 for t in effects.tensors(written)):
            return False
        # Outside a map, a load may be polling, and a failed check keeps the access after it from happening.
        if any(isinstance(s, ir.Check) or not self.volatile.isdisjoint(walk.reads(s)) for s in outside_maps((loop,))):
            return False
        one_name = all(a is b or walk.storage(a) is not walk.storage(b) for a in written for b in touched)
        return one_name and self.mutable.isdisjoint(walk.assigned([loop]))

    def _are_apart(self, body: ir.Body, memory: ir.Memory, var: ir.Var, trips: int, axes: Collection[int]) -> bool:
        """Whether each iteration has its own elements: along one of the axes, the index modulo `trips` tells which."""
        inner, formulas = {var, *walk.assigned(body)}, Definitions(body).formulas
        for axis in axes:
            residues = set()
            for form in (affine.linear(access.indices[axis], formulas) for access in _accesses(body, memory)):
                terms = {term: weight for term, weight in form.terms.items() if weight % trips and term != var}
                leaves = walk.find(tuple(terms), (ir.Var, ir.Load))
                is_own = form.terms.get(var) == 1 and not any(x in inner or isinstance(x, ir.Load) for x in leaves)
                residues.add((frozenset(terms.items()), form.offset % trips) if is_own else None)
            if len(residues) == 1 and None not in residues:
                return True
        return False

    def _distributed(self, loop: ir.For) -> ir.Body | None:
        """If the loop runs along the rows of all that it writes, each of its statements as a map that includes it."""
        trips, inside = _trips(loop), list(walk.statements(loop.body))
        if not trips or trips == 1 or not all(isinstance(s, (ir.Map, *_STEPS)) for s in inside):
            return None
        bindings = tuple(s for s in loop.body if isinstance(s, ir.Assign))
        others = (s for s in loop.body if s not in bindings)
        steps = [s if isinstance(s, ir.Map) else ir.Map((), (), (s,), span=s.span) for s in others]
        if not steps or effects.read(bindings) or max(math.prod(s.shape) for s in steps) * trips > _MOST_ELEMENTS:
            return None
        if walk.find([s.body for s in steps], ir.Map) or not self._is_plain(loop):
            return None
        if not all(m.shape and self._are_apart(loop.body, m, loop.var, trips, [-1]) for m in effects.written([loop])):
            return None
        return tuple(
            replace(s, indices=(*s.indices, loop.var), shape=(*s.shape, trips), body=(*map(replace, bindings), *s.body))
            for s in steps
        )

    def _reduced(self, statement: ir.Map | ir.For) -> ir.Body | None:
        """If all that ties a parallel loop's iterations together is that they add to the same elements."""
        free = dict(zip(statement.indices, statement.shape, strict=True)) if isinstance(statement, ir.Map) else {}
        body, tied = statement.body if free else (statement,), dict[ir.Var, int]()
        while len(body) == 1 and isinstance(loop := body[0], ir.For) and loop.unordered and (trips := _trips(loop)):
            tied[loop.var], body = trips, loop.body
        sizes = free | tied
        if not tied or math.prod(sizes.values()) > _MOST_ELEMENTS or not self._is_plain(statement):
            return None
        if not all(isinstance(s, _STEPS) for s in walk.statements(body)):
            return None
        updates = {s: found for s in walk.find(body, ir.Store) if (found := _update(s, body, tied))}
        outer, guarded = ir.Map(tuple(free), tuple(free.values()), ()), (s for s in updates if s not in body)
        if not all(isinstance(s.memory, ir.Buffer) and subscripts.of(outer, s, {}) for s in guarded):
            return None  # its condition may be what keeps it in range
        for memory in effects.written(body) - {store.memory for store in updates}:
            if not all(self._are_apart((statement,), memory, *each, range(len(memory.shape))) for each in tied.items()):
                return None
        at = _in_memory_order(body, sizes)
        shape, span = tuple(sizes[var] for var in at), statement.span
        terms: dict[ir.Stmt, ir.Store] = {}
        before: list[ir.Stmt] = []
        after: list[ir.Stmt] = []
        for store, (op, own, term) in updates.items():
            part = self._buffer(store, shape)
            terms[store] = ir.Store(part, at, term, span=store.span)
            if store not in body:
                before.append(replace(terms[store], value=ex.const(identity(op, part.dtype), part.dtype)))
            left = list(at)
            for var in tied:
                axis, whole = left.index(var), ex.whole(part)
                del left[axis]
                part = self._buffer(store, tuple(sizes[other] for other in left))
                after.append(ir.Reduce(op, ex.whole(part), whole, axis, span=store.span))
            total = replace(store, value=ex.op(op, own, ex.load(part, left)))
            after.append(ir.Map(tuple(left), part.shape, (total,), span=span) if left else total)
        body = walk.rewrite(body, lambda s: terms.get(s) if isinstance(s, ir.Store) else None)
        return ir.Map(at, shape, (*before, *body), span=span), *after

    def _buffer(self, store: ir.Store, shape: tuple[int, ...]) -> ir.Buffer:
        return ir.Buffer(f"{store.memory.name}.part{next(self.numbers)}", store.memory.dtype, shape, span=store.span)


def _update(store: ir.Store, body: ir.Body, tied: Collection[ir.Var]) -> tuple[str, ir.Load, ir.Expr] | None:
    """For `y[i] = op(y[i], term)`, where nothing else touches y: the operation, the load and the term."""
    value, own = store.value, ir.Load(store.memory, store.indices)
    if not isinstance(value, ir.Op) or value.name not in COMBINERS or own not in value.args or store.guarded:
        return None
    term = value.args[value.args[0] == own]
    others = [s for s in walk.statements(body) if s is not store and store.memory in (*walk.reads(s), *walk.writes(s))]
    if others or any(load.memory is store.memory for load in walk.find((term, store.indices), ir.Load)):
        return None
    is_steady = walk.variables(store.indices).isdisjoint((*tied, *walk.assigned(body)))
    return (value.name, own, term) if is_steady and not walk.find(store.indices, ir.Load) else None


def _in_memory_order(body: ir.Body, sizes: Collection[ir.Var]) -> tuple[ir.Var, ...]:
    """A map's indices in the order in which its widest load names them."""
    orders = ([var for var in walk.find(load.indices, ir.Var) if var in sizes] for load in walk.find(body, ir.Load))
    return tuple(dict.fromkeys(reversed([*sizes, *max(orders, key=len, default=[])])))[::-1]
