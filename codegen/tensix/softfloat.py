"""Scalar arithmetic that the RISC-V processors lack, as functions of integers: floats, and 64-bit division."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial

from corelane.codegen.llvm import builder as llvm
from corelane.codegen.llvm.builder import Value
from corelane.codegen.llvm.scalar import Lowering
from corelane.codegen.tensix import numerics
from corelane.codegen.tensix.numerics import EXPONENT, MANTISSA, SIGN, Formula
from corelane.dataflow import ir
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir.dtypes import DType, bool_, float32, int32, uint32, uint64
from corelane.dataflow.ir.formulas import Term, call, helper, where

_NAN = 0x7FC00000


class _Parts:
    """A float taken apart. A subnormal one is zero."""

    def __init__(self, bits: Term) -> None:
        self.sign, self.size = bits & SIGN, bits & ~SIGN
        self.exponent = (self.size >> 23).to(int32)
        self.zero, self.infinite, self.nan = self.exponent.equals(0), self.size.equals(EXPONENT), self.size > EXPONENT
        self.digits = where(self.zero, 0, bits & MANTISSA | MANTISSA + 1)


def _parts(*values: Term) -> list[_Parts]:
    return [_Parts(value.bits(uint32)) for value in values]


def _assembled(exponent: Term, digits: Term) -> Term:
    """The bits of `digits * 2 ** (exponent - 157)`, rounded to even. The lowest digit stands for all that were lost."""
    shift = helper("leading_zeros", digits) - 1
    digits, exponent = digits << shift, exponent - shift.to(int32)
    bits = (exponent - 1 << 23).to(uint32) + (digits + 0x3F + (digits >> 7 & 1) >> 7)
    return where(digits.equals(0) | (exponent <= 0), 0, where(exponent >= 255, EXPONENT, bits))


def _shifted(digits: Term, count: Term | int) -> Term:
    kept = digits >> count
    return (kept | (kept << count).differs(digits).to(digits.dtype)).to(uint32)


def _add(x: Term, y: Term) -> Term:
    a, b = _parts(x, y)
    big, small = _parts(where(a.size < b.size, y, x), where(a.size < b.size, x, y))
    addend = _shifted(small.digits << 6, call("min", big.exponent - small.exponent, 31).to(uint32))
    total = where(a.sign.equals(b.sign), (big.digits << 6) + addend, (big.digits << 6) - addend)
    finite = where(total.equals(0), a.sign & b.sign, big.sign | _assembled(big.exponent + 1, total))
    invalid = big.nan | small.infinite & a.sign.differs(b.sign)
    return where(invalid, _NAN, where(big.infinite, big.sign | EXPONENT, finite)).bits(float32)


def _signed(a: _Parts, b: _Parts, invalid: Term, infinite: Term, size: Term) -> Term:
    result = where(infinite, EXPONENT, size) | call("xor", a.sign, b.sign)
    return where(a.nan | b.nan | invalid, _NAN, result).bits(float32)


def _multiply(x: Term, y: Term) -> Term:
    a, b = _parts(x, y)
    size = _assembled(a.exponent + b.exponent - 126, _shifted(a.digits.to(uint64) * b.digits.to(uint64), 17))
    return _signed(a, b, a.infinite & b.zero | a.zero & b.infinite, a.infinite | b.infinite, size)


def _divide(x: Term, y: Term) -> Term:
    a, b = _parts(x, y)
    dividend, divisor = a.digits.to(uint64) << 29, b.digits.to(uint64)
    quotient = call("floordiv", dividend, divisor)
    digits = quotient.to(uint32) | (quotient * divisor).differs(dividend).to(uint32)
    size = where(b.infinite, 0, _assembled(a.exponent - b.exponent + 128, digits))
    return _signed(a, b, a.zero & b.zero | a.infinite & b.infinite, a.infinite | b.zero, size)


def _compare(name: str, x: Term, y: Term) -> Term:
    a, b = _parts(x, y)
    keys = (where(p.zero, 0, where(p.sign.equals(0), p.size, -p.size)).to(int32) for p in (a, b))
    return call(name, *keys) & call("not", a.nan | b.nan)


def _from_integer(n: Term) -> Term:
    size = where(n < 0, -n.to(uint64), n.to(uint64))
    shift = helper("leading_zeros", size)
    bits = _assembled(190 - shift.to(int32), _shifted(size << shift, 33))
    return where(n < 0, bits | SIGN, bits).bits(float32)


def _to_integer(dtype: DType, x: Term) -> Term:
    (a,), (low, high) = _parts(x), dtype.limits
    size = a.digits.to(uint64) << 40 >> (190 - a.exponent).to(uint64)
    size = where(a.exponent > 190, (1 << 64) - 1, size)
    return where(a.nan, 0, where(a.sign.equals(0), call("min", size, high), -call("min", size, -low))).to(dtype)


_PRIMITIVES: dict[str, Callable[..., Term]] = {
    "add": _add,
    "sub": lambda a, b: a + -b,
    "mul": _multiply,
    "div": _divide,
    "neg": lambda x: call("xor", x.bits(uint32), SIGN).bits(float32),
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
        if not dtype.is_float:
            return super().operation(name, dtype, args)
        if name in _PRIMITIVES:
            return self._call(name, numerics.applied(_PRIMITIVES[name], *[float32] * len(args)), args)
        return self._call(name, numerics.formula(name, len(args)), args)

    def cast(self, value: Value, source: DType, target: DType) -> Value:
        if source is target:
            return value
        if target.is_narrow:
            return self.operation(target.name, float32, [self.cast(value, source, float32)])
        source = source.widened
        if target is bool_ or source.is_float == target.is_float:
            return super().cast(value, source, target)
        if source.is_float:
            return self._call(f"to.{target}", numerics.applied(partial(_to_integer, target), float32), [value])
        return self._call(f"from.{source}", numerics.applied(_from_integer, source), [value])

    def _call(self, name: str, formula: Formula, args: Sequence[Value]) -> Value:
        # Floats cross as integers, or LLVM would recognise tests on their bits, and call a library for them.
        def bits(type: str) -> str:
            return "i32" if type == "float" else type

        name, result = f"float.{name}", llvm.register_type(formula[1].dtype)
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
