"""Matmuls as steps of the matrix unit, with an accumulator staying in Dst for a whole loop where it can."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from itertools import product

from corelane.codegen.tensix import isa
from corelane.codegen.tensix.layout import FACE, TILE, local_layout
from corelane.codegen.tensix.packing import PackingPlanner
from corelane.codegen.tensix.planning import local, read
from corelane.codegen.tensix.products import fetched_bytes
from corelane.codegen.tensix.steps import ZEROS, Close, Fence, Move, Multiply, Open, Page, Source, page_of
from corelane.dataflow import ir
from corelane.dataflow.analysis.facts import Facts
from corelane.dataflow.errors import Span
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir import walk
from corelane.dataflow.ir.dtypes import bfloat4_b, bfloat16, float32
from corelane.dataflow.machine.paging import BLOCK_FLOATS

_PACKED_TO = (float32, bfloat16, *BLOCK_FLOATS)
_MOST_NAMES = 3  # that a copied element may go by
_HALF = isa.DST_TILES // 2
_LEAVES_DST_ALONE = (ir.Assign, ir.If, ir.For, ir.Break, ir.Continue, ir.Check, ir.Reserve, ir.Wait, ir.Pop, ir.Rebind)


def _tiles(region: ir.Region) -> tuple[int, int]:
    rows, columns = (-(-size // TILE) for size in region.shape)
    return rows, columns


def _pages(region: ir.Region) -> tuple[Page, ...]:
    return tuple(page_of(region, *place) for place in product(*map(range, _tiles(region))))


def _part(region: ir.Region, offsets: Sequence[ir.Expr], shape: tuple[int, ...]) -> ir.Region:
    return replace(region, origin=ex.element(region, offsets), shape=shape)


def _used(tiles: ir.Region, by: ir.Region) -> ir.Region:
    """The part of some whole tiles that a block needs, if that is far less: a block of a few rows lies in lines."""
    return tiles if local_layout(by.shape).tiled else replace(tiles, shape=by.shape)


def _zeroed(s: ir.Stmt) -> bool:
    store = walk.defining_store(s)
    return store is not None and repr(store.value) == repr(ex.const(0, float32))


class MatmulPlanner(PackingPlanner):
    """`phases` is the matrix unit's fidelity. With none, the vector unit multiplies, in full float32."""

    def __init__(self, facts: Facts, body: ir.Body, phases: int, packer_adds: bool) -> None:
        super().__init__(facts)
        self.phases, self.packer_adds = phases, packer_adds
        self.rounded: Span | None = None  # the first product whose float32 operands lose bits unasked
        self._resident: ir.Region | None = None
        self._rows: dict[object, ir.Region] = {}
        self._users = Counter(m for s in walk.statements(body) for m in {*walk.reads(s), *walk.writes(s)})
        self._sums = self._only_summed(body)

    def _only_summed(self, body: ir.Body) -> set[ir.Buffer]:
        """The float32 buffers of tiles that nothing writes but zeroing and the matrix unit."""
        zeroing = {walk.defining_store(s) for s in walk.find(body, ir.Map) if _zeroed(s)}
        products = {s for s in walk.find(body, ir.Matmul) if self._on_matrix_unit(s) and self._takes_result(s.dst)}
        rest = (s for s in walk.statements(body) if s not in zeroing and s not in products)
        others = {memory for s in rest for memory in walk.writes(s)}
        return {m for s in products if isinstance(m := s.dst.memory, ir.Buffer) and m.dtype is float32} - others

    def body(self, body: ir.Body) -> None:
        position = 0
        while position < len(body):
            used = self._accumulation(body[position:]) if self._resident is None else 0
            if not used:
                self.statement(body[position])
            position += used or 1

    def map(self, s: ir.Map) -> None:
        """The packer zeroes a sum, and rounds one as it would from Dst, far sooner than the vector unit."""
        store = walk.defining_store(s)
        source = store if _zeroed(s) else next(iter(walk.find(s, ir.Load)), None)
        if not store or not source or not isinstance(source.memory, ir.Buffer) or source.memory not in self._sums:
            return super().map(s)
        total = ex.whole(source.memory)
        copy = total if _zeroed(s) else self._copy_of(s, total)
        if copy is None or copy.dtype.is_packed or len(total.shape) != 2:
            return super().map(s)
        rows, columns = _tiles(total)
        run = max(n for n in range(1, _HALF + 1) if columns % n == 0)
        self.emit(Fence((local(total),)))
        with self.iterations(rows) as i, self.iterations(columns // run) as j:
            corner, shape = (ex.mul(i, TILE), ex.mul(j, run * TILE)), (TILE, run * TILE)
            pages, sinks = (_pages(_part(region, corner, shape)) for region in (total, copy))
            self.emit(Open((ZEROS,) * run if copy is total else pages, wide=False), Close(sinks))

    def other(self, head: ir.Stmt, whole: ir.Stmt) -> None:
        if isinstance(head, ir.Matmul):
            self._matmul(head)
        else:
            super().other(head, whole)

    # What the matrix unit can take as it is.

    def _on_matrix_unit(self, s: ir.Matmul) -> bool:
        suited = (x.dtype.widened is float32 and 0 not in x.shape for x in (s.dst, s.a, s.b))
        return bool(self.phases) and all(suited)

    def _phases(self, s: ir.Matmul) -> int:
        """The last two multiply by what follows the left operand's first seven bits, and the even ones by what follows
        the right operand's first five. A block float has nothing there."""
        phases = min(self.phases, 2) if s.a.dtype.is_packed else self.phases
        return phases - (phases % 2 == 0 and s.b.dtype is bfloat4_b)

    def _is_tiled(self, region: ir.Region, may_turn: bool = False) -> bool:
        layout = local_layout(local(region).shape)
        axes = tuple(sorted(region.axes)) if may_turn else region.axes
        aligned = all(self.facts.divides(TILE, region.origin[axis]) for axis in axes)
        return aligned and axes == (layout.row_axis, layout.column_axis)

    def _takes_result(self, region: ir.Region) -> bool:
        sizes = zip(region.shape, (local(region).shape[axis] for axis in region.axes), strict=True)
        return self._is_tiled(region) and all(size % TILE == 0 or size == whole for size, whole in sizes)

    def _takes_operands(self, s: ir.Matmul) -> tuple[bool, bool]:
        # Past the inner size, a tile holds anything.
        whole = s.a.shape[1] % TILE == 0
        return whole and self._is_tiled(s.a), whole and self._is_tiled(s.b, may_turn=True)

    def _padded(self, region: ir.Region, inner: int) -> ir.Region:
        """A copy of an operand in whole tiles. Zeros fill it out, if it is short along its `inner` dimension."""
        dtype = bfloat16 if region.dtype.is_packed else region.dtype  # which holds any block float
        shape, across = tuple(count * TILE for count in _tiles(region)), region.axes[1]
        in_runs = local_layout(local(region).shape).axes == [across] and self.facts.divides(FACE, region.origin[across])
        if inner == 1 and in_runs and region.shape[1] == shape[1] and dtype is region.dtype:  # a few rows, in lines
            if (dtype, shape) not in self._rows:  # a move waits for all that came before, so all can have one place
                self._rows[dtype, shape] = self.scratch(dtype, shape)
            self._alone((Move(region, replace(self._rows[dtype, shape], shape=region.shape), span=self.span),))
            return self._rows[dtype, shape]
        copy = self.scratch(dtype, shape)

        def value(at: Sequence[ir.Expr]) -> ir.Expr:
            short = [ex.lt(index, size) for index, size in zip(at, region.shape, strict=True) if size % TILE]
            return ex.where(ex.all_of(*short), read(region, at, dtype), ex.const(0, dtype))

        self.assign(copy if region.shape[inner] % TILE else _used(copy, region), value)
        return copy

    # Single statements.

    def _matmul(self, s: ir.Matmul) -> None:
        if not self._on_matrix_unit(s):
            return self._outer_products(s)
        if float32 in (s.a.dtype, s.b.dtype) and not s.tf32:
            self.rounded = self.rounded or self.span
        operands = zip((s.a, s.b), (1, 0), self._takes_operands(s), strict=True)
        a, b = (x if fine else self._padded(x, inner) for x, inner, fine in operands)
        if self._resident:
            return self.emit(Fence((local(a), local(b))), Multiply(a, b, self._phases(s)))
        dst = s.dst
        # The packer can round to bfloat16, but not to float16.
        if not self._takes_result(dst) or dst.dtype not in (float32, bfloat16):
            dst = self.scratch(float32, [count * TILE for count in _tiles(dst)])
            if s.accumulate:
                self.assign(_used(dst, s.dst), lambda at: read(s.dst, at, float32))
        # The packer adds to a float32 block where it lies, so the unpackers neither fetch it nor wait for it.
        adding = s.accumulate and dst.dtype is float32 and self.packer_adds
        self.emit(Fence((local(a), local(b), *[local(dst)] * (not adding))))
        tiles, inner = _tiles(dst), a.shape[1]
        divisors = ([n for n in range(1, _HALF + 1) if count % n == 0] for count in tiles)
        shapes = (x for x in product(*divisors) if x[0] * x[1] <= _HALF)
        rows, columns = min(shapes, key=lambda x: fetched_bytes(x[0], x[1], a, b) / (x[0] * x[1]))
        with self.iterations(tiles[0] // rows) as i, self.iterations(tiles[1] // columns) as j:
            top, left, shape = ex.mul(i, rows * TILE), ex.mul(j, columns * TILE), (rows * TILE, columns * TILE)
            pages = _pages(_part(dst, (top, left), shape))
            strips = _part(a, (top, ex.ZERO), (shape[0], inner)), _part(b, (ex.ZERO, left), (inner, shape[1]))
            sources = pages if s.accumulate and not adding else (ZEROS,) * len(pages)
            self.emit(Open(sources, wide=False), Multiply(*strips, self._phases(s)), Close(pages, adding))
        if dst is not s.dst:
            self.assign(s.dst, lambda at: read(dst, at, float32))

    def _outer_products(self, s: ir.Matmul) -> None:
        self.note("the matmul is a sum of outer products, off the matrix unit")
        dtype = s.dst.dtype.widened
        total = s.dst if s.dst.dtype is dtype else self.scratch(dtype, s.dst.shape)
        if total is not s.dst or not s.accumulate:
            self.assign(total, lambda at: read(s.dst, at, dtype) if s.accumulate else ex.const(0, dtype))
        with self.iterations(s.a.shape[1]) as k:

            def summed(at: Sequence[ir.Expr]) -> ir.Expr:
                term = ex.op("mul", read(s.a, (at[0], k), dtype), read(s.b, (k, at[1]), dtype))
                return ex.op("add", read(total, at, dtype), term)

            self.assign(total, summed)
        if total is not s.dst:
            self.assign(s.dst, lambda at: read(total, at, dtype))

    # Loops.

    def _accumulation(self, body: ir.Body) -> int:
        """Plan a loop of products into one block, with the zeroing before it and the copy after it, if they are there.

        It gives the number of statements that it has planned.
        """
        start = walk.defining_store(body[0])
        position = 1 if start and start.value == ex.const(0, float32) else 0
        while position and position < len(body) and isinstance(body[position], ir.Assign | ir.Wait | ir.Reserve):
            position += 1
        loop = body[position] if position < len(body) else None
        products = [s for s in walk.statements([loop]) if isinstance(s, ir.Matmul)] if isinstance(loop, ir.For) else []
        if not isinstance(loop, ir.For) or not products:
            return 0
        if why := self._obstacle(loop, products):
            if set(products) & set(loop.body):
                self.span = loop.span
                self.note(f"`{products[0].dst.memory.name}` cannot stay in Dst through the loop: {why}")
            return 0
        total = products[0].dst
        if position and not (start and start.memory is total.memory and self._ignores(body[1:position], total.memory)):
            return 0
        self.span, pages = loop.span, _pages(total)
        self.note(f"`{total.memory.name}` stays in Dst through the loop")
        sources: tuple[Source, ...] = (ZEROS,) * len(pages) if position else pages
        self.span = body[0].span
        self.emit(Fence((local(total),)), Open(sources, wide=len(pages) > _HALF))
        self._resident = total
        self.body(body[bool(position) : position + 1])

        end = next((n for n in range(position + 1, len(body)) if not isinstance(body[n], ir.Reserve)), position)
        private = position and isinstance(total.memory, ir.Buffer) and self._users[total.memory] == len(products) + 2
        if copy := self._copy_of(body[end], total) if private else None:
            self.body(body[position + 1 : end])
            self.span = body[end].span
        self._resident = None
        self.emit(Close(_pages(copy or total)))
        return 1 + (end if copy else position)

    @staticmethod
    def _ignores(body: ir.Body, memory: ir.Memory) -> bool:
        """Whether statements leave a block, and the handle on it, alone."""
        return all(walk.storage(found) is not walk.storage(memory) for found in walk.find(body, (ir.Buffer, ir.Slot)))

    def _obstacle(self, loop: ir.For, products: list[ir.Matmul]) -> str:
        """Why a loop's matmuls are not all that it does with Dst, or do not add to one small block."""
        others = tuple(walk.head(s) for s in walk.statements([loop]) if s not in products)
        total = products[0].dst
        if not all(s.dst == total and s.accumulate for s in products):
            return "the products do not all add to it"
        if not all(isinstance(s, _LEAVES_DST_ALONE) for s in others) or not self._ignores(others, total.memory):
            return "the loop does other work that needs Dst"
        if not (total.is_whole and total.dtype is float32 and self._takes_result(total)):
            return "it is not a whole float32 block"
        if len(_pages(total)) > isa.DST_TILES:
            return f"it has more than {isa.DST_TILES} tiles"
        direct = all(self._on_matrix_unit(s) and all(self._takes_operands(s)) for s in products)
        if not direct or walk.find([(s.a, s.b) for s in products], ir.Load):
            return "the matrix unit cannot take the operands as they lie"
        return ""

    @staticmethod
    def _copy_of(s: ir.Stmt, total: ir.Region) -> ir.Region | None:
        """Where a statement copies all of `total` to, if the packer can do that."""
        store = walk.defining_store(s)
        if store is None or len(walk.find(s, ir.Assign)) > _MOST_NAMES:
            return None
        if store.memory.shape != total.memory.shape or store.memory.dtype not in _PACKED_TO:
            return None
        assert not isinstance(store.memory, ir.Tensor)
        value = store.value
        for named in reversed(walk.find(s, ir.Assign)):
            value = walk.substitute(value, {named.var: named.value})
        copies = value == ex.cast(ir.Load(total.memory, store.indices), store.memory.dtype.computed)
        return replace(total, memory=store.memory) if copies else None
