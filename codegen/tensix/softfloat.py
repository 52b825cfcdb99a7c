"""Scalar arithmetic that the RISC-V processors lack, as functions of integers: floats, and 64-bit division."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

from corelane.codegen.llvm import builder as llvm
from corelane.codegen.llvm.builder import Value
from corelane.codegen.llvm.scalar import Lowering
from corelane.codegen.tensix import numerics
from corelane.codegen.tensix.numerics import Formula
from corelane.dataflow import ir
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir.dtypes import DType, bool_, float32, float64, int32, integer, uint64
from corelane.dataflow.ir.formulas import Term, call, helper, where


class _Format:
    """An IEEE 754 binary format, and the unsigned integer that holds it."""

    def __init__(self, dtype: DType, stored: int) -> None:
        self.dtype, self.word, self.width, self.stored = dtype, integer(dtype.bits, signed=False), dtype.bits, stored
        self.sign, self.bias = 1 << dtype.bits - 1, (1 << dtype.bits - stored - 2) - 1
        self.infinity = 2 * self.bias + 1 << stored
        self.nan = self.infinity | 1 << stored - 1
        self.guard = dtype.bits - 2 - stored  # the digits that `assembled` rounds away

    def assembled(self, power: Term, digits: Term) -> Term:
        """The bits of `digits * 2 ** power`, rounded to even. The lowest digit stands for all that were lost."""
        shift = helper("leading_zeros", digits) - 1
        digits, exponent = digits << shift, power - shift.to(int32) + (self.bias + self.width - 2)
        rounded = digits + ((1 << self.guard - 1) - 1) + (digits >> self.guard & 1) >> self.guard
        bits = ((exponent - 1).to(self.word) << self.stored) + rounded
        return where(digits.equals(0) | (exponent <= 0), 0, where(exponent > 2 * self.bias, self.infinity, bits))

    def shifted(self, digits: Term, count: Term | int) -> Term:
        kept = digits >> count
        return (kept | (kept << count).differs(digits).to(digits.dtype)).to(self.word)

    def signed(self, sign: Term, invalid: Term, infinite: Term, size: Term) -> Term:
        return where(invalid, self.nan, where(infinite, self.infinity, size) | sign).bits(self.dtype)


_FORMATS = {float32: _Format(float32, 23), float64: _Format(float64, 52)}


class _Parts:
    """A float taken apart: its size is `digits * 2 ** power`. A subnormal one is zero."""

    def __init__(self, value: Term) -> None:
        self.format = form = _FORMATS[value.dtype]
        bits, one = value.bits(form.word), 1 << form.stored
        self.sign, self.size = bits & form.sign, bits & form.sign - 1
        self.power = (self.size >> form.stored).to(int32) - (form.bias + form.stored)
        self.zero, self.infinite, self.nan = self.size < one, self.size.equals(form.infinity), self.size > form.infinity
        self.digits = where(self.zero, 0, bits & one - 1 | one)


def _add(x: Term, y: Term) -> Term:
    a, b, form = _Parts(x), _Parts(y), _FORMATS[x.dtype]
    big, small, room = _Parts(where(a.size < b.size, y, x)), _Parts(where(a.size < b.size, x, y)), form.guard - 1
    addend = form.shifted(small.digits << room, call("min", big.power - small.power, form.width - 1).to(form.word))
    total = where(a.sign.equals(b.sign), (big.digits << room) + addend, (big.digits << room) - addend)
    sign, invalid = where(total.equals(0), a.sign & b.sign, big.sign), big.nan | small.infinite & a.sign.differs(b.sign)
    return form.signed(sign, invalid, big.infinite, form.assembled(big.power - room, total))


def _multiply(x: Term, y: Term) -> Term:
    a, b, form = _Parts(x), _Parts(y), _FORMATS[x.dtype]
    if x.dtype is float32:
        dropped, digits = 17, form.shifted(a.digits.to(uint64) * b.digits.to(uint64), 17)
    else:  # by halves, whose products fit
        (a_high, a_low), (b_high, b_low) = ((each.digits >> 26, each.digits & (1 << 26) - 1) for each in (a, b))
        low = a_low * b_low
        middle = a_high * b_low + a_low * b_high + (low >> 26)
        lost = (middle << 46 | low << 38).differs(0).to(uint64)
        dropped, digits = 44, (a_high * b_high << 8) + (middle >> 18) | lost
    invalid = a.nan | b.nan | a.infinite & b.zero | a.zero & b.infinite
    size = form.assembled(a.power + b.power + dropped, digits)
    return form.signed(call("xor", a.sign, b.sign), invalid, a.infinite | b.infinite, size)


def _divide(x: Term, y: Term) -> Term:
    a, b, form = _Parts(x), _Parts(y), _FORMATS[x.dtype]
    places = form.width - 4
    digits = helper("long_quotient", a.digits, b.digits, places)
    size = where(b.infinite, 0, form.assembled(a.power - b.power - places, digits))
    invalid = a.nan | b.nan | a.zero & b.zero | a.infinite & b.infinite
    return form.signed(call("xor", a.sign, b.sign), invalid, a.infinite | b.zero, size)


def _compare(name: str, x: Term, y: Term) -> Term:
    a, b = _Parts(x), _Parts(y)
    keys = (where(p.zero, 0, where(p.sign.equals(0), p.size, -p.size)).to(integer(x.dtype.bits)) for p in (a, b))
    return call(name, *keys) & call("not", a.nan | b.nan)


def _from_integer(dtype: DType, n: Term) -> Term:
    form, size = _FORMATS[dtype], where(n < 0, -n.to(uint64), n.to(uint64))
    shift, dropped = helper("leading_zeros", size), 65 - dtype.bits
    bits = form.assembled(dropped - shift.to(int32), form.shifted(size << shift, dropped))
    return where(n < 0, bits | form.sign, bits).bits(dtype)


def _to_integer(dtype: DType, x: Term) -> Term:
    a, (low, high), room = _Parts(x), dtype.limits, 63 - _FORMATS[x.dtype].stored
    size = where(a.power > room, (1 << 64) - 1, a.digits.to(uint64) << room >> (room - a.power).to(uint64))
    return where(a.nan, 0, where(a.sign.equals(0), call("min", size, high), -call("min", size, -low))).to(dtype)


def _to_float(dtype: DType, x: Term) -> Term:
    a, form, dropped = _Parts(x), _FORMATS[dtype], 23 if dtype is float32 else 0
    sign = a.sign.differs(0).to(form.word) << form.width - 1
    return form.signed(sign, a.nan, a.infinite, form.assembled(a.power + dropped, form.shifted(a.digits, dropped)))


def _root(x: Term) -> Term:
    a = _Parts(x)
    digits = helper("long_root", a.digits << (a.power & 1).to(uint64))
    size = a.format.assembled((a.power >> 1) - 29, digits)
    return a.format.signed(a.sign, a.nan | (x < 0), a.infinite, size)


def _remainder(x: Term, y: Term) -> Term:
    a, b = _Parts(x), _Parts(y)
    rest = helper("long_remainder", a.digits, b.digits, call("max", a.power - b.power, 0).to(uint64))
    size = where(a.size < b.size, a.size, a.format.assembled(b.power, rest))
    return where(a.nan | b.nan | a.infinite | b.zero, a.format.nan, size | a.sign).bits(x.dtype)


def _long_root(f: llvm.Function, digits: Value) -> Value:
    """`sqrt(digits) * 2 ** 29` for a number of 54 bits, a bit at a time. The lowest stands for all that were lost."""
    root, rest, left = (f.variable("i64", start) for start in (llvm.i64(0), llvm.i64(0), f.binary("shl", digits, 10)))
    with f.loop(0, 55, type="i32"):
        so_far, more = f.load("i64", root), f.load("i64", left)
        brought = f.binary("or", f.binary("shl", f.load("i64", rest), 2), f.binary("lshr", more, 62))
        trial = f.binary("or", f.binary("shl", so_far, 2), 1)
        goes = f.compare("uge", brought, trial)
        f.store(f.select(goes, f.binary("sub", brought, trial), brought), rest)
        f.store(f.binary("or", f.binary("shl", so_far, 1), f.convert("zext", goes, "i64")), root)
        f.store(f.binary("shl", more, 2), left)
    lost = f.convert("zext", f.compare("ne", f.load("i64", rest), 0), "i64")
    return f.binary("or", f.binary("shl", f.load("i64", root), 1), lost)


def _long_quotient(f: llvm.Function, a: Value, b: Value, shift: Value) -> Value:
    """`(a << shift) // b`, where `a` is less than twice `b`. The lowest digit stands for all that were lost."""
    quotient, rest = f.variable(a.type, llvm.literal(a.type, 0)), f.variable(a.type, a)
    with f.loop(0, f.add(f.convert("trunc", shift, "i32"), 1), type="i32"):
        left = f.load(a.type, rest)
        goes = f.compare("uge", left, b)
        f.store(f.binary("shl", f.select(goes, f.binary("sub", left, b), left), 1), rest)
        f.store(f.binary("or", f.binary("shl", f.load(a.type, quotient), 1), f.convert("zext", goes, a.type)), quotient)
    return f.binary("or", f.load(a.type, quotient), f.convert("zext", f.compare("ne", f.load(a.type, rest), 0), a.type))


def _long_remainder(f: llvm.Function, a: Value, b: Value, shift: Value) -> Value:
    """`(a << shift) % b`, where `a` is less than twice `b`."""

    def reduced(x: Value) -> Value:
        return f.select(f.compare("uge", x, b), f.binary("sub", x, b), x)

    rest = f.variable("i64", reduced(a))
    with f.loop(0, f.convert("trunc", shift, "i32"), type="i32"):
        f.store(reduced(f.binary("shl", f.load("i64", rest), 1)), rest)
    return f.load("i64", rest)


_LOOPS: dict[str, Callable[..., Value]] = {
    "long_quotient": _long_quotient,
    "long_root": _long_root,
    "long_remainder": _long_remainder,
}
_FOR_FLOAT64: dict[str, Callable[..., Term]] = {"sqrt": _root, "fmod": _remainder}
_PRIMITIVES: dict[str, Callable[..., Term]] = {
    "add": _add,
    "sub": lambda a, b: a + -b,
    "mul": _multiply,
    "div": _divide,
    "neg": lambda x: call("xor", x.bits(_FORMATS[x.dtype].word), _FORMATS[x.dtype].sign).bits(x.dtype),
    "ne": lambda a, b: call("not", a.equals(b)),
    "min": lambda a, b: where((a < b) | a.differs(a), a, b),
    "max": lambda a, b: where((a > b) | a.differs(a), a, b),
    **{name: partial(_compare, name) for name in ("eq", "lt", "le")},
}


class SoftFloat(Lowering):
    """Each float operation is a call. Narrow floats are held as float32."""

    def leaf(self, node: ir.Var | ir.CoreIndex | ir.SlotNumber) -> Value:
        raise AssertionError("a formula has only its parameters")

    def load(self, node: ir.Load) -> Value:
        raise AssertionError("a formula has only its parameters")

    def constant(self, node: ir.Const) -> Value:
        return super().constant(ex.const(node.value, node.dtype.widened))

    def operation(self, name: str, dtype: DType, args: Sequence[Value]) -> Value:
        if name == "leading_zeros":
            return self.f.call(args[0].type, f"llvm.ctlz.{args[0].type}", args[0], Value("i1", "false"))
        if name in _LOOPS:
            return _LOOPS[name](self.f, *args)
        if not dtype.is_float:
            return super().operation(name, dtype, args)
        own = _PRIMITIVES.get(name) or (_FOR_FLOAT64.get(name) if dtype is float64 else None)
        formula = numerics.applied(own, *[dtype] * len(args)) if own else numerics.formula(name, len(args), dtype)
        return self._call(f"{dtype}.{name}", formula, args)

    def cast(self, value: Value, source: DType, target: DType) -> Value:
        if source is target or source.widened is target:
            return value
        if target.is_narrow:
            return self.operation(target.name, float32, [self.cast(value, source, float32)])
        source = source.widened
        if target is bool_ or not (source.is_float or target.is_float):
            return super().cast(value, source, target)
        convert = _from_integer if not source.is_float else _to_float if target.is_float else _to_integer
        return self._call(f"{source}.to.{target}", numerics.applied(partial(convert, target), source), [value])

    def _call(self, name: str, formula: Formula, args: Sequence[Value]) -> Value:
        # Floats cross as integers, or LLVM would recognise tests on their bits, and call a library for them.
        def bits(type: str) -> str:
            return {"float": "i32", "double": "i64"}.get(type, type)

        result = llvm.register_type(formula[1].dtype)
        if name not in self.f.module.functions:
            f = self.f.module.function(name, [bits(arg.type) for arg in args], bits(result), "internal", "nounwind")
            parameters = [f.convert("bitcast", given, arg.type) for given, arg in zip(f.args, args, strict=True)]
            f.emit(f"ret {f.convert('bitcast', SoftFloat(f).expand(formula, parameters), bits(result))}")
        value = self.f.call(bits(result), name, *(self.f.convert("bitcast", arg, bits(arg.type)) for arg in args))
        return self.f.convert("bitcast", value, result)


DIVISIONS = {
    "__udivdi3": (False, False),
    "__umoddi3": (False, True),
    "__divdi3": (True, False),
    "__moddi3": (True, True),
}
"""What LLVM calls for 64-bit division: whether each is signed, and whether it gives the remainder."""


def define_division(module: llvm.Module, name: str) -> None:
    signed, gives_rest = DIVISIONS[name]
    f = module.function(name, ["i64", "i64"], "i64", suffix="nounwind noinline")
    a, b = (f.select(f.compare("slt", x, 0), f.binary("sub", 0, x), x) if signed else x for x in f.args)
    quotient, rest = f.variable("i64", a), f.variable("i64", llvm.i64(0))
    for small in f.branches(f.compare("ult", f.binary("or", a, b), 1 << 32)):
        if small:
            for opcode, place in (("udiv", quotient), ("urem", rest)):
                f.store(
                    f.convert("zext", f.binary(opcode, *(f.convert("trunc", x, "i32") for x in (a, b))), "i64"), place
                )
            continue
        with f.loop(0, 64, type="i32"):
            digits, before = f.load("i64", quotient), f.load("i64", rest)
            trial = f.binary("or", f.binary("shl", before, 1), f.binary("lshr", digits, 63))
            goes = f.binary("or", f.compare("uge", trial, b), f.compare("slt", before, 0))
            f.store(f.select(goes, f.binary("sub", trial, b), trial), rest)
            f.store(f.binary("or", f.binary("shl", digits, 1), f.convert("zext", goes, "i64")), quotient)
    result = f.load("i64", rest if gives_rest else quotient)
    if signed:
        negative = f.compare("slt", f.args[0] if gives_rest else f.binary("xor", *f.args), 0)
        result = f.select(negative, f.binary("sub", 0, result), result)
    f.emit(f"ret {result}")
