"""Decoupled access and execute: a new mover reads and writes tensors for a compute program that cannot reach them.

compute:                       compute:                       compute__tensors:
  for k in range(n[0]):          v = replies.wait()[0]          v = n[0]; replies.reserve()[0] = v
    map i, j:              ->    for k in range(v):             for k in range(v):
      y[i, j] += x[p[i], j]        map i, j:                      for i in range(8):
                                     y[i, j] += rows[i, j]          copy(x[p[i], :], rows[i, :])

Both follow the program's control flow, and each works out the variables that it needs. What only one of them can read
goes to the other through a ring. Their statements are first written as one sequence, which never blocks, and are then
told apart. The two programs therefore cannot block each other for good, and the new one waits for no third.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import count

from corelane.dataflow import ir
from corelane.dataflow.analysis import effects
from corelane.dataflow.analysis.entry_values import Storage, padded, storage_given
from corelane.dataflow.analysis.facts import Facts
from corelane.dataflow.analysis.slices import backward_slice
from corelane.dataflow.errors import NOWHERE, Span
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir import walk
from corelane.dataflow.ir.dtypes import DType, int32
from corelane.dataflow.passes.manager import PassContext
from corelane.dataflow.passes.tensor_blocks import Block, copies, staged

SERVER = "__tensors"  # ends the name of the new mover
_SMALL_BLOCK = 4096  # elements; a ring of larger ones has only one slot
_CONTROL = (ir.Assign, ir.If, ir.For, ir.While, ir.Break, ir.Continue)
Code = list[ir.Stmt]


@dataclass(kw_only=True)
class AliasContext(PassContext):
    aliased: frozenset[str] = frozenset()  # the tensors that share memory with another one, either being written


def route_tensors(kernel: ir.Kernel, context: AliasContext) -> ir.Kernel:
    """After this, no compute program names a tensor. A back end's own statement in one goes to the new mover too."""
    launches, numbers, storage = [], count(), storage_given(context.aliased)
    for launch in kernel.launches:
        for program in launch.programs:
            if program.role == "compute" and walk.find(program.body, ir.Tensor):
                facts = Facts.throughout(kernel, launch.grid, program.body)
                router = _Router(facts, storage, _contended(launch, program, storage), numbers, context.notes)
                compute, mover = router.split(program.body)
                server = ir.Program(program.name + SERVER, "datamovement", mover, span=program.span)
                programs = (*(replace(p, body=compute) if p is program else p for p in launch.programs), server)
                launch = replace(launch, programs=programs, rings=(*launch.rings, *router.rings.values()))
        launches.append(launch)
    return replace(kernel, launches=tuple(launches))


def _contended(launch: ir.Launch, program: ir.Program, storage: Storage) -> set[Hashable]:
    """The tensors whose accesses may rely on the program's rings for their order, and so must keep their place."""
    written = set(map(storage, walk.written_tensors(launch)))
    if any(map(walk.communicates, walk.launch_statements(launch))):
        return written
    return written & {storage(m) for p in launch.programs if p is not program for m in effects.touched(p.body)}


def _is_private(node: object) -> bool:
    """Whether only the compute program can evaluate it."""
    return isinstance(node, ir.SlotNumber) or (isinstance(node, ir.Load) and not isinstance(node.memory, ir.Tensor))


def _with_operands(node: ir.Expr, parts: list[ir.Expr]) -> ir.Expr:
    match node:
        case ir.Op():
            return ex.op(node.name, *parts)
        case ir.Where():
            return ex.where(*parts)
        case ir.Cast():
            return replace(node, value=parts[0])
        case ir.Load():
            return replace(node, indices=tuple(parts[: len(node.indices)]))
    return node


def _placed(body: Iterable[ir.Stmt], span: Span) -> ir.Body:
    inner = (walk.with_bodies(s, lambda part: _placed(part, span)) for s in body)
    return tuple(replace(s, span=span) if s.span == NOWHERE else s for s in inner)


class _Router:
    def __init__(
        self, facts: Facts, storage: Storage, contended: set[Hashable], numbers: Iterator[int], notes: list[str]
    ) -> None:
        self.facts, self.storage, self.contended, self.numbers, self.notes = facts, storage, contended, numbers, notes
        self.rings: dict[Hashable, ir.Ring] = {}
        self.in_use = Counter[Hashable]()  # by the present Map, of each kind of ring
        self.moved: set[ir.Stmt] = set()  # the mover's statements
        self.out: Code = []
        self.span = NOWHERE

    # Writing the one sequence.

    def compute(self, *statements: ir.Stmt) -> None:
        self.out += _placed(statements, self.span)

    def mover(self, *statements: ir.Stmt) -> None:
        placed = _placed(statements, self.span)
        self.moved.update(walk.statements(placed))
        self.out += placed

    def slot(self, stem: str, dtype: DType, shape: tuple[int, ...], own: bool = False) -> ir.Slot:
        """A handle on a ring that is shared by all messages of this kind, but for those of one Map if `own`."""
        kind = (stem, dtype, shape, own)
        key = (kind, self.in_use[kind])
        self.in_use[kind] += own
        if key not in self.rings:
            depth = 2 if math.prod(shape) <= _SMALL_BLOCK else 1
            self.rings[key] = ir.Ring(f"{stem}__{next(self.numbers)}", dtype, shape, depth, span=self.span)
        return self.handle(self.rings[key])

    def handle(self, ring: ir.Ring) -> ir.Slot:
        return ir.Slot(f"slot__{next(self.numbers)}", ring, span=self.span)

    def catch_up(self, waiting: str) -> None:
        """One of the two waits until the other has come this far."""
        slot = self.slot(f"{waiting}_may_go_on", int32, (1,))
        first, second = (self.compute, self.mover) if waiting == "mover" else (self.mover, self.compute)
        first(ir.Reserve(slot), ir.Store(slot, (ex.ZERO,), ex.const(0, int32)), ir.Push(slot.ring))
        second(ir.Wait(self.handle(slot.ring)), ir.Pop(slot.ring))

    def access(self, tensor: ir.Memory, *statements: ir.Stmt) -> None:
        """The mover's statements that touch a tensor."""
        contended = self.storage(tensor) in self.contended
        if contended:
            self.catch_up("mover")
        self.mover(*statements)
        if contended:
            self.catch_up("compute")

    def body(self, body: ir.Body) -> ir.Body:
        outer, self.out = self.out, []
        for s in body:
            self.span = self.span if s.span == NOWHERE else s.span
            self.statement(s)
        result, self.out = tuple(self.out), outer
        return result

    def statement(self, s: ir.Stmt) -> None:
        match s:
            case ir.Map():
                self.in_use.clear()
                with self.facts.scope():
                    self.map(s)
            case ir.While() if walk.find(s.condition, (ir.Load, ir.SlotNumber)):
                leave = ir.If(ex.op("not", s.condition), (ir.Break(span=s.span),), span=s.span)
                self.statement(replace(s, condition=ex.TRUE, body=(leave, *s.body)))
            case ir.Store(memory=ir.Tensor()) | ir.Atomic(memory=ir.Tensor()):
                self.access(s.memory, self.named(s, private=True))
            case ir.TargetStatement():
                self.catch_up("mover")
                self.mover(s)
            case _:
                head = self.named(s, private=bool(walk.bodies(s)))
                whole = walk.with_bodies(head, self.body)
                self.out.append(whole)

    def named(self, node: walk.T, private: bool) -> walk.T:
        """With a variable for each element of a tensor, and if `private`, for what the mover cannot read."""
        names: dict[ir.Expr, ir.Var] = {}

        def name(item: object) -> ir.Var | None:
            if not isinstance(item, ir.Load | ir.SlotNumber) or (_is_private(item) and not private):
                return None
            if item not in names:
                names[item] = var = ir.Var(f"element__{next(self.numbers)}", item.dtype)
                if isinstance(item, ir.Load) and not _is_private(item):
                    at = self.named(item.indices, private=True)
                    self.access(item.memory, ir.Assign(var, padded(replace(item, indices=at))))
                else:
                    self.compute(ir.Assign(var, padded(item)))
            return names[item]

        return walk.rewrite(node, name, nested=False)

    # Maps.

    def map(self, s: ir.Map) -> None:
        if not walk.find(s, ir.Tensor):
            return self.compute(s)
        if 0 in s.shape:
            return
        plan = staged(s, self.storage, self.facts, self.numbers)
        if plan is None:
            self.notes.append(f"line {self.span.line}: a mover is asked for each element of a tensor in turn")
            self.out += self.body(walk.as_loops(s))
            return
        local, reads, writes = plan
        values: dict[object, object] = {}
        filled = [self._read(block, values) for block in reads]
        waits = [self._operands(block) for block in writes]
        results = [self.slot("to_tensor", block.buffer.dtype, block.buffer.shape, own=True) for block in writes]
        values |= {block.buffer: slot for block, slot in zip(writes, results, strict=True)}
        self.compute(*map(ir.Reserve, results))
        self.compute(walk.rewrite(local, lambda x: values.get(x) if isinstance(x, ir.Buffer | ir.Var) else None))
        self.compute(*(ir.Push(slot.ring) for slot in results), *(ir.Pop(slot.ring) for slot in filled if slot))
        for (block, operands), result in zip(waits, results, strict=True):
            self.mover(ir.Wait(slot := self.handle(result.ring)))
            self._move(block, slot, operands)
            self.mover(ir.Pop(slot.ring))

    def _read(self, block: Block, values: dict[object, object]) -> ir.Slot | None:
        if not block.sizes:
            values[block.scalar] = self.named(ir.Load(block.tensor, block.indices, block.pad), private=False)
            return None
        block, operands = self._operands(block)
        slot = self.slot("from_tensor", block.buffer.dtype, block.buffer.shape, own=True)
        self.mover(ir.Reserve(slot))
        self._move(block, slot, operands, ir.Push(slot.ring))
        values[block.buffer] = ours = self.handle(slot.ring)
        self.compute(ir.Wait(ours))
        return ours

    def _move(self, block: Block, slot: ir.Slot, operands: Sequence[ir.Slot], *then: ir.Stmt) -> None:
        code, whole = copies(block, slot, self.facts, ir.Transfer(f"copies__{next(self.numbers)}"))
        if not whole:
            self.notes.append(f"line {self.span.line}: a mover copies `{block.tensor.name}` element by element")
        others = [t for t in effects.tensors(effects.touched(code)) if self.storage(t) in self.contended]
        self.access(others[0] if others else block.tensor, *code)
        self.mover(*then, *(ir.Pop(operand.ring) for operand in operands))

    def _operands(self, block: Block) -> tuple[Block, list[ir.Slot]]:
        """Send the mover what it needs of local memory to find a block's elements, in slots that it then holds."""
        sent: dict[ir.Expr, ir.Expr] = {}
        slots: list[ir.Slot] = []

        def send(node: ir.Expr) -> ir.Expr:
            at = tuple(var for var in block.sizes if var in walk.variables(node))
            if not at:
                return self.named(node, private=True)
            shape = tuple(block.sizes[var] for var in at)
            slot = self.slot("operand", node.dtype, shape, own=True)
            self.compute(ir.Reserve(slot))
            self.map(ir.Map(at, shape, (ir.Store(slot, at, node, span=self.span),), span=self.span))
            self.compute(ir.Push(slot.ring))
            slots.append(self.handle(slot.ring))
            self.mover(ir.Wait(slots[-1]))
            return ir.Load(slots[-1], at)

        def visible(node: ir.Expr) -> ir.Expr:
            if node not in sent:
                on_floats = isinstance(node, ir.Op) and node.args[0].dtype.is_float
                if _is_private(node) or (on_floats and any(map(_is_private, walk.find(node, ir.Load)))):
                    sent[node] = send(node)
                else:
                    sent[node] = _with_operands(node, [visible(part) for part in walk.operands(node)])
            return sent[node]

        return replace(block, indices=tuple(map(visible, block.indices)), reached=visible(block.reached)), slots

    # Telling the two programs apart.

    def split(self, body: ir.Body) -> tuple[ir.Body, ir.Body]:
        """The compute program, and the mover."""
        body = self.body(body)
        in_maps = {inner for s in walk.statements(body) if isinstance(s, ir.Map) for inner in walk.statements([s])}

        def computed(s: ir.Stmt) -> bool:
            """Whether only the compute program can run it."""
            found = walk.find(s, (ir.Load, ir.SlotNumber), nested=False)
            return s not in self.moved and (s in in_maps or not isinstance(s, _CONTROL) or bool(found))

        def needs(s: ir.Stmt, own: bool) -> list[ir.Var] | None:
            return walk.variables_read(s) if own else None

        mover = backward_slice(body, lambda s: needs(s, s in self.moved), lambda s: needs(s, not computed(s)) or ())
        requests = {s for s in walk.statements(mover) if not walk.bodies(s) and computed(s) and s not in in_maps}
        compute = backward_slice(
            body,
            lambda s: needs(s, s in requests or s in in_maps or (computed(s) and not isinstance(s, ir.Assign))),
            lambda s: needs(s, s not in self.moved) or (),
        )
        replies = {s for s in walk.statements(compute) if s in self.moved}
        rings = {s: self._ring_for(s, s in replies) for s in walk.statements(body) if s in requests | replies}
        return self._with_messages(compute, rings, replies), self._with_messages(mover, rings, requests)

    def _ring_for(self, s: ir.Stmt, reply: bool) -> ir.Ring:
        self.span = s.span
        return self.slot("reply" if reply else "request", walk.defined(s)[0].dtype, (1,)).ring

    def _with_messages(self, body: ir.Body, rings: dict[ir.Stmt, ir.Ring], received: set[ir.Stmt]) -> ir.Body:
        result: Code = []
        for s in body:
            if s not in rings:
                result.append(walk.with_bodies(s, lambda inner: self._with_messages(inner, rings, received)))
                continue
            (var,), slot, at = walk.defined(s), self.handle(rings[s]), (ex.ZERO,)
            if s in received:
                result += _placed([ir.Wait(slot), ir.Assign(var, ir.Load(slot, at)), ir.Pop(slot.ring)], s.span)
            else:
                result += _placed([s, ir.Reserve(slot), ir.Store(slot, at, var), ir.Push(slot.ring)], s.span)
        return tuple(result)
