"""Elementwise functions of blocks and scalars, with torch's names and options. Narrow floats are widened first."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from corelane.dataflow.errors import CompileError
from corelane.dataflow.frontend.engine.values import apply, typed, where
from corelane.dataflow.frontend.explicit.functions import bitcast, cast
from corelane.dataflow.ir import dtypes

__all__ = [  # noqa: RUF022
    "abs", "floor", "ceil", "trunc", "round", "frac", "sign", "signbit", "copysign", "isnan", "isinf", "clamp", "fmin",
    "fmax", "square", "reciprocal", "sqrt", "rsqrt", "pow", "exp", "exp2", "expm1", "log", "log2", "log1p", "sin",
    "cos", "tan", "asin", "acos", "atan", "atan2", "sinh", "cosh", "tanh", "asinh", "acosh", "atanh", "erf", "sigmoid",
    "relu", "leaky_relu", "elu", "celu", "selu", "gelu", "silu", "hardsigmoid", "softplus", "softsign",
]  # fmt: skip


def _primitive(name: str) -> Callable[..., Any]:
    def function(*operands: object) -> Any:
        return apply(name, *operands)

    function.__name__ = function.__qualname__ = name
    return function


abs, floor, ceil, trunc, round = map(_primitive, ("abs", "floor", "ceil", "trunc", "round"))
sqrt, rsqrt, pow, copysign, fmin, fmax = map(_primitive, ("sqrt", "rsqrt", "pow", "copysign", "fmin", "fmax"))
exp, exp2, expm1, log, log2, log1p = map(_primitive, ("exp", "exp2", "expm1", "log", "log2", "log1p"))
sin, cos, tan, asin, acos, atan, atan2 = map(_primitive, ("sin", "cos", "tan", "asin", "acos", "atan", "atan2"))
sinh, cosh, tanh, asinh, acosh, atanh = map(_primitive, ("sinh", "cosh", "tanh", "asinh", "acosh", "atanh"))
erf, sigmoid = map(_primitive, ("erf", "sigmoid"))


def _real(x: Any) -> Any:
    """An integer as a float, before any arithmetic can wrap it."""
    return x if typed(x).dtype.is_float else x * 1.0


def square(x: Any) -> Any:
    return x * x


def reciprocal(x: Any) -> Any:
    return 1.0 / x


def frac(x: Any) -> Any:
    return x - trunc(x)


def sign(x: Any) -> Any:
    """-1, 0 or 1, with 0 for NaN."""
    dtype = typed(x).dtype
    return cast(x > 0, dtype) - cast(x < 0, dtype)


def signbit(x: Any) -> Any:
    dtype = typed(x).dtype
    return (bitcast(x, dtypes.integer(dtype.bits)) if dtype.is_float else x) < 0


def isnan(x: Any) -> Any:
    return x != x


def isinf(x: Any) -> Any:
    return abs(x) == math.inf


def clamp(x: Any, min: Any = None, max: Any = None) -> Any:
    x = x if min is None else apply("max", x, min)
    return x if max is None else apply("min", x, max)


def relu(x: Any) -> Any:
    return apply("max", x, 0)


def leaky_relu(x: Any, negative_slope: Any = 0.01) -> Any:
    return where(x > 0, x, x * negative_slope)


def elu(x: Any, alpha: Any = 1.0) -> Any:
    return where(x > 0, x, alpha * expm1(x))


def celu(x: Any, alpha: Any = 1.0) -> Any:
    return where(x > 0, x, alpha * expm1(x / alpha))


def selu(x: Any) -> Any:
    return 1.0507009873554805 * elu(x, 1.6732632423543772)


def gelu(x: Any, approximate: str = "none") -> Any:
    """`approximate` is "none" or "tanh", as in torch. The tanh form is written as the sigmoid that it equals."""
    if approximate not in ("none", "tanh"):
        raise CompileError(f'`approximate` is "none" or "tanh", not {approximate!r}')
    if approximate == "tanh":
        return x * sigmoid(2 * math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x))
    return apply("gelu", x)


def silu(x: Any) -> Any:
    return x * sigmoid(x)


def hardsigmoid(x: Any) -> Any:
    return clamp((x + 3.0) / 6.0, 0.0, 1.0)


def softplus(x: Any, beta: Any = 1.0, threshold: Any = 20.0) -> Any:
    x = _real(x)
    return where(x * beta > threshold, x, log1p(exp(x * beta)) / beta)


def softsign(x: Any) -> Any:
    return x / (1.0 + abs(_real(x)))
