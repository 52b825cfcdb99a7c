"""`tilelang.utils`."""

from corelane.compat import gaps
from corelane.compat.tilelang.utils import tensor
from corelane.compat.tilelang.utils.tensor import TensorSupplyType, torch_assert_close

__all__ = ["TensorSupplyType", "tensor", "torch_assert_close"]


__getattr__ = gaps.absent(__name__)
