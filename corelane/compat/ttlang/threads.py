"""What the early dialect's threads work with: buffers, semaphores, the resident output, and their engine."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

from corelane.dataflow import expressions as ex
from corelane.dataflow import ir
from corelane.dataflow.errors import CompileError
from corelane.dataflow.frontend import movement
from corelane.dataflow.frontend.blocks import Product, SlotView, View
from corelane.dataflow.frontend.builder import Builder, current
from corelane.dataflow.frontend.engine import Engine, Exit
from corelane.dataflow.frontend.loops import Range
from corelane.dataflow.frontend.tensors import TensorView
from corelane.dataflow.frontend.values import Scalar, Symbol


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
        self._counts: dict[str, ir.Var] = {}

    @contextmanager
    def _blocks(self) -> Iterator[Any]:
        if self.ring.depth == 1:
            yield 0
            return
        with Range(0, self.ring.depth).turns("block") as number:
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
        count, slot = self._counts[side], ir.Slot(builder.fresh("slot"), self.ring.node, span=builder.span)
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
    """Marks the turns of unrolled loops, and makes the store of a product into the resident output accumulate."""

    def __init__(self, builder: Builder) -> None:
        super().__init__(builder)
        self.resident: ir.Ring | None = None
        self._loop_bodies: dict[int, ast.stmt] = {}
        self._products: set[ir.Memory] = set()  # the buffers of names that were given `a @ b`
        self._repeatable: dict[ir.Memory, Product] = {}  # those whose operands are sure to be unchanged

    def settle(self, value: Any, name: str) -> Any:
        settled = super().settle(value, name)
        if isinstance(value, Product) and value.addend is None:
            self._products.add(settled.memory)
            self._repeatable[settled.memory] = value
        return settled

    def on_AugAssign(self, node: ast.AugAssign) -> None:
        self._repeatable.clear()
        super().on_AugAssign(node)

    def on_Attribute(self, node: ast.Attribute) -> Any:
        value = self.visit(node.value)
        if node.attr == "store" and isinstance(value, SlotView):
            return partial(self._store, value)
        return getattr(value, node.attr)

    def _store(self, block: SlotView, value: object) -> None:
        if block.slot.ring is self.resident:
            if isinstance(value, View) and value.memory in self._products:
                # Multiplying again, straight into the output, leaves the first product as dead code.
                value = block + self._repeatable.get(value.memory, value)
            elif isinstance(value, Product) and value.addend is None:
                value = block + value
        block.store(value)
        self._repeatable.clear()

    def run(self, statements: Sequence[ast.stmt]) -> Exit | None:
        if id(statements) not in self._loop_bodies:
            return super().run(statements)
        self._repeatable.clear()
        with self.builder.nested() as body:
            ending = super().run(statements)
        self._repeatable.clear()
        if self._calls[-1].loops[-1].homes is None:
            self.builder.emit(ir.If(ex.TRUE, tuple(body)))
        else:
            self.builder.hole().extend(body)
        return ending

    def visit(self, node: ast.AST) -> Any:
        if isinstance(node, ast.For | ast.While):
            self._loop_bodies[id(node.body)] = node
        return super().visit(node)
