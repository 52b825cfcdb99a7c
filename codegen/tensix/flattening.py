"""If-conversion and unrolling: a Map's body as straight-line expressions, which is all that the vector unit runs."""

from __future__ import annotations

from dataclasses import replace

from corelane.codegen.tensix.lanes import Unsupported
from corelane.dataflow import ir
from corelane.dataflow.analysis.dependence import constant_iterations
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir import walk

_MOST_UNROLLED = 32  # iterations of the loops in a Map, all together


class Flattening:
    """A Map's body as one value for each element that it stores, with branches turned into choices."""

    def __init__(self, values: dict[ir.Var, ir.Expr]) -> None:
        self.values = values
        self.stores: dict[object, ir.Store] = {}  # by memory, with a slot standing for its ring
        self.checks: list[ir.Check] = []
        self.branches, self.unrolled = False, 0

    def _now(self, node: walk.T) -> walk.T:
        def current(item: object) -> ir.Expr | None:
            if isinstance(item, ir.Load) and (store := self._earlier(item.memory, item.indices)):
                return store.value
            return self.values.get(item) if isinstance(item, ir.Var) else None

        return walk.rewrite(node, current)

    def _earlier(self, memory: ir.Memory, indices: tuple[ir.Expr, ...]) -> ir.Store | None:
        store = self.stores.get(walk.storage(memory))
        if store and (store.memory is not memory or store.indices != indices or store.guarded):
            raise Unsupported(f"two different elements of `{memory.name}` for one index")
        return store

    def _unrolls(self, steps: range) -> bool:
        self.unrolled += len(steps[: _MOST_UNROLLED + 1])
        return self.unrolled <= _MOST_UNROLLED

    def body(self, body: ir.Body, reached: ir.Expr) -> None:
        for s in body:
            if isinstance(s, ir.Assign):
                value = self._now(s.value)
                self.values[s.var] = ex.where(reached, value, self.values[s.var]) if s.var in self.values else value
            elif isinstance(s, ir.Store):
                indices = self._now(s.indices)
                earlier = self._earlier(s.memory, indices)
                value = ex.where(reached, self._now(s.value), earlier.value if earlier else ir.Load(s.memory, indices))
                self.stores[walk.storage(s.memory)] = replace(s, indices=indices, value=value)
            elif isinstance(s, ir.If):
                condition, self.branches = self._now(s.condition), True
                self.body(s.then, ex.all_of(reached, condition))
                self.body(s.otherwise, ex.all_of(reached, ex.op("not", condition)))
            elif isinstance(s, ir.For) and (steps := constant_iterations(s)) is not None and self._unrolls(steps):
                for step in steps:
                    self.body((ir.Assign(s.var, ex.const(step, s.var.dtype)),), ex.TRUE)
                    self.body(s.body, reached)
            elif isinstance(s, ir.Check):
                now = self._now(s)
                self.checks.append(replace(now, condition=ex.op("or", ex.op("not", reached), now.condition)))
            else:
                raise Unsupported("atomics" if isinstance(s, ir.Atomic) else "long loops")
