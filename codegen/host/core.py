"""A function that runs on one core: how it reaches variables, tensors and local memory."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple, TypeAlias

from corelane.codegen.host.layout import LaunchLayout
from corelane.codegen.host.records import FRAME, STATE, WORKER
from corelane.codegen.llvm.builder import Value, i32, i64, literal, mangled, memory_type, register_type, vector
from corelane.codegen.llvm.scalar import Lowering
from corelane.dataflow import ir
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir.dtypes import DType, bool_, float64

Index: TypeAlias = Value | int
TRUE = Value("i1", "1")
PARAMETERS = ("ptr", "ptr | noalias", "ptr | noalias", "ptr")  # the state, the worker, the core's frame and its data


class Place(NamedTuple):
    """An array in memory. Strides count elements."""

    pointer: Value
    strides: tuple[Index, ...]
    dtype: DType

    def along(self, axes: Sequence[int | None]) -> Place:
        return Place(self.pointer, tuple(0 if axis is None else self.strides[axis] for axis in axes), self.dtype)


def unit_axis(strides: Sequence[Index], shape: Sequence[int]) -> int | None:
    """The last long axis along which elements are known to be adjacent."""
    return max((axis for axis, stride in enumerate(strides) if stride == 1 and shape[axis] > 1), default=None)


class Core(Lowering):
    """It returns true if the launch is stopping."""

    def __init__(self, layout: LaunchLayout, name: str, prefix: str = "internal") -> None:
        suffix = f"noinline {layout.cpu.attributes}"
        super().__init__(layout.module.function(f"launch{layout.number}.{name}", PARAMETERS, "i1", prefix, suffix))
        self.layout, self.cpu, self.native_half = layout, layout.cpu, layout.cpu.native_half
        self.state, self.worker, self.frame, self.data = self.f.args
        self._once: dict[Hashable, Value] = {}

    def once(self, key: Hashable, make: Callable[[], Value]) -> Value:
        """A value that is worked out at the function's start."""
        if key not in self._once:
            with self.f.at_entry():
                self._once[key] = make()
        return self._once[key]

    def word(self, key: Hashable, size: int = 8) -> Value:
        """The address of something in this core's frame. Programs may use the same variable, and each has its own."""
        key = (self.layout.program, key) if isinstance(key, ir.Var) else key
        return self.f.offset(self.frame, self.layout.frame.offset(key, size))

    def recall(self, key: Hashable, type: str) -> Value:
        """A word of the frame. Only a program changes its frame, so any other function reads it once."""
        return self.once(key, lambda: self.f.load(type, self.word(key)))

    def _argument(self, position: int, type: str) -> Value:
        f = self.f
        table = self.once("arguments", lambda: STATE.get(f, self.state, "arguments", "ptr"))
        return self.once(("argument", position), lambda: f.load(type, f.offset(table, 8 * position)))

    @property
    def index(self) -> Value:
        return self.once("index", lambda: FRAME.get(self.f, self.frame, "index"))

    def scratch(self, key: Hashable, size: int) -> Value:
        """Memory of this thread's, good until the statement ends."""
        base = self.once("scratch", lambda: WORKER.get(self.f, self.worker, "scratch", "ptr"))
        return self.f.offset(base, self.layout.scratch.offset((key, size), size))

    def leaf(self, node: ir.Var | ir.CoreIndex | ir.SlotNumber) -> Value:
        kernel, f = self.layout.kernel, self.f
        if isinstance(node, ir.CoreIndex):
            return f.binary("urem" if node.axis else "udiv", self.index, self.layout.launch.grid[1])
        if isinstance(node, ir.SlotNumber):
            return self.recall((node.slot, "number"), "i64")
        if node not in kernel.scalars:
            return self.recall(node, register_type(node.dtype))
        position = len(kernel.tensors) + kernel.scalars.index(node)
        if node.dtype.is_float:
            return self.cast(self._argument(position, "double"), float64, node.dtype)
        return f.convert("trunc", self._argument(position, "i64"), register_type(node.dtype))

    def index_value(self, node: ir.Expr) -> Index:
        known = ex.constant(node)
        return self.value(node) if known is None else known

    # Places.

    def place(self, memory: ir.Memory) -> Place:
        if isinstance(memory, ir.Tensor):
            pointer = self._argument(self.layout.kernel.tensors.index(memory), "ptr")
            return Place(pointer, tuple(map(self.index_value, memory.strides)), memory.dtype)
        strides: tuple[Index, ...] = ex.constant_strides(memory.shape)
        if isinstance(memory, ir.Buffer):
            pointer = self.f.offset(self.data, self.layout.data.offset(memory, memory.nbytes))
            return Place(pointer, strides, memory.dtype)
        if self.is_viewed(memory.ring):  # the slot may be a window on the tensor, whose last long axis is dense
            last = unit_axis(strides, memory.shape)
            varies = [size > 1 and axis != last for axis, size in enumerate(memory.shape)]
            strides = tuple(self.recall((memory, n), "i64") if varies[n] else s for n, s in enumerate(strides))
        return Place(self.recall((memory, "pointer"), "ptr"), strides, memory.dtype)

    def is_viewed(self, ring: ir.Ring) -> bool:
        reference = self.layout.references.get(ring)
        if reference is None or reference.packed:
            return ring in self.layout.forwarded_outputs
        axes = reference.source.region.axes
        return not axes or reference.source.tensor.strides[axes[-1]] == ex.ONE

    def looks_ahead(self, ring: ir.Ring) -> bool:
        """Whether the consumer prefetches the ring's next block while it works on this one."""
        reference = self.layout.references.get(ring)
        return ring.depth > 1 and reference is not None and (self.is_viewed(ring) or reference.packed is not None)

    def prefetch(self, pointer: Value, level: int = 1) -> None:
        self.f.call("void", "llvm.prefetch.p0", pointer, i32(0), i32(4 - level), i32(1))

    def address(self, place: Place, indices: Sequence[Index]) -> Value:
        f, known, total = self.f, 0, None
        for index, stride in zip(indices, place.strides, strict=True):
            if isinstance(index, int) and isinstance(stride, int):
                known += index * stride
            elif index != 0 and stride != 0:
                term = f.mul(stride, index) if isinstance(index, int) else f.mul(index, stride)
                total = term if total is None else f.add(total, term)
        element = memory_type(place.dtype)
        return f.offset(place.pointer if total is None else f.offset(place.pointer, total, element), known, element)

    def moved(self, place: Place, indices: Sequence[Index]) -> Place:
        return Place(self.address(place, indices), place.strides, place.dtype)

    def region_place(self, region: ir.Region) -> Place:
        origin = [self.index_value(at) for at in region.origin]
        return self.moved(self.place(region.memory), origin).along(region.axes)

    # Elements. In memory a bool is a byte, and a vector has only its elements' alignment.

    def read(
        self, pointer: Value, dtype: DType, lanes: int = 0, mask: Value | None = None, fixed: bool = False
    ) -> Value:
        """`lanes` adjacent elements, or one at each of a vector of addresses. `fixed` lets LLVM move the load."""
        f = self.f
        type = vector(memory_type(dtype), lanes or pointer.lanes)
        if pointer.lanes or mask:
            wanted = f.splat(mask or TRUE, lanes or pointer.lanes)
            name = f"llvm.masked.{'gather' if pointer.lanes else 'load'}.{mangled(type)}.{mangled(pointer.type)}"
            value = f.call(type, name, pointer, i32(dtype.itemsize), wanted, literal(type, 0))
        else:
            value = f.op(type, f"load {type}, {pointer}, align {dtype.itemsize}" + ", !invariant.load !{}" * fixed)
        return f.compare("ne", value, 0) if dtype is bool_ else value

    def write(self, value: Value, pointer: Value, dtype: DType, mask: Value | None = None) -> None:
        f = self.f
        value = f.convert("zext", value, "i8") if dtype is bool_ else value
        if pointer.lanes or mask:
            types = f"{mangled(value.type)}.{mangled(pointer.type)}"
            name = f"llvm.masked.{'scatter' if pointer.lanes else 'store'}.{types}"
            f.call("void", name, value, pointer, i32(dtype.itemsize), f.splat(mask or TRUE, value.lanes))
        else:
            f.store(value, pointer, dtype.itemsize)

    def inside(self, memory: ir.Memory, indices: Sequence[Value]) -> Value:
        result = TRUE
        for index, size in zip(indices, memory.shape, strict=True):
            result = self.f.binary("and", result, self.f.compare("ult", index, self.index_value(ex.index(size))))
        return result

    def load(self, node: ir.Load) -> Value:
        return self.load_one(node, [self.value(index) for index in node.indices])

    def load_one(self, node: ir.Load, indices: Sequence[Value], fixed: bool = False) -> Value:
        pointer = self.address(self.place(node.memory), indices)
        if node.pad is None:
            return self.read(pointer, node.dtype, fixed=fixed)
        inside = self.inside(node.memory, indices)
        value = self.read(self.f.select(inside, pointer, self.state), node.dtype)  # any readable address will do
        return self.f.select(inside, value, self.constant(node.pad))

    def operation(self, name: str, dtype: DType, args: Sequence[Value]) -> Value:
        f = self.f
        if dtype is float64 and name in _LIBM:
            return self._each_lane(name, f.alike(*args))
        if name == "ldexp" and self.cpu.vector_bytes == 64 and args[0].type == args[1].type == "<16 x float>":
            scalef, every_lane = "llvm.x86.avx512.mask.scalef.ps.512", Value("i16", "-1")
            return f.call(args[0].type, scalef, *args, args[0], every_lane, i32(4))
        return super().operation(name, dtype, args)

    def _each_lane(self, name: str, args: Sequence[Value]) -> Value:
        f = self.f
        if not args[0].lanes:
            return f.call("double", name, *args)
        result = Value(args[0].type, "poison")
        for lane in range(args[0].lanes):
            value = f.call("double", name, *(f.op("double", f"extractelement {arg}, i32 {lane}") for arg in args))
            result = f.op(result.type, f"insertelement {result}, {value}, i32 {lane}")
        return result

    def fault(self, statement: ir.Stmt, values: Sequence[Value] = ()) -> None:
        f = self.f
        with f.when(f.call("i1", "corelane_fault", self.state, i64(self.layout.site[statement]), self.index)):
            for n, value in enumerate(values):
                STATE.put(f, self.state, f"value{n}", value)
        f.terminate("ret i1 1")

    def call(self, other: Core) -> Value:
        return self.f.call("i1", other.f.name, *self.f.args)


# In float64 the C library rounds these better than our formulas do.
_LIBM = frozenset(("sin", "cos", "tan", "pow", "erf", "atan2"))
