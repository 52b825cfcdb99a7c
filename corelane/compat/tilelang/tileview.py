"""`tilelang.tileview`, from TileLang-Mesh."""

from corelane.dataflow.frontend.tile.meshes import make_tileview

__all__ = ["make_tileview"]
