"""Indices and sizes: always int64, so that addresses never wrap and index arithmetic stays affine."""

from __future__ import annotations

import re
from typing import Any

from corelane.dataflow import ir
from corelane.dataflow.errors import CompileError
from corelane.dataflow.frontend.engine.builder import NeedsConstant, analysable, caller_span
from corelane.dataflow.frontend.engine.indexing import distance
from corelane.dataflow.frontend.engine.values import Scalar, as_index, describe
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir.dtypes import int32, int64

SYMBOL = "$"  # starts the name of a size that no kernel has adopted yet
_EXACT = ("add", "sub", "mul", "neg", "floordiv", "mod", "min", "max")


def index(value: object) -> ir.Expr:
    return widened(analysable(as_index(value)))


def widened(value: ir.Expr) -> ir.Expr:
    """Signed arithmetic redone in int64. That changes only what would have overflowed."""
    match value:
        case ir.Cast(bitwise=False) if value.dtype is int64 and value.value.dtype is int32:
            return widened(value.value)
        case ir.Op() if value.name in _EXACT and value.dtype in (int32, int64):
            return ex.op(value.name, *map(widened, value.args))
        case ir.Where() if value.dtype in (int32, int64):
            return ex.where(value.condition, widened(value.then), widened(value.otherwise))
    return ex.cast(value, int64)


def length(start: ir.Expr, stop: ir.Expr) -> ir.Expr:
    """`stop - start`, as a constant if it is one."""
    known = distance(start, stop, widened)
    return ex.sub(stop, start) if known is None else ex.index(known)


def sizes(shape: object) -> tuple[ir.Expr, ...]:
    """A shape, given as a sequence or as one size."""
    result = tuple(map(index, shape if isinstance(shape, tuple | list) else (shape,)))
    if any((ex.constant(size) or 0) < 0 for size in result):
        raise CompileError(f"a size cannot be negative, and this shape is {shape}", caller_span())
    return result


def constant(value: object, what: str) -> int:
    number = ex.constant(value if isinstance(value, ir.Expr) else index(value))
    if number is None:
        shown = "" if isinstance(value, ir.Expr) else f", not {describe(value)}"
        raise NeedsConstant(f"{what} must be known when the kernel is compiled{shown}", caller_span())
    return number


def split_names(names: str) -> list[str]:
    found = [name for name in re.split(r"[,\s]+", names) if name]
    if not found:
        raise CompileError("a size needs a name", caller_span())
    return found


def dynamic(name: str, dtype: object = "int32") -> Any:
    """A size that is bound at each call, so that one compiled kernel serves all its values. "m, n" gives two."""
    symbols = tuple(Scalar(ir.Var(SYMBOL + each)) for each in split_names(name))
    return symbols if len(symbols) > 1 or "," in name else symbols[0]
