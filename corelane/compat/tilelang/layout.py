"""`tilelang.layout`: hints, which each target replaces with its own choice."""

from corelane.compat import gaps
from corelane.tile.language import Fragment, Layout

__all__ = ["Fragment", "Layout"]


def __getattr__(name: str) -> type[Layout]:
    if not (name.startswith("make_") and ("layout" in name or name.endswith("_major"))):
        gaps.absent(__name__)(name)
    return Layout
