"""Privatisation analysis: whether every element that a launch writes belongs to one program on one core.

If so, no order between programs or cores can show in a tensor, so waits that only give such an order may go.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import NamedTuple

from corelane.dataflow import ir
from corelane.dataflow.analysis import effects
from corelane.dataflow.analysis.definitions import Definitions
from corelane.dataflow.analysis.facts import Facts
from corelane.dataflow.analysis.ranges import Interval
from corelane.dataflow.ir import affine, walk


class _Band(NamedTuple):
    """Along a tensor's axis, a core touches only `width * (its index + any multiple of the grid's size) + offsets`."""

    width: int
    offsets: Interval


class _Access(NamedTuple):
    cores: Interval  # that make it, along one axis of the grid
    bands: list[_Band | None]  # for each axis of the tensor


def single_users(launch: ir.Launch, aliased: Collection[str]) -> set[ir.Tensor]:
    """The tensors that only one program touches, under any name."""
    touched = [effects.tensors(effects.touched(program.body)) for program in launch.programs]
    return {t for own in touched for t in own if t.name not in aliased and sum(t in each for each in touched) == 1}


def writes_privately(kernel: ir.Kernel, launch: ir.Launch, aliased: Collection[str]) -> bool:
    written = walk.written_tensors(launch)
    if not written <= single_users(launch, aliased):
        return False
    found: dict[tuple[ir.Tensor, int], list[_Access]] = defaultdict(list)
    for program in launch.programs:
        facts, definitions = Facts.at_start(kernel, launch.grid, program.body), Definitions(program.body)
        for tensor, origin, extents in _boxes(program.body, facts, written):
            forms = [affine.linear(definitions.expanded(at)) for at in origin]
            for axis, size in enumerate(launch.grid):
                bands = [_band(form, n, axis, size, facts) for form, n in zip(forms, extents, strict=True)]
                found[tensor, axis].append(_Access(facts.interval(ir.CoreIndex(axis)), bands))
    return all(map(_keeps_cores_apart, found.values()))


def _boxes(
    body: ir.Body, facts: Facts, tensors: set[ir.Tensor]
) -> Iterator[tuple[ir.Tensor, tuple[ir.Expr, ...], tuple[int, ...]]]:
    """Each comes while `facts` are those of its statement."""
    for s in body:
        for part in walk.find(s, (ir.Region, ir.Load, ir.Store, ir.Atomic), nested=False):
            if part.memory in tensors and isinstance(part, ir.Region):
                yield part.memory, part.origin, part.extents  # type: ignore[misc]
            elif part.memory in tensors:
                yield part.memory, part.indices, (1,) * len(part.indices)
        for side, inner in enumerate(walk.bodies(s)):
            with facts.within(s, side):
                yield from _boxes(inner, facts, tensors)
        facts.passed(s)


def _band(start: affine.Linear, extent: int, axis: int, size: int, facts: Facts) -> _Band | None:
    core = ir.CoreIndex(axis)
    if (width := start.terms.get(core, 0)) <= 0:
        return None
    rest = {term: weight for term, weight in start.terms.items() if term != core and weight % (width * size)}
    low, high = facts.interval(affine.Linear(rest, start.offset).expression())
    return _Band(width, (low, high + extent - 1))


def _keeps_cores_apart(accesses: list[_Access]) -> bool:
    """Whether cores that differ along this axis of the grid touch different elements."""
    if len({end for access in accesses for end in access.cores}) == 1:
        return True
    for along in zip(*(access.bands for access in accesses), strict=True):
        bands = [band for band in along if band]
        ends = [end for band in bands for end in band.offsets]
        if len(bands) == len(along) and len({band.width for band in bands}) == 1:
            if max(ends) - min(ends) < bands[0].width:
                return True
    return False
