"""Fast-math flags for each statement, by a backward analysis of the precision that its result needs.

A value that is rounded to a narrow float on every way to a tensor hides an error of a few float32 roundings:

    e = exp(x)                  exact: `total` has it
    p[i] = bfloat16(e / sum)    quick
    total[i] = sum
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import NamedTuple

from corelane.dataflow import ir
from corelane.dataflow.analysis.dependence import controls
from corelane.dataflow.ir import walk
from corelane.dataflow.ir.operations import ROUNDINGS


class FastMath(NamedTuple):
    functions: bool = False  # exp, erf and rsqrt may be a few float32 roundings off
    quotients: bool = False  # so may these
    underflow: bool = False  # an exponential below 1e-38 may be zero


def fast_math(launch: ir.Launch) -> dict[ir.Stmt, FastMath]:
    writers, sources = defaultdict[object, list[ir.Stmt]](list), dict[ir.Stmt, list[object]]()
    for program in launch.programs:
        for s, around in walk.nested(program.body):
            steering = walk.find([controls(outer) for outer, _ in around], (ir.Var, ir.Load))
            read = [*walk.variables_read(s), *walk.reads(s), *(getattr(x, "memory", x) for x in steering)]
            sources[s] = [_place(program, x) for x in read] + ([s.pipe] if isinstance(s, ir.Receive) else [])
            for result in (*walk.defined(s), *walk.writes(s), *([s.pipe] if isinstance(s, ir.Send) else [])):
                writers[_place(program, result)].append(s)

    def feeding(ends: Iterable[ir.Stmt], passes: Callable[[ir.Stmt], bool]) -> set[ir.Stmt]:
        found, pending = set[ir.Stmt](), list(ends)
        while pending:
            if (s := pending.pop()) not in found and passes(s):
                found.add(s)
                pending += [writer for source in sources[s] for writer in writers.pop(source, ())]
        return found

    every = dict(writers)
    seen = (
        s
        for s in sources
        if isinstance(s, ir.Print | ir.Check) or any(isinstance(m, ir.Tensor) for m in walk.writes(s))
    )
    exact = feeding(seen, lambda s: not _rounds(s))
    writers.update(every)
    brittle = feeding(filter(_magnifies, sources), lambda _: True)
    multiplies = any(isinstance(s, ir.Matmul) and s.a.dtype.is_narrow for s in sources)
    found = {}
    for s in sources:
        inner = list(walk.statements([s]))
        quick = exact.isdisjoint(inner)
        found[s] = FastMath(quick, quick and brittle.isdisjoint(inner), quick or multiplies)
    return found


def _place(program: ir.Program, thing: object) -> object:
    if isinstance(thing, ir.Var):
        return program, thing
    return thing.ring if isinstance(thing, ir.Slot) else thing


def _rounds(statement: ir.Stmt) -> bool:
    results = (*walk.defined(statement), *walk.writes(statement))
    return bool(results) and all(result.dtype.is_narrow for result in results)


def _magnifies(statement: ir.Stmt) -> bool:
    """Whether it can turn a tiny error into a large one."""
    floats = [op for op in walk.find(statement, ir.Op, nested=False) if op.args[0].dtype.is_float]
    rounds = any(op.name in (*ROUNDINGS, "floordiv", "mod") for op in floats)
    tests = any(op.name in ("eq", "ne") and ir.Const(0.0, op.args[0].dtype) not in op.args for op in floats)
    casts = walk.find(statement, ir.Cast, nested=False)
    return rounds or tests or any(cast.value.dtype.is_float and not cast.dtype.is_float for cast in casts)
