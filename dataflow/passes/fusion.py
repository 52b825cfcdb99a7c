"""Loop fusion: removing the temporary buffers between elementwise statements.

map (i): t[i] = a[i] * 2            map (i):
map (i): b[i] = t[i] + 1                t = a[i] * 2
                                        b[i] = t + 1
"""

from __future__ import annotations

import math
from bisect import bisect_left, insort
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import NamedTuple, TypeAlias

from corelane.dataflow import ir
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir import walk
from corelane.dataflow.passes.manager import PassContext

_FIRST_LIMIT = 32  # statements in a fused Map. Longer chains merge in later rounds, so that n of them cost n log n


class Effects(NamedTuple):
    """What a statement touches, at any depth. A slot stands for its ring, since handles can alias."""

    touched: frozenset[object]
    changed: frozenset[object]  # with ir.Break among them if it jumps
    mentions: Counter[ir.Buffer]


def _effects(statement: ir.Stmt) -> Effects:
    touched: set[object] = set()
    changed: set[object] = set(walk.assigned([statement]))
    for each in walk.statements([statement]):
        touched.update(map(walk.storage, walk.reads(each)))
        changed.update(map(walk.storage, walk.writes(each)))
        if isinstance(each, ir.Reserve | ir.Wait | ir.Rebind | ir.Push | ir.Pop):
            changed.add(walk.ring_of(each))
        if isinstance(each, ir.Break | ir.Continue):
            changed.add(ir.Break)
    return Effects(frozenset(touched | changed), frozenset(changed), _mentions([statement]))


class _Indexed:
    """Statements by their first positions, with def-use chains: the positions that touch and change each thing."""

    def __init__(self, statements: Sequence[ir.Stmt], mentions: Counter[ir.Buffer]) -> None:
        self.statements = dict(enumerate(statements))
        self.effects = {at: _effects(statement) for at, statement in self.statements.items()}
        self._touching, self._changing = defaultdict[object, list[int]](list), defaultdict[object, list[int]](list)
        self._mentions = mentions  # in the whole program
        for at, effects in self.effects.items():
            for chain in self._chains(effects):
                chain.append(at)

    def _chains(self, effects: Effects) -> list[list[int]]:
        return [self._touching[x] for x in effects.touched] + [self._changing[x] for x in effects.changed]

    def touching(self, thing: object) -> list[int]:
        return self._touching[thing]

    def is_touched(self, thing: object, start: int, stop: int) -> bool:
        return _meets(self._touching[thing], start, stop)

    def is_changed(self, thing: object, start: int, stop: int) -> bool:
        return _meets(self._changing[thing], start, stop)

    def is_local(self, buffer: ir.Buffer) -> bool:
        """Whether no other statements name it."""
        return sum(self.effects[at].mentions[buffer] for at in self._touching[buffer]) == self._mentions[buffer]

    def put(self, at: int, statement: ir.Stmt | None) -> None:
        """Replace a statement, or remove it."""
        self._mentions.subtract(self.effects[at].mentions)
        for chain in self._chains(self.effects[at]):
            del chain[bisect_left(chain, at)]
        if statement is None:
            del self.statements[at], self.effects[at]
            return
        self.statements[at], self.effects[at] = statement, _effects(statement)
        self._mentions.update(self.effects[at].mentions)
        for chain in self._chains(self.effects[at]):
            insort(chain, at)


_Changes: TypeAlias = dict[int, ir.Stmt | None]


def _meets(positions: list[int], start: int, stop: int) -> bool:
    return bisect_left(positions, start) < bisect_left(positions, stop)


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
    in_flight = set(walk.find([s for s in walk.statements(body) if getattr(s, "transfer", None)], ir.Buffer))

    def improved(code: _Indexed, at: int, limit: int) -> _Changes | None:
        if not (store := walk.defining_store(code.statements[at])):
            return None
        made, source = store.memory, store.value.memory if isinstance(store.value, ir.Load) else None
        if isinstance(made, ir.Buffer) and made not in in_flight and code.touching(made)[0] == at:
            if code.is_local(made) and (changes := _inlined(code, at, store, limit)):
                return changes
        if isinstance(source, ir.Buffer) and source not in in_flight and code.touching(source)[-1] == at:
            return _built_in_place(code, at, store, source) if code.is_local(source) else None
        return None

    def within(statements: ir.Body) -> ir.Body:
        result = [s if isinstance(s, ir.Map) else walk.with_bodies(s, within) for s in statements]
        if not any(isinstance(s, ir.Map) for s in result):
            return tuple(result)
        code, limit = _Indexed(result, mentions), _FIRST_LIMIT
        total = sum(len(s.body) for s in result if isinstance(s, ir.Map))
        while True:
            behind, ahead = list[int](), list(code.statements)[::-1]
            while ahead:
                if not (changes := improved(code, at := ahead.pop(), limit)):
                    behind.append(at)
                    continue
                for position, statement in changes.items():
                    code.put(position, statement)
                while behind and behind[-1] not in code.statements:
                    behind.pop()
                ahead += [behind.pop()] if behind else []  # the statement before may have a new chance
            if limit >= total:
                return tuple(code.statements.values())
            limit *= 4

    return within(body)


def _inlined(code: _Indexed, at: int, store: ir.Store, limit: int) -> _Changes | None:
    """Replace the buffer that the statement defines by its formula."""
    producer, buffer = code.statements[at], store.memory
    assert isinstance(producer, ir.Map)
    users = code.touching(buffer)[1:]
    free = len(producer.body) == 1 and _is_free(store.value)
    if not users or (len(users) > 1 and not free) or code.is_changed(buffer, at + 1, users[-1] + 1):
        return None
    consumers = {n: consumer for n in users if isinstance(consumer := code.statements[n], ir.Map)}
    if len(consumers) < len(users) or (not free and len(producer.body) + len(consumers[users[0]].body) > limit):
        return None
    formula = (*producer.body[:-1], store.value)
    inputs = walk.find(formula, ir.Load)
    needs = {*(walk.storage(load.memory) for load in inputs), *walk.find(formula, ir.Var)}
    needs.difference_update(walk.assigned([producer]))
    if buffer in needs or any(isinstance(load.memory, ir.Tensor) for load in inputs):
        return None
    if any(code.is_changed(thing, at + 1, users[-1]) for thing in needs):
        return None
    changes: _Changes = {at: None}
    for n, consumer in consumers.items():
        changes[n] = fused = _substituted(consumer, producer, store, free)
        if fused is None or (needs & code.effects[n].changed and not _updates_in_place(fused)):
            return None
    return changes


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
    # The copy into a phi has the line of its loop or branch, which must not be charged with the producer's work.
    is_phi = producer.span.file == consumer.span.file and producer.span.line > consumer.span.line
    is_copy = (made := walk.defining_store(consumer)) is not None and len(consumer.body) == 1 and made.value in loads
    return replace(consumer, body=(*prefix, *body), span=producer.span if is_phi and is_copy else consumer.span)


def _updates_in_place(statement: ir.Map) -> bool:
    """Whether a Map reads the block that it writes only at the element that it is writing."""
    store = statement.body[-1]
    if not isinstance(store, ir.Store) or not all(isinstance(s, ir.Assign) for s in statement.body[:-1]):
        return False
    own = [load for load in walk.find(statement, ir.Load) if walk.storage(load.memory) is walk.storage(store.memory)]
    return all(load.indices == store.indices for load in own)


def _built_in_place(code: _Indexed, at: int, store: ir.Store, source: ir.Buffer) -> _Changes | None:
    """If the statement copies `source` whole, replace `source` by the copy's destination."""
    target = store.memory
    if isinstance(target, ir.Tensor) or store.value != ir.Load(source, store.indices) or target.shape != source.shape:
        return None
    if source.dtype.is_packed:
        return None
    space = target.space if isinstance(target, ir.Buffer) else target.ring.space
    first = code.touching(source)[0]
    start = code.statements[first]
    if first == at or space != source.space or code.is_changed(ir.Break, first, at):
        return None
    if code.is_touched(walk.storage(target), first + 1, at):
        return None
    if isinstance(start, ir.Matmul | ir.Reduce):
        defines = start.dst.memory is source and start.dst.is_whole and not start.accumulate
        if not defines or walk.storage(target) in code.effects[first].touched:
            return None
    elif not (made := walk.defining_store(start)) or made.memory is not source or source in walk.reads(made):
        return None
    if _keeps_its_name(code, at, source, target):
        readers = code.touching(target)[1:]
        return {at: None, **{n: walk.substitute(code.statements[n], {target: source}) for n in readers}}
    changes: _Changes = {n: walk.substitute(code.statements[n], {source: target}) for n in code.touching(source)[:-1]}
    if isinstance(head := changes[first], ir.Map):
        if not _updates_in_place(head):
            return None
        if (made := walk.defining_store(head)) and made.value == ir.Load(target, made.indices):
            changes[first] = None
    return {**changes, at: None}


def _keeps_its_name(code: _Indexed, at: int, source: ir.Buffer, target: ir.Local) -> bool:
    """Whether the copy's readers may take `source`, which the author named, so that lines write what they say."""
    if not isinstance(target, ir.Buffer) or source.span.line == code.statements[at].span.line:
        return False
    uses = code.touching(target)
    if any(getattr(s, "transfer", None) for s in walk.statements([code.statements[n] for n in uses])):
        return False
    return code.is_local(target) and uses[0] == at and not code.is_changed(target, at + 1, uses[-1] + 1)
