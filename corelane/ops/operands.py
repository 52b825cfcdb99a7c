"""What the operations ask about their arguments, whichever library those come from."""

from __future__ import annotations

import inspect
import sys
from functools import cache, wraps
from itertools import chain
from typing import Any, cast

import numpy as np

from corelane.dataflow.errors import ArgumentError
from corelane.dataflow.frontend.engine.builder import caller_span
from corelane.ops.traced import Traced, inlined, is_traced
from corelane.runtime.dispatch.dynamo import Function, untraced
from corelane.runtime.dispatch.replays import Replayer
from corelane.runtime.driver.session import Settings, current_session
from corelane.runtime.memory.storage import check_storage, check_untraced
from corelane.runtime.memory.tensors import library_of
from corelane.runtime.targets.registry import TARGETS
from corelane.runtime.targets.tiling import Tiling, tiling_of
from corelane.tile.inlining import destination

_FLOATS = ("float16", "bfloat16", "float32", "float64")


def require(condition: object, message: str) -> None:
    if not condition:
        raise ArgumentError(message, caller_span())


def operation(function: Function) -> Function:
    """Marks a public operation. Its parameters that are annotated `Any` are tensors."""
    parameters = inspect.signature(function).parameters
    names = tuple(parameters)
    defaults = {name: each.default for name, each in parameters.items() if each.annotation == "Any"}

    def checked(*args: Any, **kwargs: Any) -> Any:
        tensor, has_torch = getattr(sys.modules.get("torch"), "Tensor", ()), False
        for name, value in chain(zip(names, args), kwargs.items()) if kwargs else zip(names, args):  # noqa: B905
            if isinstance(value, tensor):  # torch will view and copy it, before any kernel could refuse it
                if not has_torch:
                    check_untraced()
                check_storage(value, f"`{name}`")
                has_torch = True
            elif is_traced(value):
                return inlined(function, args, kwargs)
            elif name in defaults and value is not defaults[name] and not isinstance(value, np.ndarray):
                library_of(value)  # which refuses a tracer's stand-in for a tensor
                require(False, f"`{name}` must be a NumPy array or a torch tensor, not a {type(value).__name__}")
        return function(*args, **kwargs)

    run = Replayer(checked).run
    return cast(Function, untraced(wraps(function)(lambda *args, **kwargs: run(args, kwargs))))


def float_type(*tensors: Any) -> str:
    """The one floating-point type of these tensors. None stands for one that was left out."""
    return _float_type(*[getattr(tensor, "dtype", "something else") for tensor in tensors if tensor is not None])


@cache
def _float_type(*dtypes: object) -> str:
    names = [str(dtype).removeprefix("torch.") for dtype in dtypes]
    if names[0] not in _FLOATS or names.count(names[0]) < len(names):
        require(False, f"the tensors must all have one type among {', '.join(_FLOATS)}; they have {', '.join(names)}")
    return names[0]


def sum_type(dtype: str) -> str:
    return "float64" if dtype == "float64" else "float32"


def tiling_for(tensor: Any) -> Tiling:
    """What tiles must suit. A mesh that the command line names counts above the target, as it is what gets drawn."""
    return _suiting(destination()) if type(tensor) is Traced else _tiling(tensor.device, current_session().defaults.key)


@cache
def _tiling(device: object, defaults: str) -> Tiling:
    return _suiting(Settings().resolved(str(device)))


def _suiting(settings: Settings) -> Tiling:
    return tiling_of(settings.mesh_for(None)) if settings.mesh else TARGETS[settings.target or "host"].tiling


def is_dense_along(tensor: Any, axis: int) -> bool:
    step = tensor.strides[axis] == tensor.itemsize if isinstance(tensor, np.ndarray) else tensor.stride(axis) == 1
    return bool(step or tensor.shape[axis] <= 1)


def contiguous(tensor: Any) -> Any:
    if tensor is None:
        return None
    return np.require(tensor, requirements="C") if isinstance(tensor, np.ndarray) else tensor.contiguous()


def dense_rows(tensor: Any) -> Any:
    """The tensor itself if its last axis is dense, which is all that the kernels need; else a copy."""
    return tensor if tensor is None or is_dense_along(tensor, -1) else contiguous(tensor)


def broadcast(tensor: Any, shape: tuple[int, ...]) -> Any:
    if tensor.shape == shape:
        return tensor
    try:
        return np.broadcast_to(tensor, shape) if isinstance(tensor, np.ndarray) else tensor.expand(shape)
    except (ValueError, RuntimeError):
        raise ArgumentError(f"shape {tuple(tensor.shape)} does not broadcast to {shape}", caller_span()) from None


def fitting(size: int, choices: tuple[int, ...]) -> int:
    """The tile that covers `size` soonest, if starting a tile costs as much as 16 more rows of it."""
    return min(choices, key=lambda tile: -(-size // tile) * (tile + 16))
