"""Constructors for expressions and regions, which check types and fold constants."""

from __future__ import annotations

import math
import operator
import struct
from collections.abc import Callable, Sequence
from typing import Any

from corelane.dataflow import ir
from corelane.dataflow.errors import CompileError
from corelane.dataflow.ir.dtypes import DType, bool_, float32, float64, int64
from corelane.dataflow.ir.operations import OPERATIONS

TRUE, FALSE = ir.Const(True, bool_), ir.Const(False, bool_)
ZERO, ONE = ir.Const(0, int64), ir.Const(1, int64)

_INTEGER_FOLDS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "abs", "xor", "eq", "ne", "lt", "le")},
    "and": operator.and_,
    "or": operator.or_,
    "min": min,
    "max": max,
    "floordiv": lambda a, b: a // b if b else 0,
    "mod": lambda a, b: a % b if b else 0,
}


def const(value: bool | int | float, dtype: DType) -> ir.Const:
    """The value as a Cast to `dtype` would leave it."""
    if dtype is bool_:
        return ir.Const(bool(value), dtype)
    check_value_type(dtype)
    if dtype.is_float:
        return ir.Const(_rounded(float(value), dtype), dtype)
    low, high = dtype.limits
    if isinstance(value, float):
        value = 0 if math.isnan(value) else int(max(low, min(high, value)))
    return ir.Const(wrapped(int(value), dtype), dtype)


def check_value_type(dtype: DType) -> DType:
    if dtype.is_packed:
        hint = f"Use {dtype.computed}, and store the result in a buffer of {dtype}."
        raise CompileError(
            f"{dtype} is a storage format, which tensors and buffers have but single values do not", hint=hint
        )
    return dtype


def wrapped(value: int, dtype: DType = int64) -> int:
    """An integer modulo the type's range."""
    low = dtype.limits[0]
    return (value - low) % (1 << dtype.bits) + low


def _rounded(value: float, dtype: DType) -> float:
    if dtype is float64:
        return value
    try:
        (value,) = struct.unpack("f", struct.pack("f", value))
    except OverflowError:
        value = math.copysign(math.inf, value)
    if dtype is float32 or value in (0.0, 1.0):
        return value
    import numpy as np

    with np.errstate(all="ignore"):
        return float(np.float32(value).clip(-dtype.ceiling, dtype.ceiling).astype(dtype.numpy))


def index(value: int | ir.Expr) -> ir.Expr:
    return ir.Const(wrapped(value), int64) if isinstance(value, int) else cast(value, int64)


def constant(value: ir.Expr) -> int | None:
    """The value of an integer or bool constant; None for anything else."""
    return int(value.value) if isinstance(value, ir.Const) and not value.dtype.is_float else None


def cast(value: ir.Expr, dtype: DType) -> ir.Expr:
    if value.dtype is dtype:
        return value
    if isinstance(value, ir.Const):
        return const(value.value, dtype)
    if isinstance(value, ir.Cast) and not value.bitwise and value.value.dtype is dtype:
        if dtype.is_narrow and value.dtype is float32:  # widening lost nothing
            return value.value
    return ir.Cast(value, check_value_type(dtype))


def bitcast(value: ir.Expr, dtype: DType) -> ir.Expr:
    if value.dtype.bits != check_value_type(dtype).bits or bool_ in (dtype, value.dtype):
        raise CompileError(f"cannot reinterpret the bits of {value.dtype} as {dtype}")
    return value if value.dtype is dtype else ir.Cast(value, dtype, bitwise=True)


def where(condition: ir.Expr, then: ir.Expr, otherwise: ir.Expr) -> ir.Expr:
    assert then.dtype is otherwise.dtype
    if isinstance(condition, ir.Const):
        return then if condition.value else otherwise
    return ir.Where(cast(condition, bool_), then, otherwise, then.dtype)


def op(name: str, *args: ir.Expr) -> ir.Expr:
    """Apply an operation to operands of one type. Narrow floats are widened, and the result is rounded back."""
    row, dtype = OPERATIONS[name], args[0].dtype
    assert len(args) == row.arity and all(arg.dtype is dtype for arg in args), (name, args)
    if not row.accepts(dtype):
        raise CompileError(f"`{row.symbol or name}` is not defined for {dtype}")
    if dtype.is_narrow:
        wide = op(name, *(cast(arg, float32) for arg in args))
        return wide if row.gives_bool else cast(wide, dtype)
    result = bool_ if row.gives_bool else dtype
    folded = None if dtype.is_float else _fold(name, args, result)
    return folded or ir.Op(name, args, result)


def _fold(name: str, args: tuple[ir.Expr, ...], dtype: DType) -> ir.Expr | None:
    values = [constant(arg) for arg in args]
    if None not in values:
        if name == "not" and dtype is bool_:
            return const(not values[0], dtype)
        return const(_INTEGER_FOLDS[name](*values), dtype) if name in _INTEGER_FOLDS else None
    if len(args) != 2:
        return None
    (a, b), (x, y) = args, values
    if x is not None and name in ("add", "mul", "and", "or"):
        a, b, y = b, a, x
    if (name, y) in (("add", 0), ("sub", 0), ("or", 0), ("mul", 1), ("floordiv", 1)):
        return a
    if (name, y) in (("mul", 0), ("and", 0), ("mod", 1)):
        return const(0, dtype)
    if dtype is bool_ and y == 1 and name in ("and", "or"):
        return a if name == "and" else TRUE
    return None


def _on_indices(name: str) -> Callable[[int | ir.Expr, int | ir.Expr], ir.Expr]:
    return lambda a, b: op(name, index(a), index(b))


# Arithmetic and comparisons on indices, where an int stands for a constant.
add, sub, mul, floordiv, mod = map(_on_indices, ("add", "sub", "mul", "floordiv", "mod"))
minimum, maximum, eq, lt, le = map(_on_indices, ("min", "max", "eq", "lt", "le"))


def cdiv(a: int | ir.Expr, b: int | ir.Expr) -> ir.Expr:
    """The ceiling of a / b."""
    if (divisor := constant(index(b))) is not None and divisor > 0:
        return floordiv(add(a, divisor - 1), divisor)
    return op("neg", floordiv(op("neg", index(a)), b))


def all_of(*conditions: ir.Expr) -> ir.Expr:
    result: ir.Expr = TRUE
    for condition in conditions:
        result = op("and", result, condition)
    return result


def inside(indices: Sequence[ir.Expr], shape: Sequence[int | ir.Expr]) -> ir.Expr:
    """Whether every index is in range."""
    return all_of(*(test for at, size in zip(indices, shape, strict=True) for test in (le(0, at), lt(at, size))))


def product(sizes: Sequence[int | ir.Expr]) -> ir.Expr:
    total: ir.Expr = ONE
    for size in sizes:
        total = mul(total, size)
    return total


def constant_strides(shape: Sequence[int]) -> tuple[int, ...]:
    """Those of a dense, row-major array. `dense_strides` gives them as expressions."""
    return tuple(math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def dense_strides(shape: Sequence[int | ir.Expr]) -> tuple[ir.Expr, ...]:
    return tuple(product(shape[axis + 1 :]) for axis in range(len(shape)))


def flattened(indices: Sequence[ir.Expr], shape: Sequence[int | ir.Expr]) -> ir.Expr:
    """An element's row-major position."""
    position: ir.Expr = ZERO
    for at, size in zip(indices, shape, strict=True):
        position = add(mul(position, size), at)
    return position


def unflattened(position: ir.Expr, shape: Sequence[int | ir.Expr]) -> list[ir.Expr]:
    """The indices of a row-major position. The first is not wrapped, so that what is outside stays outside."""
    quotients = [floordiv(position, stride) for stride in dense_strides(shape)]
    return [mod(q, size) if axis else q for axis, (q, size) in enumerate(zip(quotients, shape, strict=True))]


def whole(memory: ir.Local) -> ir.Region:
    rank = len(memory.shape)
    return ir.Region(memory, (ZERO,) * rank, memory.shape, tuple(range(rank)))


def squeezed(region: ir.Region) -> ir.Region:
    """The same elements without the dimensions of size 1."""
    kept = [d for d, size in enumerate(region.shape) if size != 1]
    return ir.Region(
        region.memory, region.origin, tuple(region.shape[d] for d in kept), tuple(region.axes[d] for d in kept)
    )


def element(region: ir.Region, indices: Sequence[ir.Expr]) -> tuple[ir.Expr, ...]:
    """The memory's indices for one element of a region."""
    offsets = dict(zip(region.axes, indices, strict=True))
    return tuple(add(at, offsets.get(axis, ZERO)) for axis, at in enumerate(region.origin))


def load(memory: ir.Memory, indices: Sequence[ir.Expr], pad: ir.Const | None = None) -> ir.Load:
    """One element. A tensor's is padded with zero unless told otherwise."""
    if pad is None and isinstance(memory, ir.Tensor):
        pad = const(0, memory.dtype.computed)
    return ir.Load(memory, tuple(indices), pad)
