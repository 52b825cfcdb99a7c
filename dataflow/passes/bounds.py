"""Bounds-check insertion: every index that cannot be proved in range is guarded, and those that can be are not.

for i in range(0, n, 1):        for i in range(0, n, 1):
  x[i % 8] = x[i]          ->     check bounds i <= 7
                                  x[i % 8] = x[i else 0]
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

from corelane.dataflow import ir
from corelane.dataflow.analysis.facts import Facts
from corelane.dataflow.errors import NOWHERE
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir import walk
from corelane.dataflow.ir.sharding import in_place, shard_shape
from corelane.dataflow.passes.manager import PassContext


def guard_bounds(kernel: ir.Kernel, context: PassContext) -> ir.Kernel:
    """After this, no access leaves its memory and no core lies off the grid, unless a Check has failed first."""

    def guarded(launch: ir.Launch, program: ir.Program) -> ir.Body:
        return _Guard(launch.grid, Facts.at_start(kernel, launch.grid, program.body), context.notes).body(program.body)

    return walk.with_programs(kernel, guarded)


def _braces(count: int) -> str:
    return f"[{', '.join(['{}'] * count)}]"


class _Guard:
    def __init__(self, grid: tuple[int, int], facts: Facts, notes: list[str]) -> None:
        self.grid, self.facts, self.notes = grid, facts, notes

    def body(self, body: ir.Body) -> ir.Body:
        result = list[ir.Stmt]()
        for s in body:
            doubts = (check for check in self._checks(s) if check.condition != ex.TRUE)
            checks = [self._statement(c if c.span != NOWHERE else replace(c, span=s.span)) for c in doubts]
            self.notes += [f"line {c.span.line}: an index is not proved in range, so it is checked" for c in checks]
            guarded = self._statement(s)
            if isinstance(guarded, ir.While) and checks:  # its condition is evaluated before every iteration
                leave = ir.If(ex.op("not", guarded.condition), (ir.Break(span=s.span),), span=s.span)
                checks, guarded = [], replace(guarded, condition=ex.TRUE, body=(*checks, leave, *guarded.body))
            result += [*checks, guarded]
            self.facts.passed(s)
        return tuple(result)

    def _is_safe(self, access: ir.Load | ir.Store) -> bool:
        return self.facts.inside(access.indices, access.memory.shape) == ex.TRUE

    def _statement(self, s: ir.Stmt) -> ir.Stmt:
        def padded(node: object) -> ir.Load | None:
            if not isinstance(node, ir.Load):
                return None
            return replace(node, pad=None if self._is_safe(node) else node.pad or ex.const(0, node.dtype))

        s = walk.rewrite(s, padded, nested=False)
        return (
            replace(s, guarded=not self._is_safe(s))
            if isinstance(s, ir.Store)
            else self.facts.with_bodies(s, self.body)
        )

    def _checks(self, statement: ir.Stmt) -> Iterator[ir.Check]:
        head = walk.head(statement)
        for root in walk.operands(head):
            yield from self._load_checks(root, ex.TRUE)
        if isinstance(head, ir.Store | ir.Atomic) and not isinstance(head.memory, ir.Tensor):
            if not (isinstance(head, ir.Store) and head.guarded):
                yield self._element_check(head.memory, head.indices, ex.TRUE)
        for region in walk.find(head, ir.Region):
            memory = region.memory
            if not isinstance(memory, ir.Tensor) or in_place(head, region):
                shape = shard_shape(memory) if isinstance(memory, ir.Tensor) else memory.shape
                first = len(region.origin) - len(shape)
                origin, extents = region.origin[first:], region.extents[first:]
                place = f"a block of shape {extents} at {_braces(len(origin))}"
                inside = self.facts.inside(origin, shape, extents)
                yield ir.Check(inside, "bounds", f"{place} leaves `{memory.name}`, of shape {shape}", origin)
        for cores in walk.find(head, ir.Cores):
            inside = self.facts.inside((cores.row, cores.column), self.grid, (cores.rows, cores.columns))
            nobody = ex.op("or", ex.le(cores.rows, 0), ex.le(cores.columns, 0))
            message = f"the {{}} x {{}} cores from ({{}}, {{}}) are not all in the {self.grid[0]} x {self.grid[1]} grid"
            values = (cores.rows, cores.columns, cores.row, cores.column)
            yield ir.Check(ex.op("or", inside, nobody), "bounds", message, values)

    def _load_checks(self, node: ir.Expr, reached: ir.Expr) -> Iterator[ir.Check]:
        """Checks for the doubtful local loads in an expression whose value is used only if `reached` holds."""
        loads = [x for x in walk.find(node, ir.Load) if x.pad is None and not isinstance(x.memory, ir.Tensor)]
        if all(map(self._is_safe, loads)):
            return
        paths = [reached] * len(walk.operands(node))
        if isinstance(node, ir.Where):
            paths[1:] = ex.all_of(reached, node.condition), ex.all_of(reached, ex.op("not", node.condition))
        for part, path in zip(walk.operands(node), paths, strict=True):
            yield from self._load_checks(part, path)
        if isinstance(node, ir.Load) and node in loads:
            yield replace(self._element_check(node.memory, node.indices, reached), span=node.span)

    def _element_check(self, memory: ir.Memory, at: tuple[ir.Expr, ...], reached: ir.Expr) -> ir.Check:
        condition = ex.op("or", ex.op("not", reached), self.facts.inside(at, memory.shape))
        message = f"index {_braces(len(at))} is outside `{memory.name}`, of shape {memory.shape}"
        return ir.Check(condition, "bounds", message, at)
