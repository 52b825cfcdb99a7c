"""`tilelang.layout`: hints, which each target replaces with its own choice."""

from functools import partial

from corelane.compat import gaps
from corelane.compat.tilelang.language.mx import MXLayout, get_mx_scale_shape
from corelane.tile.language import Fragment, Layout

__all__ = ["Fragment", "Layout", "get_mx_scale_shape"]

make_mxzz_layout, make_mxznz_layout = partial(MXLayout, "mxzz"), partial(MXLayout, "mxznz")
make_mx_row_major_layout = partial(MXLayout, "row_major")


def __getattr__(name: str) -> type[Layout]:
    if not (name.startswith("make_") and ("layout" in name or name.endswith("_major"))):
        gaps.absent(__name__)(name)
    return Layout
