"""How TileLang's scripts call a kernel, where that is not how ours are called."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from corelane.compat import sunsim
from corelane.dataflow.frontend.tile.program import PrimFunc
from corelane.dataflow.frontend.tile.signature import Parameter, holds_pairs
from corelane.dataflow.ir import dtypes
from corelane.runtime.dispatch.tile import TileExecutable
from corelane.runtime.memory.packed import Packed
from corelane.runtime.memory.tensors import is_torch, named_layout
from corelane.tile.kernels import JITKernel, Options


def _packed(parameter: Parameter, tensor: Any) -> Any:
    kind = parameter.type.dtype.stored if parameter.type else None
    return Packed.from_bytes(kind, tensor) if holds_pairs(named_layout(parameter.name, tensor).dtype, kind) else tensor


def _as_torch(result: Any) -> Any:
    if isinstance(result, list | tuple):
        return type(result)(map(_as_torch, result))
    if not isinstance(result, Packed) or not is_torch(result.codes) or result.scales is not None:
        return result
    import torch

    return result.codes.view({"int4": torch.int8, "uint4": torch.uint8}.get(result.dtype.name, torch.float4_e2m1fn_x2))


class _InPairs:
    """A plan by which a 4-bit tensor comes and goes as a tensor of bytes, with a last axis of half the size."""

    def __init__(self, executable: TileExecutable, names: Sequence[str], values: Sequence[Any]) -> None:
        self._parameters, by_name = executable.tensors, {p.name: p for p in executable.tensors}
        packed = [_packed(by_name[n], x) if n in by_name else x for n, x in zip(names, values, strict=True)]
        self.route = TileExecutable.route(executable, names, packed)
        self._plan, self.route.plan = self.route.plan, self

    def run(self, tensors: Sequence[Any], scalars: Sequence[Any], dry: bool) -> Any:
        return _as_torch(self._plan.run(list(map(_packed, self._parameters, tensors)), scalars, dry))

    def flattened(self, *args: Any, **kwargs: Any) -> None:
        return None


class _Simulated(JITKernel):
    """A kernel for Sunmmio's simulator."""

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return sunsim.launch(super().__call__, self.prim_func, args, kwargs)


def kernel_for(program: PrimFunc, options: Options) -> JITKernel:
    kind = _Simulated if options.given.get("execution_backend") == "sunmmio_sunsim" else JITKernel
    kernel = kind(program, options)
    executable = kernel.executable
    if any(holds_pairs(dtypes.uint8, p.type.dtype.stored) for p in executable.program.parameters if p.type):
        executable.route = lambda *call: _InPairs(executable, *call).route  # type: ignore[method-assign]
    return kernel
