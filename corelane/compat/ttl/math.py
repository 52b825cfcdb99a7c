"""`ttl.math`: the explicit language's functions under the dialect's names and conventions."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from itertools import takewhile
from typing import Any

from corelane import math as ours
from corelane.compat import gaps
from corelane.compat.ttl import block as blocks
from corelane.compat.ttl.block import axes_of
from corelane.compat.ttl.buffers import data_type, in_elements, in_units, is_tiled
from corelane.compat.ttnn import TILE_SIZE
from corelane.dataflow import ir
from corelane.dataflow.errors import CompileError, warn
from corelane.dataflow.frontend.engine import values
from corelane.dataflow.frontend.engine.blocks import Block, Lazy, Product
from corelane.dataflow.frontend.engine.builder import caller_span
from corelane.dataflow.frontend.engine.values import describe, kept
from corelane.dataflow.frontend.explicit.functions import cast, full, maximum, minimum
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir.dtypes import as_dtype, float32

abs, sqrt, rsqrt, square, recip, pow = ours.abs, ours.sqrt, ours.rsqrt, ours.square, ours.reciprocal, ours.pow
exp2, expm1, log, logp1 = ours.exp2, ours.expm1, ours.log, ours.log1p
sin, cos, tan, asin, acos, atan = ours.sin, ours.cos, ours.tan, ours.asin, ours.acos, ours.atan
tanh, asinh, acosh, atanh = ours.tanh, ours.asinh, ours.acosh, ours.atanh
relu, selu, gelu, silu = ours.relu, ours.selu, ours.gelu, ours.silu
sigmoid, hardsigmoid, softsign = ours.sigmoid, ours.hardsigmoid, ours.softsign
floor, ceil, trunc, frac, sign = ours.floor, ours.ceil, ours.trunc, ours.frac, ours.sign
max, min, transpose = maximum, minimum, blocks.transpose
add, sub, mul, div = (lambda a, b: a + b), (lambda a, b: a - b), (lambda a, b: a * b), (lambda a, b: a / b)
power = pow
__getattr__ = gaps.absent(__name__)


@gaps.also_named(true_value="then", false_value="otherwise")
def where(condition: Any, then: object, otherwise: object) -> Any:
    """It takes all but 0 for true, and `ttl.block.where` only 1."""
    return values.where(condition, then, otherwise)


def exp(
    *operands: Any,
    input: Any = None,
    approx: bool = False,
    scale: Any = None,
    skip_clamp_check: bool = False,
    iterations: int = 8,
) -> Any:
    """Of `scale` times one block. The rest trade a chip's accuracy for speed, and change nothing here."""
    given = operands if input is None else (*operands, input)
    return ours.exp(*(block if scale is None else block * scale for block in given))


def neg(block: Any) -> Any:
    return -block


def rsub(a: Any, b: Any) -> Any:
    return b - a


@gaps.also_named(lhs="a", rhs="b")
def matmul(a: object, b: Any, output: object = None, *, transpose_rhs: bool = False) -> Block:
    """Older versions took the block that the result was for."""
    return Product(a, b.transpose() if transpose_rhs else b)


def typecast(input: Block, dtype: object) -> Any:
    return cast(input, as_dtype(data_type(dtype)))


@gaps.also_named(block="input")
def broadcast(input: Block, output: Block | None = None, dims: Sequence[int] = (), shape: Any = None) -> Any:
    """Until May 2026 the shape was another block's, or was left to the expression around this one."""
    if shape is not None:
        return blocks.broadcast(input, dims, shape)
    if isinstance(output, Sequence):  # the simulator's order: the block, `dims`, and perhaps the shape
        return broadcast(input, None, output, dims or None)
    axes, have = axes_of(input, dims), in_units(input)
    by_tile = [axis for axis in axes if have[axis] > 1 and axis >= input.ndim - 2 and is_tiled(input)]
    single = [axis for axis in axes if axis not in by_tile]
    if by_tile:
        input = _within_tiles(input, by_tile)
    if output is not None:
        return blocks.broadcast(input, single, in_units(output)) if single else input
    return input[tuple(slice(0, 1) if axis in single else slice(None) for axis in range(input.ndim))]


def _within_tiles(block: Block, axes: Sequence[int]) -> Block:
    """Each tile repeats its own first row or column."""

    def at(indices: Sequence[ir.Expr]) -> ir.Expr:
        return block.element([ex.sub(i, ex.mod(i, TILE_SIZE)) if d in axes else i for d, i in enumerate(indices)])

    return kept(Lazy(block.shape, block.dtype, at))


def fill(first: Any, value: Any = None, *, shape: Any = None, dtype: object = None) -> Block:
    """`fill(value, shape)`, or until May 2026 `fill(block, value)` for that block's shape."""
    if isinstance(first, Block):
        return full(first.shape, value, float32)
    return blocks.fill(first, value if shape is None else shape, dtype)


def _as_number(truth: Any, *operands: Any) -> Any:
    found = [operand for operand in operands if isinstance(operand, Block)]
    if not found:
        raise CompileError(f"expected a block, not {describe(operands[0])}")
    return cast(truth, found[0].dtype)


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
    return values.where(expr > threshold, value, expr)


def _reduced(op: str, block: Block, scaler: Block | None, dims: Any, shape: Any) -> Block:
    """The result lies in the first row or column of its tiles, and the rest of them is zero."""
    if scaler is not None:
        block = block * scaler[(0,) * scaler.ndim]
    axes = axes_of(block, dims)
    wanted = tuple(1 if d in axes else size for d, size in enumerate(in_units(block)))
    if shape is not None and tuple(shape) != wanted:
        raise CompileError(f"reducing shape {in_units(block)} along {list(dims)} gives {wanted}, not {tuple(shape)}")
    totals, sizes = block.reduced(op, axes, True, block.dtype.widened), in_elements(wanted, is_tiled(block))

    def at(indices: Sequence[ir.Expr]) -> ir.Expr:
        first = ex.all_of(*(ex.eq(indices[axis], 0) for axis in axes))
        total = totals.element([ex.ZERO if d in axes else index for d, index in enumerate(indices)])
        return ex.where(first, total, ex.const(0, total.dtype))

    return kept(Lazy(sizes, totals.dtype, at))


def _as_february_counts(block: Block, output: Block, dims: Any) -> Any:
    """The compiler that took an output had [0] for a row's total. Its simulator kept the output, and changed that."""
    if len(axes := axes_of(block, dims)) > 1 or block.ndim != 2 or dims[0] < 0:
        return dims
    fitting = [axis for axis in (1 - axes[0], axes[0]) if in_units(output)[axis] == 1]
    fitting = [axis for axis in fitting if in_units(output)[1 - axis] == in_units(block)[1 - axis]]
    if len(fitting) > 1:
        meaning = ("column", "row")[fitting[0]]
        message = f"with an output block, dims={list(dims)} reduces each {meaning}, as it did until March 2026"
        warn(f"{message}. Leave the block out for today's meaning, or write dims=[{fitting[0] - 2}]", caller_span())
    return fitting[:1] or dims


def _reduction(op: str) -> Callable[..., Block]:
    def reduce(
        block: Block, dims: Any, shape: Any = None, *, scaler: Block | None = None, output: Block | None = None
    ) -> Block:
        return _reduced(op, block, scaler, dims if output is None else _as_february_counts(block, output, dims), shape)

    @gaps.also_named(input="block")
    @functools.wraps(reduce)
    def of_any_version(*args: Any, **kwargs: Any) -> Block:
        """Until May 2026 a tile full of one factor came second, and then perhaps an output."""
        tiles = list(takewhile(lambda each: isinstance(each, Block), args[1:3]))
        kwargs.update(zip(("scaler", "output"), tiles, strict=False))
        return reduce(*args[:1], *args[1 + len(tiles) :], **kwargs)

    return of_any_version


reduce_sum, reduce_max = _reduction("add"), _reduction("max")
