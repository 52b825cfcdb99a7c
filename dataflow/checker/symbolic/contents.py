"""What a slot or a buffer holds, symbolically: a window on some array, with single elements stored over it."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import NamedTuple

from corelane.dataflow import ir
from corelane.dataflow.checker.symbolic import sums
from corelane.dataflow.checker.symbolic.sums import Value
from corelane.dataflow.checker.symbolic.terms import Terms, limits
from corelane.dataflow.ir.dtypes import DType
from corelane.dataflow.stepping.events import Point

_UNIFORM = "uniform"


class Contents(NamedTuple):
    """Element `i` is `stored[i]`, or else the array's at `origin`, plus `i[d]` along each axis `axes[d]`."""

    array: Hashable
    origin: tuple[Value, ...]
    axes: tuple[int | None, ...]
    stored: Mapping[Point, Value] = {}

    def element(self, indices: Sequence[Value], dtype: DType, terms: Terms) -> Value:
        if (found := self.stored.get(tuple(indices))) is not None:  # type: ignore[arg-type]
            return found
        at = self.window(indices, ()).origin
        below = at[0] if self.array == _UNIFORM else terms.applied(("element", self.array, dtype), at, limits(dtype))
        if not self.stored or all(isinstance(index, int) for index in indices):
            return below
        places = tuple(sorted(self.stored))
        args = below, *indices, *(self.stored[place] for place in places)
        return terms.applied(("stored", places, dtype), args, limits(dtype))

    def window(self, corner: Sequence[Value], axes: Sequence[int | None]) -> Contents:
        """The part of the array from this element on, along some of these contents' axes. Nothing is stored over it."""
        origin = list(self.origin)
        for axis, index in zip(self.axes, corner, strict=True):
            if axis is not None:
                origin[axis] = sums.add(origin[axis], index)
        return Contents(self.array, tuple(origin), tuple(None if axis is None else self.axes[axis] for axis in axes))

    def with_stored(self, stored: Mapping[Point, Value]) -> Contents:
        return self._replace(stored={**self.stored, **stored})


def unknown(rank: int, terms: Terms) -> Contents:
    """An array of its own, told from the others by a symbol that serves as one more index."""
    return Contents("unknown", (*[0] * rank, terms.symbol()), tuple(range(rank)))


def uniform(value: Value, rank: int) -> Contents:
    return Contents(_UNIFORM, (value,), (None,) * rank)


def of_tensor(tensor: ir.Tensor, pad: ir.Const | None, origin: Sequence[Value], axes: Sequence[int | None]) -> Contents:
    return Contents((tensor, pad and repr(pad.value)), tuple(origin), tuple(axes))


def joined(
    alternatives: Sequence[Contents], dtype: DType, terms: Terms, join: Callable[[Hashable, Sequence[Value]], Value]
) -> Contents:
    """Contents that can be each of these. `join` does the same for the values of one part, which it is told."""
    first = alternatives[0]
    places = sorted({place for each in alternatives for place in each.stored})
    stored = {at: join(at, [each.element(at, dtype, terms) for each in alternatives]) for at in places}
    if any((each.array, each.axes) != (first.array, first.axes) for each in alternatives):
        join("unknown", [0])
        return unknown(len(first.axes), terms).with_stored(stored)
    origins = enumerate(zip(*(each.origin for each in alternatives), strict=True))
    return first._replace(origin=tuple(join(axis, values) for axis, values in origins), stored=stored)
