"""Static cycle counts of RISC-V code, from the LLVM IR that is written for it and how often each part runs.

It allows for what LLVM's optimiser will do: variables become registers, dead code and common subexpressions go, and an
invariant is computed only as often as its operands change. The cycles of an instruction are those in Tenstorrent's ISA
documentation.
"""

from __future__ import annotations

import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from typing import NamedTuple

from corelane.codegen.llvm.builder import Function, Module, Value

_OPERAND = re.compile(r"%[vp]\d+")
_FREE = frozenset(("trunc", "sext", "zext", "bitcast", "inttoptr", "ptrtoint", "alloca"))
_CYCLES = {"mul": 2, "select": 2, "udiv": 12, "sdiv": 12, "urem": 12, "srem": 12, "br": 1}
_BY_CONSTANT = {"udiv": 3, "sdiv": 5, "urem": 5, "srem": 7}  # by multiplying
_INTRINSICS = {"llvm.ctlz": 24}  # the others are a comparison and a move
_WIDE = 2  # how many times as long an operation on 64 bits takes
_LOAD, _NEXT_LOAD = 7, 2  # of L1 or a register: one that is waited for, and one straight after another
_STORES_APART = 5  # to L1
ITERATION, CALL = 2, 3
_SUNK = 0.8  # the share of a soft-float routine that runs, once its choices have become branches
_BIT_BY_BIT = 32  # the iterations of a loop whose length is not known here, which is one of long division


class Count(NamedTuple):
    cycles: float = 0.0
    trips: float = 0.0  # waits for the network to answer


class _Line(NamedTuple):
    result: str
    text: str
    operands: list[str]
    times: float
    owner: Hashable


class TallyModule(Module):
    def function(
        self, name: str, params: Sequence[str], result: str = "void", prefix: str = "", suffix: str = ""
    ) -> Tally:
        self.functions[name] = function = Tally(self, name, params, result, prefix, suffix)
        return function


class Tally(Function):
    """Code under `when`, and the second of two `branches`, is taken to be for waits and faults, and costs nothing."""

    def __init__(self, module: Module, name: str, params: Sequence[str], result: str, prefix: str, suffix: str):
        super().__init__(module, name, params, result, prefix, suffix)
        self._written: list[_Line] = []
        self._times, self._taken = 1.0, True
        self._owner: Hashable = None
        self._executions: defaultdict[Hashable, float] = defaultdict(float, {None: 1.0})
        self._cycles, self._trips = defaultdict[Hashable, float](float), defaultdict[Hashable, float](float)

    # Writing.

    def emit(self, instruction: str) -> None:
        self._write("", instruction)

    def op(self, type: str, instruction: str) -> Value:
        self._write(name := self.fresh("%v"), instruction)
        return Value(type, name)

    def convert(self, opcode: str, value: Value, element: str) -> Value:
        """Constants stay constants, so that a division by one is seen to be that."""
        if opcode in ("trunc", "sext", "inttoptr") and value.ref.lstrip("-").isdigit():
            return Value(element, value.ref)
        return super().convert(opcode, value, element)

    @contextmanager
    def at_entry(self) -> Iterator[None]:
        with self._changed(self._times, False, self._owner):
            yield

    def _write(self, result: str, text: str) -> None:
        if self._taken and not text.startswith("br label"):
            self._written.append(_Line(result, text, _OPERAND.findall(text), self._times, self._owner))

    def charge(self, cycles: float = 0.0, trips: float = 0.0) -> None:
        self._cycles[self._owner] += cycles * self._times * self._taken
        self._trips[self._owner] += trips * self._times * self._taken

    @contextmanager
    def _changed(self, times: float, taken: bool, owner: Hashable) -> Iterator[None]:
        before = self._times, self._taken, self._owner
        self._times, self._taken, self._owner = times, taken, owner
        yield
        self._times, self._taken, self._owner = before

    @contextmanager
    def part(self, owner: Hashable) -> Iterator[None]:
        """Code that is counted by itself, for one execution, whichever branch it is in."""
        self._executions[owner] += self._times
        with self._changed(self._times, True, owner):
            yield

    @contextmanager
    def repeated(self, times: float, overhead: float = ITERATION) -> Iterator[Value]:
        """A loop, and its counter."""
        with self._changed(self._times * max(times, 1e-3), self._taken, self._owner):
            self.charge(overhead)
            yield self.varying()

    def varying(self) -> Value:
        """A word that is new each time."""
        return self.op("i32", "phi")

    @contextmanager
    def loop(
        self, start: Value | int, stop: Value | int, step: Value | int = 1, type: str = "i64", may_wrap: bool = False
    ) -> Iterator[Value]:
        known = isinstance(start, int) and isinstance(stop, int) and isinstance(step, int)
        with self.repeated(len(range(start, stop, step)) if known else _BIT_BY_BIT) as counter:  # type: ignore[arg-type]
            yield self.convert("sext", counter, type)

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        self.jump_unless(condition, "end")
        with self._changed(self._times, False, self._owner):
            yield

    def branches(self, condition: Value) -> Iterator[bool]:
        self.jump_unless(condition, "else")
        yield True
        with self._changed(self._times, False, self._owner):
            yield False

    # Counting.

    @cached_property
    def counts(self) -> dict[Hashable, Count]:
        """For one execution of each part, without the parts inside it. The rest of the function is under None."""
        cycles, loading, since_store = self._cycles, False, float(_STORES_APART)
        for line in _live(_simplified(self._written)):
            opcode, _, rest = line.text.partition(" ")
            each = _NEXT_LOAD if loading and opcode == "load" else self._price(opcode, rest)
            if opcode == "store" and "ptr -" not in rest:  # registers are at the top of memory
                each, since_store = max(_STORES_APART - since_store, 1), 0
            elif opcode != "add":  # an address's offset is part of its load or store
                since_store += each
            if each and not (opcode == "add" and rest.rpartition(" ")[2].isdigit() and (loading or not since_store)):
                cycles[line.owner] += each * line.times
                loading = opcode == "load"
        return {x: Count(cycles[x] / times, self._trips[x] / times) for x, times in self._executions.items()}

    def _price(self, opcode: str, rest: str) -> float:
        if opcode in _FREE or opcode in ("phi", "ret"):
            return 0
        if opcode == "load":
            return _LOAD
        if opcode == "call":
            name = rest.partition("@")[2].partition("(")[0]
            if isinstance(callee := self.module.functions.get(name), Tally):
                return CALL + _SUNK * callee.counts[None].cycles
            return _INTRINSICS.get(name.rpartition(".")[0], 2)
        last = rest.rpartition(" ")[2]
        if opcode == "mul" and last.isdigit() and int(last).bit_count() == 1:
            opcode = "shl"
        cycles = _BY_CONSTANT[opcode] if opcode in _BY_CONSTANT and last.isdigit() else _CYCLES.get(opcode, 1)
        return cycles * (_WIDE if "i64" in rest else 1)


def _is_pure(line: _Line) -> bool:
    return bool(line.result) and not line.text.startswith(("load", "phi", "alloca"))


def _simplified(lines: list[_Line]) -> list[_Line]:
    """Copy propagation, constant folding, value numbering and loop-invariant code motion."""
    is_variable = ("store i", "store f", "store d", "store p")
    stores = Counter(x.operands[-1] for x in lines if x.text.startswith(is_variable))
    same: dict[str, str] = {}  # "" for a constant
    changes: dict[str, float] = {"": 0.0}  # how often each value does
    held: dict[str, str] = {}
    numbers: dict[object, str] = {}
    result = []
    for line in lines:
        operands = [same.get(name, name) for name in line.operands]
        if line.text.startswith(is_variable):
            if stores[line.operands[-1]] <= 1:
                held[line.operands[-1]] = operands[0] if len(operands) > 1 else ""
                continue
            line = line._replace(text="trunc")  # it stays in its register, but is needed
        elif line.text.startswith("load") and not line.text.startswith("load volatile") and operands:
            if operands[0] in held:
                same[line.result] = held[operands[0]]
                continue
            line = line._replace(text="phi", times=line.times if stores[operands[0]] else 1.0)
        elif _is_pure(line):
            key = line.owner, _OPERAND.sub("", line.text), *operands
            if not any(operands) or line.text.partition(" ")[0] in _FREE or key in numbers:
                same[line.result] = numbers.get(key, operands[0] if operands else "")
                continue
            numbers[key] = line.result
            line = line._replace(times=min(line.times, max(changes.get(name, 1.0) for name in operands)))
        elif line.text.startswith("br") and not any(operands):
            continue
        changes[line.result or "?"] = line.times
        result.append(line._replace(operands=operands))
    return result


def _live(lines: list[_Line]) -> list[_Line]:
    needed, result = set[str](), []
    for line in reversed(lines):
        if not _is_pure(line) or line.result in needed:
            needed.update(line.operands)
            result.append(line)
    return result[::-1]
