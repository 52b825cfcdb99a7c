"""How a tensor is cut into one shard for each core, and the form in which programs see the shards."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import product

from corelane.dataflow import ir
from corelane.dataflow.errors import ArgumentError
from corelane.dataflow.ir import expressions as ex

Core = tuple[int, int]
HERE = (ir.CoreIndex(0), ir.CoreIndex(1))


@dataclass(frozen=True, slots=True)
class LocalPlacement(ir.Placement):
    """Each shard lies in its core's local memory. The core computes on it in place, and other cores may copy it."""


@dataclass(frozen=True)
class Sharding:
    """Shards have one shape, rounded up. Those at the end of an axis may hold fewer elements, or none, and padding."""

    shape: tuple[int, ...]
    placement: ir.Placement
    grid: tuple[int, int]

    def __post_init__(self) -> None:
        for axis in self.axes:
            if axis is not None and not 0 <= axis < len(self.shape):
                raise ArgumentError(f"a tensor of shape {self.shape} has no axis {axis} to split")
        if not self.shape or 0 in self.shape:
            raise ArgumentError(f"a tensor of shape {self.shape} has nothing to place on cores")

    def __str__(self) -> str:
        return f"{self.shape} as {spelled(self.placement)} on {self.grid[0]} x {self.grid[1]}"

    @property
    def axes(self) -> tuple[int | None, int | None]:
        return self.placement.rows, self.placement.columns

    @property
    def is_local(self) -> bool:
        return isinstance(self.placement, LocalPlacement)

    def sized(self, shape: Sequence[int]) -> Sharding:
        """As it is at a launch that passes a tensor of this shape."""
        return self

    def splits(self, mesh_axis: int) -> bool:
        """Whether cores that differ along this axis of the grid hold different elements."""
        return self.axes[mesh_axis] is not None and self.grid[mesh_axis] > 1

    @cached_property
    def local_shape(self) -> tuple[int, ...]:
        return tuple(-(-size // self._parts(axis)) for axis, size in enumerate(self.shape))

    def _parts(self, axis: int) -> int:
        return math.prod(n for n, split in zip(self.grid, self.axes, strict=True) if split == axis)

    def step(self, mesh_axis: int) -> int:
        """How far a shard starts after the one before it along this axis of the grid."""
        axis = self.axes[mesh_axis]
        if axis is None or self.grid[mesh_axis] == 1:
            return 0
        if mesh_axis == 0 and self.placement.line:
            return self.local_shape[axis] * self.grid[1]
        return -(-self.shape[axis] // self.grid[0]) if mesh_axis == 0 else self.local_shape[axis]

    def bounds(self, axis: int, core: Sequence[int | ir.Expr] = HERE) -> tuple[ir.Expr, ir.Expr]:
        """Where a core's elements start and stop along an axis. If it has none, they may stop before they start."""
        start, stop = ex.index(0), ex.index(self.shape[axis])
        for mesh_axis in (0, 1):
            if self.axes[mesh_axis] == axis and (step := self.step(mesh_axis)):
                start = ex.add(start, ex.mul(core[mesh_axis], step))
                stop = ex.add(start, step) if self.is_even(axis) else ex.minimum(ex.add(start, step), stop)
        return start, stop

    def extent(self, axis: int, core: Sequence[int | ir.Expr] = HERE) -> ir.Expr:
        start, stop = self.bounds(axis, core)
        return ex.index(self.local_shape[axis]) if self.is_even(axis) else ex.maximum(ex.sub(stop, start), 0)

    def is_even(self, axis: int) -> bool:
        return not self.shape[axis] % self._parts(axis)

    @property
    def is_padded(self) -> bool:
        return not all(map(self.is_even, range(len(self.shape))))

    def owner(self, element: Sequence[ir.Expr], mesh_axis: int) -> ir.Expr:
        """The row or column of the core that holds an element. The tensor must be split along that axis of the grid."""
        axis = self.axes[mesh_axis]
        assert axis is not None
        nested = mesh_axis == 1 and self.axes[0] == axis and self.splits(0)
        return ex.floordiv(ex.mod(element[axis], self.step(0)) if nested else element[axis], self.step(mesh_axis))

    def box(self, core: Core) -> tuple[slice, ...]:
        """A core's elements in the whole tensor."""
        axes = range(len(self.shape))
        starts = [ex.constant(self.bounds(axis, core)[0]) or 0 for axis in axes]
        return tuple(slice(starts[axis], starts[axis] + (ex.constant(self.extent(axis, core)) or 0)) for axis in axes)

    def cores(self) -> Iterator[Core]:
        return product(range(self.grid[0]), range(self.grid[1]))


@dataclass(frozen=True)
class OpenSharding(Sharding):
    """Of a tensor with sizes that are known only at launch. In `shape`, each of those is 1."""

    @property
    def is_padded(self) -> bool:
        return True

    def sized(self, shape: Sequence[int]) -> Sharding:
        return Sharding(tuple(shape), self.placement, self.grid)

    def local_size(self, axis: int, size: ir.Expr) -> ir.Expr:
        return ex.cdiv(size, self._parts(axis))

    def extent_of(self, axis: int, size: ir.Expr, core: Sequence[ir.Expr]) -> ir.Expr:
        """`extent`, as a formula of the axis's size."""
        local, left = self.local_size(axis, size), size
        for mesh_axis in (0, 1):
            if self.axes[mesh_axis] == axis:
                rows = ex.mul(local, self.grid[1]) if self.placement.line else ex.cdiv(size, self.grid[0])
                step = local if mesh_axis else rows
                left = ex.minimum(ex.sub(left, ex.mul(core[mesh_axis], step)), step)
        return ex.maximum(left, 0)


def spelled(placement: ir.Placement) -> str:
    rows, columns = placement.rows, placement.columns
    if isinstance(placement, LocalPlacement):
        plain = spelled(ir.Placement(rows, columns, placement.line))
        return f"{plain[:-1]}, local=True)".replace("(, ", "(")
    if placement.line:
        return f"mesh_as_line({rows})"
    if rows is None:
        return "replicated()" if columns is None else f"col_shard({columns})"
    return f"row_shard({rows})" if columns is None else f"full_shard({rows}, {columns})"


@dataclass(frozen=True, slots=True, eq=False)
class Shard(ir.Tensor):
    """In a program that every core runs: this core's shard."""

    sharding: Sharding = field(kw_only=True)


@dataclass(frozen=True, slots=True, eq=False)
class Stacked(ir.Tensor):
    """What targets get: all the shards, with the core's row and column as two leading axes.

    A block that overhangs a shard thus overhangs the tensor, and no index can reach into a neighbour's shard.
    """

    sharding: Sharding = field(kw_only=True)

    @property
    def whole_shape(self) -> tuple[int, ...]:
        return self.sharding.shape

    def whole_index(self, core: Core, index: Sequence[int]) -> tuple[int, ...]:
        """Where an element of a core's shard lies in the tensor that the author knows."""
        return tuple((ex.constant(self.sharding.bounds(axis, core)[0]) or 0) + at for axis, at in enumerate(index))


@dataclass(frozen=True, slots=True, eq=False)
class ShardRing(ir.Ring):
    """In a back end: this core's shard of a local tensor, as a ring of one slot. It needs no room of its own."""

    tensor: ir.Tensor = field(kw_only=True)


def constant_shape(name: str, shape: Sequence[ir.Expr]) -> tuple[int, ...]:
    sizes = tuple(size for size in map(ex.constant, shape) if size is not None)
    if len(sizes) < len(shape):
        raise ArgumentError(f"`{name}` is placed on cores, so its shape must be known when the kernel is compiled")
    return sizes


def shard_of(tensor: ir.Tensor, placement: ir.Placement, grid: tuple[int, int]) -> Shard:
    try:
        sharding = Sharding(constant_shape(tensor.name, tensor.shape), placement, grid)
    except ArgumentError as error:
        error.span = tensor.span
        raise
    shape = sharding.local_shape
    strides = ex.dense_strides(shape)
    return Shard(tensor.name, tensor.dtype, tuple(map(ex.index, shape)), strides, sharding=sharding, span=tensor.span)


def open_shard_of(
    tensor: ir.Tensor, placement: ir.Placement, grid: tuple[int, int], scalar: Callable[[str], ir.Expr]
) -> Shard:
    """Where the tensor's size is passed at launch, so is the shard's."""
    sizes = list(map(ex.constant, tensor.shape))
    known = shard_of(replace(tensor, shape=tuple(ex.index(1 if n is None else n) for n in sizes)), placement, grid)
    shape = tuple(scalar(f"{tensor.name}_local{n}") if sizes[n] is None else x for n, x in enumerate(known.shape))
    return replace(known, shape=shape, sharding=OpenSharding(known.sharding.shape, placement, grid))


def stacked(shard: Shard, scalar: Callable[[str], ir.Expr]) -> Stacked:
    """Its strides are passed at launch, so that one kernel serves separate shards and a view of a whole tensor."""
    sharding, shape = shard.sharding, (*map(ex.index, shard.sharding.grid), *shard.shape)
    strides = (*(scalar(f"{shard.name}_step{axis}") for axis in range(len(shape) - 1)), ex.ONE)
    placement = LocalPlacement(0, 1) if sharding.is_local else ir.Placement(0, 1)
    return Stacked(shard.name, shard.dtype, shape, strides, placement, sharding=sharding, span=shard.span)


def is_local(memory: object) -> bool:
    """Whether it is a tensor whose shards lie in the cores' local memories."""
    return isinstance(memory, Stacked) and memory.sharding.is_local


def in_main_memory(memory: object) -> bool:
    return isinstance(memory, ir.Tensor) and not is_local(memory)


def shard_shape(tensor: ir.Tensor) -> tuple[int, ...]:
    """Of a Stacked tensor."""
    return constant_shape(tensor.name, tensor.shape[2:])


def is_own(region: ir.Region) -> bool:
    """Whether it is in the shard that this core has in its local memory."""
    return is_local(region.memory) and region.origin[:2] == HERE


def in_place(s: ir.Stmt, region: ir.Region) -> bool:
    """Whether a statement takes a region of a tensor where the IR asks for a local one. It may then not overhang.

    That is an operand or a result of arithmetic, or one end of a copy between two tensors: the destination, if it can.
    """
    if not is_own(region) or isinstance(s, ir.SharedLoad | ir.Send | ir.Receive):
        return False
    if isinstance(s, ir.Copy):
        between_tensors = isinstance(s.src.memory, ir.Tensor) and isinstance(s.dst.memory, ir.Tensor)
        return between_tensors and region is (s.dst if is_own(s.dst) else s.src)
    return True
