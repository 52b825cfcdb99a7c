"""Solving a tile program's dynamic sizes from its arguments' shapes and strides."""

from __future__ import annotations

from collections.abc import Sequence

from corelane.dataflow import ir
from corelane.dataflow.errors import ArgumentError
from corelane.dataflow.frontend.tile.arrays import spelled
from corelane.dataflow.frontend.tile.signature import Parameter, TensorType, solve
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir import walk
from corelane.dataflow.ir.dtypes import int64
from corelane.runtime.memory.tensors import TensorLayout

Sizes = dict[ir.Var, int]


def _quickly(formula: ir.Expr, sizes: Sizes) -> int | None:
    """The value of the usual kinds of formula. A growing sequence comes here many times for every token."""
    if isinstance(formula, ir.Var):
        return sizes.get(formula)
    if isinstance(formula, ir.Op) and formula.name == "mul" and formula.dtype is int64:
        a, b = (_quickly(factor, sizes) for factor in formula.args)
        return None if a is None or b is None else a * b
    return ex.constant(formula)


def evaluate(formulas: Sequence[ir.Expr], sizes: Sizes) -> tuple[int, ...]:
    plain = [_quickly(formula, sizes) for formula in formulas]
    if None not in plain:
        return tuple(size or 0 for size in plain)
    known = walk.substitute(tuple(formulas), {var: ex.const(value, var.dtype) for var, value in sizes.items()})
    values = [value for value in map(ex.constant, known) if value is not None]
    if len(values) < len(known):
        unknown = walk.find(known, ir.Var)
        raise ArgumentError(
            f"the arguments' shapes do not determine {f'`{unknown[0].name}`' if unknown else spelled(known)}"
        )
    return tuple(values)


def fits(value: int, var: ir.Var) -> bool:
    low, high = var.dtype.limits
    return low <= value <= high


def _equations(kind: TensorType, layout: TensorLayout) -> list[tuple[ir.Expr, int]]:
    """What a tensor says about sizes. A stride says nothing where it is never used."""
    strides = zip(kind.strides, layout.strides, layout.shape, strict=True)
    used = [(formula, stride) for formula, stride, size in strides if size > 1 and 0 not in layout.shape]
    return [*zip(kind.shape, layout.shape, strict=True), *used]


def bind_sizes(inputs: Sequence[tuple[Parameter, TensorLayout]], given: Sizes) -> Sizes:
    """The dynamic sizes, once every argument is seen to fit its declaration."""
    typed = [(parameter.name, parameter.type, layout) for parameter, layout in inputs if parameter.type]
    for name, kind, layout in typed:
        if layout.dtype is not kind.dtype.stored:
            raise ArgumentError(f"`{name}` must be {kind.dtype.stored}, not {layout.dtype}")
        if len(layout.shape) != len(kind.shape):
            raise ArgumentError(f"`{name}` must have shape {spelled(kind.shape)}, not {layout.shape}")
    sizes, origins = dict(given), dict.fromkeys(given, "its argument")
    equations = [(name, *equation) for name, kind, layout in typed for equation in _equations(kind, layout)]
    equations += [
        (name, *pair) for name, kind, layout in typed for pair in zip(kind.strides, layout.strides, strict=True)
    ]
    equations = [equation for equation in equations if not isinstance(equation[1], ir.Const)]
    for name, formula, value in equations:
        if isinstance(formula, ir.Var) and formula not in sizes and fits(value, formula):
            sizes[formula], origins[formula] = value, f"`{name}`"
    equations = [equation for equation in equations if equation[1] not in sizes]
    while solved := next(((name, found) for name, f, value in equations if (found := solve(f, value, sizes))), None):
        name, (var, value) = solved
        sizes[var], origins[var] = value, f"`{name}`"
    for name, kind, layout in typed:
        for formula, value in _equations(kind, layout):
            if _quickly(formula, sizes) == value or evaluate([formula], sizes) == (value,):
                continue
            causes = "".join(f"; {origins[var]} makes {var.name} {sizes[var]}" for var in walk.find(formula, ir.Var))
            if evaluate(kind.shape, sizes) != layout.shape:
                raise ArgumentError(f"`{name}` must have shape {spelled(kind.shape)}, not {layout.shape}{causes}")
            raise ArgumentError(
                f"`{name}` must have strides {spelled(kind.strides)}, not {layout.strides}{causes}",
                hint="Pass a contiguous tensor, or declare it with T.StridedTensor.",
            )
    return sizes


def sized_layout(name: str, kind: TensorType, sizes: Sizes, device: str) -> TensorLayout:
    """The layout of a tensor that is to be allocated."""
    shape, strides = evaluate(kind.shape, sizes), evaluate(kind.strides, sizes)
    if min(shape + strides, default=0) < 0:
        raise ArgumentError(f"these arguments would give `{name}` the shape {shape}")
    return TensorLayout(kind.dtype.stored, shape, strides, device, True)
