"""The tile language's type names, and the type in which its operands meet."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from typing import Any

from corelane.dataflow.errors import ArgumentError
from corelane.dataflow.frontend.engine.builder import caller_span
from corelane.dataflow.frontend.engine.promotion import LITERAL, Typed, category
from corelane.dataflow.frontend.engine.values import Scalar, as_number, as_scalar
from corelane.dataflow.frontend.tile.tracing import marked_wide
from corelane.dataflow.ir import dtypes
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir.dtypes import DTYPES, FORMATS, DType, as_dtype

ALIASES = {
    **{"short": "int16", "int": "int32", "uint": "uint32", "long": "int64", "ulong": "uint64"},
    **{"half": "float16", "float": "float32", "double": "float64", "float8_e4m3": "float8_e4m3fn"},
    "float4_e2m1fn": "float4_e2m1",
}
NAMES = (*DTYPES, *FORMATS, "tfloat32", *ALIASES)


class dtype(str):
    """A type's name. Calling it converts a value. `tfloat32` is float32 that a matrix unit may round."""

    __slots__ = ()

    def __new__(cls, value: object) -> dtype:
        name = dtypes.name_of(value) or str(value)
        if name not in NAMES:
            raise ArgumentError(
                f"unsupported dtype {name}", caller_span(), f"Use one of {', '.join(DTYPES | FORMATS)}."
            )
        return super().__new__(cls, ALIASES.get(name, name))

    def __eq__(self, other: object) -> bool:
        """It equals every spelling of its type, NumPy's and torch's among them."""
        name = dtypes.name_of(other)
        return name is not None and str(self) == ALIASES.get(name, name)

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = str.__hash__

    def __call__(self, value: object) -> Any:
        return cast(float(value) if isinstance(value, str) else value, self)

    @property
    def stored(self) -> DType:
        return dtypes.float32 if self == "tfloat32" else as_dtype(str(self))

    @property
    def bits(self) -> int:
        return self.stored.bits

    @property
    def bytes(self) -> int:
        return self.stored.itemsize

    itemsize = bytes

    def as_torch(self) -> Any:
        import torch

        return getattr(torch, self.stored.name)


class Constant(Scalar):
    """A number with a type. Its negative is a constant too, as `-T.infinity(...)` should be."""

    def __init__(self, value: bool | int | float, kind: DType) -> None:
        self.constant = ex.const(value, kind)
        super().__init__(self.constant)

    def __neg__(self) -> Constant:
        return Constant(-self.constant.value, self.dtype)


def stored_as(name: object) -> DType:
    """The type of a single value."""
    return ex.check_value_type(dtype(name).stored)


def cast(value: object, dtype: object) -> Any:
    """The value in another type. An int32 constant is a plain int, which can size a buffer."""
    wanted = stored_as(dtype)
    if (number := as_number(value)) is not None:
        typed = Constant(number, wanted)
        return typed.constant.value if wanted is dtypes.int32 else typed
    converted = as_scalar(value, wanted)
    return Scalar(marked_wide(converted) if wanted is dtypes.int64 else converted)


def _wider(a: DType, b: DType) -> DType:
    # Of two types of one width, the unsigned integer wins, and float16 beats bfloat16.
    return max(a, b, key=lambda t: (category(t), t.bits, t.kind == "uint" or t is dtypes.float16))


def like_tilelang(operands: Sequence[Typed], arithmetic: bool) -> DType:
    """The wider type wins and a float beats an integer. Literals are not weak: they are int32 and float32."""
    if all(operand == (dtypes.int64, LITERAL) for operand in operands):
        return dtypes.int64  # as an index is
    narrower = {dtypes.int64: dtypes.int32}
    if any(operand.dtype.is_float and operand.rank != LITERAL for operand in operands):
        narrower[dtypes.float64] = dtypes.float32  # only among integers and literals is a literal a `plain_float`
    return reduce(_wider, (narrower.get(o.dtype, o.dtype) if o.rank == LITERAL else o.dtype for o in operands))
