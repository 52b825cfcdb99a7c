"""The tile IR: one serial program for each block of a grid, with no cores, rings or semaphores in it."""

from __future__ import annotations

from dataclasses import dataclass, field

from corelane.dataflow import ir


@dataclass(frozen=True, slots=True, eq=False)
class Pipelined(ir.For):
    """A For that asks for its loads to run `stages` iterations ahead. That never changes its result."""

    stages: int = field(default=0, kw_only=True)


@dataclass(frozen=True, slots=True, eq=False)
class TileLaunch(ir.Statement):
    """Run `body` once for every block, in any order or all at once. Each block has its own buffers and variables.

    `extents` depend only on the kernel's scalars. The body uses tensors and Buffers; scalar and compute statements;
    and Copy, without a transfer or cores, between a tensor and a Buffer.
    """

    blocks: tuple[ir.Var, ...]
    extents: tuple[ir.Expr, ...]
    body: ir.Body


@dataclass(frozen=True, slots=True, eq=False)
class CoreLaunch(TileLaunch):
    """On a mesh with private memories, one block for each core, whose index is the core's number. Elsewhere, one."""


@dataclass(frozen=True, slots=True, eq=False)
class TileKernel(ir.Named):
    tensors: tuple[ir.Tensor, ...]
    scalars: tuple[ir.Var, ...]
    launches: tuple[TileLaunch, ...]
