"""Operators and functions on single values. On plain numbers they give plain numbers, which can size buffers."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from contextlib import suppress
from functools import reduce
from typing import Any

from corelane.dataflow import ir
from corelane.dataflow.errors import CompileError
from corelane.dataflow.frontend.engine import promotion
from corelane.dataflow.frontend.engine.builder import tracing
from corelane.dataflow.frontend.engine.values import Scalar, apply, as_number, as_scalar, typed, where
from corelane.dataflow.frontend.explicit.functions import cdiv
from corelane.dataflow.frontend.tile import types, views
from corelane.dataflow.frontend.tile.arrays import Array
from corelane.dataflow.frontend.tile.tracing import TileBuilder
from corelane.dataflow.frontend.tile.types import Constant
from corelane.dataflow.ir import dtypes
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir.operations import ROUNDINGS

_ON_NUMBERS: dict[str, Callable[..., float]] = {  # what `math` lacks
    "rsqrt": lambda x: 1 / math.sqrt(x),
    "sigmoid": lambda x: 1 / (1 + math.exp(-x)),
}


def _are_numbers(*values: object) -> bool:
    return all(as_number(value) is not None for value in values)


def _is_index(value: object) -> bool:
    """Whether a value is int32 to TileLang and int64 to us."""
    builder = tracing()
    if not isinstance(value, Scalar) or isinstance(value.expr, ir.Const) or not isinstance(builder, TileBuilder):
        return False
    return value.dtype is dtypes.int64 and not builder.is_wide(value.expr)


def _met(value: Any, other: Any) -> Any:
    """An operand as TileLang would see it beside the other."""
    if isinstance(value, int) and not -(2**31) <= value < 2**31 and isinstance(other, Scalar):
        return Constant(value, dtypes.int64 if value < 2**63 else dtypes.uint64)
    if isinstance(other, Scalar) and other.dtype is dtypes.uint32 and _is_index(value):
        return Scalar(ex.cast(value.expr, dtypes.uint32))  # so that a hash wraps where it should
    return value


def _operands(name: str, a: Any, b: Any) -> tuple[Any, Any]:
    if any(isinstance(v, Scalar) for v in (a, b)) and all(isinstance(v, Scalar) or _are_numbers(v) for v in (a, b)):
        floats = typed(a).dtype.is_float or typed(b).dtype.is_float
        if name == "truediv" and not floats:
            raise CompileError("`/` on two integers is ambiguous", hint="Use `//`, or cast one of them to a float.")
        if name in ("floordiv", "mod") and floats:
            raise CompileError("`//` and `%` take integers", hint="Use T.floor(a / b), or T.fmod.")
        return _met(a, b), _met(b, a)
    return a, b


def binary(name: str, a: Any, b: Any) -> Any:
    """One of Python's operators, by its name in the `operator` module."""
    return getattr(operator, f"__{name}__")(*_operands(name, a, b))


def named(name: str, function: Callable[..., Any]) -> Callable[..., Any]:
    function.__name__ = function.__qualname__ = name
    return function


def operation(name: str) -> Callable[..., Any]:
    return named(name, lambda a, b: binary(name, a, b))


def primitive(name: str) -> Callable[..., Any]:
    """A row of the operations table."""

    def function(*values: Any) -> Any:
        if _are_numbers(*values) and (plain := _ON_NUMBERS.get(name) or getattr(math, name, None)):
            try:
                result = plain(*values)
                result = 0 * values[0] if name in ROUNDINGS and not result else result
                return float(result) if any(isinstance(value, float) for value in values) else result
            except (ArithmeticError, ValueError):
                pass  # the kernel gives an infinity or a NaN
        return apply(name, *values)

    return named(name, function)


def _extreme(name: str, choose: Callable[..., Any]) -> Callable[..., Any]:
    def pair(a: Any, b: Any) -> Any:
        if _are_numbers(a, b):
            return b if a != a else choose(a, b)
        floats = typed(a).dtype.is_float or typed(b).dtype.is_float
        return apply(f"f{name}" if floats else name, _met(a, b), _met(b, a))  # a NaN loses, as in CUDA

    return named(name, lambda *values: reduce(pair, values))


maximum, minimum = _extreme("max", max), _extreme("min", min)


def clamp(dst: Any, min_val: Any, max_val: Any) -> Any:
    return minimum(maximum(dst, min_val), max_val)


def ceildiv(a: Any, b: Any) -> Any:
    return cdiv(*_operands("floordiv", a, b))


def align_up(a: Any, b: Any) -> Any:
    return ceildiv(a, b) * b


def truncdiv(a: Any, b: Any) -> Any:
    """Integer division as C does it."""
    down = binary("floordiv", a, b)
    return if_then_else(((a < 0) != (b < 0)) & (binary("mod", a, b) != 0), down + 1, down)


def truncmod(a: Any, b: Any) -> Any:
    return a - truncdiv(a, b) * b


def fmod(a: Any, b: Any) -> Any:
    """The remainder with the sign of `a`."""
    if _are_numbers(a, b):
        return math.fmod(a, b) if b and math.isfinite(a) else math.nan
    if not any(typed(x).dtype.is_float for x in (a, b)):  # they may have more digits than a float
        return truncmod(a, b) * 1.0
    return apply("copysign", apply("mod", abs(a), abs(b)), a)


def if_then_else(condition: Any, then: Any, otherwise: Any) -> Any:
    if _are_numbers(condition, then, otherwise):
        return then if condition else otherwise
    return where(condition, _met(then, otherwise), _met(otherwise, then))


def logical(name: str) -> Callable[..., Any]:
    def function(*values: Any) -> Any:
        return Scalar(reduce(lambda a, b: ex.op(name, a, b), (as_scalar(value, dtypes.bool_) for value in values)))

    return named(name, function)


def negation(value: Any) -> Any:
    return Scalar(ex.op("not", as_scalar(value, dtypes.bool_)))


def round_(value: Any, rounding_mode: str = "ties-to-even") -> Any:
    if rounding_mode == "ties-to-even":
        return apply("round", value)
    if rounding_mode != "ties-away-from-zero":
        raise CompileError(f"there is no rounding mode {rounding_mode!r}")
    whole = apply("trunc", value)
    return where(abs(value - whole) >= 0.5, whole + where(value < 0, -1, 1), whole)


def _widely(function: Callable[[Any], Any], plain: Callable[[float], float]) -> Callable[[Any], Any]:
    """A formula that is computed in float32 or wider, and rounded to its operand's type."""

    def rounded(value: Any) -> Any:
        if _are_numbers(value):
            with suppress(ArithmeticError, ValueError):  # the kernel gives an infinity or a NaN
                return plain(value)
        dtype = typed(value).dtype if typed(value).dtype.is_float else promotion.plain_float.get()
        return Scalar(as_scalar(function(Scalar(as_scalar(value, dtype.widened))), dtype))

    return rounded


def _exp10(x: Any) -> Any:
    """Compensated: what is lost in rounding `x * log2(10)` comes back as a factor."""
    x, head = apply("min", apply("max", x, -400), 400), 3.3203125
    coarse = apply("round", x * 64) * (1 / 64)  # its product with `head` is exact
    rest = coarse * 0.0016155948873623479 + (x - coarse) * math.log2(10)
    power = coarse * head + rest
    return apply("exp2", power) * (1 + (rest - (power - coarse * head)) * math.log(2))


exp10 = named("exp10", _widely(_exp10, lambda x: 10.0**x))
log10 = named("log10", _widely(lambda x: apply("log2", x) * math.log10(2), math.log10))


def max_value(dtype: object) -> Constant:
    """The largest finite value of a type."""
    kind = types.stored_as(dtype)
    if not kind.is_float:
        return Constant(kind.limits[1], kind)
    import ml_dtypes

    finfo: Any = ml_dtypes.finfo
    return Constant(float(finfo(kind.numpy).max), kind)


def min_value(dtype: object) -> Constant:
    kind = types.stored_as(dtype)
    return -max_value(dtype) if kind.is_float else Constant(kind.limits[0], kind)


def infinity(dtype: object) -> Constant:
    """Infinity, or the largest value of a type that has none."""
    kind = types.stored_as(dtype)
    return Constant(math.inf, kind) if kind.is_float else max_value(dtype)


def reinterpret(value: Any, dtype: Any) -> Any:
    """The same bits as another type of the same width. The arguments may come in either order."""
    if isinstance(value, str):
        value, dtype = dtype, value
    if isinstance(value, Array):
        return views.view(value, dtype=dtype)
    wanted = types.stored_as(dtype)
    is_int32 = wanted.bits == 32 and (isinstance(value, int) or _is_index(value))
    return Scalar(ex.bitcast(as_scalar(value, dtypes.int32 if is_int32 else typed(value).dtype), wanted))
