"""`tilelang.layout`: hints, which each target replaces with its own choice."""

from corelane.tile.language import Fragment, Layout

__all__ = ["Fragment", "Layout"]


def __getattr__(name: str) -> type[Layout]:
    if not (name.startswith("make_") and ("layout" in name or name == "make_row_major")):
        raise AttributeError(f"Corelane's adapter for tilelang.layout has no `{name}`")
    return Layout
