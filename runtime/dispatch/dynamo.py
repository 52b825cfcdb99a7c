"""Keeping `torch.compile` out of our own Python, which it would trace for seconds, and not always rightly.

Nothing here imports torch, which may be imported after us or never.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from types import CodeType
from typing import Any, TypeVar, cast

Function = TypeVar("Function", bound=Callable[..., Any])
_FRAMES = "torch._C._dynamo.eval_frame"
_entries: set[CodeType] = set()


def _skip(code: CodeType) -> None:
    frames: Any = sys.modules.get(_FRAMES)
    if hasattr(frames, "set_code_exec_strategy"):
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(code, frames._FrameExecStrategy(skip, skip))  # it, and all that it calls


def opaque(function: Function) -> Function:
    """End a graph at calls of the function, at no cost to them. If torch is imported yet, it is not entered either."""
    vars(function).update(_torchdynamo_disable=True, _torchdynamo_disable_msg="use corelane.pytorch.custom_op")
    _skip(function.__code__)
    return function


@opaque
def _hide_entries() -> None:
    """A frame with no tensors runs as it is. Once the entries are hidden, no callback is seen from inside them."""
    callback = getattr(sys.modules.get(_FRAMES), "get_eval_frame_callback", None)
    if callback and callback():
        for code in _entries:
            _skip(code)


def untraced(function: Function) -> Function:
    """Like `opaque`, whenever torch is imported, at the cost of a call."""

    def call(*args: Any, **kwargs: Any) -> Any:
        _hide_entries()
        return function(*args, **kwargs)

    _entries.update((function.__code__, call.__code__))
    return cast(Function, functools.update_wrapper(opaque(call), opaque(function)))
