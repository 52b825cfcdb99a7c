"""Compiling a tile program for cores with private memories, with isl's answers behind the disk cache."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from corelane.dataflow import ir
from corelane.dataflow.errors import ArgumentError, CompileError, warn
from corelane.dataflow.frontend.engine.builder import caller_span
from corelane.dataflow.frontend.tile import meshes
from corelane.dataflow.frontend.tile.program import PrimFunc
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir import walk
from corelane.dataflow.ir.ports import Port
from corelane.dataflow.ir.sharding import Shard
from corelane.dataflow.ir.tile import CoreLaunch, TileKernel
from corelane.dataflow.machine.mesh import Mesh, find_mesh
from corelane.dataflow.passes.legality import check_grid
from corelane.polyhedral.derivation import identity, lower_spmd
from corelane.runtime import cache
from corelane.runtime.driver import derivations
from corelane.runtime.driver.session import Settings
from corelane.runtime.memory.tensors import TensorLayout


@dataclass(frozen=True)
class Placed:
    """In place of a mapping: the tensors' placements, with the `mapping` if there is one."""

    placements: Mapping[str, ir.Placement] = field(default_factory=dict)
    mapping: Any = None

    def __post_init__(self) -> None:
        given = self.placements
        if not isinstance(given, Mapping) or not all(isinstance(each, ir.Placement) for each in given.values()):
            raise ArgumentError("`placements` maps tensors' names to values from T.placement", caller_span())


def sunmmio_mesh(target: str) -> Mesh | None:
    """The mesh, if a target names Sunmmio's chip: as "sunmmio", or by LLVM's flags, which may give its size."""
    if not re.search(r"^sunmmio\b|-mcpu=sunmmio", target.strip().lower()):
        return None
    mesh = find_mesh("sunmmio")
    sizes = (re.search(rf"device_mesh_n{axis}_(\d+)", target) for axis in ("row", "col"))
    rows, columns = (int(size[1]) if size else default for size, default in zip(sizes, mesh.grid, strict=True))
    if min(rows, columns) < 1:
        raise ArgumentError(f"a mesh cannot be {rows} x {columns}", caller_span())
    check_grid((rows, columns), caller_span())
    return replace(mesh, grid=(rows, columns))


def wanted_grid(settings: Settings) -> tuple[int, int]:
    settings = settings.resolved()
    return settings.mesh_for(None).grid if settings.mesh else meshes.DEFAULT_GRID


def fitted(program: PrimFunc, settings: Settings) -> PrimFunc:
    """The program, traced again if it asked for the mesh's size and was told another."""
    if program.grid is None or program.grid == (grid := wanted_grid(settings)) or program.again is None:
        return program
    with meshes.traced_for(grid):
        return program.again()


def serves_all_sizes(program: PrimFunc) -> bool:
    """Whether its only dynamic sizes are those of MeshTensors, whose cores' work was shared out by hand."""
    plain = [(tensor.shape, tensor.strides) for tensor in program.kernel.tensors if not isinstance(tensor, Shard)]
    return len(plain) < len(program.kernel.tensors) and not walk.find(plain, ir.Var)


def with_sizes(program: PrimFunc, sizes: Mapping[ir.Var, int], layouts: Mapping[str, TensorLayout]) -> PrimFunc:
    """The program for one call's tensors. It keeps the scalars that a launcher does not read from those."""
    kernel = program.kernel
    known: dict[object, object] = {var: ex.const(value, var.dtype) for var, value in sizes.items()}
    for tensor in kernel.tensors:
        if tensor.name in layouts and not isinstance(tensor, Shard):
            shape, strides = (tuple(map(ex.index, values)) for values in layouts[tensor.name][1:3])
            known[tensor] = replace(tensor, shape=shape, strides=strides)
    read = walk.find(
        [(tensor.shape, tensor.strides) for tensor in kernel.tensors if not isinstance(tensor, Shard)], ir.Var
    )
    tensors, launches = walk.substitute((kernel.tensors, kernel.launches), known)
    scalars = tuple(var for var in kernel.scalars if var not in read)
    return replace(program, kernel=replace(kernel, tensors=tensors, scalars=scalars, launches=launches))


def _is_per_core(kernel: TileKernel) -> bool:
    return any(isinstance(tensor, Shard) for tensor in kernel.tensors) or bool(walk.find(kernel.launches, Port))


def is_private(program: PrimFunc, mesh: Mesh, mapping: object) -> bool:
    return mesh.private_dram or isinstance(mapping, Placed) or program.grid is not None


def derive(
    program: PrimFunc, settings: Settings, mapping: Any, aliased: frozenset[str]
) -> tuple[ir.Kernel, Mesh, Mapping[str, str]]:
    kernel, grid = program.kernel, program.grid or wanted_grid(settings)
    mesh = settings.mesh_for(grid)
    if _is_per_core(kernel) or any(isinstance(launch, CoreLaunch) for launch in kernel.launches):
        if mapping is not None:
            raise CompileError(
                "this program says what each core does, so it takes no `mapping` or `placements`", kernel.span
            )
        with derivations.remembered(cache.key("derivation", identity(kernel))) as memo:
            return lower_spmd(kernel, replace(mesh, grid=grid), aliased, memo), mesh, {}
    placed = mapping if isinstance(mapping, Placed) else Placed({}, mapping)
    if placed.mapping == "serial":
        raise CompileError(
            'one core cannot reach all the private memories, so `mapping` cannot be "serial"', kernel.span
        )
    derivation = derivations.derive(
        kernel, replace(mesh, grid=grid), placed.mapping, aliased=aliased, placements=placed.placements
    )
    for warning in () if aliased else derivation.warnings:
        warn(warning, kernel.span)
    return derivation.kernel, mesh, derivation.sources
