"""Reading and writing elements, wherever they live: in registers, shared memory, the workspace or a tensor."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

from corelane.codegen.cuda import fragments, ptx
from corelane.codegen.cuda.arithmetic import Index
from corelane.codegen.cuda.frame import LaunchFrame
from corelane.codegen.cuda.plan import LaunchPlan, Role
from corelane.codegen.cuda.storage import Storage
from corelane.codegen.cuda.team import Team
from corelane.codegen.llvm.builder import Function, Value, i32, memory_type, register_type
from corelane.dataflow import ir
from corelane.dataflow.analysis.ranges import ANY_POWER, alignment
from corelane.dataflow.ir import expressions as ex

Cell = tuple[int, ...]  # a register of a buffer, named by its offsets in the buffer's layout


@dataclass
class MapPoint:
    """One index of a map, as one thread works on it."""

    indices: dict[ir.Expr, Index]
    offsets: dict[ir.Expr, int]
    values: dict[ir.Var, Value] = field(default_factory=dict)  # variables that are assigned once
    places: dict[ir.Var, Value] = field(default_factory=dict)  # the others
    loaded: dict[int, Value] = field(default_factory=dict)  # by the id of a Load that was done with its neighbours


class MemoryEmitter(Team):
    def __init__(self, function: Function, plan: LaunchPlan, frame: LaunchFrame, role: Role) -> None:
        super().__init__(function, plan, frame, role)
        self.registers = role.fragments.registers
        self.element: MapPoint | None = None
        self._views: dict[ir.Memory, tuple[Storage, Value]] = {}
        for var, value in frame.scalars.items():
            function.store(value, self.variable(var))

    def enter(self, element: MapPoint | None) -> None:
        self.element, self.bound = element, element.indices if element else {}

    # Variables.

    def variable(self, var: ir.Var) -> Value:
        if self.element and var in self.element.places:
            return self.element.places[var]
        return self.place(var, register_type(var.dtype))

    def leaf(self, node: ir.Var | ir.CoreIndex | ir.SlotNumber) -> Value:
        f = self.f
        if isinstance(node, ir.CoreIndex):
            number = f.binary("urem" if node.axis else "udiv", self.frame.core, self.plan.launch.grid[1])
            return f.convert("zext", number, "i64")
        if isinstance(node, ir.SlotNumber):
            return f.load("i64", self.place((node.slot, "number"), "i64"))
        if node in self.bound:
            return f.convert("sext", self.whole(self.bound[node], "i32"), "i64")
        if self.element and node in self.element.values:
            return self.element.values[node]
        return f.load(register_type(node.dtype), self.variable(node))

    def load(self, node: ir.Load) -> Value:
        memory = node.memory
        if self.element and id(node) in self.element.loaded:
            return self.element.loaded[id(node)]
        if memory in self.registers:
            return self.get(memory, self.cell(node.indices))
        at = [self.index(index) for index in node.indices]
        if self.element is None and isinstance(memory, ir.Tensor) and memory not in self.plan.constant:
            # Another core may be writing it, and the threads must still agree on what they saw.
            return self.by_leader(register_type(node.dtype), lambda: self.read(memory, at, pad=node.pad, fresh=True)[0])
        return self.read(memory, at, pad=node.pad)[0]

    # Registers.

    def cell(self, indices: Sequence[ir.Expr]) -> Cell:
        offsets, forms = self.element.offsets if self.element else {}, map(self.form, indices)
        return tuple(form.offset + sum(weight * offsets[at] for at, weight in form.terms.items()) for form in forms)

    def _half(self, buffer: ir.Memory, cell: Cell) -> tuple[Value, int] | None:
        """For a packed buffer, the element's word and its shift in that."""
        assert isinstance(buffer, ir.Buffer)
        if not fragments.is_packed(buffer, self.registers[buffer]):
            return None
        axis = max(n for n, size in enumerate(buffer.shape) if size > 1)
        even = (*cell[:axis], cell[axis] & -2, *cell[axis + 1 :])
        return self.place((buffer, even), "i32", zeroed=False), cell[axis] % 2 * 16

    def word(self, buffer: ir.Memory, cell: Cell) -> Value:
        half = self._half(buffer, cell)
        assert half is not None
        return self.f.load("i32", half[0])

    def get(self, buffer: ir.Memory, cell: Cell) -> Value:
        f, type = self.f, register_type(buffer.dtype)
        if half := self._half(buffer, cell):
            return f.convert("trunc", f.binary("lshr", f.load("i32", half[0]), half[1]), "i16")
        return f.load(type, self.place((buffer, cell), type, zeroed=False))

    def put(self, buffer: ir.Memory, values: dict[Cell, Value]) -> None:
        f, words = self.f, dict[Value, dict[int, Value]]()
        for cell, value in values.items():
            if half := self._half(buffer, cell):
                words.setdefault(half[0], {})[half[1]] = value
            else:
                f.store(value, self.place((buffer, cell), value.type, zeroed=False))
        for place, halves in words.items():
            if len(halves) == 1:
                old = self.unpack([f.op("i32", f"freeze {f.load('i32', place)}")], 16, "i16")
                halves = {0: old[0], 16: old[1]} | halves
            f.store(self.pack([halves[0], halves[16]])[0], place)

    # Addresses.

    def view(self, buffer: ir.Buffer, home: Storage, start: Value) -> ir.Buffer:
        """Let a new buffer name a block that is not this core's own."""
        self._views[buffer] = replace(home, shared=start.type != ptx.GLOBAL), start
        return buffer

    def storage(self, memory: ir.Memory) -> Storage:
        return self._views[memory][0] if memory in self._views else self.plan.home(memory)

    def position(self, slot: ir.Slot) -> Value:
        return self.f.load("i32", self.place((slot, "position"), "i32"))

    def base(self, memory: ir.Memory) -> Value:
        """Where a buffer or slot starts."""
        if memory in self._views:
            return self._views[memory][1]
        return self.start(self.storage(memory), self.position(memory) if isinstance(memory, ir.Slot) else None)

    def start(self, home: Storage, position: Value | None = None, core: Value | None = None) -> Value:
        """Where a memory starts, or its slot at a position, on this core or on another."""
        f = self.f
        if home.shared:
            start = self.in_shared(home.offset, core)
        else:
            cores = f.mul(f.convert("zext", core or self.frame.core, "i64"), self.plan.core_bytes)
            start = f.offset(self.frame.workspace, f.add(cores, self.frame.layout.cores + home.offset))
        return f.offset(start, f.mul(position, home.slot_bytes)) if position and home.depth > 1 else start

    def in_shared(self, offset: int, core: Value | None = None) -> Value:
        """An address in the shared memory of this core, or of another in its cluster."""
        f, here = self.f, self.f.offset(self.frame.shared, i32(offset))
        return f.call(ptx.CLUSTER, "llvm.nvvm.mapa.shared.cluster", here, self.frame.rank_of(core)) if core else here

    def address(self, memory: ir.Memory, at: Sequence[Index], swizzle: bool = True) -> Value:
        f = self.f
        if isinstance(memory, ir.Tensor):
            return self._tensor_address(memory, at)
        home = self.storage(memory)
        row, column = Index(), at[home.order[-1]] if home.order else Index()
        for axis in home.order[:-1]:
            row = self.sum(row, at[axis], home.row_stride(axis))
        # Whole panels and whole swizzle patterns are a constant distance, whatever the thread adds to them.
        panels, near = divmod(column.offset, home.panel) if home.panel < home.columns or home.swizzled else (0, 0)
        eights, above = divmod(row.offset, 8) if home.swizzled else (0, 0)
        fixed = panels * home.panel_bytes + eights * 8 * home.pitch
        if not home.swizzled:
            fixed += row.offset * home.pitch
        rows = self.whole(row._replace(offset=above), "i32")
        if home.panel == home.columns and not home.swizzled:
            fixed += column.offset * home.itemsize
            within = f.mul(self.whole(column._replace(offset=0), "i32"), home.itemsize)
        else:
            columns = self.whole(column._replace(offset=near), "i32")
            within = f.mul(f.binary("and", columns, home.panel - 1), home.itemsize)
            if home.swizzled and swizzle:
                phase = f.binary("lshr", f.binary("and", rows, 7), (128 // home.pitch).bit_length() - 1)
                within = f.binary("xor", within, f.binary("shl", phase, 4))
            within = f.add(within, f.mul(f.binary("ashr", columns, home.panel.bit_length() - 1), home.panel_bytes))
        return f.offset(f.offset(self.base(memory), f.add(f.mul(rows, home.pitch), within)), i32(fixed))

    def _tensor_address(self, tensor: ir.Tensor, at: Sequence[Index]) -> Value:
        f, total, result = self.f, Index(), self.frame.tensors[tensor]
        element = memory_type(tensor.dtype)
        for index, stride in zip(at, tensor.strides, strict=True):
            if (step := ex.constant(stride)) is None:
                result = f.offset(result, f.mul(self.whole(index), self.value(stride)), element)
            else:
                total = self.sum(total, index, step)
        return f.offset(f.offset(result, self.whole(total._replace(offset=0)), element), total.offset, element)

    def inside(self, memory: ir.Memory, at: Sequence[Index]) -> Value | None:
        sizes = [self.value(size) if (n := ex.constant(size)) is None else n for size in map(ex.index, memory.shape)]
        return self.both(*map(self.below, at, sizes))

    def width(self, memory: ir.Memory, at: Sequence[Index], axis: int | None, count: int) -> int:
        """How many of `count` elements along `axis` one instruction can move."""
        if axis is None or count == 1:
            return 1
        limits = [16 // memory.dtype.itemsize, alignment(count), at[axis].alignment]
        if not isinstance(memory, ir.Tensor):
            home = self.storage(memory)
            return min(*limits, alignment(home.panel)) if home.column_axis == axis else 1
        if memory.strides[axis] != ex.ONE or memory.name in self.plan.context.irregular:
            return 1
        for n, stride in enumerate(memory.strides):  # a stride that comes at launch is checked then
            step = ex.constant(stride)
            if n != axis and memory.shape[n] != ex.ONE:
                limits.append(ANY_POWER if step is None else alignment(step) * at[n].alignment)
        return min(limits)

    # Memory.

    def straddles(self, memory: ir.Memory, axis: int | None, width: int) -> bool:
        """Whether an aligned vector can be partly inside."""
        if axis is None or width == 1:
            return False
        known = ex.constant(ex.index(memory.shape[axis]))
        return known is None or known % width != 0

    def read(
        self,
        memory: ir.Memory,
        at: Sequence[Index],
        axis: int | None = None,
        count: int = 1,
        pad: ir.Const | None = None,
        fresh: bool = False,
    ) -> list[Value]:
        """`count` elements along `axis`. With a `pad`, they may be out of range."""
        f, width, type = self.f, self.width(memory, at, axis, count), register_type(memory.dtype)
        result: list[Value] = []
        for first in range(0, count, width):
            start = moved(at, axis, first)
            inside = self.inside(memory, moved(start, axis, width - 1)) if pad else None
            if not (inside and self.straddles(memory, axis, width)):
                result += self._read(memory, start, width, inside, pad, fresh)
                continue
            places = [f.variable(type) for _ in range(width)]
            for whole in f.branches(inside):
                singly = (self.read(memory, moved(start, axis, n), pad=pad)[0] for n in range(width))
                for place, value in zip(places, self._read(memory, start, width) if whole else singly, strict=True):
                    f.store(value, place)
            result += [f.load(type, place) for place in places]
        return result

    def _read(
        self,
        memory: ir.Memory,
        at: Sequence[Index],
        width: int,
        inside: Value | None = None,
        pad: ir.Const | None = None,
        fresh: bool = False,
    ) -> list[Value]:
        f, address, nbytes = self.f, self.address(memory, at), width * memory.dtype.itemsize
        word, words = f"i{min(nbytes, 4) * 8}", max(nbytes // 4, 1)
        constant = memory in self.plan.constant
        if inside and pad:
            held = "i16" if nbytes == 1 else word  # there are no 8-bit registers
            fill = [ptx.resized(f, part, held) for part in self.pack([self.constant(pad)] * width)]
            space = "shared" if address.type == ptx.SHARED else "global.nc" if constant else "global"
            shape = f"{f'.v{words}' * (words > 1)}.b{word[1:]} {ptx.operands(0, words)}"
            text = f"@${words + 1} ld{'.volatile' * fresh}.{space}{shape}, [${words}];"
            loaded = [ptx.resized(f, w, word) for w in ptx.asm(f, text, address, inside, tied=fill, pure=constant)]
        else:
            type = f"<{words} x i32>" if words > 1 else word
            note = ", !invariant.load !{}" if constant else ""
            whole = f.op(type, f"load {'volatile ' * fresh}{type}, {address}, align {nbytes}{note}")
            loaded = [f.op(word, f"extractelement {whole}, i32 {n}") for n in range(words)] if words > 1 else [whole]
        return self.unpack(loaded, memory.dtype.bits, register_type(memory.dtype))

    def write(
        self,
        memory: ir.Memory,
        at: Sequence[Index],
        values: Sequence[Value],
        axis: int | None = None,
        guarded: bool = False,
    ) -> None:
        """Elements along `axis`. If `guarded`, those out of range are dropped."""
        width = self.width(memory, at, axis, len(values))
        for first in range(0, len(values), width):
            start, part = moved(at, axis, first), values[first : first + width]
            inside = self.inside(memory, moved(start, axis, width - 1)) if guarded else None
            if not (inside and self.straddles(memory, axis, width)):
                self._write(self.address(memory, start), part, inside)
                continue
            for whole in self.f.branches(inside):
                if whole:
                    self._write(self.address(memory, start), part, None)
                for n, value in enumerate(() if whole else part):
                    self.write(memory, moved(start, axis, n), [value], guarded=True)

    def _write(self, address: Value, values: Sequence[Value], inside: Value | None) -> None:
        f, words = self.f, self.pack(values)
        whole = words[0] if len(words) == 1 else Value(f"<{len(words)} x i32>", "poison")
        for n, word in enumerate(words if len(words) > 1 else ()):
            whole = f.op(whole.type, f"insertelement {whole}, {word}, i32 {n}")
        with self.only(inside):
            f.store(whole, address, len(words) * int(words[0].type[1:]) // 8)

    def origin(self, region: ir.Region) -> list[Index]:
        return [self.index(at) for at in region.origin]

    def within(self, region: ir.Region, origin: Sequence[Index], at: Sequence[Index]) -> list[Index]:
        """The memory's indices for the element `at` of a region that starts at `origin`."""
        result = list(origin)
        for axis, index in zip(region.axes, at, strict=True):
            result[axis] = self.sum(result[axis], index)
        return result


def moved(at: Sequence[Index], axis: int | None, distance: int) -> list[Index]:
    return [index.plus(distance) if n == axis else index for n, index in enumerate(at)]


def region_element(region: ir.Region, offsets: Sequence[int]) -> Cell:
    """The register that holds an element of a whole buffer's region."""
    along = dict(zip(region.axes, offsets, strict=True))
    return tuple(along.get(axis, 0) for axis in range(len(region.origin)))
