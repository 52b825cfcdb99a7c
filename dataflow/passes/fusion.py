"""Removing the temporary buffers between elementwise statements."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import NamedTuple

from corelane.dataflow import ir
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir import walk
from corelane.dataflow.passes.manager import PassContext


class Effects(NamedTuple):
    """What a statement touches, at any depth. A slot stands for its ring, since handles can alias."""

    touched: frozenset[object]
    changed: frozenset[object]
    jumps: bool


@lru_cache(maxsize=1024)
def _effects(statement: ir.Stmt) -> Effects:
    touched: set[object] = set()
    changed: set[object] = set(walk.assigned([statement]))
    jumps = False
    for each in walk.statements([statement]):
        touched.update(map(walk.storage, walk.reads(each)))
        changed.update(map(walk.storage, walk.writes(each)))
        if isinstance(each, ir.Reserve | ir.Wait | ir.Rebind | ir.Push | ir.Pop):
            changed.add(walk.ring_of(each))
        jumps |= isinstance(each, ir.Break | ir.Continue)
    return Effects(frozenset(touched | changed), frozenset(changed), jumps)


def _is_free(value: ir.Expr) -> bool:
    """Whether recomputing a value costs no more than loading it."""
    if isinstance(value, ir.Cast):
        return _is_free(value.value) and not value.dtype.is_narrow and not walk.find(value, ir.Load)
    return isinstance(value, ir.Const | ir.Var | ir.Load)


def _mentions(body: Iterable[ir.Stmt]) -> Counter[ir.Buffer]:
    """How many statements name each buffer."""
    return Counter(buffer for s in walk.statements(body) for buffer in walk.find(s, ir.Buffer, nested=False))


def fuse_maps(kernel: ir.Kernel, context: PassContext) -> ir.Kernel:
    return walk.with_programs(kernel, lambda _, program: _fuse(program.body))


def _fuse(body: ir.Body) -> ir.Body:
    """Compute elementwise temporaries where they are used, and build a result where it will end up."""
    mentions = _mentions(body)
    # A copy in flight touches its ends after its statement.
    in_flight = walk.find([s for s in walk.statements(body) if getattr(s, "transfer", None)], ir.Buffer)

    def local(buffer: ir.Buffer, statements: Sequence[ir.Stmt]) -> bool:
        return _mentions(statements)[buffer] == mentions[buffer] and buffer not in in_flight

    def within(statements: ir.Body) -> ir.Body:
        result = [s if isinstance(s, ir.Map) else walk.with_bodies(s, within) for s in statements]
        at = 0
        while at < len(result):
            store = walk.defining_store(result[at])
            better = None
            if store and isinstance(store.memory, ir.Buffer) and local(store.memory, result[at:]):
                better = _inlined(result, at, store)
            source = store.value.memory if store and isinstance(store.value, ir.Load) else None
            if better is None and store and isinstance(source, ir.Buffer) and local(source, result[: at + 1]):
                better = _built_in_place(result, at, store, source)
            if better is None:
                at += 1
                continue
            mentions.subtract(_mentions(set(result) - set(better)))
            mentions.update(_mentions(set(better) - set(result)))
            at, result = max(at - (len(result) - len(better)), 0), better
        return tuple(result)

    return within(body)


def _inlined(statements: list[ir.Stmt], at: int, store: ir.Store) -> list[ir.Stmt] | None:
    """The statements with the buffer that `statements[at]` defines replaced by its formula."""
    producer, buffer = statements[at], store.memory
    assert isinstance(producer, ir.Map)
    users = [n for n in range(at + 1, len(statements)) if buffer in _effects(statements[n]).touched]
    formula = (*producer.body[:-1], store.value)
    inputs = walk.find(formula, ir.Load)
    needs = {*(walk.storage(load.memory) for load in inputs), *walk.find(formula, ir.Var)}
    needs.difference_update(walk.assigned([producer]))
    if not users or buffer in needs or any(isinstance(load.memory, ir.Tensor) for load in inputs):
        return None
    free = len(producer.body) == 1 and _is_free(store.value)
    if len(users) > 1 and not free:
        return None
    result = list(statements)
    for n in range(at + 1, users[-1] + 1):
        statement, changed = statements[n], _effects(statements[n]).changed
        if buffer in changed or (n != users[-1] and needs & changed):
            return None
        if n in users:
            fused = _substituted(statement, producer, store, free) if isinstance(statement, ir.Map) else None
            if fused is None or (needs & changed and not _updates_in_place(fused)):
                return None
            result[n] = fused
    return result[:at] + result[at + 1 :]


def _substituted(consumer: ir.Map, producer: ir.Map, store: ir.Store, free: bool) -> ir.Map | None:
    loads = [load for load in walk.find(consumer, ir.Load) if load.memory is store.memory]
    atomics = any(isinstance(s, ir.Atomic) for s in walk.statements(consumer.body))
    sizes: dict[ir.Expr, int] = {ex.ZERO: 1, **dict(zip(consumer.indices, consumer.shape, strict=True))}
    # Other indices might be out of range, which has to stay an error.
    plain = all(0 < sizes.get(i, 0) <= size for x in loads for i, size in zip(x.indices, producer.shape, strict=True))
    repeated = len(loads) > 1 or math.prod(sizes[i] for i in {*loads[0].indices} if plain) < math.prod(consumer.shape)
    if not plain or atomics or (repeated and not free):
        return None
    formulas = {x: walk.substitute(producer.body, dict(zip(producer.indices, x.indices, strict=True))) for x in loads}
    values: dict[ir.Load, ir.Expr] = {}
    prefix: list[ir.Stmt] = []
    for load, (*assignments, last) in formulas.items():
        assert isinstance(last, ir.Store)
        values[load] = last.value
        if not free:  # the buffer's name passes to a variable
            values[load] = var = ir.Var(store.memory.name, store.memory.dtype)
            prefix += [*assignments, ir.Assign(var, last.value, span=last.span)]
    body = walk.rewrite(consumer.body, lambda x: values.get(x) if isinstance(x, ir.Load) else None)
    return replace(consumer, body=(*prefix, *body))


def _updates_in_place(statement: ir.Map) -> bool:
    """Whether a Map reads the block that it writes only at the element that it is writing."""
    store = statement.body[-1]
    if not isinstance(store, ir.Store) or not all(isinstance(s, ir.Assign) for s in statement.body[:-1]):
        return False
    own = [load for load in walk.find(statement, ir.Load) if walk.storage(load.memory) is walk.storage(store.memory)]
    return all(load.indices == store.indices for load in own)


def _built_in_place(statements: list[ir.Stmt], at: int, store: ir.Store, source: ir.Buffer) -> list[ir.Stmt] | None:
    """If `statements[at]` copies `source` whole, the statements with `source` replaced by the copy's destination."""
    target = store.memory
    if isinstance(target, ir.Tensor) or store.value != ir.Load(source, store.indices) or target.shape != source.shape:
        return None
    space = target.space if isinstance(target, ir.Buffer) else target.ring.space
    first = next(n for n in range(at + 1) if source in _effects(statements[n]).touched)
    start = statements[first]
    if first == at or space != source.space or any(_effects(s).jumps for s in statements[first:at]):
        return None
    if any(walk.storage(target) in _effects(s).touched for s in statements[first + 1 : at]):
        return None
    if isinstance(start, ir.Matmul | ir.Reduce):
        defines = start.dst.memory is source and start.dst.is_whole and not start.accumulate
        if not defines or walk.storage(target) in _effects(start).touched:
            return None
    elif not (made := walk.defining_store(start)) or made.memory is not source or source in walk.reads(made):
        return None
    renamed = list(walk.substitute(tuple(statements[first:at]), {source: target}))
    if isinstance(head := renamed[0], ir.Map):
        if not _updates_in_place(head):
            return None
        if (made := walk.defining_store(head)) and made.value == ir.Load(target, made.indices):
            del renamed[0]
    return [*statements[:first], *renamed, *statements[at + 1 :]]
