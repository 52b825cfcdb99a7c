"""Fusion from end to end, and its account."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby

from corelane.dataflow import ir
from corelane.dataflow.ir.tile import Repeat, in_iteration
from corelane.polyhedral.fusion import residence
from corelane.polyhedral.fusion.grouping import Group, Grouper
from corelane.polyhedral.fusion.handshakes import Handshake, handshakes
from corelane.polyhedral.fusion.joining import common_grid, joined
from corelane.polyhedral.fusion.remapping import MappedStages
from corelane.polyhedral.fusion.residence import Resident
from corelane.polyhedral.fusion.stages import Stage
from corelane.polyhedral.fusion.storage import Reuse, allocate, room
from corelane.polyhedral.fusion.streams import Stream


class Fusion:
    """The `kernel` that a tile program's launches make, in `groups`."""

    def __init__(self, mapped: MappedStages) -> None:
        stages, machine, wanted = mapped.stages, mapped.machine, mapped.wanted
        self._mapped, self._stages, self._machine, self._solver = mapped, stages, machine, mapped.solver
        self._grouper = grouper = Grouper(mapped)
        if wanted is False:
            alone = ((replace(stage, repeat=None),) for stage in stages)
            self.groups = [Group(each, allocate(each, Reuse.NOTHING, machine)) for each in alone]
        else:
            self.groups = list(grouper.groups(stages))
        self._spare = room(machine) - max(group.allocation.nbytes for group in self.groups)
        self._homes = dict(self._placed())
        self._handshakes: dict[int, Sequence[Handshake]] = {}  # by the number of a group's first stage
        self._shards: dict[ir.Tensor, ir.Tensor] = {}
        launches, kernel = tuple(self._launches()), stages[0].kernel
        self.kernel = replace(kernel, tensors=tuple(self._shards.get(t, t) for t in kernel.tensors), launches=launches)

    def _placed(self) -> Iterator[tuple[ir.Tensor, Resident | str]]:
        """Each intermediate's place in local memory, or why it has none. Shards take room in every launch."""
        for group in self.groups:
            for tensor in self._grouper.intermediates(group.stages) if group.is_fused else ():
                if self._machine.has_caches:
                    continue
                home: Resident | str | None = residence.obstacle(tensor, group.stages)
                home = home or residence.place(tensor, group.stages, self._spare, self._machine, self._solver)
                self._spare -= home.nbytes if isinstance(home, Resident) else 0
                yield tensor, home or "no way to cut it up along its tiles fits"

    def _launches(self) -> Iterator[ir.Launch]:
        def unrolled(group: Group) -> object:
            return None if group.stages[0].repeat else self._stages[group.stages[0].number].repeat

        for is_unrolled, run in groupby(self.groups, unrolled):
            groups = list(run)
            launches = [self._joined(group) if group.is_fused else group.stages[0].launch for group in groups]
            if not is_unrolled or not (repeat := self._stages[groups[0].stages[0].number].repeat):
                yield from launches
                continue
            for trip in range(repeat.count):
                yield from (_in_iteration(launch, repeat, trip) for launch in launches)

    def _joined(self, group: Group) -> ir.Launch:
        stages, allocation = group.stages, group.allocation
        if not self._machine.mesh.private_caches:  # the further the fetcher can run ahead, the less the DRAM idles
            spare = self._spare * 3 // 4
            if self._machine.has_caches:
                spare = min(allocation.left_on_gpu(stages), self._spare)
            allocation = allocation.deepened(stages, spare)
        if (shakes := group.streams) is None:
            shakes = handshakes(stages, self._mapped.aliases, self._solver, self._machine.oversubscribes)
        self._handshakes[stages[0].number] = shakes
        launch = joined(stages, shakes, allocation, self._mapped.aliases, self._mapped.names)
        for tensor in self._grouper.intermediates(stages):
            if isinstance(home := self._homes.get(tensor), Resident):
                launch, self._shards[tensor] = residence.relocated(
                    launch, stages[0].kernel, tensor, home.layout, self._mapped.names
                )
        return launch

    @property
    def account(self) -> str:
        lines = ["Fusion"]
        lines += [f"  {_named(stages)} cannot be one launch: {why}." for stages, why in self._grouper.refusals]
        for group in self.groups:
            lines += [f"  {line}" for line in self._described(group)] if group.is_fused else []
        return "\n".join(lines + ["  The mapping asks for none."] * (len(lines) == 1)) + "\n"

    def _described(self, group: Group) -> Iterator[str]:
        stages, (rows, columns) = group.stages, common_grid(group.stages)
        tops = ", ".join(str(stage.top) for stage in stages)
        sharing = "which take each stage in turn" if group.streams is None else f"in bands that start at rows {tops}"
        yield f"{_named(stages)}: one launch on {rows} x {columns} cores, {sharing}."
        yield from [f"  They do not get a band of rows each: {group.no_bands}."] if group.no_bands else []
        if group.cycles:
            together, apart = group.cycles
            yield f"  It is predicted to take {together:.3g} {self._machine.hardware.unit}, and {apart:.3g} apart."
        for repeat, run in groupby(stages, lambda stage: stage.repeat):
            yield from [f"  {_named(list(run))}: a loop of {repeat.count} iterations."] if repeat else []
        for handshake in self._handshakes[stages[0].number]:
            yield f"  {_handshake(handshake)}"
        for tensor in self._grouper.intermediates(stages):
            if isinstance(home := self._homes.get(tensor), Resident):
                holders = "the core that wrote each tile" if home.stays else f"{home.layout.holders} of the cores"
                yield f"  {tensor.name} stays in local memory, on {holders}, in shards of {list(home.layout.shard)}."
            elif home:
                yield f"  {tensor.name} goes through main memory: {home}."


def _in_iteration(launch: ir.Launch, repeat: Repeat, number: int) -> ir.Launch:
    programs = tuple(replace(program, body=in_iteration(program.body, repeat, number)) for program in launch.programs)
    return replace(launch, programs=programs)


def _named(stages: Sequence[Stage]) -> str:
    first, last = stages[0].number + 1, stages[-1].number + 1
    return f"Launch {first}" if first == last else f"Launches {first} to {last}"


def _handshake(handshake: Handshake) -> str:
    source, target, (down, across) = handshake.source, handshake.target, handshake.dependence.distances
    if handshake.is_total:
        whom = "all the cores"
    elif source.top != target.top:
        whom = f"up to {handshake.senders} cores" if handshake.senders > 1 else "one core"
    elif down == across == range(1):
        whom = "its own core"
    elif handshake.senders == 1:
        whom = "one core"
    elif range(1) in (down, across):
        whom = f"cores in its {'row' if down == range(1) else 'column'}"
    else:
        whom = f"up to {handshake.senders} cores"
    when = " in the iteration before" * (source.number >= target.number)
    if isinstance(handshake, Stream):
        when = f", in {handshake.chunks} chunks" + f", and {handshake.lag} ahead" * bool(handshake.lag)
    tensors = ", ".join(tensor.name for tensor in handshake.dependence.tensors)
    return f"For {tensors}, a core of launch {target.number + 1} waits for {whom} of launch {source.number + 1}{when}."
