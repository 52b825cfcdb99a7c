"""Finding where a name's copy of a block is read after the block has changed, since NumPy would show the change."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple, TypeAlias

from corelane.dataflow import ir
from corelane.dataflow.errors import Span, warn
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir import walk


class Source(NamedTuple):
    """What a phi is filled from."""

    memory: ir.Memory | None  # that the value is a view of
    shared: bool  # it is a slot, or another name reaches it


class _Copy(NamedTuple):
    phi: ir.Memory
    original: ir.Memory
    changed_at: Span | None = None


_State: TypeAlias = frozenset[_Copy]  # what may hold at one point of a program


def warn_of_stale_copies(body: ir.Body, copies: Mapping[ir.Stmt, Source]) -> None:
    """`copies` are the statements that fill a name's phi."""
    if any(source.shared for source in copies.values()):
        search = _Search(body, copies)
        search.run(body, frozenset(), [])
        for read, written in search.found.items():
            message = (
                f"this may read a copy of a block that line {written.line} has changed since: a name that is assigned "
                "under a run-time `if` or loop holds a copy. Assign `+block` if that is meant."
            )
            warn(message, read)


class _Search:
    def __init__(self, body: ir.Body, copies: Mapping[ir.Stmt, Source]) -> None:
        self.copies = copies
        self.found: dict[Span, Span] = {}
        # A buffer's first write makes a new block, as far as Python can tell, on every iteration of a loop around it.
        statements = reversed(list(walk.statements(body)))
        self.births = {memory: s for s in statements for memory in walk.writes(s) if isinstance(memory, ir.Buffer)}

    def run(self, body: ir.Body, state: _State, jumps: list[_State]) -> _State:
        """The state after the statements. Those at a `break` or `continue` go into `jumps`."""
        for statement in body:
            state = self._after(statement, state)
            match statement:
                case ir.Break() | ir.Continue():
                    jumps.append(state)
                    return frozenset()
                case ir.If():
                    state = self.run(statement.then, state, jumps) | self.run(statement.otherwise, state, jumps)
                case ir.Map():
                    state = self.run(statement.body, state, [])
                case ir.For() | ir.While():
                    first = self._iteration(statement.body, state)
                    second = first if first == state else self._iteration(statement.body, first)
                    state = first | second | (frozenset() if _runs(statement) else state)
        return state

    def _iteration(self, body: ir.Body, state: _State) -> _State:
        jumps: list[_State] = []
        return self.run(body, state, jumps).union(*jumps)

    def _after(self, statement: ir.Stmt, state: _State) -> _State:
        if isinstance(statement, ir.Reserve | ir.Wait | ir.Rebind):
            return _without(state, statement.slot)
        if statement in self.copies:
            (phi,), source = walk.writes(statement), self.copies[statement]
            made = [copy._replace(phi=phi) for copy in state if copy.phi is source.memory]
            made += [_Copy(phi, source.memory)] if source.shared and source.memory else []
            return _without(state, phi).union(copy for copy in made if copy.original is not phi)
        for copy in state:
            if copy.changed_at and copy.phi in walk.reads(statement):
                self.found.setdefault(statement.span, copy.changed_at)
        for memory in walk.writes(statement):
            if isinstance(memory, ir.Buffer) and self.births[memory] is statement:
                state = _without(state, memory)
            state = frozenset(c._replace(changed_at=statement.span) if c.original is memory else c for c in state)
        return state


def _without(state: _State, memory: ir.Memory) -> _State:
    """The state once the memory holds another block. A copy that is out of date stays so."""
    return frozenset(c for c in state if c.phi is not memory and (c.changed_at or c.original is not memory))


def _runs(loop: ir.For | ir.While) -> bool:
    """Whether a loop is sure to take an iteration."""
    if isinstance(loop, ir.While):
        return loop.condition == ex.TRUE
    start, stop, step = map(ex.constant, (loop.start, loop.stop, loop.step))
    return start is not None and stop is not None and bool(step and range(start, stop, step))
