"""The IR's scalar operations and casts on NumPy arrays. Callers silence NumPy's floating-point warnings."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from corelane.dataflow import ir
from corelane.dataflow.ir.dtypes import DType, bool_, float32
from corelane.dataflow.ir.operations import FUNCTIONS

UFUNCS: dict[str, Any] = {
    **{"add": np.add, "sub": np.subtract, "mul": np.multiply, "neg": np.negative, "abs": np.abs, "div": np.divide},
    **{"floordiv": np.floor_divide, "mod": np.remainder},
    **{"min": np.minimum, "max": np.maximum, "fmin": np.fmin, "fmax": np.fmax},
    **{"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor, "not": np.invert},
    **{"shl": np.left_shift, "shr": np.right_shift},
    **{"eq": np.equal, "ne": np.not_equal, "lt": np.less, "le": np.less_equal},
    **{"copysign": np.copysign, "floor": np.floor, "ceil": np.ceil, "trunc": np.trunc, "round": np.rint},
    "under_scale": lambda value, scale: value,
}


def _each(function: Callable[[float], float], x: Any) -> Any:
    return np.asarray(np.frompyfunc(function, 1, 1)(x), np.float64)


# These are computed in float64 and rounded once, which makes them a fit reference for float32 code.
_FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in FUNCTIONS if hasattr(np, name)},
    **{name: getattr(np, f"arc{name[1:]}") for name in (*FUNCTIONS, "atan2") if hasattr(np, f"arc{name[1:]}")},
    "pow": np.power,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "erf": lambda x: _each(math.erf, x),
    "gelu": lambda x: 0.5 * x * _each(math.erfc, -x / math.sqrt(2)),
}


def apply(name: str, *args: Any) -> Any:
    """A row of OPERATIONS, on arrays or NumPy scalars of one type."""
    if name in UFUNCS:
        return UFUNCS[name](*args)
    return np.asarray(_FUNCTIONS[name](*(np.asarray(arg, np.float64) for arg in args))).astype(args[0].dtype)


def cast(value: Any, source: DType, target: DType) -> Any:
    """What `ir.Cast` gives."""
    if source is target:
        return value
    value = np.asarray(value)
    if source.is_narrow:
        value = value.astype(np.float32)
    if target is bool_:
        return value != 0
    if target.is_narrow:
        return value.astype(float32.numpy).clip(-target.ceiling, target.ceiling).astype(target.numpy)
    if source.is_float and target.is_integer:
        low, high = target.limits
        wide = np.trunc(value.astype(np.float64))
        under, over = wide < float(low), wide >= float(high + 1)  # both bounds are exact as floats
        result = np.where(under | over | np.isnan(wide), 0, wide).astype(target.numpy)
        return np.where(under, target.numpy.type(low), np.where(over, target.numpy.type(high), result))
    return value.astype(target.numpy)


def compute(node: ir.Const | ir.Op | ir.Where | ir.Cast, args: Sequence[Any]) -> Any:
    """An expression's value, given those of its operands."""
    match node:
        case ir.Op():
            return apply(node.name, *args)
        case ir.Const():
            return typed(node.value, node.dtype)
        case ir.Where():
            return np.where(*args)
        case ir.Cast(bitwise=True):
            return np.asarray(args[0]).view(node.dtype.numpy)
    return cast(args[0], node.value.dtype, node.dtype)


def typed(value: Any, dtype: DType) -> Any:
    """A Python number that `dtype` can hold, as a NumPy scalar."""
    return dtype.numpy.type(value)
