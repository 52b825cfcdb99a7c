"""ttnn's block floats. On the host a tensor's values are kept in bfloat16, which holds them exactly."""

from __future__ import annotations

import torch

from corelane.dataflow.ir.dtypes import Format
from corelane.runtime.memory.packed import Packed


def packed(values: torch.Tensor, dtype: Format) -> Packed:
    """With its last axis padded to whole groups, as a tile's is."""
    rows = values if values.ndim else values[None]
    return Packed(torch.nn.functional.pad(rows, (0, -rows.shape[-1] % dtype.group)), dtype)


def unpacked(tensor: Packed, like: torch.Tensor) -> torch.Tensor:
    values: torch.Tensor = tensor.unpack()[..., : like.shape[-1] if like.ndim else 1]
    return values.reshape(like.shape).to(torch.bfloat16).contiguous()


def rounded(values: torch.Tensor, dtype: Format) -> torch.Tensor:
    return unpacked(packed(values, dtype), values)
