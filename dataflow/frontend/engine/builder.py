"""The state of one trace: the statements emitted so far, the names in use, and the user's current line."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from types import FrameType
from typing import Any, cast

from corelane.dataflow import ir
from corelane.dataflow.analysis.facts import Facts
from corelane.dataflow.analysis.ranges import Values
from corelane.dataflow.errors import NOWHERE, CompileError, Span
from corelane.dataflow.frontend.engine.splitting import Splitter
from corelane.dataflow.frontend.engine.stale import Source, warn_of_stale_copies
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir import walk
from corelane.dataflow.ir.names import Names

STEP_LIMIT = 500_000  # in one program's trace. A node of syntax or an item of an iterable is one
CALL_STEPS = 20
STATEMENT_LIMIT = 15_000  # statements that it may emit
_COMPUTING = ir.ScalarStmt | ir.Map | ir.Matmul | ir.Reduce | ir.Scan


class NeedsConstant(CompileError):
    """Python asked for a value that is known only at run time. Unrolling a loop may supply it."""


@dataclass(frozen=True, slots=True, eq=False)
class Hole(ir.Statement):
    """Room for statements that are known only later, such as those that end a branch."""

    statements: list[ir.Stmt] = field(default_factory=list)


class Builder:
    """Collects one program's statements. The language's objects reach it through `current()`."""

    def __init__(self, names: Names, taken: dict[int, object] | None = None) -> None:
        self.names = names
        self.taken = {} if taken is None else taken  # outer iterators that any trace of this kernel has advanced
        self.is_eager = False  # plain Python is running, so reads are not put off
        self.steps = self._emitted = 0
        self.splitter = Splitter(lambda value: self.define(value, "part"))
        self.mutable: set[ir.Var] = set()  # a tile program's variables
        self.span = NOWHERE
        self.wish: str | None = None  # the Python name that the value being computed will get
        self.definitions: dict[ir.Var, tuple[int, ir.Expr]] = {}  # numbered, of variables that are steady
        self.facts = Facts()  # of coordinates, of loops' indices, and of what is defined from them
        for axis in range(2):
            self.facts.assume(ir.CoreIndex(axis), Values(0, ir.MAX_CORES - 1))
        self.rebound: set[ir.Slot] = set()  # handles that stand for one slot or another
        self.allocated: list[ir.Buffer] = []
        self.engine: Any = None
        self._bodies: list[list[ir.Stmt]] = [[]]
        self.phis: set[ir.Memory] = set()  # blocks that hold a copy of one block or another
        self._stand_ins: set[ir.Memory] = set()
        self._copies: dict[ir.Stmt, Source] = {}  # the writes that fill a phi
        self._united: dict[ir.Transfer, ir.Transfer] = {}

    @property
    def can_emit(self) -> bool:
        return True

    def fresh(self, default: str) -> str:
        wish, self.wish = self.wish, None
        return self.names.fresh(wish or default)

    def count_step(self, weight: int = 1) -> None:
        self.steps += weight
        if self.steps > STEP_LIMIT:
            raise too_long()

    @contextmanager
    def eagerly(self, is_eager: bool = True) -> Iterator[None]:
        outer, self.is_eager = self.is_eager, is_eager
        try:
            yield
        finally:
            self.is_eager = outer

    def is_steady(self, value: object) -> bool:
        """Whether expressions would have the same values if they were evaluated later."""
        return not walk.find(value, ir.Load) and self.mutable.isdisjoint(walk.find(value, ir.Var))

    def only_defines(self, body: list[ir.Stmt]) -> bool:
        """Whether statements do nothing but give values to new variables."""
        return all(isinstance(s, ir.Assign) and s.var not in self.mutable for s in _filled(tuple(body)))

    def emit(self, statement: ir.Stmt) -> None:
        self._emitted += 1
        if self._emitted > STATEMENT_LIMIT:
            raise too_long(f"{STATEMENT_LIMIT:,} statements")
        statement = self.splitter.split_in(statement) if self.can_emit else statement
        self._bodies[-1].append(replace(statement, span=self.span) if statement.span is NOWHERE else statement)

    def extend(self, body: list[ir.Stmt]) -> None:
        """Put here what `nested` has collected."""
        self._bodies[-1] += body

    def hole(self) -> list[ir.Stmt]:
        """Mark this place, for `nested` to fill later."""
        hole = Hole()
        self._bodies[-1].append(cast(ir.Stmt, hole))
        return hole.statements

    @contextmanager
    def nested(self, into: list[ir.Stmt] | None = None) -> Iterator[list[ir.Stmt]]:
        """Collect statements in a list of their own."""
        bodies = self._bodies  # an error may leave a launch open, which has others
        bodies.append([] if into is None else into)
        try:
            yield bodies[-1]
        finally:
            bodies.pop()

    @contextmanager
    def when(self, condition: ir.Expr) -> Iterator[None]:
        """Emit statements that run only if the condition holds."""
        with self.nested() as body:
            yield
        if condition != ex.FALSE:
            self.emit(ir.If(condition, tuple(body)))

    def define(self, value: ir.Expr, name: str) -> ir.Expr:
        """Evaluate an expression here, once."""
        if isinstance(value := self.splitter.split(value), ir.Const | ir.Var | ir.CoreIndex):
            return value
        var = ir.Var(self.names.fresh(name), value.dtype)
        self.emit(assignment := ir.Assign(var, value))
        if not walk.find(value, ir.Load):
            self.definitions[var] = len(self.definitions), value
        self.facts.passed(assignment)
        return var

    @contextmanager
    def watching(self, before_changes: Callable[[], None]) -> Iterator[None]:
        """Emit statements. If they may change memory that is older than they are, `before_changes` emits first."""
        older = len(self.allocated)
        with self.nested() as body:
            yield
        own = set(self.allocated[older:])
        for statement in walk.statements(_filled(tuple(body))):
            if not isinstance(statement, _COMPUTING) or not own.issuperset(walk.writes(statement)):
                before_changes()
                break
        self._bodies[-1] += body

    @contextmanager
    def copying(self, phi: ir.Memory, source: Source) -> Iterator[None]:
        """Emit the copy of a block into a name's phi. If Python would alias it, nothing else may write there."""
        with self.nested() as body:
            yield
        self._bodies[-1] += body
        self._copies |= {s: source for s in walk.statements(body) if phi in walk.writes(s)}
        self.phis.add(phi)
        if source.shared:
            self._stand_ins.add(phi)

    def unite(self, a: ir.Transfer, b: ir.Transfer) -> None:
        """Make two handles one, so that waiting on either waits for the copies of both."""
        a, b = self._root(a), self._root(b)
        if a is not b:
            self._united[b] = a

    def _root(self, transfer: ir.Transfer) -> ir.Transfer:
        while transfer in self._united:
            transfer = self._united[transfer]
        return transfer

    def finish(self) -> ir.Body:
        body = _filled(tuple(self._bodies[0]))
        for statement in walk.statements(body) if self._stand_ins else ():
            if statement not in self._copies and not self._stand_ins.isdisjoint(walk.writes(statement)):
                raise CompileError(
                    "this writes through a name that stands for one block or another, depending on the run",
                    statement.span,
                    "Such a name holds a copy. Write to the block itself under an `if`, or assign: `x = x + y`.",
                )
        warn_of_stale_copies(body, self._copies)
        return walk.substitute(body, {t: self._root(t) for t in self._united}) if self._united else body

    @contextmanager
    def active(self) -> Iterator[None]:
        token = _current.set(self)
        try:
            with public_errors():
                yield
        finally:
            _current.reset(token)


def too_long(limit: str = f"{STEP_LIMIT:,} steps of Python") -> CompileError:
    hint = "Loop over a range, which is not unrolled, and pass large tables as tensors."
    return CompileError(f"with its loops unrolled and its calls inlined, this program exceeds {limit}", hint=hint)


def foresee(iterations: int) -> None:
    """Refuse at once a nest of loops that is about to go many times past the limit."""
    if iterations > 8 * STEP_LIMIT:
        raise too_long()


def shallow(value: ir.Expr) -> ir.Expr:
    """The value as an expression that is safe to walk, if it can be split here."""
    builder = _current.get()
    return builder.splitter.split(value) if builder and builder.can_emit else value


def analysable(value: ir.Expr) -> ir.Expr:
    """Like `shallow`, for a size, which is analysed even where it cannot be split."""
    builder, value = _current.get(), shallow(value)
    measure = (builder.splitter if builder else Splitter(shallow)).measure(value)
    if measure.size > 50_000 or measure.depth > 200:
        raise CompileError("this formula is too large for a size", caller_span(), "Compute it inside a program.")
    return value


@contextmanager
def public_errors() -> Iterator[None]:
    try:
        yield
    except NeedsConstant as error:
        raise CompileError(error.message, error.span, error.hint) from None


def _filled(body: ir.Body) -> ir.Body:
    result: list[ir.Stmt] = []
    for statement in cast("tuple[ir.Stmt | Hole, ...]", body):
        if isinstance(statement, Hole):
            result += _filled(tuple(statement.statements))
        else:
            result.append(walk.with_bodies(statement, _filled))
    return tuple(result)


_current: ContextVar[Builder | None] = ContextVar("builder", default=None)


def tracing() -> Builder | None:
    return _current.get()


@contextmanager
def outside_programs() -> Iterator[None]:
    """For a dialect that declares buffers in the middle of a program."""
    token = _current.set(None)
    try:
        yield
    finally:
        _current.reset(token)


def current() -> Builder:
    builder = _current.get()
    if builder is None:
        raise CompileError(
            "this belongs inside a program",
            caller_span(),
            "Move it into a function marked @compute or @datamovement.",
        )
    return builder


def is_library(module: str) -> bool:
    """Whether a module is Python's, a numerics package's or Corelane's machinery, rather than kernel source."""
    package = module.partition(".")[0]
    return package in sys.stdlib_module_names or package in ("corelane", "numpy", "torch", "ml_dtypes")


def caller_span() -> Span:
    """The user's line that led here."""
    if builder := _current.get():
        return builder.span
    frame: FrameType | None = sys._getframe(1)
    while frame and is_library(frame.f_globals.get("__name__", "")):
        frame = frame.f_back
    return Span(frame.f_code.co_filename, frame.f_lineno) if frame else NOWHERE
