"""`tilelang`, as `corelane.tile` with the host-side names that TileLang's scripts expect."""

from __future__ import annotations

from typing import Any

from corelane import tile
from corelane.compat import gaps
from corelane.compat.tilelang import (  # noqa: F401
    autotuner,
    carver,
    language,
    layout,
    math,
    paths,
    profiler,
    testing,
    transform,
    tvm,
    utils,
)
from corelane.compat.tilelang.autotuner import AutoTuner, autotune
from corelane.compat.tilelang.layout import Fragment, Layout
from corelane.compat.tilelang.math import cdiv, next_power_of_2
from corelane.compat.tilelang.targets import settings_for
from corelane.compat.tilelang.transform import PassConfigKey
from corelane.compat.tilelang.tvm import DataType
from corelane.tile import JITKernel, TensorSupplyType
from corelane.tile.profiler import Profiler

__version__ = "0.1.13"  # the release whose spelling this follows
__all__ = [
    "AutoTuner",
    "DataType",
    "Fragment",
    "JITKernel",
    "Layout",
    "PassConfigKey",
    "Profiler",
    "TensorSupplyType",
    "autotune",
    "autotuner",
    "carver",
    "cdiv",
    "compile",
    "disable_cache",
    "enable_cache",
    "jit",
    "language",
    "layout",
    "math",
    "next_power_of_2",
    "par_compile",
    "profiler",
    "set_log_level",
    "testing",
    "transform",
    "tvm",
    "utils",
]
__getattr__ = gaps.absent(__name__)


def jit(func: Any = None, **settings: Any) -> Any:
    return tile.jit(func, **settings_for(settings))


def compile(
    func: Any, out_idx: Any = None, execution_backend: Any = None, target: Any = None, **rest: Any
) -> JITKernel:
    return tile.compile(
        func, out_idx, **settings_for({"target": target, "execution_backend": execution_backend, **rest})
    )


def par_compile(funcs: Any, out_idx: Any = None, num_workers: object = None, **settings: Any) -> list[JITKernel]:
    return [compile(func, out_idx, **settings) for func in funcs]


def disable_cache() -> None:
    """Accepted and ignored, like `enable_cache`: a cached kernel is keyed by all that shapes it, so is never stale."""


def enable_cache() -> None:
    pass


def set_log_level(level: object) -> None:
    pass


gaps.check_calls(globals(), ("autotune", "compile", "par_compile"))
