"""Expressions to LLVM IR, for every target. Operands may be scalars or vectors, mixed."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import assert_never

from corelane.codegen.llvm import formats, maths
from corelane.codegen.llvm.builder import Function, Value, literal, mangled, register_type, vector
from corelane.dataflow import ir
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir.dtypes import DType, bool_, float16, float32, float64

_FLOAT_OPCODES = {"add": "fadd contract", "sub": "fsub contract", "mul": "fmul contract", "div": "fdiv", "fmod": "frem"}
_FLOAT_INTRINSICS = {
    **{name: name for name in ("floor", "ceil", "trunc", "sqrt", "copysign")},
    **{"abs": "fabs", "round": "roundeven", "fmin": "minnum", "fmax": "maxnum"},
}
_FLOAT_PREDICATES = {"eq": "oeq", "ne": "une", "lt": "olt", "le": "ole"}


class Lowering(ABC):
    """A target says where variables and memory are, and overrides `operation` or `cast` where it has better."""

    native_half = True  # whether the machine converts float16 itself

    def __init__(self, function: Function) -> None:
        self.f = function

    @abstractmethod
    def leaf(self, node: ir.Var | ir.CoreIndex | ir.SlotNumber) -> Value: ...

    @abstractmethod
    def load(self, node: ir.Load) -> Value:
        """The element as a `register_type`, with its pad applied."""

    def value(self, node: ir.Expr) -> Value:
        return self._evaluate(node, {})

    def _evaluate(self, node: ir.Expr, done: dict[int, Value]) -> Value:
        if id(node) in done:
            return done[id(node)]
        match node:
            case ir.Const():
                result = self.constant(node)
            case ir.Var() | ir.CoreIndex() | ir.SlotNumber():
                result = self.leaf(node)
            case ir.Load():
                result = self.load(node)
            case ir.Op():
                result = self.operation(node.name, node.args[0].dtype, [self._evaluate(arg, done) for arg in node.args])
            case ir.Where():
                result = self.f.select(*(self._evaluate(x, done) for x in (node.condition, node.then, node.otherwise)))
            case ir.Cast(bitwise=True):
                result = self.f.convert("bitcast", self._evaluate(node.value, done), register_type(node.dtype))
            case ir.Cast():
                result = self.cast(self._evaluate(node.value, done), node.value.dtype, node.dtype)
            case _:
                assert_never(node)
        done[id(node)] = result
        return result

    def constant(self, node: ir.Const) -> Value:
        if not node.dtype.is_narrow:
            return literal(register_type(node.dtype), node.value)
        import numpy as np

        return literal(
            register_type(node.dtype), int(np.array(node.value, node.dtype.numpy).view(f"i{node.dtype.itemsize}"))
        )

    def expand(self, formula: tuple[Sequence[ir.Var], ir.Expr], args: Sequence[Value]) -> Value:
        parameters, body = formula
        return self._evaluate(body, dict(zip(map(id, parameters), args, strict=True)))

    def operation(self, name: str, dtype: DType, args: Sequence[Value]) -> Value:
        """Apply a row of the operations table to operands of type `dtype`."""
        return self._float(name, dtype, args) if dtype.is_float else self._integer(name, dtype, args)

    def _float(self, name: str, dtype: DType, args: Sequence[Value]) -> Value:
        f = self.f
        if name in _FLOAT_OPCODES:
            return f.binary(_FLOAT_OPCODES[name], *args)
        if name in _FLOAT_INTRINSICS:
            return f.intrinsic(_FLOAT_INTRINSICS[name], *args)
        if name in _FLOAT_PREDICATES:
            return f.compare(_FLOAT_PREDICATES[name], *args)
        if name == "neg":
            return f.op(args[0].type, f"fneg {args[0]}")
        if name in ("min", "max"):
            # The comparison passes on a NaN in b. A constant goes in a, where the test for NaN then folds away.
            a, b = args if args[1].ref[0] == "%" else args[::-1]
            chosen = f.select(f.compare("olt" if name == "min" else "ogt", a, b), a, b)
            return f.select(f.compare("uno", a, a), a, chosen)
        return self.expand(maths.formula(name, dtype, len(args)), args)

    def _integer(self, name: str, dtype: DType, args: Sequence[Value]) -> Value:
        f, a, b, sign = self.f, args[0], args[-1], "s" if dtype.kind == "int" else "u"
        match name:
            case "add" | "sub" | "mul" | "and" | "or" | "xor":
                return f.binary(name, a, b)
            case "neg":
                return f.binary("sub", 0, a)
            case "not":
                return f.binary("xor", a, -1)
            case "abs":
                return f.select(f.compare("slt", a, 0), f.binary("sub", 0, a), a) if sign == "s" else a
            case "min" | "max":
                return f.intrinsic(sign + name, a, b)
            case "funnel":  # the upper word of two that are shifted left together
                return f.intrinsic("fshl", *args)
            case "after":  # the last operand, once the others are computed
                return b
            case "eq" | "ne":
                return f.compare(name, a, b)
            case "lt" | "le":
                return f.compare(sign + name, a, b)
            case "shr" if sign == "s":
                return f.binary("ashr", a, f.intrinsic("umin", b, dtype.bits - 1))
            case "shl" | "shr":
                return f.select(f.compare("ult", b, dtype.bits), f.binary("shl" if name == "shl" else "lshr", a, b), 0)
        return self._divide(name == "mod", sign == "s", a, b)

    def _divide(self, remainder: bool, signed: bool, a: Value, b: Value) -> Value:
        f, known = self.f, int(b.ref) if b.ref.isdigit() else 0
        if known and not known & (known - 1):
            shift = "ashr" if signed else "lshr"
            return f.binary("and", a, known - 1) if remainder else f.binary(shift, a, known.bit_length() - 1)
        # The machine traps on a zero divisor, and on the least integer over -1.
        zero = f.compare("eq", b, 0)
        if not signed:
            return f.select(zero, 0, f.binary("urem" if remainder else "udiv", a, f.select(zero, 1, b)))
        minus_one = f.compare("eq", b, -1)
        divisor = f.select(f.binary("or", zero, minus_one), 1, b)
        rest = f.binary("srem", a, divisor)
        over = f.binary("and", f.compare("ne", rest, 0), f.compare("slt", f.binary("xor", rest, divisor), 0))
        if remainder:
            return f.select(over, f.add(rest, divisor), rest)
        quotient = f.add(f.binary("sdiv", a, divisor), f.convert("sext", over, a.element))
        return f.select(zero, 0, f.select(minus_one, f.binary("sub", 0, a), quotient))

    def cast(self, value: Value, source: DType, target: DType) -> Value:
        """`ir.Cast`, by its rules."""
        f, type = self.f, register_type(target)
        if source is target:
            return value
        if source.is_narrow:
            if source is float16 and self.native_half:
                wide = f.convert("fpext", f.convert("bitcast", value, "half"), "float")
            else:
                wide = self.expand(formats.widening(source), [value])
            return self.cast(wide, float32, target)
        if target.is_narrow:
            wide = self.cast(value, source, float32)
            if target is float16 and self.native_half:
                return f.convert("bitcast", f.convert("fptrunc", wide, "half"), type)
            return self.expand(formats.narrowing(target), [wide])
        if target is bool_:
            return self.operation("ne", source, [value, self.constant(ex.const(0, source))])
        if source.is_float and target.is_float:
            return f.convert("fpext" if target is float64 else "fptrunc", value, type)
        if source.is_float:
            result = vector(type, value.lanes)
            name = f"llvm.fpto{'s' if target.kind == 'int' else 'u'}i.sat.{mangled(result)}.{mangled(value.type)}"
            return f.call(result, name, value)
        signed = source.kind == "int"
        if target.is_float:
            return f.convert("sitofp" if signed else "uitofp", value, type)
        return f.convert("trunc" if target.bits < source.bits else "sext" if signed else "zext", value, type)
