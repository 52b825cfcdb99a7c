"""The table of scalar operations. A new operation is one row here and one lowering a target."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Literal

from corelane.dataflow.ir.dtypes import DType


@dataclass(frozen=True, slots=True)
class Operation:
    """Operands share one type, which is never a narrow float. The result has that type unless `gives_bool`."""

    name: str
    arity: int
    takes: Literal["any", "number", "float", "integer", "bits", "mx"]  # "bits" is integer or bool
    symbol: str = ""
    gives_bool: bool = False

    def accepts(self, dtype: DType) -> bool:
        return {
            "any": True,
            "number": dtype.kind != "bool",
            "float": dtype.is_float,
            "integer": dtype.is_integer,
            "bits": not dtype.is_float,
            "mx": dtype.name == "float32",
        }[self.takes]


ROUNDINGS = ("floor", "ceil", "trunc", "round")  # round takes ties to even
FUNCTIONS = (
    *("sqrt", "rsqrt", "exp", "exp2", "expm1", "log", "log2", "log1p", "erf", "sigmoid", "gelu"),  # gelu uses erf
    *("sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh", "asinh", "acosh", "atanh"),
)

_ROWS = (
    # Integers wrap around.
    Operation("add", 2, "number", "+"),
    Operation("sub", 2, "number", "-"),
    Operation("mul", 2, "number", "*"),
    Operation("neg", 1, "number", "-"),
    Operation("abs", 1, "number"),
    Operation("div", 2, "float", "/"),
    # These floor, as Python's do. An integer divisor of zero gives zero.
    Operation("floordiv", 2, "number", "//"),
    Operation("mod", 2, "number", "%"),
    # min and max pass a NaN on; fmin and fmax prefer the other operand.
    Operation("min", 2, "any"),
    Operation("max", 2, "any"),
    Operation("fmin", 2, "float"),
    Operation("fmax", 2, "float"),
    Operation("and", 2, "bits", "&"),
    Operation("or", 2, "bits", "|"),
    Operation("xor", 2, "bits", "^"),
    Operation("not", 1, "bits", "~"),
    # A count that is negative, or the width or more, shifts every bit out.
    Operation("shl", 2, "integer", "<<"),
    Operation("shr", 2, "integer", ">>"),
    Operation("eq", 2, "any", "==", gives_bool=True),
    Operation("ne", 2, "any", "!=", gives_bool=True),
    Operation("lt", 2, "any", "<", gives_bool=True),
    Operation("le", 2, "any", "<=", gives_bool=True),
    Operation("pow", 2, "float", "**"),
    Operation("atan2", 2, "float"),
    Operation("copysign", 2, "float"),
    *(Operation(name, 1, "float") for name in (*ROUNDINGS, *FUNCTIONS)),
    # For MX memories, and gone once those are unpacked. The first gives the scale of the group that its operand, a
    # Load, is in. The second is a Store's value, which is kept under this scale and not one that is chosen for it.
    Operation("scale_of", 1, "mx"),
    Operation("under_scale", 2, "mx"),
)
OPERATIONS = {row.name: row for row in _ROWS}

COMBINERS = ("add", "mul", "min", "max", "fmin", "fmax", "and", "or", "xor")
"""The operations that a reduction or a scan may use."""


def identity(op: str, dtype: DType) -> int | float:
    """The value that a reduction with `op` starts from."""
    low, high = (-math.inf, math.inf) if dtype.is_float else dtype.limits
    ones = -1 if dtype.kind == "int" else high
    starts = {"mul": 1, "min": high, "max": low, "fmin": math.nan, "fmax": math.nan, "and": ones}
    return starts.get(op, 0)
