"""Meshes with private memories: who may touch a tensor, and which local memory each buffer lives in.

On a Sunmmio core a matmul's left operand lies in ASRAM and its right one in WSRAM. Those two are filled by plain
copies and read by the matrix unit alone. All else happens in RSRAM.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Literal, TypeAlias

from corelane.dataflow import ir
from corelane.dataflow.analysis.accesses import accesses
from corelane.dataflow.errors import CompileError
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir import walk
from corelane.dataflow.ir.sharding import HERE, Stacked, is_local
from corelane.dataflow.machine.mesh import Mesh
from corelane.dataflow.passes.manager import MeshContext

LEFT, RIGHT, GENERAL = "asram", "wsram", "rsram"
Storage: TypeAlias = ir.Buffer | ir.Ring
Use: TypeAlias = Literal["asram", "wsram", "read", "copied", "cast", "computed"]
_FAULTS = {
    LEFT: "be a matmul's left operand, which comes from ASRAM",
    RIGHT: "be a matmul's right operand, which comes from WSRAM",
    "read": "be copied or read: only the matrix unit reads there",
    "computed": "be computed there: only copies write there",
}


def has_operand_memories(mesh: Mesh) -> bool:
    return {LEFT, RIGHT, GENERAL} <= dict(mesh.memories).keys()


def check_ownership(kernel: ir.Kernel, context: MeshContext) -> None:
    """Every access to a placed tensor names this core's shard, except a mover's to one in local memory.

    With private main memory there is no exception, and every tensor is placed.
    """
    mesh = context.mesh
    if not mesh.private_dram and not any(tensor.placement for tensor in kernel.tensors):
        return
    for launch in kernel.launches:
        for program, statement in ((p, s) for p in launch.programs for s in walk.statements(p.body)):
            for tensor, _, origin, *_ in accesses(statement):
                if not isinstance(tensor, ir.Tensor):
                    continue
                if isinstance(tensor, Stacked) and tensor.sharding.grid != launch.grid:
                    raise CompileError(f"`{tensor.name}` is placed on another grid than this launch's", statement.span)
                foreign = origin[:2] != HERE or isinstance(statement, ir.SharedLoad)
                if is_local(tensor) and foreign and program.role == "compute":
                    message = f"the compute program reaches only its own shard of `{tensor.name}`"
                    raise CompileError(message, statement.span, "Let a data-movement program copy another core's.")
                if tensor.placement and foreign and (mesh.private_dram or not is_local(tensor)):
                    raise CompileError(
                        f"a core reaches only its own shard of `{tensor.name}`",
                        statement.span,
                        "Let the owner load the block and pass it on, as Group.broadcast() does.",
                    )
                if not tensor.placement and mesh.private_dram:
                    raise CompileError(
                        f"each core of the {mesh.name} mesh has its own DRAM, so `{tensor.name}` needs a placement",
                        statement.span,
                        "Annotate the parameter with Tensor(placement=...). See docs/sunmmio.md.",
                    )


def _uses(statements: Iterable[ir.Stmt]) -> Iterator[tuple[Storage, Use, ir.Stmt]]:
    for s in statements:
        reads = walk.reads(s)
        found: list[tuple[ir.Memory, Use]] = []
        if isinstance(s, ir.Matmul):
            found += [(s.a.memory, "asram"), (s.b.memory, "wsram")]
            reads = [load.memory for load in walk.find(s, ir.Load)]
        found += [(memory, "read") for memory in reads]
        found += [(memory, _writing(s)) for memory in walk.writes(s)]
        yield from ((walk.storage(memory), use, s) for memory, use in found if not isinstance(memory, ir.Tensor))


def _writing(s: ir.Stmt) -> Use:
    value = s.value if isinstance(s, ir.Store) else None
    value = value.args[0] if isinstance(value, ir.Op) and value.name == "under_scale" else value
    if isinstance(s, ir.Copy | ir.Receive | ir.SharedLoad) or isinstance(value, ir.Load):
        return "copied"
    return "cast" if isinstance(value, ir.Cast) and isinstance(value.value, ir.Load) else "computed"


def check_scopes(kernel: ir.Kernel, context: MeshContext) -> None:
    check_paths((s for launch in kernel.launches for p in launch.programs for s in p.body), context.mesh)


def check_paths(body: Iterable[ir.Stmt], mesh: Mesh) -> None:
    """Refuse the paths that the memories named by the user do not have. A cast is not one: it is staged."""
    for storage, use, statement in _uses(walk.statements(body)) if has_operand_memories(mesh) else ():
        if storage.space in (LEFT, RIGHT) and use in _FAULTS and use != storage.space:
            raise CompileError(
                f"`{storage.name}` is in {storage.space.upper()}, so it cannot {_FAULTS[use]}",
                statement.span,
                "Leave its scope out, and the compiler chooses one and stages copies through RSRAM.",
            )


def assign_scopes(kernel: ir.Kernel, context: MeshContext) -> ir.Kernel:
    """Put each buffer where its uses allow. An operand that has to be in RSRAM is copied over before its matmul."""
    if not has_operand_memories(context.mesh):
        return kernel
    return replace(kernel, launches=tuple(map(_assigned, kernel.launches)))


def _assigned(launch: ir.Launch) -> ir.Launch:
    uses: dict[Storage, set[Use]] = defaultdict(set, {ring: set() for ring in launch.rings})
    for storage, use, _ in _uses(walk.launch_statements(launch)):
        uses[storage].add(use)

    def space(storage: Storage) -> str:
        if storage.space not in (None, LEFT, RIGHT):
            return str(storage.space)
        return next((side for side in (LEFT, RIGHT) if uses[storage] - {"copied"} == {side}), GENERAL)

    launch = with_storage(launch, {storage: replace(storage, space=space(storage)) for storage in uses})
    stages: dict[object, ir.Buffer] = {}
    programs = tuple(replace(program, body=_staged(program.body, stages)) for program in launch.programs)
    return replace(launch, programs=programs)


def with_storage(launch: ir.Launch, changed: dict[Storage, Storage]) -> ir.Launch:
    moved: dict[object, object] = dict(changed.items())
    for slot in walk.find([program.body for program in launch.programs], ir.Slot):
        moved[slot] = replace(slot, ring=changed.get(slot.ring, slot.ring))  # type: ignore[arg-type]
    programs = tuple(replace(program, body=walk.substitute(program.body, moved)) for program in launch.programs)
    return replace(launch, programs=programs, rings=walk.substitute(launch.rings, moved))


def _staged(body: ir.Body, stages: dict[object, ir.Buffer]) -> ir.Body:
    result: list[ir.Stmt] = []
    for s in body:
        operands = []
        for region, side in ((s.a, LEFT), (s.b, RIGHT)) if isinstance(s, ir.Matmul) else ():
            if isinstance(region.memory, ir.Tensor) or walk.storage(region.memory).space != side:
                # A staged operand is dead after its matmul, so all those of one kind share a buffer.
                name = f"{region.memory.name}.{side}{len(stages)}"
                fresh = ir.Buffer(name, region.dtype, region.shape, side, span=s.span)
                stage = stages.setdefault((side, region.dtype, region.shape), fresh)
                at = tuple(ir.Var(f"{stage.name}.{axis}") for axis in "ij")
                store = ir.Store(stage, at, ir.Load(region.memory, ex.element(region, at)), span=s.span)
                result.append(ir.Map(at, region.shape, (store,), span=s.span))
                region = ex.whole(stage)
            operands.append(region)
        if isinstance(s, ir.Matmul):
            result.append(replace(s, a=operands[0], b=operands[1]))
        else:
            result.append(walk.with_bodies(s, lambda inner: _staged(inner, stages)))
    return tuple(result)


def shallower(launch: ir.Launch, mesh: Mesh) -> ir.Launch:
    """For programs that any depth suits: rings cut down until each memory holds its buffers, or none can be."""
    placed = _assigned(launch) if has_operand_memories(mesh) else launch
    capacities = dict(mesh.memories)

    def space(storage: Storage) -> str:
        return storage.space if storage.space in capacities else mesh.memories[0][0]

    used = Counter[str]()
    storages: list[Storage] = [*placed.rings, *walk.find([program.body for program in placed.programs], ir.Buffer)]
    for storage in storages:
        used[space(storage)] += storage.nbytes
    spaces = dict(zip(launch.rings, map(space, placed.rings), strict=True))
    depths = {ring: ring.depth for ring in launch.rings}
    while deep := [ring for ring, at in spaces.items() if depths[ring] > 1 and used[at] > capacities[at]]:
        ring = max(deep, key=lambda ring: (depths[ring], ring.slot_bytes))
        depths[ring] -= 1
        used[spaces[ring]] -= ring.slot_bytes
    return with_storage(launch, {ring: replace(ring, depth=depth) for ring, depth in depths.items()})
