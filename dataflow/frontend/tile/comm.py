"""`T.comm`: collectives between the cores of a mesh. Every core makes each call, and each becomes a channel."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from corelane.dataflow import ir
from corelane.dataflow.errors import CompileError
from corelane.dataflow.frontend.engine.loops import Range
from corelane.dataflow.frontend.engine.values import Scalar, apply, from_index, where
from corelane.dataflow.frontend.tile import compute, copies, meshes, types
from corelane.dataflow.frontend.tile.allocation import scratch
from corelane.dataflow.frontend.tile.arrays import Dim, Element, Region, as_region, spelled
from corelane.dataflow.frontend.tile.tracing import program
from corelane.dataflow.ir import dtypes, groups
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir.ports import Channel
from corelane.dataflow.ir.sharding import HERE

__all__ = ["CoreId", "all_gather", "all_reduce", "barrier", "broadcast", "current_core", "fence", "put"]

_DIRECTIONS = {"horizontal": "row", "h": "row", "vertical": "column", "v": "column", "all": "all", "a": "all"}


def _spans(direction: str) -> tuple[bool, bool]:
    if str(direction).lower() not in _DIRECTIONS:
        raise CompileError(f"there is no direction {direction!r}", hint=f"Use one of {', '.join(_DIRECTIONS)}.")
    return groups.SPANS[_DIRECTIONS[direction.lower()]]


def CoreId(core: object) -> Any:
    row, column = meshes.core_of(core)
    return from_index(ex.add(ex.mul(row, meshes.mesh_ncols()), column))


def current_core() -> Scalar:
    return Scalar(ex.add(ex.mul(HERE[0], meshes.mesh_ncols()), HERE[1]))


class _Link:
    """One call's channel, from a region on some cores to one like it on others."""

    def __init__(self, source: Region, destination: Region, size: int = -1) -> None:
        if not (source.is_static and destination.is_static) or source.long_extents != destination.long_extents:
            raise CompileError(
                f"cannot pass {spelled(source.extents)} of `{source.array.name}` "
                f"to {spelled(destination.extents)} of `{destination.array.name}`"
            )
        if source.dtype.stored is not destination.dtype.stored:
            raise CompileError(
                f"a link cannot convert `{source.array.name}`, of {source.dtype}, to {destination.dtype}",
                hint="Cast it with T.copy into another buffer first.",
            )
        elements = math.prod(source.shape)
        if not -1 <= size <= elements:
            raise CompileError(f"`size` is {size}, and `{source.array.name}` has {elements} elements here")
        self._source, self._size = source, None if size in (-1, elements) else size
        self._channel = Channel(source.array.name, source.dtype.stored, source.shape, program().names, program().span)

    def send(self, receivers: ir.Cores) -> None:
        program().emit(self._channel.send(copies.readable(self._source), receivers))

    def receive(self, destination: Region, sender: Sequence[ir.Expr]) -> None:
        held = destination if self._size is None else copies.staging(destination)
        with copies.writable(held, keep=False) as box:
            program().emit(self._channel.receive(box, sender))
        if self._size is not None:

            def leading(at: Sequence[ir.Expr]) -> Any:
                position = Scalar(ex.flattened(at, destination.long_extents))
                return where(position < self._size, held.load(at), destination.load(at))

            copies.compute(destination, leading)


def _ends(src: object, dst: object) -> tuple[Region, Region]:
    """An element is the corner of a region, as in a copy."""
    if isinstance(src, Element) or isinstance(dst, Element):
        return copies.paired(src, dst)
    return as_region(src, "the source"), as_region(dst, "the destination")


def _deliver(src: object, dst: object, sender: object, anchor: object, spans: Sequence[bool], size: int) -> None:
    builder, (source, destination) = program(), _ends(src, dst)
    link, start = _Link(source, destination, size), meshes.core_of(sender)
    end = start if anchor is sender else meshes.core_of(anchor)
    with builder.when(groups.is_here(start)):
        link.send(groups.group_of(end, spans, meshes.grid()))
    with builder.when(groups.is_here([HERE[n] if spans[n] else end[n] for n in (0, 1)])):
        link.receive(destination, start)


def broadcast(src: object, dst: object, src_core: object, direction: str = "all", size: int = -1) -> None:
    """From one core to its row, its column or the mesh, itself included."""
    _deliver(src, dst, src_core, src_core, _spans(direction), size)


def put(src: object, dst: object, src_core: object, dst_core: object, size: int = -1) -> None:
    _deliver(src, dst, src_core, dst_core, (False, False), size)


@contextmanager
def _from_each(link: _Link, spans: Sequence[bool]) -> Iterator[tuple[ir.Expr, Sequence[ir.Expr]]]:
    """Loop over the ranks and places of this core's group. Each member sends to it when its turn comes."""
    group = groups.group_of(HERE, spans, meshes.grid())
    with Range(0, groups.size_of(group)).iterations("member") as rank:
        sender = groups.member(group, rank.expr)
        with program().when(groups.is_here(sender)):
            link.send(group)
        yield rank.expr, sender


def all_gather(
    send_buffer: object, recv_buffer: object, direction: str = "all", size: int = -1, axis: int | None = None
) -> None:
    """Every core gets its group's blocks: side by side along `axis`, or stacked along a new first one."""
    source, destination = as_region(send_buffer, "what is sent"), as_region(recv_buffer, "what is received")
    spans, wanted = _spans(direction), list(source.shape)
    count = groups.size_of(groups.group_of(HERE, spans, meshes.grid()))
    if axis is None:
        along, wanted = 0, [1, *wanted]
    else:
        along = source.axis(axis)
    width, wanted[along] = wanted[along], wanted[along] * count
    if not source.is_static or not destination.is_static or list(destination.shape) != wanted:
        raise CompileError(
            f"gathering {spelled(source.extents)} from {count} cores gives {tuple(wanted)}, "
            f"and `{destination.array.name}` has {spelled(destination.extents)}"
        )
    position = [n for n, dim in enumerate(destination.dims) if dim.extent is not None][along]

    def part(rank: ir.Expr) -> Region:
        dims, old = list(destination.dims), destination.dims[position]
        dims[position] = Dim(ex.add(old.start, ex.mul(rank, width * old.step)), ex.index(width), old.step)
        return replace(destination, dims=tuple(dims))

    if source.array.memory is destination.array.memory:  # an earlier member's block could land on it
        copies.move(source, source := copies.staging(source))
    link = _Link(source, part(ex.ZERO), size)
    with _from_each(link, spans) as (rank, sender):
        link.receive(part(rank), sender)


def all_reduce(
    buffer: object, out: object, reduce_type: str, direction: str, dim: int = -1, clear: bool = True
) -> None:
    """Combine over the group, in the order of its cores. If `out` is smaller, dimension `dim` is reduced too."""
    source, result, spans = as_region(buffer, "what is reduced"), as_region(out, "the result"), _spans(direction)
    kind, wide = reduce_type.lower(), types.dtype(result.dtype.stored.widened)
    op, total = compute.combiner(kind.removeprefix("abs"), wide.stored), copies.staging(result, wide)
    if source.long_extents != result.long_extents:
        compute.reduce(source, total, kind, dim)
    elif kind.startswith("abs") and source.dtype.stored.kind in ("int", "float"):
        integer = source.dtype.stored.is_integer  # widened first, so that |-128| is 128
        copies.compute(total, lambda at: abs(source.load(at).astype(dtypes.int64) if integer else source.load(at)))
    else:
        copies.move(source, total)
    # Along the rows and then along the columns, which moves less than one exchange among all.
    for phase in [groups.SPANS[name] for name, used in (("row", spans[1]), ("column", spans[0])) if used]:
        total = _combined(total, op, phase)
    copies.compute(result, total.load if clear else lambda at: apply(op, result.load(at), total.load(at)))


def _combined(own: Region, op: str, spans: Sequence[bool]) -> Region:
    builder, arrival, total = program(), copies.staging(own), copies.staging(own)
    link = _Link(own, arrival)
    with _from_each(link, spans) as (rank, sender):
        link.receive(arrival, sender)
        with builder.when(ex.eq(rank, 0)):
            copies.move(arrival, total)
        with builder.when(ex.lt(0, rank)):
            copies.compute(total, lambda at: apply(op, total.load(at), arrival.load(at)))
    return total


def barrier(group: Iterable[object] | None = None) -> None:
    """No core of the mesh, or of those listed, goes on until all of them have got here."""
    token = scratch((ex.index(2),), types.dtype("int32"), "token").whole()
    copies.clear(token)
    if group is None:
        all_reduce(token, token, "bitor", "all")
        return
    members = list(group)
    for sender, receiver in [*((core, members[0]) for core in members[1:]), *((members[0], core) for core in members)]:
        put(token, token, sender, receiver)


def fence() -> None:
    """A core's statements already take effect in order."""
