"""Affine subscripts of buffers in registers: rows picked by constants, slices, strides and reshapes.

A map may use `x[i, 64 + 2 * j]` if that element is in the thread that runs `(i, j)`. So the strides of the threads'
digits along `j`, doubled, must be those along the buffer's axis, and each offset must be one of the thread's own.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import product
from typing import NamedTuple

from corelane.codegen.cuda.layouts import LayoutAxis, RegisterLayout
from corelane.dataflow import ir
from corelane.dataflow.analysis.definitions import Definitions
from corelane.dataflow.ir import affine, walk
from corelane.dataflow.ir.dtypes import int64


class Subscript(NamedTuple):
    """`offset + sum(weight * index)`, over some dimensions of a map."""

    weights: dict[int, int]
    offset: int

    def span(self, shape: Sequence[int]) -> int:
        """How much of the buffer's axis can be shared out among threads."""
        return max((weight * shape[d] for d, weight in self.weights.items()), default=1)


def index_formulas(statement: ir.Map) -> dict[ir.Var, ir.Expr]:
    """The map's variables that can be seen through in a subscript."""
    definitions = Definitions(statement.body)
    single = {s.var for s in statement.body if isinstance(s, ir.Assign) and definitions.is_single(s.var)}
    mutable = definitions.counts.keys() - single
    formulas = ((var, x) for var, x in definitions.formulas.items() if var in single and var.dtype is int64)
    return {var: x for var, x in formulas if walk.variables(x).isdisjoint(mutable)}


def of(statement: ir.Map, access: ir.Load | ir.Store, formulas: dict[ir.Var, ir.Expr]) -> list[Subscript] | None:
    """One for each axis, if all are sums of the map's own indices, and in range."""
    found, shape = [], statement.shape
    for index, size in zip(access.indices, access.memory.shape, strict=True):
        form = affine.linear(index, formulas)
        if any(term not in statement.indices or weight < 0 for term, weight in form.terms.items()):
            return None
        weights = {d: form.terms[var] for d, var in enumerate(statement.indices) if var in form.terms and shape[d] > 1}
        assert isinstance(size, int)
        if not 0 <= form.offset < size - sum(weight * (shape[d] - 1) for d, weight in weights.items()):
            return None
        found.append(Subscript(weights, form.offset))
    return found


def implied(subscript: Subscript, axis: LayoutAxis, shape: Sequence[int]) -> Iterator[tuple[int, LayoutAxis]]:
    """A guess at the layout of each dimension, from that of the buffer's axis. `reaches` tells whether it is right."""
    for d, weight in subscript.weights.items():
        size = shape[d]
        strides = tuple(stride // weight if stride < weight * size else 0 for stride in axis.strides)
        offsets = sorted({offset // weight % size for offset in axis.offsets})
        if size == axis.size:
            yield d, axis
        elif weight == 1 and size % axis.period == 0:
            yield d, replace(axis, size=size, strides=strides, repeats=len(offsets) // axis.run)
        else:
            run = next((n for n, offset in enumerate(offsets) if offset != n), len(offsets))
            yield d, LayoutAxis(size, strides, run, [*offsets, size][run], len(offsets) // run)


def is_partition(axis: LayoutAxis, bases: Sequence[int]) -> bool:
    """Whether the threads' elements together are each index exactly once."""
    digits = [range(0, stride * base, stride) for stride, base in zip(axis.strides, bases, strict=True) if stride]
    if math.prod(map(len, digits)) * len(axis.offsets) != axis.size:
        return False
    return set(map(sum, product(axis.offsets, *digits))) == set(range(axis.size))


def reaches(subscript: Subscript, axis: LayoutAxis, layout: RegisterLayout) -> bool:
    """Whether a map in this layout finds every element among its thread's own along the buffer's axis."""
    terms = [(weight, layout[d]) for d, weight in subscript.weights.items()]
    strides = tuple(sum(weight * along.strides[n] for weight, along in terms) for n in range(len(axis.strides)))
    offsets = product([subscript.offset], *([weight * at for at in along.offsets] for weight, along in terms))
    return strides == axis.strides and set(axis.offsets).issuperset(map(sum, offsets))
