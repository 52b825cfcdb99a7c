"""The grid as the dialect counts it, x (the column) first, and the semaphores on its nodes."""

from __future__ import annotations

from typing import Any

from corelane.compat.ttl.state import current_state, last_grid, state
from corelane.dataflow import ir
from corelane.dataflow.errors import CompileError
from corelane.dataflow.frontend.engine.builder import caller_span, current
from corelane.dataflow.frontend.engine.values import Scalar, Symbol, as_size
from corelane.dataflow.frontend.explicit import movement
from corelane.dataflow.frontend.explicit.declarations import outline


def grid_size(dims: int = 2) -> Any:
    """Outside an operation, that of the last one that was compiled."""
    rows, columns = (None if current_state.get() else last_grid.get()) or outline().grid
    return rows * columns if as_size(dims, "`dims`") == 1 else (columns, rows, *[1] * (dims - 2))


def node(dims: int = 2) -> Any:
    if not (found := current_state.get()) or not found.has_threads:
        current()  # the body is itself a thread's work
    y, x = Scalar(ir.CoreIndex(0)), Scalar(ir.CoreIndex(1))
    if as_size(dims, "`dims`") != 1:
        return x, y, *[0] * (dims - 2)
    state().asks_for_number = True
    return x * outline().grid[0] + y


def unwrapped(nodes: Any) -> Any:
    """A lone coordinate as a node's number, or as a place in the first row."""
    if not isinstance(nodes, tuple | list) or len(nodes) != 1:
        return nodes
    state().has_lone_coordinate = True
    return nodes[0] if state().numbers_nodes else (nodes[0], 0)


def row_and_column(nodes: Any) -> tuple[Any, Any]:
    """A node's number, or its (x, y), where either may be a slice."""
    if isinstance(nodes := unwrapped(nodes), slice):
        if outline().grid[0] > 1:
            raise CompileError("only a pipe takes a range of nodes' numbers", caller_span(), "Give ranges of x and y.")
        return 0, nodes
    if not isinstance(nodes, tuple | list):
        x, y = divmod(nodes, outline().grid[0])
        return y, x
    if len(nodes) != 2:
        raise CompileError(f"a node is (x, y) or a number, not {len(nodes)} coordinates", caller_span())
    return nodes[1], nodes[0]


class RemoteSemaphore(Symbol):
    def __init__(self, counter: movement.Semaphore, nodes: object) -> None:
        self._counter, self._nodes, self._cores = counter, nodes, row_and_column(nodes)

    def bound(self, name: str) -> RemoteSemaphore:
        return RemoteSemaphore(self._counter, current().engine.settle(self._nodes, name))

    def set(self, value: object) -> None:
        self._counter.set(value, self._cores)

    def inc(self, value: object = 1) -> None:
        self._counter.increment(value, self._cores)


class Semaphore(Symbol):
    def __init__(self, initial: int = 0) -> None:
        self._counter = movement.Semaphore(initial)

    def seen_as(self, name: str) -> None:
        self._counter.seen_as(name)

    def wait_eq(self, value: object) -> None:
        self._counter.wait(value)

    def wait_ge(self, value: object) -> None:
        self._counter.wait_at_least(value)

    def set(self, value: object) -> None:
        self._counter.set(value)

    def get_remote(self, node: object) -> RemoteSemaphore:
        return RemoteSemaphore(self._counter, node)

    def get_remote_multicast(self, nodes: object = (slice(None), slice(None))) -> RemoteSemaphore:
        return RemoteSemaphore(self._counter, nodes)
