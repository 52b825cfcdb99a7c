"""Turns a program into a Python generator of its events, once for all cores.

What a program does never depends on what the others do, except through data. So the generator only says what comes
next, and `machine` decides when. Without data, the arithmetic is left out and so is all that only feeds it.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias, assert_never

from corelane.dataflow import ir
from corelane.dataflow.analysis.dependence import Dependence, Leaf, controls
from corelane.dataflow.errors import BoundsError, CompileError, ProtocolError
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir import walk
from corelane.dataflow.ir.walk import Mode
from corelane.dataflow.stepping.events import BoxAccess, DependsOnData, Event, Rectangle, Thread
from corelane.dataflow.stepping.footprints import Footprint, footprints, load_footprints, region_footprint
from corelane.dataflow.stepping.probes import probe
from corelane.dataflow.stepping.scalars import ScalarSource, floating
from corelane.dataflow.stepping.wording import blaming_statement, failed, place

ITERATIONS = 64
"""A stream yields None after this many iterations of its loops, so that one without events cannot keep the machine."""


Stream: TypeAlias = Iterator[Event | None]
Scalars: TypeAlias = Mapping[str, Any]
Values: TypeAlias = dict[ir.Var | ir.Slot, Any]  # a slot's value is its block number


class Data(Protocol):
    """One thread's view of memory."""

    # The elements accessed since the stream last emptied this list, if they are being recorded.
    touched: list[BoxAccess]

    def evaluate(self, node: ir.Expr, values: Values, statement: ir.Stmt) -> Any: ...

    def execute(self, statement: ir.Stmt, values: Values) -> Any:
        """Do a Store, Atomic, Map or Print. An Atomic gives the old value."""

    def compute(self, event: Event) -> None:
        """Do a Matmul, Reduce or Scan."""


@dataclass(frozen=True)
class Translation:
    start: Callable[[Thread, Scalars, Data | None], Stream]
    inputs: frozenset[str]  # the scalar parameters that it reads
    variables: Mapping[ir.Var | ir.Slot, str]  # the generator's names for those that it keeps
    source: str


def translate(
    program: ir.Program, parameters: Sequence[ir.Var], with_data: bool, tensors: frozenset[ir.Tensor] | None = None
) -> Translation:
    """If `tensors` are given, events leave out their accesses to all others, except a shared load's source."""
    return Translator(program, with_data, tensors).finish(parameters)


def outside(statement: ir.Stmt, thread: Thread, access: BoxAccess) -> Exception:
    box = ", ".join(f"{at}:{at + n}" for at, n in zip(access.origin, access.extents, strict=True))
    message = f"[{box}] leaves `{access.memory.name}`, whose shape is {access.bounds}\nin {place(thread)}"
    error = BoundsError(message, statement.span, "Keep the slice inside its block, or make the block larger.")
    return blaming_statement(error, statement, thread, f"reaches outside `{access.memory.name}`")


def unbound(statement: ir.Stmt, thread: Thread, slot: ir.Slot) -> Exception:
    message = f"a block of `{slot.ring.name}` is used before it is reserved or waited for\nin {place(thread)}"
    error = ProtocolError(message, statement.span, "Reserve it or wait for it on every path that leads here.")
    return blaming_statement(error, statement, thread, f"uses a block of `{slot.ring.name}` that it has not taken")


class Translator:
    """Writes the generator's source, a statement at a time."""

    def __init__(
        self, program: ir.Program, with_data: bool, tensors: Collection[ir.Tensor] | None, hidden: Iterable[Leaf] = ()
    ) -> None:
        self.program, self.with_data, self.tensors = program, with_data, tensors
        self.dependence = Dependence(program.body, hidden)
        self.lines: list[str] = []
        self.depth = 1
        self.globals: dict[str, Any] = {
            **{"Access": BoxAccess, "Event": Event, "Rectangle": Rectangle, "DependsOnData": DependsOnData},
            **{"floating": floating, "failed": failed, "outside": outside, "unbound": unbound},
        }
        self.scalars = ScalarSource(self.emit, self.constant)
        self.counters: dict[tuple[ir.Ring, str], str] = {}
        self.shapes: dict[ir.Tensor, str] = {}
        self.deferred: list[tuple[int, int, ir.Assign]] = []

    def finish(self, parameters: Sequence[ir.Var]) -> Translation:
        self.body(self.program.body)
        body = self.with_assignments()
        self.lines, self.depth = [], 1
        self.scalars.forget()
        for tensor, name in self.shapes.items():
            self.emit(f"{name} = {self.point(tensor.shape)}")
        head = ["def stream(thread, scalars, data):", "    row, column = thread.core", f"    iterations = {ITERATIONS}"]
        for variable, name in self.scalars.names.items():
            zero = "-1" if isinstance(variable, ir.Slot) else "0"
            head.append(f"    {name} = {f'scalars[{variable.name!r}]' if variable in parameters else zero}")
        head += [f"    {name} = 0" for name in self.counters.values()]
        source = "\n".join([*head, *self.lines, *body, "    return", "    yield"])
        try:
            exec(compile(source, f"<steps of {self.program.name}>", "exec"), self.globals)
        except SyntaxError as error:
            if "too many" not in error.msg:
                raise
            raise CompileError("loops or branches are nested too deeply", self.program.span) from None
        inputs = frozenset(parameter.name for parameter in parameters if parameter in self.scalars.names)
        return Translation(self.globals["stream"], inputs, self.scalars.names, source)

    def with_assignments(self) -> list[str]:
        """The lines so far, with those of the deferred assignments whose variables turned out to be read."""
        lines, waiting = self.lines, self.deferred
        while needed := [entry for entry in waiting if entry[2].var in self.scalars.names]:
            waiting = [entry for entry in waiting if entry[2].var not in self.scalars.names]
            for position, depth, statement in reversed(needed):
                self.lines, self.depth = [], depth
                self.scalars.forget()
                self.emit(f"{self.scalars.name(statement.var)} = {self.scalars.value(statement.value)}")
                lines[position] = "\n".join(self.lines)
        return [line for line in lines if line]

    # Pieces of source.

    def emit(self, line: str) -> None:
        self.lines.append("    " * self.depth + line)

    @contextmanager
    def block(self, header: str) -> Iterator[None]:
        self.emit(header)
        self.depth += 1
        self.emit("pass")
        self.scalars.forget()
        yield
        self.depth -= 1

    def constant(self, value: object) -> str:
        name = f"c{len(self.globals)}"
        self.globals[name] = value
        return name

    def value(self, node: ir.Expr, s: ir.Stmt) -> str:
        if None not in self.dependence.leaves(node):
            return self.scalars.value(node)
        return self.scalars.temporary(f"data.evaluate({self.constant(node)}, {self.values(node)}, {self.constant(s)})")

    def values(self, node: object) -> str:
        used: list[ir.Var | ir.Slot] = [*walk.find(node, ir.Var), *walk.find(node, ir.Slot)]
        return "{" + ", ".join(f"{self.constant(item)}: {self.scalars.name(item)}" for item in used) + "}"

    def point(self, nodes: Sequence[ir.Expr | int], s: ir.Stmt | None = None) -> str:
        names = [self.value(ex.index(n), s) if s else self.scalars.value(ex.index(n)) for n in nodes]
        return "(" + "".join(f"{name}, " for name in names) + ")"

    def shows(self, memory: ir.Memory) -> bool:
        return self.tensors is None or not isinstance(memory, ir.Tensor) or memory in self.tensors

    def access(self, footprint: Footprint, s: ir.Stmt) -> str:
        memory, block = footprint.memory, "-1"
        if isinstance(memory, ir.Tensor):
            bounds = self.shapes.setdefault(memory, f"shape{len(self.shapes)}")
        else:
            bounds = repr(memory.shape)
        if isinstance(memory, ir.Slot):
            block = self.scalars.name(memory)
            if footprint.exact != ex.FALSE:
                self.emit(f"if {block} < 0: raise unbound({self.constant(s)}, thread, {self.constant(memory)})")
        box = f"{self.point(footprint.origin, s)}, {self.point(footprint.extents, s)}"
        exact = self.scalars.value(footprint.exact)
        text = f"Access({self.constant(memory)}, {footprint.mode!r}, {box}, {bounds}, {block}, {exact})"
        if isinstance(s, ir.Map) and isinstance(memory, ir.Tensor) and self.tensors and footprint.exact != ex.TRUE:
            if (found := probe(s, memory, footprint.mode, self.dependence)) is not None:
                text = f"{text[:-1]}, None, ({self.constant(found)}, {self.values(found)}, thread))"
        numbers = (*footprint.origin, *footprint.extents, footprint.exact)
        if isinstance(memory, ir.Buffer) and all(isinstance(number, ir.Const) for number in numbers):
            return self.constant(eval(text, self.globals))
        return self.scalars.temporary(text)

    def region(self, region: ir.Region, mode: Mode, s: ir.Stmt) -> str:
        if self.with_data:
            footprint = Footprint(region.memory, mode, region.origin, tuple(map(ex.index, region.extents)), ex.TRUE)
        else:
            footprint = region_footprint(region, mode, self.dependence)
        name = self.access(footprint, s)
        if not isinstance(region.memory, ir.Tensor) and not region.is_whole:
            spare = (f"{size} - {name}.extents[{axis}]" for axis, size in enumerate(region.memory.shape))
            inside = " and ".join(f"0 <= {name}.origin[{axis}] <= {last}" for axis, last in enumerate(spare))
            self.emit(f"if not ({inside}): raise outside({self.constant(s)}, thread, {name})")
        return name

    def cores(self, cores: ir.Cores | None, s: ir.Stmt) -> str:
        if cores is None:
            return "None"
        numbers = self.point((cores.row, cores.column, cores.rows, cores.columns), s)
        return self.scalars.temporary(f"tuple.__new__(Rectangle, {numbers})")  # far quicker than its own constructor

    def event(self, kind: str, s: ir.Stmt, accesses: Sequence[str] = (), value: str = "0", cores: str = "None") -> str:
        listed = "".join(f"{access}, " for access in accesses)
        return f"Event({kind!r}, {self.constant(s)}, thread, ({listed}), {value}, {cores})"

    def touch(self, s: ir.Stmt, found: Sequence[Footprint]) -> None:
        """The event for what a statement touches by element, which goes before any other event of that statement."""
        kind = "compute" if isinstance(s, ir.Map) else "scalar"
        found = [footprint for footprint in found if self.shows(footprint.memory)]
        if self.with_data:
            with self.block("if True:" if kind == "compute" else "if data.touched:"):
                self.emit("touched, data.touched = data.touched, []")
                self.emit(f"yield Event({kind!r}, {self.constant(s)}, thread, touched)")
        elif found or kind == "compute":
            self.emit(f"yield {self.event(kind, s, [self.access(footprint, s) for footprint in found])}")

    def touch_loads(self, s: ir.Stmt) -> None:
        if loads := walk.find(s, ir.Load, nested=False):
            self.touch(s, load_footprints(loads, self.dependence))

    # Statements.

    def body(self, body: ir.Body) -> None:
        for s in body:
            self.scalars.forget()
            if self.with_data or not self.without_data(s):
                self.statement(s)

    def without_data(self, s: ir.Stmt) -> bool:
        """Write what stands in for a statement that needs data. False if it can be stepped as it is."""
        if what := self.dependence.obstacle(s):
            self.emit(f"raise DependsOnData({what!r}, {self.constant(s)})")
            self.touch(s, footprints(s, self.dependence))  # never reached, but what places them counts as an input
        elif isinstance(s, ir.Assign) and s.var not in self.dependence.unknown:
            self.deferred.append((len(self.lines), self.depth, s))
            self.lines.append("")
        elif (
            isinstance(s, ir.Assign | ir.Store | ir.Atomic | ir.Map | ir.Print)
            or (isinstance(s, ir.Check) and self.dependence.on_data(s.condition, *s.values))
            or self.dependence.is_opaque(s)
        ):
            self.touch(s, footprints(s, self.dependence))
        else:
            return False
        return True

    def statement(self, s: ir.Stmt) -> None:
        match s:
            case ir.If():
                condition = self.value(s.condition, s)
                self.touch_loads(s)
                with self.block(f"if {condition}:"):
                    self.body(s.then)
                with self.block("else:"):
                    self.body(s.otherwise)
            case ir.For() | ir.While():
                self.loop(s)
            case ir.Break() | ir.Continue():
                self.emit(type(s).__name__.lower())
            case ir.Assign():
                self.emit(f"{self.scalars.name(s.var)} = {self.value(s.value, s)}")
                self.touch_loads(s)
            case ir.Check():
                with self.block(f"if not {self.value(s.condition, s)}:"):
                    self.emit(f"raise failed({self.constant(s)}, thread, *{self.point(s.values, s)})")
                self.touch_loads(s)
            case ir.Store() | ir.Atomic() | ir.Map() | ir.Print():
                old = f"{self.scalars.name(s.old)} = " if isinstance(s, ir.Atomic) and s.old else ""
                self.emit(f"{old}data.execute({self.constant(s)}, {self.values(s)})")
                self.touch(s, ())
            case ir.Matmul() | ir.Reduce() | ir.Scan():
                accesses = [self.region(region, mode, s) for region, mode in walk.regions(s)]
                event = self.scalars.temporary(self.event("compute", s, accesses))
                self.touch_loads(s)
                if self.with_data:
                    self.emit(f"data.compute({event})")
                self.emit(f"yield {event}")
            case ir.Reserve() | ir.Wait():
                counter = self.counter(s.slot.ring, s)
                self.emit(f"yield {self.event(type(s).__name__.lower(), s, value=counter)}")
                self.emit(f"{self.scalars.name(s.slot)} = {counter}; {counter} += 1")
            case ir.Push() | ir.Pop():
                self.emit(f"yield {self.event(type(s).__name__.lower(), s)}")
            case ir.Rebind():
                self.emit(f"{self.scalars.name(s.slot)} = {self.value(s.number, s)}")
                self.touch_loads(s)
            case ir.Copy() | ir.Send() | ir.Receive() | ir.SharedLoad():
                self.transfer(s)
            case ir.Await():
                self.emit(f"yield {self.event('await', s)}")
            case ir.Signal():
                cores = self.cores(s.cores or ir.Cores(ir.CoreIndex(0), ir.CoreIndex(1)), s)
                value = self.value(s.value, s)
                self.touch_loads(s)
                self.emit(f"yield {self.event('signal', s, value=value, cores=cores)}")
            case ir.SemaphoreWait():
                value = self.value(s.value, s)
                self.touch_loads(s)
                self.emit(f"yield {self.event('semaphore_wait', s, value=value)}")
            case ir.TargetStatement():
                raise TypeError("a back end's IR cannot be stepped")
            case _:
                assert_never(s)

    def counter(self, ring: ir.Ring, s: ir.Stmt) -> str:
        return self.counters.setdefault((ring, type(s).__name__), f"n{len(self.counters)}")

    def loop(self, s: ir.For | ir.While) -> None:
        header = "while True:"
        if isinstance(s, ir.For):
            start, stop, step = (self.value(node, s) for node in controls(s))
            self.touch_loads(s)
            if not isinstance(s.step, ir.Const):
                message = "a loop's step must be positive, and this one is {}"
                check = self.constant(ir.Check(ex.FALSE, "bounds", message, span=s.span))
                self.emit(f"if {step} <= 0: raise failed({check}, thread, {step})")
            header = f"for {self.scalars.name(s.var)} in {self.iterations(s, f'range({start}, {stop}, {step})')}:"
        with self.block(header):
            self.begin_turn(s)
            if isinstance(s, ir.While):
                condition = self.value(s.condition, s)
                self.touch_loads(s)
                self.emit(f"if not {condition}: break")
            self.body(s.body)

    def iterations(self, loop: ir.For, values: str) -> str:
        """What a loop iterates over."""
        return values

    def begin_turn(self, loop: ir.For | ir.While) -> None:
        self.emit("iterations -= 1")
        self.emit(f"if not iterations: iterations = {ITERATIONS}; yield None")

    def transfer(self, s: ir.Copy | ir.Send | ir.Receive | ir.SharedLoad) -> None:
        shown = [end for end in walk.regions(s) if isinstance(s, ir.SharedLoad) or self.shows(end[0].memory)]
        accesses = [self.region(region, mode, s) for region, mode in shown]
        value = "0"
        if isinstance(s, ir.SharedLoad):
            kind, cores, sender = "shared_load", self.cores(s.group, s), s.sender or s.group
            value = f"int({self.point((sender.row, sender.column), s)} == (row, column))"
        else:
            kind, cores = type(s).__name__.lower(), self.cores(s.sender if isinstance(s, ir.Receive) else s.cores, s)
        self.touch_loads(s)
        self.emit(f"yield {self.event(kind, s, accesses, value, cores)}")
        if not isinstance(s, ir.SharedLoad) and s.transfer is None:
            self.emit(f"yield {self.event('await', s)}")
