"""Moving and setting regions: copy, fill, transpose and im2col."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace

from corelane.dataflow import ir
from corelane.dataflow.errors import CompileError, warn
from corelane.dataflow.frontend.engine.loops import Range
from corelane.dataflow.frontend.engine.values import Scalar, as_scalar, storable, where
from corelane.dataflow.frontend.tile import indices, types
from corelane.dataflow.frontend.tile.allocation import scratch
from corelane.dataflow.frontend.tile.arrays import Array, Dim, Element, Region, Variable, as_region, spelled
from corelane.dataflow.frontend.tile.loops import every
from corelane.dataflow.frontend.tile.tracing import program
from corelane.dataflow.ir import expressions as ex


@contextmanager
def elements(region: Region) -> Iterator[list[ir.Expr]]:
    """Run what is emitted for every element of a region, with an index for each of its `long_extents`."""
    extents = region.extents if region.long_extents else ()
    with every(extents) as at:
        yield [each for each, extent in zip(at, extents, strict=True) if extent != ex.ONE]


def compute(dst: Region, value: Callable[[Sequence[ir.Expr]], object]) -> None:
    with elements(dst) as at:
        dst.array.store(dst.at(at), value(at))


def staging(like: Region, dtype: types.dtype | None = None) -> Region:
    return scratch(like.extents, dtype or like.dtype, f"{like.array.name}_tile").whole()


def _between(src: Region, dst: Region) -> Region | None:
    """Room for a copy within one memory, if it needs any. Its ends may overlap."""
    if not src.array.is_global:
        if src.is_static:
            return staging(src)
        sizes = [size for dim, size in zip(src.dims, src.array.sizes, strict=True) if dim.extent not in (None, ex.ONE)]
        room = scratch(sizes, src.dtype, f"{src.array.name}_tile")
        return Region(room, tuple(Dim(ex.ZERO, extent) for extent in src.long_extents))
    return staging(src) if src.is_static and _may_overlap(src, dst) else None


def _may_overlap(src: Region, dst: Region) -> bool:
    """Whether a copy within one tensor may read an element that another element of it writes."""
    pairs = list(zip(src.dims, dst.dims, strict=True))
    in_step = all(a == b for a, b in pairs if a.extent or b.extent)
    return not (in_step or any(_apart(a, b) or _apart(b, a) for a, b in pairs))


def _shift(src: Region, dst: Region) -> None:
    """Copy within a tensor when there can be no room in between, because the size is not a constant."""
    builder, pairs = program(), list(zip(src.dims, dst.dims, strict=True))
    apart = disjoint(src, dst)
    backwards: ir.Expr = ex.FALSE  # the destination's corner comes after the source's
    for a, b in reversed(pairs):
        backwards = ex.where(ex.eq(a.start, b.start), backwards, ex.lt(a.start, b.start))
    if any(a.step != b.step or (a.extent in (None, ex.ONE)) != (b.extent in (None, ex.ONE)) for a, b in pairs):
        message = (
            f"a copy of run-time size within `{src.array.name}` overlaps itself, and its ends differ in steps or axes"
        )
        builder.emit(ir.Check(ex.op("or", apart, ex.le(ex.product(src.long_extents), 1)), "bounds", message))
        compute(dst, src.load)
        return
    with builder.when(apart):
        compute(dst, src.load)
    with builder.when(ex.op("not", apart)), ExitStack() as loops:
        iterations = [(loops.enter_context(Range(0, Scalar(n)).iterations()).expr, n) for n in src.long_extents]
        at = [ex.where(backwards, ex.sub(ex.sub(n, 1), iteration), iteration) for iteration, n in iterations]
        dst.array.store(dst.at(at), src.load(at))


def disjoint(src: Region, dst: Region) -> ir.Expr:
    """Whether two regions of one array lie apart along some axis."""
    apart: ir.Expr = ex.FALSE
    for a, b in zip(src.dims[::-1], dst.dims[::-1], strict=True):
        apart = ex.op("or", apart, ex.op("or", ex.le(_end(a), b.start), ex.le(_end(b), a.start)))
    return apart


def _end(dim: Dim) -> ir.Expr:
    return ex.add(dim.start, ex.add(ex.mul(ex.sub(dim.extent or ex.ONE, 1), dim.step), 1))


def _apart(low: Dim, high: Dim) -> bool:
    return ex.le(0, indices.length(_end(low), high.start)) == ex.TRUE


def move(src: Region, dst: Region) -> None:
    """Copy between regions with the same `long_extents`."""
    builder, written = program(), dst.array.memory
    src, dst = src.pinned(written), dst.pinned(written)
    if src.array.memory is written and (held := _between(src, dst)):
        move(src, held)
        move(held, dst)
    elif src.array.memory is written and _may_overlap(src, dst):
        _shift(src, dst)
    elif src.array.is_global == dst.array.is_global or not (src.is_box and dst.is_box and dst.long_extents):
        compute(dst, src.load)
    elif src.dtype.stored is not dst.dtype.stored:
        tensor, local = (src, dst) if src.array.is_global else (dst, src)
        held = scratch(local.extents, tensor.dtype, f"{tensor.array.name}_tile").whole()
        move(src, held)
        move(held, dst)
    else:
        a, b = src.box(), dst.box()
        if a.shape != b.shape:
            a, b = ex.squeezed(a), ex.squeezed(b)
        builder.emit(ir.Copy(a, b, pad=builder.pads.get(src.array.memory)))


def readable(region: Region, apart_from: Region | None = None) -> ir.Region:
    """A region's values in a box of local memory."""
    if region.is_box and not region.array.is_global:
        if apart_from is None or apart_from.array.memory is not region.array.memory:
            return region.box()
    move(region, held := staging(region))
    return held.box()


@contextmanager
def writable(region: Region, keep: bool) -> Iterator[ir.Region]:
    """A box of local memory that stands for a region. With `keep`, it starts with the region's values."""
    if region.is_box and not region.array.is_global:
        yield region.box()
        return
    held = staging(region)
    if keep:
        move(region, held)
    yield held.box()
    move(held, region)


def paired(src: object, dst: object) -> tuple[Region, Region]:
    """The two sides of a copy, with the same `long_extents`. An element is the corner of a region."""
    if isinstance(src, Element):
        target = as_region(dst, "the destination")
        return src.spanning(target.extents), target
    a = as_region(src, "the source")
    if isinstance(dst, Element):
        return a, dst.spanning(a.extents)
    b = as_region(dst, "the destination")
    if a.long_extents == b.long_extents:
        return a, b
    shapes = f"{spelled(a.extents)} of `{a.array.name}` to {spelled(b.extents)} of `{b.array.name}`"
    if isinstance(src, Array) and isinstance(dst, Array) and a.is_static and b.is_static:
        raise CompileError(f"cannot copy {shapes}", hint="Whole buffers must have one shape. Slice the larger.")
    certain = a.is_static and b.is_static
    if len(a.long_extents) != len(b.long_extents):
        a, b = _grown(a, b), _grown(b, a)
    # The side nearer the core sets the range, and the source does on a tie.
    extents = (a if a.array.level >= b.array.level else b).long_extents
    cut = (ex.lt(new, old) == ex.TRUE for new, old in zip(extents, a.long_extents, strict=False))
    if len(a.long_extents) != len(b.long_extents) or any(cut):
        raise CompileError(f"cannot copy {shapes}", hint="Apart from dimensions of size 1, the shapes should be equal.")
    a, b = a.resized(extents), b.resized(extents)
    if certain:
        span = program().span
        message = f"a copy from {shapes} moves {spelled(extents)} elements, as it does in TileLang"
        warn(message, span)
    return a, b


def _grown(region: Region, other: Region) -> Region:
    """The region with each of its last axes that has one element as long as the other region's."""
    dims = list(region.dims)
    for back in range(1, min(len(dims), len(other.dims)) + 1):
        if dims[-back].extent in (None, ex.ONE):
            dims[-back] = dims[-back]._replace(extent=other.dims[-back].extent)
    return replace(region, dims=tuple(dims))


def copy(
    src: object,
    dst: object,
    *,
    coalesced_width: object = None,
    disable_tma: bool = False,
    eviction_policy: object = None,
    prefer_instruction: object = None,
    annotations: object = None,
    loop_layout: object = None,
) -> None:
    """Copy a region, converting its type. What overhangs a tensor reads zero and is not written."""
    if isinstance(src, Element | Variable) and isinstance(dst, Element | Variable):
        dst.store(src)
    else:
        move(*paired(src, dst))


def fill(buffer: object, value: object, annotations: object = None) -> None:
    if isinstance(buffer, Element | Variable):
        buffer.store(value)
        return
    region = as_region(buffer, "what is filled")
    stored = region.dtype.stored
    element = Scalar(program().define(as_scalar(storable(value, stored), stored.computed), "value"))
    compute(region.pinned(region.array.memory), lambda _: element)


def clear(buffer: object, annotations: object = None) -> None:
    fill(buffer, 0)


def transpose(src: object, dst: object, annotations: object = None) -> None:
    """`dst[..., j, i] = src[..., i, j]`."""
    a, b = as_region(src, "the source"), as_region(dst, "the destination")
    if len(a.extents) < 2 or (*a.extents[:-2], a.extents[-1], a.extents[-2]) != b.extents:
        raise CompileError(f"{spelled(b.extents)} is not the transpose of {spelled(a.extents)}")
    if a.array.memory is b.array.memory:
        move(a, held := staging(a))
        a = held
    swaps = ex.ONE not in a.extents[-2:]
    compute(b, lambda at: a.load([*at[:-2], at[-1], at[-2]] if swaps else at))


def im2col(
    img: object,
    col: object,
    nhw_step: object,
    c_step: object,
    kernel: object,
    stride: object,
    dilation: object,
    pad: object,
    eviction_policy: object = None,
    annotations: object = None,
) -> None:
    """One tile of a convolution's left operand, from an NHWC image: a row for each output pixel."""
    tile = as_region(col, "the tile")
    if not isinstance(img, Array) or img.ndim != 4 or len(tile.extents) != 2:
        raise CompileError("im2col takes an NHWC tensor and a 2-D tile")
    size, step, spread, border = map(indices.index, (kernel, stride, dilation, pad))
    batch, height, width, channels = img.sizes
    reach = ex.add(ex.mul(spread, ex.sub(size, 1)), 1)
    rows, columns = (
        ex.add(ex.floordiv(ex.sub(ex.add(side, ex.mul(border, 2)), reach), step), 1) for side in (height, width)
    )
    with every(tile.extents) as at:
        pixel, tap = (
            ex.add(ex.mul(indices.index(block), extent), each)
            for block, extent, each in zip((nhw_step, c_step), tile.extents, at, strict=True)
        )
        image, y, x = ex.unflattened(pixel, (batch, rows, columns))
        dy, dx, channel = ex.unflattened(tap, (size, size, channels))
        y, x = (ex.sub(ex.add(ex.mul(out, step), ex.mul(d, spread)), border) for out, d in ((y, dy), (x, dx)))
        value = where(Scalar(ex.lt(dy, size)), Scalar(img.load((image, y, x, channel))), 0)
        tile.array.store(tile.at([i for i, n in zip(at, tile.extents, strict=True) if n != ex.ONE]), value)
