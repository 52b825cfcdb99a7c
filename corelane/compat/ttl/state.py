"""What the adapter learns about an operation while it is traced."""

from __future__ import annotations

from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from corelane.dataflow import ir
from corelane.dataflow.errors import CompileError
from corelane.dataflow.frontend.engine.builder import caller_span


@dataclass
class State:
    tiled: dict[ir.Ring, bool] = field(default_factory=dict)
    acquired: set[ir.Ring] = field(default_factory=set)  # by the thread that is being compiled
    released: set[ir.Slot] = field(default_factory=set)  # those that the source pushes or pops itself
    latest: dict[tuple[ir.Ring, bool], Any] = field(default_factory=dict)  # its last block, reserved or waited for
    by_hand: set[tuple[ir.Ring, bool]] = field(default_factory=set)  # the sides that are released through the buffer
    accumulated: set[ir.Ring] = field(default_factory=set)  # those with a reserved block that is added to
    has_threads: bool = False  # its source names the decorators of threads
    is_unified: bool = False  # the operation's body has no threads, and is traced as one
    numbers_nodes: bool = False  # a lone coordinate, as in (3,), is a node's number and not a place in the first row
    has_lone_coordinate: bool = False
    asks_for_number: bool = False  # by node(dims=1)
    channels: dict[Any, ir.Pipe] = field(default_factory=dict)  # by PipeNet, for each one that a thread uses
    nets: list[Any] = field(default_factory=list)  # those made by the operation's outer function
    bare: list[Any] = field(default_factory=list)  # those made for pipes that are in no net


current_state: ContextVar[State | None] = ContextVar("ttl", default=None)
last_grid: ContextVar[tuple[int, int] | None] = ContextVar("grid", default=None)


def state() -> State:
    found = current_state.get()
    if found is None:
        raise CompileError("this belongs inside a function marked @ttl.operation", caller_span())
    return found
