"""On a machine with no GPU, making torch take `device="cuda"` to mean the CPU.

The functions that take a device are wrapped. A TorchFunctionMode would be shorter, but it slows every other call.
"""

from __future__ import annotations

import contextlib
import functools
import importlib.abc
import importlib.machinery
import importlib.util
import sys
import time
from collections.abc import Callable, Sequence
from types import ModuleType, SimpleNamespace
from typing import Any

from corelane.compat.availability import is_available

_FACTORIES = (
    *("empty", "zeros", "ones", "full", "rand", "randn", "randint", "randperm", "normal", "eye", "empty_strided"),
    *("empty_like", "zeros_like", "ones_like", "full_like", "rand_like", "randn_like", "randint_like"),
    *("arange", "linspace", "logspace", "tensor", "as_tensor", "asarray", "scalar_tensor"),
    *("tril_indices", "triu_indices"),
)
_METHODS = ("new_empty", "new_zeros", "new_ones", "new_full", "new_tensor")


class _Properties(SimpleNamespace):
    def __getattr__(self, name: str) -> Any:
        from corelane.compat import gaps

        gaps.no_member(self, "torch.cuda.get_device_properties()", name)


# Scripts size their tiles and grids from these. They are an A100's, the plainest GPU that most scripts expect.
PROPERTIES = _Properties(
    name="CPU standing in for a GPU",
    major=8,
    minor=0,
    multi_processor_count=108,
    warp_size=32,
    shared_memory_per_block=48 << 10,
    shared_memory_per_block_optin=163 << 10,
    shared_memory_per_multiprocessor=164 << 10,
    max_threads_per_multi_processor=2048,
    regs_per_multiprocessor=65536,
    L2_cache_size=40 << 20,
    total_memory=40 << 30,
)


_TRACER = "corelane.dataflow.frontend.engine"  # it makes the calls that are written in a kernel
_absent: set[str] = set()  # the kinds of device that the CPU stands in for


def _on_cpu(device: object) -> object:
    kind = "cuda" if type(device) is int else device if isinstance(device, str) else getattr(device, "type", "")
    return "cpu" if isinstance(kind, str) and kind.partition(":")[0] in _absent else device


def _wrapped(function: Callable[..., Any], position: int | None = None) -> Callable[..., Any]:
    """The function with its `device` keyword, and its argument at `position`, redirected."""

    @functools.wraps(function)
    def redirected(*args: Any, **kwargs: Any) -> Any:
        if "device" in kwargs:
            kwargs["device"] = _on_cpu(kwargs["device"])
        if "pin_memory" in kwargs and "cuda" in _absent:
            kwargs["pin_memory"] = False
        if position is not None and len(args) > position:
            args = (*args[:position], _on_cpu(args[position]), *args[position + 1 :])
        return function(*args, **kwargs)

    return redirected


class _Event:
    """A CUDA event, on the wall clock."""

    def __init__(self, *args: object, **kwargs: object) -> None:
        self._seconds = 0.0

    def record(self, stream: object = None) -> None:
        self._seconds = time.perf_counter()

    def synchronize(self) -> None:
        pass

    def elapsed_time(self, end: _Event) -> float:
        return (end._seconds - self._seconds) * 1e3


class _Stream(contextlib.nullcontext[None]):
    """A CUDA stream. Work on the CPU is finished when its call returns, so there is nothing to wait for."""

    def __init__(self, *args: object, **kwargs: object) -> None:
        super().__init__()

    def synchronize(self, other: object = None) -> None:
        pass

    wait_stream = wait_event = synchronize


def _asked_by_user() -> bool:
    """Whether the code that read a property is a script's. An installed package would act on a pretence."""
    caller = sys._getframe(2)
    package = caller.f_globals.get("__name__", "").partition(".")[0]
    if caller.f_globals.get("__package__") == _TRACER:
        return True
    return package not in ("torch", "corelane") and "-packages" not in caller.f_code.co_filename


def capability() -> tuple[int, int]:
    """The GPU's, or that of the one that the CPU stands in for."""
    import torch

    return torch.cuda.get_device_capability() if torch.cuda.is_available() else (PROPERTIES.major, PROPERTIES.minor)


def _is_cuda(tensor: Any) -> bool:
    return bool(tensor.is_cpu) and _asked_by_user()


_CUDA: dict[str, object] = {
    **dict.fromkeys(
        ("synchronize", "set_device", "empty_cache", "reset_peak_memory_stats"), lambda *args, **kwargs: None
    ),
    **dict.fromkeys(("Stream", "stream", "current_stream", "default_stream"), _Stream),
    "Event": _Event,
    "is_available": is_available,
    "current_device": lambda: 0,
    "get_device_properties": lambda device=None: PROPERTIES,
    "get_device_name": lambda device=None: PROPERTIES.name,
    "get_device_capability": lambda device=None: (PROPERTIES.major, PROPERTIES.minor),
}


class _Cuda(ModuleType):
    """`torch.cuda`, with stand-ins for scripts. torch.compile must go on seeing the real functions."""

    def __getattribute__(self, name: str) -> Any:
        return _CUDA[name] if name in _CUDA and _asked_by_user() else super().__getattribute__(name)


def stand_in_for(kind: str, torch: Any) -> None:
    """Make torch put on the CPU what a script puts on this kind of device."""
    is_wrapped = bool(_absent)
    _absent.add(kind)
    if is_wrapped:
        return
    contexts = importlib.import_module("torch.utils._device")
    contexts._device_constructors()  # `with torch.device(...)` remembers the functions as they are before wrapping
    contexts.DeviceContext.__init__ = _wrapped(contexts.DeviceContext.__init__, 1)
    for name in _FACTORIES:
        setattr(torch, name, wrapper := _wrapped(getattr(torch, name)))
        torch.jit._builtins._register_builtin(wrapper, f"aten::{name}")  # or TorchScript would look for its source
    for name in _METHODS:
        setattr(torch.Tensor, name, _wrapped(getattr(torch.Tensor, name)))
    torch.Tensor.to = _wrapped(torch.Tensor.to, 1)


def _redirect(torch: Any) -> None:
    if torch.cuda.is_available() or isinstance(torch.cuda, _Cuda):
        return
    stand_in_for("cuda", torch)
    torch.Tensor.cuda = lambda tensor, *args, **kwargs: tensor.cpu()
    torch.Tensor.pin_memory = lambda tensor, *args, **kwargs: tensor
    torch.Tensor.is_cuda = property(_is_cuda)
    real = torch.Generator

    class Meta(type(real)):  # type: ignore[misc]
        def __instancecheck__(cls, instance: object) -> bool:
            return isinstance(instance, real)

        def __call__(cls, device: object = "cpu") -> Any:
            return real(_on_cpu(device))

    torch.Generator = Meta("Generator", (real,), {"__module__": "torch"})
    torch.cuda.__class__ = _Cuda


class _AfterTorch(importlib.abc.MetaPathFinder):
    """Waits for torch to be imported, which takes seconds and which many scripts never do."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> importlib.machinery.ModuleSpec | None:
        spec = importlib.machinery.PathFinder.find_spec(name) if name == "torch" else None
        if spec and spec.loader:
            run = spec.loader.exec_module

            def run_and_redirect(module: ModuleType) -> None:
                run(module)
                _redirect(module)

            spec.loader.exec_module = run_and_redirect  # type: ignore[method-assign]
        return spec


def redirect_cuda() -> None:
    if torch := sys.modules.get("torch"):
        _redirect(torch)
    elif not any(isinstance(finder, _AfterTorch) for finder in sys.meta_path):
        sys.meta_path.insert(0, _AfterTorch())
