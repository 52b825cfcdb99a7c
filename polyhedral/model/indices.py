"""Index expressions in the one form that the analyses read: int64 throughout, with shifts and masks as arithmetic."""

from __future__ import annotations

from corelane.dataflow import ir
from corelane.dataflow.analysis.facts import Facts
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir import walk
from corelane.dataflow.ir.dtypes import bool_, int32, int64

_ARITHMETIC = ("add", "sub", "mul", "neg", "floordiv", "mod", "min", "max")
_COMPARISONS = ("eq", "ne", "lt", "le")
_MODEST = (0, 1024)


def canonical(node: ir.Expr, facts: Facts) -> ir.Expr:
    """An integer as an int64, or a condition, with the same value.

    int32 arithmetic is taken not to overflow, unless it does so even for modest values of the variables that have no
    known range, as a hash does.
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
        if item.dtype is not int32:
            return wide
        bounded = {var for var in walk.variables(wide) if var.dtype is int64 and facts.fits(var)}
        modest = Facts({var: facts.interval(var) if var in bounded else _MODEST for var in walk.variables(wide)})
        return wide if modest.fits(wide) else ex.index(item)

    return visit(node)
