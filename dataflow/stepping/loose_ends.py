"""What is amiss with a launch's semaphores by their statements alone, which is often the cause of a fault elsewhere."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import groupby, pairwise

from corelane.dataflow import ir
from corelane.dataflow.ir import walk


def resets(launch: ir.Launch) -> set[ir.Stmt]:
    """The signals that a wait makes on its own counter, for its `reset`."""
    return {
        signal
        for wait, signal in pairwise(walk.launch_statements(launch))
        if isinstance(wait, ir.SemaphoreWait) and isinstance(signal, ir.Signal) and signal.cores is None
        if (signal.op, signal.semaphore, signal.span) == ("set", wait.semaphore, wait.span)
    }


def signals(launch: ir.Launch, semaphore: ir.Semaphore) -> list[ir.Signal]:
    """Other than resets."""
    own = resets(launch)
    found = (s for s in walk.launch_statements(launch) if isinstance(s, ir.Signal) and s not in own)
    return [s for s in found if s.semaphore is semaphore]


def lines(statements: Iterable[ir.Stmt]) -> str:
    return " and ".join(list(dict.fromkeys(str(s.span) for s in statements))[:3])


def unawaited(launch: ir.Launch) -> list[ir.Signal]:
    """The signals of semaphores that no program waits for."""
    awaited = {s.semaphore for s in walk.launch_statements(launch) if isinstance(s, ir.SemaphoreWait)}
    return [s for semaphore in launch.semaphores if semaphore not in awaited for s in signals(launch, semaphore)]


def never_awaited(launch: ir.Launch) -> list[str]:
    """Advice on each semaphore that is signalled in vain."""
    return [
        f"`{semaphore.name}` is signalled at {lines(found)} and never awaited. A wait for it may be what is missing."
        for semaphore, found in groupby(unawaited(launch), lambda s: s.semaphore)
    ]
