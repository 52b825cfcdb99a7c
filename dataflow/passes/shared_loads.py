"""Shared loads lowered to a protocol: one read, a multicast, and semaphores.

Every semaphore here is reset by its waiter before the reply that lets it be raised again. Nothing else depends on when
a remote signal to one of them lands, so a target need not wait for that. A remote `set` is always to 1.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import count
from typing import TypeAlias

from corelane.dataflow import ir
from corelane.dataflow.analysis.definitions import Definitions
from corelane.dataflow.analysis.dependence import Dependence, controls
from corelane.dataflow.ir import affine, walk
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir.sharding import HERE
from corelane.dataflow.passes.manager import PassContext

Code: TypeAlias = list[ir.Stmt]


def expand_shared_loads(kernel: ir.Kernel, context: PassContext) -> ir.Kernel:
    """The kernel without shared loads. The report gets a line for each one that every core has to read for itself."""
    numbers, launches = count(), []
    for launch in kernel.launches:
        if any(isinstance(s, ir.SharedLoad) for s in walk.launch_statements(launch)):
            launch = replace(launch, programs=tuple(_with_own_variables(p, numbers) for p in launch.programs))
            loads = _SharedLoads(launch, numbers, context.notes)
            programs = tuple(replace(p, body=loads.body(p.body, p)) for p in launch.programs)
            launch = replace(launch, programs=programs, semaphores=(*launch.semaphores, *loads.semaphores.values()))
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


def _gap(start: ir.Expr, stop: ir.Expr) -> ir.Expr:
    return affine.collected(ex.sub(stop, start))


def _overlap(a: ir.Cores, b: ir.Cores) -> ir.Expr:
    ends = [((x.row, x.rows), y.row) for x, y in ((a, b), (b, a))]
    ends += [((x.column, x.columns), y.column) for x, y in ((a, b), (b, a))]
    return ex.all_of(*(ex.lt(0, _gap(other, ex.add(*stretch))) for stretch, other in ends))


def _at(statements: Sequence[ir.Stmt], origin: ir.Stmt) -> Code:
    """New statements, placed at the line that they stand for unless they have one."""
    placed = (walk.with_bodies(s, lambda body: tuple(_at(body, origin))) for s in statements)
    return [s if s.span.line else replace(s, span=origin.span) for s in placed]


class _SharedLoads:
    """The others tell the sender that their slots are free; it multicasts, and says so."""

    def __init__(self, launch: ir.Launch, numbers: Iterator[int], notes: list[str]) -> None:
        self._numbers, self.notes = numbers, notes
        self.statements = list(walk.launch_statements(launch))
        self.semaphores: dict[str, ir.Semaphore] = {}
        self.definitions = Definitions(tuple(s for program in launch.programs for s in program.body))

    def name(self, stem: str) -> str:
        return f"{stem}__{next(self._numbers)}"

    def semaphore(self, stem: str) -> ir.Semaphore:
        if stem not in self.semaphores:
            self.semaphores[stem] = ir.Semaphore(self.name(stem))
        return self.semaphores[stem]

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
            harmless = isinstance(s, ir.Check) or (isinstance(s, ir.Assign) and self.definitions.is_single(s.var))
            if not harmless:
                finish()
            result.append(walk.with_bodies(s, lambda inner: self.body(inner, program)))
        finish()
        return tuple(result)

    def _stages(self, s: ir.SharedLoad, program: ir.Program) -> tuple[Code, Code, Code, Code]:
        """What starts it, the two things that the sender does next, and what the others do last."""
        group, transfer = s.group, ir.Transfer(self.name("load"))
        read, arrived = ir.Copy(s.src, s.dst, transfer, s.pad), ir.Await(transfer)
        others = ex.sub(ex.mul(group.rows, group.columns), 1)
        if others == ex.ZERO:
            return [read], [], [], [arrived]
        if not self._slots_agree(_ring(s), program):
            self.notes.append(f"line {s.span.line}: each core reads for itself, since their slots may not lie alike")
            return [read], [], [], [arrived]
        sender = s.sender or ir.Cores(group.row, group.column)
        ready, sent = (self.semaphore(f"{_ring(s).name}_{word}") for word in ("ready", "sent"))
        parts = [(_has_cores(part), part) for part in around(sender, group)]
        multicast = [x for anyone, part in parts for x in _when(anyone, [ir.Copy(s.dst, s.dst, transfer, cores=part)])]
        send = [*_take(ready, others), arrived, *multicast]
        tell = [x for anyone, part in parts for x in _when(anyone, [ir.Signal(sent, "set", ex.ONE, part)])]
        sending, announce = _overlap(sender, ir.Cores(*HERE)), ir.Signal(ready, "add", ex.ONE, sender)
        start, finish = _when(sending, [read], [announce]), _when(ex.op("not", sending), _take(sent))
        return start, _when(sending, send), _when(sending, [ir.Await(transfer), *tell]), finish

    def _slots_agree(self, ring: ir.Ring, program: ir.Program) -> bool:
        """Whether a ring's group never changes, and has each block at one place in it, as a multicast needs."""
        own = set(walk.statements(program.body))
        loads = [s for s in self.statements if isinstance(s, ir.SharedLoad) and _ring(s) is ring]
        reserves = [s for s in self.statements if isinstance(s, ir.Reserve) and s.slot.ring is ring]
        slots, alike = {s.dst.memory for s in loads}, _alike_on_all_cores(program.body)

        def bodies(body: ir.Body, together: bool) -> Iterator[tuple[ir.Body, bool]]:
            yield body, together
            for s in body:
                for inner in walk.bodies(s):
                    yield from bodies(inner, together and alike(controls(s)))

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
            and len({self.definitions.expanded(s.group) for s in loads}) == 1
            and all(self.definitions.depends_only_on(s.group, set()) and alike(s.dst.origin) for s in loads)
            and (called_together or len({s.dst.origin for s in loads}) == 1)
            and not any(isinstance(s, ir.Rebind) and s.slot in slots for s in own)
        )


def _ring(s: ir.SharedLoad) -> ir.Ring:
    assert isinstance(s.dst.memory, ir.Slot)
    return s.dst.memory.ring


def around(core: ir.Cores, group: ir.Cores) -> list[ir.Cores]:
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


def _alike_on_all_cores(body: ir.Body) -> Callable[[Iterable[ir.Expr]], bool]:
    """A test of whether expressions have the same values, in the same order, on every core."""
    numbered = (s for s in walk.statements(body) if walk.find(s, ir.SlotNumber, nested=False))
    differing = Dependence(body, [*HERE, *walk.assigned(numbered)])
    return lambda nodes: not any(differing.on_data(node) or walk.find(node, ir.SlotNumber) for node in nodes)
