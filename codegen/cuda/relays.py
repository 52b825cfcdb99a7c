"""Relays: the memories that pass blocks to each other, with the pipes, semaphores and statements that do it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import takewhile

from corelane.dataflow import ir
from corelane.dataflow.analysis.rings import RingStep
from corelane.dataflow.ir import walk


@dataclass
class Relay:
    parts: set[object]  # rings, buffers, pipes and semaphores
    moves: list[ir.Stmt]  # between its memories, on one core or across cores
    fills: list[ir.Stmt]  # whatever else writes to them
    used: set[object]  # the memories that anything but a move reads

    def steps(self, statement: ir.Stmt) -> bool:
        """Whether a statement acts on one of its rings or semaphores."""
        if isinstance(statement, ir.Signal | ir.SemaphoreWait):
            return statement.semaphore in self.parts
        return isinstance(statement, RingStep) and walk.ring_of(statement) in self.parts


def _joined(statement: ir.Stmt) -> set[object]:
    """What a move connects; nothing for any other statement."""
    ends = {walk.storage(region.memory) for region, _ in walk.regions(statement)}
    if isinstance(statement, ir.Send | ir.Receive):
        return {*ends, statement.pipe}
    is_local = isinstance(statement, ir.Copy) and not any(isinstance(end, ir.Tensor) for end in ends)
    return {*ends} if is_local else set()


def _guarded(program: ir.Program) -> Iterator[set[object]]:
    """Each semaphore, with the rings of the remote copies that stand nearest to a use of it."""
    paths = dict(walk.nested(program.body))
    copies = [s for s in paths if isinstance(s, ir.Copy) and s.cores]
    for use in (s for s in paths if isinstance(s, ir.Signal | ir.SemaphoreWait)):
        pairs = {copy: zip(paths[use], paths[copy], strict=False) for copy in copies}
        depths = {copy: len(list(takewhile(lambda p: p[0][0] is p[1][0], each))) for copy, each in pairs.items()}
        nearest = (copy for copy in copies if depths[copy] == max(depths.values()))
        yield {use.semaphore, *(walk.storage(copy.dst.memory) for copy in nearest)}


def relays(launch: ir.Launch) -> Iterator[Relay]:
    """Those that reach across cores, in the order of their first statements."""
    statements, groups = list(walk.launch_statements(launch)), list[set[object]]()
    for joined in (*map(_joined, statements), *(each for program in launch.programs for each in _guarded(program))):
        met = [group for group in groups if group & joined]
        groups = [group for group in groups if group not in met] + [joined.union(*met)] * bool(joined)
    for statement in filter(walk.communicates, statements):
        if parts := next((group for group in groups if group & _joined(statement)), None):
            groups.remove(parts)
            moves = [s for s in statements if _joined(s) & parts]
            others = [s for s in statements if not _joined(s)]
            fills = [s for s in others if not parts.isdisjoint(map(walk.storage, walk.writes(s)))]
            yield Relay(parts, moves, fills, parts & {walk.storage(m) for s in others for m in walk.reads(s)})


def shared_ends(launch: ir.Launch) -> set[ir.Pipe]:
    """The pipes on which several programs send, or several receive."""
    statements = ((program, s) for program in launch.programs for s in walk.statements(program.body))
    users = {(s.pipe, type(s), program) for program, s in statements if isinstance(s, ir.Send | ir.Receive)}
    return {pipe for (pipe, _), count in Counter(user[:2] for user in users).items() if count > 1}
