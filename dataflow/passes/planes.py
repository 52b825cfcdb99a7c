"""The planes of bytes that stand for packed memories, and how their elements are read."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from corelane.dataflow import ir
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir import formats, walk
from corelane.dataflow.ir.dtypes import DType, Format, int32, mxfp8, uint8
from corelane.dataflow.ir.formulas import Term
from corelane.dataflow.ir.names import Names

N = TypeVar("N", bound=ir.Named)


def format_of(memory: ir.Memory | ir.Ring) -> Format:
    assert isinstance(memory.dtype, Format)
    return memory.dtype


class Planes:
    def __init__(self, kernel: ir.Kernel, chosen: Collection[ir.Named]) -> None:
        self._chosen, self.names = set(chosen), Names()
        declared = [(launch.rings, launch.semaphores, launch.pipes) for launch in kernel.launches]
        bodies = [program.body for launch in kernel.launches for program in launch.programs]
        for node in walk.find((kernel.tensors, kernel.scalars, declared, bodies), (ir.Named, ir.Var)):
            self.names.fresh(node.name)
        self.scalars: dict[tuple[ir.Expr, int], ir.Var] = {}
        self._planes: dict[Any, list[Any]] = {}  # of a memory or a ring: that for codes, and that for scales
        self._floats: dict[int, tuple[ir.Expr, ir.Expr]] = {}  # by the id of an unpacked integer: it, and as a float32
        self._scales: dict[int, tuple[ir.Expr, Term]] = {}  # likewise of an MX element: it, and its scale's byte

    def is_split(self, memory: ir.Memory | ir.Ring) -> bool:
        return (memory.ring if isinstance(memory, ir.Slot) else memory) in self._chosen

    def split(self, memory: N) -> list[N]:
        """Its planes, or itself alone if it stays as it is."""
        assert isinstance(memory, ir.Tensor | ir.Buffer | ir.Slot | ir.Ring)
        if memory not in self._planes and self.is_split(memory):
            divisors = format_of(memory).divisors
            names = [memory.name, self.names.fresh(f"{memory.name}_scales")]
            self._planes[memory] = [self._plane(memory, n, names[n], each) for n, each in enumerate(divisors)]
        return self._planes.get(memory, [memory])

    def _plane(self, memory: ir.Memory | ir.Ring, number: int, name: str, divisor: int) -> ir.Named:
        if isinstance(memory, ir.Slot):
            return replace(memory, name=name, ring=self.split(memory.ring)[number])
        if not isinstance(memory, ir.Tensor):
            return replace(memory, name=name, dtype=uint8, shape=(*memory.shape[:-1], memory.shape[-1] // divisor))
        shape = (*memory.shape[:-1], self._divided(memory.shape[-1], divisor))
        strides = (*(self._divided(stride, divisor) for stride in memory.strides[:-1]), ex.ONE)
        return replace(memory, name=name, dtype=uint8, shape=shape, strides=strides)

    def _divided(self, size: ir.Expr, divisor: int) -> ir.Expr:
        if not isinstance(size, ir.Var) or divisor == 1:
            return ex.floordiv(size, divisor)
        if (size, divisor) not in self.scalars:
            self.scalars[size, divisor] = ir.Var(self.names.fresh(f"{size.name}_over_{divisor}"))
        return self.scalars[size, divisor]

    def boxes(self, region: ir.Region) -> list[ir.Region]:
        """Whole groups, in each plane."""
        return [
            ir.Region(
                plane,
                (*region.origin[:-1], ex.floordiv(region.origin[-1], divisor)),
                (*region.shape[:-1], region.shape[-1] // divisor),
                region.axes,
            )
            for plane, divisor in zip(self.split(region.memory), format_of(region.memory).divisors, strict=True)
        ]

    def scratch(self, wish: str, dtype: DType, shape: tuple[int, ...], like: ir.Stmt) -> ir.Buffer:
        return ir.Buffer(self.names.fresh(wish), dtype, shape, span=like.span)

    def map(
        self, shape: tuple[int, ...], body: Callable[[Sequence[ir.Var]], Iterable[ir.Stmt]], like: ir.Stmt
    ) -> ir.Map:
        indices = tuple(ir.Var(self.names.fresh("ijk"[min(d, 2)])) for d in range(len(shape)))
        return ir.Map(indices, shape, tuple(replace(s, span=like.span) for s in body(indices)), span=like.span)

    def filled(self, box: ir.Region, value: ir.Expr, like: ir.Stmt) -> ir.Map:
        return self.map(box.shape, lambda at: [ir.Store(box.memory, ex.element(box, at), value)], like)

    # Reading.

    def expression(self, node: object) -> object:
        match node:
            case ir.Load() if self.is_split(node.memory):
                return self._element(node)
            case ir.Cast(bitwise=False) if node.dtype.is_float and id(node.value) in self._floats:
                return ex.cast(self._floats[id(node.value)][1], node.dtype)
            case ir.Op(name="scale_of"):
                return formats.scale_value(self._scales[id(node.args[0])][1], mxfp8).expr
            case ir.SlotNumber() if self.is_split(node.slot):
                return ir.SlotNumber(self.split(node.slot)[0])
        return None

    def _element(self, load: ir.Load) -> ir.Expr:
        dtype, (*row, column) = format_of(load.memory), load.indices
        pad = load.pad and ex.const(0, uint8)
        byte, *scales = (
            Term(ir.Load(plane, (*row, ex.floordiv(column, divisor)), pad, span=load.span)).to(int32)
            for plane, divisor in zip(self.split(load.memory), dtype.divisors, strict=True)
        )
        shift = (Term(ex.cast(column, int32)) & 1) * 4 if dtype.bits == 4 else 0
        number = formats.float_value(byte, shift, next(iter(scales), None), dtype).expr
        value = formats.integer_value(byte, shift, dtype).expr if dtype.is_integer else number
        if scales:
            self._scales[id(value)] = value, scales[0]
        if load.pad and repr(float(load.pad.value)) != "0.0":
            return ex.where(ex.inside(load.indices, load.memory.shape), value, load.pad)
        if dtype.is_integer:
            self._floats[id(value)] = value, number
        return value

    def read(self, region: ir.Region, at: Sequence[ir.Expr], dtype: DType) -> ir.Expr:
        return walk.rewrite(ex.cast(ir.Load(region.memory, ex.element(region, at)), dtype), self.expression)

    def unpacked(self, region: ir.Region, dtype: DType, s: ir.Stmt, before: list[ir.Stmt]) -> ir.Region:
        """An operand in plain memory, with its elements in the order that they had."""
        if not self.is_split(region.memory):
            return region
        order = sorted(range(len(region.axes)), key=region.axes.__getitem__)
        source = replace(region, shape=tuple(region.shape[d] for d in order), axes=tuple(sorted(region.axes)))
        held = self.scratch(f"{region.memory.name}_values", dtype, source.shape, s)
        before.append(self.map(held.shape, lambda at: (ir.Store(held, tuple(at), self.read(source, at, dtype)),), s))
        return replace(ex.whole(held), shape=region.shape, axes=tuple(map(order.index, range(len(order)))))
