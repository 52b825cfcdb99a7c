"""What a tile program indexes: tensors and buffers, regions and elements of them, and mutable variables."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, NoReturn

from corelane.dataflow import ir
from corelane.dataflow.errors import BoundsError, CompileError
from corelane.dataflow.frontend.engine.indexing import entries
from corelane.dataflow.frontend.engine.values import (
    Scalar,
    Symbol,
    as_axis,
    as_number,
    as_scalar,
    describe,
    from_index,
    storable,
)
from corelane.dataflow.frontend.tile import types
from corelane.dataflow.frontend.tile.indices import SYMBOL, constant, index, length
from corelane.dataflow.frontend.tile.tracing import program
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir import printer, walk

LEVELS = {"global": 0, "shared": 1, "local": 2}  # how near the core a scope is


def spelled(sizes: Sequence[ir.Expr]) -> str:
    return f"({', '.join(printer.expression(size).replace(SYMBOL, '') for size in sizes)})"


class Array(Symbol):
    """A whole tensor or buffer."""

    is_plain = True  # its indices and type are its memory's

    def __init__(
        self,
        memory: ir.Tensor | ir.Buffer,
        sizes: Sequence[ir.Expr],
        dtype: types.dtype,
        scope: str,
        steps: Sequence[ir.Expr] | None = None,
    ) -> None:
        self.memory, self.sizes, self.dtype, self.name, self._scope = memory, tuple(sizes), dtype, memory.name, scope
        self.steps = ex.dense_strides(sizes) if steps is None else tuple(steps)
        self.level = LEVELS.get(scope.partition(".")[0], 1)
        self.combiner = "add"  # of a reducer

    def __repr__(self) -> str:
        return f"<{self.name}: {self.dtype}{spelled(self.sizes)} in {self._scope}>"

    @property
    def shape(self) -> tuple[Any, ...]:
        return tuple(map(from_index, self.sizes))

    @property
    def strides(self) -> tuple[Any, ...]:
        return tuple(map(from_index, self.steps))

    @property
    def ndim(self) -> int:
        return len(self.sizes)

    @property
    def data(self) -> Array:
        """What `T.Tensor(shape, dtype, data)` and `make_tensor` take as an address."""
        return self

    @property
    def is_global(self) -> bool:
        return isinstance(self.memory, ir.Tensor)

    def scope(self) -> str:
        return self._scope

    def swapaxes(self, a: object, b: object) -> Array:
        """A tensor with two axes exchanged, where it lies."""
        order, axes = list(range(self.ndim)), [self.whole().axis(axis) for axis in (a, b)]
        order[axes[0]], order[axes[1]] = axes[::-1]
        swapped: Array = program().signature.aliases.permuted(self, order)
        return swapped

    def load(self, indices: Sequence[ir.Expr]) -> ir.Expr:
        return ex.load(self.memory, indices, program().pads.get(self.memory))

    def store(self, indices: Sequence[ir.Expr], value: object) -> None:
        element = as_scalar(storable(value, self.dtype.stored), self.dtype.stored.computed)
        program().emit(ir.Store(self.memory, tuple(indices), element, guarded=self.is_global))

    def locate(self, indices: Sequence[ir.Expr]) -> tuple[ir.Expr, ...]:
        """The memory's indices for an element."""
        return tuple(indices)

    def whole(self) -> Region:
        return Region(self, tuple(Dim(ex.ZERO, size) for size in self.sizes))

    def __iter__(self) -> NoReturn:
        raise CompileError(f"`{self.name}` cannot be iterated over", hint="Loop over its indices with T.Parallel.")

    def __getitem__(self, key: object) -> Any:
        place = self._place(key)
        return place.read("element") if isinstance(place, Element) and program().is_eager else place

    def _place(self, key: object) -> Region | Element:
        items = entries(tuple(key) if isinstance(key, list) else key, self.ndim)
        dims = tuple(_dim(item, size) for item, size in zip(items, self.sizes, strict=True))
        region = Region(self, dims).checked()
        return region if region.extents else Element(self, [dim.start for dim in dims])

    def __setitem__(self, key: object, value: object) -> None:
        place = self._place(key)
        if isinstance(place, Region):
            raise CompileError(
                f"`{self.name}` takes {self.ndim} integer indices here", hint="Write a region with T.copy or T.fill."
            )
        place.store(value)


class Dim(NamedTuple):
    """A subscript's entry for one axis. An integer has no extent."""

    start: ir.Expr
    extent: ir.Expr | None
    step: int = 1


def _position(value: object, size: ir.Expr) -> ir.Expr:
    """A negative literal counts from the end. A value that is negative at run time is simply outside."""
    number = as_number(value)
    if not isinstance(number, int) or number >= 0:
        return index(value)
    if program().unrolling:
        raise CompileError(
            f"in a loop that has to be unrolled, index {number} could mean a place from the end or one outside",
            hint="Subtract from the shape for the first, or write T.int64(index) for the second.",
        )
    return ex.add(size, number)


def _dim(item: object, size: ir.Expr) -> Dim:
    if not isinstance(item, slice):
        return Dim(_position(item, size), None)
    start = ex.ZERO if item.start is None else _position(item.start, size)
    stop = size if item.stop is None else _position(item.stop, size)
    step = 1 if item.step is None else constant(item.step, "a slice's step")
    if step < 1:
        raise CompileError(f"a slice's step must be positive, not {step}")
    extent = ex.cdiv(length(start, stop), step)
    return Dim(start, ex.ZERO if (ex.constant(extent) or 0) < 0 else extent, step)


@dataclass(frozen=True, eq=False)
class Region(Symbol):
    """Some elements of an array. Its dimensions are the axes that were sliced."""

    array: Array
    dims: tuple[Dim, ...]

    @property
    def extents(self) -> tuple[ir.Expr, ...]:
        return tuple(dim.extent for dim in self.dims if dim.extent is not None)

    @property
    def long_extents(self) -> tuple[ir.Expr, ...]:
        """Its shape without the dimensions of size 1."""
        return tuple(extent for extent in self.extents if extent != ex.ONE)

    @property
    def shape(self) -> tuple[Any, ...]:
        return tuple(map(from_index, self.extents))

    @property
    def dtype(self) -> types.dtype:
        return self.array.dtype

    @property
    def is_static(self) -> bool:
        return all(ex.constant(extent) for extent in self.extents)

    @property
    def is_box(self) -> bool:
        """Whether the IR can name it as a region."""
        return self.is_static and self.array.is_plain and all(dim.step == 1 for dim in self.dims)

    def bound(self, name: str) -> Region:
        define = program().define
        dims = (Dim(define(d.start, "start"), d.extent and define(d.extent, "extent"), d.step) for d in self.dims)
        return replace(self, dims=tuple(dims))

    def __iter__(self) -> NoReturn:
        raise CompileError("a slice cannot be iterated over", hint="Loop over its indices with T.Parallel.")

    def __getitem__(self, key: object) -> Any:
        return self._window()[key]

    def __setitem__(self, key: object, value: object) -> None:
        self._window()[key] = value

    def _window(self) -> Array:
        if not self.array.is_global or not program().is_steady(self.dims):
            hint = f"Give `{self.array.name}` all its indices in one subscript."
            raise CompileError("a slice of a buffer, or one that data places, cannot be indexed", hint=hint)
        window: Array = program().signature.aliases.sliced(self)
        return window

    def axis(self, dim: object) -> int:
        owner = f"`{self.array.name}`, of shape {spelled(self.extents)},"
        return as_axis(constant(dim, "an axis"), len(self.extents), owner)

    def pinned(self, memory: ir.Memory) -> Region:
        """The region, with its bounds evaluated now if a write to `memory` could change them."""
        return self.bound("") if any(load.memory is memory for load in walk.find(self.dims, ir.Load)) else self

    def checked(self) -> Region:
        """Refuse what certainly leaves a buffer. A tensor may be overhung."""
        for axis, (dim, size) in enumerate(zip(self.dims, self.array.sizes, strict=True)):
            start, extent = ex.constant(dim.start), ex.constant(dim.extent or ex.ONE)
            if self.array.is_global or not extent:
                continue
            first = start or 0
            last = first + (extent - 1) * dim.step
            if first < 0 or last >= constant(size, "a buffer's size"):
                elements = f"index {first}" if extent == 1 else f"[{first}:{last + 1}]"
                raise BoundsError(
                    f"{f'a slice of {extent}' if start is None else elements} is outside axis {axis} of "
                    f"`{self.array.name}`, of shape {spelled(self.array.sizes)}"
                )
        return self

    def at(self, indices: Sequence[ir.Expr]) -> list[ir.Expr]:
        """The array's indices for one element, given an index for each of `long_extents`."""
        rest = iter(indices)
        return [
            d.start if d.extent in (None, ex.ONE) else ex.add(d.start, ex.mul(next(rest), d.step)) for d in self.dims
        ]

    def load(self, indices: Sequence[ir.Expr]) -> Scalar:
        return Scalar(self.array.load(self.at(indices)))

    def resized(self, long_extents: Sequence[ir.Expr]) -> Region:
        rest = iter(long_extents)
        dims = (dim if dim.extent in (None, ex.ONE) else dim._replace(extent=next(rest)) for dim in self.dims)
        return replace(self, dims=tuple(dims)).checked()

    def box(self) -> ir.Region:
        axes = tuple(axis for axis, dim in enumerate(self.dims) if dim.extent is not None)
        shape = tuple(constant(extent, "this region's size") for extent in self.extents)
        return ir.Region(self.array.memory, tuple(dim.start for dim in self.dims), shape, axes)


class Element(Scalar):
    """`A[i, j]`: a value, a place to store one, or the corner of a region that takes its shape from elsewhere."""

    def __init__(self, array: Array, indices: Sequence[ir.Expr], value: ir.Expr | None = None) -> None:
        super().__init__(value or array.load(indices))
        self.array, self.indices = array, tuple(indices)

    def bound(self, name: str) -> Scalar:
        builder = program()
        value = builder.define(self.expr, name)
        return Element(self.array, self.indices, value) if builder.is_steady(self.indices) else Scalar(value)

    def read(self, name: str) -> Element:
        """The element as it is now, which is still a place."""
        builder = program()
        if not builder.in_launch:
            return self
        at = [builder.define(each, "index") for each in self.indices]
        return Element(self.array, at, builder.define(self.expr, name))

    def store(self, value: object) -> None:
        self.array.store(self.indices, value)

    def spanning(self, extents: Sequence[ir.Expr]) -> Region:
        """The region with this corner whose last axes have these extents."""
        rank = len(self.indices)
        kept = list(extents) if len(extents) <= rank else [extent for extent in extents if extent != ex.ONE]
        if len(kept) > rank:
            raise CompileError(f"a region of shape {spelled(extents)} has more dimensions than `{self.array.name}`")
        padded: list[ir.Expr | None] = [*[None] * (rank - len(kept)), *kept]
        return Region(self.array, tuple(map(Dim, self.indices, padded))).checked()


class Variable(Scalar):
    """A scalar that keeps what is assigned to it across iterations and branches. `v` and `v[0]` both mean it."""

    def __init__(self, var: ir.Var) -> None:
        super().__init__(var)
        self.var, self.is_new = var, True

    def seen_as(self, name: str) -> None:
        self.is_new = False

    def bound(self, name: str) -> Scalar:
        """The name that first gets it is the variable. Any later one gets its value."""
        return self if self.is_new else super().bound(name)

    def store(self, value: object) -> None:
        program().emit(ir.Assign(self.var, as_scalar(value, self.dtype)))

    def __getitem__(self, key: object) -> Variable:
        if as_number(key[0] if isinstance(key, tuple) and len(key) == 1 else key) != 0:
            raise BoundsError("a variable has one element, at index 0")
        return self

    def __setitem__(self, key: object, value: object) -> None:
        self[key].store(value)


class Ref(Element):
    """A macro's parameter that is annotated `T.Ref`. Assigning to its name stores to the caller's element."""


def as_region(value: object, role: str) -> Region:
    if isinstance(value, Array):
        return value.whole()
    if not isinstance(value, Region):
        raise CompileError(f"{role} must be a buffer, a tensor or a slice of one, not {describe(value)}")
    return value
