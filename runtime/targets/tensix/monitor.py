"""Watching a launch: its end, its prints, its failed checks, and a hang."""

from __future__ import annotations

import struct
import sys
import time
from collections.abc import Iterator, Sequence, Set
from typing import Any, NamedTuple, Protocol

import numpy as np

from corelane.codegen.tensix import chips, mailbox
from corelane.codegen.tensix.compiler import spans
from corelane.codegen.tensix.layout import held_as, local_layout, page_bytes
from corelane.dataflow import errors, ir
from corelane.dataflow.ir.dtypes import as_dtype
from corelane.dataflow.stepping.wording import IN_RANGE
from corelane.runtime.targets.printing import format_value
from corelane.runtime.targets.tensix.pages import from_pages, page_count
from corelane.runtime.targets.tensix.resets import RESET_HINT, Request, reset

Core = tuple[int, int]
Statuses = dict[tuple[Core, int], int]  # by core and processor
_COMPUTE = chips.UNPACK, chips.MATH, chips.PACK
_STILL_CLOCKS = 4000  # longer than any signal is on its way, and than a processor takes to see it
_CLOCKS_A_TRANSFER = 100  # more than a waiting mover takes to look at each of its unfinished ones
_WORDS = struct.Struct("<5I2I")  # each processor's status, and then `mailbox.IN_FLIGHT`
_UNSTARTED = {"kind": "hardware", "what": "its start, which has not come", "place": 0}
_FAULTS = {"bounds": errors.BoundsError, "assert": errors.DeviceError, "protocol": errors.ProtocolError}


class _Since(NamedTuple):
    """When some statuses were first seen."""

    words: Statuses
    clocks: int
    seconds: float


class Link(Protocol):
    """The host's way to a device, such as a `Connection`."""

    name: str
    stride: int
    patience: tuple[int, float]

    def __call__(self, requests: Sequence[Request]) -> list[Any]: ...


class Progress:
    """A line on the terminal for a long simulation. A log gets one far more rarely."""

    AFTER_SECONDS = (2, 30)

    def __init__(self) -> None:
        self._terminal, self._shown = sys.stderr.isatty(), False
        self._due = time.monotonic() + self.AFTER_SECONDS[not self._terminal]

    def show(self, text: str) -> None:
        if time.monotonic() >= self._due:
            print(f"\r{text}\033[K" if self._terminal else f"{text}\n", end="", file=sys.stderr, flush=True)
            self._due, self._shown = time.monotonic() + (0.25 if self._terminal else 30), True

    def clear(self) -> None:
        if self._terminal and self._shown:
            print("\r\033[K", end="", file=sys.stderr, flush=True)
        self._shown = False


class Monitor:
    def __init__(
        self,
        chip: chips.Chip,
        device: Link,
        kernel: ir.Kernel,
        cores: Sequence[Core],
        facts: dict[str, Any],
        prints: bool = True,
    ) -> None:
        self.prints = prints
        self.chip, self.device, self.name, self.cores, self.spans = chip, device, kernel.name, cores, spans(kernel)
        self.programs: dict[int, str] = {number: program for number, program, _ in facts["harts"]}
        self.sites: list[dict[str, Any]] = facts["sites"]
        self.progress, self.status = Progress(), mailbox.moved(chip, mailbox.STATUS)
        self._unchanged: dict[object, _Since] = {}

    def run(self) -> int:
        """Return the clocks that passed."""
        device, clocks, running = self.device, 0, list(self.cores)
        try:
            while running:
                looks = [("read", self.chip.worker(*core), self.status, _WORDS.size) for core in running]
                replies = device([("advance", device.stride), *looks])[1:]
                clocks += device.stride
                words = {core: _WORDS.unpack(reply) for core, reply in zip(running, replies, strict=True)}
                now = {(c, n): words[c][n] for c in running for n in self.programs if words[c][n] != mailbox.DONE}
                busy = {key for key, word in now.items() if self._attend(*key, word)}
                in_flight = max(count for core in running for count in words[core][len(self.chip.harts) :])
                if hung := self._hung(now, busy, clocks, _STILL_CLOCKS + _CLOCKS_A_TRANSFER * in_flight):
                    raise self._deadlock(hung)
                unfinished = {core for core, _ in now}
                if finished := [core for core in running if core not in unfinished]:
                    if not self.chip.guest:  # a parked processor costs a simulator time
                        device([reset(self.chip, core) for core in finished])
                    running = [core for core in running if core in unfinished]
                done = f"{len(self.cores) - len(running)} of {len(self.cores)} cores done"
                self.progress.show(f"{self.name} on {device.name}: {clocks:,} clocks, {done}")
        finally:
            self.progress.clear()
        return clocks

    def _site(self, word: int) -> dict[str, Any] | None:
        number = word & 0xFFFF
        if number >= mailbox.FIRST_SITE + len(self.sites):
            message = f"the status of a processor reads as {word:#x}, which `{self.name}` does not write"
            raise errors.DeviceError(message, self.spans[0], RESET_HINT)
        if number == mailbox.UNSTARTED:
            return _UNSTARTED
        return self.sites[number - mailbox.FIRST_SITE] if number >= mailbox.FIRST_SITE else None

    def _in_hardware(self, words: Statuses) -> bool:
        return any(site["kind"] == "hardware" for site in map(self._site, words.values()) if site)

    def _hung(self, now: Statuses, busy: Set[tuple[Core, int]], clocks: int, still: int) -> Statuses:
        """The processors that will never go on: all, if they only wait for each other, or some that hardware holds up.

        A core's compute processors hold each other up in its Tensix unit, so they are watched together.
        """
        groups: dict[object, Statuses] = {} if self._in_hardware(now) else {"all": now}
        for core, hart in now:
            if self._in_hardware({(core, hart): now[core, hart]}):
                together = _COMPUTE if hart in _COMPUTE else (hart,)
                groups[core, together] = {(core, n): now[core, n] for n in together if (core, n) in now}
        before, self._unchanged = self._unchanged, {}
        for key, words in groups.items():
            old = before.get(key)
            since = old if old and old.words == words and busy.isdisjoint(words) else None
            self._unchanged[key] = since or _Since(words, clocks, time.monotonic())
            least_clocks, least_seconds = (0, 0) if key == "all" else self.device.patience
            waited = since and clocks - since.clocks >= max(least_clocks, still)
            if since and waited and time.monotonic() - since.seconds >= least_seconds:
                return {key: word for key, word in now.items() if key not in busy}
        return {}

    def _attend(self, core: Core, hart: int, word: int) -> bool:
        """Whether the processor is busy, rather than waiting for another."""
        site = self._site(word)
        if site is None or site["kind"] in ("wait", "room", "hardware"):
            return site is None
        record = self._read(core, site["record"], 8 * site["count"])
        if site["kind"] == "print":
            self.progress.clear()
            elements = (record[at : at + 8] for at in range(0, len(record), 8))
            sys.stdout.write("".join(self._shown(core, part, elements) for part in site["parts"] if self.prints))
            status = self.status + 4 * hart
            self.device([("write", self.chip.worker(*core), status, struct.pack("<I", mailbox.RUNNING))])
            return True
        message = site["message"].format(*struct.unpack(f"<{site['count']}q", record))
        program = site.get("program", self.programs[hart])
        hint = IN_RANGE if site["kind"] == "bounds" else ""
        raise _FAULTS[site["kind"]](f"{message}\nin `{program}` on core {core}", self.spans[site["place"]], hint)

    def _read(self, core: Core, address: int, size: int) -> bytes:
        return bytes(self.device([("read", self.chip.worker(*core), address, size)])[0]) if size else b""

    def _shown(self, core: Core, part: str | dict[str, Any], elements: Iterator[bytes]) -> str:
        if isinstance(part, str):
            return part
        dtype = as_dtype(part["dtype"])
        if "in" not in part:
            return format_value(np.frombuffer(next(elements), held_as(dtype).numpy)[0].astype(dtype.numpy))
        shape, layout = part["in"], local_layout(part["in"])
        address, *origin = (struct.unpack_from("<i", next(elements))[0] for _ in range(1 + len(shape)))
        pages = np.frombuffer(self._read(core, address, page_count(shape, layout) * page_bytes(dtype)), np.uint8)
        box = tuple(slice(at, at + size) for at, size in zip(origin, part["box"], strict=True))
        values = from_pages(pages.reshape(-1, page_bytes(dtype)), shape, dtype, layout)
        return format_value((values.unpack() if dtype.is_packed else values)[box].reshape(part["as"]))

    def _deadlock(self, words: Statuses) -> errors.Error:
        waiting: dict[tuple[int, int], list[Core]] = {}
        for (core, hart), word in words.items():
            waiting.setdefault((hart, word & 0xFFFF), []).append(core)
        why = (
            "the hardware does not answer"
            if self._in_hardware(words)
            else "every processor that has not finished is waiting"
        )
        lines = [f"`{self.name}` hangs on {self.chip.title}: {why}"]
        for (hart, word), cores in waiting.items():
            site = self._site(word)
            assert site is not None
            where = ", ".join(map(str, cores[:4])) + (f" and {len(cores) - 4} more" if len(cores) > 4 else "")
            who = f"`{site.get('program', self.programs[hart])}` ({self.chip.harts[hart].name}) on core {where}"
            if site["kind"] == "room":
                hint = "Wait for some of them before starting more."
                return errors.CapacityError(f"{who} finds no {site['what']}", self.spans[site["place"]], hint)
            lines.append(errors.located(f"{who} waits for {site['what']}", self.spans[site["place"]]))
        return errors.DeadlockError("\n".join([*lines, *[RESET_HINT] * self._in_hardware(words)]))
