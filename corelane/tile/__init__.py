"""The tile language: one program for each block of a grid, from which the compiler derives what every core does."""

from typing import Any as _Any

from corelane.tile import language, profiler, testing
from corelane.tile.functions import jit
from corelane.tile.kernels import JITKernel, compile
from corelane.tile.language import *  # noqa: F403
from corelane.tile.profiler import TensorSupplyType
from corelane.tuning.decorator import autotune

__all__ = ["JITKernel", "TensorSupplyType", "autotune", "compile", "jit", "language", "profiler", "testing"]
__all__ += language.__all__


def __getattr__(name: str) -> _Any:
    return getattr(language, name)
