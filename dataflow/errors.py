"""Source positions, and the errors that point at them."""

from __future__ import annotations

import linecache
import re
import warnings
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, slots=True)
class Span:
    """A place in the user's source. Columns count characters from zero; an `end` of 0 means the whole line."""

    file: str
    line: int
    start: int = 0
    end: int = 0

    def __str__(self) -> str:
        return f"{self.file}:{self.line}"

    def excerpt(self) -> str:
        """The source line with carets under the span, or nothing if the source is gone."""
        text = linecache.getline(self.file, self.line).rstrip()
        if not text:
            return ""
        indent = len(text) - len(text.lstrip())
        start = max(self.start, indent)
        end = min(self.end, len(text)) if self.end > start else len(text)
        return f"    {text[indent:]}\n    {' ' * (start - indent)}{'^' * max(end - start, 1)}"


NOWHERE = Span("<generated>", 0)


def located(message: str, span: Span | None) -> str:
    """`file.py:line: message`, with the source line under the message's first line."""
    if span is None or span == NOWHERE:
        return message
    first, _, rest = message.partition("\n")
    return "\n".join(part for part in (f"{span}: {first}", span.excerpt(), rest) if part)


class Error(Exception):
    """The base of every error that Corelane raises."""

    __module__ = "corelane"
    sites: tuple[Any, ...] = ()  # the parties to a fault that stepping found, as `events.Site`
    cycle = 0  # of a deadlock: how many of the first sites are its cause

    def __init__(self, message: str, span: Span | None = None, hint: str = "") -> None:
        super().__init__(message)
        self.message, self.span, self.hint = message, span, hint

    def __init_subclass__(cls) -> None:
        if cls.__module__ == __name__:
            cls.__module__ = "corelane"  # tracebacks then show the public name

    def __str__(self) -> str:
        text = located(self.message, self.span)
        return f"{text}\n{self.hint}" if self.hint else text


class CompileError(Error):
    """The source cannot be compiled, or not for this target."""


class ArgumentError(Error, ValueError):
    """An argument, option or input file is not what the callee needs."""


class BoundsError(Error):
    """An index leaves its buffer, or a core lies outside the grid."""


class CapacityError(Error):
    """The kernel needs more cores, memory or buffers than the mesh has."""


class ProtocolError(Error):
    """A ring, copy or channel is used against its rules."""


class DeadlockError(Error):
    """Programs wait for something that will never happen."""


class RaceError(Error):
    """The result depends on timing."""


class DeviceError(Error):
    """A device is missing or failed, or an `assert` failed on it."""


class KernelWarning(UserWarning):
    """A kernel runs, but probably not as its author meant."""

    __module__ = "corelane"


def warn(message: str, span: Span) -> None:
    """Python adds a warning's place and source line, so a `located` message gives up its own, and `span` gives way."""
    if found := re.fullmatch(r"([^`\n]+?):(\d+): (.*)(?:\n    .*\n +\^+)?((?:\n.*)*)", message):
        span, message = Span(found[1], int(found[2])), found[3] + found[4]
    warnings.warn_explicit(message, KernelWarning, span.file, span.line)
