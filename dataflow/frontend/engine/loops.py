"""What a `for` can run over at run time."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from copy import copy
from dataclasses import replace
from typing import Any

from corelane.dataflow import ir
from corelane.dataflow.errors import CompileError
from corelane.dataflow.frontend.engine.builder import NeedsConstant, caller_span, current, shallow
from corelane.dataflow.frontend.engine.values import Scalar, Symbol, as_index, as_shape
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir.sharding import HERE


class Loop(Symbol, ABC):
    """An iterable that becomes one loop of the IR."""

    independent = False  # its iterations cannot pass values on, nor `break`
    is_nest = False  # it is several loops of the IR, of which a `break` leaves only the innermost
    tickets: tuple[object, ...] = ()  # if it is an iterator to Python, these stand for what a loop uses up

    def bound(self, name: str) -> Loop:
        def read(part: Any) -> Any:
            if type(part) in (tuple, list):
                return type(part)(map(read, part))
            if isinstance(part, ir.Expr) and not current().is_steady(part := shallow(part)):
                return current().define(part, name)
            return part.bound(name) if isinstance(part, Loop) else part

        settled = copy(self)
        vars(settled).update({field: read(part) for field, part in vars(self).items()})
        return settled

    def once(self, *inner: object) -> Loop:
        self.tickets = (*inner, current().engine.objects.made(object()))
        return self

    @abstractmethod
    def iterations(self, *names: str) -> AbstractContextManager[Any]:
        """Give the loop's value, and wrap what is emitted meanwhile in the loop. `names` are the user's for it."""

    def __iter__(self) -> Iterator[Any]:
        raise NeedsConstant("only a `for` statement in a program can run over this", caller_span())


def index_names(names: Sequence[str], count: int, default: str) -> Sequence[str]:
    """The user's names for a loop's indices, if there is one for each."""
    return names if len(names) == count else [default] * count


class Range(Loop):
    def __init__(self, start: object, stop: object, step: object = 1) -> None:
        self.start, self.stop, self.step = as_index(start), as_index(stop), as_index(step)
        if ex.constant(self.step) == 0:
            raise CompileError("a range's step cannot be zero", caller_span())

    def includes(self, value: object) -> Scalar:
        """Python's `in`."""
        at, step = as_index(value), self.step
        if (ex.constant(step) or 1) < 0:
            between = ex.all_of(ex.lt(self.stop, at), ex.le(at, self.start))
        else:
            between = ex.all_of(ex.le(self.start, at), ex.lt(at, self.stop))
        return Scalar(ex.all_of(between, ex.eq(ex.mod(ex.sub(at, self.start), step), 0)))

    def __reversed__(self) -> Loop:
        if (ex.constant(self.step) or 0) <= 0:
            raise CompileError("only a range with a constant, positive step can be reversed")
        last = ex.add(self.start, ex.mul(ex.sub(ex.cdiv(ex.sub(self.stop, self.start), self.step), 1), self.step))
        return Range(Scalar(last), Scalar(self.start) - 1, -Scalar(self.step)).once()

    @contextmanager
    def iterations(self, *names: str) -> Iterator[Scalar]:
        builder = current()
        span, var = builder.span, ir.Var(builder.names.fresh(names[0] if names else "i"))
        if ex.constant(self.step) is None:
            message = "a step that is computed at run time must be positive, and this one is {}"
            builder.emit(ir.Check(ex.lt(0, self.step), "bounds", message, (self.step,)))
        header = ir.For(var, self.start, self.stop, self.step, (), span=span)
        builder.facts.enter(header)
        with builder.nested() as body:
            yield Scalar(var)
        builder.emit(replace(header, body=tuple(body)))


class Enumerated(Loop):
    """`enumerate` over a run-time loop."""

    def __init__(self, loop: Loop, start: object) -> None:
        if loop.independent:
            raise CompileError("a parallel loop has no order to enumerate")
        self.loop, self.start = loop, as_index(start)

    @contextmanager
    def iterations(self, *names: str) -> Iterator[tuple[Scalar, Any]]:
        builder = current()
        counter = ir.Var(builder.names.fresh("count"))
        builder.emit(ir.Assign(counter, ex.sub(self.start, 1)))
        with self.loop.iterations(*names[1:]) as value:
            builder.emit(ir.Assign(counter, ex.add(counter, 1)))
            yield Scalar(counter), value


class Parallel(Loop):
    """Every index of a shape, in no order: one `ir.Map`."""

    independent = True

    def __init__(self, shape: Sequence[object]) -> None:
        self.shape = as_shape(shape)

    @contextmanager
    def iterations(self, *names: str) -> Iterator[Any]:
        builder = current()
        wishes = index_names(names, len(self.shape), "i")
        span, indices = builder.span, tuple(ir.Var(builder.names.fresh(wish)) for wish in wishes)
        builder.facts.enter(ir.Map(indices, self.shape, ()))
        with builder.nested() as body:
            yield Scalar(indices[0]) if len(indices) == 1 else tuple(map(Scalar, indices))
        builder.emit(ir.Map(indices, self.shape, tuple(body), span=span))


class DistributedLoop(Loop):
    """This core's blocks of an array, distributed cyclically. Every core takes the same number of iterations."""

    def __init__(self, counts: Sequence[ir.Expr], grid: tuple[int, int], single: bool) -> None:
        row, column = HERE
        places: list[tuple[ir.Expr, int]] = [(ex.ZERO, 1)] * (len(counts) - 2) + [(row, grid[0]), (column, grid[1])]
        if len(counts) == 1:
            places = [(ex.add(ex.mul(row, grid[1]), column), grid[0] * grid[1])]
        self._places, self._single = places, single
        self._rounds = [ex.cdiv(count, cores) for count, (_, cores) in zip(counts, places, strict=True)]

    @contextmanager
    def iterations(self, *names: str) -> Iterator[Any]:
        with Range(0, Scalar(ex.product(self._rounds))).iterations("round") as iteration:
            rounds = zip(ex.unflattened(iteration.expr, self._rounds), self._places, strict=True)
            indices = tuple(Scalar(ex.add(ex.mul(at, cores), place)) for at, (place, cores) in rounds)
            yield indices[0] if self._single else indices
