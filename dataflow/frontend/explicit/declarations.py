"""Running a kernel's outer function, which declares its buffers, semaphores and programs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from types import FunctionType
from typing import Any, Generic, Literal, TypeVar

from corelane.dataflow import ir
from corelane.dataflow.errors import CompileError, Error, Span
from corelane.dataflow.frontend.engine.builder import Builder, caller_span, public_errors, tracing
from corelane.dataflow.frontend.engine.frames import Closure
from corelane.dataflow.frontend.engine.statements import Engine
from corelane.dataflow.frontend.engine.values import Symbol
from corelane.dataflow.ir import walk
from corelane.dataflow.ir.names import Names

N = TypeVar("N", bound=ir.Named)


@dataclass
class ProgramSource:
    """A program that is waiting to be compiled. `emit` emits its body through the engine."""

    name: str
    role: Literal["compute", "datamovement"]
    span: Span
    emit: Callable[[Engine], object]
    engine: Callable[[Builder], Engine] = Engine


@dataclass
class Outline:
    """What the outer function has declared so far."""

    names: Names
    grid: tuple[int, int]
    launches: list[ir.Launch] = field(default_factory=list)
    programs: list[ProgramSource] = field(default_factory=list)
    declared: list[Declared[Any]] = field(default_factory=list)
    taken: dict[int, object] = field(default_factory=dict)  # iterators that its programs have advanced
    remote: set[ir.Slot] = field(default_factory=set)  # handles that name a block on other cores alone

    def close_launch(self) -> None:
        """Compile the programs declared since the last launch."""
        if not self.programs:
            raise CompileError(
                "this launch has no programs", caller_span(), "Mark inner functions with @compute or @datamovement."
            )
        programs = tuple(self._compile(source) for source in self.programs)
        nodes = [declared.node for declared in self.declared]
        rings = tuple(node for node in nodes if isinstance(node, ir.Ring))
        semaphores = tuple(node for node in nodes if isinstance(node, ir.Semaphore))
        pipes = tuple(node for node in nodes if isinstance(node, ir.Pipe))
        self.launches.append(ir.Launch(self.grid, programs, rings, semaphores, pipes))
        self.programs, self.declared = [], []

    def _compile(self, source: ProgramSource) -> ir.Program:
        builder = Builder(self.names, self.taken)
        builder.span = source.span
        with builder.active():
            try:
                source.emit(source.engine(builder))
            except Error as error:
                error.span = error.span or source.span
                raise
        body = builder.finish()
        if self.remote:
            self._check_remote(body)
        return ir.Program(self.names.fresh(source.name), source.role, body, span=source.span)

    def _check_remote(self, body: ir.Body) -> None:
        for s in walk.statements(body):
            here = walk.reads(s) + ([] if isinstance(s, ir.Copy) and s.cores else walk.writes(s))
            for slot in (memory for memory in here if isinstance(memory, ir.Slot) and memory in self.remote):
                raise CompileError(
                    f"`{slot.ring.name}.remote()` names a block on other cores, so only a copy with `to=` can write it",
                    s.span,
                    "This core's own blocks come from reserve() and wait().",
                )


_outline: ContextVar[Outline | None] = ContextVar("outline", default=None)


def outline() -> Outline:
    found = _outline.get()
    if found is None:
        raise CompileError("this belongs inside a kernel", caller_span(), "Use it in a function marked @kernel.")
    return found


def declaring(what: str) -> Outline:
    if tracing():
        raise CompileError(f"{what} belongs in the kernel's outer function, not in a program", caller_span())
    return outline()


class Declared(Symbol, Generic[N]):
    """Something that every core has one of. Unless it is given a name, it takes the one that a program knows it by."""

    def __init__(self, default: str, name: str | None, make: Callable[[str, Span], N]) -> None:
        self._outline = declaring(f"a {type(self).__name__}")
        self._outline.declared.append(self)
        self._default, self._name, self._make, self._span = default, name, make, caller_span()
        self._node: N | None = None

    def seen_as(self, name: str) -> None:
        self._name = self._name or name

    @property
    def node(self) -> N:
        if not any(self is declared for declared in outline().declared):
            raise CompileError(
                f"`{self._name or self._default}` was declared for another launch", hint="Declare a new one."
            )
        if self._node is None:
            self._node = self._make(self._outline.names.fresh(self._name or self._default), self._span)
        return self._node


def add_program(function: Any, role: Literal["compute", "datamovement"]) -> None:
    if not isinstance(function, FunctionType):
        raise CompileError(f"@{role} goes on a function, without parentheses", caller_span())
    closure = Closure.of(function)
    span = Span(closure.file, closure.node.lineno)

    def emit(engine: Engine) -> None:
        try:
            engine.inline(closure, (), {})
        except TypeError as error:
            raise CompileError(f"a program takes no arguments: {error}", span) from None

    declaring(f"@{role}").programs.append(ProgramSource(function.__name__, role, span, emit))


def trace_launches(run: Callable[[], object], names: Names, grid: tuple[int, int]) -> Sequence[ir.Launch]:
    """Call a kernel's outer function, and compile what it declares."""
    state = Outline(names, grid)
    token = _outline.set(state)
    try:
        with public_errors():
            run()
        state.close_launch()
    finally:
        _outline.reset(token)
    return state.launches
