"""Provenance: which load each block of a relay's rings first came from, as a formula at the block's Reserve.

The relay's own statements are stepped, on all cores and without data, while each block carries a label: its load, and
the values of the variables in that load's source. A formula is then fitted to each variable. One order of the steps
stands for all, as it does in a kernel without races.

If one iteration of the loops around the relay leaves it as it found it, and their counters steer nothing, every
iteration is like the first. Only that is stepped, so neither the time taken nor the result depends on those loops'
lengths, which may come at launch.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import takewhile
from typing import TypeAlias

import numpy as np

from corelane.codegen.cuda.fitting import fit
from corelane.codegen.cuda.relays import Relay
from corelane.codegen.cuda.transfers import Move
from corelane.dataflow import ir, stepping
from corelane.dataflow.analysis.definitions import Definitions, mutable_variables
from corelane.dataflow.analysis.dependence import controls
from corelane.dataflow.analysis.rings import RingStep
from corelane.dataflow.analysis.slices import control_slice
from corelane.dataflow.errors import Error
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir import walk
from corelane.dataflow.ir.sharding import HERE
from corelane.dataflow.stepping.events import BoxAccess, Core, Event, Incomplete, Point
from corelane.dataflow.stepping.machine import Machine, threads_of

_BUDGET = 2_000_000  # events
_ENDLESS = 1 << 40  # slots, so that no consumer need be stepped
Block: TypeAlias = tuple[object, Core, int]  # a ring or buffer, its core, and for a ring the block's number
Label: TypeAlias = tuple[Move, Point]


class Unknown(Exception):
    """Why a relay's blocks cannot be traced to their loads."""


def loads_at_reserves(
    kernel: ir.Kernel, launch: ir.Launch, relay: Relay, constant: set[ir.Tensor]
) -> dict[ir.Reserve, ir.Copy]:
    """For each Reserve of a ring that is used, a load that gives its block what the relay would."""
    *shorter, whole = _repeated_loops(launch, relay)
    for loops in shorter:
        try:
            return _Tracer(kernel, launch, relay, constant, loops).loads()
        except Unknown:
            continue
    return _Tracer(kernel, launch, relay, constant, whole).loads()


def _is_stepped(relay: Relay, program: ir.Program, statement: ir.Stmt) -> bool:
    if not isinstance(statement, RingStep) or not relay.steps(statement):
        return relay.steps(statement) or statement in relay.moves or statement in relay.fills
    # A consumer matters only if it passes its blocks on.
    own, ring = list(walk.statements(program.body)), walk.ring_of(statement)
    handles = (s for s in own if isinstance(s, ir.Reserve) or s in relay.moves)
    return not isinstance(statement, ir.Pop) and any(
        slot.ring is ring for s in handles for slot in walk.find(s, ir.Slot)
    )


def _repeated_loops(launch: ir.Launch, relay: Relay) -> Iterator[Sequence[ir.For]]:
    """Nests that hold the whole relay and are as long on every core, the deepest first, and last of all none."""
    found = [(p, path) for p in launch.programs for s, path in walk.nested(p.body) if _is_stepped(relay, p, s)]
    definitions, nest = Definitions(found[0][0].body), list[ir.For]()
    for around in takewhile(lambda level: len(set(level)) == 1, zip(*(path for _, path in found), strict=False)):
        loop = around[0][0]
        bounds = definitions.expanded(controls(loop))
        outer = {each.var for each in nest}
        if not isinstance(loop, ir.For) or walk.find(bounds, ir.CoreIndex):
            break
        if not definitions.depends_only_on(bounds, outer):
            break
        nest.append(loop)
    return (nest[:depth] for depth in reversed(range(len(nest) + 1)))


class _Tracer:
    def __init__(
        self, kernel: ir.Kernel, launch: ir.Launch, relay: Relay, constant: set[ir.Tensor], once: Sequence[ir.For]
    ) -> None:
        """The loops of `once` are stepped for one iteration."""
        self.kernel, self.launch, self.relay, self.constant, self.once = kernel, launch, relay, constant, once
        self.probes: dict[ir.Transfer | None, ir.Reserve | Move] = {}
        self.variables: dict[ir.Stmt, list[ir.Expr]] = {}  # those whose values a statement's probe records
        self.sources: dict[Move, ir.Region] = {}  # in terms of those
        self.labels: dict[Block, Label | None] = {}
        self.held: dict[Block, tuple[ir.Reserve, Point]] = {}
        self.samples: dict[ir.Reserve, list[tuple[Point, Label]]] = defaultdict(list)
        self.sent: dict[Event, Label | None] = {}

    def loads(self) -> dict[ir.Reserve, ir.Copy]:
        programs = [replace(p, body=body) for p in self.launch.programs if (body := self._sliced(p))]
        rings = {ring: replace(ring, depth=_ENDLESS) for ring in self.launch.rings}
        slots = {slot: replace(slot, ring=rings[slot.ring]) for p in programs for slot in walk.find(p.body, ir.Slot)}
        endless = tuple(replace(p, body=walk.substitute(p.body, {**rings, **slots})) for p in programs)
        self._step(replace(self.launch, programs=endless))
        return {s: self._load(s, rows) for s, rows in self.samples.items() if s.slot.ring in self.relay.used}

    # The program that is stepped.

    def _sliced(self, program: ir.Program) -> ir.Body:
        definitions, wanted = Definitions(program.body), set[ir.Stmt]()

        def probed(body: ir.Body, counters: list[ir.Expr]) -> ir.Body:
            result: list[ir.Stmt] = []
            for s in body:
                if isinstance(s, ir.For) and s in self.once:
                    zero, one = (ex.const(n, s.var.dtype) for n in (0, 1))
                    result.append(
                        ir.For(ir.Var(f".{s.var.name}", s.var.dtype), zero, one, one, probed(s.body, counters))
                    )
                elif walk.bodies(s):
                    inner = counters + _iteration(s)
                    result.append(walk.with_bodies(s, lambda part, inner=inner: probed(part, inner)))  # type: ignore[misc]
                elif not _is_stepped(self.relay, program, s):
                    result.append(s)
                else:
                    own: list[ir.Stmt] = [s]
                    if isinstance(s, ir.Reserve):
                        own.append(self._probe(s, s.slot, counters))
                    elif isinstance(s, Move) and s in self.relay.fills:
                        own = [self._probe(s, s.dst.memory, self._leaves(s, definitions))]
                    wanted.update(own)
                    result += own
            return tuple(result)

        body = control_slice(probed(program.body, list(HERE)), wanted.__contains__)
        read = {var for s in walk.statements(body) for var in walk.variables_read(s)}
        if given := read.intersection(self.kernel.scalars):
            raise Unknown(f"`{min(var.name for var in given)}`, which comes at launch, steers them")
        if self.once and (read & {loop.var for loop in self.once} or _carries_state(body)):
            raise Unknown("their iterations differ")
        return body

    def _leaves(self, load: Move, definitions: Definitions) -> list[ir.Expr]:
        """What a load's source depends on, but for what is the same at every Reserve that it can reach."""

        def expanded(node: walk.T) -> walk.T:
            return walk.rewrite(definitions.expanded(node), looked_up)

        def looked_up(var: object) -> ir.Expr | None:
            value = definitions.values.get(var) if isinstance(var, ir.Var) else None
            if value is None or not definitions.is_small(value) or walk.variables(value) & definitions.mutable:
                return None
            return expanded(value) if walk.find(value, ir.Load) and is_constant(value) else None

        def is_constant(node: object) -> bool:
            loads = walk.find(node, ir.Load)
            return not walk.find(node, ir.SlotNumber) and all(each.memory in self.constant for each in loads)

        source = self.sources[load] = expanded(load.src)
        same = {loop.var for loop in self.once} | {var for var in self.kernel.scalars if not definitions.counts[var]}
        leaves = [leaf for leaf in walk.find(source.origin, (ir.Var, ir.CoreIndex)) if leaf not in same]
        if not is_constant(source.origin) or not all(leaf.dtype.is_integer for leaf in leaves):
            raise Unknown(f"the source of the load at line {load.span.line} depends on more than indices")
        return leaves

    def _probe(self, statement: ir.Reserve | Move, memory: ir.Memory, variables: list[ir.Expr]) -> ir.Copy:
        """A copy whose event shows the variables' values, as the corner of its source."""
        assert not isinstance(memory, ir.Tensor)
        ones = (ex.ONE,) * len(variables)
        corner = ir.Region(ir.Tensor("probe", memory.dtype, ones, ones), tuple(map(ex.index, variables)), (), ())
        self.probes[handle := ir.Transfer("probe")], self.variables[statement] = statement, variables
        return ir.Copy(corner, ex.whole(memory), handle)

    # Stepping.

    def _step(self, launch: ir.Launch) -> None:
        threads = threads_of(launch)
        machine = Machine(launch, threads, stepping.streams(self.kernel, threads, {}), _BUDGET)
        handlers = {"copy": self._copy, "send": self._meet, "receive": self._meet, "push": self._push}
        try:
            for event in machine.run():
                if event.kind in handlers:
                    handlers[event.kind](event)
        except (Error, Incomplete) as error:
            raise Unknown(f"they cannot be followed: {str(error).splitlines()[0]}") from None
        if machine.blocked() or self.held or any(machine.pipes.values()):
            raise Unknown("they do not all arrive")
        rings = [(ring, state) for (ring, _), state in machine.rings.items()]
        level = len({(ring, state.pushed) for ring, state in rings}) == len({ring for ring, _ in rings})
        drained = all(state.waited in (0, state.pushed) for _, state in rings)
        rested = all(counter.value == semaphore.initial for (semaphore, _), counter in machine.counters.items())
        if self.once and not (level and drained and rested):
            raise Unknown("their iterations differ")

    def _copy(self, event: Event) -> None:
        source, target = event.accesses
        block, probed = _block(target, event.core), self.probes.get(event.statement.transfer)
        if probed is not None and not source.exact:
            raise Unknown(f"line {probed.span.line} depends on data")
        if isinstance(probed, ir.Reserve):
            self.held[block] = probed, source.origin
            return
        label = (probed, source.origin) if probed else self.labels.get(_block(source, event.core))
        for core in event.cores.members() if event.cores else [event.core]:
            self._write(_block(target, core), label)

    def _meet(self, event: Event) -> None:
        if event.kind == "send":
            self.sent[event] = self.labels.get(_block(event.accesses[0], event.core))
        for partner in event.partners:
            send, receive = (event, partner) if event.kind == "send" else (partner, event)
            self._write(_block(receive.accesses[0], receive.core), self.sent[send])

    def _write(self, block: Block, label: Label | None) -> None:
        if block[2] >= 0 and (block not in self.held or self.labels.get(block, label) != label):
            raise Unknown(f"a block of `{block[0]}` is written twice, or while it is not reserved")
        self.labels[block] = label

    def _push(self, event: Event) -> None:
        block = event.statement.ring.name, event.core, event.value
        reserve, point = self.held.pop(block)
        if (label := self.labels.get(block)) is None:
            raise Unknown(f"a block of `{block[0]}` comes from no load")
        self.samples[reserve].append((point, label))

    # The result.

    def _load(self, reserve: ir.Reserve, samples: list[tuple[Point, Label]]) -> ir.Copy:
        name, (load, *others) = reserve.slot.ring.name, {load for _, (load, _) in samples}
        if others:
            raise Unknown(f"the blocks of `{name}` come from several loads")
        points = np.array([point for point, _ in samples], np.int64)
        values = np.array([values for _, (_, values) in samples], np.int64)
        formulas = {}
        for leaf, column in zip(self.variables[load], values.T, strict=True):
            if (formula := fit(self.variables[reserve], points, column)) is None:
                raise Unknown(f"no formula gives the sources of the blocks of `{name}`")
            formulas[leaf] = ex.cast(formula, leaf.dtype)
        source = ex.squeezed(walk.substitute(self.sources[load], formulas))
        return ir.Copy(source, ex.squeezed(ex.whole(reserve.slot)), pad=load.pad, span=load.span)


def _block(access: BoxAccess, core: Core) -> Block:
    return walk.storage(access.memory).name, core, access.block


def _iteration(statement: ir.Stmt) -> list[ir.Expr]:
    """The number of a loop's iteration."""
    if not isinstance(statement, ir.For):
        return []
    return [ex.floordiv(ex.sub(statement.var, statement.start), statement.step)]


def _carries_state(body: ir.Body) -> bool:
    """Whether an iteration can tell which it is without the loop's counter."""
    steering = [s for s in walk.statements(body) if not isinstance(s, ir.Rebind)]
    numbers = [s.number for s in walk.statements(body) if isinstance(s, ir.Rebind)]
    return (
        bool(mutable_variables(body))
        or not all(isinstance(number, ir.SlotNumber) for number in numbers)
        or any(isinstance(s, ir.Break | ir.Continue) or walk.find(s, ir.SlotNumber, nested=False) for s in steering)
    )
