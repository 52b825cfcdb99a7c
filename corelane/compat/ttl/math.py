"""`ttl.math`: the explicit language's functions under the dialect's names and conventions."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from corelane import math as ours
from corelane.compat.ttl.block import axes_of
from corelane.compat.ttl.buffers import in_elements, in_units, is_tiled
from corelane.dataflow import ir
from corelane.dataflow.errors import CompileError
from corelane.dataflow.frontend.engine.blocks import Block, Lazy, Product
from corelane.dataflow.frontend.engine.values import describe, kept, where
from corelane.dataflow.frontend.explicit.functions import cast, maximum, minimum
from corelane.dataflow.ir import expressions as ex

abs, sqrt, rsqrt, square, recip, pow = ours.abs, ours.sqrt, ours.rsqrt, ours.square, ours.reciprocal, ours.pow
exp, exp2, expm1, log, logp1 = ours.exp, ours.exp2, ours.expm1, ours.log, ours.log1p
sin, cos, tan, asin, acos, atan = ours.sin, ours.cos, ours.tan, ours.asin, ours.acos, ours.atan
tanh, asinh, acosh, atanh = ours.tanh, ours.asinh, ours.acosh, ours.atanh
relu, selu, gelu, silu = ours.relu, ours.selu, ours.gelu, ours.silu
sigmoid, hardsigmoid, softsign = ours.sigmoid, ours.hardsigmoid, ours.softsign
floor, ceil, trunc, frac, sign = ours.floor, ours.ceil, ours.trunc, ours.frac, ours.sign
max, min = maximum, minimum


def neg(block: Any) -> Any:
    return -block


def rsub(a: Any, b: Any) -> Any:
    return b - a


def matmul(a: object, b: object) -> Block:
    return Product(a, b)


def _as_number(truth: Any, *operands: Any) -> Any:
    blocks = [operand for operand in operands if isinstance(operand, Block)]
    if not blocks:
        raise CompileError(f"expected a block, not {describe(operands[0])}")
    return cast(truth, blocks[0].dtype)


def eq(a: Any, b: Any) -> Any:
    return _as_number(a == b, a, b)


def ne(a: Any, b: Any) -> Any:
    return _as_number(a != b, a, b)


def lt(a: Any, b: Any) -> Any:
    return _as_number(a < b, a, b)


def gt(a: Any, b: Any) -> Any:
    return _as_number(a > b, a, b)


def signbit(block: Any) -> Any:
    return _as_number(ours.signbit(block), block)


def relu_max(expr: Any, upper_limit: Any) -> Any:
    return ours.clamp(expr, 0, upper_limit)


def relu_min(expr: Any, lower_limit: Any) -> Any:
    return relu(ours.clamp(expr, lower_limit))


def leaky_relu(expr: Any, slope: Any = 0.01) -> Any:
    return ours.leaky_relu(expr, slope)


def elu(expr: Any, alpha: Any = 1.0) -> Any:
    return ours.elu(expr, alpha)


def prelu(expr: Any, alpha: Any) -> Any:
    return leaky_relu(expr, alpha)


def celu(expr: Any, alpha: Any, alpha_recip: Any) -> Any:
    return ours.celu(expr, alpha)


def softplus(expr: Any, beta: Any, beta_reciprocal: Any, threshold: Any) -> Any:
    return ours.softplus(expr, beta, threshold)


def hardtanh(expr: Any, min_val: Any, max_val: Any) -> Any:
    return ours.clamp(expr, min_val, max_val)


def clamp(expr: Any, min: Any, max: Any) -> Any:
    return ours.clamp(expr, min, max)


def round(expr: Any, decimals: int = 0) -> Any:
    return ours.round(expr * 10.0**decimals) / 10.0**decimals if decimals else ours.round(expr)


def threshold(expr: Any, threshold: Any, value: Any) -> Any:
    """`value` where the block exceeds the threshold, which is the opposite of torch's."""
    return where(expr > threshold, value, expr)


def _reduced(op: str, block: Block, dims: Sequence[int], shape: Sequence[int]) -> Block:
    """The result lies in the first row or column of its tiles, and the rest of them is zero."""
    axes = axes_of(block, dims)
    wanted = tuple(1 if d in axes else size for d, size in enumerate(in_units(block)))
    if tuple(shape) != wanted:
        raise CompileError(f"reducing shape {in_units(block)} along {list(dims)} gives {wanted}, not {tuple(shape)}")
    totals, sizes = block.reduced(op, axes, True, block.dtype.widened), in_elements(wanted, is_tiled(block))

    def at(indices: Sequence[ir.Expr]) -> ir.Expr:
        first = ex.all_of(*(ex.eq(indices[axis], 0) for axis in axes))
        total = totals.element([ex.ZERO if d in axes else index for d, index in enumerate(indices)])
        return ex.where(first, total, ex.const(0, total.dtype))

    return kept(Lazy(sizes, totals.dtype, at))


def reduce_sum(block: Block, dims: Sequence[int], shape: Sequence[int]) -> Block:
    return _reduced("add", block, dims, shape)


def reduce_max(block: Block, dims: Sequence[int], shape: Sequence[int]) -> Block:
    return _reduced("max", block, dims, shape)
