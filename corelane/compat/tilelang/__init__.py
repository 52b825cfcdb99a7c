"""`tilelang`, as `corelane.tile` with the host-side names that TileLang's scripts expect."""

from __future__ import annotations

from typing import Any

from corelane import tile
from corelane.compat.tilelang import autotuner, carver, language, layout, math, profiler, testing, transform, tvm, utils
from corelane.compat.tilelang.layout import Fragment, Layout
from corelane.compat.tilelang.math import cdiv, next_power_of_2
from corelane.compat.tilelang.transform import PassConfigKey
from corelane.tile import JITKernel, TensorSupplyType, autotune
from corelane.tile.profiler import Profiler

__version__ = "0.1.13"  # the release whose spelling this follows
__all__ = [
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
    "profiler",
    "set_log_level",
    "testing",
    "transform",
    "tvm",
    "utils",
]


def _settings(given: dict[str, Any]) -> dict[str, Any]:
    """A script that names a GPU target means the device of its tensors, which may be standing in for one."""
    target = given.get("target")
    kind = target.get("kind") if isinstance(target, dict) else target
    names_gpu = isinstance(kind, str) and kind.split(" ")[0] in ("cuda", "hip", "cutedsl")
    return {**given, "target": None if names_gpu else kind}


def jit(func: Any = None, **settings: Any) -> Any:
    return tile.jit(func, **_settings(settings))


def compile(
    func: Any, out_idx: Any = None, execution_backend: Any = None, target: Any = None, **rest: Any
) -> JITKernel:
    return tile.compile(func, out_idx, **_settings({"target": target, **rest}))


def disable_cache() -> None:
    """Accepted and ignored, like `enable_cache`: a cached kernel is keyed by all that shapes it, so is never stale."""


def enable_cache() -> None:
    pass


def set_log_level(level: object) -> None:
    pass
