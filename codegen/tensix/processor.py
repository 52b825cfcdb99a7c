"""What all five processors do alike: scalars, control flow, single elements of L1, rings, and reports to the host."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from corelane.codegen.llvm import builder as llvm
from corelane.codegen.llvm.builder import Value, i32
from corelane.codegen.llvm.stamps import Track
from corelane.codegen.tensix import chips, mailbox, startup
from corelane.codegen.tensix.block_floats import Section, sections
from corelane.codegen.tensix.layout import Memory, Paging, held_as, local_bytes, local_layout, page_bytes
from corelane.codegen.tensix.multicasts import Route
from corelane.codegen.tensix.softfloat import SoftFloat
from corelane.codegen.tensix.stamps import Stamper
from corelane.dataflow import ir
from corelane.dataflow.analysis.facts import Facts
from corelane.dataflow.analysis.ranges import Interval
from corelane.dataflow.errors import NOWHERE, Span
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir import formats
from corelane.dataflow.ir.dtypes import DType, Format, bfloat16, bool_, int32, int64, uint32
from corelane.dataflow.ir.formulas import Term
from corelane.dataflow.ir.sharding import ShardRing

TRIPLE = "riscv32-unknown-elf"
Word = Value | int
_RETURN = 0x00008067


@dataclass
class Shared:
    """What the processors of one launch have in common."""

    kernel: ir.Kernel
    launch: ir.Launch
    paging: dict[ir.Tensor, Paging]
    memory: Memory
    declared: frozenset[ir.Semaphore]  # the program's own, as opposed to those of its shared loads
    sites: list[tuple[Span, dict[str, Any]]] = field(default_factory=list)  # the places where a processor may stop
    routes: dict[ir.Stmt, Route] = field(default_factory=dict)  # of its multicasts
    tracks: list[Track] | None = None  # if it takes time stamps


class Processor(SoftFloat):
    """The code of one processor. Every access to memory is volatile, since it is a device's or is shared."""

    def __init__(self, shared: Shared, hart: chips.Hart, body: ir.Body, function: llvm.Function | None = None) -> None:
        """With a `function`, it writes that one, for the processor's `main` to call."""
        super().__init__(function or llvm.Module(TRIPLE).function("main", [], suffix="nounwind noreturn"))
        self.module = self.f.module
        self.shared, self.memory, self.chip, self.hart = shared, shared.memory, shared.memory.chip, hart
        self.facts = Facts.at_start(shared.kernel, shared.launch.grid, body, chips.LARGEST_SIZE)
        self.fresh = partial(self.facts.fresh, "scalar")
        self.span = NOWHERE
        self.variables: dict[object, Value] = {}
        self._loops: list[tuple[str, str]] = []
        self._status = mailbox.moved(self.chip, mailbox.STATUS) + 4 * hart.number
        self._body = body
        self._doing = mailbox.RUNNING  # the status between waits
        self._stamper: Stamper | None = None

    def generate(self) -> llvm.Module:
        if self.chip.cache_bits:
            self.execute("uncached", startup.cache_off(self.chip))
        self._resume()
        self.start()
        self.program()
        self.finish()
        self.poke(self._status, mailbox.DONE)
        if self.memory.guest:
            self.leave(self.memory.guest)
        self._park()
        self.f.emit("unreachable")
        return self.module

    def program(self) -> None:
        tracks = self.shared.tracks
        self._stamper = Stamper(self, self.shared.launch, self._body, tracks) if tracks else None
        self.body(self._body)
        self._stamper = None

    def start(self) -> None:
        """What runs before the program."""

    def finish(self) -> None:
        """What runs after it."""

    def idle(self) -> None:
        """What runs again and again for as long as the program may be waiting for another."""

    def execute(self, name: str, words: Sequence[int]) -> None:
        """Call instructions that LLVM cannot assemble, as an array that ends in a return."""
        if ("routine", name) not in self.variables:
            self.variables["routine", name] = Value("ptr", f"@{name}")
            code = ", ".join(f"i32 {word}" for word in (*words, _RETURN))
            self.module.lines.append(f"@{name} = internal constant [{len(words) + 1} x i32] [{code}], align 4")
        self.f.emit(f"call void @{name}() nounwind")

    def _park(self) -> None:
        label = self.f.fresh("parked")
        self.f.place(label)
        self._heed_stop()
        self.f.jump(label)

    def leave(self, words: mailbox.GuestWords) -> None:
        """Go back to Metalium."""
        self.execute(f"leave.{self.f.name}", startup.leave(words.frame(self.hart.number)))

    def _heed_stop(self) -> None:
        """A guest cannot be reset, so the host asks it to leave."""
        if words := self.memory.guest:
            with self.f.when(self.f.compare("ne", self.peek(words.stop), 0)):
                self.leave(words)

    # Words of memory.

    def _pointer(self, address: Word) -> Value:
        return self.f.convert("inttoptr", as_word(address), "ptr")

    def peek(self, address: Word, type: str = "i32") -> Value:
        return self.f.op(type, f"load volatile {type}, {self._pointer(address)}")

    def poke(self, address: Word, value: Word) -> None:
        self.f.emit(f"store volatile {as_word(value)}, {self._pointer(address)}")

    def settle(self, address: Word) -> None:
        """Let a store land, by loading it back and using the value. The chip's `fence` does not wait for that.

        A load is ordered only after a store that starts at the very same byte. Registers are read as whole words.
        """
        whole = isinstance(address, int) and address % 4 == 0
        words = self.memory.guest  # whose private memory is the firmware's
        spare = words.frame(self.hart.number) + mailbox.SPARE if words else chips.PRIVATE_RAM
        self.poke(spare, self.peek(address, "i32" if whole else "i8"))

    # Variables, the program's and our own.

    def get(self, key: object, type: str = "i32") -> Value:
        return self.f.load(type, self.variable(key, type))

    def set(self, key: object, value: Word) -> None:
        self.f.store(as_word(value), self.variable(key, as_word(value).type))

    def count(self, key: object, amount: Word = 1) -> Value:
        """Add to a variable, and give its new value."""
        total = self.f.add(self.get(key), amount)
        self.set(key, total)
        return total

    def variable(self, key: object, type: str = "i32") -> Value:
        if key not in self.variables:
            with self.f.at_entry():
                self.variables[key] = self.f.variable(type, llvm.literal(type, 0))
        return self.variables[key]

    def argument(self, number: int, dtype: DType = int32) -> Value:
        if ("argument", number) not in self.variables:
            type = llvm.register_type(held_as(dtype.widened))
            with self.f.at_entry():  # not volatile, so that an unused one costs nothing
                value = self.f.load(type, self._pointer(mailbox.moved(self.chip, mailbox.ARGUMENTS) + 8 * number))
                self.variables["argument", number] = self.f.convert("trunc", value, llvm.register_type(dtype.widened))
        return self.variables["argument", number]

    def start_of(self, tensor: ir.Tensor) -> Value:
        """Its address in each memory that holds some of its pages."""
        return self.argument(2 + self.shared.kernel.tensors.index(tensor))

    def leaf(self, node: ir.Var | ir.CoreIndex | ir.SlotNumber) -> Value:
        kernel = self.shared.kernel
        if isinstance(node, ir.CoreIndex):
            return self.f.convert("zext", self.argument(node.axis), "i64")
        if isinstance(node, ir.SlotNumber):
            return self.f.convert("zext", self.get(("number", node.slot)), "i64")
        if node in kernel.scalars:
            return self.argument(2 + len(kernel.tensors) + kernel.scalars.index(node), node.dtype)
        return self.get(node, llvm.register_type(node.dtype.widened))

    def _evaluate(self, node: ir.Expr, done: dict[int, Value]) -> Value:
        """Indices are 64 bits wide and registers 32, so use the ranges to do without the upper halves."""
        if id(node) not in done and isinstance(node, ir.Op) and node.args[0].dtype is int64:
            if all(map(self.facts.fits, (node, *node.args))) and node.name not in ("shl", "shr"):
                args = [self.f.convert("trunc", self._evaluate(arg, done), "i32") for arg in node.args]
                unsigned = all(self.facts.interval(arg)[0] >= 0 for arg in node.args)
                result = self.operation(node.name, uint32 if unsigned else int32, args)
                done[id(node)] = result if node.dtype is bool_ else self.f.convert("sext", result, "i64")
        return super()._evaluate(node, done)

    def word(self, node: ir.Expr) -> Value:
        """An index's low 32 bits."""
        return self.f.convert("trunc", self.value(node), "i32")

    def named(self, value: Value, interval: Interval) -> ir.Var:
        """A word as an index, for use in expressions."""
        var = self.fresh(int64, interval)
        self.set(var, self.f.convert("sext", value, "i64"))
        return var

    def once(self, node: ir.Expr) -> ir.Expr:
        """Evaluate now, for several uses."""
        if isinstance(node, ir.Const):
            return node
        var = self.fresh(node.dtype)
        self.statement(ir.Assign(var, node))
        return var

    # Control flow.

    @contextmanager
    def iterations(self, count: int | ir.Expr) -> Iterator[ir.Expr]:
        count = ex.index(count)
        if count == ex.ONE:
            yield ex.ZERO
            return
        with self.f.loop(0, self.word(count), type="i32") as iteration:
            yield self.named(iteration, (0, max(self.facts.interval(count)[1] - 1, 0)))

    @contextmanager
    def nest(self, counts: Iterable[int | ir.Expr]) -> Iterator[list[ir.Expr]]:
        """Loop over every index of a shape."""
        with ExitStack() as loops:
            yield [loops.enter_context(self.iterations(count)) for count in counts]

    def cases(self, condition: ir.Expr) -> Iterator[bool]:
        """Like `Function.branches`, but a side that cannot be taken is left out."""
        if isinstance(condition, ir.Const):
            yield bool(condition.value)
            return
        for taken in self.f.branches(self.value(condition)):
            with self.facts.scope():
                yield taken

    def spin(self, ready: Callable[[], Value]) -> None:
        again = self.f.fresh("spin")
        self.f.place(again)
        self._heed_stop()
        self.f.jump_unless(ready(), again)

    def wait(self, ready: Callable[[], Value], what: str, kind: str = "wait") -> None:
        """Wait for another processor, telling the host where."""

        def ready_after_idling() -> Value:
            self.idle()
            return ready()

        with self.f.when(self.f.binary("xor", ready(), 1)), self.timed_wait(what):
            self._report(kind=kind, what=what)
            self.spin(ready_after_idling)
            self._resume()

    def timed_wait(self, what: str) -> AbstractContextManager[None]:
        return self._stamper.waiting(what) if self._stamper else nullcontext()

    def await_hardware(self, ready: Callable[[], Value], what: str) -> None:
        """Wait for what no program can hold up. The host gives that longer, and then names the line."""
        with self.f.when(self.f.binary("xor", ready(), 1)), self.in_hardware(what):
            self.spin(ready)

    @contextmanager
    def in_hardware(self, what: str) -> Iterator[None]:
        """Code that takes little time, unless the hardware stalls it."""
        outer, self._doing = self._doing, self._report(kind="hardware", what=what)
        yield
        self._doing = outer
        self._resume()

    def _resume(self) -> None:
        self.poke(self._status, self.f.binary("or", self.get("waits"), self._doing))

    @contextmanager
    def busy(self) -> Iterator[None]:
        """Work in the middle of a wait, which the host must not take for a hang."""
        waiting = self.peek(self._status)
        self.poke(self._status, mailbox.RUNNING)
        yield
        self.poke(self._status, self.f.add(waiting, 1 << 24))  # a change, should the host look only before and after

    def fail(self, kind: str, message: str, values: Sequence[Value] = ()) -> None:
        """Stop, and have the host raise an error."""
        self._report(kind=kind, message=message, record=self._record(values), count=len(values))
        self._park()

    def wait_for_count(self, address: int, count: Word, what: str) -> None:
        """Wait until a counter that only rises, and may wrap, has reached `count`."""
        self.wait(lambda: self.f.compare("sge", self.f.binary("sub", self.peek(address), count), 0), what)

    def _report(self, **site: Any) -> int:
        self.shared.sites.append((self.span, site))
        number = mailbox.FIRST_SITE + len(self.shared.sites) - 1
        self.poke(self._status, self.f.binary("or", self.count("waits", 1 << 16), number))
        return number

    def _record(self, values: Sequence[Value]) -> int:
        """Leave values for the host, eight bytes each."""
        start = self.memory.place(object(), 8 * len(values))
        for number, value in enumerate(values):
            self.poke(start + 8 * number, value)
            self.settle(start + 8 * number)
            if value.type == "i64":
                self.settle(start + 8 * number + 4)
        return start

    # Elements of L1.

    def base(self, memory: ir.Local) -> Value:
        return self.get(("address", memory)) if isinstance(memory, ir.Slot) else i32(self.memory.block(memory))

    def address(self, memory: ir.Local, at: Sequence[ir.Expr], section: Section | None = None) -> Value:
        """Of an element, in the first section of its page unless another is named."""
        layout, section = local_layout(memory.shape), section or sections(memory.dtype)[0]
        page = ex.mul(layout.page(memory.shape, at), page_bytes(memory.dtype))
        return self.f.add(self.base(memory), self.word(ex.add(page, section.offset(layout.element(at)))))

    def held(self, value: Value, dtype: DType) -> Value:
        """A value's bits as its element holds them."""
        f = self.f
        if not dtype.is_float:
            return self.cast(value, dtype, held_as(dtype))
        bits = f.convert("bitcast", value, f"i{dtype.widened.bits}")
        return f.convert("trunc", f.binary("lshr", bits, 16), "i16") if held_as(dtype) is bfloat16 else bits

    def read_element(self, address: Word, dtype: DType) -> Value:
        f, bits = self.f, self.peek(address, f"i{held_as(dtype).bits}")
        if held_as(dtype) is bfloat16:
            bits = f.binary("shl", f.convert("zext", bits, "i32"), 16)
        if dtype.is_float:
            return f.convert("bitcast", bits, llvm.register_type(dtype.widened))
        return self.cast(bits, held_as(dtype), dtype)

    def reach(self, memory: ir.Memory, at: tuple[ir.Expr, ...], section: Section) -> Value:
        """The address in L1 at which an element's part of a section can be read, until the next call."""
        assert not isinstance(memory, ir.Tensor)
        return self.address(memory, at, section)

    def fetch(self, memory: ir.Memory, at: tuple[ir.Expr, ...]) -> Value:
        dtype = memory.dtype
        if not isinstance(dtype, Format):
            return self.read_element(self.reach(memory, at, sections(dtype)[0]), dtype)
        found = (self.f.convert("zext", self.peek(self.reach(memory, at, x), "i8"), "i32") for x in sections(dtype))
        scale, code = (Term(self.named(byte, (0, 255))).to(int32) for byte in found)
        shift = (Term(at[-1]).to(int32) & 1) * 4 if dtype.bits == 4 else 0
        return self.value(formats.float_value(code, shift, scale, dtype).expr)

    def deposit(self, memory: ir.Memory, at: tuple[ir.Expr, ...], value: Value) -> None:
        assert not isinstance(memory, ir.Tensor)
        address = self.address(memory, at)
        self.poke_element(address, value, memory.dtype)

    def poke_element(self, address: Value, value: Value, dtype: DType) -> None:
        """Store, and let it land. One of 64 bits is two stores, in either order."""
        self.poke(address, self.held(value, dtype))
        for offset in range(0, held_as(dtype).itemsize, 4):
            self.settle(self.f.add(address, offset))

    def load(self, node: ir.Load) -> Value:
        # Even without a pad: both sides of a choice are evaluated, and so are lanes that nothing uses.
        pad = self.constant(node.pad or ex.const(0, node.dtype))
        result, at = self.f.variable(pad.type, pad), tuple(map(self.once, node.indices))
        for inside in self.cases(self.facts.inside(at, node.memory.shape)):
            if inside:
                self.f.store(self.fetch(node.memory, at), result)
        return self.f.load(pad.type, result)

    def store(self, memory: ir.Memory, indices: tuple[ir.Expr, ...], value: Value, guarded: bool) -> None:
        at = tuple(map(self.once, indices))
        for inside in self.cases(self.facts.inside(at, memory.shape) if guarded else ex.TRUE):
            if inside:
                self.deposit(memory, at, value)

    # Rings. Two counters in L1, each with one writer, say how many blocks were pushed and popped.

    def _counter(self, ring: ir.Ring, popped: bool) -> int:
        return self.memory.place(("counters", ring)) + 4 * popped

    def _bind(self, slot: ir.Slot, number: Value) -> None:
        offset = self.f.mul(self.f.binary("urem", number, slot.ring.depth), local_bytes(slot))
        self.set(("number", slot), number)
        ring = slot.ring
        start = self.start_of(ring.tensor) if isinstance(ring, ShardRing) else self.memory.block(ring)
        self.point(slot, self.f.add(offset, start))

    def point(self, slot: ir.Slot, address: Value) -> None:
        self.set(("address", slot), address)

    def acquire(self, slot: ir.Slot, free: bool) -> None:
        ring = slot.ring
        taken = self.count(("taken", ring, free))
        what = f"a free slot of `{ring.name}`" if free else f"a block in `{ring.name}`"
        self.wait_for_count(self._counter(ring, free), self.f.add(taken, -ring.depth * free), what)
        self._bind(slot, self.f.add(taken, -1))

    def release(self, ring: ir.Ring, popped: bool) -> None:
        self.poke(self._counter(ring, popped), self.count(("released", ring, popped)))

    # Statements.

    def body(self, body: ir.Body) -> None:
        for statement in self._stamper.statements(body) if self._stamper else body:
            self.span = self.span if statement.span == NOWHERE else statement.span
            self.statement(statement)

    def statement(self, s: ir.Statement) -> None:
        match s:
            case ir.Assign():
                self.set(s.var, self.value(s.value))
                self.facts.passed(s)
            case ir.Store():
                self.store(s.memory, s.indices, self.value(s.value), s.guarded)
            case ir.Atomic():
                self._atomic(s)
            case ir.If():
                for taken in self.cases(s.condition):
                    self.facts.enter(s, not taken)
                    self.body(s.then if taken else s.otherwise)
            case ir.For():
                self._for(s)
            case ir.While():
                self._loop(lambda: self.value(s.condition), s.body, self.idle)
            case ir.Break() | ir.Continue():
                self.f.jump(self._loops[-1][isinstance(s, ir.Break)])
            case ir.Check():
                with self.f.when(self.value(ex.op("not", s.condition))):
                    self.fail(s.kind, s.message, [self.value(value) for value in s.values])
            case ir.Print():
                self._print(s)
            case ir.Reserve() | ir.Wait():
                self.acquire(s.slot, isinstance(s, ir.Reserve))
            case ir.Push() | ir.Pop():
                self.release(s.ring, isinstance(s, ir.Pop))
            case ir.Rebind():
                self._bind(s.slot, self.word(s.number))
            case _:
                raise AssertionError(f"{type(s).__name__} has no place on the {self.hart.name} processor")

    def _atomic(self, s: ir.Atomic) -> None:
        """On local memory, which only this program can be using."""
        old = self.once(ir.Load(s.memory, s.indices))
        new = s.value if s.op == "exchange" else ex.op(s.op, old, s.value)
        self.store(s.memory, s.indices, self.value(new), guarded=True)
        if s.old:
            self.set(s.old, self.value(old))

    def _for(self, s: ir.For) -> None:
        f, falling = self.f, (ex.constant(s.step) or 1) < 0
        small = all(map(self.facts.fits, (s.start, s.stop, s.step, ex.add(s.stop, s.step))))
        start, stop, step = (self.word(x) if small else self.value(x) for x in (s.start, s.stop, s.step))
        counter = f.variable(start.type, start)

        def enter() -> Value:
            at = f.load(start.type, counter)
            onward = f.compare("sgt" if falling else "slt", at, stop)
            with f.when(onward):
                self.set(s.var, f.convert("sext", at, "i64"))
            self.facts.enter(s)
            return onward

        def advance() -> None:
            at = f.load(start.type, counter)
            f.store(f.add(at, step) if small or s.step == ex.ONE else f.intrinsic("sadd.sat", at, step), counter)

        self._loop(enter, s.body, advance)

    def _loop(self, enter: Callable[[], Value], body: ir.Body, advance: Callable[[], None]) -> None:
        head, onward, end = map(self.f.fresh, ("loop", "next", "end"))
        self.f.place(head)
        with self.facts.scope():
            self.f.jump_unless(enter(), end)
            self._loops.append((onward, end))
            self.body(body)
            self._loops.pop()
        self.f.place(onward)
        advance()
        self.f.jump(head)
        self.f.place(end)

    def _print(self, s: ir.Print) -> None:
        values: list[Value] = []
        parts: list[Any] = []
        for part in s.parts:
            if isinstance(part, str):
                parts.append(part)
            elif isinstance(part, ir.Region):
                assert not isinstance(part.memory, ir.Tensor)
                values += [self.base(part.memory), *map(self.word, part.origin)]
                parts.append({"dtype": part.dtype.name, "in": part.memory.shape, "box": part.extents, "as": part.shape})
            else:
                values.append(self.held(self.value(part), part.dtype))
                parts.append({"dtype": part.dtype.name})
        self._report(kind="print", parts=parts, record=self._record(values), count=len(values))
        self.spin(lambda: self.f.compare("eq", self.peek(self._status), mailbox.RUNNING))  # the host has printed


def as_word(value: Word) -> Value:
    return i32((value + (1 << 31)) % (1 << 32) - (1 << 31)) if isinstance(value, int) else value
