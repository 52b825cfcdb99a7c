"""Reading a subscript: integers, slices of constant length, None and an ellipsis."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from corelane.dataflow import ir
from corelane.dataflow.errors import BoundsError, CompileError
from corelane.dataflow.frontend.engine.builder import NeedsConstant, analysable, tracing
from corelane.dataflow.frontend.engine.values import Operand, as_index
from corelane.dataflow.ir import affine, walk
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir.dtypes import bool_, int64


class Pick(NamedTuple):
    """One entry of a subscript. A new dimension has no `axis`; an integer has no `size`."""

    axis: int | None
    start: ir.Expr
    size: int | None


def entries(key: object, rank: int) -> list[object]:
    """The subscript with one entry for every axis, besides its Nones."""
    items = list(key) if isinstance(key, tuple) else [key]
    if any(isinstance(item, Operand) and item.dtype is bool_ for item in items):
        raise CompileError(
            "a subscript cannot be a mask", hint="Use where() or an `if`, or int() for an index of 0 or 1."
        )
    if any(isinstance(item, Operand) and math.prod(item.shape) > 1 for item in items):
        raise CompileError(
            "a subscript cannot be a block of indices", hint="Gather single elements in a parallel loop."
        )
    given = sum(item is not None and item is not Ellipsis for item in items)
    dots = [n for n, item in enumerate(items) if item is Ellipsis]
    if given > rank or len(dots) > 1:
        raise CompileError(f"{given} indices are too many for {rank} dimensions" if given > rank else "two ellipses")
    at = dots[0] if dots else len(items)
    return [*items[:at], *[slice(None)] * (rank - given), *items[at + 1 :]]


def _widened(node: ir.Expr) -> ir.Expr:
    """A bound with its narrower sums redone in int64, so that `r : r + 3` has a length whatever r's type."""
    if isinstance(node, ir.Cast) and node.value.dtype.is_integer and node.dtype is int64 and not node.bitwise:
        return _widened(node.value)
    if isinstance(node, ir.Op) and node.name in ("add", "sub", "mul"):
        return ex.op(node.name, *map(_widened, node.args))
    return ex.index(node)


def distance(start: ir.Expr, stop: ir.Expr, widened: Callable[[ir.Expr], ir.Expr] = _widened) -> int | None:
    """`stop - start`, if that is constant. Variables are substituted newest first, and only until they cancel."""
    builder, difference = tracing(), ex.sub(analysable(stop), analysable(start))
    while (form := affine.linear(widened(difference))).terms:
        difference = form.expression()
        known = [var for var in walk.find(difference, ir.Var) if builder and var in builder.definitions]
        if not (builder and known) or builder.splitter.measure(difference).is_large:
            return None
        newest = max(known, key=lambda var: builder.definitions[var][0])
        difference = walk.substitute(difference, {newest: builder.definitions[newest][1]})
    return form.offset


def slice_length(start: ir.Expr, stop: ir.Expr, step: object) -> int:
    if step is not None and ex.constant(as_index(step)) != 1:
        raise CompileError("a slice cannot have a step", hint="Pass a strided view of the tensor, or use parallel().")
    length = distance(start, stop)
    if length is None:
        raise NeedsConstant("a slice's length must be a constant", hint="Write it as `start : start + length`.")
    if length < 1:
        raise BoundsError(f"this slice is empty: its length is {length}")
    return length


def check_in_slice(start: ir.Expr, length: int | None, size: int, name: str) -> None:
    """Keep a run-time subscript inside a slice. The bounds pass sees only the memory that was sliced."""
    builder, last = tracing(), size - (length or 1)
    if builder is None or isinstance(start, ir.Const):
        return
    low, high = builder.facts.interval(start)
    if low < 0 or high > last:
        what = "index {}" if length is None else f"a slice of {length} from {{}}"
        message = f"{what} leaves a slice of {size} of `{name}`"
        builder.emit(ir.Check(ex.inside([start], [last + 1]), "bounds", message, (start,)))


def parse_key(key: object, shape: Sequence[int]) -> list[Pick]:
    """A block's subscript. A negative constant counts from the end."""
    picks: list[Pick] = []
    axes = iter(enumerate(shape))
    for item in entries(key, len(shape)):
        if item is None:
            picks.append(Pick(None, ex.ZERO, 1))
            continue
        axis, size = next(axes)
        if isinstance(item, slice):
            start, stop = slice_ends(item, size)
            picks.append(Pick(axis, start, slice_length(start, stop, item.step)))
        else:
            picks.append(Pick(axis, _position(item, size), None))
    return picks


def slice_ends(item: slice, size: int) -> tuple[ir.Expr, ir.Expr]:
    start, stop = 0 if item.start is None else item.start, size if item.stop is None else item.stop
    return _position(start, size), _position(stop, size)


def _position(value: object, size: int) -> ir.Expr:
    index = as_index(value)
    return ex.add(index, size) if -size <= (ex.constant(index) or 0) < 0 else index
