"""How messages name threads, cores and lines."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import TypeVar

from corelane.dataflow import ir
from corelane.dataflow.errors import BoundsError, DeviceError, Error, Span
from corelane.dataflow.stepping.events import Core, Event, Site, Thread

IN_RANGE = "Bound the value with `min`, `max` or `%`, or test it first."
_MOST_RANGES = 4

E = TypeVar("E", bound=Error)


def blaming(error: E, *parties: tuple[Event, str]) -> E:
    """The error with its parties: each an event, and the words that complete "the program ..."."""
    error.sites = tuple(Site(*party) for party in parties)
    return error


def blaming_statement(error: E, statement: ir.Stmt, thread: Thread, does: str) -> E:
    """For a statement that fails before it has an event."""
    return blaming(error, (Event("scalar", statement, thread), does))


def failed(statement: ir.Check, thread: Thread, *values: int) -> Error:
    """On any target. One may report fewer values than the message has room for."""
    message = f"{statement.message.format(*values, *'?' * len(statement.values))}\nin {place(thread)}"
    if statement.kind == "bounds":
        return blaming_statement(
            BoundsError(message, statement.span, IN_RANGE), statement, thread, "goes out of bounds"
        )
    return blaming_statement(DeviceError(message, statement.span), statement, thread, "fails an assertion")


def _runs(numbers: Iterable[int]) -> list[tuple[int, int]]:
    runs: list[tuple[int, int]] = []
    for number in sorted(numbers):
        if runs and runs[-1][1] == number:
            runs[-1] = runs[-1][0], number + 1
        else:
            runs.append((number, number + 1))
    return runs


def name_cores(cores: Iterable[Core]) -> str:
    """`core (0, 1)`, or `cores (0:8, 1:8)` with ranges as in a slice."""
    distinct = set(cores)
    columns: dict[int, list[int]] = {}
    for row, column in distinct:
        columns.setdefault(row, []).append(column)
    rows: dict[tuple[int, int], list[int]] = {}
    for row, found in columns.items():
        for run in _runs(found):
            rows.setdefault(run, []).append(row)
    boxes = sorted((down, across) for across, found in rows.items() for down in _runs(found))
    names = ["({}, {})".format(*(str(a) if b == a + 1 else f"{a}:{b}" for a, b in box)) for box in boxes]
    more = f" and more, {len(distinct)} in all" if len(names) > _MOST_RANGES else ""
    return f"core{'s' * (len(distinct) > 1)} {', '.join(names[:_MOST_RANGES])}{more}"


def on_cores(texts: Mapping[Core, str]) -> str:
    """What some cores do, where they differ at most in their numbers."""
    (core, text), cores = next(iter(texts.items())), name_cores(texts)
    return f"on {cores} {text}" if {text} == {*texts.values()} else f"on core {core} {text}; likewise on all of {cores}"


def place(thread: Thread) -> str:
    return f"`{thread.program.name}` on core {thread.core}"


def quote(span: Span, text: str) -> str:
    """A further place in a message, with its source line."""
    return f"{span}: {text}\n{span.excerpt()}".rstrip()


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'s' * (number != 1)}"
