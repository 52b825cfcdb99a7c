"""The same memory under another shape or type."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

from corelane.dataflow import ir
from corelane.dataflow.errors import CompileError
from corelane.dataflow.frontend.engine.values import as_scalar, describe
from corelane.dataflow.frontend.tile import indices, types
from corelane.dataflow.frontend.tile.arrays import Array, Region, as_region, spelled
from corelane.dataflow.frontend.tile.tracing import program
from corelane.dataflow.ir import dtypes
from corelane.dataflow.ir import expressions as ex


def _groups(view: Sequence[int], base: Sequence[int]) -> Iterator[tuple[slice, slice]]:
    """The shortest runs of axes that hold equally many elements in both shapes."""
    i = j = 0
    for v in range(1, len(view)):
        b = next((b for b in range(j + 1, len(base)) if math.prod(base[:b]) == math.prod(view[:v])), None)
        if b is not None:
            yield slice(i, v), slice(j, b)
            i, j = v, b
    yield slice(i, None), slice(j, None)


class BufferView(Array):
    """A buffer's bytes, in order, as elements of another shape and type."""

    is_plain = False

    def __init__(self, base: Array, sizes: Sequence[ir.Expr], dtype: types.dtype) -> None:
        super().__init__(base.memory, sizes, dtype, base.scope())
        self._own, self._stored = dtype.stored, base.memory.dtype
        if self._own is not self._stored and dtypes.bool_ in (self._own, self._stored):
            raise CompileError(f"cannot view {self._stored} as {dtype}")

    def _bytewise(self, at: Sequence[ir.Expr]) -> tuple[list[ir.Expr], ir.Expr]:
        """The memory's indices for the first byte of an element, and that byte's place in the memory's element."""
        own = [indices.constant(size, "a view's size") for size in self.sizes]
        base = [indices.constant(size, "a buffer's size") for size in self.memory.shape]
        unit = min(self._own.itemsize, self._stored.itemsize)
        own, base = [*own, self._own.itemsize // unit], [*base, self._stored.itemsize // unit]
        result: list[ir.Expr] = []
        for ours, theirs in _groups(own, base):
            result += ex.unflattened(ex.flattened([*at, ex.ZERO][ours], own[ours]), base[theirs])
        return result[:-1], ex.mul(result[-1], unit)

    def locate(self, at: Sequence[ir.Expr]) -> tuple[ir.Expr, ...]:
        if self._own is not self._stored:
            raise CompileError("an atomic cannot go through a view of another type")
        return tuple(self._bytewise(at)[0])

    def _pieces(self, at: Sequence[ir.Expr]) -> Iterator[tuple[tuple[ir.Expr, ...], int]]:
        """The memory's elements that make up one of ours, each with its first bit."""
        element = self._bytewise(at)[0]
        for n in range(self._own.bits // self._stored.bits):
            yield (*element[:-1], ex.add(element[-1], n)), n * self._stored.bits

    def load(self, at: Sequence[ir.Expr]) -> ir.Expr:
        element, offset = self._bytewise(at)
        if self._own.bits == self._stored.bits:
            value = ex.load(self.memory, element)
            return value if self._own is self._stored else ex.bitcast(value, self._own)
        ours, theirs = dtypes.integer(self._own.bits, False), dtypes.integer(self._stored.bits, False)
        if ours.bits < theirs.bits:
            word = ex.op("shr", ex.bitcast(ex.load(self.memory, element), theirs), ex.cast(ex.mul(offset, 8), theirs))
            return ex.bitcast(ex.cast(word, ours), self._own)
        bits: ir.Expr = ex.const(0, ours)
        for piece, shift in self._pieces(at):
            part = ex.cast(ex.bitcast(ex.load(self.memory, piece), theirs), ours)
            bits = ex.op("or", bits, ex.op("shl", part, ex.const(shift, ours)))
        return ex.bitcast(bits, self._own)

    def store(self, at: Sequence[ir.Expr], value: object) -> None:
        builder, element = program(), as_scalar(value, self._own)
        if self._own.bits == self._stored.bits:
            stored = element if self._own is self._stored else ex.bitcast(element, self._stored)
            builder.emit(ir.Store(self.memory, tuple(self._bytewise(at)[0]), stored))
            return
        if self._own.bits < self._stored.bits:
            raise CompileError(
                f"cannot write {self.dtype} into part of an element of `{self.name}`, which holds {self._stored}",
                hint="Allocate the buffer with the narrower type, and view it as the wider.",
            )
        ours, theirs = dtypes.integer(self._own.bits, False), dtypes.integer(self._stored.bits, False)
        bits = builder.define(ex.bitcast(element, ours), "bits")
        for piece, shift in self._pieces(at):
            part = ex.cast(ex.op("shr", bits, ex.const(shift, ours)), theirs)
            builder.emit(ir.Store(self.memory, piece, ex.bitcast(part, self._stored)))


def view(src: object, shape: object = None, dtype: object = None) -> Array:
    """All of a tensor or buffer, with another shape or type and the same number of bytes."""
    aliases = program().signature.aliases
    is_window = src.array.is_global if isinstance(src, Region) else isinstance(src, Array) and src in aliases
    if is_window and shape is not None and dtype is None:
        made: Array = aliases.reshaped(aliases.sliced(as_region(src, "what is viewed")), indices.sizes(shape))
        return made
    if not isinstance(src, Array):
        raise CompileError(f"only a whole tensor or buffer has views, not {describe(src)}")
    kind = src.dtype if dtype is None else types.dtype(dtype)
    sizes = src.sizes if shape is None else indices.sizes(shape)
    old, new = (ex.constant(ex.mul(ex.product(s), t.bytes)) for s, t in ((src.sizes, src.dtype), (sizes, kind)))
    if old != new and None not in (old, new):
        raise CompileError(
            f"a view of {new} bytes, {kind}{spelled(sizes)}, does not match the {old} bytes of `{src.name}`"
        )
    if (sizes, kind) == (src.sizes, src.dtype):
        return src
    if src.dtype.stored.is_packed or kind.stored.is_packed:
        raise CompileError(f"a packed memory has no views, and this is from {src.dtype} to {kind}")
    if src.is_global:
        return make_tensor(src, shape or src.shape, kind)
    if kind.bits > src.memory.dtype.bits:
        row = indices.constant(src.memory.shape[-1], "a buffer's size") * src.memory.dtype.bits
        if row % kind.bits:
            raise CompileError(f"the rows of `{src.name}` do not hold a whole number of {kind} elements")
    return BufferView(src, sizes, kind)


def reshape(src: object, shape: object) -> Array:
    return view(src, shape)


def make_tensor(ptr: object, shape: object, dtype: object = "float32", strides: object = None) -> Array:
    """A tensor that starts where a parameter does."""
    if isinstance(ptr, Array) and not ptr.is_global and strides is None:
        return view(ptr, shape, dtype)
    steps = None if strides is None else indices.sizes(strides)
    made: Array = program().signature.view(ptr, indices.sizes(shape), types.dtype(dtype), steps)
    return made
