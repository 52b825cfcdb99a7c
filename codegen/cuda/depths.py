"""Which rings may have more or fewer slots than their kernel asked for, without any program being able to tell."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping

from corelane.codegen.cuda import transfers
from corelane.dataflow import ir
from corelane.dataflow.ir import walk

_JUMPS = (ir.While, ir.Break, ir.Continue)


def _producers(launch: ir.Launch, constant: set[ir.Tensor]) -> list[ir.Program]:
    """The programs that share nothing with the others but rings, so that how far ahead they run cannot show."""
    everything = list(walk.launch_statements(launch))
    numbered = walk.find(everything, ir.SlotNumber) or any(isinstance(s, ir.Rebind) for s in everything)
    if numbered or launch.semaphores or any(map(walk.communicates, everything)):
        return []

    def is_apart(program: ir.Program) -> bool:
        touched = (m for s in walk.statements(program.body) for m in (*walk.reads(s), *walk.writes(s)))
        return all(memory in constant for memory in touched if isinstance(memory, ir.Tensor))

    return [program for program in launch.programs if is_apart(program)]


def _rings(program: ir.Program, kind: type[ir.Reserve | ir.Wait]) -> Counter[ir.Ring]:
    return Counter(s.slot.ring for s in walk.statements(program.body) if isinstance(s, kind))


def may_grow(launch: ir.Launch, constant: set[ir.Tensor]) -> list[list[ir.Ring]]:
    """In groups by the number of loops that they are filled in, innermost first. In a group, loads come first."""
    fillers = Counter(ring for program in launch.programs for ring in _rings(program, ir.Reserve))
    levels: dict[int, list[ir.Ring]] = {}
    for program in sorted(_producers(launch, constant), key=lambda program: program.role == "compute"):
        for s, depth in transfers.loop_depths(program.body).items():
            if isinstance(s, ir.Reserve) and depth and fillers[s.slot.ring] == 1:
                levels.setdefault(depth, []).append(s.slot.ring)
    return [levels[depth] for depth in sorted(levels, reverse=True)]


def may_shrink(kernel: ir.Kernel, launch: ir.Launch, constant: set[ir.Tensor]) -> list[ir.Ring]:
    """Those for which two slots are enough.

    Their producer waits for nothing but slots, and fills blocks in exactly the order in which one consumer takes them.
    That consumer holds one block of the ring at a time, so it has always freed the slot that its next block needs.
    """
    found: list[ir.Ring] = []
    for producer in _producers(launch, constant):
        rings = set(_rings(producer, ir.Reserve))
        others = [program for program in launch.programs if program is not producer]
        consumers = [program for program in others if rings & set(_rings(program, ir.Wait))]
        shared = any(rings & set(_rings(program, ir.Reserve)) for program in others)
        if len(consumers) != 1 or shared or _rings(producer, ir.Wait) or not _pushes_at_once(producer.body):
            continue
        ours, theirs = (_Course(kernel, program, rings).of(program.body, {}, 0) for program in (producer, *consumers))
        if ours is not None and ours == theirs:
            found += [ring for ring in launch.rings if ring in rings and _holds_one(consumers[0].body, ring)]
    return found


def _pushes_at_once(body: ir.Body) -> bool:
    """Whether every slot is pushed in the straight code that reserved it."""
    held = Counter[ir.Ring]()
    for s in body:
        if isinstance(s, ir.Reserve):
            held[s.slot.ring] += 1
        elif isinstance(s, ir.Push):
            held[s.ring] -= 1
        elif any(isinstance(inner, ir.Reserve | ir.Push) for inner in walk.statements([s])):
            if any(held.values()) or not all(map(_pushes_at_once, walk.bodies(s))):
                return False
        if not set(held.values()) <= {0, 1}:
            return False
    return not any(held.values())


def _holds_one(body: ir.Body, ring: ir.Ring) -> bool:
    def steps(statements: ir.Body) -> list[type]:
        waits = [s for s in statements if isinstance(s, ir.Wait) and s.slot.ring is ring]
        return [type(s) for s in statements if s in waits or (isinstance(s, ir.Pop) and s.ring is ring)]

    bodies = [body, *(inner for s in walk.statements(body) for inner in walk.bodies(s))]
    return [found for found in map(steps, bodies) if found] == [[ir.Wait, ir.Pop]]


class _Course:
    """The order in which a program takes slots of some rings, in terms that another program's can equal."""

    def __init__(self, kernel: ir.Kernel, program: ir.Program, rings: set[ir.Ring]) -> None:
        self.rings, self.counts = rings, Counter(walk.assigned(program.body))
        self.scalars = {var for var in kernel.scalars if not self.counts[var]}
        self.jumps = any(isinstance(s, _JUMPS) for s in walk.statements(program.body))

    def _takes(self, statement: ir.Stmt) -> bool:
        return isinstance(statement, ir.Reserve | ir.Wait) and statement.slot.ring in self.rings

    def _spelled(self, nodes: tuple[ir.Expr, ...], known: Mapping[ir.Var, ir.Expr]) -> tuple[ir.Expr, ...] | None:
        plain = set(walk.find(nodes, ir.Var)) <= self.scalars | set(known) and not walk.find(nodes, ir.Load)
        return walk.substitute(nodes, known) if plain else None

    def of(self, body: ir.Body, outer: Mapping[ir.Var, ir.Expr], depth: int) -> list[object] | None:
        known, course = dict(outer), list[object]()
        for s in body:
            if isinstance(s, ir.Assign) and self.counts[s.var] == 1 and (value := self._spelled((s.value,), known)):
                known[s.var] = value[0]
            elif isinstance(s, ir.Reserve | ir.Wait) and self._takes(s):
                course.append(s.slot.ring)
            elif any(map(self._takes, walk.statements([s]))):
                head = self._spelled(tuple(walk.operands(s)[isinstance(s, ir.For) :]), known)
                inside = {**known, s.var: ir.Var(f".{depth}", s.var.dtype)} if isinstance(s, ir.For) else known
                parts = [self.of(inner, inside, depth + 1) for inner in walk.bodies(s)]
                if head is None or None in parts:
                    return None
                course.append((head, parts))
        return None if self.jumps else course
