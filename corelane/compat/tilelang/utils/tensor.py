"""`tilelang.utils.tensor`."""

from corelane.tile.profiler import TensorSupplyType
from corelane.tile.testing import torch_assert_close

__all__ = ["TensorSupplyType", "torch_assert_close"]
