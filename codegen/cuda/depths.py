"""Ring resizing: which rings may have more or fewer slots than asked for, without any program being able to tell."""

from __future__ import annotations

from corelane.dataflow import ir
from corelane.dataflow.analysis import effects
from corelane.dataflow.analysis.rings import RingUse
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir import walk


def _producers(launch: ir.Launch, constant: set[ir.Tensor]) -> list[ir.Program]:
    """The programs that share nothing with the others but rings, so that how far ahead they run cannot show."""
    everything = list(walk.launch_statements(launch))
    numbered = walk.find(everything, ir.SlotNumber) or any(isinstance(s, ir.Rebind) for s in everything)
    if numbered or launch.semaphores or any(map(walk.communicates, everything)):
        return []
    return [p for p in launch.programs if effects.tensors(effects.touched(p.body)) <= constant]


def _repeats(statement: ir.Stmt) -> bool:
    if isinstance(statement, ir.For):
        return ex.sub(statement.stop, statement.start) != statement.step
    return isinstance(statement, ir.While)


def may_grow(use: RingUse, constant: set[ir.Tensor]) -> list[list[ir.Ring]]:
    """In groups by the number of loops that they are filled in, innermost first. In a group, loads come first."""
    levels: dict[int, list[ir.Ring]] = {}
    for program in sorted(_producers(use.launch, constant), key=lambda program: program.role == "compute"):
        for s, around in walk.nested(program.body):
            depth = sum(_repeats(outer) for outer, _ in around)
            if isinstance(s, ir.Reserve) and depth and len(use.users(ir.Reserve, s.slot.ring)) == 1:
                levels.setdefault(depth, []).append(s.slot.ring)
    return [levels[depth] for depth in sorted(levels, reverse=True)]


def may_shrink(use: RingUse, constant: set[ir.Tensor]) -> list[ir.Ring]:
    """Those for which two slots are enough.

    Their producer waits for nothing but slots, and fills blocks in exactly the order in which one consumer takes them.
    That consumer holds one block of the ring at a time, so it has always freed the slot that its next block needs.
    """
    found: list[ir.Ring] = []
    for producer in _producers(use.launch, constant):
        rings = use.rings(producer, ir.Reserve)
        consumers, alone = use.users(ir.Wait, *rings), use.users(ir.Reserve, *rings) == [producer]
        if len(consumers) == 1 and alone and not use.rings(producer, ir.Wait) and use.holds_one(ir.Reserve, *rings):
            if use.same_order(producer, consumers[0], rings):
                found += [ring for ring in use.launch.rings if ring in rings and use.holds_one(ir.Wait, ring)]
    return found
