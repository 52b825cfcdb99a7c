"""Sums over iteration domains, which islpy offers only by visiting every point.

A domain falls into groups of loops that do not constrain each other, and a sum is the product of the groups' sums. So a
GEMM's reads cost one pass over each axis, not over their product. A group is summed in NumPy, or sampled if long.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from corelane.dataflow import ir
from corelane.dataflow.analysis.dependence import operands
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir import walk
from corelane.dataflow.ir.dtypes import bool_
from corelane.dataflow.stepping import arithmetic
from corelane.polyhedral.model.accesses import Guard, Nest, NestLoop, control

Values: TypeAlias = Mapping[ir.Var, Any]
_UNKNOWN_ITERATIONS = 8  # taken for a loop whose bounds are data
_MOST_SAMPLES = 1 << 12


class _Unknown(Exception):
    """An expression depends on data."""


def _evaluate(node: ir.Expr, values: Values) -> Any:
    if node.dtype.is_float or isinstance(node, ir.Load | ir.SlotNumber | ir.CoreIndex):
        raise _Unknown
    if not isinstance(node, ir.Var):
        return arithmetic.compute(node, [_evaluate(operand, values) for operand in operands(node)])
    if node not in values:
        raise _Unknown
    return values[node]


def evaluate(node: ir.Expr, values: Values, unknown: Any = 1) -> Any:
    """An integer or a condition, for numbers or arrays of them. If it depends on data, it is `unknown`."""
    try:
        with np.errstate(all="ignore"):
            return _evaluate(node, values)
    except _Unknown:
        return unknown


def span(var: ir.Var, extent: ir.Expr) -> NestLoop:
    """A loop over an axis of the grid of blocks."""
    return NestLoop(ir.Map((var,), (), ()), var, ex.ZERO, extent, ex.ONE)


def elements(tensor: ir.Tensor, origin: Sequence[ir.Expr], extents: Sequence[int | ir.Expr]) -> list[ir.Expr]:
    """For each axis, how much of a box is inside the tensor."""
    axes = zip(origin, extents, tensor.shape, strict=True)
    return [ex.maximum(ex.sub(ex.minimum(ex.add(at, n), size), ex.maximum(at, 0)), 0) for at, n, size in axes]


def total(nest: Nest, factors: Sequence[tuple[ir.Expr, int]], values: Values, exact: bool = False) -> Any:
    """The sum, over a nest's domain, of a product. Each factor comes with its value in case it depends on data.

    If one of `values` is an array, so is the result. Unless `exact`, long loops are sampled evenly.
    """
    loops = [level for level in nest if isinstance(level, NestLoop)]
    weights = [*factors, *((level.condition, 1) for level in nest if isinstance(level, Guard))]
    varying = {loop.var for loop in loops} | {var for var, value in values.items() if np.ndim(value)}
    groups: list[set[ir.Var]] = []
    uses = [walk.variables(node) & varying for node, _ in weights]
    for tied in (*uses, *(walk.variables((loop.var, *control((loop,)))) & varying for loop in loops)):
        if tied:
            groups = [g for g in groups if not g & tied] + [tied.union(*(g for g in groups if g & tied))]
    result: Any = 1.0
    for group in (set[ir.Var](), *groups):
        inside = [weight for weight, used in zip(weights, uses, strict=True) if (used <= group if used else not group)]
        given = {var: value for var, value in values.items() if var in group or var not in varying}
        result = result * _sum([loop for loop in loops if loop.var in group], inside, given, exact)
    return result


def _sum(loops: Sequence[NestLoop], factors: Sequence[tuple[ir.Expr, int]], given: Values, exact: bool) -> Any:
    results = max((len(value) for value in given.values() if np.ndim(value)), default=0)
    values, owner = dict(given), np.arange(results or 1)
    weight = np.ones(len(owner))
    for n, loop in enumerate(loops):
        start, step = evaluate(loop.start, values, 0), evaluate(loop.step, values)
        stop = evaluate(loop.stop, values, start + step * _UNKNOWN_ITERATIONS)
        iterations = np.broadcast_to(np.maximum(-((start - stop) // np.where(step, step, 1)), 0), owner.shape)
        if loop.var not in walk.variables((*control(tuple(loops[n + 1 :])), *(node for node, _ in factors))):
            weight = weight * iterations
            continue
        share = (_MOST_SAMPLES / max(len(owner), 1)) ** (1 / (len(loops) - n))
        samples = iterations if exact else np.minimum(iterations, max(int(share), 3))
        parent = np.repeat(np.arange(len(owner)), samples)
        nth = np.arange(len(parent)) - (np.cumsum(samples) - samples)[parent]
        stride = iterations[parent] / samples[parent]
        start, step = (np.broadcast_to(part, owner.shape)[parent] for part in (start, step))
        values = {var: value[parent] if np.ndim(value) else value for var, value in values.items()}
        values[loop.var] = start + step * ((nth + 0.5) * stride).astype(np.int64)
        owner, weight = owner[parent], weight[parent] * stride
    for node, unknown in factors:
        weight = weight * evaluate(node, values, node.dtype is bool_ or unknown)
    return np.bincount(owner, weight, results) if results else float(weight.sum())
