"""What a chip's back end tells the timing model about the code that it emits for a kernel.

Everything is by the statements of the kernel that it was given, which are those that the model steps.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple, Protocol, TypeAlias

from corelane.dataflow import ir
from corelane.dataflow.stepping.events import Event
from corelane.dataflow.stepping.translation import Scalars


class Slowness(NamedTuple):
    """A path that is many times slower than the usual one."""

    cause: str
    remedy: str


class Price(NamedTuple):
    """One execution of a statement, in cycles, with the bookkeeping around it that has no event of its own."""

    cycles: float = 0.0  # when it follows other work, which its first steps overlap
    latency: float = 0.0  # when the core was idle
    moving: float = 0.0  # of a mover that the back end adds, to reach tensors for it
    trips: float = 0.0  # how often it, or that mover, waits for the network to answer
    lockstep: bool = False  # whether it and that mover wait for each other, so that neither runs ahead
    locked: float = 0.0  # the share of its time for which it keeps other cores from a tensor
    slow: Slowness | None = None


class Requests(NamedTuple):
    """One execution of a copy, as its processor hands it to the network."""

    packets: int
    nbytes: int  # padding included
    cycles: float  # to issue them all
    trips: float = 0.0  # how often the processor waits for an answer meanwhile
    is_linked: bool = False  # whether, as a multicast, they keep one path between them
    slow: Slowness | None = None


class Code(Protocol):
    passes: int  # of the matrix unit
    start: float  # the cycles before a program's first statement
    signal: float  # to send or to take one word of the back end's own protocols
    serve: float  # to notice that a transfer through a pipe can go on, and to move it on
    prices: dict[ir.Stmt, Price]
    networks: dict[ir.Stmt, int]  # each belongs to a processor, which a statement of the other need not wait for
    unshared: set[ir.Stmt]  # the shared loads that each core makes for itself

    def requests(self, event: Event) -> Requests:
        """Of a copy, or of a shared load's read."""

    def delivery(self, sender: Event, receiver: Event) -> Requests:
        """Of a send, or of a shared load's multicast."""


BackEnd: TypeAlias = Callable[[ir.Kernel, Scalars, object, bool], Code]
"""Given a kernel, its scalars, its `fidelity`, and whether it is stepped with data. It raises what it would refuse."""
