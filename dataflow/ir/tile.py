"""The tile IR: one serial program for each block of a grid, with no cores, rings or semaphores in it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from corelane.dataflow import ir
from corelane.dataflow.errors import Span
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir import walk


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
    mapping: Mapping[str, object] | None = field(default=None, kw_only=True)  # of the kernel that it was inlined from


@dataclass(frozen=True, slots=True, eq=False)
class CoreLaunch(TileLaunch):
    """On a mesh with private memories, one block for each core, whose index is the core's number. Elsewhere, one."""


@dataclass(frozen=True, slots=True)
class Repeat:
    """A loop around some of a kernel's launches. Their bodies, and not their extents, may read `var`."""

    var: ir.Var
    count: int
    launches: range
    span: Span


@dataclass(frozen=True, slots=True, eq=False)
class TileKernel(ir.Named):
    tensors: tuple[ir.Tensor, ...]
    scalars: tuple[ir.Var, ...]
    launches: tuple[TileLaunch, ...]
    repeats: tuple[Repeat, ...] = ()  # in order, and none inside another

    def repeat_of(self, launch: int) -> Repeat | None:
        return next((repeat for repeat in self.repeats if launch in repeat.launches), None)


def in_iteration(node: walk.T, repeat: Repeat, number: int) -> walk.T:
    """A copy with a value for the loop's variable. A statement is its own identity, so none is shared."""

    def copied(item: object) -> object:
        return replace(item) if isinstance(item, ir.Statement) else ex.index(number) if item == repeat.var else None

    return walk.rewrite(node, copied)


def unrolled(kernel: TileKernel) -> TileKernel:
    launches = list(kernel.launches)
    for repeat in reversed(kernel.repeats):
        body = slice(repeat.launches.start, repeat.launches.stop)
        launches[body] = [each for n in range(repeat.count) for each in in_iteration(kernel.launches[body], repeat, n)]
    return replace(kernel, launches=tuple(launches), repeats=()) if kernel.repeats else kernel
