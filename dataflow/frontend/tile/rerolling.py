"""Loop rerolling: launches that Python's loop has repeated become one loop again, so they are compiled once.

    h = f(x, w[0]); y = g(h); h_2 = f(y, w[1]); y_2 = g(h_2); ..   ->   for n in range(..): h = f(x, w[n]); x = g(h)

The iterations must be alike but for names, for offsets that grow evenly, and for temporary tensors that are never live
together. Python has run every one of them, so this changes no meaning.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import fields, is_dataclass, replace
from itertools import pairwise, product
from operator import is_
from typing import Any

from corelane.dataflow import ir
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir import walk
from corelane.dataflow.ir.names import Names
from corelane.dataflow.ir.tile import Repeat, TileKernel, TileLaunch

_FEWEST = 3  # iterations
_MOST_UNROLLED = 4  # launches, each of which may then get cores of its own
_OFFSETS = ("origin", "indices", "value")  # the fields in which a constant may grow, besides the terms of a sum


class _Outline:
    """A launch taken apart: its `form`, and the tensors and offsets that fill that in. `change` replaces offsets."""

    def __init__(
        self, launch: TileLaunch, scalars: Collection[ir.Var], change: Callable[[ir.Const], ir.Expr] | None = None
    ) -> None:
        self._scalars, self._change, self._numbers = scalars, change, dict[object, int]()
        self._tokens: list[object] = [type(launch), launch.extents, launch.span, repr(launch.mapping)]
        self.tensors: list[ir.Tensor] = []
        self.offsets: list[int] = []
        self._visit(launch.blocks, False)
        self.launch = replace(launch, body=self._visit(launch.body, False))
        self.form = tuple(self._tokens)

    def _visit(self, node: Any, may_grow: bool) -> Any:
        if isinstance(node, tuple):
            self._tokens.append(len(node))
            parts = tuple(self._visit(part, may_grow) for part in node)
            return node if all(map(is_, parts, node)) else parts
        if isinstance(node, ir.Const) and may_grow and node.dtype.is_integer:
            self._tokens.append(node.dtype)
            self.offsets.append(int(node.value))
            return self._change(node) if self._change else node
        if isinstance(node, ir.Tensor):
            self._tokens.append(ir.Tensor)
            self.tensors.append(node)
        elif isinstance(node, ir.Var | ir.Buffer) and node not in self._scalars:
            kind = (node.shape, node.space) if isinstance(node, ir.Buffer) else ()
            self._tokens.append((self._numbers.setdefault(node, len(self._numbers)), node.dtype, kind))
        elif isinstance(node, ir.Statement | ir.Op | ir.Where | ir.Cast | ir.Load | ir.Region) and is_dataclass(node):
            self._tokens.append(type(node))
            is_sum = isinstance(node, ir.Op) and node.name in ("add", "sub")
            old = {field.name: getattr(node, field.name) for field in fields(node)}
            new = {name: self._visit(part, is_sum or name in _OFFSETS) for name, part in old.items()}
            return node if all(map(is_, new.values(), old.values())) else replace(node, **new)
        else:
            self._tokens.append(repr(node) if isinstance(node, ir.Const) else node)  # which tells 0.0 from -0.0
        return node


def _runs(forms: Sequence[int], start: int) -> Iterator[tuple[int, int, int]]:
    """Loops that may begin near `start`: their first launch, period and count. An end may be unlike the others."""
    for period in range(1, (len(forms) - start) // _FEWEST + 1):
        same = next((n for n in range(start + period, len(forms)) if forms[n] != forms[n - period]), len(forms))
        for early, late in product((0, 1), repeat=2):
            if (count := (same - start) // period - early - late) >= _FEWEST and count * period > _MOST_UNROLLED:
                yield start + early * period, period, count


class _Rerolling:
    def __init__(self, kernel: TileKernel, names: Names) -> None:
        self.kernel, self.names = kernel, names
        self.outlines = [_Outline(launch, kernel.scalars) for launch in kernel.launches]
        self.merged: dict[ir.Tensor, ir.Tensor] = {}
        self.lives: dict[ir.Tensor, tuple[int, int]] = {}  # its first and last launch
        for n, outline in enumerate(self.outlines):
            self.lives |= {tensor: (self.lives.get(tensor, (n,))[0], n) for tensor in outline.tensors}

    def merging(self, columns: Sequence[Sequence[_Outline]]) -> dict[ir.Tensor, ir.Tensor] | None:
        """One tensor for all that have the same place in the iterations, if they can share its memory."""
        families: dict[ir.Tensor, frozenset[ir.Tensor]] = {}
        places = {frozenset(place) for column in columns for place in zip(*(o.tensors for o in column), strict=True)}
        for place in [*places, *map(frozenset, self.merged.items())]:
            family = place.union(*(families.get(tensor, ()) for tensor in place))
            families |= dict.fromkeys(family, family)
        merged = {}
        for family in set(families.values()):
            members = sorted(family, key=self.lives.__getitem__)
            for a, b in pairwise(members):
                is_alike = a.temporary and b.temporary and (a.dtype, a.shape) == (b.dtype, b.shape)
                if not is_alike or self.lives[a][1] >= self.lives[b][0]:
                    return None
                merged[b] = members[0]
        return merged

    def loop(self, first: int, period: int, count: int) -> tuple[ir.Var, list[TileLaunch]] | None:
        columns = [self.outlines[first + n : first + period * count : period] for n in range(period)]
        series = [each for column in columns for each in zip(*(outline.offsets for outline in column), strict=True)]
        if any(len({b - a for a, b in pairwise(each)}) > 1 for each in series):
            return None
        if (merged := self.merging(columns)) is None:
            return None
        self.merged, var, steps = merged, ir.Var(self.names.fresh("iteration")), (each[1] - each[0] for each in series)

        def growing(start: ir.Const) -> ir.Expr:  # the remainder tells every analysis the range of the variable
            return ex.op("add", start, ex.cast(ex.mul(ex.mod(var, count), ex.wrapped(next(steps))), start.dtype))

        return var, [_Outline(column[0].launch, self.kernel.scalars, growing).launch for column in columns]


def rerolled(kernel: TileKernel, names: Names) -> TileKernel:
    """It lacks the temporary tensors whose memory another now is."""
    if max(Counter(launch.span for launch in kernel.launches).values(), default=0) < _FEWEST:
        return kernel
    rerolling, numbers = _Rerolling(kernel, names), dict[object, int]()
    forms = [numbers.setdefault(outline.form, len(numbers)) for outline in rerolling.outlines]
    launches, repeats, at = list[TileLaunch](), list[Repeat](), 0
    while at < len(forms):
        for first, period, count in _runs(forms, at):
            if found := rerolling.loop(first, period, count):
                launches += kernel.launches[at:first]
                repeats.append(Repeat(found[0], count, range(len(launches), len(launches) + period), found[1][0].span))
                launches, at = launches + found[1], first + period * count
                break
        else:
            launches, at = [*launches, kernel.launches[at]], at + 1
    tensors = tuple(tensor for tensor in kernel.tensors if tensor not in rerolling.merged)
    merged = walk.substitute(tuple(launches), rerolling.merged)
    return replace(kernel, tensors=tensors, launches=merged, repeats=tuple(repeats))
