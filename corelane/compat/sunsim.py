"""`sunsim`, Sunmmio's simulator, as far as scripts use it to hand tensors to a kernel. The kernel runs on our model."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, NamedTuple

import numpy as np

from corelane.compat import gaps
from corelane.dataflow.errors import ArgumentError
from corelane.dataflow.frontend.engine.builder import caller_span
from corelane.dataflow.frontend.tile.program import PrimFunc
from corelane.dataflow.ir.sharding import Shard, spelled

__all__ = ["Inout", "Input", "Layout", "Output", "R", "S", "layout"]
__getattr__ = gaps.absent(__name__, "It stands in for the simulator's arguments, and simulates nothing.")

_RUN_OPTIONS = ("mesh", "timeout", "working_dir")


class S(NamedTuple):
    """An axis of the mesh splits this axis of the tensor."""

    dim: int | None


def R() -> S:
    """An axis of the mesh repeats the tensor."""
    return S(None)


class Layouts:
    """Any order of the bytes inside a shard, by its name. None changes a value."""

    def __getattr__(self, name: str) -> Callable[..., str]:
        if name.startswith("_"):
            raise AttributeError(name)
        return lambda *args, **kwargs: name


Layout = layout = Layouts()


@dataclass
class Input:
    data: Any
    placement: Sequence[S] | None = None  # for the mesh's rows, and for its columns
    layout: object = None


Inout = Input  # a kernel writes to its `data`


class Output(Input):
    """Its `data` is what the kernel wrote."""

    def __init__(self, shape: Any, dtype: Any, placement: Sequence[S] | None = None, layout: object = None) -> None:
        is_exact = np.dtype(dtype).kind in "biu"
        super().__init__(np.full(shape, 0 if is_exact else np.nan, dtype), placement, layout)


gaps.check_calls(globals(), ("Input", "Output", "R", "S"))


def launch(call: Callable[..., Any], program: PrimFunc, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Call a kernel as the simulator's back end does. The chip would misread a tensor that is placed another way."""
    mesh = kwargs.get("mesh")
    if mesh is not None and program.grid not in (None, tuple(mesh)):
        raise ArgumentError(f"this kernel is for a mesh of {program.grid}, not {tuple(mesh)}", caller_span())
    named = {name: value for name, value in kwargs.items() if name not in _RUN_OPTIONS}
    wrapped = any(isinstance(each, Input) for each in (*args, *named.values()))
    shards = {t.name: t.sharding.placement for t in program.kernel.tensors if isinstance(t, Shard)}

    def data(name: str, given: Any) -> Any:
        if not isinstance(given, Input):
            return given
        if given.placement is not None and (wanted := shards.get(name)):
            rank = np.ndim(given.data)
            if [part.dim and part.dim % rank for part in given.placement] != [wanted.rows, wanted.columns]:
                raise ArgumentError(
                    f"`{name}` must be placed as {spelled(wanted)}, not {given.placement}", caller_span()
                )
        return given.data

    names = [p.name for p in program.parameters] if len(args) + len(named) == len(program.parameters) else []
    given = (data(names[n] if names else "", value) for n, value in enumerate(args))
    result = call(*given, **{name: data(name, value) for name, value in named.items()})
    return SimpleNamespace(exit_code=0) if wrapped and result is None else result
