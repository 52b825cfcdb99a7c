"""Steps a kernel's programs into an event trace, for the checker, the interpreter, the timing model and the viewer."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from typing import Any

from corelane.dataflow import ir
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.stepping.deadlock import explain
from corelane.dataflow.stepping.events import Event, Thread, TooManyEvents, Trace
from corelane.dataflow.stepping.machine import Machine, threads_of
from corelane.dataflow.stepping.translation import Data, Scalars, Stream, translate

translated = lru_cache(maxsize=256)(translate)


def named_scalars(kernel: ir.Kernel, values: Sequence[int | float]) -> dict[str, Any]:
    """The values of a kernel's scalar parameters, as the stepping engine takes them."""
    return {var.name: ex.const(value, var.dtype).value for var, value in zip(kernel.scalars, values, strict=True)}


def streams(
    kernel: ir.Kernel,
    threads: Sequence[Thread],
    scalars: Scalars,
    data: Callable[[Thread], Data] | None = None,
    tensors: frozenset[ir.Tensor] | None = None,
) -> list[Stream]:
    """Each thread's own events, with none of them blocking. See `translate` for `tensors`."""
    programs = {thread.program for thread in threads}
    starts = {program: translated(program, kernel.scalars, data is not None, tensors).start for program in programs}
    return [starts[thread.program](thread, scalars, data(thread) if data else None) for thread in threads]


def steps(
    kernel: ir.Kernel,
    launch: ir.Launch,
    scalars: Scalars,
    limit: int | None = None,
    data: Callable[[Thread], Data] | None = None,
) -> Iterator[Event]:
    """One launch's events, as they happen. `scalars` has the kernel's scalar parameters by name.

    It raises the errors that this one order runs into, DeadlockError among them. It raises `events.Incomplete` past
    `limit` events, or if there is no `data` and the programs synchronise by it.
    """
    threads = threads_of(launch)
    machine = Machine(launch, threads, streams(kernel, threads, scalars, data), limit)
    yield from machine.run()
    if machine.blocked():
        raise explain(machine, look_ahead=data is None)


def trace(kernel: ir.Kernel, scalars: Scalars | None = None, limit: int | None = None) -> Trace:
    """All of a kernel's events, found without data. See `steps`."""
    launches: list[list[Event]] = []
    for launch in kernel.launches:
        left = None if limit is None else limit - sum(map(len, launches))
        try:
            launches.append(list(steps(kernel, launch, scalars or {}, left)))
        except TooManyEvents:
            raise TooManyEvents(limit or 0) from None
    return Trace(kernel, tuple(launches))
