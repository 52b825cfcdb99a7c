"""Visiting one thread's share of an index space, a run of neighbouring elements at a time."""

from __future__ import annotations

import itertools
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from typing import NamedTuple

from corelane.codegen.cuda import layouts
from corelane.codegen.cuda.arithmetic import Index
from corelane.codegen.cuda.layouts import RegisterLayout
from corelane.codegen.cuda.team import Team
from corelane.codegen.llvm.builder import Value

BATCH = 32  # elements that a thread has in hand at once, if it has a choice


class Run(NamedTuple):
    at: list[Index]  # of its first element
    offsets: tuple[int, ...]
    dimension: int | None  # that it goes along
    length: int
    doubts: tuple[tuple[int, int], ...]  # dimensions and offsets at which it may lie past the end

    def cells(self) -> list[tuple[int, ...]]:
        return [tuple(o + n * (d == self.dimension) for d, o in enumerate(self.offsets)) for n in range(self.length)]


class ThreadShare(NamedTuple):
    layout: RegisterLayout  # of what is unrolled
    starts: list[Index]

    def runs(self) -> Iterator[Run]:
        """Column by column, so that what is loaded for a column is soon done with."""
        last = max((d for d, axis in enumerate(self.layout) if layouts.neighbours(axis) > 1), default=None)
        length = 1 if last is None else self.layout[last].run
        offsets = [axis.offsets[:: length if d == last else 1] for d, axis in enumerate(self.layout)]
        for backwards in itertools.product(*reversed(offsets)):
            here = backwards[::-1]
            at = [start.plus(offset) for start, offset in zip(self.starts, here, strict=True)]
            doubts = tuple((d, here[d]) for d, i in enumerate(at) if i.high + i.offset >= self.layout[d].size)
            yield Run(at, here, last, length, doubts)

    def exists(self, team: Team, run: Run) -> Value | None:
        return team.both(*(team.below(run.at[d], self.layout[d].size) for d, _ in run.doubts))


@contextmanager
def sweep(team: Team, layout: RegisterLayout, loose: Collection[int], most: int = BATCH) -> Iterator[ThreadShare]:
    """Loops over the `loose` dimensions, as far as is needed to unroll at most `most` elements."""
    axes, starts = list(layout), [team.digits(axis.strides) for axis in layout]
    with ExitStack() as loops:
        for d in sorted(loose):
            axis = axes[d]
            others = layouts.count(tuple(axes)) // axis.repeats
            divisors = (n for n in range(1, axis.repeats + 1) if axis.repeats % n == 0)
            unrolled = max((n for n in divisors if n * others <= most), default=1)
            axes[d] = replace(axis, repeats=unrolled)
            iteration = loops.enter_context(team.count(axis.repeats * axis.period, unrolled * axis.period))
            starts[d] = team.sum(starts[d], iteration)
        yield ThreadShare(tuple(axes), starts)
