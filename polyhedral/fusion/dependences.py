"""Dependences between stages, as isl maps from the cores of one to the cores of the other."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import product

from corelane.dataflow import ir
from corelane.polyhedral.fusion.stages import Stage, Touch
from corelane.polyhedral.model.dependences import Aliases
from corelane.polyhedral.model.polyhedra import dependence
from corelane.polyhedral.model.relations import Solver


@dataclass(frozen=True)
class Dependence:
    """A core of the later stage depends only on cores whose row and column are less than its own by `distances`."""

    distances: tuple[range, ...]
    tensors: tuple[ir.Tensor, ...]


def any_distances(first: Stage, second: Stage) -> tuple[range, ...]:
    return tuple(range(1 - a, b) for a, b in zip(first.grid, second.grid, strict=True))


def conflicts(first: Stage, second: Stage, aliases: Aliases) -> Iterator[tuple[Touch, Touch]]:
    """The pairs of accesses that must keep their order, if they touch the same elements."""
    for a, b in product(first.touches, second.touches):
        if aliases.meet(a.access.tensor, b.access.tensor) and not a.access.mode == b.access.mode == "read":
            yield a, b


def between(first: Stage, second: Stage, aliases: Aliases, solver: Solver) -> Dependence | None:
    """The bounding box of the flow, anti- and output dependences from one stage to another."""
    widest, found, tensors = any_distances(first, second), list[tuple[range, ...]](), dict[ir.Tensor, None]()
    for a, b in conflicts(first, second, aliases):
        distances = widest
        if a.access.tensor is b.access.tensor and widest not in found:
            pairs = dependence((a.program, a.access), (b.program, b.access))
            if solver.is_empty(pairs):
                continue
            distances = tuple(
                range(most.start if low is None else low, most.stop if high is None else high + 1)
                for (low, high), most in zip(solver.distances(pairs, 2), widest, strict=True)
            )
        found.append(distances)
        tensors[a.access.tensor] = None
    hull = (range(min(r.start for r in axis), max(r.stop for r in axis)) for axis in zip(*found, strict=True))
    return Dependence(tuple(hull), tuple(tensors)) if found else None
