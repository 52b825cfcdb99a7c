"""The requests of one copy at one place: `Copying`'s own tests, with numbers in place of its origins."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import product
from typing import NamedTuple

from corelane.codegen.tensix.copying import WRITE_ALIGNMENT, Copying
from corelane.codegen.tensix.layout import FACE, TILE, local_bytes, page_bytes
from corelane.codegen.tensix.noc_processor import SHIFTED_BYTES
from corelane.codegen.tensix.pricing import remedies
from corelane.codegen.tensix.pricing.counting import CountingMover
from corelane.codegen.tensix.pricing.tally import Count
from corelane.dataflow import ir
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.timing.code import Requests

Point = tuple[int, ...]
_SHIFT, _FILL = 12, 5  # cycles for an element
_PATCH, _REQUEST, _ROW = 100, 25, 20  # cycles for part of a face, to ask for a row of it, and to start on one
_PASSING = 1.3  # trips: a read, and a write within the core
_FOLLOWED = 12  # the runs of a line that stand for the rest


class _Runs(NamedTuple):
    moved: float = 0.0
    skipped: float = 0.0  # outside the tensor
    shifted: float = 0.0  # by the processor
    trips: float = 0.0
    nbytes: float = 0.0
    cycles: float = 0.0  # to shift and to fill

    def plus(self, other: _Runs, times: float) -> _Runs:
        return _Runs(*(a + b * times for a, b in zip(self, other, strict=True)))


def representative(origin: Sequence[int], extents: Sequence[int], shape: Sequence[int]) -> Point:
    """The first place from which a box is copied as it is from this one."""
    return tuple(
        at if at < 0 or at + extent >= size else at % TILE * (extent > 1 or axis == len(shape) - 1)
        for axis, (at, extent, size) in enumerate(zip(origin, extents, shape, strict=True))
    )


def requests(mover: CountingMover, copy: ir.Copy, source: Point, destination: Point) -> Requests:
    """`mover` has tallied the copy."""
    counts, ends = mover.f.counts, zip((copy.src, copy.dst), (source, destination), strict=True)
    src, dst = (replace(end, origin=tuple(map(ex.index, origin))) for end, origin in ends)
    placed, own = _Placed(mover, replace(copy, src=src, dst=dst, cores=None)), counts[copy]
    by_faces = (copy, "rows") in counts
    parts = "block", "page", "rows" if by_faces else "run", "move"
    block, page, run, move = (counts.get((copy, part), Count()).cycles for part in parts)
    if (copy, "block") in counts:
        assert not isinstance(src.memory, ir.Tensor)
        return Requests(1, local_bytes(src.memory), own.cycles + block, own.trips, is_linked=True)
    if runs := placed.faces():
        packets, nbytes = (max(round(count), 1) for count in (runs.moved, runs.nbytes))
        shifted = remedies.of_copy(copy, shifted=True)
        return Requests(packets, nbytes, own.cycles + runs.cycles, own.trips + runs.trips, slow=shifted)
    pages, runs = placed.pieces(by_faces)
    slowly = (runs.moved + runs.skipped) * run + runs.moved * move + runs.cycles
    slow = remedies.of_copy(copy, runs.shifted > 0) if slowly > 4 * (pages + 1) * max(page, run + move) else None
    nbytes = round(pages * page_bytes(src.dtype) + runs.nbytes)
    packets = max(round(pages + runs.moved), 1)
    return Requests(packets, max(nbytes, 1), own.cycles + pages * page + slowly, own.trips + runs.trips, slow=slow)


class _Placed(Copying):
    m: CountingMover

    def _number(self, node: ir.Expr) -> int:
        return self.m.typical.value(node)

    def _offsets(self, *places: tuple[int | None, int]) -> list[ir.Expr]:
        return [ex.index(dict(places).get(d, 0)) for d in range(len(self.src.shape))]

    def _inside(self, dimension: int, start: int, length: int) -> float:
        """The share of a stretch that the tensor has."""
        if self.tensor is None or not length:
            return 1.0
        axis = self.far.axes[dimension]
        first = self._number(self.far.origin[axis]) + start
        return max(min(first + length, self._number(self.tensor.shape[axis])) - max(first, 0), 0) / length

    def faces(self) -> _Runs | None:
        """What `Copying._faces` does, if this copy goes that way."""
        if self._number(self.is_in_line):
            return None
        (down, across), shape, item, runs = self.directions, self.src.shape, self.sections[0].size, _Runs()
        assert down is not None and across is not None
        others = [d for d in range(len(shape)) if d not in (down, across)]
        times, share = math.prod(shape[d] for d in others), math.prod(self._inside(d, 0, shape[d]) for d in others)
        for (rows, above, high), (columns, beside, wide) in product(self._cuts(down), self._cuts(across)):
            read, cells = share * high * wide, rows * columns
            cycles = _PATCH * (1 + above * beside) + rows * (read * _REQUEST + beside * _ROW)
            cycles += cells * (read * _SHIFT + (1 - read) * _FILL)
            runs = runs.plus(_Runs(read * rows, trips=read, nbytes=read * cells * item, cycles=cycles), times)
        return runs

    def _cuts(self, dimension: int) -> Iterator[tuple[int, int, float]]:
        """For each face along a dimension: the length read, the faces that it lands in, and the share inside."""
        done, length = 0, self.src.shape[dimension]
        while done < length:
            place = self._offsets((dimension, done)), dimension, ex.index(length - done), FACE
            count, first = self._number(self._run(*place, [self.src])), self._number(self._run(*place))
            yield count, 1 + (first < count), self._inside(dimension, done, count)
            done += count

    def pieces(self, by_faces: bool) -> tuple[float, _Runs]:
        """How many whole pages it moves, and the runs of the rest."""
        shape, (down, across) = self.src.shape, self.directions
        others = [d for d in range(len(shape)) if d != across and (d != down or across is None)]
        times, inside = math.prod(shape[d] for d in others), math.prod(self._inside(d, 0, shape[d]) for d in others)
        if down is None or across is None:
            return 0, self._lines(_Runs(), across, 0, 1 if across is None else shape[across], times, inside)
        pages, runs = 0, _Runs()
        rows, columns = ([(at, min(shape[d] - at, TILE)) for at in range(0, shape[d], TILE)] for d in (down, across))
        whole = [self._is_whole(down, top) for top, _ in rows]
        for left, width in columns:
            fits = self._is_whole(across, left)
            broken = [stretch for stretch, is_whole in zip(rows, whole, strict=True) if not (fits and is_whole)]
            pages += (len(rows) - len(broken)) * times
            if by_faces:
                faces, present = width // FACE * times, inside * self._inside(across, left, width)
                for top, height in broken:
                    runs = self._lines(runs, down, top, height, faces, present, FACE)
            elif count := sum(height for _, height in broken):
                present = sum(height * self._inside(down, top, height) for top, height in broken) / count
                runs = self._lines(runs, across, left, width, count * times, inside * present)
        return pages, runs

    def _is_whole(self, dimension: int, offset: int) -> bool:
        return bool(self._number(self._moves_whole(dimension, self._offsets((dimension, offset)))))

    def _lines(
        self, runs: _Runs, across: int | None, start: int, length: int, count: float, inside: float, width: int = 1
    ) -> _Runs:
        """With `count` more lines of this `width`, of which a share lie `inside` the tensor."""
        for section in self.sections:
            done, pieces, within, shifted, passed, words = 0, 0, 0.0, 0, 0, 0.0
            while done < length and pieces < _FOLLOWED:
                offsets = self._offsets((across, start + done))
                left = ex.index(length - done)
                elements = 1 if across is None else self._number(self._run(offsets, across, left, width))
                near, far = (self._layout(end).element(ex.element(end, offsets)) for end in (self.near, self.far))
                apart = self._number(section.offset(near)) - self._number(section.offset(far))
                if apart % self.alignment:
                    elements = min(elements, SHIFTED_BYTES // (section.size * width) * section.elements)
                    passed += apart % WRITE_ALIGNMENT == 0
                if apart % WRITE_ALIGNMENT:
                    shifted, words = shifted + 1, words + elements * width / section.elements * max(section.size / 4, 1)
                within += 1.0 if across is None else self._inside(across, start + done, 1)
                done, pieces = done + max(elements, 1), pieces + 1
            share = inside * (1.0 if across is None else self._inside(across, start, length))
            units = done * width / section.elements
            filling = units * _FILL if width == 1 else done * (_FILL + width * section.size / 4)
            cycles = share * words * _SHIFT + (1 - share) * filling * self.reading
            trips, nbytes = (shifted + _PASSING * passed) * share, units * section.size * share
            moved = inside * within if done >= length else pieces * share
            line = _Runs(moved, pieces - moved, shifted * share, trips, nbytes, cycles)
            runs = runs.plus(line, count * length / max(done, 1))
        return runs
