"""Let-binding: a large expression becomes small ones, each of which is assigned to a variable.

An expression that uses a value twice holds one shared subtree, so n operations can spell a tree of 2**n nodes, and a
long sum is as deep as it is long. Everything after the front end walks expressions as trees, recursively.

    o[0] = (h ^ h >> 3) ^ (h ^ h >> 3) >> 3 ...        part = h ^ h >> 3 ...
                                                       o[0] = part ^ part >> 3 ...
"""

from __future__ import annotations

from collections.abc import Callable, Generator, Sequence
from dataclasses import fields, replace
from typing import Any, NamedTuple, TypeAlias

from corelane.dataflow import ir
from corelane.dataflow.ir import expressions as ex

_DEEPEST, _LARGEST = 48, 2048  # an expression beyond either is split
_PIECE = 32  # into pieces of about this many nodes

_Visit: TypeAlias = Generator[tuple[ir.Expr, ir.Expr], ir.Expr, ir.Expr]


class Measure(NamedTuple):
    size: int  # as a tree
    depth: int
    reads: bool  # memory
    may_fail: bool  # it has a load whose index is checked

    @property
    def is_large(self) -> bool:
        return self.size > _LARGEST or self.depth > _DEEPEST


_LEAF = Measure(1, 1, False, False)


def _operands(node: ir.Expr) -> tuple[ir.Expr, ...]:
    if isinstance(node, ir.Op):
        return node.args
    if isinstance(node, ir.Where):
        return node.condition, node.then, node.otherwise
    return node.indices if isinstance(node, ir.Load) else (node.value,) if isinstance(node, ir.Cast) else ()


def _is_small(root: ir.Expr) -> bool:
    """A quick test, which most expressions pass."""
    nodes = [root]
    for node in nodes:
        nodes += _operands(node)
        if len(nodes) > _PIECE:
            return False
    return True


def _rebuilt(node: ir.Expr, parts: Sequence[ir.Expr]) -> ir.Expr:
    match node:
        case ir.Op():
            return replace(node, args=tuple(parts))
        case ir.Where():
            return ir.Where(parts[0], parts[1], parts[2], node.dtype)
        case ir.Load():
            return replace(node, indices=tuple(parts))
        case ir.Cast():
            return replace(node, value=parts[0])
    return node


class Splitter:
    """`define` assigns an expression to a new variable. Nothing here recurses over an expression."""

    def __init__(self, define: Callable[[ir.Expr], ir.Expr]) -> None:
        self._define = define
        self._measures: dict[int, tuple[Measure, ir.Expr]] = {}  # a node is kept alive, so that its id stays its own

    def measure(self, root: ir.Expr) -> Measure:
        if isinstance(root, ir.Var | ir.Const):
            return _LEAF
        known, pending = self._measures, list[ir.Expr]([root])
        while id(root) not in known:
            node = pending[-1]
            if missing := [part for part in _operands(node) if id(part) not in known]:
                pending += missing
                continue
            parts, is_load = [known[id(part)][0] for part in _operands(pending.pop())], isinstance(node, ir.Load)
            size = min(1 + sum(part.size for part in parts), 2**40)
            depth = 1 + max((part.depth for part in parts), default=0)
            may_fail = (isinstance(node, ir.Load) and node.pad is None) or any(part.may_fail for part in parts)
            known[id(node)] = Measure(size, depth, is_load or any(part.reads for part in parts), may_fail), node
        return known[id(root)][0]

    def split(self, root: ir.Expr) -> ir.Expr:
        """An expression of the same value that is not large."""
        if _is_small(root) or not self.measure(root).is_large:
            return root
        done: dict[tuple[int, ir.Expr], ir.Expr] = {}
        stack: list[tuple[tuple[int, ir.Expr], _Visit]] = [((id(root), ex.TRUE), self._visit(root, ex.TRUE))]
        result: Any = None
        while stack:
            try:
                node, guard = stack[-1][1].send(result)
            except StopIteration as stop:
                result = done[stack.pop()[0]] = stop.value
            else:
                if (result := done.get(key := (id(node), guard))) is None:
                    stack.append((key, self._visit(node, guard)))
        return result  # type: ignore[no-any-return]

    def _visit(self, node: ir.Expr, guard: ir.Expr) -> _Visit:
        """Yields the operands that must be split first. A bad index counts only where `guard` holds."""
        parts: list[ir.Expr] = []
        for n, part in enumerate(_operands(node)):
            measure = self.measure(part)
            if measure.size > _PIECE:
                inner = guard if measure.may_fail else ex.TRUE
                if isinstance(node, ir.Where) and n and measure.may_fail:
                    inner = self._define(ex.all_of(guard, parts[0] if n == 1 else ex.op("not", parts[0])))
                part = yield part, inner
            parts.append(part)
        new = _rebuilt(node, parts)
        if self.measure(new).size <= _PIECE:
            return new
        return self._define(ex.where(guard, new, ex.const(0, new.dtype)))

    def split_in(self, node: Any) -> Any:
        """A statement with its own expressions split, those of its regions and rectangles among them."""
        if isinstance(node, ir.Assign | ir.Store) and all(map(_is_small, (node.value, *getattr(node, "indices", ())))):
            return node
        if isinstance(node, ir.Op | ir.Where | ir.Cast | ir.Load):
            return self.split(node)
        if isinstance(node, tuple) and node and not isinstance(node[0], ir.Statement):
            parts = tuple(map(self.split_in, node))
            return node if all(new is old for new, old in zip(parts, node, strict=True)) else parts
        if not isinstance(node, ir.Statement | ir.Region | ir.Cores):
            return node
        olds = {field.name: getattr(node, field.name) for field in fields(node)}
        changed = {name: new for name, old in olds.items() if (new := self.split_in(old)) is not old}
        return replace(node, **changed) if changed else node
