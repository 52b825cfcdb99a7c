"""The grid of blocks, and the loops inside a block."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import Any

from corelane.dataflow import ir
from corelane.dataflow.errors import CompileError
from corelane.dataflow.frontend.engine.builder import NeedsConstant
from corelane.dataflow.frontend.engine.loops import Loop, Range, index_names
from corelane.dataflow.frontend.engine.values import Scalar, Symbol, from_index
from corelane.dataflow.frontend.tile import indices
from corelane.dataflow.frontend.tile.indices import index
from corelane.dataflow.frontend.tile.leaving import predicated
from corelane.dataflow.frontend.tile.lockstep import Threads, in_lockstep
from corelane.dataflow.frontend.tile.phases import phases
from corelane.dataflow.frontend.tile.tracing import program
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir import tile, walk

_CHUNK = 128  # a parallel loop of run-time length runs this many indices at a time
BREAK = object()


class _Single(Scalar):
    """The one index of a 1-D grid or loop, which may be bound as `i` or as `(i,)`."""

    def __iter__(self) -> Iterator[Scalar]:
        yield Scalar(self.expr)


def _bindable(values: Sequence[ir.Expr]) -> Any:
    return _Single(values[0]) if len(values) == 1 else tuple(map(Scalar, values))


class EveryCore(int):
    """`T.mesh_ncores()`. As a kernel's only extent, it asks for one block on each core."""


class Kernel(Symbol):
    """`with T.Kernel(nx, ny) as (bx, by)` runs its body once for every block. `threads` only sizes their indices."""

    def __init__(self, *blocks: object, threads: object = None, prelude: object = None, is_cpu: bool = False) -> None:
        self._per_core = not blocks or (len(blocks) == 1 and isinstance(blocks[0], EveryCore))
        self.extents = indices.sizes((1,) if self._per_core else blocks)
        self.names: Sequence[str] = ()
        self._threads = threads
        if walk.find(self.extents, ir.Load):
            raise CompileError("the number of blocks cannot be read from a tensor", hint="Pass it as a scalar.")

    def __enter__(self) -> Any:
        builder = program()
        if builder.in_launch:
            raise CompileError("one T.Kernel cannot be inside another")
        if not builder.engine.is_unconditional:
            raise NeedsConstant("a T.Kernel cannot be under a run-time `if` or loop", hint="Put that inside it.")
        builder.signature.require_constants()
        blocks = tuple(ir.Var(builder.names.fresh(w)) for w in index_names(self.names, len(self.extents), "block"))
        builder.open_launch(blocks, self.extents)
        builder.threads = Threads(self._threads, loops=builder.threads.loops)
        return _bindable(blocks)

    def __exit__(self, *_: object) -> None:
        builder = program()
        launch = builder.close_launch(tile.CoreLaunch if self._per_core else tile.TileLaunch)
        body = in_lockstep(predicated(launch.body, builder.names), builder.threads, builder.names)
        builder.launches += phases(replace(launch, body=body), builder)


def _of_launch(values: Sequence[ir.Expr]) -> list[Any]:
    if not program().in_launch:
        raise CompileError("there are blocks only inside `with T.Kernel(...)`")
    return [from_index(value) for value in values]


def get_block_bindings() -> list[Any]:
    return _of_launch(program().blocks)


def get_block_extents() -> list[Any]:
    return _of_launch(program().extents)


def get_block_binding(dim: int = 0) -> Any:
    return get_block_bindings()[dim]


def get_block_extent(dim: int = 0) -> Any:
    return get_block_extents()[dim]


@contextmanager
def every(extents: Sequence[ir.Expr], names: Sequence[str] = ()) -> Iterator[list[ir.Expr]]:
    """Wrap what is emitted in a Map over a shape. Sizes that are known only at run time become loops around it."""
    builder, span = program(), program().span
    at: list[ir.Expr] = []
    lanes: dict[ir.Var, int] = {}
    inside: ir.Expr = ex.TRUE
    with ExitStack() as loops:
        for axis, (extent, wish) in enumerate(zip(extents, index_names(names, len(extents), "i"), strict=True)):
            size = ex.constant(extent)
            if size is not None and size > 0:
                lanes[var := ir.Var(builder.names.fresh(wish))] = size
                at.append(var)
            elif size is not None or axis < len(extents) - 1:
                at.append(loops.enter_context(Range(0, Scalar(extent)).iterations(wish)).expr)
            else:
                extent = builder.define(extent, "count")
                chunk = loops.enter_context(Range(0, Scalar(extent), _CHUNK).iterations("chunk")).expr
                lanes[var := ir.Var(builder.names.fresh(wish))] = _CHUNK
                at.append(ex.add(chunk, var))
                inside = ex.lt(at[-1], extent)
        with builder.nested() as body:
            yield at
        guarded = tuple(body) if inside == ex.TRUE else (ir.If(inside, tuple(body), span=span),)
        for statement in [ir.Map(tuple(lanes), tuple(lanes.values()), guarded, span=span)] if lanes else body:
            builder.hole().append(statement)


class Parallel(Loop):
    """Every index of a shape, in no order. The keywords are layout hints."""

    independent = True

    def __init__(
        self,
        *extents: object,
        coalesced_width: object = None,
        loop_layout: object = None,
        prefer_async: object = None,
        annotations: object = None,
    ) -> None:
        if not extents:
            raise CompileError("T.Parallel needs at least one extent")
        if not program().in_launch:
            raise CompileError("T.Parallel belongs inside `with T.Kernel(...)`")
        self.extents = tuple(map(index, extents))

    @contextmanager
    def iterations(self, *names: str) -> Iterator[Any]:
        with every(self.extents, names) as at:
            program().threads.shared_out.update(walk.variables(at))
            yield _bindable(at)


def _bounds(start: object, stop: object, step: object) -> list[ir.Expr]:
    ends = (0, start) if stop is None else (start, stop)
    return [index(part) for part in (*ends, 1 if step is None else step)]


def serial(start: object, stop: object = None, step: object = None, *, annotations: object = None) -> range | Range:
    """`range`, with bounds that may be known only at run time."""
    bounds = _bounds(start, stop, step)
    known = [value for value in map(ex.constant, bounds) if value is not None]
    return range(*known) if len(known) == 3 and known[2] else Range(*map(Scalar, bounds))


def unroll(
    start: object,
    stop: object = None,
    step: object = None,
    *,
    explicit: bool = False,
    unroll_factor: object = None,
    annotations: object = None,
) -> range | Range:
    return serial(start, stop, step)


class grid(Loop):
    """Nested serial loops."""

    is_nest = True

    def __init__(self, *extents: object) -> None:
        self.extents = tuple(map(index, extents))

    @contextmanager
    def iterations(self, *names: str) -> Iterator[Any]:
        wishes = index_names(names, len(self.extents), "i")
        with ExitStack() as loops:
            ranges = (Range(0, Scalar(n)).iterations(wish) for n, wish in zip(self.extents, wishes, strict=True))
            yield _bindable([loops.enter_context(each).expr for each in ranges])


class Persistent(Loop):
    """The tiles of `domain` that fall to worker `index` of `wave_size`, in strips `group_size` wide."""

    def __init__(self, domain: Sequence[object], wave_size: object, index: object, group_size: object = 8) -> None:
        self.domain, self.workers, self.worker = indices.sizes(domain), indices.index(wave_size), indices.index(index)
        self.width = ex.maximum(1, ex.minimum(indices.index(group_size or 1), self.domain[-1]))

    @contextmanager
    def iterations(self, *names: str) -> Iterator[Any]:
        builder, (*leading, last) = program(), self.domain
        strips = [ex.cdiv(last, self.width), *leading, self.width]
        with Range(0, Scalar(ex.cdiv(ex.product(strips), self.workers))).iterations("wave") as wave:
            position = builder.define(ex.add(ex.mul(wave.expr, self.workers), self.worker), "tile")
            strip, *middle, offset = ex.unflattened(position, strips)
            column = ex.add(ex.mul(strip, self.width), offset)
            with builder.when(ex.lt(column, last)):  # which also ends the last wave
                yield _bindable([*middle, column])


class Pipelined(Loop):
    """A serial loop whose loads may run ahead. Stages, or `order` and `stage`, set how far; they change no value."""

    def __init__(
        self,
        start: object,
        stop: object = None,
        num_stages: object = 0,
        order: Sequence[int] | None = None,
        stage: Sequence[int] | None = None,
        sync: object = None,
        group: object = None,
        annotations: object = None,
    ) -> None:
        self.start, self.stop, _ = _bounds(start, stop, None)
        self.order, self.stage = list(order or ()), list(stage or ())
        if len(self.order) != len(self.stage):
            raise CompileError(f"`order` has {len(self.order)} entries, and `stage` has {len(self.stage)}")
        self.stages = max(self.stage) + 1 if self.stage else indices.constant(num_stages or 0, "num_stages")
        if self.stages < 0:
            raise CompileError(f"num_stages cannot be {self.stages}")
        self._by_statement = bool(self.stage) and not group and min(self.order + self.stage) >= 0

    @contextmanager
    def iterations(self, *names: str) -> Iterator[Scalar]:
        builder = program()
        span, var = builder.span, ir.Var(builder.names.fresh(names[0] if names else "k"))
        with builder.nested() as body:
            yield Scalar(var)
        if self._by_statement:
            self._check_schedule(builder.flattened(body))
        builder.emit(tile.Pipelined(var, self.start, self.stop, ex.ONE, tuple(body), stages=self.stages, span=span))

    def _check_schedule(self, body: ir.Body) -> None:
        """A schedule that cannot give the serial result is a mistake, even though we do not follow it."""
        steps = [list(group) for _, group in itertools.groupby(body, lambda statement: statement.span)]
        work = [step for step in steps if not all(isinstance(statement, ir.Assign) for statement in step)]
        if not len(work) <= len(self.stage) <= len(steps):
            raise CompileError(f"`order` and `stage` have {len(self.stage)} entries, for {len(work)} statements")
        if len(set(self.order)) < len(self.order):
            raise CompileError(f"`order` gives two statements one position: {self.order}")
        if len(self.stage) != len(work):
            return  # some scalar bindings have entries too, and which is not known
        times = list(zip(self.stage, self.order, strict=True))
        for (p, producer), (c, consumer) in itertools.combinations(enumerate(work), 2):
            written = [memory for s in walk.statements(producer) for memory in walk.writes(s)]
            passed = [memory for s in walk.statements(consumer) for memory in walk.reads(s) if memory in written]
            if passed and times[c] < times[p]:
                raise CompileError(
                    f"this is scheduled before line {producer[0].span.line}, which writes `{passed[0].name}` for it",
                    consumer[0].span,
                    "Give it a later stage, or the same stage and a later place in `order`.",
                )


def loop_break() -> object:
    """Leave the innermost loop."""
    return BREAK
