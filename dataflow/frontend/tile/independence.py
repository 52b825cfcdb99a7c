"""Making traced statements keep the IR's promises, which the tile language does not make.

A `T.Parallel` may nest, hold whole-region operations, or update one element from many indices. A Map may do none of
that, so the indices that are not independent become serial loops.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache
from itertools import product

from corelane.dataflow import ir
from corelane.dataflow.analysis.accesses import is_injective
from corelane.dataflow.analysis.definitions import Definitions
from corelane.dataflow.analysis.facts import Facts
from corelane.dataflow.frontend.tile.collisions import never_collides
from corelane.dataflow.ir import affine, walk
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir.dtypes import int64
from corelane.dataflow.ir.names import Names

_NO_KERNEL = ir.Kernel("", (), (), ())


def legalized(body: ir.Body, names: Names, threads: set[ir.Var]) -> ir.Body:
    """`threads` are the indices of the loops over a block's threads."""
    body = _with_variables(body)
    assignments = Counter(walk.assigned(body))
    body = _each_map(body, lambda loop: _flattened(loop, assignments))
    outside = _read_outside_maps(body)
    whole = cache(lambda: (Definitions(body), Facts.throughout(_NO_KERNEL, (), body)))
    return _each_map(body, lambda loop: _independent(loop, assignments, outside, names, whole, threads))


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


def _each_map(body: ir.Body, change: Callable[[ir.Map], ir.Body]) -> ir.Body:
    """Replace the outermost Maps."""
    return tuple(
        new
        for s in body
        for new in (change(s) if isinstance(s, ir.Map) else [walk.with_bodies(s, lambda b: _each_map(b, change))])
    )


def _serially(loops: Mapping[ir.Var, int], body: ir.Body, like: ir.Stmt, unordered: bool = False) -> ir.Body:
    for var, size in reversed(list(loops.items())):
        body = (ir.For(var, ex.ZERO, ex.index(size), ex.ONE, body, unordered=unordered, span=like.span),)
    return body


def _sizes(loop: ir.Map) -> dict[ir.Var, int]:
    return dict(zip(loop.indices, loop.shape, strict=True))


def _flattened(loop: ir.Map, assignments: Mapping[ir.Var, int]) -> ir.Body:
    """A perfect nest of Maps as one. Any other Map that holds more than scalar statements becomes serial."""
    while loop.body and isinstance(inner := loop.body[-1], ir.Map):
        bindings = loop.body[:-1]
        if not all(isinstance(s, ir.Assign) and assignments[s.var] == 1 and not walk.reads(s) for s in bindings):
            break
        if not set(walk.find(bindings, ir.Var)).isdisjoint(walk.assigned([inner])):
            break
        loop = ir.Map(loop.indices + inner.indices, loop.shape + inner.shape, bindings + inner.body, span=loop.span)
    if all(isinstance(s, ir.ScalarStmt) for s in walk.statements(loop.body)):
        return (loop,)
    return _serially(_sizes(loop), _each_map(loop.body, lambda each: _flattened(each, assignments)), loop)


def _read_outside_maps(body: ir.Body) -> set[ir.Var]:
    """The variables through which a value could leave a Map, or pass from one of its indices to another."""
    found: set[ir.Var] = set()
    for statement in body:
        found.update(walk.read_unassigned([statement if isinstance(statement, ir.Map) else walk.head(statement)]))
        for inner in () if isinstance(statement, ir.Map) else walk.bodies(statement):
            found |= _read_outside_maps(inner)
    return found


def _independent(
    loop: ir.Map,
    assignments: Mapping[ir.Var, int],
    outside: set[ir.Var],
    names: Names,
    whole: Callable[[], tuple[Definitions, Facts]],
    threads: set[ir.Var],
) -> ir.Body:
    """`whole` gives what is known of the variables in the body around it."""
    sizes, assigned = _sizes(loop), Counter(walk.assigned(loop.body))
    if not outside.isdisjoint(assigned):
        return _serially(sizes, loop.body, loop)
    private = {var: ir.Var(names.fresh(var.name), var.dtype) for var, n in assigned.items() if n < assignments[var]}
    renamed = walk.substitute(loop, private) if private else loop
    apart = _Places(renamed).separating(may_race=threads.issuperset(loop.indices))
    free = {var: size for var, size in sizes.items() if size == 1 or var in apart}
    if free != sizes and never_collides(loop, *whole()):
        free = sizes
    loop = renamed
    body = _serially({var: size for var, size in sizes.items() if var not in free}, loop.body, loop, unordered=True)
    return (replace(loop, indices=tuple(free), shape=tuple(free.values()), body=body),) if free else body


class _Places:
    """How the places that a Map stores to depend on its indices."""

    def __init__(self, loop: ir.Map) -> None:
        self.loop, self.spans = loop, {var: size - 1 for var, size in _sizes(loop).items()}
        self.inputs: dict[ir.Var, set[ir.Var]] = {}
        defined = Definitions(loop.body)
        self.definitions = {var: x for var, x in defined.values.items() if var.dtype is int64 and defined.is_small(x)}
        for s in map(walk.head, walk.statements(loop.body)):
            for var in walk.assigned([s]):
                # An atomic's old value differs from iteration to iteration, whatever its operands.
                used = loop.indices if isinstance(s, ir.Atomic) else walk.find(s, ir.Var)
                self.inputs.setdefault(var, set()).update(used)
            if isinstance(s, ir.For) and isinstance(s.start, ir.Const) and isinstance(s.stop, ir.Const):
                self.spans[s.var] = max(abs(int(s.stop.value - s.start.value)) - 1, 0)

    def separating(self, may_race: bool) -> set[ir.Var]:
        """The indices whose iterations store to different elements.

        For an element that is only overwritten, an index need only occur in its place: if the iterations collide
        anyway, any of them may win. An element that is updated would lose contributions, so there it has to be certain.
        Any memory that is also read counts as updated, unless the loop `may_race`, as threads do, and reads elsewhere.
        """
        result, stores = set(self.loop.indices), walk.find(self.loop, ir.Store)
        pairs = ((a, b) for a, b in product(walk.find(self.loop, ir.Load), stores) if a.memory is b.memory)
        read = {load.memory for load, store in pairs if not may_race or self._may_meet(load, store)}
        for store in stores:
            if store.memory in read:
                places = zip(*(other.indices for other in stores if other.memory is store.memory), strict=True)
                result &= {var for along in places for var in self._determined(along)}
            else:
                result &= set(self._reached(store.indices))
        return result

    def _may_meet(self, load: ir.Load, store: ir.Store) -> bool:
        """Not if they keep to different halves, as with `x[turn, i]` and `x[turn ^ 1, j]`."""
        for one, other in zip(load.indices, store.indices, strict=True):
            for a, b in ((one, other), (other, one)):
                is_flipped = isinstance(a, ir.Op) and a.name == "xor" and a.args[0] == b and ex.constant(a.args[1])
                leaves = walk.find((a, b), (ir.Var, ir.Load))
                if is_flipped or affine.distance(a, b):
                    if not any(isinstance(x, ir.Load) or x in self.spans or x in self.inputs for x in leaves):
                        return False
        return True

    def _reached(self, node: object) -> list[ir.Var]:
        reached = walk.find(node, ir.Var)
        seen = set(reached)
        for var in reached:  # grows as it goes
            reached += (fresh := self.inputs.get(var, set()) - seen)
            seen |= fresh
        return reached

    def _determined(self, indices: Sequence[ir.Expr]) -> Sequence[ir.Var]:
        """The loop variables that can be read off the stores' indices along one axis, as digits can off a number."""
        first, *others = (affine.linear(at, self.definitions) for at in indices)
        if any(other.terms != first.terms for other in others):
            return ()
        # Which store it was is one more digit, as in `x[2 * i]` and `x[2 * i + 1]`.
        offsets = [0, *(other.offset - first.offset for other in others)]
        unit = math.gcd(*offsets)
        digits = [(unit, (max(offsets) - min(offsets)) // unit)] if unit else []  # each a factor and a largest value
        found: list[ir.Var] = []
        for term, factor in first.terms.items():
            if isinstance(term, ir.Var) and term in self.spans:
                digits += [(abs(factor), self.spans[term])] if self.spans[term] else []
                found.append(term)
            elif any(var in self.spans or var in self.inputs.keys() - self.definitions for var in self._reached(term)):
                return ()
        return found if is_injective((factor, largest + 1) for factor, largest in digits) else ()
