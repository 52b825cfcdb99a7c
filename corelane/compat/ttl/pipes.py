"""Pipes and their nets. A net is one channel, and a callback is compiled once for all the nodes that run it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from itertools import product
from typing import Any, NamedTuple

from corelane.compat import gaps
from corelane.compat.ttl.nodes import row_and_column, unwrapped
from corelane.compat.ttl.state import current_state, state
from corelane.compat.ttl.tables import Core, lookup, membership
from corelane.dataflow import ir
from corelane.dataflow.errors import BoundsError, CompileError
from corelane.dataflow.frontend.engine.builder import NeedsConstant, caller_span, current
from corelane.dataflow.frontend.engine.values import Scalar, Symbol, describe, from_index
from corelane.dataflow.frontend.explicit.declarations import outline
from corelane.dataflow.ir import expressions as ex


class Route(NamedTuple):
    """A pipe's sender and the rectangle of its receivers, in rows and columns.

    A range of nodes' numbers, from `first` to `stop`, may also have the end of one column and the start of another.
    """

    from_row: Any
    from_column: Any
    row: Any
    column: Any
    rows: Any
    columns: Any
    first: Any = 0
    stop: Any = 0
    row_before: Any = 0
    rows_before: Any = 0
    rows_after: Any = 0

    def rectangles(self) -> list[tuple[Any, Any, Any, Any]]:
        before = (self.row_before, self.column - 1, self.rows_before, 1)
        after = (0, self.column + self.columns, self.rows_after, 1)
        return [self[2:6], *(part for part in (before, after) if isinstance(part[2], Scalar) or part[2])]

    def senders(self) -> list[Core]:
        return [(self.from_row, self.from_column)]

    def receivers(self) -> list[Core]:
        ranges = ((range(y, y + rows), range(x, x + columns)) for y, x, rows, columns in self.rectangles())
        return [core for sides in ranges for core in product(*sides)]


class Pipe:
    """From one node to one node or a rectangle of them. A rectangle may be empty, as on a grid that is one wide."""

    def __init__(self, src: Any, dst: Any) -> None:
        self.src, self.dst, self._span = src, dst, caller_span()

    def __repr__(self) -> str:
        return f"Pipe(src={self.src}, dst={self.dst})"

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Pipe) and (self.src, self.dst) == (other.src, other.dst)

    def __hash__(self) -> int:
        return hash(Pipe)  # slices and lists have no hash

    def route(self) -> Route:
        grid = outline().grid
        sender = [self._stretch(at, size) for at, size in zip(row_and_column(self.src), grid, strict=True)]
        if any(len(stretch) != 1 for stretch in sender):
            raise CompileError("a pipe's source is one node", self._span)
        source, (height, width) = (sender[0].start, sender[1].start), grid
        if not isinstance(numbers := unwrapped(self.dst), slice):
            rows, columns = (self._stretch(at, size) for at, size in zip(row_and_column(self.dst), grid, strict=True))
            return Route(*source, rows.start, columns.start, len(rows), len(columns))
        nodes = self._stretch(numbers, height * width)
        first, stop = nodes.start, nodes.start + len(nodes)
        left = -(-first // height)  # the first whole column
        whole, before = max(stop // height - left, 0), min(stop, left * height) - first
        return Route(
            *source, 0, left, height, whole, first, stop, first % height, before, len(nodes) - before - whole * height
        )

    @property
    def is_collective(self) -> bool:
        return any(isinstance(at, slice) for at in (self.dst if isinstance(self.dst, tuple | list) else [self.dst]))

    @property
    def is_point_to_point(self) -> bool:
        return not self.is_collective

    is_unicast, is_multicast = is_point_to_point, is_collective

    def _stretch(self, at: Any, size: int) -> range:
        if isinstance(at, slice) and at.step not in (None, 1):
            raise CompileError("a range of nodes cannot have a step", self._span)
        found = (
            range(at.start or 0, size if at.stop is None else at.stop) if isinstance(at, slice) else range(at, at + 1)
        )
        if found and (found.start < 0 or found.stop > size):
            rows, columns = outline().grid
            raise BoundsError(f"{self} leaves the grid, which is ({columns}, {rows})", self._span)
        return found


@dataclass
class PipeIdentity(Symbol):
    """The pipe that a callback is called for. Its route may depend on the node."""

    channel: ir.Pipe
    route: Route
    pipes: Sequence[Pipe]  # those that it stands for, which show how the source spelled their ends

    @property
    def src(self) -> Any:
        return _spelled([pipe.src for pipe in self.pipes], self.route.from_row, self.route.from_column, 1, 1)

    @property
    def dst(self) -> Any:
        if all(isinstance(unwrapped(pipe.dst), slice) for pipe in self.pipes):
            numbers = slice(self.route.first, self.route.stop)
            return numbers if isinstance(self.pipes[0].dst, slice) else (numbers,)
        return _spelled([pipe.dst for pipe in self.pipes], *self.route[2:6])


class SrcPipeIdentity(PipeIdentity):
    """The sending end."""


class DstPipeIdentity(PipeIdentity):
    """A receiving end."""


def _spelled(ends: Sequence[Any], row: Any, column: Any, rows: Any, columns: Any) -> Any:
    forms = {tuple(isinstance(at, slice) for at in end) if isinstance(end, tuple | list) else None for end in ends}
    if len(forms) > 1:
        raise NeedsConstant("these pipes spell their ends in different ways")
    like = ends[0]
    if not isinstance(unwrapped(like), tuple | list):
        number = column * outline().grid[0] + row
        return (number,) if isinstance(like, tuple | list) else number
    axes = zip(like, (column, row), (columns, rows), strict=False)
    return tuple(slice(start, start + size) if isinstance(part, slice) else start for part, start, size in axes)


class PipeNet:
    def __init__(self, pipes: Iterable[Pipe]) -> None:
        self.pipes = list(pipes)
        if stranger := [pipe for pipe in self.pipes if not isinstance(pipe, Pipe)]:
            raise CompileError(f"a PipeNet is made of pipes, not {describe(stranger[0])}", caller_span())
        self._span = caller_span()
        if tracing := current_state.get():
            tracing.nets.append(self)

    def channel(self) -> ir.Pipe:
        channels = state().channels
        if self not in channels:
            channels[self] = ir.Pipe(outline().names.fresh("net"), span=self._span)
        return channels[self]

    def routes(self) -> list[Route]:
        return [pipe.route() for pipe in self.pipes]

    def _includes(self, *sides: Callable[[Route], list[Core]]) -> Scalar:
        self.channel()
        return Scalar(membership({c for route in self.routes() for side in sides for c in side(route)}, outline().grid))

    def is_src(self) -> Scalar:
        return self._includes(Route.senders)

    def is_dst(self) -> Scalar:
        return self._includes(Route.receivers)

    def is_active(self) -> Scalar:
        return self._includes(Route.senders, Route.receivers)

    @gaps.also_named(callback="cond_fun")
    def if_src(self, cond_fun: Callable[[SrcPipeIdentity], object]) -> None:
        self._for_each(Route.senders, SrcPipeIdentity, cond_fun)

    @gaps.also_named(callback="cond_fun")
    def if_dst(self, cond_fun: Callable[[DstPipeIdentity], object]) -> None:
        self._for_each(Route.receivers, DstPipeIdentity, cond_fun)

    def _for_each(self, side: Callable[[Route], list[Core]], kind: type[PipeIdentity], callback: object) -> None:
        """Each node meets its pipes in the net's order. The n-th pipes of all nodes share one copy of the callback."""
        routes, builder = self.routes(), current()
        rounds: list[dict[Core, int]] = []
        met: dict[Core, int] = {}
        for number, route in enumerate(routes):
            for core in side(route):
                iteration = met[core] = met.get(core, -1) + 1
                if iteration == len(rounds):
                    rounds.append({})
                rounds[iteration][core] = number
        try:
            with builder.nested() as body:
                for chosen in rounds:
                    self._call(chosen, routes, kind, callback)
            builder.hole().extend(body)
        except NeedsConstant:  # the callback uses its pipe's ends as Python values
            for number, route in enumerate(routes):
                if cores := side(route):
                    self._call(dict.fromkeys(cores, number), routes, kind, callback)

    def _call(self, chosen: dict[Core, int], routes: Sequence[Route], kind: type[PipeIdentity], callback: Any) -> None:
        """Compile the callback once for these cores. `chosen` has the number of each one's pipe."""
        builder, grid = current(), outline().grid
        fields = range(len(Route._fields))
        tables = ({core: routes[number][field] for core, number in chosen.items()} for field in fields)
        route = Route(*(from_index(lookup(table, grid)) for table in tables))
        identity = kind(self.channel(), route, [self.pipes[number] for number in chosen.values()])
        condition = membership(chosen, grid)
        if condition == ex.TRUE:
            builder.engine.call(callback, [identity], {})
            return
        with builder.when(condition), builder.engine.objects.conditional():
            builder.engine.call(callback, [identity], {})


def identity_of(pipe: Pipe) -> PipeIdentity:
    """For a pipe that a copy names directly."""
    net = next((net for net in [*state().nets, *state().channels] if pipe in net.pipes), None)
    if net is None:
        state().bare.append(net := PipeNet([pipe]))
    return PipeIdentity(net.channel(), pipe.route(), [pipe])
