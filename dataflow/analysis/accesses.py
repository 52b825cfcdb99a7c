"""Memory accesses, and their indices in strided form: a start, and a step for each of some loop variables."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import NamedTuple

from corelane.dataflow import ir
from corelane.dataflow.analysis.facts import Facts
from corelane.dataflow.ir import affine, walk
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir.dtypes import int64

_SECTOR_BYTES = 32
_SIGNS = {"add": (1, 1), "sub": (1, -1), "neg": (-1,)}


class Access(NamedTuple):
    """A box of a memory. `node` is a region, a load, or the Store or Atomic itself."""

    memory: ir.Memory
    mode: walk.Mode
    origin: tuple[ir.Expr, ...]
    extents: tuple[int, ...]
    node: ir.Region | ir.Load | ir.Store | ir.Atomic


def accesses(s: ir.Stmt) -> Iterator[Access]:
    """Those of a statement itself, not counting its bodies. Reads come first."""
    for load in walk.find(s, ir.Load, nested=False):
        yield Access(load.memory, "read", load.indices, (1,) * len(load.indices), load)
    for region, mode in walk.regions(s):
        yield Access(region.memory, mode, region.origin, region.extents, region)
    if isinstance(s, ir.Store | ir.Atomic):
        yield Access(s.memory, "write" if isinstance(s, ir.Store) else "atomic", s.indices, (1,) * len(s.indices), s)


def stored_box(loop: ir.Map, store: ir.Store) -> tuple[ir.Region, tuple[ir.Var, ...]] | None:
    """The box that a Map's store fills, an element for each index, and the Map's index along each of its dimensions."""
    sizes: dict[ir.Expr, int] = dict(zip(loop.indices, loop.shape, strict=True))
    inner = set(walk.assigned([loop]))
    origin, axes, indices = [], [], []
    for axis, at in enumerate(store.indices):
        form = affine.linear(at)
        own = [term for term in form.terms if isinstance(term, ir.Var) and sizes.get(term, 0) > 1]
        rest = affine.Linear({term: n for term, n in form.terms.items() if term not in sizes}, form.offset)
        if len(own) > 1 or any(form.terms[var] != 1 for var in own) or inner & walk.variables(tuple(rest.terms)):
            return None
        origin.append(rest.expression())
        axes += [axis] * len(own)
        indices += own
    if len(set(indices)) < len(indices) or len(indices) < sum(size > 1 for size in loop.shape):
        return None
    return ir.Region(store.memory, tuple(origin), tuple(sizes[var] for var in indices), tuple(axes)), tuple(indices)


def filling(s: ir.Stmt) -> tuple[ir.Region, ir.Expr] | None:
    """The box and the value, if a statement is a Map that only sets a local box to one value."""
    match s:
        case ir.Map(body=(ir.Store(memory=ir.Buffer() | ir.Slot(), guarded=False) as store,)):
            read = {walk.storage(load.memory) for load in walk.find(store, ir.Load)}
            steady = walk.storage(store.memory) not in read and walk.variables(store.value).isdisjoint(s.indices)
            if steady and (found := stored_box(s, store)):
                return found[0], store.value
    return None


class Strided(NamedTuple):
    """An index as `start + sum(stride * variable)`, where `start` has none of the variables."""

    start: ir.Expr
    strides: Mapping[ir.Var, int]


def strided(node: ir.Expr, variables: Collection[ir.Var], facts: Facts | None = None) -> Strided | None:
    """None if it is not affine in the variables. Narrower arithmetic than int64 counts if it surely does not wrap."""
    if not node.dtype.is_integer:
        return None
    if walk.variables(node).isdisjoint(variables):
        return Strided(ex.index(node), {})
    if isinstance(node, ir.Var):
        return Strided(ex.ZERO, {node: 1})
    if node.dtype is not int64 and (facts is None or facts.interval(node) == node.dtype.limits):
        return None
    if isinstance(node, ir.Cast) and not node.bitwise:
        return strided(node.value, variables, facts)
    if not isinstance(node, ir.Op) or node.name not in (*_SIGNS, "mul"):
        return None
    weights = _SIGNS.get(node.name) or tuple(ex.constant(arg) or 0 for arg in reversed(node.args))
    parts = [part for arg in node.args if (part := strided(arg, variables, facts))]
    if len(parts) < len(node.args) or not any(weights):
        return None
    strides = {v: sum(w * p.strides.get(v, 0) for w, p in zip(weights, parts, strict=True)) for v in variables}
    return Strided(ex.op(node.name, *(part.start for part in parts)), {v: n for v, n in strides.items() if n})


class Repetition(NamedTuple):
    """An index as `base + (start + variable) // times`, which has each value so many times in a row."""

    base: affine.Linear
    start: affine.Linear
    times: int

    @property
    def terms(self) -> tuple[ir.Expr, ...]:
        """Whoever relies on it must see that these do not depend on the variable."""
        return *self.base.terms, *self.start.terms

    def suits(self, length: int, facts: Facts) -> bool:
        """Whether `length` values of the variable, from a multiple of that, give whole repeats or a part of one."""
        common = math.gcd(self.times, length)
        return common in (self.times, length) and facts.divides(common, self.start.expression())


def repetition(index: ir.Expr, variable: ir.Var, definitions: Mapping[ir.Var, ir.Expr]) -> Repetition | None:
    form = affine.linear(index, definitions)
    for term, weight in form.terms.items():
        match definitions.get(term, term) if isinstance(term, ir.Var) else term:
            case ir.Op("floordiv", (dividend, ir.Const(int(count)))) if weight == 1 and count > 1:
                if (inner := affine.linear(dividend, definitions)).terms.get(variable) == 1:
                    base, start = form.plus(affine.Linear({term: 1}, 0), -1), inner.plus(affine.linear(variable), -1)
                    return Repetition(base, start, count)
    return None


def _gaps(digits: Iterable[tuple[int, int]]) -> Iterator[int]:
    """For each stride in rising order, how far it goes past all that the smaller ones reach."""
    reach = 0
    for stride, count in sorted((abs(stride), count) for stride, count in digits if count > 1):
        yield stride - reach
        reach += stride * (count - 1)


def is_injective(digits: Iterable[tuple[int, int]]) -> bool:
    """Whether the sums of `stride * n`, each n in `range(count)`, surely all differ, even when they wrap at 64 bits."""
    digits = list(digits)
    reach = sum(abs(stride) * (count - 1) for stride, count in digits)
    return reach < 1 << 64 and all(gap >= 1 for gap in _gaps(digits))


def is_dense(digits: Iterable[tuple[int, int]]) -> bool:
    """Whether those sums take every value from the least to the greatest."""
    return all(gap <= 1 for gap in _gaps(digits))


def straddles_sectors(tensor: ir.Tensor, axes: Iterable[int] | None = None) -> bool:
    """Whether a constant stride, along these axes or any, starts rows in the middle of a GPU cache's sectors."""
    strides = [ex.constant(tensor.strides[axis]) or 0 for axis in (range(len(tensor.shape)) if axes is None else axes)]
    return any(stride > 1 and stride * tensor.dtype.itemsize % _SECTOR_BYTES for stride in strides)
