"""Taint analysis: the values and the control flow that depend on some sources, such as the contents of memory."""

from __future__ import annotations

from collections.abc import Container, Iterable, Iterator
from typing import TypeAlias

from corelane.dataflow import ir
from corelane.dataflow.analysis.effects import synchronises
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir import walk

Leaf: TypeAlias = ir.Var | ir.CoreIndex


def operands(node: ir.Expr) -> tuple[ir.Expr, ...]:
    """The expressions directly inside one."""
    match node:
        case ir.Op():
            return node.args
        case ir.Where():
            return node.condition, node.then, node.otherwise
        case ir.Cast():
            return (node.value,)
        case ir.Load():
            return node.indices
    return ()


def controls(statement: ir.Stmt) -> tuple[ir.Expr, ...]:
    """What decides whether, and how often, a statement's bodies run."""
    if isinstance(statement, ir.For):
        return statement.start, statement.stop, statement.step
    return (statement.condition,) if isinstance(statement, ir.If | ir.While) else ()


def constant_iterations(loop: ir.For) -> range | None:
    """The values that a loop's counter takes, if they are constant."""
    start, stop, step = map(ex.constant, controls(loop))
    return None if start is None or stop is None or not step else range(start, stop, step)


def iteration_count(values: range) -> int:
    """`len`, which fails for a range that is too long for a machine word."""
    return max(-((values.start - values.stop) // values.step), 0)


class Dependence:
    """The variables of one program that may hold data. A variable that does so anywhere counts everywhere."""

    def __init__(
        self, body: ir.Body, hidden: Iterable[Leaf] = (), *, loads: bool = True, scoped: Container[ir.Var] = ()
    ) -> None:
        """`hidden` values count as data, so whatever is found without data holds whatever they are.

        Without `loads`, memory is not data. Control does not taint `scoped` variables, read only under it.
        """
        self.unknown: set[Leaf] = set(hidden)
        self._loads, self._scoped = loads, scoped
        self._leaves: dict[int, tuple[ir.Expr, frozenset[Leaf | None]]] = {}
        before = -1
        while before < len(self.unknown):
            before = len(self.unknown)
            for var in self._unknown_in(body):  # each counts at once, so a chain takes one pass
                self.unknown.add(var)

    def leaves(self, node: ir.Expr) -> frozenset[Leaf | None]:
        """The variables and core indices in an expression, and None if it loads."""
        if id(node) not in self._leaves:
            own = [node] if isinstance(node, Leaf) else [None] if isinstance(node, ir.Load) else []
            self._leaves[id(node)] = node, frozenset(own).union(*map(self.leaves, operands(node)))
        return self._leaves[id(node)][1]

    def on_data(self, *nodes: ir.Expr) -> bool:
        return any(leaf in self.unknown if leaf else self._loads for node in nodes for leaf in self.leaves(node))

    def is_opaque(self, statement: ir.Stmt) -> bool:
        """Whether data decides the way through this branch or loop."""
        if self.on_data(*controls(statement)):
            return True
        return isinstance(statement, ir.For | ir.While) and self._data_leaves_loop(statement.body)

    def obstacle(self, s: ir.Stmt) -> str:
        """What data decides about how this statement synchronises, or nothing."""
        match s:
            case ir.If() | ir.For() | ir.While():
                if self.is_opaque(s) and any(map(synchronises, walk.statements([s]))):
                    return "the branch" if isinstance(s, ir.If) else "the loop"
            case ir.Signal() | ir.SemaphoreWait() if self.on_data(s.value):
                return "the semaphore's value"
            case ir.Rebind() if self.on_data(s.number):
                return "the choice of block"
            case ir.Signal() | ir.Copy() | ir.Send() | ir.Receive() | ir.SharedLoad():
                if any(self.on_data(c.row, c.column, c.rows, c.columns) for c in walk.find(s, ir.Cores)):
                    return "the choice of cores"
        return ""

    def _data_leaves_loop(self, body: ir.Body) -> bool:
        for s in body:
            if isinstance(s, ir.If):
                inner = s.then + s.otherwise
                if walk.escapes(inner) if self.on_data(s.condition) else self._data_leaves_loop(inner):
                    return True
        return False

    def _unknown_in(self, body: ir.Body) -> Iterator[ir.Var]:
        for s in body:
            if isinstance(s, ir.Map):
                continue  # its variables are dead after it
            if isinstance(s, ir.Atomic) or self.is_opaque(s) or (isinstance(s, ir.Assign) and self.on_data(s.value)):
                yield from walk.defined(s)
                yield from (var for var in walk.assigned([s]) if var not in self._scoped)
            for inner in walk.bodies(s):
                yield from self._unknown_in(inner)
