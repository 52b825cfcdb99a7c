"""Ring use: which programs take a ring's slots, how many they hold, and whether their loops match."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from functools import cached_property
from itertools import groupby
from typing import TypeAlias

from corelane.dataflow import ir
from corelane.dataflow.analysis.definitions import Definitions
from corelane.dataflow.analysis.dependence import controls
from corelane.dataflow.ir import walk

RingStep: TypeAlias = ir.Reserve | ir.Push | ir.Wait | ir.Pop | ir.Rebind
_JUMPS = (ir.While, ir.Break, ir.Continue)


def _steps(statements: Iterable[ir.Stmt], rings: Collection[ir.Ring]) -> list[RingStep]:
    return [s for s in statements if isinstance(s, RingStep) and walk.ring_of(s) in rings]


class RingUse:
    def __init__(self, launch: ir.Launch, constant: Collection[ir.Tensor] = ()) -> None:
        """Programs that read the same elements of `constant` tensors get the same values."""
        self.launch, self._constant = launch, constant
        steps = ((p, s) for p in launch.programs for s in walk.statements(p.body) if isinstance(s, RingStep))
        self._steps = [(program, type(s), walk.ring_of(s)) for program, s in steps]

    def users(self, kind: type[RingStep], *rings: ir.Ring) -> list[ir.Program]:
        """The programs with such a step on one of these rings."""
        return list({program: None for program, step, ring in self._steps if step is kind and ring in rings})

    def rings(self, program: ir.Program, kind: type[RingStep]) -> set[ir.Ring]:
        return {ring for user, step, ring in self._steps if step is kind and user is program}

    @cached_property
    def asks_where(self) -> bool:
        """Whether any program asks in which slot a block lies."""
        everything = list(walk.launch_statements(self.launch))
        return bool(walk.find(everything, ir.SlotNumber)) or any(isinstance(s, ir.Rebind) for s in everything)

    def holds_one(self, take: type[ir.Reserve | ir.Wait], *rings: ir.Ring) -> bool:
        """Whether these rings' slots are let go in the straight code that takes them, before one gives a second."""
        release = ir.Push if take is ir.Reserve else ir.Pop

        def pairs_up(body: ir.Body) -> bool:
            held, taken = set[ir.Ring](), set[ir.Ring]()  # now, and since none was held
            for s in body:
                steps = [step for step in _steps(walk.statements([s]), rings) if isinstance(step, take | release)]
                if s in steps:
                    ring = walk.ring_of(steps[0])
                    if ring in taken if isinstance(s, take) else ring not in held:
                        return False
                    held ^= {ring}
                    taken = taken | held if held else set()
                elif (held and (steps or walk.escapes([s]))) or not all(map(pairs_up, walk.bodies(s))):
                    return False
            return not held

        return all(pairs_up(program.body) for program in self.launch.programs)

    def nesting(self, program: ir.Program, rings: Collection[ir.Ring]) -> list[bool]:
        """For each of a program's steps on these rings, in source order, whether it takes a slot or lets one go."""
        return [isinstance(s, ir.Reserve | ir.Wait) for s in _steps(walk.statements(program.body), rings)]

    def holds_singly(self, program: ir.Program) -> bool:
        """Whether a program lets each slot go before it takes another of any ring."""
        takes = self.nesting(program, self.launch.rings)
        own = ((take, ring) for take in (ir.Reserve, ir.Wait) for ring in self.rings(program, take))
        return takes == [True, False] * (len(takes) // 2) and all(self.holds_one(*step) for step in own)

    def same_order(self, a: ir.Program, b: ir.Program, rings: Collection[ir.Ring], loosely: bool = False) -> bool:
        """Whether two programs surely take the slots of these rings in one order, or `loosely`, in the same stretches
        of straight code.
        """
        if any(isinstance(s, _JUMPS) for s in walk.statements(a.body + b.body)):
            return False
        ours, theirs = (_order(p.body, rings, Definitions(p.body, self._constant), {}) for p in (a, b))
        return _unordered(ours) == _unordered(theirs) if loosely else ours == theirs

    def in_step(self, loop: ir.For) -> bool:
        """Whether other programs' loops fill all this loop's rings, a block of each at a time, and wait for nothing
        else. Then an iteration's blocks can all come while one from the last is still held, given two slots.
        """
        rings = {s.slot.ring for s in walk.statements(loop.body) if isinstance(s, ir.Wait)}
        own = _steps(loop.body, rings)
        if any(isinstance(s, ir.Pop) and s not in own for s in walk.statements(loop.body)):
            return False
        blocking = (ir.Reserve, ir.Wait, ir.SemaphoreWait, ir.Send, ir.Receive, *_JUMPS)
        filled: list[RingStep] = []
        for program in self.launch.programs:
            loops = (s for s in walk.statements(program.body) if isinstance(s, ir.For) and s is not loop)
            if other := next((s for s in loops if _steps(s.body, rings)), None):
                filled += (theirs := _steps(other.body, rings))
                if any(isinstance(s, blocking) and s not in theirs for s in walk.statements(other.body)):
                    return False
        # Each ring has one Reserve, Push, Wait and Pop in the whole launch, and they are in these loops.
        kinds = {(type(s), walk.ring_of(s)) for s in own + filled}
        everywhere = [step for step in self._steps if step[2] in rings]
        is_fed = all(isinstance(s, ir.Reserve | ir.Push) for s in filled)
        return is_fed and len(kinds) == len(everywhere) == 2 * len(own) == 2 * len(filled) == 4 * len(rings)


def _unordered(order: list[object]) -> list[object]:
    runs = groupby(order, key=lambda item: isinstance(item, ir.Ring))
    return [
        Counter(run) if plain else [_unordered(x) if isinstance(x, list) else x for x in run] for plain, run in runs
    ]


def _order(
    body: ir.Body, rings: Collection[ir.Ring], definitions: Definitions, counters: Mapping[ir.Var, ir.Var]
) -> list[object]:
    """The slots that a body takes and the control around them, in terms that another program's can equal."""
    found = list[object]()
    for s in body:
        takes = [step for step in _steps(walk.statements([s]), rings) if isinstance(step, ir.Reserve | ir.Wait)]
        if s in takes:
            found.append(takes[0].slot.ring)
        elif takes:
            known = definitions.depends_only_on(controls(s), set(counters))
            found.append(walk.substitute(definitions.expanded(controls(s)), counters) if known else object())
            inside = {**counters, **{var: ir.Var(f".{len(counters)}", var.dtype) for var in walk.defined(s)}}
            found += [_order(inner, rings, definitions, inside) for inner in walk.bodies(s)]
    return found
