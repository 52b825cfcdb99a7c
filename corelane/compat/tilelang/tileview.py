"""`tilelang.tileview`, from TileLang-Mesh."""

from corelane.dataflow.tile_frontend.meshes import make_tileview

__all__ = ["make_tileview"]
