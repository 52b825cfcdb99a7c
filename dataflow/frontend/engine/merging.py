"""Giving a Python name one phi where paths of run-time control flow meet."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import reduce
from typing import Any

from corelane.dataflow import ir
from corelane.dataflow.errors import CompileError
from corelane.dataflow.frontend.engine import promotion
from corelane.dataflow.frontend.engine.blocks import Block, SlotView, View, allocate
from corelane.dataflow.frontend.engine.builder import NeedsConstant, current, shallow
from corelane.dataflow.frontend.engine.stale import Source
from corelane.dataflow.frontend.engine.values import (
    Operand,
    Scalar,
    Symbol,
    as_number,
    as_scalar,
    broadcast_shape,
    describe,
    meeting_type,
)
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir import walk


@dataclass(frozen=True)
class Unusable:
    """What a name holds when it has no single meaning. Only reading it is an error."""

    reason: str
    hint: str = ""

    def error(self, name: str) -> CompileError:
        return NeedsConstant(f"`{name}` {self.reason}", hint=self.hint)


class Handle(Symbol):
    """Copies in flight."""

    def __init__(self, transfer: ir.Transfer) -> None:
        self.transfer = transfer

    def wait(self) -> None:
        """Block until they are complete."""
        current().emit(ir.Await(self.transfer))


def _same(a: object, b: object) -> bool:
    return a is b or (type(a) is type(b) and isinstance(a, bool | int | float | str) and repr(a) == repr(b))


def _is_value(value: object) -> bool:
    return isinstance(value, Operand) or as_number(value) is not None


def _is_record(value: object) -> bool:
    """Whether it is a list, a tuple or a named tuple, whose parts each get a phi."""
    return type(value) in (tuple, list) or (isinstance(value, tuple) and hasattr(value, "_make"))


def phi_for(values: Sequence[Any], name: str) -> Any:
    """Something that can hold any of the values: the value itself if they are all one, else new storage."""
    first, builder = values[0], current()
    if all(_same(first, value) for value in values):
        return first
    if unusable := next((value for value in values if isinstance(value, Unusable)), None):
        return unusable
    if all(isinstance(value, Handle) for value in values):
        return first
    if _is_record(first) and all(type(v) is type(first) and len(v) == len(first) for v in values):
        phis = [phi_for(parts, name) for parts in zip(*values, strict=True)]
        record = getattr(first, "_make", type(first))(phis)
        return next((phi for phi in phis if isinstance(phi, Unusable)), record)
    if all(isinstance(value, SlotView) and _same_side(value, first) for value in values):
        slot = ir.Slot(builder.names.fresh(name), first.slot.ring, span=builder.span)
        builder.rebound.add(slot)
        return SlotView(slot, first.reserved)
    shapes = {value.shape for value in values if isinstance(value, Block)}
    if all(map(_is_value, values)) and len(shapes) < 2:
        dtype, strong = meeting_type(values), [value.dtype for value in values if isinstance(value, Operand)]
        if not shapes:
            return Scalar(ir.Var(builder.names.fresh(name), reduce(promotion.common_type, strong, dtype)))
        return allocate(broadcast_shape(*shapes), dtype, name)
    kinds_seen = " or ".join(dict.fromkeys(map(describe, values)))
    return Unusable(
        f"could be {kinds_seen if ' or ' in kinds_seen else 'one of several objects'} here, depending on the run",
        "Only numbers, blocks of one shape, slots of one buffer and copies can change under a run-time `if` or loop.",
    )


def _same_side(a: SlotView, b: SlotView) -> bool:
    return a.slot.ring is b.slot.ring and a.reserved == b.reserved


def holds(phi: Any, initial: Any, value: Any) -> bool:
    """Whether a loop can pass `value` on in `phi`. A part of it that is still `initial` is not storage."""
    if _same(phi, value) or isinstance(phi, Unusable) or (isinstance(phi, Handle) and isinstance(value, Handle)):
        return True
    if _is_record(phi):
        return type(value) is type(phi) and len(value) == len(phi) and all(map(holds, phi, initial, value))
    if phi is initial:
        return False
    if isinstance(phi, SlotView):
        return isinstance(value, SlotView) and _same_side(phi, value)
    if not _is_value(value) or getattr(value, "shape", ()) not in ((), phi.shape):
        return False
    return meeting_type([phi, value]) is phi.dtype


class Widenings:
    """Memoises each loop's search for its phis while the loops around it are traced again, or n loops cost 2**n."""

    def __init__(self) -> None:
        self._found: dict[object, dict[str, list[Any]]] = {}
        self._place = [0]  # for each open loop, and the one to come, how many came before it in the same body

    @contextmanager
    def of(self, loop: ast.stmt, values: Mapping[str, Any]) -> Iterator[dict[str, list[Any]]]:
        """The values, by name, that did not fit when this loop last began with names of these kinds."""
        named = sorted({node.id for node in ast.walk(loop) if isinstance(node, ast.Name)} & values.keys())
        key = loop, tuple(self._place), tuple(_kind(values[name]) for name in named)
        misfits = self._found.pop(key, {})
        try:
            yield misfits
        finally:
            self._place[-1] += 1
        if len(self._place) == 1:
            self._found.clear()
        elif not any(isinstance(value, Unusable) for seen in misfits.values() for value in seen):
            self._found[key] = misfits

    @contextmanager
    def attempt(self) -> Iterator[None]:
        self._place.append(0)
        try:
            yield
        finally:
            self._place.pop()


def _kind(value: object) -> object:
    if isinstance(value, tuple | list) and len(value) < 64:
        return tuple(map(_kind, value))
    return type(value), describe(value)


def move_all(moves: Sequence[tuple[Any, Any]], others: Sequence[Any] = ()) -> None:
    """Put each value in its phi, as if all at once. `others` are the values of the names that stay as they are."""
    flat = _flattened(moves)
    changing: set[object] = {
        h.expr if isinstance(h, Scalar) else h.memory for h, _ in flat if isinstance(h, Scalar | View)
    }
    sources = [_source(phi, value, changing if n else set()) for n, (phi, value) in enumerate(flat)]
    for n, ((phi, value), source) in enumerate(zip(flat, sources, strict=True)):
        if isinstance(phi, Handle):
            current().unite(phi.transfer, source.transfer)
        elif isinstance(phi, SlotView):
            current().emit(ir.Rebind(phi.slot, source.expr))
        elif isinstance(phi, View):
            rest = [*others, *(other for _, other in flat[:n] + flat[n + 1 :])]
            shared = isinstance(value, View) and (
                not isinstance(value.memory, ir.Buffer) or _reaches(rest, value.memory)
            )
            with current().copying(phi.memory, Source(value.memory if isinstance(value, View) else None, shared)):
                phi.store(source)
        else:
            current().emit(ir.Assign(phi.expr, as_scalar(source, phi.dtype)))


def _reaches(value: object, memory: ir.Local) -> bool:
    if isinstance(value, tuple | list | dict):
        return any(_reaches(part, memory) for part in (value.values() if isinstance(value, dict) else value))
    return isinstance(value, View) and value.memory is memory


def _flattened(moves: Sequence[tuple[Any, Any]]) -> list[tuple[Any, Any]]:
    flat: list[tuple[Any, Any]] = []
    for phi, value in moves:
        if _is_record(phi) and phi is not value:
            if type(phi) is list:
                current().engine.objects.copied(value, phi)
            flat += _flattened(list(zip(phi, value, strict=True)))
        elif isinstance(phi, Symbol) and phi is not value:
            flat.append((phi, value))
    return flat


def _source(phi: Any, value: Any, changing: set[object]) -> Any:
    """The value, set aside first if it reads a phi that an earlier move overwrites."""
    if isinstance(phi, SlotView):
        value = Scalar(ir.SlotNumber(value.slot))
    if not isinstance(value, Operand):
        return value
    element = shallow(value.element([ex.ZERO] * len(value.shape)))
    used = {*walk.find(element, ir.Var), *walk.find(element, ir.Buffer), *walk.find(element, ir.Slot)}
    if not used & changing:
        return value
    if isinstance(value, Block):
        return Block.stored(value, "kept")
    kept = ir.Var(current().names.fresh("kept"), value.dtype)
    current().emit(ir.Assign(kept, element))
    return Scalar(kept)
