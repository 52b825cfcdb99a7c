"""Multiplying gathered panels part by part, so that each part is used where it arrives and no panel is built.

If both operands of a matmul were just gathered along the axis that it sums over, in parts of one size, then it is the
sum of the parts' products. That saves the panels' memory and a copy, and overlaps the links with the matrix unit.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import replace

from corelane.dataflow import ir
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir import walk
from corelane.dataflow.ir.ports import Port


def _gathering(loop: ir.Stmt, operand: ir.Region, dimension: int) -> ir.Copy | None:
    """The receive, if a loop ends in one that fills a matmul's operand along one of its dimensions, in order."""
    match loop:
        case ir.For(start=ex.ZERO, step=ex.ONE, body=(*_, ir.Copy(src=ir.Region(memory=Port())) as receive)):
            part, axis, shape = receive.dst, operand.axes[dimension], operand.extents
            if part.memory is not operand.memory or not operand.is_whole or len(part.shape) != len(shape):
                return None
            origin = tuple(ex.mul(loop.var, part.shape[axis]) if n == axis else ex.ZERO for n in range(len(shape)))
            parts = ex.constant(loop.stop) or 0
            covered = tuple(size * parts if n == axis else size for n, size in enumerate(part.shape))
            return receive if (part.origin, covered) == (origin, shape) else None
    return None


def without_panels(body: ir.Body) -> ir.Body:
    mentions = Counter(buffer for s in walk.statements(body) for buffer in walk.find(s, ir.Buffer, nested=False))

    def within(statements: ir.Body) -> ir.Body:
        result: list[ir.Stmt] = []
        for s in statements:
            # A narrow sum would be rounded after every part.
            splits = isinstance(s, ir.Matmul) and s.accumulate and not s.dst.dtype.is_narrow
            if isinstance(s, ir.Matmul) and splits and mentions[s.a.memory] == mentions[s.b.memory] == 2:  # type: ignore[index]
                result = _by_parts(result, s) or [*result, s]
            else:
                result.append(s if isinstance(s, ir.Map) else walk.with_bodies(s, within))
        return tuple(result)

    return within(body)


def _by_parts(before: list[ir.Stmt], matmul: ir.Matmul) -> list[ir.Stmt] | None:
    """The two loops just before the matmul as one, which also multiplies."""
    loops = [s for s in before[-2:] if isinstance(s, ir.For)]
    if len(loops) < 2 or loops[0].stop != loops[1].stop or matmul.dst.memory in walk.find(loops, ir.Buffer):
        return None
    body: list[ir.Stmt] = []
    parts: dict[int, ir.Region] = {}
    for loop in loops:
        for dimension, operand in ((1, matmul.a), (0, matmul.b)):
            if (receive := _gathering(loop, operand, dimension)) and isinstance(operand.memory, ir.Buffer):
                part = ex.whole(replace(operand.memory, shape=receive.dst.shape))
                body += walk.substitute((*loop.body[:-1], replace(receive, dst=part)), {loop.var: loops[0].var})
                parts[dimension] = replace(part, shape=tuple(part.shape[n] for n in operand.axes), axes=operand.axes)
    if len(parts) < 2:
        return None
    return [*before[:-2], replace(loops[0], body=(*body, replace(matmul, a=parts[1], b=parts[0])))]
