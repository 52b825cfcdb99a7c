"""Elementwise statements as vector code: each lane runs the body for one index, and branches become masks."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence

from corelane.codegen.host.boxes import chunks, nest
from corelane.codegen.host.core import Place
from corelane.codegen.host.layout import LaunchLayout
from corelane.codegen.host.records import FAULT_VALUES
from corelane.codegen.host.statements import Statements
from corelane.codegen.host.streaming import Streaming
from corelane.codegen.llvm.builder import Value, i64, lane_numbers, literal, mangled, register_type, vector
from corelane.dataflow import ir
from corelane.dataflow.analysis import effects
from corelane.dataflow.analysis.accesses import repetition
from corelane.dataflow.analysis.definitions import Definitions
from corelane.dataflow.analysis.dependence import Dependence, controls
from corelane.dataflow.ir import affine, walk
from corelane.dataflow.ir import expressions as ex

_ROWS_AHEAD, _BYTES_AHEAD = 32, 4 << 10
_WAYS = 8  # more rows of a wide tensor would evict each other from the first-level cache


def _vector_axis(statement: ir.Map, definitions: Mapping[ir.Var, ir.Expr]) -> int | None:
    """The long axis along which the most accesses are adjacent. Stores count double."""
    votes = Counter[ir.Expr]()
    stores = [s for s in walk.statements(statement.body) if isinstance(s, ir.Store)]
    accesses: list[ir.Store | ir.Load] = [*stores, *stores, *walk.find(statement, ir.Load)]
    for access in accesses:
        long = [index for index, size in zip(access.indices, access.memory.shape, strict=True) if size != 1]
        for index in long[-1:]:
            votes.update(term for term, n in affine.linear(index, definitions).terms.items() if n == 1)
    axes = [axis for axis, size in enumerate(statement.shape) if size > 1]
    return max(axes, key=lambda axis: (votes[statement.indices[axis]], axis), default=None)


class MapCode(Statements):
    def __init__(self, layout: LaunchLayout, name: str, statement: ir.Map) -> None:
        super().__init__(layout, name)
        self._map, self._private = statement, set(walk.assigned([statement]))
        definitions = Definitions(statement.body)
        self._changing, self._formulas = definitions.mutable, definitions.formulas
        self._written = set(map(walk.storage, effects.written([statement])))
        self._axis = _vector_axis(statement, self._formulas)
        index = statement.indices[self._axis : self._axis + 1] if self._axis is not None else ()
        self._varying = Dependence(statement.body, index, loads=False, scoped=self._private - self._changing)
        if self._axis is not None and (reason := self._obstacle()):
            layout.notes.append(f"{statement.span}: this runs one element at a time, because {reason}.")
            self._axis = None
        self._vectors = self._varying.unknown if self._axis is not None else set()
        self._lanes, self._start = 0, i64(0)
        self._mask: Value | None = None
        self._elements: dict[Hashable, Value] = {}
        slots = [slot for slot in walk.find(statement, ir.Slot) if slot.ring in layout.forwarded_outputs]
        self._results = {slot: self._streaming(slot) for slot in slots}
        self._emit()

    def _varies(self, *nodes: ir.Expr) -> bool:
        return self._axis is not None and self._varying.on_data(*nodes)

    def _obstacle(self) -> str | None:
        """Why lanes cannot run together."""
        for s in walk.statements(self._map.body):
            if isinstance(s, ir.Atomic):
                return "it has an atomic"
            uneven = isinstance(s, ir.For) and self._varies(*controls(s))
            if uneven or isinstance(s, ir.While | ir.Break | ir.Continue):
                return "its elements may loop different numbers of times"
        return None

    def _emit(self) -> None:
        f, statement, axis = self.f, self._map, self._axis
        accessed = effects.touched([statement])
        width = max((4 if m.dtype.is_float else min(m.dtype.itemsize, 4) for m in accessed), default=4)
        self._width = self.cpu.lanes(width)
        with nest(self, [1 if n == axis else size for n, size in enumerate(statement.shape)]) as outer:
            spans = [(0, 0)] if axis is None else chunks(self, statement.shape[axis], self._width)
            for start, self._lanes in spans:
                self._start = i64(start)
                for n, (index, at) in enumerate(zip(statement.indices, outer, strict=True)):
                    self.assign(index, f.add(self._start, lane_numbers(self._lanes)) if n == axis else i64(at))
                for var in sorted(self._changing, key=lambda var: var.name):
                    self.assign(var, literal(register_type(var.dtype), 0))
                self.body(statement.body)
        f.emit("ret i1 0")

    def _type(self, var: ir.Var) -> str:
        return vector(register_type(var.dtype), self._lanes if var in self._vectors else 0)

    def cell(self, key: Hashable, type: str) -> Value:
        if (key, type) not in self._elements:
            self._elements[key, type] = self.f.variable(type)
        return self._elements[key, type]

    def leaf(self, node: ir.Var | ir.CoreIndex | ir.SlotNumber) -> Value:
        if isinstance(node, ir.Var) and node in self._private:
            return self.f.load(self._type(node), self.cell(node, self._type(node)))
        return super().leaf(node)

    def assign(self, var: ir.Var, value: Value) -> None:
        if var in self._vectors:
            value = self.f.splat(value, self._lanes)
            if self._mask and var in self._changing:
                value = self.f.select(self._mask, value, self.leaf(var))
        super().assign(var, value)

    def _any(self, mask: Value) -> Value:
        return self.f.call("i1", f"llvm.vector.reduce.or.{mangled(mask.type)}", mask)

    def _masked(self, condition: Value) -> Value:
        return self.f.splat(self.f.binary("and", self._mask, condition) if self._mask else condition, self._lanes)

    def statement(self, s: ir.Stmt) -> None:
        f, outer = self.f, self._mask
        if isinstance(s, ir.If) and self._varies(s.condition):
            condition = self.value(s.condition)
            masks = self._masked(condition), self._masked(f.binary("xor", condition, -1))
            for mask, body in zip(masks, (s.then, s.otherwise), strict=True):
                if body:
                    with f.when(self._any(mask)):
                        self._mask = mask
                        self.body(body)
            self._mask = outer
        elif isinstance(s, ir.Check) and self._lanes:
            failed = self._masked(f.binary("xor", self.value(s.condition), -1))
            with f.when(self._any(failed)):
                bits = f.op(f"i{self._lanes}", f"bitcast {failed} to i{self._lanes}")
                lane = f.call(bits.type, f"llvm.cttz.{bits.type}", bits, Value("i1", "0"))
                values = [f.splat(self.value(value), self._lanes) for value in s.values[:FAULT_VALUES]]
                self.fault(s, [f.op("i64", f"extractelement {value}, {lane}") for value in values])
        else:
            super().statement(s)

    def _addresses(self, place: Place, indices: Sequence[ir.Expr], values: Sequence[Value]) -> Value:
        """One address if the lanes' elements are adjacent, and else one for each lane."""
        assert self._axis is not None
        own, step, firsts = self._map.indices[self._axis], 0, []
        for index, stride in zip(indices, place.strides, strict=True):
            form = affine.linear(index, self._formulas)
            rest = affine.Linear({term: n for term, n in form.terms.items() if term != own}, form.offset)
            factor = form.terms.get(own, 0)
            if self._varies(*rest.terms) or (factor and not isinstance(stride, int)):
                break
            step += factor * stride if isinstance(stride, int) else 0
            firsts.append(self.f.add(self.value(rest.expression()), self.f.mul(self._start, factor)))
        else:
            if step == 1:
                return self.address(place, firsts)
        return self.f.splat(self.address(place, values), self._lanes)

    def _repeated(self, node: ir.Load, indices: Sequence[Value], fixed: bool) -> Value | None:
        """`x[i, j // 2]` as one short load and a shuffle, if this vector starts where a run of equal indices does."""
        assert self._axis is not None
        place = self.place(node.memory)
        found = repetition(node.indices[-1], self._map.indices[self._axis], self._formulas)
        if not found or place.strides[-1] != 1 or self._varies(*node.indices[:-1], *found.terms):
            return None
        if not found.suits(self._width, self.layout.facts()):
            return None
        first = [self.f.op("i64", f"extractelement {index}, i32 0") if index.lanes else index for index in indices]
        distinct = self.read(self.address(place, first), node.dtype, -(-self._lanes // found.times), fixed=fixed)
        return self.f.shuffle(distinct, None, [lane // found.times for lane in range(self._lanes)])

    def load(self, node: ir.Load) -> Value:
        indices, memory = [self.value(index) for index in node.indices], node.memory
        fixed = not isinstance(memory, ir.Tensor) and walk.storage(memory) not in self._written
        if not any(index.lanes for index in indices):
            return self.load_one(node, indices, fixed)
        if node.pad is None and not self._mask and (repeated := self._repeated(node, indices, fixed)):
            return repeated
        pointer = self._addresses(self.place(memory), node.indices, indices)
        if (
            isinstance(memory, ir.Slot)
            and memory.ring in self.layout.references
            and self.is_viewed(memory.ring)
            and not pointer.lanes
        ):
            self._prefetch(memory, indices)
        if node.pad is None:
            return self.read(pointer, node.dtype, self._lanes, self._mask, fixed)
        mask = self._masked(self.inside(memory, indices))
        return self.f.select(mask, self.read(pointer, node.dtype, self._lanes, mask), self.constant(node.pad))

    def store(self, s: ir.Store) -> None:
        if not self._lanes:
            super().store(s)
            return
        indices = [self.value(index) for index in s.indices]
        mask = self._masked(self.inside(s.memory, indices)) if s.guarded else self._mask
        value = self.f.splat(self.value(s.value), self._lanes)
        pointer = self._addresses(self.place(s.memory), s.indices, indices)
        if not isinstance(s.memory, ir.Slot) or s.memory not in self._results or pointer.lanes:
            self.write(value, pointer, s.memory.dtype, mask)
            return
        for _ in [None] if mask else self._results[s.memory].unless_streamed(value, pointer, s.memory.dtype.itemsize):
            self.write(value, pointer, s.memory.dtype, mask)
            self._prefetch(s.memory, indices)

    def _streaming(self, slot: ir.Slot) -> Streaming:
        """For a slot that may be a window on the tensor that it is bound for."""
        forwarded, place = self.layout.forwarded_outputs[slot.ring], self.place(slot)
        streaming = Streaming(self, forwarded.destination, place.along(ex.squeezed(forwarded.copy.src).axes))
        streaming.only_if(self.f.compare("eq", place.pointer, self.recall((slot.ring, "destination"), "ptr")))
        return streaming

    def _prefetch(self, slot: ir.Slot, indices: Sequence[Value]) -> None:
        """Prefetch a few rows on, which may be in the next block, so that memory is busy while the arithmetic is."""
        f, place = self.f, self.place(slot)
        at = [f.op("i64", f"extractelement {index}, i32 0") if index.lanes else index for index in indices]
        pointer, long = self.recall((slot, "upcoming"), "ptr"), [a for a, size in enumerate(slot.shape) if size > 1]
        rows = slot.shape[long[0]] if len(long) > 1 else 1
        ahead = min(rows, _ROWS_AHEAD, -(-_BYTES_AHEAD * rows // slot.ring.slot_bytes))
        if len(long) > 1:
            further = f.add(at[long[0]], ahead)
            within = f.compare("slt", further, rows)
            pointer = f.select(within, place.pointer, pointer)
            at[long[0]] = f.select(within, further, f.add(further, -rows))
        self.prefetch(self.address(place._replace(pointer=pointer), at), 1 if ahead <= _WAYS else 2)
