"""What the early dialect's threads work with: buffers, semaphores, the resident output, and their engine."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from corelane.compat.ttlang.products import ProductStores
from corelane.dataflow import ir
from corelane.dataflow.errors import CompileError
from corelane.dataflow.frontend.engine.blocks import SlotView
from corelane.dataflow.frontend.engine.builder import Builder, current
from corelane.dataflow.frontend.engine.frames import Exit
from corelane.dataflow.frontend.engine.loops import Range
from corelane.dataflow.frontend.engine.statements import Engine
from corelane.dataflow.frontend.engine.values import Scalar, Symbol
from corelane.dataflow.frontend.explicit import movement
from corelane.dataflow.frontend.explicit.tensors import TensorView
from corelane.dataflow.ir import expressions as ex


def rectangle(core: Any, mcast: Any) -> tuple[slice, slice] | None:
    """The cores that `core=` and `mcast=` name."""
    if core is None:
        if mcast is not None:
            raise CompileError("`mcast` is a rectangle's size, and needs its first core in `core`")
        return None
    (row, column), (rows, columns) = core, mcast or (1, 1)
    return slice(row, row + rows), slice(column, column + columns)


class Semaphore(Symbol):
    """One counter on every core, starting at zero."""

    def __init__(self, name: str) -> None:
        self._counter = movement.Semaphore(name=name)

    def wait(self, value: object, reset: object = None) -> None:
        self._counter.wait(value, reset)

    def set(self, value: object, core: object = None, mcast: object = None) -> None:
        self._counter.set(value, rectangle(core, mcast))

    def inc(self, value: object, core: object = None, mcast: object = None) -> None:
        self._counter.increment(value, rectangle(core, mcast))


class CircularBuffer(Symbol):
    """A tensor's ring. Both methods acquire a slot."""

    def __init__(self, tensor: TensorView, block: tuple[int, int], name: str) -> None:
        self.tensor, self.block = tensor, block
        self.ring = movement.CircularBuffer(block, tensor.dtype, name=name)
        self.used = False
        self.resident: Resident | None = None

    def reserve(self) -> SlotView:
        self.used = True
        return self.resident.next_block("reserved") if self.resident else self.ring.reserve()

    def pop(self) -> SlotView:
        self.used = True
        return self.resident.next_block("popped") if self.resident else self.ring.wait()


class Resident:
    """An output that stays on its core. The compute program holds all its slots until it ends."""

    def __init__(self, buffer: CircularBuffer, factors: tuple[int, int]) -> None:
        self._tensor, self._factors, self.ring = buffer.tensor, factors, buffer.ring
        self.ring.depth = factors[0] * factors[1]
        self.node: ir.Ring = self.ring.node
        self.products = ProductStores(current().names)
        self._counts: dict[str, ir.Var] = {}

    @contextmanager
    def _blocks(self) -> Iterator[Any]:
        if self.ring.depth == 1:
            yield 0
            return
        with Range(0, self.ring.depth).iterations("block") as number:
            yield number

    @contextmanager
    def held(self) -> Iterator[None]:
        with self._blocks():
            self._first = self.ring.reserve()
            self._first.store(0)
        yield
        with self._blocks():
            self.ring.push()

    def next_block(self, side: str) -> SlotView:
        if self.ring.depth == 1:
            return self._first
        builder = current()
        if side not in self._counts:
            self._counts[side] = ir.Var(builder.names.fresh(side))
        count, slot = self._counts[side], ir.Slot(builder.fresh("slot"), self.node, span=builder.span)
        builder.rebound.add(slot)
        builder.emit(ir.Rebind(slot, count))
        builder.emit(ir.Assign(count, ex.mod(ex.add(count, 1), self.ring.depth)))
        return SlotView(slot, reserved=True)

    def write_back(self) -> None:
        (high, wide), row, column = self._factors, Scalar(ir.CoreIndex(0)), Scalar(ir.CoreIndex(1))
        with self._blocks() as number, self.ring.wait() as slot:
            place = self._tensor.block(row * high + number // wide, column * wide + number % wide)
            movement.copy(slot, place).wait()


class ThreadEngine(Engine):
    """Marks the iterations of unrolled loops, and makes the store of a product into the resident output accumulate."""

    def __init__(self, builder: Builder) -> None:
        super().__init__(builder)
        self.resident: Resident | None = None
        self._loop_bodies: dict[int, ast.stmt] = {}

    def attribute(self, value: Any, name: str) -> Any:
        resident = self.resident
        if name == "store" and isinstance(value, SlotView) and resident and value.slot.ring is resident.node:
            return partial(resident.products.store, value)
        return super().attribute(value, name)

    def run(self, statements: Sequence[ast.stmt]) -> Exit | None:
        if id(statements) not in self._loop_bodies:
            return super().run(statements)
        with self.builder.nested() as body:
            ending = super().run(statements)
        if self._calls[-1].loops[-1].phis is None:
            self.builder.emit(ir.If(ex.TRUE, tuple(body)))
        else:
            self.builder.hole().extend(body)
        return ending

    def visit(self, node: ast.AST) -> Any:
        if isinstance(node, ast.For | ast.While):
            self._loop_bodies[id(node.body)] = node
        return super().visit(node)
