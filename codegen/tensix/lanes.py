"""Expressions as graphs for the vector unit.

Every float is a float32, and every integer has 32 bits. What the unit cannot compute becomes an input, which the
caller has a processor prepare.
"""

from __future__ import annotations

import math
import struct
from collections.abc import Callable, Sequence

from corelane.codegen.tensix import isa, numerics
from corelane.codegen.tensix.numerics import EXPONENT, MANTISSA, SIGN
from corelane.codegen.tensix.sfpu import Graph, Node
from corelane.dataflow import ir
from corelane.dataflow.ir.dtypes import DType, bool_, float32, uint32

SMALL_DIVIDEND_BITS = 15


class Unsupported(Exception):
    """The vector unit cannot do this. The message says what, for the build report."""


def _float_of(node: Node) -> float | None:
    return struct.unpack("f", struct.pack("I", node.number))[0] if node.op == "constant" else None


def _is_finite(node: Node) -> bool:
    return (value := _float_of(node)) is not None and math.isfinite(value)


class Operations:
    """The rows of the operations table, and casts."""

    def __init__(self, graph: Graph) -> None:
        self.g = graph

    def constant(self, node: ir.Const) -> Node:
        if node.dtype.is_float:
            return self._float(node.value)
        return self.g.constant(SIGN * bool(node.value) if node.dtype is bool_ else int(node.value))

    def _float(self, value: float) -> Node:
        return self.g.constant(struct.unpack("I", struct.pack("f", value))[0])

    def apply(self, name: str, dtype: DType, args: Sequence[Node]) -> Node:
        if name == "ne":
            return self.g("not", self.apply("eq", dtype, args))
        if dtype.is_float:
            return self._on_floats(name, args)
        if dtype is bool_:
            return self._on_truths(name, args)
        result = self._on_integers(name, dtype, args)
        return result if name in ("eq", "lt", "le") else self._wrapped(result, dtype)

    def cast(self, x: Node, source: DType, target: DType) -> Node:
        g = self.g
        if source is target:
            return x
        if source is bool_:
            one = self.constant(ir.Const(1, target))
            return g("choose", x, one, g.constant(0)) if target.is_float else g("shift", x, number=-31)
        if target is bool_:
            return self.apply("ne", source, [x, g.constant(0)])
        if target.is_narrow:
            return self._on_floats(target.name, [self.cast(x, source, float32)])
        if source.is_float == target.is_float:
            return x if target.is_float else self._wrapped(x, target)
        if source.is_float:
            if target.bits > 32:
                raise Unsupported(f"a cast from {source} to {target}")
            return self._expanded(numerics.truncation(target), [x])
        if source is uint32:  # the sum is the only rounding
            upper, lower = g("shift", x, number=-16), g("and", x, g.constant(0xFFFF))
            return g("mad", g("to_float", upper), self._float(65536), g("to_float", lower))
        size = g("magnitude", x)  # the conversion reads a sign and a magnitude
        converted = g("to_float", g("or", size, g("and", x, g.constant(SIGN))))
        return g("choose", size, self._float(-(2.0**31)), converted)

    def _formula(self, name: str, args: Sequence[Node]) -> Node:
        return self._expanded(numerics.formula(name, len(args)), args)

    def _expanded(self, formula: numerics.Formula, args: Sequence[Node]) -> Node:
        parameters, body = formula
        done = dict(zip(map(id, parameters), args, strict=True))

        def value(node: ir.Expr) -> Node:
            if id(node) not in done:
                done[id(node)] = self.combine(node, value)
            return done[id(node)]

        return value(body)

    def combine(self, node: ir.Expr, value: Callable[[ir.Expr], Node]) -> Node:
        """An expression, given a way to get its operands."""
        match node:
            case ir.Const():
                return self.constant(node)
            case ir.Op():
                return self.apply(node.name, node.args[0].dtype, [value(arg) for arg in node.args])
            case ir.Where():
                return self.g("choose", *map(value, (node.condition, node.then, node.otherwise)))
            case ir.Cast(bitwise=True):
                return self._wrapped(value(node.value), node.dtype)
            case ir.Cast():
                return self.cast(value(node.value), node.value.dtype, node.dtype)
        raise Unsupported("a read")

    # Floats. Adding MANTISSA to a float's bits flips its sign only if it is a NaN.

    def _past_nan(self, x: Node) -> Node:
        return self.g("add", x, self.g.constant(MANTISSA))

    def _is_nan(self, x: Node) -> Node:
        return self.g("xor", self._past_nan(x), x)

    def _difference(self, a: Node, b: Node) -> Node:
        if b.op == "constant":
            return self._sum(a, self.g("negate", b))
        if factors := self._factors(b):
            return self.g("mad", factors[0], self.g("negate", factors[1]), a)
        return self.g("mad", b, self._float(-1), a)

    def _factors(self, x: Node) -> tuple[Node, ...]:
        return x.args[:2] if x.op == "mad" and x.args[2] is self.g.constant(0) else ()

    def _sum(self, a: Node, b: Node) -> Node:
        a, b = (b, a) if self._factors(b) else (a, b)
        return self.g("mad", *(self._factors(a) or (a, self._float(1))), b)

    def _gap(self, a: Node, b: Node) -> Node:
        """`a - b` for a comparison, which must see each operand rounded, and which reads the result's sign."""
        return self.g("mad", b, self._float(-1), a, number=isa.NO_MINUS_ZERO)

    def _on_floats(self, name: str, args: Sequence[Node]) -> Node:
        g, a, b = self.g, args[0], args[-1]
        match name:
            case "add":
                return self._sum(a, b)
            case "sub":
                return self._difference(a, b)
            case "mul":
                return g("mad", *((b, a) if a.op == "constant" else (a, b)), g.constant(0))
            case "neg":
                return g("negate", a)
            case "div" if b.op == "constant" and not b.number & MANTISSA and 0 < b.number & EXPONENT < 254 << 23:
                return g("mad", a, self._float(1 / (_float_of(b) or 1)), g.constant(0))
            case "div" if a.op == "constant" and abs(_float_of(a) or 0) < 2:
                return self._formula("div_small", args)
            case "pow" if _float_of(b) == 2:
                return g("mad", a, a, g.constant(0))
            case "lt":  # equal infinities leave a NaN, which gives the right answer here
                gap = self._gap(a, b)
                return g("and", self._past_nan(gap), gap)
            case "le" if _is_finite(a) or _is_finite(b):
                gap = self._gap(b, a)
                return g("not", g("or", self._past_nan(gap), gap))
            case "le":
                return g("or", self._on_floats("lt", args), self._on_floats("eq", args))
            case "eq":
                return self._equal(a, b)
            case "min" | "max":
                # The unit orders NaNs beyond the infinities, by their sign, so one may come out at the wrong end.
                wanted, other = (g(op, a, b) for op in ("least", "greatest")[:: 1 if name == "min" else -1])
                return g("choose", self._is_nan(other), other, wanted)
        return self._formula(name, args)

    def _equal(self, a: Node, b: Node) -> Node:
        g = self.g
        if a is b:
            return g("not", self._is_nan(a))
        if _is_finite(a) or _is_finite(b):
            return g.is_zero(self._gap(a, b))
        same = g("and", g.is_zero(g("xor", a, b)), g("not", self._is_nan(a)))
        return same if "constant" in (a.op, b.op) else g("or", same, g.is_zero(self._gap(a, b)))

    # Truths and integers.

    def _on_truths(self, name: str, args: Sequence[Node]) -> Node:
        g, a, b = self.g, args[0], args[-1]
        if name in ("lt", "le"):
            return g("and" if name == "lt" else "or", g("not", a), b)
        return g("not", g("xor", a, b)) if name == "eq" else g({"min": "and", "max": "or"}.get(name, name), *args)

    def _wrapped(self, x: Node, dtype: DType) -> Node:
        if dtype.bits >= 32:
            return x
        g, low = self.g, self.g.constant(dtype.limits[0])
        return g("add", g("and", g("subtract", x, low), g.constant((1 << dtype.bits) - 1)), low)

    def _less(self, a: Node, b: Node, dtype: DType) -> Node:
        g, gap = self.g, self.g("subtract", a, b)
        return g("choose", g("xor", a, b), b if dtype is uint32 else a, gap)

    def _on_integers(self, name: str, dtype: DType, args: Sequence[Node]) -> Node:
        g, a, b = self.g, args[0], args[-1]
        if name in ("add", "mul") and a.op == "constant":
            a, b = b, a
        known = b.number if b.op == "constant" else None
        match name:
            case "add" | "and" | "or" | "xor":
                return g(name, a, b)
            case "sub":
                return g("subtract", a, b) if known is None else g("add", a, g.constant(-known))
            case "not":
                return g("not", a)
            case "neg":
                return g("subtract", g.constant(0), a)
            case "abs":
                return a if dtype is uint32 else g("magnitude", a)
            case "after":
                return g("after", *args)
            case "funnel":
                upper, lower = g("shift_by", b, a), g("shift", args[1], number=-1)
                return g("or", upper, g("shift_by", g("add", b, g.constant(-31)), lower))
            case "eq":
                return g.is_zero(g("xor", a, b))
            case "lt":
                return a if known == 0 and dtype.kind == "int" else self._less(a, b, dtype)
            case "le":
                return g("not", self._less(b, a, dtype))
            case "min" | "max":
                return g("choose", self._less(a, b, dtype), *((a, b) if name == "min" else (b, a)))
            case "mul" if known is not None:
                return g.times(a, known - (known & SIGN) * 2)
            case "shl" if known is not None and known < 32:
                return g("shift", a, number=known)
            case "shr" if known is not None and known < 32:
                return self._shifted_right(a, known, dtype)
            case "shl" | "shr":
                return self._shifted_by(a, b, name == "shl", dtype)
            case "floordiv" | "mod" if known is not None and known.bit_count() == 1 and known != SIGN:
                if name == "mod":
                    return g("and", a, g.constant(known - 1))
                return self._shifted_right(a, known.bit_length() - 1, dtype)
        raise Unsupported(f"integer `{name}`")

    def product(self, a: Node, b: Node, bits: int, dtype: DType) -> Node:
        """By shifts and additions, for each of the low bits of `b`."""
        g, total = self.g, self.g.constant(0)
        for bit in reversed(range(bits)):
            total = g("shift", total, number=1) if total.args else total
            total = g("choose", g("shift", b, number=31 - bit), g("add", a, total), total)
        return self._wrapped(total, dtype)

    def divided(self, x: Node, divisor: int, bits: int) -> tuple[Node, Node]:
        """The quotient and the remainder of a number of few bits, by Granlund and Montgomery's multiplication."""
        g, shift = self.g, bits + divisor.bit_length()
        quotient = (
            g.constant(0) if divisor >> bits else g("shift", g.times(x, (1 << shift) // divisor + 1), number=-shift)
        )
        return quotient, g("subtract", x, g.times(quotient, divisor)) if quotient.args else x

    def _shifted_by(self, x: Node, count: Node, left: bool, dtype: DType) -> Node:
        g, zero = self.g, self.g.constant(0)
        signs = zero if left or dtype.kind == "uint" else g("choose", x, g.constant(-1), zero)
        size = x if signs is zero else g("xor", x, signs)
        moved = g("shift_by", count if left else g("subtract", zero, count), size)
        moved = g("choose", g("add", g("shift", count, number=-5), g.constant(-1)), moved, zero)  # it is from 0 to 31
        return moved if signs is zero else g("xor", moved, signs)

    def _shifted_right(self, x: Node, count: int, dtype: DType) -> Node:
        g = self.g
        if dtype.kind == "uint":
            return g("shift", x, number=-count)
        return g("add", g("shift", g("xor", x, g.constant(SIGN)), number=-count), g.constant(-(SIGN >> count)))
