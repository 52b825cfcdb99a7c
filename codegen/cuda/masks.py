"""Mask folding: blocks are spared masks that hide nothing in them, and zeros that a product can supply itself.

map (i, j): s[i, j] = where(j <= i + n, 0, -inf)        s = q @ k
s += q @ k                                        ->    if ~(63 <= n):
                                                          map (i, j): s[i, j] = where(j <= i + n, s[i, j], ...)
"""

from __future__ import annotations

import math
from dataclasses import replace

from corelane.dataflow import ir
from corelane.dataflow.analysis.accesses import strided
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir import walk
from corelane.dataflow.ir.dtypes import float32, int64
from corelane.dataflow.passes.manager import PassContext


def fold_masks(kernel: ir.Kernel, context: PassContext) -> ir.Kernel:
    """Only maps, products and the statements around them change their identity."""
    return walk.with_programs(kernel, lambda _, program: _body(program.body))


def _body(body: ir.Body) -> ir.Body:
    result: list[ir.Stmt] = []
    for statement in body:
        if isinstance(statement, ir.Matmul) and statement.accumulate and statement.dst.is_whole:
            at = max((n for n, s in enumerate(result) if not isinstance(s, ir.Wait | ir.Pop)), default=None)
            later = None if at is None else _after_product(result[at], statement.dst.memory)
            if at is not None and later is not None:
                result[at:] = [*result[at + 1 :], replace(statement, accumulate=False), *later]
                continue
        result.append(statement if isinstance(statement, ir.Map) else walk.with_bodies(statement, _body))
    return tuple(_skipping(s) if isinstance(s, ir.Map) else s for s in result)


def _formula(statement: ir.Stmt) -> ir.Store | None:
    """The store that a map comes down to, with its indices' variables put in."""
    store = walk.defining_store(statement)
    if store is None or not isinstance(statement, ir.Map) or not isinstance(store.memory, ir.Buffer):
        return None
    for step in reversed(statement.body[:-1]):
        assert isinstance(step, ir.Assign)
        if step.var.dtype is not int64:
            return None
        store = walk.substitute(store, {step.var: step.value})
    return store


def _after_product(statement: ir.Stmt, total: ir.Memory) -> list[ir.Stmt] | None:
    """If a statement fills a total with zeros, and perhaps one other number, what does as well after a product."""
    store = _formula(statement)
    if store is None or store.memory is not total or total.dtype is not float32:
        return None
    if walk.find(store, (ir.Load, ir.SlotNumber)):  # a Wait in between may change a slot's number
        return None
    assert isinstance(statement, ir.Map)
    value, zero, own = store.value, ex.const(0, float32), ir.Load(total, store.indices)
    if value == zero:
        return []
    if not isinstance(value, ir.Where) or zero not in (choices := (value.then, value.otherwise)):
        return None
    if not all(isinstance(choice, ir.Const) for choice in choices):
        return None
    sides = (own if side == zero else ex.op("add", own, side) for side in (value.then, value.otherwise))
    return [replace(statement, body=(replace(store, value=ex.where(value.condition, *sides)),))]


def _skipping(statement: ir.Map) -> ir.Stmt:
    """A map that leaves an element alone where a condition on its indices holds need not run if that holds for all."""
    store = _formula(statement)
    if store is None or not isinstance(choice := store.value, ir.Where) or walk.find(choice.condition, ir.Load):
        return statement
    own = ir.Load(store.memory, store.indices)
    keeps = own in (choice.then, choice.otherwise)
    idle = throughout(choice.condition, choice.then == own, statement) if keeps else None
    if idle is None:
        return statement
    match choice.otherwise if choice.then == own else choice.then:
        case ir.Op("add", (first, ir.Const(value=number) as shift)) if first == own and math.isfinite(number):
            # ptxas would make all the sums before it chose any, and run out of registers.
            sides = (ex.const(-0.0, own.dtype) if side == own else shift for side in (choice.then, choice.otherwise))
            value = ex.op("add", own, ex.where(choice.condition, *sides))
            statement = replace(statement, body=(replace(store, value=value),))
    return ir.If(ex.op("not", idle), (statement,), span=statement.span)


def throughout(condition: ir.Expr, truth: bool, statement: ir.Map) -> ir.Expr | None:
    """A test, free of the map's indices, that the condition has this truth at all of them."""
    if walk.variables(condition).isdisjoint(statement.indices):
        return condition if truth else ex.op("not", condition)
    match condition:
        case ir.Op(name="not", args=(inner,)):
            return throughout(inner, not truth, statement)
        case ir.Where(first, ex.TRUE, second):  # Python's `or`
            return throughout(ex.op("or", first, second), truth, statement)
        case ir.Where(first, second, ex.FALSE):
            return throughout(ex.op("and", first, second), truth, statement)
        case ir.Op(name="and" | "or" as name):
            parts = [throughout(part, truth, statement) for part in condition.args]
            known = [part for part in parts if part is not None]
            return ex.op(name if truth else {"and": "or", "or": "and"}[name], *known) if len(known) == 2 else None
        case ir.Op(name="lt" | "le" as name, args=(a, b)) if a.dtype is int64:
            if (gap := strided(ex.sub(a, b), statement.indices)) is None:
                return None
            sizes = zip(statement.indices, statement.shape, strict=True)
            worst = {index: ex.index((size - 1) * ((gap.strides.get(index, 0) > 0) == truth)) for index, size in sizes}
            corner = walk.substitute(ex.op(name, a, b), worst)
            return corner if truth else ex.op("not", corner)
    return None
