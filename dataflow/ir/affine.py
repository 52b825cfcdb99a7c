"""Index expressions in a normal form: as sums of terms."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from functools import reduce

from corelane.dataflow import ir
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir.dtypes import int64


@dataclass(frozen=True, slots=True)
class Linear:
    """`offset + sum(factor * term)`. A term is any expression that is no sum or multiple."""

    terms: Mapping[ir.Expr, int]
    offset: int

    def plus(self, other: Linear, factor: int = 1) -> Linear:
        terms = dict(self.terms)
        for term, weight in other.terms.items():
            terms[term] = terms.get(term, 0) + factor * weight
        return Linear({term: weight for term, weight in terms.items() if weight}, self.offset + factor * other.offset)

    def expression(self) -> ir.Expr:
        """The sum as people would write it, which does not start with a minus."""
        added = [ex.mul(term, _wrapped(weight)) for term, weight in self.terms.items() if weight > 0]
        result = reduce(ex.add, added) if added else _wrapped(self.offset)
        result = reduce(
            ex.sub, [ex.mul(term, _wrapped(-weight)) for term, weight in self.terms.items() if weight < 0], result
        )
        return (ex.add if self.offset >= 0 else ex.sub)(result, _wrapped(abs(self.offset) if added else 0))


def _wrapped(number: int) -> ir.Expr:
    return ex.const(number, int64)


_NOTHING = Linear({}, 0)


def linear(node: ir.Expr, definitions: Mapping[ir.Var, ir.Expr] | None = None) -> Linear:
    """An int64 expression as a sum, looking through the variables in `definitions`."""
    if isinstance(node, ir.Const):
        return Linear({}, int(node.value))
    if isinstance(node, ir.Var) and definitions and node in definitions:
        inner = linear(definitions[node], definitions)
        if definitions[node] not in inner.terms:
            return inner
    if isinstance(node, ir.Op) and node.dtype is int64 and node.name in ("add", "sub", "neg", "mul"):
        parts = [linear(arg, definitions) for arg in node.args]
        if node.name == "neg":
            return _NOTHING.plus(parts[0], -1)
        if node.name != "mul":
            return parts[0].plus(parts[1], 1 if node.name == "add" else -1)
        for scale, other in (parts, parts[::-1]):
            if not scale.terms:
                return _NOTHING.plus(other, scale.offset)
    return Linear({node: 1}, 0)


def collected(node: ir.Expr) -> ir.Expr:
    """An index with its like terms collected."""
    return linear(node).expression()


def distance(start: ir.Expr, stop: ir.Expr, definitions: Mapping[ir.Var, ir.Expr] | None = None) -> int | None:
    """`stop - start`, if that is constant."""
    difference = linear(stop, definitions).plus(linear(start, definitions), -1)
    return None if difference.terms else difference.offset


def quotient(node: ir.Expr, divisor: int) -> ir.Expr | None:
    """`node / divisor`, if that is plainly a whole number."""
    if divisor == 1:
        return node
    form = linear(node)
    if any(weight % divisor for weight in (form.offset, *form.terms.values())):
        return None
    return Linear({term: weight // divisor for term, weight in form.terms.items()}, form.offset // divisor).expression()
