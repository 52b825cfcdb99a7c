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
from typing import TypeAlias

from corelane.dataflow import ir
from corelane.dataflow.analysis.accesses import filling, stored_box
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir import formats, walk
from corelane.dataflow.ir.dtypes import int32, uint8
from corelane.dataflow.ir.formulas import Term, call
from corelane.dataflow.passes.manager import MeshContext
from corelane.dataflow.passes.packed_products import Parts, Products
from corelane.dataflow.passes.planes import Planes, format_of

Holder: TypeAlias = ir.Tensor | ir.Ring | ir.Buffer


@dataclass
class PlaneArguments:
    """How the arguments of the new kernel come from the old one's. What is new follows the rest."""

    memories: list[str] = field(default_factory=list)  # all that were split
    tensors: list[int] = field(default_factory=list)  # those that now are their codes
    scaled: list[int] = field(default_factory=list)  # those whose scales are passed too
    quotients: list[tuple[int, int]] = field(default_factory=list)  # each new scalar: an old one, and its divisor


@dataclass
class TargetContext(MeshContext):
    keeps: Callable[[ir.Kernel], Collection[Holder]] = lambda kernel: ()  # the packed memories that the target can hold
    has_shards: bool = False  # whether it computes on a shard in local memory where that lies
    parts: Parts = lambda x, weights: 0
    arguments: PlaneArguments = field(default_factory=PlaneArguments)


def unpack_formats(kernel: ir.Kernel, context: TargetContext) -> ir.Kernel | None:
    """A memory stays packed only if the target keeps all that it is `linked` with."""
    if not (groups := linked(kernel)):
        return None
    kept = set(context.keeps(kernel))
    chosen = [memory for group in groups if not kept.issuperset(group) for memory in group]
    context.notes += [f"`{memory.name}` is {memory.dtype}, which vector code unpacks" for memory in chosen]
    context.arguments.memories = [memory.name for memory in chosen]
    return _Unpacker(kernel, Planes(kernel, chosen), context).kernel() if chosen else None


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


class _Unpacker:
    def __init__(self, kernel: ir.Kernel, planes: Planes, context: TargetContext) -> None:
        self._kernel, self._planes, self._arguments = kernel, planes, context.arguments
        self._products = Products(planes, context.parts)
        self._pipes: dict[ir.Pipe, list[ir.Pipe]] = {}

    def kernel(self) -> ir.Kernel:
        old, arguments = self._kernel, self._arguments
        arguments.tensors = [n for n, tensor in enumerate(old.tensors) if self._planes.is_split(tensor)]
        arguments.scaled = [n for n in arguments.tensors if format_of(old.tensors[n]).is_scaled]
        tensors = [self._planes.split(tensor)[0] for tensor in old.tensors]
        tensors += [self._planes.split(old.tensors[n])[1] for n in arguments.scaled]
        arguments.quotients = [(old.scalars.index(size), divisor) for size, divisor in self._planes.scalars]
        new = walk.with_programs(old, lambda _, program: self._body(program.body))
        launches = (
            replace(
                launch,
                rings=tuple(plane for ring in launch.rings for plane in self._planes.split(ring)),
                pipes=tuple(plane for pipe in launch.pipes for plane in self._pipes.get(pipe, [pipe])),
            )
            for launch in new.launches
        )
        scalars = (*old.scalars, *self._planes.scalars.values())
        return replace(old, tensors=tuple(tensors), scalars=scalars, launches=tuple(launches))

    # Writing.

    def _with_packing(self, loop: ir.Map) -> Iterator[ir.Stmt]:
        """A store to a packed memory goes to a plain one, which is packed after the Map."""
        if (fill := filling(loop)) and self._planes.is_split(fill[0].memory):
            yield from self._filled(*fill, loop)
            return
        body, after = list[ir.Stmt](), list[ir.Stmt]()
        for s in loop.body:
            if not isinstance(s, ir.Store) or not self._planes.is_split(s.memory):
                body.append(s)
                continue
            found = stored_box(loop, s)
            assert found is not None
            parts = s.value.args if isinstance(s.value, ir.Op) and s.value.name == "under_scale" else (s.value,)
            held = [self._planes.scratch(f"{s.memory.name}_values", part.dtype, found[0].shape, s) for part in parts]
            body += [ir.Store(room, found[1], part, span=s.span) for room, part in zip(held, parts, strict=True)]
            after += self._packed(found[0], s, *held)
        yield replace(loop, body=tuple(body)) if after else loop
        yield from after

    def _filled(self, box: ir.Region, value: ir.Expr, loop: ir.Map) -> Iterator[ir.Stmt]:
        """One value has one code and one scale, so a fill stays a fill."""
        dtype = format_of(box.memory)
        scale = formats.scale_of(formats.exponent(Term(value)), dtype) if dtype.is_scaled else None
        code = formats.code_of(Term(value), scale, dtype)
        for plane, byte in zip(
            self._planes.boxes(box), filter(None, (code * 17 if dtype.bits == 4 else code, scale)), strict=True
        ):
            held = ir.Var(self._planes.names.fresh("byte"), uint8)
            yield ir.Assign(held, byte.to(uint8).expr, span=loop.span)
            yield self._planes.filled(plane, held, loop)

    def _packed(
        self, box: ir.Region, store: ir.Store, values: ir.Buffer, given: ir.Buffer | None = None
    ) -> Iterator[ir.Stmt]:
        """`given` has each element's scale, if the store chose them."""
        dtype, (codes, *rest) = format_of(box.memory), self._planes.boxes(box)
        scales = self._planes.scratch("scales", int32, rest[0].shape, store) if rest else None

        def value(at: Sequence[ir.Var], count: int, offset: int | ir.Expr) -> Term:
            return Term(ir.Load(values, (*at[:-1], ex.add(ex.mul(at[-1], count), offset))))

        def put(plane: ir.Region, at: Sequence[ir.Var], byte: Term) -> ir.Store:
            return ir.Store(plane.memory, ex.element(plane, at), byte.to(uint8).expr, store.guarded)

        def scale(at: Sequence[ir.Var]) -> ir.Body:
            assert scales is not None
            if given:
                chosen = formats.exponent(Term(ir.Load(given, (*at[:-1], ex.mul(at[-1], dtype.group)))))
                return ir.Store(scales, tuple(at), chosen.expr), put(rest[0], at, chosen)
            top, member = ir.Var(self._planes.names.fresh("top"), int32), ir.Var(self._planes.names.fresh("member"))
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
            yield self._planes.map(scales.shape, scale, store)
        yield self._planes.map(codes.shape, byte, store)

    # Statements.

    def _body(self, body: ir.Body) -> ir.Body:
        heads = (walk.rewrite(s, self._planes.expression, nested=False) for s in body)
        return tuple(new for s in heads for new in self._statement(s))

    def _statement(self, s: ir.Stmt) -> Iterator[ir.Stmt]:
        before: list[ir.Stmt] = []
        match s:
            case ir.Map():
                yield from self._with_packing(replace(s, body=self._body(s.body)))
            case ir.Reserve() | ir.Wait() | ir.Rebind():
                yield from (replace(s, slot=slot) for slot in self._planes.split(s.slot))
            case ir.Push() | ir.Pop():
                yield from (replace(s, ring=ring) for ring in self._planes.split(s.ring))
            case ir.For() | ir.While():
                yield from self._products.hoisted(replace(s, body=self._body(s.body)))
            case _ if not any(self._planes.is_split(region.memory) for region, _ in walk.regions(s)):
                yield walk.with_bodies(s, self._body)
            case ir.Copy() | ir.SharedLoad():
                for src, dst in zip(self._planes.boxes(s.src), self._planes.boxes(s.dst), strict=True):
                    yield replace(s, src=src, dst=dst, pad=None)
            case ir.Send() | ir.Receive():
                yield from self._piped(s)
            case ir.Matmul():
                yield from self._products.lowered(s)
            case ir.Reduce() | ir.Scan():
                src = self._planes.unpacked(s.src, s.src.dtype.computed, s, before)
                yield from (*before, replace(s, src=src))
            case ir.Print():
                plain = (
                    self._planes.unpacked(p, p.dtype.computed, s, before) if isinstance(p, ir.Region) else p
                    for p in s.parts
                )
                printing = replace(s, parts=tuple(plain))
                yield from (loop for each in before if isinstance(each, ir.Map) for loop in walk.as_loops(each))
                yield printing

    def _piped(self, s: ir.Send | ir.Receive) -> Iterator[ir.Stmt]:
        """Both planes start before either is awaited, so that no receiver is held up by another."""
        boxes = self._planes.boxes(s.src if isinstance(s, ir.Send) else s.dst)
        if len(boxes) > 1 and s.pipe not in self._pipes:
            self._pipes[s.pipe] = [s.pipe, replace(s.pipe, name=self._planes.names.fresh(f"{s.pipe.name}_scales"))]
        transfer = s.transfer or ir.Transfer(self._planes.names.fresh("planes"), span=s.span)
        for pipe, box in zip(self._pipes.get(s.pipe, [s.pipe]), boxes, strict=False):
            each = replace(s, pipe=pipe, transfer=transfer)
            yield replace(each, src=box) if isinstance(each, ir.Send) else replace(each, dst=box)
        if s.transfer is None:
            yield ir.Await(transfer, span=s.span)
