"""Copying boxes of elements between places, and between places and the edges of tensors."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

from corelane.codegen.host.core import TRUE, Core, Index, Place, unit_axis
from corelane.codegen.host.records import LINE
from corelane.codegen.host.streaming import Streaming
from corelane.codegen.llvm.builder import Function, Value, i64
from corelane.dataflow import ir

_AHEAD = 2048  # bytes


@contextmanager
def nest(core: Core, counts: Sequence[Index]) -> Iterator[list[Index]]:
    """Loop over every index of a shape."""
    with ExitStack() as loops:
        yield [0 if count == 1 else loops.enter_context(core.f.loop(0, count)) for count in counts]


def chunks(core: Core, count: int, lanes: int) -> Iterator[tuple[Index, int]]:
    """Give (start, lanes) for the code of a loop over whole vectors, and then for one shorter vector."""
    whole = count - count % lanes
    if whole == lanes:
        yield 0, lanes
    elif whole:
        with core.f.loop(0, whole, lanes) as start:
            yield start, lanes
    if count > whole:
        yield whole, count - whole


def _fetch_ahead(core: Core, place: Place, shape: Sequence[int], across: int) -> Index:
    """How far ahead of a copy to prefetch, in elements. The processor's own prefetcher starts afresh at every row."""
    rows = [axis for axis, size in enumerate(shape) if size > 1 and axis != across]
    if not rows:
        return _AHEAD // place.dtype.itemsize
    row = math.prod(shape[rows[0] + 1 :]) * place.dtype.itemsize
    stride, count = place.strides[rows[0]], -(-_AHEAD // row)
    return stride * count if isinstance(stride, int) else core.f.mul(stride, count)


def copy_box(
    core: Core, to: Place, source: Place, shape: Sequence[int], cold: str = "", streaming: Streaming | None = None
) -> None:
    """Copy, casting to the destination's type. `cold` says if "to" or "source" is unlikely to be in the caches."""
    across, down = unit_axis(to.strides, shape), unit_axis(source.strides, shape)
    lanes = core.cpu.lanes(max(to.dtype.itemsize, source.dtype.itemsize))
    if across is None or down is None:
        _copy_elements(core, to, source, shape)
        return
    with nest(core, [1 if axis in (across, down) else size for axis, size in enumerate(shape)]) as outer:
        to, source = core.moved(to, outer), core.moved(source, outer)
        if across != down:
            axes = (down, across)
            _transpose(core, to.along(axes), source.along(axes), shape[down], shape[across], min(lanes, 16), cold)
            return
        far = to if cold == "to" else source
        upcoming = core.moved(far._replace(strides=(1,)), [_fetch_ahead(core, far, shape, across)])
        to, source = to.along([across]), source.along([across])
        for start, count in chunks(core, shape[across], 2 * lanes):
            value = core.cast(core.read(core.address(source, [start]), source.dtype, count), source.dtype, to.dtype)
            pointer = core.address(to, [start])
            for _ in streaming.unless_streamed(value, pointer, to.dtype.itemsize) if streaming else [None]:
                for line in range(0, count * far.dtype.itemsize, LINE) if cold else ():
                    core.prefetch(core.f.offset(core.address(upcoming, [start]), line))
                core.write(value, pointer, to.dtype)


def _copy_elements(core: Core, to: Place, source: Place, shape: Sequence[int]) -> None:
    with nest(core, shape) as at:
        value = core.read(core.address(source, at), source.dtype)
        core.write(core.cast(value, source.dtype, to.dtype), core.address(to, at), to.dtype)


def transposed(f: Function, lines: Sequence[Value], itemsize: int) -> list[Value]:
    """A square of vectors, whose side is a power of two. Shuffles are cheapest within each 16 bytes of a vector."""
    side, piece = len(lines), min(len(lines), 16 // itemsize)
    squares = [_shuffled(f, lines[first : first + piece], 1, piece) for first in range(0, side, piece)]
    across = [_shuffled(f, [square[n] for square in squares], piece, side) for n in range(piece)]
    return [across[n % piece][n // piece] for n in range(side)]


def _shuffled(f: Function, lines: Sequence[Value], unit: int, span: int) -> Sequence[Value]:
    """Transpose each `span` of lanes, as a square of `unit`s of lanes. So many perfect shuffles do that."""
    lanes, half = lines[0].lanes, len(lines) // 2
    lower = [n - n % span + n % span // (2 * unit) * unit + n % unit + lanes * (n // unit % 2) for n in range(lanes)]
    for _ in range(half.bit_length()):
        orders = lower, [lane + span // 2 for lane in lower]
        lines = [f.shuffle(lines[n], lines[n + half], order) for n in range(half) for order in orders]
    return lines


def _transpose(core: Core, to: Place, source: Place, rows: int, columns: int, side: int, cold: str) -> None:
    """Copy a matrix whose columns are dense in `source` and whose rows are dense in `to`, a square at a time."""
    f = core.f
    whole_rows, whole_columns = rows - rows % side, columns - columns % side
    if whole_rows and whole_columns:
        with f.loop(0, whole_columns, side) as column, f.loop(0, whole_rows, side) as row:
            here, there = core.moved(source, [row, column]), core.moved(to, [row, column])
            lines = [core.read(core.address(here, [0, n]), source.dtype, side) for n in range(side)]
            for n in range(side, 2 * side) if cold == "source" else ():
                core.prefetch(core.address(here, [0, n]), 2)
            lines = [core.cast(line, source.dtype, to.dtype) for line in lines]
            for n, line in enumerate(transposed(f, lines, to.dtype.itemsize)):
                core.write(line, core.address(there, [n, 0]), to.dtype)
    below = (whole_rows, 0), (rows - whole_rows, columns)
    beside = (0, whole_columns), (whole_rows, columns - whole_columns)
    for corner, shape in (below, beside):
        if 0 not in shape:
            _copy_elements(core, core.moved(to, corner), core.moved(source, corner), shape)


def fill_box(core: Core, to: Place, shape: Sequence[int], value: ir.Const) -> None:
    across = unit_axis(to.strides, shape)
    with nest(core, [1 if axis == across else size for axis, size in enumerate(shape)]) as outer:
        line = core.moved(to, outer).along([across])
        for start, count in chunks(core, 1 if across is None else shape[across], core.cpu.lanes(to.dtype.itemsize)):
            core.write(core.f.splat(core.constant(value), count), core.address(line, [start]), to.dtype)


class Window:
    """A box in a tensor, which may overhang it."""

    def __init__(self, core: Core, region: ir.Region, origin: Sequence[Value] | None = None) -> None:
        assert isinstance(region.memory, ir.Tensor)
        self.core, self.region, self.tensor, f = core, region, core.place(region.memory), core.f
        self.origin = [core.value(at) for at in region.origin] if origin is None else origin
        self.sizes = [core.value(size) for size in region.memory.shape]
        self.place = core.moved(self.tensor, self.origin).along(region.axes)
        self.inside = TRUE
        for at, size, extent in zip(self.origin, self.sizes, region.extents, strict=True):
            fits = f.binary("and", f.compare("sge", at, 0), f.compare("sle", at, f.add(size, -extent)))
            self.inside = f.binary("and", self.inside, fits)

    def load(self, to: Place, pad: ir.Const) -> None:
        for inside in self.core.f.branches(self.inside):
            if inside:
                copy_box(self.core, to, self.place, self.region.shape, "source")
            else:
                self.load_edge(to, pad)

    def load_edge(self, to: Place, pad: ir.Const) -> None:
        fill_box(self.core, to, self.region.shape, pad)
        self._copy_overlap(to, inward=True)

    def store(self, source: Place) -> None:
        for inside in self.core.f.branches(self.inside):
            if inside:
                copy_box(
                    self.core,
                    self.place,
                    source,
                    self.region.shape,
                    "to",
                    Streaming(self.core, self.region, self.place),
                )
            else:
                self._copy_overlap(source, inward=False)

    def _copy_overlap(self, local: Place, inward: bool) -> None:
        core, f, region = self.core, self.core.f, self.region
        skips, counts, touches = [], [], TRUE
        for at, size, extent in zip(self.origin, self.sizes, region.extents, strict=True):
            near = f.intrinsic("smin", f.intrinsic("smax", at, -extent), size)  # so that nothing overflows
            skips.append(f.intrinsic("smax", f.binary("sub", 0, near), 0))
            counts.append(f.binary("sub", f.intrinsic("smin", f.binary("sub", size, near), extent), skips[-1]))
            touches = f.binary("and", touches, f.compare("sgt", counts[-1], 0))
        skips, counts = [skips[axis] for axis in region.axes], [counts[axis] for axis in region.axes]
        ends = core.moved(local, skips), core.moved(self.place, skips)
        to, source = ends if inward else ends[::-1]
        run = unit_axis(to.strides, region.shape)
        run = run if run == unit_axis(source.strides, region.shape) else None
        with f.when(touches), nest(core, [1 if axis == run else count for axis, count in enumerate(counts)]) as cell:
            size = f.mul(i64(1) if run is None else counts[run], to.dtype.itemsize)
            f.call("ptr", "memmove", core.address(to, cell), core.address(source, cell), size)
