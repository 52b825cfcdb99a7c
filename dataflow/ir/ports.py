"""Channels in the tile IR, where a send or a receive is a Copy to or from a tensor that stands for other cores.

The polyhedral stage thus gives them rings and roles as it does any copy. They become Sends and Receives afterwards.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from corelane.dataflow import ir
from corelane.dataflow.errors import Span
from corelane.dataflow.ir import MAX_CORES
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir.dtypes import DType
from corelane.dataflow.ir.names import Names


@dataclass(frozen=True, slots=True, eq=False)
class Port(ir.Tensor):
    """One end of a pipe. Its first four indices are the rectangle of cores at the other end."""

    pipe: ir.Pipe = field(kw_only=True)


class Channel:
    """A pipe for blocks of one shape and type."""

    def __init__(self, name: str, dtype: DType, block: Sequence[int], names: Names, span: Span) -> None:
        self._span, pipe = span, ir.Pipe(names.fresh(f"{name}_pipe"), span=span)
        shape = tuple(map(ex.index, [MAX_CORES + 1] * 4 + [size for size in block if size != 1]))
        self._outgoing, self._incoming = (
            Port(names.fresh(end), dtype, shape, (ex.ONE,) * len(shape), pipe=pipe, span=span)
            for end in ("sent", "received")
        )

    def _end(self, port: Port, cores: ir.Cores, like: ir.Region) -> ir.Region:
        rank = len(like.shape)
        origin = (cores.row, cores.column, cores.rows, cores.columns, *[ex.ZERO] * rank)
        return ir.Region(port, origin, like.shape, tuple(range(4, 4 + rank)))

    def send(self, src: ir.Region, receivers: ir.Cores) -> ir.Copy:
        src = ex.squeezed(src)
        return ir.Copy(src, self._end(self._outgoing, receivers, src), span=self._span)

    def receive(self, dst: ir.Region, sender: Sequence[ir.Expr]) -> ir.Copy:
        dst = ex.squeezed(dst)
        return ir.Copy(self._end(self._incoming, ir.Cores(*sender), dst), dst, span=self._span)


def as_message(statement: object) -> ir.Send | ir.Receive | None:
    """What a Copy to or from a port stands for."""
    if not isinstance(statement, ir.Copy):
        return None
    src, dst = statement.src, statement.dst
    if isinstance(dst.memory, Port):
        return ir.Send(dst.memory.pipe, src, ir.Cores(*dst.origin[:4]), statement.transfer, span=statement.span)
    if isinstance(src.memory, Port):
        return ir.Receive(src.memory.pipe, dst, ir.Cores(*src.origin[:2]), statement.transfer, span=statement.span)
    return None
