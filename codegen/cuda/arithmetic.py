"""Expressions on a GPU: its own conversions and special functions, and 32-bit indices where those suffice."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

from corelane.codegen.cuda import ptx
from corelane.codegen.cuda.precision import FastMath
from corelane.codegen.llvm.builder import Function, Value, literal
from corelane.codegen.llvm.scalar import Lowering
from corelane.dataflow import ir
from corelane.dataflow.analysis.facts import Facts
from corelane.dataflow.analysis.ranges import ANY_POWER, alignment
from corelane.dataflow.ir import affine
from corelane.dataflow.ir.dtypes import DType, bfloat16, float8_e4m3fn, float16, float32, int32, int64, uint32
from corelane.dataflow.ir.formulas import Term, call, where

_LN2_HIGH = 0.693147182464599609375  # ln 2 as a float32
_HALVES = {float16: "f16", bfloat16: "bf16"}


def fits32(low: int, high: int) -> bool:
    return low > -(1 << 31) and high < 1 << 31


@cache
def _coarse_erf() -> tuple[tuple[ir.Var], ir.Expr]:
    """`1 - 2**(x * polynomial)`, which is within 1e-6 of erf and half the cost of the accurate formula."""
    import numpy as np

    points = np.linspace(0.01, 4, 400)
    tails = np.array([math.erfc(point) for point in points])
    *others, top = map(
        float, np.polynomial.polynomial.polyfit(points, np.log2(tails) / points, 4, w=tails * (points + 0.1))
    )
    x = Term(parameter := ir.Var(".0", float32))
    a = call("min", abs(x), 4)
    power = a * top
    for coefficient in reversed(others):
        power = (power + coefficient) * a
    rest = call("exp2", power)
    return (parameter,), where(a < 2.0**-7, x * (2 / math.sqrt(math.pi)), call("copysign", 1 - rest, x)).expr


class Index(NamedTuple):
    """`value + offset`. The offset is kept apart so that it can end up inside an instruction's address."""

    value: Value | None = None  # i32 if its range allows, else i64
    offset: int = 0
    low: int = 0  # the range of `value`
    high: int = 0
    multiple: int = ANY_POWER  # a power of two that divides `value`

    def plus(self, offset: int) -> Index:
        return Index(self.value, self.offset + offset, self.low, self.high, self.multiple)

    @property
    def alignment(self) -> int:
        return min(self.multiple, alignment(self.offset))


class Arithmetic(Lowering):
    def __init__(self, function: Function, facts: Facts, converts_float8: bool) -> None:
        super().__init__(function)
        self._converts_float8 = converts_float8
        self.facts, self.fast_math = facts, FastMath()  # of the statement that is being emitted
        self.bound: dict[ir.Expr, Index] = {}  # the indices of the map that is being emitted
        self.definitions: dict[ir.Var, ir.Expr] = {}  # that map's variables that are sums of its indices
        self._rounded: dict[str, tuple[DType, Value]] = {}  # narrow floats, with the float32 that each came from
        self._unpacked: dict[str, tuple[Value, int]] = {}  # halves of words, with the word and the shift
        self._forms: dict[int, tuple[object, affine.Linear]] = {}
        self._in_formula = False

    # Indices.

    def form(self, node: ir.Expr) -> affine.Linear:
        if id(node) not in self._forms:
            self._forms[id(node)] = node, affine.linear(node, self.definitions)
        return self._forms[id(node)][1]

    def define(self, definitions: dict[ir.Var, ir.Expr]) -> None:
        self.definitions, self._forms = definitions, {}

    def index(self, node: ir.Expr) -> Index:
        form = self.form(node)
        result = Index(offset=form.offset)
        for term, weight in form.terms.items():
            result = self.sum(result, self._term(term), weight)
        return result

    def _term(self, term: ir.Expr) -> Index:
        if isinstance(term, ir.Var) and term in self.bound:
            return self.bound[term]
        if self.bound and (quotient := self._quotient(term)):
            return quotient
        low, high = self.facts.interval(term)
        value = ptx.resized(self.f, self.value(term), "i32" if fits32(low, high) else "i64", signed=True)
        return Index(value, 0, low, high, self.facts.alignment(term))

    def _quotient(self, term: ir.Expr) -> Index | None:
        """Division by a power of two, where the offset and the alignment come through it."""
        match term:
            case ir.Op("floordiv", (dividend, ir.Const(int(divisor)))) if (
                1 < divisor < 2**31 and divisor.bit_count() == 1
            ):
                whole = self.index(dividend)
                exact = whole.multiple >= divisor or whole.offset % divisor == 0
                if whole.value and exact and fits32(whole.low, whole.high) and fits32(whole.offset, whole.offset):
                    value = self.f.binary("ashr", whole.value, divisor.bit_length() - 1)
                    offset, low, high, multiple = (number // divisor for number in whole[1:])
                    return Index(value, offset, low, high, multiple or 1)
        return None

    def sum(self, a: Index, b: Index, weight: int = 1) -> Index:
        """`a + weight * b`."""
        if b.value is None or not weight:
            return a.plus(b.offset * weight)
        least, most = sorted((b.low * weight, b.high * weight))
        low, high = a.low + least, a.high + most
        small = fits32(low, high) and fits32(least, most) and fits32(a.low, a.high) and fits32(weight, weight)
        type, flags = ("i32", " nsw") if small else ("i64", "")
        value = ptx.resized(self.f, b.value, type, signed=True)
        value = value if weight == 1 else self.f.binary("mul" + flags, value, weight)
        if a.value:
            value = self.f.binary("add" + flags, ptx.resized(self.f, a.value, type, signed=True), value)
        if max(-low, high) >> 62:  # it may have wrapped
            low, high = int64.limits
        return Index(value, a.offset + b.offset * weight, low, high, min(a.multiple, b.multiple * alignment(weight)))

    def whole(self, index: Index, type: str = "i64") -> Value:
        if index.value is None:
            return literal(type, index.offset)
        return self.f.add(ptx.resized(self.f, index.value, type, signed=True), index.offset)

    def below(self, index: Index, size: int | Value) -> Value | None:
        """Whether `0 <= index < size`; None if that is certain."""
        low, high = index.low + index.offset, index.high + index.offset
        if isinstance(size, int) and low >= 0 and high < size:
            return None
        small = isinstance(size, int) and fits32(low, max(high, size))
        return self.f.compare("ult", self.whole(index, "i32" if small else "i64"), size)

    def both(self, *conditions: Value | None) -> Value | None:
        result = None
        for condition in filter(None, conditions):
            result = self.f.binary("and", result, condition) if result else condition
        return result

    # Expressions.

    def _evaluate(self, node: ir.Expr, done: dict[int, Value]) -> Value:
        if isinstance(node, ir.Op) and node.args[0].dtype is int64 and node.name not in ("shl", "shr"):
            if id(node) not in done and not self._in_formula:
                if compared := self._compared(node):
                    done[id(node)] = compared
                elif all(fits32(*self.facts.interval(part)) for part in (*node.args, node)):
                    done[id(node)] = self._narrowly(node, done)
        if isinstance(node, ir.Cast) and node.bitwise and node.dtype is float32 and not self._in_formula:
            self._insert_field(node.value, done)
        return super()._evaluate(node, done)

    def _insert_field(self, node: ir.Expr, done: dict[int, Value]) -> None:
        match node:
            case ir.Op("or" | "xor" as name, (ir.Op("and", (a, b)), c)) if id(node) not in done:
                value, mask, other = (self._evaluate(part, done) for part in (a, b, c))
                done[id(node)] = ptx.masked_xor(self.f, value, mask, other, name == "xor")

    def _compared(self, node: ir.Op) -> Value | None:
        """A comparison in a map, made so that a thread's elements share all of it but a 32-bit constant."""
        f, ends = self.f, [abs(end) for part in node.args for end in self.facts.interval(part)]
        if not self.bound or node.name not in ("lt", "le", "eq", "ne") or max(ends) >> 60:
            return None
        gap = self.sum(self.index(node.args[0]), self.index(node.args[1]), -1)
        if gap.value is None or abs(gap.offset) >= 1 << 30:
            return None
        value = gap.value
        if value.type == "i64":
            value = f.intrinsic("smax", f.intrinsic("smin", value, 1 << 30), -1 << 30)
            value = ptx.one(f, "i32", "cvt.u32.u64 $0, $1;", value, pure=True)  # or LLVM would widen it again
        return f.compare({"lt": "slt", "le": "sle"}.get(node.name, node.name), value, -gap.offset)

    def _narrowly(self, node: ir.Op, done: dict[int, Value]) -> Value:
        f = self.f
        args = [self._shortened(self._evaluate(part, done)) for part in node.args]
        positive = all(self.facts.interval(part)[0] >= 0 for part in node.args)
        result = self.operation(node.name, uint32 if positive else int32, args)
        return result if result.type == "i1" else f.convert("sext", result, "i64")

    def _shortened(self, value: Value) -> Value:
        return self.f.convert("trunc", value, "i32") if value.ref[0] == "%" else Value("i32", value.ref)

    def expand(self, formula: tuple[Sequence[ir.Var], ir.Expr], args: Sequence[Value]) -> Value:
        outer, self._in_formula = self._in_formula, True
        result = super().expand(formula, args)
        self._in_formula = outer
        return result

    def _approximate(self, instruction: str, *args: Value) -> Value:
        places = ", ".join(f"${n}" for n in range(len(args) + 1))
        return ptx.one(self.f, "float", f"{instruction} {places};", *args, pure=True)

    def operation(self, name: str, dtype: DType, args: Sequence[Value]) -> Value:
        f = self.f
        if name == "fmod":
            return self._remainder(*args)
        if name in ("shl", "shr") and dtype.bits == 64 and args[1].ref[0] == "%":
            # LLVM drops the test for a count that is too large, and then the count's upper half.
            count = f.convert("trunc", f.intrinsic("umin", args[1], 64), "i32")
            kind = "b" if name == "shl" else "s" if dtype.kind == "int" else "u"
            return ptx.one(f, "i64", f"{name}.{kind}64 $0, $1, $2;", args[0], count, pure=True)
        if dtype is float32:
            match name:
                case "min" | "max":
                    return f.intrinsic(name + "imum", *args)
                case "exp2":
                    return self._approximate(
                        "ex2.approx.ftz.f32" if self.fast_math.underflow else "ex2.approx.f32", *args
                    )
                case "exp":
                    return self._exponential(args[0])
                case "sigmoid" if self.fast_math.functions:  # its divisor is at least 1, so it needs no scaling
                    divisor = f.binary("fadd", self._exponential(f.op("float", f"fneg {args[0]}")), 1.0)
                    return self._approximate("rcp.approx.ftz.f32", divisor)
                case "erf" if self.fast_math.functions:
                    return self.expand(_coarse_erf(), args)
                case "rsqrt" if self.fast_math.functions:
                    return self._approximate("rsqrt.approx.f32", *args)
                case "div" if self.fast_math.quotients:  # a row often shares the reciprocal
                    reciprocal = self._approximate("div.full.f32", literal("float", 1), args[1])
                    return f.binary("fmul contract", args[0], reciprocal)
        return super().operation(name, dtype, args)

    def _exponential(self, x: Value) -> Value:
        f = self.f
        if self.fast_math.functions:
            return self.operation("exp2", float32, [f.binary("fmul contract", x, 1 / math.log(2))])
        x = f.intrinsic("maximum", x, -200.0)
        power = f.binary("fmul", x, 1 / math.log(2))
        # What rounding `power` lost comes back as a factor. For an infinite x that is NaN, which maxnum drops.
        lost = f.intrinsic("fma", power, _LN2_HIGH - math.log(2), f.intrinsic("fma", power, -_LN2_HIGH, x))
        factor = f.intrinsic("maxnum", f.binary("fadd", lost, 1.0), 0.5)
        return f.binary("fmul", self.operation("exp2", float32, [power]), factor)

    def _remainder(self, a: Value, b: Value) -> Value:
        """C's fmod by long division, in which every step is exact. LLVM's own is not on this machine."""
        f = self.f
        size, unit = f.intrinsic("fabs", a), f.intrinsic("fabs", b)
        defined = f.binary("and", f.compare("olt", size, math.inf), f.compare("ogt", unit, 0.0))
        rest, part = f.variable(a.type, f.select(defined, size, math.nan)), f.variable(a.type, unit)
        grow, shrink, end = f.fresh("grow"), f.fresh("shrink"), f.fresh("end")
        f.jump_unless(f.compare("oge", f.load(a.type, rest), unit), end)
        f.place(grow)
        doubled = f.binary("fmul", f.load(a.type, part), 2.0)
        f.jump_unless(f.compare("ole", doubled, size), shrink)
        f.store(doubled, part)
        f.jump(grow)
        f.place(shrink)
        left, step = f.load(a.type, rest), f.load(a.type, part)
        f.store(f.select(f.compare("oge", left, step), f.binary("fsub", left, step), left), rest)
        f.store(f.binary("fmul", step, 0.5), part)
        f.jump_unless(f.compare("ole", step, unit), shrink)
        f.place(end)
        return f.intrinsic("copysign", f.load(a.type, rest), a)

    def cast(self, value: Value, source: DType, target: DType) -> Value:
        if source is not target and target in _HALVES:
            wide = self.cast(value, source, float32)
            result = ptx.one(self.f, "i16", f"cvt.rn.{_HALVES[target]}.f32 $0, $1;", wide, pure=True)
            self._rounded[result.ref] = target, wide
            return result
        if self._converts_float8 and source is not target and target is float8_e4m3fn:
            wide = self.cast(value, source, float32)
            result = self.f.convert("trunc", self._pair(target, wide, wide), "i8")
            self._rounded[result.ref] = target, wide
            return result
        if self._converts_float8 and source is float8_e4m3fn and target is not source:
            return self.cast(self._widened(value), float32, target)
        if source is bfloat16 and target is float32 and value.ref in self._unpacked:
            word, shift = self._unpacked[value.ref]  # LLVM would take two instructions for the upper half
            text = "and.b32 $0, $1, 0xffff0000;" if shift else "shl.b32 $0, $1, 16;"
            return ptx.one(self.f, "float", text, word, pure=True)
        return super().cast(value, source, target)

    def _widened(self, byte: Value) -> Value:
        """The instruction would drop the sign of a NaN."""
        f = self.f
        pair = ptx.one(f, "i32", "cvt.rn.f16x2.e4m3x2 $0, $1;", f.convert("zext", byte, "i16"), pure=True)
        sign = ptx.from_bits(f, f.convert("sext", byte, "i32"), "float")
        return f.intrinsic("copysign", self.cast(f.convert("trunc", pair, "i16"), float16, float32), sign)

    def _pair(self, dtype: DType, low: Value, high: Value) -> Value:
        kind = f"{_HALVES[dtype]}x2" if dtype in _HALVES else "satfinite.e4m3x2"
        return ptx.one(self.f, f"i{2 * dtype.bits}", f"cvt.rn.{kind}.f32 $0, $1, $2;", high, low, pure=True)

    # Elements in 32-bit words.

    def pack(self, values: Sequence[Value]) -> list[Value]:
        """Words that hold the values in order. Fewer than 32 bits give one narrower integer."""
        f = self.f
        parts = [ptx.to_bits(f, value) for value in values]
        bits = int(parts[0].type[1:])
        if bits == 64:
            return [f.convert("trunc", half, "i32") for part in parts for half in (part, f.binary("lshr", part, 32))]
        each = min(32 // bits, len(parts))
        return [self._word(parts[n : n + each], bits) for n in range(0, len(parts), each)]

    def _word(self, parts: Sequence[Value], bits: int) -> Value:
        f, type = self.f, f"i{bits * len(parts)}"
        rounded = [self._rounded[part.ref] for part in parts if part.ref in self._rounded]
        if len(rounded) == len(parts) and len(parts) % 2 == 0 and len({dtype for dtype, _ in rounded}) == 1:
            pairs = zip(rounded[::2], rounded[1::2], strict=True)
            parts, bits = [self._pair(dtype, low, high) for (dtype, low), (_, high) in pairs], 2 * bits
        word = f.convert("zext", parts[0], type)
        for n, part in enumerate(parts[1:], 1):
            word = f.binary("or", word, f.binary("shl", f.convert("zext", part, type), n * bits))
        return word

    def unpack(self, words: Sequence[Value], bits: int, type: str) -> list[Value]:
        f = self.f
        if bits == 64:
            wide = [f.convert("zext", word, "i64") for word in words]
            parts = [
                f.binary("or", low, f.binary("shl", high, 32)) for low, high in zip(wide[::2], wide[1::2], strict=True)
            ]
        else:
            shifts = range(0, int(words[0].type[1:]), bits)
            parts = [f.convert("trunc", f.binary("lshr", w, n) if n else w, f"i{bits}") for w in words for n in shifts]
            if bits == 16 and len(shifts) == 2:
                self._unpacked |= {part.ref: (words[n // 2], shifts[n % 2]) for n, part in enumerate(parts)}
        return [ptx.from_bits(f, part, type) for part in parts]
