"""Tile programs that every core of a mesh runs on its own shards: the mesh's size, MeshTensor and T.Tiles."""

from __future__ import annotations

import enum
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

from corelane.dataflow import ir
from corelane.dataflow.errors import BoundsError, CompileError
from corelane.dataflow.frontend import placements
from corelane.dataflow.frontend.engine.builder import caller_span, tracing
from corelane.dataflow.frontend.engine.values import describe, from_index
from corelane.dataflow.frontend.explicit.functions import as_grid
from corelane.dataflow.frontend.tile import indices, loops
from corelane.dataflow.frontend.tile.arrays import Array, Region
from corelane.dataflow.frontend.tile.signature import TensorType, tensor_type
from corelane.dataflow.frontend.tile.tracing import TileBuilder, program
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir import walk
from corelane.dataflow.ir.sharding import HERE, OpenSharding, Shard, open_shard_of, shard_of

DEFAULT_GRID = (4, 4)
_wanted: ContextVar[tuple[int, int] | None] = ContextVar("grid", default=None)


@contextmanager
def traced_for(grid: tuple[int, int]) -> Iterator[None]:
    token = _wanted.set(grid)
    try:
        yield
    finally:
        _wanted.reset(token)


def grid() -> tuple[int, int]:
    """The mesh's rows and columns. A program that asks holds only for those, and is traced again for others."""
    builder = tracing()
    if not isinstance(builder, TileBuilder):
        return _wanted.get() or DEFAULT_GRID
    if builder.grid is None:
        builder.grid, builder.guessed = _wanted.get() or DEFAULT_GRID, _wanted.get() is None
    return builder.grid


def mesh_nrows() -> int:
    return grid()[0]


def mesh_ncols() -> int:
    return grid()[1]


def mesh_ncores() -> int:
    return loops.EveryCore(mesh_nrows() * mesh_ncols())


class MeshReplicationType(enum.Enum):
    NONE, ROW, COLUMN, ALL = range(4)


def MeshShardingPolicy(
    x: int | None = None,
    y: int | None = None,
    replicate: MeshReplicationType = MeshReplicationType.NONE,
    cross_mesh_dim: int | None = None,
) -> ir.Placement:
    """The older spelling of a placement: axis `y` goes over the mesh's rows, and `x` over its columns."""
    if not isinstance(replicate, MeshReplicationType):
        raise CompileError(f"`replicate` is a member of T.MeshReplicationType, not {replicate!r}", caller_span())
    contradictions = {"NONE": (), "ROW": (x,), "COLUMN": (y,), "ALL": (x, y, cross_mesh_dim)}[replicate.name]
    if any(dim is not None for dim in (*contradictions, *(() if cross_mesh_dim is None else (x, y)))):
        raise CompileError("this policy uses one axis of the mesh in two ways", caller_span())
    if cross_mesh_dim is not None:
        return placements.mesh_as_line(cross_mesh_dim)
    if y is None:
        return placements.replicated() if x is None else placements.col_shard(x)
    return placements.row_shard(y) if x is None else placements.full_shard(y, x)


class MeshArray(Array):
    """A core's shard of a tensor. Its indices and `shape` are the shard's."""

    def __init__(self, shard: Shard, like: Array) -> None:
        self._sharding, self._whole = shard.sharding, like.sizes
        sizes = shard.shape
        if isinstance(self._sharding, OpenSharding):
            sizes = tuple(self._sharding.local_size(axis, size) for axis, size in enumerate(like.sizes))
        super().__init__(shard, sizes, like.dtype, "global")
        self.global_shape, self.local_shape = like.shape, self.shape

    def get_local_extent(self, core: Any = None) -> tuple[Any, ...]:
        """How much of `local_shape` holds elements, on this core or the one given."""
        at = HERE if core is None else core_of(core)
        if isinstance(sharding := self._sharding, OpenSharding):
            return tuple(from_index(sharding.extent_of(axis, size, at)) for axis, size in enumerate(self._whole))
        return tuple(from_index(sharding.extent(axis, at)) for axis in range(self.ndim))


def core_of(core: Any) -> tuple[ir.Expr, ir.Expr]:
    """A core given as (row, column) or by its number."""
    parts = core if isinstance(core, tuple | list) else divmod(core, mesh_ncols())
    if len(parts) != 2:
        raise CompileError(f"a core is (row, column) or a number, not {len(parts)} coordinates")
    at, size = (indices.index(parts[0]), indices.index(parts[1])), grid()
    inside = ex.inside(at, size)
    message = f"core ({{}}, {{}}) is outside the {size[0]} x {size[1]} mesh"
    if inside == ex.FALSE and None not in (known := [ex.constant(part) for part in at]):
        raise BoundsError(message.format(*known))
    if inside != ex.TRUE:
        program().emit(ir.Check(inside, "bounds", message, at))
    return at


@dataclass(frozen=True)
class MeshTensorType(TensorType):
    placement: ir.Placement
    grid: tuple[int, int] | None

    def seen_as(self, whole: Array) -> Array:
        builder = program()
        builder.grid = builder.grid or self.grid
        if self.grid not in (None, grid()):
            raise CompileError(f"`{whole.name}` is for a mesh of {self.grid}, and this program's is {grid()}")
        assert isinstance(whole.memory, ir.Tensor)
        if walk.find(whole.sizes, ir.Var):
            return MeshArray(open_shard_of(whole.memory, self.placement, grid(), builder.signature.scalar), whole)
        return MeshArray(shard_of(whole.memory, self.placement, grid()), whole)


def MeshTensor(
    shape: object,
    placement: object = None,
    device_mesh_config: object = None,
    dtype: object = "float32",
    layout: object = None,
    *,
    sharding_policy: object = None,
    hierarchical_dims: object = None,
    hierarchical_strides: object = None,
    hierarchical_groups: object = None,
) -> MeshTensorType:
    """Annotates a tensor of this whole shape. A layout only orders the bytes inside a shard, and changes no value."""
    if device_mesh_config is not None and not isinstance(device_mesh_config, tuple | list):
        device_mesh_config, dtype = None, device_mesh_config
    chosen = placement or sharding_policy
    if not isinstance(chosen, ir.Placement) or (placement and sharding_policy):
        raise CompileError(f"a MeshTensor takes one placement from T.placement, not {describe(chosen)}", caller_span())
    whole, fixed = tensor_type(shape, dtype), None if device_mesh_config is None else as_grid(device_mesh_config)
    return MeshTensorType(whole.dtype, whole.shape, whole.strides, chosen, fixed)


def Tiles(domain: Any, parallel: bool = False) -> loops.Parallel:
    """`T.Parallel` over a shape or a buffer, whatever `parallel` says."""
    shape = domain.shape if isinstance(domain, Array | Region) else domain
    return loops.Parallel(*shape if isinstance(shape, tuple | list) else (shape,))


def make_tileview(buffer: Any, tile_shape: Any, index_map: Any) -> tuple[Any, Any]:
    """How the vector unit should walk a buffer. It is checked, and changes no value."""
    shape = buffer.shape
    if len(tile_shape) != len(index_map) or not all(-len(shape) <= axis < len(shape) for axis in index_map):
        raise CompileError(f"a tile of {tuple(tile_shape)} on axes {tuple(index_map)} does not suit {shape}")
    return tile_shape, index_map


def annotate_tileview(views: dict[Any, tuple[Any, Any]]) -> None:
    for buffer, (tile_shape, index_map) in views.items():
        make_tileview(buffer, tile_shape, index_map)
