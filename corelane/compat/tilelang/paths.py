"""The other modules from which portable scripts import a name or two."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from types import SimpleNamespace
from typing import Any, NoReturn

from corelane.compat import gaps
from corelane.compat.devices import capability
from corelane.compat.tilelang import autotuner, language, layout, profiler, transform, tvm
from corelane.compat.tilelang.kernels import KernelParam
from corelane.compat.tilelang.targets import determine_target, settings_for
from corelane.dataflow.errors import CompileError
from corelane.dataflow.frontend.engine.builder import caller_span
from corelane.tile import GemmWarpPolicy, compile


def _unused_callback(function: Any = None, override: bool = True) -> Any:
    """It would edit CUDA source, and there is none."""
    return function if callable(function) else _unused_callback


def _refused(name: str, instead: str) -> Callable[..., NoReturn]:
    """What a script may import for a path that it does not take."""

    def refuse(*args: object, **kwargs: object) -> NoReturn:
        raise CompileError(f"`{name}` is part of TileLang's own compiler, and is not here", caller_span(), instead)

    return refuse


def _lowered(module: tvm.IRModule, target: str) -> tvm.IRModule:
    """Each program as Corelane derives it for the target."""
    settings = settings_for({"target": target})
    return tvm.IRModule({name: compile(each, **settings).get_kernel_source() for name, each in module.items()})


def _add(path: str, **members: object) -> None:
    gaps.module(f"{__package__}.{path}", **members)


_TUNE = "Give @autotune a list of configurations."
_add(
    "contrib.nvcc",
    get_target_compute_version=lambda target=None: "{}.{}".format(*capability()),
    parse_compute_version=lambda version: tuple(map(int, version.split(".")[:2])),
)
_add("engine.callback", **{f"register_{kind}_postproc_callback": _unused_callback for kind in ("cuda", "hip", "c")})
_add("engine.phase", LowerAndLegalize=_lowered)
_add("engine.param", KernelParam=KernelParam)
_add("autotuner.tuner", AutoTuner=autotuner.AutoTuner, autotune=autotuner.autotune)
_add("profiler.bench", do_bench=profiler.do_bench, suppress_stdout_stderr=nullcontext)
_add("transform.pass_config", PassConfigKey=transform.PassConfigKey)
_add("language.mesh_tensor", **{name: getattr(language, name) for name in language.__all__ if name.startswith("Mesh")})
_add("utils.device", get_current_device=lambda: "cuda")
_cache = dict.fromkeys(("disable_cache", "enable_cache"), lambda: None)
_add("env", env=SimpleNamespace(CUDA_HOME=None, **_cache), CUDA_HOME=None, **_cache)
_add("tileop.base", GemmWarpPolicy=GemmWarpPolicy)
_add("utils.target", determine_target=determine_target)
_add("carver.template", **{name: _refused(name, _TUNE) for name in ("MatmulTemplate", "ConvTemplate", "GEMVTemplate")})
_add("carver.roller.rasterization", NoRasterization=layout.Layout)
_add("tools", Analyzer=type("Analyzer", (), {"analysis": _refused("Analyzer", "`corelane build` reports the work.")}))
for _package in ("intrinsics", "cuda.intrinsics"):
    _add(_package, make_mma_swizzle_layout=layout.Layout)
