"""Channels as protocol: Send, Receive and SharedLoad become remote copies and semaphores.

Every semaphore here is reset by its waiter before the reply that lets it be raised again.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import count

from corelane.dataflow import affine, ir, walk
from corelane.dataflow import expressions as ex
from corelane.dataflow.dtypes import bool_

_ROW, _COLUMN = ir.CoreIndex(0), ir.CoreIndex(1)
_HERE = ir.Cores(_ROW, _COLUMN)


def expand_channels(kernel: ir.Kernel, notes: list[str] | None = None) -> ir.Kernel:
    """The kernel without channels. `notes` gets a line for each shared load that every core has to read for itself."""
    numbers = count()
    launches = (_Expansion(kernel, launch, numbers, [] if notes is None else notes).run() for launch in kernel.launches)
    return replace(kernel, launches=tuple(launches))


def _when(condition: ir.Expr, then: Sequence[ir.Stmt], otherwise: Sequence[ir.Stmt] = ()) -> list[ir.Stmt]:
    if isinstance(condition, ir.Const):
        return list(then if condition.value else otherwise)
    return [ir.If(condition, tuple(then), tuple(otherwise))] if then or otherwise else []


def _take(semaphore: ir.Semaphore, value: ir.Expr = ex.ONE) -> list[ir.Stmt]:
    return [ir.SemaphoreWait(semaphore, "eq", value), ir.Signal(semaphore, "set", ex.ZERO)]


def _is_here(core: ir.Cores) -> ir.Expr:
    pairs = ((core.row, _ROW), (core.column, _COLUMN))
    return ex.all_of(*(ex.eq(at, own) for at, own in pairs if at != own))


def _has_cores(cores: ir.Cores) -> ir.Expr:
    return ex.all_of(ex.lt(0, cores.rows), ex.lt(0, cores.columns))


def _around(core: ir.Cores, group: ir.Cores) -> list[ir.Cores]:
    """The rest of a group: the rows above and below a core, and the two sides of its own."""

    def gap(start: ir.Expr, stop: ir.Expr) -> ir.Expr:
        return affine.linear(ex.sub(stop, start)).expression()

    below, right = ex.add(core.row, 1), ex.add(core.column, 1)
    return [
        ir.Cores(group.row, group.column, gap(group.row, core.row), group.columns),
        ir.Cores(below, group.column, gap(below, ex.add(group.row, group.rows)), group.columns),
        ir.Cores(core.row, group.column, ex.ONE, gap(group.column, core.column)),
        ir.Cores(core.row, right, ex.ONE, gap(right, ex.add(group.column, group.columns))),
    ]


def _at(statements: Sequence[ir.Stmt], origin: ir.Stmt) -> list[ir.Stmt]:
    """New statements, placed at the line that they stand for."""
    placed = (walk.with_bodies(s, lambda body: tuple(_at(body, origin))) for s in statements)
    return [replace(s, span=origin.span) for s in placed]


@dataclass
class _Unfinished:
    """A Send or Receive that has started. `operands` is the statement with its operands as they were then."""

    operands: ir.Send | ir.Receive
    flag: ir.Var
    start: list[ir.Stmt]
    finish: Callable[[], list[ir.Stmt]]


@dataclass
class _Expansion:
    kernel: ir.Kernel
    launch: ir.Launch
    numbers: Iterator[int]
    notes: list[str]
    semaphores: dict[object, ir.Semaphore] = field(default_factory=dict)
    mailboxes: dict[object, ir.Ring] = field(default_factory=dict)
    definitions: dict[ir.Var, ir.Expr] = field(default_factory=dict)
    unfinished: dict[ir.Stmt, _Unfinished] = field(default_factory=dict)

    def run(self) -> ir.Launch:
        statements = list(walk.launch_statements(self.launch))
        if not any(isinstance(s, ir.Send | ir.Receive | ir.SharedLoad) for s in statements):
            return self.launch
        times = Counter(var for program in self.launch.programs for var in walk.assigned(program.body))
        for program in self.launch.programs:
            for s in walk.statements(program.body):
                if isinstance(s, ir.Assign) and times[s.var] == 1:
                    self.definitions[s.var] = self._resolved(s.value)
        programs = tuple(map(self._program, self.launch.programs))
        rings = (*self.launch.rings, *self.mailboxes.values())
        return ir.Launch(self.launch.grid, programs, rings, (*self.launch.semaphores, *self.semaphores.values()))

    def _name(self, stem: str) -> str:
        return f"{stem}__{next(self.numbers)}"

    def _semaphore(self, stem: str, *key: object) -> ir.Semaphore:
        if (stem, key) not in self.semaphores:
            self.semaphores[stem, key] = ir.Semaphore(self._name(stem))
        return self.semaphores[stem, key]

    def _resolved(self, node: walk.T) -> walk.T:
        return walk.substitute(node, self.definitions)

    def _is_fixed(self, node: object) -> bool:
        """Whether it has one value on each core for the whole launch."""
        node = self._resolved(node)
        changing = any(walk.find(node, kind) for kind in (ir.Load, ir.SlotNumber))
        return not changing and set(walk.find(node, ir.Var)) <= set(self.kernel.scalars)

    def _program(self, program: ir.Program) -> ir.Program:
        ends = [s for s in walk.statements(program.body) if isinstance(s, ir.Send | ir.Receive)]
        self.unfinished = {s: self._send(s) if isinstance(s, ir.Send) else self._receive(s) for s in ends}
        return replace(program, body=self._body(program.body, program))

    def _body(self, body: ir.Body, program: ir.Program) -> ir.Body:
        result: list[ir.Stmt] = []
        loads: dict[ir.Ring, tuple[list[ir.Stmt], list[ir.Stmt]]] = {}  # what is left of those that have started

        def finish_loads() -> None:
            for stage in range(2):  # a core sends all that it has before it waits for anything
                result.extend(s for rest in loads.values() for s in rest[stage])
            loads.clear()

        for s in body:
            if isinstance(s, ir.SharedLoad):
                assert isinstance(s.dst.memory, ir.Slot)
                if s.dst.memory.ring in loads:
                    finish_loads()
                start, *rest = (_at(part, s) for part in self._shared_load(s, program))
                result += start
                loads[s.dst.memory.ring] = rest[0], rest[1]
                continue
            # A variable that is assigned only here cannot be one that the loads have used.
            if not isinstance(s, ir.Check) and not (isinstance(s, ir.Assign) and s.var in self.definitions):
                finish_loads()
            result += self._statement(s, program)
        finish_loads()
        return tuple(result)

    # Shared loads. The others tell the sender that their slots are free; it multicasts, and says so.

    def _shared_load(self, s: ir.SharedLoad, program: ir.Program) -> tuple[list[ir.Stmt], ...]:
        """What starts it, what the sender does next, and what the others do last."""
        assert isinstance(s.dst.memory, ir.Slot)
        ring, group = s.dst.memory.ring, s.group
        transfer = ir.Transfer(self._name("load"))
        read, arrived = ir.Copy(s.src, s.dst, transfer, s.pad), ir.Await(transfer)
        others = ex.sub(ex.mul(group.rows, group.columns), 1)
        if others == ex.ZERO:
            return [read], [arrived], []
        if not self._slots_agree(s, program):
            self.notes.append(f"line {s.span.line}: each core reads for itself, since their slots may not lie alike")
            return [read], [arrived], []
        sender = s.sender or ir.Cores(group.row, group.column)
        ready, sent = (self._semaphore(f"{ring.name}_{word}", program) for word in ("ready", "sent"))
        parts = [(_has_cores(part), part) for part in _around(sender, group)]
        send = [
            *_take(ready, others),
            arrived,
            *(x for anyone, part in parts for x in _when(anyone, [ir.Copy(s.dst, s.dst, transfer, cores=part)])),
            ir.Await(transfer),
            *(x for anyone, part in parts for x in _when(anyone, [ir.Signal(sent, "set", ex.ONE, part)])),
        ]
        sending = _is_here(sender)
        announce = ir.Signal(ready, "add", ex.ONE, sender)
        return _when(sending, [read], [announce]), _when(sending, send), _when(ex.op("not", sending), _take(sent))

    def _slots_agree(self, s: ir.SharedLoad, program: ir.Program) -> bool:
        """Whether the group never changes, and has the block at one place in the ring, as a multicast needs."""
        assert isinstance(s.dst.memory, ir.Slot)
        ring, statements = s.dst.memory.ring, list(walk.launch_statements(self.launch))
        loads = [x for x in statements if isinstance(x, ir.SharedLoad) and getattr(x.dst.memory, "ring", None) is ring]
        if not self._is_fixed(s.group) or any(self._resolved(x.group) != self._resolved(s.group) for x in loads):
            return False
        alike = _alike_on_all_cores(program.body)
        if not alike(s.dst.origin) or any(isinstance(x, ir.Rebind) and x.slot is s.dst.memory for x in statements):
            return False

        def in_step(body: ir.Body, together: bool) -> tuple[bool, bool]:
            """Whether each Reserve has one load beside it, and whether all cores make each Reserve."""
            reserved = [x.slot for x in body if isinstance(x, ir.Reserve) and x.slot.ring is ring]
            paired, uniform = reserved == [x.dst.memory for x in body if x in loads], together or not reserved
            for x in body:
                for inner in walk.bodies(x):
                    found = in_step(inner, together and alike(walk.operands(x)))
                    paired, uniform = paired and found[0], uniform and found[1]
            return paired, uniform

        jumps = any(isinstance(x, ir.Break | ir.Continue) for x in walk.statements(program.body))
        own = set(walk.statements(program.body))
        alone = all(x in own for x in statements if isinstance(x, ir.Reserve) and x.slot.ring is ring)
        paired, uniform = in_step(program.body, True)
        return alone and (paired or (uniform and not jumps and all(x.dst.memory is s.dst.memory for x in loads)))

    # Pipes. A receiver offers a mailbox, the sender fills it, and the receiver copies from there. Nothing moves
    # while a program is busy elsewhere, so the waiting is put off until the program is about to wait for something.

    def _statement(self, s: ir.Stmt, program: ir.Program) -> list[ir.Stmt]:
        sends = [each for each in self.unfinished.values() if isinstance(each.operands, ir.Send)]
        receives = [each for each in self.unfinished.values() if isinstance(each.operands, ir.Receive)]
        if isinstance(s, ir.Send | ir.Receive):
            own = self.unfinished[s]
            earlier = [each for each in (sends if own in sends else receives) if each.operands.pipe is s.pipe]
            result = [*self._finish(earlier, sends), *_at(own.start, s)]
            return result if s.transfer else result + self._finish([own], sends)
        if isinstance(s, ir.Await):
            awaited = [each for each in sends + receives if each.operands.transfer is s.transfer]
            copies = any(copy.transfer is s.transfer for copy in walk.find(program.body, ir.Copy))
            return self._finish(awaited, sends) + ([s] if copies or not awaited else [])
        return [walk.with_bodies(s, lambda body: self._body(body, program))]

    def _finish(self, due: Sequence[_Unfinished], sends: Sequence[_Unfinished]) -> list[ir.Stmt]:
        """Before a program waits for a block, it sends its own, which that block's sender may be waiting for."""

        def finished(each: _Unfinished) -> list[ir.Stmt]:
            first = [s for send in sends for s in finished(send)] if isinstance(each.operands, ir.Receive) else []
            rest = _at([*each.finish(), ir.Assign(each.flag, ex.FALSE)], each.operands)
            return [ir.If(each.flag, (*first, *rest), span=each.operands.span)]

        return [s for each in due for s in finished(each)]

    def _kept(self, node: walk.T, saves: list[ir.Stmt]) -> walk.T:
        """A region or rectangle that keeps its present meaning, once `saves` has run."""

        def keep(item: object) -> object:
            if isinstance(item, ir.Slot):
                saves.append(ir.Rebind(slot := ir.Slot(self._name(item.name), item.ring), ir.SlotNumber(item)))
                return slot
            if isinstance(item, ir.Var | ir.Load):
                saves.append(ir.Assign(var := ir.Var(self._name("kept"), item.dtype), item))
                return var
            return None

        return walk.rewrite(node, keep)

    def _mailbox(self, pipe: ir.Pipe, region: ir.Region) -> ir.Slot:
        key = pipe, region.dtype, region.shape
        if key not in self.mailboxes:
            self.mailboxes[key] = ir.Ring(self._name(pipe.name), region.dtype, region.shape, 1, span=pipe.span)
        return ir.Slot(self._name("mailbox"), self.mailboxes[key])

    def _ready(self, pipe: ir.Pipe, receiver: ir.Cores, use: Callable[[ir.Semaphore], list[ir.Stmt]]) -> list[ir.Stmt]:
        """Use the semaphore by which a sender knows this receiver from its others."""
        ends = [s for s in walk.launch_statements(self.launch) if isinstance(s, ir.Receive) and s.pipe is pipe]
        senders = [self._resolved(s.sender) for s in ends]
        rows = 1 if all(sender.row == _ROW for sender in senders) else self.launch.grid[0]
        columns = 1 if all(sender.column == _COLUMN for sender in senders) else self.launch.grid[1]
        key = ex.add(ex.mul(receiver.row, columns * (rows > 1)), ex.mul(receiver.column, int(columns > 1)))

        def among(low: int, high: int) -> list[ir.Stmt]:
            if high - low == 1:
                return use(self._semaphore(f"{pipe.name}_ready", low))
            middle = (low + high) // 2
            return _when(ex.lt(key, middle), among(low, middle), among(middle, high))

        return among(0, rows * columns)

    def _has_one_audience(self, pipe: ir.Pipe) -> bool:
        """Whether each sender always sends to the same cores, and so need only count them."""
        sends = [s for s in walk.launch_statements(self.launch) if isinstance(s, ir.Send) and s.pipe is pipe]
        return len({self._resolved(s.cores) for s in sends}) == 1 and self._is_fixed(sends[0].cores)

    def _send(self, s: ir.Send) -> _Unfinished:
        saves: list[ir.Stmt] = []
        src, cores = self._kept((s.src, s.cores), saves)
        flag = ir.Var(self._name("sending"), bool_)

        def finish() -> list[ir.Stmt]:
            if self._has_one_audience(s.pipe):
                gather = _take(self._semaphore(f"{s.pipe.name}_ready"), ex.mul(cores.rows, cores.columns))
            else:
                row, column = ir.Var(self._name("row")), ir.Var(self._name("column"))
                gather = self._ready(s.pipe, ir.Cores(row, column), _take)
                for var, first, size in ((column, cores.column, cores.columns), (row, cores.row, cores.rows)):
                    gather = [ir.For(var, first, ex.add(first, size), ex.ONE, tuple(gather))]
            mailbox = self._mailbox(s.pipe, src)
            deliver: ir.Body = (ir.Rebind(mailbox, ex.ZERO), ir.Copy(src, ex.whole(mailbox), cores=cores))
            return [*gather, *deliver, ir.Signal(self._semaphore(f"{s.pipe.name}_sent"), "set", ex.ONE, cores)]

        return _Unfinished(s, flag, [*saves, ir.Assign(flag, _has_cores(cores))], finish)

    def _receive(self, s: ir.Receive) -> _Unfinished:
        saves: list[ir.Stmt] = []
        dst, flag = self._kept(s.dst, saves), ir.Var(self._name("receiving"), bool_)
        mailbox = self._mailbox(s.pipe, dst)

        def announce(semaphore: ir.Semaphore) -> list[ir.Stmt]:
            return [ir.Signal(semaphore, "add", ex.ONE, s.sender)]

        def finish() -> list[ir.Stmt]:
            full = self._mailbox(s.pipe, dst)
            collect: ir.Body = (ir.Push(full.ring), ir.Wait(full), ir.Copy(ex.whole(full), dst), ir.Pop(full.ring))
            return [*_take(self._semaphore(f"{s.pipe.name}_sent")), *collect]

        counted = self._has_one_audience(s.pipe)
        offer = announce(self._semaphore(f"{s.pipe.name}_ready")) if counted else self._ready(s.pipe, _HERE, announce)
        return _Unfinished(s, flag, [*saves, ir.Reserve(mailbox), *offer, ir.Assign(flag, ex.TRUE)], finish)


def _alike_on_all_cores(body: ir.Body) -> Callable[[object], bool]:
    """A test of whether expressions have the same values, in the same order, on every core."""
    differing: set[ir.Var] = set()

    def alike(node: object) -> bool:
        sources = any(walk.find(node, kind) for kind in (ir.CoreIndex, ir.Load, ir.SlotNumber))
        return not sources and not differing.intersection(walk.find(node, ir.Var))

    before = -1
    while before != len(differing):
        before = len(differing)
        for s in walk.statements(body):
            if isinstance(s, ir.Atomic) or not alike(walk.operands(s)):
                differing.update(walk.assigned([s]))
    return alike
