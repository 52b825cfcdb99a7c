"""`torch_sunmmio`, which gives torch the device "sunmmio". Here it is the CPU, and a kernel places its tensors."""

from contextlib import nullcontext

import torch

from corelane.compat import devices, gaps
from corelane.compat.sunsim import Layout
from corelane.dataflow.frontend import placements

__all__ = ["sunmmio"]
__path__: list[str] = []
__getattr__ = gaps.absent(__name__)

devices.stand_in_for("sunmmio", torch)
sunmmio = gaps.module(
    f"{__name__}.sunmmio",
    spec=lambda layout=None, placement=None: nullcontext(),
    layout=Layout,
    placement=placements,
    synchronize=lambda device=None: None,
    **{name: getattr(torch, name) for name in ("empty", "zeros", "ones")},
)
