"""The page's data on tiles: which one each step handles, and each one's journey."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from corelane.dataflow.errors import Span
from corelane.dataflow.stepping.events import Core, Event
from corelane.viewer import tracks
from corelane.viewer.chip import ChipDrawing
from corelane.viewer.journeys import Step
from corelane.viewer.provenance import Tile, author_origin
from corelane.viewer.study import Scene


def _group(tile: Tile) -> tuple[int, str]:
    if tile.place is None:
        return 2, "computed blocks"
    name = tile.place.memory.name
    return (0, f"{name}, as read") if tile.place.mode == "read" else (1, f"{name}, as written")


def _order(tile: Tile) -> tuple[object, ...]:
    if tile.place is None:
        return _group(tile), tile.first.statement.span.line, tile.first.core, tile.number
    return _group(tile), author_origin(tile.place), tile.place.extents


class TilePacker:
    """It takes the first `most` steps. Tiles are numbered in the order of the page's lists."""

    def __init__(self, scene: Scene, chip: ChipDrawing, row: Callable[[Span], int], scale: float, most: int) -> None:
        self._schedule, self._journeys, self._chip = scene.stage.schedule, scene.journeys, chip
        self._row, self._scale, self._most = row, scale, most
        self._steps = scene.journeys.steps(self._schedule.events[:most])
        self._numbers = {tile: number for number, tile in enumerate(sorted(self._steps, key=_order))}
        self._flows = {movement: number for number, flow in enumerate(chip.flows) for movement in flow.movements}
        self._moves: dict[tuple[str, int, int, int], int] = {}
        self._details: dict[tuple[str, int, int], int] = {}

    def _core(self, core: Core | None) -> int:
        return -1 if core is None else self._chip.number_of(core)

    def tile_of(self, event: Event) -> int:
        tile = self._journeys.describe(event).tile
        return -1 if tile is None else self._numbers.get(tile, -1)

    def _journey(self, steps: list[Step]) -> Iterator[int]:
        """Four numbers a step: what kind it is, its thread, its start after the one before, and its length."""
        clock = 0
        for event, text, start, end, sender, movement in steps:
            flow = self._flows.get(movement, -1) if movement else -1
            move = self._moves.setdefault(
                (text, self._row(event.statement.span), self._core(sender), flow), len(self._moves)
            )
            first, last = round(start * self._scale), round(end * self._scale)
            yield from (move, event.thread.number, first - clock, last - first)
            clock = first

    def _tile(self, tile: Tile, group: int) -> dict[str, Any]:
        sources, has_more = self._journeys.sources(tile)
        numbers = sorted(self._numbers[source] for source in sources if source in self._numbers)
        record = {"name": tile.name, "group": group, "steps": list(self._journey(self._steps[tile]))}
        return record | ({"sources": numbers, "hasMore": has_more} if numbers else {})

    def _pieces(self, events: list[Event]) -> Iterator[tracks.Piece]:
        """What sets each of a thread's steps and stalls apart."""
        schedule, clock = self._schedule, 0.0
        for event in (event for event in events if event.index < self._most):
            start, end = schedule.start[event.index], schedule.end[event.index]
            for until, subject in ((start, schedule.awaited.get(event.index, event)), (end, event)):
                if until > clock:
                    text, sender, tile = self._journeys.describe(subject)
                    detail = text, self._core(sender), self._numbers.get(tile, -1) if tile else -1
                    yield round((clock := until) * self._scale), self._details.setdefault(detail, len(self._details))

    def pack(self, with_details: bool) -> dict[str, Any]:
        """Details go with a timeline that is not aggregated."""
        groups = {name: n for n, name in enumerate(dict.fromkeys(_group(tile)[1] for tile in self._numbers))}
        tiles = [self._tile(tile, groups[_group(tile)[1]]) for tile in self._numbers]
        detailed = [tracks.packed(self._pieces(events)) for events in self._schedule.threads if with_details]
        lists = {"groups": list(groups), "moves": list(self._moves), "details": list(self._details)}
        return {"tiles": tiles, "detailed": detailed, **lists}
