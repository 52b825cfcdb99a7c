"""Packs a launch's times into the compact lists that the page draws, aggregating those that are too long."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np

from corelane.dataflow import ir
from corelane.dataflow.stepping.events import Event
from corelane.dataflow.timing.schedule import Timeline

TICKS = 2_000_000
"""The page counts time in this many parts of the launch."""

Piece = tuple[int, int]
"""A tick, and the value that holds until then."""


def packed(pieces: Iterable[Piece]) -> list[int]:
    """Lengths and values in turn, with equal neighbours joined."""
    numbers: list[int] = []
    clock = 0
    for end, value in pieces:
        if end > clock:
            if numbers and numbers[-1] == value:
                numbers[-2] += end - clock
            else:
                numbers += end - clock, value
            clock = end
    return numbers


def aggregated(numbers: list[int], most: int) -> list[int]:
    """About `most` pieces. Within each step of time equal values are brought together, so every total is kept."""
    if len(numbers) <= 2 * most:
        return numbers
    step = TICKS // max(most // len(set(numbers[1::2])), 1)
    result: list[int] = []
    sums: defaultdict[int, int] = defaultdict(int)
    held = 0
    for length, value in zip(numbers[::2], numbers[1::2], strict=True):
        sums[value] += length
        held += length
        if held >= step:
            result += (number for value, length in sums.items() for number in (length, value))
            sums, held = defaultdict(int), 0
    return result + [number for value, length in sums.items() for number in (length, value)]


def occupancy(schedule: Timeline, threads: Sequence[Sequence[Event]], scale: float) -> dict[ir.Ring, list[int]]:
    """How many blocks each ring of one core holds: pushed, and not yet popped."""
    changes: dict[ir.Ring, list[tuple[float, int]]] = {ring: [] for ring in schedule.launch.rings}
    for event in (event for events in threads for event in events):
        if event.kind in ("push", "pop"):
            changes[event.statement.ring].append((schedule.start[event.index], 1 if event.kind == "push" else -1))
    tracks = {}
    for ring, steps in changes.items():
        pieces, level = [], 0
        for time, step in sorted(steps):
            pieces.append((round(time * scale), level))
            level += step
        tracks[ring] = packed([*pieces, (TICKS, level)])
    return tracks


def loads(spans: Sequence[tuple[float, float, float]], length: float, bins: int) -> np.ndarray:
    """The share of each bin of time that is busy, when each (start, end, busy time) is spread evenly."""
    if not spans:
        return np.zeros(bins)
    start, end, busy = np.array(spans).T * (bins / length)
    rate = busy / np.maximum(end - start, 1e-9)
    whole, partial = np.zeros(bins + 1), np.zeros(bins + 1)
    for edge, sign in ((start, 1), (np.maximum(end, start + 1e-9), -1)):
        index = np.minimum(edge.astype(int), bins)
        np.add.at(whole, index, sign * rate)
        np.add.at(partial, index, -sign * rate * (edge - index))
    shares: np.ndarray = np.clip(np.cumsum(whole) + partial, 0, 1)[:bins]
    return shares
