"""Sunmmio's access to the two fields of an MX buffer: its elements before scaling, and its scales.

A buffer of (rows, columns) has a scale for each 32 columns of a row. In the blocked layout, which is the default, they
are [block, row in the block], for 32 x 32 blocks in row-major order. In the row-major one they are [row, group].
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from corelane.compat.tilelang.language.narrow import Scales, alloc_shared, float8_e8m0fnu
from corelane.dataflow import ir
from corelane.dataflow.analysis.accesses import stored_box
from corelane.dataflow.errors import CompileError
from corelane.dataflow.frontend.engine.values import Scalar, describe
from corelane.dataflow.frontend.tile import indices, types
from corelane.dataflow.frontend.tile.annotations import Layout
from corelane.dataflow.frontend.tile.arrays import Array, spelled
from corelane.dataflow.frontend.tile.loops import every
from corelane.dataflow.frontend.tile.tracing import program
from corelane.dataflow.ir import expressions as ex
from corelane.dataflow.ir import walk
from corelane.dataflow.ir.dtypes import Format, float32

_GROUP = 32


class MXLayout(Layout):
    def __init__(self, order: str, shape: Any, *args: object, **kwargs: object) -> None:
        self.order, self.shape = order, getattr(shape, "shape", shape)

    @property
    def scale_shape(self) -> tuple[int, int]:
        rows, columns = self.shape
        groups = -(-columns // _GROUP)
        return (rows, groups) if self.order == "row_major" else (-(-rows // _GROUP) * groups, _GROUP)

    def place(self, row: ir.Expr, group: ir.Expr) -> tuple[ir.Expr, ir.Expr]:
        """Where a group's scale is."""
        if self.order == "row_major":
            return row, group
        return ex.add(ex.mul(ex.floordiv(row, _GROUP), self.shape[1] // _GROUP), group), ex.mod(row, _GROUP)


def get_mx_scale_shape(layout: MXLayout, dtype: object = None) -> tuple[int, int]:
    if not isinstance(layout, MXLayout):
        raise CompileError(f"expected an MX layout, such as make_mxzz_layout's, not {describe(layout)}")
    return layout.scale_shape


def annotate_layout(layout_map: object = None, *args: object, **kwargs: object) -> None:
    """A hint, but for an MX buffer's, which orders its scales."""
    for array, layout in layout_map.items() if isinstance(layout_map, Mapping) else ():
        if isinstance(array, Array) and isinstance(layout, MXLayout):
            program().layouts[array.memory] = MXLayout(layout.order, array.shape)


def _layout(mx: object) -> tuple[Array, MXLayout, types.dtype]:
    kind = mx.dtype.stored if isinstance(mx, Array) and not mx.is_global and mx.ndim == 2 else None
    if not isinstance(mx, Array) or not isinstance(kind, Format) or not (kind.is_scaled and kind.element):
        raise CompileError(f"expected a whole 2-D buffer of mxfp8 or mxfp4, not {describe(mx)}")
    layout: MXLayout = program().layouts.setdefault(mx.memory, MXLayout("mxzz", mx.shape))
    if layout.order == "mxznz" and min(mx.shape) > _GROUP:
        raise CompileError(
            f"the order of the scales of `{mx.name}` in an MXZNZ layout is not modelled", hint="Use make_mxzz_layout."
        )
    return mx, layout, types.dtype(kind.element)


def _fields(mx: object, data: object, scale: object) -> tuple[Array, MXLayout, Array, Array]:
    mx, layout, element = _layout(mx)
    if not isinstance(data, Array) or (data.dtype, data.sizes) != (element, mx.sizes):
        raise CompileError(f"the data of `{mx.name}` is a whole buffer of {element}{spelled(mx.sizes)}")
    if not isinstance(scale, Scales) or scale.shape != layout.scale_shape:
        raise CompileError(f"the scales of `{mx.name}` are a whole buffer of {float8_e8m0fnu}{layout.scale_shape}")
    return mx, layout, data, scale


def mx_pack(data: Any, scale: Any, mx: Any) -> None:
    mx, layout, data, scale = _fields(mx, data, scale)
    with every(mx.sizes) as (row, column):
        factor = program().define(scale.load(layout.place(row, ex.floordiv(column, _GROUP))), "scale")
        value = ex.op("mul", ex.cast(data.load((row, column)), float32), factor)
        program().emit(ir.Store(mx.memory, (row, column), ex.op("under_scale", value, factor)))


def mx_unpack(mx: Any, data: Any, scale: Any) -> None:
    mx, layout, data, scale = _fields(mx, data, scale)
    with every(mx.sizes) as at:
        element = mx.load(at)
        data.store(at, Scalar(ex.op("div", element, ex.op("scale_of", element))))
    with every(indices.sizes((mx.shape[0], mx.shape[1] // _GROUP))) as (row, group):
        scale.store(layout.place(row, group), Scalar(ex.op("scale_of", mx.load((row, ex.mul(group, _GROUP))))))


def mx_view(mx: Any) -> tuple[Array, Array]:
    """The fields are buffers of their own, which are packed before each use of `mx` and unpacked after each write."""
    mx, layout, element = _layout(mx)
    if any(getattr(rewrite, "args", [None])[0] is mx for rewrite in program().rewrites):
        raise CompileError(f"`{mx.name}` has views already", hint="Keep those that T.mx_view gave.")
    data, scale = alloc_shared(mx.shape, element), alloc_shared(layout.scale_shape, float8_e8m0fnu)
    program().rewrites.append(partial(_in_step, mx, data, scale))
    return data, scale


def _in_step(mx: Array, data: Array, scale: Array, body: Sequence[ir.Stmt]) -> ir.Body:
    builder = program()
    with builder.nested() as result:
        for s in body:
            is_control = bool(walk.bodies(s)) and not isinstance(s, ir.Map)
            parts = [walk.head(s)] if is_control else list(walk.statements([s]))
            reads, written = any(mx.memory in walk.reads(x) for x in parts), {m for x in parts for m in walk.writes(x)}
            if (reads or mx.memory in written) and written & {data.memory, scale.memory}:
                raise CompileError(f"this uses `{mx.name}`, and writes one of its views", s.span)
            if reads or (mx.memory in written and not _fills(s, mx)):
                mx_pack(data, scale, mx)
            result.append(walk.with_bodies(s, partial(_in_step, mx, data, scale)) if is_control else s)
            if mx.memory in written:
                mx_unpack(mx, data, scale)
    return builder.flattened(result)


def _fills(s: ir.Stmt, mx: Array) -> bool:
    if not isinstance(s, ir.Map):
        return all(region.is_whole for region, _ in walk.regions(s) if region.memory is mx.memory)
    boxes = (stored_box(s, each) for each in s.body if isinstance(each, ir.Store) and each.memory is mx.memory)
    return any(found and found[0].is_whole for found in boxes)
