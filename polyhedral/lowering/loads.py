"""How the reader gets each tile: by itself, by multicast, passed along a chain, or in part from its neighbours."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import zip_longest

from corelane.dataflow import ir
from corelane.dataflow.ir import affine
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir.names import Names
from corelane.dataflow.ir.sharding import HERE
from corelane.polyhedral.lowering.exchanges import Remote
from corelane.polyhedral.lowering.fetches import Fetch
from corelane.polyhedral.mapping.reuse import Halo, MappingPlan, Relay
from corelane.polyhedral.model.accesses import NestLoop
from corelane.polyhedral.model.prefetches import Prefetch

Box = dict[int, tuple[int, int]]
"""Part of a tile: for some of its dimensions, where that starts and stops."""


@dataclass
class _Load:
    """Loads that go together take their `stages` in step, so that their waits overlap."""

    copy: ir.Copy
    stages: list[list[ir.Stmt]] = field(default_factory=list)
    is_collective: bool = True

    def when(self, condition: ir.Expr, then: Sequence[ir.Stmt], otherwise: Sequence[ir.Stmt] = ()) -> list[ir.Stmt]:
        if isinstance(condition, ir.Const):
            return list(then if condition.value else otherwise)
        return [ir.If(condition, tuple(then), tuple(otherwise), span=self.copy.span)]


def _part(region: ir.Region, box: Box) -> ir.Region:
    origin, shape = list(region.origin), list(region.shape)
    for dimension, (start, stop) in box.items():
        origin[region.axes[dimension]] = affine.collected(ex.add(origin[region.axes[dimension]], start))
        shape[dimension] = stop - start
    return replace(region, origin=tuple(origin), shape=tuple(shape))


class Loads:
    def __init__(self, plan: MappingPlan, names: Names) -> None:
        self.plan, self.schedule, self.names = plan, plan.schedule, names
        self._pipes: dict[Prefetch, ir.Pipe] = {}

    def batches(self, copies: Sequence[tuple[ir.Copy, Prefetch]]) -> Iterator[tuple[list[ir.Copy], list[ir.Stmt]]]:
        """Loads that are needed together: those whose slots to hold at once, and the statements that fill them."""
        loads = [self._load(copy, prefetch) for copy, prefetch in copies]
        together = sum(load.is_collective for load in loads) > 1
        for batch in [loads] if together else [[load] for load in loads]:
            stages = zip_longest(*(load.stages for load in batch), fillvalue=list[ir.Stmt]())
            steps = (s for stage in stages for statements in stage for s in statements)
            yield [load.copy for load in batch], [replace(s) for s in steps]  # each Await is a statement of its own

    def _load(self, copy: ir.Copy, prefetch: Prefetch) -> _Load:
        reuse, load = self.plan.reuses[prefetch], _Load(copy)
        if isinstance(remote := copy.src.memory, Remote):
            load.stages = self._fetched(load, prefetch, remote)
        elif reuse.halos:
            load.stages = list(self._with_halos(load, prefetch, reuse.halos))
        elif reuse.relay:
            load.stages = self._relayed(load, prefetch, reuse.relay)
        elif (shape := reuse.group(self.schedule)) == (1, 1):
            return _Load(copy, [[copy]], is_collective=False)
        elif self.schedule.forward:
            load.stages = self._forwarded(load, prefetch, *self._group(shape))
        else:
            group, sender = self._group(shape)
            named = None if sender == ir.Cores(group.row, group.column) else sender
            load.stages = [[ir.SharedLoad(copy.src, copy.dst, group, copy.pad, named, span=copy.span)]]
        return load

    def _fetched(self, load: _Load, prefetch: Prefetch, remote: Remote) -> list[list[ir.Stmt]]:
        fetch = Fetch(load.copy, remote, self.names)
        if not (remote.forward and remote.holder and remote.in_group):
            return fetch.stages()
        own = _Load(fetch.read(remote.tile, load.copy.dst))
        stages = self._forwarded(own, prefetch, fetch.group, ir.Cores(*remote.holder))
        first, *later = (load.when(remote.wanted, stage) for stage in stages)
        return [[*fetch.padding(), *first], *later]

    def _group(self, shape: tuple[int, int]) -> tuple[ir.Cores, ir.Cores]:
        """This core's group and its sender, as `routes.sender_of` has it."""
        down, across = (
            ex.ZERO if size == self.schedule.grid[axis] else ex.floordiv(HERE[axis], size)
            for axis, size in enumerate(shape)
        )
        group = ir.Cores(ex.mul(down, shape[0]), ex.mul(across, shape[1]), *map(ex.index, shape))
        turned = [
            ex.mod(ex.op("neg", n), min(self.schedule.grid)) if self.schedule.forward else n for n in (across, down)
        ]
        offsets = [ex.mod(turned[0], shape[0]), ex.mod(turned[1], shape[1])]
        if self.schedule.at_ends and not self.schedule.forward:
            offsets = [
                ex.mul(ex.mod(turned[n], 2), (shape[n] - 1) * (shape[n] == self.schedule.grid[n])) for n in (0, 1)
            ]
        for core in (core for of, core in self.schedule.senders if of == shape):
            is_its = ex.all_of(ex.eq(down, core[0] // shape[0]), ex.eq(across, core[1] // shape[1]))
            offsets = [
                ex.where(is_its, ex.index(core[n] % shape[n]), offsets[n]) if shape[n] > 1 else ex.ZERO for n in (0, 1)
            ]
        return group, ir.Cores(ex.add(group.row, offsets[0]), ex.add(group.column, offsets[1]))

    def _pipe(self, prefetch: Prefetch) -> ir.Pipe:
        if prefetch not in self._pipes:
            name = self.names.fresh(f"{prefetch.access.tensor.name}_pipe")
            self._pipes[prefetch] = ir.Pipe(name, span=prefetch.ring.span)
        return self._pipes[prefetch]

    def _transfer(self, load: _Load, role: str) -> tuple[ir.Transfer, ir.Await]:
        transfer = ir.Transfer(self.names.fresh(f"{load.copy.src.memory.name}_{role}"), span=load.copy.span)
        return transfer, ir.Await(transfer, span=load.copy.span)

    def _forwarded(self, load: _Load, prefetch: Prefetch, group: ir.Cores, sender: ir.Cores) -> list[list[ir.Stmt]]:
        """Store and forward: from the sender round its column of the group, and from each of those round its row."""
        copy, pipe, span = load.copy, self._pipe(prefetch), load.copy.span
        (arriving, arrived), (leaving, left) = self._transfer(load, "in"), self._transfer(load, "out")
        starts, sizes, source = (group.row, group.column), (group.rows, group.columns), (sender.row, sender.column)
        down, across = (ex.mod(ex.sub(HERE[n], source[n]), sizes[n]) for n in (0, 1))

        def beside(axis: int, distance: int) -> ir.Cores:
            at = ex.add(starts[axis], ex.mod(affine.collected(ex.add(HERE[axis], distance)), sizes[axis]))
            return ir.Cores(HERE[0], at) if axis else ir.Cores(at, HERE[1])

        above, before = ([ir.Receive(pipe, copy.dst, beside(axis, -1), arriving, span=span)] for axis in (0, 1))
        below, after = ([ir.Send(pipe, copy.dst, beside(axis, 1), leaving, span=span)] for axis in (0, 1))
        fetch = load.when(
            ex.eq(across, 0), load.when(ex.eq(down, 0), [replace(copy, transfer=arriving)], above), before
        )
        onward = load.when(ex.all_of(ex.eq(across, 0), ex.lt(down, ex.sub(group.rows, 1))), below)
        onward += load.when(ex.lt(across, ex.sub(group.columns, 1)), after)
        return [fetch, [arrived, *onward], [left]]

    def _neighbour(self, level: int, distance: int, wraps: bool = False) -> tuple[ir.Expr, ir.Cores]:
        """Whether a core of a distribution has the block at this distance, and which."""
        distribution, grid = self.schedule.distributions[level], self.schedule.grid
        exists = distribution.has_neighbour(distribution.place(grid), distance, grid, self.plan.space.axes)
        return ex.TRUE if wraps else exists, distribution.peer(ex.index(distance), grid, wraps)

    def _with_halos(self, load: _Load, prefetch: Prefetch, halos: Sequence[Halo]) -> Iterator[list[ir.Stmt]]:
        """A core reads the end of its window, and gets the start from the core before, one dimension at a time."""
        copy, pipe, span = load.copy, self._pipe(prefetch), load.copy.span
        transfer, done = self._transfer(load, "halo")

        def own(open_: Sequence[Halo], box: Box, make: Callable[[Box], list[ir.Stmt]]) -> list[ir.Stmt]:
            """For what this core has of the dimensions that are not exchanged yet."""
            if not open_:
                return make(box)
            halo, *rest = open_
            size = copy.src.shape[dimension := copy.src.axes.index(halo.axis)]
            inner = own(rest, box | {dimension: (size - halo.stride, size)}, make)
            return load.when(self._neighbour(halo.level, -1)[0], inner, own(rest, box, make))

        def swap(halo: Halo, start: int, stop: int) -> Callable[[Box], list[ir.Stmt]]:
            (follows, earlier), (leads, later) = (self._neighbour(halo.level, distance) for distance in (-1, 1))

            def make(box: Box) -> list[ir.Stmt]:
                dimension = copy.src.axes.index(halo.axis)
                into, out = (_part(copy.dst, box | {dimension: (start + by, stop + by)}) for by in (0, halo.stride))
                receive = load.when(follows, [ir.Receive(pipe, into, earlier, transfer, span=span)])
                return [*receive, *load.when(leads, [ir.Send(pipe, out, later, transfer, span=span)])]

            return make

        def read(box: Box) -> list[ir.Stmt]:
            return [replace(copy, src=_part(copy.src, box), dst=_part(copy.dst, box), transfer=transfer)]

        yield own(halos, {}, read)
        for n, halo in enumerate(halos):
            for stop in range(copy.src.extents[halo.axis] - halo.stride, 0, -halo.stride):
                yield [done, *own(halos[n + 1 :], {}, swap(halo, max(stop - halo.stride, 0), stop))]
        yield [done]

    def _relayed(self, load: _Load, prefetch: Prefetch, relay: Relay) -> list[list[ir.Stmt]]:
        """A systolic shift: after the first iteration, each core hands its last tile to the neighbour that needs it."""
        copy, pipe, span, loop = load.copy, self._pipe(prefetch), load.copy.span, prefetch.access.nest[-1]
        assert isinstance(loop, NestLoop)
        transfer, done = self._transfer(load, "shift")
        tile = ex.squeezed(copy.dst)
        kept = ir.Buffer(self.names.fresh(f"{copy.dst.memory.name}_last"), tile.dtype, copy.dst.memory.shape, span=span)  # type: ignore[arg-type]
        last, later = replace(tile, memory=kept), ex.lt(loop.start, loop.var)
        (takes, source), (gives, target) = (
            self._neighbour(relay.level, d * relay.distance, relay.wraps) for d in (1, -1)
        )
        receive, read = ir.Receive(pipe, tile, source, transfer, span=span), replace(copy, transfer=transfer)
        send = load.when(ex.all_of(later, gives), [ir.Send(pipe, last, target, transfer, span=span)])
        keep = ir.Copy(tile, last, transfer, span=span)
        return [[*load.when(ex.all_of(later, takes), [receive], [read]), *send], [done, keep], [done]]
