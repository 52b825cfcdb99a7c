"""Statements that are not computation: hints that change no value, pads, printing and assertions."""

from __future__ import annotations

import enum
import re
from collections.abc import Callable, Iterable, Mapping
from difflib import get_close_matches
from typing import Any, NoReturn

from corelane.dataflow import ir
from corelane.dataflow.errors import CompileError
from corelane.dataflow.frontend.engine.builder import caller_span
from corelane.dataflow.frontend.engine.intrinsics import Text, assertion, pieces
from corelane.dataflow.frontend.engine.values import as_scalar
from corelane.dataflow.frontend.tile.arrays import Array, Region, as_region
from corelane.dataflow.frontend.tile.copies import readable
from corelane.dataflow.frontend.tile.scalars import named
from corelane.dataflow.frontend.tile.tracing import program
from corelane.dataflow.ir import dtypes

_NOT_PORTABLE = {
    "a thread-level operation": "thread|warp|lane|shfl|shuffle|ballot|_sync$|^ws$|^WS",
    "a vendor's intrinsic": "ptx|mma|mfma|tma_|tcgen|tmem|barrier|cluster|extern|_ptr$|^address_of|dp4a|gemm_sp|async"
    "|^ld[gs]|^st[gs]|nreg|pdl_",
    "a packed or vendor's type": r"^(float[468]_.*|.*\dx\d+)$",
}


class GemmWarpPolicy(enum.IntEnum):
    Square, FullRow, FullCol = range(3)


class Layout:
    """How a GPU would lay a buffer or a loop over its threads. Each target chooses that for itself."""

    def __init__(self, *args: object, **kwargs: object) -> None:
        pass

    def replicate(self, *args: object, **kwargs: object) -> Layout:
        return self

    repeat = reshape = replicate


def hint(name: str) -> Callable[..., None]:
    return named(name, lambda *args, **kwargs: None)


class Unavailable(CompileError, AttributeError):
    """`T.name` does not exist."""


def missing(name: str, offered: Iterable[str]) -> NoReturn:
    """Say why the language has no such name."""
    kind = next((kind for kind, pattern in _NOT_PORTABLE.items() if re.search(pattern, name)), None)
    if kind is None:
        nearest = "".join(f"The nearest is `T.{each}`. " for each in get_close_matches(name, list(offered), 1, 0.5))
        hint = f"{nearest}See docs/tile.md for what it has."
        raise Unavailable(f"the tile language has no `T.{name}`", caller_span(), hint)
    raise Unavailable(
        f"`T.{name}` is {kind}, which a portable tile program cannot use",
        caller_span(),
        "Write a block's work with T.Parallel, T.copy, T.gemm and reductions, on the types in docs/tile.md.",
    )


def annotate_safe_value(safe_value_map: Mapping[Any, object]) -> None:
    """From here to the end of the kernel, a read outside each tensor gives this value instead of zero."""
    for array, value in safe_value_map.items():
        if not isinstance(array, Array) or not array.is_global:
            raise CompileError("only a tensor has a value outside its bounds")
        pad = as_scalar(value, array.dtype.stored.computed)
        if not isinstance(pad, ir.Const):
            raise CompileError(f"the safe value of `{array.name}` must be a constant")
        program().pads[array.memory] = pad


def device_assert(condition: object, msg: str = "", no_stack_info: bool = False) -> None:
    """Stop the launch with a DeviceError unless the condition holds."""
    program().emit(assertion(as_scalar(condition, dtypes.bool_), Text([msg]).parts))


def device_print(obj: object = None, msg: str = "", warp_group_id: int = 0, warp_id: int = 0) -> None:
    """Print a value or a region when the kernel runs, once for each block that gets here."""
    shown = pieces(Text([msg, " " if msg and obj is not None else ""]))
    if isinstance(obj, Array | Region):
        shown.append(readable(as_region(obj, "what is printed")))
    elif obj is not None:
        shown += pieces(obj)
    program().emit(ir.Print((*shown, "\n")))
