"""Guarding every index that cannot be proved in range, and unguarding those that can."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace

from corelane.dataflow import ir
from corelane.dataflow.errors import NOWHERE
from corelane.dataflow.ir import affine, walk
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir.affine import Interval
from corelane.dataflow.passes.manager import PassContext

Known = Mapping[ir.Expr, Interval]
_LARGEST_SIZE = 1 << 48


def guard_bounds(kernel: ir.Kernel, context: PassContext) -> ir.Kernel:
    """After this, no access leaves its memory and no core lies off the grid, unless a Check has failed first."""
    sizes: Known = {size: (0, _LARGEST_SIZE) for t in kernel.tensors for size in t.shape if isinstance(size, ir.Var)}

    def program(launch: ir.Launch, program: ir.Program) -> ir.Body:
        counts = Counter(walk.assigned(program.body))
        guard = _Guard(launch.grid, {var for var, count in counts.items() if count > 1})
        return guard.body(program.body, {**sizes, **affine.launch_intervals(launch)})

    return walk.with_programs(kernel, program)


def _inside(at: ir.Expr, extent: ir.Expr, size: ir.Expr, known: Known) -> ir.Expr:
    """The part of `0 <= at and at + extent <= size` that is not certain."""
    low, high = affine.interval(at, known)
    fits = high + affine.interval(extent, known)[1] <= affine.interval(size, known)[0]
    return ex.all_of(ex.TRUE if low >= 0 else ex.le(0, at), ex.TRUE if fits else ex.le(at, ex.sub(size, extent)))


def _element_inside(memory: ir.Memory, at: tuple[ir.Expr, ...], known: Known, extents: tuple[int, ...] = ()) -> ir.Expr:
    axes = zip(at, extents or (1,) * len(at), memory.shape, strict=True)
    return ex.all_of(*(_inside(index, ex.index(extent), ex.index(size), known) for index, extent, size in axes))


def _braces(count: int) -> str:
    return f"[{', '.join(['{}'] * count)}]"


class _Guard:
    def __init__(self, grid: tuple[int, int], changing: set[ir.Var]) -> None:
        self.grid, self.changing = grid, changing

    def body(self, body: ir.Body, outer: Known) -> ir.Body:
        known, result = dict(outer), list[ir.Stmt]()
        for statement in body:
            checks = [
                c if c.span != NOWHERE else replace(c, span=statement.span)
                for c in self._checks(statement, known)
                if c.condition != ex.TRUE
            ]
            guarded = self._statement(statement, known)
            if isinstance(guarded, ir.While) and checks:  # its condition is evaluated before every iteration
                leave = ir.If(ex.op("not", guarded.condition), (ir.Break(span=guarded.span),), span=guarded.span)
                checks, guarded = (
                    [],
                    replace(guarded, condition=ex.TRUE, body=(*self._all(checks, known), leave, *guarded.body)),
                )
            result += [*self._all(checks, known), guarded]
            if (
                isinstance(statement, ir.Assign)
                and statement.var.dtype.is_integer
                and statement.var not in self.changing
            ):
                known[statement.var] = affine.interval(statement.value, known)
        return tuple(result)

    def _all(self, checks: list[ir.Check], known: Known) -> list[ir.Stmt]:
        return [self._statement(check, known) for check in checks]

    def _statement(self, statement: ir.Stmt, known: Known) -> ir.Stmt:
        def load(node: object) -> ir.Load | None:
            if not isinstance(node, ir.Load):
                return None
            safe = _element_inside(node.memory, node.indices, known) == ex.TRUE
            return replace(node, pad=None if safe else node.pad or ex.const(0, node.dtype))

        head = walk.rewrite(walk.head(statement), load)
        match statement, head:
            case ir.Store(), ir.Store():
                return replace(head, guarded=_element_inside(head.memory, head.indices, known) != ex.TRUE)
            case ir.If(), ir.If():
                then = self.body(statement.then, self._given(statement.condition, True, known))
                otherwise = self.body(statement.otherwise, self._given(statement.condition, False, known))
                return replace(head, then=then, otherwise=otherwise)
            case ir.For(), ir.For():
                inner = {**known, statement.var: affine.loop_interval(statement, known)}
                return replace(head, body=self.body(statement.body, inner))
            case ir.Map(), ir.Map():
                ranges = {index: (0, size - 1) for index, size in zip(statement.indices, statement.shape, strict=True)}
                return replace(head, body=self.body(statement.body, {**known, **ranges}))  # type: ignore[dict-item]
            case ir.While(), ir.While():
                return replace(head, body=self.body(statement.body, known))
        return head

    def _given(self, condition: ir.Expr, truth: bool, known: Known) -> Known:
        """What is known once a comparison has come out this way."""
        match condition:
            case ir.Op(name="and", args=(a, b)) | ir.Where(a, b, ex.FALSE) if truth:
                return self._given(b, True, self._given(a, True, known))
            case ir.Op(name="lt" | "le" as name, args=(a, b)) if a.dtype.is_integer:
                a, b, gap = (a, b, int(name == "lt")) if truth else (b, a, int(name == "le"))
                (a_low, a_high), (b_low, b_high) = affine.interval(a, known), affine.interval(b, known)
                found = ((a, (a_low, min(a_high, b_high - gap))), (b, (max(b_low, a_low + gap), b_high)))
                fixed = [(x, r) for x, r in found if isinstance(x, ir.Var | ir.CoreIndex) and x not in self.changing]
                return {**known, **{x: (low, high) for x, (low, high) in fixed if low <= high}}
        return known

    def _checks(self, statement: ir.Stmt, known: Known) -> Iterator[ir.Check]:
        head = walk.head(statement)
        for root in walk.operands(head):
            yield from self._load_checks(root, ex.TRUE, known)
        if isinstance(head, ir.Store | ir.Atomic) and not isinstance(head.memory, ir.Tensor):
            if not (isinstance(head, ir.Store) and head.guarded):
                yield self._element_check(head.memory, head.indices, ex.TRUE, known)
        for region in walk.find(head, ir.Region):
            if not isinstance(memory := region.memory, ir.Tensor):
                place = f"a block of shape {region.extents} at {_braces(len(region.origin))}"
                inside = _element_inside(memory, region.origin, known, region.extents)
                yield ir.Check(
                    inside, "bounds", f"{place} leaves `{memory.name}`, of shape {memory.shape}", region.origin
                )
        for cores in walk.find(head, ir.Cores):
            axes = zip((cores.row, cores.column), (cores.rows, cores.columns), self.grid, strict=True)
            inside = ex.all_of(*(_inside(at, extent, ex.index(size), known) for at, extent, size in axes))
            nobody = ex.op("or", ex.le(cores.rows, 0), ex.le(cores.columns, 0))
            message = f"the {{}} x {{}} cores from ({{}}, {{}}) are not all in the {self.grid[0]} x {self.grid[1]} grid"
            values = (cores.rows, cores.columns, cores.row, cores.column)
            yield ir.Check(ex.op("or", inside, nobody), "bounds", message, values)

    def _load_checks(self, node: ir.Expr, reached: ir.Expr, known: Known) -> Iterator[ir.Check]:
        """Checks for the doubtful local loads in an expression whose value is used only if `reached` holds."""
        loads = [x for x in walk.find(node, ir.Load) if x.pad is None and not isinstance(x.memory, ir.Tensor)]
        if all(_element_inside(load.memory, load.indices, known) == ex.TRUE for load in loads):
            return
        paths = [reached] * len(walk.operands(node))
        if isinstance(node, ir.Where):
            paths[1:] = ex.all_of(reached, node.condition), ex.all_of(reached, ex.op("not", node.condition))
        for part, path in zip(walk.operands(node), paths, strict=True):
            yield from self._load_checks(part, path, known)
        if isinstance(node, ir.Load) and node in loads:
            yield replace(self._element_check(node.memory, node.indices, reached, known), span=node.span)

    def _element_check(self, memory: ir.Memory, at: tuple[ir.Expr, ...], reached: ir.Expr, known: Known) -> ir.Check:
        condition = ex.op("or", ex.op("not", reached), _element_inside(memory, at, known))
        message = f"index {_braces(len(at))} is outside `{memory.name}`, of shape {memory.shape}"
        return ir.Check(condition, "bounds", message, at)
