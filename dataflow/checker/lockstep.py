"""Shows, for all sizes and all cores at once, that programs joined only by rings cannot block each other for good.

The programs of a core usually have the same loops and branches. Such a part can be run by all of them together, an
iteration at a time. If an iteration leaves every ring as full as it found it, then any number of iterations can be run
so. Rings never give a thread a choice, so one order that ends means that every order does.

An iteration must also let go of the slots that it takes and wait for the transfers that it starts. Then whatever is
wrong with a thread's use of its slots already shows in one iteration of each loop and one way through each side of each
branch.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace
from itertools import combinations
from typing import TypeAlias

from corelane.dataflow import ir
from corelane.dataflow.analysis.dependence import controls, operands
from corelane.dataflow.analysis.effects import synchronises
from corelane.dataflow.checker.findings import Inconclusive
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir import walk

_MOST_STEPS = 20_000
_RING_STEPS = (ir.Reserve, ir.Push, ir.Wait, ir.Pop)


@dataclass(frozen=True, eq=False)
class _Part:
    """A loop or branch that synchronises. Parts with equal keys go the same way, if those around them do."""

    key: Hashable
    repeats: bool
    bodies: tuple[Outline, ...]


Outline: TypeAlias = list[tuple[type, ir.Ring] | _Part]
Levels: TypeAlias = dict[ir.Ring, tuple[int, int]]
"""For each ring: the slots that are not free, and the blocks that are ready to be waited for."""


def single_iteration(launch: ir.Launch, parameters: Sequence[ir.Var]) -> ir.Launch:
    """One core with each loop and branch that synchronises taken once. Raises Inconclusive unless that stands for all.

    Its variables mean nothing, and its shared loads wait for nobody.
    """
    numbers: dict[object, int] = {}
    outlines, programs = [], []
    for program in launch.programs:
        reader = _Reader(numbers, parameters)
        outlines.append(reader.read(program.body, 0))
        programs.append(replace(program, body=tuple(reader.flat)))
    if _Scheduler().run(outlines, {}) is None:
        raise Inconclusive("the programs do not take their turns together")
    return replace(launch, grid=(1, 1), programs=tuple(programs))


class _Reader:
    """Outlines one program. Values are numbered so that equal numbers, in any program, mean equal values."""

    def __init__(self, numbers: dict[object, int], parameters: Sequence[ir.Var]) -> None:
        self.numbers = numbers
        self.values = {parameter: self.number(parameter) for parameter in parameters}
        self.flat: list[ir.Stmt] = []
        self.held = Counter[tuple[ir.Ring, bool]]()  # by ring, and whether as its producer
        self.flying: dict[ir.Transfer, set[ir.Ring]] = {}

    def number(self, what: object) -> int:
        return self.numbers.setdefault(what, len(self.numbers))

    def value(self, root: ir.Expr) -> int:
        done: dict[int, int] = {}

        def visit(node: ir.Expr) -> int:
            if id(node) not in done:
                if isinstance(node, ir.Var):
                    done[id(node)] = self.values.get(node, self.number((0, node.dtype)))
                elif isinstance(node, ir.Const | ir.CoreIndex):
                    done[id(node)] = self.number(repr(node))
                elif isinstance(node, ir.Load | ir.SlotNumber):
                    done[id(node)] = self.number(object())
                else:
                    how = node.name if isinstance(node, ir.Op) else isinstance(node, ir.Cast) and node.bitwise
                    done[id(node)] = self.number((type(node), how, node.dtype, *map(visit, operands(node))))
            return done[id(node)]

        return visit(root)

    def forget(self, s: ir.Stmt) -> None:
        self.values.update({var: self.number(object()) for var in walk.assigned([s])})

    def read(self, body: ir.Body, depth: int) -> Outline:
        outline: Outline = []
        for s in body:
            if isinstance(s, ir.If | ir.For | ir.While) and any(map(synchronises, walk.statements([s]))):
                outline.append(self.part(s, depth))
                continue
            if isinstance(s, _RING_STEPS):
                outline.append((type(s), walk.ring_of(s)))
                self.ring_step(s)
            elif isinstance(s, ir.Assign):
                self.values[s.var] = self.value(s.value)
            elif isinstance(s, ir.Await):
                self.flying.pop(s.transfer, None)
            elif isinstance(s, ir.Copy) and s.cores is None:
                if s.transfer is not None:
                    rings = (end.memory.ring for end in (s.src, s.dst) if isinstance(end.memory, ir.Slot))
                    self.flying.setdefault(s.transfer, set()).update(rings)
            elif isinstance(s, ir.SharedLoad):
                s = replace(s, group=ir.Cores(ex.ZERO, ex.ZERO), sender=None)
            elif synchronises(s):
                raise Inconclusive("more than rings joins the programs")
            else:
                self.forget(s)
            self.flat.append(s)
        return outline

    def ring_step(self, s: ir.Reserve | ir.Push | ir.Wait | ir.Pop) -> None:
        taking = isinstance(s, ir.Reserve | ir.Wait)
        self.held[walk.ring_of(s), isinstance(s, ir.Reserve | ir.Push)] += 1 if taking else -1
        if not taking and any(walk.ring_of(s) in rings for rings in self.flying.values()):
            raise Inconclusive("a transfer outlasts its slot")

    def part(self, s: ir.If | ir.For | ir.While, depth: int) -> _Part:
        repeats, inside = not isinstance(s, ir.If), list(walk.statements([s]))
        if repeats and walk.escapes(walk.bodies(s)[0]):
            raise Inconclusive("a loop is left early")
        key = (type(s), *map(self.value, controls(s))) if not isinstance(s, ir.While) else object()
        self.flat += [
            ir.Assign(ir.Var("<control>", node.dtype), node, span=s.span) for node in controls(s)
        ]  # its loads
        rings = {walk.ring_of(each) for each in inside if isinstance(each, _RING_STEPS)}
        handles = {each.transfer for each in inside if isinstance(each, (ir.Await, ir.Copy) if repeats else ir.Await)}
        loaded = {each.dst.memory for each in inside if isinstance(each, ir.SharedLoad)}
        if repeats and not rings.issuperset(slot.ring for slot in loaded if isinstance(slot, ir.Slot)):
            raise Inconclusive("a loop makes shared loads into one slot")

        def at_rest() -> None:
            if any(self.held[ring, end] for ring in rings for end in (True, False)) or handles & self.flying.keys():
                raise Inconclusive("slots or transfers carry over between iterations")

        bodies, before = [], dict(self.values)
        for body in walk.bodies(s):
            at_rest()
            self.values = dict(before)
            if repeats:
                self.forget(s)
            if isinstance(s, ir.For):
                self.values[s.var] = self.number(("iteration", depth, s.var.dtype))
            bodies.append(self.read(body, depth + 1))
            at_rest()
        self.forget(s)
        return _Part(key, repeats, tuple(bodies))


class _Scheduler:
    def __init__(self) -> None:
        self.steps = 0

    def run(self, outlines: Sequence[Outline], levels: Levels) -> Levels | None:
        """The levels after all these threads have run to their ends, or None if no way to do so was found."""
        levels, at = dict(levels), [0] * len(outlines)
        while running := [t for t, outline in enumerate(outlines) if at[t] < len(outline)]:
            self.steps += 1
            if self.steps > _MOST_STEPS:
                raise Inconclusive("the programs are too intricate")
            heads = {t: outlines[t][at[t]] for t in running}
            ready = (t for t, head in heads.items() if isinstance(head, tuple) and _step(*head, levels))
            if (thread := next(ready, None)) is not None:
                at[thread] += 1
                continue
            parts = {t: head for t, head in heads.items() if isinstance(head, _Part)}
            groups = (group for size in range(len(parts), 0, -1) for group in combinations(parts, size))
            for group in groups:
                if (after := self.together([parts[t] for t in group], levels)) is not None:
                    levels = after
                    at = [position + (t in group) for t, position in enumerate(at)]
                    break
            else:
                return None
        return {ring: level for ring, level in levels.items() if level != (0, 0)}

    def together(self, parts: list[_Part], levels: Levels) -> Levels | None:
        if any(part.key != parts[0].key for part in parts):
            self.steps += 1
            return None
        ends = [self.run(bodies, levels) for bodies in zip(*(part.bodies for part in parts), strict=True)]
        if parts[0].repeats:
            ends.append(self.run([], levels))
        return ends[0] if ends[0] == ends[1] else None


def _step(kind: type, ring: ir.Ring, levels: Levels) -> bool:
    """Take one step on a ring, unless it blocks."""
    used, ready = levels.get(ring, (0, 0))
    used += (kind is ir.Reserve) - (kind is ir.Pop)
    ready += (kind is ir.Push) - (kind is ir.Wait)
    if used > ring.depth or ready < 0:
        return False
    levels[ring] = used, ready
    return True
