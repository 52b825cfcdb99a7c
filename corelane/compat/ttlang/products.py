"""Making a product accumulate when it is stored into the resident output, whichever names it went through."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from corelane.dataflow import ir
from corelane.dataflow.frontend.engine.blocks import Product, SlotView, View
from corelane.dataflow.frontend.engine.builder import current
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir import walk
from corelane.dataflow.ir.dtypes import bool_
from corelane.dataflow.ir.names import Names

_CONTROL = (ir.If, ir.For, ir.While)
_HARMLESS = (ir.Assign, ir.Rebind, ir.Reserve, ir.Wait)  # they neither change nor release a product's operands


class ProductStores:
    """Whether a named block holds a product may depend on the run, and on lines that have not been compiled yet.

    So `store` emits both cases under a flag, and `resolved` sets the flags, or drops the case that cannot happen.
    """

    def __init__(self, names: Names) -> None:
        self._names = names
        self._flags: dict[ir.Memory, ir.Var] = {}

    def _flag(self, buffer: ir.Memory) -> ir.Var:
        if buffer not in self._flags:
            self._flags[buffer] = ir.Var(self._names.fresh(f"{buffer.name}_is_product"), bool_)
        return self._flags[buffer]

    def store(self, block: SlotView, value: object) -> None:
        if isinstance(value, Product) and value.addend is None:
            block.store(block + value)
        elif isinstance(value, View) and _is_whole_buffer(value):
            builder = current()
            with builder.nested() as accumulate:
                block.store(block + value)
            with builder.nested() as overwrite:
                block.store(value)
            builder.emit(ir.If(self._flag(value.memory), tuple(accumulate), tuple(overwrite)))
        else:
            block.store(value)

    def resolved(self, body: ir.Body) -> ir.Body:
        possible = _possible_flags(body)
        stored = {flag: buffer for buffer, flag in self._flags.items()}

        def flag_of(source: ir.Memory | bool) -> ir.Expr:
            if isinstance(source, bool):
                return ex.const(source, bool_)
            values = possible.get(source, {False})
            return self._flag(source) if len(values) > 1 else ex.const(True in values, bool_)

        def within(inner: ir.Body) -> ir.Body:
            result: list[ir.Stmt] = []
            for statement in inner:
                if isinstance(statement, ir.If) and statement.condition in stored:
                    buffer = stored[statement.condition]
                    result += _specialised(replace(statement, condition=flag_of(buffer)), buffer, result)
                elif isinstance(statement, _CONTROL):
                    result.append(walk.with_bodies(statement, within))
                else:
                    result.append(statement)
                    for buffer, source in _assignments(statement):
                        if isinstance(flag := flag_of(buffer), ir.Var):
                            result.append(ir.Assign(flag, flag_of(source), span=statement.span))
            return tuple(result)

        return within(body)


def _is_whole_buffer(view: View) -> bool:
    in_order = view.axes == tuple(range(view.ndim))
    return isinstance(view.memory, ir.Buffer) and view.shape == view.memory.shape and in_order


def _assignments(statement: ir.Stmt) -> list[tuple[ir.Memory, ir.Memory | bool]]:
    """Each buffer that a statement writes, with the buffer that it copies, or else whether it gets a product."""
    source: ir.Memory | bool = False
    match statement:
        case ir.Matmul():
            source = statement.dst.is_whole and not statement.accumulate
        case ir.Map(body=(ir.Store(value=ir.Load() as load) | ir.Store(value=ir.Cast(ir.Load() as load)) as write,)):
            if load.indices == write.indices and statement.shape == load.memory.shape == write.memory.shape:
                source = load.memory if isinstance(load.memory, ir.Buffer) else False
    written = (memory for inner in walk.statements([statement]) for memory in walk.writes(inner))
    return [(memory, source) for memory in written if isinstance(memory, ir.Buffer)]


def _steps(body: ir.Body) -> Iterator[ir.Stmt]:
    """The statements under any control flow. A Map counts as one."""
    for statement in body:
        if isinstance(statement, _CONTROL):
            for inner in walk.bodies(statement):
                yield from _steps(inner)
        else:
            yield statement


def _possible_flags(body: ir.Body) -> dict[ir.Memory, set[bool]]:
    """For each buffer, whether it can hold a product (True), and whether it can hold anything else (False)."""
    assignments = [assignment for step in _steps(body) for assignment in _assignments(step)]
    possible: dict[ir.Memory, set[bool]] = {buffer: set() for buffer, _ in assignments}
    changed = True
    while changed:  # a loop can copy a buffer before the line that fills it
        changed = False
        for buffer, source in assignments:
            values = {source} if isinstance(source, bool) else possible.get(source, {False})
            changed |= not values <= possible[buffer]
            possible[buffer] |= values
    return possible


def _specialised(store: ir.If, buffer: ir.Memory, before: Sequence[ir.Stmt]) -> ir.Body:
    """What is left of a store's two cases."""
    if store.condition == ex.FALSE:
        return store.otherwise
    latest = next((s for s in reversed(before) if not isinstance(s, _HARMLESS)), None)
    (output,) = (memory for s in walk.statements(store.otherwise) for memory in walk.writes(s))
    if isinstance(latest, ir.Matmul) and _assignments(latest) == [(buffer, True)]:
        assert isinstance(output, ir.Slot)
        operands = [region.memory for region in (latest.a, latest.b)]
        apart = not any(isinstance(memory, ir.Slot) and memory.ring is output.ring for memory in operands)
        if apart and (output.shape, output.dtype.widened) == (buffer.shape, buffer.dtype):
            # Multiplying again, straight into the output, leaves the first product as dead code.
            return (replace(latest, dst=ex.whole(output), accumulate=True),)
    return store.then if store.condition == ex.TRUE else (store,)
