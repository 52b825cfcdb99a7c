"""The access functions of a block: every access to a tensor, with its indices and the loops and guards around it."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from corelane.dataflow import ir
from corelane.dataflow.analysis.accesses import accesses
from corelane.dataflow.analysis.definitions import Definitions
from corelane.dataflow.analysis.dependence import controls
from corelane.dataflow.analysis.facts import LARGEST_SIZE, Facts
from corelane.dataflow.analysis.ranges import Values
from corelane.dataflow.analysis.simplify import simplify
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir import walk
from corelane.dataflow.ir.tile import TileLaunch
from corelane.polyhedral.model.indices import canonical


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
class NestAccess:
    """A box of a tensor. Its expressions are `canonical`, with the definitions of variables written out."""

    statement: ir.Stmt
    node: ir.Region | ir.Load | None  # None for a Store or an Atomic
    tensor: ir.Tensor
    mode: walk.Mode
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


class BlockProgram:
    """The program of one block of a launch, as the analyses see it. `sizes` are the scalars that size tensors."""

    def __init__(self, launch: TileLaunch, scalars: Sequence[ir.Var], sizes: Collection[ir.Expr] = ()) -> None:
        self.launch = launch
        self.scalars = tuple(scalars)
        self._defined = Definitions(launch.body)
        lengths = [size for size in sizes if isinstance(size, ir.Var)]
        self._facts = facts = Facts(dict.fromkeys(lengths, (0, LARGEST_SIZE)), self._defined.mutable)
        self._counts = Facts(dict.fromkeys(lengths, (0, 1 << 30)))  # no product of these overflows
        # No extent is negative, since two of those would multiply to a positive number of blocks.
        extents = (canonical(extent, facts) for extent in launch.extents)
        self.extents = tuple(n if self.is_count(n) else ex.maximum(n, 0) for n in extents)
        for var, extent in zip(launch.blocks, self.extents, strict=True):
            facts.assume(var, Values(0, max(min(facts.interval(extent)[1], LARGEST_SIZE) - 1, 0)))
        self.accesses: list[NestAccess] = []
        self.statements: list[tuple[ir.Stmt, Nest]] = []  # each without its bodies
        self.definitions: set[ir.Stmt] = set()  # assignments that only name a function of indices and scalars
        self.overrun: set[ir.Memory] = set()  # the slots with an index that cannot be proved to stay inside them
        self._formulas: dict[ir.Var, ir.Expr] = {}
        self._visit(launch.body, ())

    def is_count(self, node: ir.Expr) -> bool:
        """Whether an expression of the scalars is never negative."""
        return self._counts.interval(node)[0] >= 0

    def loop(self, s: ir.For) -> NestLoop:
        start, stop, step = map(self.simplified, controls(s))
        return NestLoop(s, s.var, start, stop, step, walk.escapes(s.body))

    def is_known(self, node: object, nest: Nest) -> bool:
        """Whether expressions depend on nothing but the block, the scalars and the iterations of these loops."""
        known = {*self.launch.blocks, *self.scalars, *(level.var for level in nest if isinstance(level, NestLoop))}
        return walk.variables(node) <= known and not walk.find(node, ir.Load)

    def is_static(self, access: NestAccess) -> bool:
        """Whether no data decides where or how often an access happens."""
        steady = not any(loop.jumps for loop in access.loops)
        return steady and self.is_known((*access.origin, *control(access.nest)), access.nest)

    def simplified(self, node: ir.Expr) -> ir.Expr:
        """In the form that accesses have."""
        if not self._defined.is_small(node):
            return ir.Var("<data>", node.dtype)
        return simplify(canonical(walk.substitute(node, self._formulas), self._facts), self._facts)

    def _levels(self, s: ir.Stmt, side: int) -> Nest:
        """What a branch or a counted loop adds to the nest of one of its bodies."""
        match s:
            case ir.If():
                condition = self.simplified(s.condition)
                return (Guard(ex.op("not", condition) if side else condition),)
            case ir.For():
                return (self.loop(s),)
            case ir.Map():
                return tuple(NestLoop(s, i, ex.ZERO, ex.index(s.shape[n]), ex.ONE) for n, i in enumerate(s.indices))
        return ()

    def _visit(self, body: ir.Body, nest: Nest) -> None:
        for s in body:
            inner = nest
            if isinstance(s, ir.While):
                iteration = ir.Var(f"<iteration {len(nest)}>")
                inner = (*nest, NestLoop(s, iteration, ex.ZERO, ir.Var("<data>"), ex.ONE, jumps=True))
            for memory, mode, origin, extents, node in accesses(s):
                if isinstance(memory, ir.Tensor):
                    place = tuple(map(self.simplified, origin))
                    part = None if isinstance(node, ir.Statement) else node
                    self.accesses.append(NestAccess(s, part, memory, mode, place, extents, inner, len(self.accesses)))
                elif isinstance(memory, ir.Slot) and self._facts.inside(origin, memory.shape, extents) != ex.TRUE:
                    self.overrun.add(memory)
            for side, each in enumerate(walk.bodies(s)):
                levels = self._levels(s, side)
                with self._facts.scope():
                    if not isinstance(s, ir.If):  # an access may be staged outside the branch that it is in
                        self._facts.enter(s)
                    self._visit(each, inner + levels)
            if isinstance(s, ir.Assign) and s.var in self._defined.formulas and not s.var.dtype.is_float:
                if self.is_known(value := walk.substitute(s.value, self._formulas), nest):
                    self._formulas[s.var] = value
                    self.definitions.add(s)
            self.statements.append((walk.head(s), nest))
