"""Taint tracking in the interpreter: the steps where a result's NaN or infinity first appears."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import NamedTuple, TypeAlias

import numpy as np

from corelane.dataflow import ir
from corelane.dataflow.ir import walk
from corelane.dataflow.stepping.events import BoxAccess, Event
from corelane.dataflow.stepping.lanes import Array
from corelane.dataflow.stepping.translation import Scalars
from corelane.dataflow.timing.breakdown import name_of
from corelane.runtime.targets.interpreter import interpret, watch
from corelane.viewer.provenance import Provenance, Tile, block_name

_TESTS = {"an infinity": np.isinf, "a NaN": np.isnan}


class Appearance(NamedTuple):
    launch: int
    event: Event  # of the interpreter's run
    execution: int  # of its statement by its thread, from 0
    text: str  # completes "the program ..."
    reaches: str = ""  # a block of a result that it spoils


Taint: TypeAlias = dict[str, Appearance]
"""Where a tile's infinities began, and where its NaNs did."""


def _kinds(values: Array) -> list[str]:
    values = np.asarray(values)
    with np.errstate(invalid="ignore"):  # a narrow float's test complains of a signalling NaN
        return [] if values.dtype.kind in "biu" else [kind for kind, test in _TESTS.items() if test(values).any()]


def _may_hold(tensor: ir.Tensor, array: Array) -> list[str]:
    return list(_TESTS) if tensor.dtype.is_packed else _kinds(array)


def _earliest(taints: Iterable[Taint]) -> Taint:
    found = sorted((item for taint in taints for item in taint.items()), key=lambda x: (x[1].launch, x[1].event.index))
    return dict(reversed(found))


class _Tracker:
    def __init__(self, kernel: ir.Kernel, arrays: Sequence[Array]) -> None:
        self.given = {t: _may_hold(t, a) for t, a in zip(kernel.tensors, arrays, strict=True)}
        self.taints: dict[Tile, Taint] = {}
        self.stored: dict[ir.Memory, Taint] = {}  # in each tensor, by the kernel
        self.results: dict[object, tuple[BoxAccess, Taint, Callable[[BoxAccess], Array]]] = {}

    def begin(self, tile: Tile, kinds: list[str], here: Callable[[str], Appearance]) -> None:
        memory = tile.access.memory
        if isinstance(memory, ir.Tensor) and tile.access.mode == "read" and not tile.inputs:
            given = {
                k: here(f"reads {k} that {block_name(tile.access)} held") for k in kinds if k in self.given[memory]
            }
            self.taints[tile] = given | {k: found for k, found in self.stored.get(memory, {}).items() if k in kinds}
            return
        inherited = _earliest(self.taints.get(source, {}) for source in tile.inputs)
        sources = " and ".join(source.name for source in tile.inputs[:3] if source.place is not None)
        new = {k: here(f"puts {k} in `{name_of(memory)}`{sources and f', from {sources}'}") for k in kinds}
        if "a NaN" in kinds and "an infinity" in inherited:  # which is its likely cause
            kinds = list(_TESTS)
        self.taints[tile] = {kind: inherited.get(kind) or new[kind] for kind in kinds}

    def store(self, access: BoxAccess, tiles: Iterable[Tile], values: Callable[[BoxAccess], Array]) -> None:
        key = access.memory, access.origin, access.extents
        if taint := _earliest(self.taints.get(tile, {}) for tile in tiles):
            self.stored[access.memory] = _earliest([self.stored.get(access.memory, {}), taint])
            self.results[key] = access, taint, values


def first_appearances(kernel: ir.Kernel, copies: Callable[[], Sequence[Array]], scalars: Scalars) -> list[Appearance]:
    """Values that never reach a tensor, such as a mask's infinities, do not count. `copies` gives arrays to run on."""
    written = walk.written_tensors(*kernel.launches)
    interpret(kernel, arrays := copies(), scalars, silent=True)  # this is far quicker than watching
    if not any(_may_hold(t, array) for t, array in zip(kernel.tensors, arrays, strict=True) if t in written):
        return []
    tracker = _Tracker(kernel, arrays := copies())
    with np.errstate(all="ignore"):
        for number, launch in enumerate(kernel.launches):
            provenance, executions = Provenance(), Counter[object]()
            for event, values in watch(kernel, launch, arrays, scalars):
                provenance.follow(event)
                key = event.thread, event.statement, event.kind
                made, execution = provenance.made.get(event, ()), executions[key]
                executions[key] += 1
                for tile in made:
                    if kinds := _kinds(values(tile.access)):
                        tracker.begin(tile, kinds, partial(Appearance, number, event, execution))
                for access in (a for a in event.accesses if a.mode != "read" and isinstance(a.memory, ir.Tensor)):
                    tiles = [*made, *(holding.tile for holding in provenance.handled[event])]
                    tracker.store(access, [tile for tile in tiles if tile.place is access], values)
        spoiled = (
            {kind: found._replace(reaches=block_name(access)) for kind, found in taint.items()}
            for access, taint, values in tracker.results.values()
            if _kinds(values(access))
        )
        return sorted(_earliest(spoiled).values(), key=lambda found: (found.launch, found.event.index))
