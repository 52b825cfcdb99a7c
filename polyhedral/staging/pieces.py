"""Scalar replacement of aggregates, for buffers: one that is only ever used in fixed pieces becomes those pieces.

A copy then fills a whole buffer, and so its slot can stand in for that, where it would have needed room beside it.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace
from itertools import combinations
from typing import TypeAlias

from corelane.dataflow import ir
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir import walk
from corelane.dataflow.ir.dtypes import Format
from corelane.dataflow.ir.names import Names

_Box: TypeAlias = tuple[range, ...]


def _box(region: ir.Region) -> _Box | None:
    starts = [ex.constant(at) for at in region.origin]
    sides = tuple(range(at, at + size) for at, size in zip(starts, region.extents, strict=True) if at is not None)
    return sides if len(sides) == len(starts) else None


def _are_apart(a: _Box | None, b: _Box | None) -> bool:
    return bool(a and b and any(x.stop <= y.start or y.stop <= x.start for x, y in zip(a, b, strict=True)))


def in_pieces(body: ir.Body, names: Names) -> ir.Body:
    boxes = defaultdict[ir.Memory, dict[_Box | None, None]](dict)
    for region in walk.find(body, ir.Region):
        boxes[region.memory][_box(region)] = None
    for element in walk.find(body, (ir.Load, ir.Store, ir.Atomic)):
        boxes[element.memory][None] = None
    pieces: dict[tuple[ir.Memory, _Box | None], ir.Buffer] = {}
    for memory, own in boxes.items():
        if isinstance(memory, ir.Buffer) and not isinstance(memory.dtype, Format) and len(own) > 1:
            if all(_are_apart(*pair) for pair in combinations(own, 2)):
                for box in filter(None, own):
                    pieces[memory, box] = replace(memory, name=names.fresh(memory.name), shape=tuple(map(len, box)))

    def moved(node: object) -> ir.Region | None:
        if not isinstance(node, ir.Region) or (piece := pieces.get((node.memory, _box(node)))) is None:
            return None
        return replace(node, memory=piece, origin=(ex.ZERO,) * len(node.origin))

    return walk.rewrite(body, moved) if pieces else body
