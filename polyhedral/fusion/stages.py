"""A derived launch as one stage of a fused launch: its programs by role, its cores, and its accesses to tensors."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, NamedTuple, TypeAlias

from corelane.dataflow import ir
from corelane.dataflow.analysis import effects
from corelane.dataflow.errors import Span
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir import walk
from corelane.dataflow.ir.sharding import HERE
from corelane.dataflow.ir.stages import InStage, StageId, in_stage
from corelane.dataflow.ir.tile import Repeat, TileLaunch
from corelane.dataflow.passes.dead_code import without_dead_code
from corelane.polyhedral.mapping.costs import Cost
from corelane.polyhedral.model.accesses import BlockProgram, NestAccess

Role: TypeAlias = Literal["fetch", "read", "compute", "write"]
ROLES: tuple[Role, ...] = ("fetch", "read", "compute", "write")
"""The fetcher loads what the fused launch never writes, so it waits for no stage and runs ahead of them all."""

CORE = ir.Var("<row>"), ir.Var("<column>")


class Touch(NamedTuple):
    """An access, in a program whose blocks are the cores."""

    role: Role
    program: BlockProgram
    access: NestAccess


@dataclass(frozen=True, eq=False)
class Stage:
    number: int  # of its launch in the tile program, from 0
    launch: ir.Launch
    bodies: Mapping[Role, ir.Body]
    cost: Cost
    kernel: ir.Kernel  # for its parameters
    repeat: Repeat | None
    span: Span
    top: int = 0  # the row of the fused launch at which its cores start. Its programs count rows from there

    @classmethod
    def of(cls, number: int, launch: ir.Launch, cost: Cost, kernel: ir.Kernel, repeat: Repeat | None) -> Stage:
        own = StageId(number, launch.programs[0].span)
        bodies = {role: in_stage(p.body, own) for role in ROLES for p in launch.programs if p.name.startswith(role)}
        return cls(number, launch, bodies, cost, kernel, repeat, InStage(own.span, own))

    @property
    def grid(self) -> tuple[int, int]:
        return self.launch.grid

    @property
    def cycles(self) -> float:
        return self.cost.cycles

    @property
    def trips(self) -> int:
        return self.repeat.count if self.repeat else 1

    def is_within(self, other: Stage) -> bool:
        """Whether all its cores are among the other's."""
        return self.grid[0] <= other.grid[0] and self.grid[1] <= other.grid[1]

    @cached_property
    def written(self) -> set[ir.Tensor]:
        return walk.written_tensors(self.launch)

    @cached_property
    def tensors(self) -> list[ir.Tensor]:
        return walk.find(tuple(self.bodies.values()), ir.Tensor)

    @cached_property
    def touches(self) -> list[Touch]:
        """They come from the programs as they will run, so they hold for whichever core reads a shared tile."""
        return [touch for role, body in self.bodies.items() for touch in self._touches(role, body)]

    def _touches(self, role: Role, body: ir.Body) -> Iterator[Touch]:
        if not walk.find(body, ir.Tensor):
            return
        body = walk.substitute(body, dict(zip(HERE, CORE, strict=True)))
        if self.repeat:  # in any of its iterations
            body = walk.loop_nest([(self.repeat.var, self.repeat.count)], body, self.span)
        cores = TileLaunch(CORE, tuple(map(ex.index, self.grid)), body)
        program = BlockProgram(cores, self.kernel.scalars, [n for tensor in self.kernel.tensors for n in tensor.shape])
        yield from (Touch(role, program, access) for access in program.accesses)

    def with_fetcher(self, changing: Collection[ir.Tensor]) -> Stage:
        """With the reader's loads of all other tensors in the fetcher, if the reader does nothing but load."""
        body = self.bodies.get("read", ())
        statements = list(walk.statements(body))
        if not all(_filled(s) or isinstance(s, _CONTROL) for s in statements):
            return self
        if not set(changing).isdisjoint(load.memory for load in walk.find(body, ir.Load)):
            return self
        late = {_filled(s) for s in statements if not effects.read([s]).isdisjoint(changing)} - {None}
        early = set(map(_filled, statements)) - late - {None}
        halves: dict[Role, ir.Body] = {"fetch": _filling(body, early), "read": _filling(body, late)}
        return replace(self, bodies={**self.bodies, **halves}) if early else self


_CONTROL = (ir.Assign, ir.If, ir.For, ir.Break, ir.Continue, ir.Check)


def _filled(s: ir.Stmt) -> ir.Ring | None:
    """The ring that a statement helps to load from a tensor."""
    match s:
        case ir.Reserve() | ir.Push():
            return walk.ring_of(s)
        case ir.Copy(ir.Region(ir.Tensor()), ir.Region(ir.Slot(ring=ring)), None):
            return ring
        case ir.SharedLoad(_, ir.Region(ir.Slot(ring=ring))):
            return ring
    return None


def _filling(body: ir.Body, rings: Collection[ir.Ring | None]) -> ir.Body:
    def kept(inner: ir.Body) -> ir.Body:
        return tuple(replace(walk.with_bodies(s, kept)) for s in inner if _filled(s) in (None, *rings))

    return without_dead_code(kept(body)) if rings else ()
