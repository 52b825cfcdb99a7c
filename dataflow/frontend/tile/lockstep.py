"""Loop fission over threads: a block that uses its threads' indices becomes one that does not.

Uniformity analysis finds what differs from thread to thread. Each such statement becomes a parallel loop over the
threads, which so run in lockstep, and that satisfies every barrier. What they keep between statements gets an axis for
the thread. A branch that only some take is masked, and the block's own operations in it run once if any takes it.

    own[0] = x[thread]              for t in parallel(128): own[t, 0] = x[t]
    y[127 - thread] = own[0]        for t in parallel(128): y[127 - t] = own[t, 0]
"""

from __future__ import annotations

import math
from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Any

from corelane.dataflow import ir
from corelane.dataflow.errors import CompileError
from corelane.dataflow.ir import dtypes, walk
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir.names import Names


@dataclass(frozen=True, slots=True, eq=False)
class Barrier(ir.Statement):
    """Where a block's threads wait for each other."""


@dataclass
class Threads:
    """What a launch's trace notes for this pass."""

    given: object = None  # T.Kernel's `threads`
    extents: tuple[int, ...] = ()  # along x, y and z, once the program has asked for them
    number: ir.Var | None = None  # a thread's, once the program has asked for an index
    is_local: dict[ir.Memory, bool] = field(default_factory=dict)  # of the user's buffers: each thread has its own
    combiner: Any = None  # the function with which threads now combine their values
    shared_out: set[ir.Var] = field(default_factory=set)  # the indices of T.Parallel
    loops: set[ir.Var] = field(default_factory=set)  # the indices of the loops over threads that this pass makes


def in_lockstep(body: ir.Body, threads: Threads, names: Names) -> ir.Body:
    return body if threads.number is None else _Lockstep(body, threads, threads.number, names).lowered(body, ex.TRUE)


def recomputation(wanted: object, formulas: dict[ir.Var, ir.Assign]) -> ir.Body:
    """Those of `formulas`, which are in order, that give values to the variables in a node."""
    needed, found = walk.variables(wanted), []
    for var, assignment in reversed(formulas.items()):
        if var in needed:
            needed |= walk.variables(assignment.value)
            found.append(replace(assignment))
    return tuple(reversed(found))


class _Lockstep:
    def __init__(self, body: ir.Body, threads: Threads, number: ir.Var, names: Names) -> None:
        self.threads, self.number, self.names = threads, number, names
        self.count, self.assignments = math.prod(threads.extents), Counter(walk.assigned(body))
        self.varying: set[ir.Var | ir.Memory] = {number}
        self.divergent: set[ir.Stmt] = set()  # loops that threads leave at different times
        self.in_maps = Counter(walk.assigned(walk.find(body, ir.Map)))
        before = None
        while before != (before := len(self.varying) + len(self.divergent)):
            self._spread(body, masked=False)
        self.formulas: dict[ir.Var, ir.Assign] = {}  # cheaper to compute again than to keep
        self.kept: dict[ir.Var | ir.Memory, ir.Buffer] = {}
        for s in walk.statements(body):
            self._place(s)

    # Uniformity analysis.

    def _varies(self, node: object) -> bool:
        return not self.varying.isdisjoint(walk.find(node, (ir.Var, ir.Buffer)))

    def _is_own(self, memory: ir.Memory) -> bool:
        """An operation's scratch buffer belongs to whoever runs the operation."""
        return isinstance(memory, ir.Buffer) and self.threads.is_local.get(memory, True)

    def _runs_on_each(self, s: ir.Stmt) -> bool:
        return s in self.divergent or isinstance(s, ir.Atomic) or self._varies(s)

    def _spread(self, body: ir.Body, masked: bool, loop: ir.Stmt | None = None, parted: bool = False) -> None:
        """`parted` says that only some of the threads that are in `loop` get here."""
        for s in body:
            if isinstance(s, ir.If):
                parts = self._varies(s.condition)
                self._spread((*s.then, *s.otherwise), masked or parts, loop, parted or parts)
            elif isinstance(s, ir.For | ir.While) and s not in self.divergent and not self._varies(walk.head(s)):
                self._spread(s.body, masked, s)
            elif isinstance(s, ir.Break | ir.Continue):
                self.divergent.update([loop] if parted and loop else [])
            else:
                self.divergent.update([s] if isinstance(s, ir.For | ir.While) else [])
                written = [memory for each in walk.statements([s]) for memory in walk.writes(each)]
                changed = [var for var in walk.assigned([s]) if self.assignments[var] > max(self.in_maps[var], 1)]
                if self._runs_on_each(s) or (masked and (changed or any(map(self.threads.is_local.get, written)))):
                    self.varying.update(walk.assigned([s]), [memory for memory in written if self._is_own(memory)])

    def _place(self, s: ir.Stmt) -> None:
        """Choose where the threads keep what a statement gives them."""
        for memory in self.varying.intersection(walk.writes(s)) - self.kept.keys():
            assert isinstance(memory, ir.Buffer)
            self.kept[memory] = replace(memory, shape=(self.count, *memory.shape))
        for var in () if isinstance(s, ir.For | ir.Map) else walk.defined(s):
            if var not in self.varying or var in self.kept or self.assignments[var] == self.in_maps[var]:
                continue
            inputs = walk.variables(s)
            is_formula = not walk.reads(s) and all(self.assignments[x] < 2 and x not in self.kept for x in inputs)
            if isinstance(s, ir.Assign) and is_formula:
                self.formulas[var] = s
            else:
                self.kept[var] = ir.Buffer(self.names.fresh(var.name), var.dtype, (self.count,), span=s.span)

    # Rewriting.

    def lowered(self, body: ir.Body, mask: ir.Expr) -> ir.Body:
        """`mask` says whether the thread with `number` runs it."""
        result: list[ir.Stmt] = []
        for s in body:
            if isinstance(s, Barrier) or (isinstance(s, ir.Assign) and s.var in self.formulas):
                continue
            if isinstance(s, ir.If) and self._varies(s.condition) and not self._is_independent(s):
                result += self._masked(s, mask)
            elif isinstance(s, ir.If | ir.For | ir.While) and not self._runs_on_each_head(s):
                result.append(walk.with_bodies(s, lambda inner: self.lowered(inner, mask)))
            elif self._runs_on_each(s):
                self._check(s)
                result.append(self._on_each((s,), mask, s))
            else:
                result.append(s)
        return tuple(result)

    def _runs_on_each_head(self, s: ir.Stmt) -> bool:
        return s in self.divergent or self._varies(walk.head(s))

    def _is_independent(self, branch: ir.If) -> bool:
        """Whether each thread can take a branch by itself: it is scalar, and reads nothing that another writes."""
        inside = list(walk.statements([branch]))
        written = Counter(memory for s in inside for memory in walk.writes(s) if memory not in self.varying)
        return (
            all(isinstance(s, ir.Assign | ir.Store | ir.Atomic | ir.If | ir.Check) for s in inside)
            and written.keys().isdisjoint(load.memory for load in walk.find(branch, ir.Load))
            and max(written.values(), default=0) < 2
        )

    def _masked(self, branch: ir.If, outer: ir.Expr) -> ir.Body:
        """Both masks are made before either side runs, since it may change the condition."""
        masks: list[ir.Stmt] = []
        sides: list[ir.Stmt] = []
        span = branch.span
        for condition, side in ((branch.condition, branch.then), (ex.op("not", branch.condition), branch.otherwise)):
            if not side:
                continue
            if fixed := self._fixed(ex.all_of(outer, condition)):
                sides += self.lowered(side, fixed) if fixed != ex.FALSE else ()
                continue
            mask = ir.Buffer(self.names.fresh("active"), dtypes.bool_, (self.count,), span=span)
            masks.append(self._on_each((ir.Store(mask, (self.number,), ex.FALSE, span=span),), ex.TRUE, branch))
            masks.append(self._on_each((ir.Store(mask, (self.number,), condition, span=span),), outer, branch))
            taken, thread = ir.Var(self.names.fresh("taken"), dtypes.bool_), ir.Var(self.names.fresh("thread"))
            noted = ir.If(ex.load(mask, [thread]), (ir.Assign(taken, ex.TRUE, span=span),), span=span)
            sides += [ir.Assign(taken, ex.FALSE, span=span), *walk.loop_nest([(thread, self.count)], (noted,), span)]
            sides.append(ir.If(taken, self.lowered(side, ex.load(mask, [self.number])), span=span))
        return (*masks, *sides)

    def _fixed(self, condition: ir.Expr) -> ir.Expr | None:
        """A condition that a thread's number alone decides, in terms of that. It is FALSE if no thread meets it."""
        for var, assignment in reversed(self.formulas.items()):
            condition = walk.substitute(condition, {var: assignment.value})
        if walk.find(condition, (ir.Var, ir.Load)) != [self.number] or walk.tree_size(condition) > walk.LARGEST_TREE:
            return None
        answers = (walk.substitute(condition, {self.number: ex.index(n)}) for n in range(self.count))
        first = next((answer for answer in answers if answer != ex.FALSE), ex.FALSE)
        return condition if first == ex.TRUE else first if first == ex.FALSE else None

    def _check(self, statement: ir.Stmt) -> None:
        for s in walk.statements([statement]):
            if isinstance(s, Barrier):
                raise CompileError("this barrier is in a loop that threads leave at different times", s.span)
            is_parallel = isinstance(s, ir.Map) and not self.threads.shared_out.isdisjoint(s.indices)
            if is_parallel or isinstance(s, ir.Matmul | ir.Reduce | ir.Scan):
                written = (memory for each in walk.statements([s]) for memory in walk.writes(each))
                if not all(map(self._is_own, written)):
                    raise CompileError(
                        "this is the whole block's work, and it depends on a thread's index",
                        s.span,
                        "A thread's index may share out serial loops, elements and copies. Here, use the loop's own.",
                    )

    def _on_each(self, body: ir.Body, mask: ir.Expr, like: ir.Stmt) -> ir.Map:
        inside, thread = set(walk.assigned(body)), ir.Var(self.names.fresh("thread"))
        self.threads.loops.add(thread)
        body = (*recomputation(body, {var: s for var, s in self.formulas.items() if var not in inside}), *body)
        body = self._rewritten(body, thread)
        guarded = (
            body if mask == ex.TRUE else (ir.If(walk.substitute(mask, {self.number: thread}), body, span=like.span),)
        )
        return ir.Map((thread,), (self.count,), guarded, span=like.span)

    def _rewritten(self, body: ir.Body, thread: ir.Var) -> ir.Body:
        """Statements that use one thread's part of what is kept."""

        def change(node: Any) -> object:
            match node:
                case ir.Var() if node in self.kept:
                    return ex.load(self.kept[node], [thread])
                case ir.Var() if node == self.number:
                    return thread
                case ir.Load() | ir.Store() | ir.Atomic() if node.memory in self.kept:
                    return replace(node, memory=self.kept[node.memory], indices=(thread, *node.indices))
                case ir.Region() if node.memory in self.kept:
                    axes = tuple(axis + 1 for axis in node.axes)
                    return ir.Region(self.kept[node.memory], (thread, *node.origin), node.shape, axes)
            return None

        def stored(statements: ir.Body) -> ir.Body:
            result: list[ir.Stmt] = []
            for s in statements:
                if isinstance(s, ir.Assign) and s.var in self.kept:
                    result.append(ir.Store(self.kept[s.var], (thread,), s.value, span=s.span))
                elif isinstance(s, ir.Atomic) and s.old and s.old in self.kept:
                    old = ir.Var(self.names.fresh("old"), s.old.dtype)
                    result += [replace(s, old=old), ir.Store(self.kept[s.old], (thread,), old, span=s.span)]
                else:
                    result.append(walk.with_bodies(s, stored))
            return tuple(result)

        return walk.rewrite(stored(body), change)
