"""Checks main memory: races on the tensors that a launch writes, through any alias, and outputs left with gaps."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Any, TypeAlias

import numpy as np

from corelane.dataflow import ir
from corelane.dataflow.checker.boxes import first_gap
from corelane.dataflow.checker.findings import Findings
from corelane.dataflow.checker.history import History, Touch, touch_of
from corelane.dataflow.checker.ordering import Ordering
from corelane.dataflow.errors import Span, located
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir import walk
from corelane.dataflow.ir.sharding import Stacked
from corelane.dataflow.stepping.events import BoxAccess, Event, Point
from corelane.dataflow.stepping.lanes import elements_of
from corelane.dataflow.stepping.machine import Machine
from corelane.dataflow.stepping.translation import Scalars

Aliases: TypeAlias = Mapping[str, tuple[int, int]]
"""For the tensors that share memory: a number for that memory, and the byte offset of the first element in it."""


@dataclass(frozen=True)
class ByteLayout:
    """Where a tensor's elements lie. The offset and the strides are in bytes."""

    memory: object
    offset: int
    shape: Point
    strides: Point
    itemsize: int

    def is_injective(self) -> bool:
        """Whether elements surely differ in address."""
        reach = self.itemsize
        for stride, size in sorted(zip(map(abs, self.strides), self.shape, strict=True)):
            if size > 1 and stride < reach:
                return not all(self.shape)
            reach += stride * max(size - 1, 0)
        return True

    def address(self, indices: Sequence[Any]) -> Any:
        """Of an element, or of each element if the indices are arrays."""
        return self.offset + sum(index * stride for index, stride in zip(indices, self.strides, strict=True))

    def bytes_spanned(self, low: Point, high: Point) -> tuple[int, int]:
        ends = [(a * stride, (b - 1) * stride) for a, b, stride in zip(low, high, self.strides, strict=True)]
        return self.offset + sum(map(min, ends)), self.offset + sum(map(max, ends)) + self.itemsize


def layout(tensor: ir.Tensor, scalars: Scalars, aliases: Aliases) -> ByteLayout:
    def value(size: ir.Expr) -> int:
        return int(scalars[size.name]) if isinstance(size, ir.Var) else ex.constant(size) or 0

    memory, offset = aliases.get(tensor.name, (tensor, 0))
    shape, itemsize = tuple(map(value, tensor.shape)), tensor.dtype.itemsize
    strides = tuple(value(stride) * itemsize * (size > 1) for stride, size in zip(tensor.strides, shape, strict=True))
    return ByteLayout(memory, offset, shape, strides, itemsize)


def contended(launch: ir.Launch, layouts: Mapping[ir.Tensor, ByteLayout]) -> frozenset[ir.Tensor]:
    """The tensors on which this launch could race."""
    written = {layouts[tensor].memory for tensor in walk.written_tensors(launch) if not tensor.overlapping}
    return frozenset(t for t, found in layouts.items() if found.memory in written)


def _sharing(memory: object, layouts: Mapping[ir.Tensor, ByteLayout]) -> list[ir.Tensor]:
    return [tensor for tensor, found in layouts.items() if found.memory == memory]


class Coverage:
    """The boxes written in each of a kernel's pure outputs: the tensors that it stores to and never reads."""

    def __init__(self, kernel: ir.Kernel, layouts: Mapping[ir.Tensor, ByteLayout]) -> None:
        statements = (s for launch in kernel.launches for s in walk.launch_statements(launch))
        read = {layouts[m].memory for s in statements for m in walk.reads(s) if isinstance(m, ir.Tensor)}
        outputs = {t for t in walk.written_tensors(*kernel.launches) if layouts[t].memory not in read}
        self.layouts = layouts
        self.boxes: dict[ir.Tensor, set[tuple[Point, Point]]] = {t: set() for t in kernel.tensors if t in outputs}
        self.batches: dict[ir.Tensor, list[Any]] = {tensor: [] for tensor in outputs}
        self.spans: dict[ir.Tensor, Span] = {}

    def note(self, tensor: ir.Tensor, touch: Touch) -> None:
        if tensor in self.boxes:
            self.boxes[tensor].add((touch.low, touch.high))
            self.spans[tensor] = touch.start.statement.span

    def note_all(self, tensor: ir.Tensor, corners: Any, span: Span) -> None:
        if tensor in self.boxes and len(corners):
            self.batches[tensor].append(corners)
            self.spans[tensor] = span

    def warnings(self) -> list[str]:
        found = []
        for tensor, boxes in self.boxes.items():
            shape = self.layouts[tensor].shape
            # Nothing need write the padding, or the shards of cores that were dealt no part of an intermediate.
            padded = isinstance(tensor, Stacked) and (tensor.sharding.is_padded or tensor.temporary)
            if tensor in self.spans and shape and not padded:
                single = np.array(list(boxes), np.int64).reshape(-1, 2, len(shape))
                if gap := first_gap(np.concatenate([single, *self.batches[tensor]]), shape):
                    message = f"`{tensor.name}` is written only in part: nothing writes {tensor.name}{list(gap[0])}, "
                    message += f"and {gap[1]:,} of its {math.prod(shape):,} elements keep what they held"
                    found.append(located(message, self.spans[tensor]))
        return found


class MainMemory:
    def __init__(
        self,
        machine: Machine,
        ordering: Ordering,
        findings: Findings,
        layouts: Mapping[ir.Tensor, ByteLayout],
        coverage: Coverage | None,
    ) -> None:
        self.machine, self.ordering, self.findings = machine, ordering, findings
        self.layouts, self.coverage = layouts, coverage
        self.flights: dict[Event, list[Touch]] = {}  # a copy between shards has two
        self.histories: dict[ir.Memory, History] = {}
        self.by_address: dict[ir.Memory, int] = {}  # tensors whose boxes cannot be compared, and a unit of bytes

        @cache
        def history(memory: object) -> History:
            return History(" and ".join(f"`{tensor.name}`" for tensor in _sharing(memory, layouts)))

        for tensor in contended(machine.launch, layouts):
            self.histories[tensor] = history(layouts[tensor].memory)
            views = {layouts[other] for other in _sharing(layouts[tensor].memory, layouts)}
            if len(views) > 1 or not layouts[tensor].is_injective():
                self.by_address[tensor] = math.gcd(*(n for v in views for n in (v.offset, v.itemsize, *v.strides)))
        self._addresses = lru_cache(maxsize=64)(self._find_addresses)

    def access(self, event: Event, access: BoxAccess) -> None:
        """An access to a tensor that is in `histories`."""
        tensor, over = access.memory, event.kind in ("compute", "scalar")
        assert isinstance(tensor, ir.Tensor)
        if (touch := touch_of(event, access, over)) is None:
            return
        if self.coverage is not None:
            self.coverage.note(tensor, touch)
        if tensor in self.by_address:
            low, high = self.layouts[tensor].bytes_spanned(touch.low, touch.high)
            touch.low, touch.high, touch.positions = (low,), (high,), self._addresses
        history = self.histories[tensor]
        self.machine.charge(2 + history.compare(touch, self.ordering, self.findings) // 8)
        history.add(touch)
        if not over:
            self.flights.setdefault(event, []).append(touch)

    def complete(self, start: Event, end: Event) -> None:
        for touch in self.flights.pop(start, ()):
            touch.end = end

    def _find_addresses(self, touch: Touch) -> Any:
        tensor = touch.access.memory
        assert isinstance(tensor, ir.Tensor)
        found, unit = self.layouts[tensor], self.by_address[tensor]
        self.machine.charge(5 + touch.access.nbytes // unit // 50)
        self.machine.enforce_limit()
        indices = np.unravel_index(elements_of(touch.access), found.shape) if found.shape else ()
        return np.unique(np.add.outer(found.address(indices), np.arange(0, found.itemsize, unit)))
