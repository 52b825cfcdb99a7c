"""How TileLang's scripts call a kernel, where that is not how ours are called."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from corelane.compat import gaps, sunsim
from corelane.dataflow import ir
from corelane.dataflow.errors import ArgumentError
from corelane.dataflow.frontend.engine.builder import caller_span
from corelane.dataflow.frontend.engine.values import from_index
from corelane.dataflow.frontend.guards.guards import UNGUARDED, Guards
from corelane.dataflow.frontend.tile import types
from corelane.dataflow.frontend.tile.program import PrimFunc
from corelane.dataflow.frontend.tile.signature import Parameter, holds_pairs
from corelane.dataflow.ir import dtypes, walk
from corelane.runtime.dispatch.dispatcher import Route
from corelane.runtime.dispatch.tile import TileExecutable
from corelane.runtime.memory.packed import Packed
from corelane.runtime.memory.tensors import is_torch, named_layout
from corelane.tile.functions import JITFunction
from corelane.tile.kernels import JITKernel, Options
from corelane.tile.profiler import Profiler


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


@dataclass
class KernelParam:
    """A parameter's type, with the sizes that are constants as Python's. A scalar has no shape."""

    dtype: types.dtype
    shape: list[Any]

    @classmethod
    def of(cls, parameter: Parameter) -> KernelParam:
        if kind := parameter.type:
            return cls(kind.dtype, list(map(from_index, kind.shape)))
        return cls(types.dtype(parameter.var.dtype if parameter.var else "uint8"), [])

    def torch_dtype(self) -> Any:
        return self.dtype.as_torch()

    def is_scalar(self) -> bool:
        return not self.shape


def _without(program: PrimFunc, names: Collection[str]) -> PrimFunc:
    """The program without these tensors, which it must not use, and without the sizes that only they give."""
    kernel, parameters = program.kernel, tuple(p for p in program.parameters if p.name not in names)
    kept = {
        t: source for t, source in zip(kernel.tensors, program.sources, strict=True) if source.parameter not in names
    }
    work = [(launch.extents, launch.body) for launch in kernel.launches]
    if used := [tensor for tensor in walk.find(work, ir.Tensor) if tensor not in kept]:
        raise ArgumentError(f"`{used[0].name}` is None, and the kernel uses it", caller_span())
    sizes = [(kind.shape, kind.strides) for kind in (*kept, *(p.type for p in parameters)) if kind]
    needed = {*walk.find((work, sizes), ir.Var), *(p.var for p in parameters)}
    kernel = replace(kernel, tensors=tuple(kept), scalars=tuple(var for var in kernel.scalars if var in needed))
    return replace(program, kernel=kernel, parameters=parameters, sources=tuple(kept.values()), again=None)


def _in_pairs(executable: TileExecutable) -> TileExecutable:
    if any(holds_pairs(dtypes.uint8, p.type.dtype.stored) for p in executable.program.parameters if p.type):
        executable.route = lambda *call: _InPairs(executable, *call).route  # type: ignore[method-assign]
    return executable


class _Kernel(JITKernel):
    """With the members that TileLang's has. None may be passed for a tensor that the kernel does not use."""

    def __init__(self, program: PrimFunc, options: Options) -> None:
        super().__init__(program, options)
        self._executables = {frozenset[str](): _in_pairs(self.executable)}

    def _route(self, values: Sequence[Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> tuple[Route, Guards]:
        whole = self.executable
        absent = frozenset(p.name for p in whole.tensors if values[self._names.index(p.name)] is None)
        if absent not in self._executables:
            program = _without(whole.program, absent)
            names = [p.name for p in program.parameters]
            outputs = [] if program.returns else [names.index(self.prim_func.parameters[n].name) for n in self.out_idx]
            self._executables[absent] = _in_pairs(TileExecutable(program, outputs, whole.settings, whole.mapping))
        return self._executables[absent].route(self._names, values), UNGUARDED

    @property
    def params(self) -> list[KernelParam]:
        return [KernelParam.of(p) for p in self.prim_func.parameters if p.role != "workspace"]

    @property
    def out_idx(self) -> list[int]:
        returns, names = self.executable.returns or (), [p.name for p in self.prim_func.parameters]
        return [names.index(name) for name in ([returns] if isinstance(returns, str) else returns)]

    @property
    def kernel_source(self) -> str:
        return self.get_kernel_source()

    def show_source(self, which: str = "kernel", file: object = None) -> None:
        print(self.get_kernel_source())

    print_source_code = show_source


_BUILD = "Corelane has a compiler of its own: `corelane build` writes out what that makes."
gaps.lacks(
    _Kernel,
    "tilelang.JITKernel",
    "adapter artifact export_library export_ptx export_sass export_sources get_host_source get_tuner_result "
    "host_source n_max_threads n_regs n_spills resource_usage run_once show_ptx show_sass torch_function "
    "update_tuner_result from_database from_tilelang_function",
    _BUILD,
)
gaps.lacks(
    JITFunction,
    "tilelang.JITImpl",
    "compile_flags debug_root_path execution_backend func_source mode out_idx pass_configs target target_host verbose "
    "initialize_jit_mode is_lazy_mode parse_cache_key",
    "The decorator's settings are not kept as members.",
)
gaps.lacks(
    PrimFunc,
    "tilelang.PrimFunc",
    "attrs body buffer_map params ret_type show specialize with_attr with_body without_attr",
    "A program here is not TVM's IR, and can only be printed or compiled.",
)
gaps.lacks(Profiler, "tilelang.Profiler", "adapter params result_idx with_default_adapter", "Ask the kernel.")


class _Simulated(_Kernel):
    """A kernel for Sunmmio's simulator."""

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return sunsim.launch(super().__call__, self.prim_func, args, kwargs)


def kernel_for(program: PrimFunc, options: Options) -> JITKernel:
    kind = _Simulated if options.given.get("execution_backend") == "sunmmio_sunsim" else _Kernel
    return kind(program, options)
