"""Expressions with Python's operators, for writing maths functions and number formats in the IR's own terms."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from corelane.dataflow import ir
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir.dtypes import DType

Like: TypeAlias = "Term | float"


def _operator(name: str, swapped: bool = False) -> Callable[[Term, Like], Term]:
    return lambda a, b: call(name, b, a) if swapped else call(name, a, b)


class Term:
    """An expression. A Python number beside it takes its type."""

    def __init__(self, expr: ir.Expr) -> None:
        self.expr, self.dtype = expr, expr.dtype

    __add__, __radd__, __sub__, __rsub__ = (
        _operator(name, swapped) for name in ("add", "sub") for swapped in (False, True)
    )
    __mul__, __rmul__ = _operator("mul"), _operator("mul", True)
    __truediv__, __rtruediv__ = _operator("div"), _operator("div", True)
    __and__, __or__, __lshift__, __rshift__ = map(_operator, ("and", "or", "shl", "shr"))
    __lt__, __gt__, __le__, __ge__ = (_operator(name, swapped) for name in ("lt", "le") for swapped in (False, True))
    equals, differs = _operator("eq"), _operator("ne")

    def __neg__(self) -> Term:
        return call("neg", self)

    def __abs__(self) -> Term:
        return call("abs", self)

    def to(self, dtype: DType) -> Term:
        return Term(ex.cast(self.expr, dtype))

    def bits(self, dtype: DType) -> Term:
        return Term(ex.bitcast(self.expr, dtype))


def _alike(*values: Any) -> list[ir.Expr]:
    dtype = next(value.dtype for value in values if isinstance(value, Term))
    return [value.expr if isinstance(value, Term) else ex.const(value, dtype) for value in values]


def call(name: str, *operands: Like) -> Term:
    return Term(ex.op(name, *_alike(*operands)))


def helper(name: str, *operands: Like) -> Term:
    """An operation that only code generation knows, which a target may have an instruction for."""
    args = _alike(*operands)
    return Term(ir.Op(name, tuple(args), args[0].dtype))


def where(condition: Term, then: Like, otherwise: Like) -> Term:
    return Term(ex.where(condition.expr, *_alike(then, otherwise)))


def polynomial(x: Term, coefficients: Sequence[float]) -> Term:
    """By Horner's rule. There are at least two coefficients, the constant first."""
    result = x * coefficients[-1] + coefficients[-2]
    for coefficient in reversed(coefficients[:-2]):
        result = result * x + coefficient
    return result
