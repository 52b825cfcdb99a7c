"""SPMD lowering, for private memories: from one serial program that every core runs on its shards to its three roles.

That program is a schedule's rounds with their transfers, or the user's own in TileLang-Mesh's dialect. Its channels are
tensors, so a core sends from its writer and receives in its reader, each in the serial order. A send then never keeps
its own core from receiving, and collectives that all cores call in one order cannot deadlock.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from itertools import product

from corelane.dataflow import ir
from corelane.dataflow.analysis.definitions import Definitions
from corelane.dataflow.errors import CompileError
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir import walk
from corelane.dataflow.ir.names import Names
from corelane.dataflow.ir.ports import Port, as_message
from corelane.dataflow.ir.sharding import HERE, Shard, Stacked, shard_of, stacked
from corelane.dataflow.ir.tile import CoreLaunch, Pipelined, TileKernel, TileLaunch
from corelane.dataflow.machine.mesh import Mesh
from corelane.dataflow.passes import scopes
from corelane.polyhedral.lowering.exchanges import Exchanges
from corelane.polyhedral.lowering.roles import split
from corelane.polyhedral.lowering.rounds import Rounds
from corelane.polyhedral.mapping.reuse import MappingPlan, Planner
from corelane.polyhedral.mapping.schedule import Schedule
from corelane.polyhedral.mapping.space import Space
from corelane.polyhedral.model.accesses import BlockProgram
from corelane.polyhedral.model.dependences import Aliases
from corelane.polyhedral.model.rates import Rates
from corelane.polyhedral.model.relations import Solver
from corelane.polyhedral.movement.gathers import without_panels
from corelane.polyhedral.staging.preparation import prepare


class Spmd:
    """For a kernel on all of a mesh's cores. A tensor that is not a Shard is replicated."""

    def __init__(self, kernel: TileKernel, mesh: Mesh, aliases: Aliases, solver: Solver, names: Names) -> None:
        self.tiled, self.mesh, self.grid = kernel, mesh, mesh.grid
        self.aliases, self.solver, self.names = aliases, solver, names
        self.core = ir.Var(names.fresh("core_row")), ir.Var(names.fresh("core_column"))
        self._as_scalars = dict(zip(HERE, self.core, strict=True))
        self.transfers: list[list[str]] = []  # for each launch that was `scheduled`, the account of them

    def written(self, launch: TileLaunch) -> TileLaunch:
        """A core's program, from a launch whose author shared out the work."""
        body = launch.body
        scopes.check_paths(body, self.mesh)
        if isinstance(launch, CoreLaunch):
            body = walk.substitute(body, dict.fromkeys(launch.blocks, ex.flattened(HERE, self.grid)))
        else:  # every core runs every block
            body = walk.loop_nest(zip(launch.blocks[::-1], launch.extents[::-1], strict=True), body, launch.span)
        body = without_panels(_decided(body, self.grid, Definitions(body)))
        return TileLaunch((), (), walk.substitute(body, self._as_scalars), span=launch.span)

    def scheduled(self, launch: TileLaunch, plan: MappingPlan) -> TileLaunch:
        """A core's program, from the plan for a launch of blocks."""
        scopes.check_paths(launch.body, self.mesh)
        schedule, body = plan.schedule, _in_buffers(plan, Rounds(plan, self.names))
        limited = [n for n in (0, 1) if n not in schedule.repeated and schedule.grid[n] < self.grid[n]]
        for n in limited:
            body = (ir.If(ex.lt(HERE[n], schedule.grid[n]), body, span=launch.span),)
        extents, body = tuple(map(ex.index, self.grid)), walk.substitute(body, self._as_scalars)
        cores = BlockProgram(TileLaunch(self.core, extents, body, span=launch.span), self.tiled.scalars)
        exchanges = Exchanges(cores, plan, self.solver, self.names)
        self.transfers.append(exchanges.account)
        return TileLaunch((), (), exchanges.body(), span=launch.span)

    def kernel(self, programs: Iterable[TileLaunch]) -> ir.Kernel:
        launches, scalars = list(map(self._roles, programs)), list(self.tiled.scalars)

        def scalar(name: str) -> ir.Var:
            scalars.append(ir.Var(self.names.fresh(name)))
            return scalars[-1]

        shards = (t if isinstance(t, Shard) else shard_of(t, ir.Placement(), self.grid) for t in self.tiled.tensors)
        tensors = {shard.name: stacked(shard, scalar) for shard in shards}
        finished = tuple(scopes.shallower(self._on_cores(launch, tensors), self.mesh) for launch in launches)
        return ir.Kernel(self.tiled.name, tuple(tensors.values()), tuple(scalars), finished, span=self.tiled.span)

    def _roles(self, program: TileLaunch) -> ir.Launch:
        """To staging and lowering it is a launch of one block, whose scalars say which core it is on."""
        mesh, buffers = self.mesh, walk.find(program.body, ir.Buffer)
        inferred = {b: replace(b, space=None) for b in buffers if b.space in (scopes.LEFT, scopes.RIGHT)}
        program = replace(program, body=walk.substitute(program.body, inferred))
        pooled = ((mesh.memories[0][0], sum(size for _, size in mesh.memories)),)  # which holds what comes later
        machine = Rates(replace(mesh, grid=(1, 1), memories=pooled))
        tensors = (*self.tiled.tensors, *walk.find(program.body, Port))
        alone = replace(self.tiled, tensors=tensors, scalars=(*self.tiled.scalars, *self.core))
        prepared = prepare(alone, program, self.aliases, self.solver, self.names, machine)
        space = Space(prepared, machine, self.solver, self.names, None, exchanges=False)
        return split(Planner(space, insist=False).plan(Schedule((1, 1), (), resident=False)), self.names)

    def _on_cores(self, launch: ir.Launch, tensors: dict[str, Stacked]) -> ir.Launch:
        here: dict[object, ir.Expr] = dict(zip(self.core, HERE, strict=True))

        def change(node: object) -> object:
            match node:
                case ir.Var():
                    return here.get(node)
                case ir.Region(memory=ir.Tensor(name=name)) if name in tensors:
                    return ir.Region(tensors[name], (*HERE, *node.origin), node.shape, tuple(a + 2 for a in node.axes))
                case ir.Load() | ir.Store() | ir.Atomic() if isinstance(node.memory, ir.Tensor):
                    if node.memory.name not in tensors:
                        raise CompileError(
                            "communication cannot depend on computed or received values, nor steer other copies",
                            node.memory.span,
                            "Let only indices, scalars and integer tensors that the kernel does not write decide it.",
                        )
                    return replace(node, memory=tensors[node.memory.name], indices=(*HERE, *node.indices))
            return as_message(node)

        programs = tuple(replace(program, body=walk.rewrite(program.body, change)) for program in launch.programs)
        pipes = walk.find([program.body for program in programs], ir.Pipe)
        return replace(launch, grid=self.grid, programs=programs, pipes=tuple(pipes))


def _in_buffers(plan: MappingPlan, rounds: Rounds) -> ir.Body:
    """The rounds as a tile program again, since transfers will change which copies need slots."""
    rings = plan.rings | {ring: plan.rings[prefetch.ring] for ring, prefetch in rounds.prefetches.items()}
    stems = {ring: ring.name.removesuffix("_shared").removesuffix("_tile") for ring in rings.values()}
    buffers = {
        ring: ir.Buffer(rounds.names.fresh(f"{stem}_tile"), ring.dtype, ring.shape, ring.space, span=ring.span)
        for ring, stem in stems.items()
    }
    stages = {loop.var: loop.stages for loop in walk.find(plan.space.block.launch.body, Pipelined)}

    def change(node: object) -> object:
        match node:
            case ir.Slot():
                return buffers[rings[node.ring]]
            case ir.Region(memory=Port()):
                peer = plan.part_at(node.origin[0])
                return replace(node, origin=(peer.row, peer.column, *node.origin[2:]))
            case ir.For() if node.var in stages:
                bounds = node.start, node.stop, node.step
                return Pipelined(node.var, *bounds, node.body, stages=stages[node.var], span=node.span)
        return None

    def kept(body: ir.Body) -> ir.Body:
        return tuple(walk.with_bodies(s, kept) for s in body if not isinstance(s, ir.Reserve | ir.Pop))

    return walk.rewrite(kept(rounds.body), change)


def _decided(body: ir.Body, grid: tuple[int, int], definitions: Definitions) -> ir.Body:
    """Without the branches that every core takes alike, such as those that ask whether a core is in its own row."""
    result: list[ir.Stmt] = []
    for s in body:
        if not isinstance(s, ir.Map):
            s = walk.with_bodies(s, lambda inner: _decided(inner, grid, definitions))
        if isinstance(s, ir.If) and not walk.find(condition := definitions.expanded(s.condition), (ir.Var, ir.Load)):
            cores = product(*(map(ex.index, range(size)) for size in grid))
            answers = {walk.substitute(condition, dict(zip(HERE, at, strict=True))) for at in cores}
            if answers in ({ex.TRUE}, {ex.FALSE}):
                result += s.then if ex.TRUE in answers else s.otherwise
                continue
        result.append(s)
    return tuple(result)
