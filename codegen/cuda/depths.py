"""Ring resizing: which rings may have more or fewer slots than asked for, without any program being able to tell."""

from __future__ import annotations

from collections.abc import Collection, Iterator

from corelane.dataflow import ir
from corelane.dataflow.analysis import effects
from corelane.dataflow.analysis.rings import RingUse
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir import walk


def _producers(use: RingUse, unshared: Collection[ir.Tensor]) -> list[ir.Program]:
    """The programs that share no tensor with the others, in a launch that never asks where a block lies."""
    programs = () if use.asks_where else use.launch.programs
    return [p for p in programs if effects.tensors(effects.touched(p.body)).issubset(unshared)]


def _only_feeds(use: RingUse, program: ir.Program) -> bool:
    """Whether it does nothing but load blocks for one consumer, so that it passes no order on to anyone."""
    rings, statements = use.rings(program, ir.Reserve), list(walk.statements(program.body))
    waits = any(isinstance(s, ir.Wait | ir.Signal | ir.SemaphoreWait) or walk.communicates(s) for s in statements)
    remote = (s.dst.memory for s in walk.launch_statements(use.launch) if isinstance(s, ir.Copy) and s.cores)
    alone = len(use.users(ir.Wait, *rings)) == 1 and rings.isdisjoint(map(walk.storage, remote))
    return alone and not waits and not effects.tensors(effects.written(program.body))


def _repeats(statement: ir.Stmt) -> bool:
    if isinstance(statement, ir.For):
        return ex.sub(statement.stop, statement.start) != statement.step
    return isinstance(statement, ir.While)


def may_grow(use: RingUse, unshared: Collection[ir.Tensor], in_order: bool) -> list[list[ir.Ring]]:
    """In groups by the number of loops that they are filled in, innermost first. In a group, loads come first.

    `unshared` are the tensors that never change or have one user. `in_order` says that the order of signals or of
    messages between cores may matter.
    """
    levels: dict[int, list[ir.Ring]] = {}
    producers = [p for p in _producers(use, unshared) if not in_order or _only_feeds(use, p)]
    for program in sorted(producers, key=lambda program: program.role == "compute"):
        for s, around in walk.nested(program.body):
            depth = sum(_repeats(outer) for outer, _ in around)
            if isinstance(s, ir.Reserve) and depth and len(use.users(ir.Reserve, s.slot.ring)) == 1:
                levels.setdefault(depth, []).append(s.slot.ring)
    return [levels[depth] for depth in sorted(levels, reverse=True)]


def may_shrink(use: RingUse, constant: set[ir.Tensor]) -> dict[ir.Ring, int]:
    """Those for which two slots are enough, or even one, with that number.

    Their producer waits for nothing but slots, and fills blocks in exactly the order in which one consumer takes them.
    That consumer holds one block of the ring at a time, so it has always freed the slot that its next block needs.
    One slot is enough unless the producer may keep back a block that the consumer wants while it holds that slot.
    """
    found: dict[ir.Ring, int] = {}
    alone_on_core = not use.launch.semaphores and not any(map(walk.communicates, walk.launch_statements(use.launch)))
    for producer in _producers(use, constant) if alone_on_core else ():
        rings = use.rings(producer, ir.Reserve)
        consumers, alone = use.users(ir.Wait, *rings), use.users(ir.Reserve, *rings) == [producer]
        if len(consumers) == 1 and alone and not use.rings(producer, ir.Wait) and use.holds_one(ir.Reserve, *rings):
            # A producer that hands each block on at once may fill those of one stretch of code in any order.
            is_brisk = use.holds_singly(producer) and len(use.nesting(producer, rings)) == 2 * len(rings)
            if use.same_order(producer, consumers[0], rings, loosely=is_brisk):
                is_prompt = use.holds_singly(producer) or use.nesting(producer, rings) == use.nesting(
                    consumers[0], rings
                )
                least = 1 if is_prompt else 2
                found |= {ring: least for ring in use.launch.rings if ring in rings and use.holds_one(ir.Wait, ring)}
    return (dict.fromkeys(_drained(use), 1) if alone_on_core and not use.asks_where else {}) | found


def _drained(use: RingUse) -> Iterator[ir.Ring]:
    """The rings of programs that wait for nothing but one producer's blocks, each in the order in which it comes."""
    for consumer in use.launch.programs:
        rings = use.rings(consumer, ir.Wait)
        producers, alone = use.users(ir.Reserve, *rings), use.users(ir.Wait, *rings) == [consumer]
        if len(producers) == 1 and alone and not use.rings(consumer, ir.Reserve) and use.holds_singly(consumer):
            takes = use.nesting(producers[0], rings)
            is_prompt = takes == [True, False] * (len(takes) // 2) and use.holds_one(ir.Reserve, *rings)
            if consumer.role != "compute" and is_prompt and use.same_order(producers[0], consumer, rings):
                yield from (ring for ring in use.launch.rings if ring in rings)
