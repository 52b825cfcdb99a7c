"""Time stamps on a Tensix processor, from its core's wall clock into a log in L1.

Each of the compute program's three processors has a track. A wait in the middle of a step gets stamps of its own, so
that a processor is not charged with another's work.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol

from corelane.codegen.llvm import stamps
from corelane.codegen.llvm.builder import Function, Value, i32
from corelane.codegen.tensix import chips
from corelane.codegen.tensix.steps import Multiply
from corelane.dataflow import ir
from corelane.dataflow.passes.marks import STALLS, STARTED, TRANSFERS, Mark, marks_of, origin

_WALL_CLOCK = 0xFFB121F0  # its low word
_PARTS = {chips.UNPACK: "unpack", chips.PACK: "pack"}
_IDLE_IN = {chips.UNPACK: (ir.Push,), chips.MATH: (ir.Push, ir.Pop), chips.PACK: (ir.Pop, Multiply)}
_WORDS = (stamps.NEXT, stamps.END, stamps.LAST)


def tracks_of(launch: ir.Launch) -> list[stamps.Track]:
    tracks = [stamps.Track(number) for number in range(len(launch.programs))]
    computing = (number for number, program in enumerate(launch.programs) if program.role == "compute")
    return tracks + [stamps.Track(number, part) for number in computing for part in _PARTS.values()]


class Stamped(Protocol):
    """What stamps ask of a processor's code."""

    f: Function
    hart: chips.Hart

    def word(self, node: ir.Expr) -> Value: ...
    def peek(self, address: Value) -> Value: ...
    def poke(self, address: Value, value: Value) -> None: ...


class Stamper:
    """While the program runs, its log's header is on the stack, which is nearer than L1."""

    def __init__(self, processor: Stamped, launch: ir.Launch, body: ir.Body, tracks: list[stamps.Track]) -> None:
        self.p, self.f, self._body = processor, processor.f, body
        programs, part = launch.programs, _PARTS.get(processor.hart.number, "")
        own = (n for n, t in enumerate(tracks) if programs[t.program].body is body and t.part == part and not t.marks)
        self._number = next(own)
        self._track, self._computes = tracks[self._number], processor.hart.number in _IDLE_IN
        self._track.number(STARTED)
        idle = _IDLE_IN.get(processor.hart.number, ())
        self._marks = {s: mark for s, mark in marks_of(body).items() if not isinstance(s, idle)}
        for s, mark in self._marks.items():
            if isinstance(s, ir.Pop):
                self._marks[s] = mark._replace(text=f"lets the unpackers finish, and frees a slot of `{s.ring.name}`")
        self._current: ir.Stmt | None = None  # the innermost statement that has an origin
        self._header = self.f.variable(f"[{len(_WORDS)} x i32]")
        if "stamp" not in self.f.module.functions:
            f = self.f.module.function("stamp", ["i32", "i32"], prefix="internal", suffix="noinline nounwind")
            now = f.op("i32", f"load volatile i32, ptr inttoptr (i32 {_WALL_CLOCK - (1 << 32)} to ptr)")
            stamps.append(f, f.args[0], f.args[1], now)
            f.emit("ret void")

    def _stamp(self, mark: Mark) -> None:
        self.f.call("void", "stamp", self.f.convert("ptrtoint", self._header, "i32"), i32(self._track.number(mark)))

    def _header_words(self) -> Iterator[tuple[Value, Value]]:
        """Each one's place on the stack, and its address in L1."""
        first = self.f.add(self.p.word(stamps.LOGS), 4 * stamps.HEADER_WORDS * self._number)
        return ((self.f.offset(self._header, 4 * n), self.f.add(first, 4 * n)) for n in _WORDS)

    def statements(self, body: ir.Body) -> Iterator[ir.Stmt]:
        """Gives each statement to be emitted, and adds the stamps between them."""
        outer, is_whole = self._current, body is self._body
        if is_whole:
            for near, far in self._header_words():
                self.f.store(self.p.peek(far), near)
            self._stamp(STARTED)
        for s in body:
            self._current = s if origin(s) else outer
            yield s
            if mark := self._marks.get(s):
                self._stamp(mark)
        self._current = outer
        for near, far in self._header_words() if is_whole else ():
            self.p.poke(far, self.f.load("i32", near))

    @contextmanager
    def waiting(self, what: str) -> Iterator[None]:
        source = None if self._current is None or isinstance(self._current, STALLS) else origin(self._current)
        if source:
            self._stamp(Mark(source, "work"))
        yield
        if source:
            text = "" if isinstance(source, TRANSFERS) and not self._computes else f"waits for {what}"
            self._stamp(Mark(source, "queued" if self._computes else "stall", text=text))
