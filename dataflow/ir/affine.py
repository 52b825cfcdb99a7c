"""Index expressions as sums of terms, and the ranges that they can take."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TypeAlias

from corelane.dataflow import ir
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir.dtypes import int64

Interval: TypeAlias = tuple[int, int]  # both ends included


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
        result: ir.Expr = ex.ZERO
        for term, weight in self.terms.items():
            result = ex.add(result, ex.mul(term, weight))
        return ex.add(result, self.offset)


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


def interval(node: ir.Expr, known: Mapping[ir.Expr, Interval]) -> Interval:
    """Bounds on an integer or bool expression, given those of some variables and core indices."""
    low, high = node.dtype.limits
    found = _unwrapped(node, known)
    return found if found and low <= found[0] and found[1] <= high else (low, high)


def _unwrapped(node: ir.Expr, known: Mapping[ir.Expr, Interval]) -> Interval | None:
    match node:
        case ir.Const():
            return int(node.value), int(node.value)
        case ir.Var() | ir.CoreIndex():
            return known.get(node)
        case ir.Cast(bitwise=False) if not node.value.dtype.is_float and node.dtype.is_integer:
            return interval(node.value, known)
        case ir.Where():
            (a, b), (c, d) = interval(node.then, known), interval(node.otherwise, known)
            return min(a, c), max(b, d)
        case ir.Op(name="neg"):
            a, b = interval(node.args[0], known)
            return -b, -a
        case ir.Op(args=(left, right)) if node.dtype.is_integer:
            return _binary(node.name, interval(left, known), interval(right, known))
    return None


def _binary(name: str, left: Interval, right: Interval) -> Interval | None:
    (a, b), (c, d) = left, right
    match name:
        case "add":
            return a + c, b + d
        case "sub":
            return a - d, b - c
        case "min":
            return min(a, c), min(b, d)
        case "max":
            return max(a, c), max(b, d)
        case "mod" if c >= 0 and d > 0:  # a divisor of zero gives zero
            return 0, d - 1 if a < 0 else min(b, d - 1)
        case "and" if a >= 0 or c >= 0:
            return 0, min(high for low, high in (left, right) if low >= 0)
        case "mul":
            corners = [x * y for x in left for y in right]
        case "floordiv" if c > 0:
            corners = [x // y for x in left for y in right]
        case "shr" if c >= 0 and d < 64:
            corners = [x >> y for x in left for y in right]
        case _:
            return None
    return min(corners), max(corners)


def launch_intervals(launch: ir.Launch) -> dict[ir.Expr, Interval]:
    return {ir.CoreIndex(axis): (0, size - 1) for axis, size in enumerate(launch.grid)}


def loop_interval(loop: ir.For, known: Mapping[ir.Expr, Interval]) -> Interval:
    """The values that a loop's variable takes in its body."""
    start, stop, step = interval(loop.start, known), interval(loop.stop, known), ex.constant(loop.step)
    if step is not None and step < 0:
        return min(stop[0] + 1, start[1]), start[1]
    last = max(stop[1] - 1, start[0])
    if step is not None and start[0] == start[1]:
        last -= (last - start[0]) % step
    return start[0], last
