"""A program as a flat list of instructions, with only the values that bear on a proof, and where each is live."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

from corelane.dataflow import ir
from corelane.dataflow.analysis.definitions import mutable_variables
from corelane.dataflow.analysis.dependence import controls
from corelane.dataflow.analysis.effects import synchronises
from corelane.dataflow.ir import walk
from corelane.dataflow.ir.walk import Mode

Storage: TypeAlias = ir.Tensor | ir.Buffer | ir.Ring
End: TypeAlias = tuple[ir.Ring | ir.Pipe | ir.Semaphore, bool]  # and whether it is the one that gives
Kind: TypeAlias = Literal["quiet", "step", "await", "branch", "jump", "enter", "test", "next", "leave"]
_NESTS = ir.If | ir.For | ir.While


def accesses(s: ir.Stmt) -> Iterator[tuple[ir.Region, Mode]]:
    """What the statement itself touches, reads first. An element is a region with no dimensions."""
    for load in walk.find(s, ir.Load, nested=False):
        yield ir.Region(load.memory, load.indices, (), ()), "read"
    yield from walk.regions(s)
    if isinstance(s, ir.Store | ir.Atomic):
        yield ir.Region(s.memory, s.indices, (), ()), "write" if isinstance(s, ir.Store) else "atomic"


class Relevance:
    """A backward slice through all of a launch's programs, and the rings and pipes between them."""

    def __init__(self, launch: ir.Launch, tensors: Collection[ir.Tensor]) -> None:
        """The accesses to `tensors` are to be compared."""
        everything = list(walk.launch_statements(launch))
        transfers = [s for s in everything if synchronises(s)]
        self.remote = {walk.storage(s.dst.memory) for s in transfers if isinstance(s, ir.Copy) and s.cores}
        self.numbered = self.remote | {s.slot.ring for s in transfers if isinstance(s, ir.Rebind)}
        self.numbered |= {number.slot.ring for number in walk.find(everything, ir.SlotNumber)}
        ends = [
            region
            for s in transfers
            for region, _ in walk.regions(s)
            if isinstance(s, ir.Send | ir.Receive) or not isinstance(region.memory, ir.Tensor)
        ]
        # Where it matters which elements an access touches.
        self.placed: set[Storage] = {*tensors, *(walk.storage(end.memory) for end in ends if not end.is_whole)}
        self.placed |= self.remote
        self.placed |= {walk.storage(s.src.memory) for s in everything if isinstance(s, ir.Copy) and _is_shift(s)}
        self.valued: set[Storage | ir.Pipe] = set()  # where it matters what the elements hold
        self.variables: dict[ir.Program, set[ir.Var]] = {program: set() for program in launch.programs}
        self.statements: set[ir.Stmt] = set()  # that must be evaluated, or that hold one that must
        self.accesses = {s: list(accesses(s)) for s in everything}
        before = -1
        while before < (size := len(self.valued) + len(self.statements) + sum(map(len, self.variables.values()))):
            before = size
            for program in launch.programs:
                self._visit(program.body, self.variables[program])

    def _visit(self, body: ir.Body, variables: set[ir.Var]) -> bool:
        for s in reversed(body):
            inner = [self._visit(each, variables) for each in walk.bodies(s)]
            needs = list(self._needs(s, variables))
            if needs or any(inner) or synchronises(s) or (isinstance(s, ir.If) and walk.escapes([s])):
                self.statements.add(s)
                needs += controls(s)
                variables.update(walk.find(needs, ir.Var))
                self.valued.update(walk.storage(load.memory) for load in walk.find(needs, ir.Load))
        return not self.statements.isdisjoint(body)

    def _needs(self, s: ir.Stmt, variables: set[ir.Var]) -> Iterator[object]:
        """The expressions of the statement itself that must be evaluated, in tuples that may be empty."""
        yield from (region.origin for region, _ in self.accesses[s] if walk.storage(region.memory) in self.placed)
        if not variables.isdisjoint(walk.defined(s)):
            yield s.value if isinstance(s, ir.Assign) else ()
        if isinstance(s, ir.Signal | ir.SemaphoreWait | ir.Rebind):
            yield walk.operands(s)
        yield from walk.find(s, ir.Cores, nested=False)
        if isinstance(s, ir.SharedLoad):
            yield s.src.origin
        written = [memory for memory in walk.writes(s) if not isinstance(memory, ir.Tensor)]
        if not self.valued.isdisjoint([s.pipe] if isinstance(s, ir.Send) else map(walk.storage, written)):
            yield walk.operands(s)
            if isinstance(s, ir.Receive):
                self.valued.add(s.pipe)
            elif isinstance(s, ir.Copy | ir.Send):
                self.valued.add(walk.storage(s.src.memory))


def _is_shift(s: ir.Copy) -> bool:
    return walk.storage(s.src.memory) is walk.storage(s.dst.memory)


@dataclass(slots=True, eq=False)
class Instruction:
    """
    | kind | does |
    | --- | --- |
    | quiet | a whole statement that does not synchronise |
    | step | a statement that does |
    | await | the wait of a transfer that has no handle |
    | branch | jumps unless its If's or While's condition holds |
    | jump | |
    | enter, test, next, leave | a For; `test` jumps to `leave` once the iterations are over |
    """

    kind: Kind
    statement: ir.Stmt
    loops: tuple[int, ...]  # where each For around it is entered
    depth: int  # of loops and branches
    target: int = -1
    asks: Sequence[ir.Expr] = ()  # for what must be numbers before it can be done
    ends: frozenset[End] = frozenset()  # those whose use it decides on
    touches: tuple[tuple[ir.Memory, Mode], ...] = ()  # its accesses to memories that are not placed
    live: set[Hashable] = field(default_factory=set)  # variables, slots, and the For loops whose counters are


class Code:
    def __init__(self, program: ir.Program, relevance: Relevance) -> None:
        self.relevance, self.variables = relevance, relevance.variables[program]
        self.carried = self.variables & mutable_variables(program.body)  # from one iteration to the next, or beyond
        self.slots = walk.find(program.body, ir.Slot)
        self.instructions: list[Instruction] = []
        self._loops: list[int] = []
        self._depth = 0
        self._body(program.body, None, [])
        self._find_live()

    def _emit(self, kind: Kind, s: ir.Stmt, touching: bool = False) -> Instruction:
        instruction = Instruction(kind, s, tuple(self._loops), self._depth)
        instruction.asks = controls(s) if kind == "branch" else _parties(s) if kind == "step" else ()
        if touching:
            found: list[tuple[ir.Memory, Mode]] = [
                (load.memory, "read") for load in walk.find(s, ir.Load, nested=False)
            ]
            if kind == "quiet":
                found = [(r.memory, mode) for each in walk.statements([s]) for r, mode in self.relevance.accesses[each]]
            local = (item for item in dict.fromkeys(found) if not isinstance(item[0], ir.Tensor))
            instruction.touches = tuple(item for item in local if walk.storage(item[0]) not in self.relevance.placed)
        self.instructions.append(instruction)
        return instruction

    def _body(self, body: ir.Body, loop: ir.Stmt | None, jumps: list[Instruction]) -> None:
        for s in body:
            if isinstance(s, ir.Break | ir.Continue):
                jumps.append(self._emit("jump", s))
            elif not any(map(synchronises, walk.statements([s]))) and not walk.escapes([s]):
                self._emit("quiet", s, True)
            elif isinstance(s, _NESTS):
                self._depth += 1
                if isinstance(s, ir.If):
                    self._branch(s, loop, jumps)
                else:
                    self._loop(s)
                self._depth -= 1
            else:
                self._emit("step", s, True)
                if isinstance(s, ir.Copy | ir.Send | ir.Receive) and s.transfer is None:
                    self._emit("await", s)

    def _branch(self, s: ir.If, loop: ir.Stmt | None, jumps: list[Instruction]) -> None:
        test = self._emit("branch", s, True)
        test.ends = _ends(loop if loop and walk.escapes([s]) else s)
        self._body(s.then, loop, jumps)
        skip = self._emit("jump", s)
        test.target = len(self.instructions)
        self._body(s.otherwise, loop, jumps)
        skip.target = len(self.instructions)

    def _loop(self, s: ir.For | ir.While) -> None:
        counted, jumps = isinstance(s, ir.For), list[Instruction]()
        if counted:
            self._emit("enter", s, True)
            self._loops.append(len(self.instructions) - 1)
        top = len(self.instructions)
        test = self._emit("test" if counted else "branch", s, not counted)
        test.ends = _ends(s)
        self._body(s.body, s, jumps)
        bottom = len(self.instructions)
        self._emit("next" if counted else "jump", s).target = top
        test.target = bottom + 1
        for jump in jumps:
            jump.target = bottom + isinstance(jump.statement, ir.Break)
        if counted:
            self._emit("leave", s)
            self._loops.pop()

    def _find_live(self) -> None:
        effects = list(map(self._uses_and_kills, self.instructions))
        changed = True
        while changed:
            changed = False
            for at, instruction in reversed(list(enumerate(self.instructions))):
                onward = [instruction.target, -1 if instruction.kind in ("jump", "next") else at + 1]
                after = set().union(*(self.instructions[n].live for n in onward if 0 <= n < len(effects)))
                live = effects[at][0] | (after - effects[at][1])
                changed, instruction.live = changed or live != instruction.live, live

    def _uses_and_kills(self, instruction: Instruction) -> tuple[set[Hashable], set[Hashable]]:
        s, kind = instruction.statement, instruction.kind
        if kind in ("test", "next"):
            assert isinstance(s, ir.For)
            return {(s, part) for part in ("at", "stop", "step")}, {s.var} if kind == "test" else set()
        if kind in ("jump", "leave", "await"):
            return set(), set()
        own = s if kind == "quiet" else walk.head(s)
        uses: set[Hashable] = {*self.variables.intersection(walk.read_unassigned([own])), *walk.find(own, ir.Slot)}
        if isinstance(s, ir.Reserve | ir.Wait):
            return set(), {s.slot}
        if kind == "enter":
            return uses, {(s, part) for part in ("at", "stop", "step")}
        if isinstance(s, ir.Rebind):
            return uses - ({s.slot} - set(walk.find(s.number, ir.Slot))), {s.slot}
        return uses, set(walk.defined(s)) if isinstance(s, ir.Assign | ir.Atomic) else set()


def _ends(statement: ir.Stmt) -> frozenset[End]:
    found: set[End] = set()
    for s in walk.statements([statement]):
        if isinstance(s, ir.Reserve | ir.Push | ir.Wait | ir.Pop):
            found.add((walk.ring_of(s), isinstance(s, ir.Reserve | ir.Push)))
        elif isinstance(s, ir.Send | ir.Receive):
            found.add((s.pipe, isinstance(s, ir.Send)))
        elif isinstance(s, ir.Signal | ir.SemaphoreWait):
            found.add((s.semaphore, isinstance(s, ir.Signal)))
    return frozenset(found)


def _parties(s: ir.Stmt) -> list[ir.Expr]:
    """The rectangle of cores that a statement names, and then a shared load's sender or the amount of an add."""
    if isinstance(s, ir.SharedLoad):
        return [*walk.operands(s.group), *walk.operands(s.sender or s.group)[:2]]
    cores = s.sender if isinstance(s, ir.Receive) else getattr(s, "cores", None)
    found = walk.operands(cores) if cores else []
    return [*found, s.value] if isinstance(s, ir.Signal) and s.op == "add" else found
