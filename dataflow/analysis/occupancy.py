"""Which cores use each ring and buffer, by conditional constant propagation from each core's coordinates.

    if core.column == 0:        `first` lies in column 0
      s = reserve first    ->   `second` lies on core (0, 1), which is written to
      copy s -> t on (0, 1)     so the two may have one address

A condition that the coordinates do not settle counts both ways, so a core may be charged too much and never too little.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import fields, is_dataclass
from itertools import chain, product
from operator import itemgetter
from typing import TypeAlias

from corelane.dataflow import ir
from corelane.dataflow.analysis.dependence import controls
from corelane.dataflow.analysis.facts import Facts
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir import walk
from corelane.dataflow.ir.sharding import HERE, Core, ShardRing

Storage: TypeAlias = ir.Ring | ir.Buffer
Holders: TypeAlias = Mapping[Storage, frozenset[Core]]
Reach: TypeAlias = dict[Core, list[range]]  # the cores that may send, and the rows and columns that each may send to
_Constants: TypeAlias = Mapping[ir.Expr, ir.Expr]
_State: TypeAlias = dict[Core, _Constants]  # the cores that may be at one place, and what is known on each
_Sending: TypeAlias = ir.Copy | ir.Signal | ir.Send
_IR = ir.Statement | ir.Expr | ir.Named | ir.Region | ir.Cores


def storages(launch: ir.Launch) -> list[Storage]:
    """Its rings, and then its programs' buffers."""
    found = dict.fromkeys([*launch.rings, *_named(tuple(walk.launch_statements(launch)))])
    return [storage for storage in found if not isinstance(storage, ShardRing)]


def holders(kernel: ir.Kernel, launch: ir.Launch) -> Holders:
    """The cores on which each of `storages` needs memory: those that use it, and those that are written to."""
    found = defaultdict[Storage, set[Core]](set)
    for program in launch.programs:
        facts = Facts.throughout(kernel, launch.grid, program.body)
        _Propagation(launch.grid, program.body, facts, found).body(program.body, _everywhere(launch))
    return {storage: frozenset(found[storage]) for storage in storages(launch)}


def reaches(
    kernel: ir.Kernel, launch: ir.Launch, program: ir.Program, statements: Sequence[ir.Stmt]
) -> dict[ir.Stmt, Reach]:
    """For some of a program's statements that name `cores`."""
    facts = Facts.throughout(kernel, launch.grid, program.body)
    propagation = _Reaching(launch.grid, program.body, facts, defaultdict(set))
    propagation.reaches = {s: {} for s in statements}
    propagation.body(program.body, _everywhere(launch))
    return propagation.reaches


def _everywhere(launch: ir.Launch) -> _State:
    cores = product(*map(range, launch.grid))
    return {(row, column): {HERE[0]: ex.index(row), HERE[1]: ex.index(column)} for row, column in cores}


def fullest(sizes: Mapping[Storage, int], held: Holders) -> tuple[Core, list[Storage]]:
    """The first of the cores that hold the most bytes, and what it holds."""
    totals = defaultdict[Core, int](int)
    for storage, size in sizes.items():
        for core in held[storage]:
            totals[core] += size
    core = min(totals, key=lambda core: (-totals[core], core), default=(0, 0))
    return core, [storage for storage in sizes if core in held[storage]]


class Overlay:
    """An offset for each ring and buffer, the same on every core. Two overlap only if no core holds both.

    It is first fit. The most widely held go first, so that they do not split the room that the rest could share.
    """

    def __init__(self, sizes: Mapping[Storage, int], held: Holders) -> None:
        self.offsets: dict[Storage, int] = {}
        for storage in sorted(sizes, key=lambda storage: (-len(held[storage]), -sizes[storage])):
            start = 0
            for other, offset in sorted(self.offsets.items(), key=itemgetter(1)):
                if start + sizes[storage] > offset and not held[storage].isdisjoint(held[other]):
                    start = max(start, offset + sizes[other])
            self.offsets[storage] = start
        self.nbytes = max((self.offsets[storage] + sizes[storage] for storage in sizes if held[storage]), default=0)


def _named(node: object) -> Iterator[Storage]:
    """The memories in a node, without its bodies. A back end's statements may keep them in values of their own."""
    if isinstance(node, tuple):
        yield from chain.from_iterable(map(_named, node))
    elif isinstance(node, ir.TargetStatement) or (is_dataclass(node) and not isinstance(node, _IR)):
        yield from _named(tuple(getattr(node, field.name) for field in fields(node)))
    else:
        yield from map(walk.storage, walk.find(node, (ir.Buffer, ir.Slot), nested=False))


def _met(*states: _State) -> _State:
    """Where paths join, a core keeps the constants that they agree on."""
    result: _State = {}
    for state in states:
        for core, known in state.items():
            other = result.setdefault(core, known)
            if other is not known:
                result[core] = {name: value for name, value in known.items() if other.get(name) == value}
    return result


def _steering(body: ir.Body) -> set[ir.Var]:
    """The variables on which control flow, or the receivers of a statement, may depend."""
    statements = list(walk.statements(body))
    found = walk.variables([s.cores if isinstance(s, _Sending) else controls(s) for s in statements])
    sources = defaultdict[ir.Var, set[ir.Var]](set)
    for s in statements:
        if isinstance(s, ir.Assign):
            sources[s.var] |= walk.variables(s.value)
    pending = list(found)
    while pending:
        new = sources[pending.pop()] - found
        found |= new
        pending += new
    return found


class _Propagation:
    def __init__(self, grid: tuple[int, int], body: ir.Body, facts: Facts, found: dict[Storage, set[Core]]) -> None:
        self.grid, self.facts, self.found, self.steering = grid, facts, found, _steering(body)
        self.breaks: list[_State] = []
        self.continues: list[_State] = []

    def values(self, node: ir.Expr, state: _State) -> Iterator[tuple[ir.Expr, _State]]:
        """What is left of an expression on each group of cores that know the same of it."""
        leaves, groups = walk.find(node, (ir.Var, ir.CoreIndex)), defaultdict[tuple[object, ...], _State](dict)
        for core, known in state.items():
            groups[tuple(map(known.get, leaves))][core] = known
        for group in groups.values():
            yield walk.substitute(node, next(iter(group.values()))), group

    def truth(self, condition: ir.Expr) -> bool | None:
        match condition:
            case ir.Const():
                return bool(condition.value)
            case _ if walk.tree_size(condition) > walk.LARGEST_TREE:
                return None
            case ir.Op("not", (a,)):
                return None if (inner := self.truth(a)) is None else not inner
            case ir.Op("and", (a, b)):
                return self.truth(ir.Where(a, b, ex.FALSE, a.dtype))
            case ir.Op("or", (a, b)):
                return self.truth(ir.Where(a, ex.TRUE, b, a.dtype))
            case ir.Where(test, a, b):
                taken = self.truth(test)
                sides = set(map(self.truth, (a, b) if taken is None else (a if taken else b,)))
                return sides.pop() if len(sides) == 1 else None
            case ir.Op("lt" | "le" | "eq" | "ne" as name, (a, b)) if a.dtype.is_integer:
                (a_low, a_high), (b_low, b_high) = self.facts.interval(a), self.facts.interval(b)
                if name in ("eq", "ne"):
                    return name == "ne" if a_high < b_low or b_high < a_low else None
                strictly = name == "lt"
                return True if a_high + strictly <= b_low else False if a_low + strictly > b_high else None
        return None

    def split(self, condition: ir.Expr, state: _State) -> tuple[_State, _State]:
        """The cores on which a condition may hold, and those on which it may not."""
        sides: tuple[_State, _State] = {}, {}
        for value, group in self.values(condition, state):
            truth = self.truth(value)
            for side, excluded in zip(sides, (False, True), strict=True):
                side.update({} if truth is excluded else group)
        return sides

    def body(self, body: ir.Body, state: _State) -> _State:
        for s in body:
            if state:
                self.note(s, state)
                state = self.after(s, state)
        return state

    def note(self, s: ir.Stmt, state: _State) -> None:
        named: object = s
        if isinstance(s, ir.Rebind):  # a handle may name a place on other cores alone
            named = s.number
        elif isinstance(s, ir.Copy) and s.cores is not None:
            named = s.src, s.dst.origin, s.cores
            for storage in _named(s.dst.memory):
                self.found[storage].update(self.receivers(s.cores, state))
        for storage in _named(named):
            self.found[storage].update(state)

    def receivers(self, cores: ir.Cores, state: _State) -> Iterator[Core]:
        for rows, columns in set(map(tuple, self.reach(cores, state).values())):
            yield from product(rows, columns)

    def reach(self, cores: ir.Cores, state: _State) -> Reach:
        stretches: Reach = defaultdict(list)
        for start, count, size in zip((cores.row, cores.column), (cores.rows, cores.columns), self.grid, strict=True):
            lengths = {core: self.facts.interval(n)[1] for n, group in self.values(count, state) for core in group}
            for first, group in self.values(start, state):
                low, high = self.facts.interval(first)
                for core in group:
                    stretches[core].append(range(max(low, 0), min(high + lengths[core], size) * (lengths[core] > 0)))
        return {core: box for core, box in stretches.items() if all(box)}

    def after(self, s: ir.Stmt, state: _State) -> _State:
        match s:
            case ir.If():
                then, otherwise = self.split(s.condition, state)
                return _met(self.body(s.then, then), self.body(s.otherwise, otherwise))
            case ir.For() | ir.While() | ir.Map():
                return self.loop(s, state)
            case ir.Break() | ir.Continue():
                (self.breaks if isinstance(s, ir.Break) else self.continues).append(state)
                return {}
            case ir.Assign() if s.var in self.steering:
                result = self.forgetting(s, state)
                for value, group in self.values(s.value, state):
                    if isinstance(value, ir.Const):
                        result.update({core: {**known, s.var: value} for core, known in group.items()})
                return result
        return self.forgetting(s, state)

    def forgetting(self, s: ir.Stmt, state: _State) -> _State:
        gone = self.steering.intersection(walk.defined(s))
        if not gone:
            return state
        return {core: {name: x for name, x in known.items() if name not in gone} for core, known in state.items()}

    def loop(self, s: ir.For | ir.While | ir.Map, state: _State) -> _State:
        outer, head, skipping = (self.breaks, self.continues), state, dict[Core, _Constants]()
        if isinstance(s, ir.For):
            falling = (ex.constant(s.step) or 1) < 0
            head, skipping = self.split(ex.lt(s.stop, s.start) if falling else ex.lt(s.start, s.stop), state)
        head = self.forgetting(s, head)
        while True:
            self.breaks, self.continues = [], []
            entering, leaving = self.split(s.condition, head) if isinstance(s, ir.While) else (head, head)
            again = _met(self.body(s.body, entering), *self.continues)
            if (widened := _met(head, again)) == head:
                break
            head = widened
        result = _met(skipping, leaving, *self.breaks)
        self.breaks, self.continues = outer
        return result


class _Reaching(_Propagation):
    reaches: dict[ir.Stmt, Reach]

    def note(self, s: ir.Stmt, state: _State) -> None:
        if s in self.reaches and isinstance(s, _Sending) and s.cores is not None:
            found = self.reaches[s]
            for core, box in self.reach(s.cores, state).items():
                pairs = zip(box, found.get(core, box), strict=True)
                found[core] = [range(min(a.start, b.start), max(a.stop, b.stop)) for a, b in pairs]
