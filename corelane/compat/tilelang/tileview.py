"""`tilelang.tileview`, from TileLang-Mesh."""

from corelane.compat import gaps
from corelane.dataflow.frontend.tile.meshes import make_tileview

__all__ = ["make_tileview"]


__getattr__ = gaps.absent(__name__)
