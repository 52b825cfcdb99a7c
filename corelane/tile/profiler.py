"""Timing a kernel, and comparing it with a reference on random inputs."""

from __future__ import annotations

import enum
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from corelane.dataflow import ir
from corelane.dataflow.errors import ArgumentError
from corelane.dataflow.frontend.engine.builder import caller_span
from corelane.dataflow.frontend.tile.signature import Parameter
from corelane.dataflow.ir import walk
from corelane.dataflow.ir.dtypes import DType
from corelane.kernels.explicit import results_of
from corelane.runtime.dispatch.sizes import sized_layout
from corelane.runtime.dispatch.tile import TileExecutable
from corelane.runtime.memory.allocation import torch_allocator
from corelane.tile.testing import torch_assert_close
from corelane.tuning.stopwatch import do_bench

__all__ = ["Profiler", "TensorSupplyType", "do_bench"]


class TensorSupplyType(enum.Enum):
    """What a profiler fills inputs with. They are TileLang's distributions: its `Normal` has a mean of -1."""

    Integer, Uniform, Normal, Randn, Zero, One, Auto = range(1, 8)


def filled(tensor: Any, dtype: DType, supply: TensorSupplyType) -> Any:
    """The tensor, with random values."""
    import torch

    kinds, made = TensorSupplyType, torch.empty(tensor.shape, device=tensor.device)
    is_whole = supply is kinds.Integer or (supply is kinds.Auto and not dtype.is_float)
    if supply in (kinds.Zero, kinds.One) or (dtype.name == "int8" and supply in (kinds.Uniform, kinds.Normal)):
        made.fill_(supply is not kinds.Zero)
    elif dtype.name.startswith("float8") and supply in (kinds.Auto, kinds.Integer):
        made.random_(-128, 128)
    elif is_whole or dtype.kind in ("bool", "uint"):  # a negative float has no unsigned value
        made.random_(0 if dtype.kind in ("bool", "uint") else -2, 2 if dtype.kind == "bool" else 3)
    elif supply in (kinds.Normal, kinds.Randn):
        made.normal_(-1 if supply is kinds.Normal else 0)
    else:
        made.uniform_(-1, 1)
    tensor[...] = made
    return tensor


class Profiler:
    """Runs a kernel on torch tensors that it makes up."""

    def __init__(self, func: Callable[..., Any], executable: TileExecutable, supply_type: TensorSupplyType) -> None:
        self.func, self._executable, self.supply_type = func, executable, supply_type

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.func(*args, **kwargs)

    def _get_inputs(self, sizes: Mapping[str, int] | None = None) -> list[Any]:
        return [self._supply(parameter, sizes or {}) for parameter in self._executable.passed]

    def _supply(self, parameter: Parameter, sizes: Mapping[str, int]) -> Any:
        kind = parameter.type
        needed = walk.find((kind.shape, kind.strides), ir.Var) if kind else []
        if kind is None or any(var.name not in sizes for var in needed):
            raise ArgumentError(
                f"cannot make up a value for `{parameter.name}`, which has no fixed shape",
                caller_span(),
                "Pass input_tensors=[...].",
            )
        values = {var: sizes[var.name] for var in needed}
        tensor = torch_allocator(sized_layout(parameter.name, kind, values, self._executable.default_device))()
        return filled(tensor, kind.dtype.stored, self.supply_type)

    def _both(self, reference: Callable[..., Any], input_tensors: Sequence[Any] | None) -> tuple[list[Any], list[Any]]:
        inputs = self._get_inputs() if input_tensors is None else input_tensors
        wanted, found = results_of(reference(*inputs)), results_of(self.func(*inputs))
        if not found or len(found) != len(wanted):
            raise AssertionError(f"the kernel returns {len(found)} tensors, and the reference {len(wanted)}")
        return found, wanted

    def assert_allclose(
        self,
        reference_program: Callable[..., Any],
        input_tensors: Sequence[Any] | None = None,
        atol: float = 1e-2,
        rtol: float = 1e-2,
        max_mismatched_ratio: float = 0.01,
    ) -> None:
        """Compare what the kernel and the reference return. By default 1% of the elements may be wrong."""
        for found, wanted in zip(*self._both(reference_program, input_tensors), strict=True):
            if wanted is not None:
                torch_assert_close(found, wanted, rtol, atol, max_mismatched_ratio, check_dtype=False)

    def manual_assert_close(
        self,
        reference_program: Callable[..., Any],
        input_tensors: Sequence[Any] | None = None,
        *,
        manual_check_prog: Callable[[list[Any], list[Any]], object],
    ) -> None:
        manual_check_prog(*self._both(reference_program, input_tensors))

    def assert_consistent(self, repeat: int = 10) -> None:
        """Check that runs on the same inputs agree."""
        inputs = self._get_inputs()
        for _ in range(repeat):
            for first, second in zip(*self._both(self.func, inputs), strict=True):
                torch_assert_close(first, second, 1e-5, 1e-8, 0)

    def run_once(self, func: Callable[..., Any] | None = None) -> Any:
        return (func or self.func)(*self._get_inputs())

    def do_bench(
        self,
        func: Callable[..., Any] | None = None,
        warmup: float = 25,
        rep: float = 100,
        n_warmup: int = 0,
        n_repeat: int = 0,
        input_tensors: Sequence[Any] | None = None,
        dynamic_symbolic_constraints: Mapping[str, int] | None = None,
        **options: Any,
    ) -> Any:
        """Milliseconds a call of the kernel, or of `func` on the same inputs."""
        inputs = self._get_inputs(dynamic_symbolic_constraints) if input_tensors is None else input_tensors
        timed = func or self.func
        return do_bench(lambda: timed(*inputs), warmup, rep, n_warmup, n_repeat, **options)
