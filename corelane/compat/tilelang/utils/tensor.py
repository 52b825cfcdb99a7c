"""`tilelang.utils.tensor`."""

from collections.abc import Callable
from typing import Any

from corelane.compat import gaps
from corelane.tile.language import dtype
from corelane.tile.profiler import TensorSupplyType, filled
from corelane.tile.testing import torch_assert_close

__all__ = ["TensorSupplyType", "get_tensor_supply", "map_torch_type", "torch_assert_close"]


def map_torch_type(intype: object) -> Any:
    return dtype(intype).as_torch()


def get_tensor_supply(supply_type: TensorSupplyType = TensorSupplyType.Integer) -> Callable[[Any], Any]:
    """A function from a parameter, as `supply_prog` is given them, to a random tensor."""
    import torch

    def supply(parameter: Any) -> Any:
        tensor = torch.empty(parameter.shape, dtype=map_torch_type(parameter.dtype), device="cuda")
        return filled(tensor, dtype(parameter.dtype).stored, supply_type)

    return supply


__getattr__ = gaps.absent(__name__)
