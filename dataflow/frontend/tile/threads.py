"""A GPU's view of a block: its threads' indices, and barriers. `lockstep` and `phases` remove them from the trace."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, cast

from corelane.dataflow import ir
from corelane.dataflow.errors import CompileError
from corelane.dataflow.frontend.engine.builder import NeedsConstant, tracing
from corelane.dataflow.frontend.engine.loops import Range
from corelane.dataflow.frontend.engine.values import Scalar, as_scalar, from_index
from corelane.dataflow.frontend.tile import indices, types
from corelane.dataflow.frontend.tile.allocation import alloc_shared, alloc_var
from corelane.dataflow.frontend.tile.leaving import Leave
from corelane.dataflow.frontend.tile.lockstep import Barrier
from corelane.dataflow.frontend.tile.phases import GridBarrier
from corelane.dataflow.frontend.tile.tracing import TileBuilder, program
from corelane.dataflow.ir import expressions as ex

DEFAULT_THREADS = 128


def extents() -> tuple[int, ...]:
    """How many threads a block has along x, y and z."""
    builder = program()
    if not builder.in_launch:
        raise CompileError("there are threads only inside `with T.Kernel(...)`")
    threads = builder.threads
    if not threads.extents:
        given = indices.sizes(DEFAULT_THREADS if threads.given is None else threads.given)
        sizes = [indices.constant(size, "the number of threads") for size in given]
        if not 1 <= len(sizes) <= 3 or min(sizes) < 1:
            raise CompileError(f"`threads` is up to three positive sizes, not {threads.given}")
        threads.extents = (*sizes, 1, 1)[:3]
    return threads.extents


def number() -> Scalar:
    """The thread's place among all those of its block."""
    builder, _ = program(), extents()
    builder.threads.number = builder.threads.number or ir.Var(builder.names.fresh("thread"))
    return Scalar(builder.threads.number)


def index(dim: int) -> ir.Expr:
    sizes = extents()
    if dim not in (0, 1, 2):
        raise CompileError(f"threads have axes 0, 1 and 2, and no axis {dim!r}")
    along = ex.floordiv(number().expr, math.prod(sizes[:dim]))
    return ex.mod(along, sizes[dim]) if math.prod(sizes[dim + 1 :]) > 1 else along if sizes[dim] > 1 else ex.ZERO


def sync_threads(*args: object, **kwargs: object) -> None:
    """A block's statements are in order already, and threads run in lockstep, so this can only be misplaced."""
    builder = tracing()
    if isinstance(builder, TileBuilder) and builder.in_launch and builder.threads.number:
        builder.emit(cast(ir.Stmt, Barrier()))


def leave() -> None:
    """The thread does nothing more."""
    program().emit(cast(ir.Stmt, Leave()))


def sync_grid() -> None:
    """Wait until every block has got here."""
    builder = program()
    if not builder.in_launch or not builder.engine.is_unconditional:
        raise NeedsConstant(
            "T.sync_grid() ends a launch, so it must be in a T.Kernel, and under no run-time `if` or loop"
        )
    builder.emit(cast(ir.Stmt, GridBarrier()))


def all_reduce(value: Any, combine: Callable[[Any, Any], Any], along: Scalar) -> Scalar:
    """Combine, in order, the values of the threads that differ only in the index `along`."""
    builder, sizes = program(), extents()
    wanted = along.expr
    while isinstance(wanted, ir.Var) and wanted in builder.definitions:
        wanted = builder.definitions[wanted][1]
    dim = next((dim for dim in range(3) if index(dim) == wanted), None)
    if dim is None:
        raise CompileError("threads are combined along one of their own indices, and this is some other value")
    step, kind = math.prod(sizes[:dim]), types.dtype(value.dtype)
    values, total = alloc_shared(math.prod(sizes), kind), alloc_var(kind)
    values[number()] = value
    sync_threads()
    first = number() - from_index(index(dim)) * step
    total.store(values[first])
    with Range(1, sizes[dim]).iterations("other") as other:
        total.store(builder.engine.call(combine, [Scalar(total.var), values[first + other * step]], {}))
    sync_threads()
    return Scalar(as_scalar(total, kind.stored))
