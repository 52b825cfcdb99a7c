"""Single values of the types that Corelane has only in storage. Each is the float32 that it stands for."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from corelane.dataflow import ir
from corelane.dataflow.frontend.engine.values import Scalar, as_scalar
from corelane.dataflow.frontend.tile import allocation, scalars, types
from corelane.dataflow.frontend.tile.arrays import Array
from corelane.dataflow.frontend.tile.tracing import program
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir import formats
from corelane.dataflow.ir.dtypes import float4_e2m1, float32, int32, mxfp8, uint8
from corelane.dataflow.ir.formulas import Term, call

float8_e8m0fnu = "float8_e8m0fnu"  # an MX scale: a power of two, or NaN


def _float(value: object) -> Term:
    return Term(program().define(as_scalar(value, float32), "value"))


def _scale_code(value: object) -> Term:
    """The exponent of the magnitude, rounded up as TileLang does on CUDA."""
    size = _float(value).bits(int32) & 2**31 - 1
    rounded = call("min", size, 255 << 23) + (2**23 - 1) >> 23
    return call("min", rounded, 255) & -(size > 1 << 22).to(int32)  # code 0 is 2^-127, a subnormal


class Scales(Array):
    """A buffer of MX scales, a byte each."""

    is_plain = False

    def __init__(self, codes: Array) -> None:
        super().__init__(codes.memory, codes.sizes, types.dtype("float32"), codes.scope())

    def load(self, indices: Sequence[ir.Expr]) -> ir.Expr:
        return formats.scale_value(Term(ex.load(self.memory, indices)).to(int32), mxfp8).expr

    def store(self, indices: Sequence[ir.Expr], value: object) -> None:
        program().emit(ir.Store(self.memory, tuple(indices), _scale_code(value).to(uint8).expr))


def alloc_shared(shape: object, dtype: object, scope: str = "shared.dyn") -> Array:
    if isinstance(dtype, str) and dtype == float8_e8m0fnu:
        return Scales(allocation.alloc_shared(shape, "uint8", scope))
    return allocation.alloc_shared(shape, dtype, scope)


def cast(value: object, dtype: object) -> Any:
    if isinstance(dtype, str) and dtype == float8_e8m0fnu:
        return Scalar(formats.scale_value(_scale_code(value), mxfp8).expr)
    if types.dtype(dtype).stored is float4_e2m1:
        code = program().define(formats.code_of(_float(value), None, float4_e2m1).expr, "code")
        return Scalar(formats.float_value(Term(code), 0, None, float4_e2m1).expr)
    return types.cast(value, dtype)


def Cast(dtype: object, value: object) -> Any:
    return cast(value, dtype)


def max_value(dtype: object) -> types.Constant:
    is_narrow = types.dtype(dtype).stored is float4_e2m1
    return types.Constant(6.0, float32) if is_narrow else scalars.max_value(dtype)


def min_value(dtype: object) -> types.Constant:
    return -max_value(dtype) if types.dtype(dtype).stored is float4_e2m1 else scalars.min_value(dtype)
