"""A fetch: all cores' readers together bring each one's tile from the shards that hold it, straight into its slot.

Every reader first starts to receive all the pieces of its own tile, and only then serves the others. So no send waits
for anything but an earlier step. A piece's size differs from tile to tile and a transfer's cannot, so a piece goes as
boxes of the few sizes that isl found.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace

from corelane.dataflow import ir
from corelane.dataflow.ir import affine, groups, walk
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir.names import Names
from corelane.polyhedral.lowering.exchanges import Remote, in_shard, when
from corelane.polyhedral.model.owners import Place, holds_part, split_axes

Piece = dict[int, tuple[ir.Expr, int]]
"""Part of a tile: for some axes of its tensor, where that starts in the tile, and its length."""


def _cut(region: ir.Region, tile: ir.Region, piece: Piece) -> ir.Region:
    """That part of a region which is shaped like the tile."""
    origin, shape = list(region.origin), list(region.shape)
    for dimension, axis in enumerate(tile.axes):
        if axis in piece:
            start, shape[dimension] = piece[axis]
            origin[region.axes[dimension]] = affine.collected(ex.add(origin[region.axes[dimension]], start))
    return replace(region, origin=tuple(origin), shape=tuple(shape))


class Fetch:
    """For a copy from a Remote into a slot."""

    def __init__(self, copy: ir.Copy, remote: Remote, names: Names) -> None:
        self.copy, self.remote, self.names, self.span = copy, remote, names, copy.span
        self.sharding, self.here, self.tile = remote.shard.sharding, remote.here, remote.tile
        self.group = groups.group_of(remote.here, remote.spans, self.sharding.grid)
        self.arriving, self.leaving = (
            ir.Transfer(names.fresh(f"{remote.shard.name}_{role}"), span=copy.span) for role in ("in", "out")
        )

    def stages(self) -> list[list[ir.Stmt]]:
        remote, dst, span = self.remote, self.copy.dst, self.span
        outgoing = ex.whole(
            ir.Buffer(self.names.fresh(f"{remote.shard.name}_outgoing"), dst.dtype, dst.shape, span=span)
        )
        arrived, left = ir.Await(self.arriving, span=span), ir.Await(self.leaving, span=span)
        taking = [*self.padding(), *when(remote.wanted, self._take(), span)]
        if remote.holder and remote.in_group:  # one tile at most to serve, so several loads can do that at once
            serves = ex.all_of(remote.wanted, groups.is_here(remote.holder, self.here))
            read = self.read(self.tile, outgoing, self.leaving)
            send = ir.Send(remote.pipe, outgoing, self.group, self.leaving, span=span)
            return [[*taking, *when(serves, [read], span)], [left, *when(serves, [send], span)], [left, arrived]]

        def serve(user: Place) -> ir.Body:
            def send(piece: Piece) -> ir.Body:
                part, receivers = _cut(outgoing, theirs, piece), groups.group_of(user, remote.spans, self.sharding.grid)
                return self.read(_cut(theirs, theirs, piece), part), ir.Send(remote.pipe, part, receivers, span=span)

            theirs, wanted = walk.substitute((self.tile, remote.wanted), dict(zip(self.here, user, strict=True)))
            other = ex.TRUE if any(remote.spans) else ex.op("not", groups.is_here(user, self.here))
            return when(ex.all_of(other, wanted), self._pieces(self.here, user, send), span)

        backwards = [range(1) if spans else range(1 - d.stop, 1 - d.start) for d, spans in self._axes()]
        return [taking, list(self._around(backwards, serve)), [arrived]]

    def _axes(self) -> list[tuple[range, bool]]:
        return list(zip(self.remote.distances, self.remote.spans, strict=True))

    def read(self, box: ir.Region, dst: ir.Region, transfer: ir.Transfer | None = None) -> ir.Copy:
        """From this core's own shard."""
        src = replace(box, memory=self.remote.shard, origin=in_shard(self.sharding, box.origin, self.here))
        return ir.Copy(src, dst, transfer, self.copy.pad, span=self.span)

    def padding(self) -> ir.Body:
        """Fill the slot from beyond the end of the shard, if this core is idle or its tile overhangs the tensor."""
        remote, tile, axes = self.remote, self.tile, split_axes(self.sharding)
        filled = [remote.busy]
        for n in axes if remote.overhangs else ():
            filled += [ex.le(0, tile.origin[n]), ex.le(ex.add(tile.origin[n], tile.extents[n]), self.sharding.shape[n])]
        beyond = tuple(ex.index(size if n in axes else 0) for n, size in enumerate(self.sharding.local_shape))
        fill = replace(self.copy, src=replace(tile, memory=remote.shard, origin=beyond))
        return when(ex.op("not", ex.all_of(*filled)), [fill], self.span)

    def _take(self) -> ir.Body:
        remote, tile, span = self.remote, self.tile, self.span

        def take(owner: Place, piece: Piece) -> ir.Body:
            part = _cut(self.copy.dst, tile, piece)
            receive = ir.Receive(remote.pipe, part, ir.Cores(*owner), self.arriving, span=span)
            if any(remote.spans):
                return (receive,)
            own = self.read(_cut(tile, tile, piece), part, self.arriving)
            return (ir.If(groups.is_here(owner, self.here), (own,), (receive,), span=span),)

        if holder := remote.holder:
            # A group may be served although all its cores are idle, and isl's distances are only for busy ones.
            moves = ((ex.sub(holder[n], self.here[n]), d) for n, (d, spans) in enumerate(self._axes()) if not spans)
            near = [ex.all_of(ex.le(d.start, move), ex.lt(move, d.stop)) for move, d in moves if not remote.in_group]
            return when(ex.all_of(*near) if any(remote.spans) else ex.TRUE, take(holder, {}), span)
        onwards = [
            range(-size, size) if spans else d
            for size, (d, spans) in zip(self.sharding.grid, self._axes(), strict=True)
        ]
        return self._around(onwards, lambda owner: self._pieces(owner, self.here, lambda piece: take(owner, piece)))

    def _around(self, distances: Sequence[range], body: Callable[[Place], ir.Body]) -> ir.Body:
        """Loop over the cores that are these numbers of rows and columns further on."""
        moving = [n for n in (0, 1) if distances[n] != range(1)]
        core = [ir.Var(self.names.fresh("peer")) if n in moving else self.here[n] for n in (0, 1)]
        inner = body(core)
        for n in reversed(moving):
            (at, size), (first, last) = (self.here[n], self.sharding.grid[n]), (distances[n][0], distances[n][-1])
            start = ex.ZERO if first <= 1 - size else ex.maximum(ex.add(at, first), 0)
            stop = ex.index(size) if last >= size - 1 else ex.minimum(ex.add(at, last + 1), size)
            inner = (ir.For(core[n], start, stop, ex.ONE, inner, span=self.span),)
        return inner

    def _pieces(self, owner: Place, user: Place, move: Callable[[Piece], ir.Body]) -> ir.Body:
        """Move what one core has of another's tile. Both go through the same boxes in the same order."""
        tile, holder = walk.substitute((self.tile, self.remote.holder), dict(zip(self.here, user, strict=True)))
        if holder:
            return when(groups.is_here(holder, owner), move({}), self.span)

        def cover(axes: Sequence[int], piece: Piece) -> ir.Body:
            if not axes:
                return move(piece)
            axis, sizes = axes[0], self.remote.sizes[axes[0]]
            if len(sizes) == 1 and sizes[0] == tile.extents[axis]:
                return cover(axes[1:], piece)
            first, last = (affine.collected(ex.sub(at, tile.origin[axis])) for at in self.sharding.bounds(axis, owner))
            stop, left = (ir.Var(self.names.fresh(name)) for name in ("stop", "left"))
            steps: list[ir.Stmt] = [
                ir.Assign(stop, ex.minimum(last, tile.extents[axis]), span=self.span),
                ir.Assign(left, ex.sub(stop, ex.maximum(first, 0)), span=self.span),
            ]
            for size in sizes:
                at = ir.Var(self.names.fresh("at"))
                inner = cover(axes[1:], piece | {axis: (at, size)})
                steps.append(
                    ir.For(at, ex.sub(stop, left), ex.sub(stop, size - 1), ex.index(size), inner, span=self.span)
                )
                steps += [ir.Assign(left, ex.mod(left, size), span=self.span)] * (size != sizes[-1])
            return tuple(steps)

        holds = holds_part(self.sharding, owner, tile.origin, tile.extents)
        return when(holds, cover(split_axes(self.sharding), {}), self.span)
