"""Adding the pushes and pops that the early dialect leaves out: each comes at the end of its loop's body."""

from __future__ import annotations

from dataclasses import dataclass

from corelane.dataflow import ir
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir import walk
from corelane.dataflow.ir.dtypes import bool_
from corelane.dataflow.ir.names import Names


@dataclass(frozen=True, eq=False)
class Held:
    """A slot that is still to be released. If only some paths hold it, `flag` says whether this one does."""

    acquire: ir.Reserve | ir.Wait
    flag: ir.Var | None = None

    @classmethod
    def flagged(cls, acquire: ir.Reserve | ir.Wait, names: Names) -> Held:
        return cls(acquire, ir.Var(names.fresh(f"holds_{acquire.slot.name}"), bool_))

    def take(self) -> list[ir.Stmt]:
        return [self.acquire, *([ir.Assign(self.flag, ex.TRUE, span=self.acquire.span)] if self.flag else [])]

    def release(self) -> ir.Stmt:
        ring, span = self.acquire.slot.ring, self.acquire.span
        statement = ir.Push(ring, span=span) if isinstance(self.acquire, ir.Reserve) else ir.Pop(ring, span=span)
        if self.flag is None:
            return statement
        return ir.If(self.flag, (statement, ir.Assign(self.flag, ex.FALSE, span=span)), span=span)


def release_at_loop_ends(body: ir.Body, names: Names, skipped: ir.Ring | None) -> ir.Body:
    """`if True` marks one iteration of an unrolled loop. The slots of `skipped` have their releases already."""

    def iteration(statements: ir.Body, outer: list[Held]) -> ir.Body:
        held: list[Held] = []
        return (*block(statements, held, outer, always=True), *(each.release() for each in held))

    def block(statements: ir.Body, held: list[Held], outer: list[Held], always: bool) -> ir.Body:
        result: list[ir.Stmt] = []
        for n, statement in enumerate(statements):
            match statement:
                case ir.Reserve(slot=slot) | ir.Wait(slot=slot) if slot.ring is not skipped:
                    if isinstance(statement, ir.Wait):
                        own = [each for each in outer + held if _reserves(each, slot.ring)]
                        result += [each.release() for each in own]
                        held[:] = [each for each in held if each.flag or each not in own]
                    certain = always and not (isinstance(statement, ir.Reserve) and _may_wait(statements[n:], slot))
                    held.append(Held(statement) if certain else Held.flagged(statement, names))
                    result += held[-1].take()
                case ir.Break() | ir.Continue():
                    result += [*(each.release() for each in held), statement]
                case ir.If(condition=ex.TRUE):
                    result += iteration(statement.then, outer + held)
                case ir.If():
                    result.append(walk.with_bodies(statement, lambda inner: block(inner, held, outer, always=False)))
                case ir.For() | ir.While():
                    result.append(walk.with_bodies(statement, lambda inner: iteration(inner, outer + held)))
                case _:
                    result.append(statement)
        return tuple(result)

    return iteration(body, [])


def _reserves(held: Held, ring: ir.Ring) -> bool:
    return isinstance(held.acquire, ir.Reserve) and held.acquire.slot.ring is ring


def _may_wait(statements: ir.Body, slot: ir.Slot) -> bool:
    """Whether a branch or loop among the statements waits on the slot's ring."""
    inner = walk.statements(s for statement in statements for body in walk.bodies(statement) for s in body)
    return any(isinstance(s, ir.Wait) and s.slot.ring is slot.ring for s in inner)
