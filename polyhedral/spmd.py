"""SPMD lowering: from one serial program that every core runs on its shards to its reader, compute and writer.

To the rest of this stage it is a launch of one block, whose scalars say which core it is on and whose channels are
tensors. So a core sends from its writer and receives in its reader, each in the serial order. A send then never keeps
its own core from receiving, and collectives that all cores call in one order cannot deadlock.
"""

from __future__ import annotations

from collections.abc import Callable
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
from corelane.dataflow.ir.tile import CoreLaunch, TileKernel, TileLaunch
from corelane.dataflow.machine.mesh import Mesh
from corelane.dataflow.passes import scopes
from corelane.polyhedral.derivation import names_in
from corelane.polyhedral.mapping.choices import Mapping
from corelane.polyhedral.movement.gathers import without_panels

Derive = Callable[[TileKernel, Mesh, Mapping], ir.Kernel]


def lower(kernel: TileKernel, grid: tuple[int, int], mesh: Mesh, derive: Derive) -> ir.Kernel:
    """A tensor that is not a Shard is replicated."""
    names = names_in(kernel)
    core = ir.Var(names.fresh("core_row")), ir.Var(names.fresh("core_column"))
    launches = tuple(_one_block(launch, grid, core, mesh, names) for launch in kernel.launches)
    ports = walk.find(launches, Port)
    alone = replace(kernel, tensors=(*kernel.tensors, *ports), scalars=(*kernel.scalars, *core), launches=launches)
    pooled = ((mesh.memories[0][0], sum(size for _, size in mesh.memories)),)  # which memory holds what comes later
    derived = derive(
        alone,
        replace(mesh, grid=(1, 1), memories=pooled),
        Mapping(grid=(1, 1), resident=False, split=False, exchange=False),
    )

    scalars = list(kernel.scalars)

    def scalar(name: str) -> ir.Var:
        scalars.append(ir.Var(names.fresh(name)))
        return scalars[-1]

    tensors = {
        tensor.name: stacked(tensor if isinstance(tensor, Shard) else shard_of(tensor, ir.Placement(), grid), scalar)
        for tensor in kernel.tensors
    }
    finished = tuple(scopes.shallower(_on_cores(launch, grid, core, tensors), mesh) for launch in derived.launches)
    return ir.Kernel(kernel.name, tuple(tensors.values()), tuple(scalars), finished, span=kernel.span)


def _one_block(
    launch: TileLaunch, grid: tuple[int, int], core: tuple[ir.Var, ir.Var], mesh: Mesh, names: Names
) -> TileLaunch:
    body = launch.body
    scopes.check_paths(body, mesh)
    if isinstance(launch, CoreLaunch):
        body = walk.substitute(body, dict.fromkeys(launch.blocks, ex.add(ex.mul(HERE[0], grid[1]), HERE[1])))
    else:  # every core runs every block
        body = walk.loop_nest(zip(launch.blocks[::-1], launch.extents[::-1], strict=True), body, launch.span)
    body = without_panels(_decided(body, grid, Definitions(body)))
    inferred = {b: replace(b, space=None) for b in walk.find(body, ir.Buffer) if b.space in (scopes.LEFT, scopes.RIGHT)}
    body = walk.substitute(body, {**inferred, **dict(zip(HERE, core, strict=True))})
    return TileLaunch((ir.Var(names.fresh("block")),), (ex.ONE,), body, span=launch.span)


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


def _on_cores(
    launch: ir.Launch, grid: tuple[int, int], core: tuple[ir.Var, ir.Var], tensors: dict[str, Stacked]
) -> ir.Launch:
    here: dict[object, ir.Expr] = dict(zip(core, HERE, strict=True))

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
    return replace(launch, grid=grid, programs=programs, pipes=tuple(pipes))
