"""Index expressions in the one form that the analyses read: int64 throughout, with shifts and masks as arithmetic."""

from __future__ import annotations

from collections.abc import Mapping

from corelane.dataflow import ir
from corelane.dataflow.ir import affine, walk
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir.dtypes import bool_, int32, int64

_ARITHMETIC = ("add", "sub", "mul", "neg", "floordiv", "mod", "min", "max")
_COMPARISONS = ("eq", "ne", "lt", "le")
_MODEST = (0, 1024)


def canonical(node: ir.Expr, ranges: Mapping[ir.Expr, affine.Interval]) -> ir.Expr:
    """An integer as an int64, or a condition, with the same value.

    int32 arithmetic is taken not to overflow, unless it does so on `ranges` even for modest values of the other
    variables, as a hash does.
    """

    def visit(item: ir.Expr) -> ir.Expr:
        match item:
            case ir.Where() if item.dtype in (bool_, int32, int64):
                return ex.where(visit(item.condition), visit(item.then), visit(item.otherwise))
            case ir.Op() if item.name in _COMPARISONS and item.args[0].dtype in (int32, int64):
                return ex.op(item.name, *map(visit, item.args))
            case ir.Op() if item.dtype is bool_ and item.name in ("and", "or", "not"):
                return ex.op(item.name, *map(visit, item.args))
            case ir.Cast(bitwise=False) if {item.dtype, item.value.dtype} == {int32, int64}:
                return kept(item, visit(item.value))
            case ir.Op() if item.dtype in (int32, int64) and item.name in _ARITHMETIC:
                return kept(item, ex.op(item.name, *map(visit, item.args)))
            case ir.Op(args=(value, ir.Const(int(number)))) if item.dtype in (int32, int64):
                if item.name in ("shl", "shr") and 0 <= number < 31:
                    return kept(item, (ex.mul if item.name == "shl" else ex.floordiv)(visit(value), 1 << number))
                if item.name == "and" and 0 < number < 1 << 31 and number & (number + 1) == 0:
                    return ex.mod(visit(value), number + 1)
        return item if item.dtype is bool_ else ex.index(item)

    def kept(item: ir.Expr, wide: ir.Expr) -> ir.Expr:
        if item.dtype is int32:
            known = {var: ranges.get(var, _MODEST) for var in variables(wide)}
            low, high = affine.interval(wide, known)  # type: ignore[arg-type]
            if low < int32.limits[0] or high > int32.limits[1]:
                return ex.index(item)
        return wide

    return visit(node)


def simplified(node: ir.Expr) -> ir.Expr:
    """An index with its like terms collected, and no sum starting with a minus."""
    form = affine.linear(node)
    result: ir.Expr = ex.ZERO
    for term, weight in form.terms.items():
        result = ex.add(result, ex.mul(term, weight)) if weight > 0 else result
    lead = result == ex.ZERO
    result = ex.index(form.offset) if lead else result
    for term, weight in form.terms.items():
        result = ex.sub(result, ex.mul(term, -weight)) if weight < 0 else result
    if lead:
        return result
    return ex.add(result, form.offset) if form.offset >= 0 else ex.sub(result, -form.offset)


def variables(node: object) -> set[ir.Var]:
    return set(walk.find(node, ir.Var))


def is_small(node: ir.Expr, limit: int = 256) -> bool:
    """Whether an expression, written out as a tree, has at most `limit` nodes."""
    pending = [node]
    for _ in range(limit):
        pending += walk.operands(pending.pop())
        if not pending:
            return True
    return False
