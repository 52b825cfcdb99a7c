"""Channels as protocol: Send, Receive and SharedLoad become remote copies and semaphores.

Every semaphore here is reset by its waiter before the reply that lets it be raised again. Nothing else depends on when
a remote signal to one of them lands, so a target need not wait for that. A remote `set` is always to 1.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial, reduce
from itertools import count, product
from typing import NamedTuple, TypeAlias

from corelane.dataflow import affine, ir, walk
from corelane.dataflow import expressions as ex
from corelane.dataflow.dtypes import DType, bool_, int64

_ROW, _COLUMN = ir.CoreIndex(0), ir.CoreIndex(1)
_HERE = ir.Cores(_ROW, _COLUMN)
End: TypeAlias = ir.Send | ir.Receive
Code: TypeAlias = list[ir.Stmt]


def expand_channels(kernel: ir.Kernel, notes: list[str] | None = None) -> ir.Kernel:
    """The kernel without channels. `notes` gets a line for each shared load that every core has to read for itself."""
    numbers, launches = count(), []
    for launch in kernel.launches:
        if any(isinstance(s, End | ir.SharedLoad) for s in walk.launch_statements(launch)):
            launch = replace(launch, programs=tuple(_with_own_variables(p, numbers) for p in launch.programs))
            scope = _Scope(kernel, launch, numbers)
            pipes = _Pipes(scope)
            loads = _SharedLoads(scope, [] if notes is None else notes)
            programs = tuple(replace(p, body=loads.body(pipes.body(p.body), p)) for p in launch.programs)
            rings, semaphores = (
                (*launch.rings, *pipes.mailboxes.values()),
                (*launch.semaphores, *scope.semaphores.values()),
            )
            launch = ir.Launch(launch.grid, tuple(map(pipes.with_mailboxes, programs)), rings, semaphores)
        launches.append(launch)
    return replace(kernel, launches=tuple(launches))


def _with_own_variables(program: ir.Program, numbers: Iterator[int]) -> ir.Program:
    """Programs may use one name for different variables, which would confuse a look at all of them together."""
    suffix = next(numbers)
    names = {var: ir.Var(f"{var.name}__{suffix}", var.dtype) for var in walk.assigned(program.body)}
    return replace(program, body=walk.substitute(program.body, names))


def _when(condition: ir.Expr, then: Sequence[ir.Stmt], otherwise: Sequence[ir.Stmt] = ()) -> Code:
    if isinstance(condition, ir.Const):
        return list(then if condition.value else otherwise)
    return [ir.If(condition, tuple(then), tuple(otherwise))] if then or otherwise else []


def _take(semaphore: ir.Semaphore, value: ir.Expr = ex.ONE) -> Code:
    return [ir.SemaphoreWait(semaphore, "eq", value), ir.Signal(semaphore, "set", ex.ZERO)]


def _has_cores(cores: ir.Cores) -> ir.Expr:
    return ex.all_of(ex.lt(0, cores.rows), ex.lt(0, cores.columns))


def _any_of(conditions: Iterable[ir.Expr]) -> ir.Expr:
    return reduce(partial(ex.op, "or"), [ex.FALSE, *conditions])


def _gap(start: ir.Expr, stop: ir.Expr) -> ir.Expr:
    return affine.linear(ex.sub(stop, start)).expression()


def _overlap(a: ir.Cores, b: ir.Cores) -> ir.Expr:
    ends = [((x.row, x.rows), y.row) for x, y in ((a, b), (b, a))]
    ends += [((x.column, x.columns), y.column) for x, y in ((a, b), (b, a))]
    return ex.all_of(*(ex.lt(0, _gap(other, ex.add(*stretch))) for stretch, other in ends))


def _at(statements: Sequence[ir.Stmt], origin: ir.Stmt) -> Code:
    """New statements, placed at the line that they stand for unless they have one."""
    placed = (walk.with_bodies(s, lambda body: tuple(_at(body, origin))) for s in statements)
    return [s if s.span.line else replace(s, span=origin.span) for s in placed]


class _Scope:
    """What is known of a launch, and what is added to it."""

    def __init__(self, kernel: ir.Kernel, launch: ir.Launch, numbers: Iterator[int]) -> None:
        self.kernel, self.launch, self._numbers = kernel, launch, numbers
        self.statements = list(walk.launch_statements(launch))
        self.semaphores: dict[object, ir.Semaphore] = {}
        self.definitions: dict[ir.Var, ir.Expr] = {}
        times = Counter(var for program in launch.programs for var in walk.assigned(program.body))
        for s in self.statements:
            if isinstance(s, ir.Assign) and times[s.var] == 1:
                self.definitions[s.var] = self.resolved(s.value)

    def name(self, stem: str) -> str:
        return f"{stem}__{next(self._numbers)}"

    def variable(self, stem: str, dtype: DType = int64) -> ir.Var:
        return ir.Var(self.name(stem), dtype)

    def semaphore(self, stem: str, *key: object) -> ir.Semaphore:
        if (stem, key) not in self.semaphores:
            self.semaphores[stem, key] = ir.Semaphore(self.name(stem))
        return self.semaphores[stem, key]

    def resolved(self, node: walk.T) -> walk.T:
        return walk.substitute(node, self.definitions)

    def is_fixed(self, node: object) -> bool:
        """Whether it has one value on each core for the whole launch."""
        node = self.resolved(node)
        changing = any(walk.find(node, kind) for kind in (ir.Load, ir.SlotNumber))
        return not changing and set(walk.find(node, ir.Var)) <= set(self.kernel.scalars)


class _SharedLoads:
    """The others tell the sender that their slots are free; it multicasts, and says so."""

    def __init__(self, scope: _Scope, notes: list[str]) -> None:
        self.scope, self.notes = scope, notes

    def body(self, body: ir.Body, program: ir.Program) -> ir.Body:
        result: Code = []
        started: dict[ir.Ring, list[Code]] = {}  # consecutive loads overlap

        def finish() -> None:
            for stage in range(3):  # a core sends all that it has before it waits for anything
                result.extend(s for rest in started.values() for s in rest[stage])
            started.clear()

        for s in body:
            if isinstance(s, ir.SharedLoad):
                if (ring := _ring(s)) in started:
                    finish()
                start, *started[ring] = (_at(part, s) for part in self._stages(s, program))
                result += start
                continue
            # A variable that is assigned only here cannot be one that the loads have used.
            harmless = isinstance(s, ir.Check) or (isinstance(s, ir.Assign) and s.var in self.scope.definitions)
            if not harmless:
                finish()
            result.append(walk.with_bodies(s, lambda inner: self.body(inner, program)))
        finish()
        return tuple(result)

    def _stages(self, s: ir.SharedLoad, program: ir.Program) -> tuple[Code, Code, Code, Code]:
        """What starts it, the two things that the sender does next, and what the others do last."""
        group, transfer = s.group, ir.Transfer(self.scope.name("load"))
        read, arrived = ir.Copy(s.src, s.dst, transfer, s.pad), ir.Await(transfer)
        others = ex.sub(ex.mul(group.rows, group.columns), 1)
        if others == ex.ZERO:
            return [read], [], [], [arrived]
        if not self._slots_agree(_ring(s), program):
            self.notes.append(f"line {s.span.line}: each core reads for itself, since their slots may not lie alike")
            return [read], [], [], [arrived]
        sender = s.sender or ir.Cores(group.row, group.column)
        ready, sent = (self.scope.semaphore(f"{_ring(s).name}_{word}") for word in ("ready", "sent"))
        parts = [(_has_cores(part), part) for part in _around(sender, group)]
        send = [
            *_take(ready, others),
            arrived,
            *(x for anyone, part in parts for x in _when(anyone, [ir.Copy(s.dst, s.dst, transfer, cores=part)])),
        ]
        tell = [x for anyone, part in parts for x in _when(anyone, [ir.Signal(sent, "set", ex.ONE, part)])]
        sending, announce = _overlap(sender, _HERE), ir.Signal(ready, "add", ex.ONE, sender)
        start, finish = _when(sending, [read], [announce]), _when(ex.op("not", sending), _take(sent))
        return start, _when(sending, send), _when(sending, [ir.Await(transfer), *tell]), finish

    def _slots_agree(self, ring: ir.Ring, program: ir.Program) -> bool:
        """Whether a ring's group never changes, and has each block at one place in it, as a multicast needs."""
        scope, own = self.scope, set(walk.statements(program.body))
        loads = [s for s in scope.statements if isinstance(s, ir.SharedLoad) and _ring(s) is ring]
        reserves = [s for s in scope.statements if isinstance(s, ir.Reserve) and s.slot.ring is ring]
        slots, alike = {s.dst.memory for s in loads}, _alike_on_all_cores(program.body)

        def bodies(body: ir.Body, together: bool) -> Iterator[tuple[ir.Body, bool]]:
            yield body, together
            for s in body:
                for inner in walk.bodies(s):
                    yield from bodies(inner, together and alike(walk.operands(s)))

        # Either each Reserve has one load beside it, or all cores make every Reserve.
        paired = called_together = True
        uniform = len(slots) == 1 and not any(isinstance(s, ir.Break | ir.Continue) for s in own)
        for body, together in bodies(program.body, True):
            reserved = [s.slot for s in body if isinstance(s, ir.Reserve) and s in reserves]
            paired &= reserved == [s.dst.memory for s in body if isinstance(s, ir.SharedLoad) and s in loads]
            uniform &= together or not reserved
            called_together &= together or not set(body) & set(loads)
        return (
            (paired or uniform)
            and own.issuperset([*loads, *reserves])
            and len({scope.resolved(s.group) for s in loads}) == 1
            and all(scope.is_fixed(s.group) and alike(s.dst.origin) for s in loads)
            and (called_together or len({s.dst.origin for s in loads}) == 1)
            and not any(isinstance(s, ir.Rebind) and s.slot in slots for s in own)
        )


def _ring(s: ir.SharedLoad) -> ir.Ring:
    assert isinstance(s.dst.memory, ir.Slot)
    return s.dst.memory.ring


def _around(core: ir.Cores, group: ir.Cores) -> list[ir.Cores]:
    """The rest of a group: the rows above and below a core, and the two sides of its own."""
    row = group.row if group.rows == ex.ONE else core.row
    column = group.column if group.columns == ex.ONE else core.column
    below, right = ex.add(row, 1), ex.add(column, 1)
    return [
        ir.Cores(group.row, group.column, _gap(group.row, row), group.columns),
        ir.Cores(below, group.column, _gap(below, ex.add(group.row, group.rows)), group.columns),
        ir.Cores(row, group.column, ex.ONE, _gap(group.column, column)),
        ir.Cores(row, right, ex.ONE, _gap(right, ex.add(group.column, group.columns))),
    ]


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


# Pipes. A receiver offers a mailbox, the sender fills it, and the receiver copies from there. Only a program's own
# statements can move data, so starting a transfer just notes it down, and the work is done when the program would
# otherwise wait. It then sends before it receives, since its senders may be waiting for it.


def _peers(s: End) -> ir.Cores:
    return s.cores if isinstance(s, ir.Send) else s.sender


class _Colours(NamedTuple):
    """A numbering of cores that repeats, in which all the peers of any one core differ."""

    rows: int = 1
    columns: int = 1

    @property
    def size(self) -> int:
        return self.rows * self.columns

    def of(self, core: ir.Cores) -> ir.Expr:
        return ex.add(ex.mul(ex.mod(core.row, self.rows), self.columns), ex.mod(core.column, self.columns))

    def select(self, core: ir.Cores, code: Callable[[int], Code]) -> Code:
        def among(low: int, high: int) -> Code:
            middle = (low + high) // 2
            return (
                code(low)
                if middle == low
                else _when(ex.lt(self.of(core), middle), among(low, middle), among(middle, high))
            )

        return among(0, self.size)


class _Started:
    """The unfinished transfers of one statement, in variables. In a loop it may have one for each colour of peer."""

    def __init__(self, s: End, scope: _Scope, colours: _Colours) -> None:
        self.scope, self.colours = scope, colours
        self.flags = [scope.variable("started", bool_) for _ in range(colours.size)]
        self.kept: dict[ir.Expr, list[ir.Var]] = {}  # by the operand whose value they keep
        self.statement = s
        for operand in walk.operands(s):
            if not scope.is_fixed(operand):
                self.kept[operand] = [scope.variable("kept") for _ in self.flags]
        memory = (s.src if isinstance(s, ir.Send) else s.dst).memory
        self.slot = memory if isinstance(memory, ir.Slot) else None
        if self.slot:
            self.kept[ir.SlotNumber(self.slot)] = [scope.variable("block") for _ in self.flags]

    def _set(self, variables: Sequence[ir.Var], entry: ir.Expr, value: ir.Expr) -> Code:
        return [ir.Assign(var, ex.where(ex.eq(entry, n), value, var)) for n, var in enumerate(variables)]

    def note(self) -> Code:
        peers = _peers(self.statement)
        entry = self.scope.variable("entry") if self.colours.size > 1 else ex.ZERO
        code: Code = [ir.Assign(entry, self.colours.of(peers))] if isinstance(entry, ir.Var) else []
        code += [s for value, variables in self.kept.items() for s in self._set(variables, entry, value)]
        return code + self._set(self.flags, entry, ex.TRUE)

    def _then(self, node: walk.T, values: Mapping[ir.Expr, ir.Expr]) -> walk.T:
        """A region or rectangle as it was."""
        assert isinstance(node, ir.Cores | ir.Region)
        old = [values.get(operand) or self.scope.resolved(operand) for operand in walk.operands(node)]
        return ir.Cores(*old) if isinstance(node, ir.Cores) else replace(node, origin=tuple(old))  # type: ignore[return-value]

    def clashes(self, cores: ir.Cores) -> ir.Expr:
        """Whether a transfer with any of these cores is unfinished."""
        entries = ((flag, {value: each[n] for value, each in self.kept.items()}) for n, flag in enumerate(self.flags))
        peers = self.scope.resolved(_peers(self.statement))
        if self.scope.is_fixed((peers, cores)) and _overlap(peers, self.scope.resolved(cores)) == ex.FALSE:
            return ex.FALSE
        return _any_of(
            ex.all_of(flag, _overlap(self._then(_peers(self.statement), old), cores)) for flag, old in entries
        )

    def finish(
        self,
        work: Callable[[ir.Pipe, ir.Region, ir.Cores], Code],
        wanted: Callable[[ir.Cores], ir.Expr] = lambda _: ex.TRUE,
    ) -> Code:
        s, entry = self.statement, self.scope.variable("entry") if self.colours.size > 1 else ex.ZERO

        def chosen(variables: Sequence[ir.Var]) -> ir.Expr:
            first: ir.Expr = variables[0]
            return reduce(
                lambda rest, n: ex.where(ex.eq(entry, n), variables[n], rest), range(1, len(variables)), first
            )

        old: dict[ir.Expr, ir.Expr] = {value: self.scope.variable("operand") for value in self.kept}
        code: Code = [ir.Assign(var, chosen(self.kept[value])) for value, var in old.items() if isinstance(var, ir.Var)]
        region, peers = self._then(s.src if isinstance(s, ir.Send) else s.dst, old), self._then(_peers(s), old)
        rest: Code = []
        if self.slot:
            slot = ir.Slot(self.scope.name(self.slot.name), self.slot.ring)
            rest, region = [ir.Rebind(slot, old[ir.SlotNumber(self.slot)])], replace(region, memory=slot)
        rest += [*work(s.pipe, region, peers), *self._set(self.flags, entry, ex.FALSE)]
        code = _when(chosen(self.flags), code + _when(wanted(peers), rest))
        if isinstance(entry, ir.Var):
            code = [ir.For(entry, ex.ZERO, ex.index(self.colours.size), ex.ONE, tuple(code))]
        return _at(code, s)


class _Pipes:
    def __init__(self, scope: _Scope) -> None:
        self.scope = scope
        self.ends = [s for s in scope.statements if isinstance(s, End)]
        self.mailboxes: dict[tuple[ir.Pipe, DType, tuple[int, ...]], ir.Ring] = {}
        self.before: dict[ir.Stmt, frozenset[End]] = {}  # what may be unfinished when a statement starts
        for program in scope.launch.programs:
            self._follow(program.body, frozenset())
        self.senders = {pipe: self._sender_colours(pipe) for pipe in scope.launch.pipes}
        self.receivers = {pipe: self._colours(self._on(pipe, ir.Send)) for pipe in scope.launch.pipes}
        self.started = {s: _Started(s, scope, self._entries(s)) for s in self.ends}

    # Analysis.

    def _on(self, pipe: ir.Pipe, kind: type[End], among: Iterable[End] | None = None) -> list[End]:
        chosen = set(self.ends if among is None else among)
        return [s for s in self.ends if isinstance(s, kind) and s.pipe is pipe and s in chosen]

    def _follow(self, body: ir.Body, unfinished: frozenset[End]) -> frozenset[End]:
        for s in body:
            self.before[s] = self.before.get(s, frozenset()) | unfinished
            if isinstance(s, End) and s.transfer:
                unfinished |= {s}
            elif isinstance(s, ir.Await):
                unfinished = frozenset(end for end in unfinished if end.transfer is not s.transfer)
            elif isinstance(s, ir.If):
                unfinished = self._follow(s.then, unfinished) | self._follow(s.otherwise, unfinished)
            elif isinstance(s, ir.For | ir.While):
                jumps = [x for x in walk.statements(s.body) if isinstance(x, ir.Break | ir.Continue)]
                for _ in range(2):
                    unfinished = unfinished.union(self._follow(s.body, unfinished), *(self.before[x] for x in jumps))
        return unfinished

    def _colours(self, ends: Sequence[End]) -> _Colours:
        grid, sizes = self.scope.launch.grid, [1, 1]
        for row, column in product(*map(range, grid)):
            here = {_ROW: ex.index(row), _COLUMN: ex.index(column)}
            peers = [walk.substitute(self.scope.resolved(_peers(s)), here) for s in ends]
            for axis, stretches in enumerate(
                ([(p.row, p.rows) for p in peers], [(p.column, p.columns) for p in peers])
            ):
                low = min((affine.interval(first, {})[0] for first, _ in stretches), default=0)
                high = max((affine.interval(ex.add(*stretch), {})[1] for stretch in stretches), default=0)
                sizes[axis] = max(sizes[axis], min(high, grid[axis]) - max(low, 0))
        return _Colours(*sizes)

    def _sender_colours(self, pipe: ir.Pipe) -> _Colours:
        """A core that awaits one block at a time needs one mailbox."""
        receives = self._on(pipe, ir.Receive)
        programs = [p for p in self.scope.launch.programs if set(receives) & set(walk.statements(p.body))]
        several = len(programs) > 1 or any(self._on(pipe, ir.Receive, self.before[s]) for s in receives)
        return self._colours(receives) if several else _Colours()

    def _entries(self, s: End) -> _Colours:
        if s not in self.before[s] or self.scope.is_fixed(_peers(s)):
            return _Colours()
        return (self.receivers if isinstance(s, ir.Send) else self.senders)[s.pipe]

    def _has_one_audience(self, pipe: ir.Pipe) -> bool:
        """Whether each sender always sends to the same cores, and so need only count them."""
        audiences = {self.scope.resolved(_peers(s)) for s in self._on(pipe, ir.Send)}
        return len(audiences) == 1 and self.scope.is_fixed(tuple(audiences))

    # When things happen.

    def body(self, body: ir.Body) -> ir.Body:
        return tuple(new for s in body for new in self._statement(s)) if self.ends else body

    def _statement(self, s: ir.Stmt) -> Code:
        unfinished = [end for end in self.ends if end in self.before[s]]
        sends: list[End] = [end for end in unfinished if isinstance(end, ir.Send)]
        match s:
            case ir.Send():
                code = self._start_send(s, self._on(s.pipe, ir.Send, sends))
                return _at(code if s.transfer else code + self._finish([s], sends), s)
            case ir.Receive():
                code = self._start_receive(s, self._on(s.pipe, ir.Receive, unfinished), sends)
                return _at(code if s.transfer else code + self._finish([s], sends), s)
            case ir.Await():
                return [*self._finish([end for end in unfinished if end.transfer is s.transfer], sends), s]
            case ir.Wait() | ir.SemaphoreWait():
                return [*self._finish(sends, sends), s]
        return [s if isinstance(s, ir.Map) else walk.with_bodies(s, self.body)]

    def _finish(self, due: Sequence[End], sends: Sequence[End]) -> Code:
        """Those that are due, after the sends that are ahead of them."""
        receives = [s for s in due if isinstance(s, ir.Receive)]

        def is_ahead(send: End) -> bool:
            return any(send.pipe is s.pipe and self.ends.index(send) < self.ends.index(s) for s in due)

        first = [
            s for s in self.ends if isinstance(s, ir.Send) and (s in due or (s in sends and (receives or is_ahead(s))))
        ]
        code = [x for s in first for x in self.started[s].finish(self._deliver)]
        return code + [x for s in receives for x in self.started[s].finish(self._collect)]

    def _start_send(self, s: ir.Send, others: Sequence[End]) -> Code:
        """Sends are finished in the order of the source, so one that this would overtake is finished now."""
        own, later = self.started[s], [x for x in others if self.ends.index(x) >= self.ends.index(s)]
        clashes = [self.started[x].clashes(s.cores) for x in later]
        if s in others:
            clashes += [ex.all_of(flag, ex.eq(own.colours.of(s.cores), n)) for n, flag in enumerate(own.flags)]
        return _when(_has_cores(s.cores), _when(_any_of(clashes), self._finish(others, others)) + own.note())

    def _start_receive(self, s: ir.Receive, others: Sequence[End], sends: Sequence[End]) -> Code:
        """A sender has one mailbox here, so its last block must be out of it."""
        code: Code = []
        for other in others:
            if (clash := self.started[other].clashes(s.sender)) != ex.FALSE:
                code += _when(
                    clash,
                    self._first_sends(sends) + self.started[other].finish(self._collect, partial(_overlap, s.sender)),
                )
        colours = _Colours() if self._has_one_audience(s.pipe) else self.receivers[s.pipe]
        offer = colours.select(_HERE, lambda n: [ir.Signal(self._ready(s.pipe, n), "add", ex.ONE, s.sender)])
        return code + offer + self.started[s].note()

    def _first_sends(self, sends: Sequence[End]) -> Code:
        """Finish the sends that are not behind another, whose receiver may be held up just as this core is."""

        def is_first(n: int, cores: ir.Cores) -> ir.Expr:
            return ex.op("not", _any_of(self.started[s].clashes(cores) for s in sends[:n] if s.pipe is sends[n].pipe))

        latest_first = reversed(range(len(sends)))
        return [x for n in latest_first for x in self.started[sends[n]].finish(self._deliver, partial(is_first, n))]

    # What happens.

    def _ready(self, pipe: ir.Pipe, colour: int) -> ir.Semaphore:
        return self.scope.semaphore(f"{pipe.name}_ready", colour)

    def _sent(self, pipe: ir.Pipe, colour: int) -> ir.Semaphore:
        return self.scope.semaphore(f"{pipe.name}_sent", colour)

    def _mailbox(self, pipe: ir.Pipe, like: ir.Region, sender: ir.Cores) -> tuple[ir.Stmt, ir.Region]:
        """A sender's part of a slot that stays reserved, and the statement that binds it."""
        key, colours = (pipe, like.dtype, like.shape), self.senders[pipe]
        if key not in self.mailboxes:
            shape = (colours.size, *like.shape)
            self.mailboxes[key] = ir.Ring(self.scope.name(pipe.name), like.dtype, shape, 1, span=pipe.span)
        slot = ir.Slot(self.scope.name("mailbox"), self.mailboxes[key])
        origin, axes = (colours.of(sender), *[ex.ZERO] * len(like.shape)), tuple(range(1, len(like.shape) + 1))
        return ir.Rebind(slot, ex.ZERO), ir.Region(slot, origin, like.shape, axes)

    def _deliver(self, pipe: ir.Pipe, src: ir.Region, cores: ir.Cores) -> Code:
        if self._has_one_audience(pipe):
            gather = _take(self._ready(pipe, 0), ex.mul(cores.rows, cores.columns))
        else:
            row, column = self.scope.variable("row"), self.scope.variable("column")
            gather = self.receivers[pipe].select(ir.Cores(row, column), lambda n: _take(self._ready(pipe, n)))
            for var, first, size in ((column, cores.column, cores.columns), (row, cores.row, cores.rows)):
                gather = [ir.For(var, first, ex.add(first, size), ex.ONE, tuple(gather))]
        bind, mailbox = self._mailbox(pipe, src, _HERE)
        tell = self.senders[pipe].select(_HERE, lambda n: [ir.Signal(self._sent(pipe, n), "set", ex.ONE, cores)])
        return [*gather, bind, ir.Copy(src, mailbox, cores=cores), *tell]

    def _collect(self, pipe: ir.Pipe, dst: ir.Region, sender: ir.Cores) -> Code:
        bind, mailbox = self._mailbox(pipe, dst, sender)
        return [*self.senders[pipe].select(sender, lambda n: _take(self._sent(pipe, n))), bind, ir.Copy(mailbox, dst)]

    def with_mailboxes(self, program: ir.Program) -> ir.Program:
        """The first program that receives through a pipe reserves its mailboxes."""

        def owner(pipe: ir.Pipe) -> str | None:
            receives = set(self._on(pipe, ir.Receive))
            return next((p.name for p in self.scope.launch.programs if receives & set(walk.statements(p.body))), None)

        rings = [ring for (pipe, _, _), ring in self.mailboxes.items() if owner(pipe) == program.name]
        reserves = (ir.Reserve(ir.Slot(self.scope.name("mailbox"), ring), span=ring.span) for ring in rings)
        return replace(program, body=(*reserves, *program.body))
