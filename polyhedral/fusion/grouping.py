"""Which consecutive launches become one: as many as fit a core together, and are predicted to gain by it."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import product

from corelane.dataflow import ir
from corelane.dataflow.ir import expressions as ex
from corelane.polyhedral.fusion import bands, residence
from corelane.polyhedral.fusion.handshakes import Handshake
from corelane.polyhedral.fusion.joining import common_grid
from corelane.polyhedral.fusion.remapping import MappedStages
from corelane.polyhedral.fusion.stages import Stage
from corelane.polyhedral.fusion.storage import Allocation, Reuse, allocate, room
from corelane.polyhedral.fusion.streams import streams

_LAUNCH, _LAUNCH_ON_GPU = 20_000, 4_500  # cycles
_HANDSHAKE_ON_GPU, _CLEARING_ON_GPU = 2_500, 5_000  # a store, a signal and a load; making ready the semaphores
_ON_GPU, _UNCROWDED = 1.1, 2.0  # a stage is this much slower without threads of its own, and with fewer cores
_MOST_BANDS, _WORTH_BANDS = 4, 0.85  # unasked, and the share of the time in turn that they must beat


@dataclass(frozen=True)
class Group:
    """The stages of one launch. Those of a loop that has to be unrolled have lost their `repeat`."""

    stages: tuple[Stage, ...]
    allocation: Allocation
    cycles: tuple[float, float] | None = None  # together and apart
    streams: Sequence[Handshake] | None = None  # if its stages share the cores in space
    no_bands: str = ""  # why they do not, if that was tried

    @property
    def is_fused(self) -> bool:
        return len(self.stages) > 1 or self.stages[0].repeat is not None


class Grouper:
    """`refusals` gets the runs of stages that were tried in vain, each with the reason."""

    def __init__(self, mapped: MappedStages) -> None:
        self.stages, self.machine, self.aliases = mapped.stages, mapped.machine, mapped.aliases
        self.insist, self.remap = bool(mapped.wanted), mapped.again
        self._mapped = mapped
        self.refusals: list[tuple[Sequence[Stage], str]] = []

    def groups(self, stages: Sequence[Stage]) -> Iterator[Group]:
        """All of them, or else the two sides of the place where the fewest bytes are passed on."""
        if len(stages) == 1 and stages[0].repeat is None:
            yield Group(tuple(stages), allocate(stages, Reuse.NOTHING, self.machine))
            return
        if isinstance(found := self._quickest(stages), Group):
            yield found
            return
        self.refusals.append((stages, found))
        places = [n for n in range(1, len(stages)) if not stages[n].repeat or stages[n].repeat != stages[n - 1].repeat]
        if not places:
            yield from self.groups([replace(stage, repeat=None) for stage in stages])
            return
        cut = min(places, key=lambda n: (_passed(stages[:n], stages[n:]), abs(2 * n - len(stages))))
        yield from self.groups(stages[:cut])
        yield from self.groups(stages[cut:])

    def intermediates(self, stages: Sequence[Stage]) -> list[ir.Tensor]:
        """The temporary tensors that these stages write, and no others use."""
        numbers = {stage.number for stage in stages}
        others = {tensor for stage in self.stages if stage.number not in numbers for tensor in stage.tensors}
        written = (tensor for stage in stages for tensor in stage.tensors if tensor in stage.written)
        return [tensor for tensor in dict.fromkeys(written) if tensor.temporary and tensor not in others]

    def _quickest(self, stages: Sequence[Stage]) -> Group | str:
        """In time, or in space."""
        in_turn, wanted = self._together(stages), self._mapped.wanted
        if wanted == "time" or (wanted != "space" and (self.machine.has_caches or len(stages) > _MOST_BANDS)):
            return in_turn
        cycles = in_turn.cycles[0] if isinstance(in_turn, Group) and in_turn.cycles else self._cycles(stages, stages)[1]
        at_once = self._in_bands(stages, math.inf if wanted == "space" else _WORTH_BANDS * (cycles - _LAUNCH))
        return (
            at_once
            if isinstance(at_once, Group)
            else replace(in_turn, no_bands=at_once)
            if isinstance(in_turn, Group)
            else in_turn
        )

    def _in_bands(self, stages: Sequence[Stage], limit: float) -> Group | str:
        if isinstance(placed := bands.banded(stages, self._mapped, limit), str):
            return placed
        allocation = allocate(placed := self._with_fetchers(placed), Reuse.NOTHING, self.machine)
        if reason := allocation.obstacle(0):
            return reason
        shakes = streams(placed, self.aliases, self._mapped.solver)
        if (cycles := bands.pipelined(placed, shakes, self._handshake)) >= limit:
            return f"they are predicted to take {_LAUNCH + cycles:.3g} {self.machine.hardware.unit} so"
        both = None if self.machine.mesh.private_caches else (_LAUNCH + cycles, self._cycles(stages, stages)[1])
        return Group(tuple(placed), allocation, both, shakes)

    def _together(self, stages: Sequence[Stage]) -> Group | str:
        machine, reason = self.machine, ""
        if machine.mesh.private_caches and not self.insist and not any(stage.repeat for stage in stages):
            return "a CPU's caches keep what they pass on, and its launches cost no more than handshakes"
        if machine.oversubscribes and not self.insist and (loss := self._loss(self._cycles(stages, stages))):
            return loss
        reuses = [Reuse.ALL] if machine.shares_by_cache else list(Reuse)  # one deep ring lets the fetcher run ahead
        for besides, is_tight in product(dict.fromkeys((self._shards(stages), 0)), (False, True)):
            fitted = self._fitted(stages, besides, is_tight)
            for allocation in (allocate(fitted, reuse, machine) for reuse in reuses):
                if not (reason := allocation.obstacle(besides)):
                    cycles = None if machine.mesh.private_caches else self._cycles(fitted, stages)
                    if self.insist or not (reason := self._loss(cycles)):
                        return Group(tuple(fitted), allocation, cycles)
                    break
        return reason

    def _shards(self, stages: Sequence[Stage]) -> int:
        """Roughly, the bytes of each core that the intermediates would take."""
        if self.machine.has_caches:
            return 0
        local = [tensor for tensor in self.intermediates(stages) if not residence.obstacle(tensor, stages)]
        shares = (_nbytes(tensor) // math.prod(common_grid(stages)) for tensor in local)
        return 2 * sum(share for share in shares if share < room(self.machine) // 2)

    def _fitted(self, stages: Sequence[Stage], besides: int, is_tight: bool) -> list[Stage]:
        """The stages as they would be in one launch. If `is_tight`, each makes do with an equal share of the memory."""
        machine, mesh = self.machine, self.machine.mesh
        if is_tight:
            share = max(room(machine) - besides, 0) // len(stages) + machine.capacity - room(machine)
            fast = (
                mesh.shared_bytes and machine.ring_capacity // len(stages) + mesh.shared_bytes - machine.ring_capacity
            )
            mesh = replace(mesh, memories=((mesh.memories[0][0], share),), shared_bytes=fast)
        return self._with_fetchers([self.remap(s, mesh) if is_tight or self._is_crowded(s) else s for s in stages])

    def _with_fetchers(self, stages: Sequence[Stage]) -> list[Stage]:
        if self.machine.mesh.private_caches:
            return list(stages)
        written = {tensor for stage in stages for tensor in stage.written}
        changing = {t for stage in stages for t in stage.tensors if any(self.aliases.meet(t, w) for w in written)}
        return [stage.with_fetcher(changing) for stage in stages]

    def _is_crowded(self, stage: Stage) -> bool:
        """Whether it has several cores for each of a GPU's multiprocessors. Cores that wait must all be running."""
        return self.machine.oversubscribes and any(
            a > b for a, b in zip(stage.grid, self.machine.mesh.grid, strict=True)
        )

    @property
    def _handshake(self) -> float:
        return 2 * self.machine.message(0) + self.machine.hardware.timing.issue * self.machine.cores

    def _cycles(self, fitted: Sequence[Stage], stages: Sequence[Stage]) -> tuple[float, float]:
        machine = self.machine
        launch, handshake, clearing = _LAUNCH, self._handshake, 0
        slowdowns = [1.0] * len(stages)
        if machine.shares_by_cache:
            launch, handshake, clearing = _LAUNCH_ON_GPU, _HANDSHAKE_ON_GPU, _CLEARING_ON_GPU
            slowdowns = [_UNCROWDED if math.prod(stage.grid) > machine.cores else _ON_GPU for stage in stages]
        times = ((stage.cycles * slow + handshake) * stage.trips for stage, slow in zip(fitted, slowdowns, strict=True))
        apart = sum((stage.cycles + launch) * stage.trips for stage in stages)
        return launch + clearing + sum(times) - handshake, apart

    def _loss(self, cycles: tuple[float, float] | None) -> str:
        if cycles is None or cycles[0] < cycles[1]:
            return ""
        unit = self.machine.hardware.unit
        return f"they are predicted to take {cycles[0]:.3g} {unit} together, and {cycles[1]:.3g} apart"


def _nbytes(tensor: ir.Tensor) -> int:
    return tensor.dtype.nbytes(math.prod(ex.constant(size) or 1 for size in tensor.shape))


def _passed(before: Sequence[Stage], after: Sequence[Stage]) -> int:
    written = {tensor for stage in before for tensor in stage.written if tensor.temporary}
    return sum(map(_nbytes, written.intersection(tensor for stage in after for tensor in stage.tensors)))
