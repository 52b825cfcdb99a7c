"""Symbolic execution of a Map's body: what its statements compute, in terms of the memory as the Map found it."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from corelane.dataflow import ir
from corelane.dataflow.analysis import effects
from corelane.dataflow.analysis.accesses import strided
from corelane.dataflow.analysis.dependence import constant_iterations
from corelane.dataflow.analysis.facts import Facts
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir import walk

Storage = Callable[[ir.Memory], Hashable]
"""Equal for memories that may share elements."""


def storage_given(aliased: frozenset[str]) -> Storage:
    return lambda memory: aliased if isinstance(memory, ir.Tensor) and memory.name in aliased else walk.storage(memory)


@dataclass(frozen=True)
class Point:
    """A place in the body."""

    sizes: Mapping[ir.Var, int]  # of the Map's indices that vary, and then of the counted loops around this place
    counters: Mapping[ir.Var, ir.Expr]  # what the variable of each of those loops is, here
    reached: ir.Expr | None  # for which indices it runs, once. None if that cannot be told beforehand
    values: Mapping[ir.Var, ir.Expr | None]
    written: frozenset[Hashable]
    storage: Storage

    def at_entry(self, node: ir.Expr) -> ir.Expr | None:
        """An expression that has the same value before the Map, for any index, or None. It is safe to speculate."""
        if any(self.storage(load.memory) in self.written for load in walk.find(node, ir.Load)):
            return None
        values = {var: self.values[var] for var in walk.variables(node) if var in self.values}
        if None in values.values():
            return None
        result = walk.substitute(node if self.reached == ex.TRUE else padded(node), values)
        return result if walk.tree_size(result) <= walk.LARGEST_TREE else None

    def indices_at_entry(self, indices: Sequence[ir.Expr]) -> tuple[ir.Expr, ...] | None:
        known = tuple(found for index in indices if (found := self.at_entry(index)) is not None)
        return known if len(known) == len(indices) else None


def padded(node: walk.T) -> walk.T:
    """With a pad on every load, so that it can be evaluated where its indices are out of range."""
    return walk.rewrite(
        node, lambda x: replace(x, pad=ex.const(0, x.dtype)) if isinstance(x, ir.Load) and x.pad is None else None
    )


def points(s: ir.Map, storage: Storage) -> Iterator[tuple[ir.Stmt, Point]]:
    """Each statement of the body, and the place where its own expressions are evaluated."""
    sizes = dict(zip(s.indices, s.shape, strict=True))
    values: dict[ir.Var, ir.Expr | None] = {index: ex.ZERO for index, size in sizes.items() if size == 1}
    written: set[Hashable] = set()
    counters: dict[ir.Var, ir.Expr] = {}

    def visit(body: ir.Body, sizes: dict[ir.Var, int], reached: ir.Expr | None) -> Iterator[tuple[ir.Stmt, Point]]:
        def forget(loop: ir.Stmt) -> None:
            values.update(dict.fromkeys(walk.assigned([loop])))
            written.update(map(storage, effects.written([loop])))

        for each in body:
            if isinstance(each, ir.While):
                forget(each)
            yield each, (here := Point(sizes, counters, reached, dict(values), frozenset(written), storage))
            if isinstance(each, ir.Assign):
                values[each.var] = here.at_entry(each.value)
            elif isinstance(each, ir.If):
                test = here.at_entry(each.condition)
                yield from visit(each.then, sizes, test and reached and ex.all_of(reached, test))
                then = dict(values)
                values.update({var: here.values.get(var) for var in walk.assigned(each.then)})
                yield from visit(each.otherwise, sizes, test and reached and ex.all_of(reached, ex.op("not", test)))
                for var in walk.assigned([each]):
                    a, b = then.get(var), values.get(var)
                    values[var] = ex.where(test, a, b) if test and a and b else None
            else:
                forget(each)
                counted = dict[ir.Var, int]()
                if isinstance(each, ir.For) and (steps := constant_iterations(each)) and steps == range(steps.stop):
                    counted[counter := ir.Var(f"{each.var.name}__counted")] = steps.stop
                    values[each.var], counters[counter] = ex.cast(counter, each.var.dtype), ex.index(each.var)
                for inner in walk.bodies(each):
                    yield from visit(inner, sizes | counted, None)
                    forget(each)

    return visit(s.body, {index: size for index, size in sizes.items() if size > 1}, ex.TRUE)


def box_axes(indices: Sequence[ir.Expr], variables: Sequence[ir.Var], facts: Facts) -> dict[ir.Var, int]:
    """Variables that sweep a box of a memory while the others are fixed, each with the axis that it walks along."""
    found: dict[int, ir.Var] = {}
    for var in variables:
        axes = [axis for axis, index in enumerate(indices) if var in walk.variables(index)]
        if len(axes) == 1 and (line := strided(indices[axes[0]], [var], facts)) and line.strides == {var: 1}:
            found[axes[0]] = var
    return {found[axis]: axis for axis in sorted(found)}
