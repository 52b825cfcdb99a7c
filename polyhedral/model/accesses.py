"""What a block does to tensors: every access, with its indices and the loops and conditions around it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

from corelane.dataflow import ir
from corelane.dataflow.ir import affine, walk
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir.tile import TileLaunch
from corelane.polyhedral.model.indices import canonical, is_small, variables

Mode: TypeAlias = Literal["read", "write", "atomic"]


@dataclass(frozen=True, eq=False)
class NestLoop:
    """A For, one index of a Map, or a While, which counts its iterations up to a bound that nobody knows."""

    statement: ir.For | ir.Map | ir.While
    var: ir.Var
    start: ir.Expr
    stop: ir.Expr
    step: ir.Expr
    jumps: bool = False  # a Break or Continue may skip part of it

    @property
    def values(self) -> range | None:
        start, stop, step = map(ex.constant, (self.start, self.stop, self.step))
        return None if start is None or stop is None or not step else range(start, stop, step)


@dataclass(frozen=True, eq=False)
class Guard:
    condition: ir.Expr


Nest: TypeAlias = tuple[NestLoop | Guard, ...]


@dataclass(frozen=True, eq=False)
class Access:
    """A box of a tensor. Its expressions are `canonical`, with the definitions of variables written out."""

    statement: ir.Stmt
    node: ir.Region | ir.Load | None  # None for a Store or an Atomic
    tensor: ir.Tensor
    mode: Mode
    origin: tuple[ir.Expr, ...]
    extents: tuple[int, ...]
    nest: Nest
    position: int  # in the text

    @property
    def is_copy(self) -> bool:
        return isinstance(self.node, ir.Region)

    @property
    def loops(self) -> list[NestLoop]:
        return [level for level in self.nest if isinstance(level, NestLoop)]


def control(nest: Nest) -> Iterator[ir.Expr]:
    """The expressions that decide how often the inside of a nest runs."""
    for level in nest:
        yield from (level.start, level.stop, level.step) if isinstance(level, NestLoop) else (level.condition,)


def _count(extent: ir.Expr, sizes: Collection[ir.Expr]) -> ir.Expr:
    """An extent that is never negative, since two of those would multiply to a positive number of blocks."""
    return extent if affine.interval(extent, dict.fromkeys(sizes, (0, 1 << 30)))[0] >= 0 else ex.maximum(extent, 0)


class BlockProgram:
    """The program of one block of a launch, as the analyses see it. `sizes` are the scalars that size tensors."""

    def __init__(self, launch: TileLaunch, scalars: Sequence[ir.Var], sizes: Collection[ir.Expr] = ()) -> None:
        self.launch = launch
        self._assignments = Counter(walk.assigned(launch.body))
        self.scalars = tuple(scalars)
        self.extents = tuple(_count(canonical(extent, {}), sizes) for extent in launch.extents)
        self.accesses: list[Access] = []
        self.statements: list[tuple[ir.Stmt, Nest]] = []  # each without its bodies
        self.definitions: set[ir.Stmt] = set()  # assignments that only name a function of indices and scalars
        self._ranges: dict[ir.Expr, affine.Interval] = {
            var: (0, max(size - 1, 0))
            for var, extent in zip(launch.blocks, self.extents, strict=True)
            if (size := ex.constant(extent)) is not None
        }
        self._visit(launch.body, (), {})

    def is_known(self, node: object, nest: Nest) -> bool:
        """Whether expressions depend on nothing but the block, the scalars and the iterations of these loops."""
        known = {*self.launch.blocks, *self.scalars, *(level.var for level in nest if isinstance(level, NestLoop))}
        return variables(node) <= known and not walk.find(node, ir.Load)

    def is_static(self, access: Access) -> bool:
        """Whether no data decides where or how often an access happens."""
        steady = not any(loop.jumps for loop in access.loops)
        return steady and self.is_known((*access.origin, *control(access.nest)), access.nest)

    def _visit(self, body: ir.Body, nest: Nest, outer: dict[ir.Var, ir.Expr]) -> None:
        defined = dict(outer)

        def written_out(node: ir.Expr) -> ir.Expr:
            if not is_small(node):
                return ir.Var("<data>", node.dtype)
            return canonical(walk.substitute(node, defined), self._ranges)

        def note(s: ir.Stmt, node: ir.Region | ir.Load | None, memory: ir.Memory, mode: Mode, at: Nest) -> None:
            if isinstance(memory, ir.Tensor):
                origin = node.origin if isinstance(node, ir.Region) else (node or s).indices  # type: ignore[union-attr]
                extents = node.extents if isinstance(node, ir.Region) else (1,) * len(origin)
                place = tuple(map(written_out, origin))
                self.accesses.append(Access(s, node, memory, mode, place, extents, at, len(self.accesses)))

        for s in body:
            inner = nest
            if isinstance(s, ir.While):
                iteration = ir.Var(f"<iteration {len(nest)}>")
                inner = (*nest, NestLoop(s, iteration, ex.ZERO, ir.Var("<data>"), ex.ONE, jumps=True))
            for load in walk.find(s, ir.Load, nested=False):
                note(s, load, load.memory, "read", inner)
            match s:
                case ir.If():
                    condition = written_out(s.condition)
                    self._visit(s.then, (*nest, Guard(condition)), defined)
                    self._visit(s.otherwise, (*nest, Guard(ex.op("not", condition))), defined)
                case ir.For():
                    start, stop, step = map(written_out, (s.start, s.stop, s.step))
                    self._enter(s.body, nest, [NestLoop(s, s.var, start, stop, step, walk.escapes(s.body))], defined)
                case ir.Map():
                    sizes = zip(s.indices, s.shape, strict=True)
                    self._enter(s.body, nest, [NestLoop(s, i, ex.ZERO, ex.index(n), ex.ONE) for i, n in sizes], defined)
                case ir.While():
                    self._visit(s.body, inner, defined)
                case ir.Copy():
                    note(s, s.src, s.src.memory, "read", nest)
                    note(s, s.dst, s.dst.memory, "write", nest)
                case ir.Store() | ir.Atomic():
                    note(s, None, s.memory, "write" if isinstance(s, ir.Store) else "atomic", nest)
                case ir.Assign() if self._assignments[s.var] == 1 and not s.var.dtype.is_float and is_small(s.value):
                    value = walk.substitute(s.value, defined)
                    if is_small(value) and self.is_known(value, nest):
                        defined[s.var] = value
                        self.definitions.add(s)
            self.statements.append((walk.head(s), nest))

    def _enter(self, body: ir.Body, nest: Nest, loops: list[NestLoop], defined: dict[ir.Var, ir.Expr]) -> None:
        for loop in loops:
            self._ranges.pop(loop.var, None)
            if values := loop.values:
                self._ranges[loop.var] = min(values[0], values[-1]), max(values[0], values[-1])
        self._visit(body, (*nest, *loops), defined)
