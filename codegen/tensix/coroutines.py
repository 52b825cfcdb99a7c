"""Several data-movement programs on one processor, as stackful coroutines. Each gives way whenever it waits.

The host is the processor's `main`. It resumes each guest in turn, and a guest hands control back to it. So a program
that can go on always does in the end, as if it had a processor to itself.

They share one status word. It shows a wait only while all of them are waiting, so a hang is still noticed.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from corelane.codegen.llvm import builder as llvm
from corelane.codegen.llvm.builder import Value
from corelane.codegen.tensix import chips, mailbox
from corelane.codegen.tensix.mover import Mover
from corelane.codegen.tensix.noc import EXPECTED, READS, WRITES
from corelane.codegen.tensix.pipes import PipingMover
from corelane.codegen.tensix.processor import Shared, as_word
from corelane.codegen.tensix.startup import load, store
from corelane.dataflow import ir

_STACK_BYTES, _CALLEES_BYTES = 8192, 2048  # a guest's stack, and the part that its own frame must leave free
_VACANT = 0xFFFF0000 | mailbox.RUNNING  # the status that a finished program leaves, for a waiting one to replace

_COMMON = {**dict.fromkeys(EXPECTED, "i32"), ("DRAM", READS): "i64", ("DRAM", WRITES): "i64"}
"""The variables about the network, with their types. It has one user, which is all of these programs together."""

# A record of a coroutine, in bytes. The host's goes on with the address of each of its common variables.
_STACK_POINTER, _FINISHED, _VARIABLES = 0, 4, 4

_RA, _SP, _A0, _A1 = 1, 2, 10, 11
_SAVED, _FRAME_BYTES = (_RA, 8, 9, *range(18, 28)), 64  # the registers that a call must keep


def _move_stack(amount: int) -> int:
    return (amount & 0xFFF) << 20 | _SP << 15 | _SP << 7 | 0x13


_SWITCH = (
    _move_stack(-_FRAME_BYTES),
    *(store(register, _SP, 4 * n) for n, register in enumerate(_SAVED)),
    store(_SP, _A0, _STACK_POINTER),
    load(_SP, _A1, _STACK_POINTER),
    *(load(register, _SP, 4 * n) for n, register in enumerate(_SAVED)),
    _move_stack(_FRAME_BYTES),
    _RA << 15 | 0x67,  # ret
)
"""`switch(own record, other's record)`."""


class _Coroutine(Mover):
    record: int
    name: str

    def switch(self, other: int) -> None:
        self.f.emit(f"call void @switch({as_word(self.record)}, {as_word(other)}) nounwind")

    def resumed(self) -> None:
        """Say what this program is doing, unless it is waiting and another one is shown."""
        f, own = self.f, self.get("own status")
        running = f.compare("eq", f.binary("and", own, 0xFFFF), mailbox.RUNNING)
        with f.when(f.binary("or", running, f.compare("eq", self.peek(self._status), as_word(_VACANT)))):
            self.poke(self._status, own)

    def _report(self, **site: Any) -> int:
        number = super()._report(**site, program=self.name)
        if site["kind"] in ("wait", "room"):
            self.set("own status", self.f.binary("or", self.get("waits"), number))
        return number

    def wait(self, ready: Callable[[], Value], what: str, kind: str = "wait") -> None:
        super().wait(ready, what, kind)
        self._note_running()

    def _note_running(self) -> None:
        self.set("own status", self.f.binary("or", self.get("waits"), mailbox.RUNNING))


class _Guest(_Coroutine):
    def __init__(self, host: Host, program: ir.Program, number: int) -> None:
        function = host.module.function(f"guest.{number}", [], "void", "internal", "nounwind noreturn noinline")
        super().__init__(host.shared, host.hart, program.body, host.noc.number, function)
        self.host, self.name = host, program.name
        self.record = self.memory.place(("coroutine", self.hart, number), 8)
        self.stack = self.memory.place(("guest's stack", self.hart, number), _STACK_BYTES)

    def generate(self) -> llvm.Module:
        f = self.f
        with f.at_entry():
            for n, key in enumerate(_COMMON):
                self.variables[key] = f.convert("inttoptr", self.peek(self.host.record + _VARIABLES + 4 * n), "ptr")
        depth = f.convert("ptrtoint", f.call("ptr", "llvm.stacksave.p0"), "i32")
        with f.when(f.compare("ult", depth, self.stack + _CALLEES_BYTES)):
            self.fail("assert", f"`{self.name}` shares a processor, and has too many variables for its stack there")
        self._resume()
        self._note_running()
        self.program()
        self.finish()
        self.poke(self.record + _FINISHED, 1)
        self.poke(self._status, _VACANT)
        self.switch(self.host.record)
        f.emit("unreachable")
        return self.module

    def idle(self) -> None:
        self.switch(self.host.record)
        self.resumed()


class Host(_Coroutine):
    """It runs the first program itself."""

    def __init__(self, shared: Shared, hart: chips.Hart, programs: Sequence[ir.Program], network: int) -> None:
        super().__init__(shared, hart, programs[0].body, network)
        self.name, self.record = programs[0].name, self.memory.place(("coroutine", hart), 4 + 4 * len(_COMMON))
        self.guests = [_Guest(self, program, number) for number, program in enumerate(programs[1:])]
        code = ", ".join(f"i32 {word}" for word in _SWITCH)
        self.module.lines.append(f"@switch = internal constant [{len(_SWITCH)} x i32] [{code}], align 4")

    def start(self) -> None:
        super().start()
        self._note_running()
        for n, key in enumerate(_COMMON):
            self._lay(
                self.record + _VARIABLES + 4 * n, self.f.convert("ptrtoint", self.variable(key, _COMMON[key]), "i32")
            )
        for guest in self.guests:
            guest.generate()
            frame = guest.stack + _STACK_BYTES - _FRAME_BYTES  # as if it had switched away before its first instruction
            self._lay(frame, self.f.convert("ptrtoint", Value("ptr", f"@{guest.f.name}"), "i32"))
            self._lay(guest.record + _STACK_POINTER, as_word(frame))
            self._lay(guest.record + _FINISHED, as_word(0))

    def _lay(self, address: int, word: Value) -> None:
        self.poke(address, word)
        self.settle(address)

    def _run_guests(self) -> Value:
        """Give each a turn, and say whether all had finished."""
        self.set("unfinished guests", 0)
        for guest in self.guests:
            with self.f.when(self.f.compare("eq", self.peek(guest.record + _FINISHED), 0)):
                self.switch(guest.record)
                self.set("unfinished guests", 1)
        return self.f.compare("eq", self.get("unfinished guests"), 0)

    def idle(self) -> None:
        super().idle()
        self._run_guests()
        self.resumed()

    def finish(self) -> None:
        super().finish()
        self.poke(self._status, _VACANT)
        self.spin(self._run_guests)


class PipingHost(Host, PipingMover):
    """Only a host can use pipes, since a processor has one table of transfers."""
