"""What a kernel must satisfy before any target sees it: each role's limits, and the mesh's."""

from __future__ import annotations

from corelane.dataflow import ir
from corelane.dataflow.analysis.accesses import filling
from corelane.dataflow.errors import CapacityError, CompileError, Span
from corelane.dataflow.ir import MAX_CORES, walk
from corelane.dataflow.passes.capacity import check_memory
from corelane.dataflow.passes.dead_code import without_dead_code
from corelane.dataflow.passes.manager import MeshContext, PassContext

_MOVEMENT = (ir.Copy, ir.Await, ir.SemaphoreWait, ir.Signal, ir.Send, ir.Receive, ir.SharedLoad)
_ARITHMETIC = (ir.Map, ir.Matmul, ir.Reduce, ir.Scan)


def check_grid(grid: tuple[int, int], span: Span | None) -> None:
    if grid[0] * grid[1] > MAX_CORES:
        raise CapacityError(
            f"a {grid[0]} x {grid[1]} grid has {grid[0] * grid[1]:,} cores, and the limit is {MAX_CORES:,}",
            span,
            "Let each core loop over several blocks, as distribute() does.",
        )


def check_roles(kernel: ir.Kernel, context: PassContext) -> None:
    for launch in kernel.launches:
        computing = [program for program in launch.programs if program.role == "compute"]
        if len(computing) > 1:
            raise CompileError(f"a core has one compute program, and it is `{computing[0].name}`", computing[1].span)
        for program in launch.programs:
            for statement in walk.statements(program.body):
                _check_statement(program, statement)
            if program.role == "datamovement" and _arithmetic(program.body):
                # A name that is reused for another ring's slot in a loop or branch leaves a copy that nothing reads.
                if found := _arithmetic(without_dead_code(program.body)):
                    raise CompileError(
                        f"the data-movement program `{program.name}` cannot do arithmetic on blocks",
                        found.span,
                        "Do this in the compute program.",
                    )


def _arithmetic(body: ir.Body) -> ir.Stmt | None:
    return next((s for s in walk.statements(body) if isinstance(s, _ARITHMETIC) and not filling(s)), None)


def _check_statement(program: ir.Program, statement: ir.Stmt) -> None:
    if program.role == "compute" and isinstance(statement, _MOVEMENT):
        raise CompileError(
            f"the compute program `{program.name}` cannot start copies or use semaphores",
            statement.span,
            "Do this in a data-movement program, and pass the block through a circular buffer.",
        )
    if isinstance(statement, ir.Map):
        for inner in walk.statements(statement.body):
            if not isinstance(inner, ir.ScalarStmt):
                raise CompileError("a parallel loop works on single elements, and cannot do this", inner.span)


def check_capacity(kernel: ir.Kernel, context: MeshContext) -> None:
    mesh = context.mesh
    for launch in kernel.launches:
        check_grid(launch.grid, kernel.span)
        if launch.grid[0] > mesh.grid[0] or launch.grid[1] > mesh.grid[1]:
            raise CapacityError(
                f"a {launch.grid[0]} x {launch.grid[1]} grid does not fit the {mesh.name} mesh, "
                f"which is {mesh.grid[0]} x {mesh.grid[1]}",
                kernel.span,
            )
        if mesh.max_rings is not None and len(launch.rings) > mesh.max_rings:
            raise CapacityError(
                f"{len(launch.rings)} circular buffers are more than the {mesh.name} mesh's {mesh.max_rings}",
                launch.rings[mesh.max_rings].span,
            )
        check_memory(kernel, launch, mesh)
