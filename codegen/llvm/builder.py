"""Writing LLVM IR as text, and handing it to LLVM.

Text is several times quicker to build than `llvmlite.ir`'s objects, and can say all that LLVM can.
"""

from __future__ import annotations

import os
import struct
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple

from corelane.dataflow.ir.dtypes import DType, bool_

LOCK = threading.RLock()
"""Hold it while calling LLVM: its objects share one context, which is not safe for threads."""
os.register_at_fork(before=LOCK.acquire, after_in_parent=LOCK.release, after_in_child=LOCK.release)


class Value(NamedTuple):
    """An operand. In an f-string it is `type ref`."""

    type: str
    ref: str

    def __str__(self) -> str:
        return f"{self.type} {self.ref}"

    @property
    def lanes(self) -> int:
        """0 for a scalar."""
        return int(self.type[1:].partition(" ")[0]) if self.type[0] == "<" else 0

    @property
    def element(self) -> str:
        return self.type[:-1].rpartition(" x ")[2] if self.type[0] == "<" else self.type


def vector(element: str, lanes: int) -> str:
    return f"<{lanes} x {element}>" if lanes else element


def lane_numbers(lanes: int) -> Value:
    return Value(vector("i64", lanes), f"<{', '.join(f'i64 {n}' for n in range(lanes))}>")


def memory_type(dtype: DType) -> str:
    """A narrow float is its bits, since it is only ever moved and converted."""
    return {"float32": "float", "float64": "double"}.get(dtype.name, f"i{dtype.bits}")


def register_type(dtype: DType) -> str:
    return "i1" if dtype is bool_ else memory_type(dtype)


def mangled(type: str) -> str:
    """A type as an intrinsic's name spells it."""
    value = Value(type, "")
    element = {"half": "f16", "float": "f32", "double": "f64", "ptr": "p0"}.get(value.element, value.element)
    return f"v{value.lanes}{element}" if value.lanes else element


def literal(type: str, number: float) -> Value:
    """A constant, in every lane if the type is a vector."""
    element = Value(type, "").element
    if element in ("float", "double"):
        exact = struct.unpack("f", struct.pack("f", number))[0] if element == "float" else float(number)
        text = "0x" + struct.pack(">d", exact).hex()
    else:
        text = str(int(number))
    return Value(type, text if element == type else f"splat ({element} {text})")


def i64(number: Value | int) -> Value:
    """A constant. What is an operand already stays as it is."""
    return number if isinstance(number, Value) else Value("i64", str(number))


def i32(number: int) -> Value:
    return Value("i32", str(number))


class Module:
    def __init__(self, triple: str = "") -> None:
        self.lines = [f'target triple = "{triple}"'] if triple else []  # globals, metadata and other text
        self.functions: dict[str, Function] = {}
        self.declarations: dict[str, str] = {}

    def function(
        self, name: str, params: Sequence[str], result: str = "void", prefix: str = "", suffix: str = ""
    ) -> Function:
        """Start a function. A parameter is a type, perhaps followed by ` | attributes`. `prefix` holds linkage and
        calling convention, and `suffix` attributes."""
        self.functions[name] = Function(self, name, params, result, prefix, suffix)
        return self.functions[name]

    def __str__(self) -> str:
        missing = (text for name, text in self.declarations.items() if name not in self.functions)
        return "\n".join([*self.lines, *missing, *map(str, self.functions.values())]) + "\n"


class Function:
    """A function under construction. Variables are `alloca`s, which LLVM turns into registers."""

    def __init__(self, module: Module, name: str, params: Sequence[str], result: str, prefix: str, suffix: str):
        self.module, self.name = module, name
        self.args: list[Value] = []
        self._params: list[str] = []
        self._head, self._suffix = f"define {prefix} {result} @{name}", suffix
        self.entry: list[str] = []  # runs first, whatever is being emitted now
        self._lines: list[str] = []
        self._count = 0
        for param in params:
            self.parameter(param)

    def __str__(self) -> str:
        body = "\n".join([*self.entry, *self._lines])
        return f"{self._head}({', '.join(self._params)}) {self._suffix} {{\nentry:\n{body}\n}}\n"

    def parameter(self, param: str) -> Value:
        type, _, attributes = param.partition(" | ")
        self.args.append(Value(type, f"%p{len(self.args)}"))
        self._params.append(f"{type} {attributes} {self.args[-1].ref}")
        return self.args[-1]

    def fresh(self, stem: str) -> str:
        self._count += 1
        return f"{stem}{self._count}"

    def emit(self, instruction: str) -> None:
        self._lines.append("  " + instruction)

    def op(self, type: str, instruction: str) -> Value:
        """Emit an instruction whose result has this type."""
        result = Value(type, self.fresh("%v"))
        self._lines.append(f"  {result.ref} = {instruction}")
        return result

    @contextmanager
    def at_entry(self) -> Iterator[None]:
        """Emit straight-line code at the function's start."""
        lines, self._lines = self._lines, self.entry
        try:
            yield
        finally:
            self._lines = lines

    # Values. A scalar operand beside a vector one is repeated in every lane, and a Python number is a literal.

    def splat(self, value: Value, lanes: int) -> Value:
        if value.lanes == lanes or not lanes:
            return value
        type = vector(value.type, lanes)
        if value.ref[0] not in "%@":
            return Value(type, f"splat ({value})")
        first = self.op(type, f"insertelement {type} poison, {value}, i32 0")
        return self.op(type, f"shufflevector {first}, {type} poison, <{lanes} x i32> zeroinitializer")

    def alike(self, *values: Value | float) -> list[Value]:
        given = [value for value in values if isinstance(value, Value)]
        lanes = max(value.lanes for value in given)
        return [self.splat(v if isinstance(v, Value) else literal(given[-1].element, v), lanes) for v in values]

    def binary(self, opcode: str, a: Value | float, b: Value | float) -> Value:
        a, b = self.alike(a, b)
        return self.op(a.type, f"{opcode} {a}, {b.ref}")

    def add(self, a: Value | int, b: Value | int) -> Value:
        return a if isinstance(a, Value) and b == 0 else self.binary("add", a, b)

    def mul(self, a: Value | int, b: Value | int) -> Value:
        return a if isinstance(a, Value) and b == 1 else self.binary("mul", a, b)

    def compare(self, predicate: str, a: Value | float, b: Value | float) -> Value:
        """`predicate` is LLVM's, such as "slt" or "oeq"."""
        a, b = self.alike(a, b)
        opcode = "fcmp" if a.element in ("float", "double") else "icmp"
        return self.op(vector("i1", a.lanes), f"{opcode} {predicate} {a}, {b.ref}")

    def select(self, condition: Value, a: Value | float, b: Value | float) -> Value:
        a, b = (self.splat(value, condition.lanes) for value in self.alike(a, b))
        return self.op(a.type, f"select {condition}, {a}, {b}")

    def convert(self, opcode: str, value: Value, element: str) -> Value:
        type = vector(element, value.lanes)
        return value if type == value.type else self.op(type, f"{opcode} {value} to {type}")

    def shuffle(self, a: Value, b: Value | None, lanes: Sequence[int]) -> Value:
        order = f"<{len(lanes)} x i32> <{', '.join(f'i32 {lane}' for lane in lanes)}>"
        return self.op(vector(a.element, len(lanes)), f"shufflevector {a}, {b or a.type + ' poison'}, {order}")

    def call(self, result: str, name: str, *args: Value) -> Value:
        """Call a function, declaring it if the module does not define it."""
        self.module.declarations.setdefault(name, f"declare {result} @{name}({', '.join(arg.type for arg in args)})")
        instruction = f"call {result} @{name}({', '.join(map(str, args))})"
        if result != "void":
            return self.op(result, instruction)
        self.emit(instruction)
        return Value("void", "")

    def intrinsic(self, name: str, *args: Value | float) -> Value:
        """An `llvm.` function whose operands and result have one type."""
        values = self.alike(*args)
        return self.call(values[0].type, f"llvm.{name}.{mangled(values[0].type)}", *values)

    # Memory.

    def variable(self, type: str, initial: Value | None = None) -> Value:
        with self.at_entry():
            place = self.op("ptr", f"alloca {type}")
        if initial:
            self.store(initial, place)
        return place

    def offset(self, pointer: Value, count: Value | int, element: str = "i8") -> Value:
        count = i64(count)
        if count.ref == "0":
            return pointer
        type = vector(pointer.element, pointer.lanes or count.lanes)
        return self.op(type, f"getelementptr {element}, {pointer}, {count}")

    def load(self, type: str, pointer: Value, align: int = 0) -> Value:
        return self.op(type, f"load {type}, {pointer}" + (f", align {align}" if align else ""))

    def store(self, value: Value, pointer: Value, align: int = 0) -> None:
        self.emit(f"store {value}, {pointer}" + (f", align {align}" if align else ""))

    # Control flow.

    def place(self, label: str) -> None:
        """Start a block, which the code so far falls into."""
        self.emit(f"br label %{label}")
        self._lines.append(f"{label}:")

    def terminate(self, instruction: str) -> None:
        """End the block. What is emitted next, up to the next `place`, is unreachable."""
        self.emit(instruction)
        self._lines.append(self.fresh("dead") + ":")

    def jump(self, label: str) -> None:
        self.terminate(f"br label %{label}")

    def jump_unless(self, condition: Value, label: str) -> None:
        onward = self.fresh("on")
        self.emit(f"br {condition}, label %{onward}, label %{label}")
        self._lines.append(f"{onward}:")

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        end = self.fresh("end")
        self.jump_unless(condition, end)
        yield
        self.place(end)

    def branches(self, condition: Value) -> Iterator[bool]:
        """`for taken in f.branches(c):` emits the body twice, as the two sides of an `if`."""
        otherwise, end = self.fresh("else"), self.fresh("end")
        self.jump_unless(condition, otherwise)
        yield True
        self.jump(end)
        self.place(otherwise)
        yield False
        self.place(end)

    @contextmanager
    def loop(
        self, start: Value | int, stop: Value | int, step: Value | int = 1, type: str = "i64", may_wrap: bool = False
    ) -> Iterator[Value]:
        """`for i in range(start, stop, step)`, where only a step that is a Python int may be negative."""
        counter = self.variable(type, literal(type, start) if isinstance(start, int) else start)
        head, end = self.fresh("loop"), self.fresh("end")
        self.place(head)
        index = self.load(type, counter)
        self.jump_unless(self.compare("sgt" if isinstance(step, int) and step < 0 else "slt", index, stop), end)
        yield index
        self.store(
            self.intrinsic("sadd.sat", index, step) if may_wrap else self.binary("add nsw", index, step), counter
        )
        self.jump(head)
        self.place(end)


def binding() -> Any:
    """llvmlite's bindings, which are slow enough to import that nothing else may do it early."""
    import llvmlite.binding

    return llvmlite.binding


@cache
def _initialise() -> None:
    binding().initialize_all_targets()
    binding().initialize_all_asmprinters()


def target_machine(triple: str, cpu: str, features: str, opt: int = 3, **options: Any) -> Any:
    _initialise()
    return binding().Target.from_triple(triple).create_target_machine(cpu=cpu, features=features, opt=opt, **options)


def optimised(text: str, machine: Any, level: int) -> Any:
    """Parse, verify and run LLVM's standard pipeline. Vectors are ours to choose, so its vectorisers stay off."""
    llvm = binding()
    with LOCK:
        module = llvm.parse_assembly(text)
        module.data_layout = str(machine.target_data)
        module.verify()
        options = llvm.create_pipeline_tuning_options(speed_level=level)
        options.loop_unrolling = options.loop_interleaving = False
        options.loop_vectorization = options.slp_vectorization = False
        with llvm.create_pass_builder(machine, options) as builder, builder.getModulePassManager() as passes:
            passes.run(module, builder)
            # llvmlite has no public way to free it: in `close`, its first base class hides this method, and 48 KB
            # would leak each time. The version is pinned, and a test watches for the leak.
            llvm.newpassmanagers.NewPassManager._dispose(passes)
            passes.detach()
        return module
