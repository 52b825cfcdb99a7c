"""Layered graph drawing, after Sugiyama: an arc that skips a level gets a lane there, so that it crosses no node."""

from __future__ import annotations

import statistics
from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from itertools import combinations, pairwise
from typing import NamedTuple

WIDE, TALL = 118, 42
"""Of a node."""

_GAP, _LANE, _ROW, _MARGIN = 8, 16, 80, 6
_LABEL_HEIGHT, _SWEEPS = 12, 8
_LABEL_PLACES = (0.5, 0.3, 0.7, 0.18, 0.82)  # along an arc's way between two levels

Point = tuple[float, float]


class _Lane(NamedTuple):
    arc: int
    level: int


class Layout:
    """The ends of an arc must be on different levels. `routes` have a point where each leaves or enters a level."""

    def __init__(self, levels: Mapping[Hashable, int], arcs: Sequence[tuple[Hashable, Hashable]]) -> None:
        self._levels, self._chains = dict(levels), []
        for number, (source, target) in enumerate(arcs):
            step = 1 if levels[target] > levels[source] else -1
            lanes = [_Lane(number, level) for level in range(levels[source] + step, levels[target], step)]
            self._levels.update((lane, lane.level) for lane in lanes)
            self._chains.append([source, *lanes, target])
        self._neighbours: defaultdict[Hashable, list[Hashable]] = defaultdict(list)
        for a, b in (pair for chain in self._chains for pair in pairwise(chain)):
            self._neighbours[a].append(b)
            self._neighbours[b].append(a)
        count = max(levels.values(), default=0) + 1
        self._x = self._ordered([[thing for thing, at in self._levels.items() if at == n] for n in range(count)])
        left = min((x - _width(thing) / 2 for thing, x in self._x.items()), default=0) - _MARGIN
        self._x = {thing: x - left for thing, x in self._x.items()}
        self.width = max((x + _width(thing) / 2 for thing, x in self._x.items()), default=WIDE) + _MARGIN
        self.height = (count - 1) * _ROW + TALL + 2 * _MARGIN
        self.centres = {thing: (self._x[thing], self._y(thing)) for thing in levels}
        self.routes = [list(self._route(number)) for number in range(len(arcs))]

    def _y(self, thing: Hashable) -> float:
        return _MARGIN + TALL / 2 + self._levels[thing] * _ROW

    def _ordered(self, rows: list[list[Hashable]]) -> dict[Hashable, float]:
        """The barycentre method: each level in turn is sorted by where its neighbours on the one before are."""
        x = {thing: at for row in rows for thing, at in _spread(row)}
        tried = []
        for sweep in range(_SWEEPS):
            step = -1 if sweep % 2 else 1
            for level in range(len(rows))[::step]:
                pulls = {}
                for thing in rows[level]:
                    before = [x[other] for other in self._neighbours[thing] if self._levels[other] == level - step]
                    pulls[thing] = statistics.fmean(before or [x[thing]])
                rows[level].sort(key=pulls.__getitem__)
                x.update(_spread(rows[level]))
            tried.append(dict(x))
        return min(tried, key=self._crossings)

    def _crossings(self, x: Mapping[Hashable, float]) -> int:
        spans: defaultdict[int, list[tuple[float, float]]] = defaultdict(list)
        for pair in (pair for chain in self._chains for pair in pairwise(chain)):
            upper, lower = sorted(pair, key=self._levels.__getitem__)
            spans[self._levels[upper]].append((x[upper], x[lower]))
        return sum((a - c) * (b - d) < 0 for level in spans.values() for (a, b), (c, d) in combinations(level, 2))

    def _port(self, number: int, thing: Hashable, other: Hashable) -> Point:
        """Where an arc meets the side that faces `other`. A side's arcs are spread in the order of their far ends."""
        level = self._levels[other]
        y = self._y(thing) + (level - self._levels[thing]) * TALL / 2
        ends = ((n, pair) for n, chain in enumerate(self._chains) for pair in pairwise(chain) if thing in pair)
        beside = sorted((self._x[end], n) for n, pair in ends for end in pair if self._levels[end] == level)
        pitch = min(44, (WIDE - 36) / max(len(beside) - 1, 1))
        return self._x[thing] + (beside.index((self._x[other], number)) - (len(beside) - 1) / 2) * pitch, y

    def _route(self, number: int) -> Iterator[Point]:
        for a, b in pairwise(self._chains[number]):
            yield self._port(number, a, b)
            yield self._port(number, b, a)

    def labels(self, widths: Sequence[float]) -> list[Point]:
        """The middle of each arc's label: on its arc between two levels, and where it covers the least of others."""
        placed: dict[int, Point] = {}

        def covered(at: Point, width: float) -> float:
            near = ((n, x) for n, (x, y) in placed.items() if abs(y - at[1]) < _LABEL_HEIGHT)
            return sum(max((width + widths[n]) / 2 + 2 - abs(x - at[0]), 0) for n, x in near)

        for number in sorted(range(len(widths)), key=lambda n: len(self.routes[n])):  # short arcs have the least choice
            route, width = self.routes[number], widths[number]
            places = [
                (min(max(ax + (bx - ax) * t, width / 2), self.width - width / 2), ay + (by - ay) * t)
                for t in _LABEL_PLACES
                for (ax, ay), (bx, by) in zip(route[::2], route[1::2], strict=True)
            ]
            placed[number] = min(places, key=lambda at: covered(at, width))
        return [placed[number] for number in range(len(widths))]


def _width(thing: Hashable) -> float:
    return _LANE if isinstance(thing, _Lane) else WIDE


def _spread(row: Sequence[Hashable]) -> Iterator[tuple[Hashable, float]]:
    """Side by side, about zero."""
    left = -sum(_width(thing) + _GAP for thing in row) / 2
    for thing in row:
        yield thing, left + (_width(thing) + _GAP) / 2
        left += _width(thing) + _GAP
