"""The explicit language's collectives, which are made of sends and receives."""

from __future__ import annotations

from typing import Any

from corelane.dataflow import ir
from corelane.dataflow.errors import BoundsError, CompileError, ProtocolError
from corelane.dataflow.frontend.engine.blocks import View, allocate, may_alias
from corelane.dataflow.frontend.engine.builder import caller_span, current
from corelane.dataflow.frontend.engine.loops import Range
from corelane.dataflow.frontend.engine.values import Scalar, Symbol, as_axis, as_index, as_shape, describe, from_index
from corelane.dataflow.frontend.explicit import functions, movement
from corelane.dataflow.frontend.explicit.declarations import outline
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir import groups
from corelane.dataflow.ir.dtypes import as_dtype, int32
from corelane.dataflow.ir.operations import COMBINERS
from corelane.dataflow.ir.sharding import HERE


def _apart(source: object, destination: object) -> object:
    """The source, or a copy of it if it may lie in the destination."""
    if not (
        isinstance(source, View) and isinstance(destination, View) and may_alias(source.memory, destination.memory)
    ):
        return source
    staged = allocate(source.shape, source.dtype, "staged")
    movement.copy(source, staged).wait()
    return staged


class Group(Symbol):
    """This core's "row", its "column", or "all" cores. One data-movement program on each makes the same calls on it.

    Members are numbered row by row. Every call returns when this core's part in it is complete.
    """

    def __init__(self, across: str, *, name: str | None = None) -> None:
        if across not in groups.SPANS:
            raise CompileError(f'a group is "row", "column" or "all", not {across!r}', caller_span())
        self._pipe, self._spans = movement.Pipe(name=name), groups.SPANS[across]
        self._cores = groups.group_of(HERE, self._spans, outline().grid)
        self.size = groups.size_of(self._cores)
        row, column = (at if whole else ex.ZERO for at, whole in zip(HERE, self._spans, strict=True))
        self.rank = from_index(ex.add(ex.mul(row, self._cores.columns), column))

    def seen_as(self, name: str) -> None:
        self._pipe.seen_as(name)

    def _member(self, rank: object) -> tuple[Scalar, Scalar]:
        if isinstance(rank, int) and not 0 <= rank < self.size:
            raise BoundsError(f"a group of {self.size} has no member {rank}")
        at = as_index(rank)
        if (inside := ex.inside((at,), (self.size,))) != ex.TRUE:
            current().emit(ir.Check(inside, "bounds", f"a group of {self.size} has no member {{}}", (at,)))
        row, column = groups.member(self._cores, at)
        return Scalar(row), Scalar(column)

    def _is(self, rank: object) -> ir.Expr:
        return ex.eq(as_index(self.rank), as_index(rank))

    def broadcast(self, source: object, destination: object, root: object) -> None:
        """Fill `destination` on every member from the root's `source`: a block of its shard, or a local one."""
        builder, sender = current(), self._member(root)
        with builder.when(self._is(root)):
            if source is not destination:
                movement.copy(_apart(source, destination), destination).wait()
            sent = movement.new_handle("sent")
            block = ex.squeezed(movement.local_region(destination))
            above, left, right, below = groups.around(self._cores)
            for cores in [*((above, below) * self._spans[0]), *((left, right) * self._spans[1])]:
                builder.emit(ir.Send(self._pipe.node, block, cores, sent.transfer))
            sent.wait()
        with builder.when(ex.op("not", self._is(root))):
            self._pipe.receive(destination, sender).wait()

    def put(self, source: object, destination: object, sender: object, receiver: object) -> None:
        """Copy one member's local block into another's."""
        builder, both = current(), movement.Transfers()
        ends = self._member(sender), self._member(receiver)
        with builder.when(self._is(receiver)):
            both.add(self._pipe.receive(destination, ends[0]))
        with builder.when(self._is(sender)):
            both.add(self._pipe.send(source, ends[1]))
        both.wait()

    def all_gather(self, source: object, destination: object, axis: int | None = None) -> None:
        """Lay the members' blocks side by side along `axis` of `destination`, or along its extra first axis."""
        if not isinstance(destination, View):
            raise CompileError(f"a collective fills a slot or a part of one, not {describe(destination)}")
        along = as_axis(axis or 0, destination.ndim, describe(destination))
        width, rest = divmod(destination.shape[along], self.size)
        if rest or (axis is None and width != 1):
            raise ProtocolError(f"axis {along} of {describe(destination)} does not hold {self.size} members' blocks")
        source = _apart(source, destination)  # an earlier member's block could land on it
        with Range(0, self.size).iterations("member") as root:
            part = root if axis is None and destination.ndim > 1 else slice(root * width, root * width + width)
            self.broadcast(source, destination[(*[slice(None)] * along, part, ...)], root)

    def barrier(self) -> None:
        """Wait until every member has got here."""
        token, tokens = allocate((1,), int32, "token"), allocate((self.size,), int32, "tokens")
        token[0] = 0
        self.all_gather(token, tokens, 0)


class AllReduce(Symbol):
    """Combines a block elementwise over a group, in the members' order, so that they all get the same bits.

    The compute program calls it. For each such call, a data-movement program calls `exchange()`.
    """

    def __init__(self, op: str, shape: object, dtype: object, across: str) -> None:
        if op not in COMBINERS:
            raise CompileError(f"there is no reduction {op!r}", caller_span(), f"Use one of {', '.join(COMBINERS)}.")
        self._op, self._group, shape = op, Group(across), as_shape(shape)
        self._own = movement.CircularBuffer(shape, as_dtype(dtype), 1)
        self._all = movement.CircularBuffer((self._group.size, *shape), as_dtype(dtype), 1)

    def seen_as(self, name: str) -> None:
        for part, ending in ((self._group, "group"), (self._own, "own"), (self._all, "all")):
            part.seen_as(f"{name}_{ending}")

    def __call__(self, block: object) -> Any:
        with self._own.reserve() as own:
            own.store(block)
        with self._all.wait() as everyone:
            return functions.reduce(self._op, everyone, 0)

    def exchange(self) -> None:
        with self._own.wait() as own, self._all.reserve() as everyone:
            self._group.all_gather(own, everyone)
