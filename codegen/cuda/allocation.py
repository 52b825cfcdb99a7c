"""Allocation of shared memory by lifetime: first fit, on the graph of memories that may not share bytes.

Two memories may share bytes if

- no core uses both;
- they are buffers of the compute program, and one is dead before the other is defined; or
- one is a ring that a mover loads and the other has one slot for results, and in each round the compute program is
  done with the first before it reserves the second. That is a hand-over: its threads meet at that Reserve, and the
  loader waits at a gate, before a round's loads, until the last round's result has left.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from itertools import product

from corelane.codegen.cuda.storage import Owner, Storage, round_up
from corelane.dataflow import ir
from corelane.dataflow.analysis import effects
from corelane.dataflow.analysis.dependence import constant_iterations
from corelane.dataflow.analysis.liveness import live_ranges
from corelane.dataflow.analysis.occupancy import Holders, holders
from corelane.dataflow.analysis.rings import RingStep, RingUse
from corelane.dataflow.ir import walk


def first_fit(homes: Mapping[Owner, Storage], may_share: Callable[[Owner, Owner], bool] | None) -> dict[Owner, range]:
    """The bytes of each. Without `may_share`, each follows the last."""
    placed, last = dict[Owner, range](), range(0)
    for memory, home in sorted(homes.items(), key=lambda item: (-item[1].align, -item[1].nbytes)):
        start = 0
        others = [at for other, at in placed.items() if not may_share(memory, other)] if may_share else [last]
        for taken in sorted(others, key=lambda at: at.start):
            if start + home.nbytes > taken.start or not may_share:
                start = max(start, round_up(taken.stop, home.align))
        placed[memory] = last = range(start, start + home.nbytes)
    return placed


class Lifetimes:
    def __init__(self, kernel: ir.Kernel, use: RingUse, constant: set[ir.Tensor]) -> None:
        self.kernel, self.use, self.launch, self.constant = kernel, use, use.launch, constant
        self.compute = next((program for program in use.launch.programs if program.role == "compute"), None)

    @cached_property
    def _cores(self) -> Holders:
        return holders(self.kernel, self.launch)

    @cached_property
    def _ranges(self) -> dict[ir.Buffer, range]:
        return live_ranges(self.compute.body) if self.compute else {}

    def are_on_different_cores(self, a: Owner, b: Owner) -> bool:
        return self._cores[a].isdisjoint(self._cores[b])

    def take_turns(self, a: Owner, b: Owner) -> bool:
        """Whether they are buffers that are never live together."""
        if not (isinstance(a, ir.Buffer) and isinstance(b, ir.Buffer) and a in self._ranges and b in self._ranges):
            return False
        return self._ranges[a].stop <= self._ranges[b].start or self._ranges[b].stop <= self._ranges[a].start

    @cached_property
    def hand_overs(self) -> dict[tuple[Owner, Owner], ir.Stmt]:
        """For a loaded ring and one whose block may then take its place, the loader's statement that needs a gate.

        The movers wait for nothing but slots, which they take in the compute program's rounds. So the loader has
        started all that a round needs before it waits for that round's result to leave.
        """
        statements = list(walk.launch_statements(self.launch))
        talks = self.launch.semaphores or any(map(walk.communicates, statements))
        if self.compute is None or self.use.asks_where or talks:
            return {}
        steps = [s for s in statements if isinstance(s, RingStep)]
        plain = {ring for ring in self.launch.rings if sum(walk.ring_of(s) is ring for s in steps) == 4}
        loaded, stored = (plain.intersection(self._served(kind)) for kind in (ir.Reserve, ir.Wait))
        paths = {s: path for program in self.launch.programs for s, path in walk.nested(program.body)}
        step = {(type(s), walk.ring_of(s)): s for s in steps}
        order = {s: n for n, s in enumerate(statements)}
        found: dict[tuple[Owner, Owner], ir.Stmt] = {}
        for a, b in product(loaded, stored):
            turn = [
                step.get(key) for key in ((ir.Wait, a), (ir.Pop, a), (ir.Reserve, b), (ir.Push, b), (ir.Reserve, a))
            ]
            if len(known := [s for s in turn if s]) < len(turn):
                continue
            wait, pop, reserve, push, load = known
            depth = len(paths[reserve])
            nested = paths[wait] == paths[pop] and paths[wait][:depth] == paths[reserve] == paths[push]
            # A round that needed no load could be over twice before the loader looked.
            is_sure = all(isinstance(s, ir.For) and constant_iterations(s) for s, _ in paths[wait][depth:])
            if nested and is_sure and order[wait] < order[pop] < order[reserve] < order[push]:
                found[a, b] = (*(outer for outer, _ in paths[load]), load)[depth]
        return found

    def _served(self, take: type[ir.Reserve | ir.Wait]) -> Iterator[ir.Ring]:
        """The rings of the movers that only fill rings for the compute program, or only empty its rings."""
        use, other = self.use, ir.Wait if take is ir.Reserve else ir.Reserve
        for program in self.launch.programs:
            rings = use.rings(program, take)
            if self.compute and use.users(other, *rings) == [self.compute] and not use.rings(program, other):
                is_prompt = use.holds_singly(program) and use.same_order(program, self.compute, rings, loosely=True)
                if is_prompt and (take is ir.Wait or effects.tensors(effects.touched(program.body)) <= self.constant):
                    yield from rings
