"""Algebraic simplification of floor division and remainder in indices, as far as the facts rule out overflow.

With i in range(4):  (s * 64) // 2 -> s * 32    (n * 4 + i) % 4 -> i    (n * 4 + i) // 8 -> n // 2
                     n // 4 // 2 -> n // 8      n % 8 % 4 -> n % 4      n // 4 * 4 + n % 4 -> n
                     (n * 4 + i) % 8 -> n % 2 * 4 + i
"""

from __future__ import annotations

import math
from collections.abc import Callable

from corelane.dataflow import ir
from corelane.dataflow.analysis.facts import Facts
from corelane.dataflow.ir import affine, walk
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir.affine import Linear
from corelane.dataflow.ir.dtypes import int64


def simplify(node: walk.T, facts: Facts) -> walk.T:
    """An expression with the same value, or a statement with those, not counting its bodies. Loads may drop out."""

    def change(item: object) -> ir.Expr | None:
        if not isinstance(item, ir.Op) or item.dtype is not int64:
            return None
        if item.name in ("floordiv", "mod") and (divisor := ex.constant(item.args[1]) or 0) > 0 and _is_small(item):
            return (_quotient if item.name == "floordiv" else _remainder)(item.args[0], divisor, facts)
        return _recombined(item) if item.name == "add" and any(map(_by("mod"), item.args)) and _is_small(item) else None

    return walk.rewrite(node, change, nested=False)


def _is_small(node: ir.Expr) -> bool:
    return walk.tree_size(node) <= walk.LARGEST_TREE


def _by(name: str) -> Callable[[ir.Expr], int]:
    """Gives an expression's positive constant divisor if it is this operation, and else 0."""
    return lambda x: max(ex.constant(x.args[1]) or 0, 0) if isinstance(x, ir.Op) and x.name == name else 0


def _bounds(form: Linear, facts: Facts) -> tuple[int, int] | None:
    """Those of a sum, unless it may overflow."""
    ends = [sorted(weight * end for end in facts.interval(term)) for term, weight in form.terms.items()]
    low, high = (form.offset + sum(pair[side] for pair in ends) for side in (0, 1))
    return (low, high) if int64.limits[0] <= low and high <= int64.limits[1] else None


def _split(value: ir.Expr, divisor: int, facts: Facts) -> tuple[Linear, Linear, bool] | None:
    """`value` as `whole * divisor + rest`, and whether `rest` is the remainder. None if either may overflow."""
    form = affine.linear(value)
    whole = Linear({term: n // divisor for term, n in form.terms.items() if n % divisor == 0}, 0)
    rest = form.plus(whole, -divisor)
    if not _bounds(form, facts) or not (bounds := _bounds(rest, facts)):
        return None
    settled = bounds[0] // divisor == bounds[1] // divisor
    carry = Linear({}, bounds[0] // divisor * settled)
    return whole.plus(carry), rest.plus(carry, -divisor), settled


def _quotient(value: ir.Expr, divisor: int, facts: Facts) -> ir.Expr | None:
    if (inner := _by("floordiv")(value)) and inner * divisor <= int64.limits[1]:
        return simplify(ex.floordiv(walk.operands(value)[0], inner * divisor), facts)
    if not (parts := _split(value, divisor, facts)):
        return None
    whole, rest, settled = parts
    if settled:
        return whole.expression()
    if whole.terms:
        return ex.add(whole.expression(), simplify(ex.floordiv(rest.expression(), divisor), facts))
    for factor in sorted({math.gcd(n, divisor) for n in rest.terms.values()} - {1}, reverse=True):
        if (parts := _split(value, factor, facts)) and parts[2]:
            return simplify(ex.floordiv(parts[0].expression(), divisor // factor), facts)
    return None


def _remainder(value: ir.Expr, divisor: int, facts: Facts) -> ir.Expr | None:
    if facts.divides(divisor, value):
        return ex.ZERO
    if (inner := _by("mod")(value)) > divisor and inner % divisor == 0:
        return simplify(ex.mod(walk.operands(value)[0], divisor), facts)
    if not (parts := _split(value, divisor, facts)):
        return None
    whole, rest, settled = parts
    if settled:
        return rest.expression()
    if whole.terms:
        return simplify(ex.mod(rest.expression(), divisor), facts)
    for factor in sorted({math.gcd(n, divisor) for n in rest.terms.values()} - {1}, reverse=True):
        if (parts := _split(value, factor, facts)) and parts[2] and parts[1].terms:
            upper = simplify(ex.mod(parts[0].expression(), divisor // factor), facts)
            return ex.add(ex.mul(upper, factor), parts[1].expression())
    return None


def _recombined(total: ir.Op) -> ir.Expr | None:
    form = affine.linear(total)
    for term, weight in form.terms.items():
        if divisor := _by("mod")(term):
            value = walk.operands(term)[0]
            if form.terms.get(quotient := ex.floordiv(value, divisor)) == weight * divisor:
                parts = Linear({term: 1, quotient: divisor}, 0)
                return form.plus(parts, -weight).plus(affine.linear(value), weight).expression()
    return None
