"""Slices, transposes and reshapes of tensors, as tensors. When the trace ends, each access goes to the one beneath.

    row = w[layer]; copy row[k * 64 +: 64] -> tile   ->   copy w[layer, k * 64 +: 64] -> tile

A box stays a box where it can, and else goes element by element. What overhangs a window is outside, as for a tensor.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from corelane.dataflow import ir
from corelane.dataflow.analysis.accesses import stored_box
from corelane.dataflow.analysis.definitions import mutable_variables
from corelane.dataflow.analysis.facts import Facts
from corelane.dataflow.analysis.simplify import simplify
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir import walk
from corelane.dataflow.ir.names import Names
from corelane.dataflow.ir.tile import TileLaunch

_MOST_BLOCKS = 1 << 32


def formals(rank: int) -> tuple[ir.Var, ...]:
    return tuple(ir.Var(f"<axis {axis}>") for axis in range(rank))


@dataclass(frozen=True)
class Window:
    """`place` has the base's indices, in terms of `formals`. Leaving a `flush` axis leaves the base too."""

    base: ir.Tensor
    sizes: tuple[ir.Expr, ...]
    place: tuple[ir.Expr, ...]
    flush: frozenset[int]

    def at(self, indices: Sequence[ir.Expr], facts: Facts) -> tuple[ir.Expr, ...]:
        place = walk.substitute(self.place, dict(zip(formals(len(indices)), indices, strict=True)))
        return tuple(simplify(index, facts) for index in place)

    def holds(self, origin: Sequence[ir.Expr], extents: Sequence[int], facts: Facts) -> ir.Expr:
        axes = [axis for axis in range(len(origin)) if axis not in self.flush]
        return facts.inside([origin[n] for n in axes], [self.sizes[n] for n in axes], [extents[n] for n in axes])


def _factors(sizes: Sequence[ir.Expr]) -> tuple[int, Counter[ir.Expr]]:
    """A product, in a form that is the same for equal ones."""
    number, others, pending = 1, Counter[ir.Expr](), list(sizes)
    while pending:
        match size := pending.pop():
            case ir.Const():
                number *= int(size.value)
            case ir.Op("mul"):
                pending += size.args
            case _:
                others[size] += 1
    return number, others


def have_one_size(first: Sequence[ir.Expr], second: Sequence[ir.Expr]) -> bool:
    return _factors(first) == _factors(second)


def reshaping(base: ir.Tensor, old: Sequence[ir.Expr], new: Sequence[ir.Expr]) -> Window:
    """Runs of axes that have equally many elements stand for each other. So do the last axes of size 1."""
    at, place = formals(len(new)), list[ir.Expr]([ex.ZERO] * len(old))
    theirs, ours = ([axis for axis, size in enumerate(sizes) if size != ex.ONE] for sizes in (old, new))
    units = [[axis for axis, size in enumerate(sizes) if size == ex.ONE][::-1] for sizes in (old, new)]
    runs = [([a], [b]) for a, b in zip(*units, strict=False)]
    while ours:
        ends = ((i, j) for j in range(1, len(ours) + 1) for i in range(1, len(theirs) + 1))
        alike = (e for e in ends if have_one_size([old[n] for n in theirs[: e[0]]], [new[n] for n in ours[: e[1]]]))
        i, j = (len(theirs), len(ours)) if ex.ZERO in new else next(alike)
        runs.append((theirs[:i], ours[:j]))
        theirs, ours = theirs[i:], ours[j:]
    for a, b in runs:
        position = ex.flattened([at[n] for n in b], [new[n] for n in b])
        for axis, index in zip(a, ex.unflattened(position, [old[n] for n in a]), strict=True):
            place[axis] = index
    return Window(base, tuple(new), tuple(place), frozenset(b[0] for _, b in runs))


def _times(*counts: ir.Expr) -> int:
    return math.prod(max(ex.constant(count) or 1, 1) for count in counts)


class _Redirection:
    def __init__(self, windows: Mapping[ir.Tensor, Window], launch: TileLaunch, names: Names) -> None:
        self.windows, self.names, self.scattered = windows, names, 0
        counts = (min(ex.constant(extent) or _MOST_BLOCKS, _MOST_BLOCKS) for extent in launch.extents)
        known = {block: (0, max(count - 1, 0)) for block, count in zip(launch.blocks, counts, strict=True)}
        self.facts = Facts(known, mutable_variables(launch.body))

    def body(self, body: ir.Body) -> ir.Body:
        return tuple(new for s in body for new in self.statement(s))

    def statement(self, s: ir.Stmt) -> Iterator[ir.Stmt]:
        before = self.scattered
        s = self.facts.with_bodies(walk.rewrite(s, self.load, nested=False), self.body)
        if isinstance(s, ir.For):
            self.scattered = before + (self.scattered - before) * _times(ex.cdiv(ex.sub(s.stop, s.start), s.step))
        if isinstance(s, ir.Copy) and (s.src.memory in self.windows or s.dst.memory in self.windows):
            yield from self.statement(self.copy(s))
        elif isinstance(s, ir.Store | ir.Atomic) and s.memory in self.windows:
            yield from self.statement(self.write(s))
        else:
            self.facts.passed(s)
            yield s

    def load(self, node: object) -> ir.Expr | None:
        if not isinstance(node, ir.Load) or not isinstance(node.memory, ir.Tensor) or node.memory not in self.windows:
            return None
        window, pad = self.windows[node.memory], node.pad or ex.const(0, node.dtype)
        inner = replace(node, memory=window.base, indices=window.at(node.indices, self.facts))
        return ex.where(window.holds(node.indices, [1] * len(node.indices), self.facts), self.load(inner) or inner, pad)

    def write(self, s: ir.Store | ir.Atomic) -> ir.Stmt:
        assert isinstance(s.memory, ir.Tensor)
        window = self.windows[s.memory]
        inner = replace(s, memory=window.base, indices=window.at(s.indices, self.facts))
        olds = tuple(ir.Assign(old, ex.const(0, old.dtype), span=s.span) for old in walk.defined(s))
        inside = window.holds(s.indices, [1] * len(s.indices), self.facts)
        return inner if inside == ex.TRUE else ir.If(inside, (inner,), olds, span=s.span)

    def copy(self, s: ir.Copy) -> ir.Stmt:
        src, dst = ex.squeezed(s.src), ex.squeezed(s.dst)
        far = src if src.memory in self.windows else dst
        assert isinstance(far.memory, ir.Tensor)
        window, at = self.windows[far.memory], tuple(ir.Var(self.names.fresh("i")) for _ in far.shape)
        value = ex.load(src.memory, ex.element(src, at), s.pad)
        store = ir.Store(dst.memory, ex.element(dst, at), value, guarded=far is dst, span=s.span)
        loop = ir.Map(at, far.shape, (store,), span=s.span)
        with self.facts.within(loop):
            box = stored_box(loop, ir.Store(window.base, window.at(ex.element(far, at), self.facts), value))
        if box and box[1] == at and window.holds(far.origin, far.extents, self.facts) == ex.TRUE:
            return replace(s, src=box[0], dst=dst) if far is src else replace(s, src=src, dst=box[0])
        self.scattered += math.prod(far.shape)
        return loop if at else store


def redirected(launch: TileLaunch, windows: Mapping[ir.Tensor, Window], names: Names) -> tuple[TileLaunch, int]:
    """The launch without these windows, and how many elements it copies in what are no longer boxes."""
    if windows.keys().isdisjoint(walk.find(launch.body, ir.Tensor)):
        return launch, 0
    redirection = _Redirection(windows, launch, names)
    return replace(launch, body=redirection.body(launch.body)), redirection.scattered * _times(*launch.extents)
