"""A tile kernel's plain meaning: one core runs every block in turn. Derived programs are tested against it."""

from __future__ import annotations

from corelane.dataflow import ir
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir import walk
from corelane.dataflow.ir.tile import Pipelined, TileKernel, TileLaunch, unrolled


def serial_kernel(kernel: TileKernel) -> ir.Kernel:
    """A kernel on a 1 x 1 grid with the same tensors and scalars."""
    launches = tuple(
        ir.Launch((1, 1), (ir.Program(f"blocks.{n}", "compute", _blocks(launch), span=launch.span),))
        for n, launch in enumerate(unrolled(kernel).launches)
    )
    return ir.Kernel(kernel.name, kernel.tensors, kernel.scalars, launches, span=kernel.span)


def _blocks(launch: TileLaunch) -> ir.Body:
    copies = {copy: n for n, copy in enumerate(walk.find(launch.body, ir.Copy))}

    def plain(body: ir.Body) -> ir.Body:
        result: list[ir.Stmt] = []
        for original in body:
            s = walk.with_bodies(original, plain)
            if isinstance(s, Pipelined):
                s = ir.For(s.var, s.start, s.stop, s.step, s.body, span=s.span)
            result.append(_by_element(s, copies[s]) if isinstance(s, ir.Copy) else s)
        return tuple(result)

    body = plain(launch.body)
    for block, extent in zip(launch.blocks, launch.extents, strict=True):
        body = (ir.For(block, ex.ZERO, extent, ex.ONE, body, span=launch.span),)
    return body


def _by_element(copy: ir.Copy, number: int) -> ir.Map:
    """A compute program starts no copies, but it may touch single elements."""
    at = tuple(ir.Var(f"copy{number}.{axis}") for axis in range(len(copy.src.shape)))
    value = ex.load(copy.src.memory, ex.element(copy.src, at), copy.pad)
    guarded = isinstance(copy.dst.memory, ir.Tensor)
    store = ir.Store(copy.dst.memory, ex.element(copy.dst, at), value, guarded, span=copy.span)
    return ir.Map(at, copy.src.shape, (store,), span=copy.span)
