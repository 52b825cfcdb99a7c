"""Shows that a Map's iterations keep apart in a memory although data decides where: each has a stretch of its own."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from itertools import combinations_with_replacement
from typing import NamedTuple

from corelane.dataflow import ir
from corelane.dataflow.analysis import effects
from corelane.dataflow.checker.elements import are_digits
from corelane.dataflow.checker.symbolic import sums
from corelane.dataflow.checker.symbolic.code import accesses
from corelane.dataflow.checker.symbolic.conditions import NOTHING_KNOWN, Conditions
from corelane.dataflow.checker.symbolic.evaluation import Evaluator
from corelane.dataflow.checker.symbolic.knowledge import conflict
from corelane.dataflow.checker.symbolic.sums import Bounds, Value
from corelane.dataflow.checker.symbolic.terms import Terms, limits
from corelane.dataflow.ir import walk
from corelane.dataflow.ir.walk import Mode


class _Index(NamedTuple):
    """A sum of three parts."""

    counters: dict[ir.Var, int]  # the factors of the Map's indices
    fixed: sums.Multiples  # the same in every iteration
    varying: dict[int, Bounds]  # for each factor, the bounds of what it multiplies


class MapAccesses(Evaluator):
    def __init__(self, loop: ir.Map, aliased: Collection[ir.Tensor]) -> None:
        super().__init__(Terms(), NOTHING_KNOWN, {})
        self.loop = loop
        self.changing = {*aliased, *map(walk.storage, effects.written([loop]))}
        self.found: dict[ir.Memory, list[tuple[Mode, list[_Index]]]] = {}
        for leaf in walk.find(loop, (ir.Var, ir.CoreIndex)):
            self.value(leaf)
        self.age = self.terms.age
        self._forget(walk.assigned(loop.body))
        self.values.update(
            (var, self.terms.symbol((0, n - 1))) for var, n in zip(loop.indices, loop.shape, strict=True)
        )
        self.counters = {sums.sole_atom(self.values[var]): var for var in loop.indices}
        self.run(loop.body)

    def keep_apart(self, memory: ir.Memory) -> bool:
        """Whether the iteration can be read off the indices of any two accesses that conflict."""
        sizes = {var: size for var, size in zip(self.loop.indices, self.loop.shape, strict=True) if size > 1}
        for (mode, ours), (other, theirs) in combinations_with_replacement(self.found.get(memory, ()), 2):
            told = {var for a, b in zip(ours, theirs, strict=True) if _tells(a, b, sizes) for var in a.counters}
            if conflict(mode, other) and told != sizes.keys():
                return False
        return True

    def load(self, node: ir.Load, indices: Sequence[Value]) -> Value:
        if walk.storage(node.memory) in self.changing:
            return self.terms.symbol(limits(node.dtype))
        return self.terms.applied(("element", node.memory, repr(node.pad)), indices, limits(node.dtype))

    def slot_number(self, slot: ir.Slot) -> Value:
        return self.terms.applied(("number", slot), (), limits(ir.SlotNumber.dtype))

    def touch(self, s: ir.Stmt) -> None:
        for region, mode in accesses(s):
            indices = [self._split(self.value(at), self.conditions) for at in region.origin]
            self.found.setdefault(region.memory, []).append((mode, indices))

    def write(self, s: ir.Stmt) -> None:
        """What is written is not followed."""

    def _split(self, index: Value, conditions: Conditions) -> _Index:
        multiples, offset = sums.parts(index)
        counters, fixed, varying = {}, [], dict[int, Value]({1: offset})
        for atom, factor in multiples:
            if atom in self.counters:
                counters[self.counters[atom]] = factor
            elif max(atom.symbols, default=-1) < self.age:
                fixed.append((atom, factor))
            else:
                size = abs(factor)
                varying[size] = sums.add(varying.get(size, 0), sums.Sum(((atom, 1),), 0), factor // size)
        return _Index(counters, tuple(fixed), {size: conditions.bounds(part) for size, part in varying.items()})


def _tells(a: _Index, b: _Index, sizes: dict[ir.Var, int]) -> bool:
    """Whether two indices can be equal only if the counters in them are."""
    if (a.counters, a.fixed) != (b.counters, b.fixed):
        return False
    spans = {n: sums.hull(a.varying.get(n, (0, 0)), b.varying.get(n, (0, 0))) for n in a.varying.keys() | b.varying}
    digits = [(step, high - low + 1) for step, (low, high) in spans.items()]
    return are_digits([*digits, *((abs(factor), sizes[var]) for var, factor in a.counters.items())])
