"""Storage formats for a target without hardware for them: each packed memory becomes planes of bytes.

ring w: mxfp4[8, 64]              ring w: uint8[8, 32]
copy t[n +: 8, k +: 64] -> s      ring w_scales: uint8[8, 2]
map (i, j):                 ->    copy t[n +: 8, k // 2 +: 32] -> s
  y[i, j] = s[i, j]               copy t_scales[n +: 8, k // 32 +: 2] -> s_scales
                                  map (i, j):
                                    y[i, j] = value of half j % 2 of s[i, j // 2], and s_scales[i, j // 32]
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, TypeAlias, TypeVar

from corelane.dataflow import ir
from corelane.dataflow.analysis.accesses import filling, stored_box
from corelane.dataflow.ir import dtypes, formats, walk
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir.dtypes import DType, Format, int32, uint8
from corelane.dataflow.ir.formulas import Term, call
from corelane.dataflow.ir.names import Names
from corelane.dataflow.passes.manager import MeshContext

Holder: TypeAlias = ir.Tensor | ir.Ring | ir.Buffer
N = TypeVar("N", bound=ir.Named)
_TERMS = 8192  # partial sums of a product with a vector: few enough for a GPU's registers, or for a CPU's first cache
_RUN, _MOST_FOLDED = 128, 16  # the shortest row of them that is halved, and the most products in one


@dataclass
class Planes:
    """How the arguments of the new kernel come from the old one's. What is new follows the rest."""

    memories: list[str] = field(default_factory=list)  # all that were split
    tensors: list[int] = field(default_factory=list)  # those that now are their codes
    scaled: list[int] = field(default_factory=list)  # those whose scales are passed too
    quotients: list[tuple[int, int]] = field(default_factory=list)  # each new scalar: an old one, and its divisor


@dataclass
class TargetContext(MeshContext):
    keeps: Callable[[ir.Kernel], Collection[Holder]] = lambda kernel: ()  # the packed memories that the target can hold
    has_shards: bool = False  # whether it computes on a shard in local memory where that lies
    planes: Planes = field(default_factory=Planes)


def unpack_formats(kernel: ir.Kernel, context: TargetContext) -> ir.Kernel | None:
    """A memory stays packed only if the target keeps all that it is `linked` with."""
    if not (groups := linked(kernel)):
        return None
    kept = set(context.keeps(kernel))
    chosen = [memory for group in groups if not kept.issuperset(group) for memory in group]
    context.notes += [f"`{memory.name}` is {memory.dtype}, which vector code unpacks" for memory in chosen]
    context.planes.memories = [memory.name for memory in chosen]
    return _Unpacker(kernel, chosen, context.planes).kernel() if chosen else None


def linked(kernel: ir.Kernel) -> list[list[Holder]]:
    """The packed memories, in the sets between which copies and pipes move bytes."""
    memories = formats.packed_memories(kernel)
    sets: dict[object, set[object]] = {memory: {memory} for memory in memories}
    for s in (s for launch in kernel.launches if memories for s in walk.launch_statements(launch)):
        ends: list[object] = [walk.storage(region.memory) for region, _ in walk.regions(s) if region.dtype.is_packed]
        if ends and isinstance(s, ir.Copy | ir.SharedLoad | ir.Send | ir.Receive):
            ends += [s.pipe] if isinstance(s, ir.Send | ir.Receive) else []
            joined = set[object]().union(*(sets.get(end, {end}) for end in ends))
            sets |= dict.fromkeys(joined, joined)
    distinct = {id(sets[memory]): sets[memory] for memory in memories}
    return [[memory for memory in memories if memory in members] for members in distinct.values()]


def _format(memory: ir.Memory | ir.Ring) -> Format:
    assert isinstance(memory.dtype, Format)
    return memory.dtype


def _operand_type(own: DType, other: DType) -> DType:
    """A type that holds a packed operand's values, and with which the product runs fastest."""
    if not isinstance(own, Format):
        return own
    if own.is_integer and not other.is_float:
        return dtypes.uint8 if own.kind == other.kind == "uint" else dtypes.int8
    if other is dtypes.float16 and not own.is_scaled:
        return other
    return dtypes.bfloat16 if other.is_narrow or other.is_packed else dtypes.float32


def _set(box: ir.Region, value: ir.Expr, at: Sequence[ir.Var]) -> ir.Body:
    return (ir.Store(box.memory, ex.element(box, at), value),)


class _Unpacker:
    def __init__(self, kernel: ir.Kernel, chosen: Collection[Holder], arguments: Planes) -> None:
        self._kernel, self._chosen, self._arguments = kernel, set(chosen), arguments
        self._names = Names()
        declared = [(launch.rings, launch.semaphores, launch.pipes) for launch in kernel.launches]
        bodies = [program.body for launch in kernel.launches for program in launch.programs]
        for node in walk.find((kernel.tensors, kernel.scalars, declared, bodies), (ir.Named, ir.Var)):
            self._names.fresh(node.name)
        self._scalars: dict[tuple[ir.Expr, int], ir.Var] = {}
        self._planes: dict[Any, list[Any]] = {}  # of a memory, a ring or a pipe: that for codes, and that for scales
        self._floats: dict[int, tuple[ir.Expr, ir.Expr]] = {}  # by the id of an unpacked integer: it, and as a float32

    def kernel(self) -> ir.Kernel:
        old, arguments = self._kernel, self._arguments
        arguments.tensors = [n for n, tensor in enumerate(old.tensors) if tensor in self._chosen]
        arguments.scaled = [n for n in arguments.tensors if _format(old.tensors[n]).is_scaled]
        tensors = [self._split(tensor)[0] for tensor in old.tensors]
        tensors += [self._split(old.tensors[n])[1] for n in arguments.scaled]
        arguments.quotients = [(old.scalars.index(size), divisor) for size, divisor in self._scalars]
        new = walk.with_programs(old, lambda _, program: self._body(program.body))
        launches = (
            replace(
                launch,
                rings=tuple(plane for ring in launch.rings for plane in self._split(ring)),
                pipes=tuple(plane for pipe in launch.pipes for plane in self._planes.get(pipe, [pipe])),
            )
            for launch in new.launches
        )
        scalars = (*old.scalars, *self._scalars.values())
        return replace(old, tensors=tuple(tensors), scalars=scalars, launches=tuple(launches))

    # Declarations.

    def _is_split(self, memory: ir.Memory | ir.Ring) -> bool:
        return (memory.ring if isinstance(memory, ir.Slot) else memory) in self._chosen

    def _split(self, memory: N) -> list[N]:
        """Its planes, or itself alone if it stays as it is."""
        assert isinstance(memory, ir.Tensor | ir.Buffer | ir.Slot | ir.Ring)
        if memory not in self._planes and self._is_split(memory):
            divisors = _format(memory).divisors
            names = [memory.name, self._names.fresh(f"{memory.name}_scales")]
            self._planes[memory] = [self._plane(memory, n, names[n], each) for n, each in enumerate(divisors)]
        return self._planes.get(memory, [memory])

    def _plane(self, memory: ir.Memory | ir.Ring, number: int, name: str, divisor: int) -> ir.Named:
        if isinstance(memory, ir.Slot):
            return replace(memory, name=name, ring=self._split(memory.ring)[number])
        if not isinstance(memory, ir.Tensor):
            return replace(memory, name=name, dtype=uint8, shape=(*memory.shape[:-1], memory.shape[-1] // divisor))
        shape = (*memory.shape[:-1], self._divided(memory.shape[-1], divisor))
        strides = (*(self._divided(stride, divisor) for stride in memory.strides[:-1]), ex.ONE)
        return replace(memory, name=name, dtype=uint8, shape=shape, strides=strides)

    def _divided(self, size: ir.Expr, divisor: int) -> ir.Expr:
        if not isinstance(size, ir.Var) or divisor == 1:
            return ex.floordiv(size, divisor)
        if (size, divisor) not in self._scalars:
            self._scalars[size, divisor] = ir.Var(self._names.fresh(f"{size.name}_over_{divisor}"))
        return self._scalars[size, divisor]

    def _boxes(self, region: ir.Region) -> list[ir.Region]:
        """Whole groups, in each plane."""
        return [
            ir.Region(
                plane,
                (*region.origin[:-1], ex.floordiv(region.origin[-1], divisor)),
                (*region.shape[:-1], region.shape[-1] // divisor),
                region.axes,
            )
            for plane, divisor in zip(self._split(region.memory), _format(region.memory).divisors, strict=True)
        ]

    def _scratch(self, wish: str, dtype: DType, shape: tuple[int, ...], like: ir.Stmt) -> ir.Buffer:
        return ir.Buffer(self._names.fresh(wish), dtype, shape, span=like.span)

    def _map(self, shape: tuple[int, ...], body: Callable[[Sequence[ir.Var]], ir.Body], like: ir.Stmt) -> ir.Map:
        indices = tuple(ir.Var(self._names.fresh("ijk"[min(d, 2)])) for d in range(len(shape)))
        return ir.Map(indices, shape, tuple(replace(s, span=like.span) for s in body(indices)), span=like.span)

    # Reading.

    def _expression(self, node: object) -> object:
        match node:
            case ir.Load() if self._is_split(node.memory):
                return self._element(node)
            case ir.Cast(bitwise=False) if node.dtype.is_float and id(node.value) in self._floats:
                return ex.cast(self._floats[id(node.value)][1], node.dtype)
            case ir.SlotNumber() if self._is_split(node.slot):
                return ir.SlotNumber(self._split(node.slot)[0])
        return None

    def _element(self, load: ir.Load) -> ir.Expr:
        dtype, (*row, column) = _format(load.memory), load.indices
        pad = load.pad and ex.const(0, uint8)
        byte, *scales = (
            Term(ir.Load(plane, (*row, ex.floordiv(column, divisor)), pad, span=load.span)).to(int32)
            for plane, divisor in zip(self._split(load.memory), dtype.divisors, strict=True)
        )
        shift = (Term(ex.cast(column, int32)) & 1) * 4 if dtype.bits == 4 else 0
        number = formats.float_value(byte, shift, next(iter(scales), None), dtype).expr
        value = formats.integer_value(byte, shift, dtype).expr if dtype.is_integer else number
        if load.pad and repr(float(load.pad.value)) != "0.0":
            return ex.where(ex.inside(load.indices, load.memory.shape), value, load.pad)
        if dtype.is_integer:
            self._floats[id(value)] = value, number
        return value

    def _read(self, region: ir.Region, at: Sequence[ir.Expr], dtype: DType) -> ir.Expr:
        return walk.rewrite(ex.cast(ir.Load(region.memory, ex.element(region, at)), dtype), self._expression)

    def _unpacked(self, region: ir.Region, dtype: DType, s: ir.Stmt, before: list[ir.Stmt]) -> ir.Region:
        """An operand in plain memory, with its elements in the order that they had."""
        if not self._is_split(region.memory):
            return region
        order = sorted(range(len(region.axes)), key=region.axes.__getitem__)
        source = replace(region, shape=tuple(region.shape[d] for d in order), axes=tuple(sorted(region.axes)))
        held = self._scratch(f"{region.memory.name}_values", dtype, source.shape, s)
        before.append(self._map(held.shape, lambda at: (ir.Store(held, tuple(at), self._read(source, at, dtype)),), s))
        return replace(ex.whole(held), shape=region.shape, axes=tuple(map(order.index, range(len(order)))))

    def _product(self, s: ir.Matmul) -> Iterator[ir.Stmt]:
        if 1 in s.dst.shape:
            yield from self._dot_products(s)
            return
        before: list[ir.Stmt] = []
        a = self._unpacked(s.a, _operand_type(s.a.dtype, s.b.dtype), s, before)
        b = self._unpacked(s.b, _operand_type(s.b.dtype, s.a.dtype), s, before)
        yield from (*before, replace(s, a=a, b=b))

    def _dot_products(self, s: ir.Matmul) -> Iterator[ir.Stmt]:
        """A matrix by a vector uses each element once, so it is unpacked where it is multiplied.

        A Map adds up the products that lie `length` apart, and a Reduce adds up those sums.
        """
        along, wide = int(s.dst.shape[0] == 1), s.dst.dtype.widened
        matrix = (s.a, s.b)[along]
        inner = int((matrix.axes[0] < matrix.axes[1]) != bool(along))  # the terms lie as the matrix does
        outputs, length = s.dst.shape[along], s.a.shape[1]
        while outputs * length > _TERMS and length % _RUN == 0 and s.a.shape[1] < _MOST_FOLDED * length:
            length //= 2
        shape = (outputs, length)[:: 1 if inner else -1]
        terms = self._scratch("terms", wide, shape, s)

        def term(at: Sequence[ir.Var]) -> ir.Body:
            row, column = (ex.ZERO, at[1 - inner])[:: 1 if along else -1]
            sums: list[ir.Assign] = []
            for k in (ex.add(at[inner], start) for start in range(0, s.a.shape[1], length)):
                product = ex.op("mul", self._read(s.a, (row, k), wide), self._read(s.b, (k, column), wide))
                total = ex.op("add", product, sums[-1].var) if sums else product
                sums.append(ir.Assign(ir.Var(self._names.fresh("partial"), wide), total))
            return *sums, ir.Store(terms, tuple(at), sums[-1].var)

        yield self._map(shape, term, s)
        line = replace(s.dst, shape=(s.dst.shape[along],), axes=(s.dst.axes[along],))
        yield ir.Reduce("add", line, ex.whole(terms), inner, s.accumulate, span=s.span)

    # Writing.

    def _with_packing(self, loop: ir.Map) -> Iterator[ir.Stmt]:
        """A store to a packed memory goes to a plain one, which is packed after the Map."""
        if (fill := filling(loop)) and self._is_split(fill[0].memory):
            yield from self._filled(*fill, loop)
            return
        body, after = list(loop.body), list[ir.Stmt]()
        for n, s in enumerate(loop.body):
            if isinstance(s, ir.Store) and self._is_split(s.memory):
                found = stored_box(loop, s)
                assert found is not None
                held = self._scratch(f"{s.memory.name}_values", s.value.dtype, found[0].shape, s)
                body[n] = ir.Store(held, found[1], s.value, span=s.span)
                after += self._packed(held, found[0], s)
        yield replace(loop, body=tuple(body)) if after else loop
        yield from after

    def _filled(self, box: ir.Region, value: ir.Expr, loop: ir.Map) -> Iterator[ir.Stmt]:
        """One value has one code and one scale, so a fill stays a fill."""
        dtype = _format(box.memory)
        scale = formats.scale_of(formats.exponent(Term(value)), dtype) if dtype.is_scaled else None
        code = formats.code_of(Term(value), scale, dtype)
        for plane, byte in zip(
            self._boxes(box), filter(None, (code * 17 if dtype.bits == 4 else code, scale)), strict=True
        ):
            held = ir.Var(self._names.fresh("byte"), uint8)
            yield ir.Assign(held, byte.to(uint8).expr, span=loop.span)
            yield self._map(plane.shape, partial(_set, plane, held), loop)

    def _packed(self, values: ir.Buffer, box: ir.Region, store: ir.Store) -> Iterator[ir.Stmt]:
        dtype, (codes, *rest) = _format(box.memory), self._boxes(box)
        scales = self._scratch("scales", int32, rest[0].shape, store) if rest else None

        def value(at: Sequence[ir.Var], count: int, offset: int | ir.Expr) -> Term:
            return Term(ir.Load(values, (*at[:-1], ex.add(ex.mul(at[-1], count), offset))))

        def put(plane: ir.Region, at: Sequence[ir.Var], byte: Term) -> ir.Store:
            return ir.Store(plane.memory, ex.element(plane, at), byte.to(uint8).expr, store.guarded)

        def scale(at: Sequence[ir.Var]) -> ir.Body:
            assert scales is not None
            top, member = ir.Var(self._names.fresh("top"), int32), ir.Var(self._names.fresh("member"))
            greater = call("max", Term(top), formats.exponent(value(at, dtype.group, member)))
            search = walk.loop_nest([(member, dtype.group)], (ir.Assign(top, greater.expr),), store.span)
            found = formats.scale_of(Term(top), dtype)
            results = ir.Store(scales, tuple(at), found.expr), put(rest[0], at, found)
            return ir.Assign(top, ex.const(0, int32)), *search, *results

        def byte(at: Sequence[ir.Var]) -> ir.Body:
            count = dtype.divisors[0]
            group = (*at[:-1], ex.floordiv(at[-1], dtype.group // count))
            shared = Term(ir.Load(scales, group)) if scales else None
            low, *high = (formats.code_of(value(at, count, n), shared, dtype) for n in range(count))
            return (put(codes, at, low | high[0] << 4 if high else low),)

        if scales:
            yield self._map(scales.shape, scale, store)
        yield self._map(codes.shape, byte, store)

    # Statements.

    def _body(self, body: ir.Body) -> ir.Body:
        heads = (walk.rewrite(s, self._expression, nested=False) for s in body)
        return tuple(new for s in heads for new in self._statement(s))

    def _statement(self, s: ir.Stmt) -> Iterator[ir.Stmt]:
        before: list[ir.Stmt] = []
        match s:
            case ir.Map():
                yield from self._with_packing(replace(s, body=self._body(s.body)))
            case ir.Reserve() | ir.Wait() | ir.Rebind():
                yield from (replace(s, slot=slot) for slot in self._split(s.slot))
            case ir.Push() | ir.Pop():
                yield from (replace(s, ring=ring) for ring in self._split(s.ring))
            case _ if not any(self._is_split(region.memory) for region, _ in walk.regions(s)):
                yield walk.with_bodies(s, self._body)
            case ir.Copy() | ir.SharedLoad():
                for src, dst in zip(self._boxes(s.src), self._boxes(s.dst), strict=True):
                    yield replace(s, src=src, dst=dst, pad=None)
            case ir.Send() | ir.Receive():
                yield from self._piped(s)
            case ir.Matmul():
                yield from self._product(s)
            case ir.Reduce() | ir.Scan():
                src = self._unpacked(s.src, s.src.dtype.computed, s, before)
                yield from (*before, replace(s, src=src))
            case ir.Print():
                plain = (
                    self._unpacked(p, p.dtype.computed, s, before) if isinstance(p, ir.Region) else p for p in s.parts
                )
                printing = replace(s, parts=tuple(plain))
                yield from (loop for each in before if isinstance(each, ir.Map) for loop in walk.as_loops(each))
                yield printing

    def _piped(self, s: ir.Send | ir.Receive) -> Iterator[ir.Stmt]:
        """Both planes start before either is awaited, so that no receiver is held up by another."""
        boxes = self._boxes(s.src if isinstance(s, ir.Send) else s.dst)
        if len(boxes) > 1 and s.pipe not in self._planes:
            self._planes[s.pipe] = [s.pipe, replace(s.pipe, name=self._names.fresh(f"{s.pipe.name}_scales"))]
        transfer = s.transfer or ir.Transfer(self._names.fresh("planes"), span=s.span)
        for pipe, box in zip(self._planes.get(s.pipe, [s.pipe]), boxes, strict=False):
            each = replace(s, pipe=pipe, transfer=transfer)
            yield replace(each, src=box) if isinstance(each, ir.Send) else replace(each, dst=box)
        if s.transfer is None:
            yield ir.Await(transfer, span=s.span)
